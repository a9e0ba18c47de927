"""How threads share rows in the forward and backward layer norm kernels.

`threads_per_row` threads, from part of a warp up to a thread block cluster, share a row. They cover
it in chunks, of which each thread takes `variant.unroll` vectors. A resident row is one chunk, and
stays in registers between the passes. Which thread sums which element depends only on the width.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs, get_compute_type
from primkey.primitives.codegen.values import (
    Op,
    ScalarType,
    Value,
    make_constant,
    reduce_lanes,
    where,
)
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic, make_constructor
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import KernelContext, rebase_arguments, to_i64, to_value
from primkey.primitives.gpu.kernels.reduction.block import exchange_warp_results
from primkey.primitives.gpu.kernels.reduction.cluster import (
    initialize_dsmem_buffers,
    reduce_in_cluster,
)
from primkey.primitives.gpu.kernels.reduction.warp import reduce_in_warp
from primkey.primitives.gpu.params import SECTOR_BYTES, WARP_SIZE
from primkey.primitives.gpu.resources import (
    MAX_VECTOR_WIDTH,
    REDUCTION_BUFFER_BYTES,
    REDUCTION_BUFFER_COUNT,
)
from primkey.primitives.gpu.row_resources import list_column_args, list_early_column_args
from primkey.primitives.keys import Access, GpuVariant, NormKernel, Rotation
from primkey.primitives.lowering.operand_grads import sums_in_apply_pass
from primkey.primitives.utils.integer_math import next_power_of_two

from .column_pairs import locate_pair, pair_vectors
from .misaligned_loads import MisalignedFragment

MAX_TABLE_REGISTERS = 32  # of a thread, for rope tables that it loads together with x

type RowRegisters = list[list[Value]]  # for each vector of a resident row, its inputs' bits


class RowCoord(NamedTuple):
    """A thread's position in row (i, j). All values are i64."""

    # The field order decides the order of the backward loop's phi nodes, and so ptxas's schedule.
    j: Value  # the row within its sample
    i: Value  # the sample
    rank: Value  # among the threads of the row
    length: Value  # the number of columns, or 0 past the last row


make_row_coord = make_constructor(RowCoord)


def _divide_by_constant(dividend: Value, divisor: int) -> tuple[Value, Value]:
    """Return divmod as i64s, for a `dividend` below 2**32."""
    divisor32 = make_constant("i64", divisor).to("i32")
    dividend = dividend.to("i32")
    quotient = dividend / divisor32
    return to_i64(quotient), to_i64(dividend - quotient * divisor32)


@intrinsic
def compute_divmod(dividend: Value, divisor: Value, encoded: Value) -> tuple[Value, Value]:
    """Apply `fast_divmod` to i64s that are below 2**31."""
    quotient, remainder = fast_divmod(dividend.to("i32"), divisor.to("i32"), encoded)
    return to_i64(quotient), to_i64(remainder)


@device_function
def locate_row(ctx: KernelContext, row_index: Value, stop: Value, rank: Value) -> RowCoord:
    """Return the coordinate of row `row_index`, whose length is 0 if it is not below `stop`."""
    params = ctx.params
    i, j = to_value(0), row_index
    if params.rows_per_sample < params.row_count:
        i, j = compute_divmod(row_index, params.rows_per_sample, params.rows_per_sample_divmod)
    return make_row_coord(j, i, rank, params.column_count if row_index < stop else to_value(0))


