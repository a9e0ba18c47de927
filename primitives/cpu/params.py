"""The parameters that the planner computes, and that CPU kernels and the scheduler read.

A *work item* is a range of channels of one sample, or of all samples in batch norm. In layer norm
each row counts as a channel, and samples with few rows may share a work item. A work item holds
whole reduction groups, so work items are independent. Each goes through the phases in order, and
each phase consists of independent *tasks*.

A *tile* is a range of a work item's channels times a *chunk*, which is a range of samples and
spatial positions. Chunks fix the order of summation, so they depend on the shape alone, never on
the thread count. A *segment* is a contiguous span of a tile: one value of i and j, a range of k.
"""

from typing import NamedTuple

PHASE_PREPARE = 0  # fill the coefficient table from given statistics
PHASE_REDUCE = 1  # compute the partial sums of each tile
PHASE_COMBINE = 2  # combine the partial sums, and fill the coefficient table
PHASE_APPLY = 3  # compute and store the outputs of each tile
PHASE_FINALIZE = 4  # once, after all work items: sum the gradients that span them

KERNEL_SYMBOL = "kernel"
CACHE_LINE_BYTES = 64
# Two vectors of sums are bound by their latency, so the statistics of a long segment use more.
LONG_LOOP_VECTORS = 4
MIN_LONG_SEGMENT_SIZE = 128  # in elements
REGISTER_BLOCK_ROWS = 8  # channels-last rows that are accumulated in registers
FINALIZE_TILE_COLUMNS = 256
TRANSPOSE_TILE_ROWS = 256
TRANSPOSE_TILE_COLUMNS = 64

# Byte offsets in the thread pool's control block.
POOL_STATE = 0  # the job's generation, whether it is open, and the workers inside it
POOL_IN_USE = 128  # 1 while a caller owns the pool
POOL_JOB = 136  # the address of the current job
POOL_WORKER_COUNT = 144
POOL_SLEEPER_COUNT = 152
POOL_MUTEX = 256
POOL_CONDITION = 384
POOL_BYTES = 512


class KernelParams(NamedTuple):
    """The problem size, tiling and workspace layout of one launch. Pitches are in bytes."""

    batch_size: int
    channel_count: int
    spatial_size: int
    channels_per_group: int
    fold_factor: int  # spatial positions in one channels-last row
    reduction_size: int
    work_item_channels: int
    work_items_per_sample: int
    tile_channels: int
    channel_tile_count: int
    combine_task_channels: int  # per task of the prepare and combine phases: whole groups
    tile_spatial: int
    spatial_tile_count: int
    tile_batch: int
    chunk_count: int
    apply_prefetch_distance: int  # in elements
    apply_prefetch_i: int  # offsets along i and j, which reach the next tile at any strides
    apply_prefetch_j: int
    reduce_prefetch_distance: int  # in elements
    can_pack_rows: int  # whether several short rows can be loaded as one vector
    prefetch_in_memory_order: int  # 1 if a channels-last tile is dense and not cached, else 0
    use_non_temporal: int
    store_lag: int  # in rows, or 0; see `kernels/row_pipeline.py`
    # A work item's scratch memory: the coefficient table, combined sums, then partial sums.
    coefficients_pitch: int
    combined_sums_offset: int
    partials_offset: int
    partials_pitch: int
    input_cache_offset: int  # of the pre-ops' result, which follows them; 0 if it is not kept
    # The workspace that all work items share: partial weight gradients.
    partial_grad_rows: int  # per gradient
    partial_grad_pitch: int
    partial_grad_rows_per_sample: int
    grad_vector_count: int  # the most vectors that one reduced gradient has


class OperandPassParams(NamedTuple):
    """The tiling of an `OperandPass`. A *chunk* is a range of its terms."""

    segment_size: int
    row_count: int
    result_count: int
    term_count: int
    chunk_terms: int
    chunk_count: int
    tiles_per_row: int
    tile_count: int
    work_item_tiles: int


class TaskCounts(NamedTuple):
    """The number of tasks in each phase of one work item."""

    prepare: int = 0
    reduce: int = 0
    combine: int = 0
    apply: int = 0


class ThreadTeam(NamedTuple):
    """The threads of one launch: primkey's pool, an OpenMP team, or only the caller."""

    thread_count: int = 1
    pool: int = 0  # the address of the pool's control block
    gomp_parallel: int = 0  # this and the following are function addresses
    omp_get_thread_num: int = 0
    openmp_worker: int = 0


class Schedule(NamedTuple):
    """The tasks of one launch, and the memory that they need."""

    work_item_count: int
    # 0: one thread runs all phases of a work item. Otherwise all threads cooperate on this many
    # work items at a time, phase by phase.
    wave_size: int = 0
    scratch_bytes: int = 0  # per work item in progress
    workspace_bytes: int = 0
    prepare_tasks: int = 0
    reduce_tasks: int = 0
    combine_tasks: int = 0
    apply_tasks: int = 0
    finalize_tasks: int = 0


class LaunchHeader(NamedTuple):
    """What the scheduler reads, as 64-bit integers. The kernel's arguments follow it in memory."""

    kernel: int  # the function's address
    team: ThreadTeam
    schedule: Schedule


LAUNCH_HEADER_BYTES = 8 * (1 + len(ThreadTeam._fields) + len(Schedule._fields))
