"""`KernelCache`: builds each key once, and shares it across threads, processes and machines."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from primkey.primitives import settings
from primkey.serial import describe, diff, serialize

from . import entry as entry_format
from . import payloads
from .entry import Entry, Header
from .errors import CacheError, CompileDisabledError, LoadError
from .layers import Hit, Layers, Miss
from .loader_identity import compute_identity
from .lru import LruCache
from .single_flight import SingleFlight

if TYPE_CHECKING:
    from pathlib import Path

    from primkey.serial import Difference

    from .inspection import EntryInfo, InspectedEntry, Stats
    from .maintenance import RemovalResult, VerifyResult
    from .misses import BuildExplanation, LookupExplanation
    from .transfer import ExportResult, ImportResult


DEFAULT_MAX_ENTRIES = 20_000
DEFAULT_MAX_LOADED = 1024
DEFAULT_TIMEOUT_S = 60.0


class Loaded[T](NamedTuple):
    """A loader's result, and the origin of its payload: "memory", "disk", "source" or "built"."""

    value: T
    outcome: str


class _LoadKey(NamedTuple):
    """Identifies a loaded value in memory."""

    serialized_key: bytes
    loader_identity: Hashable
    keep: bool


class _Request(NamedTuple):
    """A key, and how to build and store its value on a miss."""

    key: object
    serialized_key: bytes
    build: Callable[[], object]
    keep: bool


