"""Data types of tensor elements."""

from enum import StrEnum

from primkey.serial import named_enum


@named_enum("primkey.DataType")
class DataType(StrEnum):
    """The data type of a tensor's elements. The names are oneDNN's."""

    f64 = "f64"
    f32 = "f32"
    f16 = "f16"
    bf16 = "bf16"
    s8 = "s8"
    u8 = "u8"
    s32 = "s32"
    s64 = "s64"
    boolean = "boolean"
    f8_e5m2 = "f8_e5m2"
    f8_e4m3 = "f8_e4m3"
    e8m0 = "e8m0"
    s4 = "s4"
    u4 = "u4"
    f4_e2m1 = "f4_e2m1"
    f4_e3m0 = "f4_e3m0"

    @property
    def bits(self) -> int:
        """The size of one element, in bits."""
        return _BIT_WIDTHS[self]

    @property
    def is_float(self) -> bool:
        """Whether this is a floating-point type."""
        return self[0] in "fe" or self is DataType.bf16


_BIT_WIDTHS = {
    DataType[name]: bits
    for bits, names in {
        64: "f64 s64",
        32: "f32 s32",
        16: "f16 bf16",
        8: "s8 u8 boolean f8_e5m2 f8_e4m3 e8m0",
        4: "s4 u4 f4_e2m1 f4_e3m0",
    }.items()
    for name in names.split()
}

# The floating-point types of 16 bits or more.
WIDE_FLOATS = (DataType.f32, DataType.bf16, DataType.f16, DataType.f64)
FP8 = (DataType.f8_e4m3, DataType.f8_e5m2)
INT8 = (DataType.s8, DataType.u8)
