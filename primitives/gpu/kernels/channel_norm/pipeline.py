"""The cp.async multistage pipeline that moves a thread's vectors through shared memory.

A stage is one commit group of a few vectors, and `PIPELINE_STAGES` are in flight. They land in
slots of a circular buffer that only this thread accesses, so the pipeline needs no barrier.

The reduce pass leaves its last vectors in the buffer. The apply pass takes the stages in reverse,
so it starts with those, and continues with the ones that the L2 cache was told to keep. Inputs that
only the apply pass reads have a second buffer. If the reduce pass saves a gradient in place of dy
(`find_saved_grad`), that buffer instead holds the addend, which only the reduce pass then reads.

These loops are bound by instruction issue almost as much as by memory bandwidth, so everything that
is invariant within a stage is computed once per stage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from primkey.primitives.codegen.conversions import get_storage_type
from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import get_compute_type
from primkey.primitives.codegen.values import (
    Value,
    apply_op,
    load,
    make_constant,
    reduce_lanes,
    store,
    where,
)
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    add_i32,
    get_i32_params,
    is_less_i32,
    skip_call,
    to_i32,
    to_i64,
)
from primkey.primitives.gpu.pipeline_buffers import (
    compute_chunk_bytes,
    compute_pipeline_slot_bytes,
    find_saved_grad,
    needs_funnel_shift,
    split_pipeline_args,
)
from primkey.primitives.gpu.resources import PIPELINE_STAGES
from primkey.primitives.keys import GpuVariant, NormKernel

from .peeling import compute_head_size
from .realignment import copy_covering_words, load_shifted_vector
from .tiles import ThreadTile, make_tile_fragment

STAGES_PER_APPLY_BATCH = 16  # of the two-level summation in the apply pass; a power of two


class Cursor(NamedTuple):
    """An iterator over a thread's vectors in one stage."""

    vector_index: Value  # among the tile's vectors of the thread's channel
    stop: Value
    reused_offset: Value  # of the vector's slot, in the buffer of the inputs that both passes read
    apply_offset: Value  # the same in the buffer of those that only one pass reads


class ReduceLoop[Invariants, Total](NamedTuple):
    """The device functions of the reduce pass. `fill_pipeline` issues the first stages."""

    fill_pipeline: Callable[[KernelContext, ThreadTile], None]
    reduce_vectors: Callable[[KernelContext, ThreadTile, Invariants, Total], Total]


class ApplyLoop[Coefficients](NamedTuple):
    """The device functions of the apply pass. `fill_pipeline` issues the first stages.

    Their third parameter is whether the reduce pass ran in this launch, and so filled the buffer.
    """

    fill_pipeline: Callable[[KernelContext, ThreadTile, Value], None]
    apply_to_vectors: Callable[[KernelContext, ThreadTile, Value, Coefficients], list[Value]]


@intrinsic
def _has_vector(cursor: Cursor) -> Value:
    return cursor.vector_index < cursor.stop


@intrinsic
def _get_vector_count(thread_tile: ThreadTile) -> Value:
    return thread_tile.vector_count


_commit_stage = intrinsic(instructions.commit_async_copies)
_wait_for_oldest_stage = intrinsic(lambda: instructions.wait_for_async_copies(PIPELINE_STAGES - 1))


