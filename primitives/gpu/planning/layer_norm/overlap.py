"""Plans the prefetches of a layer norm launch, and its overlap with the next kernel."""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.gpu.planning.launch_plan import Candidate
from primkey.primitives.gpu.planning.traffic import L2_USABLE_FRACTION, Traffic
from primkey.primitives.gpu.row_resources import (
    is_light_kernel,
    list_column_args,
    list_early_column_args,
)
from primkey.primitives.keys import HwParams
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_value
from primkey.primitives.utils.integer_math import ceil_div

# How far ahead of its loads a forward pass prefetches. 15 to 30 KB measured alike on an H100.
PREFETCH_BYTES_PER_SM = 24 << 10
# With fewer blocks, a plain RMS norm takes less time than a triggered launch can.
MIN_LIGHT_TRIGGER_BLOCKS = 16


class Overlap(NamedTuple):
    """Two fields of `LayerNormParams`, and one of the main `Launch`. They may be symbolic."""

    prefetch_blocks: int
    prefetch_distance: int
    triggers_next_launch: bool


def plan_overlap(
    layout: IndexLayout, candidate: Candidate, traffic: Traffic, block_count: int, hw: HwParams
) -> Overlap:
    """Return the overlap of a launch of `block_count` blocks. It changes no result.

    A triggered kernel starts on whichever SMs are free, with cold caches. That measured slower for
    a single block, for weights that are loaded late, and for blocks that loop over rows.
    """
    kernel, variant = layout.kernel, candidate.variant
    is_small = traffic.moved_bytes <= int(L2_USABLE_FRACTION * hw.l2_bytes)
    can_trigger = is_small & (block_count > 1)
    if kernel.backward:
        has_finalize_launch = kernel.summed and not candidate.column_block
        is_single_pass = not has_finalize_launch and candidate.sample_block == 1
        return Overlap(0, 0, can_trigger & is_single_pass)
    has_late_args = list_early_column_args(kernel, variant) != list_column_args(kernel, variant)
    # An SM's L1 cache keeps the weights for its later blocks, but not other samples' operands.
    prefetch_blocks = select_value(
        has_late_args and layout.batch_size > 1, block_count, hw.sm_count
    )
    distance = layout.batch_size * layout.channel_count  # past the last row, so no prefetch
    if variant.hopper:  # in an older GPU's smaller L2 cache, a row could be evicted before its use
        row_bytes = layout.spatial_size * sum(map(layout.get_item_bytes, variant.staged))
        distance = ceil_div(PREFETCH_BYTES_PER_SM * hw.sm_count, row_bytes)
    if is_light_kernel(kernel, variant) and len(variant.staged) == 1:
        can_trigger &= block_count >= MIN_LIGHT_TRIGGER_BLOCKS
    return Overlap(prefetch_blocks, distance, can_trigger & (not has_late_args))
