"""The IR: typed SIMD vectors (`Value`) whose operators emit instructions to an `Emitter`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, get_args

type ScalarType = Literal["f64", "f32", "i64", "i32", "b16", "b8", "bool"]
"""The type of one lane. b16 and b8 are raw bits, which are only loaded, converted and stored."""

type ValueLike = Value | float

type Handle = Any
"""A backend's representation of a value: an llvmlite value, or a list of MLIR registers."""

ComparisonOp = Literal["lt", "le", "eq", "ne"]
type ArithmeticOp = Literal[
    "add", "sub", "mul", "div", "neg", "abs", "fma", "sqrt", "rsqrt", "reciprocal", "rint",
    "clamp_min", "clamp_max",  # for floats; they propagate a NaN first operand
    "min", "max",  # for signed integers
]  # fmt: skip
type BitwiseOp = Literal["and", "or", "xor", "shl", "shr"]
type Float64MathOp = Literal["exp", "expm1", "log", "log1p", "tanh", "erfc"]
type OptionalMathOp = Literal[
    "exp2", "log2",
    "scale",  # x * 2**floor(y), as AVX-512's vscalefps
    "fraction",  # x - floor(x); a backend that supports "scale" also supports this
]  # fmt: skip
type OptionalConversionOp = Literal[
    "from_f16", "from_bf16", "to_f16", "to_bf16", "to_f8_e4m3", "to_f8_e5m2",
    "to_s8", "to_u8",  # from f32; they round to nearest, saturate, and map NaN to 0
]  # fmt: skip
type ConversionOp = (
    Literal[
        "cast",  # preserves the number
        "view",  # preserves the bits
        "extend", "extend_signed", "truncate",  # zero extension, sign extension, low bits
    ]
    | OptionalConversionOp
)  # fmt: skip
type Op = (
    ArithmeticOp
    | BitwiseOp
    | ComparisonOp
    | Float64MathOp
    | OptionalMathOp
    | ConversionOp
    | Literal["select"]
)
"""The name of a lane-wise operation."""

type MemorySpace = Literal[
    "global",  # ordinary memory
    "read_only",  # an input that no thread writes during the kernel (ld.global.nc)
    "non_temporal",  # an input read once, or a 16-byte aligned output that bypasses the caches
    # The CPU treats the remaining spaces as "global".
    "shared",  # the shared memory of a thread block
    "workspace",  # global memory that primkey allocated, and that is therefore aligned
    "global_relaxed",  # global memory that other blocks of this launch write (ld.relaxed.gpu)
    "atomic",  # workspace that a store atomically adds to (red.global.add)
]
"""The address space and cache policy of a load or store."""

SCALAR_TYPE_BYTES: dict[ScalarType, int] = {
    "f64": 8,
    "f32": 4,
    "i64": 8,
    "i32": 4,
    "b16": 2,
    "b8": 1,
}
BITS_TYPE_BY_SIZE: dict[int, ScalarType] = {8: "i64", 4: "i32", 2: "b16", 1: "b8"}
COMPARISONS: frozenset[str] = frozenset(get_args(ComparisonOp))


class Emitter:
    """The interface of a backend. Each method emits instructions and returns the result's handle.

    This base class emits nothing, so running a function on it only infers the result types.
    """

    def emit_constant(self, scalar_type: ScalarType, number: float, /) -> Handle:
        """Emit `number` as a single lane of `scalar_type`."""

    def emit_op(self, op: Op, scalar_type: ScalarType, /, *operands: Value) -> Handle:
        """Apply `op` lane-wise to `operands` of equal lane count, giving `scalar_type`."""

    def emit_select_lanes(self, value: Value, lane_indices: Sequence[int], /) -> Handle:
        """Shuffle `value` into the order `lane_indices`, in which an index may repeat."""

    def emit_build_vector(self, values: Sequence[Value], /) -> Handle:
        """Build one vector from single-lane `values`."""

    def emit_lane_mask(self, valid_lanes: Value, lanes: int, /) -> Handle:
        """Emit `lanes` booleans, of which the first `valid_lanes` are true."""

    def emit_load(
        self,
        address: Value,
        scalar_type: ScalarType,
        lanes: int,
        valid_lanes: Value | None,
        space: MemorySpace,
        /,
    ) -> Handle:
        """Emit the masked load that `load` describes."""

    def emit_store(
        self, address: Value, value: Value, valid_lanes: Value | None, space: MemorySpace, /
    ) -> None:
        """Emit the masked store that `store` describes."""

    def supports_op(self, op: OptionalMathOp | OptionalConversionOp, /) -> bool:
        """Return whether the target has an instruction for `op`. If not, the caller emulates it."""
        return False


