"""Conversions between stored data types and compute types.

A conversion is one instruction where the target has it, and integer bit manipulation elsewhere.
"""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.keys import DataType

from .values import (
    OptionalConversionOp,
    ScalarType,
    Value,
    apply_op,
    clamp,
    clamp_max,
    get_emitter,
    is_nan,
    where,
)

F32_MANTISSA_BITS = 23
F32_EXPONENT_BIAS = 127
F32_MIN_NORMAL = 2.0**-126
# Adding one of these rounds a float to the nearest integer, and leaves that in the low bits.
F32_ROUNDING_BIAS = 1.5 * 2.0**23
F64_ROUNDING_BIAS = 1.5 * 2.0**52
E8M0_NAN = 0xFF
_F32_INF_BITS = 0x7F800000
_F32_NAN_BITS = 0x7FC00000
_BF16_NAN_BITS = 0x7FC0
_E8M0_MIN_AS_F32_BITS = 0x400000  # 2**-127, which is subnormal in f32

MAX_FINITE = {
    DataType.f64: 1.7976931348623157e308,
    DataType.f32: 3.4028234663852886e38,
    DataType.bf16: 3.3895313892515355e38,
    DataType.f16: 65504.0,
    DataType.f8_e4m3: 448.0,
    DataType.f8_e5m2: 57344.0,
    DataType.s8: 127.0,
    DataType.u8: 255.0,
}
INTEGER_RANGES = {DataType.s8: (-128.0, 127.0), DataType.u8: (0.0, 255.0)}
_DECODE_OPS: dict[DataType, OptionalConversionOp] = {
    DataType.f16: "from_f16",
    DataType.bf16: "from_bf16",
}
_ENCODE_OPS: dict[DataType, OptionalConversionOp] = {
    DataType.f16: "to_f16",
    DataType.bf16: "to_bf16",
    DataType.f8_e4m3: "to_f8_e4m3",
    DataType.f8_e5m2: "to_f8_e5m2",
    DataType.s8: "to_s8",
    DataType.u8: "to_u8",
}


class MinifloatFormat(NamedTuple):
    """The encoding of a floating-point type with fewer exponent bits than f32."""

    mantissa_bits: int
    exponent_bias: int
    min_nan_bits: int  # without the sign bit


MINIFLOAT_FORMATS = {
    DataType.f16: MinifloatFormat(10, 15, 0x7C01),
    DataType.f8_e5m2: MinifloatFormat(2, 15, 0x7D),
    DataType.f8_e4m3: MinifloatFormat(3, 7, 0x7F),
}


def get_storage_type(dtype: DataType) -> ScalarType:
    """Return the scalar type that holds the raw bits of one element of `dtype`."""
    types_by_width: dict[int, ScalarType] = {64: "f64", 32: "f32", 16: "b16", 8: "b8"}
    integer_types: dict[DataType, ScalarType] = {DataType.s32: "i32", DataType.s64: "i64"}
    return integer_types.get(dtype) or types_by_width[dtype.bits]


def decode_value(raw_bits: Value, dtype: DataType, scalar_type: ScalarType) -> Value:
    """Convert `raw_bits`, which are elements of `dtype`, to `scalar_type`."""
    if dtype.bits >= 32:
        return raw_bits.to(scalar_type)
    if (op := _DECODE_OPS.get(dtype)) and get_emitter().supports_op(op):
        return raw_bits.convert(op, "f32").to(scalar_type)
    if dtype is DataType.s8:
        return raw_bits.convert("extend_signed", "i32").to(scalar_type)
    bits = raw_bits.convert("extend", "i32")
    if dtype is DataType.bf16:
        return (bits << 16).view("f32").to(scalar_type)
    if dtype is DataType.e8m0:
        f32_bits = where(
            bits.equals(0),
            _E8M0_MIN_AS_F32_BITS,
            where(bits.equals(E8M0_NAN), _F32_NAN_BITS, bits << F32_MANTISSA_BITS),
        )
        return f32_bits.view("f32").to(scalar_type)
    if dtype in MINIFLOAT_FORMATS:
        return _decode_minifloat(bits, dtype).to(scalar_type)
    return bits.to(scalar_type)


def _has_encode_instruction(value: Value, dtype: DataType) -> bool:
    op = _ENCODE_OPS.get(dtype)
    return op is not None and value.scalar_type == "f32" and get_emitter().supports_op(op)