class MultistagePipeline:
    """Builds the loops of both passes over a thread's aligned vectors."""

    def __init__(self, kernel: NormKernel, variant: GpuVariant) -> None:
        self.kernel = kernel
        self.variant = variant
        self.reused_args, self.single_pass_args = split_pipeline_args(kernel, variant)
        self.saved_grad = find_saved_grad(kernel, variant)
        self.reduce_only_args = self.single_pass_args if self.saved_grad else []
        self.apply_only_args = [] if self.saved_grad else self.single_pass_args
        self.dtypes = {operand.role: operand.dtype for operand in kernel.operands}

    def _list_slot_bytes(self, arg_names: Sequence[str]) -> list[int]:
        return [
            compute_pipeline_slot_bytes(self.dtypes[arg_name], self.variant)
            for arg_name in arg_names
        ]

    def _compute_pitches(self, ctx: KernelContext) -> list[Value]:
        """Return the bytes between a thread's consecutive slots, in each of the two buffers."""
        return [
            get_i32_params(ctx).threads_per_block * sum(self._list_slot_bytes(arg_names))
            for arg_names in (self.reused_args, self.single_pass_args)
        ]

    def _make_cursor(
        self,
        ctx: KernelContext,
        thread_tile: ThreadTile,
        stage_index: Value,
        stage_vectors: Value,
        vector_count: Value,
    ) -> Cursor:
        """Return a cursor over one stage, clipped to the thread's first `vector_count` vectors."""
        params = get_i32_params(ctx)
        start = stage_index * stage_vectors
        reused_pitch, apply_pitch = self._compute_pitches(ctx)
        stop = apply_op("min", start + stage_vectors, vector_count)
        start = apply_op("max", start, 0)
        wrap_count = instructions.divide_by_magic(start, params.staged_slots_magic)
        slot_index = start - wrap_count * params.staged_slots
        return Cursor(
            thread_tile.rank + start * params.threads_per_channel,
            thread_tile.rank + stop * params.threads_per_channel,
            slot_index * reused_pitch,
            params.apply_buffer_offset
            + (stage_index & (PIPELINE_STAGES - 1)) * stage_vectors * apply_pitch,
        )

    def _advance_cursor(self, ctx: KernelContext, cursor: Cursor) -> Cursor:
        reused_pitch, apply_pitch = self._compute_pitches(ctx)
        return Cursor(
            cursor.vector_index + get_i32_params(ctx).threads_per_channel,
            cursor.stop,
            cursor.reused_offset + reused_pitch,
            cursor.apply_offset + apply_pitch,
        )

    def _make_fragment(
        self,
        ctx: KernelContext,
        thread_tile: ThreadTile,
        cursor: Cursor,
        arg_names: Sequence[str] = (),
    ) -> Fragment:
        """Return the fragment at `cursor`, with `arg_names` loaded from shared memory."""
        params = get_i32_params(ctx)
        zero = make_constant("i64", 0)
        vector_width = self.variant.vector
        if self.kernel.is_channels_last:
            coord = Coord(zero, to_i64(cursor.vector_index), zero, None)
        else:
            sample_index = instructions.divide_by_magic(
                cursor.vector_index, params.vectors_per_sample_magic
            )
            position = (
                to_i64(cursor.vector_index - sample_index * params.vectors_per_sample)
                * vector_width
            )
            if self.variant.is_peeled:
                position += to_i64(
                    compute_head_size(self.kernel, self.variant, thread_tile, sample_index)
                )
            coord = Coord(to_i64(sample_index), zero, position, None)
        fragment = make_tile_fragment(self.kernel, self.variant, thread_tile, coord, vector_width)
        fragment.non_temporal_args = fragment.kernel_args.operands
        for arg_name in arg_names:
            addresses, chunk_bytes = self._locate_slot(arg_name, ctx, cursor)
            scalar_type = get_storage_type(self.dtypes[arg_name])
            if needs_funnel_shift(self.dtypes[arg_name], self.variant):
                source = fragment.get_address(arg_name)
                bits = load_shifted_vector(addresses, source, scalar_type, vector_width)
                fragment.loaded_bits[arg_name] = bits
                continue
            if chunk_bytes < 4:
                addresses = [addresses[0] + (fragment.get_address(arg_name).to("i32") & 3)]
            lanes = fragment.lanes // len(addresses)
            chunks = [load(address, scalar_type, lanes, None, "shared") for address in addresses]
            fragment.loaded_bits[arg_name] = instructions.concatenate_vectors(chunks)
        return fragment

    def _locate_slot(
        self, arg_name: str, ctx: KernelContext, cursor: Cursor
    ) -> tuple[list[Value], int]:
        """Return the addresses of the chunks of a vector's slot, and the data bytes per chunk."""
        is_reused = arg_name in self.reused_args
        arg_names = self.reused_args if is_reused else self.single_pass_args
        offset = cursor.reused_offset if is_reused else cursor.apply_offset
        *earlier_bytes, slot_bytes = self._list_slot_bytes(
            arg_names[: arg_names.index(arg_name) + 1]
        )
        thread_count = get_i32_params(ctx).threads_per_block
        base = ctx.shared_base.to("i32") + offset
        chunk_bytes = compute_chunk_bytes(self.dtypes[arg_name], self.variant)
        step = max(chunk_bytes, 4)  # the chunks of adjacent threads are adjacent
        first = base + ctx.thread_index.to("i32") * step
        starts = range(sum(earlier_bytes), sum(earlier_bytes) + slot_bytes, step)
        return [first + thread_count * start for start in starts], chunk_bytes

    def _save_grad(self, ctx: KernelContext, cursor: Cursor, fragment: Fragment, name: str) -> None:
        """Store the gradient `name` of `fragment` in its array, and in the slot of dy."""
        bits = fragment.loaded_bits[name]
        fragment.non_temporal_args = ()
        fragment.store_bits(name, bits)
        (address,), _ = self._locate_slot("dy", ctx, cursor)
        store(address, bits, None, "shared")

    def _build_stage_copy(
        self, arg_names: Sequence[str], dy_source: str = "dy"
    ) -> Callable[[KernelContext, ThreadTile, Cursor, Value], None]:
        """Build the device function that issues the cp.async of `arg_names` for one stage.

        The slot of dy receives the argument `dy_source`.
        """
        if not arg_names:
            return skip_call
        advance_cursor = intrinsic(self._advance_cursor)

        @intrinsic
        def copy_vector(
            ctx: KernelContext, thread_tile: ThreadTile, cursor: Cursor, l2_policy: Value
        ) -> None:
            fragment = self._make_fragment(ctx, thread_tile, cursor)
            for arg_name in arg_names:
                addresses, chunk_bytes = self._locate_slot(arg_name, ctx, cursor)
                source = fragment.get_address(dy_source if arg_name == "dy" else arg_name)
                if needs_funnel_shift(self.dtypes[arg_name], self.variant):
                    copy_covering_words(addresses, source)
                    continue
                for index, address in enumerate(addresses):
                    chunk = source + index * chunk_bytes
                    instructions.copy_async(address, chunk, chunk_bytes, l2_policy)

        @device_function
        def copy_stage(
            ctx: KernelContext, thread_tile: ThreadTile, cursor: Cursor, l2_policy: Value
        ) -> None:
            while _has_vector(cursor):
                copy_vector(ctx, thread_tile, cursor, l2_policy)
                cursor = advance_cursor(ctx, cursor)

        return copy_stage

    def peek_first_fragment(self, ctx: KernelContext, thread_tile: ThreadTile) -> Fragment:
        """Wait for the first stage of the reduce pass, and return its first vector."""
        instructions.wait_for_async_copies(PIPELINE_STAGES - 1)
        zero = make_constant("i32", 0)
        cursor = Cursor(thread_tile.rank, zero, zero, zero)
        return self._make_fragment(ctx, thread_tile, cursor, self.reused_args)

    def add_to_channel_totals(self, totals: list[Value], sums: list[Value]) -> list[Value]:
        """Add the vectors `sums` to `totals`, which have one lane per channel of the thread."""
        if not self.kernel.is_channels_last:
            sums = [reduce_lanes("add", vector) for vector in sums]
        return [total + term for total, term in zip(totals, sums, strict=True)]

    def build_reduce_loop[Invariants, Total, Sums](
        self,
        make_zero_sums: Callable[[], Sums],
        accumulate_fragment: Callable[[Fragment, Invariants, Total, Sums], Sums],
        combine_sums: Callable[[Total, Value, Sums], Total],
        max_batch_vectors: int,
    ) -> ReduceLoop[Invariants, Total]:
        """Build the reduce pass, a two-level summation that bounds the rounding error.

        Each batch of up to `max_batch_vectors` vectors starts from `make_zero_sums()`, goes through
        `sums = accumulate_fragment(fragment, invariants, total, sums)`, and ends with
        `total = combine_sums(total, vector_count, sums)`.
        """
        arg_names = self.reused_args + self.reduce_only_args
        copy_stage = self._build_stage_copy(arg_names)
        begin_batch = intrinsic(make_zero_sums)
        end_batch = intrinsic(combine_sums)
        subtract_i32 = intrinsic(Value.__sub__)

        @intrinsic
        def count_vectors_before(
            ctx: KernelContext, thread_tile: ThreadTile, stage_index: Value
        ) -> Value:
            stage_start = stage_index * get_i32_params(ctx).reduce_stage_vectors
            return apply_op("min", stage_start, thread_tile.vector_count)

        @intrinsic
        def fits_another_stage(ctx: KernelContext, batch_start: Value, done_count: Value) -> Value:
            stage_end = done_count + get_i32_params(ctx).reduce_stage_vectors
            return stage_end - batch_start <= max_batch_vectors

        @intrinsic
        def make_cursor(ctx: KernelContext, thread_tile: ThreadTile, stage_index: Value) -> Cursor:
            stage_vectors = get_i32_params(ctx).reduce_stage_vectors
            return self._make_cursor(
                ctx, thread_tile, stage_index, stage_vectors, thread_tile.vector_count
            )

        @intrinsic
        def create_policy(ctx: KernelContext, stage_index: Value) -> Value:
            params = get_i32_params(ctx)
            should_keep = (stage_index >= params.l2_keep_begin) & (stage_index < params.l2_keep_end)
            return instructions.create_l2_policy(should_keep)

        @intrinsic
        def accumulate_vector(
            ctx: KernelContext,
            thread_tile: ThreadTile,
            cursor: Cursor,
            invariants: Invariants,
            total: Total,
            sums: Sums,
        ) -> tuple[Cursor, Sums]:
            fragment = self._make_fragment(ctx, thread_tile, cursor, arg_names)
            sums = accumulate_fragment(fragment, invariants, total, sums)
            if self.saved_grad:
                self._save_grad(ctx, cursor, fragment, self.saved_grad)
            return self._advance_cursor(ctx, cursor), sums

        @device_function
        def issue_stage(ctx: KernelContext, thread_tile: ThreadTile, stage_index: Value) -> None:
            stage_start = count_vectors_before(ctx, thread_tile, stage_index)
            if is_less_i32(stage_start, _get_vector_count(thread_tile)):
                cursor = make_cursor(ctx, thread_tile, stage_index)
                copy_stage(ctx, thread_tile, cursor, create_policy(ctx, stage_index))
            _commit_stage()  # even if empty: cp.async.wait_group counts commit groups

        @device_function
        def fill_pipeline(ctx: KernelContext, thread_tile: ThreadTile) -> None:
            stage_index = to_i32(0)
            while is_less_i32(stage_index, PIPELINE_STAGES):
                issue_stage(ctx, thread_tile, stage_index)
                stage_index = add_i32(stage_index, 1)

        @device_function
        def reduce_vectors(
            ctx: KernelContext, thread_tile: ThreadTile, invariants: Invariants, total: Total
        ) -> Total:
            stage_index = done_count = to_i32(0)
            while is_less_i32(done_count, _get_vector_count(thread_tile)):
                batch_start = done_count
                sums = begin_batch()
                while True:
                    cursor = make_cursor(ctx, thread_tile, stage_index)
                    _wait_for_oldest_stage()
                    while _has_vector(cursor):
                        cursor, sums = accumulate_vector(
                            ctx, thread_tile, cursor, invariants, total, sums
                        )
                    issue_stage(ctx, thread_tile, add_i32(stage_index, PIPELINE_STAGES))
                    stage_index = add_i32(stage_index, 1)
                    done_count = count_vectors_before(ctx, thread_tile, stage_index)
                    if not (
                        is_less_i32(done_count, _get_vector_count(thread_tile))
                        and fits_another_stage(ctx, batch_start, done_count)
                    ):
                        break
                total = end_batch(total, subtract_i32(done_count, batch_start), sums)
            return total

        return ReduceLoop(fill_pipeline, reduce_vectors)

    def build_apply_loop[Coefficients](
        self,
        store_results: Callable[[Fragment, Coefficients, list[Value]], list[Value]],
        sum_count: int,
    ) -> ApplyLoop[Coefficients]:
        """Build the apply pass: `sums = store_results(fragment, coefficients, sums)` per vector.

        The pass returns the totals of the `sum_count` sums, with one lane per channel.
        """
        scalar_type = get_compute_type(self.kernel)
        vector_width = self.variant.vector
        channel_count = vector_width if self.kernel.is_channels_last else 1
        make_zero_sums = intrinsic(
            lambda: [make_constant(scalar_type, 0, vector_width)] * sum_count
        )
        make_zero_totals = intrinsic(
            lambda: [make_constant(scalar_type, 0, channel_count)] * sum_count
        )
        end_batch = intrinsic(self.add_to_channel_totals)
        is_batch_end = intrinsic(lambda stage: (stage & STAGES_PER_APPLY_BATCH - 1).equals(0))
        has_sums = sum_count > 0
        copy_reused = self._build_stage_copy(self.reused_args, self.saved_grad or "dy")
        copy_apply_only = self._build_stage_copy(self.apply_only_args)
        has_apply_only_args = bool(self.apply_only_args)
        advance_cursor = intrinsic(self._advance_cursor)

        @intrinsic
        def create_policy(ctx: KernelContext) -> Value:
            return instructions.create_l2_policy(get_i32_params(ctx).exceeds_l2.equals(0))

        @intrinsic
        def count_reloads(ctx: KernelContext, thread_tile: ThreadTile, has_reduced: Value) -> Value:
            """Return how many of the thread's first vectors are not in shared memory."""
            return thread_tile.vector_count - where(
                has_reduced, get_i32_params(ctx).staged_slots, 0
            )

        @intrinsic
        def count_stages(ctx: KernelContext, thread_tile: ThreadTile) -> Value:
            params = get_i32_params(ctx)
            rounded_up = thread_tile.vector_count + params.apply_stage_vectors - 1
            return instructions.divide_by_magic(rounded_up, params.apply_stage_vectors_magic)

        @intrinsic
        def make_cursor(
            ctx: KernelContext, thread_tile: ThreadTile, stage_index: Value, vector_count: Value
        ) -> Cursor:
            stage_vectors = get_i32_params(ctx).apply_stage_vectors
            return self._make_cursor(ctx, thread_tile, stage_index, stage_vectors, vector_count)

        @intrinsic
        def apply_to_vector(
            ctx: KernelContext,
            thread_tile: ThreadTile,
            cursor: Cursor,
            coefficients: Coefficients,
            sums: list[Value],
        ) -> list[Value]:
            instructions.set_evict_first(get_i32_params(ctx).exceeds_l2.not_equals(0))
            arg_names = self.reused_args + self.apply_only_args
            fragment = self._make_fragment(ctx, thread_tile, cursor, arg_names)
            return store_results(fragment, coefficients, sums)

        @device_function
        def issue_stage(
            ctx: KernelContext, thread_tile: ThreadTile, stage_index: Value, reload_count: Value
        ) -> None:
            if is_less_i32(-1, stage_index):
                cursor = make_cursor(ctx, thread_tile, stage_index, _get_vector_count(thread_tile))
                copy_apply_only(ctx, thread_tile, cursor, create_policy(ctx))
                if is_less_i32(0, reload_count):
                    reload_cursor = make_cursor(ctx, thread_tile, stage_index, reload_count)
                    copy_reused(ctx, thread_tile, reload_cursor, create_policy(ctx))
            _commit_stage()

        @device_function
        def fill_pipeline(ctx: KernelContext, thread_tile: ThreadTile, has_reduced: Value) -> None:
            stage_index = count_stages(ctx, thread_tile)
            reload_count = count_reloads(ctx, thread_tile, has_reduced)
            stop = add_i32(stage_index, -PIPELINE_STAGES)
            while (has_apply_only_args or is_less_i32(0, reload_count)) and is_less_i32(
                stop, stage_index
            ):
                stage_index = add_i32(stage_index, -1)
                issue_stage(ctx, thread_tile, stage_index, reload_count)

        @device_function
        def apply_to_vectors(
            ctx: KernelContext,
            thread_tile: ThreadTile,
            has_reduced: Value,
            coefficients: Coefficients,
        ) -> list[Value]:
            sums = make_zero_sums()
            totals = make_zero_totals()
            stage_index = count_stages(ctx, thread_tile)
            reload_count = count_reloads(ctx, thread_tile, has_reduced)
            while is_less_i32(0, stage_index):
                stage_index = add_i32(stage_index, -1)
                cursor = make_cursor(ctx, thread_tile, stage_index, _get_vector_count(thread_tile))
                _wait_for_oldest_stage()
                while _has_vector(cursor):
                    sums = apply_to_vector(ctx, thread_tile, cursor, coefficients, sums)
                    cursor = advance_cursor(ctx, cursor)
                issue_stage(ctx, thread_tile, add_i32(stage_index, -PIPELINE_STAGES), reload_count)
                if has_sums and is_batch_end(stage_index):
                    totals = end_batch(totals, sums)
                    sums = make_zero_sums()
            return totals

        return ApplyLoop(fill_pipeline, apply_to_vectors)
