"""The backward kernel of layer and RMS norm across a strided axis.

A block loops over its tiles. For each position it reduces weight * dy and weight * dy * xhat across
the channels, and then stores dx while the next tile loads. The weight gradients are sums across
positions: a warp reduces each channel of the tile, and adds the result to the block's own row of
the workspace. One thread makes all additions to an element of that row, so their order is fixed. A
last launch sums the rows. A small problem has `weight_grad_blocks` instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import GradCoefficients, MeanRstd
from primkey.primitives.codegen.numba_bridge import map_tree
from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Value,
    build_vector,
    make_constant,
    reduce_lanes,
    store,
)
from primkey.primitives.gpu import strided_resources
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic, make_constructor
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    KernelFunction,
    LaunchParams,
    enter_kernel,
    get_i32_params,
    is_less_i32,
    make_predicate,
    skip_call,
    to_i32,
    to_i64,
    wait_for_grid_dependency,
)
from primkey.primitives.gpu.kernels.reduction.warp import sum_in_warp
from primkey.primitives.gpu.kernels.reduction.weight_grads import (
    PartialRow,
    build_weight_grad_phases,
    get_partial_grad_address,
)
from primkey.primitives.gpu.params import PHASE_FINALIZE, PHASE_REDUCE
from primkey.primitives.keys import GpuVariant, NormKernel
from primkey.primitives.lowering.arg_table import get_grad_name
from primkey.primitives.lowering.operand_grads import split_reduced_grads

from .group_table import Group, GroupTable, Partial, PartialSums
from .sample_tiling import make_tiling
from .tiling import StridedTiling, ThreadTile, advance_iteration, locate_block
from .weight_grad_blocks import build_weight_grad_block


class GradRow(NamedTuple):
    """The block's row of partial weight gradients."""

    block_index: Value
    is_filled: Value  # whether an earlier tile has stored in it


class DxCoefficients(NamedTuple):
    """The arguments of `Fragment.store_input_grads` for one vector of positions."""

    mean_rstd: MeanRstd
    grad_coefficients: GradCoefficients


# (fragment, coefficients, group_sums, channel_sums) -> (group_sums, channel_sums)
type FragmentBody[Coefficients] = Callable[
    [Fragment, Coefficients, list[Value], list[Value]], tuple[list[Value], list[Value]]
]
type Pass[Coefficients] = Callable[
    [KernelContext, ThreadTile, ThreadTile, GradRow, list[Coefficients]], PartialSums
]
type TileFunction = Callable[[KernelContext, ThreadTile, ThreadTile, GradRow, list[MeanRstd]], None]

_make_grad_row = make_constructor(GradRow)


def _build_row_update(
    tiling: StridedTiling, grad_indices: Sequence[int]
) -> Callable[[KernelContext, ThreadTile, Value, GradRow, list[Value]], None]:
    """Build the function that reduces a batch's sums of `grad_indices` into the block's row."""
    if not grad_indices:
        return skip_call
    item_bytes = SCALAR_TYPE_BYTES[tiling.scalar_type]

    @intrinsic
    def add_to_row(
        ctx: KernelContext, tile: ThreadTile, iteration: Value, row: GradRow, sums: list[Value]
    ) -> None:
        thread_in_row = ctx.thread_index.to("i32") & (get_i32_params(ctx).position_threads - 1)
        is_leader = thread_in_row.equals(0) & tiling.has_batch(ctx, tile, iteration)
        should_add = is_leader & row.is_filled
        partial_row = PartialRow(make_constant("i64", 0), row.block_index)
        offset = to_i64(tiling.get_first_channel(tile, iteration)) * item_bytes
        for grad_index, value in zip(grad_indices, sums, strict=True):
            address = get_partial_grad_address(ctx, grad_index, partial_row, offset)
            store(address, value, make_predicate(is_leader ^ should_add), "workspace")
            store(address, value, make_predicate(should_add), "atomic")

    @intrinsic
    def needs_row(ctx: KernelContext) -> Value:
        has_blocks = strided_resources.has_weight_grad_blocks(tiling.kernel, tiling.variant)
        return (ctx.params.weight_grad_blocks * int(has_blocks)).equals(0)

    @device_function
    def reduce_sums(
        ctx: KernelContext, tile: ThreadTile, iteration: Value, row: GradRow, sums: list[Value]
    ) -> None:
        if needs_row(ctx):
            add_to_row(ctx, tile, iteration, row, sum_in_warp(sums, ctx.params.position_threads))

    return reduce_sums


