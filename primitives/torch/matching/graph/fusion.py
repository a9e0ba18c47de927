"""Extends the plan of a norm by the operators before and after it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx import Node

from primkey.primitives.keys import MAX_POST_OPS
from primkey.primitives.torch.memory_format import is_channels_last

from .cores import get_weight_shape
from .nodes import (
    HALF_DTYPES,
    bind_arguments,
    find_nodes_between,
    get_dtype,
    get_input,
    get_op_name,
    get_shape,
    get_tensor,
    is_copy,
    is_float_tensor,
    is_same_shape,
    is_used_only_by,
    list_users,
    pad_shape,
)
from .plan import LayoutPolicy, NormPlan, Op, Operand, make_cast
from .pointwise import drop_redundant_casts, parse_binary, parse_step
from .rotation import RotationMatch
from .views import (
    View,
    get_axis_order,
    invert_views,
    parse_view,
    transform_axis_order,
    transform_operand,
)

_CONVOLUTION_OPS = ("conv1d", "conv2d", "conv3d")


def extend_plan(
    plan: NormPlan, rotations: Mapping[Node, RotationMatch], layout_policy: LayoutPolicy
) -> None:
    """Add to `plan` all the neighbouring operators that its kernel can compute."""
    core_nodes = find_nodes_between(plan.x.node, plan.output)
    is_core_private = is_used_only_by(core_nodes - {plan.output}, core_nodes)
    _fuse_consumers(plan, rotations)
    plan.post_ops = drop_redundant_casts(plan.post_ops, get_dtype(plan.output))
    _extract_affine(plan)
    order = transform_axis_order(get_axis_order(plan.output), invert_views(plan.output_views))
    if order is not None and order != get_axis_order(plan.x.node) and not _is_layout_ignored(plan):
        plan.input_order = order if layout_policy is LayoutPolicy.COPY_INPUT else None
        plan.output_order = order if layout_policy is LayoutPolicy.COPY_OUTPUT else None
    if is_core_private and plan.input_order is None and not (plan.has_unit_stats or plan.ranks):
        _fuse_producers(plan, core_nodes)
        _cancel_permutations(plan)


def _is_layout_ignored(plan: NormPlan) -> bool:
    """Return whether x is channels-last, and only convolutions that convert y to that read it."""
    users = list_users(plan.output)
    if plan.output_views or not all(get_op_name(user) in _CONVOLUTION_OPS for user in users):
        return False
    return all(is_channels_last(get_tensor(node)) for node in (plan.x.node, *users))


def _cancel_permutations(plan: NormPlan) -> None:
    """Normalize the axes in place if the code permutes x, and then permutes the result back."""
    users = list_users(plan.output)
    view = None if plan.x.views else parse_view(plan.x.node)
    undo = parse_view(users[0]) if len(users) == 1 and not plan.output_views else None
    if not (view and undo and view.permutation and undo.permutation == view.invert().permutation):
        return
    axes = tuple(view.permutation[axis] for axis in plan.axes)
    has_operands = any(op.operands for op in plan.pre_ops + plan.post_ops) or plan.residual
    is_adjacent = bool(axes) and axes == tuple(range(axes[0], axes[0] + len(axes)))
    if is_adjacent and not (has_operands or plan.output_order or plan.drops_convolution_bias):
        plan.x, plan.output, plan.axes = Operand(get_input(plan.x.node)), users[0], axes


def _changes_layout(node: Node) -> bool:
    return is_copy(node) and get_axis_order(node) != get_axis_order(get_input(node))


def _is_next_residual(node: Node) -> bool:
    """Return whether `node` is a sum that a function both returns and reads, as a pre-norm does.

    As the next norm's residual it costs the same, and neither term is saved for the backward pass.
    """
    user_kinds = {user.op for user in node.users}
    is_sum = bool(parse_binary(node, "add")) and len(_list_full_size_inputs(node)) == 2
    return is_sum and user_kinds == {"output", "call_function"}


def _fuse_consumers(plan: NormPlan, rotations: Mapping[Node, RotationMatch]) -> None:
    node, views = plan.output, list[View]()
    # The call takes the position of its last operator, and must not pass another use of its state.
    state_users = plan.running_stats[0].node.users if plan.running_stats else ()
    later_state_users = [user for user in state_users if user > node]
    while True:
        users = list_users(node)
        if node in rotations:
            user = rotations[node].output
            ops = _parse_rotation(plan, rotations[node], invert_views(views))
        elif len(users) != 1 or _changes_layout(user := users[0]) or _is_next_residual(user):
            return
        elif view := parse_view(user):
            node, views = user, [*views, view]
            continue
        else:
            ops = parse_step(user, node, invert_views(views))
        if ops is None or len(plan.post_ops) + len(ops) > MAX_POST_OPS:
            return
        if any(state_user < user for state_user in later_state_users):
            return
        if transform_axis_order(get_axis_order(user), invert_views(views)) is None:
            return
        plan.post_ops += ops
        plan.output = node = user
        plan.output_views = views


def _parse_rotation(plan: NormPlan, rotation: RotationMatch, views: list[View]) -> list[Op] | None:
    nodes = find_nodes_between(rotation.source, rotation.output)
    is_double = [get_dtype(node) is torch.float64 for node in (rotation.source, rotation.output)]
    if (
        plan.axes[-1:] != (len(plan.x.shape) - 1,)
        or any(op.name == "rope" for op in plan.post_ops)
        or is_double[0] != is_double[1]
        or not nodes.isdisjoint((rotation.cos, rotation.sin))
        or not is_used_only_by({rotation.source, *nodes} - {rotation.output}, nodes)
    ):
        return None
    return rotation.make_ops(views)


def _extract_affine(plan: NormPlan) -> None:
    """Turn the leading post-ops into the weight and the bias, if they have that shape."""
    shape, broadcast_shape = get_weight_shape(plan)

    def is_next_op(name: str) -> bool:
        return any(
            op.name == name
            and len(op.operands) == 1
            and is_same_shape(pad_shape(op.operands[0].shape, len(plan.x.shape)), broadcast_shape)
            for op in plan.post_ops[:1]
        )

    if plan.weight is None and is_next_op("mul"):
        match plan.post_ops[0].operand_ops:
            case []:
                plan.weight = plan.post_ops.pop(0).operands[0].reshape(shape)
            case [Op("linear", (1.0, float(offset)))]:
                plan.weight = plan.post_ops.pop(0).operands[0].reshape(shape)
                plan.weight_offset = offset
    has_bias_slot = plan.kind != "rms" and plan.bias is None
    if has_bias_slot and is_next_op("add") and not plan.post_ops[0].operand_ops:
        plan.bias = plan.post_ops.pop(0).operands[0].reshape(shape)


def _fuse_producers(plan: NormPlan, fused_nodes: set[Node]) -> None:
    """Fuse the residual, and then the pre-ops. `fused_nodes` are those that the call replaces."""
    order = get_axis_order(plan.x.node)
    node, views = plan.x.node, list[View]()
    operand_nodes = [*plan.iterate_inputs()][1:]
    while node not in operand_nodes:
        is_private = is_used_only_by([node], fused_nodes)
        if is_private and (view := parse_view(node)):
            fused_nodes.add(node)
            node, views = get_input(node), [view, *views]
            continue
        if transform_axis_order(get_axis_order(node), views) != order:
            return
        source = None
        if plan.residual is None and not plan.pre_ops:
            source = _fuse_residual(plan, node, views, fused_nodes)
        if source is None and is_private:
            if _fuse_convolution_bias(plan, node, views):
                return
            source = _fuse_pre_op(plan, node, views)
        if source is None:
            return
        fused_nodes.add(node)
        plan.x = Operand(node := source, tuple(views))
        operand_nodes = [*plan.iterate_inputs()][1:]


def _list_full_size_inputs(node: Node) -> list[Node]:
    """Return the inputs of `node` that have its shape and its layout."""
    return [
        source
        for source in node.all_input_nodes
        if is_float_tensor(source)
        and is_same_shape(get_shape(source), get_shape(node))
        and get_axis_order(source) == get_axis_order(node)
        and (get_dtype(source) is torch.float64) == (get_dtype(node) is torch.float64)
    ]


def _has_fusable_producer(node: Node) -> bool:
    return len(list_users(node)) == 1 and (
        get_op_name(node) in _CONVOLUTION_OPS
        or any(parse_step(node, source, ()) for source in _list_full_size_inputs(node))
    )


def _fuse_residual(
    plan: NormPlan, node: Node, views: list[View], fused_nodes: set[Node]
) -> Node | None:
    """Make the addition `node` the residual of `plan`, and return its other term."""
    if not parse_binary(node, "add") or len(terms := _list_full_size_inputs(node)) != 2:
        return None
    terms.sort(
        key=lambda term: (get_dtype(term) is get_dtype(node), not _has_fusable_producer(term))
    )
    x, residual = terms
    if get_dtype(residual) is not get_dtype(node):
        return None
    if other_users := [user for user in list_users(node) if user not in fused_nodes]:
        # The call computes the sum, so no input of the call may follow a user of the sum.
        if max(plan.iterate_inputs()) >= min(other_users):
            return None
        plan.sum = Operand(node, tuple(views))
    plan.residual = Operand(residual, tuple(views))
    return x


def _fuse_pre_op(plan: NormPlan, node: Node, views: list[View]) -> Node | None:
    """Prepend the operator `node` to the pre-ops of `plan`, and return its input."""
    for source in _list_full_size_inputs(node):
        ops = parse_step(node, source, views)
        if ops is not None and len(plan.pre_ops) + len(ops) <= MAX_POST_OPS:
            plan.pre_ops[:0] = ops
            return source
    return None


def _fuse_convolution_bias(plan: NormPlan, node: Node, views: list[View]) -> bool:
    """Make the bias of the convolution `node` a pre-op, if PyTorch adds it in a separate kernel."""
    if get_op_name(node) not in _CONVOLUTION_OPS or not get_tensor(node).is_cuda:
        return False
    arguments = bind_arguments(node)
    rank = len(get_shape(node))
    is_cudnn_call = arguments["groups"] == 1 or is_channels_last(get_tensor(node))
    if (bias := arguments["bias"]) is None or not is_cudnn_call:
        return False
    if rank != len(get_shape(arguments["weight"])) or len(plan.pre_ops) + 2 > MAX_POST_OPS:
        return False
    operand = Operand(bias).reshape((*get_shape(bias), *[1] * (rank - 2)))
    if (operand_views := transform_operand(operand.shape, views)) is None:
        return False
    operand = Operand(bias, (*operand.views, *operand_views))
    rounding = [make_cast(get_dtype(node))] if get_dtype(node) in HALF_DTYPES else []
    plan.pre_ops[:0] = [Op("add", (), (operand,)), *rounding]
    plan.x, plan.drops_convolution_bias = Operand(node, tuple(views)), True
    return True
