"""Replaces the marked norms of Dynamo's graph, and their neighbours, by `primkey::norm`.

It runs before autograd, so each fused call also gets a fused backward kernel.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from primkey.primitives.torch import routing
from primkey.primitives.torch.call_spec import CallSpec
from primkey.primitives.torch.matching.errors import UnmatchedError
from primkey.primitives.torch.matching.graph.cores import match_core
from primkey.primitives.torch.matching.graph.nodes import get_op_name, get_tensor, unwrap_size
from primkey.primitives.torch.matching.graph.plan import LayoutPolicy, NormPlan
from primkey.primitives.torch.matching.graph.rewriting import NormCall, rewrite_norms
from primkey.primitives.torch.memory_format import to_row_major

from .mirror import MirrorGraph, call_opaque, get_example, list_storage_ids
from .profitability import is_profitable
from .skip_relu import SkipReluFunction, find_trainable_skip

_aten = torch.ops.aten
_ATEN_TARGETS: dict[object, Any] = {
    Tensor.reshape: _aten.reshape.default,
    Tensor.permute: _aten.permute.default,
    to_row_major: _aten.contiguous.default,
}


def fuse_marked_norms(graph: Graph) -> None:
    """Rewrite `graph` in place, and erase its markers."""
    marked_results = []
    for marker in graph.find_nodes(op="call_function", target=torch.ops.primkey._mark):
        marked_results.append(marker.args[0])
        graph.erase_node(marker)
    try:
        mirror = _rewrite_mirror(graph, marked_results)
    except Exception as error:  # `graph` still computes the same, so the model must not fail
        warnings.warn(f"primkey leaves a graph's norms to Inductor: {error!r}", stacklevel=1)
        return
    if mirror is not None:
        _Translator(graph, mirror).apply_changes()


def _rewrite_mirror(graph: Graph, marked_results: Iterable[Any]) -> MirrorGraph | None:
    """Return the mirror of `graph` with its norms replaced, or None if none is."""
    mirror = MirrorGraph(graph)
    cores = _find_nearest_cores(mirror.results[result] for result in marked_results)

    def accept_plan(core: Node, plan: NormPlan) -> bool:
        requires_grad = any(each.requires_grad for each in _list_examples(plan.output))
        return core in cores and is_profitable(plan, requires_grad) and _is_safe(plan, mirror)

    plans, _ = rewrite_norms(mirror.graph, LayoutPolicy.COPY_OUTPUT, accept_plan)
    return mirror if plans else None


def _find_nearest_cores(results: Iterable[Node]) -> set[Node]:
    """Return the last norm before each of the layers' `results`."""
    cores = set()
    for result in results:
        pending = {result}
        while pending:
            pending.remove(node := max(pending))
            with suppress(UnmatchedError):
                if match_core(node) is None:
                    pending.update(() if node.target is call_opaque else node.all_input_nodes)
                    continue
                cores.add(node)
            break
    return cores


def _list_examples(node: Node) -> list[Tensor]:
    """Return the tensors that Dynamo has for `node`, or for the call that it is part of."""
    while "origin" not in node.meta:
        node = node.meta["replaced"]
    return [
        each for each in tree_leaves(get_example(node.meta["origin"])) if isinstance(each, Tensor)
    ]


def _is_safe(plan: NormPlan, mirror: MirrorGraph) -> bool:
    """Return whether the call computes the same at its position, forward and backward."""
    nodes = plan.find_fused_nodes()
    origins = {node.meta["origin"] for node in nodes if "origin" in node.meta}
    first, last = min(origins), max(origins)
    if any(first < node < last for node in mirror.state_changes):
        return False
    # PyTorch's batch norm saves the running statistics, so no later call may copy to them.
    state_users = [user for each in plan.running_stats or () for user in each.node.users]
    if any(
        get_op_name(user) == "batch_norm" and user < plan.output and user not in nodes
        for user in state_users
    ):
        return False
    read_nodes = [*plan.iterate_inputs(), *([plan.sum.node] if plan.sum else [])]
    for storage_id in list_storage_ids([*map(_list_examples, read_nodes)]):
        if any(node > first and node not in origins for node in mirror.writers[storage_id]):
            return False
    tables = [each.node for op in plan.post_ops if op.name == "rope" for each in op.operands]
    return get_tensor(plan.output).device.type in ("cpu", "cuda") and not any(
        example.requires_grad for table in tables for example in _list_examples(table)
    )


