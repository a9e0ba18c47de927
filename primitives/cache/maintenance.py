"""Verifies a cache, and removes entries. Only entries and primkey's stale files are deleted."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from .errors import BundleError, CacheError, DamagedEntryError, UntrustedError
from .eviction import Usage, select_lru_victims
from .inspection import LayerEntry, find_copies, format_read_error
from .layers import Layers
from .store import EntryStat


class Fault(NamedTuple):
    """An error in one entry, or in a whole layer if `digest` is None."""

    location: str
    digest: str | None
    problem: str

    def __str__(self) -> str:
        if self.digest is None:
            return self.problem
        return f"entry {self.digest[:8]} in {self.location} {self.problem}"


class VerifyResult(NamedTuple):
    """The number of entries checked, and their faults."""

    checked: int
    faults: list[Fault]


class RemovalResult(NamedTuple):
    """The count and size of the removed entries. `spared` counts the remaining pinned entries."""

    entries: int
    size_bytes: int
    spared: int


def verify_entries(layers: Layers) -> VerifyResult:
    """Check every entry of every layer as far as that is possible without loading it."""
    checked_count = 0
    faults = []
    for layer in layers:
        is_trusted = True
        try:
            try:
                layer.check_access()
            except UntrustedError as error:
                is_trusted = False
                faults.append(Fault(layer.path, None, str(error)))
            entry_stats = layer.list_stats()
        except (OSError, BundleError) as error:
            if not (layer is layers.store and isinstance(error, FileNotFoundError)):
                prefix = f"{layer.path} " if isinstance(error, OSError) else ""
                faults.append(Fault(layer.path, None, prefix + format_read_error(error)))
            continue
        for entry_stat in entry_stats:
            try:
                LayerEntry(layer, entry_stat).read_verified()
                if is_trusted and layer is layers.store:
                    layer.find_entry(entry_stat.digest)
            except FileNotFoundError:
                continue
            except (OSError, CacheError) as error:
                faults.append(Fault(layer.path, entry_stat.digest, format_read_error(error)))
            checked_count += 1
    return VerifyResult(checked_count, faults)


def prune_entries(
    layers: Layers, max_bytes: int | None, unused_for_s: float | None, dry_run: bool
) -> RemovalResult:
    """Remove corrupt entries, those unused for `unused_for_s`, then LRU ones beyond the limits."""
    store = layers.get_writable_store()
    entry_stats = set(store.list_stats())
    victims = {
        entry_stat for entry_stat in entry_stats if _is_damaged(LayerEntry(store, entry_stat))
    }
    if unused_for_s is not None:
        cutoff_ns = time.time_ns() - unused_for_s * 1e9
        victims |= {
            stat for stat in entry_stats if not stat.keep and (stat.last_used_ns or 0) < cutoff_ns
        }
    limit = Usage(layers.max_entries, layers.max_bytes if max_bytes is None else max_bytes)
    victims.update(select_lru_victims(entry_stats - victims, limit))
    removed = RemovalResult(
        *Usage.from_stats(victims),
        spared=sum(entry_stat.keep for entry_stat in entry_stats - victims),
    )
    if not dry_run:
        _remove_entries(layers, victims)
    return removed


def clear_entries(layers: Layers, everything: bool) -> RemovalResult:
    """Remove every evictable entry, or with `everything` the pinned ones and the counters too."""
    for key, entry in layers.unsaved.list_items():
        if everything or not entry.header.keep:
            layers.unsaved.discard_key(key)
    entry_stats = layers.get_writable_store().list_stats()
    victims = [entry_stat for entry_stat in entry_stats if everything or not entry_stat.keep]
    _remove_entries(layers, victims)
    if everything:
        layers.counters.reset_counts()
    return RemovalResult(*Usage.from_stats(victims), spared=len(entry_stats) - len(victims))


def remove_entries(layers: Layers, prefixes: Iterable[str]) -> RemovalResult:
    """Remove the entry that each digest prefix in `prefixes` names, after finding all of them."""
    store = layers.get_writable_store()
    victims: set[EntryStat] = set()
    for prefix in prefixes:
        copies = find_copies(layers, prefix)
        if copies[0].layer is not store:
            raise CacheError(f"entry {prefix} is in the read-only source {copies[0].layer.path}")
        victims.update(copy.entry_stat for copy in copies if copy.layer is store)
    _remove_entries(layers, victims)
    return RemovalResult(*Usage.from_stats(victims), spared=0)


def _is_damaged(layer_entry: LayerEntry) -> bool:
    try:
        layer_entry.read_verified()
    except (OSError, CacheError) as error:
        # An I/O error may be transient, and another release may read a newer format.
        return isinstance(error, DamagedEntryError)
    return False


def _remove_entries(layers: Layers, victims: Iterable[EntryStat]) -> None:
    store = layers.get_writable_store()
    try:
        for entry_stat in victims:
            store.remove_entry(entry_stat.digest, entry_stat.keep)
    finally:
        store.remove_stale_files()
        layers.evictor.reset_ledger()