class KernelCache:
    """Maps keys, which are any values that `primkey.serial` can serialize, to bytes or such values.

    `path` is the writable directory, and `sources` are read-only directories and bundles that are
    searched after it. These, `max_bytes` and `no_compile` default to their ``PRIMKEY_*`` variables.
    `max_loaded` limits the number of values that `load` holds in memory. No file is created until
    the cache is used.

    A storage error never propagates from a lookup or a build: it costs time and emits one
    `CacheWarning`. An instance may be shared by threads and inherited by forked processes.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        sources: Iterable[str | os.PathLike[str]] | None = None,
        max_bytes: int | None = None,
        max_entries: int = DEFAULT_MAX_ENTRIES,
        max_loaded: int = DEFAULT_MAX_LOADED,
        no_compile: bool | None = None,
    ) -> None:
        settings.require_supported_platform()
        if isinstance(sources, str | os.PathLike):
            raise TypeError("sources: expected a list of paths, got a single path")
        if max_bytes is None:
            max_bytes = settings.get_cache_max_bytes()
        limits = {"max_bytes": max_bytes, "max_entries": max_entries, "max_loaded": max_loaded}
        for name, limit in limits.items():
            if not isinstance(limit, int) or limit < 0:
                raise ValueError(f"{name}: expected an integer >= 0, got {limit!r}")
        self._layers = Layers(
            settings.get_cache_dir() if path is None else settings.resolve_local_path("path", path),
            settings.get_cache_sources()
            if sources is None
            else tuple(settings.resolve_local_path("sources", source) for source in sources),
            max_bytes,
            max_entries,
        )
        self._no_compile = no_compile
        self._loaded: LruCache[_LoadKey, Loaded[object]] = LruCache(max_loaded)
        self._loads: SingleFlight[Loaded[object]] = SingleFlight()
        self._builds: SingleFlight[Hit] = SingleFlight()

    @classmethod
    def from_bundle(cls, path: str | os.PathLike[str]) -> KernelCache:
        """Return a read-only cache whose only layer is the bundle at `path`."""
        cache = cls(sources=())
        bundle = settings.resolve_local_path("path", path)
        cache._layers = Layers(None, (bundle,), cache.max_bytes, DEFAULT_MAX_ENTRIES)
        return cache

    def __repr__(self) -> str:
        store = self._layers.store
        return f"KernelCache({store and store.path!r})"

    def get_or_build[T](self, key: object, build: Callable[[], T], *, keep: bool = False) -> T:
        """Return the value of `key`, calling `build()` on a miss. `keep` pins the entry.

        The value is bytes, or anything serializable. It is returned as it is read back, on a miss
        too, so a list becomes a tuple.

        Concurrent callers wait for one build. If it fails, nothing is stored: its exception reaches
        the waiting threads, and a `BuildError` the waiting processes.
        """
        request = _Request(key, serialize(key), build, keep)
        return cast("T", self._load_value(request, lambda value: value).value)

    def load[V, T](
        self, key: object, build: Callable[[], V], loader: Callable[[V], T], *, keep: bool = False
    ) -> Loaded[T]:
        """Return `loader(value)` for the value of `get_or_build`, memoized by key and loader.

        Equivalent loaders share a result: see `loader_identity`. If `loader` raises `LoadError` on
        a stored value, the key is rebuilt once.
        """
        request = _Request(key, serialize(key), build, keep)
        load_key = _LoadKey(request.serialized_key, compute_identity(loader), keep)
        loaded = self._loaded.get_value(load_key)
        if loaded is None:
            loaded, is_owner = self._loads.run_once(
                load_key, lambda: self._load_and_memoize(request, load_key, loader)
            )
            if not is_owner:
                loaded = Loaded(loaded.value, "memory")
        return cast("Loaded[T]", loaded)

    def get(self, key: object) -> Any:
        """Return the value of `key`, or None. This neither builds nor updates the counters."""
        lookup = self._layers.find_entry(serialize(key))
        with suppress(LoadError):
            return payloads.decode_value(lookup.entry) if isinstance(lookup, Hit) else None
        return None

    def __contains__(self, key: object) -> bool:
        return isinstance(self._layers.find_entry(serialize(key)), Hit)

    def put(self, key: object, payload: object, keep: bool = True) -> bool:
        """Store `payload` under `key`, replacing any entry. Return whether it reached the disk.

        `payload` is bytes or any serializable value. `keep` pins the entry, as for tuning results:
        eviction and a plain `clear` skip it.
        """
        serialized_key = serialize(key)
        is_saved = self._layers.save_entry(_make_entry(key, serialized_key, payload, 0, keep))
        for load_key, _ in self._loaded.list_items():
            if load_key.serialized_key == serialized_key:
                self._loaded.discard_key(load_key)
        return is_saved

    def list_pinned_keys(self) -> list[bytes]:
        """Return the serialized keys of the pinned entries in the directory and the sources."""
        return self._layers.list_pinned_keys()

    @property
    def path(self) -> Path:
        """The writable directory."""
        from pathlib import Path

        return Path(self._layers.get_writable_store().path)

    @property
    def sources(self) -> tuple[str, ...]:
        """The read-only directories and bundles."""
        return self._layers.sources

    @property
    def locations(self) -> tuple[str, ...]:
        """The writable directory, if there is one, and then the sources."""
        return tuple(layer.path for layer in self._layers)

    @property
    def max_bytes(self) -> int:
        """The size limit of the writable directory. Pinned entries do not count towards it."""
        return self._layers.max_bytes

    def require_writable(self) -> None:
        """Raise `CacheError` or `OSError` unless entries can be written to disk."""
        store = self._layers.get_writable_store()
        store.create_directories()
        if not os.access(store.path, os.W_OK):
            raise CacheError(f"cannot write to {store.path}")

    def get_entry_path(self, key: object) -> Path:
        """Return the file in the writable directory that holds, or would hold, `key`."""
        from pathlib import Path

        store = self._layers.get_writable_store()
        digest = entry_format.compute_digest(serialize(key))
        return Path(
            store.get_entry_path(digest, keep=os.path.exists(store.get_entry_path(digest, True)))
        )

    # The methods below import their modules when called, so that a warm start does not.

    def entries(self, *, match: str | None = None, target: str | None = None) -> list[EntryInfo]:
        """List the entries of the directory and the sources, most recently used first.

        `match` is a label substring or a digest prefix; `target` is a glob pattern.
        """
        from .inspection import list_entries

        return list_entries(self._layers, match, target)

    def inspect(self, digest: str) -> InspectedEntry:
        """Return the key and payload of the entry whose hex digest starts with `digest`."""
        from .inspection import inspect_entry

        return inspect_entry(self._layers, digest)

    def diff(self, left: str, right: str) -> list[Difference]:
        """Return the key fields that differ between the digest prefixes `left` and `right`."""
        return diff(self.inspect(left).tree, self.inspect(right).tree)

    def why(self, key: object) -> LookupExplanation:
        """Report whether `key` is cached and, if not, how the nearest entry differs from it."""
        from .misses import explain_lookup

        serialized_key = serialize(key)
        return explain_lookup(
            self._layers,
            serialized_key,
            _get_label(key, serialized_key),
            self._layers.find_entry(serialized_key, peek=True),
        )

    def why_built(self, name: str) -> list[BuildExplanation]:
        """Report how the latest entry of each function `name` differs from its nearest entry.

        `name` may instead be a digest prefix, which selects one entry.
        """
        from .misses import explain_builds

        return explain_builds(self._layers, name)

    def stats(self) -> Stats:
        """Return the directory's usage, and the counters summed over all processes."""
        from .inspection import collect_stats

        return collect_stats(self._layers)

    def reset_stats(self) -> None:
        """Set every counter to zero."""
        self._layers.counters.reset_counts()

    def verify(self) -> VerifyResult:
        """Check every entry of the directory and the sources. This changes nothing."""
        from .maintenance import verify_entries

        return verify_entries(self._layers)

    def prune(
        self,
        *,
        max_bytes: int | None = None,
        unused_for_s: float | None = None,
        dry_run: bool = False,
    ) -> RemovalResult:
        """Remove corrupt entries, those idle for `unused_for_s`, and LRU ones over the limit."""
        from .maintenance import prune_entries

        return prune_entries(self._layers, max_bytes, unused_for_s, dry_run)

    def remove(self, *digests: str) -> RemovalResult:
        """Remove the entries, pinned or not, whose hex digests start with each of `digests`.

        Nothing is removed unless each prefix names one entry of the writable directory.
        """
        from .maintenance import remove_entries

        self._loaded.clear_items()
        return remove_entries(self._layers, digests)

    def clear(self, *, everything: bool = False) -> RemovalResult:
        """Remove the evictable entries, and every loaded value from memory.

        `everything` also removes the pinned entries and the counters.
        """
        from .maintenance import clear_entries

        self._loaded.clear_items()
        return clear_entries(self._layers, everything)

    def export_bundle(
        self,
        destination: str | os.PathLike[str],
        *,
        match: str | None = None,
        target: str | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> ExportResult:
        """Write what `entries` lists as one bundle, to a file or an fsspec URL."""
        from .transfer import export_bundle

        return export_bundle(self._layers, os.fspath(destination), match, target, timeout_s)

    def import_bundle(
        self,
        source: str | os.PathLike[str],
        *,
        sha256: str | None = None,
        replace: bool = False,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> ImportResult:
        """Copy a bundle's entries into the directory. Whoever wrote it can run code here.

        A damaged bundle raises `BundleError` and changes nothing. A pinned entry that differs from
        the bundle's stays as it is, unless `replace` is set.
        """
        from .transfer import import_bundle

        return import_bundle(self._layers, os.fspath(source), sha256, replace, timeout_s)

    def _load_and_memoize(
        self, request: _Request, load_key: _LoadKey, loader: Callable[[Any], object]
    ) -> Loaded[object]:
        if loaded := self._loaded.get_value(load_key):
            return loaded
        loaded = self._load_value(request, loader)
        self._loaded.put_value(load_key, Loaded(loaded.value, "memory"))
        return loaded

    def _load_value(self, request: _Request, loader: Callable[[Any], object]) -> Loaded[object]:
        """Run `loader` on the value of `request`, skipping stored payloads that it rejects."""
        rejected_payloads: frozenset[bytes] = frozenset()
        load_error = None
        while True:
            try:
                entry, outcome = self._find_or_build(request, rejected_payloads)
            except CompileDisabledError as error:
                raise error from load_error
            try:
                value = loader(payloads.decode_value(entry))
            except LoadError as error:
                if outcome == "built":
                    raise
                rejected_payloads |= {entry.payload}
                load_error = error
                continue
            if request.keep and not entry.header.keep and outcome != "source":
                self._layers.save_entry(entry._replace(header=entry.header._replace(keep=True)))
            return Loaded(value, outcome)

    def _find_or_build(self, request: _Request, rejected_payloads: frozenset[bytes]) -> Hit:
        key, serialized_key, _, _ = request
        lookup = self._layers.find_entry(serialized_key, rejected_payloads)
        if isinstance(lookup, Hit):
            return self._record_hit(lookup)
        if settings.is_compile_disabled() if self._no_compile is None else self._no_compile:
            from .misses import explain_lookup, format_compile_disabled_error

            self._layers.counters.add_counts(**{lookup.cause: 1})
            explanation = explain_lookup(
                self._layers, serialized_key, _get_label(key, serialized_key), lookup
            )
            raise CompileDisabledError(format_compile_disabled_error(explanation))
        miss = lookup
        hit, _ = self._builds.run_once(
            serialized_key, lambda: self._build_and_save(request, rejected_payloads, miss)
        )
        return hit

    def _build_and_save(
        self, request: _Request, rejected_payloads: frozenset[bytes], miss: Miss
    ) -> Hit:
        from .build_lock import hold_build_lock

        key, serialized_key, build, keep = request
        layers = self._layers
        digest = entry_format.compute_digest(serialized_key)
        with hold_build_lock(layers.store, digest) if layers.store else nullcontext():
            lookup = layers.find_entry(serialized_key, rejected_payloads)
            if isinstance(lookup, Hit):
                return self._record_hit(lookup)
            layers.counters.add_counts(**{miss.cause: 1})
            start_ns = time.perf_counter_ns()
            try:
                with payloads.allow_large_values():  # a record checks its size when it is created
                    value = build()
            except Exception:
                layers.counters.add_counts(failed_builds=1)
                raise
            build_us = (time.perf_counter_ns() - start_ns) // 1000
            entry = _make_entry(key, serialized_key, value, build_us, keep)
            layers.save_entry(entry, replace_pinned=miss.cause in ("corrupt", "rejected"))
            layers.counters.add_counts(builds=1, build_us=build_us)
            return Hit(entry, "built")

    def _record_hit(self, hit: Hit) -> Hit:
        if hit.outcome != "memory":
            hits = {f"{hit.outcome}_hits": 1}
            self._layers.counters.add_counts(**hits, saved_us=hit.entry.header.build_us)
        return hit


def _get_label(key: object, serialized_key: bytes) -> str:
    label = getattr(key, "label", None)
    if isinstance(label, str):
        return label
    from .key_trees import format_inline

    return format_inline(describe(serialized_key))


def _make_entry(
    key: object, serialized_key: bytes, value: object, build_us: int, keep: bool
) -> Entry:
    label = _get_label(key, serialized_key)
    payload, is_value = payloads.encode_value(value, label)
    target = getattr(key, "target", "")
    target = getattr(target, "target", target)  # a GPU model is listed under its architecture
    target = getattr(target, "name", target)
    header = Header(label, target if isinstance(target, str) else "", build_us, keep, is_value)
    return Entry(serialized_key, payload, header)


class _DefaultCache(NamedTuple):
    environment: tuple[str | None, ...]
    cache: KernelCache


_default: _DefaultCache | None = None


def default_cache() -> KernelCache:
    """Return the cache of primkey's own kernels. It is recreated when its variables change."""
    global _default
    environment = settings.get_cache_environment()
    if _default is None or _default.environment != environment:
        created = _DefaultCache(environment, KernelCache())
        # The constructor may import and so switch threads. All threads must share one instance.
        if _default is None or _default.environment != environment:
            _default = created
    return _default.cache
