"""Keeps the values that a layer norm normalizes in scratch memory between its forward passes."""

from __future__ import annotations

from primkey.primitives.codegen.conversions import get_storage_type
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.values import Value, load
from primkey.primitives.cpu.codegen.emitter import store_if
from primkey.primitives.cpu.codegen.frontend import as_value
from primkey.primitives.cpu.traits import get_cached_input_dtype

from .context import KernelContext


def _get_address(ctx: KernelContext, fragment: Fragment, item_bytes: int) -> Value:
    _, j, k, _ = fragment.coord
    index = (j - ctx.first_channel) * ctx.params.spatial_size + k
    return index * item_bytes + (ctx.scratch + ctx.params.input_cache_offset)


def store_cached_input(ctx: KernelContext, fragment: Fragment) -> None:
    """Store the bits that `fragment` normalizes, if the launch has a cache for them."""
    if dtype := get_cached_input_dtype(fragment.kernel):
        has_cache = as_value(ctx.params.input_cache_offset).not_equals(0)
        address = _get_address(ctx, fragment, dtype.bits // 8)
        store_if(has_cache, address, fragment.compute_input_bits(), fragment.coord.valid_lanes)


def load_cached_input(ctx: KernelContext, fragment: Fragment) -> None:
    """Give `fragment` the bits that `store_cached_input` stored."""
    dtype = get_cached_input_dtype(fragment.kernel)
    assert dtype is not None
    address = _get_address(ctx, fragment, dtype.bits // 8)
    bits = load(address, get_storage_type(dtype), fragment.lanes, fragment.coord.valid_lanes)
    fragment.input_bits = bits
