"""The cache keys of compiled kernels: every input that determines their machine code."""

from collections.abc import Mapping
from enum import StrEnum
from math import gcd

from primkey.serial import added, named_enum, record

from .dtypes import DataType
from .hardware import CpuTarget, CpuVariant, GpuTarget, GpuVariant
from .post_ops import BinaryAlg, Cast, Eltwise, PRelu, Sum
from .quant import MX_BLOCK_SIZE, QuantMode


@named_enum("primkey.Pattern")
class Pattern(StrEnum):
    """The memory access pattern: the meaning of a kernel's indices (i, j, k). k has stride 1."""

    layer = "layer"  # (sample, row, column): layer and RMS norm, with one weight per column
    rows = "rows"  # (sample, channel, spatial): channels-first, such as NCHW
    columns = "columns"  # (sample, spatial, channel): channels-last, such as NHWC
    strided = "strided"  # (sample, channel, spatial): layer and RMS norm across the channels


@named_enum("primkey.Access")
class Access(StrEnum):
    """How a kernel addresses an operand, in terms of the indices of its `Pattern`."""

    contiguous = "contiguous"  # strided in i and j, stride 1 in k
    broadcast = "broadcast"  # strided in i and j, stride 0 in k
    indexed = "indexed"  # a contiguous vector with one element per channel or reduction group
    number = "number"  # a scalar that is passed by value
    rotary = "rotary"  # strided in i and j, then the table that a `Rotation` describes


@record("primkey.Operand")
class Operand:
    """One argument of a kernel. `role` is the argument name, such as "x", "weight" or "dy"."""

    role: str
    dtype: DataType
    access: Access


@record("primkey.ChainedBinary")
class ChainedBinary:
    """A `Binary` that has `operand_ops`, without its tensors."""

    alg: BinaryAlg
    operand_ops: tuple[Eltwise | Cast, ...]


@record("primkey.Rotation")
class Rotation:
    """A `Rope` without its tables. A *head* is one extent of the last axis of x.

    `ops.rope` sets the first two fields. Lowering derives the others from the problem.

    Attributes:
        width: The number of rotated columns in each head.
        head_size: The number of columns of a head.
        head_count: The number of heads in a normalized row.
        has_table_per_head: Whether a row's tables have `width` values for each of those heads.
        is_paired: Whether one thread stores both columns of a pair, after it has read them.
    """

    interleaved: bool
    product_dtype: DataType | None = None
    width: int = 0
    head_size: int = 0
    head_count: int = 1
    has_table_per_head: bool = False
    is_paired: bool = True

    @property
    def partner_distance(self) -> int:
        """The number of columns from the first of a pair to the second."""
        return 1 if self.interleaved else self.width // 2

    @property
    def granularity(self) -> int:
        """The size of the aligned column ranges that no head, rotation or half of one splits."""
        return gcd(self.width if self.interleaved else self.partner_distance, self.head_size)


KernelOp = Eltwise | Sum | PRelu | BinaryAlg | ChainedBinary | Cast | Rotation
"""A pre-op or post-op without the shapes and dtypes of its operands."""


def get_op_name(op: KernelOp) -> str:
    """Return the name of `op` in labels and error messages, such as "relu" or "mul"."""
    if isinstance(op, Eltwise | ChainedBinary):
        return op.alg.value
    if isinstance(op, BinaryAlg):
        return op.value
    return "rope" if isinstance(op, Rotation) else type(op).__name__.lower()


