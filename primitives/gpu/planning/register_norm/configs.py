"""Enumerates the variants and launch configurations of the register norm kernel."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd

from primkey.primitives.gpu.params import WARP_SIZE
from primkey.primitives.gpu.planning.launch_plan import Candidate
from primkey.primitives.gpu.planning.occupancy import (
    MIN_THREADS_PER_SM,
    count_usable_sms,
    has_sm90_features,
)
from primkey.primitives.gpu.planning.traffic import select_staged_args
from primkey.primitives.gpu.planning.vectorization import (
    Declined,
    LayoutVariant,
    check_vector_support,
    compute_fold_factor,
    get_max_vector_width,
)
from primkey.primitives.keys import GpuSync, GpuVariant, HwParams, Pattern
from primkey.primitives.lowering.layout import AFFINE_ARGS, IndexLayout
from primkey.primitives.lowering.operand_grads import has_apply_pass_grads
from primkey.primitives.utils.integer_math import ceil_div, next_power_of_two, round_up
from primkey.serial import replace

from .planner import count_tile_vectors

MAX_GRAD_ACCUMULATORS = 32  # per thread, limited by registers
MAX_GROUPS_PER_THREAD = 4  # each reduction group needs its own shuffles and division
MAX_FOLDED_SEGMENT = 512  # elements in the fewest segments that are whole vectors
CLUSTER_SIZES = (2, 3, 4, 6, 8)
MIN_CLUSTER_BLOCK_THREADS = 128


def _list_coefficient_args(layout: IndexLayout) -> tuple[str, ...]:
    return tuple(name for name in ("mean", "variance", *AFFINE_ARGS) if name in layout.arg_layouts)


def list_variants(layout: IndexLayout, hw: HwParams) -> list[LayoutVariant]:
    """Return the variants for `layout`, widest first. The last accepts any size and alignment."""
    kernel = layout.kernel
    # With given statistics a tile is no whole channel. It has no table of coefficients to save.
    if (has_apply_pass_grads(kernel) and kernel.given_stats) or kernel.saves_coefficients:
        return []
    max_width = get_max_vector_width(layout)
    has_group_per_lane = kernel.pattern is Pattern.columns and layout.channels_per_group == 1
    if has_group_per_lane:
        max_width = gcd(layout.channel_count, max_width)
        if not kernel.given_stats:
            max_width = gcd(max_width, MAX_GROUPS_PER_THREAD)
    elif kernel.pattern is Pattern.columns:
        max_width = gcd(layout.channels_per_group, max_width)
    vector_unroll = 2 if kernel.given_stats else 4
    variants = (
        GpuVariant(
            vector=width,
            unroll=vector_unroll if width > 1 else 8,
            staged=select_staged_args(layout),
            resident=True,
            hopper=has_sm90_features(hw),
            lanewise=has_group_per_lane and width > 1,
        )
        for width in dict.fromkeys((max_width, 1))
        if width * len(kernel.reduced_grads) <= MAX_GRAD_ACCUMULATORS
    )
    entries = [LayoutVariant(layout, variant) for variant in variants]
    if kernel.given_stats and layout.reduces_batch and not kernel.backward and max_width > 1:
        periodic = replace(entries[0].variant, hoisted=_list_coefficient_args(layout))
        if has_group_per_lane:
            entries[0] = LayoutVariant(layout, periodic)
        elif channels_last := layout.to_channels_last():
            entries.insert(1, LayoutVariant(channels_last, periodic))
    return entries


def check_support(layout: IndexLayout, variant: GpuVariant) -> IndexLayout | Declined:
    """Return `layout` if it consists of vectors of `variant`, or the reason why it does not."""
    if variant.hoisted and not variant.lanewise:
        # Ranking specializes the segment size, which the upper limit confines to small images.
        size = layout.channels_per_weight
        if (
            size < variant.vector
            or size * compute_fold_factor(size, variant.vector) > MAX_FOLDED_SEGMENT
        ):
            return Declined(f"segments of {size} contiguous elements are too short or too long")
        if layout.inner_size % variant.vector:
            return Declined(f"samples of {layout.inner_size} elements are not whole vectors")
    return check_vector_support(layout, variant)


def _iterate_cluster_candidates(
    layout: IndexLayout, variant: GpuVariant, hw: HwParams
) -> Iterator[Candidate]:
    """Yield the candidates whose thread groups are clusters, if one wave holds all of those.

    In a second wave they measured slower than the channel norm kernel.
    """
    vector_count = count_tile_vectors(layout, variant)
    group_count = layout.element_count // layout.reduction_size
    has_few_registers = len(layout.list_full_size_args()) - ("sum" in layout.arg_layouts) <= 2
    has_few_registers &= layout.kernel.pattern is Pattern.rows
    threads_per_sm = 768 if has_few_registers else MIN_THREADS_PER_SM
    for size in CLUSTER_SIZES:
        threads = ceil_div(vector_count, variant.unroll * size * WARP_SIZE) * WARP_SIZE
        wave_size = count_usable_sms(hw, size) * (threads_per_sm // threads)
        is_valid = MIN_CLUSTER_BLOCK_THREADS <= threads <= MIN_THREADS_PER_SM
        if is_valid and group_count * size <= wave_size:
            capacity = round_up(vector_count, threads * size) * variant.vector
            yield Candidate(variant, threads, 1, capacity, size, GpuSync.cluster)


def iterate_candidates(
    layout: IndexLayout, variant: GpuVariant, hw: HwParams
) -> Iterator[Candidate]:
    """Yield the candidates of `variant`. `make_plan` describes their fields."""
    vector_count = count_tile_vectors(layout, variant)
    for vectors_per_thread in (1, variant.unroll // 2, variant.unroll):
        if layout.kernel.given_stats:
            for threads in (128, 256):
                yield Candidate(variant, threads, 1, threads * vectors_per_thread * variant.vector)
            continue
        thread_group_size = ceil_div(vector_count, vectors_per_thread)
        if thread_group_size <= WARP_SIZE:
            thread_group_size = next_power_of_two(thread_group_size)
            block_sizes = [32, 128, 512]
        else:
            thread_group_size = round_up(thread_group_size, WARP_SIZE)
            block_sizes = [thread_group_size] if thread_group_size <= MIN_THREADS_PER_SM else []
        capacity = round_up(vector_count, thread_group_size) * variant.vector
        for threads in block_sizes:
            yield Candidate(variant, threads, threads // thread_group_size, capacity)
    kernel = layout.kernel
    if variant.hopper and not (variant.lanewise or kernel.backward or kernel.given_stats):
        yield from _iterate_cluster_candidates(layout, variant, hw)


def rescale_candidate(layout: IndexLayout, candidate: Candidate, hw: HwParams) -> Candidate | None:
    """Return `candidate` with a thread group that just holds a reduction group of `layout`.

    A group of several warps keeps its vectors per thread, and a smaller one or a cluster its size.
    """
    if layout.kernel.given_stats:
        return candidate
    variant = candidate.variant
    vector_count = count_tile_vectors(layout, variant)
    threads = candidate.threads
    cluster_size = candidate.sample_block
    thread_group_size = threads * cluster_size // candidate.channel_block
    if thread_group_size > WARP_SIZE and cluster_size == 1:
        vectors_per_thread = candidate.spatial_block // (threads * variant.vector)
        threads = ceil_div(vector_count, vectors_per_thread * WARP_SIZE) * WARP_SIZE
        thread_group_size = threads
    if threads > MIN_THREADS_PER_SM or vector_count > thread_group_size * variant.unroll:
        return None
    capacity = round_up(vector_count, thread_group_size) * variant.vector
    return candidate._replace(threads=threads, spatial_block=capacity)
