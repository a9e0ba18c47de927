"""Defines `LaunchPlan`, a planner's result, and encodes the parameters that planners share."""

from __future__ import annotations

from sys import intern
from typing import NamedTuple

from primkey.primitives.gpu.params import (
    PHASE_APPLY,
    PHASE_CLEAR,
    PHASE_CLEAR_COUNTERS,
    PHASE_FINALIZE,
    PHASE_REDUCE,
    WARP_SIZE,
    ChannelNormParams,
    KernelParams,
    encode_fast_divmod,
    flatten_params,
)
from primkey.primitives.gpu.resources import COMBINE_UNROLL
from primkey.primitives.keys import GpuConfig, GpuSync, GpuVariant
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.symbolic import select_max, select_min
from primkey.primitives.utils.integer_math import ceil_div, next_power_of_two

from .traffic import Traffic

INT32_LIMIT = 1 << 31  # exclusive bound on grid sizes and on the indices that kernels divide
_PHASE_NAMES = {
    PHASE_CLEAR: "clear",
    PHASE_CLEAR_COUNTERS: "clear counters",
    PHASE_REDUCE: "reduce",
    PHASE_APPLY: "apply",
    PHASE_REDUCE | PHASE_APPLY: "reduce+apply",
    PHASE_FINALIZE: "finalize",
}


class Candidate(NamedTuple):
    """The fields of a `GpuConfig`, whose tile sizes may be symbolic here.

    `block_limit` is the number of blocks from which a family derived the tile sizes, or 0 if they
    are fixed. It lets the family derive them again for another problem size.
    """

    variant: GpuVariant
    threads: int
    channel_block: int
    spatial_block: int
    sample_block: int = 1
    sync: GpuSync = GpuSync.block
    shared_bytes: int = 0
    column_block: int = 0
    atomics: bool = False
    block_limit: int = 0


class Launch(NamedTuple):
    """One kernel launch. `phases` is a mask of the `PHASE_` bits that the kernel executes.

    With programmatic dependent launch, a call's next launch starts while this one runs. If
    `triggers_next_launch` is true, so may the kernel that follows the call.
    """

    phases: int
    block_count: int
    threads_per_block: int
    shared_bytes: int
    cluster_size: int = 1
    triggers_next_launch: bool = False

    @property
    def name(self) -> str:
        return _PHASE_NAMES[self.phases]


class Program(NamedTuple):
    """The launches of one call, and the kernel arguments that its plan determines.

    A kernel receives the caller's addresses and scalars, then `strides`, then `params`.
    """

    strides: list[int]
    params: tuple[int, ...]
    launches: tuple[Launch, ...]
    use_pdl: bool  # programmatic dependent launch: start while the previous kernel is ending


class LaunchPlan(NamedTuple):
    """The kernel parameters and launches with which `candidate` runs `layout`."""

    layout: IndexLayout
    candidate: Candidate
    params: KernelParams
    launches: tuple[Launch, ...]
    workspace_bytes: int
    vectors_per_thread: int  # the maximum, for one work item or one row
    traffic: Traffic

    @property
    def config(self) -> GpuConfig:
        """The candidate as a record, which can be stored. The sizes must be plain integers."""
        return GpuConfig(*self.candidate[:-1])

    @property
    def program(self) -> Program:
        return Program(
            self.layout.list_strides(),
            flatten_params(self.params),
            self.launches,
            use_pdl=self.candidate.variant.hopper,
        )


def split_in_place_launch(plan: LaunchPlan) -> LaunchPlan:
    """Give the weight gradient blocks of `plan` their own, earlier launch if dx may alias dy.

    In a single launch they read dy while the other blocks write dx.
    """
    params = plan.params
    if isinstance(params, ChannelNormParams) or not (
        plan.layout.in_place and params.weight_grad_blocks
    ):
        return plan
    (fused,) = plan.launches
    grad_blocks = params.weight_grad_blocks
    return plan._replace(
        launches=(
            fused._replace(phases=PHASE_REDUCE, block_count=grad_blocks),
            fused._replace(phases=PHASE_APPLY, block_count=fused.block_count - grad_blocks),
        )
    )


def make_divmod_fields(**divisors: int) -> dict[str, int]:
    """Return the kernel parameters `divisors`, each with its `_divmod` field for fast division."""
    # A call matches an interned keyword by identity, and any other by comparing it with each field.
    return divisors | {
        intern(f"{name}_divmod"): encode_fast_divmod(divisor) for name, divisor in divisors.items()
    }


def compute_log2_reduce_threads(threads: int, segment_count: int, segment_size: int) -> int:
    """Return log2 of the threads per segment in a segmented reduction by a block of `threads`."""
    useful_threads = next_power_of_two(ceil_div(segment_size, COMBINE_UNROLL))
    available_threads = select_max(threads // segment_count, 1)
    return select_min(available_threads, WARP_SIZE, useful_threads).bit_length() - 1
