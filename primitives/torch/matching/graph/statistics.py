"""Parses the scale of a spelled-out norm: a power of a mean square or of a variance."""

from __future__ import annotations

from math import prod
from operator import getitem
from typing import Any, NamedTuple

from torch.fx import Node

from primkey.primitives.torch.matching.errors import UnmatchedError

from .nodes import (
    HALF_DTYPES,
    Shape,
    Size,
    bind_arguments,
    get_dtype,
    get_input,
    get_op_name,
    get_shape,
    has_same_values,
    is_copy,
    is_float_tensor,
    is_number,
    is_same_shape,
    pad_shape,
    strip_exact_copies,
)
from .pointwise import parse_binary
from .views import list_non_unit_axes, parse_view

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}
_NORM_ORDER_NAMES = {"linalg_vector_norm": "ord", "linalg_norm": "ord", "norm": "p"}


class Statistic(NamedTuple):
    """`factor * (m + eps) ** power`, where m is the mean square of `source` over `axes`.

    With `is_variance`, m is the biased variance. With `clamp_eps`, max(m, eps) replaces m + eps.
    """

    source: Node
    axes: tuple[int, ...]
    is_variance: bool = False
    factor: float = 1.0
    power: float = 1.0
    eps: float = 0.0
    clamp_eps: bool = False
    element_count: int | None = None  # of the reduction, if `factor` depends on it
    shape: Shape = ()  # before any `expand`
    unsupported_reason: str | None = None  # why no kernel computes it
    rounding_reason: str | None = None  # why no kernel reproduces its rounding

    def is_aligned(self) -> bool:
        """Return whether each value broadcasts to the elements that it was reduced from."""
        return _is_reduced_shape(self.shape, self.source, self.axes)


def _is_reduced_shape(shape: Shape, source: Node, axes: tuple[int, ...]) -> bool:
    expected = [1 if axis in axes else size for axis, size in enumerate(get_shape(source))]
    return is_same_shape(pad_shape(shape, len(expected)), expected)


def _get_axes(arguments: dict[str, Any], source: Node) -> tuple[int, ...]:
    rank = len(get_shape(source))
    dims = arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return tuple(sorted(dim % rank for dim in dims)) if rank else ()


def _count_elements(source: Node, axes: tuple[int, ...]) -> int | None:
    count: Size = prod([get_shape(source)[axis] for axis in axes])
    return count if isinstance(count, int) else None


def describe_rounding(node: Node) -> str | None:
    """Return why a kernel cannot reproduce the intermediate `node`, if it has a 16-bit dtype."""
    if get_dtype(node) not in HALF_DTYPES:
        return None
    return f"it rounds its statistics to {str(get_dtype(node)).removeprefix('torch.')}"


def _parse_square(node: Node) -> Node | None:
    """Return the node whose square `node` is."""
    name = get_op_name(node)
    if name == "square" or (name == "pow" and is_number(node.args[1]) and node.args[1] == 2):
        return get_input(node) if is_float_tensor(get_input(node)) else None
    pair = parse_binary(node, "mul")
    return pair[0] if pair and has_same_values(*pair) else None


def _strip_unit_reshapes(node: Node) -> Node:
    """Return the node of which `node` only adds or removes axes of size 1, or widens the dtype."""
    node = strip_exact_copies(node)
    while (view := parse_view(node)) and view.permutation is None:
        source_sizes = [view.source_shape[axis] for axis in list_non_unit_axes(view.source_shape)]
        if not is_same_shape(source_sizes, [view.shape[a] for a in list_non_unit_axes(view.shape)]):
            break
        node = strip_exact_copies(get_input(node))
    return node