_active_emitter: ContextVar[Emitter] = ContextVar("emitter")
get_emitter = _active_emitter.get


@contextmanager
def use_emitter(emitter: Emitter) -> Iterator[None]:
    """Send the instructions of all `Value` operations in the `with` block to `emitter`."""
    token = _active_emitter.set(emitter)
    try:
        yield
    finally:
        _active_emitter.reset(token)


class Value:
    """A run-time vector of `lanes` elements of `scalar_type`.

    Operators broadcast Python numbers and single lanes. They never promote types.
    """

    __slots__ = ("handle", "lanes", "scalar_type")

    def __init__(self, scalar_type: ScalarType, lanes: int, handle: Handle) -> None:
        self.scalar_type = scalar_type
        self.lanes = lanes
        self.handle = handle

    def __bool__(self) -> bool:
        raise TypeError("a run-time Value has no truth value at compile time; use where()")

    def __add__(self, other: ValueLike) -> Value:
        return apply_op("add", self, other)

    def __sub__(self, other: ValueLike) -> Value:
        return apply_op("sub", self, other)

    def __rsub__(self, other: ValueLike) -> Value:
        return apply_op("sub", other, self)

    def __mul__(self, other: ValueLike) -> Value:
        return apply_op("mul", self, other)

    def __truediv__(self, other: ValueLike) -> Value:
        return apply_op("div", self, other)

    def __rtruediv__(self, other: ValueLike) -> Value:
        return apply_op("div", other, self)

    def __and__(self, other: ValueLike) -> Value:
        return apply_op("and", self, other)

    def __or__(self, other: ValueLike) -> Value:
        return apply_op("or", self, other)

    def __xor__(self, other: ValueLike) -> Value:
        return apply_op("xor", self, other)

    def __lshift__(self, other: ValueLike) -> Value:
        return apply_op("shl", self, other)

    def __rshift__(self, other: ValueLike) -> Value:
        """Shift right logically, filling with zeros."""
        return apply_op("shr", self, other)

    def __lt__(self, other: ValueLike) -> Value:
        return apply_op("lt", self, other)

    def __le__(self, other: ValueLike) -> Value:
        return apply_op("le", self, other)

    def __gt__(self, other: ValueLike) -> Value:
        return apply_op("lt", other, self)

    def __ge__(self, other: ValueLike) -> Value:
        return apply_op("le", other, self)

    def __neg__(self) -> Value:
        return apply_op("neg", self)

    def __abs__(self) -> Value:
        return apply_op("abs", self)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: ValueLike) -> Value:
        """Return a mask of the lanes that equal `other`."""
        return apply_op("eq", self, other)

    def not_equals(self, other: ValueLike) -> Value:
        """Return a mask of the lanes that differ from `other`, or where either is NaN."""
        return apply_op("ne", self, other)

    def convert(self, op: ConversionOp, scalar_type: ScalarType) -> Value:
        """Convert each lane to `scalar_type` with the instruction `op`."""
        return Value(scalar_type, self.lanes, get_emitter().emit_op(op, scalar_type, self))

    def to(self, scalar_type: ScalarType) -> Value:
        """Cast to `scalar_type`. A float that is cast to an integer must be integral."""
        return self if scalar_type == self.scalar_type else self.convert("cast", scalar_type)

    def view(self, scalar_type: ScalarType) -> Value:
        """Reinterpret the bits as `scalar_type` (a bitcast)."""
        return self.convert("view", scalar_type)

    def select_lanes(self, lane_indices: Sequence[int]) -> Value:
        """Return a vector of the lanes `lane_indices` (a shuffle). An index may repeat."""
        handle = get_emitter().emit_select_lanes(self, lane_indices)
        return Value(self.scalar_type, len(lane_indices), handle)

    def broadcast_lanes(self, lanes: int) -> Value:
        """Repeat a single lane `lanes` times. A vector of `lanes` lanes is returned unchanged."""
        if self.lanes not in (1, lanes):
            raise TypeError(f"cannot broadcast {self.lanes} lanes; expected 1 or {lanes}")
        return self if self.lanes == lanes else self.select_lanes([0] * lanes)