class RowTiling:
    """The emitters that load, iterate over and reduce a thread's share of a row.

    The first `variant.whole` vectors have no predicate. If there are any, the kernel must keep
    warps past the last row from accessing memory. With `has_row_loop`, a thread takes several rows
    in turn, and loads the weights where it uses them.
    """

    def __init__(self, kernel: NormKernel, variant: GpuVariant, has_row_loop: bool = False) -> None:
        self.kernel = kernel
        self.has_row_loop = has_row_loop
        self.variant = variant
        self.scalar_type = get_compute_type(kernel)
        self.threads_per_row = variant.row_threads * variant.cluster
        self.chunk_columns = variant.unroll * variant.vector * self.threads_per_row
        self.column_args = list_column_args(kernel, variant)
        self.register_args = variant.staged
        if not has_row_loop:
            self.register_args += tuple(list_early_column_args(kernel, variant))
        rotation = kernel.paired_rotation
        self.half_split = rotation if rotation and not rotation.interleaved else None
        self._table_period = variant.unroll  # the vectors after which a thread's tables repeat
        self._table_args: tuple[str, ...] = ()  # those among `register_args`
        if rotation and variant.aligned and variant.resident:
            self._add_table_registers(rotation)

    def _add_table_registers(self, rotation: Rotation) -> None:
        """Add the tables of `rotation` to `register_args`, unless they need too many registers."""
        pair_vector_count = 1 if rotation.interleaved else 2
        step = pair_vector_count * self.threads_per_row * self.variant.vector
        if step % rotation.head_size == 0 and not rotation.has_table_per_head:
            self._table_period = pair_vector_count
        tables = [operand for operand in self.kernel.operands if operand.access is Access.rotary]
        vector_bits = self.variant.vector * sum(table.dtype.bits for table in tables)
        if self._table_period * vector_bits <= 32 * MAX_TABLE_REGISTERS:
            self._table_args = tuple(table.role for table in tables)
            self.register_args += self._table_args

    def get_args(self, ctx: KernelContext) -> KernelArgs:
        return KernelArgs(self.kernel, ctx.arguments)

    def make_fragment(self, kernel_args: KernelArgs, coord: Coord, lanes: int) -> Fragment:
        if self.variant.realigned:
            return MisalignedFragment(kernel_args, coord, lanes, self.variant.staged)
        return Fragment(kernel_args, coord, lanes)

    def locate_thread(self, thread_index: Value, block_index: Value) -> tuple[Value, Value, Value]:
        """Return the index of the block or cluster, the thread's row in it, and its rank."""
        if self.variant.cluster == 1:
            return block_index, *_divide_by_constant(thread_index, self.threads_per_row)
        cluster_index, block_rank = _divide_by_constant(block_index, self.variant.cluster)
        # The mask changes nothing, but tells the compiler that offsets need no high word.
        mask = next_power_of_two(self.threads_per_row) - 1
        rank = (block_rank * self.variant.row_threads + thread_index) & mask
        return cluster_index, make_constant("i64", 0), rank

    def initialize_cluster(self, ctx: KernelContext) -> None:
        """Prepare the cluster reduction. Every thread calls this before its first reduction."""
        if self.variant.cluster > 1:
            initialize_dsmem_buffers(ctx)

    def _iterate_columns(self, rank: Value, first_column: Value, lanes: int) -> Iterator[Value]:
        """Yield the thread's columns of a chunk, if threads take `lanes` elements round-robin."""
        for offset in range(0, self.chunk_columns, self.threads_per_row * lanes):
            yield first_column + rank * lanes + offset

    def iterate_vector_columns(self, rank: Value, first_column: Value) -> Iterator[Value]:
        """Yield the first column of each of the thread's vectors in the chunk at `first_column`."""
        lanes = self.variant.vector
        if not (op := self.half_split):
            yield from self._iterate_columns(rank, first_column, lanes)
            return
        step = self.threads_per_row * lanes
        row_pairs = op.head_count * op.head_size // 2
        for offset in range(0, self.chunk_columns // 2, step):
            is_in_row = self.variant.resident and offset + step <= row_pairs
            yield from locate_pair(
                op, (first_column >> 1) + rank * lanes + offset, lanes, is_in_row
            )

    def _make_vectors(
        self, ctx: KernelContext, row: RowCoord, first_column: Value
    ) -> list[Fragment]:
        """Return the thread's vectors of the chunk at `first_column`."""
        columns = self.iterate_vector_columns(row.rank, first_column)
        fragments = self._make_fragments_at(ctx, row, columns, self.variant.vector)
        if self.half_split:
            pair_vectors(self.half_split, fragments)
        return fragments

    def _make_fragments(
        self, ctx: KernelContext, row: RowCoord, first_column: Value, lanes: int
    ) -> list[Fragment]:
        """Return the thread's share of a chunk, if threads take `lanes` elements round-robin."""
        columns = self._iterate_columns(row.rank, first_column, lanes)
        return self._make_fragments_at(ctx, row, columns, lanes)

    def _make_fragments_at(
        self, ctx: KernelContext, row: RowCoord, columns: Iterable[Value], lanes: int
    ) -> list[Fragment]:
        zero = make_constant("i64", 0)
        kernel_args = KernelArgs(
            self.kernel, rebase_arguments(self.kernel, ctx.arguments, row.i, row.j, zero)
        )
        index_type: ScalarType = "i32" if self.variant.resident else "i64"
        fragments = []
        for count, k in enumerate(columns, start=1):
            is_in_bounds = count * lanes <= self.variant.whole * self.variant.vector
            valid_lanes = None if is_in_bounds else row.length.to(index_type) - k.to(index_type)
            fragments.append(
                self.make_fragment(kernel_args, Coord(zero, zero, k, valid_lanes), lanes)
            )
        return fragments

    def list_resident_fragments(self, ctx: KernelContext, row: RowCoord) -> list[Fragment]:
        """List the thread's vectors of a resident row, with nothing loaded yet."""
        return self._make_vectors(ctx, row, make_constant("i64", 0))

    def load_resident_row(self, ctx: KernelContext, row: RowCoord) -> RowRegisters:
        """Load `register_args` of `row`. Load nothing if rows are not resident."""
        fragments = self.list_resident_fragments(ctx, row) if self.variant.resident else []
        registers = self.load_registers(fragments, self.register_args)
        if self._table_args and not self.kernel.backward:
            # To save registers, ptxas would load the tables after the reduction: a second miss.
            loaded = [bits for each in registers for bits in each[len(self.variant.staged) :]]
            zero = ctx.params.weight_grad_blocks.to("i32")
            registers[-1][0] = instructions.depend_on_loads(registers[-1][0], loaded, zero)
        return registers

    def load_registers(self, fragments: list[Fragment], arg_names: Sequence[str]) -> RowRegisters:
        """Load `arg_names` for each of a thread's `fragments`, and a table that repeats once."""

        def load_bits(index: int, arg_name: str) -> Value:
            source = fragments[
                index % self._table_period if arg_name in self._table_args else index
            ]
            return source.load_bits(arg_name, "non_temporal")

        return [[load_bits(index, name) for name in arg_names] for index in range(len(fragments))]

    def prefetch_tables(self, fragments: list[Fragment]) -> None:
        """Prefetch into L2 the tables that `load_registers` loads for `fragments`."""
        for fragment, arg_name in product(fragments[: self._table_period], self._table_args):
            address, valid_lanes = fragment.locate_table(arg_name)
            if valid_lanes is not None:
                address = where(valid_lanes > 0, address, fragment.get_address(arg_name))
            instructions.prefetch_to_l2(address)

    def load_chunk(
        self, ctx: KernelContext, row: RowCoord, first_column: Value, registers: RowRegisters
    ) -> list[Fragment]:
        """Return the thread's vectors of the chunk at `first_column`, with x loaded."""
        fragments = self._make_vectors(ctx, row, first_column)
        for fragment, bits in zip(fragments, registers, strict=False):
            fragment.loaded_bits |= zip(self.register_args, bits, strict=True)
        for fragment in fragments:
            fragment.load_bits("x")
        return fragments

    def iterate_output_fragments(
        self, ctx: KernelContext, row: RowCoord, first_column: Value, registers: RowRegisters
    ) -> Iterator[Fragment]:
        """Yield the fragments of a chunk whose results the thread stores, with inputs loaded.

        Unaligned vectors would be stored as strided scalars, so threads take adjacent elements
        instead. No load can move above a store, so narrow fragments are loaded in batches.
        """
        kernel = self.kernel
        needs_vectors = (
            kernel.columns_per_scale or kernel.paired_rotation or sums_in_apply_pass(kernel)
        )
        if self.variant.aligned or needs_vectors:
            fragments = self.load_chunk(ctx, row, first_column, registers)
        else:
            fragments = self._make_fragments(ctx, row, first_column, 1)
        batch_size = MAX_VECTOR_WIDTH // fragments[0].lanes
        for start in range(0, len(fragments), batch_size):
            batch = fragments[start : start + batch_size]
            for fragment, arg_name in product(batch, (*self.variant.staged, *self.column_args)):
                fragment.load_bits(arg_name)
            yield from batch

    def build_chunk_loop[Invariants, State](
        self,
        emit_body: Callable[
            [KernelContext, RowCoord, Value, RowRegisters, Invariants, State], State
        ],
        prefetches: bool = False,
    ) -> Callable[[KernelContext, RowCoord, RowRegisters, Invariants, State], State]:
        """Loop over `state = emit_body(ctx, row, first_column, registers, invariants, state)`.

        If it `prefetches`, as a row's first pass should, each iteration prefetches the next chunk.
        """
        if self.variant.resident:
            return intrinsic(
                lambda ctx, row, *rest: emit_body(ctx, row, make_constant("i64", 0), *rest)
            )
        prefetch_chunk = intrinsic(
            partial(self.emit_prefetch, self.variant.staged if prefetches else ())
        )
        run_body = intrinsic(emit_body)
        chunk_columns = self.chunk_columns

        @device_function
        def run_loop(
            ctx: KernelContext,
            row: RowCoord,
            registers: RowRegisters,
            invariants: Invariants,
            state: State,
        ) -> State:
            first_column = to_value(0)
            while first_column < ctx.params.column_count:
                prefetch_chunk(ctx, row, first_column + chunk_columns)
                state = run_body(ctx, row, first_column, registers, invariants, state)
                first_column += chunk_columns
            return state

        return run_loop

    def make_zero_totals(self, count: int) -> list[Value]:
        """Return `count` accumulators for a row. Sums over several chunks are kept in f64."""
        return [make_constant(self.scalar_type if self.variant.resident else "f64", 0)] * count

    def add_chunk_sums(self, totals: list[Value], sums: Sequence[Value]) -> list[Value]:
        """Add the lanes of each vector of `sums` to its scalar in `totals`."""
        pairs = zip(totals, sums, strict=False)
        return [
            total + reduce_lanes("add", vector).to(total.scalar_type) for total, vector in pairs
        ]

    def _get_member_mask(self, ctx: KernelContext) -> Value | None:
        """Return the lanes of the thread's row, if its warp's other rows may have left the loop."""
        if not (self.kernel.backward and self.variant.whole and self.threads_per_row < WARP_SIZE):
            return None
        first_lane = ctx.thread_index.to("i32") & (WARP_SIZE - self.threads_per_row)
        return make_constant("i32", (1 << self.threads_per_row) - 1) << first_lane

    def build_row_reduction(
        self, op: Op
    ) -> Callable[[KernelContext, Value, Value, list[Value]], list[Value]]:
        """Build the all-reduce over the threads of a row: by warp, then block, then cluster.

        Its `reduction_index` counts a thread's reductions, and selects the shared memory buffer.
        """
        cluster_size = self.variant.cluster

        @intrinsic
        def reduce_row(
            ctx: KernelContext, rank: Value, reduction_index: Value, values: list[Value]
        ) -> list[Value]:
            if op != "max":
                values = [value.to(self.scalar_type) for value in values]
            width = min(self.threads_per_row, WARP_SIZE)
            values = reduce_in_warp(op, values, width, self._get_member_mask(ctx))
            if self.threads_per_row <= WARP_SIZE:
                return values
            thread_index = ctx.thread_index
            warp_count = self.variant.row_threads // WARP_SIZE
            padded_warp_count = next_power_of_two(warp_count)
            buffer = (
                ctx.shared_base
                + (reduction_index & (REDUCTION_BUFFER_COUNT - 1)) * REDUCTION_BUFFER_BYTES
            )
            warp_in_row = thread_index & (padded_warp_count - 1)
            warp_index = (
                warp_in_row if cluster_size > 1 else ((thread_index - rank) >> 5) + warp_in_row
            )
            count = warp_count - warp_in_row if warp_count < padded_warp_count else None
            values = exchange_warp_results(
                values,
                thread_index,
                lambda warp: buffer + warp * 8,
                WARP_SIZE * 8,
                warp_index,
                count,
            )
            values = reduce_in_warp(op, values, padded_warp_count)
            if cluster_size > 1:
                values = reduce_in_cluster(op, ctx, reduction_index, values, cluster_size)
            return values

        return reduce_row

    def list_sector_addresses(
        self,
        ctx: KernelContext,
        row: RowCoord,
        arg_names: Sequence[str],
        first_column: Value | None = None,
    ) -> list[Value]:
        """List the thread's addresses among a set that hits every sector of a chunk of `row`."""
        lanes = SECTOR_BYTES * 8 // self.kernel.arithmetic.bits
        if first_column is None:
            first_column = make_constant("i64", 0)
        addresses = []
        for fragment in self._make_fragments(ctx, row, first_column, lanes):
            i, j, k, valid_lanes = fragment.coord
            for arg_name in arg_names:
                column = k if valid_lanes is None else where(valid_lanes > 0, k, 0)  # in the row
                addresses.append(fragment.kernel_args.get_address(arg_name, i, j, column))
        return addresses

    def emit_prefetch(
        self,
        arg_names: Sequence[str],
        ctx: KernelContext,
        row: RowCoord,
        first_column: Value | None = None,
    ) -> None:
        """Prefetch `arg_names` into L2, for the chunk at `first_column` or else the first."""
        for address in self.list_sector_addresses(ctx, row, arg_names, first_column):
            instructions.prefetch_to_l2(address)
