"""An ATen graph that mirrors Dynamo's, whose nodes are arbitrary calls of PyTorch's Python API.

A call that the matcher may understand is recorded as its ATen operators. Any other call becomes
one opaque node. Each node of the mirror has the Dynamo node that it came from as `meta["origin"]`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import takewhile
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from primkey.primitives.torch.matching.errors import RecordingAbortedError
from primkey.primitives.torch.matching.graph.nodes import create_call_node
from primkey.primitives.torch.matching.graph.recording import GraphRecorder, get_storage_id

from .sizes import SizeBuilder

# These are recorded so that the casts of autocast before them are visible.
MATRIX_CALLS = frozenset({"linear", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"})
_NORM_CALLS = frozenset(f"{kind}_norm" for kind in ("layer", "rms", "group", "batch", "instance"))
_RECORDED_CALLS = (
    (MATRIX_CALLS | _NORM_CALLS | {"normalize", "norm", "linalg_vector_norm"})
    | {"mean", "sum", "var", "std", "var_mean", "std_mean"}
    | {"add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt"}
    | {"reciprocal", "clamp", "clamp_min", "relu", "relu6", "hardtanh", "leaky_relu", "elu"}
    | {"silu", "gelu", "mish", "tanh", "sigmoid", "hardswish", "hardsigmoid"}
    | {"dropout", "dropout1d", "dropout2d", "dropout3d"}
    | {"to", "type_as", "float", "half", "bfloat16", "contiguous", "clone"}
    | {"view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute"}
    | {"transpose", "movedim", "expand", "expand_as", "getitem", "chunk", "split", "unbind"}
    | {"cat", "stack"}
)
_MAX_EPS = 1e-2
_INPLACE_OPERATORS = frozenset(
    f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod", "and", "or")
)
_STATE_CALLS = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_enter_inference_mode")


def call_opaque(*inputs: object) -> None:
    """The target of a node that stands for a call that was not recorded."""


def get_call_name(node: Node) -> str:
    """Return the name of the function or method that a node of Dynamo's graph calls."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0]


def is_custom_call(node: Node) -> bool:
    """Return whether `node` calls a module, a higher-order operator or one of `torch.ops`."""
    module_name = str(getattr(node.target, "__module__", ""))
    return module_name.startswith(("torch._ops", "torch.ops")) or node.op == "call_module"


def get_example(node: Node) -> Any:
    return node.meta.get("example_value")


def list_storage_ids(value: object) -> list[int]:
    tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor)]
    return [get_storage_id(each) for each in tensors if _is_plain(each)]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "FakeTensor" and tensor.layout is torch.strided


def _is_inplace(node: Node) -> bool:
    """Return whether `node` writes to its first argument, and returns that."""
    name = get_call_name(node)
    has_flag = any(argument is True for argument in (node.kwargs.get("inplace"), *node.args[1:]))
    is_flagged = has_flag and "inplace" in getattr(
        getattr(node.target, "__code__", None), "co_varnames", ()
    )
    is_named = name in _INPLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    target = node.args[0] if node.args else None
    return (
        (is_named or is_flagged)
        and isinstance(target, Node)
        and isinstance(get_example(target), Tensor)
        and list_storage_ids(get_example(target)) == list_storage_ids(get_example(node))
    )


def _iterate_written_nodes(node: Node) -> Iterator[Node]:
    """Yield the inputs of `node` that it may write to."""
    if get_call_name(node) == "setitem" or _is_inplace(node):
        yield node.args[0]  # type: ignore[misc]
    elif is_custom_call(node) or "out" in node.kwargs or get_call_name(node).endswith("_"):
        yield from node.all_input_nodes


