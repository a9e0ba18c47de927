"""Lowers the *operand pass*, which sums the gradients that a backward kernel cannot reduce.

The pass recomputes each term from x and dy, at the backward kernel's indices (i, j, k). It splits
those indices into *loops*, each of which covers adjacent axes that the operand either varies along
or is broadcast along. The innermost loop of k is the *segment*, which is contiguous in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

from primkey.primitives.keys import Access, NormKernel, Operand, OperandReducer, Pattern
from primkey.primitives.utils.integer_math import compute_magic_multiplier
from primkey.serial import replace

from . import arg_table
from .arg_table import get_arg_spec, get_grad_name
from .layout import ArgLayout, IndexLayout
from .operand_grads import COEFFICIENT_ARGS, PASS_INDEX_BITS, get_varying_axes

# A kernel has at least this many loops of each kind, so that it serves any axes of size 1.
MIN_RESULT_LOOPS, MIN_TERM_LOOPS = 3, 2


class Loop(NamedTuple):
    """`extent` iterations, each of which advances (i, j, k) by `steps`."""

    extent: int
    steps: tuple[int, ...]

    def list_slots(self) -> list[int]:
        """Return the extent, the multiplier and shift that divide by it, and the steps."""
        shift = (self.extent - 1).bit_length()
        multiplier = compute_magic_multiplier(self.extent, shift)
        return [self.extent, multiplier, PASS_INDEX_BITS + shift, *self.steps]


class OperandPass(NamedTuple):
    """One launch of an `OperandReducer`, for the operands of one shape.

    Attributes:
        layout: The arguments of `reducer.norm`. A gradient is dense in the order of the loops.
        result_loops: Those along which the operands vary, innermost first, without the segment.
        term_loops: The same for those along which they are broadcast.
    """

    reducer: OperandReducer
    layout: IndexLayout
    result_loops: list[Loop]
    term_loops: list[Loop]
    segment_size: int

    @property
    def row_count(self) -> int:
        """The iterations of `result_loops`. A *row* is a segment of results, or one sum of one."""
        return prod(loop.extent for loop in self.result_loops)

    @property
    def term_count(self) -> int:
        """The iterations of `term_loops`: the segments of x that each row sums."""
        return prod(loop.extent for loop in self.term_loops)

    @property
    def result_count(self) -> int:
        """The number of elements of one gradient."""
        return self.row_count * (1 if self.reducer.sums_segment else self.segment_size)

    @property
    def needs_coefficients(self) -> bool:
        """Whether the pass reads an output of the backward kernel, and so must follow it."""
        return any(arg_name in COEFFICIENT_ARGS for arg_name in self.layout.arg_layouts)

    def list_slots(self) -> list[int]:
        """Return the launch parameters after the addresses, which `OperandTerms` unpacks."""
        layout = self.layout
        is_strided = layout.kernel.pattern is Pattern.strided
        groups_per_sample = layout.spatial_size if is_strided else layout.channel_count
        return [
            *layout.list_strides(),
            0 if layout.reduces_batch else groups_per_sample,
            layout.channel_count,
            layout.reduction_size,
            *(slot for loop in self.result_loops + self.term_loops for slot in loop.list_slots()),
        ]


def list_operand_passes(layout: IndexLayout) -> list[OperandPass]:
    """Return the passes that sum the gradients of `layout.pass_operands`."""
    names_by_axes: dict[frozenset[int], list[str]] = {}
    for arg_name, operand in layout.pass_operands.items():
        names_by_axes.setdefault(frozenset(get_varying_axes(operand)), []).append(arg_name)
    return [_lower_pass(layout, names, axes) for axes, names in names_by_axes.items()]


def _lower_pass(
    layout: IndexLayout, arg_names: Sequence[str], varying_axes: frozenset[int]
) -> OperandPass:
    dims = layout.arg_layouts["x"].tensor.dims
    loops = []  # innermost first, each with whether the operands vary along it
    for index, index_axes in reversed([*enumerate(layout.axes)]):
        step = 1
        for is_varying, axes in groupby(reversed(index_axes), varying_axes.__contains__):
            extent = prod(dims[axis] for axis in axes)
            steps = tuple(step if each == index else 0 for each in range(3))
            loops.append((is_varying, Loop(extent, steps)))
            step *= extent
    varies_in_segment, segment = loops.pop(0) if layout.axes.k else (True, Loop(1, (0, 0, 1)))
    result_loops, term_loops = (
        _pad_loops([loop for is_varying, loop in loops if is_varying == kind], min_count)
        for kind, min_count in ((True, MIN_RESULT_LOOPS), (False, MIN_TERM_LOOPS))
    )
    pass_layout = _select_arguments(layout, arg_names)
    reducer = OperandReducer(
        pass_layout.kernel,
        tuple(arg_names),
        sums_segment=not varies_in_segment,
        result_loop_count=len(result_loops),
        term_loop_count=len(term_loops),
    )
    return OperandPass(reducer, pass_layout, result_loops, term_loops, segment.extent)


def _pad_loops(loops: list[Loop], min_count: int) -> list[Loop]:
    return loops + [Loop(1, (0, 0, 0))] * (min_count - len(loops))


def _select_arguments(layout: IndexLayout, arg_names: Sequence[str]) -> IndexLayout:
    """Return `layout` with the arguments that the terms of `arg_names` need, and their sums."""
    kernel = layout.kernel
    has_pre_operand = any(get_arg_spec(name).stage is arg_table.Stage.PRE_OP for name in arg_names)

    def is_needed(arg_name: str) -> bool:
        if arg_name in COEFFICIENT_ARGS:
            return has_pre_operand or not kernel.is_row_norm
        # A fragment tells by `dresidual` that x is the saved sum.
        return arg_name == "dresidual" or not get_arg_spec(arg_name).is_output

    arg_layouts = {name: arg for name, arg in layout.arg_layouts.items() if is_needed(name)}
    outer_strides = dict(zip(layout.arg_layouts, layout.outer_strides, strict=False))
    loop_order = [axis for index_axes in layout.axes for axis in index_axes]
    for arg_name in arg_names:
        operand = layout.pass_operands[arg_name]
        order = loop_order + [axis for axis in range(operand.rank) if axis not in loop_order]
        grad_desc = arg_table.make_dense_desc(operand.dims, operand.dtype, order)
        arg_layouts[get_grad_name(arg_name)] = ArgLayout(grad_desc, Access.indexed)
    operands = tuple(
        Operand(name, arg.tensor.dtype, arg.access) for name, arg in arg_layouts.items()
    )
    pass_kernel: NormKernel = replace(kernel, operands=operands, summed=(), group_summed=())
    return layout._replace(
        kernel=pass_kernel,
        arg_layouts=arg_layouts,
        outer_strides=tuple(outer_strides.get(name, 0) for name in arg_layouts if outer_strides),
    )