@record("primkey.NormKernel")
class NormKernel:
    """The device-independent specification of a normalization kernel.

    Sizes, strides and eps are launch arguments, so they are not part of it.

    Attributes:
        centered: Whether the mean is subtracted. It is false only for RMS norm.
        given_stats: Whether the mean and variance are inputs, like oneDNN's `use_global_stats`.
        arithmetic: The data type that the kernel computes in.
        scaling: The quantization mode of the output scale.
        summed: The names of the operands whose gradients are reduced per channel or column.
        group_summed: The same for those that are reduced over each row of a layer or RMS norm.
        scale_block_size: The elements that share a `dynamic_fp` scale, or 0 for a whole row.
        has_outer_index: Whether operands have a third stride, for the quotient of i and a divisor.
        clamp_eps: Whether eps is a lower bound of the variance, and not added to it.
    """

    pattern: Pattern
    backward: bool
    centered: bool
    given_stats: bool
    arithmetic: DataType
    operands: tuple[Operand, ...]
    post_ops: tuple[KernelOp, ...] = ()
    scaling: QuantMode = QuantMode.static_sazp
    summed: tuple[str, ...] = ()
    pre_ops: tuple[KernelOp, ...] = added(())
    weight_offset: float = added(0.0)
    scale_block_size: int = added(0)
    group_summed: tuple[str, ...] = added(())
    has_outer_index: bool = added(False)
    clamp_eps: bool = added(False)

    @property
    def rotations(self) -> dict[int, Rotation]:
        """The rope post-ops, by their index in `post_ops`."""
        return {index: op for index, op in enumerate(self.post_ops) if isinstance(op, Rotation)}

    @property
    def paired_rotation(self) -> Rotation | None:
        """The rope post-op that `is_paired`, if there is one."""
        return next((op for op in self.rotations.values() if op.is_paired), None)

    @property
    def columns_per_scale(self) -> int:
        """The adjacent elements that share a computed scale, or 0 without block scales."""
        is_mx = self.scaling in (QuantMode.dynamic_mx, QuantMode.dynamic_mx_ceil)
        return MX_BLOCK_SIZE if is_mx else self.scale_block_size

    @property
    def is_channels_last(self) -> bool:
        """Whether the contiguous index is the channel, as in NHWC."""
        return self.pattern is Pattern.columns

    @property
    def is_row_norm(self) -> bool:
        """Whether this is a layer or RMS norm, whose weights vary within a reduction group."""
        return self.pattern in (Pattern.layer, Pattern.strided)

    @property
    def has_weight_grads(self) -> bool:
        """Whether the kernel outputs any gradient that is reduced per channel or column."""
        return bool(self.summed)

    @property
    def saves_coefficients(self) -> bool:
        """Whether it saves each channel's coefficients of dx for an `OperandReducer`."""
        return any(operand.role == "dx_coefficients" for operand in self.operands)

    @property
    def reduced_grads(self) -> tuple[str, ...]:
        """The names of all gradients that the kernel reduces per channel or column.

        Beyond `summed`, the channel patterns always reduce those of weight and bias, for dx.
        """
        if self.is_row_norm or not self.backward:
            return self.summed
        return tuple(dict.fromkeys(("weight", "bias", *self.summed)))

    @property
    def label(self) -> str:
        """A short description for cache listings."""
        dtype_names = {operand.role: operand.dtype.name for operand in self.operands}
        rms_name = "strided_rms" if self.pattern is Pattern.strided else "rms"
        name = self.pattern.name if self.centered else rms_name
        direction = "backward" if self.backward else "forward"
        dtypes = ">".join(
            dict.fromkeys(dtype_names[role] for role in ("x", "y", "dy") if role in dtype_names)
        )
        fusions = [
            *(f"pre:{get_op_name(op)}" for op in self.pre_ops),
            *["residual"] * ("residual" in dtype_names),
            *map(get_op_name, self.post_ops),
        ]
        return " ".join([name, direction, dtypes, *(f"+{fusion}" for fusion in fusions)])


@record("primkey.OperandReducer")
class OperandReducer:
    """The kernel that sums the gradients of broadcast operands of one shape, along any axes.

    Attributes:
        norm: The backward pass whose terms it recomputes, with the arguments of this kernel.
        arg_names: The operands whose gradients it sums.
        sums_segment: Whether they are broadcast along the innermost axis in memory.
        result_loop_count: The number of other nested loops along which they vary.
        term_loop_count: The number of those along which they are broadcast.
    """

    norm: NormKernel
    arg_names: tuple[str, ...]
    sums_segment: bool
    result_loop_count: int
    term_loop_count: int

    @property
    def label(self) -> str:
        """A short description for cache listings."""
        return f"operand gradients of {self.norm.label}"


@record("primkey.ThreadRuntime")
class ThreadRuntime:
    """The compiled scheduler that distributes the tasks of a CPU kernel over threads."""

    @property
    def label(self) -> str:
        """A short description for cache listings."""
        return "thread runtime"


@record("primkey.HostInterpreter")
class HostInterpreter:
    """The CPU code that checks a call's arguments, allocates its results and launches kernels."""

    @property
    def label(self) -> str:
        """A short description for cache listings."""
        return "host interpreter"


@record("primkey.Transposer")
class Transposer:
    """The kernel that copies a transposed view whose elements have `item_bytes` bytes."""

    item_bytes: int

    @property
    def label(self) -> str:
        """A short description for cache listings."""
        return f"transpose {8 * self.item_bytes}-bit"


@record("primkey.KernelKey")
class KernelKey:
    """The cache key of one kernel: exactly the inputs that change its machine code.

    `toolchain` maps compilers and their settings to versions and values. `sources` is a digest of
    the kernel's Python source files.
    """

    kernel: NormKernel | OperandReducer | ThreadRuntime | Transposer | HostInterpreter
    config: CpuVariant | GpuVariant | None
    target: CpuTarget | GpuTarget
    toolchain: Mapping[str, str]
    sources: str

    @property
    def label(self) -> str:
        """A short description for cache listings."""
        return self.kernel.label
