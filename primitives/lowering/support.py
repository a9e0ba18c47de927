"""Explains why no kernel runs a valid `NormDesc`, why it has no gradient, or needs a copy."""

from __future__ import annotations

from primkey.primitives.errors import UnsupportedError
from primkey.primitives.keys import (
    Binary,
    Depthwise,
    Eltwise,
    NormDesc,
    QuantMode,
    Rope,
    RoundingMode,
    Sum,
)
from primkey.primitives.keys.post_ops import NONDIFFERENTIABLE_ALGS

from . import arg_table, rotation
from .layout import PER_GROUP_ARGS, IndexLayout


def require_support(desc: NormDesc) -> None:
    """Raise `UnsupportedError` if no kernel runs `desc`."""
    if reason := get_unsupported_reason(desc):
        raise UnsupportedError(f"no kernel runs this {desc.kind} norm: {reason}")


def get_unsupported_reason(desc: NormDesc) -> str | None:
    """Return why no kernel runs `desc`, or None if one does."""
    attrs = desc.attrs
    for arg_name, tensor in (arg_table.get_input_descs(desc) | {"the result": desc.dst}).items():
        if tensor.blocks:
            return f"{arg_name} has the blocked layout {tensor.tag}, and only strides are supported"
        if not tensor.is_plain:
            return f"{arg_name} has padding or an offset, and only strides are supported"
        if tensor.dtype.bits < 8:
            return f"{arg_name} has the 4-bit type {tensor.dtype}"
    if any(isinstance(op, Depthwise) for op in attrs.post_ops):
        return "a depthwise post-op can only follow a convolution"
    for entry in (*attrs.scales.entries.values(), *attrs.zero_points.entries.values()):
        if entry.groups and entry.mode is QuantMode.static_sazp:
            return "given scales and zero points cannot be per block; broadcast them instead"
    if reason := rotation.get_unsupported_reason(desc):
        return reason
    if desc.end_axis is not None and (reason := _get_last_axis_reason(desc)):
        return f"{reason} the last axis, which is not among axes={tuple(desc.normalized_axes)}"
    if attrs.dropout:
        return "dropout is not fused"
    if RoundingMode.stochastic in attrs.rounding.values():
        return "stochastic rounding is not supported"
    return None if desc.is_forward else get_no_gradient_reason(desc)


def _get_last_axis_reason(desc: NormDesc) -> str | None:
    """Return the part of `desc`, if any, that needs the last axis to be a normalized one."""
    if any(isinstance(op, Rope) for op in desc.attrs.post_ops):
        return "rope rotates"
    return "the blocks of dst_scale lie along" if arg_table.get_scale_block_size(desc) else None


def get_no_gradient_reason(desc: NormDesc) -> str | None:
    """Return why `desc`, forward or backward, is not differentiable, or None if it is."""
    if desc.attrs.scales or desc.attrs.zero_points:
        return "quantization has no gradient"
    for tensor in (desc.src, desc.dst, desc.residual):
        if tensor is not None and tensor.dtype.bits == 8:
            return f"values of type {tensor.dtype} have no gradient"
    for stage, ops in (("pre-op", desc.pre_ops), ("post-op", desc.attrs.post_ops)):
        for index, op in enumerate(ops):
            if isinstance(op, Sum):
                return f"{stage} {index} (sum) overwrites its operand, so it has no gradient"
            for step in (op, *op.operand_ops) if isinstance(op, Binary) else (op,):
                if isinstance(step, Eltwise | Binary) and step.alg in NONDIFFERENTIABLE_ALGS:
                    return f"{stage} {index} ({step.alg}) has no gradient"
    return None


def explain_copies(desc: NormDesc, layout: IndexLayout) -> list[tuple[str, str]]:
    """Return a rejected option and its reason for each array that `layout` needs a copy of."""
    return [
        (
            f"the kernel on {arg_name} in place",
            f"strides {tensor.strides} do not reduce to two strides and a contiguous run, "
            f"so it is copied once, to strides {kernel_desc.strides}",
        )
        for arg_name, tensor in arg_table.get_arg_descs(desc).items()
        if arg_name not in PER_GROUP_ARGS
        and not tensor.is_host_scalar
        and (kernel_desc := layout.arg_layouts[arg_name].tensor) != tensor
    ]
