"""Reductions over a thread block cluster, through distributed shared memory.

Each block writes its values to all the others, where an mbarrier counts the arriving bytes. No
fence is involved. `reduce_in_cluster` uses `REDUCTION_BUFFER_COUNT` buffers in rotation, which is
safe because no block can get two reductions ahead of another.
"""

from __future__ import annotations

from functools import partial, reduce

from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Op,
    Value,
    apply_op,
    load,
    make_constant,
    where,
)
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.instructions import emit_ptx
from primkey.primitives.gpu.kernels.common import KernelContext
from primkey.primitives.gpu.resources import (
    DSMEM_BUFFER_OFFSET,
    MAX_CLUSTER_SIZE,
    REDUCTION_BUFFER_BYTES,
    REDUCTION_BUFFER_COUNT,
)

# Arrives on the mbarrier $1, whose phase then completes once $2 bytes have been written.
_EXPECT_BYTES = "@p mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [$1], $2;"


def initialize_mbarriers(
    thread_index: Value, mbarrier: Value, mbarrier_count: int, expected_bytes: Value | None = None
) -> None:
    """Make each of the first `mbarrier_count` threads initialize its `mbarrier`.

    A cluster barrier follows, so that no block writes to another too early: every thread of the
    cluster must call this once. With `expected_bytes`, each mbarrier is also armed.
    """
    test = "eq.u32 p, $0, 0" if mbarrier_count == 1 else f"lt.u32 p, $0, {mbarrier_count}"
    text = f"setp.{test}; @p mbarrier.init.shared::cta.b64 [$1], 1;"
    operands = [thread_index, mbarrier]
    if expected_bytes is not None:
        text += _EXPECT_BYTES  # under a predicate of its own, ptxas would add a branch
        operands.append(expected_bytes)
    text += "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;"
    emit_ptx(f"{{.reg .pred p; {text}}}", *operands)
    emit_ptx("barrier.cluster.wait;")


def _locate_dsmem_buffer(ctx: KernelContext, reduction_index: Value) -> tuple[Value, Value]:
    """Return the addresses of the buffer of the `reduction_index`th reduction and its mbarrier."""
    address = (
        ctx.shared_base.to("i32")
        + (reduction_index.to("i32") & (REDUCTION_BUFFER_COUNT - 1)) * REDUCTION_BUFFER_BYTES
        + DSMEM_BUFFER_OFFSET
    )
    return address, address + 2 * MAX_CLUSTER_SIZE * 8


def initialize_dsmem_buffers(ctx: KernelContext) -> None:
    """Initialize the buffers' mbarriers. Every thread of the cluster calls this once."""
    thread_index = ctx.thread_index.to("i32")
    _, mbarrier = _locate_dsmem_buffer(ctx, ctx.thread_index)
    initialize_mbarriers(thread_index, mbarrier, REDUCTION_BUFFER_COUNT)


def reduce_in_cluster(
    op: Op,
    ctx: KernelContext,
    reduction_index: Value,
    values: list[Value],
    cluster_size: int | Value,
) -> list[Value]:
    """Reduce up to two block-uniform `values` over the cluster. All threads get the same bits.

    A `cluster_size` that is a run-time i32 needs an `op` whose identity is 0.
    """
    buffer, mbarrier = _locate_dsmem_buffer(ctx, reduction_index)
    thread_index = ctx.thread_index.to("i32")
    block_rank = instructions.read_special_register("cluster_ctarank").to("i32")
    scalar_type = values[0].scalar_type
    item_bytes = SCALAR_TYPE_BYTES[scalar_type]
    expected_bytes = make_constant("i32", len(values) * item_bytes) * cluster_size
    text = f"{{.reg .pred p; setp.eq.u32 p, $0, 0; {_EXPECT_BYTES}}}"
    emit_ptx(text, thread_index, mbarrier, expected_bytes)
    for index, value in enumerate(values):  # thread t sends to block t
        address = buffer + (block_rank + index * MAX_CLUSTER_SIZE) * item_bytes
        instructions.store_dsmem(
            address, mbarrier, thread_index, value, cluster_size - thread_index
        )
    parity = (reduction_index.to("i32") >> REDUCTION_BUFFER_COUNT.bit_length() - 1) & 1
    instructions.wait_for_mbarrier(mbarrier, parity)
    results = []
    for index in range(len(values)):
        address = buffer + index * MAX_CLUSTER_SIZE * item_bytes
        lanes = cluster_size if isinstance(cluster_size, int) else MAX_CLUSTER_SIZE
        received = load(address, scalar_type, lanes, None, "shared")
        terms = [received.select_lanes([rank]) for rank in range(lanes)]
        if isinstance(cluster_size, Value):
            terms = [where(cluster_size > rank, term, 0) for rank, term in enumerate(terms)]
        results.append(reduce(partial(apply_op, op), terms))
    return results
