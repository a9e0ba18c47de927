"""Streams, graphs and devices on the GPU."""

import numpy as np
import pytest
from norm_helpers import (
    GROUP_LAST,
    NORM_VARIANTS,
    RMS,
    SHAPE,
    NormRunner,
    assert_same_bits,
    make_poisoned_array,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
    verify_forward,
)

from primkey.primitives import backward, rms_norm

# The second is too large for one block to hold a group, so it needs a workspace.
SHAPES = [SHAPE, (2, 32, 160, 160)]


def create_stream(array_library):
    """Return a stream that does not wait for the default one, as a context manager."""
    if array_library.name == "cupy":
        return pytest.importorskip("cupy").cuda.Stream(non_blocking=True)
    cuda = pytest.importorskip("torch").cuda
    return cuda.stream(cuda.Stream())


def capture_graph(array_library, function):
    """Capture `function` on a new stream. Return its result and a function that replays it."""
    array_library.synchronize_device()
    if array_library.name == "torch":
        cuda = pytest.importorskip("torch").cuda
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            return function(), graph.replay
    with create_stream(array_library) as stream:
        stream.begin_capture()
        try:
            result = function()
        finally:
            graph = stream.end_capture()
    return result, lambda: graph.launch(stream)


@parametrize_libraries("torch-cuda", "cupy")
@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("shape", SHAPES)
def test_a_graph_of_both_passes_follows_new_inputs(array_library, variant, shape):
    runner = NormRunner(array_library, variant.make_call(shape))

    def run_both_passes():
        result = runner(full_output=True)
        return result, backward(result, runner.x)

    run_both_passes()
    (result, grads), replay = capture_graph(array_library, run_both_passes)
    for seed in (5, 6):
        x = variant.apply_layout(make_random_array(shape, seed=seed))
        array_library.copy_array(runner.x, array_library.upload_array(x))
        array_library.synchronize_device()
        replay()
        array_library.synchronize_device()
        eager = NormRunner(array_library, variant.make_call(x=x))
        expected = eager.verify_backward(dy=x)
        assert_same_bits(
            array_library.download_array(result.y), array_library.download_array(eager.result.y)
        )
        assert_same_bits(array_library.download_array(grads.x), expected.x)
        assert_same_bits(array_library.download_array(grads.weight), expected.weight)


@parametrize_libraries("torch-cuda", "cupy")
def test_a_call_prepared_on_one_stream_is_captured_on_another(array_library):
    runner = NormRunner(array_library, RMS.make_call())
    norm, out = runner.prepare_call(), make_poisoned_array(array_library, runner.call.x)
    norm(runner.x, *runner.affine)
    _, replay = capture_graph(array_library, lambda: norm(runner.x, *runner.affine, out=out))
    assert np.isnan(array_library.download_array(out)).all()
    replay()
    array_library.synchronize_device()
    assert_same_bits(array_library.download_array(out), runner.verify_forward().y)


@parametrize_libraries("torch-cuda", "cupy")
def test_calls_on_several_streams_share_no_workspace(array_library):
    runners = [
        NormRunner(array_library, GROUP_LAST.make_call(SHAPES[1], seed=seed)) for seed in range(4)
    ]
    expected = [array_library.download_array(runner()) for runner in runners]
    streams = [create_stream(array_library) for _ in runners]
    array_library.synchronize_device()
    results = []
    for _ in range(10):
        for runner, stream, y in zip(runners, streams, expected, strict=True):
            with stream:
                results.append((runner(), y))
    array_library.synchronize_device()
    for actual, y in results:
        assert_same_bits(array_library.download_array(actual), y)


@parametrize_libraries("torch-cuda")
def test_a_host_weight_with_a_gpu_x_is_refused(array_library):
    runner = NormRunner(array_library, RMS.make_call())
    runner()
    with pytest.raises((TypeError, ValueError), match="weight"):
        rms_norm(runner.x, runner.affine[0].cpu())


@parametrize_libraries("torch-cuda", "cupy")
def test_the_kernel_runs_on_the_device_of_its_arrays(array_library):
    cuda = pytest.importorskip("torch").cuda
    if cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    second, call = type(array_library)("cuda:1"), RMS.make_call()
    verify_forward(array_library, call)
    verify_forward(second, call)
    assert cuda.current_device() == 0
    with pytest.raises((TypeError, ValueError), match="weight"):
        rms_norm(second.upload_array(call.x), array_library.upload_array(call.weight))
