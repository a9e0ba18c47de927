"""Post-ops: operations fused into a primitive's epilogue, before its output is stored."""

from collections.abc import Iterator
from enum import StrEnum

from primkey.serial import added, named_enum, record

from .dtypes import FP8, INT8, WIDE_FLOATS, DataType
from .errors import INT32_MAX, INT64_MAX, ShapeError, check_choice, check_range
from .tensor import TensorDesc

MAX_POST_OPS = 32
"""The maximum number of post-ops of one primitive, as in oneDNN."""


@named_enum("primkey.EltwiseAlg")
class EltwiseAlg(StrEnum):
    """oneDNN's elementwise (unary) algorithms."""

    relu = "relu"
    tanh = "tanh"
    elu = "elu"
    square = "square"
    abs = "abs"
    sqrt = "sqrt"
    linear = "linear"
    soft_relu = "soft_relu"
    hardsigmoid = "hardsigmoid"
    logistic = "logistic"
    exp = "exp"
    gelu_tanh = "gelu_tanh"
    swish = "swish"
    log = "log"
    clip = "clip"
    clip_v2 = "clip_v2"
    pow = "pow"
    gelu_erf = "gelu_erf"
    round = "round"
    mish = "mish"
    hardswish = "hardswish"
    relu_use_dst_for_bwd = "relu_use_dst_for_bwd"
    tanh_use_dst_for_bwd = "tanh_use_dst_for_bwd"
    elu_use_dst_for_bwd = "elu_use_dst_for_bwd"
    sqrt_use_dst_for_bwd = "sqrt_use_dst_for_bwd"
    logistic_use_dst_for_bwd = "logistic_use_dst_for_bwd"
    exp_use_dst_for_bwd = "exp_use_dst_for_bwd"
    clip_v2_use_dst_for_bwd = "clip_v2_use_dst_for_bwd"

    @property
    def base(self) -> "EltwiseAlg":
        """The algorithm with the same forward pass, without the `_use_dst_for_bwd` suffix."""
        return EltwiseAlg(self.removesuffix("_use_dst_for_bwd"))


@named_enum("primkey.BinaryAlg")
class BinaryAlg(StrEnum):
    """oneDNN's binary algorithms, which combine the output with a second tensor."""

    add = "add"
    mul = "mul"
    max = "max"
    min = "min"
    div = "div"
    sub = "sub"
    ge = "ge"
    gt = "gt"
    le = "le"
    lt = "lt"
    eq = "eq"
    ne = "ne"
    select = "select"


NONDIFFERENTIABLE_ALGS = frozenset(
    {
        EltwiseAlg.round,
        *(BinaryAlg.ge, BinaryAlg.gt, BinaryAlg.le, BinaryAlg.lt, BinaryAlg.eq, BinaryAlg.ne),
    }
)
"""The algorithms that have no backward pass."""

_CLIP_ALGS = {EltwiseAlg.clip, EltwiseAlg.clip_v2, EltwiseAlg.clip_v2_use_dst_for_bwd}
_NONNEGATIVE_ALPHA_ALGS = {EltwiseAlg.relu_use_dst_for_bwd, EltwiseAlg.elu_use_dst_for_bwd}
_SELECT = BinaryAlg.select


@record("primkey.Eltwise")
class Eltwise:
    """The post-op `x = scale * alg(x, alpha, beta)`. SiLU is `swish` with `alpha` 1."""

    alg: EltwiseAlg
    alpha: float = 0.0
    beta: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.alg in _CLIP_ALGS and not self.alpha <= self.beta:
            raise ValueError(
                f"{self.alg} needs alpha <= beta, got alpha={self.alpha}, beta={self.beta}"
            )
        if self.alg in _NONNEGATIVE_ALPHA_ALGS and not self.alpha >= 0:
            raise ValueError(f"{self.alg} needs alpha >= 0, got {self.alpha}")


@record("primkey.Cast")
class Cast:
    """The post-op that rounds x to `dtype`, as a store would. Its gradient is the identity."""

    dtype: DataType

    def __post_init__(self) -> None:
        check_choice("the dtype of cast", self.dtype, (*WIDE_FLOATS, *FP8))


