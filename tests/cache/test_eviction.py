import os
import time

import pytest
from cache.support import (
    Key,
    fail_if_called,
    fill_cache,
    flip_bit,
    get_expected_payload,
    snapshot_directory,
    start_script,
    wait_for_output,
)

from primkey.primitives.cache import CacheWarning, KernelCache
from primkey.primitives.cache.store import Store


def list_cached_widths(cache):
    return {cache.inspect(row.digest).tree.fields["width"] for row in cache.entries()}


def set_file_age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_entry_limit_holds_with_one_file_each_while_another_process_reads(directory):
    reader = start_script(
        """
        import select
        cache, hits = KernelCache(sys.argv[1]), 0
        print("reading", flush=True)
        while not (hits and select.select([sys.stdin], [], [], 0)[0]):
            for key in map(Key, range(100)):
                payload = cache.get(key)
                assert payload in (None, get_expected_payload(key))
                hits += payload is not None
        """,
        directory,
    )
    reader.stdout.readline()
    cache = KernelCache(directory, max_entries=10)
    for width in range(100):
        fill_cache(cache, [Key(width)])
        assert len(os.listdir(directory / "entries")) <= 10
    assert wait_for_output(reader) == ("", "")
    assert len(list(directory.rglob("*"))) <= 10 + 4  # two directorys and two state files


def test_byte_limit_holds_over_many_short_lived_users(directory):
    for width in range(60):
        cache = KernelCache(directory, max_bytes=10_000)
        cache.get_or_build(Key(width), lambda width=width: bytes(width * 50))
        assert cache.stats().size_bytes <= 10_000
        assert cache.get_entry_path(Key(width)).exists()
    assert cache.stats().evictions == 60 - cache.stats().entries


def test_least_recently_used_is_evicted_first(directory):
    cache = KernelCache(directory, max_entries=3)
    fill_cache(cache, map(Key, (1, 2, 3, 1, 4)))
    assert list_cached_widths(cache) == {1, 3, 4}


def test_inspecting_is_not_a_use(directory):
    cache = KernelCache(directory, max_entries=2)
    fill_cache(cache, map(Key, (1, 2)))
    cache.why(Key(1)), cache.verify(), cache.inspect(cache.get_entry_path(Key(1)).stem)
    fill_cache(cache, [Key(3)])
    assert list_cached_widths(cache) == {2, 3}


def test_inserts_into_a_full_cache_rarely_scan(directory, monkeypatch):
    fill_cache(KernelCache(directory, max_entries=200), map(Key, range(200)))
    scans, scan = [], Store.list_stats
    monkeypatch.setattr(Store, "list_stats", lambda store: scans.append(1) or scan(store))
    for width in range(200, 300):
        fill_cache(KernelCache(directory, max_entries=200), [Key(width)])
    assert len(scans) == 5


def test_pinned_entries_survive_eviction_prune_and_plain_clear(directory):
    cache = KernelCache(directory, max_entries=2)
    cache.put(Key(0), b"tuned")
    set_file_age(cache.get_entry_path(Key(0)), 1e6)
    fill_cache(cache, map(Key, range(1, 10)))
    assert cache.prune(max_bytes=0, unused_for_s=1).spared == cache.clear().spared == 1
    assert list_cached_widths(cache) == {0}
    assert cache.clear(everything=True).entries == 1
    assert cache.get(Key(0)) is None


def test_entry_larger_than_the_cache_evicts_nothing(directory):
    cache = KernelCache(directory, max_bytes=1000)
    fill_cache(cache, [Key(1)])
    with pytest.warns(CacheWarning, match="exceeds the cache's limits"):
        assert cache.get_or_build(Key(2), lambda: bytes(2000)) == bytes(2000)
    assert list_cached_widths(cache) == {1}
    assert cache.get_or_build(Key(2), fail_if_called) == bytes(2000)


def test_prune_removes_the_damaged_and_the_unused(cache):
    fill_cache(cache, map(Key, (1, 2, 3)))
    flip_bit(cache.get_entry_path(Key(1)))
    set_file_age(cache.get_entry_path(Key(2)), 100)
    planned = cache.prune(unused_for_s=50, dry_run=True)
    assert len(cache.entries()) == 3
    assert cache.prune(unused_for_s=50) == planned
    assert list_cached_widths(cache) == {3}


def test_stale_files_of_killed_processes_are_removed(cache, directory):
    fill_cache(cache, [Key(1)])
    old = [directory / "entries" / f"{'a' * 32}.pktemp", directory / "state" / f"{'a' * 32}.pklock"]
    in_use = directory / "entries" / f"{'b' * 32}.pktemp"
    for path in (*old, in_use):
        path.touch()
        set_file_age(path, 0 if path is in_use else 7200)
    cache.prune()
    assert [path.exists() for path in (*old, in_use)] == [False, False, True]


def test_only_primkeys_own_files_are_ever_deleted(directory):
    for name in ("notes.txt", "a" * 32, "x.pkentry", f"{'a' * 32}.tmp", "old.pktemp", "ledger"):
        for parent in (
            directory,
            directory / "entries",
            directory / "state",
            directory / "entries" / "sub",
        ):
            parent.mkdir(mode=0o700, exist_ok=True)
            (parent / name).write_text("mine")
            set_file_age(parent / name, 1e6)
    user_files = snapshot_directory(directory)
    (directory / "entries" / f"{'c' * 32}.pkentry").symlink_to(directory / "notes.txt")
    cache = KernelCache(directory, max_entries=1)
    fill_cache(cache, map(Key, range(3)))
    assert cache.get(Key(2)) == get_expected_payload(Key(2))
    cache.prune(max_bytes=0), cache.clear(everything=True)
    assert snapshot_directory(directory) == user_files
