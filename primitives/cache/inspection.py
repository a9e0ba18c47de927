"""Read-only queries on a cache. They import no user code and load no kernel."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from primkey import serial

from . import payloads
from .entry import Entry, Header, compute_digest
from .errors import BundleError, CacheError, DamagedEntryError, NewerFormatError, UntrustedError
from .layers import Layers
from .store import EntryStat

if TYPE_CHECKING:
    from .bundle import Bundle
    from .store import Store

MISS_CAUSES = ("absent", "corrupt", "unreadable", "untrusted", "rejected", "collision")


class EntryInfo(NamedTuple):
    """One row of a listing. `problem` says why the entry's header could not be read."""

    digest: str
    label: str
    target: str
    size_bytes: int
    build_ms: float
    last_used: float | None  # seconds since the epoch; a bundle records none
    keep: bool
    location: str
    problem: str | None = None
    is_value: bool = False


class InspectedEntry(NamedTuple):
    """A complete entry. `key` is serialized, and `tree` is the key decoded without its classes."""

    info: EntryInfo
    key: bytes
    tree: object
    payload: bytes

    def describe_value(self) -> object:
        """Return the stored bytes, or the stored value decoded without its classes."""
        return payloads.describe_payload(self.payload) if self.info.is_value else self.payload


@dataclass(frozen=True)
class Stats:
    """The usage of the writable directory, and its counters since the last reset."""

    entries: int
    size_bytes: int
    kept_entries: int
    kept_bytes: int
    max_entries: int
    max_bytes: int
    disk_hits: int
    source_hits: int
    absent: int
    corrupt: int
    unreadable: int
    untrusted: int
    rejected: int
    collision: int
    builds: int
    failed_builds: int
    failed_writes: int
    evictions: int
    build_s: float
    saved_s: float

    @property
    def hits(self) -> int:
        """The number of lookups served from disk or a source. Memory hits are not counted."""
        return self.disk_hits + self.source_hits

    @property
    def misses(self) -> int:
        """The number of lookups that found no usable entry, summed over `MISS_CAUSES`."""
        return sum(getattr(self, cause) for cause in MISS_CAUSES)


class LayerEntry(NamedTuple):
    """A reference to one entry of one cache layer."""

    layer: Store | Bundle
    entry_stat: EntryStat

    def read_info(self) -> EntryInfo | None:
        """Return the listing row of this entry, or None if it was evicted concurrently."""
        header = Header("", "", 0, self.entry_stat.keep)
        problem = None
        try:
            header = self.layer.read_header(self.entry_stat)
        except FileNotFoundError:
            return None
        except (OSError, CacheError) as error:
            problem = format_read_error(error)
        return self._make_info(header, problem)

    def inspect_entry(self) -> InspectedEntry:
        """Return the verified entry with its decoded key."""
        entry, tree = self.read_verified()
        return InspectedEntry(self._make_info(entry.header), entry.key, tree, entry.payload)

    def read_verified(self) -> tuple[Entry, object]:
        """Return the entry and its key tree, after verifying its checksum, digest and key."""
        entry = self.layer.read_entry(self.entry_stat)
        if (
            compute_digest(entry.key) != self.entry_stat.digest
            or entry.header.keep != self.entry_stat.keep
        ):
            raise DamagedEntryError("is stored under another entry's name")
        try:
            return entry, serial.describe(entry.key)
        except serial.DecodeError as error:
            raise NewerFormatError(f"has a key that this release cannot read: {error}") from None

    def _make_info(self, header: Header, problem: str | None = None) -> EntryInfo:
        digest, keep, size_bytes, last_used_ns = self.entry_stat
        last_used = None if last_used_ns is None else last_used_ns / 1e9
        return EntryInfo(
            digest,
            header.label,
            header.target,
            size_bytes,
            header.build_us / 1e3,
            last_used,
            keep,
            self.layer.path,
            problem,
            header.is_value,
        )


