"""The launch parameters that describe how a GPU kernel tiles its problem.

Offsets and pitches are in bytes. A field `n_divmod` holds `encode_fast_divmod(n)`, and a field
`n_magic` holds `compute_magic_multiplier(n)`.
"""

from collections import namedtuple
from collections.abc import Iterable
from typing import NamedTuple, cast

from primkey.primitives.utils.integer_math import compute_magic_multiplier

# The bits of the `phases` field, which select what a launch does.
PHASE_REDUCE = 1  # compute the sums; usually in the same launch as PHASE_APPLY
PHASE_APPLY = 2  # compute y or dx from the sums
PHASE_FINALIZE = 4  # add up the partial weight gradients
TRIGGERS_NEXT_LAUNCH = 8  # the stream's next kernel may start before this one ends
PHASE_CLEAR = 16  # zero the partial weight gradients, before atomic additions
OPERAND_PASS_THREADS = 128
PHASE_CLEAR_COUNTERS = 128  # zero the counters on which apply blocks wait for reduce blocks
FINALIZE_THREADS = 256
FINALIZE_COLUMNS_PER_THREAD = 4
WARP_SIZE = 32
SECTOR_BYTES = 32
TRANSPOSE_MAX_THREADS = 256
TRANSPOSE_ELEMENTS_PER_THREAD = 16


def encode_fast_divmod(divisor: int) -> int:
    """Pack the multiplier (low word) and shift (high word) that divide 31-bit integers."""
    shift = (divisor - 1).bit_length()
    return compute_magic_multiplier(divisor, shift) | shift << 32


class PartialGradParams(NamedTuple):
    """The rows of partial weight gradients in the workspace, and the launch that sums them."""

    partial_grads_offset: int
    partial_grad_rows: int
    partial_grad_pitch: int
    partial_grad_rows_per_sample: int
    log2_blocks_per_partial_row: int
    column_count: int  # per row
    grad_vector_count: int  # the sample count if an operand has a gradient per sample, else 1
    finalize_tile_count: int
    finalize_tile_columns: int
    finalize_threads_per_column: int
    log2_finalize_threads_per_row: int
    grad_vector_count_divmod: int
    finalize_tile_count_divmod: int


def make_flat_class(params_class: type[NamedTuple]) -> type[NamedTuple]:
    """Return the kernel's view of `params_class`, with the fields of `partial_grads` inlined."""
    fields: list[str] = []
    for name in params_class._fields:
        fields += PartialGradParams._fields if name == "partial_grads" else [name]
    return cast(type[NamedTuple], namedtuple(params_class.__name__, fields))


def flatten_params(params: Iterable[int | PartialGradParams]) -> tuple[int, ...]:
    """Return the values of `params`, in the order of the fields of `make_flat_class`."""
    words: list[int] = []
    for value in params:
        words += value if isinstance(value, PartialGradParams) else [value]
    return tuple(words)


