"""Elementary functions on vectors of f64, which libm would compute one lane at a time.

The relative error is about 1e-13.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from primkey.primitives.codegen.math_functions import LOG2_E, evaluate_polynomial
from primkey.primitives.codegen.values import Value, clamp, clamp_max, fma, where

# Adding this rounds an f64 to an integer and leaves it in the low bits.
ROUNDING_BIAS = 1.5 * 2.0**52
# The high part has so few bits that its multiples are exact, with or without a fused multiply.
LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
SQRT_HALF_BITS, ONE_BITS = 0x3FE6A09E667F3BCD, 0x3FF0000000000000
# (1 + 2z) exp(z*z) erfc(z) in powers of (z - 4) / (z + 4), for z up to 28: a Chebyshev fit.
ERFC_COEFFICIENTS = (
    -1.3728008798539744e-07,
    -6.981907935442308e-07,
    7.591440212780671e-07,
    5.738410518413721e-06,
    -1.1680625860186156e-05,
    -2.453627780932791e-05,
    0.00015087010416623586,
    -0.00019915434466458634,
    -0.0007578525137784053,
    0.005031933154747833,
    -0.016197719051271858,
    0.03716752263114942,
    -0.0663303674374374,
    0.09373283429239165,
    -0.10103906594551172,
    0.06809705428578217,
    0.015379652100577594,
    -0.1396211168409576,
    1.2329951186255605,
)


def _compute_small_expm1(x: Value) -> Value:
    """Return expm1(x) for |x| up to log(2) / 2."""
    return x * evaluate_polynomial(x, [1 / math.factorial(n) for n in range(12, 0, -1)])


def _compute_power_of_two(exponent: Value) -> tuple[Value, Value]:
    """Return `exponent` rounded to an integer, and two to that power."""
    biased = exponent + (ROUNDING_BIAS + 1023)
    return biased - (ROUNDING_BIAS + 1023), (biased.view("i64") << 52).view("f64")


def _reduce_range(x: Value, count: Value) -> Value:
    """Return x - count * log(2)."""
    return fma(count, -LN2_LOW, fma(count, -LN2_HIGH, x))


def exp(x: Value) -> Value:
    """Apply the power of two as two factors, so that neither is subnormal or infinite."""
    x = clamp(x, -746.0, 710.0)
    first_exponent, first = _compute_power_of_two(x * (LOG2_E / 2))
    second_exponent, second = _compute_power_of_two(fma(x, LOG2_E, -first_exponent))
    return (
        fma(_compute_small_expm1(_reduce_range(x, first_exponent + second_exponent)), first, first)
        * second
    )


def expm1(x: Value) -> Value:
    """Compute half of the result first, because the full power of two may overflow."""
    x = clamp(x, -40.0, 710.0)
    exponent, half = _compute_power_of_two(fma(x, LOG2_E, -1.0))
    return fma(_compute_small_expm1(_reduce_range(x, exponent + 1)), half, half - 0.5) * 2


def tanh(x: Value) -> Value:
    expm1_2x = expm1(clamp_max(x * 2, 80.0))
    return expm1_2x / (expm1_2x + 2)


def log(x: Value) -> Value:
    subnormal = x < 2.0**-1022
    bits = where(subnormal, x * 2.0**54, x).view("i64") + (ONE_BITS - SQRT_HALF_BITS)
    biased = ((bits >> 52) + (1075 << 52)).view("f64") - 2.0**52
    exponent = where(subnormal, biased - (1023 + 54), biased - 1023)
    significand = ((bits & (1 << 52) - 1) + SQRT_HALF_BITS).view("f64")
    ratio = (significand - 1) / (significand + 1)
    result = fma(
        exponent,
        math.log(2),
        ratio * evaluate_polynomial(ratio * ratio, [2 / n for n in range(19, 0, -2)]),
    )
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    """Return log(1 + x) for finite x > -1. The last term corrects the rounding of 1 + x."""
    rounded_sum = x + 1
    return log(rounded_sum) + (x - (rounded_sum - 1)) / rounded_sum


def erfc(x: Value) -> Value:
    z = clamp_max(abs(x), 28.0)
    tail = (
        evaluate_polynomial((z - 4) / (z + 4), ERFC_COEFFICIENTS) / fma(z, 2.0, 1.0) * exp(-z * z)
    )
    return where(x < 0, 2 - tail, tail)


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    function.__name__: function for function in (exp, expm1, tanh, log, log1p, erfc)
}
