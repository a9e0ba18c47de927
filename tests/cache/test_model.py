"""A stateful property test of the cache against a model: dictionaries in LRU order."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

from cache.support import Key, flip_bit
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from primkey.primitives.cache import CacheWarning, KernelCache
from primkey.serial import digest

MAX_ENTRIES = 4
keys = st.builds(Key, st.integers(0, 7), st.just("cpu"), st.just("1"))
payloads = st.binary(max_size=8)


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.evictable, self.pinned, self.damaged = {}, {}, set()
        self.bundled = None
        self.hits = self.misses = 0
        self.warning_filter = warnings.catch_warnings(action="ignore", category=CacheWarning)
        self.warning_filter.__enter__()
        self.reopen_cache()

    def teardown(self):
        self.warning_filter.__exit__(None, None, None)
        shutil.rmtree(self.root)

    def remove_from_model(self, key):
        self.evictable.pop(key, None), self.pinned.pop(key, None), self.damaged.discard(key)

    def add_to_model(self, key, payload, keep):
        self.remove_from_model(key)
        (self.pinned if keep else self.evictable)[key] = payload
        while len(self.evictable) > MAX_ENTRIES:
            self.remove_from_model(next(iter(self.evictable)))

    def read_from_model(self, key):
        if key in self.damaged:
            if key in self.evictable:
                self.remove_from_model(key)
            return None
        if key in self.evictable:
            self.evictable[key] = self.evictable.pop(key)
        return (self.evictable | self.pinned).get(key)

    @rule()
    def reopen_cache(self):
        self.cache = KernelCache(self.root / "cache", max_entries=MAX_ENTRIES)

    @rule(key=keys, payload=payloads)
    def get_or_build(self, key, payload):
        expected = self.read_from_model(key)
        if expected is None:
            self.misses += 1
            self.add_to_model(key, expected := payload, keep=False)
        else:
            self.hits += 1
        assert self.cache.get_or_build(key, lambda: payload) == expected

    @rule(key=keys)
    def get_payload(self, key):
        assert self.cache.get(key) == self.read_from_model(key)

    @rule(key=keys, payload=payloads, keep=st.booleans())
    def put_payload(self, key, payload, keep):
        assert self.cache.put(key, payload, keep)
        self.add_to_model(key, payload, keep)

    @rule(key=keys)
    def corrupt_entry(self, key):
        if key in self.evictable | self.pinned and key not in self.damaged:
            path = self.cache.get_entry_path(key)
            last_used_ns = path.stat().st_mtime_ns
            flip_bit(path)
            self.damaged.add(key)
            os.utime(path, ns=(last_used_ns, last_used_ns))

    @rule()
    def prune_cache(self):
        assert self.cache.prune().entries == len(self.damaged)
        for key in list(self.damaged):
            self.remove_from_model(key)

    @rule(everything=st.booleans())
    def clear_cache(self, everything):
        self.cache.clear(everything=everything)
        for key in list(self.evictable | (self.pinned if everything else {})):
            self.remove_from_model(key)
        if everything:
            self.hits = self.misses = 0

    @precondition(lambda self: set(self.evictable | self.pinned) - self.damaged)
    @rule()
    def export_bundle(self):
        result = self.cache.export_bundle(self.root / "bundle")
        self.bundled = {
            key: (payload, key in self.pinned)
            for key, payload in (self.evictable | self.pinned).items()
            if key not in self.damaged
        }
        assert (result.entries, len(result.skipped)) == (len(self.bundled), len(self.damaged))

    @precondition(lambda self: self.bundled)
    @rule()
    def restore_from_bundle(self):
        self.clear_cache(everything=True)
        assert self.cache.import_bundle(self.root / "bundle").added == len(self.bundled)
        for key in sorted(self.bundled, key=digest):
            self.add_to_model(key, *self.bundled[key])

    @invariant()
    def check_directory_matches_model(self):
        rows = self.cache.entries()
        recent_first = [digest(key).hex() for key in reversed(self.evictable)]
        assert [row.digest for row in rows if not row.keep] == recent_first
        assert {row.digest for row in rows if row.keep} == {digest(k).hex() for k in self.pinned}
        faults = self.cache.verify().faults
        assert {fault.digest for fault in faults} == {digest(key).hex() for key in self.damaged}
        stats = self.cache.stats()
        assert (stats.hits, stats.misses) == (self.hits, self.misses)


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(
    max_examples=40, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
