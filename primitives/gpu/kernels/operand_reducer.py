"""The kernel of the operand pass (`lowering/operand_pass.py`). Indices are i32.

Up to a warp of adjacent lanes sum one *chunk* of the terms of one result, which is a vector unless
the operands are broadcast along the segment. If a result has several chunks, their sums go to the
workspace, and a second launch adds them up in f64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import load_rows, store_rows
from primkey.primitives.codegen.kernel_args import get_compute_type
from primkey.primitives.codegen.operand_terms import Indices, OperandTerms
from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Value,
    apply_op,
    make_constant,
    reduce_lanes,
    where,
)
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.params import OPERAND_PASS_THREADS, PHASE_FINALIZE
from primkey.primitives.gpu.resources import COMBINE_UNROLL
from primkey.primitives.keys import GpuVariant, OperandReducer

from .common import (
    KernelContext,
    KernelFunction,
    LaunchParams,
    enter_kernel,
    get_i32_params,
    is_less_i32,
    make_predicate,
    to_i64,
    wait_for_grid_dependency,
)
from .reduction.warp import sum_in_warp

type BlockFunction = Callable[[KernelContext, Value], None]  # (ctx, block_index)


class _ThreadSlice(NamedTuple):
    """A thread's slice of a sum: every `lane_count`th term below `stop`."""

    result: Value
    stop: Value  # 0 past the last result
    lane_count: Value
    is_leader: Value  # 1 in the lane that stores the sum, else 0


def _locate_slice(
    ctx: KernelContext, block_index: Value, log2_lanes: Value, result_count: Value, stop: Value
) -> tuple[_ThreadSlice, Value]:
    """Return the thread's slice, and the index of its lane among those of the same result."""
    thread_index = ctx.thread_index.to("i32")
    results_per_block = make_constant("i32", OPERAND_PASS_THREADS) >> log2_lanes
    result = block_index * results_per_block + (thread_index >> log2_lanes)
    lane_count = make_constant("i32", 1) << log2_lanes
    lane = thread_index & (lane_count - 1)
    is_valid = result < result_count
    is_leader = where(is_valid & lane.equals(0), make_constant("i32", 1), 0)
    return _ThreadSlice(result, where(is_valid, stop, 0), lane_count, is_leader), lane


def _locate_partial_sums(
    reducer: OperandReducer, ctx: KernelContext, chunk: Value, index: Value
) -> tuple[Value, Value]:
    """Return the address of the first gradient's sum of `chunk`, and the offset of the next's."""
    item_bytes = SCALAR_TYPE_BYTES[get_compute_type(reducer.norm)]
    pitch = ctx.params.result_count * item_bytes
    start = ctx.params.workspace + to_i64(chunk) * len(reducer.arg_names) * pitch
    return start + index * item_bytes, pitch


def _build_chunk_sums(reducer: OperandReducer, variant: GpuVariant) -> BlockFunction:
    width = variant.vector
    grad_rows = range(len(reducer.arg_names))
    scalar_type = get_compute_type(reducer.norm)
    make_zero_sums = intrinsic(lambda: [make_constant(scalar_type, 0, width)] * len(grad_rows))

    def split_vector_index(ctx: KernelContext, index: Value) -> tuple[Value, Value]:
        """Return the segment that has the vector `index`, and the vector's first column there."""
        divisor = get_i32_params(ctx).segment_vectors
        segment, vector = fast_divmod(index, divisor, ctx.params.segment_vectors_divmod)
        return segment, vector * width

    @intrinsic
    def locate_thread(
        ctx: KernelContext, block_index: Value
    ) -> tuple[_ThreadSlice, Value, Indices, Value, Value, Value]:
        """Return the slice, chunk and row start, and the start, stop and step of the terms."""
        params = get_i32_params(ctx)
        chunk, block_in_chunk = fast_divmod(
            block_index.to("i32"), params.blocks_per_chunk, ctx.params.blocks_per_chunk_divmod
        )
        start = chunk * params.chunk_terms
        stop = apply_op("min", start + params.chunk_terms, params.term_count)
        thread_slice, lane = _locate_slice(
            ctx, block_in_chunk, params.log2_term_lanes, params.result_vectors, stop
        )
        terms = OperandTerms(reducer, ctx.arguments)
        if reducer.sums_segment:
            row_start = terms.locate_row(thread_slice.result)
        else:
            row, column = split_vector_index(ctx, thread_slice.result)
            i, j, k = terms.locate_row(row)
            row_start = [i, j, k + column]
        return (
            thread_slice,
            chunk,
            row_start,
            start + lane,
            thread_slice.stop,
            thread_slice.lane_count,
        )

    @intrinsic
    def accumulate_terms(
        ctx: KernelContext,
        thread_slice: _ThreadSlice,
        row_start: Indices,
        first_term: Value,
        sums: list[Value],
    ) -> tuple[Value, list[Value]]:
        terms = OperandTerms(reducer, ctx.arguments)
        fragments = []
        for offset in range(variant.unroll):
            term = first_term + thread_slice.lane_count * offset
            segment, column = term, make_constant("i32", 0)
            if reducer.sums_segment:
                segment, column = split_vector_index(ctx, term)
            valid_lanes = make_predicate(term < thread_slice.stop) if offset else None
            start = terms.locate_term(row_start, segment)
            fragments.append(terms.make_fragment(start, column, width, valid_lanes))
            for arg_name in variant.staged:  # all loads precede the first use
                fragments[-1].load_bits(arg_name)
        for fragment, coefficients in [(f, terms.load_coefficients(f)) for f in fragments]:
            sums = terms.accumulate_terms(fragment, coefficients, sums)
        return first_term + thread_slice.lane_count * variant.unroll, sums

    @intrinsic
    def reduce_in_thread(sums: list[Value]) -> list[Value]:
        return [reduce_lanes("add", each) for each in sums] if reducer.sums_segment else sums

    @intrinsic
    def store_sums(
        ctx: KernelContext, thread_slice: _ThreadSlice, chunk: Value, sums: list[Value]
    ) -> None:
        index = to_i64(thread_slice.result) * sums[0].lanes
        valid_lanes = make_predicate(thread_slice.is_leader.not_equals(0))
        is_final = ctx.params.chunk_count.equals(1)
        terms = OperandTerms(reducer, ctx.arguments)
        terms.store_grads(index, sums, where(is_final, valid_lanes, 0))
        location = _locate_partial_sums(reducer, ctx, chunk, index)
        store_rows(*location, grad_rows, sums, where(is_final, 0, valid_lanes), "workspace")

    @device_function
    def sum_chunk(ctx: KernelContext, block_index: Value) -> None:
        thread_slice, chunk, row_start, term, stop, lane_count = locate_thread(ctx, block_index)
        sums = make_zero_sums()
        wait_for_grid_dependency(ctx)
        while is_less_i32(term, stop):
            term, sums = accumulate_terms(ctx, thread_slice, row_start, term, sums)
        store_sums(ctx, thread_slice, chunk, sum_in_warp(reduce_in_thread(sums), lane_count))

    return sum_chunk


