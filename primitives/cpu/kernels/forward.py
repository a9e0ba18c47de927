"""The forward kernel of every norm, in two passes over a work item that stays cached.

The first pass computes statistics (`statistics.py`) and fills the coefficient table; given
statistics replace it. The second pass normalizes, applies the post-ops, quantizes and stores.
"""

from __future__ import annotations

from primkey.primitives.codegen.coefficient_table import MEAN_RSTD_ROWS, SCALE_SHIFT_ROWS
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import MeanRstd, ScaleShift
from primkey.primitives.cpu.codegen.frontend import Int64, as_int, device_function
from primkey.primitives.cpu.params import PHASE_APPLY, PHASE_COMBINE, PHASE_PREPARE, PHASE_REDUCE
from primkey.primitives.cpu.traits import get_cached_input_dtype
from primkey.primitives.keys import QuantMode

from . import statistics
from .context import KernelContext, KernelFunction, TaskFunction
from .input_cache import load_cached_input
from .kernel_builder import KernelBuilder
from .scaled_output import build_scaled_task
from .tasks import build_apply_task, build_entry_point, build_prepare_task
from .vector_loops import build_store_loop

type Coefficients = MeanRstd | ScaleShift


def build_kernel(builder: KernelBuilder) -> KernelFunction:
    has_dynamic_scales = builder.kernel.scaling is not QuantMode.static_sazp
    tasks = {PHASE_APPLY: (build_scaled_task if has_dynamic_scales else _build_store_task)(builder)}
    if builder.kernel.given_stats:
        tasks[PHASE_PREPARE] = build_prepare_task(builder)
    else:
        tasks[PHASE_REDUCE] = (
            statistics.build_channels_last_reduce_task(builder)
            if builder.is_channels_last
            else statistics.build_channels_first_reduce_task(builder)
        )
        tasks[PHASE_COMBINE] = statistics.build_combine_task(builder)
    return build_entry_point(builder, tasks)


def _load_segment_coefficients(
    builder: KernelBuilder, ctx: KernelContext, j: Int64
) -> Coefficients:
    channel = j - ctx.first_channel
    if builder.is_layer_norm:
        return MeanRstd(*builder.load_coefficients(ctx, MEAN_RSTD_ROWS, channel))
    return ScaleShift(*builder.load_coefficients(ctx, SCALE_SHIFT_ROWS, channel))


def _build_store_task(builder: KernelBuilder) -> TaskFunction:
    """Build the apply task for outputs with no scale or a given one."""

    def load_coefficients(ctx: KernelContext, batch: None, j: Int64) -> Coefficients | None:
        # Channels-last coefficients vary along the segment, so each fragment loads its own.
        return None if builder.is_channels_last else _load_segment_coefficients(builder, ctx, j)

    def store_output(
        ctx: KernelContext, fragment: Fragment, coefficients: Coefficients | None
    ) -> None:
        _, _, k, valid_lanes = fragment.coord
        y = fragment.compute_output(
            coefficients
            or builder.load_scale_shift(ctx, as_int(k), fragment.lanes, as_int(valid_lanes))
        )
        fragment.store_output(y)

    def store_from_cache(
        ctx: KernelContext, fragment: Fragment, coefficients: Coefficients | None
    ) -> None:
        load_cached_input(ctx, fragment)
        store_output(ctx, fragment, coefficients)

    store_segments = build_store_loop(builder, load_coefficients, store_output)
    if not get_cached_input_dtype(builder.kernel):
        return build_apply_task(builder, store_segments)
    store_cached_segments = build_store_loop(builder, load_coefficients, store_from_cache)

    @device_function
    def dispatch_segments(
        ctx: KernelContext, batch: None, i: Int64, j: Int64, j_end: Int64, k: Int64, k_end: Int64
    ) -> None:
        if ctx.params.input_cache_offset:
            store_cached_segments(ctx, batch, i, j, j_end, k, k_end)
        else:
            store_segments(ctx, batch, i, j, j_end, k, k_end)

    return build_apply_task(builder, dispatch_segments)
