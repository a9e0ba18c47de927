"""Norm calls computed by PyTorch's own operators and autograd, in float64."""

import numpy as np
import pytest

from primkey.primitives.reference import Gradients

torch = pytest.importorskip("torch")
F = torch.nn.functional

_ELTWISE = {
    "relu": lambda x, alpha, beta: F.leaky_relu(x, alpha),
    "elu": lambda x, alpha, beta: F.elu(x, alpha),
    "linear": lambda x, alpha, beta: alpha * x + beta,
    "soft_relu": lambda x, alpha, beta: F.softplus(x, alpha, threshold=100),
    "hardsigmoid": lambda x, alpha, beta: F.hardtanh(alpha * x + beta, 0, 1),
    "logistic": lambda x, alpha, beta: x.sigmoid(),
    "gelu_tanh": lambda x, alpha, beta: F.gelu(x, approximate="tanh"),
    "swish": lambda x, alpha, beta: F.silu(alpha * x) / alpha,
    "clip": torch.clamp,
    "clip_v2": torch.clamp,
    "pow": lambda x, alpha, beta: alpha * x**beta,
    "gelu_erf": lambda x, alpha, beta: F.gelu(x),
    "mish": lambda x, alpha, beta: F.mish(x),
    "hardswish": lambda x, alpha, beta: x * F.hardtanh(alpha * x + beta, 0, 1),
}
_BINARY = {
    "max": torch.maximum,
    "min": torch.minimum,
    "prelu": lambda x, weights: torch.where(x > 0, x, weights * x),
}


def _make_leaf_tensor(array):
    if not isinstance(array, np.ndarray):
        return None
    return torch.tensor(np.array(array, np.float64, order="C"), requires_grad=True)


def _apply_norm(call, x, weight, bias):
    if call.kind in ("layer", "rms"):
        axes = [*range(x.ndim)[call.normalized_axes]]
        last_axes = [*range(-len(axes), 0)]
        rows = x.movedim(axes, last_axes)
        row_shape = x.shape[call.normalized_axes]
        if call.kind == "rms":
            return F.rms_norm(rows, row_shape, weight, call.eps).movedim(last_axes, axes)
        return F.layer_norm(rows, row_shape, weight, bias, call.eps).movedim(last_axes, axes)
    if call.kind == "batch":
        stats = (
            [None, None]
            if call.stats is None
            else [_make_leaf_tensor(stat).detach() for stat in call.stats]
        )
        return F.batch_norm(x, *stats, weight, bias, call.stats is None, eps=call.eps)
    if call.kind == "instance":
        return F.instance_norm(x, weight=weight, bias=bias, eps=call.eps)
    return F.group_norm(x, call.groups, weight, bias, call.eps)


def _apply_cast(x, dtype):
    """Round `x` to the NumPy `dtype`, with a straight-through gradient."""
    return x.detach().to(getattr(torch, dtype.name)).double() + (x - x.detach())


def _apply_rope(op, y):
    cos, sin = (_make_leaf_tensor(table).detach() for table in (op.cos, op.sin))
    head, tail = y.tensor_split([cos.shape[-1]], -1)
    if op.interleaved:
        rotated = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
    else:
        first_half, second_half = head.chunk(2, -1)
        rotated = torch.cat([-second_half, first_half], -1)
    products = [head * cos, rotated * sin]
    if op.product_dtype:
        products = [_apply_cast(product, op.product_dtype) for product in products]
    return torch.cat([sum(products), tail], -1)


def _apply_ops(ops, x, operands):
    for op, operand in zip(ops, operands, strict=True):
        x = _apply_op(op, x, operand)
    return x


def _apply_op(op, y, operand):
    if op.name == "cast":
        return _apply_cast(y, op.dtype)
    if op.name == "rope":
        return _apply_rope(op, y)
    if op.operand is not None:
        operand = torch.tensor(op.operand, dtype=y.dtype) if operand is None else operand
        operand = _apply_ops(op.operand_ops, operand, [None] * len(op.operand_ops))
    if op.name == "select":
        return torch.where(torch.tensor(op.cond != 0), y, operand)
    if op.operand is not None:
        return (_BINARY.get(op.name) or getattr(torch, op.name))(y, operand).double()
    if op.name in _ELTWISE:
        return _ELTWISE[op.name](y, op.alpha, op.beta)
    return (getattr(torch, op.name, None) or getattr(F, op.name))(y)


def evaluate_with_torch(call, dy=None, dsum=None):
    """Return y and the gradients, which are None without `dy`."""
    leaves = x, weight, bias, residual = tuple(
        map(_make_leaf_tensor, (call.x, call.weight, call.bias, call.residual))
    )
    operands = [_make_leaf_tensor(op.operand) for op in call.post_ops]
    pre_operands = [_make_leaf_tensor(op.operand) for op in call.pre_ops]
    norm_input = _apply_ops(call.pre_ops, x, pre_operands)
    if residual is not None:
        norm_input = norm_input + residual
    y = _apply_norm(call, norm_input, None if weight is None else weight + call.weight_offset, bias)
    y = _apply_ops(call.post_ops, y, operands)
    if dy is None:
        return y.detach().numpy(), None
    loss = (y * _make_leaf_tensor(dy)).sum() + (
        0 if dsum is None else (norm_input * _make_leaf_tensor(dsum)).sum()
    )
    loss.backward()
    grads, operand_grads, pre_operand_grads = (
        tuple(None if leaf is None else leaf.grad.numpy() for leaf in group)
        for group in (leaves, operands, pre_operands)
    )
    return y.detach().numpy(), Gradients(*grads, operand_grads, pre_operand_grads)
