import hashlib
import io
import os
import struct

import pytest
import xxhash
from cache.support import (
    Key,
    fail_if_called,
    fill_cache,
    flip_bit,
    get_expected_payload,
    snapshot_directory,
)

from primkey.primitives.cache import BundleError, CacheError, CacheWarning, KernelCache
from primkey.primitives.cache.bundle import write_bundle
from primkey.primitives.cache.entry import Entry, Header, compute_digest
from primkey.serial import serialize

KEYS = [Key(1), Key(2), Key(3, "sm_90")]

# Written by release 0.1. Every later release must read it.
FORMAT_1 = bytes.fromhex(
    "504b42554e444c0a01000000504b454e5452590a2d5b91994aa0378a159481334bd6d2060101060509000000"
    "0400000040d10c000000000074696c652034736d5f3930920192a474696c6504636f6465ab5e313a5f0d6034"
    "c6a9a03e07f6b7280c00000000000000440000000101000000834a040ef91431b7ab2f82bbd49ba464"
)


@pytest.fixture
def bundle(tmp_path):
    origin = KernelCache(tmp_path / "origin")
    fill_cache(origin, KEYS)
    origin.put(Key(0), b"tuned")
    origin.export_bundle(tmp_path / "bundle")
    return tmp_path / "bundle"


def list_metadata(cache):
    return sorted(row._replace(last_used=None, location="") for row in cache.entries())


def make_bundle(*keys):
    file = io.BytesIO()
    write_bundle(file, [Entry(key, b"code", Header("", "", 0, False)) for key in keys])
    return file.getvalue()


def with_row_changed(data, **changes):
    """Return the one-entry bundle `data` with `changes` in its index, and a valid checksum."""
    names, layout = ("digest", "offset", "size", "keep"), struct.Struct("<16sQI?")
    row = dict(zip(names, layout.unpack(data[-49:-20]), strict=True)) | changes
    index = layout.pack(*row.values())
    return data[:-49] + index + data[-20:-16] + xxhash.xxh3_128_digest(index)


def test_import_restores_metadata_and_payloads(cache, bundle, tmp_path):
    assert cache.import_bundle(bundle)[:3] == (4, 0, [])
    assert list_metadata(cache) == list_metadata(KernelCache(tmp_path / "origin"))
    assert [cache.get(key) for key in KEYS] == [get_expected_payload(key) for key in KEYS]
    assert cache.import_bundle(bundle)[:3] == (0, 4, [])


def test_moved_bundle_serves_as_a_source(directory, bundle, tmp_path, monkeypatch):
    moved = bundle.rename(tmp_path / "moved")
    monkeypatch.setenv("PRIMKEY_CACHE_SOURCES", str(moved))
    cache = KernelCache(directory, no_compile=True)
    for key in KEYS:
        assert cache.load(key, fail_if_called, bytes) == (get_expected_payload(key), "source")
    assert (cache.get(Key(0)), cache.get(Key(9))) == (b"tuned", None)
    assert (cache.stats().source_hits, cache.stats().entries) == (3, 0)


def test_reader_follows_a_bundle_that_is_replaced(directory, bundle, tmp_path):
    reader, origin = KernelCache(directory, sources=[bundle]), KernelCache(tmp_path / "origin")
    assert Key(9) not in reader
    fill_cache(origin, [Key(9)])
    origin.export_bundle(bundle)
    assert reader.get(Key(9)) == get_expected_payload(Key(9))


def test_same_entries_give_the_same_bytes_with_no_path_in_them(cache, bundle, tmp_path):
    cache.import_bundle(bundle)
    result = cache.export_bundle(tmp_path / "again")
    assert result.sha256 == hashlib.sha256(bundle.read_bytes()).hexdigest()
    assert tmp_path.name.encode() not in bundle.read_bytes()


def test_export_merges_sources_and_prefers_the_writable_directory(directory, bundle, tmp_path):
    cache = KernelCache(directory, sources=[bundle])
    cache.put(Key(0), b"retuned")
    assert cache.export_bundle(tmp_path / "merged").entries == 4
    assert KernelCache.from_bundle(tmp_path / "merged").get(Key(0)) == b"retuned"


def test_export_refuses_to_lose_a_source(cache, directory, bundle, tmp_path):
    fill_cache(cache, KEYS)
    with pytest.raises(FileNotFoundError):
        KernelCache(directory, sources=[tmp_path / "unmounted"]).export_bundle(bundle)


def test_export_filters_by_target(bundle, tmp_path):
    KernelCache.from_bundle(bundle).export_bundle(tmp_path / "gpu", target="sm_*")
    assert [row.target for row in KernelCache.from_bundle(tmp_path / "gpu").entries()] == ["sm_90"]


def test_export_overwrites_neither_other_files_nor_a_bundle_with_nothing(cache, bundle, tmp_path):
    (tmp_path / "thesis").write_text("years of work")
    before = snapshot_directory(tmp_path)
    with pytest.raises(BundleError, match="exists and is not a bundle"):
        KernelCache.from_bundle(bundle).export_bundle(tmp_path / "thesis")
    with pytest.raises(CacheError, match="nothing to export"):
        cache.export_bundle(bundle)
    assert snapshot_directory(tmp_path) == before


