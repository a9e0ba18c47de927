"""The partial weight gradients of a CPU layer norm take a small fraction of the memory of x."""

from norm_helpers import (
    LAYER,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
    verify_backward,
)

from primkey.primitives.cpu import backend
from primkey.primitives.trace.program_table import clear_programs
from primkey.primitives.trace.symbolic import get_example_value

pytestmark = parametrize_libraries("numpy")


@parametrize_cases("width", [12, 80])
def test_samples_with_few_rows_share_partial_weight_gradients(array_library, monkeypatch, width):
    workspace_sizes = []
    record_launch = backend._record_launch

    def record_workspace(tracer, kernel, team, schedule, kernel_args):
        workspace_sizes.append(get_example_value(schedule.workspace_bytes))
        record_launch(tracer, kernel, team, schedule, kernel_args)

    monkeypatch.setattr(backend, "_record_launch", record_workspace)
    clear_programs()
    keys = make_random_array((1001, 6, width))[:, :2]  # two heads of a packed QKV
    verify_backward(array_library, LAYER.make_call(x=keys))
    assert 0 < max(workspace_sizes) < keys.nbytes / 8
