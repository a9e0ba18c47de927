"""Evaluates a chain of pre-ops, post-ops or operand ops on intervals, forward and backward."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from .call import Array, Call, Op
from .intervals import Interval, MidpointRadius, to_float64
from .post_ops import BINARY, ELTWISE, Definition
from .rotation import apply_rotation, backpropagate_rotation

type _FunctionName = Literal["value", "derivative", "operand_derivative"]

_SUM = Definition(BINARY["add"].value)


def apply_ops(ops: Sequence[Op], x: Interval, call: Call) -> Interval:
    """Return the allowed results of the chain `ops` on the interval `x`."""
    for op in ops:
        x = _apply_op(op, x, call)
    return x


def backpropagate_ops(
    ops: Sequence[Op], x: Interval, grad: MidpointRadius, call: Call
) -> tuple[MidpointRadius, tuple[Interval | None, ...]]:
    """Return the gradient of `x` and of each array operand, given `grad` for the result of `ops`.

    Where the input of an op contains a kink, the derivatives on both sides of it are allowed.
    """
    op_inputs = [x]
    for op in ops[:-1]:
        op_inputs.append(_apply_op(op, op_inputs[-1], call))
    operand_grads: list[Interval | None] = []
    for op in reversed(ops):
        op_input = op_inputs.pop()
        operand_grads.append(_compute_operand_grad(op, op_input, grad, call))
        if op.name == "rope":
            grad = backpropagate_rotation(op, grad, call)
        elif op.name != "cast":
            grad = grad.multiply_by(_compute_derivative(op, "derivative", op_input, call))
    return grad, tuple(reversed(operand_grads))


def _apply_op(op: Op, x: Interval, call: Call) -> Interval:
    if op.name == "cast":
        return x.round_to(np.dtype(op.dtype))
    if op.name == "rope":
        return _add_op_error(apply_rotation(op, x, call), call)
    result = _evaluate_op(op, "value", x, call)
    is_exact = op.scale == 1 and _get_definition(op).is_exact
    return result if is_exact else _add_op_error(result, call)


def _compute_operand_grad(op: Op, x: Interval, grad: MidpointRadius, call: Call) -> Interval | None:
    if not isinstance(op.operand, np.ndarray):
        return None
    grad = grad.multiply_by(_compute_derivative(op, "operand_derivative", x, call))
    grad, _ = backpropagate_ops(op.operand_ops, Interval.from_exact(op.operand), grad, call)
    return grad.sum_to_shape(op.operand.shape).to_interval(op.operand.shape)


def _compute_derivative(op: Op, name: _FunctionName, x: Interval, call: Call) -> Interval:
    derivative = _evaluate_op(op, name, x, call)
    return _add_op_error(replace(derivative, allows_nan=derivative.allows_nan | x.allows_nan), call)


def _add_op_error(result: Interval, call: Call) -> Interval:
    """Widen `result` by the error that one op may add."""
    return result.add_tolerance(call.tolerance, call.tolerance).allow_overflow(call.compute_dtype)


def _get_definition(op: Op) -> Definition[float] | Definition[Array]:
    if op.operand is None:
        return ELTWISE[op.name.removesuffix("_use_dst_for_bwd")]
    return _SUM if op.name == "sum" else BINARY[op.name]


def _evaluate_op(op: Op, name: _FunctionName, x: Interval, call: Call) -> Interval:
    """Return the image of `x`, and of the operand's interval, under the function `name` of `op`."""
    definition = _get_definition(op)
    function = getattr(definition, name)
    if function is None:
        raise ValueError(f"op {op.name!r} has no gradient")

    def evaluate_function(first: Array | float, second: Array | float) -> Interval:
        def apply_scaled(values: Array) -> Array:
            result = op.scale * to_float64(function(values, first, second))
            return np.broadcast_to(result, x.value.shape)

        critical_points = definition.critical_points(first, second)  # type: ignore[arg-type]
        return x.apply_function(apply_scaled, critical_points)

    if op.operand is None:
        return evaluate_function(op.alpha, op.beta)
    cond = np.asarray(True if op.cond is None else op.cond != 0)
    if op.name == "sum":
        return evaluate_function(op.alpha * (to_float64(op.operand) - op.beta), cond)
    operand = apply_ops(op.operand_ops, Interval.from_exact(op.operand), call)
    result = evaluate_function(operand.value, cond)
    if op.operand_ops:
        for extreme in _iterate_operand_extremes(op, operand, x):
            result = result.extend_to(evaluate_function(extreme, cond))
    return result


def _iterate_operand_extremes(op: Op, operand: Interval, x: Interval) -> Iterator[Array]:
    """Yield the values in `operand` between which the functions of `op` are monotonic."""
    yield operand.low
    yield operand.high
    if op.name in ("eq", "ne"):
        yield np.clip(x.value, operand.low, operand.high)
    if op.name == "div":
        contains_zero = (operand.low <= 0) & (operand.high >= 0)
        yield from (np.where(contains_zero, zero, operand.value) for zero in (-0.0, 0.0))
    if operand.allows_nan.any():
        yield np.where(operand.allows_nan, np.nan, operand.value)
