"""`CallSpec`, the non-tensor arguments of a norm, and how it becomes a descriptor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from primkey.primitives.api import validation
from primkey.primitives.arrays import DTYPE_NAMES, torch_internals
from primkey.primitives.keys import NormDesc, NormKind
from primkey.primitives.keys.quant import MX_BLOCK_SIZE
from primkey.primitives.lowering import arg_table

from . import post_ops

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DEVICE_TYPES = ("cpu",) if torch.version.hip else ("cpu", "cuda")
QUANTIZATION_ARG_NAMES = ("src_scale", "src_zero_point", "dst_scale", "dst_zero_point")


class CallSpec(NamedTuple):
    """The non-tensor arguments of a norm, under their names in the schema of `primkey::norm`."""

    kind: str  # "group", "instance", "batch", "layer" or "rms"
    extent: int  # the group count of a group norm, the axis of a layer or RMS norm, otherwise 0
    eps: float
    post_ops: str  # in the format of the `post_ops` module
    dtype: torch.dtype | None  # of y; None is the dtype of x
    full_output: bool
    pre_ops: str = ""
    weight_offset: float = 0.0
    end_axis: int = 0  # the axis after the normalized ones, or 0 if they reach the last
    # Those of `QUANTIZATION_ARG_NAMES` that are inputs, and a computed scale as in "per_block:128".
    quantization: str = ""
    deterministic: bool = True
    clamp_eps: bool = False

    @property
    def operand_names(self) -> list[str]:
        """The argument names of the tensors in the operator's `operands`, in order."""
        return [
            *post_ops.list_operand_names(self.post_ops),
            *post_ops.list_operand_names(self.pre_ops, arg_table.PRE_OP_ARG_NAMES),
            *[token for token in self.quantization.split() if token in QUANTIZATION_ARG_NAMES],
        ]

    @property
    def dynamic_scale(self) -> str:
        """The token of the scale that the kernel computes, or an empty string."""
        return "".join([t for t in self.quantization.split() if t not in QUANTIZATION_ARG_NAMES])

    @property
    def scale_dtype(self) -> torch.dtype | None:
        """The dtype of the scale that the kernel computes, if any."""
        if not self.dynamic_scale:
            return None
        return torch.float8_e8m0fnu if self.dynamic_scale in ("mx", "mx_ceil") else torch.float32

    def get_stats_shape(self, x_shape: Sequence[Any]) -> list[Any]:
        """Return `NormDesc.stats_dims` for an `x_shape` whose sizes may be symbolic."""
        if self.kind in ("layer", "rms"):
            return [*x_shape[: self.extent], *x_shape[self.end_axis or len(x_shape) :]]
        if self.kind == "batch":
            return [x_shape[1]]
        return [x_shape[0], x_shape[1] if self.kind == "instance" else self.extent]

    def get_scale_shape(self, x_shape: Sequence[Any]) -> list[Any]:
        """Return the shape of the computed scale for an `x_shape` whose sizes may be symbolic."""
        mode, _, block_size = self.dynamic_scale.partition(":")
        if mode == "per_row":
            return self.get_stats_shape(x_shape)
        return [*x_shape[:-1], x_shape[-1] // int(block_size or MX_BLOCK_SIZE)]


def is_plain_tensor(tensor: object) -> bool:
    """Return whether `tensor` is a plain strided tensor on a device that has kernels."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.device.type in _DEVICE_TYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and (is_dynamo_compiling() or has_storage(tensor))
    )


def is_supported_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a plain tensor of a float type that the layers support."""
    return is_plain_tensor(tensor) and tensor.dtype in _FLOAT_DTYPES


def has_storage(tensor: Tensor) -> bool:
    """Return False for the wrappers of torch.func and functionalization, whose class is Tensor."""
    return torch_internals.has_data_pointer(tensor) or torch_internals.is_zero_tensor(tensor)


def _parse_chain(spec: CallSpec, keyword: str) -> list[Any]:
    """Return the "pre_ops" or "post_ops" of `spec`, with a placeholder for each operand."""
    chain: str = getattr(spec, keyword)
    return post_ops.parse_post_ops(chain, post_ops.list_operand_names(chain))


def build_desc(spec: CallSpec, input_descs: arg_table.TensorDescs) -> NormDesc:
    """Return the descriptor of the forward pass of `spec` on tensors with `input_descs`."""
    scale_mode, _, block_size = spec.dynamic_scale.partition(":")
    options = {
        "eps": spec.eps,
        "pre_ops": _parse_chain(spec, "pre_ops"),
        "post_ops": _parse_chain(spec, "post_ops"),
        "weight_offset": spec.weight_offset,
        "clamp_eps": spec.clamp_eps,
        "axes": [*range(spec.extent, spec.end_axis)] if spec.end_axis else None,
        "dst_scale": scale_mode or None,
        "block_size": int(block_size) if block_size else None,
        "dtype": spec.dtype,
        "deterministic": spec.deterministic,
        "full_output": spec.full_output,
        "stats": "variance" in input_descs or None,
        "update_running": "running_mean" in input_descs or None,
    }
    extent = None if spec.end_axis else spec.extent
    return validation.build_norm_desc(spec.kind, extent, input_descs, options)


def build_spec(desc: NormDesc) -> CallSpec:
    """Return the spec of the forward pass of `desc`, which must be differentiable."""
    pre_op_tokens, post_op_tokens = (
        " ".join(str(post_ops.format_key_op(op)) for op in chain)
        for chain in (desc.pre_ops, desc.attrs.post_ops)
    )
    return CallSpec(
        desc.kind.value,
        desc.groups if desc.kind is NormKind.group else desc.axis,
        desc.eps,
        post_op_tokens,
        getattr(torch, DTYPE_NAMES[desc.dst.dtype]),
        full_output=True,
        pre_ops=pre_op_tokens,
        weight_offset=desc.weight_offset,
        clamp_eps=desc.clamp_eps,
        end_axis=desc.end_axis or 0,
        deterministic=desc.attrs.deterministic,
    )


def needs_src(spec: CallSpec) -> bool:
    """Return `arg_table.needs_src` of a call of `spec` that has a residual."""
    return any(arg_table.has_input_dependent_grad(op.op) for op in _parse_chain(spec, "pre_ops"))
