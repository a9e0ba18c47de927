"""The textbook definition of every pointwise op and its derivatives, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .call import Array
from .intervals import to_float64

_erfc = np.vectorize(math.erfc, otypes=[np.float64])
_GELU_CUBIC = 0.044715
_GELU_FACTOR = math.sqrt(2 / math.pi)

type PostOpFunction[P] = Callable[[Array, P, P], ArrayLike]


class Definition[P](NamedTuple):
    """A post-op, as functions of x and two parameters of type `P`.

    The parameters are (alpha, beta) for an eltwise post-op, and (operand, cond) for a binary one.

    Attributes:
        value: The result.
        derivative: The derivative by x. None if the post-op is not differentiable.
        operand_derivative: The derivative by the operand.
        critical_points: Maps the parameters to the x between which `value` is monotonic.
        is_exact: Whether the result has no rounding error.
    """

    value: PostOpFunction[P]
    derivative: PostOpFunction[P] | None = None
    operand_derivative: PostOpFunction[P] | None = None
    critical_points: Callable[[P, P], tuple[ArrayLike, ...]] = lambda *parameters: ()
    is_exact: bool = False


def _compute_sigmoid(x: Array) -> Array:
    return to_float64(1 / (1 + np.exp(-x)))


def _compute_softplus(x: Array) -> Array:
    return to_float64(np.logaddexp(0, x))


def _compute_normal_cdf(x: Array) -> Array:
    return to_float64(_erfc(-x / math.sqrt(2)) / 2)


def _compute_gelu_inner_tanh(x: Array) -> Array:
    return to_float64(np.tanh(_GELU_FACTOR * (x + _GELU_CUBIC * x**3)))


def _compute_gelu_tanh_derivative(x: Array) -> Array:
    tanh = _compute_gelu_inner_tanh(x)
    return to_float64(
        (1 + tanh + x * (1 - tanh**2) * _GELU_FACTOR * (1 + 3 * _GELU_CUBIC * x**2)) / 2
    )


def _compute_mish_derivative(x: Array) -> Array:
    tanh = np.tanh(_compute_softplus(x))
    return to_float64(tanh + x * (1 - tanh**2) * _compute_sigmoid(x))


def _compute_hardsigmoid(x: Array, alpha: float, beta: float) -> Array:
    return to_float64(np.clip(alpha * x + beta, 0, 1))


def _compute_hardsigmoid_derivative(x: Array, alpha: float, beta: float) -> Array:
    return to_float64(alpha * ((alpha * x + beta > 0) & (alpha * x + beta < 1)))


def _compute_step(x: Array, threshold: Array) -> Array:
    """Return 1 above `threshold`, 0 below it, and 1/2 at it: a tie shares the gradient."""
    return np.where(x == threshold, 0.5, x > threshold)


def _list_zeros(*parameters: object) -> tuple[float, ...]:
    """Return both zeros, as the critical points of a post-op with a kink or a pole at x = 0."""
    return (-0.0, 0.0)


ELTWISE: dict[str, Definition[float]] = {
    "relu": Definition(
        lambda x, alpha, beta: np.where(x > 0, x, alpha * x) if alpha else np.maximum(x, 0),
        lambda x, alpha, beta: np.where(x > 0, 1, alpha),
        critical_points=_list_zeros,
    ),
    "tanh": Definition(lambda x, alpha, beta: np.tanh(x), lambda x, alpha, beta: np.cosh(x) ** -2),
    "elu": Definition(
        lambda x, alpha, beta: np.where(x > 0, x, alpha * np.expm1(x)),
        lambda x, alpha, beta: np.where(x > 0, 1, alpha * np.exp(x)),
        critical_points=_list_zeros,
    ),
    "square": Definition(
        lambda x, alpha, beta: x * x, lambda x, alpha, beta: 2 * x, critical_points=_list_zeros
    ),
    "abs": Definition(
        lambda x, alpha, beta: np.abs(x),
        lambda x, alpha, beta: np.sign(x),
        critical_points=_list_zeros,
    ),
    "sqrt": Definition(
        lambda x, alpha, beta: np.sqrt(x),
        lambda x, alpha, beta: 0.5 / np.sqrt(x),
        critical_points=_list_zeros,
    ),
    "linear": Definition(lambda x, alpha, beta: alpha * x + beta, lambda x, alpha, beta: alpha),
    "soft_relu": Definition(
        lambda x, alpha, beta: _compute_softplus(alpha * x) / alpha,
        lambda x, alpha, beta: _compute_sigmoid(alpha * x),
    ),
    "hardsigmoid": Definition(_compute_hardsigmoid, _compute_hardsigmoid_derivative),
    "logistic": Definition(
        lambda x, alpha, beta: _compute_sigmoid(x),
        lambda x, alpha, beta: _compute_sigmoid(x) * _compute_sigmoid(-x),
    ),
    "exp": Definition(lambda x, alpha, beta: np.exp(x), lambda x, alpha, beta: np.exp(x)),
    "gelu_tanh": Definition(
        lambda x, alpha, beta: x * (1 + _compute_gelu_inner_tanh(x)) / 2,
        lambda x, alpha, beta: _compute_gelu_tanh_derivative(x),
        critical_points=lambda alpha, beta: (-0.7524614,),
    ),
    "swish": Definition(
        lambda x, alpha, beta: x * _compute_sigmoid(alpha * x),
        lambda x, alpha, beta: (
            _compute_sigmoid(alpha * x) * (1 + alpha * x * _compute_sigmoid(-alpha * x))
        ),
        critical_points=lambda alpha, beta: (-1.2784645 / alpha,) if alpha else (),
    ),
    "log": Definition(
        lambda x, alpha, beta: np.log(x), lambda x, alpha, beta: 1 / x, critical_points=_list_zeros
    ),
    "clip": Definition(
        lambda x, alpha, beta: np.clip(x, alpha, beta),
        lambda x, alpha, beta: (alpha < x) & (x <= beta),
    ),
    "clip_v2": Definition(
        lambda x, alpha, beta: np.clip(x, alpha, beta),
        lambda x, alpha, beta: (alpha < x) & (x < beta),
    ),
    "pow": Definition(
        lambda x, alpha, beta: alpha * np.power(x, beta),
        lambda x, alpha, beta: alpha * beta * np.power(x, beta - 1) if beta else 0,
        critical_points=_list_zeros,
    ),
    "gelu_erf": Definition(
        lambda x, alpha, beta: x * _compute_normal_cdf(x),
        lambda x, alpha, beta: (
            _compute_normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        ),
        critical_points=lambda alpha, beta: (-0.7517915,),
    ),
    "round": Definition(lambda x, alpha, beta: np.rint(x), is_exact=True),
    "mish": Definition(
        lambda x, alpha, beta: x * np.tanh(_compute_softplus(x)),
        lambda x, alpha, beta: _compute_mish_derivative(x),
        critical_points=lambda alpha, beta: (-1.1924312,),
    ),
    "hardswish": Definition(
        lambda x, alpha, beta: x * _compute_hardsigmoid(x, alpha, beta),
        lambda x, alpha, beta: (
            _compute_hardsigmoid(x, alpha, beta)
            + x * _compute_hardsigmoid_derivative(x, alpha, beta)
        ),
        critical_points=lambda alpha, beta: (
            (-beta / alpha, -beta / alpha / 2, (1 - beta) / alpha) if alpha else ()
        ),
    ),
}

BINARY: dict[str, Definition[Array]] = {
    "add": Definition(
        lambda x, operand, _: x + operand, lambda x, operand, _: 1, lambda x, operand, _: 1
    ),
    "mul": Definition(
        lambda x, operand, _: x * operand, lambda x, operand, _: operand, lambda x, operand, _: x
    ),
    "max": Definition(
        lambda x, operand, _: np.maximum(x, operand),
        lambda x, operand, _: _compute_step(x, operand),
        lambda x, operand, _: _compute_step(operand, x),
    ),
    "min": Definition(
        lambda x, operand, _: np.minimum(x, operand),
        lambda x, operand, _: _compute_step(operand, x),
        lambda x, operand, _: _compute_step(x, operand),
    ),
    "div": Definition(
        lambda x, operand, _: x / operand,
        lambda x, operand, _: 1 / operand,
        lambda x, operand, _: -x / operand**2,
        critical_points=_list_zeros,
    ),
    "sub": Definition(
        lambda x, operand, _: x - operand, lambda x, operand, _: 1, lambda x, operand, _: -1
    ),
    "ge": Definition(lambda x, operand, _: x >= operand, is_exact=True),
    "gt": Definition(lambda x, operand, _: x > operand, is_exact=True),
    "le": Definition(lambda x, operand, _: x <= operand, is_exact=True),
    "lt": Definition(lambda x, operand, _: x < operand, is_exact=True),
    "eq": Definition(
        lambda x, operand, _: x == operand,
        critical_points=lambda operand, _: (operand,),
        is_exact=True,
    ),
    "ne": Definition(
        lambda x, operand, _: x != operand,
        critical_points=lambda operand, _: (operand,),
        is_exact=True,
    ),
    "select": Definition(
        lambda x, operand, cond: np.where(cond, x, operand),
        lambda x, operand, cond: cond,
        lambda x, operand, cond: ~cond,
    ),
    "prelu": Definition(
        lambda x, slope, _: np.where(x >= 0, x, slope * x),
        lambda x, slope, _: np.where(x > 0, 1, slope),
        lambda x, slope, _: np.minimum(x, 0),
        critical_points=_list_zeros,
    ),
}