def format_read_error(error: Exception) -> str:
    """Format `error` as the predicate of a message that starts with "entry 9f3c21ab"."""
    if isinstance(error, OSError):
        return f"cannot be read: {error.strerror}"
    return f"is not trusted: {error}" if isinstance(error, UntrustedError) else str(error)


def iterate_entries(layers: Layers) -> Iterator[LayerEntry]:
    """Yield every entry of every layer. An unreadable source is skipped with a warning."""
    for layer in layers:
        try:
            if layer is not layers.store:
                layer.check_access()
            yield from (LayerEntry(layer, entry_stat) for entry_stat in layer.list_stats())
        except (OSError, BundleError) as error:
            if layer is layers.store or len(list(layers)) == 1:  # nothing else to show
                raise
            layers.warn_once(layer.path, f"skipping a cache source: {error}")


def matches_filters(info: EntryInfo, match: str | None, target: str | None) -> bool:
    """Return whether `match` is a label substring or digest prefix, and the glob `target` fits."""
    if match and match.lower() not in info.label.lower() and not info.digest.startswith(match):
        return False
    return target is None or fnmatch.fnmatchcase(info.target, target)


def list_entries(layers: Layers, match: str | None, target: str | None) -> list[EntryInfo]:
    """Return the rows that pass `matches_filters`, most recently used first."""
    rows = [
        row
        for layer_entry in iterate_entries(layers)
        if (row := layer_entry.read_info()) and matches_filters(row, match, target)
    ]
    return sorted(rows, key=lambda row: -(row.last_used or 0))


def is_digest_prefix(text: str) -> bool:
    """Return whether `text` consists of hex digits."""
    return bool(text) and not text.lower().strip("0123456789abcdef")


def find_copies(layers: Layers, prefix: str) -> list[LayerEntry]:
    """Return each layer's copy of the only entry whose digest starts with `prefix`, or raise."""
    if not is_digest_prefix(prefix):
        raise CacheError(f"expected a digest or its first hex digits, got {prefix!r}")
    matches = [
        layer_entry
        for layer_entry in iterate_entries(layers)
        if layer_entry.entry_stat.digest.startswith(prefix.lower())
    ]
    digests = sorted({layer_entry.entry_stat.digest for layer_entry in matches})
    if not digests:
        raise CacheError(f"no entry's digest starts with {prefix}")
    if len(digests) > 1:
        examples = ", ".join(digest[: len(prefix) + 7] for digest in digests[:5])
        raise CacheError(
            f"{prefix} is ambiguous: {len(digests)} digests start with it ({examples})"
        )
    return matches


def inspect_entry(layers: Layers, prefix: str) -> InspectedEntry:
    """Return the only entry whose digest starts with `prefix`, or raise `CacheError`."""
    layer_entry = find_copies(layers, prefix)[0]
    try:
        return layer_entry.inspect_entry()
    except (OSError, CacheError) as error:
        digest = layer_entry.entry_stat.digest
        raise CacheError(f"entry {digest[:8]} {format_read_error(error)}") from None


def collect_stats(layers: Layers) -> Stats:
    """Scan the writable directory and read its counters."""
    entry_stats = layers.store.list_stats() if layers.store else []
    evictable_sizes = [entry_stat.size_bytes for entry_stat in entry_stats if not entry_stat.keep]
    pinned_sizes = [entry_stat.size_bytes for entry_stat in entry_stats if entry_stat.keep]
    counts = layers.counters.read_counts()
    counter_names = (
        "disk_hits",
        "source_hits",
        "builds",
        "failed_builds",
        "failed_writes",
        "evictions",
    )
    return Stats(
        entries=len(evictable_sizes),
        size_bytes=sum(evictable_sizes),
        kept_entries=len(pinned_sizes),
        kept_bytes=sum(pinned_sizes),
        max_entries=layers.max_entries,
        max_bytes=layers.max_bytes,
        build_s=counts["build_us"] / 1e6,
        saved_s=counts["saved_us"] / 1e6,
        **{name: counts[name] for name in (*counter_names, *MISS_CAUSES)},
    )
