"""Primitive attributes: the settings of a primitive besides its operation and tensors."""

from collections.abc import Mapping
from enum import StrEnum

from primkey.serial import FrozenMap, named_enum, record

from .dtypes import DataType
from .errors import check_choice, check_range
from .post_ops import PostOps
from .quant import Arg, PrecomputedReductions, Scales, ZeroPoints
from .tensor import TensorDesc


@named_enum("primkey.FpMathMode")
class FpMathMode(StrEnum):
    """The lower-precision type that f32 arithmetic may implicitly convert to."""

    strict = "strict"
    bf16 = "bf16"
    f16 = "f16"
    tf32 = "tf32"
    any = "any"


@named_enum("primkey.AccumulationMode")
class AccumulationMode(StrEnum):
    """The data type that accumulators may use."""

    strict = "strict"
    relaxed = "relaxed"
    any = "any"
    s32 = "s32"
    f32 = "f32"
    f16 = "f16"


@named_enum("primkey.Scratchpad")
class Scratchpad(StrEnum):
    """Whether the library or the user allocates the scratchpad (temporary memory)."""

    library = "library"
    user = "user"


@named_enum("primkey.RoundingMode")
class RoundingMode(StrEnum):
    """The rounding of an output: the floating-point environment's mode, or stochastic."""

    environment = "environment"
    stochastic = "stochastic"


@record("primkey.Dropout")
class Dropout:
    """Dropout applied to the output. The probability and the seed are run-time inputs."""

    mask: TensorDesc | None = None
    seed_dtype: DataType = DataType.s32
    use_offset: bool = False
    use_host_scalars: bool = False

    def __post_init__(self) -> None:
        check_choice("Dropout.seed_dtype", self.seed_dtype, (DataType.s32, DataType.s64))
        if self.mask:
            check_choice("Dropout.mask.dtype", self.mask.dtype, (DataType.u8,))
            if self.mask.is_host_scalar:
                raise ValueError("Dropout.mask cannot be a host scalar")


@record("primkey.Attributes")
class Attributes:
    """oneDNN's primitive attributes, with its defaults. `rounding` omits default entries."""

    post_ops: PostOps = PostOps()
    scales: Scales = Scales()
    zero_points: ZeroPoints = ZeroPoints()
    deterministic: bool = False
    precomputed_reductions: PrecomputedReductions = PrecomputedReductions()
    fpmath: FpMathMode = FpMathMode.strict
    fpmath_apply_to_int: bool = False
    accumulation: AccumulationMode = AccumulationMode.strict
    scratchpad: Scratchpad = Scratchpad.library
    rounding: Mapping[Arg, RoundingMode] = FrozenMap()
    dropout: Dropout | None = None
    gpu_registers: int = 0
    gpu_use_dpas: bool = False

    def __post_init__(self) -> None:
        if self.gpu_registers:
            check_range("gpu_registers", self.gpu_registers)
        if self.rounding:
            stochastic = {
                arg: mode for arg, mode in self.rounding.items() if mode is RoundingMode.stochastic
            }
            for arg in stochastic:
                check_choice(
                    "an argument with stochastic rounding",
                    arg,
                    (Arg.dst, Arg.diff_src, Arg.diff_weights),
                )
            object.__setattr__(self, "rounding", stochastic)
