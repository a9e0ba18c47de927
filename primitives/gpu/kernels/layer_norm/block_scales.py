"""Computes and stores one scale for each block of a row, and the quantized y.

Adjacent threads of a warp hold a block, and reduce its largest magnitude by shuffles. If a row has
too few threads for that, a block spans several consecutive vectors of each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import batched

from primkey.primitives.codegen.dynamic_scales import compute_dynamic_scale, to_stored_scale
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.values import Value, clamp_min, reduce_lanes, store, where
from primkey.primitives.gpu.kernels.common import make_predicate
from primkey.primitives.gpu.kernels.reduction.warp import reduce_in_warp
from primkey.primitives.keys import Access
from primkey.primitives.lowering.arg_table import get_arg_spec

from .row_tiling import RowCoord, RowTiling


def stores_sum_early(tiling: RowTiling) -> bool:
    """Return whether the statistics pass stores the residual sum, which frees its registers.

    The sum may overwrite an input, so no thread may load one later. A layer norm's threads load
    the row's first element as their shift, and a rope's load their partners.
    """
    kernel = tiling.kernel
    rereads_inputs = kernel.centered or bool(kernel.rotations) or not tiling.variant.resident
    has_inputs_in_registers = all(
        operand.role in tiling.register_args or get_arg_spec(operand.role).is_output
        for operand in kernel.operands
        if operand.access is Access.contiguous
    )
    if not kernel.columns_per_scale or kernel.given_stats:
        return False
    return has_inputs_in_registers and not rereads_inputs


def compute_abs_max_bits(vectors: Sequence[Value]) -> Value:
    """Return the largest magnitude in `vectors`, as f32 bits in an i32. NaN propagates.

    On a GPU `clamp_min` propagates NaN from both operands, and takes their magnitudes for free.
    """
    magnitudes = (abs(vector.to("f32")) for vector in vectors)
    return reduce_lanes("clamp_min", reduce(clamp_min, magnitudes)).view("i32")


def store_block_scaled_chunk(
    tiling: RowTiling, row: RowCoord, outputs: Mapping[Fragment, Value]
) -> None:
    """Quantize and store `outputs`, the thread's y in one chunk by fragment, and their scales.

    A block is in bounds entirely or not at all, so no lane needs a mask.
    """
    vectors_per_block = tiling.kernel.columns_per_scale // tiling.variant.vector
    threads_per_block = min(vectors_per_block, tiling.threads_per_row)
    blocks = list(batched(outputs, vectors_per_block // threads_per_block))
    thread_maxima = [compute_abs_max_bits([outputs[each] for each in block]) for block in blocks]
    kernel_args = blocks[0][0].kernel_args
    scale_bits = []
    for block, max_abs_bits in zip(
        blocks, reduce_in_warp("max", thread_maxima, threads_per_block), strict=True
    ):
        scale = compute_dynamic_scale(kernel_args, max_abs_bits)
        scale_bits.append(scale.bits)
        for fragment in block:
            if not stores_sum_early(tiling):
                fragment.store_sum()
            fragment.store_quantized(outputs[fragment], scale.inverse)

    # Thread n of those that share blocks stores the scale of their n-th, so one store takes all.
    rank = row.rank & (threads_per_block - 1)
    block_step = tiling.chunk_columns // len(blocks)
    for first_index in range(0, len(blocks), threads_per_block):
        first_bits, *other_bits = scale_bits[first_index : first_index + threads_per_block]
        bits = first_bits
        for index, candidate in enumerate(other_bits, 1):
            bits = where(rank.to("i32").equals(index), candidate, bits)
        i, j, first_column, _ = blocks[first_index][0].coord
        column = first_column + rank * block_step
        is_active = (rank.to("i32") <= len(other_bits)) & (column < row.length)
        address = kernel_args.get_scale_address(i, j, column)
        store(address, to_stored_scale(kernel_args, bits), make_predicate(is_active))
