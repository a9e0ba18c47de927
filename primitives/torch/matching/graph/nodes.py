"""Queries on the nodes of an ATen graph. `meta["val"]` holds a node's real or fake tensor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

type Size = int | SymInt
type Shape = tuple[Size, ...]

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
_COPY_OPS = frozenset({"to", "_to_copy", "type_as", "clone", "contiguous", "alias"})
_OP_ALIASES = {
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "subtract": "sub",
    "negative": "neg",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
}


@dataclass(eq=False)
class SymbolicSize:
    """A `SymInt` among the arguments of a node, where `torch.fx` does not permit a raw one."""

    size: SymInt


def _wrap_size(value: Any) -> Any:
    return SymbolicSize(value) if isinstance(value, SymInt) else value


def unwrap_size(value: Any) -> Any:
    return value.size if isinstance(value, SymbolicSize) else value


def create_call_node(
    graph: Graph, target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Node:
    """Insert a call of `target` at the insertion point of `graph`."""
    arguments: Any = map_aggregate((tuple(args), dict(kwargs)), _wrap_size)
    return graph.create_node("call_function", target, arguments[0], arguments[1], "node")


def get_op_name(node: object) -> str:
    """Return the name of the ATen operator of `node` without its overload, or ""."""
    if not isinstance(node, Node) or getattr(node.target, "namespace", None) != "aten":
        return ""
    name = node.target.__name__.partition(".")[0]  # type: ignore[union-attr]
    return _OP_ALIASES.get(name, name)


def bind_arguments(node: Node) -> dict[str, Any]:
    """Return the arguments of an operator by the names in its schema, defaults included."""
    arguments: Any = map_aggregate((node.args, node.kwargs), unwrap_size)
    return bind_schema(node.target, *arguments)


def bind_schema(operator: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """Return `args` and `kwargs` by the names in the schema of `operator`."""
    return {
        each.name: args[index] if index < len(args) else kwargs.get(each.name, each.default_value)
        for index, each in enumerate(operator._schema.arguments)
    }


def get_input(node: Node) -> Any:
    """Return the first argument of `node`."""
    return node.args[0]


def get_tensor(node: Node) -> Tensor:
    tensor: Tensor = node.meta["val"]
    return tensor


def get_shape(node: Node) -> Shape:
    return tuple(get_tensor(node).shape)


def get_dtype(node: Node) -> torch.dtype:
    return get_tensor(node).dtype


def is_float_tensor(node: object) -> bool:
    """Return whether `node` computes a tensor of a dtype that kernels load."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, Tensor) and value.dtype in FLOAT_DTYPES


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def is_same_size(left: Size, right: Size) -> bool:
    """Return whether two sizes are equal for all values of their symbols. It adds no guard."""
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(left == right)


def get_size_hint(size: Size) -> int:
    """Return `size`, or the value that a symbolic one has in the traced call. It adds no guard."""
    hint: Any = size if isinstance(size, int) else size.node.hint
    return int(hint)


def is_same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(map(is_same_size, left, right))


def pad_shape(shape: Shape, rank: int) -> Shape:
    """Return `shape` with the leading axes of size 1 that broadcasting to `rank` adds."""
    return (1,) * (rank - len(shape)) + shape


def is_copy(node: Node) -> bool:
    """Return whether `node` only changes the float dtype or the strides of its input."""
    return (
        get_op_name(node) in _COPY_OPS
        and is_float_tensor(node)
        and is_float_tensor(source := get_input(node))
        and get_tensor(source).device == get_tensor(node).device
    )


def can_represent(dtype: torch.dtype, source_dtype: torch.dtype) -> bool:
    """Return whether every value of `source_dtype` is a value of `dtype`."""
    return torch.promote_types(dtype, source_dtype) is dtype


def strip_exact_copies(node: Node) -> Node:
    """Return the first node that has the values of `node`, and the same compute dtype."""
    while is_copy(node):
        dtype, source_dtype = get_dtype(node), get_dtype(get_input(node))
        if dtype is not source_dtype and (dtype, source_dtype.itemsize) != (torch.float32, 2):
            break
        node = get_input(node)
    return node


def has_same_values(left: Any, right: Any, depth: int = 4) -> bool:
    """Return whether two arguments are equal, or are computed alike within `depth` operators."""
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(
            has_same_values(*pair, depth) for pair in zip(left, right, strict=True)
        )
    if not (isinstance(left, Node) and isinstance(right, Node)):
        return type(left) is type(right) and left == right
    left, right = strip_exact_copies(left), strip_exact_copies(right)
    return left is right or (
        depth > 0
        and left.target is right.target
        and (bool(get_op_name(left)) or left.target is getitem)
        and left.kwargs == right.kwargs
        and getattr(left.meta["val"], "dtype", None) is getattr(right.meta["val"], "dtype", None)
        and has_same_values(left.args, right.args, depth - 1)
    )


def find_nodes_between(source: Node, output: Node) -> set[Node]:
    """Return the nodes on the paths from `source` to `output`, with `output` but not `source`."""
    ancestors: set[Node] = set()
    stack = [output]
    while stack:
        if (node := stack.pop()) > source and node not in ancestors:
            ancestors.add(node)
            stack += node.all_input_nodes
    between = {source}
    for node in sorted(ancestors):
        if not between.isdisjoint(list_data_inputs(node)):
            between.add(node)
    return between - {source}


def list_data_inputs(node: Node) -> list[Node]:
    """Return the inputs of `node` whose elements it reads."""
    if get_op_name(node) in ("type_as", "expand_as", "view_as", "reshape_as"):
        return [get_input(node)]
    return node.all_input_nodes


def list_users(node: Node) -> list[Node]:
    """Return the nodes that read the elements of `node`."""
    return [user for user in node.users if node in list_data_inputs(user)]


def is_used_only_by(nodes: Iterable[Node], users: Collection[Node]) -> bool:
    return all(user in users for node in nodes for user in list_users(node))
