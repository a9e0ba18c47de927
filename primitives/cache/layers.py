"""Lookup and insertion over the cache layers: the writable store, then the read-only sources."""

import errno
import os
import warnings
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from . import entry as entry_format
from .counters import Counters
from .entry import Entry
from .errors import (
    BundleError,
    CacheError,
    CacheWarning,
    DamagedEntryError,
    NewerFormatError,
    UntrustedError,
)
from .lru import LruCache
from .store import Store

if TYPE_CHECKING:
    from .bundle import Bundle
    from .eviction import Evictor

MAX_UNSAVED_ENTRIES = 1024
NO_DIRECTORY_MESSAGE = "there is no home directory to hold a cache; set PRIMKEY_CACHE_DIR"


class Hit(NamedTuple):
    """An entry and where it came from: "memory", "disk", "source" or "built"."""

    entry: Entry
    outcome: str


class Miss(NamedTuple):
    """A failed lookup. `cause` is one of `MISS_CAUSES`, and `detail` is an optional message."""

    cause: str
    detail: str = ""


class Layers:
    """Finds and saves entries. A storage error is counted and warned about once, not raised."""

    def __init__(
        self, path: str | None, sources: tuple[str, ...], max_bytes: int, max_entries: int
    ) -> None:
        self.store = None if path is None else Store(path, private=True)
        self.sources = sources
        self.max_bytes = max_bytes
        self.max_entries = max_entries
        self.counters = Counters(self.store)
        self.unsaved: LruCache[bytes, Entry] = LruCache(MAX_UNSAVED_ENTRIES)
        self._open_bundles: dict[str, Store | Bundle] = {}
        self._pinned_keys: dict[str, bytes] = {}  # by digest
        self._evictor: Evictor | None = None
        self._warned_categories: dict[str, object] = {}

    def __iter__(self) -> "Iterator[Store | Bundle]":
        """Yield the layers in lookup order."""
        if self.store:
            yield self.store
        for path in self.sources:
            yield self._open_bundles.get(path) or self._open_source(path)

    @property
    def evictor(self) -> "Evictor":
        """The `Evictor` of the writable store, created on first use."""
        if self._evictor is None:
            from .eviction import Evictor, Usage

            self._evictor = Evictor(
                self.get_writable_store(), Usage(self.max_entries, self.max_bytes)
            )
        return self._evictor

    def get_writable_store(self) -> Store:
        """Return the writable store, or raise `CacheError` if there is none."""
        if self.store is None:
            raise CacheError(NO_DIRECTORY_MESSAGE)
        return self.store

    def find_entry(
        self, key: bytes, rejected_payloads: Container[bytes] = (), *, peek: bool = False
    ) -> Hit | Miss:
        """Return the first intact entry of `key` whose payload is not in `rejected_payloads`.

        Unless `peek` is set, this updates the last use of a hit and removes a corrupt entry.
        """
        if (entry := self.unsaved.get_value(key)) and entry.payload not in rejected_payloads:
            return Hit(entry, "memory")
        digest = entry_format.compute_digest(key)
        miss = None
        for layer in self:
            lookup = self._find_in_layer(layer, digest, peek)
            if isinstance(lookup, Entry):
                if lookup.key != key:
                    lookup = Miss("collision", "another key is stored under its digest")
                elif lookup.payload in rejected_payloads:
                    lookup = Miss("rejected", "its stored code could not be loaded")
                elif self.store and layer is self.store:
                    if not peek:
                        self.store.touch_entry(digest, lookup.header.keep)
                    return Hit(lookup, "disk")
                else:
                    return Hit(lookup, "source")
            miss = miss or lookup
        return miss or Miss("absent")

    def list_pinned_keys(self) -> list[bytes]:
        """Return the keys of the usable pinned entries. Each entry is read once per instance."""
        keys = [key for key, entry in self.unsaved.list_items() if entry.header.keep]
        for layer in self:
            with suppress(OSError, BundleError):  # a lookup in this layer warns about it
                for digest in layer.list_pinned_digests():
                    if digest not in self._pinned_keys:
                        entry = self._find_in_layer(layer, digest, peek=True)
                        if not isinstance(entry, Entry):
                            continue
                        self._pinned_keys[digest] = entry.key
                    keys.append(self._pinned_keys[digest])
        return keys

    def save_entry(self, entry: Entry, *, replace_pinned: bool = True) -> bool:
        """Write `entry`. If that fails, hold it in memory and return False."""
        try:
            self.insert_entry(entry, replace_pinned=replace_pinned)
        except (OSError, OverflowError, CacheError) as error:
            self.unsaved.put_value(entry.key, entry)
            self.counters.add_counts(failed_writes=1)
            self._warn_unusable(error)
            return False
        self.unsaved.discard_key(entry.key)
        return True

    def insert_entry(
        self, entry: Entry, *, replace_pinned: bool = True, evict: bool = True
    ) -> None:
        """Write `entry` and, if `evict` is set, enforce the limits. Storage errors propagate.

        An evictable entry replaces a pinned one only if `replace_pinned` is set.
        """
        store = self.get_writable_store()
        data = entry_format.encode_entry(entry)
        digest = entry_format.compute_digest(entry.key)
        keep = entry.header.keep
        if not keep and (len(data) > self.max_bytes or self.max_entries < 1):
            raise OSError(errno.EFBIG, f"an entry of {len(data)} bytes exceeds the cache's limits")
        store.create_directories()
        store.write_entry(digest, data, keep)
        if keep:
            store.try_remove_entry(digest, keep=False)
        elif replace_pinned:
            store.remove_entry(digest, keep=True)
        if evict and not keep:
            with suppress(OSError):
                if evicted_count := self.evictor.record_insert(digest, len(data)):
                    self.counters.add_counts(evictions=evicted_count)

    def warn_once(self, category: str, message: str) -> None:
        """Emit `message` as a `CacheWarning`, unless `category` already had one."""
        marker = object()
        if self._warned_categories.setdefault(category, marker) is marker:
            try:
                warnings.warn(message, CacheWarning, stacklevel=2)
            except CacheWarning:  # -W error must not turn a full disk into a lost result
                warnings.showwarning(message, CacheWarning, __file__, 0)

    def _find_in_layer(
        self, layer: "Store | Bundle", digest: str, peek: bool
    ) -> Entry | Miss | None:
        try:
            return layer.find_entry(digest)
        except DamagedEntryError as error:
            detail = f"entry {digest[:8]} in {layer.path} {error}"
            self.warn_once("corrupt", f"{detail}; ignoring it")
            if self.store and layer is self.store and not peek:
                self.store.try_remove_entry(digest, keep=False)
            return Miss("corrupt", detail)
        except NewerFormatError as error:
            return Miss("unreadable", f"entry {digest[:8]} in {layer.path} {error}")
        except UntrustedError as error:
            self.warn_once("unusable", f"not loading cached code: {error}")
            return Miss("untrusted", str(error))
        except (OSError, BundleError) as error:
            if layer is not self.store:
                self.warn_once(layer.path, f"skipping a cache source: {error}")
            elif isinstance(error, FileNotFoundError):
                return None
            return Miss("corrupt" if isinstance(error, BundleError) else "unreadable", str(error))

    def _warn_unusable(self, error: Exception) -> None:
        location = f" in {self.store.path}" if self.store else ""
        if self.store and not os.path.isabs(self.store.path):
            location += " (relative to a deleted working directory)"
        self.warn_once(
            "unusable", f"cannot save kernels{location}, so they stay in memory: {error}"
        )

    def _open_source(self, path: str) -> "Store | Bundle":
        if not os.path.isfile(path):
            # Not memoized: a path that is missing now may later be a bundle.
            return Store(path, private=False)
        from .bundle import Bundle

        return self._open_bundles.setdefault(path, Bundle(path))
