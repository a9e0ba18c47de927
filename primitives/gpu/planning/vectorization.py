"""Checks whether a layout can be accessed in vectors of a given width."""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.gpu.pipeline_buffers import get_alignment_reference
from primkey.primitives.gpu.resources import MAX_VECTOR_WIDTH
from primkey.primitives.keys import Access, DataType, GpuVariant, Pattern
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_min, specialize_value

MAX_ACCESS_BYTES = 16  # of one load or store instruction
MIN_PEELED_SEGMENT_VECTORS = 8  # in a shorter segment, the head and tail take most of the time


class LayoutVariant(NamedTuple):
    """A kernel variant, and the view of the problem that it runs."""

    layout: IndexLayout
    variant: GpuVariant


class Declined(NamedTuple):
    """The result of a failed support check. `primkey explain` prints `reason`."""

    reason: str


def get_max_vector_width(layout: IndexLayout) -> int:
    """Return the number of elements of x in the widest vector."""
    if layout.kernel.arithmetic is DataType.f64:
        return 2
    return min(MAX_ACCESS_BYTES // layout.get_item_bytes("x"), MAX_VECTOR_WIDTH)


def compute_fold_factor(segment_size: int, width: int) -> int:
    """Return the fewest segments of `segment_size` that fill vectors of `width`, a power of two."""
    return width // select_min(segment_size & -segment_size, width)


def check_vector_support(layout: IndexLayout, variant: GpuVariant) -> IndexLayout | Declined:
    """Return `layout` if each contiguous segment consists of aligned vectors of `variant`.

    A channels-last layout is folded if necessary: adjacent positions are joined into one row.
    """
    width = variant.vector
    if layout.inner_size % width:
        if layout.kernel.pattern is Pattern.columns:
            fold_factor = specialize_value(compute_fold_factor(layout.inner_size, width))
            if folded := layout.fold_spatial(fold_factor, variant.hoisted):
                return check_vector_support(folded, variant)
        return Declined(
            f"segments of {layout.inner_size} contiguous elements are not a multiple of {width}"
        )
    for arg_name, arg in layout.arg_layouts.items():
        alignment = min(MAX_ACCESS_BYTES, width * layout.get_item_bytes(arg_name))
        strides = layout.get_strides(arg_name)
        is_vectorized = (
            arg.access in (Access.contiguous, Access.rotary)
            and arg_name not in variant.hoisted
            and not (variant.realigned and arg_name in variant.staged)
        )
        if is_vectorized and any(stride % alignment for stride in strides):
            return Declined(
                f"the byte strides {strides} of {arg_name} are not multiples of {alignment}"
            )
    return layout


def check_peeling_support(layout: IndexLayout, variant: GpuVariant) -> IndexLayout | Declined:
    """Return `layout` with each segment split into aligned vectors and a peeled head and tail.

    The aligned part has as many vectors as every segment has, whatever its start address.
    """
    width = variant.vector

    def list_misalignments(arg_name: str) -> list[int]:
        item_bytes = layout.get_item_bytes(arg_name)
        return [stride // item_bytes % width for stride in layout.arg_layouts[arg_name].strides]

    aligned_size = ((layout.spatial_size + 1) // width - 1) * width
    if aligned_size < MIN_PEELED_SEGMENT_VECTORS * width:
        return Declined(
            f"segments of {layout.spatial_size} contiguous elements have fewer than "
            f"{MIN_PEELED_SEGMENT_VECTORS} aligned vectors"
        )
    reference = get_alignment_reference(layout.kernel, variant)
    for arg_name, arg in layout.arg_layouts.items():
        if (
            arg.access is Access.contiguous
            and not (variant.realigned and arg_name in variant.staged)
            and list_misalignments(arg_name) != list_misalignments(reference)
        ):
            return Declined(f"the segments of {arg_name} and {reference} have different alignments")
    return layout._replace(
        spatial_size=aligned_size, peeled_size=layout.spatial_size - aligned_size
    )