def _build_pass[Coefficients](
    tiling: StridedTiling,
    group_sum_count: int,
    grad_indices: Sequence[int],
    emit_fragment: FragmentBody[Coefficients],
    *,
    is_apply_pass: bool,
) -> Pass[Coefficients]:
    """Build a pass over a thread's batches that sums along both axes of the tile.

    `emit_fragment` adds to `group_sum_count` sums per position, which the pass returns, and to one
    sum per channel for each of `grad_indices`, which it adds to the block's row. The apply
    pass also stages each batch of the next tile, in the slots that it has just read.
    """
    variant, scalar_type = tiling.variant, tiling.scalar_type
    is_pipelined = not variant.ragged
    # Over several chunks of channels, the sums of a position are kept in f64.
    total_type = scalar_type if variant.resident else "f64"

    @intrinsic
    def process_batch(
        ctx: KernelContext,
        tile: ThreadTile,
        iteration: Value,
        coefficients: list[Coefficients],
        totals: PartialSums,
    ) -> tuple[PartialSums, list[Value]]:
        zero = make_constant(scalar_type, 0, variant.vector)
        group_sums = list(totals) if variant.resident else map_tree(lambda _: zero, totals)
        batch_sums = []
        if is_pipelined and not is_apply_pass:
            tiling.wait_for_batch(ctx, tile, iteration)
        for fragments in tiling.load_batch(ctx, tile, iteration):
            channel_sums = [zero] * len(grad_indices)
            for index, fragment in enumerate(fragments):
                group_sums[index], channel_sums = emit_fragment(
                    fragment, coefficients[index], group_sums[index], channel_sums
                )
            batch_sums.append([reduce_lanes("add", vector) for vector in channel_sums])
        if not variant.resident:
            group_sums = map_tree(lambda total, part: total + part.to("f64"), totals, group_sums)
        # Each gradient gets one vector, with a lane per channel.
        return group_sums, [*map(build_vector, zip(*batch_sums, strict=True))]

    @intrinsic
    def make_zero_totals() -> PartialSums:
        return [
            [make_constant(total_type, 0, variant.vector)] * group_sum_count
        ] * tiling.vector_count

    @intrinsic
    def make_zero_sums() -> list[Value]:
        return [make_constant(scalar_type, 0, variant.unroll)] * len(grad_indices)

    @intrinsic
    def narrow_totals(totals: PartialSums) -> PartialSums:
        return map_tree(lambda total: total.to(scalar_type), totals)

    has_batch = intrinsic(tiling.has_batch)
    # Whole warps take part in the shuffles, so all threads run the iterations of rank 0.
    count_iterations = intrinsic(lambda ctx: tiling.count_batches(ctx, make_constant("i32", 0)))
    stage_batch = intrinsic(tiling.stage_batch) if is_pipelined and is_apply_pass else skip_call
    is_active = intrinsic(lambda tile: tile.is_active)
    update_row = _build_row_update(tiling, grad_indices)

    @device_function
    def run_pass(
        ctx: KernelContext,
        tile: ThreadTile,
        next_tile: ThreadTile,
        row: GradRow,
        coefficients: list[Coefficients],
    ) -> PartialSums:
        totals = make_zero_totals()
        iteration = to_i32(0)
        while is_less_i32(iteration, count_iterations(ctx)):
            sums = make_zero_sums()
            if has_batch(ctx, tile, iteration):
                totals, sums = process_batch(ctx, tile, iteration, coefficients, totals)
                if is_active(next_tile):
                    stage_batch(ctx, next_tile, iteration)
            update_row(ctx, tile, iteration, row, sums)
            iteration = advance_iteration(iteration)
        return narrow_totals(totals)

    return run_pass


def _build_reduce_pass(table: GroupTable) -> TileFunction:
    """Build the first pass over a tile, which leaves its `GradCoefficients` in the table."""
    tiling = table.tiling
    scalar_type = tiling.scalar_type
    sum_count = 1 + tiling.kernel.centered  # RMS norm needs only the second sum

    def store_coefficients(ctx: KernelContext, group: Group, partials: list[Partial]) -> None:
        zeros = [make_constant(scalar_type, 0)] * (2 - sum_count)
        sums = zeros + table.reduce_terms("add", [fields for _, fields in partials])
        mean_rstd = table.load_mean_rstd(ctx, group.offset, 1)
        channel_count = get_i32_params(ctx).channel_count.to(scalar_type)
        coefficients = GradCoefficients.from_sums(mean_rstd, channel_count, *sums)
        table.store_rows(ctx, table.extra_rows, group.offset, coefficients)

    grad_indices, _ = split_reduced_grads(tiling.kernel)
    accumulate_tile = _build_pass(
        tiling, 2, grad_indices, Fragment.accumulate_layer_grads, is_apply_pass=False
    )
    select_sums = intrinsic(lambda totals: [pair[-sum_count:] for pair in totals])
    reduce_groups = table.build_reduction(sum_count, scalar_type, store_coefficients)

    @device_function
    def reduce_tile(
        ctx: KernelContext,
        tile: ThreadTile,
        next_tile: ThreadTile,
        row: GradRow,
        mean_rstds: list[MeanRstd],
    ) -> None:
        totals = accumulate_tile(ctx, tile, next_tile, row, mean_rstds)
        reduce_groups(ctx, tile, select_sums(totals))

    return reduce_tile


