"""Matches rotary position embeddings: x * cos + rotate(x) * sin, half-split or interleaved."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from operator import getitem
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from .nodes import (
    HALF_DTYPES,
    bind_arguments,
    can_represent,
    get_dtype,
    get_input,
    get_op_name,
    get_shape,
    is_float_tensor,
    is_same_shape,
    is_same_size,
    list_users,
    strip_exact_copies,
)
from .plan import Op, Operand, make_cast
from .pointwise import parse_binary
from .views import View, parse_view, transform_operand


class _Columns(NamedTuple):
    """The elements `source[..., indices]`."""

    source: Node
    indices: range


class RotationMatch(NamedTuple):
    """`output` is `source` with as many leading columns rotated as `cos` and `sin` have."""

    source: Node
    output: Node
    addition: Node
    cos: Node
    sin: Node
    is_interleaved: bool

    def make_ops(self, views: Sequence[View]) -> list[Op] | None:
        """Return the ops, for `views` that lead from the shape of `source` to that of x."""
        width = get_shape(self.source)[-1]
        for view in views:
            is_last = view.permutation is None or view.permutation[-1] == len(view.shape) - 1
            if not (is_last and is_same_size(view.shape[-1], width)):
                return None
        tables = [_transform_table(table, width, views) for table in (self.cos, self.sin)]
        if tables[0] is None or tables[1] is None:
            return None
        dtype = get_dtype(self.addition)
        keywords = (("product_dtype", dtype),) if dtype in HALF_DTYPES else ()
        rope = Op("rope", (self.is_interleaved,), (tables[0], tables[1]), (), keywords)
        return [rope, make_cast(dtype)] if keywords else [rope]


def _transform_table(table: Node, width: Any, views: Sequence[View]) -> Operand | None:
    *leading_sizes, table_width = get_shape(table)
    if (table_views := transform_operand((*leading_sizes, width), views)) is None:
        return None
    table_views = [
        View((*view.source_shape[:-1], table_width), (*view.shape[:-1], table_width), view[2])
        for view in table_views
    ]
    while view := parse_view(table := strip_exact_copies(table)):
        table_views.insert(0, view)
        table = get_input(table)
    return Operand(table, tuple(table_views))


def _is_last_axis(axis: int, node: Node) -> bool:
    return axis in (-1, len(get_shape(node)) - 1)


def _parse_selection(node: Node) -> tuple[Node, slice] | None:
    """Return the source and the slice of its last axis that one step of indexing gives."""
    parent = get_input(node) if node.target is getitem else node
    name = get_op_name(parent)
    if name not in ("slice", "chunk", "split", "split_with_sizes", "unbind", "select"):
        return None
    arguments = bind_arguments(parent)
    source, axis = arguments["self"], arguments["dim"]
    index: Any = arguments.get("index", node.args[1] if node is not parent else None)
    if name in ("unbind", "select"):  # of a reshape that splits the last axis in two
        if not (view := parse_view(source)) or view.permutation or not isinstance(index, int):
            return None
        rank = len(view.shape)
        if rank < 2 or not is_same_shape(view.shape[:-2], view.source_shape[:-1]):
            return None
        outer_size, inner_size = view.shape[-2:]
        if not (isinstance(outer_size, int) and isinstance(inner_size, int)):
            return None
        if axis % rank == rank - 1:
            return get_input(source), slice(index % inner_size, None, inner_size)
        start = index % outer_size * inner_size
        is_outer = axis % rank == rank - 2
        return (get_input(source), slice(start, start + inner_size)) if is_outer else None
    if not _is_last_axis(axis, source):
        return None
    if name == "slice":
        bounds = [arguments[bound] for bound in ("start", "end", "step")]
    else:
        widths = [part.shape[-1] for part in parent.meta["val"]]
        bounds = [sum(widths[:index]), sum(widths[: index + 1]), 1]
    is_static = all(bound is None or isinstance(bound, int) for bound in bounds)
    return (source, slice(*bounds)) if is_static else None


def parse_columns(node: Node) -> _Columns | None:
    """Return `node` as columns of the earliest tensor that it is a selection of."""
    node = strip_exact_copies(node)
    if not get_shape(node) or not isinstance(width := get_shape(node)[-1], int):
        return None
    selection = _parse_selection(node)
    if selection is None or (outer := parse_columns(selection[0])) is None:
        return _Columns(node, range(width))
    return _Columns(outer.source, outer.indices[selection[1]])


def _parse_pair(node: Node, name: str) -> tuple[Node, Node] | None:
    """Return the two tensors that `node` concatenates or stacks along its last axis."""
    if get_op_name(node) != name or not _is_last_axis(bind_arguments(node)["dim"], node):
        return None
    parts = get_input(node)
    return (parts[0], parts[1]) if len(parts) == 2 and all(map(is_float_tensor, parts)) else None


def _find_interleaving(rotated: Node, columns: _Columns) -> bool | None:
    """Return whether `rotated` rotates adjacent pairs of `columns`. None if it is no rotation."""
    rotated = strip_exact_copies(rotated)
    source, indices = columns
    view = parse_view(rotated)
    if is_interleaved := view is not None and view.permutation is None:
        parts = _parse_pair(get_input(rotated), "stack")
        expected = indices[1::2], indices[::2]
    else:
        parts = _parse_pair(rotated, "cat")
        expected = indices[len(indices) // 2 :], indices[: len(indices) // 2]
    if parts is None or get_op_name(parts[0]) != "neg" or len(indices) % 2:
        return None
    actual = parse_columns(get_input(parts[0])), parse_columns(parts[1])
    return is_interleaved if actual == tuple(_Columns(source, each) for each in expected) else None


def _match_rotation(addition: Node) -> RotationMatch | None:
    terms = parse_binary(addition, "add")
    for cos_term, sin_term in (terms, terms[::-1]) if terms else ():
        cos_factors, sin_factors = parse_binary(cos_term, "mul"), parse_binary(sin_term, "mul")
        if not (cos_factors and sin_factors):
            return None
        if not all(map(is_float_tensor, factors := (*cos_factors, *sin_factors))):
            return None
        dtype, shape = get_dtype(addition), get_shape(addition)
        if get_dtype(cos_term) is not dtype or get_dtype(sin_term) is not dtype or not shape:
            return None
        if not all(can_represent(dtype, get_dtype(factor)) for factor in factors):
            return None
        for (x, cos), (rotated, sin) in product(
            (cos_factors, cos_factors[::-1]), (sin_factors, sin_factors[::-1])
        ):
            if (
                all(is_same_shape(get_shape(each), shape) for each in (x, rotated))
                and all(is_same_shape(get_shape(each)[-1:], shape[-1:]) for each in (cos, sin))
                and (columns := parse_columns(x)) is not None
                and (is_interleaved := _find_interleaving(rotated, columns)) is not None
            ):
                output = _find_output(addition, columns)
                source = strip_exact_copies(x) if output is addition else columns.source
                return RotationMatch(source, output, addition, cos, sin, is_interleaved)
    return None


def _find_output(addition: Node, columns: _Columns) -> Node:
    """Return the node that appends the columns that are not rotated, or else `addition`."""
    all_indices = range(int(get_shape(columns.source)[-1]))
    rotated_count = len(columns.indices)
    if columns.indices == all_indices[:rotated_count]:
        for user in list_users(addition):
            if (
                (parts := _parse_pair(user, "cat"))
                and parts[0] is addition
                and get_dtype(user) is get_dtype(addition)
                and parse_columns(parts[1]) == (columns.source, all_indices[rotated_count:])
            ):
                return user
    return addition


def find_rotations(graph: Graph) -> dict[Node, RotationMatch]:
    """Return the rotations of `graph`, keyed by the tensor that each rotates."""
    return {match.source: match for match in map(_match_rotation, graph.nodes) if match}
