"""The scales that a kernel computes from the largest magnitude of a row or a block of y."""

from __future__ import annotations

import math
from typing import NamedTuple

from primkey.primitives.keys import DataType, QuantMode

from .conversions import E8M0_NAN, F32_EXPONENT_BIAS, F32_MANTISSA_BITS, F32_MIN_NORMAL, MAX_FINITE
from .kernel_args import KernelArgs
from .values import Value, apply_op, clamp_min, where

_F32_MANTISSA_MASK = (1 << F32_MANTISSA_BITS) - 1
_F32_NONFINITE_EXPONENT = 0xFF


class DynamicScale(NamedTuple):
    """A vector of scales.

    Attributes:
        bits: Each scale as an i32, whose low bits are those of the argument "scale".
        inverse: The f32 factor that quantizes y.
    """

    bits: Value
    inverse: Value


def compute_dynamic_scale(kernel_args: KernelArgs, max_abs_bits: Value) -> DynamicScale:
    """Return the scales for the largest magnitudes `max_abs_bits`, which are f32 bits as i32."""
    mode = kernel_args.kernel.scaling
    dtype_max = min(MAX_FINITE[kernel_args.operands["y"].dtype], MAX_FINITE[DataType.f32])
    if mode is QuantMode.dynamic_fp:
        scale = clamp_min(max_abs_bits.view("f32") / dtype_max, F32_MIN_NORMAL)
        return DynamicScale(scale.view("i32"), apply_op("reciprocal", scale))

    is_nonfinite = (max_abs_bits >> F32_MANTISSA_BITS).equals(_F32_NONFINITE_EXPONENT)
    dtype_max_exponent = int(math.log2(MAX_FINITE[kernel_args.operands["y"].dtype]))
    if mode is QuantMode.dynamic_mx_ceil:
        # This carries into the exponent if the mantissa exceeds that of `dtype_max`.
        dtype_max_mantissa = int((2 * math.frexp(dtype_max)[0] - 1) * 2**F32_MANTISSA_BITS)
        max_abs_bits = max_abs_bits + (_F32_MANTISSA_MASK - dtype_max_mantissa)
    exponent = apply_op("max", (max_abs_bits >> F32_MANTISSA_BITS) - dtype_max_exponent, 0)
    inverse = ((2 * F32_EXPONENT_BIAS - exponent) << F32_MANTISSA_BITS).view("f32")
    return DynamicScale(
        where(is_nonfinite, E8M0_NAN, exponent), where(is_nonfinite, math.nan, inverse)
    )


def to_stored_scale(kernel_args: KernelArgs, bits: Value) -> Value:
    """Convert `DynamicScale.bits` to the storage type of the argument "scale"."""
    is_e8m0 = kernel_args.operands["scale"].dtype is DataType.e8m0
    return bits.convert("truncate", "b8") if is_e8m0 else bits.view("f32")
