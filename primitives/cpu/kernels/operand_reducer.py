"""The kernel of the operand pass (`lowering/operand_pass.py`).

A *tile* is up to `FINALIZE_TILE_COLUMNS` results of one row, summed over one *chunk* of terms. If a
row has several chunks, their sums go to the workspace, and the finalize phase adds them up in f64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import load_rows, store_rows
from primkey.primitives.codegen.operand_terms import Indices, OperandTerms, count_pass_slots
from primkey.primitives.codegen.values import Value, make_constant, reduce_lanes
from primkey.primitives.cpu.codegen.emitter import allocate_stack
from primkey.primitives.cpu.codegen.frontend import (
    Int64,
    as_value,
    device_function,
    intrinsic,
    make_array_loader,
    make_struct_loader,
)
from primkey.primitives.cpu.params import FINALIZE_TILE_COLUMNS, PHASE_FINALIZE, OperandPassParams
from primkey.primitives.keys import CpuTarget, OperandReducer

from .context import KernelFunction
from .kernel_builder import KernelBuilder, TableColumn, make_column
from .lane_reduction import accumulate_f64, make_zeros


class PassContext(NamedTuple):
    slots: tuple[Int64, ...]  # see `OperandTerms`
    params: OperandPassParams
    workspace: Int64


# (ctx, chunk, row, first_column)
type TileFunction = Callable[[PassContext, Int64, Int64, Int64], None]


class _PassBuilder:
    """What the functions of one kernel share. Only `build_*` methods may run outside intrinsics."""

    def __init__(self, reducer: OperandReducer, target: CpuTarget) -> None:
        builder = KernelBuilder(reducer.norm, target, None)
        self.reducer = reducer
        self.scalar_type = builder.scalar_type
        self.scalar_bytes = builder.scalar_bytes
        self.width = 2 * builder.lanes
        self.grad_rows = range(len(reducer.arg_names))

    def get_terms(self, ctx: PassContext) -> OperandTerms:
        return OperandTerms(self.reducer, [as_value(slot) for slot in ctx.slots])

    def locate_row(self, ctx: PassContext, row: Int64) -> Indices:
        return self.get_terms(ctx).locate_row(as_value(row))

    def load_segment(
        self, ctx: PassContext, row_start: Indices, term: Int64
    ) -> tuple[Indices, list[Value]]:
        """Return the start of a segment, and its coefficients if all its elements share them."""
        terms = self.get_terms(ctx)
        start = terms.locate_term(row_start, as_value(term))
        if terms.has_lanewise_coefficients:
            return start, []
        first_element = terms.make_fragment(start, make_constant("i64", 0), 1, None)
        return start, terms.load_coefficients(first_element)

    def accumulate_terms(
        self,
        ctx: PassContext,
        segment: tuple[Indices, list[Value]],
        column: Int64,
        valid_lanes: Int64 | None,
        sums: list[Value],
    ) -> list[Value]:
        terms = self.get_terms(ctx)
        start, coefficients = segment
        fragment = terms.make_fragment(start, as_value(column), self.width, as_value(valid_lanes))
        return terms.accumulate_terms(
            fragment, coefficients or terms.load_coefficients(fragment), sums
        )

    def locate_partial_sums(self, ctx: PassContext, chunk: Int64, index: Int64) -> TableColumn:
        pitch = ctx.params.result_count * self.scalar_bytes
        start = ctx.workspace + chunk * len(self.grad_rows) * pitch
        return make_column(start + index * self.scalar_bytes, pitch)

    def store_grads(
        self, ctx: PassContext, index: Int64, sums: list[Value], valid_lanes: Int64 | None
    ) -> None:
        self.get_terms(ctx).store_grads(as_value(index), sums, as_value(valid_lanes))

    def build_sum_writer(
        self,
    ) -> Callable[[PassContext, Int64, Int64, list[Value], Int64 | None], None]:
        """Build the function that stores the sums of a chunk, from the result `index` on."""
        store_grads = intrinsic(self.store_grads)

        @intrinsic
        def store_partial_sums(
            ctx: PassContext,
            chunk: Int64,
            index: Int64,
            sums: list[Value],
            valid_lanes: Int64 | None,
        ) -> None:
            column = self.locate_partial_sums(ctx, chunk, index)
            values = [each.to(self.scalar_type) for each in sums]
            store_rows(*column, self.grad_rows, values, as_value(valid_lanes))

        @device_function
        def store_sums(
            ctx: PassContext,
            chunk: Int64,
            index: Int64,
            sums: list[Value],
            valid_lanes: Int64 | None,
        ) -> None:
            if ctx.params.chunk_count == 1:
                store_grads(ctx, index, sums, valid_lanes)
            else:
                store_partial_sums(ctx, chunk, index, sums, valid_lanes)

        return store_sums


def _build_column_sums(builder: _PassBuilder) -> TileFunction:
    """Build the tile function for operands that vary along the segment: one sum per column."""
    width, grad_rows, scalar_type = builder.width, builder.grad_rows, builder.scalar_type
    pitch = FINALIZE_TILE_COLUMNS * builder.scalar_bytes
    allocate_sums = intrinsic(lambda: allocate_stack(len(grad_rows) * pitch))
    locate_row, load_segment = intrinsic(builder.locate_row), intrinsic(builder.load_segment)
    store_sums = builder.build_sum_writer()

    def locate_sums(buffer: Value, column: Int64) -> TableColumn:
        offset = (column & FINALIZE_TILE_COLUMNS - 1) * builder.scalar_bytes
        return TableColumn(buffer + offset, make_constant("i64", pitch))

    def emit_load(buffer: Value, column: Int64) -> list[Value]:
        return load_rows(*locate_sums(buffer, column), grad_rows, scalar_type, width, None)

    load_sums = intrinsic(emit_load)

    @intrinsic
    def clear_sums(buffer: Value, column: Int64) -> None:
        zeros = make_zeros(len(grad_rows), scalar_type, width)
        store_rows(*locate_sums(buffer, column), grad_rows, zeros, None)

    @intrinsic
    def accumulate_vector(
        ctx: PassContext,
        segment: tuple[Indices, list[Value]],
        column: Int64,
        valid_lanes: Int64 | None,
        buffer: Value,
    ) -> None:
        sums = builder.accumulate_terms(
            ctx, segment, column, valid_lanes, emit_load(buffer, column)
        )
        store_rows(*locate_sums(buffer, column), grad_rows, sums, None)

    @device_function
    def sum_tile(ctx: PassContext, chunk: Int64, row: Int64, start: Int64) -> None:
        params = ctx.params
        end = min(start + FINALIZE_TILE_COLUMNS, params.segment_size)
        tail = end & -width
        buffer = allocate_sums()
        for column in range(start, end, width):
            clear_sums(buffer, column)
        row_start = locate_row(ctx, row)
        first_term = chunk * params.chunk_terms
        for term in range(first_term, min(first_term + params.chunk_terms, params.term_count)):
            segment = load_segment(ctx, row_start, term)
            for column in range(start, tail, width):
                accumulate_vector(ctx, segment, column, None, buffer)
            if tail < end:
                accumulate_vector(ctx, segment, tail, end - tail, buffer)
        first_index = row * params.segment_size
        for column in range(start, tail, width):
            store_sums(ctx, chunk, first_index + column, load_sums(buffer, column), None)
        if tail < end:
            store_sums(ctx, chunk, first_index + tail, load_sums(buffer, tail), end - tail)

    return sum_tile


def _build_segment_sums(builder: _PassBuilder) -> TileFunction:
    """Build the tile function for operands that are broadcast along the segment: one sum."""
    width, grad_count = builder.width, len(builder.grad_rows)
    locate_row, load_segment = intrinsic(builder.locate_row), intrinsic(builder.load_segment)
    accumulate_terms = intrinsic(builder.accumulate_terms)
    make_zero_sums = intrinsic(lambda: make_zeros(grad_count, builder.scalar_type, width))
    make_zero_totals = intrinsic(lambda: make_zeros(grad_count, "f64", 1))
    store_sums = builder.build_sum_writer()

    @intrinsic
    def add_to_totals(totals: list[Value], sums: list[Value]) -> list[Value]:
        return accumulate_f64(totals, [reduce_lanes("add", each) for each in sums])

    @device_function
    def sum_tile(ctx: PassContext, chunk: Int64, row: Int64, _: Int64) -> None:
        params = ctx.params
        totals = make_zero_totals()
        row_start = locate_row(ctx, row)
        first_term = chunk * params.chunk_terms
        for term in range(first_term, min(first_term + params.chunk_terms, params.term_count)):
            segment = load_segment(ctx, row_start, term)
            for start in range(0, params.segment_size, FINALIZE_TILE_COLUMNS):
                end = min(start + FINALIZE_TILE_COLUMNS, params.segment_size)
                tail = end & -width
                sums = make_zero_sums()
                for column in range(start, tail, width):
                    sums = accumulate_terms(ctx, segment, column, None, sums)
                if tail < end:
                    sums = accumulate_terms(ctx, segment, tail, end - tail, sums)
                totals = add_to_totals(totals, sums)
        store_sums(ctx, chunk, row, totals, None)

    return sum_tile


def _build_finalize_task(builder: _PassBuilder) -> Callable[[PassContext, Int64], None]:
    """Build the task that adds up the chunks' sums of `FINALIZE_TILE_COLUMNS` results."""
    width, grad_rows = builder.width, builder.grad_rows
    make_zero_totals = intrinsic(lambda: make_zeros(len(grad_rows), "f64", width))
    store_grads = intrinsic(builder.store_grads)

    @intrinsic
    def accumulate_chunk(
        ctx: PassContext, chunk: Int64, index: Int64, valid_lanes: Int64, totals: list[Value]
    ) -> list[Value]:
        column = builder.locate_partial_sums(ctx, chunk, index)
        sums = load_rows(*column, grad_rows, builder.scalar_type, width, as_value(valid_lanes))
        return accumulate_f64(totals, sums)

    @device_function
    def sum_chunks(ctx: PassContext, task: Int64) -> None:
        end = min((task + 1) * FINALIZE_TILE_COLUMNS, ctx.params.result_count)
        for index in range(task * FINALIZE_TILE_COLUMNS, end, width):
            totals = make_zero_totals()
            for chunk in range(ctx.params.chunk_count):
                totals = accumulate_chunk(ctx, chunk, index, end - index, totals)
            store_grads(ctx, index, totals, end - index)

    return sum_chunks


