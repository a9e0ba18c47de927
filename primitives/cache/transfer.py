"""Exports a cache to a bundle and imports one, as a local file or at a URL."""

import hashlib
import os
import string
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from . import bundle, remote
from .entry import Entry, compute_digest
from .errors import BundleError, CacheError, DamagedEntryError, NewerFormatError
from .eviction import Usage
from .files import open_regular_file, write_atomically
from .inspection import LayerEntry, format_read_error, iterate_entries, matches_filters
from .layers import Layers
from .maintenance import Fault
from .store import Store

# A download may exceed the size limit by this much, for the index and for pinned entries.
_DOWNLOAD_ALLOWANCE_BYTES = 64 << 20
# No kernel of any target can be launched without this entry, so no filter excludes it.
_HOST_INTERPRETER_LABEL = "host interpreter"


class ExportResult(NamedTuple):
    """The bundle that was written, and the entries that had to be left out."""

    entries: int
    size_bytes: int
    sha256: str
    skipped: list[Fault]


class ImportResult(NamedTuple):
    """Counts of an import. `conflicts` lists the digests of local pinned entries that differ."""

    added: int
    present: int
    conflicts: list[str]
    size_bytes: int


def export_bundle(
    layers: Layers, destination: str, match: str | None, target: str | None, timeout_s: float
) -> ExportResult:
    """Write the entries of all layers that pass `match` and `target` to `destination`."""
    path = remote.parse_local_path(destination)
    if path is not None:
        if os.path.isdir(path):
            raise BundleError(f"{destination} is a directory; name the bundle file to write")
        if not os.path.isdir(os.path.dirname(path)):
            raise BundleError(f"cannot write {destination}: its directory does not exist")
        if os.path.exists(path):
            with open_regular_file(path)[0] as file:
                _check_replaceable(destination, file.read(len(bundle.MAGIC)))
        return _write_bundle_file(layers, path, match, target)
    with tempfile.TemporaryDirectory(prefix="primkey-") as directory:
        path = os.path.join(directory, "bundle")
        exported = _write_bundle_file(layers, path, match, target)
        remote.upload_file(path, destination, timeout_s, len(bundle.MAGIC), _check_replaceable)
        return exported


def import_bundle(
    layers: Layers, source: str, sha256: str | None, replace: bool, timeout_s: float
) -> ImportResult:
    """Verify the whole bundle `source`, then copy its entries into the writable directory."""
    if sha256 is not None and (len(sha256) != 64 or sha256.strip(string.hexdigits)):
        raise BundleError(f"sha256: expected 64 hex digits, got {sha256!r}")
    path = remote.parse_local_path(source)
    if path is not None:
        return _import_file(layers, path, source, sha256, replace)
    name = remote.redact_urls(source)
    if sha256 is None and remote.is_unencrypted(source):
        raise BundleError(
            f"anyone on the network could replace {name} with other code; "
            "pass the --sha256 that `primkey cache export` printed, or use https"
        )
    with tempfile.TemporaryDirectory(prefix="primkey-") as directory:
        path = os.path.join(directory, "bundle")
        remote.download_file(source, path, timeout_s, layers.max_bytes + _DOWNLOAD_ALLOWANCE_BYTES)
        return _import_file(layers, path, name, sha256, replace)


def _check_replaceable(name: str, prefix: bytes) -> None:
    if prefix not in (b"", bundle.MAGIC):
        raise BundleError(f"{name} exists and is not a bundle, so it is not overwritten")


def _write_bundle_file(
    layers: Layers, path: str, match: str | None, target: str | None
) -> ExportResult:
    skipped: list[Fault] = []
    # Export must fail on an untrusted directory, whose entries a bundle would make loadable, and
    # on an unreadable source, whose entries would be missing.
    for layer in layers:
        if layer is not layers.store or os.path.exists(layer.path):
            layer.check_access()
    with write_atomically(path, durable=True) as file:
        entry_count = bundle.write_bundle(file, _select_entries(layers, match, target, skipped))
        if not entry_count:
            reason = "no entry matches" if match or target else "the cache has no intact entry"
            raise CacheError(f"nothing to export: {reason}")
    return ExportResult(entry_count, os.path.getsize(path), _compute_sha256(path), skipped)


