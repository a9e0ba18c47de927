"""Matches the normalization itself: a native operator, or one that is spelled out."""

from __future__ import annotations

from collections.abc import Iterator
from math import isclose
from typing import Any

import torch
from torch.fx import Node

from primkey.primitives.torch.matching.errors import UnmatchedError

from .nodes import (
    HALF_DTYPES,
    Shape,
    bind_arguments,
    get_dtype,
    get_input,
    get_op_name,
    get_shape,
    has_same_values,
    is_float_tensor,
    is_number,
    is_same_shape,
    list_users,
    pad_shape,
    strip_exact_copies,
)
from .plan import NormPlan, Op, Operand, make_cast
from .pointwise import make_binary_op, parse_binary, parse_step
from .statistics import Statistic, describe_rounding, parse_centered, parse_statistic
from .views import View, parse_view

_NATIVE_KINDS = {f"{kind}_norm": kind for kind in ("layer", "rms", "group", "instance", "batch")}


def match_core(node: Node) -> NormPlan | None:
    """Return the plan of the norm whose result `node` is. Its weight and bias are post-ops.

    Raise `UnmatchedError` if `node` resembles a norm that no kernel reproduces.
    """
    name = get_op_name(node)
    if not name or not is_float_tensor(node):
        return None
    if name in _NATIVE_KINDS:
        return _match_native(node, _NATIVE_KINDS[name])
    return _match_frozen_batch_norm(node) or _match_spelled_out(node)


def get_weight_shape(plan: NormPlan) -> tuple[Shape, Shape]:
    """Return the shape of the weight of `plan`, and the shape in which it broadcasts to x."""
    shape, axes = plan.x.shape, plan.axes or (1,)
    broadcast_shape = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    return tuple(shape[axis] for axis in axes), broadcast_shape


def _match_native(node: Node, kind: str) -> NormPlan | None:
    arguments = bind_arguments(node)
    x = strip_exact_copies(arguments["input"])
    eps = arguments["eps"]
    if eps is None:
        eps = torch.finfo(torch.promote_types(get_dtype(x), torch.float32)).eps
    if not is_number(eps) or not is_number(momentum := arguments.get("momentum", 0)):
        return None
    if eps < 0:
        raise UnmatchedError(f"its eps is {eps}")
    plan = NormPlan(kind, Operand(x), node, float(eps), groups=arguments.get("num_groups", 0))
    plan.ranks = node.meta.get("ranks")
    rank = len(get_shape(x))
    if kind in ("layer", "rms"):
        plan.axes = tuple(range(rank - len(arguments["normalized_shape"]), rank))
    else:
        plan.has_exact_rounding = get_dtype(node) not in HALF_DTYPES
    running = arguments.get("running_mean"), arguments.get("running_var")
    if None not in running:
        statistics: Any = tuple(map(Operand, running))  # type: ignore[arg-type]
        if not arguments.get("training", arguments.get("use_input_stats")):
            plan.kind, plan.stats = "batch", statistics
        elif kind == "batch":
            plan.running_stats, plan.momentum = statistics, float(momentum)
        else:
            raise UnmatchedError("it is an instance norm that updates running statistics")
    for name, op_name in (("weight", "mul"), ("bias", "add")):
        if (parameter := arguments.get(name)) is not None:
            op = make_binary_op(op_name, parameter)
            assert op is not None
            operand = op.operands[0].reshape(get_weight_shape(plan)[1])
            plan.post_ops.append(op._replace(operands=(operand,)))
    if get_dtype(node) in HALF_DTYPES:
        plan.post_ops.append(make_cast(get_dtype(node)))
    return plan


def _iterate_factorings(node: Node) -> Iterator[tuple[Node, Node, float, Node | None]]:
    """Yield the ways to read `node` as numerator * scale ** sign, times an optional weight."""
    pair = parse_binary(node, "mul", "div")
    if not pair or not all(map(is_float_tensor, pair)):
        return
    is_product = get_op_name(node) == "mul"
    for numerator, scale in (pair, pair[::-1]) if is_product else (pair,):
        sign = 1.0 if is_product else -1.0
        yield numerator, scale, sign, None
        for inner, weight in _iterate_factors(numerator):
            yield inner, scale, sign, weight
        for inner, weight in _iterate_factors(scale) if is_product else ():
            yield numerator, inner, sign, weight


def _iterate_factors(node: object) -> Iterator[tuple[Node, Node]]:
    """Yield the two factors of a product of tensors, in both orders."""
    if (pair := parse_binary(node, "mul")) and all(map(is_float_tensor, pair)):
        yield from (pair, pair[::-1])


