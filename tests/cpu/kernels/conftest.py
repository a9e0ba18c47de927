"""Fixtures of the CPU kernels' tests."""

import pytest

from primkey.primitives.cpu import planner
from primkey.primitives.trace.program_table import clear_programs
from primkey.primitives.trace.symbolic import get_example_value


@pytest.fixture
def force_non_temporal(monkeypatch):
    """Return a function after which calls use non-temporal stores. At least one call must."""
    plan_launch, flags = planner.plan_launch, []

    def record_plan(*arguments):
        plan = plan_launch(*arguments)
        flags.append(get_example_value(plan.params.use_non_temporal))
        return plan

    def patch_planner():
        monkeypatch.setattr(planner, "MAX_COMPUTE_BOUND_THREADS", 0)
        monkeypatch.setattr(planner, "should_use_non_temporal", lambda layout, thread_count: True)
        # A problem too small for two threads never uses non-temporal stores.
        monkeypatch.setattr(planner, "count_useful_threads", lambda layout, target: 2)
        monkeypatch.setattr(planner, "plan_launch", record_plan)
        clear_programs()

    yield patch_planner
    clear_programs()
    assert any(flags)
