"""Quantization attributes. Scale and zero-point values are run-time inputs, not in the key."""

from collections.abc import Mapping
from enum import StrEnum

from primkey.serial import FrozenMap, named_enum, record

from .dtypes import INT8, WIDE_FLOATS, DataType
from .errors import INT64_MAX, check_choice, check_range

MX_BLOCK_SIZE = 32
"""The number of consecutive elements that share one scale in the microscaling (MX) formats."""

FP_BLOCK_SIZES = (64, 128)
"""The numbers of consecutive elements that can share one computed float32 scale."""


@named_enum("primkey.Arg")
class Arg(StrEnum):
    """A primitive argument that attributes can refer to, in the order of oneDNN's argument ids."""

    src0 = "src0"
    src1 = "src1"
    src2 = "src2"
    dst = "dst"
    weights0 = "weights0"
    weights1 = "weights1"
    weights2 = "weights2"
    diff_src = "diff_src"
    diff_weights = "diff_weights"
    msrc0 = "msrc0"
    msrc1 = "msrc1"
    msrc2 = "msrc2"
    msrc3 = "msrc3"
    msrc4 = "msrc4"
    msrc5 = "msrc5"
    msrc6 = "msrc6"
    msrc7 = "msrc7"
    msrc8 = "msrc8"
    msrc9 = "msrc9"
    msrc10 = "msrc10"
    msrc11 = "msrc11"
    msrc12 = "msrc12"
    msrc13 = "msrc13"
    msrc14 = "msrc14"
    msrc15 = "msrc15"
    dw_dst = "dw_dst"
    dw_weights = "dw_weights"


@named_enum("primkey.QuantMode")
class QuantMode(StrEnum):
    """Whether the caller supplies the quantization parameters, or the primitive computes them."""

    static_sazp = "static_sazp"  # the caller supplies the scales and zero points
    dynamic_mx = "dynamic_mx"  # a power-of-two scale is computed per MX block
    dynamic_fp = "dynamic_fp"  # a floating-point scale is computed from the absolute maximum
    dynamic_mx_ceil = "dynamic_mx_ceil"  # as `dynamic_mx`, but rounded up so that nothing saturates


_STATIC = QuantMode.static_sazp
_SCALE_ARGS = [arg for arg in Arg if not arg.startswith("diff_")]
_SCALE_TYPES = (*WIDE_FLOATS, DataType.e8m0, DataType.f8_e4m3)
_ZERO_POINT_ARGS = (Arg.src0, Arg.src2, Arg.dst, Arg.weights0, Arg.weights1, Arg.weights2)
_ZERO_POINT_TYPES = (DataType.s32, *INT8, DataType.s4, DataType.u4)


@record("primkey.QuantEntry")
class QuantEntry:
    """The granularity and data type of one argument's scales, zero points or reductions.

    Bit d of `mask` means one value per index of dimension d. `groups` are block sizes in the last
    two dimensions.
    """

    mask: int
    dtype: DataType
    groups: tuple[int, ...] = ()
    host_scalar: bool = False
    mode: QuantMode = QuantMode.static_sazp

    def __post_init__(self) -> None:
        check_range("QuantEntry.mask", self.mask)
        if self.groups:
            if len(self.groups) != 2:
                raise ValueError(f"groups must be two sizes or empty, got {self.groups}")
            for size in self.groups:
                check_range("a group size in QuantEntry.groups", size, 1, INT64_MAX)
            if not self.mask:
                raise ValueError("groups need a mask above 0, got 0")
        if self.host_scalar and self.mask:
            raise ValueError(f"host_scalar=True needs mask 0, got {self.mask}")
        if self.host_scalar and self.mode is not _STATIC:
            raise ValueError(f"host_scalar=True needs mode {_STATIC}, got {self.mode}")


class _QuantEntryMap:
    """The base class of the maps from `Arg` to `QuantEntry`. An empty map is falsy."""

    entries: Mapping[Arg, QuantEntry]

    def get(self, arg: Arg) -> QuantEntry | None:
        """Return the entry for `arg`, or None."""
        return self.entries.get(arg)

    def __bool__(self) -> bool:
        return bool(self.entries)


@record("primkey.Scales")
class Scales(_QuantEntryMap):
    """The scale settings of a primitive, by argument."""

    entries: Mapping[Arg, QuantEntry] = FrozenMap()

    def __post_init__(self) -> None:
        for arg, entry in self.entries.items():
            if arg not in _SCALE_ARGS:
                raise ValueError(f"{arg} cannot have a scale")
            check_choice("the dtype of a scale", entry.dtype, _SCALE_TYPES)
            if not entry.mask and entry.dtype.bits == 8:
                raise ValueError(f"{entry.dtype} scales need a mask above 0")


@record("primkey.ZeroPoints")
class ZeroPoints(_QuantEntryMap):
    """The zero-point settings of a primitive, by argument."""

    entries: Mapping[Arg, QuantEntry] = FrozenMap()

    def __post_init__(self) -> None:
        for arg, entry in self.entries.items():
            check_choice("an argument with a zero point", arg, _ZERO_POINT_ARGS)
            check_choice("the dtype of a zero point", entry.dtype, _ZERO_POINT_TYPES)
            check_choice("the mode of a zero point", entry.mode, (_STATIC,))
            if not entry.mask and entry.dtype.bits == 4:
                raise ValueError(f"{entry.dtype} zero points need a mask above 0")
            if arg in (Arg.dst, Arg.src2):
                check_choice(f"the dtype of the {arg} zero point", entry.dtype, (DataType.s32,))
                if entry.groups:
                    raise ValueError(f"the {arg} zero point cannot have groups")


@record("primkey.PrecomputedReductions")
class PrecomputedReductions(_QuantEntryMap):
    """Per-group sums of an argument, which a matmul with weight zero points takes as input."""

    entries: Mapping[Arg, QuantEntry] = FrozenMap()

    def __post_init__(self) -> None:
        for arg, entry in self.entries.items():
            check_choice("an argument with precomputed reductions", arg, (Arg.src0,))
            check_choice("the dtype of precomputed reductions", entry.dtype, (DataType.s32,))
            check_choice("the mode of precomputed reductions", entry.mode, (_STATIC,))
            if entry.host_scalar:
                raise ValueError("precomputed reductions cannot be a host scalar")
