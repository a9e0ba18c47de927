"""Enumerates the candidate plans of a layout on a GPU, over all kernel families."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from primkey.primitives.gpu.families import get_family
from primkey.primitives.keys import GpuVariant, HwParams, Pattern
from primkey.primitives.lowering.layout import IndexLayout
from primkey.serial import replace

from .family_planners import FamilyPlanner, get_planner, list_planners
from .launch_plan import Candidate, LaunchPlan
from .traffic import Traffic, compute_traffic
from .vectorization import Declined, LayoutVariant

_PATTERN_NAMES = {Pattern.rows: "channels-first", Pattern.columns: "channels-last"}
_RAGGED_NAMES = {Pattern.strided: "whole samples"}


type VariantGroup = list[LayoutVariant]  # vectorized views of one problem, whose plans compete


def _iterate_supported_variants(
    planner: FamilyPlanner, layout: IndexLayout, hw: HwParams, aligned: bool
) -> Iterator[LayoutVariant]:
    variants = planner.list_variants(layout, hw)
    if not aligned:
        variants = [entry for entry in variants[:-1] if entry.variant.realigned] + variants[-1:]
    for variant_layout, variant in variants:
        vectorized = planner.check_support(variant_layout, variant)
        if not isinstance(vectorized, Declined):
            yield LayoutVariant(vectorized, variant)


def list_competitors(layout: IndexLayout, hw: HwParams, aligned: bool) -> list[LayoutVariant]:
    """Return the first variant that supports `layout` in each family other than the first."""
    return [
        entry
        for planner in list_planners(layout)[1:]
        for entry in islice(_iterate_supported_variants(planner, layout, hw, aligned), 1)
    ]


def iterate_variant_groups(
    layout: IndexLayout, competitors: list[LayoutVariant], hw: HwParams, aligned: bool
) -> Iterator[VariantGroup]:
    """Yield each variant of the first family that supports `layout`, fastest first.

    `competitors` follow it in its group. `aligned` says whether the arrays' addresses are aligned
    for vector access.
    """
    for entry in _iterate_supported_variants(list_planners(layout)[0], layout, hw, aligned):
        yield [entry, *competitors]


def list_candidates(entry: LayoutVariant, hw: HwParams) -> list[Candidate]:
    """Return the distinct candidates of one vectorized variant."""
    distinct: dict[tuple[object, ...], Candidate] = {}
    for candidate in get_planner(*entry).iterate_candidates(*entry, hw):
        distinct.setdefault(candidate[1:-1], candidate)  # without `variant` and `block_limit`
    return list(distinct.values())


def make_plans(
    entry: LayoutVariant, candidates: Iterable[Candidate], traffic: Traffic, hw: HwParams
) -> list[LaunchPlan]:
    """Return the plans of those `candidates` of `entry` that fit `hw`."""
    make_plan = get_planner(*entry).make_plan
    return [plan for each in candidates if (plan := make_plan(entry.layout, each, traffic, hw))]


def iterate_plans(layout: IndexLayout, hw: HwParams, aligned: bool) -> Iterator[list[LaunchPlan]]:
    """Yield all plans of each variant group whose first variant has any, at the exact sizes."""
    traffic = compute_traffic(layout)
    competitors = list_competitors(layout, hw, aligned)
    for group in iterate_variant_groups(layout, competitors, hw, aligned):
        first_plans, *competing_plans = (
            make_plans(entry, list_candidates(entry, hw), traffic, hw) for entry in group
        )
        if first_plans:
            yield list(chain(first_plans, *competing_plans))


def list_variants(layout: IndexLayout, hw: HwParams) -> list[LayoutVariant]:
    """Return the variants that `layout` may need at any batch size, row count or spatial size."""
    # A partition of the GPU may not allow the cluster that a wide row uses.
    devices = (hw, replace(hw, max_cluster_size=1))
    distinct = {
        (entry.layout.kernel, entry.variant): entry
        for planner in list_planners(layout)
        for device in devices
        for entry in planner.list_variants(layout, device)
    }
    return list(distinct.values())


def _describe_variant(layout: IndexLayout, variant: GpuVariant) -> str:
    properties = (
        _PATTERN_NAMES.get(layout.kernel.pattern),
        f"vector width {variant.vector}",
        _RAGGED_NAMES.get(layout.kernel.pattern, "peeled") if variant.ragged else None,
        "realigned" if variant.realigned else None,
    )
    return f"{get_family(layout.kernel, variant).value} ({', '.join(filter(None, properties))})"


def list_declined_variants(layout: IndexLayout, hw: HwParams) -> list[tuple[str, str]]:
    """Return the name and the reason of each variant that is skipped for aligned arrays."""
    plans = next(iterate_plans(layout, hw, aligned=True), [])
    selected = (plans[0].layout.kernel, plans[0].candidate.variant) if plans else None
    declined = []
    for variant_layout, variant in list_variants(layout, hw):
        if (variant_layout.kernel, variant) == selected:
            break
        support = get_planner(variant_layout, variant).check_support(variant_layout, variant)
        if not isinstance(support, Declined):
            support = Declined(f"no launch configuration fits the limits of {hw.name}")
        declined.append((_describe_variant(variant_layout, variant), support.reason))
    return declined
