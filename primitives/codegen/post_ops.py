"""The value and the gradient of every post-op, for both devices: one table entry each."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from primkey.primitives.keys import BinaryAlg, EltwiseAlg

from .math_functions import (
    compute_exp_full_range,
    compute_normal_cdf,
    compute_power,
    exp,
    expm1,
    log,
    sigmoid,
    softplus,
    tanh,
)
from .values import Value, apply_op, clamp, clamp_min, fma, is_nan, make_constant, where

# The tanh approximation of GELU is x * sigmoid(GELU_FACTOR * (x + GELU_CUBIC * x**3)).
GELU_FACTOR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
_LOG_F32_MAX = 88.72283


class Unary(NamedTuple):
    """An eltwise post-op. `alpha` and `beta` are compile-time constants.

    Attributes:
        value: Maps (x, alpha, beta) to y. The caller applies `Eltwise.scale`.
        gradient: Maps (dy, x, alpha, beta) to dx. None if the post-op is not differentiable.
    """

    value: Callable[[Value, float, float], Value]
    gradient: Callable[[Value, Value, float, float], Value] | None


class Binary(NamedTuple):
    """A post-op with a run-time operand.

    Attributes:
        value: Maps (x, operand) to y.
        gradients: Maps (dy, x, operand) to the gradients of x and of the operand. None if the
            post-op is not differentiable.
    """

    value: Callable[[Value, Value], Value]
    gradients: Callable[[Value, Value, Value], tuple[Value, Value]] | None = None


def _compute_sigmoid_derivative(x: Value, factor: float = 1.0) -> Value:
    """Return sigmoid'(factor * x), without cancellation for large |x|."""
    tail = sigmoid(abs(x), -abs(factor))
    return tail * (1 - tail)


def _compute_gated_derivative(gate: Value, x_times_inner_derivative: Value) -> Value:
    """Return the derivative of `x * gate`, where `gate = sigmoid(inner(x))`."""
    return fma(x_times_inner_derivative * (1 - gate), gate, gate)


def _compute_gelu_gate(x: Value) -> Value:
    return sigmoid(x * fma(x * x, GELU_CUBIC, 1.0), GELU_FACTOR)


def _compute_gelu_tanh_derivative(x: Value) -> Value:
    x = clamp(x, -30.0, 30.0)  # The derivative is constant beyond this, and x**3 could overflow.
    gate = _compute_gelu_gate(x)
    inner_derivative = fma(x * x, 3 * GELU_CUBIC * GELU_FACTOR, GELU_FACTOR)
    return _compute_gated_derivative(gate, x * inner_derivative)


def _compute_gelu_erf_derivative(x: Value) -> Value:
    return fma(x * exp(x * x, -0.5), (2 * math.pi) ** -0.5, compute_normal_cdf(x))


def _compute_swish_derivative(x: Value, alpha: float) -> Value:
    return _compute_gated_derivative(sigmoid(x, alpha), x if alpha == 1 else x * alpha)


def _compute_mish_derivative(x: Value) -> Value:
    inner = softplus(x)
    return fma(x * sigmoid(x), _compute_sigmoid_derivative(inner, 2.0) * 4, tanh(inner))


def _compute_hardsigmoid(x: Value, alpha: float, beta: float) -> Value:
    return clamp(fma(x, alpha, beta), 0.0, 1.0)


def _is_in_open_interval(x: Value, low: float, high: float) -> Value:
    return (x > low) & (x < high)


def _compute_hardswish_derivative(x: Value, alpha: float, beta: float) -> Value:
    gate = _compute_hardsigmoid(x, alpha, beta)
    return where(_is_in_open_interval(gate, 0, 1), fma(x, alpha, gate), gate)


def _compute_soft_relu(x: Value, alpha: float) -> Value:
    scaled = x * alpha
    return where(scaled > _LOG_F32_MAX, x, softplus(scaled) / alpha)


