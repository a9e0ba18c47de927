"""Enumerates the variants and launch configurations of the strided norm kernels."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd

from primkey.primitives.gpu.params import SECTOR_BYTES, WARP_SIZE
from primkey.primitives.gpu.planning.launch_plan import Candidate
from primkey.primitives.gpu.planning.occupancy import count_blocks_per_sm, has_sm90_features
from primkey.primitives.gpu.planning.traffic import select_staged_args
from primkey.primitives.gpu.planning.vectorization import (
    Declined,
    LayoutVariant,
    check_vector_support,
    get_max_vector_width,
)
from primkey.primitives.gpu.planning.workload import REGISTERS_PER_SM
from primkey.primitives.gpu.strided_resources import (
    GRAD_BLOCK_UNROLL,
    MAX_CHUNK_CHANNELS,
    MAX_SMALL_PROBLEM_WIDTH,
    has_weight_grad_blocks,
)
from primkey.primitives.keys import GpuVariant, HwParams
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_min
from primkey.primitives.utils.integer_math import ceil_div, next_power_of_two
from primkey.serial import replace

from . import whole_samples
from .planner import MAX_THREADS, compute_shared_layout, count_thread_positions, split_segments
from .workload import estimate_thread_registers

MAX_ROW_THREADS = 128
MAX_THREAD_CHANNELS = 16  # unless that takes more threads; 8 and 32 measured slower
MAX_BATCH_CHANNELS = 4
MIN_GRID_THREADS = 1 << 14  # with fewer, narrower vectors shorten each thread's serial work
# Beyond these limits, a second launch sums the weight gradients faster than extra blocks do.
MAX_GRAD_BLOCK_ITERATIONS = 4
MAX_GRAD_BLOCK_CHANNELS = 2048  # about one wave of warps
MAX_TILES_PER_BLOCK = 256  # bounds the rounding error of a block's partial weight gradients


def _make_variant(layout: IndexLayout, width: int, hw: HwParams) -> GpuVariant:
    """Return the variant with vectors of `width`.

    Its threads and batches fix the order of summation, so they depend only on the channel count.
    """
    kernel, channel_count = layout.kernel, layout.channel_count
    min_row_threads = ceil_div(channel_count, MAX_THREAD_CHANNELS)
    row_threads = min(next_power_of_two(min_row_threads), MAX_ROW_THREADS)
    variant = GpuVariant(
        vector=width,
        unroll=gcd(channel_count, MAX_BATCH_CHANNELS),
        staged=select_staged_args(layout),
        resident=channel_count <= row_threads * MAX_CHUNK_CHANNELS,
        row_threads=row_threads,
        hopper=has_sm90_features(hw),
    )
    # Stage as many inputs as fit, in a tile whose rows fill a sector.
    thread_bytes = count_thread_positions(kernel, variant) * layout.get_item_bytes("x")
    threads = max(row_threads * ceil_div(SECTOR_BYTES, thread_bytes), WARP_SIZE)
    while variant.staged and not count_blocks_per_sm(
        threads, compute_shared_layout(layout, variant, threads).total_bytes, hw
    ):
        variant = replace(variant, staged=variant.staged[:-1])
    return variant


def list_variants(layout: IndexLayout, hw: HwParams) -> list[LayoutVariant]:
    """Return a variant for each vector width, widest first. All give the same y and dx.

    The variant that stages whole samples comes before the scalar one.
    """
    max_width = get_max_vector_width(layout)
    widths = (max_width >> shift for shift in range(max_width.bit_length()))
    variants = [_make_variant(layout, width, hw) for width in widths]
    if sample_variant := whole_samples.make_variant(layout, variants[0]):
        variants.insert(-1, sample_variant)
    return [LayoutVariant(layout, variant) for variant in variants]


def check_support(layout: IndexLayout, variant: GpuVariant) -> IndexLayout | Declined:
    """Return `layout` if it consists of aligned vectors of `variant`, and has enough of them."""
    if variant.ragged:
        return whole_samples.check_support(layout, variant)
    thread_count = layout.batch_size * layout.spatial_size * variant.row_threads // variant.vector
    if variant.vector > MAX_SMALL_PROBLEM_WIDTH and thread_count < MIN_GRID_THREADS:
        return Declined(f"{thread_count} threads would leave most of the GPU idle")
    return check_vector_support(layout, variant)


def rescale_candidate(layout: IndexLayout, candidate: Candidate, hw: HwParams) -> Candidate:
    """Return `candidate` with the tiles per block that cover x in about `block_limit` blocks."""
    if not candidate.block_limit:
        return candidate
    segment_count, segment_positions = split_segments(layout)
    tile_count = segment_count * ceil_div(segment_positions, candidate.spatial_block)
    tiles_per_block = select_min(ceil_div(tile_count, candidate.block_limit), MAX_TILES_PER_BLOCK)
    return candidate._replace(sample_block=tiles_per_block)


def _should_use_grad_blocks(layout: IndexLayout, variant: GpuVariant) -> bool:
    """Return whether extra blocks of the main launch should sum the weight gradients."""
    max_positions = MAX_GRAD_BLOCK_ITERATIONS * GRAD_BLOCK_UNROLL * WARP_SIZE * variant.vector
    return (
        has_weight_grad_blocks(layout.kernel, variant)
        and layout.grad_vector_count == 1
        and layout.channel_count <= MAX_GRAD_BLOCK_CHANNELS
        and layout.batch_size * layout.spatial_size <= max_positions
    )


def iterate_candidates(
    layout: IndexLayout, variant: GpuVariant, hw: HwParams
) -> Iterator[Candidate]:
    """Yield the candidates of `variant`. `make_plan` describes their fields."""
    kernel = layout.kernel
    # The backward pass reduces across the positions of a tile with warp shuffles.
    max_threads = variant.row_threads * WARP_SIZE if kernel.summed else MAX_THREADS
    threads_per_sm = min(REGISTERS_PER_SM // estimate_thread_registers(kernel), hw.threads_per_sm)
    threads = max(variant.row_threads, WARP_SIZE)
    if variant.ragged:
        threads = max_threads = whole_samples.count_block_threads(layout, variant)
    uses_grad_blocks = _should_use_grad_blocks(layout, variant)
    while threads <= min(max_threads, MAX_THREADS):
        shared_bytes = compute_shared_layout(layout, variant, threads).total_bytes
        blocks_per_sm = count_blocks_per_sm(threads, shared_bytes, hw, threads_per_sm)
        if not blocks_per_sm:
            return
        positions = threads // variant.row_threads * count_thread_positions(kernel, variant)
        candidate = Candidate(
            variant,
            threads,
            layout.channel_count,
            layout.spatial_size if variant.ragged else positions,
            column_block=threads // WARP_SIZE * uses_grad_blocks,
            # One wave of blocks leaves the fewest rows of partial weight gradients.
            block_limit=hw.sm_count * blocks_per_sm if kernel.summed else 0,
        )
        yield rescale_candidate(layout, candidate, hw)
        threads *= 2