@record("primkey.Binary")
class Binary:
    """The post-op `x = alg(x, src1)`. For `select`, it is `x = where(cond, x, src1)`.

    `operand_ops` apply to src1 first, in order.
    """

    alg: BinaryAlg
    src1: TensorDesc
    cond: TensorDesc | None = None
    operand_ops: tuple[Eltwise | Cast, ...] = added(())

    def __post_init__(self) -> None:
        if (count := len(self.operand_ops)) > MAX_POST_OPS:
            raise ValueError(f"at most {MAX_POST_OPS} operand_ops are allowed, got {count}")
        if (self.alg is _SELECT) != (self.cond is not None):
            problem = "takes no condition, got" if self.cond else "needs a condition, got no"
            raise ValueError(f"{self.alg} {problem} cond")


@record("primkey.Sum")
class Sum:
    """The post-op `x += scale * (dst - zero_point)`, on the previous contents of dst.

    If `dtype` is given, dst is read as that type.
    """

    scale: float = 1.0
    zero_point: int = 0
    dtype: DataType | None = None

    def __post_init__(self) -> None:
        check_range("Sum.zero_point", self.zero_point, -INT32_MAX - 1)
        if self.zero_point and self.dtype:
            check_choice("Sum.dtype with a zero point", self.dtype, INT8)


@record("primkey.PRelu")
class PRelu:
    """The post-op `x = where(x < 0, weight * x, x)`.

    The weights are contiguous and row-major over the dimensions whose bits are set in `mask`.
    """

    mask: int
    dtype: DataType = DataType.f32

    def __post_init__(self) -> None:
        check_range("PRelu.mask", self.mask)
        if not self.dtype.is_float:
            raise ValueError(f"PRelu.dtype must be a floating-point type, got {self.dtype}")


@record("primkey.Rope")
class Rope:
    """The rotary position embedding `x = x * cos + rotate(x) * sin`, along the last axis.

    The tables have one value for each of the first `width` columns, and the other columns pass
    through. `rotate` maps each pair (a, b) to (-b, a). A pair is two adjacent columns if
    `interleaved`, and otherwise two that are `width / 2` apart. With a `product_dtype`, both
    products are rounded to it before they are added.
    """

    cos: TensorDesc
    sin: TensorDesc
    interleaved: bool = False
    product_dtype: DataType | None = None

    def __post_init__(self) -> None:
        check_choice("the dtype of cos", self.cos.dtype, WIDE_FLOATS)
        check_choice("the dtype of sin", self.sin.dtype, WIDE_FLOATS)
        if self.product_dtype:
            check_choice("product_dtype", self.product_dtype, WIDE_FLOATS)
        cos_dims, sin_dims = self.cos.dims, self.sin.dims
        if not cos_dims or cos_dims[-1:] != sin_dims[-1:]:
            raise ShapeError(
                f"cos and sin of rope need the same last axis, got shapes {cos_dims} and {sin_dims}"
            )
        if self.width % 2 or not self.width:
            raise ShapeError(
                f"the rotary width, which is the last axis of cos and sin, must be even and "
                f"positive, got {self.width}"
            )

    @property
    def width(self) -> int:
        """The number of rotated columns."""
        return self.cos.dims[-1]


@record("primkey.Depthwise")
class Depthwise:
    """A depthwise convolution fused after a 1x1 convolution. No primkey kernel runs it."""

    kernel: int
    stride: int
    padding: int
    weights_dtype: DataType = DataType.f32
    bias_dtype: DataType | None = None
    dst_dtype: DataType = DataType.f32

    def __post_init__(self) -> None:
        check_range("Depthwise.kernel", self.kernel, 1, INT64_MAX)
        check_range("Depthwise.stride", self.stride, 1, INT64_MAX)
        check_range("Depthwise.padding", self.padding, 0, self.kernel - 1)


PostOp = Eltwise | Binary | Sum | PRelu | Depthwise | Cast | Rope


@record("primkey.PostOps")
class PostOps:
    """The post-ops of a primitive, in execution order. Supports iteration, indexing and `len`."""

    ops: tuple[PostOp, ...] = ()

    def __post_init__(self) -> None:
        if len(self.ops) > MAX_POST_OPS:
            raise ValueError(f"at most {MAX_POST_OPS} post-ops are allowed, got {len(self.ops)}")

    def __iter__(self) -> Iterator[PostOp]:
        return iter(self.ops)

    def __len__(self) -> int:
        return len(self.ops)

    def __getitem__(self, index: int) -> PostOp:
        return self.ops[index]