def make_constant(scalar_type: ScalarType, number: float, lanes: int = 1) -> Value:
    """Return a vector that holds `number` in each of its `lanes` lanes."""
    scalar = Value(scalar_type, 1, get_emitter().emit_constant(scalar_type, number))
    return scalar.broadcast_lanes(lanes)


def _broadcast_operands(operands: Sequence[ValueLike], min_lanes: int = 1) -> list[Value]:
    """Convert `operands` to values of one scalar type and one lane count."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    scalar_types = {value.scalar_type for value in values}
    if len(scalar_types) != 1:
        raise TypeError(f"operands must have one scalar type, got {sorted(scalar_types)}")
    lanes = max(min_lanes, *(value.lanes for value in values))
    return [
        operand.broadcast_lanes(lanes)
        if isinstance(operand, Value)
        else make_constant(values[0].scalar_type, operand, lanes)
        for operand in operands
    ]


def apply_op(op: Op, *operands: ValueLike) -> Value:
    """Apply `op` lane-wise to `operands`, which must have one scalar type."""
    values = _broadcast_operands(operands)
    scalar_type = "bool" if op in COMPARISONS else values[0].scalar_type
    return Value(scalar_type, values[0].lanes, get_emitter().emit_op(op, scalar_type, *values))


def where(condition: Value, if_true: ValueLike, if_false: ValueLike) -> Value:
    """Select each lane from `if_true` or `if_false`, of which at least one must be a `Value`."""
    true_value, false_value = _broadcast_operands((if_true, if_false), condition.lanes)
    mask = condition.broadcast_lanes(true_value.lanes)
    handle = get_emitter().emit_op("select", true_value.scalar_type, mask, true_value, false_value)
    return Value(true_value.scalar_type, true_value.lanes, handle)


def fma(x: ValueLike, y: ValueLike, addend: ValueLike) -> Value:
    """Return `x * y + addend`, rounded once. Backends contract no other multiply and add."""
    return apply_op("fma", x, y, addend)


def clamp_min(value: Value, bound: ValueLike) -> Value:
    """Return `max(value, bound)`. A NaN `value` propagates; `bound` must not be NaN."""
    return apply_op("clamp_min", value, bound)


def clamp_max(value: Value, bound: ValueLike) -> Value:
    """Return `min(value, bound)`. A NaN `value` propagates; `bound` must not be NaN."""
    return apply_op("clamp_max", value, bound)


def clamp(value: Value, low: ValueLike, high: ValueLike) -> Value:
    """Limit `value` to [`low`, `high`]. A NaN `value` propagates."""
    return clamp_max(clamp_min(value, low), high)


def is_nan(value: Value) -> Value:
    """Return a mask of the lanes of `value` that are NaN."""
    return value.not_equals(value)


def build_vector(values: Sequence[Value]) -> Value:
    """Build one vector from single-lane `values`."""
    return Value(values[0].scalar_type, len(values), get_emitter().emit_build_vector(values))


def reduce_lanes(op: Op, value: Value) -> Value:
    """Reduce `value`, whose lane count is a power of two, to one lane in a fixed tree order."""
    while (half := value.lanes // 2) > 0:
        low_half = value.select_lanes(range(half))
        high_half = value.select_lanes(range(half, 2 * half))
        value = apply_op(op, low_half, high_half)
    return value


def mask_lanes(valid_lanes: Value | None, value: Value) -> Value:
    """Zero all but the first `valid_lanes` lanes of `value`. None means that all are valid."""
    if valid_lanes is None:
        return value
    mask = Value("bool", value.lanes, get_emitter().emit_lane_mask(valid_lanes, value.lanes))
    return where(mask, value, 0)


def load(
    address: Value,
    scalar_type: ScalarType,
    lanes: int = 1,
    valid_lanes: Value | None = None,
    space: MemorySpace = "global",
) -> Value:
    """Load `lanes` contiguous elements from the byte `address`.

    Only the first `valid_lanes` (None: all) are accessed. The other lanes are zero.
    """
    handle = get_emitter().emit_load(address, scalar_type, lanes, valid_lanes, space)
    return Value(scalar_type, lanes, handle)


def store(
    address: Value, value: Value, valid_lanes: Value | None = None, space: MemorySpace = "global"
) -> None:
    """Store the first `valid_lanes` (None: all) lanes of `value` at the byte `address`."""
    get_emitter().emit_store(address, value, valid_lanes, space)
