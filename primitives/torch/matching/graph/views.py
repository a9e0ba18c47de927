"""Reshapes and permutations, and how they transform broadcast operands and memory layouts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from torch.fx import Node

from .nodes import (
    Shape,
    Size,
    bind_arguments,
    get_input,
    get_op_name,
    get_shape,
    get_size_hint,
    get_tensor,
    is_float_tensor,
    is_same_shape,
    is_same_size,
    pad_shape,
)

type AxisOrder = list[int]  # the axes whose size is not 1, by decreasing stride

_RESHAPE_OPS = frozenset(
    {"view", "_unsafe_view", "reshape", "view_as", "reshape_as"}
    | {"flatten", "unflatten", "squeeze", "unsqueeze"}
)


class View(NamedTuple):
    """A permutation of the axes of `source_shape`, or without `permutation` a reshape."""

    source_shape: Shape
    shape: Shape
    permutation: tuple[int, ...] | None = None

    def invert(self) -> View:
        order = self.permutation
        inverse = None if order is None else tuple(map(order.index, range(len(order))))
        return View(self.shape, self.source_shape, inverse)


def make_permutation(shape: Shape, permutation: Iterable[int]) -> View:
    order = tuple(permutation)
    return View(shape, tuple(shape[axis] for axis in order), order)


def invert_views(views: Sequence[View]) -> list[View]:
    return [view.invert() for view in reversed(views)]


def parse_view(node: Node) -> View | None:
    """Return the view that `node` takes of its input, or None if it is another operator."""
    name = get_op_name(node)
    if not (name and node.args and is_float_tensor(node) and is_float_tensor(get_input(node))):
        return None
    source_shape, shape = get_shape(get_input(node)), get_shape(node)
    arguments = bind_arguments(node)
    rank = len(shape)
    if name in _RESHAPE_OPS and "dtype" not in arguments:
        return View(source_shape, shape)
    if name in ("slice", "expand", "expand_as") and is_same_shape(source_shape, shape):
        is_whole = name != "slice" or (arguments["end"] is None or arguments["end"] >= 2**62)
        return View(source_shape, shape) if is_whole else None
    order = [*range(rank)]
    if name == "permute":
        order = [axis % rank for axis in arguments["dims"]]
    elif name in ("transpose", "swapaxes", "swapdims") and rank:
        first, second = [*arguments.values()][1:]
        order[first], order[second] = order[second], order[first]
    elif name in ("movedim", "moveaxis") and isinstance(arguments["source"], int):
        moved_axis = order.pop(arguments["source"])
        order.insert(arguments["destination"] % rank, moved_axis)
    else:
        return None
    return make_permutation(source_shape, order)


def list_non_unit_axes(shape: Shape) -> list[int]:
    """Return the axes whose size is not 1."""
    return [axis for axis, size in enumerate(shape) if not is_same_size(size, 1)]


def _split_reshape(view: View) -> list[tuple[list[int], list[int]]]:
    """Return the smallest groups of source axes and result axes that hold the same elements."""
    source_axes, axes = list_non_unit_axes(view.source_shape), list_non_unit_axes(view.shape)
    groups = []
    while source_axes and axes:
        for source_count, count in product(range(1, len(source_axes) + 1), range(1, len(axes) + 1)):
            source_size: Any = prod([view.source_shape[a] for a in source_axes[:source_count]])
            if is_same_size(source_size, prod([view.shape[axis] for axis in axes[:count]])):
                break
        groups.append((source_axes[:source_count], axes[:count]))
        source_axes, axes = source_axes[source_count:], axes[count:]
    return groups


def transform_operand(shape: Shape, views: Sequence[View]) -> list[View] | None:
    """Return the views of an operand of `shape` that follow `views` of the tensor it broadcasts to.

    Return None if a reshape merges or splits axes of which the operand has only some.
    """
    operand_views = []
    for view in views:
        padded = pad_shape(shape, len(view.source_shape))
        operand_views.append(View(shape, padded))
        if view.permutation is not None:
            operand_views.append(make_permutation(padded, view.permutation))
        else:
            sizes: list[Size] = [1] * len(view.shape)
            for source_axes, axes in _split_reshape(view):
                is_broadcast = [is_same_size(padded[axis], 1) for axis in source_axes]
                if any(is_broadcast) != all(is_broadcast):
                    return None
                for axis in () if is_broadcast[0] else axes:
                    sizes[axis] = view.shape[axis]
            operand_views.append(View(padded, tuple(sizes)))
        shape = operand_views[-1].shape
    return operand_views


def simplify_views(views: Sequence[View]) -> list[View]:
    """Return the shortest equivalent of `views` that merging adjacent views gives."""
    simplified: list[View] = []
    for view in views:
        if view.permutation is not None:
            if simplified and (previous := simplified[-1].permutation) is not None:
                order = [previous[axis] for axis in view.permutation]
                view = make_permutation(simplified.pop().source_shape, order)
            moved = [(view.permutation or ())[axis] for axis in list_non_unit_axes(view.shape)]
            if moved == sorted(moved):
                view = View(view.source_shape, view.shape)
        if view.permutation is None and simplified and simplified[-1].permutation is None:
            view = View(simplified.pop().source_shape, view.shape)
        if view.permutation is not None or not is_same_shape(view.source_shape, view.shape):
            simplified.append(view)
    return simplified


def get_axis_order(node: Node) -> AxisOrder:
    """Return the memory layout of `node`. A symbolic stride counts as its example value."""
    hints = [*map(get_size_hint, get_tensor(node).stride())]
    return sorted(list_non_unit_axes(get_shape(node)), key=lambda axis: -hints[axis])


def transform_axis_order(order: AxisOrder, views: Sequence[View]) -> AxisOrder | None:
    """Return the layout of `views` of a dense tensor in `order`, or None if one needs a copy."""
    for view in views:
        if view.permutation is not None:
            order = [view.permutation.index(axis) for axis in order]
            continue
        axes_by_position = {}
        for source_axes, axes in _split_reshape(view):
            position = order.index(source_axes[0])
            if order[position : position + len(source_axes)] != source_axes:
                return None
            axes_by_position[position] = axes
        order = [axis for _, axes in sorted(axes_by_position.items()) for axis in axes]
    return order
