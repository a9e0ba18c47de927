"""Replaces the norms of a graph by `NormCall` nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from primkey.primitives import ops
from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES, PRE_OP_ARG_NAMES
from primkey.primitives.torch.call_spec import CallSpec
from primkey.primitives.torch.matching.errors import UnmatchedError
from primkey.primitives.torch.memory_format import to_row_major
from primkey.primitives.torch.post_ops import format_chain

from .concatenation import distribute_rotation
from .cores import match_core
from .fusion import extend_plan
from .nodes import Shape, create_call_node, get_dtype, get_tensor, is_same_shape, pad_shape
from .plan import LayoutPolicy, NormPlan, Op, Operand, Ranks
from .rotation import RotationMatch, find_rotations
from .views import (
    AxisOrder,
    View,
    invert_views,
    list_non_unit_axes,
    make_permutation,
    simplify_views,
)


@dataclass(frozen=True)
class NormCall:
    """The target of a node whose arguments are the tensors `arg_names` of a norm.

    The node computes y, or with `returns_sum` the pair of y and the sum. Whoever runs the graph
    replaces this target, by a kernel launch or by the operator `primkey::norm`.
    """

    spec: CallSpec
    arg_names: tuple[str, ...]
    momentum: float | None
    returns_sum: bool
    ranks: Ranks | None = None

    def __call__(self, *tensors: Tensor) -> Any:
        raise TypeError(f"{self} must be replaced before its graph runs")


class RewriteResult(NamedTuple):
    """The `plans` that were applied, and why other code that resembles a norm was left."""

    plans: list[NormPlan]
    reasons: list[str]


def rewrite_norms(
    graph: Graph,
    layout_policy: LayoutPolicy,
    accept: Callable[[Node, NormPlan], bool] | None = None,
) -> RewriteResult:
    """Replace each norm of `graph` and all that fuses into it, if `accept` approves its plan."""
    result = RewriteResult([], [])
    remove_dead_nodes(graph)
    rotations = find_rotations(graph)
    if accept is None:  # every part's rotation must then be fused
        rotations |= _distribute_rotations(graph, rotations, layout_policy)
    for node in [*graph.nodes]:
        try:
            plan = match_core(node) if node.users else None
        except UnmatchedError as error:
            result.reasons.append(str(error))
            continue
        if plan is not None:
            extend_plan(plan, rotations, layout_policy)
            if accept is None or accept(node, plan):
                node.meta["writes_state"] = False  # the call updates any running statistics
                apply_plan(plan)
                result.plans.append(plan)
    return result


def _distribute_rotations(
    graph: Graph, rotations: dict[Node, RotationMatch], layout_policy: LayoutPolicy
) -> dict[Node, RotationMatch]:
    """Split each rotation of a concatenation of norms, and return the rotations of the parts."""

    def can_rotate(part: Node) -> bool:
        for node in graph.nodes:
            with suppress(UnmatchedError):
                if node <= part and (plan := match_core(node)):
                    extend_plan(plan, {}, layout_policy)
                    if plan.output is part:
                        return plan.axes == (len(plan.x.shape) - 1,) and not plan.output_views
        return False

    parts = [part for each in rotations.values() for part in distribute_rotation(each, can_rotate)]
    remove_dead_nodes(graph)
    return {rotation.source: rotation for rotation in parts}


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not node.meta.get("writes_state"):
            graph.erase_node(node)


class _CallBuilder:
    """Inserts the nodes of one plan before `successor`."""

    def __init__(self, successor: Node) -> None:
        self._successor = successor

    def add_node(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self._successor.graph.inserting_before(self._successor):
            return create_call_node(self._successor.graph, target, args, kwargs)

    def add_views(self, node: Node, views: Sequence[View]) -> Node:
        for view in simplify_views(views):
            if view.permutation is None:
                node = self.add_node(Tensor.reshape, node, view.shape)
            else:
                node = self.add_node(Tensor.permute, node, view.permutation)
        return node

    def _add_constant(self, plan: NormPlan, shape: Sequence[object], value: object) -> Node:
        x = get_tensor(plan.x.node)
        dtype = torch.promote_types(x.dtype, torch.float32)
        node = self.add_node(torch.full, shape, value, dtype=dtype, device=x.device)
        node.meta["is_constant"] = True
        return node

    def _add_op(self, plan: NormPlan, op: Op) -> ops.PostOp:
        """Return `op` as a post-op whose operands are nodes."""
        arguments = [*map(self._add_broadcast_operand, op.operands), *op.constants]
        if op.name == "div" and op.constants:
            arguments = [self._add_constant(plan, (), *op.constants)]
        keywords = dict(op.keywords)
        if op.operand_ops:
            keywords["operand_ops"] = [self._add_op(plan, each) for each in op.operand_ops]
        post_op: ops.PostOp = getattr(ops, op.name)(*arguments, **keywords)
        return post_op

    def _add_broadcast_operand(self, operand: Operand) -> Node:
        views = simplify_views(operand.views)
        if views and views[-1].permutation is None:
            source_shape, shape, _ = views[-1]
            if is_same_shape(pad_shape(source_shape, len(shape)), shape):
                views.pop()
        return self.add_views(operand.node, views)

    def _add_input(self, plan: NormPlan) -> Node:
        source, views = plan.x
        if plan.drops_convolution_bias:
            x, weight, _, *others = source.args
            source = _CallBuilder(source).add_node(source.target, x, weight, None, *others)  # type: ignore[arg-type]
        return self.add_reordering(Operand(source, views), plan.x.shape, plan.input_order)

    def add_reordering(self, operand: Operand, shape: Shape, order: AxisOrder | None) -> Node:
        """Insert `operand`, which has `shape`, and its copy to the layout `order` if given."""
        if order is None:
            return self.add_views(*operand)
        ordered_axes, non_unit_axes = iter(order), list_non_unit_axes(shape)
        axes = [next(ordered_axes) if axis in non_unit_axes else axis for axis in range(len(shape))]
        permutation = make_permutation(shape, axes)
        permuted = self.add_views(operand.node, [*operand.views, permutation])
        return self.add_views(self.add_node(to_row_major, permuted), [permutation.invert()])

    def add_call(self, plan: NormPlan) -> Node:
        """Insert the inputs of the call of `plan`, and the call."""
        inputs = {"x": self._add_input(plan)}
        operands = {"weight": plan.weight, "bias": plan.bias, "residual": plan.residual}
        operands |= zip(("mean", "variance"), plan.stats or (), strict=False)
        operands |= zip(
            ("running_mean", "running_variance"), plan.running_stats or (), strict=False
        )
        inputs |= {name: self.add_views(*each) for name, each in operands.items() if each}
        if plan.has_unit_stats:
            for name, value in (("mean", 0.0), ("variance", 1.0)):
                inputs[name] = self._add_constant(plan, plan.x.shape[1:2], value)
        pre_ops, post_ops = (
            format_chain([self._add_op(plan, op) for op in chain], names, inputs) or ""
            for chain, names in (
                (plan.pre_ops, PRE_OP_ARG_NAMES),
                (plan.post_ops, POST_OP_ARG_NAMES),
            )
        )
        dtype = get_dtype(plan.output)
        spec = CallSpec(
            plan.kind,
            plan.axes[0] if plan.axes else plan.groups,
            plan.eps,
            post_ops,
            None if dtype is get_dtype(plan.x.node) else dtype,
            False,
            pre_ops,
            plan.weight_offset,
            (plan.axes[-1] + 1) % len(plan.x.shape) if plan.axes else 0,
            clamp_eps=plan.clamp_eps,
        )
        momentum = plan.momentum if plan.running_stats else None
        call = NormCall(spec, tuple(inputs), momentum, plan.sum is not None, plan.ranks)
        node = self.add_node(call, *inputs.values())
        node.meta["writes_state"] = bool(plan.running_stats or plan.ranks)
        return node


def apply_plan(plan: NormPlan) -> None:
    """Insert the call of `plan` into its graph, and erase the nodes that it replaces."""
    successor = plan.output
    if plan.sum is not None:
        last_input = max(plan.iterate_inputs())
        successor = min(user for user in (*plan.sum.node.users, successor) if user > last_input)
    builder = _CallBuilder(successor)
    y = builder.add_call(plan)
    if plan.sum is not None:
        y, total = [builder.add_node(getitem, y, index) for index in range(2)]
        _replace_node(plan.sum.node, builder.add_views(total, invert_views(plan.sum.views)))
    y = builder.add_reordering(Operand(y), plan.x.shape, plan.output_order)
    _replace_node(plan.output, builder.add_views(y, plan.output_views))
    remove_dead_nodes(successor.graph)


def _replace_node(node: Node, replacement: Node) -> None:
    """Make the later users of `node` read `replacement`. Any earlier one is about to be erased."""
    replacement.meta["val"] = node.meta["val"]
    node.meta["replacement"], replacement.meta["replaced"] = replacement, node
    for user in [user for user in node.users if user > replacement]:
        user.replace_input_with(node, replacement)