def clear_integer_nan(value: Value, dtype: DataType) -> Value:
    """Prepare `value` for `encode_value`, so that an integer `dtype` stores NaN as 0."""
    if dtype not in INTEGER_RANGES or _has_encode_instruction(value, dtype):
        return value
    return where(is_nan(value), 0, value)


def encode_value(value: Value, dtype: DataType) -> Value:
    """Return the raw bits of `value` in `dtype`, rounded to nearest with ties to even.

    8-bit types saturate. For an integer `dtype`, a `value` that may be NaN must come from
    `clear_integer_nan`.
    """
    storage_type = get_storage_type(dtype)
    if dtype.bits >= 32:
        return value.to(storage_type)
    if dtype in INTEGER_RANGES and not _has_encode_instruction(value, dtype):
        value = clamp(value, *INTEGER_RANGES[dtype])
        if value.scalar_type == "f64":
            bits = (value + F64_ROUNDING_BIAS).view("i64").to("i32")
        else:
            bits = (value + F32_ROUNDING_BIAS).view("i32")
        return bits.convert("truncate", storage_type)
    value = value.to("f32")
    if _has_encode_instruction(value, dtype):
        return value.convert(_ENCODE_OPS[dtype], storage_type)
    if dtype is DataType.bf16:
        bits = where(is_nan(value), _BF16_NAN_BITS, _shift_right_rounding(value.view("i32"), 16))
    else:
        bits = _encode_minifloat(value, dtype)
    return bits.convert("truncate", storage_type)


def _shift_right_rounding(bits: Value, shift: int) -> Value:
    """Return `bits / 2**shift`, rounded to nearest with ties to even."""
    return (bits + ((bits >> shift) & 1) + ((1 << (shift - 1)) - 1)) >> shift


def _encode_minifloat(value: Value, dtype: DataType) -> Value:
    """Convert the f32 `value` to `dtype`, in the low bits of an i32. The rest is arbitrary."""
    mantissa_bits, exponent_bias, _ = MINIFLOAT_FORMATS[dtype]
    sign_bit = 1 << (dtype.bits - 1)
    # f16 overflows to infinity, which has the encoding that 2**16 would have.
    magnitude = clamp_max(abs(value), 65536.0 if dtype is DataType.f16 else MAX_FINITE[dtype])
    # Adding a power of two whose ulp is that of the result rounds, subnormals included. The low
    # bits of the sum then count ulps from 0, to which the exponent field adds the binades below.
    dropped_bits = F32_MANTISSA_BITS - mantissa_bits
    min_exponent = F32_EXPONENT_BIAS + 1 - exponent_bias
    exponent_bits = apply_op(
        "max", magnitude.view("i32") & _F32_INF_BITS, min_exponent << F32_MANTISSA_BITS
    )
    rounding_bias = (exponent_bits + (dropped_bits << F32_MANTISSA_BITS)).view("f32")
    ulp_count = (magnitude + rounding_bias).view("i32")
    magnitude_bits = ulp_count + ((exponent_bits >> dropped_bits) - (min_exponent << mantissa_bits))
    sign = (value.view("i32") >> (32 - dtype.bits)) & sign_bit
    return where(is_nan(value), sign_bit - 1, magnitude_bits) | sign


def _decode_minifloat(bits: Value, dtype: DataType) -> Value:
    """Convert the element of `dtype` in the low bits of the i32 `bits` to f32."""
    mantissa_bits, exponent_bias, min_nan_bits = MINIFLOAT_FORMATS[dtype]
    sign_bit = 1 << (dtype.bits - 1)
    magnitude_bits = bits & (sign_bit - 1)
    bias_difference = (F32_EXPONENT_BIAS - exponent_bias) << F32_MANTISSA_BITS
    normal_bits = (magnitude_bits << (F32_MANTISSA_BITS - mantissa_bits)) + bias_difference
    subnormal_ulp = 2.0 ** (1 - exponent_bias - mantissa_bits)
    subnormal_bits = (magnitude_bits.to("f32") * subnormal_ulp).view("i32")
    f32_bits = where(magnitude_bits < (1 << mantissa_bits), subnormal_bits, normal_bits)
    if dtype is not DataType.f8_e4m3:  # e4m3 has no infinity
        f32_bits = where(magnitude_bits.equals(min_nan_bits - 1), _F32_INF_BITS, f32_bits)
    f32_bits = where(magnitude_bits >= min_nan_bits, _F32_NAN_BITS, f32_bits)
    return (f32_bits | ((bits & sign_bit) << (32 - dtype.bits))).view("f32")
