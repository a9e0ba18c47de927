"""Translates pointwise ATen operators to `ops`, with their rounding points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from .nodes import (
    HALF_DTYPES,
    bind_arguments,
    can_represent,
    get_dtype,
    get_input,
    get_op_name,
    get_shape,
    get_tensor,
    is_copy,
    is_float_tensor,
    is_number,
    is_same_shape,
    list_users,
)
from .plan import Op, Operand, make_cast
from .views import View, parse_view, transform_operand

type _Arguments = dict[str, Any]

_BINARY_OPS = ("add", "sub", "mul", "div")
_COMMUTATIVE_OPS = ("add", "mul")
_RELU = Op("relu")


def _make_linear(alpha: float, beta: float) -> Op:
    return Op("linear", (float(alpha), float(beta)))


def _parse_clip(arguments: _Arguments) -> Op:
    return Op("clip_v2", (float(arguments["min_val"]), float(arguments["max_val"])))


def _parse_elu(arguments: _Arguments) -> Op | None:
    is_plain = arguments["scale"] == arguments["input_scale"] == 1
    return Op("elu", (float(arguments["alpha"]),)) if is_plain else None


_UNARY_OPS: dict[str, Op | Callable[[_Arguments], Op | None]] = {
    **{name: Op(name) for name in ("relu", "silu", "mish", "tanh", "hardswish", "hardsigmoid")},
    "sigmoid": Op("logistic"),
    "neg": _make_linear(-1, 0),
    "relu6": Op("clip_v2", (0.0, 6.0)),
    "hardtanh": _parse_clip,
    "elu": _parse_elu,
    "gelu": lambda arguments: Op("gelu_tanh" if arguments["approximate"] == "tanh" else "gelu"),
    "leaky_relu": lambda arguments: Op("relu", (float(arguments["negative_slope"]),)),
}
_SCALAR_OPS: dict[str, Callable[[float], Op]] = {
    "add": lambda number: _make_linear(1, number),
    "sub": lambda number: _make_linear(1, -number),
    "rsub": lambda number: _make_linear(-1, number),
    "mul": lambda number: _make_linear(number, 0),
    "div": lambda number: Op("div", (float(number),)),
}


def parse_binary(node: object, *names: str) -> tuple[Any, Any] | None:
    """Return the two arguments of `node` if it is one of the operators `names`, with no option."""
    if get_op_name(node) not in names or not is_float_tensor(node):
        return None
    assert isinstance(node, Node)
    arguments = bind_arguments(node)
    if arguments.get("alpha", 1) != 1 or arguments.get("rounding_mode") is not None:
        return None
    return arguments["self"], arguments["other"]


def parse_unary(node: Node) -> list[Op] | None:
    """Return the ops that compute `node` from its first argument, without the final rounding."""
    if is_copy(node):
        return []
    name = get_op_name(node)
    if not (name and node.args and is_float_tensor(node) and is_float_tensor(get_input(node))):
        return None
    op: Op | None = None
    if name in _UNARY_OPS:
        entry = _UNARY_OPS[name]
        op = entry if isinstance(entry, Op) else entry(bind_arguments(node))
    elif (pair := parse_binary(node, *_SCALAR_OPS)) and is_number(pair[1]):
        op = _SCALAR_OPS[name](pair[1])
    return None if op is None else [] if op == _make_linear(1, 0) else [op]


def parse_step(node: Node, source: Node, views: Sequence[View]) -> list[Op] | None:
    """Return the ops that compute `node` from `source`, or None if no op does.

    `views` lead from the shape of `node` to that of the norm's x.
    """
    if not is_float_tensor(node) or not is_same_shape(get_shape(node), get_shape(source)):
        return None
    if (get_dtype(node) is torch.float64) != (get_dtype(source) is torch.float64):
        return None  # a kernel has one compute dtype
    ops = parse_unary(node) if node.args and get_input(node) is source else None
    if ops is None and (pair := parse_binary(node, *_BINARY_OPS)):
        name = get_op_name(node)
        left, right = pair[::-1] if pair[1] is source and name in _COMMUTATIVE_OPS else pair
        if left is source and right is not source and _is_loadable(right, node):
            op = make_binary_op(name, right, views)
            ops = op and [op]
    return None if ops is None else append_rounding(ops, node, source)


def _is_loadable(operand: object, node: Node) -> bool:
    """Return whether `node` uses the exact values of `operand`, which a kernel can load."""
    return (
        isinstance(operand, Node)
        and is_float_tensor(operand)
        and get_tensor(operand).device == get_tensor(node).device
        and can_represent(get_dtype(node), get_dtype(operand))
    )


def append_rounding(ops: list[Op], node: Node, source: Node) -> list[Op]:
    """Return `ops`, which compute `node` from `source`, and the rounding to the dtype of `node`."""
    dtype = get_dtype(node)
    is_exact = not ops and can_represent(dtype, get_dtype(source))
    return [*ops, make_cast(dtype)] if dtype in HALF_DTYPES and not is_exact else ops


def make_binary_op(name: str, node: Node, views: Sequence[View] = ()) -> Op | None:
    """Return the op `name` whose operand is `node`, with the unary operators that compute it."""
    own_views: list[View] = []
    operand_ops: list[Op] = []
    shape = get_shape(node)
    while node.op != "placeholder":
        if view := parse_view(node):
            own_views.insert(0, view)
        elif parse_unary(node) is None:
            break
        else:
            ops = parse_step(node, get_input(node), ())
            if ops is None or any(op.name == "div" for op in ops):  # that is a binary op
                break
            if len(list_users(node)) > 1 and any(op.name not in ("cast", "linear") for op in ops):
                break
            operand_ops[:0] = ops
        node = get_input(node)
    if (operand_views := transform_operand(shape, views)) is None:
        return None
    return Op(name, (), (Operand(node, (*own_views, *operand_views)),), tuple(operand_ops))


def drop_redundant_casts(ops: Sequence[Op], dtype: torch.dtype | None) -> list[Op]:
    """Return `ops` without the casts that change no result. That is then rounded to `dtype`."""
    remaining: list[Op] = []
    next_rounding = None if dtype is None else make_cast(dtype)
    for op in reversed(ops):
        if op.name == "cast" and op == next_rounding:
            continue
        if op.name != "relu" or op != _RELU:  # ReLU commutes with rounding
            next_rounding = op if op.name == "cast" else None
        remaining.append(op)
    return remaining[::-1]
