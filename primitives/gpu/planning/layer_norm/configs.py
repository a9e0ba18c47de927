"""Enumerates the variants and launch configurations of the layer norm kernels."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, prod
from typing import NamedTuple

from primkey.primitives.gpu.params import SECTOR_BYTES, WARP_SIZE
from primkey.primitives.gpu.planning.launch_plan import Candidate
from primkey.primitives.gpu.planning.occupancy import (
    MIN_THREADS_PER_SM,
    count_blocks_per_sm,
    count_usable_sms,
    has_sm90_features,
)
from primkey.primitives.gpu.planning.traffic import compute_staged_bytes, select_staged_args
from primkey.primitives.gpu.planning.vectorization import (
    MAX_ACCESS_BYTES,
    Declined,
    LayoutVariant,
    check_vector_support,
    get_max_vector_width,
)
from primkey.primitives.gpu.planning.weight_grads import allows_atomics
from primkey.primitives.gpu.resources import MAX_CLUSTER_SIZE, get_max_threads_per_block
from primkey.primitives.keys import (
    Access,
    ChainedBinary,
    Eltwise,
    EltwiseAlg,
    GpuSync,
    GpuVariant,
    HwParams,
)
from primkey.primitives.keys.quant import MX_BLOCK_SIZE
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.lowering.operand_grads import has_apply_pass_grads, sums_in_apply_pass
from primkey.primitives.trace.symbolic import select_max, select_min
from primkey.primitives.utils.integer_math import ceil_div, next_power_of_two, round_up
from primkey.serial import replace

from .planner import MAX_ROWS_PER_THREAD

# The most bytes of a row that suit one block. A cluster shares a wider row.
MAX_FORWARD_BLOCK_BYTES = 32 << 10
MAX_BACKWARD_BLOCK_BYTES = 16 << 10
MIN_FORWARD_CLUSTER_BLOCK_BYTES = 7 << 10  # of a row, for each block of a cluster
# Each block stores a row of partial gradients, which must stay small beside the rows that it read.
MIN_BACKWARD_ROWS_PER_BLOCK = 8
# A short row, such as an attention head, is fastest with two vectors for each thread.
SHORT_ROW_VECTORS = range(8, 17)


class RowTiling(NamedTuple):
    """The distribution of a row over the threads of one block or cluster."""

    vector_width: int
    vectors_per_thread: int
    threads_per_row: int  # in each block
    cluster_size: int

    @property
    def tile_columns(self) -> int:
        """The number of elements of a row that the threads hold at once."""
        return prod(self)


def _select_cluster_size(layout: IndexLayout, hw: HwParams) -> int:
    row_bytes = layout.spatial_size * MAX_ACCESS_BYTES // get_max_vector_width(layout)
    if layout.kernel.backward:
        cluster_size = next_power_of_two(ceil_div(row_bytes, MAX_BACKWARD_BLOCK_BYTES))
    elif row_bytes > MAX_FORWARD_BLOCK_BYTES:
        cluster_size = next_power_of_two(row_bytes // MIN_FORWARD_CLUSTER_BLOCK_BYTES + 1) // 2
    else:
        return 1
    cluster_size = min(cluster_size, MAX_CLUSTER_SIZE)
    return cluster_size if has_sm90_features(hw) and cluster_size <= hw.max_cluster_size else 1


def _count_paired_vectors(layout: IndexLayout) -> int:
    """Return 2 if threads take pairs of vectors, as a half-split rope needs, and otherwise 1."""
    rotation = layout.kernel.paired_rotation
    return 2 if rotation and not rotation.interleaved else 1


def _has_wide_tables(layout: IndexLayout, width: int) -> bool:
    """Return whether rows of one head have rope tables whose vectors of `width` take two loads.

    Each such load reads every other 16 bytes, at half of the L1 cache's bandwidth. The tables also
    take most of a thread's registers.
    """
    rotation = layout.kernel.paired_rotation
    return (rotation is not None and rotation.head_count == 1) and any(
        arg.access is Access.rotary and width * layout.get_item_bytes(arg_name) > MAX_ACCESS_BYTES
        for arg_name, arg in layout.arg_layouts.items()
    )


def _has_gate(layout: IndexLayout) -> bool:
    """Return whether a post-op applies an activation, such as SiLU, to its operand."""
    return any(
        isinstance(step, Eltwise) and step.alg is not EltwiseAlg.linear
        for op in layout.kernel.post_ops
        if isinstance(op, ChainedBinary)
        for step in op.operand_ops
    )


def _select_row_tiling(layout: IndexLayout, hw: HwParams) -> RowTiling:
    """Return the tiling of a row of `layout`.

    It fixes the order of summation, so it must depend only on the row width, the dtype, the
    direction, a rope's tables, a gate, whether a pre-op's gradient reads x, the target, and whether
    the driver allows its cluster.
    """
    is_backward = layout.kernel.backward
    # The threads of one warp reduce a scale block, which in float64 takes a wider vector.
    max_width = max(get_max_vector_width(layout), layout.kernel.columns_per_scale // WARP_SIZE)
    max_threads = get_max_threads_per_block(layout.kernel, resident=True)
    width = gcd(layout.spatial_size, max_width)
    group_size = _count_paired_vectors(layout)
    if rotation := layout.kernel.paired_rotation:
        width = gcd(width, rotation.granularity, rotation.head_size // group_size)
    cluster_size = _select_cluster_size(layout, hw)
    vector_count = ceil_div(layout.spatial_size // width, cluster_size)
    width_ratio = max_width // width  # a thread takes this many times more of narrower vectors
    is_narrow = width_ratio > 1
    # Use enough threads to load a cache line at once, which also holds an MX block. With narrow
    # vectors, half a sector suffices.
    sector_elements = SECTOR_BYTES // layout.get_item_bytes("x")
    coalesced_elements = (
        sector_elements // 2 if is_narrow else max(MX_BLOCK_SIZE, min(4 * sector_elements, 64))
    )
    # With one vector each, the reduction takes most of a thread's instructions.
    is_short = not is_narrow and vector_count in SHORT_ROW_VECTORS
    has_wide_tables = not is_backward and _has_wide_tables(layout, width)
    # The gradient of a gate's activation takes so many registers that two vectors would spill.
    short_unroll = group_size if is_backward and _has_gate(layout) else 2
    useful_threads = next_power_of_two(
        ceil_div(vector_count, short_unroll if is_short else group_size)
    )
    min_threads = min(max(coalesced_elements // width, 1), useful_threads)

    def count_threads(unroll: int) -> int:
        threads = ceil_div(vector_count, unroll * width_ratio)
        if threads <= WARP_SIZE:
            return max(next_power_of_two(threads), min_threads)
        return max(round_up(threads, WARP_SIZE), min_threads)

    def compute_padding_ratio(unroll: int) -> float:
        """Count idle lanes, and in the backward pass also the registers that rows leave unused."""
        threads = count_threads(unroll)
        register_ratio = max_threads / (max_threads // threads * threads) if is_backward else 1
        return round(unroll * width_ratio * threads / vector_count * register_ratio, 1)

    preferred_unrolls: tuple[int, ...]
    if is_short:
        preferred_unrolls = (short_unroll,)
    elif has_wide_tables and not is_narrow and 16 < vector_count <= 2 * WARP_SIZE:
        preferred_unrolls = (2,)
    elif vector_count < 16 * width_ratio:
        preferred_unrolls = (group_size,)
    elif is_backward:  # it needs three times as many registers per vector
        preferred_unrolls = (2,) if is_narrow or "src" in layout.arg_layouts else (2, 3)
    else:
        preferred_unrolls = (4, 3)
    for unrolls in (preferred_unrolls, (4,), (8,) if max_width <= 4 else ()):
        whole_groups = (unroll for unroll in unrolls if unroll % group_size == 0)
        if feasible := [unroll for unroll in whole_groups if count_threads(unroll) <= max_threads]:
            threads = count_threads(min(feasible, key=compute_padding_ratio))
            if is_narrow and is_backward and threads > WARP_SIZE:
                threads = max_threads // (max_threads // threads) // WARP_SIZE * WARP_SIZE
            vectors_per_thread = round_up(ceil_div(vector_count, threads), group_size)
            if has_wide_tables and threads <= WARP_SIZE and 2 * vectors_per_thread <= 8:
                return RowTiling(width // 2, 2 * vectors_per_thread, threads, cluster_size)
            return RowTiling(width, vectors_per_thread, threads, cluster_size)
    threads = get_max_threads_per_block(layout.kernel, resident=False)
    return RowTiling(width, max(4, width_ratio), threads, cluster_size)


def _compute_accumulator_bytes(layout: IndexLayout, tiling: RowTiling) -> int:
    """Return a block's shared memory per row for accumulating weight gradients."""
    column_bytes = len(layout.kernel.reduced_grads) * layout.kernel.arithmetic.bits // 8
    return column_bytes * tiling.tile_columns // tiling.cluster_size


