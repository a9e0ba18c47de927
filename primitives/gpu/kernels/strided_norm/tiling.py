"""How the threads of a block share a tile in the strided norm kernels.

A tile has all channels of some consecutive *positions*, each of which is one reduction group. It
may span several samples. `position_threads` adjacent threads cover its positions with vectors, and
`variant.row_threads` threads, told apart by their *rank*, share each position. Those take *batches*
of `variant.unroll` adjacent channels round-robin, so the order of summation depends only on the
channel count. Each thread copies its own vectors of `variant.staged` to shared memory, and needs no
barrier to read them.

A thread whose first vector is out of bounds is not *active*, and skips all loops over batches. That
vector thus needs no predicate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from primkey.primitives.codegen.conversions import get_storage_type
from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs, get_compute_type
from primkey.primitives.codegen.values import Value, apply_op, load, make_constant, store, where
from primkey.primitives.gpu import strided_resources
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.emitter import MAX_ACCESS_BYTES
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.codegen.instructions import fast_divmod
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    get_i32_params,
    is_less_i32,
    make_predicate,
    rebase_arguments,
    skip_call,
    to_i32,
    to_i64,
)
from primkey.primitives.gpu.kernels.shared_memory import list_warp_slots
from primkey.primitives.gpu.params import SECTOR_BYTES
from primkey.primitives.keys import Access, GpuVariant, NormKernel
from primkey.primitives.lowering.arg_table import get_arg_spec
from primkey.primitives.lowering.layout import AFFINE_ARGS

MIN_ASYNC_COPY_BYTES = 4
MAX_PENDING_BATCHES = 2
STATISTICS_ARGS = ("mean", "variance")


class PositionVector(NamedTuple):
    """One of a thread's vectors of positions."""

    addresses: list[Value]  # of each argument, in channel 0
    valid_lanes: Value | None
    offset: Value  # i32: the index of its first position in the tile


class ThreadTile(NamedTuple):
    """A block's tile, and one thread's share of it."""

    vectors: list[PositionVector]
    rank: Value  # i32
    first_sample: Value  # i64
    first_group: Value  # i64: the index of the tile's first position in the statistics
    position_count: Value  # i32: the positions that are in bounds

    @property
    def is_active(self) -> Value:
        return self.vectors[0].offset < self.position_count


type Batch = list[list[Fragment]]  # by channel, then by position vector
type TileAction = Callable[[KernelContext, ThreadTile], None]


@intrinsic
def locate_block(ctx: KernelContext, block_index: Value) -> tuple[Value, Value]:
    """Return the block's segment, and the position in it at which its first tile starts."""
    params = ctx.params
    segment, block_in_segment = fast_divmod(
        block_index.to("i32"), params.blocks_per_segment.to("i32"), params.blocks_per_segment_divmod
    )
    return to_i64(segment), to_i64(block_in_segment) * params.tile_stride


@intrinsic
def advance_iteration(iteration: Value) -> Value:
    """Add 1 so that no compiler unrolls the loop: a batch is already unrolled, and few follow."""
    return instructions.evaluate_ptx("i32", '.pragma "nounroll"; add.s32 $0, $1, 1;', iteration)


