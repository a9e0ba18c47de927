"""How threads share the tiles of the register norm kernel. Indices are i32.

A thread group is some adjacent lanes of a warp, a whole block, or in the forward pass a thread
block cluster. Its tile is a box of indices (i, j, k), whose vectors its threads take round-robin,
straight into registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs, get_compute_type
from primkey.primitives.codegen.moments import MeanRstd
from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Value,
    apply_op,
    make_constant,
    reduce_lanes,
    where,
)
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.emitter import list_register_types
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    LaunchParams,
    get_i32_params,
    is_less_i32,
    to_i32,
    to_i64,
)
from primkey.primitives.gpu.kernels.reduction.block import exchange_warp_results
from primkey.primitives.gpu.kernels.reduction.warp import sum_in_warp
from primkey.primitives.gpu.params import WARP_SIZE, TileShape
from primkey.primitives.keys import Access, GpuVariant, NormKernel
from primkey.primitives.lowering.arg_table import get_arg_spec
from primkey.primitives.lowering.layout import AFFINE_ARGS
from primkey.primitives.lowering.operand_grads import split_reduced_grads

MAX_PRELOADED_INPUTS = 4  # besides the staged ones; more would spill registers

type TileRegisters = list[list[Value]]  # for each of a thread's vectors, its inputs' bits


class GroupTile(NamedTuple):
    """A thread's view of its thread group's tile."""

    sample_index: Value
    first_channel: Value
    rank: Value  # in the thread group
    first_vector: Value  # the thread's first
    vector_count: Value  # of the tile, or 0 past the last tile


@intrinsic
def is_group_leader(tile: GroupTile) -> Value:
    """Return whether this is the thread that stores its thread group's results."""
    return tile.rank.equals(0) & (tile.vector_count > 0)


def _make_zeros_like(value: Value) -> Value:
    words = [
        make_constant(word_type, 0)
        for word_type in list_register_types(value.scalar_type, value.lanes)
    ]
    return Value(value.scalar_type, value.lanes, instructions.concatenate_vectors(words).handle)


