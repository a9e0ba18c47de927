"""The cp.async buffers of the channel norm kernel, on which it agrees with its planner.

A slot holds one vector of one argument, in chunks that each take one cp.async.
"""

from __future__ import annotations

from primkey.primitives.keys import (
    BinaryAlg,
    DataType,
    Eltwise,
    EltwiseAlg,
    GpuVariant,
    KernelOp,
    NormKernel,
)
from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES, get_grad_name
from primkey.primitives.lowering.operand_grads import list_reduced_operands

from .resources import compute_slot_bytes, split_staged_args

MAX_CHUNK_BYTES = 16
_ADDEND = POST_OP_ARG_NAMES[0].operand


def compute_chunk_bytes(dtype: DataType, variant: GpuVariant) -> int:
    """Return the bytes that one cp.async copies of a vector of `dtype`."""
    limit = max(dtype.bits // 8, 4) if variant.realigned else MAX_CHUNK_BYTES
    return min(variant.vector * dtype.bits // 8, limit)


def needs_funnel_shift(dtype: DataType, variant: GpuVariant) -> bool:
    """Return whether a vector of `dtype` may start within a 32-bit word."""
    return variant.realigned and dtype.bits < 32


def compute_pipeline_slot_bytes(dtype: DataType, variant: GpuVariant) -> int:
    """Return the shared memory of one vector of `dtype`. A shifted one spans another word."""
    return compute_slot_bytes(dtype, variant) + 4 * needs_funnel_shift(dtype, variant)


def get_alignment_reference(kernel: NormKernel, variant: GpuVariant) -> str:
    """Return the array at whose vector boundaries a peeled segment's body starts and ends."""
    if not variant.realigned:
        return "x"
    return "dx" if kernel.backward else "y"


def _only_masks_grad(op: KernelOp) -> bool:
    """Return whether the gradient of the input of `op` is that of its result, or zero."""
    if not isinstance(op, Eltwise) or op.scale != 1:
        return False
    is_relu = op.alg.base is EltwiseAlg.relu and not op.alpha
    return is_relu or op.alg.base in (EltwiseAlg.clip, EltwiseAlg.clip_v2)


def find_saved_grad(kernel: NormKernel, variant: GpuVariant) -> str | None:
    """Return the output that the reduce pass writes, and that the apply pass reads in place of dy.

    In norm + add + activation, the addend's gradient is also that of the norm's result. So the
    apply pass needs neither dy nor the addend, provided that storing it does not round it.
    """
    dtypes = {operand.role: operand.dtype for operand in kernel.operands}
    grad_name = get_grad_name(_ADDEND)
    if (
        variant.realigned
        or {*variant.staged} != {"x", "dy", _ADDEND}
        or kernel.post_ops[0] is not BinaryAlg.add
        or _ADDEND in list_reduced_operands(kernel)
        or dtypes.get(grad_name) is not dtypes["dy"]
        or not 4 <= variant.vector * dtypes["dy"].bits // 8 <= MAX_CHUNK_BYTES
    ):
        return None
    activations = kernel.post_ops[1:]
    if dtypes["dy"] is kernel.arithmetic:
        is_exact = all(isinstance(op, Eltwise) for op in activations)
    else:
        is_exact = all(map(_only_masks_grad, activations))
    return grad_name if is_exact else None


def split_pipeline_args(kernel: NormKernel, variant: GpuVariant) -> tuple[list[str], list[str]]:
    """Split `variant.staged` into what both passes read, and what only one of them reads."""
    if find_saved_grad(kernel, variant):
        return ["x", "dy"], [_ADDEND]
    return split_staged_args(kernel, variant)