def build_kernel(reducer: OperandReducer, target: CpuTarget) -> KernelFunction:
    builder = _PassBuilder(reducer, target)
    slot_count = count_pass_slots(reducer)
    load_slots, load_params = make_array_loader(slot_count), make_struct_loader(OperandPassParams)
    sum_tile = (_build_segment_sums if reducer.sums_segment else _build_column_sums)(builder)
    sum_chunks = _build_finalize_task(builder)

    def run_tasks(
        arguments: Int64,
        phase: Int64,
        work_item: Int64,
        task_start: Int64,
        task_end: Int64,
        scratch: Int64,
        workspace: Int64,
    ) -> Int64:
        params = load_params(arguments + 8 * slot_count)
        ctx = PassContext(load_slots(arguments), params, workspace)
        if phase == PHASE_FINALIZE:
            for task in range(task_start, task_end):
                sum_chunks(ctx, task)
            return 0
        first_tile = work_item * params.work_item_tiles
        for tile in range(first_tile, min(first_tile + params.work_item_tiles, params.tile_count)):
            chunk_row, tile_in_row = divmod(tile, params.tiles_per_row)
            chunk, row = divmod(chunk_row, params.row_count)
            sum_tile(ctx, chunk, row, tile_in_row * FINALIZE_TILE_COLUMNS)
        return 0

    return run_tasks
