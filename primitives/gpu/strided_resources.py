"""The thread and shared memory layout that the strided norm kernels and their planner agree on."""

from __future__ import annotations

from primkey.primitives.keys import DataType, GpuVariant, NormKernel, QuantMode
from primkey.primitives.lowering.operand_grads import has_apply_pass_grads

# A shift that is one of this many values loses at most a factor of that to cancellation.
MAX_CHUNK_CHANNELS = 32
MAX_PARTIALS_PER_THREAD = 8  # that a thread loads to combine the sums of one reduction group
MAX_SMALL_PROBLEM_WIDTH = 2  # of the vectors of a problem that cannot fill the GPU
GRAD_BLOCK_UNROLL = 4  # vectors that a thread of a weight gradient block loads per iteration


def has_weight_grad_blocks(kernel: NormKernel, variant: GpuVariant) -> bool:
    """Return whether extra blocks can sum the weight gradients, as small problems need."""
    is_narrow = variant.vector <= MAX_SMALL_PROBLEM_WIDTH
    return is_narrow and bool(kernel.summed) and not has_apply_pass_grads(kernel)


def get_output_name(kernel: NormKernel) -> str:
    """Return the name of the full-size output that every kernel has."""
    return "dx" if kernel.backward else "y"


def count_position_vectors(kernel: NormKernel, variant: GpuVariant) -> int:
    """Count the vectors that a thread has in one channel. Scalars share its overhead."""
    if variant.vector > 1:
        return 1
    return 2 if kernel.arithmetic is DataType.f64 else 4


def count_combine_threads(variant: GpuVariant) -> int:
    """Count the threads that combine the partial sums of one reduction group."""
    return max(variant.row_threads // MAX_PARTIALS_PER_THREAD, 1)


def count_statistics_rows(kernel: NormKernel) -> int:
    """Count the fields of `MeanRstd` that `kernel` uses. It sums as many fields of `Moments`."""
    return 3 if kernel.centered else 1


def count_partial_rows(kernel: NormKernel) -> int:
    """Count the most values that a thread contributes to one reduction of a group."""
    if kernel.backward:
        return max(1 + kernel.centered, len(kernel.group_summed))
    return count_statistics_rows(kernel)


def count_table_rows(kernel: NormKernel) -> int:
    """Count the values per group: the statistics, then `GradCoefficients` or an inverse scale."""
    extra_rows = 2 if kernel.backward else kernel.scaling is QuantMode.dynamic_fp
    return count_statistics_rows(kernel) + extra_rows


def list_slot_bytes(kernel: NormKernel, variant: GpuVariant) -> dict[str, int]:
    """Return the bytes of one vector of each staged argument."""
    item_bytes = {operand.role: operand.dtype.bits // 8 for operand in kernel.operands}
    return {arg_name: variant.vector * item_bytes[arg_name] for arg_name in variant.staged}


def compute_batch_bytes(kernel: NormKernel, variant: GpuVariant) -> int:
    """Return the shared memory that one thread stages for one batch of channels."""
    vector_count = variant.unroll * count_position_vectors(kernel, variant)
    return vector_count * sum(list_slot_bytes(kernel, variant).values())
