"""Loop peeling for channels-first tensors whose channels do not start on a vector boundary.

The body of a channel's contiguous segment is whole vectors, from its first aligned address on.
Every segment has equally many, and so equally many elements in its head and tail together. Those
bypass the pipeline: they are loaded where they are used, `PEEL_UNROLL` at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import cast

from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs
from primkey.primitives.codegen.numba_bridge import Tree, map_tree
from primkey.primitives.codegen.values import Value, make_constant, where
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import KernelContext, get_i32_params, is_less_i32, to_i64
from primkey.primitives.gpu.pipeline_buffers import get_alignment_reference
from primkey.primitives.gpu.resources import PEEL_UNROLL
from primkey.primitives.keys import GpuVariant, NormKernel

from .tiles import ThreadTile, make_tile_fragment


def compute_head_size(
    kernel: NormKernel, variant: GpuVariant, thread_tile: ThreadTile, sample_index: Value
) -> Value:
    """Return the number of elements before the body of the thread's segment in one sample."""
    kernel_args = KernelArgs(kernel, thread_tile.arguments)
    name = get_alignment_reference(kernel, variant)
    sample_stride, _ = kernel_args.strides[name]
    address = kernel_args.base_addresses[name].to("i32") + sample_index * sample_stride.to("i32")
    log2_item_bytes = (kernel_args.operands[name].dtype.bits // 8).bit_length() - 1
    return ((0 - address) >> log2_item_bytes) & (variant.vector - 1)


def build_peeled_loop[Invariants, State](
    kernel: NormKernel,
    variant: GpuVariant,
    emit_body: Callable[[Fragment, Invariants, State], State],
) -> Callable[[KernelContext, ThreadTile, Invariants, State], State]:
    """Build a loop of `state = emit_body(fragment, invariants, state)` over peeled elements."""
    if not variant.is_peeled:
        return intrinsic(lambda ctx, thread_tile, invariants, state: state)

    def make_fragment(ctx: KernelContext, thread_tile: ThreadTile, index: Value) -> Fragment:
        params = get_i32_params(ctx)
        sample_index, position = fast_divmod(
            index, params.peeled_size, ctx.params.peeled_size_divmod
        )
        is_head = position < compute_head_size(kernel, variant, thread_tile, sample_index)
        position = where(is_head, position, position + params.aligned_size)
        coord = Coord(
            to_i64(sample_index),
            make_constant("i64", 0),
            to_i64(position),
            thread_tile.peeled_count - index,
        )
        return make_tile_fragment(kernel, variant, thread_tile, coord, 1)

    @intrinsic
    def run_iteration(
        ctx: KernelContext,
        thread_tile: ThreadTile,
        start: Value,
        invariants: Invariants,
        state: State,
    ) -> tuple[Value, State]:
        *indices, next_start = (
            start + get_i32_params(ctx).threads_per_channel * i for i in range(PEEL_UNROLL + 1)
        )
        fragments = [make_fragment(ctx, thread_tile, index) for index in indices]
        for fragment in fragments:
            for arg_name in variant.staged:
                fragment.load_bits(arg_name)
        for fragment, index in zip(fragments, indices, strict=True):
            new_state = emit_body(fragment, invariants, state)
            if new_state is not state:
                select_valid = partial(where, index < thread_tile.peeled_count)
                state = cast(
                    State, map_tree(select_valid, cast(Tree, new_state), cast(Tree, state))
                )
        return next_start, state

    @intrinsic
    def get_loop_bounds(thread_tile: ThreadTile) -> tuple[Value, Value]:
        return thread_tile.rank, thread_tile.peeled_count

    @device_function
    def run_loop(
        ctx: KernelContext, thread_tile: ThreadTile, invariants: Invariants, state: State
    ) -> State:
        start, stop = get_loop_bounds(thread_tile)
        while is_less_i32(start, stop):
            start, state = run_iteration(ctx, thread_tile, start, invariants, state)
        return state

    return run_loop
