"""Decides when a strided norm stages whole samples, which `GpuVariant.ragged` selects."""

from __future__ import annotations

from primkey.primitives.gpu.params import WARP_SIZE
from primkey.primitives.gpu.planning.traffic import select_staged_args
from primkey.primitives.gpu.planning.vectorization import MAX_ACCESS_BYTES, Declined
from primkey.primitives.gpu.resources import MAX_VECTOR_WIDTH
from primkey.primitives.gpu.strided_resources import get_output_name
from primkey.primitives.keys import Access, DataType, GpuVariant
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.utils.integer_math import ceil_div, next_power_of_two
from primkey.serial import replace

from .planner import MAX_THREADS, compute_sample_bytes

MIN_SAMPLES = 32  # a block takes one sample, so fewer leave most SMs idle
# Together, these give a sample at least a warp.
MIN_POSITIONS = 25
MIN_ROW_THREADS = 8


def make_variant(layout: IndexLayout, direct_variant: GpuVariant) -> GpuVariant | None:
    """Return the counterpart of `direct_variant` that stages whole samples, if there is one.

    Only staged inputs and one output may vary by position, and all must have one item size.
    """
    staged = select_staged_args(layout)
    names = {name for name, arg in layout.arg_layouts.items() if arg.access is Access.contiguous}
    if (
        names != {*staged, get_output_name(layout.kernel)}
        or {*map(layout.get_item_bytes, names)} not in ({2}, {4})
        or layout.kernel.arithmetic is DataType.f64
        or direct_variant.row_threads < MIN_ROW_THREADS
        or not direct_variant.resident
    ):
        return None
    return replace(direct_variant, vector=MAX_VECTOR_WIDTH, staged=staged, ragged=True)


def count_block_threads(layout: IndexLayout, variant: GpuVariant) -> int:
    """Count the threads that cover one sample."""
    return next_power_of_two(ceil_div(layout.spatial_size, variant.vector)) * variant.row_threads


def check_support(layout: IndexLayout, variant: GpuVariant) -> IndexLayout | Declined:
    """Return `layout` if it has enough samples, and they are small, dense and aligned."""
    max_positions = min(MAX_THREADS // variant.row_threads, WARP_SIZE) * variant.vector
    if not (
        MIN_POSITIONS <= layout.spatial_size <= max_positions and layout.batch_size >= MIN_SAMPLES
    ):
        return Declined(
            f"staging whole samples needs {MIN_SAMPLES} or more of them, each with "
            f"{MIN_POSITIONS} to {max_positions} positions"
        )
    channel_bytes = layout.spatial_size * layout.get_item_bytes("x")
    for arg_name in (*variant.staged, get_output_name(layout.kernel)):
        sample_stride, channel_stride = layout.get_strides(arg_name)
        is_misaligned = (sample_stride | compute_sample_bytes(layout)) % MAX_ACCESS_BYTES
        if channel_stride != channel_bytes or is_misaligned:
            return Declined(
                f"the samples of {arg_name} are not dense multiples of {MAX_ACCESS_BYTES} bytes"
            )
    return layout
