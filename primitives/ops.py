"""The operations that `pre_ops=` and `post_ops=` of every norm fuse into its kernel, in order.

Eltwise ops take constants, which are compiled in. Binary ones take an array that broadcasts to x,
or a number, which is passed at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from numbers import Real
from typing import NamedTuple, Protocol

from primkey.serial import serialize

from .arrays import Array, to_data_type
from .keys import BinaryAlg, Cast, Eltwise, EltwiseAlg, PRelu, Rotation, Sum
from .utils.dynamo import mark_dynamo_constant as _mark_dynamo_constant

_ELTWISE_NAMES = [alg.value for alg in EltwiseAlg]
_NUMBER_TYPES = frozenset({int, float})
_PRELU = PRelu(0)  # validation takes the mask and dtype from the operand


class PostOp(NamedTuple):
    """A pre-op or post-op of a call: the shapeless op that kernel keys store, and its operands.

    `token` identifies `op` in the signature cache, and hashes faster than `op` does.
    """

    token: bytes | str
    op: Eltwise | Sum | PRelu | BinaryAlg | Cast | Rotation
    operands: tuple[Array, ...] = ()
    operand_ops: Sequence[PostOp] = ()

    def __repr__(self) -> str:
        return f"PostOp({self.token if isinstance(self.token, str) else self.op!r})"


class _BinaryFunction(Protocol):
    def __call__(self, other: Array | float, *, operand_ops: Sequence[PostOp] = ()) -> PostOp: ...


@_mark_dynamo_constant
def eltwise(alg: str, alpha: float = 0.0, beta: float = 0.0, scale: float = 1.0) -> PostOp:
    """scale * alg(x; alpha, beta), for any of oneDNN's eltwise algorithms by name."""
    if type(alg) is str and _NUMBER_TYPES.issuperset((type(alpha), type(beta), type(scale))):
        # 0.0 equals -0.0, but keys tell them apart, and so does their text.
        return _get_cached_eltwise(alg, alpha, beta, scale, f"{alpha}{beta}{scale}")
    return _make_eltwise(alg, alpha, beta, scale)


@lru_cache(1024)
def _get_cached_eltwise(alg: str, alpha: float, beta: float, scale: float, _text: str) -> PostOp:
    return _make_eltwise(alg, alpha, beta, scale)


def _make_eltwise(alg: str, alpha: float, beta: float, scale: float) -> PostOp:
    if alg not in _ELTWISE_NAMES:
        choices = ", ".join(_ELTWISE_NAMES)
        raise ValueError(f"an eltwise algorithm is one of {choices}; got {alg!r}")
    op = Eltwise(EltwiseAlg(alg), alpha, beta, scale)
    return PostOp(serialize(op), op)


def _define_eltwise(alg: str, docstring: str, alpha: float = 0.0) -> Callable[[], PostOp]:
    """Return the public function of an eltwise post-op that takes no parameter."""
    get_cached = cache(lambda: eltwise(alg, alpha))

    @_mark_dynamo_constant
    def make_post_op() -> PostOp:
        return get_cached()

    make_post_op.__doc__ = docstring
    return make_post_op


def _define_binary(alg: BinaryAlg, docstring: str) -> _BinaryFunction:
    """Return the public function of a binary post-op. `operand_ops` apply to `other` first."""
    name = alg.value

    def make_post_op(other: Array | float, *, operand_ops: Sequence[PostOp] = ()) -> PostOp:
        return PostOp(name, alg, (other,), operand_ops)

    make_post_op.__name__ = name
    make_post_op.__doc__ = docstring
    return make_post_op


silu = _define_eltwise("swish", "x * sigmoid(x)", 1.0)
gelu = gelu_erf = _define_eltwise("gelu_erf", "x times the normal distribution function of x")
gelu_tanh = _define_eltwise("gelu_tanh", "GELU in its tanh form")
tanh = _define_eltwise("tanh", "tanh(x)")
logistic = _define_eltwise("logistic", "1 / (1 + exp(-x))")
mish = _define_eltwise("mish", "x * tanh(log(1 + exp(x)))")
exp = _define_eltwise("exp", "exp(x)")
log = _define_eltwise("log", "The natural logarithm of x")
sqrt = _define_eltwise("sqrt", "The square root of x")
square = _define_eltwise("square", "x * x")
abs = _define_eltwise("abs", "The absolute value of x")
round = _define_eltwise("round", "The nearest integer, ties to even")
_relu = _define_eltwise("relu", "max(x, 0)")


