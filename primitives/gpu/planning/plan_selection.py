"""Selects the plan that runs a layout: its tuning result, or the best of its size class.

The sizes of a layout may be symbolic. With plain integers the same code gives the same plan.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from primkey.primitives.errors import UnsupportedError
from primkey.primitives.keys import GpuConfig, GpuVariant, HwParams
from primkey.primitives.lowering.layout import IndexLayout

from . import candidates, cost_model, tuned_configs
from .class_ranking import iterate_ranked_candidates
from .family_planners import get_planner
from .launch_plan import Candidate, LaunchPlan, split_in_place_launch
from .size_classes import specialize_layout
from .traffic import Traffic, compute_traffic


def sort_by_estimate(plans: Iterable[LaunchPlan], hw: HwParams) -> list[LaunchPlan]:
    """Return `plans` with the lowest estimated time first."""
    return sorted(plans, key=lambda plan: cost_model.estimate_plan_time(plan, hw))


def _rescale_plan(
    layout: IndexLayout, candidate: Candidate, traffic: Traffic, hw: HwParams
) -> LaunchPlan | None:
    planner = get_planner(layout, candidate.variant)
    rescaled = planner.rescale_candidate(layout, candidate, hw)
    return rescaled and planner.make_plan(layout, rescaled, traffic, hw)


def iterate_class_plans(layout: IndexLayout, hw: HwParams, aligned: bool) -> Iterator[LaunchPlan]:
    """Yield for each variant the first candidate of the size class that fits `layout`."""
    traffic = compute_traffic(layout)
    planned_variants: list[tuple[object, GpuVariant]] = []
    for vectorized, candidate in iterate_ranked_candidates(layout, hw, aligned):
        identity = (vectorized.kernel, candidate.variant)
        if identity not in planned_variants and (
            plan := _rescale_plan(vectorized, candidate, traffic, hw)
        ):
            planned_variants.append(identity)
            yield plan
    if not planned_variants:
        # Near a limit of the grid size, a problem can fit although its representative does not.
        for plans in candidates.iterate_plans(specialize_layout(layout), hw, aligned):
            yield from sort_by_estimate(plans, hw)[:1]


def _find_tuned_plan(layout: IndexLayout, hw: HwParams, config: GpuConfig) -> LaunchPlan | None:
    """Return the plan of `config`, unless it is no longer a candidate for `layout`."""
    layout = specialize_layout(layout)
    plans = chain(
        islice(iterate_class_plans(layout, hw, aligned=True), 1),
        chain.from_iterable(candidates.iterate_plans(layout, hw, aligned=True)),
    )
    return next((plan for plan in plans if plan.config == config), None)


def iterate_preferred_plans(
    layout: IndexLayout,
    hw: HwParams,
    aligned: bool = True,
    tuning_keys: Iterable[tuned_configs.TuningKey] | None = None,
) -> Iterator[LaunchPlan]:
    """Yield the tuned plan if there is one, then the size class's best plan of each variant.

    A call runs the first. The others serve when compilation is disabled and its kernel is missing.
    `tuning_keys` is as in `load_tuned_config`.
    """
    tuned_config = tuned_configs.load_tuned_config(layout, hw, tuning_keys) if aligned else None
    if tuned_config and (tuned_plan := _find_tuned_plan(layout, hw, tuned_config)):
        yield split_in_place_launch(tuned_plan)
    has_plans = False
    for plan in iterate_class_plans(layout, hw, aligned):
        has_plans = True
        yield split_in_place_launch(plan)
    if not has_plans:
        raise UnsupportedError(
            f"no launch configuration for x of shape {layout.arg_layouts['x'].tensor.dims} fits "
            f"the grid size and shared memory of {hw.name} ({hw.shared_bytes_per_sm >> 10} KiB)"
        )
