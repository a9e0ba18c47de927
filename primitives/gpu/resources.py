"""The shared memory and register budgets that the GPU kernels and their planners agree on."""

from __future__ import annotations

from primkey.primitives.keys import DataType, GpuVariant, NormKernel
from primkey.primitives.lowering.arg_table import Stage, get_arg_spec
from primkey.primitives.lowering.layout import AFFINE_ARGS

MAX_CLUSTER_SIZE = 8
# A reduction buffer of the layer norm kernels holds two 8-byte sums for each of 32 warps. Then come
# two for each block of a cluster, written through distributed shared memory, and their mbarrier.
DSMEM_BUFFER_OFFSET = 2 * 32 * 8
REDUCTION_BUFFER_BYTES = DSMEM_BUFFER_OFFSET + 2 * MAX_CLUSTER_SIZE * 8 + 32
REDUCTION_BUFFER_COUNT = 4
MAX_VECTOR_WIDTH = 8
PIPELINE_STAGES = 4  # cp.async commit groups that a thread has in flight
COMBINE_UNROLL = 4  # partial sums that a thread loads per iteration of a segmented reduction
FINALIZE_UNROLL = 9  # rows of partial weight gradients that a thread loads per iteration
COLUMN_UNROLL = 2  # rows that a thread loads per iteration of a column reduction
PEEL_UNROLL = 2  # peeled head and tail elements that a thread loads per iteration
COLUMN_PADDING = 4  # elements after each row of column sums, against shared memory bank conflicts


def split_staged_args(kernel: NormKernel, variant: GpuVariant) -> tuple[list[str], list[str]]:
    """Split `variant.staged` into what both passes read, and what only the apply pass reads."""
    reused_args = [name for name in variant.staged if _is_read_by_reduce_pass(kernel, name)]
    return reused_args, [arg_name for arg_name in variant.staged if arg_name not in reused_args]


def _is_read_by_reduce_pass(kernel: NormKernel, arg_name: str) -> bool:
    stage = get_arg_spec(arg_name).stage
    if not kernel.backward:
        return stage in (Stage.PROLOGUE, Stage.PRE_OP) and not kernel.given_stats
    if stage is Stage.PRE_OP:  # with a residual, x is the sum that follows the pre-ops
        return all(operand.role != "dresidual" for operand in kernel.operands)
    return arg_name not in ("dsum", "src")


def reduces_per_channel(kernel: NormKernel) -> bool:
    """Return whether `kernel` reduces threads' sums per channel before it does per group."""
    return kernel.backward or kernel.is_channels_last


def count_affine_grads(kernel: NormKernel) -> int:
    """Count weight and bias in `kernel.reduced_grads`. They come first, never per sample."""
    return sum(arg_name in AFFINE_ARGS for arg_name in kernel.reduced_grads)


def compute_slot_bytes(dtype: DataType, variant: GpuVariant) -> int:
    """Return the shared memory bytes of one vector of `dtype`. cp.async copies at least 4."""
    return max(4, variant.vector * dtype.bits // 8)


def get_max_threads_per_block(kernel: NormKernel, resident: bool) -> int:
    """Return the largest block size. That many threads share an SM's 65,536 registers."""
    needs_few_registers = resident and kernel.is_row_norm and not kernel.backward
    return 1024 if needs_few_registers and kernel.arithmetic is DataType.f32 else 512


def list_launch_bounds(kernel: NormKernel, variant: GpuVariant) -> list[int]:
    """List the launch bounds to try, largest first. Each fits a different number of rows."""
    limit = get_max_threads_per_block(kernel, variant.resident)
    bounds = [threads for threads in (1024, 768, 512) if variant.row_threads <= threads <= limit]
    return [*{threads // max(variant.row_threads, 1): threads for threads in bounds}.values()]
