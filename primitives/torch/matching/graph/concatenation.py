"""Moves a rotation before the concatenation of its input, so that each part's norm can fuse it.

Joint attention normalizes text and image tokens separately, concatenates them, and rotates that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .nodes import (
    bind_arguments,
    create_call_node,
    find_nodes_between,
    get_dtype,
    get_op_name,
    get_shape,
    get_tensor,
    is_copy,
    is_same_size,
    is_used_only_by,
    list_users,
)
from .rotation import RotationMatch

_aten = torch.ops.aten


def rotate_part(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The target of the node that stands for the rotation of one part, until a call absorbs it."""
    raise TypeError("the rotation of a concatenated tensor was not fused")


def select_rows(table: Tensor, axis: int, sizes: Sequence[Any]) -> Tensor:
    """Return the last of the consecutive parts of `table` that have `sizes` on `axis`."""
    return table.narrow(axis, sum(sizes[:-1]), sizes[-1])


def distribute_rotation(
    rotation: RotationMatch, can_rotate: Callable[[Node], bool]
) -> list[RotationMatch]:
    """Rotate each part of the source of `rotation` instead, if `can_rotate` holds for all parts."""
    source, output = rotation.source, rotation.output
    if get_op_name(source) != "cat":
        return []
    parts, rank = bind_arguments(source)["tensors"], len(get_shape(source))
    axis = bind_arguments(source)["dim"] % rank - rank
    nodes = find_nodes_between(source, output)
    if (
        axis == -1
        or len(set(parts)) < len(parts)
        or not nodes.isdisjoint((rotation.cos, rotation.sin))
        or not is_used_only_by({source, *nodes} - {output}, nodes)
        or not is_used_only_by(parts, [source])
        or not all(get_dtype(part) is get_dtype(source) and can_rotate(part) for part in parts)
    ):
        return []
    users = list_users(output)
    if len(users) == 1 and is_copy(users[0]):  # the rounding of a rotation in float32
        output = users[0]

    def add_node(target: Callable[..., Any], value: Tensor, *args: Any) -> Node:
        with output.graph.inserting_before(output):
            node = create_call_node(output.graph, target, args, {})
        node.meta["val"] = value
        return node

    def select_part(table: Node, sizes: Sequence[Any]) -> Node:
        shape = get_shape(table)
        if len(shape) < -axis or is_same_size(shape[axis], 1):
            return table
        rows = select_rows(get_tensor(table), axis, sizes)
        return add_node(select_rows, rows, table, axis, sizes)

    rotations = []
    lengths = tuple(get_shape(part)[axis] for part in parts)
    for index, part in enumerate(parts):
        sizes = lengths[: index + 1]
        cos, sin = (select_part(table, sizes) for table in (rotation.cos, rotation.sin))
        value = torch.empty_like(get_tensor(part), dtype=get_dtype(output))
        rotated = add_node(rotate_part, value, part, cos, sin)
        rotations.append(rotation._replace(source=part, output=rotated, cos=cos, sin=sin))
    rotated_parts = [each.output for each in rotations]
    output.replace_all_uses_with(
        add_node(_aten.cat.default, get_tensor(output), rotated_parts, axis)
    )
    return rotations
