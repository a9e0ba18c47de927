"""Ranks a problem's candidates by the cost model, and measures the most promising."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from primkey.primitives.errors import UnsupportedError
from primkey.primitives.gpu.planning import candidates, plan_selection
from primkey.primitives.gpu.planning.launch_plan import LaunchPlan
from primkey.primitives.keys import HwParams, NormDesc
from primkey.primitives.lowering import arg_table, support
from primkey.primitives.lowering.index_mapping import compute_layout
from primkey.primitives.lowering.layout import IndexLayout

from .graph_timer import EntryFactory, open_graph_timer


def compute_problem_layout(desc: NormDesc) -> IndexLayout:
    """Return the layout of `desc`. Raise `UnsupportedError` if no kernel runs it."""
    support.require_support(desc)
    if not desc.src.size:
        raise UnsupportedError("an empty problem launches no kernel")
    return compute_layout(desc, arg_table.get_arg_descs(desc))


def rank_plans(layout: IndexLayout, hw: HwParams) -> list[LaunchPlan]:
    """Return the candidates for aligned arrays, lowest estimated time first."""
    plans = next(candidates.iterate_plans(layout, hw, aligned=True), [])
    return plan_selection.sort_by_estimate(plans, hw)


def list_plans_to_measure(layout: IndexLayout, hw: HwParams, count: int) -> list[LaunchPlan]:
    """Return the plan that runs untuned, then those of the `count` lowest estimates."""
    untuned = next(plan_selection.iterate_class_plans(layout, hw, aligned=True))
    return [
        untuned,
        *(plan for plan in rank_plans(layout, hw)[:count] if plan.config != untuned.config),
    ]


def measure_plans(
    layout: IndexLayout, plans: Iterable[LaunchPlan], device: int, create_entry: EntryFactory
) -> Iterator[tuple[LaunchPlan, float]]:
    """Yield each of `plans` with its measured device time in microseconds."""
    with open_graph_timer(layout, device, create_entry) as timer:
        for plan in plans:
            yield plan, timer.measure_time(plan)
