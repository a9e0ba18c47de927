"""A pipelined layer norm gives each row the bits that it gets alone."""

import numpy as np
import pytest
from norm_helpers import assert_same_bits, make_random_array, parametrize_cases

from primkey.primitives import layer_norm
from primkey.primitives.cpu import planner
from primkey.primitives.trace.program_table import clear_programs
from primkey.primitives.trace.symbolic import get_example_value


@pytest.fixture
def store_lags(monkeypatch):
    """Return a list that gets the `store_lag` of each traced plan."""
    plan_launch, lags = planner.plan_launch, []

    def record_plan(*arguments):
        plan = plan_launch(*arguments)
        lags.append(get_example_value(plan.params.store_lag))
        return plan

    monkeypatch.setattr(planner, "plan_launch", record_plan)
    monkeypatch.setattr(planner, "count_useful_threads", lambda layout, target: 1)
    clear_programs()
    yield lags
    clear_programs()


# The shapes cover several work items, several samples, and a short last chunk.
@parametrize_cases("shape", [(515, 128), (3, 41, 576), (35, 8256)])
@parametrize_cases("in_place", [False, True])
def test_a_row_has_the_same_bits_as_alone(store_lags, shape, in_place):
    x = make_random_array(shape)
    x[..., ::5, :] += 1e4  # these rows are summed a second time
    weight, bias = (make_random_array(shape[-1:], seed=seed) for seed in (1, 2))
    rows = x.reshape(-1, shape[-1])
    expected = [layer_norm(row, weight, bias, full_output=True) for row in rows]
    assert not any(store_lags)
    result = layer_norm(x, weight, bias, out=x if in_place else None, full_output=True)
    assert any(store_lags)
    assert_same_bits(result.y, np.stack([row.y for row in expected]).reshape(shape))
    assert_same_bits(result.mean, np.stack([row.mean for row in expected]).reshape(shape[:-1]))