def _build_apply_pass(table: GroupTable) -> TileFunction:
    """Build the second pass, which stores dx and sums the gradients of the remaining operands."""
    tiling = table.tiling
    lanes = tiling.variant.vector
    group_grad_names = [*map(get_grad_name, tiling.kernel.group_summed)]

    @intrinsic
    def load_coefficients(
        ctx: KernelContext, tile: ThreadTile, mean_rstds: list[MeanRstd]
    ) -> list[DxCoefficients]:
        return [
            DxCoefficients(
                mean_rstd,
                GradCoefficients(*table.load_rows(ctx, table.extra_rows, vector.offset, lanes)),
            )
            for vector, mean_rstd in zip(tile.vectors, mean_rstds, strict=True)
        ]

    def store_grads(
        fragment: Fragment,
        coefficients: DxCoefficients,
        group_sums: list[Value],
        channel_sums: list[Value],
    ) -> tuple[list[Value], list[Value]]:
        operand_grads = fragment.store_input_grads(*coefficients)
        return (
            fragment.accumulate_group_grads(group_sums, operand_grads),
            fragment.accumulate_apply_grads(channel_sums, operand_grads),
        )

    def store_group_grads(ctx: KernelContext, group: Group, partials: list[Partial]) -> None:
        grads = table.reduce_terms("add", [fields for _, fields in partials])
        predicate = make_predicate(group.is_leader)
        for grad_name, grad in zip(group_grad_names, grads, strict=True):
            tiling.get_args(ctx).store_value(grad_name, group.group_index, grad, predicate)

    _, grad_indices = split_reduced_grads(tiling.kernel)
    store_tile = _build_pass(
        tiling, len(group_grad_names), grad_indices, store_grads, is_apply_pass=True
    )
    reduce_groups = (
        table.build_reduction(len(group_grad_names), tiling.scalar_type, store_group_grads)
        if group_grad_names
        else skip_call
    )

    @device_function
    def apply_tile(
        ctx: KernelContext,
        tile: ThreadTile,
        next_tile: ThreadTile,
        row: GradRow,
        mean_rstds: list[MeanRstd],
    ) -> None:
        coefficients = load_coefficients(ctx, tile, mean_rstds)
        reduce_groups(ctx, tile, store_tile(ctx, tile, next_tile, row, coefficients))

    return apply_tile


def build_kernel(kernel: NormKernel, variant: GpuVariant) -> KernelFunction:
    """Build the backward strided norm kernel."""
    tiling = make_tiling(kernel, variant)
    table = GroupTable(tiling)
    locate_tile = intrinsic(tiling.locate_tile)
    stage_tile = tiling.build_staging()
    prefetch_parameters = tiling.build_prefetch()
    fill_table = table.build_statistics_loader()
    load_mean_rstds = intrinsic(table.load_thread_mean_rstd)
    reduce_tile = _build_reduce_pass(table)
    apply_tile = _build_apply_pass(table)
    run_weight_grad_phase = build_weight_grad_phases(kernel)
    run_weight_grad_block = build_weight_grad_block(tiling)
    write_tile = tiling.build_writeback()
    prefetch_statistics = table.build_statistics_prefetch()
    # The passes stage and await their own batches, unless the whole block copies a sample.
    wait_for_sample = intrinsic(tiling.wait_for_staging) if variant.ragged else skip_call
    stage_next_sample = stage_tile if variant.ragged else skip_call

    @device_function
    def run_tiles(ctx: KernelContext, block_index: Value) -> None:
        params = ctx.params
        segment, first_start = locate_block(ctx, block_index)
        start = first_start
        tile = locate_tile(ctx, segment, start)
        wait_for_grid_dependency(ctx)
        stage_tile(ctx, tile)
        prefetch_parameters(ctx, tile)
        fill_table(ctx, tile)
        while start < params.segment_positions:
            row = _make_grad_row(block_index, start > first_start)
            start = start + params.blocks_per_segment * params.tile_stride
            next_tile = locate_tile(ctx, segment, start)
            # They stay in registers, since the next tile overwrites them in the table.
            mean_rstds = load_mean_rstds(ctx, tile)
            prefetch_statistics(ctx, next_tile)
            wait_for_sample()
            reduce_tile(ctx, tile, next_tile, row, mean_rstds)
            if start < params.segment_positions:
                fill_table(ctx, next_tile)
            apply_tile(ctx, tile, next_tile, row, mean_rstds)
            write_tile(ctx, tile)
            stage_next_sample(ctx, next_tile)
            tile = next_tile

    def compute_grads(arguments: Sequence[Value], params: LaunchParams) -> None:
        ctx, block_index = enter_kernel(arguments, params)
        grad_blocks = params.weight_grad_blocks * (params.phases & PHASE_REDUCE)
        if params.phases & PHASE_FINALIZE:
            run_weight_grad_phase(ctx, block_index)
        elif block_index < grad_blocks:
            run_weight_grad_block(ctx, block_index)
        else:
            run_tiles(ctx, block_index - grad_blocks)

    return compute_grads
