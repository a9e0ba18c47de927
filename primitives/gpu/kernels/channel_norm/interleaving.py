"""Runs the reduce and apply passes of different tiles in one launch, so that x stays in L2.

The grid has a reduce block and an apply block for each tile. The apply blocks trail the reduce
blocks by `apply_lag` tiles, which is at least a block group. Each reduce block increments its work
item's counter in the workspace, and an apply block waits until that equals `block_group_size`.

A block thus waits only for reduce blocks of a lower index, which wait for none. A GPU starts blocks
in the order of their indices, which CUB's single-pass scan also relies on. So those have started,
and a launch makes progress on any part of a GPU.
"""

from __future__ import annotations

from primkey.primitives.codegen.values import Value, make_constant, store, where
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    get_i32_params,
    make_predicate,
    to_i64,
)
from primkey.primitives.gpu.params import FINALIZE_THREADS, PHASE_APPLY, PHASE_REDUCE

from .tiles import BlockTile


@intrinsic
def assign_block(ctx: KernelContext, block_index: Value) -> tuple[Value, Value, Value]:
    """Return the block's tile index, whether it runs the reduce pass, and the apply pass."""
    params = get_i32_params(ctx)
    index, lag = block_index.to("i32"), params.apply_lag
    offset = index - lag
    is_trailing = offset >= 2 * (params.tile_count - lag)
    is_apply_block = is_trailing | ((offset >= 0) & (offset & 1).not_equals(0))
    apply_tile = where(is_trailing, index - params.tile_count, offset >> 1)
    reduce_tile = where(offset >= 0, lag + (offset >> 1), index)
    tile_index = where(lag > 0, where(is_apply_block, apply_tile, reduce_tile), index)
    own_phase = where(is_apply_block, make_constant("i32", PHASE_APPLY), PHASE_REDUCE)
    phases = where(lag > 0, own_phase, params.phases)
    return tile_index, (phases & PHASE_REDUCE).not_equals(0), (phases & PHASE_APPLY).not_equals(0)


def _get_counter_address(ctx: KernelContext, work_item_index: Value) -> Value:
    return ctx.params.workspace + ctx.params.counters_offset + to_i64(work_item_index) * 4


@intrinsic
def clear_counters(ctx: KernelContext, block_index: Value) -> None:
    """Run one block of `PHASE_CLEAR_COUNTERS`."""
    index = block_index * FINALIZE_THREADS + ctx.thread_index
    in_bounds = make_predicate(index * ctx.params.block_group_size < ctx.params.tile_count)
    address = _get_counter_address(ctx, index.to("i32"))
    store(address, make_constant("i32", 0), in_bounds, "workspace")


@intrinsic
def increment_counter(ctx: KernelContext, tile: BlockTile) -> None:
    """Publish the stores that the block's threads made before the last barrier."""
    text = "{.reg .pred p; setp.eq.u32 p, $0, 0; @p red.release.gpu.global.add.u32 [$1], 1;}"
    address = _get_counter_address(ctx, tile.work_item_index)
    instructions.emit_ptx(text, ctx.thread_index.to("i32"), address)


@intrinsic
def wait_for_counter(ctx: KernelContext, tile: BlockTile) -> None:
    """Wait for all reduce blocks of the work item. All threads of the block must call this."""
    text = (
        "{.reg .pred p; .reg .b32 n; setp.ne.u32 p, $0, 0; @p bra DONE; "
        "POLL: ld.acquire.gpu.global.u32 n, [$1]; setp.lt.u32 p, n, $2; @p bra POLL; DONE:}"
    )
    address = _get_counter_address(ctx, tile.work_item_index)
    expected_count = get_i32_params(ctx).block_group_size
    instructions.emit_ptx(text, ctx.thread_index.to("i32"), address, expected_count)
    instructions.sync_block()
