"""The layout of per-thread slots in shared memory.

A slot is split into chunks of at most 16 bytes. The chunks of adjacent threads are adjacent, so a
warp accesses them without bank conflicts.
"""

from __future__ import annotations

from primkey.primitives.codegen.values import Value
from primkey.primitives.gpu.codegen.emitter import MAX_ACCESS_BYTES
from primkey.primitives.gpu.params import WARP_SIZE


def list_interleaved_slots(
    base: Value, rank: Value, thread_count: Value | int, offset: int, slot_bytes: int
) -> list[Value]:
    """List the chunk addresses of one slot of thread `rank`, among `thread_count` threads.

    Their slots start at `base`. This one lies `offset` bytes into each thread's own data.
    """
    chunk_bytes = min(slot_bytes, MAX_ACCESS_BYTES)
    first = base + rank * chunk_bytes
    return [
        first + thread_count * start for start in range(offset, offset + slot_bytes, chunk_bytes)
    ]


def list_warp_slots(
    base: Value, thread_index: Value, thread_bytes: int, offset: int, slot_bytes: int
) -> list[Value]:
    """List the chunk addresses of the slot at `offset` of a thread's `thread_bytes`.

    Only the lanes of a warp are interleaved, so a thread's chunks are a constant apart.
    """
    thread_index = thread_index.to("i32")
    warp_base = base + (thread_index & -WARP_SIZE) * thread_bytes
    return list_interleaved_slots(
        warp_base, thread_index & (WARP_SIZE - 1), WARP_SIZE, offset, slot_bytes
    )