class ThreadGroups:
    """The emitters for the `TileShape` that has `prefix` in `RegisterNormParams`."""

    def __init__(self, kernel: NormKernel, variant: GpuVariant, prefix: str) -> None:
        self.kernel = kernel
        self.variant = variant
        self.prefix = prefix
        self.scalar_type = get_compute_type(kernel)
        self.is_channels_last = kernel.is_channels_last
        self.channels_per_vector = variant.vector if self.is_channels_last else 1
        self.groups_per_vector = variant.vector if variant.lanewise else 1
        self.weight_grad_count = len(split_reduced_grads(kernel)[0])
        unstaged_inputs = [
            operand.role
            for operand in kernel.operands
            if operand.access in (Access.contiguous, Access.broadcast)
            and operand.role not in variant.staged
            and not get_arg_spec(operand.role).is_output
        ]
        self.input_args = (*variant.staged, *unstaged_inputs[:MAX_PRELOADED_INPUTS])
        self.affine_args = tuple(
            operand.role
            for operand in kernel.operands
            if operand.role in AFFINE_ARGS and not variant.hoisted
        )

    def get_args(self, ctx: KernelContext) -> KernelArgs:
        return KernelArgs(self.kernel, ctx.arguments)

    def get_shape(self, ctx: KernelContext) -> LaunchParams:
        """Return the `TileShape`, with i32 fields."""
        return cast(LaunchParams, TileShape.from_params(get_i32_params(ctx), self.prefix))

    def _get_shape64(self, ctx: KernelContext) -> LaunchParams:
        return cast(LaunchParams, TileShape.from_params(ctx.params, self.prefix))

    def locate_tile(self, ctx: KernelContext, block_index: Value) -> GroupTile:
        shape = self.get_shape(ctx)
        shape64 = self._get_shape64(ctx)
        first_thread = block_index.to("i32") * get_i32_params(ctx).threads_per_block
        tile_index, rank = fast_divmod(
            first_thread + ctx.thread_index.to("i32"),
            shape.thread_group_size,
            shape64.thread_group_size_divmod,
        )
        sample_index, tile_in_sample = fast_divmod(
            tile_index, shape.tiles_per_sample, shape64.tiles_per_sample_divmod
        )
        first_channel = tile_in_sample * shape.tile_channels
        vector_count = where(tile_index < shape.tile_count, shape.vector_count, 0)
        return GroupTile(sample_index, first_channel, rank, rank, vector_count)

    def locate_vector(self, ctx: KernelContext, tile: GroupTile, vector_index: Value) -> Coord:
        """Return the coordinate of the `vector_index`th vector of `tile`."""
        shape = self.get_shape(ctx)
        shape64 = self._get_shape64(ctx)
        rest, k = fast_divmod(vector_index, shape.k_extent, shape64.k_extent_divmod)
        i, j = fast_divmod(rest, shape.j_extent, shape64.j_extent_divmod)
        k = k * self.variant.vector
        if self.is_channels_last:
            k += tile.first_channel
        else:
            j += tile.first_channel
        return Coord(
            to_i64(tile.sample_index + i), to_i64(j), to_i64(k), tile.vector_count - vector_index
        )

    def get_statistics_index(
        self, ctx: KernelContext, sample_index: Value, channel: Value
    ) -> Value:
        """Return the index of a channel's reduction group in the mean and variance arrays."""
        params = get_i32_params(ctx)
        group_index, _ = fast_divmod(
            channel.to("i32"), params.channels_per_group, ctx.params.channels_per_group_divmod
        )
        return to_i64(sample_index.to("i32") * params.groups_per_sample + group_index)

    def make_fragment(
        self, ctx: KernelContext, tile: GroupTile, index: int, bits: Sequence[Value] = ()
    ) -> Fragment:
        """Return the thread's `index`th vector, with the `bits` from `load_vector`."""
        coord = self.locate_vector(
            ctx, tile, tile.first_vector + self.get_shape(ctx).thread_group_size * index
        )
        fragment = Fragment(self.get_args(ctx), coord, self.variant.vector)
        fragment.loaded_bits |= zip((*self.input_args, *self.affine_args), bits, strict=False)
        return fragment

    def load_vector(
        self, ctx: KernelContext, tile: GroupTile, index: int, with_statistics: bool
    ) -> list[Value]:
        """Issue all loads of the thread's `index`th vector. Nothing here waits for one."""
        fragment = self.make_fragment(ctx, tile, index)
        kernel_args = self.get_args(ctx)
        coord = fragment.coord
        channel = coord.k if self.is_channels_last else coord.j
        bits = [fragment.load_bits(arg_name, "non_temporal") for arg_name in self.input_args]
        bits += [
            kernel_args.load_bits(arg_name, channel, self.channels_per_vector, coord.valid_lanes)
            for arg_name in self.affine_args
        ]
        if with_statistics:
            statistics_index = self.get_statistics_index(ctx, coord.i, channel)
            bits += kernel_args.load_statistics_bits(
                statistics_index, self.groups_per_vector, coord.valid_lanes
            )
        return bits

    def decode_mean_rstd(self, ctx: KernelContext, bits: list[Value]) -> MeanRstd:
        """Decode the statistics in the `bits` from `load_vector`."""
        kernel_args = self.get_args(ctx)
        statistics_bits = bits[len(self.input_args + self.affine_args) :]
        return kernel_args.compute_mean_rstd(kernel_args.decode_statistics(statistics_bits))

    def build_tile_load(
        self, with_statistics: bool
    ) -> Callable[[KernelContext, GroupTile], TileRegisters]:
        """Build the device function that loads all of a thread's vectors."""

        def load_vector(
            ctx: KernelContext, tile: GroupTile, index: int, _: int, registers: TileRegisters
        ) -> TileRegisters:
            bits = self.load_vector(ctx, tile, index, with_statistics)
            registers = registers or [[*map(_make_zeros_like, bits)]] * self.variant.unroll
            return [*registers[:index], bits, *registers[index + 1 :]]

        load_vectors = self.build_vector_loop(load_vector)
        make_empty_registers: Callable[[], TileRegisters] = intrinsic(lambda: [])

        @device_function
        def load_tile(ctx: KernelContext, tile: GroupTile) -> TileRegisters:
            return load_vectors(ctx, tile, 0, make_empty_registers())

        return load_tile

    def build_vector_loop[Invariants, State](
        self, emit_body: Callable[[KernelContext, GroupTile, int, Invariants, State], State]
    ) -> Callable[[KernelContext, GroupTile, Invariants, State], State]:
        """Build an unrolled loop of `state = emit_body(ctx, tile, index, invariants, state)`.

        It skips most vectors past `vectors_per_thread`, so that one kernel suits small tiles too.
        """
        half = self.variant.unroll // 2

        def build_unrolled_range(
            indices: range,
        ) -> Callable[[KernelContext, GroupTile, Invariants, State], State]:
            @intrinsic
            def run_range(
                ctx: KernelContext, tile: GroupTile, invariants: Invariants, state: State
            ) -> State:
                for index in indices:
                    state = emit_body(ctx, tile, index, invariants, state)
                return state

            return run_range

        run_first = build_unrolled_range(range(1))
        run_first_half = build_unrolled_range(range(1, half))
        run_second_half = build_unrolled_range(range(half, 2 * half))

        @device_function
        def run_loop(
            ctx: KernelContext, tile: GroupTile, invariants: Invariants, state: State
        ) -> State:
            result = run_first(ctx, tile, invariants, state)
            if is_less_i32(1, ctx.params.vectors_per_thread):
                result = run_first_half(ctx, tile, invariants, result)
                if is_less_i32(half, ctx.params.vectors_per_thread):
                    result = run_second_half(ctx, tile, invariants, result)
            return result

        return run_loop

    def build_group_reduction(
        self, lanes: int
    ) -> Callable[[KernelContext, list[Value], Value], list[Value]]:
        """Build the all-reduce of `sums` over a thread group, into vectors of `lanes` lanes.

        Its `buffer_index` selects one of two buffers in shared memory.
        """
        vector_bytes = SCALAR_TYPE_BYTES[self.scalar_type] * lanes

        @intrinsic
        def reduce_in_thread(
            ctx: KernelContext, sums: list[Value]
        ) -> tuple[list[Value], Value, Value]:
            """Also return the group's lanes per warp, and whether it spans several warps."""
            group_size = self.get_shape(ctx).thread_group_size
            sums = [
                vector if vector.lanes == lanes else reduce_lanes("add", vector) for vector in sums
            ]
            return sums, apply_op("min", group_size, WARP_SIZE), group_size > WARP_SIZE

        @intrinsic
        def exchange_sums(
            ctx: KernelContext, sums: list[Value], buffer_index: Value
        ) -> list[Value]:
            params = get_i32_params(ctx)
            thread_index = ctx.thread_index.to("i32")
            warp_count = params.threads_per_block >> 5

            def get_slot_address(warp_index: Value) -> Value:
                slot_index = buffer_index.to("i32") * warp_count + warp_index
                return ctx.shared_base.to("i32") + slot_index * (len(sums) * vector_bytes)

            source_warp = thread_index & (params.padded_warp_count - 1)
            return exchange_warp_results(
                sums,
                thread_index,
                get_slot_address,
                vector_bytes,
                source_warp,
                warp_count - source_warp,
            )

        @device_function
        def reduce_group(ctx: KernelContext, sums: list[Value], buffer_index: Value) -> list[Value]:
            totals, width, spans_warps = reduce_in_thread(ctx, sums)
            totals = sum_in_warp(totals, width)
            if spans_warps:
                warp_sums = exchange_sums(ctx, totals, buffer_index)
                totals = sum_in_warp(warp_sums, to_i32(ctx.params.padded_warp_count))
            return totals

        return reduce_group
