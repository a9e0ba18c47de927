"""Stores the fastest configurations that `primkey tune` measured, in the kernel cache."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, reduce
from operator import and_

from primkey.primitives.cache import default_cache
from primkey.primitives.jit import toolchain
from primkey.primitives.keys import GpuConfig, HwParams, NormKernel
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.program_table import clear_programs
from primkey.primitives.trace.symbolic import get_example_value
from primkey.serial import DecodeError, deserialize, record, serialize

from .size_classes import compute_class_key, specialize_layout


@record("primkey.TuningKey")
class TuningKey:
    """Identifies a tuning result by its layout, its GPU and the digest of the kernel sources."""

    kernel: NormKernel
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    target: HwParams
    sources: str

    @property
    def label(self) -> str:
        """A short description for cache listings."""
        return f"tuning of {self.kernel.label} {'x'.join(map(str, self.sizes[:3]))}"


def _get_sizes(layout: IndexLayout) -> tuple[int, ...]:
    return layout.batch_size, layout.channel_count, layout.spatial_size, layout.reduction_size


def _make_tuning_key(layout: IndexLayout, hw: HwParams) -> TuningKey:
    strides = tuple(layout.list_strides())
    sources = toolchain.get_source_digest("gpu")
    return TuningKey(layout.kernel, _get_sizes(layout), strides, hw, sources)


def store_tuned_config(layout: IndexLayout, hw: HwParams, config: GpuConfig) -> bool:
    """Store `config` as a pinned cache entry, and return whether it was written to disk."""
    is_saved = default_cache().put(_make_tuning_key(layout, hw), serialize(config), keep=True)
    clear_programs()
    return is_saved


@lru_cache(4096)
def _decode_tuning_key(serialized_key: bytes) -> TuningKey | None:
    with suppress(DecodeError):  # any other pinned entry
        return deserialize(TuningKey, serialized_key)
    return None


def list_tuning_keys(kernel: NormKernel) -> list[TuningKey]:
    """Return the keys of the tuning results of `kernel`, in the cache and its sources."""
    keys = map(_decode_tuning_key, default_cache().list_pinned_keys())
    sources = toolchain.get_source_digest("gpu")
    return [key for key in keys if key and key.sources == sources and key.kernel == kernel]


def _matches_layout(key: TuningKey, layout: IndexLayout) -> bool:
    """Return whether `key` has the sizes and strides of `layout`, with at most one guard."""
    batch_size, channel_count, spatial_size, _ = key.sizes
    tuned_layout = layout._replace(
        batch_size=batch_size, channel_count=channel_count, spatial_size=spatial_size
    )
    # A subprogram is only called with its own class key, so it needs no guard against others.
    if get_example_value(compute_class_key(tuned_layout)) != get_example_value(
        compute_class_key(layout)
    ):
        return False
    actual_values = (*_get_sizes(layout), *layout.list_strides())
    pairs = zip(actual_values, key.sizes + key.strides, strict=True)
    return bool(reduce(and_, (actual == tuned for actual, tuned in pairs)))


def load_tuned_config(
    layout: IndexLayout, hw: HwParams, tuning_keys: Iterable[TuningKey] | None = None
) -> GpuConfig | None:
    """Return the configuration that was tuned for `layout` on `hw`, or None.

    A symbolic `layout` needs the result of `list_tuning_keys`, or else it is specialized.
    """
    if tuning_keys is not None and not any(
        key.target == hw and _matches_layout(key, layout) for key in tuning_keys
    ):
        return None
    payload = default_cache().get(_make_tuning_key(specialize_layout(layout), hw))
    try:
        return None if payload is None else deserialize(GpuConfig, payload)
    except DecodeError:
        return None
