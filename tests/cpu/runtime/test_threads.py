"""Results are independent of the thread count, concurrent callers and forks."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from norm_helpers import (
    GROUP,
    GROUP_LAST,
    KERNEL_PATTERN_VARIANTS,
    LAYER,
    NORM_VARIANTS,
    SILU,
    NormRunner,
    Op,
    assert_same_bits,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
    replace,
    run_python,
)

from primkey.primitives import backward, get_num_threads, set_num_threads

# Large enough to be split; the second has a single group, and the third few long rows.
SHAPES = [(6, 32, 20, 130), (1, 3, 400, 401), (2, 1, 1, 200000)]


@pytest.fixture
def set_threads():
    """Return a function that sets primkey's and PyTorch's thread count until the test ends."""
    torch = pytest.importorskip("torch")
    previous_counts = get_num_threads(), torch.get_num_threads()

    def set_thread_counts(primkey_count, torch_count=None):
        set_num_threads(primkey_count)
        torch.set_num_threads(torch_count or primkey_count)

    yield set_thread_counts
    set_thread_counts(*previous_counts)


def run_both_passes(runner, dy):
    result = runner(full_output=True)
    grads = backward(result, dy)
    return [
        runner.array_library.download_array(a)
        for a in (result.y, result.variance, grads.x, grads.weight)
    ]


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


@parametrize_libraries("numpy", "torch")
@parametrize_cases("variant", NORM_VARIANTS)
@parametrize_cases("shape", SHAPES)
def test_any_thread_count_gives_the_same_bits(array_library, set_threads, variant, shape):
    runner = NormRunner(array_library, variant.make_call(shape))
    dy = array_library.upload_array(variant.apply_layout(make_random_array(shape, seed=5)))
    set_threads(1)
    expected = run_both_passes(runner, dy)
    for count in (2, 3, 16):
        set_threads(count)
        assert get_num_threads() == count
        assert_all_same(run_both_passes(runner, dy), expected)


@parametrize_libraries("numpy")
@parametrize_cases(
    ("variant", "operand_shape"),
    [
        (LAYER, (6 * 32, 70, 1)),
        (GROUP, (6, 32, 1, 1)),
        (GROUP_LAST, (6, 32, 1, 1)),
        (GROUP, (6, 1, 70, 130)),
    ],
)
def test_any_thread_count_gives_the_same_pre_operand_gradient(
    array_library, set_threads, variant, operand_shape
):
    operand = make_random_array(operand_shape, seed=5)
    post_ops = Op("mul", operand=operand, operand_ops=(SILU,)), Op("add", operand=operand)
    shape = (6 * 32, 70, 130) if variant is LAYER else (6, 32, 70, 130)
    call = variant.make_call(shape, post_ops=post_ops)
    runner = NormRunner(array_library, replace(call, pre_ops=(Op("mul", operand=operand),)))
    grads = []
    for count in (1, 3, 16):
        set_threads(count)
        grads += backward(runner(full_output=True), runner.x).pre_operands
    assert_all_same(grads[1:], grads[:-1])


def test_the_thread_count_of_the_environment_changes_no_bit():
    code = """
        import hashlib
        from norm_helpers import KERNEL_PATTERN_VARIANTS, NormRunner
        from primkey.primitives import backward, get_num_threads
        from primkey.primitives.testing.array_libraries import NumPyLibrary

        digest = hashlib.sha256()
        for variant in KERNEL_PATTERN_VARIANTS:
            runner = NormRunner(NumPyLibrary(), variant.make_call((3, 32, 40, 130)))
            result = runner(full_output=True)
            grads = backward(result, runner.x)
            digest.update(b"".join(a.tobytes() for a in (result.y, grads.x, grads.weight)))
        print(get_num_threads(), digest.hexdigest())
    """
    one, five = (run_python(code, PRIMKEY_NUM_THREADS=count).split() for count in "15")
    assert (one[0], five[0]) == ("1", "5")
    assert one[1] == five[1]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_thread_count_follows_cpu_affinity():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from primkey.primitives import get_num_threads
        print(get_num_threads())
    """
    assert run_python(code, PRIMKEY_NUM_THREADS="") == "1"


@parametrize_cases("count", [0, -1, 1.5])
def test_an_invalid_thread_count_is_rejected(count):
    with pytest.raises((ValueError, TypeError)):
        set_num_threads(count)


def test_concurrent_calls_give_the_same_bits(array_library):
    runners = [
        NormRunner(array_library, variant.make_call(SHAPES[0], seed=seed))
        for variant in KERNEL_PATTERN_VARIANTS
        for seed in (0, 5)
    ]
    expected = [run_both_passes(runner, runner.x) for runner in runners]

    def repeat_calls(runner, expected):
        for _ in range(8):
            assert_all_same(run_both_passes(runner, runner.x), expected)

    with ThreadPoolExecutor(len(runners)) as pool:
        list(pool.map(repeat_calls, runners, expected))


def test_one_prepared_call_can_be_shared_between_threads(array_library):
    runners = [
        NormRunner(array_library, GROUP.make_call(SHAPES[0], seed=seed)) for seed in range(4)
    ]
    norm = runners[0].prepare_call()

    def repeat_calls(runner, expected):
        for _ in range(20):
            assert_same_bits(array_library.download_array(norm(runner.x, *runner.affine)), expected)

    expected = [array_library.download_array(runner()) for runner in runners]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(repeat_calls, runners, expected))


@parametrize_libraries("numpy", "torch-cuda")
def test_threads_that_race_for_a_cold_kernel_build_it_once(array_library):
    unique_post_op = Op("linear", 0.8125, 0.1875)
    start = threading.Barrier(4)

    def build_concurrently(seed):
        runner = NormRunner(array_library, GROUP.make_call(seed=seed, post_ops=(unique_post_op,)))
        start.wait(60)
        built = [key for key, outcome in runner.prepare_call().kernels if outcome == "built"]
        runner.verify_forward()
        return built

    with ThreadPoolExecutor(4) as pool:
        built = [key for keys in pool.map(build_concurrently, range(4)) for key in keys]
    assert len(built) == len(set(built))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@parametrize_cases("library", ["NumPy", "Torch"])
def test_a_forked_child_can_compute_even_if_the_parent_was_in_a_call(library):
    if library == "Torch":
        pytest.importorskip("torch")
    code = f"""
        import os, signal, threading
        import numpy as np
        from norm_helpers import GROUP, NormRunner
        from primkey.primitives.testing.array_libraries import {library}Library

        runner = NormRunner({library}Library(), GROUP.make_call((4, 32, 64, 64)))
        expected = np.asarray(runner()).tobytes()
        done = threading.Event()

        def call_until_done():
            while not done.is_set():
                runner()

        busy = threading.Thread(target=call_until_done)
        busy.start()
        exit_codes = []
        while len(exit_codes) < 10 and not any(exit_codes):
            if (child := os.fork()) == 0:
                signal.alarm(10)
                os._exit(np.asarray(runner()).tobytes() != expected)
            exit_codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        done.set()
        busy.join()
        print(set(exit_codes), np.asarray(runner()).tobytes() == expected)
    """
    assert run_python(code, PRIMKEY_NUM_THREADS="4") == "{0} True"
