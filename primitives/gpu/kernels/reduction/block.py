"""The shared memory step of a block reduction, which lies between two warp reductions."""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.values import Value, load, store
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.kernels.common import make_predicate
from primkey.primitives.gpu.params import WARP_SIZE


def exchange_warp_results(
    values: list[Value],
    thread_index: Value,
    get_slot_address: Callable[[Value], Value],
    value_pitch: int,
    source_warp: Value,
    count: Value | None,
) -> list[Value]:
    """Store each warp's `values` in shared memory, synchronize, and load those of `source_warp`.

    The slot of a warp is at `get_slot_address(warp_index)`, with values `value_pitch` bytes apart.
    Lanes whose `count` is not positive get zeros. All threads of the block must call this.
    """
    slot_address = get_slot_address(thread_index >> 5)  # the warp index
    is_first_lane = (thread_index & (WARP_SIZE - 1)).equals(0)
    for index, value in enumerate(values):
        store(slot_address + index * value_pitch, value, make_predicate(is_first_lane), "shared")
    instructions.sync_block()
    source_address = get_slot_address(source_warp)
    return [
        load(source_address + index * value_pitch, value.scalar_type, value.lanes, count, "shared")
        for index, value in enumerate(values)
    ]