def _build_finalize(reducer: OperandReducer) -> BlockFunction:
    grad_rows = range(len(reducer.arg_names))
    scalar_type = get_compute_type(reducer.norm)
    make_zero_totals = intrinsic(lambda: [make_constant("f64", 0)] * len(grad_rows))

    @intrinsic
    def locate_thread(
        ctx: KernelContext, block_index: Value
    ) -> tuple[_ThreadSlice, Value, Value, Value]:
        """Return the slice, and the start, stop and step of its chunks."""
        params = get_i32_params(ctx)
        thread_slice, lane = _locate_slice(
            ctx,
            block_index.to("i32"),
            params.log2_chunk_lanes,
            params.result_count,
            params.chunk_count,
        )
        return thread_slice, lane, thread_slice.stop, thread_slice.lane_count

    @intrinsic
    def accumulate_chunks(
        ctx: KernelContext, thread_slice: _ThreadSlice, first_chunk: Value, totals: list[Value]
    ) -> tuple[Value, list[Value]]:
        loaded_sums = []
        for offset in range(COMBINE_UNROLL):
            chunk = first_chunk + thread_slice.lane_count * offset
            location = _locate_partial_sums(reducer, ctx, chunk, to_i64(thread_slice.result))
            valid_lanes = make_predicate(chunk < thread_slice.stop)
            loaded_sums.append(
                load_rows(*location, grad_rows, scalar_type, 1, valid_lanes, "workspace")
            )
        for sums in loaded_sums:
            totals = [total + each.to("f64") for total, each in zip(totals, sums, strict=True)]
        return first_chunk + thread_slice.lane_count * COMBINE_UNROLL, totals

    @intrinsic
    def store_totals(ctx: KernelContext, thread_slice: _ThreadSlice, totals: list[Value]) -> None:
        terms = OperandTerms(reducer, ctx.arguments)
        terms.store_grads(to_i64(thread_slice.result), totals, thread_slice.is_leader)

    @device_function
    def sum_chunks(ctx: KernelContext, block_index: Value) -> None:
        thread_slice, chunk, stop, lane_count = locate_thread(ctx, block_index)
        totals = make_zero_totals()
        wait_for_grid_dependency(ctx)
        while is_less_i32(chunk, stop):
            chunk, totals = accumulate_chunks(ctx, thread_slice, chunk, totals)
        store_totals(ctx, thread_slice, sum_in_warp(totals, lane_count))

    return sum_chunks


def build_kernel(reducer: OperandReducer, variant: GpuVariant) -> KernelFunction:
    """Build the kernel that sums the gradients of `reducer.arg_names`."""
    sum_chunk, sum_chunks = _build_chunk_sums(reducer, variant), _build_finalize(reducer)

    def sum_grads(arguments: Sequence[Value], params: LaunchParams) -> None:
        ctx, block_index = enter_kernel(arguments, params)
        if params.phases & PHASE_FINALIZE:
            sum_chunks(ctx, block_index)
        else:
            sum_chunk(ctx, block_index)

    return sum_grads