def call_norm(
    spec: Sequence[Any], arg_names: Sequence[str], momentum: float | None, *tensors: Tensor
) -> Any:
    """Run a `NormCall` of a compiled graph, while AOTAutograd traces it."""
    named_tensors = dict(zip(arg_names, tensors, strict=True))
    call_spec = CallSpec(*spec)
    if skip_name := find_trainable_skip(call_spec, named_tensors):
        return SkipReluFunction.apply(call_spec, arg_names, momentum, skip_name, *tensors)
    result = routing.trace_call(call_spec, named_tensors, momentum)
    return result if isinstance(result, Tensor) else (result.y, result.sum)


class _Translator:
    """Applies the changes of a mirror to Dynamo's `graph`.

    A call of which some operators were replaced gives way to its remaining operators.
    """

    def __init__(self, graph: Graph, mirror: MirrorGraph) -> None:
        self._graph = graph
        self._mirror = mirror
        self._nodes: dict[Node, Node] = {}  # Dynamo's node for each of the mirror's

    def apply_changes(self) -> None:
        mirror = self._mirror
        live_nodes = set(mirror.graph.nodes)
        originals = [*self._graph.nodes]
        intact_calls = {
            origin
            for origin, parts in mirror.parts.items()
            if parts and live_nodes.issuperset(parts) and self._is_self_contained(origin)
        }
        successor = originals[-1]
        successors = {}
        for node in reversed(mirror.graph.nodes):
            successors[node] = successor = node.meta.get("origin", successor)
        for node in mirror.graph.nodes:
            origin = node.meta.get("origin")
            with self._graph.inserting_before(successors[node]):
                if origin not in intact_calls:
                    self._nodes[node] = self._copy_node(node)
                elif node is mirror.parts[origin][-1]:
                    self._keep_call(origin, intact_calls)
        for origin in reversed(originals):
            if origin not in intact_calls:
                self._graph.erase_node(origin)

    def _is_self_contained(self, origin: Node) -> bool:
        """Return whether other nodes use only the results of `origin`, and no intermediate one."""
        parts, results = self._mirror.parts[origin], tree_leaves(self._mirror.results[origin])
        return all(part in results or all(user in parts for user in part.users) for part in parts)

    def _keep_call(self, origin: Node, intact_calls: set[Node]) -> None:
        for source in origin.all_input_nodes:
            if source not in intact_calls:
                self._replace_input(origin, source)
        result = self._mirror.results[origin]
        if isinstance(result, Node):
            self._nodes[result] = origin
        elif result is not None:
            with self._graph.inserting_after(origin):
                for index, item in enumerate(result):
                    self._nodes[item] = self._graph.call_function(operator.getitem, (origin, index))

    def _replace_input(self, user: Node, source: Node) -> None:
        def find_node(node: Node) -> Node | None:
            while "replacement" in node.meta:
                node = node.meta["replacement"]
            return self._nodes.get(node)

        replacement: Any = map_aggregate(self._mirror.results[source], find_node)  # type: ignore[arg-type]
        if replacement is None:  # `user` reads only the sizes of a tensor that is now fused
            example = get_example(source)
            shape = self._convert_argument([*example.shape])
            options = {"dtype": example.dtype, "device": example.device}
            replacement = self._graph.call_function(torch.empty, (shape,), options)
        arguments = torch.fx.map_arg(
            (user.args, user.kwargs), lambda node: replacement if node is source else node
        )
        user.args, user.kwargs = arguments

    def _convert_argument(self, argument: Any) -> Any:
        def convert_leaf(value: Any) -> Any:
            if isinstance(value := unwrap_size(value), SymInt):
                return self._mirror.sizes.add_size(value.node.expr)
            return self._nodes[value] if isinstance(value, Node) else value

        return map_aggregate(argument, convert_leaf)

    def _copy_node(self, node: Node) -> Node:
        args, kwargs = self._convert_argument((node.args, node.kwargs))
        target = node.target
        if isinstance(target, NormCall):
            spec = tuple(target.spec._replace(full_output=target.returns_sum))
            args = spec, target.arg_names, target.momentum, *args
            target = call_norm
        copy = self._graph.call_function(_ATEN_TARGETS.get(target, target), args, kwargs)
        if "val" in node.meta:
            copy.meta["example_value"] = node.meta["val"]
        return copy
