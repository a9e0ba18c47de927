"""Any norm and its gradients through PyTorch's own operators.

They serve what a kernel cannot: double backward, gradients that are batched or have tangents, and
the check of a recognized layer without a compilation.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from primkey.primitives.arrays import DTYPE_NAMES
from primkey.primitives.keys import (
    Binary,
    BinaryAlg,
    Cast,
    DataType,
    Eltwise,
    EltwiseAlg,
    NormDesc,
    NormKind,
    PostOps,
    PRelu,
    Rope,
)
from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES, PRE_OP_ARG_NAMES, OpArgNames

type Tensors = Mapping[str, Tensor]  # by argument name


def _clip(x: Tensor, is_inside: Tensor, low: float, high: float) -> Tensor:
    """Clamp `x`, with a gradient only where `is_inside`."""
    return torch.where(is_inside, x, x.detach().clamp(low, high))


def _compute_hardsigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    gate = x * alpha + beta
    return _clip(gate, (gate > 0) & (gate < 1), 0, 1)


# The differentiable algorithms. Each has the kernels' one-sided derivative at its kinks.
ELTWISE: dict[EltwiseAlg, Callable[[Tensor, float, float], Tensor]] = {
    EltwiseAlg.relu: lambda x, alpha, beta: functional.leaky_relu(x, alpha) if alpha else x.relu(),
    EltwiseAlg.tanh: lambda x, alpha, beta: x.tanh(),
    EltwiseAlg.elu: lambda x, alpha, beta: functional.elu(x, alpha),
    EltwiseAlg.square: lambda x, alpha, beta: x * x,
    EltwiseAlg.abs: lambda x, alpha, beta: x.abs(),
    EltwiseAlg.sqrt: lambda x, alpha, beta: x.sqrt(),
    EltwiseAlg.linear: lambda x, alpha, beta: x * alpha + beta,
    EltwiseAlg.soft_relu: lambda x, alpha, beta: -functional.logsigmoid(x * -alpha) / alpha,
    EltwiseAlg.hardsigmoid: _compute_hardsigmoid,
    EltwiseAlg.logistic: lambda x, alpha, beta: x.sigmoid(),
    EltwiseAlg.exp: lambda x, alpha, beta: x.exp(),
    EltwiseAlg.gelu_tanh: lambda x, alpha, beta: functional.gelu(x, approximate="tanh"),
    EltwiseAlg.swish: lambda x, alpha, beta: x * (x * alpha).sigmoid(),
    EltwiseAlg.log: lambda x, alpha, beta: x.log(),
    EltwiseAlg.clip: lambda x, alpha, beta: _clip(x, (x > alpha) & (x <= beta), alpha, beta),
    EltwiseAlg.clip_v2: lambda x, alpha, beta: _clip(x, (x > alpha) & (x < beta), alpha, beta),
    EltwiseAlg.pow: lambda x, alpha, beta: x.pow(beta) * alpha,
    EltwiseAlg.gelu_erf: lambda x, alpha, beta: functional.gelu(x),
    EltwiseAlg.mish: lambda x, alpha, beta: x * functional.softplus(x).tanh(),
    EltwiseAlg.hardswish: lambda x, alpha, beta: x * _compute_hardsigmoid(x, alpha, beta),
}
BINARY: dict[BinaryAlg, Callable[[Tensor, Tensor], Tensor]] = {
    BinaryAlg.add: torch.add,
    BinaryAlg.sub: torch.sub,
    BinaryAlg.mul: torch.mul,
    BinaryAlg.div: torch.div,
    BinaryAlg.max: torch.maximum,
    BinaryAlg.min: torch.minimum,
}


def _round_to_dtype(x: Tensor, dtype: DataType | None) -> Tensor:
    """Round `x` to `dtype`, if any. The gradient passes through without rounding."""
    if dtype is None:
        return x
    torch_dtype, value = getattr(torch, DTYPE_NAMES[dtype]), x.detach()
    limit = torch.finfo(torch_dtype).max
    rounded = (value.clamp(-limit, limit) if dtype.bits == 8 else value).to(torch_dtype)
    return x + (rounded.to(x.dtype) - value)


def _apply_unary(op: Eltwise | Cast, x: Tensor) -> Tensor:
    if isinstance(op, Cast):
        return _round_to_dtype(x, op.dtype)
    return ELTWISE[op.alg.base](x, op.alpha, op.beta) * op.scale


def _apply_rope(op: Rope, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    head, tail = x[..., : op.width], x[..., op.width :]
    pair_axis, pair_shape = (-1, (-1, 2)) if op.interleaved else (-2, (2, -1))
    first, second = torch.unflatten(head, -1, pair_shape).unbind(pair_axis)
    rotated = torch.stack([-second, first], pair_axis).flatten(-2)
    cos_term, sin_term = (_round_to_dtype(p, op.product_dtype) for p in (head * cos, rotated * sin))
    return torch.cat([cos_term + sin_term, tail], -1)


def _apply_ops(
    ops: PostOps, op_arg_names: Sequence[OpArgNames], x: Tensor, tensors: Tensors
) -> Tensor:
    for op, names in zip(ops, op_arg_names, strict=False):
        if isinstance(op, Eltwise | Cast):
            x = _apply_unary(op, x)
        elif isinstance(op, Rope):
            x = _apply_rope(op, x, tensors[names.cos], tensors[names.sin])
        elif isinstance(op, PRelu):
            x = torch.where(x > 0, x, x * tensors[names.operand])
        else:
            assert isinstance(op, Binary), f"{op} has no gradient"
            operand = tensors[names.operand]
            for operand_op in op.operand_ops:
                operand = _apply_unary(operand_op, operand)
            if op.alg is BinaryAlg.select:
                x = torch.where(tensors[names.condition] != 0, x, operand)
            else:
                x = BINARY[op.alg](x, operand)
    return x


def _apply_norm(desc: NormDesc, x: Tensor, tensors: Tensors) -> Tensor:
    """Return the norm of `x` with the weight and bias applied."""
    is_row_norm = desc.kind in (NormKind.layer, NormKind.rms)
    weight_axes = desc.normalized_axes if is_row_norm else range(1, 2)
    grouped, reduced_axes = x, [*weight_axes] if is_row_norm else [0, *range(2, x.dim())]
    if desc.kind is NormKind.group:
        grouped, reduced_axes = torch.unflatten(x, 1, (desc.groups, -1)), [*range(2, x.dim() + 1)]
    stats_shape = [1 if axis in reduced_axes else size for axis, size in enumerate(grouped.shape)]

    def get_statistic(arg_name: str, terms: Callable[[], Tensor]) -> Tensor:
        if desc.stats:
            return tensors[arg_name].reshape(stats_shape)
        return terms().mean(reduced_axes, keepdim=True)

    centered = grouped
    if desc.kind is not NormKind.rms:
        centered = grouped - get_statistic("mean", lambda: grouped)
    variance = get_statistic("variance", centered.square)
    variance = variance.clamp_min(desc.eps) if desc.clamp_eps else variance + desc.eps
    y = (centered * variance.rsqrt()).reshape_as(x)
    weight_shape = [size if axis in weight_axes else 1 for axis, size in enumerate(x.shape)]
    if "weight" in tensors:
        y = y * (tensors["weight"] + desc.weight_offset).reshape(weight_shape)
    return y + tensors["bias"].reshape(weight_shape) if "bias" in tensors else y


def _get_compute_dtype(desc: NormDesc) -> torch.dtype:
    has_f64 = DataType.f64 in (desc.src.dtype, desc.dst.dtype, (desc.residual or desc.src).dtype)
    return torch.float64 if has_f64 else torch.float32


def compute_forward(desc: NormDesc, inputs: Tensors) -> tuple[Tensor, Tensor | None]:
    """Return y and the sum of a differentiable `desc`, each in its dtype and in any layout."""
    tensors = {name: tensor.to(_get_compute_dtype(desc)) for name, tensor in inputs.items()}
    total = None
    with torch.autocast(inputs["x"].device.type, enabled=False):
        x = _apply_ops(desc.pre_ops, PRE_OP_ARG_NAMES, tensors["x"], tensors)
        if desc.residual is not None:
            total = (x + tensors["residual"]).to(inputs["residual"].dtype)
            x = total.to(x.dtype)
        y = _apply_norm(desc, x, tensors)
        y = _apply_ops(desc.attrs.post_ops, POST_OP_ARG_NAMES, y, tensors)
    return y.to(getattr(torch, DTYPE_NAMES[desc.dst.dtype])), total


def compute_gradients(
    desc: NormDesc,
    saved: Mapping[str, Tensor | float],
    required_names: Collection[str],
    dy: Tensor,
    dsum: Tensor | None,
) -> dict[str, Tensor]:
    """Return the gradients of the forward inputs `required_names`, in the compute type.

    `saved` has the arguments of the backward kernel. Autograd records the computation if gradients
    are enabled, as they are under `create_graph=True`.
    """
    is_recorded = torch.is_grad_enabled()
    dtype = _get_compute_dtype(desc)
    # The gradient of a chain that saves no `src` does not depend on its input.
    saved = {"src": saved["x"], **saved} if desc.residual else saved

    def make_variable(arg_name: str, value: Tensor | float) -> Tensor:
        """Return a new graph node, whose gradient takes no path through another input."""
        if not isinstance(value, Tensor):
            return torch.tensor(value, dtype=dtype, device=dy.device)
        if is_recorded and value.requires_grad:
            return value.to(dtype).view_as(value)
        is_variable = arg_name in ("x", "src", *required_names)
        return value.detach().to(dtype).requires_grad_(is_variable)

    def backpropagate(output: Tensor, grad: Tensor, names: list[str]) -> dict[str, Tensor]:
        variables = [tensors[name] for name in names]
        grads = torch.autograd.grad(output, variables, grad.to(dtype), create_graph=is_recorded)
        return dict(zip(names, grads, strict=True))

    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        tensors = {name: make_variable(name, value) for name, value in saved.items()}
        pre_names = [names.operand for names in PRE_OP_ARG_NAMES if names.operand in required_names]
        post_names = [name for name in required_names if name not in ("x", "residual", *pre_names)]
        source_name = "src" if desc.residual else "x"
        prologue = _apply_ops(desc.pre_ops, PRE_OP_ARG_NAMES, tensors[source_name], tensors)
        y = _apply_norm(desc, tensors["x"] if desc.residual else prologue, tensors)
        y = _apply_ops(desc.attrs.post_ops, POST_OP_ARG_NAMES, y, tensors)
    if desc.residual is None:
        return backpropagate(y, dy, ["x", *pre_names, *post_names])
    grads = backpropagate(y, dy, ["x", *post_names])
    grads["residual"] = grads["x"] if dsum is None else grads["x"] + dsum
    grads |= backpropagate(prologue, grads["residual"], ["src", *pre_names])
    return grads | {"x": grads["src"]}
