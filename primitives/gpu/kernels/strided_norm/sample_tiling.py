"""The tiling of small images whose channels are not aligned to vectors, such as 7 x 7.

A tile is one sample, which is contiguous in memory. The block copies it to shared memory and back
in aligned chunks. Direct stores would write partial sectors, which take L2 far longer. Threads have
the same channels as in `StridedTiling`, so the order of summation is the same.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from primkey.primitives.codegen.conversions import get_storage_type
from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs
from primkey.primitives.codegen.values import Value, build_vector, load, make_constant, store, where
from primkey.primitives.gpu import strided_resources
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.emitter import MAX_ACCESS_BYTES
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    build_block_stride_loop,
    get_i32_params,
    sync_block,
    to_i64,
)
from primkey.primitives.keys import GpuVariant, NormKernel

from .tiling import Batch, StridedTiling, ThreadTile, TileAction

WORD_BYTES = 4


class _StagedFragment(Fragment):
    """A fragment that stores its first `lane_count` lanes at `shared_address`.

    Its other lanes hold the start of the next channel.
    """

    def __init__(
        self,
        kernel_args: KernelArgs,
        coord: Coord,
        lanes: int,
        shared_address: Value,
        lane_count: Value,
    ) -> None:
        super().__init__(kernel_args, coord, lanes)
        self.shared_address = shared_address
        self.lane_count = lane_count
        self._zeroed_values: list[Value] = []  # unlike `_masked_values`, never a loaded input

    def store_bits(self, arg_name: str, bits: Value) -> None:
        item_bytes = self.kernel_args.operands[arg_name].dtype.bits // 8
        words = Value("i32", self.lanes * item_bytes // WORD_BYTES, bits.handle)
        for lane in range(self.lanes):
            if item_bytes == WORD_BYTES:
                element = bits.select_lanes([lane])
            else:
                half = words.select_lanes([lane // 2]) >> 16 * (lane % 2)
                element = half.convert("truncate", bits.scalar_type)
            address = self.shared_address + lane * item_bytes
            store(address, element, self.lane_count - lane, "shared")

    def mask_tail(self, value: Value) -> Value:
        if not any(value is masked for masked in self._zeroed_values):
            vector = value.broadcast_lanes(self.lanes)
            value = build_vector(
                [
                    where(self.lane_count > lane, vector.select_lanes([lane]), 0)
                    for lane in range(self.lanes)
                ]
            )
            self._zeroed_values.append(value)
        return value


class SampleTiling(StridedTiling):
    """Stages whole samples. The output replaces the first staged input in shared memory."""

    def __init__(self, kernel: NormKernel, variant: GpuVariant) -> None:
        super().__init__(kernel, variant)
        self.output_name = strided_resources.get_output_name(kernel)
        self.item_bytes = self.slot_bytes["x"] // variant.vector

    def _get_buffer_address(self, ctx: KernelContext, buffer_index: int, offset: Value) -> Value:
        params = get_i32_params(ctx)
        buffer_offset = params.staging_offset + params.sample_bytes * buffer_index
        return ctx.shared_base.to("i32") + buffer_offset + offset

    def _load_unaligned(self, ctx: KernelContext, arg_name: str, address: Value) -> Value:
        """Load one vector of `arg_name` from `address`, which is aligned only to an element."""
        storage_type = get_storage_type(self.get_args(ctx).operands[arg_name].dtype)
        lanes = self.variant.vector
        if self.item_bytes == WORD_BYTES:
            addresses = (address + lane * WORD_BYTES for lane in range(lanes))
            return build_vector([load(each, storage_type, 1, None, "shared") for each in addresses])
        words = [
            load((address & -WORD_BYTES) + offset, "i32", 1, None, "shared")
            for offset in range(0, lanes * self.item_bytes + 1, WORD_BYTES)
        ]
        funnel_shift = "shf.r.wrap.b32 $0, $1, $2, $3;"
        shifted = [
            instructions.evaluate_ptx("i32", funnel_shift, *pair, address * 8, is_pure=True)
            for pair in pairwise(words)
        ]
        return Value(storage_type, lanes, build_vector(shifted).handle)

    def load_staged_batch(self, ctx: KernelContext, tile: ThreadTile, iteration: Value) -> Batch:
        (vector,) = tile.vectors
        first_channel = self.get_first_channel(tile, iteration)
        spatial_size = get_i32_params(ctx).spatial_size
        batch: Batch = []
        for index, (direct,) in enumerate(self.make_batch(ctx, tile, iteration)):
            offset = ((first_channel + index) * spatial_size + vector.offset) * self.item_bytes
            fragment = _StagedFragment(
                direct.kernel_args,
                direct.coord,
                direct.lanes,
                self._get_buffer_address(ctx, 0, offset),
                tile.position_count - vector.offset,
            )
            for buffer_index, arg_name in enumerate(self.variant.staged):
                address = self._get_buffer_address(ctx, buffer_index, offset)
                fragment.loaded_bits[arg_name] = self._load_unaligned(ctx, arg_name, address)
            batch.append([fragment])
        return batch

    def _build_chunk_loop(
        self, emit_chunk: Callable[[KernelContext, Callable[[str], Value], Value], None]
    ) -> TileAction:
        """Loop over `emit_chunk(ctx, get_global_address, offset)` for the chunks of a sample."""

        def count_chunks(ctx: KernelContext, tile: ThreadTile) -> Value:
            chunk_count = get_i32_params(ctx).sample_bytes >> (MAX_ACCESS_BYTES.bit_length() - 1)
            return where(tile.position_count > 0, chunk_count, 0)

        def emit_body(ctx: KernelContext, tile: ThreadTile, index: Value) -> None:
            zero, offset = make_constant("i64", 0), index * MAX_ACCESS_BYTES
            get_address = self.get_args(ctx).get_address
            emit_chunk(
                ctx,
                lambda name: get_address(name, tile.first_sample, zero, zero) + to_i64(offset),
                offset,
            )

        return build_block_stride_loop(count_chunks, emit_body)

    def build_staging(self) -> TileAction:
        def copy_chunk(
            ctx: KernelContext, get_source: Callable[[str], Value], offset: Value
        ) -> None:
            for buffer_index, arg_name in enumerate(self.variant.staged):
                address = self._get_buffer_address(ctx, buffer_index, offset)
                instructions.copy_async(address, get_source(arg_name), MAX_ACCESS_BYTES)

        copy_chunks = self._build_chunk_loop(copy_chunk)
        commit_copies = intrinsic(instructions.commit_async_copies)

        @device_function
        def stage_tile(ctx: KernelContext, tile: ThreadTile) -> None:
            copy_chunks(ctx, tile)
            commit_copies()

        return stage_tile

    def wait_for_staging(self) -> None:
        super().wait_for_staging()
        instructions.sync_block()

    def build_writeback(self) -> TileAction:
        def copy_chunk(
            ctx: KernelContext, get_target: Callable[[str], Value], offset: Value
        ) -> None:
            address = self._get_buffer_address(ctx, 0, offset)
            chunk = load(address, "i32", MAX_ACCESS_BYTES // WORD_BYTES, None, "shared")
            store(get_target(self.output_name), chunk, None, "global")

        copy_chunks = self._build_chunk_loop(copy_chunk)

        @device_function
        def write_tile(ctx: KernelContext, tile: ThreadTile) -> None:
            sync_block()
            copy_chunks(ctx, tile)

        return write_tile


def make_tiling(kernel: NormKernel, variant: GpuVariant) -> StridedTiling:
    """Return the tiling of `variant`."""
    return (SampleTiling if variant.ragged else StridedTiling)(kernel, variant)