class MirrorGraph:
    """The mirror `graph` of `source`.

    Attributes:
        results: The node that holds the result of each of Dynamo's nodes, or a tuple of such.
        parts: The nodes that each of Dynamo's nodes became.
        writers: Dynamo's nodes that may write to each storage.
        state_changes: Dynamo's nodes that change the grad mode or autocast.
    """

    def __init__(self, source: Graph) -> None:
        self.graph = Graph()
        self.sizes = SizeBuilder(source)
        self.results: dict[Node, Any] = {}
        self.parts: dict[Node, list[Node]] = {}
        self.writers: dict[int, list[Node]] = defaultdict(list)
        self.state_changes: list[Node] = []
        self._values: dict[Node, Any] = {}
        self._opaque_nodes: dict[int, Node] = {}
        self._aliases: dict[int, list[Node]] = defaultdict(list)
        self._recorder = GraphRecorder(self.graph, lambda each: self._opaque_nodes.get(id(each)))
        with ExitStack() as self._autocast_stack:
            for node in source.nodes:
                self._add_call(node)

    def _add_call(self, node: Node) -> None:
        name = get_call_name(node)
        if name in _STATE_CALLS:
            self._change_state(node, name)
        for written in _iterate_written_nodes(node):
            for storage_id in list_storage_ids(get_example(written)):
                self.writers[storage_id].append(node)
        last_node = next(iter(reversed(self.graph.nodes)), None)
        if not self._record_call(node):
            for part in self._list_nodes_after(last_node)[::-1]:
                self.graph.erase_node(part)
            self._add_opaque_call(node)
        self.parts[node] = self._list_nodes_after(last_node)
        for part in self.parts[node]:
            part.meta["origin"] = node
        for storage_id in list_storage_ids(get_example(node)):
            self._aliases[storage_id].append(node)

    def _list_nodes_after(self, node: Node | None) -> list[Node]:
        return [*takewhile(lambda each: each is not node, reversed(self.graph.nodes))][::-1]

    def _change_state(self, node: Node, name: str) -> None:
        self.state_changes.append(node)
        if name == "_enter_autocast":
            self._values[node] = stack = self._autocast_stack.enter_context(ExitStack())
            stack.enter_context(torch.autocast(*node.args))  # type: ignore[arg-type]
        elif name == "_exit_autocast":
            self._values[node.args[0]].close()  # type: ignore[index]

    def _record_call(self, node: Node) -> bool:
        """Record the operators of `node`, and return whether that is possible."""
        name, example = get_call_name(node), get_example(node)
        if is_inplace := _is_inplace(node):
            name = name[1:] if name in _INPLACE_OPERATORS else name.removesuffix("_")
        if name not in _RECORDED_CALLS or "out" in node.kwargs:
            return False
        if name == "add" or name in _NORM_CALLS:
            self._specialize_floats(node, _MAX_EPS if name == "add" else inf)
        values = tree_leaves([example, [self._values[each] for each in node.all_input_nodes]])
        tensors = [value for value in values if isinstance(value, Tensor)]
        if not list_storage_ids(example) or not all(map(_is_plain, tensors)):
            return False
        if not all(map(self.sizes.can_build, values)) or (
            is_inplace and not self._redirect_later_uses(node)
        ):
            return False
        args: Any = map_arg(node.args, self._values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, self._values.__getitem__)
        function: Any = (
            getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        )
        try:
            with self._recorder.activate():
                value = function(*args, **kwargs)
            self.results[node] = self._find_nodes(value)
        except (RecordingAbortedError, RuntimeError, TypeError):
            return False
        self._values[node] = value
        return True

    def _specialize_floats(self, node: Node, limit: float) -> None:
        """Make floats up to `limit` constants. Under `dynamic=True`, attributes are symbols."""
        for source in node.all_input_nodes:
            value = self._values[source]
            hint: Any = value.node.hint if isinstance(value, torch.SymFloat) else None
            if hint is not None and 0 <= hint <= limit:
                self._values[source] = guard_scalar(value)

    def _redirect_later_uses(self, node: Node) -> bool:
        """Make the in-place `node` the only later source of its target, if no view outlives it."""
        target = self._values[node.args[0]]  # type: ignore[index]
        (storage_id,) = list_storage_ids(get_example(node))
        aliases = self._aliases[storage_id]
        uses = [(alias, user) for alias in aliases for user in alias.users if user > node]
        if any(alias.op in ("placeholder", "get_attr") for alias in aliases) or any(
            self._values[alias] is not target for alias, _ in uses
        ):
            return False
        for alias, user in uses:
            user.replace_input_with(alias, node)
        return True

    def _find_nodes(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._recorder.get_node(value)
        return tuple(map(self._find_nodes, value)) if isinstance(value, tuple | list) else None

    def _add_opaque_call(self, node: Node) -> None:
        # A size does not depend on the elements, so reading one is no use of them.
        example = get_example(node)
        is_size = get_call_name(node) in ("size", "numel", "sym_size")
        results = tree_leaves([self.results[each] for each in node.all_input_nodes])
        inputs = () if is_size else tuple(each for each in results if each is not None)
        opaque = create_call_node(self.graph, call_opaque, inputs, {})
        opaque.meta |= {"writes_state": True, "is_temporary": True}
        if isinstance(example, Tensor) and _is_plain(example):
            example = opaque.meta["val"] = example.detach()
            self._opaque_nodes[id(example)] = opaque
        elif isinstance(example, tuple | list):
            example = tree_map_only(Tensor, Tensor.detach, example)
        self.results[node] = opaque
        if get_call_name(node) == "_enter_autocast":
            return
        self._values[node] = example