class ChannelNormParams(NamedTuple):
    """The launch parameters of the channel norm kernel.

    A work item is a range of whole reduction groups: some channels of one sample, or of all samples
    in batch norm. A block group shares a work item. Each of its blocks takes one tile of
    `tile_batch` samples, `tile_channels` channels and `tile_spatial` positions. A thread stays on
    the same channels throughout.
    """

    workspace: int  # the address of the call's scratch memory, in global memory
    phases: int  # the `PHASE_*` bits of this launch
    batch_size: int
    channel_count: int
    channels_per_group: int
    channels_per_weight: int  # adjacent channels that share one weight
    groups_per_sample: int
    groups_per_work_item: int
    fold_factor: int  # channels-last positions that are treated as one row, if channels are few
    reduction_size: int  # elements per reduction group
    work_item_channels: int
    work_items_per_sample: int
    tile_channels: int
    channel_tile_count: int
    tile_spatial: int
    last_tile_spatial: int
    spatial_tile_count: int
    tile_batch: int
    batch_spatial_tile_count: int
    block_group_size: int  # the blocks that share one work item
    uses_cluster: int  # whether a block group is a thread block cluster
    threads_per_block: int
    threads_per_row: int  # threads along the contiguous dimension
    threads_per_channel: int  # threads that share the same channels
    vectors_per_sample: int  # of one channel, in a tile
    vectors_per_sample_magic: int
    aligned_size: int  # positions of a contiguous segment that lie in aligned vectors
    peeled_size: int  # positions in its peeled head and tail
    staged_slots: int  # vectors per thread that stay in shared memory between the passes
    staged_slots_magic: int
    reduce_stage_vectors: int  # vectors per thread and pipeline stage in the reduce pass
    apply_stage_vectors: int  # the same in the apply pass
    apply_stage_vectors_magic: int
    exceeds_l2: int  # whether the launch moves more data than the L2 cache holds
    l2_keep_begin: int  # the range of stages that should stay in L2 for the apply pass
    l2_keep_end: int
    # Shared memory starts with the pipeline buffer of the inputs that both passes read.
    apply_buffer_offset: int  # the pipeline buffer of those that only the apply pass reads
    thread_sums_offset: int
    thread_sums_row_bytes: int
    thread_sums_entry_bytes: int
    thread_sums_pitch: int
    channel_sums_offset: int
    group_sums_offset: int
    dsmem_buffer_offset: int
    combined_sums_offset: int
    coefficients_offset: int
    coefficients_pitch: int
    # Log2 of the threads that reduce one channel, one group, and one group across blocks.
    log2_channel_reduce_threads: int
    log2_group_reduce_threads: int
    log2_cross_block_reduce_threads: int
    writes_weight_grads: int  # whether the block group's sums are the gradients of weight and bias
    partial_grads: PartialGradParams  # in the workspace, after the blocks' group sums
    block_group_size_divmod: int
    work_items_per_sample_divmod: int
    channel_tile_count_divmod: int
    spatial_tile_count_divmod: int
    threads_per_row_divmod: int
    threads_per_channel_divmod: int
    channels_per_group_divmod: int
    tile_channels_divmod: int
    channels_per_weight_divmod: int
    peeled_size_divmod: int
    # If `apply_lag` is not 0, the grid interleaves a reduce and an apply block for each tile.
    apply_lag: int
    tile_count: int
    counters_offset: int


class LayerNormParams(NamedTuple):
    """The launch parameters of the layer norm kernels.

    A block takes `rows_per_block` rows, `rows_per_iteration` at a time. In the backward kernel, the
    first `weight_grad_blocks` blocks instead each reduce `column_tile_width` columns of the weight
    gradients, over all rows or over the `rows_per_grad_vector` rows of one sample.
    """

    workspace: int
    phases: int
    row_count: int
    rows_per_sample: int
    rows_per_sample_divmod: int
    rows_per_iteration: int
    prefetch_blocks: int  # the first blocks prefetch the weights into L1 while x loads
    prefetch_distance: int  # in rows: a forward block prefetches that later row into L2
    rows_per_grad_vector: int
    rows_per_block: int
    blocks_per_grad_vector: int
    threads_per_block: int
    prefetch_buffer_offset: int
    weight_grad_blocks: int
    column_tile_width: int
    column_tile_count: int
    column_threads_per_row: int
    column_threads_per_column: int
    log2_column_reduce_threads: int
    column_tile_count_divmod: int
    column_threads_per_row_divmod: int
    blocks_per_grad_vector_divmod: int
    partial_grads: PartialGradParams


class StridedNormParams(NamedTuple):
    """The launch parameters of the strided norm kernels.

    A *segment* has the positions of one sample, or of all. Its blocks take tiles of
    `tile_positions` round-robin, so that tiles which share a cache line run at the same time.
    """

    workspace: int
    phases: int
    channel_count: int
    batch_count: int  # of `GpuVariant.unroll` channels each
    spatial_size: int
    spatial_size_divmod: int  # 0 if a segment is one sample, so that the quotient is 0
    segment_positions: int
    blocks_per_segment: int
    blocks_per_segment_divmod: int
    tile_positions: int  # that the threads cover
    tile_stride: int  # the same, or `spatial_size` if a tile is one sample
    sample_bytes: int  # of a staged input, if a tile is one sample
    weight_grad_blocks: int  # the first blocks, which each sum a channel per warp, or 0
    threads_per_block: int
    position_threads: int  # adjacent threads that share the positions of a channel
    log2_position_threads: int
    # Shared memory starts with a table of coefficients. Partial sums and staged inputs follow.
    partials_offset: int
    partials_pitch: int  # in elements
    staging_offset: int
    partial_grads: PartialGradParams


