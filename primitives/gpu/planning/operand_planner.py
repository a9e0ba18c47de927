"""Plans the kernel of the operand pass: its vector width, its chunks and its launches."""

from __future__ import annotations

from collections.abc import Mapping

from primkey.primitives.gpu.params import (
    OPERAND_PASS_THREADS,
    PHASE_FINALIZE,
    PHASE_REDUCE,
    WARP_SIZE,
    OperandPassParams,
)
from primkey.primitives.gpu.resources import COMBINE_UNROLL
from primkey.primitives.keys import Access, GpuVariant, HwParams
from primkey.primitives.lowering.operand_pass import OperandPass
from primkey.primitives.trace.symbolic import select_max, select_min
from primkey.primitives.utils.integer_math import (
    ceil_div,
    compute_balanced_tile_size,
    next_power_of_two,
)

from .launch_plan import Launch, Program, make_divmod_fields
from .occupancy import MIN_THREADS_PER_SM, has_sm90_features
from .traffic import select_staged_args
from .vectorization import MAX_ACCESS_BYTES, get_max_vector_width

TERM_UNROLL = 2  # vectors of each input that a thread loads per iteration
MIN_THREAD_TERMS = 32  # before a sum is split, which keeps the partial sums a small fraction of x
MAX_THREAD_TERMS = 256  # bounds the rounding error of a thread's f32 sums
MIN_SEGMENT_LANES = 8  # that share a result whose terms are adjacent, so that loads coalesce
THREADS_PER_SM = 2048  # a sum is split only as far as it takes to launch this many


def list_variants(operand_pass: OperandPass, hw: HwParams) -> list[GpuVariant]:
    """Return a variant for each vector width, widest first. The last accepts any array."""
    layout = operand_pass.layout
    staged = select_staged_args(layout)
    return [
        GpuVariant(1 << log2_width, TERM_UNROLL, staged, hopper=has_sm90_features(hw))
        for log2_width in reversed(range(get_max_vector_width(layout).bit_length()))
    ]


def select_variant(
    operand_pass: OperandPass, hw: HwParams, addresses: Mapping[str, int]
) -> GpuVariant:
    """Return the widest variant whose vectors are aligned. `addresses` may omit aligned arrays."""
    layout = operand_pass.layout
    *vectorized, scalar = list_variants(operand_pass, hw)
    for variant in vectorized:
        misalignment = operand_pass.segment_size & variant.vector - 1
        for arg_name, arg in layout.arg_layouts.items():
            if arg.access not in (Access.broadcast, Access.number):
                alignment = min(MAX_ACCESS_BYTES, variant.vector * layout.get_item_bytes(arg_name))
                for offset in (addresses.get(arg_name, 0), *layout.get_strides(arg_name)):
                    misalignment |= offset & alignment - 1
        if not misalignment:
            return variant
    return scalar


def plan_operand_pass(
    operand_pass: OperandPass, variant: GpuVariant, hw: HwParams
) -> tuple[Program, int]:
    """Return the parameters and launches of `variant`, and the bytes of its workspace."""
    reducer, result_count = operand_pass.reducer, operand_pass.result_count
    segment_vectors = operand_pass.segment_size // variant.vector
    result_vectors, term_count = operand_pass.row_count, operand_pass.term_count
    target_threads = hw.sm_count * THREADS_PER_SM
    if reducer.sums_segment:
        term_count *= segment_vectors
        term_lanes = select_max(ceil_div(target_threads, result_vectors), MIN_SEGMENT_LANES)
    else:
        result_vectors *= segment_vectors
        # Lanes that share a result load distant vectors, but spare a small sum its second launch.
        term_lanes = ceil_div(hw.sm_count * MIN_THREADS_PER_SM // 2, result_vectors)
    term_lanes = next_power_of_two(
        select_min(term_lanes, ceil_div(term_count, TERM_UNROLL), WARP_SIZE)
    )
    thread_terms = select_max(term_count * result_vectors // target_threads, MIN_THREAD_TERMS)
    max_chunk_terms = select_min(thread_terms, MAX_THREAD_TERMS) * term_lanes
    chunk_terms = compute_balanced_tile_size(term_count, max_chunk_terms)
    chunk_count = ceil_div(term_count, chunk_terms)
    chunk_lanes = next_power_of_two(
        select_min(ceil_div(chunk_count, 2 * COMBINE_UNROLL), WARP_SIZE)
    )
    blocks_per_chunk = ceil_div(result_vectors * term_lanes, OPERAND_PASS_THREADS)
    params = OperandPassParams(
        workspace=0,
        phases=0,
        result_count=result_count,
        result_vectors=result_vectors,
        term_count=term_count,
        chunk_terms=chunk_terms,
        chunk_count=chunk_count,
        log2_term_lanes=term_lanes.bit_length() - 1,
        log2_chunk_lanes=chunk_lanes.bit_length() - 1,
        **make_divmod_fields(segment_vectors=segment_vectors, blocks_per_chunk=blocks_per_chunk),
    )
    launches = [Launch(PHASE_REDUCE, chunk_count * blocks_per_chunk, OPERAND_PASS_THREADS, 0)]
    workspace_bytes = 0
    if chunk_count > 1:
        block_count = ceil_div(result_count * chunk_lanes, OPERAND_PASS_THREADS)
        launches.append(Launch(PHASE_FINALIZE, block_count, OPERAND_PASS_THREADS, 0))
        sum_bytes = len(reducer.arg_names) * reducer.norm.arithmetic.bits // 8
        workspace_bytes = chunk_count * result_count * sum_bytes
    program = Program(operand_pass.list_slots(), params, tuple(launches), use_pdl=variant.hopper)
    return program, workspace_bytes