def _match_spelled_out(node: Node) -> NormPlan | None:
    for numerator, scale, sign, weight in _iterate_factorings(node):
        statistic = parse_statistic(scale)
        if statistic is None or statistic.power * sign != -0.5 or not statistic.is_aligned():
            continue
        if not is_same_shape(get_shape(node), get_shape(statistic.source)):
            continue
        if (identified := _identify_input(numerator, statistic)) is None:
            continue
        x, is_centered = identified
        if statistic.rounding_reason and not statistic.unsupported_reason and weight is None:
            return _match_rounded_scale(node, numerator, statistic)
        products = [each for each in node.all_input_nodes if each not in (numerator, scale)]
        reasons = (
            statistic.unsupported_reason,
            statistic.rounding_reason,
            *map(describe_rounding, products),
        )
        if reason := next(filter(None, reasons), None):
            raise UnmatchedError(reason)
        if (get_dtype(node) is torch.float64) != (get_dtype(x) is torch.float64):
            continue
        plan = NormPlan("layer" if is_centered else "rms", Operand(x), node, statistic.eps)
        _set_axes(plan, statistic.axes)
        if statistic.clamp_eps and is_centered:
            raise UnmatchedError("it clamps the variance")
        plan.clamp_eps = statistic.clamp_eps
        plan.constant_sizes = [] if statistic.element_count is None else [statistic.element_count]
        if not isclose(factor := statistic.factor**sign, 1, rel_tol=1e-14):
            plan.post_ops.append(Op("linear", (factor, 0.0)))
        if weight is not None:
            plan.post_ops += filter(None, [make_binary_op("mul", weight)])
        return plan
    return None


def _match_rounded_scale(node: Node, x: Node, statistic: Statistic) -> NormPlan:
    """Match a norm over the channels whose scale has a 16-bit dtype, which no kernel reproduces.

    PyTorch's operators compute that scale. The kernel applies it with all that follows.
    """
    ops = parse_step(node, x, ())
    if ops is None or statistic.axes != (1,) or len(get_shape(x)) < 3:
        raise UnmatchedError(statistic.rounding_reason)
    users = list_users(node)
    if len(users) != 1 or not parse_step(users[0], node, ()):  # it would replace one operator
        raise UnmatchedError(statistic.rounding_reason)
    return NormPlan("batch", Operand(x), node, 0.0, has_unit_stats=True, post_ops=ops)


def _identify_input(numerator: Node, statistic: Statistic) -> tuple[Node, bool] | None:
    """Return the norm's input and whether it is centered, if `statistic` is of `numerator`."""
    is_source = has_same_values(numerator, statistic.source)
    if (x := parse_centered(numerator, statistic.axes)) is not None and (
        is_source or (statistic.is_variance and has_same_values(x, statistic.source))
    ):
        return x, True
    if is_source and statistic.is_variance:
        raise UnmatchedError("it divides by the standard deviation without subtracting the mean")
    return (strip_exact_copies(numerator), False) if is_source else None


def _set_axes(plan: NormPlan, axes: tuple[int, ...]) -> None:
    """Choose the kind of norm that reduces `axes`. A channel norm keeps spatial sizes free."""
    rank = len(plan.x.shape)
    if plan.kind == "layer" and rank > 3 and axes == tuple(range(2, rank)):
        plan.kind = "instance"
    elif axes and axes == tuple(range(axes[0], axes[-1] + 1)):
        plan.axes = axes
    elif plan.kind == "layer" and axes == (0, *range(2, rank)):
        plan.kind = "batch"
    else:
        raise UnmatchedError(f"it reduces the axes {axes}, which are not adjacent")


def _strip_reshapes(node: Any) -> Any:
    while isinstance(node, Node) and (view := parse_view(node)) and view.permutation is None:
        node = get_input(node)
    return node


def _parse_frozen_scale(scale: Node) -> tuple[Node, Node, float] | None:
    """Return the weight, variance and eps of weight * rsqrt(variance + eps)."""
    for weight, root in _iterate_factors(scale):
        pair = parse_binary(get_input(root), "add") if get_op_name(root) == "rsqrt" else None
        if pair and is_number(pair[1]) and pair[1] >= 0:
            return weight, pair[0], float(pair[1])
    return None


def _match_frozen_batch_norm(node: Node) -> NormPlan | None:
    """Match x * scale + (bias - mean * scale), where scale is weight * rsqrt(variance + eps)."""
    terms = parse_binary(node, "add")
    if not terms or not (shift_terms := parse_binary(_strip_reshapes(terms[1]), "sub")):
        return None
    product, shift = terms
    for x, scale_view in _iterate_factors(product):
        scale = _strip_reshapes(scale_view)
        means = [mean for mean, other in _iterate_factors(shift_terms[1]) if other is scale]
        if not means or not (parsed := _parse_frozen_scale(scale)) or len(get_shape(x)) < 2:
            continue
        plan = NormPlan("batch", Operand(strip_exact_copies(x)), node, parsed[2])
        shape, broadcast_shape = get_weight_shape(plan)
        vectors = [parsed[0], shift_terms[0], means[0], parsed[1]]
        if not all(
            is_float_tensor(each) and is_same_shape(get_shape(each), get_shape(scale))
            for each in vectors
        ) or not all(
            is_same_shape(pad_shape(get_shape(each), len(broadcast_shape)), broadcast_shape)
            for each in (scale_view, shift)
        ):
            continue
        steps = parse_step(product, x, ()), parse_step(node, product, ())
        if steps[0] is None or steps[1] is None:
            continue
        if get_dtype(scale) in HALF_DTYPES:  # PyTorch's operators compute the rounded coefficients
            plan.eps, plan.has_unit_stats, plan.post_ops = 0.0, True, steps[0] + steps[1]
            return plan
        sources = [*map(_strip_reshapes, vectors)]
        plan.weight, plan.bias, mean, variance = (
            Operand(source, (View(get_shape(source), shape),)) for source in sources
        )
        plan.stats = mean, variance
        return plan
    return None