def relu(alpha: float | None = None) -> PostOp:
    """x if x > 0, else alpha * x, or 0 without an alpha."""
    return _relu() if alpha is None else eltwise("relu", alpha)


def elu(alpha: float = 1.0) -> PostOp:
    """x if x > 0, else alpha * (exp(x) - 1)."""
    return eltwise("elu", alpha)


def swish(alpha: float = 1.0) -> PostOp:
    """x * sigmoid(alpha * x)."""
    return eltwise("swish", alpha)


def soft_relu(alpha: float = 1.0) -> PostOp:
    """log(1 + exp(alpha * x)) / alpha."""
    return eltwise("soft_relu", alpha)


def linear(alpha: float, beta: float = 0.0) -> PostOp:
    """alpha * x + beta."""
    return eltwise("linear", alpha, beta)


def clip(alpha: float, beta: float) -> PostOp:
    """x clamped to [alpha, beta]."""
    return eltwise("clip", alpha, beta)


def clip_v2(alpha: float, beta: float) -> PostOp:
    """`clip`, but with no gradient at x == beta."""
    return eltwise("clip_v2", alpha, beta)


def pow(alpha: float, beta: float) -> PostOp:
    """alpha * x ** beta."""
    return eltwise("pow", alpha, beta)


def hardsigmoid(alpha: float = 1 / 6, beta: float = 0.5) -> PostOp:
    """alpha * x + beta clamped to [0, 1]."""
    return eltwise("hardsigmoid", alpha, beta)


def hardswish(alpha: float = 1 / 6, beta: float = 0.5) -> PostOp:
    """x * hardsigmoid(x)."""
    return eltwise("hardswish", alpha, beta)


add = _define_binary(BinaryAlg.add, "x + other")
sub = _define_binary(BinaryAlg.sub, "x - other")
mul = _define_binary(BinaryAlg.mul, "x * other")
div = _define_binary(BinaryAlg.div, "x / other")
max = _define_binary(BinaryAlg.max, "The larger of x and other; NaN if either is")
min = _define_binary(BinaryAlg.min, "The smaller of x and other; NaN if either is")
ge = _define_binary(BinaryAlg.ge, "1 where x >= other, else 0")
gt = _define_binary(BinaryAlg.gt, "1 where x > other, else 0")
le = _define_binary(BinaryAlg.le, "1 where x <= other, else 0")
lt = _define_binary(BinaryAlg.lt, "1 where x < other, else 0")
eq = _define_binary(BinaryAlg.eq, "1 where x == other, else 0")
ne = _define_binary(BinaryAlg.ne, "1 where x != other, else 0")


def select(other: Array | float, cond: Array, *, operand_ops: Sequence[PostOp] = ()) -> PostOp:
    """x where `cond` is nonzero, else `other`."""
    return PostOp("select", BinaryAlg.select, (other, cond), operand_ops)


def prelu(weights: Array | float) -> PostOp:
    """x if x >= 0, else weights * x."""
    if isinstance(weights, Real):
        return relu(float(weights))
    return PostOp("prelu", _PRELU, (weights,))


@cache
def _make_cast(dtype: object) -> PostOp:
    op = Cast(to_data_type(dtype))
    return PostOp(serialize(op), op)


@_mark_dynamo_constant
def cast(dtype: object) -> PostOp:
    """x rounded to the float type `dtype`. The gradient passes through unchanged."""
    return _make_cast(dtype)


@cache
def _make_rotation(interleaved: bool, product_dtype: object) -> PostOp:
    op = Rotation(interleaved, None if product_dtype is None else to_data_type(product_dtype))
    return PostOp(serialize(op), op)


@_mark_dynamo_constant
def _get_rotation(interleaved: bool, product_dtype: object) -> PostOp:
    return _make_rotation(interleaved, product_dtype)


def rope(
    cos: Array, sin: Array, interleaved: bool = False, *, product_dtype: object = None
) -> PostOp:
    """x * cos + rotate(x) * sin, on as many columns of the last axis as the tables have.

    `rotate` maps each pair (a, b) to (-b, a). Pairs are adjacent if `interleaved`, and otherwise
    half of the tables' width apart. `product_dtype` rounds both products before they are added.
    """
    rotation = _get_rotation(interleaved, product_dtype)
    return PostOp(rotation.token, rotation.op, (cos, sin))


@_mark_dynamo_constant
def sum(scale: float = 1.0, zero_point: int = 0) -> PostOp:
    """x + scale * (the previous value of `out` - zero_point). It needs `out=`."""
    op = Sum(scale, zero_point)
    return PostOp(serialize(op), op)