def _select_entries(
    layers: Layers, match: str | None, target: str | None, skipped: list[Fault]
) -> Iterator[Entry]:
    """Yield the first intact entry of each digest, sorted. Append faults to `skipped`."""
    rows = [(each, info) for each in iterate_entries(layers) if (info := each.read_info())]
    has_match = any(matches_filters(info, match, target) for _, info in rows)
    previous_digest = None
    for layer_entry, info in sorted(rows, key=lambda row: row[1].digest):
        is_required = has_match and info.label == _HOST_INTERPRETER_LABEL
        is_selected = info.problem or is_required or matches_filters(info, match, target)
        if info.digest == previous_digest or not is_selected:
            continue
        try:
            layer_entry.read_verified()
            entry = layer_entry.layer.find_entry(layer_entry.entry_stat.digest)
        except FileNotFoundError:
            continue
        except (OSError, CacheError) as error:
            skipped.append(
                Fault(
                    layer_entry.layer.path, layer_entry.entry_stat.digest, format_read_error(error)
                )
            )
            continue
        if entry:
            previous_digest = layer_entry.entry_stat.digest
            yield entry


def _import_file(
    layers: Layers, path: str, name: str, sha256: str | None, replace: bool
) -> ImportResult:
    if os.path.isdir(path):
        raise BundleError(
            f"{name} is a directory, not a bundle; name it in PRIMKEY_CACHE_SOURCES, "
            "or make a bundle of it with `primkey cache export --cache`"
        )
    if sha256 is not None and (actual_sha256 := _compute_sha256(path)) != sha256.lower():
        raise BundleError(f"{name} has SHA-256 {actual_sha256}, not {sha256.lower()}")
    entries = _read_verified_entries(
        bundle.Bundle(path, name), name, Usage(layers.max_entries, layers.max_bytes)
    )
    store = layers.get_writable_store()
    store.create_directories()
    added_count = present_count = size_bytes = 0
    conflicts = []
    try:
        for entry, entry_bytes in entries:
            digest = compute_digest(entry.key)
            local_entry = _find_usable_entry(store, digest, entry.key)
            if (
                local_entry
                and local_entry.header.keep
                and not _has_same_value(local_entry, entry)
                and not replace
            ):
                conflicts.append(digest)
            elif (
                local_entry
                and _has_same_value(local_entry, entry)
                and local_entry.header.keep >= entry.header.keep
            ):
                store.touch_entry(digest, local_entry.header.keep)
                present_count += 1
            else:
                layers.insert_entry(entry, evict=False)
                added_count += 1
                size_bytes += entry_bytes
    finally:
        protected_digests = {compute_digest(entry.key) for entry, _ in entries}
        layers.counters.add_counts(
            evictions=layers.evictor.evict_entries(layers.evictor.limit, protected_digests)
        )
    return ImportResult(added_count, present_count, conflicts, size_bytes)


def _read_verified_entries(
    source: bundle.Bundle, name: str, limit: Usage
) -> list[tuple[Entry, int]]:
    """Read and verify every entry with its size, so that a later file change has no effect."""
    entry_stats = source.list_stats()
    required = Usage.from_stats(entry_stat for entry_stat in entry_stats if not entry_stat.keep)
    if not required.is_within(limit):
        raise BundleError(
            f"{name} holds {required.entries} entries in {required.size_bytes} bytes, "
            f"and the cache is limited to {limit.entries} in {limit.size_bytes}; "
            "raise PRIMKEY_CACHE_MAX_BYTES, or name the bundle in PRIMKEY_CACHE_SOURCES instead"
        )
    entries = []
    for entry_stat in entry_stats:
        try:
            entry, _ = LayerEntry(source, entry_stat).read_verified()
            entries.append((entry, entry_stat.size_bytes))
        except (DamagedEntryError, NewerFormatError) as error:
            raise BundleError(f"{name} is refused: entry {entry_stat.digest[:8]} {error}") from None
    return entries


def _find_usable_entry(store: Store, digest: str, key: bytes) -> Entry | None:
    try:
        entry = store.find_entry(digest)
    except CacheError:  # corrupt, untrusted or in a newer format: the bundle's entry replaces it
        return None
    return entry if entry and entry.key == key else None


def _compute_sha256(path: str) -> str:
    with open_regular_file(path)[0] as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_same_value(left: Entry, right: Entry) -> bool:
    return (left.payload, left.header.is_value) == (right.payload, right.header.is_value)
