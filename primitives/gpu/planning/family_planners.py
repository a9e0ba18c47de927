"""The ordered list of GPU kernel families, each with the functions that plan its launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from primkey.primitives.gpu.families import KernelFamily, get_family
from primkey.primitives.gpu.params import (
    PHASE_CLEAR,
    PHASE_CLEAR_COUNTERS,
    PHASE_FINALIZE,
)
from primkey.primitives.keys import GpuVariant, HwParams, Pattern
from primkey.primitives.lowering.layout import IndexLayout

from .channel_norm import configs as channel_norm_configs
from .channel_norm import planner as channel_norm_planner
from .channel_norm import workload as channel_norm_workload
from .launch_plan import Candidate, Launch, LaunchPlan
from .layer_norm import configs as layer_norm_configs
from .layer_norm import planner as layer_norm_planner
from .layer_norm import workload as layer_norm_workload
from .register_norm import configs as register_norm_configs
from .register_norm import planner as register_norm_planner
from .register_norm import workload as register_norm_workload
from .strided_norm import configs as strided_norm_configs
from .strided_norm import planner as strided_norm_planner
from .strided_norm import workload as strided_norm_workload
from .traffic import Traffic
from .vectorization import Declined, LayoutVariant
from .workload import Workload, count_partial_grads_workload


class FamilyPlanner(NamedTuple):
    """The planning steps of one kernel family, in the order in which they are called.

    Attributes:
        patterns: The index patterns that the family implements.
        list_variants: Returns the variants to compile, fastest first, which must not depend on
            the batch size, row count or spatial size. The last accepts any size and alignment.
        check_support: Returns the layout in a variant's vectors, or why the variant declines it.
        iterate_candidates: Yields the candidates of a variant that are worth estimating.
        rescale_candidate: Derives a candidate's tile sizes again for other sizes, which may be
            symbolic. Returns None if its synchronization or its block size cannot serve them.
        make_plan: Computes a candidate's kernel parameters and launches, by integer
            arithmetic on the layout's sizes. Returns None if they exceed a limit.
        count_workload: Counts the work of a reduce or apply launch, for the cost model.
        probe_threads: If not 0, a size class ranks the candidates of this block size first, and
            then of other block sizes only those with the winner's `sync` and a similar tile.
    """

    family: KernelFamily
    patterns: tuple[Pattern, ...]
    list_variants: Callable[[IndexLayout, HwParams], list[LayoutVariant]]
    check_support: Callable[[IndexLayout, GpuVariant], IndexLayout | Declined]
    iterate_candidates: Callable[[IndexLayout, GpuVariant, HwParams], Iterator[Candidate]]
    rescale_candidate: Callable[[IndexLayout, Candidate, HwParams], Candidate | None]
    make_plan: Callable[[IndexLayout, Candidate, Traffic, HwParams], LaunchPlan | None]
    count_workload: Callable[[LaunchPlan, Launch, HwParams], Workload]
    probe_threads: int = 0


# The first family of a pattern runs problems of any size. Later ones compete with it on time.
FAMILY_PLANNERS = (
    FamilyPlanner(
        KernelFamily.LAYER_NORM,
        (Pattern.layer,),
        layer_norm_configs.list_variants,
        layer_norm_configs.check_support,
        layer_norm_configs.iterate_candidates,
        layer_norm_configs.rescale_candidate,
        layer_norm_planner.make_plan,
        layer_norm_workload.count_workload,
    ),
    FamilyPlanner(
        KernelFamily.CHANNEL_NORM,
        (Pattern.rows, Pattern.columns),
        channel_norm_configs.list_variants,
        channel_norm_configs.check_support,
        channel_norm_configs.iterate_candidates,
        channel_norm_configs.rescale_candidate,
        channel_norm_planner.make_plan,
        channel_norm_workload.count_workload,
        probe_threads=256,  # estimates about half of its candidates
    ),
    FamilyPlanner(
        KernelFamily.REGISTER_NORM,
        (Pattern.rows, Pattern.columns),
        register_norm_configs.list_variants,
        register_norm_configs.check_support,
        register_norm_configs.iterate_candidates,
        register_norm_configs.rescale_candidate,
        register_norm_planner.make_plan,
        register_norm_workload.count_workload,
    ),
    FamilyPlanner(
        KernelFamily.STRIDED_NORM,
        (Pattern.strided,),
        strided_norm_configs.list_variants,
        strided_norm_configs.check_support,
        strided_norm_configs.iterate_candidates,
        strided_norm_configs.rescale_candidate,
        strided_norm_planner.make_plan,
        strided_norm_workload.count_workload,
    ),
)
_PLANNERS_BY_FAMILY = {planner.family: planner for planner in FAMILY_PLANNERS}


def list_planners(layout: IndexLayout) -> list[FamilyPlanner]:
    """Return the planners of the families that implement the pattern of `layout`."""
    return [planner for planner in FAMILY_PLANNERS if layout.kernel.pattern in planner.patterns]


def get_planner(layout: IndexLayout, variant: GpuVariant) -> FamilyPlanner:
    """Return the planner of the family that `variant` of the kernel of `layout` belongs to."""
    return _PLANNERS_BY_FAMILY[get_family(layout.kernel, variant)]


def count_workload(plan: LaunchPlan, launch: Launch, hw: HwParams) -> Workload:
    """Return the workload of `launch`, which is one of the launches of `plan`."""
    if launch.phases == PHASE_CLEAR_COUNTERS:
        return Workload(wave_count=0)
    if launch.phases in (PHASE_CLEAR, PHASE_FINALIZE):
        return count_partial_grads_workload(plan, launch, hw)
    return get_planner(plan.layout, plan.candidate.variant).count_workload(plan, launch, hw)
