"""An entry holds bytes or any serializable value."""

from dataclasses import dataclass

import pytest
from cache.support import Key, fail_if_called, run_script

from primkey.primitives.cache import CacheError, KernelCache
from primkey.serial import MAX_BYTES, serialize


@dataclass(frozen=True)
class Tuning:
    rows: int
    code: bytes = b""


@pytest.mark.parametrize(
    "value", [None, 4, "text", (1, 2.5), serialize(4), Tuning(8, bytes(2 * MAX_BYTES))], ids=type
)
def test_value_is_read_back_from_disk_and_from_a_bundle(cache, directory, tmp_path, value):
    assert cache.get_or_build(Key(1), lambda: value) == value
    cache.export_bundle(tmp_path / "bundle")
    imported = KernelCache(tmp_path / "other")
    imported.import_bundle(tmp_path / "bundle")
    for reader in (KernelCache(directory), KernelCache.from_bundle(tmp_path / "bundle"), imported):
        assert Key(1) in reader
        assert reader.get(Key(1)) == reader.get_or_build(Key(1), fail_if_called) == value


def test_value_of_a_class_that_is_not_loaded_is_rebuilt(cache, directory):
    script = """
        from primkey.serial import record
        Result = record("elsewhere.Result")(type("Result", (), {}))
        default_cache().put(Key(1), Result())
    """
    run_script(script, PRIMKEY_CACHE_DIR=directory)
    assert cache.get(Key(1)) is None
    assert (cache.get_or_build(Key(1), lambda: 2), cache.stats().rejected) == (2, 1)


def test_keep_pins_a_new_entry_and_an_existing_one(cache):
    cache.get_or_build(Key(1), lambda: 1, keep=True)
    for width in (2, 3):
        cache.get_or_build(Key(width), bytes)
    cache.get_or_build(Key(2), fail_if_called, keep=True)
    cache.clear()
    assert [Key(width) in cache for width in (1, 2, 3)] == [True, True, False]


def test_remove_changes_nothing_unless_every_digest_is_found(cache):
    cache.put(Key(1), 1)
    [entry] = cache.entries()
    with pytest.raises(CacheError, match="no entry's digest starts with"):
        cache.remove(entry.digest, "0" * 32)
    assert Key(1) in cache
