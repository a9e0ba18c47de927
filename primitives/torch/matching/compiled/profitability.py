"""Decides whether a kernel is faster than the code that Inductor generates for the same nodes.

Inductor cannot fuse its own code into a kernel. Its layer, RMS and batch norms are bound by memory
bandwidth, so their kernels are used only if they store no tensor that it would not store anyway.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod
from operator import getitem

import torch
from torch.fx import Node

from primkey.primitives.torch.matching.graph.nodes import (
    get_op_name,
    get_shape,
    get_size_hint,
    get_tensor,
    is_same_size,
    is_used_only_by,
    list_users,
)
from primkey.primitives.torch.matching.graph.plan import NormPlan
from primkey.primitives.torch.matching.graph.recording import get_storage_id
from primkey.primitives.torch.matching.graph.rewriting import NormCall

from .mirror import MATRIX_CALLS, call_opaque, get_call_name, is_custom_call

# Inductor runs these as library calls, whose inputs and results are in memory.
_EXTERN_CALLS = MATRIX_CALLS | {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_EXTERN_CALLS |= {f"conv_transpose{rank}d" for rank in (1, 2, 3)}
# Below this, the kernel of a layer or RMS norm saves less than its launch adds.
MIN_ELEMENT_COUNT = 1 << 16


def _is_view(node: Node) -> bool:
    if node.target in (getitem, torch.Tensor.reshape, torch.Tensor.permute):
        return True
    if node.target is call_opaque:  # an item of a tuple
        origin: Node = node.meta["origin"]
        return origin.target is getitem and "val" not in node.all_input_nodes[0].meta
    if not get_op_name(node) or not node.all_input_nodes:
        return False
    value, source = node.meta["val"], node.all_input_nodes[0].meta.get("val")
    value = value[0] if isinstance(value, list | tuple) else value
    return isinstance(source, torch.Tensor) and get_storage_id(value) == get_storage_id(source)


def _is_extern(node: Node) -> bool:
    """Return whether `node` reads and writes memory, whatever its neighbours are."""
    if isinstance(node.target, NormCall):
        return True
    if node.target is not call_opaque:
        return get_op_name(node) in (*_EXTERN_CALLS, "group_norm", "batch_norm", "instance_norm")
    origin: Node = node.meta["origin"]
    name = get_call_name(origin)
    return not name or name in _EXTERN_CALLS or is_custom_call(origin)


def _is_stored_input(node: Node, fused_nodes: Collection[Node]) -> bool:
    """Return whether `node` is in memory, or is also needed by others than `fused_nodes`."""
    is_written = _is_extern(node) and get_op_name(node) != "batch_norm"  # that ends pointwise
    if is_written or not is_used_only_by([node], fused_nodes):
        return True
    return _is_view(node) and _is_stored_input(node.all_input_nodes[0], {*fused_nodes, node})


def _is_convolved(node: Node) -> bool:
    """Return whether `node` is a view of a convolution, whose layout Inductor chooses later."""
    while _is_view(node):
        node = node.all_input_nodes[0]
    return "origin" in node.meta and get_call_name(node.meta["origin"]).startswith("conv")


def _is_stored_output(node: Node) -> bool:
    """Return whether `node` has a user that needs it in memory."""
    users = list_users(node)
    return any(_is_stored_output(user) if _is_view(user) else _is_extern(user) for user in users)


def _count_gradient_terms(node: Node, excluded: Collection[Node] = ()) -> int:
    """Return how many terms the gradient of `node` has, other than those from `excluded`."""
    users = [user for user in list_users(node) if user not in excluded]
    return sum(_count_gradient_terms(user) if _is_view(user) else 1 for user in users)


def _needs_gradient_sums(plan: NormPlan, large_inputs: Sequence[Node]) -> bool:
    """Return whether Inductor must add up gradients before or after the backward kernel."""
    fused_nodes = plan.find_fused_nodes()
    return (
        _count_gradient_terms(plan.output) > 1
        or (plan.sum is not None and _count_gradient_terms(plan.sum.node, fused_nodes) > 1)
        or any(_count_gradient_terms(node, fused_nodes) for node in large_inputs)
    )


def is_profitable(plan: NormPlan, requires_grad: bool) -> bool:
    """Return whether the kernel of `plan` should replace its nodes."""
    if plan.stats or plan.has_unit_stats:  # it is pointwise, and may fold into a convolution
        return False
    if plan.kind in ("group", "instance"):
        return True
    size, fused_nodes = prod(get_shape(plan.output)), plan.find_fused_nodes()
    large_inputs = [
        node for node in plan.iterate_inputs() if is_same_size(get_tensor(node).numel(), size)
    ]
    # Batch norm reads x in separate passes, so Inductor stores it or computes it twice.
    stored_inputs = large_inputs[1:] if plan.kind == "batch" else large_inputs
    if not _is_stored_output(plan.output) or not all(
        _is_stored_input(node, fused_nodes) for node in stored_inputs
    ):
        return False
    if plan.kind == "batch":
        return True
    # On a GPU, Inductor's backward kernel is as fast, and computes those sums on the way.
    is_gpu_training = requires_grad and get_tensor(plan.output).is_cuda
    return (
        get_size_hint(size) >= MIN_ELEMENT_COUNT
        and not (is_gpu_training and _needs_gradient_sums(plan, large_inputs))
        and plan.output_order is None
        and not any(map(_is_convolved, large_inputs))  # the kernel might need a transpose
    )
