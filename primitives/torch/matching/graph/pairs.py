"""Rewrites a rotation that computes the even and the odd columns apart, as Wan's does.

It becomes x * cos + rotate(x) * sin, which has the same bits and which `find_rotations` matches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .nodes import (
    bind_arguments,
    create_call_node,
    get_dtype,
    get_input,
    get_op_name,
    get_shape,
    get_tensor,
)
from .pointwise import parse_binary
from .rotation import parse_columns

_aten = torch.ops.aten


def normalize_rotations(graph: Graph) -> None:
    """Rewrite each such rotation of `graph`, whose nodes hold real tensors."""
    for node in [*graph.nodes]:
        if (parts := _parse_interleaving(node)) and (factors := _parse_products(*parts)):
            with torch.inference_mode(), graph.inserting_before(node):
                rotated = _add_rotation(*factors, get_dtype(node))
            node.replace_all_uses_with(rotated)
            _split_normalized_axis(factors[0])


def _parse_interleaving(node: Node) -> tuple[Node, Node] | None:
    """Return the even and the odd columns of `node`, if it assigns both to a new tensor."""
    parts = []
    for start in (1, 0):
        if get_op_name(node) != "slice_scatter":
            return None
        arguments, shape = bind_arguments(node), get_shape(node)
        columns = range(shape[-1])[arguments["start"] : arguments["end"] : arguments["step"]]
        if arguments["dim"] % len(shape) != len(shape) - 1 or columns != range(start, shape[-1], 2):
            return None
        part = arguments["src"]
        parts.append(get_input(part) if get_op_name(part) == "to" else part)
        node = get_input(node)
    return parts[1], parts[0]


def _parse_products(even: Node, odd: Node) -> tuple[Node, Node, Node] | None:
    """Return x, cos and sin if `even` is x1 * cos - x2 * sin, and `odd` is x1 * sin + x2 * cos."""
    terms = [*(parse_binary(even, "sub") or ()), *(parse_binary(odd, "add") or ())]
    match [parse_binary(term, "mul") for term in terms]:
        case [(Node() as first, Node() as cos), (Node() as second, Node() as sin), *others]:
            if {*others} != {(first, sin), (second, cos)}:
                return None
        case _:
            return None
    if (columns := parse_columns(first)) is None:
        return None
    x, indices = columns.source, range(int(get_shape(columns.source)[-1]))
    is_pair = columns.indices == indices[::2] and parse_columns(second) == (x, indices[1::2])
    has_half_tables = get_shape(cos)[-1:] == get_shape(sin)[-1:] == get_shape(first)[-1:]
    is_uniform = get_shape(even) == get_shape(first) and get_dtype(cos) is get_dtype(sin)
    is_unconverted = get_dtype(first) is get_dtype(second) is get_dtype(x)
    return (x, cos, sin) if is_pair and has_half_tables and is_uniform and is_unconverted else None


def _add_node(graph: Graph, operator: Callable[..., Any], *args: Any) -> Node:
    node = create_call_node(graph, operator, args, {})
    node.meta["val"] = operator(*map_arg(args, get_tensor))
    return node


def _add_rotation(x: Node, cos: Node, sin: Node, dtype: torch.dtype) -> Node:
    def insert_call(operator: Callable[..., Any], *args: Any) -> Node:
        return _add_node(x.graph, operator, *args)

    def interleave_columns(even: Node, odd: Node) -> Node:
        return insert_call(
            _aten.flatten.using_ints, insert_call(_aten.stack.default, [even, odd], -1), -2, -1
        )

    even, odd = (insert_call(_aten.slice.Tensor, x, -1, start, None, 2) for start in range(2))
    rotated = interleave_columns(insert_call(_aten.neg.default, odd), even)
    cos_term = insert_call(_aten.mul.Tensor, x, interleave_columns(cos, cos))
    sin_term = insert_call(_aten.mul.Tensor, rotated, interleave_columns(sin, sin))
    return insert_call(_aten.to.dtype, insert_call(_aten.add.Tensor, cos_term, sin_term), dtype)


def _split_normalized_axis(heads: Node) -> None:
    """If `heads` splits the last axis of an RMS norm, split the input of that norm instead."""
    if get_op_name(heads) != "unflatten" or get_op_name(norm := get_input(heads)) != "rms_norm":
        return
    arguments, sizes = bind_arguments(norm), [*get_shape(heads)[-2:]]
    if get_shape(heads)[:-2] != get_shape(norm)[:-1] or len(arguments["normalized_shape"]) != 1:
        return
    graph = heads.graph
    with torch.inference_mode(), graph.inserting_before(heads):
        x, weight = (
            node and _add_node(graph, _aten.unflatten.int, node, -1, sizes)
            for node in (arguments["input"], arguments["weight"])
        )
        split_norm = _add_node(graph, _aten.rms_norm.default, x, sizes, weight, arguments["eps"])
    if len(norm.users) == 1:
        heads.replace_all_uses_with(split_norm)