def parse_mean(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """Return the source and the axes of `node`, if it is a mean that broadcasts to its source."""
    shape = get_shape(node)
    node = _strip_unit_reshapes(node)
    if node.target is getitem and node.args[1] == 1:
        node = get_input(node)
        if get_op_name(node) not in ("var_mean", "std_mean"):
            return None
    elif get_op_name(node) != "mean":
        return None
    source = get_input(node)
    axes = _get_axes(bind_arguments(node), source)
    return (source, axes) if _is_reduced_shape(shape, source, axes) else None


def parse_centered(node: Node, axes: tuple[int, ...]) -> Node | None:
    """Return x if `node` is x - mean(x) over `axes`."""
    node = strip_exact_copies(node)
    pair = parse_binary(node, "sub")
    if not pair or not is_float_tensor(pair[1]) or not (mean := parse_mean(pair[1])):
        return None
    if mean[1] != axes or not has_same_values(pair[0], mean[0]):
        return None
    if reason := describe_rounding(node) or describe_rounding(strip_exact_copies(pair[1])):
        raise UnmatchedError(reason)
    return strip_exact_copies(pair[0])


def _parse_reduction(node: Node) -> Statistic | None:
    if node.target is getitem and node.args[1] == 0:
        node = get_input(node)
    name = get_op_name(node)
    if not name or not node.args or not is_float_tensor(source := get_input(node)):
        return None
    arguments = bind_arguments(node)
    if name in ("mean", "sum"):
        square = strip_exact_copies(source)
        if (base := _parse_square(square)) is None:
            return None
        statistic = Statistic(
            base, _get_axes(arguments, source), rounding_reason=describe_rounding(square)
        )
        if name == "mean":
            return statistic
    elif name in _NORM_ORDER_NAMES and arguments.get(_NORM_ORDER_NAMES[name]) in (2, None):
        statistic = Statistic(source, _get_axes(arguments, source), power=0.5)
        if name == "linalg_norm" and len(statistic.axes) > 1:  # a matrix norm
            return None
    elif name in ("var", "std", "var_mean", "std_mean"):
        power = 0.5 if name.startswith("std") else 1.0
        statistic = Statistic(source, _get_axes(arguments, source), True, power=power)
        given_correction = arguments.get("correction", arguments.get("unbiased"))
        if (correction := 1.0 if given_correction is None else float(given_correction)) == 0:
            return statistic
    else:
        return None
    if (count := _count_elements(source, statistic.axes)) is None:
        return None
    if statistic.is_variance and count <= correction:
        return None
    factor = count / (count - correction) if statistic.is_variance else count
    return statistic._replace(factor=factor**statistic.power, element_count=count)


def _parse_moment_difference(node: Node) -> Statistic | None:
    """Parse the variance mean(x ** 2) - mean(x) ** 2."""
    pair = parse_binary(node, "sub")
    if not pair or not all(map(is_float_tensor, pair)) or not (base := _parse_square(pair[1])):
        return None
    moment, mean = _parse_reduction(pair[0]), parse_mean(base)
    if not (moment and mean) or moment.is_variance or moment.element_count is not None:
        return None
    is_variance = moment.axes == mean[1] and has_same_values(moment.source, mean[0])
    return moment._replace(is_variance=True) if is_variance else None


def _apply_operator(statistic: Statistic, node: Node) -> Statistic | None:
    """Return the statistic that the unary operator `node` computes from `statistic`."""
    name = get_op_name(node)
    factor, power, eps = statistic.factor, statistic.power, statistic.eps
    if is_copy(node):
        return statistic
    if name in _POWERS or (name == "pow" and is_number(node.args[1])):
        exponent: Any = _POWERS.get(name) or node.args[1]
        return statistic._replace(factor=factor**exponent, power=power * exponent)
    if name in ("clamp", "clamp_min"):
        arguments = bind_arguments(node)
        minimum = arguments["min"]
        if not is_number(minimum) or arguments.get("max") is not None or power <= 0:
            return None
        if minimum <= 0:
            return statistic
        if eps:
            return statistic._replace(unsupported_reason="it both adds eps and clamps")
        return statistic._replace(eps=(minimum / factor) ** (1 / power), clamp_eps=True)
    if not (pair := parse_binary(node, "add", "mul", "div")) or not is_number(number := pair[1]):
        return None
    if name != "add":
        scale = number if name == "mul" or not number else 1 / number
        return statistic._replace(factor=factor * scale) if scale > 0 else None
    if number and (power != 1 or statistic.clamp_eps):
        return statistic._replace(unsupported_reason="it adds eps outside the square root")
    return statistic._replace(eps=eps + number / factor) if number >= 0 else None


def parse_statistic(node: object, depth: int = 12) -> Statistic | None:
    """Return the statistic that `node` computes within `depth` operators, if it is one."""
    if not isinstance(node, Node) or not is_float_tensor(node) or not node.args or not depth:
        return None
    if statistic := _parse_reduction(node) or _parse_moment_difference(node):
        statistic = statistic._replace(shape=get_shape(node))
    elif not (statistic := parse_statistic(get_input(node), depth - 1)):
        return None
    elif get_op_name(node) in ("expand", "expand_as"):
        return statistic if statistic.is_aligned() else None
    elif not is_copy(node) and _strip_unit_reshapes(node) is not node:
        is_expanded = not is_same_shape(statistic.shape, get_shape(get_input(node)))
        return None if is_expanded else statistic._replace(shape=get_shape(node))
    elif not (statistic := _apply_operator(statistic, node)):
        return None
    return statistic._replace(rounding_reason=statistic.rounding_reason or describe_rounding(node))