class StridedTiling:
    """The emitters that locate, stage and iterate over a thread's share of a tile."""

    def __init__(self, kernel: NormKernel, variant: GpuVariant) -> None:
        self.kernel = kernel
        self.variant = variant
        self.scalar_type = get_compute_type(kernel)
        self.vector_count = strided_resources.count_position_vectors(kernel, variant)
        self.slot_bytes = strided_resources.list_slot_bytes(kernel, variant)
        self.batch_bytes = strided_resources.compute_batch_bytes(kernel, variant)
        self.inputs = [
            operand.role
            for operand in kernel.operands
            if operand.access in (Access.contiguous, Access.broadcast)
            and not get_arg_spec(operand.role).is_output
        ]

    def get_args(self, ctx: KernelContext) -> KernelArgs:
        return KernelArgs(self.kernel, ctx.arguments)

    def locate_position(
        self, ctx: KernelContext, segment: Value, position: Value
    ) -> tuple[Value, Value]:
        """Return the indices i and k of `position` in `segment`."""
        params = ctx.params
        sample, _ = fast_divmod(
            position.to("i32"), params.spatial_size.to("i32"), params.spatial_size_divmod
        )
        return segment + to_i64(sample), position - to_i64(sample) * params.spatial_size

    def locate_tile(self, ctx: KernelContext, segment: Value, start: Value) -> ThreadTile:
        """Return the tile that begins at position `start` of `segment`. It may be empty."""
        params, params32 = ctx.params, get_i32_params(ctx)
        thread_index = ctx.thread_index.to("i32")
        remaining = apply_op("max", params.segment_positions - start, 0)
        position_count = apply_op("min", remaining, params.tile_stride).to("i32")
        vectors = []
        for index in range(self.vector_count):
            thread_in_row = thread_index & (params32.position_threads - 1)
            offset = (thread_in_row + params32.position_threads * index) * self.variant.vector
            i, k = self.locate_position(ctx, segment, start + to_i64(offset))
            arguments = rebase_arguments(self.kernel, ctx.arguments, i, make_constant("i64", 0), k)
            addresses = arguments[: len(self.kernel.operands)]
            valid_lanes = make_predicate(offset < position_count) if index else None
            vectors.append(PositionVector(addresses, valid_lanes, offset))
        rank = thread_index >> params32.log2_position_threads
        first_sample, _ = self.locate_position(ctx, segment, start)
        first_group = segment * params.segment_positions + start
        return ThreadTile(vectors, rank, first_sample, first_group, position_count)

    def count_batches(self, ctx: KernelContext, rank: Value) -> Value:
        """Return the number of batches, at least 1, that the threads of `rank` have."""
        last_batch = get_i32_params(ctx).batch_count - 1
        return ((last_batch - rank) >> (self.variant.row_threads.bit_length() - 1)) + 1

    def get_first_channel(self, tile: ThreadTile, iteration: Value) -> Value:
        """Return the first channel of the thread's batch number `iteration`."""
        return (iteration * self.variant.row_threads + tile.rank) * self.variant.unroll

    def has_batch(self, ctx: KernelContext, tile: ThreadTile, iteration: Value) -> Value:
        """Return whether the thread is active, and has a batch number `iteration`."""
        return tile.is_active & (iteration < self.count_batches(ctx, tile.rank))

    def make_batch(self, ctx: KernelContext, tile: ThreadTile, iteration: Value) -> Batch:
        """Return the thread's batch number `iteration`, with nothing loaded."""
        zero = make_constant("i64", 0)
        first_channel = to_i64(self.get_first_channel(tile, iteration))
        batch: Batch = [[] for _ in range(self.variant.unroll)]
        for addresses, valid_lanes, _ in tile.vectors:
            arguments = [*addresses, *ctx.arguments[len(addresses) :]]
            arguments = rebase_arguments(self.kernel, arguments, zero, first_channel, zero)
            kernel_args = KernelArgs(self.kernel, arguments)
            for channel, fragments in enumerate(batch):
                coord = Coord(zero, make_constant("i64", channel), zero, valid_lanes)
                fragments.append(Fragment(kernel_args, coord, self.variant.vector))
        return batch

    def _iterate_slots(
        self, ctx: KernelContext, batch: Batch, iteration: Value
    ) -> Iterator[tuple[Fragment, str, list[Value]]]:
        """Yield each staged vector of `batch`, with the addresses of its chunks."""
        params = get_i32_params(ctx)
        iteration_bytes = params.threads_per_block * self.batch_bytes
        base = ctx.shared_base.to("i32") + params.staging_offset + iteration * iteration_bytes
        fragments = [fragment for channel_fragments in batch for fragment in channel_fragments]
        offset = 0
        for (arg_name, size), fragment in product(self.slot_bytes.items(), fragments):
            slot = list_warp_slots(base, ctx.thread_index, self.batch_bytes, offset, size)
            yield fragment, arg_name, slot
            offset += size

    def stage_batch(self, ctx: KernelContext, tile: ThreadTile, iteration: Value) -> None:
        """Start the copies of the thread's batch number `iteration`, as one commit group."""
        narrow_slots = []
        batch = self.make_batch(ctx, tile, iteration)
        for fragment, arg_name, slot in self._iterate_slots(ctx, batch, iteration):
            chunk_bytes = self.slot_bytes[arg_name] // len(slot)
            if chunk_bytes < MIN_ASYNC_COPY_BYTES:
                narrow_slots.append((slot[0], fragment.load_bits(arg_name)))
                continue
            for index, address in enumerate(slot):
                source = fragment.get_address(arg_name) + index * MAX_ACCESS_BYTES
                count = fragment.coord.valid_lanes
                instructions.copy_async(address, source, chunk_bytes, count=count)
        for address, bits in narrow_slots:
            store(address, bits, None, "shared")
        instructions.commit_async_copies()

    def wait_for_staging(self) -> None:
        """Wait until the thread can read all of its staged batches."""
        instructions.wait_for_async_copies(0)

    def wait_for_batch(self, ctx: KernelContext, tile: ThreadTile, iteration: Value) -> None:
        """Wait until the thread can read its batch number `iteration`, but not for later ones."""
        later_batches = self.count_batches(ctx, tile.rank) - iteration - 1
        for count in range(MAX_PENDING_BATCHES):  # the operand of wait_group is an immediate
            text = f"setp.eq.s32 p, $0, {count}; @p cp.async.wait_group {count};"
            instructions.emit_ptx(f"{{.reg .pred p; {text}}}", later_batches)
        instructions.wait_for_async_copies(MAX_PENDING_BATCHES)

    def load_staged_batch(self, ctx: KernelContext, tile: ThreadTile, iteration: Value) -> Batch:
        """Return the thread's batch number `iteration`, with the staged inputs loaded."""
        batch = self.make_batch(ctx, tile, iteration)
        for fragment, arg_name, slot in self._iterate_slots(ctx, batch, iteration):
            storage_type = get_storage_type(fragment.kernel_args.operands[arg_name].dtype)
            lanes, count = fragment.lanes // len(slot), fragment.coord.valid_lanes
            chunks = [load(address, storage_type, lanes, count, "shared") for address in slot]
            fragment.loaded_bits[arg_name] = instructions.concatenate_vectors(chunks)
        return batch

    def load_batch(self, ctx: KernelContext, tile: ThreadTile, iteration: Value) -> Batch:
        """Return the thread's batch number `iteration`, with every input loaded.

        No load can move above a store, so they all come first. ptxas removes the unused ones.
        """
        batch = self.load_staged_batch(ctx, tile, iteration)
        for fragments, arg_name in product(batch, self.inputs):
            for fragment in fragments:
                if arg_name in AFFINE_ARGS:
                    fragment.loaded_bits[arg_name] = fragments[0].load_bits(arg_name)
                fragment.load_bits(arg_name)
        return batch

    def build_range_loop[Invariants, State](
        self, emit_body: Callable[[KernelContext, ThreadTile, Value, Invariants, State], State]
    ) -> Callable[[KernelContext, ThreadTile, Value, Value, Invariants, State], State]:
        """Loop over `state = emit_body(ctx, tile, iteration, invariants, state)` in a range."""
        run_body = intrinsic(emit_body)

        @device_function
        def run_loop(
            ctx: KernelContext,
            tile: ThreadTile,
            iteration: Value,
            stop: Value,
            invariants: Invariants,
            state: State,
        ) -> State:
            while is_less_i32(iteration, stop):
                state = run_body(ctx, tile, iteration, invariants, state)
                iteration = advance_iteration(iteration)
            return state

        return run_loop

    def build_batch_loop[Invariants, State](
        self, emit_body: Callable[[KernelContext, ThreadTile, Value, Invariants, State], State]
    ) -> Callable[[KernelContext, ThreadTile, Invariants, State], State]:
        """Loop as `build_range_loop` does, over all of the thread's batches."""
        run_range = self.build_range_loop(emit_body)
        count_iterations = intrinsic(
            lambda ctx, tile: where(tile.is_active, self.count_batches(ctx, tile.rank), 0)
        )

        @device_function
        def run_loop(
            ctx: KernelContext, tile: ThreadTile, invariants: Invariants, state: State
        ) -> State:
            return run_range(ctx, tile, to_i32(0), count_iterations(ctx, tile), invariants, state)

        return run_loop

    def build_staging(self) -> TileAction:
        """Build the function that starts the copies of a tile, which `wait_for_staging` awaits."""
        if not self.variant.staged:
            return skip_call

        def emit_body(
            ctx: KernelContext, tile: ThreadTile, iteration: Value, _: None, state: Value
        ) -> Value:
            self.stage_batch(ctx, tile, iteration)
            return state

        stage_batches = self.build_batch_loop(emit_body)

        @device_function
        def stage_tile(ctx: KernelContext, tile: ThreadTile) -> None:
            stage_batches(ctx, tile, None, ctx.thread_index)

        return stage_tile

    def build_writeback(self) -> TileAction:
        """Build the function that completes the stores of a tile. All threads call it."""
        return skip_call

    def build_prefetch(self) -> TileAction:
        """Build the function that loads the weights and statistics into L1, while x is on its way.

        Their latencies then overlap. Each iteration of a pass would otherwise wait for its weights.
        """
        dtypes = {operand.role: operand.dtype for operand in self.kernel.operands}
        weights = [name for name in AFFINE_ARGS if name in dtypes]
        statistics = [name for name in STATISTICS_ARGS if name in dtypes]
        if not weights:
            return skip_call
        channels_per_sector = SECTOR_BYTES * 8 // max(dtypes[name].bits for name in weights)

        @intrinsic
        def has_sector(ctx: KernelContext, tile: ThreadTile) -> Value:
            has_weight = ctx.thread_index * channels_per_sector < ctx.params.channel_count
            has_position = ctx.thread_index.to("i32") < tile.position_count
            return has_weight | has_position if statistics else has_weight

        @intrinsic
        def load_sectors(ctx: KernelContext, tile: ThreadTile) -> None:
            get_address = self.get_args(ctx).get_vector_address
            thread_index = ctx.thread_index
            channel = apply_op(
                "min", thread_index * channels_per_sector, ctx.params.channel_count - 1
            )
            group = tile.first_group + apply_op(
                "min", thread_index, to_i64(tile.position_count - 1)
            )
            addresses = [get_address(name, channel) for name in weights]
            addresses += [get_address(name, group) for name in statistics]
            instructions.prefetch_to_l1(addresses, non_negative=ctx.params.threads_per_block)

        @device_function
        def prefetch_parameters(ctx: KernelContext, tile: ThreadTile) -> None:
            if has_sector(ctx, tile):
                load_sectors(ctx, tile)

        return prefetch_parameters