# The `_use_dst_for_bwd` algorithms use the entry of `EltwiseAlg.base`.
ELTWISE = {
    EltwiseAlg.relu: Unary(
        lambda x, alpha, beta: where(x > 0, x, x * alpha) if alpha else clamp_min(x, 0.0),
        lambda dy, x, alpha, beta: where(x > 0, dy, dy * alpha if alpha else 0),
    ),
    EltwiseAlg.tanh: Unary(
        lambda x, alpha, beta: tanh(x),
        lambda dy, x, alpha, beta: dy * (_compute_sigmoid_derivative(x, 2.0) * 4),
    ),
    EltwiseAlg.elu: Unary(
        lambda x, alpha, beta: where(x > 0, x, expm1(x) * alpha),
        lambda dy, x, alpha, beta: where(x > 0, dy, dy * (exp(x) * alpha)),
    ),
    EltwiseAlg.square: Unary(
        lambda x, alpha, beta: x * x,
        lambda dy, x, alpha, beta: dy * (x * 2),
    ),
    EltwiseAlg.abs: Unary(
        lambda x, alpha, beta: abs(x),
        lambda dy, x, alpha, beta: where(x > 0, dy, where(x < 0, -dy, 0)),
    ),
    EltwiseAlg.sqrt: Unary(
        lambda x, alpha, beta: apply_op("sqrt", x),
        lambda dy, x, alpha, beta: dy / (apply_op("sqrt", x) * 2),
    ),
    EltwiseAlg.linear: Unary(
        lambda x, alpha, beta: fma(x, alpha, beta),
        lambda dy, x, alpha, beta: dy * alpha,
    ),
    EltwiseAlg.soft_relu: Unary(
        lambda x, alpha, beta: _compute_soft_relu(x, alpha),
        lambda dy, x, alpha, beta: dy * sigmoid(x, alpha),
    ),
    EltwiseAlg.hardsigmoid: Unary(
        _compute_hardsigmoid,
        lambda dy, x, alpha, beta: where(
            _is_in_open_interval(fma(x, alpha, beta), 0, 1), dy * alpha, 0
        ),
    ),
    EltwiseAlg.logistic: Unary(
        lambda x, alpha, beta: sigmoid(x),
        lambda dy, x, alpha, beta: dy * _compute_sigmoid_derivative(x),
    ),
    EltwiseAlg.exp: Unary(
        lambda x, alpha, beta: compute_exp_full_range(x),
        lambda dy, x, alpha, beta: dy * compute_exp_full_range(x),
    ),
    EltwiseAlg.gelu_tanh: Unary(
        lambda x, alpha, beta: x * _compute_gelu_gate(x),
        lambda dy, x, alpha, beta: dy * _compute_gelu_tanh_derivative(x),
    ),
    EltwiseAlg.swish: Unary(
        lambda x, alpha, beta: x * sigmoid(x, alpha),
        lambda dy, x, alpha, beta: dy * _compute_swish_derivative(x, alpha),
    ),
    EltwiseAlg.log: Unary(
        lambda x, alpha, beta: log(x, fast=True),
        lambda dy, x, alpha, beta: dy / x,
    ),
    EltwiseAlg.clip: Unary(
        clamp,
        lambda dy, x, alpha, beta: where((x > alpha) & (x <= beta), dy, 0),
    ),
    EltwiseAlg.clip_v2: Unary(
        clamp,
        lambda dy, x, alpha, beta: where(_is_in_open_interval(x, alpha, beta), dy, 0),
    ),
    EltwiseAlg.pow: Unary(
        lambda x, alpha, beta: compute_power(x, beta) * alpha,
        lambda dy, x, alpha, beta: (
            dy * (compute_power(x, beta - 1) * (alpha * beta)) if beta else dy * 0
        ),
    ),
    EltwiseAlg.gelu_erf: Unary(
        lambda x, alpha, beta: x * compute_normal_cdf(x),
        lambda dy, x, alpha, beta: dy * _compute_gelu_erf_derivative(x),
    ),
    EltwiseAlg.round: Unary(lambda x, alpha, beta: apply_op("rint", x), None),
    EltwiseAlg.mish: Unary(
        lambda x, alpha, beta: x * tanh(softplus(x)),
        lambda dy, x, alpha, beta: dy * _compute_mish_derivative(x),
    ),
    EltwiseAlg.hardswish: Unary(
        lambda x, alpha, beta: x * _compute_hardsigmoid(x, alpha, beta),
        lambda dy, x, alpha, beta: dy * _compute_hardswish_derivative(x, alpha, beta),
    ),
}


def _compute_extremum_grads(
    dy: Value, selects_x: Value, selects_operand: Value
) -> tuple[Value, Value]:
    """Return the gradients of max or min. In a tie, each input gets `dy / 2`, as in PyTorch."""
    half = dy * 0.5
    dx = where(selects_x, dy, where(selects_operand, 0, half))
    return dx, where(selects_operand, dy, where(selects_x, 0, half))


def _make_comparison(compare: Callable[[Value, Value], Value]) -> Binary:
    """Return the post-op that gives 1 where `compare(x, operand)` holds, and 0 elsewhere."""
    return Binary(lambda x, operand: where(compare(x, operand), make_constant(x.scalar_type, 1), 0))


# `BinaryAlg.select` has a third input, so `make_select` builds its entry.
BINARY = {
    BinaryAlg.add: Binary(lambda x, operand: x + operand, lambda dy, x, operand: (dy, dy)),
    BinaryAlg.sub: Binary(lambda x, operand: x - operand, lambda dy, x, operand: (dy, -dy)),
    BinaryAlg.mul: Binary(
        lambda x, operand: x * operand,
        lambda dy, x, operand: (dy * operand, dy * x),
    ),
    BinaryAlg.div: Binary(
        lambda x, operand: x / operand,
        lambda dy, x, operand: (dy / operand, -(dy / operand) * (x / operand)),
    ),
    BinaryAlg.max: Binary(
        lambda x, operand: where((x < operand) | is_nan(operand), operand, x),
        lambda dy, x, operand: _compute_extremum_grads(dy, x > operand, x < operand),
    ),
    BinaryAlg.min: Binary(
        lambda x, operand: where((x > operand) | is_nan(operand), operand, x),
        lambda dy, x, operand: _compute_extremum_grads(dy, x < operand, x > operand),
    ),
    BinaryAlg.ge: _make_comparison(Value.__ge__),
    BinaryAlg.gt: _make_comparison(Value.__gt__),
    BinaryAlg.le: _make_comparison(Value.__le__),
    BinaryAlg.lt: _make_comparison(Value.__lt__),
    BinaryAlg.eq: _make_comparison(Value.equals),
    BinaryAlg.ne: _make_comparison(Value.not_equals),
}

PRELU = Binary(
    lambda x, slope: where(x >= 0, x, x * slope),
    lambda dy, x, slope: (where(x > 0, dy, dy * slope), where(x > 0, 0, dy * x)),
)


def make_select(condition: Value) -> Binary:
    """Return the post-op that gives x where `condition` holds, and the operand elsewhere."""
    return Binary(
        lambda x, operand: where(condition, x, operand),
        lambda dy, x, operand: (where(condition, dy, 0), where(condition, 0, dy)),
    )