def test_import_leaves_local_tuning_results_unless_replace_is_set(cache, bundle):
    cache.put(Key(0), b"tuned here")
    assert cache.import_bundle(bundle).conflicts == [cache.get_entry_path(Key(0)).stem]
    assert cache.get(Key(0)) == b"tuned here"
    cache.import_bundle(bundle, replace=True)
    assert cache.get(Key(0)) == b"tuned"


def test_import_repairs_a_damaged_entry(cache, bundle):
    cache.import_bundle(bundle)
    flip_bit(cache.get_entry_path(Key(1)))
    assert cache.import_bundle(bundle).added == 1
    assert cache.verify().faults == []


def test_import_into_a_full_cache_evicts_older_entries_only(directory, bundle):
    cache = KernelCache(directory, max_entries=4)
    fill_cache(cache, map(Key, range(10, 14)))
    cache.import_bundle(bundle)
    assert cache.stats().entries == 4
    assert all(key in cache for key in (*KEYS, Key(13)))


def test_bundle_that_cannot_fit_is_refused(directory, bundle):
    with pytest.raises(BundleError, match="raise PRIMKEY_CACHE_MAX_BYTES"):
        KernelCache(directory, max_bytes=300).import_bundle(bundle)
    assert not directory.exists()


def test_any_flipped_bit_or_truncation_is_refused_and_changes_nothing(cache, directory, bundle):
    intact = bundle.read_bytes()
    for index in range(len(intact)):
        flipped = intact[:index] + bytes([intact[index] ^ 1]) + intact[index + 1 :]
        for data in (flipped, intact[:index]):
            bundle.write_bytes(data)
            with pytest.raises(BundleError):
                cache.import_bundle(bundle)
    assert not directory.exists()


ONE_ENTRY_BUNDLE = make_bundle(serialize(1))
MALFORMED = {
    "repeated entry": (make_bundle(serialize(1), serialize(1)), "malformed index"),
    "unsorted": (
        make_bundle(*sorted([serialize(1), serialize(2)], key=compute_digest, reverse=True)),
        "malformed index",
    ),
    "offset outside": (with_row_changed(ONE_ENTRY_BUNDLE, offset=2**63), "malformed index"),
    "size outside": (with_row_changed(ONE_ENTRY_BUNDLE, size=2**32 - 1), "malformed index"),
    "false digest": (
        with_row_changed(ONE_ENTRY_BUNDLE, digest=b"../../../escape!"),
        "another entry's name",
    ),
    "false flag": (with_row_changed(ONE_ENTRY_BUNDLE, keep=True), "another entry's name"),
    "not a key": (make_bundle(b"junk"), "key that this release cannot read"),
    "row count too large": (
        ONE_ENTRY_BUNDLE[:-20] + b"\xff" * 4 + ONE_ENTRY_BUNDLE[-16:],
        "index is missing",
    ),
    "later format": (ONE_ENTRY_BUNDLE[:8] + b"\x02" + ONE_ENTRY_BUNDLE[9:], "has format 2"),
    "appended to": (ONE_ENTRY_BUNDLE + b"\n", "truncated or damaged"),
}


@pytest.mark.parametrize(("data", "reason"), MALFORMED.values(), ids=MALFORMED)
def test_malformed_bundle_is_refused_with_its_reason(cache, directory, tmp_path, data, reason):
    (tmp_path / "bundle").write_bytes(data)
    with pytest.raises(BundleError, match=reason):
        cache.import_bundle(tmp_path / "bundle")
    assert not directory.exists()


def test_wrong_sha256_is_refused(cache, directory, bundle):
    with pytest.raises(BundleError, match="has SHA-256"):
        cache.import_bundle(bundle, sha256="0" * 64)
    assert not directory.exists()


@pytest.mark.parametrize("damage", [lambda p: os.truncate(p, 500), lambda p: flip_bit(p, 150)])
def test_damaged_source_bundle_causes_a_rebuild(directory, bundle, damage):
    damage(bundle)
    cache = KernelCache(directory, sources=[bundle])
    with pytest.warns(CacheWarning, match="truncated|checksum"):
        assert cache.get(Key(0)) in (None, b"tuned")
        for key in KEYS:
            assert cache.get_or_build(
                key, lambda key=key: get_expected_payload(key)
            ) == get_expected_payload(key)
    assert len(cache.verify().faults) == 1


def test_format_1_reads_and_is_still_what_is_written(cache, tmp_path):
    (tmp_path / "old").write_bytes(FORMAT_1)
    cache.import_bundle(tmp_path / "old")
    assert cache.get(("tile", 4)) == b"code"
    assert cache.entries()[0][1:5] == ("tile 4", "sm_90", 68, 840.0)
    cache.export_bundle(tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == FORMAT_1
