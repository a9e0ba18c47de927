"""A thread's running sums of the weight gradients, over the rows that it processes.

They are in shared memory if rows are resident, and else in the block's row of the workspace.
"""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.numba_bridge import map_tree
from primkey.primitives.codegen.values import SCALAR_TYPE_BYTES, Value, load, make_constant, store
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.emitter import MAX_ACCESS_BYTES
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import (
    KernelContext,
    make_predicate,
    skip_call,
    sync_block,
)
from primkey.primitives.gpu.kernels.reduction.weight_grads import (
    PartialRow,
    get_partial_grad_address,
    store_partial_grad,
)
from primkey.primitives.gpu.kernels.shared_memory import list_warp_slots
from primkey.primitives.gpu.resources import REDUCTION_BUFFER_BYTES, REDUCTION_BUFFER_COUNT

from .row_tiling import RowCoord, RowRegisters, RowTiling


class GradAccumulators:
    """One vector of sums for each of a thread's vectors and each of some gradients.

    `grad_indices` are indices into `kernel.reduced_grads`.
    """

    def __init__(self, tiling: RowTiling, grad_indices: range) -> None:
        self.grad_indices = grad_indices
        self.tiling = tiling
        self.variant = tiling.variant
        self.scalar_type = tiling.scalar_type
        self.grad_count = len(tiling.kernel.reduced_grads)
        self.item_bytes = SCALAR_TYPE_BYTES[tiling.scalar_type]
        self.lanes_per_access = min(self.variant.vector, MAX_ACCESS_BYTES // self.item_bytes)

    def _list_shared_slots(
        self, ctx: KernelContext, vector_index: int, thread_index: Value
    ) -> list[list[Value]]:
        base = ctx.shared_base.to("i32") + REDUCTION_BUFFER_COUNT * REDUCTION_BUFFER_BYTES
        slot_bytes = self.variant.vector * self.item_bytes
        thread_bytes = self.variant.unroll * self.grad_count * slot_bytes
        first_slot = vector_index * self.grad_count
        return [
            list_warp_slots(
                base, thread_index, thread_bytes, (first_slot + index) * slot_bytes, slot_bytes
            )
            for index in self.grad_indices
        ]

    def _list_workspace_addresses(
        self, ctx: KernelContext, partial_row: PartialRow, column: Value
    ) -> list[Value]:
        return [
            get_partial_grad_address(ctx, grad_index, partial_row, column * self.item_bytes)
            for grad_index in self.grad_indices
        ]

    def _list_columns(self, rank: Value, first_column: Value) -> list[Value]:
        return [*self.tiling.iterate_vector_columns(rank, first_column)]

    def _load_shared(
        self, ctx: KernelContext, vector_index: int, thread_index: Value
    ) -> list[Value]:
        return [
            instructions.concatenate_vectors(
                [
                    load(address, self.scalar_type, self.lanes_per_access, None, "shared")
                    for address in slot
                ]
            )
            for slot in self._list_shared_slots(ctx, vector_index, thread_index)
        ]

    def _store_shared(self, ctx: KernelContext, vector_index: int, sums: list[Value]) -> None:
        slots = self._list_shared_slots(ctx, vector_index, ctx.thread_index)
        for slot, vector in zip(slots, sums, strict=True):
            for index, address in enumerate(slot):
                lanes = range(index * self.lanes_per_access, (index + 1) * self.lanes_per_access)
                store(address, vector.select_lanes(lanes), None, "shared")

    def load_sums(
        self, ctx: KernelContext, partial_row: PartialRow, column: Value, vector_index: int
    ) -> list[Value]:
        """Load the sums of the thread's `vector_index`th vector of a chunk, at `column`."""
        if self.variant.resident:
            return self._load_shared(ctx, vector_index, ctx.thread_index)
        count = make_predicate(ctx.params.weight_grad_blocks.equals(0))
        return [
            load(address, self.scalar_type, self.variant.vector, count, "workspace")
            for address in self._list_workspace_addresses(ctx, partial_row, column)
        ]

    def store_sums(
        self,
        ctx: KernelContext,
        partial_row: PartialRow,
        column: Value,
        vector_index: int,
        sums: list[Value],
    ) -> None:
        if self.variant.resident:
            self._store_shared(ctx, vector_index, sums)
            return
        addresses = self._list_workspace_addresses(ctx, partial_row, column)
        for address, vector in zip(addresses, sums, strict=True):
            store(
                address,
                vector,
                make_predicate(ctx.params.weight_grad_blocks.equals(0)),
                "workspace",
            )

    def clear_chunk(
        self,
        ctx: KernelContext,
        row: RowCoord,
        first_column: Value,
        registers: RowRegisters,
        partial_row: PartialRow,
        state: int,
    ) -> int:
        """Zero the sums of one chunk. This is a body for `RowTiling.build_chunk_loop`."""
        zeros = [make_constant(self.scalar_type, 0, self.variant.vector)] * len(self.grad_indices)
        for vector_index, column in enumerate(self._list_columns(row.rank, first_column)):
            self.store_sums(ctx, partial_row, column, vector_index, zeros)
        return state

    def build_flush(self) -> Callable[[KernelContext, PartialRow, Value, Value], None]:
        """Build the tree reduction over the block's rows of threads, into its workspace row."""
        if not (self.variant.resident and self.grad_count):
            return skip_call
        threads_per_row = self.tiling.threads_per_row

        @intrinsic
        def add_partner_sums(ctx: KernelContext, thread_offset: Value) -> None:
            for vector_index in range(self.variant.unroll):
                own = self._load_shared(ctx, vector_index, ctx.thread_index)
                partner = self._load_shared(ctx, vector_index, ctx.thread_index + thread_offset)
                self._store_shared(ctx, vector_index, map_tree(Value.__add__, own, partner))

        @intrinsic
        def store_block_sums(ctx: KernelContext, partial_row: PartialRow, rank: Value) -> None:
            for vector_index, column in enumerate(
                self._list_columns(rank, make_constant("i64", 0))
            ):
                addresses = self._list_workspace_addresses(ctx, partial_row, column)
                sums = self._load_shared(ctx, vector_index, ctx.thread_index)
                for address, vector in zip(addresses, sums, strict=True):
                    store_partial_grad(ctx, address, vector, column < ctx.params.column_count)

        @device_function
        def flush_sums(
            ctx: KernelContext, partial_row: PartialRow, row_in_tile: Value, rank: Value
        ) -> None:
            stride = ctx.params.rows_per_iteration >> 1
            while stride:
                sync_block()
                if row_in_tile < stride:
                    add_partner_sums(ctx, stride * threads_per_row)
                stride >>= 1
            if not row_in_tile:
                store_block_sums(ctx, partial_row, rank)

        return flush_sums