def _compute_prefetch_bytes(layout: IndexLayout, variant: GpuVariant) -> int:
    """Return a block's shared memory per row for prefetching the next row."""
    vector_count = variant.unroll * variant.row_threads
    return vector_count * compute_staged_bytes(layout, variant, variant.staged)


def _make_variant(
    layout: IndexLayout, tiling: RowTiling, hw: HwParams, aligned: bool
) -> GpuVariant:
    threads = tiling.threads_per_row
    rows_per_warp = ceil_div(WARP_SIZE, threads)
    accumulator_bytes = _compute_accumulator_bytes(layout, tiling)
    min_shared_bytes = accumulator_bytes * rows_per_warp + 4096
    is_resident = (
        layout.spatial_size <= tiling.tile_columns
        and count_blocks_per_sm(threads * rows_per_warp, min_shared_bytes, hw) > 0
    )
    # These kernels access whole vectors of y, unless a predicate splits them.
    kernel = layout.kernel
    stores_vectors = (
        "scale" in layout.arg_layouts or kernel.paired_rotation or sums_in_apply_pass(kernel)
    )
    can_omit_predicates = is_resident and (aligned or not stores_vectors)
    in_bounds_vectors = layout.spatial_size * tiling.vectors_per_thread // tiling.tile_columns
    in_bounds_vectors -= in_bounds_vectors % _count_paired_vectors(layout)
    variant = GpuVariant(
        vector=tiling.vector_width,
        unroll=tiling.vectors_per_thread,
        staged=select_staged_args(layout),
        aligned=aligned,
        resident=is_resident,
        row_threads=threads,
        hopper=has_sm90_features(hw),
        whole=in_bounds_vectors if can_omit_predicates else 0,
        cluster=tiling.cluster_size,
    )
    if not (layout.kernel.backward and is_resident and aligned):
        return variant
    row_bytes = accumulator_bytes + _compute_prefetch_bytes(layout, variant)
    # The L1 cache gets what shared memory leaves, and must hold the weights. A gated residual, with
    # three accumulators and four prefetched inputs, measured faster with a smaller one.
    max_shared_bytes = hw.shared_bytes_per_sm * (9 if "src" in variant.staged else 8) // 12
    can_prefetch = (
        # cp.async copies at least 4 bytes.
        all(variant.vector * layout.get_item_bytes(arg_name) >= 4 for arg_name in variant.staged)
        and row_bytes * (MIN_THREADS_PER_SM // threads) <= max_shared_bytes
    )
    return replace(variant, buffered=can_prefetch)


def list_variants(layout: IndexLayout, hw: HwParams) -> list[LayoutVariant]:
    """Return the variants for aligned arrays, for misaligned inputs, and for any alignment."""
    tiling = _select_row_tiling(layout, hw)
    variants = [vectorized := _make_variant(layout, tiling, hw, aligned=True)]
    if tiling.vector_width > 1:
        # An unpaired rope loads its partner columns through other fragments.
        if layout.kernel.paired_rotation or not layout.kernel.rotations:
            variants.append(replace(vectorized, realigned=True, buffered=False))
        variants.append(_make_variant(layout, tiling, hw, aligned=False))
    return [LayoutVariant(layout, variant) for variant in variants]


def check_support(layout: IndexLayout, variant: GpuVariant) -> IndexLayout | Declined:
    """Return `layout`, unless `variant` needs aligned vectors that its strides do not allow."""
    return check_vector_support(layout, variant) if variant.aligned else layout


def _list_column_tile_widths(layout: IndexLayout, vector_width: int, threads: int) -> list[int]:
    """Return widths from about one sector on, but not so narrow that most threads have no row."""
    row_count = layout.batch_size * layout.channel_count
    block_elements = threads * vector_width
    item_bytes = layout.get_item_bytes("x")
    # Short rows have too few sectors to keep many SMs busy.
    is_short = layout.spatial_size * item_bytes <= 8 * SECTOR_BYTES
    min_width = max(SECTOR_BYTES // item_bytes // (1 + is_short), vector_width)
    widths = [min_width << shift for shift in range(8) if min_width << shift <= block_elements]
    widths = [width for width in widths if width < 2 * layout.spatial_size] or widths[:1]
    utilized_widths = [width for width in widths if row_count * width * 8 >= block_elements]
    return utilized_widths[:4] or widths[-1:]


def _list_rows_per_iteration(layout: IndexLayout, variant: GpuVariant) -> list[int]:
    """Return the candidates for the number of rows that a block processes concurrently."""
    is_backward = layout.kernel.backward
    min_rows = ceil_div(WARP_SIZE, variant.row_threads)
    if variant.cluster > 1:
        return [min_rows]
    # Concurrent rows would share the block's one row of partial gradients in the workspace.
    if is_backward and not variant.resident:
        return [min_rows]
    # A row that spans several warps needs its block's barriers to itself.
    if not is_backward and variant.row_threads > WARP_SIZE:
        return [min_rows]
    # With a rope on rows narrower than a warp, backward blocks of 512 threads measured 10% slower.
    has_short_rope = bool(layout.kernel.rotations) and variant.row_threads <= WARP_SIZE
    max_threads = 512 if is_backward and not has_short_rope else 128
    larger = (min_rows << shift for shift in range(1, 5))
    counts = [min_rows, *(rows for rows in larger if rows * variant.row_threads <= max_threads)]
    return counts if is_backward else counts[-2:]


def rescale_candidate(layout: IndexLayout, candidate: Candidate, hw: HwParams) -> Candidate:
    """Return `candidate` with the iterations that cover all rows in `block_limit` blocks."""
    if not candidate.block_limit:
        return candidate
    # No block spans two samples that have their own gradients. Rounding each sample's blocks up
    # could start another wave.
    sample_count = layout.grad_vector_count
    rows_per_sample = layout.batch_size * layout.channel_count // sample_count
    tiles_per_sample = select_max(
        candidate.block_limit // candidate.variant.cluster // sample_count, 1
    )
    iterations = ceil_div(rows_per_sample, candidate.channel_block * tiles_per_sample)
    if not candidate.column_block:
        iterations = select_min(iterations, MAX_ROWS_PER_THREAD)
    return candidate._replace(sample_block=iterations)


def _list_partial_grad_candidates(
    layout: IndexLayout, candidate: Candidate, row_shared_bytes: int, hw: HwParams
) -> list[Candidate]:
    """Return `candidate` with one block per SM, one wave of blocks, and two waves."""
    rows_per_iteration = candidate.channel_block
    cluster_size = candidate.variant.cluster
    shared_bytes = row_shared_bytes * rows_per_iteration + 2048
    resident_blocks = max(count_blocks_per_sm(candidate.threads, shared_bytes, hw), 1)
    cluster_counts = (
        max(count_usable_sms(hw, cluster_size) * blocks_per_sm // cluster_size, 1)
        for blocks_per_sm in (2 * resident_blocks, resident_blocks, 1)
    )
    *others, smallest_grid = (
        rescale_candidate(layout, candidate._replace(block_limit=count * cluster_size), hw)
        for count in cluster_counts
    )
    min_iterations = ceil_div(MIN_BACKWARD_ROWS_PER_BLOCK, rows_per_iteration)
    return [*(other for other in others if other.sample_block >= min_iterations), smallest_grid]


def iterate_candidates(
    layout: IndexLayout, variant: GpuVariant, hw: HwParams
) -> Iterator[Candidate]:
    """Yield the candidates of `variant`. `make_plan` describes their fields."""
    tiling = RowTiling(variant.vector, variant.unroll, variant.row_threads, variant.cluster)
    row_shared_bytes = (
        _compute_accumulator_bytes(layout, tiling) * variant.resident
        + _compute_prefetch_bytes(layout, variant) * variant.buffered
    )
    sync = GpuSync.cluster if variant.cluster > 1 else GpuSync.block
    for rows_per_iteration in _list_rows_per_iteration(layout, variant):
        threads = variant.row_threads * rows_per_iteration
        base = Candidate(variant, threads, rows_per_iteration, tiling.tile_columns, sync=sync)
        if not layout.kernel.backward:
            yield base
            continue
        for candidate in _list_partial_grad_candidates(layout, base, row_shared_bytes, hw):
            yield candidate
            # Without resident rows, a block reads its running sums back from its workspace row.
            if variant.resident and allows_atomics(layout):
                yield candidate._replace(atomics=True)
        # The blocks that reduce columns do not compute dx, which a pre-op's gradient needs.
        if layout.kernel.summed and not has_apply_pass_grads(layout.kernel):
            for width in _list_column_tile_widths(layout, variant.vector, threads):
                for block_limit in (0, hw.sm_count):
                    candidate = base._replace(column_block=width, block_limit=block_limit)
                    yield rescale_candidate(layout, candidate, hw)
