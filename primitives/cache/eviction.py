"""LRU eviction that needs no lock, and no directory scan on a typical insert.

A ledger file holds the totals of the last scan, then the size of each entry written since. Writers
append to it atomically, and read only the records that are new to them. Replacing or deleting an
entry makes the ledger overestimate, which causes an early scan. Each scan corrects it.
"""

import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from .files import open_descriptor, try_remove_file, write_atomically
from .store import EntryStat, Store

_LEDGER_HEADER = struct.Struct("<16sQQ")  # random scan id, entry count, total bytes
_SIZE_RECORD = struct.Struct("<I")


class Usage(NamedTuple):
    """An entry count and a total size: either the current usage or a limit."""

    entries: int
    size_bytes: int

    @classmethod
    def from_stats(cls, stats: Iterable[EntryStat]) -> "Usage":
        """Return the total usage of `stats`."""
        sizes = [stat.size_bytes for stat in stats]
        return cls(len(sizes), sum(sizes))

    def is_within(self, limit: "Usage") -> bool:
        """Return whether neither the entry count nor the size exceeds `limit`."""
        return self.entries <= limit.entries and self.size_bytes <= limit.size_bytes


def select_lru_victims(stats: Iterable[EntryStat], limit: Usage) -> list[EntryStat]:
    """Return the entries to evict so that the rest fit `limit`. Pinned entries are ignored."""
    evictable = sorted(
        (stat for stat in stats if not stat.keep), key=lambda stat: stat.last_used_ns or 0
    )
    entries, size_bytes = Usage.from_stats(evictable)
    for victim_count, stat in enumerate(evictable):
        if Usage(entries - victim_count, size_bytes).is_within(limit):
            return evictable[:victim_count]
        size_bytes -= stat.size_bytes
    return evictable


class Evictor:
    """Tracks the inserts into `store`, and evicts entries when it exceeds `limit`."""

    def __init__(self, store: Store, limit: Usage) -> None:
        self.limit = limit
        self._store = store
        self._ledger_path = os.path.join(store.state_path, "ledger.pkstate")
        # The ledger's header, the offset read so far, and the usage up to that offset.
        self._ledger_cursor = b"", 0, Usage(0, 0)

    def record_insert(self, digest: str, size_bytes: int) -> int:
        """Record the insert of an evictable entry, and return the number of entries evicted."""
        with suppress(OSError, struct.error):  # a missing or damaged ledger is recreated
            if self._append_to_ledger(size_bytes).is_within(self.limit):
                return 0
        # Evicting to 90% of the limit amortizes a scan over the inserts that refill the rest.
        return self.evict_entries(
            Usage(*(maximum - maximum // 10 for maximum in self.limit)), protected_digests={digest}
        )

    def evict_entries(self, target_usage: Usage, protected_digests: set[str]) -> int:
        """Scan the store and, if it exceeds the limit, shrink it to `target_usage`.

        The entries in `protected_digests` are not evicted. Returns the number of evicted entries.
        """
        ledger_bytes = len(self._read_ledger())
        stats = {stat for stat in self._store.list_stats() if not stat.keep}
        victims = []
        if not Usage.from_stats(stats).is_within(self.limit):
            protected = {stat for stat in stats if stat.digest in protected_digests}
            protected_usage = Usage.from_stats(protected)
            remaining_budget = Usage(
                target_usage.entries - protected_usage.entries,
                target_usage.size_bytes - protected_usage.size_bytes,
            )
            victims = select_lru_victims(stats - protected, remaining_budget)
        evicted_count = sum(
            self._store.try_remove_entry(stat.digest, keep=False) for stat in victims
        )
        self._store.remove_stale_files()
        with suppress(OSError), write_atomically(self._ledger_path) as file:
            file.write(
                _LEDGER_HEADER.pack(os.urandom(16), *Usage.from_stats(stats.difference(victims)))
            )
            # The scan may have missed what others inserted while it ran.
            file.write(self._read_ledger()[max(ledger_bytes, _LEDGER_HEADER.size) :])
        return evicted_count

    def reset_ledger(self) -> None:
        """Delete the ledger, so that the next insert scans the store."""
        try_remove_file(self._ledger_path)

    def _append_to_ledger(self, size_bytes: int) -> Usage:
        with open_descriptor(self._ledger_path, os.O_RDWR | os.O_APPEND) as fd:
            header = os.pread(fd, _LEDGER_HEADER.size, 0)
            previous_header, offset, usage = self._ledger_cursor
            os.write(fd, _SIZE_RECORD.pack(size_bytes))
            end_offset = os.fstat(fd).st_size
            if header != previous_header or end_offset <= offset or not header:
                _, entry_count, total_bytes = _LEDGER_HEADER.unpack(header)
                offset = _LEDGER_HEADER.size
                usage = Usage(entry_count, total_bytes)
            new_records = os.pread(fd, end_offset - offset, offset)
        sizes = struct.unpack(f"<{len(new_records) // _SIZE_RECORD.size}I", new_records)
        usage = Usage(usage.entries + len(sizes), usage.size_bytes + sum(sizes))
        self._ledger_cursor = header, offset + len(new_records), usage
        return usage

    def _read_ledger(self) -> bytes:
        with suppress(OSError), open_descriptor(self._ledger_path, os.O_RDONLY) as fd:
            return os.read(fd, os.fstat(fd).st_size)
        return b""
