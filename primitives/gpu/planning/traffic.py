"""Determines the memory traffic of a problem, and which of its inputs a kernel stages on chip."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from primkey.primitives.gpu.resources import compute_slot_bytes
from primkey.primitives.keys import GpuVariant, Pattern
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.lowering.operand_grads import list_unread_operands

L2_USABLE_FRACTION = 0.5  # of the L2 cache, that can retain data for a second pass
MAX_STAGED_ARGS = 4  # further full-size inputs are loaded where they are used
MAX_STAGED_ROW_ARGS = (
    6  # of a layer norm with pre-ops, such as a gated residual with per-token adaLN
)
_STAGED_FIRST = ("x", "dy", "residual")


class Traffic(NamedTuple):
    """One pass over every full-size argument. It is the same for all candidates of a problem."""

    arg_count: int
    moved_bytes: int


def compute_traffic(layout: IndexLayout) -> Traffic:
    """Return the traffic of `layout`, as if a residual's sum were always stored like the residual.

    A plan fixes the order of summation, so requesting the sum would otherwise change y.
    """
    arg_layouts = {name: arg for name, arg in layout.arg_layouts.items() if name != "sum"}
    if "residual" in arg_layouts:
        arg_layouts["sum"] = arg_layouts["residual"]
    layout = layout._replace(arg_layouts=arg_layouts)
    return Traffic(len(layout.list_full_size_args()), layout.count_moved_bytes())


def select_staged_args(layout: IndexLayout) -> tuple[str, ...]:
    """Return the names of the full-size inputs to stage in registers or shared memory."""
    kernel = layout.kernel
    skipped = [*layout.list_full_size_outputs(), *list_unread_operands(kernel)]
    inputs = [arg_name for arg_name in layout.list_full_size_args() if arg_name not in skipped]
    inputs.sort(key=lambda arg_name: arg_name not in _STAGED_FIRST)
    has_many_args = kernel.pattern is Pattern.layer and kernel.pre_ops
    return tuple(inputs[: MAX_STAGED_ROW_ARGS if has_many_args else MAX_STAGED_ARGS])


def compute_staged_bytes(layout: IndexLayout, variant: GpuVariant, arg_names: Iterable[str]) -> int:
    """Return the bytes of shared memory that hold one vector of each of `arg_names`."""
    return sum(
        compute_slot_bytes(layout.arg_layouts[arg_name].tensor.dtype, variant)
        for arg_name in arg_names
    )
