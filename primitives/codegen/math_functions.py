"""Transcendental functions on `Value`s, named as in libm and PyTorch.

The f32 versions are branch-free approximations. The backend implements the f64 versions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from .conversions import F32_EXPONENT_BIAS, F32_MANTISSA_BITS, F32_MIN_NORMAL, F32_ROUNDING_BIAS
from .values import Value, apply_op, clamp, clamp_max, fma, get_emitter, make_constant, where

LOG2_E = math.log2(math.e)
# Polynomial coefficients start with the highest degree.
# 2**x on [-1/2, 1/2], with a relative error of 2e-7.
_EXP2_CENTERED = (1.3276472e-3, 9.6755413e-3, 5.5507133e-2, 2.4022120e-1, 6.9314697e-1, 1.0)
# 2**x on [0, 1], with relative errors of 9e-8 and 3e-6.
_EXP2_UNIT = (1.8671396e-3, 9.0170102e-3, 5.5799928e-2, 2.4016445e-1, 6.9315131e-1, 1.0)
_EXP2_UNIT_FAST = (1.3426780e-2, 5.2242321e-2, 2.4128028e-1, 6.9304484e-1, 1.0)
# erfc(z) = t * P(t) * exp(-z*z) with t = 1 / (1 + _ERFC_SCALE * z); the absolute error is 1.5e-7.
# Abramowitz and Stegun, Handbook of Mathematical Functions, 7.1.26.
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERFC_SCALE = 0.3275911
_ONE_BITS = 0x3F800000
_SQRT_HALF_BITS = 0x3F3504F3


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. `coefficients` starts with the highest degree."""
    result = make_constant(x.scalar_type, coefficients[0])
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


def reciprocal(x: Value) -> Value:
    """Return `1 / x` within two roundings. Subnormal inputs and results may flush to zero."""
    return apply_op("reciprocal", x)


def exp(x: Value, factor: float = 1.0, addend: float = 0.0, fast: bool = False) -> Value:
    """Return `exp(factor * x) + addend`. `fast` allows a relative error of 3e-6.

    In f32, results from 2**127.5 on may overflow, and subnormal results may flush to zero.
    """
    if x.scalar_type == "f64":
        result = apply_op("exp", x * factor)
    elif get_emitter().supports_op("exp2"):
        result = apply_op("exp2", x * (factor * LOG2_E))
    elif get_emitter().supports_op("scale"):
        exponent = x * (factor * LOG2_E)
        coefficients = _EXP2_UNIT_FAST if fast else _EXP2_UNIT
        significand = evaluate_polynomial(apply_op("fraction", exponent), coefficients)
        result = apply_op("scale", significand, exponent)
    else:
        exponent = clamp(x * (factor * LOG2_E), -127.0, 128.0)
        # The low bits of `biased` are the exponent field of 2**round(exponent).
        bias = F32_ROUNDING_BIAS + F32_EXPONENT_BIAS
        biased = exponent + bias
        significand = evaluate_polynomial(exponent - (biased - bias), _EXP2_CENTERED)
        return fma(significand, (biased.view("i32") << F32_MANTISSA_BITS).view("f32"), addend)
    return result + addend if addend else result


def compute_exp_full_range(x: Value) -> Value:
    """Return `exp(x)`, without the early overflow of `exp` in f32."""
    if x.scalar_type == "f64":
        return exp(x)
    square_root = exp(x, 0.5)
    return square_root * square_root


def expm1(x: Value) -> Value:
    """Return `exp(x) - 1`, without cancellation near 0."""
    if x.scalar_type == "f64":
        return apply_op("expm1", x)
    taylor_series = x * evaluate_polynomial(x, (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1))
    return where(abs(x) < 0.125, taylor_series, exp(x, addend=-1.0))


def _compute_log_ratio(x: Value) -> Value:
    """Return `log((1 + x) / (1 - x))`, which is `2 * atanh(x)`, for |x| <= 1/3."""
    return x * evaluate_polynomial(x * x, [2 / degree for degree in (13, 11, 9, 7, 5, 3, 1)])


def log(x: Value, fast: bool = False) -> Value:
    """Return the natural logarithm. `fast` allows an absolute error of 2e-7 near `x = 1`."""
    if x.scalar_type == "f64":
        return apply_op("log", x)
    if fast and get_emitter().supports_op("log2"):
        return apply_op("log2", x) * math.log(2)
    is_subnormal = x < F32_MIN_NORMAL
    # Offsetting the bits by those of sqrt(1/2) puts the significand in [sqrt(1/2), sqrt(2)).
    bits = where(is_subnormal, x * 2.0**24, x).view("i32") + (_ONE_BITS - _SQRT_HALF_BITS)
    biased_exponent = (bits >> F32_MANTISSA_BITS).to("f32")
    subnormal_bias = make_constant("f32", F32_EXPONENT_BIAS + 24)
    exponent = biased_exponent - where(is_subnormal, subnormal_bias, F32_EXPONENT_BIAS)
    significand = ((bits & ((1 << F32_MANTISSA_BITS) - 1)) + _SQRT_HALF_BITS).view("f32")
    result = fma(exponent, math.log(2), _compute_log_ratio((significand - 1) / (significand + 1)))
    special_result = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special_result)


def softplus(x: Value) -> Value:
    """Return `log(1 + exp(x))`, as `max(x, 0) + log1p(exp(-|x|))`."""
    exp_term = exp(abs(x), -1.0)
    if x.scalar_type == "f64":
        log_term = apply_op("log1p", exp_term)
    else:
        log_term = _compute_log_ratio(exp_term * reciprocal(exp_term + 2))
    return where(x > 0, x + log_term, log_term)


def sigmoid(x: Value, factor: float = 1.0) -> Value:
    """Return `1 / (1 + exp(-factor * x))`."""
    return reciprocal(exp(x, -factor, addend=1.0, fast=True))


def tanh(x: Value) -> Value:
    """Return the hyperbolic tangent of `x`."""
    if x.scalar_type == "f64":
        return apply_op("tanh", x)
    numerator = expm1(clamp_max(x * 2, 40.0))
    return numerator / (numerator + 2)


def compute_normal_cdf(x: Value) -> Value:
    """Return the cumulative distribution function of the standard normal distribution."""
    if x.scalar_type == "f64":
        return apply_op("erfc", x * -math.sqrt(0.5)) * 0.5
    argument = reciprocal(fma(abs(x), _ERFC_SCALE * math.sqrt(0.5), 1.0))
    coefficients = [coefficient / 2 for coefficient in _ERFC_POLYNOMIAL]
    tail_probability = evaluate_polynomial(argument, coefficients) * argument * exp(x * x, -0.5)
    return where(x > 0, 1 - tail_probability, tail_probability)


def compute_power(x: Value, exponent: float) -> Value:
    """Return `x ** exponent` with C's rules for signs, zeros and infinities. NaN propagates."""
    is_integral = math.isfinite(exponent) and exponent == int(exponent)
    if exponent == 0:
        return where(x.equals(x), 1.0, x)
    if is_integral and 0 < abs(exponent) <= 4:
        base = result = x if exponent > 0 else 1 / x
        for _ in range(int(abs(exponent)) - 1):
            result = result * base
        return result
    magnitude = where(abs(x).equals(1), 1.0, compute_exp_full_range(log(abs(x)) * exponent))
    if is_integral:
        return where(x < 0, -magnitude, magnitude) if exponent % 2 else magnitude
    if math.isinf(exponent):
        return magnitude
    return where((x < 0) & (x > -math.inf), math.nan, magnitude)