class TileShape(NamedTuple):
    """A tiling of the register norm kernel. One thread group processes each tile."""

    thread_groups_per_block: int
    tile_count: int
    tile_channels: int
    vector_count: int  # per tile
    thread_group_size: int
    tiles_per_sample: int
    j_extent: int  # a tile's size along j
    k_extent: int  # a tile's size along k, in vectors
    thread_group_size_divmod: int
    tiles_per_sample_divmod: int
    j_extent_divmod: int
    k_extent_divmod: int

    @staticmethod
    def from_params(params: object, prefix: str) -> "TileShape":
        """Collect the fields of `RegisterNormParams` under `prefix`, "main" or "grad"."""
        return TileShape(*(getattr(params, f"{prefix}_{field}") for field in TileShape._fields))


class RegisterNormParams(NamedTuple):
    """The launch parameters of the register norm kernel.

    The `main_` fields are the `TileShape` of the reduction groups. The `grad_` fields are that of
    the weight gradients, which the first `weight_grad_blocks` blocks compute.
    """

    workspace: int
    phases: int
    threads_per_block: int
    padded_warp_count: int  # warps per block, rounded up to a power of two
    vectors_per_thread: int
    channel_count: int
    channels_per_group: int
    channels_per_group_divmod: int
    groups_per_sample: int
    group_count: int
    reduction_size: int
    grad_vectors_per_sample: int  # vectors of one sample in a weight gradient tile
    weight_grad_blocks: int
    main_thread_groups_per_block: int
    main_tile_count: int
    main_tile_channels: int
    main_vector_count: int
    main_thread_group_size: int
    main_tiles_per_sample: int
    main_j_extent: int
    main_k_extent: int
    main_thread_group_size_divmod: int
    main_tiles_per_sample_divmod: int
    main_j_extent_divmod: int
    main_k_extent_divmod: int
    grad_thread_groups_per_block: int
    grad_tile_count: int
    grad_tile_channels: int
    grad_vector_count: int
    grad_thread_group_size: int
    grad_tiles_per_sample: int
    grad_j_extent: int
    grad_k_extent: int
    grad_thread_group_size_divmod: int
    grad_tiles_per_sample_divmod: int
    grad_j_extent_divmod: int
    grad_k_extent_divmod: int
    # The terms of the pre-ops' gradients in shared memory, and the threads that sum one channel.
    terms_offset: int
    terms_per_channel: int
    log2_channel_reduce_threads: int
    cluster_size: int  # the blocks that form one main thread group


class OperandPassParams(NamedTuple):
    """The launch parameters of the operand pass. A term is one vector of x."""

    workspace: int
    phases: int
    result_count: int  # the elements of one gradient
    result_vectors: int  # the same in vectors, unless the kernel sums along the segment
    term_count: int  # of one result
    chunk_terms: int
    chunk_count: int
    log2_term_lanes: int  # that share the terms of a chunk
    log2_chunk_lanes: int  # that share the chunks of a result in `PHASE_FINALIZE`
    segment_vectors: int
    segment_vectors_divmod: int
    blocks_per_chunk: int
    blocks_per_chunk_divmod: int


class TransposeParams(NamedTuple):
    """The launch parameters of the transpose kernel, for a `TransposeLayout`.

    A matrix has `row_tile_count` x `column_tile_count` tiles of `tile_rows` x `tile_columns`.
    """

    workspace: int
    phases: int
    row_count: int
    column_count: int
    source_pitch: int
    result_pitch: int
    inner_count: int
    inner_source_stride: int
    inner_result_stride: int
    outer_source_stride: int
    outer_result_stride: int
    row_tile_count: int
    column_tile_count: int
    tile_rows: int
    tile_columns: int
    rows_per_iteration: int
    columns_per_iteration: int
    tile_pitch: int  # in shared memory
    inner_count_divmod: int
    row_tile_count_divmod: int
    column_tile_count_divmod: int
    tile_rows_divmod: int
    tile_columns_divmod: int


KernelParams = ChannelNormParams | LayerNormParams | RegisterNormParams | StridedNormParams
