"""Groups problem sizes into classes, each of which the cost model ranks once.

A class is represented by its largest sizes, so a candidate that holds a tile on chip there does so
throughout the class. The representative depends on the class alone, never on the first size seen.
"""

from __future__ import annotations

from primkey.primitives.keys import Access, Pattern
from primkey.primitives.lowering.layout import ArgLayout, IndexLayout
from primkey.primitives.trace.symbolic import select_max, select_value, specialize_value
from primkey.primitives.utils.integer_math import ceil_div, round_up

from .vectorization import LayoutVariant

# The significant bits that tell classes apart: n bits give 2**(n - 1) classes per power of two.
# A class costs milliseconds to rank and trace. tests/benchmarks/size_classes.py measures the loss.
BATCH_BITS = 3
BACKWARD_ROW_BITS = 1
# In small images the size decides whether a reduction group fits in registers. A backward pass
# always has these finer classes: whether x and dy fit in shared memory decides on its launches.
SMALL_IMAGE_BITS, LARGE_IMAGE_BITS = 2, 1
MAX_SMALL_IMAGE_POSITIONS = 4096
FORWARD_ROW_COUNT = 4096  # represents every row count of a forward layer norm
_KEY_MULTIPLIER = 1_000_003


def round_up_size(size: int, significant_bits: int) -> int:
    """Return the smallest number of at least `size` that has at most `significant_bits` bits."""
    last_index = size - 1
    shift = select_max(last_index.bit_length() - significant_bits, 0)
    return ((last_index >> shift) + 1) << shift


def combine_class_sizes(outer_size: int, inner_size: int) -> int:
    """Return a hash of the two sizes that represent a class."""
    return outer_size * _KEY_MULTIPLIER + inner_size


def _compute_class_sizes(layout: IndexLayout) -> tuple[int, int]:
    """Return the representative batch size, and the rows or spatial positions of one sample."""
    if layout.kernel.pattern is not Pattern.layer:
        positions = layout.spatial_size * layout.fold_factor + layout.peeled_size
        is_small = positions <= MAX_SMALL_IMAGE_POSITIONS
        bits = select_value(is_small | layout.kernel.backward, SMALL_IMAGE_BITS, LARGE_IMAGE_BITS)
        return round_up_size(layout.batch_size, BATCH_BITS), round_up_size(positions, bits)
    if not layout.kernel.backward:
        return 1, FORWARD_ROW_COUNT
    if layout.grad_vector_count > 1:
        rows_per_sample = round_up_size(layout.channel_count, BACKWARD_ROW_BITS)
        return round_up_size(layout.batch_size, BATCH_BITS), rows_per_sample
    return 1, round_up_size(layout.batch_size * layout.channel_count, BACKWARD_ROW_BITS)


def compute_class_key(layout: IndexLayout) -> int:
    """Return an integer that is equal for all layouts of one signature and size class."""
    return combine_class_sizes(*_compute_class_sizes(layout))


def _list_per_sample_grads(layout: IndexLayout) -> list[str]:
    """Return the reduced gradients that have a vector for each of several samples."""
    return [
        name
        for name, (_, access, (sample_stride, _)) in layout.arg_layouts.items()
        if access is Access.indexed and sample_stride and layout.batch_size > 1
    ]


def make_representative(entry: LayoutVariant) -> LayoutVariant:
    """Return the vectorized `entry` with plain sizes that represent its class, and guard the class.

    The result is dense, and only for estimates: its tensors still describe the original problem.
    """
    layout, variant = entry
    batch_size, sample_size = map(specialize_value, _compute_class_sizes(layout))
    if layout.kernel.pattern is Pattern.layer:
        channel_count = sample_size
        spatial_size = specialize_value(layout.spatial_size)
    else:
        channel_count = specialize_value(layout.channel_count)
        spatial_size = ceil_div(sample_size, layout.fold_factor)
    if layout.kernel.pattern is Pattern.strided and variant.ragged:  # a tile is one sample
        spatial_size = specialize_value(layout.spatial_size)
    peeled_size = 0
    if layout.kernel.pattern is Pattern.rows:
        spatial_size = round_up(spatial_size, variant.vector)
        if variant.ragged:
            spatial_size -= variant.vector
            peeled_size = variant.vector + 1
    is_channels_last = layout.kernel.pattern is Pattern.columns
    inner_size = channel_count * layout.fold_factor if is_channels_last else spatial_size
    row_stride = (inner_size + peeled_size) * layout.get_item_bytes("x")
    per_sample_grads = _list_per_sample_grads(layout)
    arg_layouts = {
        name: ArgLayout(tensor, access, (int(name in per_sample_grads), row_stride))
        for name, (tensor, access, _) in layout.arg_layouts.items()
    }
    representative = layout._replace(
        arg_layouts=arg_layouts,
        batch_size=batch_size,
        channel_count=channel_count,
        spatial_size=spatial_size,
        channels_per_group=specialize_value(layout.channels_per_group),
        channels_per_weight=specialize_value(layout.channels_per_weight),
        peeled_size=peeled_size,
        scale_block_stride=0,
    )
    return LayoutVariant(representative, variant)


def specialize_layout(layout: IndexLayout) -> IndexLayout:
    """Return `layout` with plain sizes and strides, and guard that they keep their values."""
    arg_layouts = {
        name: ArgLayout(tensor, access, (specialize_value(i_stride), specialize_value(j_stride)))
        for name, (tensor, access, (i_stride, j_stride)) in layout.arg_layouts.items()
    }
    return layout._replace(
        arg_layouts=arg_layouts,
        outer_strides=tuple(map(specialize_value, layout.outer_strides)),
        outer_divisor=specialize_value(layout.outer_divisor),
        batch_size=specialize_value(layout.batch_size),
        channel_count=specialize_value(layout.channel_count),
        spatial_size=specialize_value(layout.spatial_size),
        channels_per_group=specialize_value(layout.channels_per_group),
        scale_block_stride=specialize_value(layout.scale_block_stride),
    )
