"""Ranks the candidates of a size class by their estimates at its representative sizes.

Candidates that are unlikely to win are not estimated. tests/benchmarks/size_classes.py measures
the loss.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from primkey.primitives.cache.lru import LruCache
from primkey.primitives.keys import GpuSync, HwParams
from primkey.primitives.lowering.layout import IndexLayout

from . import candidates, cost_model
from .family_planners import get_planner
from .launch_plan import Candidate
from .size_classes import make_representative
from .traffic import Traffic, compute_traffic
from .vectorization import LayoutVariant

MAX_CACHED_VARIANTS = 4096
# If it computes statistics, the channel norm kernel rarely beats a register norm estimate below
# this, and then by under 10%: its fixed latencies are longer.
MAX_UNCONTESTED_TIME_US = 3.5
# Between the `channel_block` of a candidate and of the best probe. Balanced tiles are uneven.
MAX_TILE_RATIO = 2.2


class _Estimate(NamedTuple):
    time_us: float
    candidate: Candidate


_get_time = attrgetter("time_us")
_estimates: LruCache[Hashable, list[_Estimate]] = LruCache(MAX_CACHED_VARIANTS)


def _describe_representative(entry: LayoutVariant) -> Hashable:
    """Return all that the planners read from `entry`, other than its traffic."""
    layout, variant = entry
    sizes = (layout.batch_size, layout.channel_count, layout.spatial_size, layout.peeled_size)
    grouping = (layout.channels_per_group, layout.channels_per_weight, layout.grad_vector_count)
    options = (layout.fold_factor, layout.reduces_batch, layout.deterministic)
    sample_strides = tuple(arg.strides[0] for arg in layout.arg_layouts.values())
    return layout.kernel, variant, sizes, grouping, options, sample_strides


def _is_near_probe(candidate: Candidate, probe: Candidate) -> bool:
    if candidate.sync is GpuSync.interleaved:  # which has only one block size
        return True
    tile_ratio = candidate.channel_block / probe.channel_block
    return candidate.sync is probe.sync and 1 / MAX_TILE_RATIO <= tile_ratio <= MAX_TILE_RATIO


def _estimate_candidates(entry: LayoutVariant, traffic: Traffic, hw: HwParams) -> list[_Estimate]:
    """Return the estimates of the candidates of `entry` that fit `hw` and are not pruned."""

    def estimate_times(subset: Iterable[Candidate]) -> list[_Estimate]:
        plans = candidates.make_plans(entry, subset, traffic, hw)
        return [
            _Estimate(cost_model.estimate_plan_time(plan, hw), plan.candidate) for plan in plans
        ]

    probe_threads = get_planner(*entry).probe_threads
    all_candidates = candidates.list_candidates(entry, hw)
    estimates = estimate_times(each for each in all_candidates if each.threads == probe_threads)
    others = [each for each in all_candidates if each.threads != probe_threads]
    if estimates:
        best_probe = min(estimates, key=_get_time).candidate
        others = [each for each in others if _is_near_probe(each, best_probe)]
    return estimates + estimate_times(others)


def _rank_size_class(group: candidates.VariantGroup, hw: HwParams) -> list[_Estimate]:
    """Return the estimates of `group`, lowest first, or none if its first variant has none."""
    representatives = [*map(make_representative, group)]
    traffic = compute_traffic(representatives[0].layout)
    ranking: list[_Estimate] = []
    for entry in representatives:
        key = (_describe_representative(entry), traffic, hw)
        if (estimates := _estimates.get_value(key)) is None:
            estimates = _estimate_candidates(entry, traffic, hw)
            _estimates.put_value(key, estimates)
        ranking += estimates
        if not ranking:
            break
    return sorted(ranking, key=_get_time)


def iterate_ranked_candidates(
    layout: IndexLayout, hw: HwParams, aligned: bool
) -> Iterator[tuple[IndexLayout, Candidate]]:
    """Yield the candidates of the size class, best first, each after its view of `layout`.

    A variant group is ranked, and its guards are added, only when the iteration reaches it.
    """

    def find_layout(group: candidates.VariantGroup, candidate: Candidate) -> IndexLayout:
        return next(entry.layout for entry in group if entry.variant == candidate.variant)

    competitors = candidates.list_competitors(layout, hw, aligned)
    if competitors and not layout.kernel.given_stats:
        for time_us, candidate in _rank_size_class(competitors, hw):
            if time_us < MAX_UNCONTESTED_TIME_US:
                yield find_layout(competitors, candidate), candidate
    for group in candidates.iterate_variant_groups(layout, competitors, hw, aligned):
        for _, candidate in _rank_size_class(group, hw):
            yield find_layout(group, candidate), candidate
