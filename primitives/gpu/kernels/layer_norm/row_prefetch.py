"""Prefetches the next row of the backward kernel while it computes on the current one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from primkey.primitives.codegen.conversions import get_storage_type
from primkey.primitives.codegen.values import Value, load
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.emitter import MAX_ACCESS_BYTES
from primkey.primitives.gpu.codegen.frontend import intrinsic
from primkey.primitives.gpu.kernels.common import KernelContext, get_i32_params
from primkey.primitives.gpu.kernels.shared_memory import list_warp_slots
from primkey.primitives.gpu.resources import compute_slot_bytes

from .row_tiling import RowCoord, RowRegisters, RowTiling


class RowLoader(NamedTuple):
    """Two intrinsics: one starts loading a row, and the other returns it in registers."""

    prefetch_row: Callable[[KernelContext, RowCoord], None]
    load_row: Callable[[KernelContext, RowCoord], RowRegisters]


def build_row_loader(tiling: RowTiling) -> RowLoader:
    """Build a loader that prefetches with cp.async if `variant.buffered`, and else into L2."""
    variant = tiling.variant
    if not variant.buffered:
        return RowLoader(
            intrinsic(partial(tiling.emit_prefetch, variant.staged)),
            intrinsic(tiling.load_resident_row),
        )
    dtypes = {operand.role: operand.dtype for operand in tiling.kernel.operands}
    slot_bytes = {
        arg_name: compute_slot_bytes(dtypes[arg_name], variant) for arg_name in variant.staged
    }
    vector_bytes = sum(slot_bytes.values())

    def list_slot_addresses(ctx: KernelContext, vector_index: int, arg_name: str) -> list[Value]:
        buffer = ctx.shared_base.to("i32") + get_i32_params(ctx).prefetch_buffer_offset
        earlier_args = variant.staged[: variant.staged.index(arg_name)]
        offset = vector_index * vector_bytes + sum(slot_bytes[name] for name in earlier_args)
        return list_warp_slots(
            buffer, ctx.thread_index, variant.unroll * vector_bytes, offset, slot_bytes[arg_name]
        )

    @intrinsic
    def prefetch_row(ctx: KernelContext, row: RowCoord) -> None:
        fragments = tiling.list_resident_fragments(ctx, row)
        for vector_index, fragment in enumerate(fragments):
            for arg_name in variant.staged:
                copy_bytes = min(slot_bytes[arg_name], MAX_ACCESS_BYTES)
                for index, address in enumerate(list_slot_addresses(ctx, vector_index, arg_name)):
                    source = fragment.get_address(arg_name) + index * copy_bytes
                    instructions.copy_async(
                        address, source, copy_bytes, count=fragment.coord.valid_lanes
                    )
        instructions.commit_async_copies()
        tiling.prefetch_tables(fragments)

    def load_slot(
        ctx: KernelContext, vector_index: int, arg_name: str, valid_lanes: Value | None
    ) -> Value:
        addresses = list_slot_addresses(ctx, vector_index, arg_name)
        scalar_type = get_storage_type(dtypes[arg_name])
        lanes = variant.vector // len(addresses)
        return instructions.concatenate_vectors(
            [load(address, scalar_type, lanes, valid_lanes, "shared") for address in addresses]
        )

    @intrinsic
    def load_row(ctx: KernelContext, row: RowCoord) -> RowRegisters:
        fragments = tiling.list_resident_fragments(ctx, row)
        unstaged = tiling.load_registers(fragments, tiling.register_args[len(variant.staged) :])
        instructions.wait_for_async_copies(0)
        return [
            [load_slot(ctx, index, arg_name, fragment.coord.valid_lanes) for arg_name in slot_bytes]
            + unstaged[index]
            for index, fragment in enumerate(fragments)
        ]

    return RowLoader(prefetch_row, load_row)
