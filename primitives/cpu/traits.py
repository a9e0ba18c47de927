"""Properties of a kernel and its target that both the kernel's code and the planner depend on."""

from __future__ import annotations

from collections.abc import Sequence

from primkey.primitives.keys import (
    Access,
    ChainedBinary,
    CpuTarget,
    DataType,
    Eltwise,
    KernelOp,
    NormKernel,
    Pattern,
    QuantMode,
)
from primkey.primitives.lowering.arg_table import get_arg_spec, get_grad_name
from primkey.primitives.lowering.operand_grads import list_reduced_operands
from primkey.primitives.utils.integer_math import next_power_of_two


def has_16_vector_registers(target: CpuTarget) -> bool:
    """Return whether `target` is x86 without AVX-512."""
    return target.triple.startswith("x86") and target.vector_bytes < 64


def count_compute_bound_ops(kernel: NormKernel) -> int:
    """Count the ops that take longer to compute than their data takes to load and store."""
    return _count_activations(kernel.pre_ops + kernel.post_ops)


def _count_activations(ops: Sequence[KernelOp]) -> int:
    """Count the eltwise ops other than ReLU, and the nonlinear ones among `operand_ops`."""
    operand_ops = [step for op in ops if isinstance(op, ChainedBinary) for step in op.operand_ops]
    return sum(isinstance(op, Eltwise) and op.alg != "relu" for op in ops) + sum(
        isinstance(op, Eltwise) and op.alg not in ("relu", "linear") for op in operand_ops
    )


def list_contiguous_args(kernel: NormKernel) -> list[str]:
    """List the arguments that vary along the contiguous index k."""
    return [operand.role for operand in kernel.operands if operand.access is Access.contiguous]


def list_outputs(kernel: NormKernel) -> list[str]:
    """List the full-size arguments that `kernel` writes."""
    reduced_grads = [*map(get_grad_name, list_reduced_operands(kernel))]
    return [
        name
        for name in list_contiguous_args(kernel)
        if get_arg_spec(name).is_output and name not in reduced_grads
    ]


def list_non_temporal_outputs(kernel: NormKernel, target: CpuTarget) -> list[str]:
    """List the outputs that may be written with non-temporal stores.

    Without AVX-512 only the main output is. Zen 3 takes up to ten times as long if two store
    streams have page offsets just above that of a load stream, as adjacent heap allocations do.
    """
    return [
        arg_name
        for arg_name in list_outputs(kernel)
        if arg_name in ("y", "dx") or not has_16_vector_registers(target)
    ]


def count_packed_rows(row_width: int, lanes: int) -> int:
    """Count the short rows that are processed at once: eight vectors, or the 64 lanes of a mask."""
    return min(8 * lanes, 64) // next_power_of_two(row_width)


def needs_reduction(kernel: NormKernel) -> bool:
    """Return whether a backward `kernel` sums anything. With given statistics dx is elementwise."""
    return bool(kernel.summed) or not kernel.given_stats


def get_cached_input_dtype(kernel: NormKernel) -> DataType | None:
    """Return the dtype in which a forward layer norm keeps the values that it normalizes.

    Return None if computing it again is about as fast.
    """
    is_two_pass = kernel.pattern is Pattern.layer and not (kernel.backward or kernel.given_stats)
    dtypes = {operand.role: operand.dtype for operand in kernel.operands}
    # A kernel with block scales is compute-bound, so even the rounding of a sum is worth saving.
    rounds_sum = "residual" in dtypes and dtypes["residual"].bits < kernel.arithmetic.bits
    if kernel.columns_per_scale:
        is_costly = bool(kernel.pre_ops) or rounds_sum
    else:
        is_costly = bool(kernel.pre_ops) and kernel.scaling is QuantMode.static_sazp
    if not (is_two_pass and is_costly):
        return None
    return dtypes.get("residual", kernel.arithmetic if _count_activations(kernel.pre_ops) else None)


def can_pipeline_rows(kernel: NormKernel) -> bool:
    """Return whether the loop that sums a row of `kernel` can also store an earlier row.

    That gains nothing if arithmetic or conversions bound the kernel, or with a residual's streams.
    """
    dtypes = {operand.role: operand.dtype for operand in kernel.operands}
    return (
        kernel.pattern is Pattern.layer
        and not (kernel.backward or kernel.given_stats or kernel.rotations)
        and not (kernel.pre_ops or "residual" in dtypes or count_compute_bound_ops(kernel))
        and kernel.scaling is QuantMode.static_sazp
        and dtypes["x"] is dtypes["y"] is kernel.arithmetic
    )


def has_chunk_grad_rows(kernel: NormKernel) -> bool:
    """Return whether each chunk has a row of partial weight gradients, rather than each sample.

    That holds if a group, instance or batch norm sums operand gradients by channel: the apply phase
    sums those of pre-ops, and in batch norm one can have a vector for each sample.
    """
    return not kernel.is_row_norm and len(kernel.reduced_grads) > 2


def can_cache_grad_in_dx(kernel: NormKernel) -> bool:
    """Return whether dx can hold the gradient of compute-bound post-ops exactly between passes.

    The second pass then skips the post-ops. That is slower if dx takes non-temporal stores.
    """
    dtypes = {operand.role: operand.dtype for operand in kernel.operands}
    return (
        kernel.backward
        and kernel.pattern is not Pattern.layer
        and needs_reduction(kernel)
        and list_outputs(kernel) == ["dx"]
        and dtypes["dx"] is kernel.arithmetic
        and _count_activations(kernel.post_ops) > 0
    )
