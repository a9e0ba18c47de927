"""A call's result does not depend on the sizes, strides and dtypes of the calls before it.

`prepare` plans for the exact sizes of its arguments, so it gives the expected bits.
"""

import hashlib
import importlib
import math
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from norm_helpers import (
    BATCH,
    BF16,
    F16,
    F32,
    GROUP,
    LAYER,
    RMS,
    S8,
    NormRunner,
    NormVariant,
    assert_passed,
    assert_same_bits,
    get_element_strides,
    make_misaligned_copy,
    make_poisoned_array,
    make_random_array,
    parametrize_cases,
    parametrize_devices,
    parametrize_libraries,
    replace,
    run_python,
    to_channels_last,
)

from primkey.primitives import ShapeError, backward
from primkey.primitives.reference import Outputs, check_forward

VARIANTS = (RMS, LAYER, GROUP, NormVariant("instance"), BATCH)
# The row width and the channel count are fixed, which limits the number of kernels.
WIDTH, CHANNEL_COUNT = 24, 12
SIZES = st.sampled_from([2, 3, 1, 4, 5, 8, 16, 17, 33, 0])
VIEWS = {
    "contiguous": lambda array: array,
    "misaligned": make_misaligned_copy,
    "padded": lambda array: np.concatenate([array, array], -1)[..., : array.shape[-1]],
    "batch_step": lambda array: np.repeat(array, 2, 0)[::2],
    "inner_step": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "transposed": lambda array: np.ascontiguousarray(array.swapaxes(0, 2)).swapaxes(0, 2),
    "channels_last": to_channels_last,
    "broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
}
VIEW_NAMES = st.sampled_from(["contiguous", "contiguous", *VIEWS])
LAYER_ARGUMENTS = {
    "rms": ("RMSNorm", WIDTH, 1e-5),
    "layer": ("LayerNorm", WIDTH),
    "group": ("GroupNorm", 4, CHANNEL_COUNT),
    "instance": ("InstanceNorm2d", CHANNEL_COUNT, 1e-5, 0.1, True),
    "batch": ("BatchNorm2d", CHANNEL_COUNT, 1e-5, 0.1, True, False),
}


def configure_examples(count):
    """Draw the same examples on every run. Shrinking is off: a replay would find warm caches."""
    apply_settings = settings(
        max_examples=count,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(7)(apply_settings(test))


def get_shape(variant, size):
    return (*size, WIDTH) if variant.normalizes_rows else (size[0], CHANNEL_COUNT, *size[1:])


def draw_view(data, shape, dtype):
    array = make_random_array(shape, dtype, data.draw(st.integers(0, 1000)))
    return VIEWS[data.draw(VIEW_NAMES)](array) if array.size else array


def draw_calls(data, variant, sizes=SIZES):
    """Yield calls, each of which changes some of the dimensions of the one before it."""
    size = [data.draw(sizes) for _ in range(3)]
    for _ in range(6):
        size = [data.draw(sizes) if data.draw(st.booleans()) else old for old in size]
        dtype = data.draw(st.sampled_from([F32, F32, F16]))
        yield variant.make_call(x=draw_view(data, get_shape(variant, size), dtype))


def run_fresh_plan(runner, **keywords):
    outputs = {"out": keywords["out"]} if "out" in keywords else {}
    return runner.prepare_call(**keywords)(runner.x, *runner.affine, **outputs)


def assert_all_same_bits(array_library, actual, expected):
    for pair in zip(actual, expected, strict=True):
        if pair[0] is not None or pair[1] is not None:
            assert_same_bits(*map(array_library.download_array, pair))


@parametrize_cases("variant", VARIANTS)
@configure_examples(12)
@given(data=st.data())
def test_forward_is_bitwise_equal_to_a_fresh_plan(array_library, variant, data):
    for call in draw_calls(data, variant):
        runner = NormRunner(array_library, call)
        assert_all_same_bits(array_library, [runner()], [run_fresh_plan(runner)])
        out, expected = (make_poisoned_array(array_library, call.x) for _ in range(2))
        assert runner(out=out) is out
        assert_all_same_bits(array_library, [out], [run_fresh_plan(runner, out=expected)])
        runner.assert_inputs_unchanged()


@parametrize_cases("variant", VARIANTS)
@configure_examples(12)
@given(data=st.data())
def test_backward_is_bitwise_equal_to_a_fresh_plan(array_library, variant, data):
    def run_backward(result, dy, like):
        out = None if like is None else make_poisoned_array(array_library, like)
        return result.y, result.mean, result.variance, *backward(result, dy, out=out)[:3]

    for call in draw_calls(data, variant):
        runner = NormRunner(array_library, call)
        dy = array_library.upload_array(draw_view(data, call.x.shape, call.x.dtype))
        like = call.x if data.draw(st.booleans()) else None
        actual = run_backward(runner(full_output=True), dy, like)
        expected = run_backward(run_fresh_plan(runner, full_output=True), dy, like)
        assert_all_same_bits(array_library, actual, expected)


@parametrize_cases("variant", VARIANTS)
@configure_examples(3)
@given(data=st.data())
def test_both_passes_match_the_reference(array_library, variant, data):
    for call in draw_calls(data, variant, SIZES.filter(bool)):
        NormRunner(array_library, call).verify_backward(draw_view(data, call.x.shape, call.x.dtype))


@parametrize_libraries("torch", "torch-cuda")
@parametrize_cases("variant", VARIANTS)
@configure_examples(12)
@given(data=st.data())
def test_layer_is_bitwise_equal_to_a_fresh_plan(array_library, variant, data):
    torch = importlib.import_module("torch")
    class_name, *arguments = LAYER_ARGUMENTS[variant.kind]
    layer = getattr(importlib.import_module("primkey.primitives.torch"), class_name)(*arguments)
    for call in draw_calls(data, variant, SIZES.filter(bool)):
        if not variant.normalizes_rows and math.prod(call.x.shape[2:]) == 1:
            continue  # as in PyTorch, layers may reject a single position
        runner = NormRunner(array_library, call)
        parameters = [torch.nn.Parameter(tensor) for tensor in runner.affine]
        for name, parameter in zip(("weight", "bias"), parameters, strict=False):
            setattr(layer, name, parameter)
        dy = array_library.upload_array(draw_view(data, call.x.shape, call.x.dtype))
        x = runner.x.detach().requires_grad_()
        strides = get_element_strides(x)
        is_channels_last = not variant.normalizes_rows and x.stride(1) == 1
        is_row_major = strides == sorted(strides, reverse=True) and x.stride(-1) == 1
        if is_channels_last or (is_row_major and 0 not in strides):
            with torch.no_grad():
                assert_all_same_bits(array_library, [layer(x)], [run_fresh_plan(runner)])
        y = layer(x)
        # A layer copies some views, and the order of a weight gradient's sum depends on strides.
        if (saved_x := y.grad_fn.saved_tensors[0]).data_ptr() != x.data_ptr():
            order = np.argsort(saved_x.stride(), stable=True)[::-1]
            copied_x = call.x.transpose(order).copy().transpose(np.argsort(order))
            runner = NormRunner(array_library, replace(call, x=copied_x))
        actual = y, *torch.autograd.grad(y, [x, *parameters], dy)
        result = run_fresh_plan(runner, full_output=True)
        expected = result.y, *backward(result, dy)[: 1 + len(parameters)]
        assert_all_same_bits(array_library, actual, expected)


def list_invalid_calls(array_library, call):
    """Return functions that each make `call` with one invalid argument."""
    runner = NormRunner(array_library, call)
    memory = array_library.upload_array(np.concatenate([call.x, call.x]))
    batch_size = len(call.x)
    invalid_calls = [
        NormRunner(array_library, replace(call, weight=call.weight[:-1])),
        NormRunner(array_library, replace(call, weight=call.weight.astype(S8))),
        NormRunner(array_library, replace(call, x=call.x.astype("i4"))),
        lambda: runner(out=memory[: batch_size + 1]),
        lambda: runner.function(
            memory[:batch_size], *runner.args[1:], **runner.keywords, out=memory[1 : batch_size + 1]
        ),
    ]
    if array_library.name == "numpy":
        read_only = np.empty_like(call.x)
        read_only.flags.writeable = False
        invalid_calls.append(lambda: runner(out=read_only))
    return invalid_calls


def collect_errors(invalid_calls):
    errors = []
    for invalid_call in invalid_calls:
        with pytest.raises((ShapeError, TypeError, ValueError)) as error:
            invalid_call()
        errors.append((error.type, str(error.value)))
    return errors


@parametrize_cases("variant", VARIANTS)
def test_invalid_call_between_valid_ones_raises_the_same_error(array_library, variant):
    # No other test uses this eps, so the first invalid calls precede every valid one.
    sizes = (3, 5, 4), (7, 2, 9), (2, 17, 3)
    calls = [variant.make_call(get_shape(variant, size), eps=0.0137) for size in sizes]
    expected = [collect_errors(list_invalid_calls(array_library, call)) for call in calls]
    for call, expected_errors in zip(calls * 2, expected * 2, strict=True):
        runner = NormRunner(array_library, call)
        outputs = runner(), runner(out=make_poisoned_array(array_library, call.x))
        assert_all_same_bits(array_library, outputs, [run_fresh_plan(runner)] * 2)
        assert collect_errors(list_invalid_calls(array_library, call)) == expected_errors


@pytest.mark.huge
@parametrize_devices
@parametrize_cases("variant, sample_shape", [(LAYER, (4096,)), (GROUP, (64, 4096))])
def test_size_past_int32_after_small_sizes_matches_the_reference(
    array_library, variant, sample_shape
):
    module = importlib.import_module(array_library.name)
    sample = NormRunner(array_library, variant.make_call((1, *sample_shape), BF16))
    huge_batch_size = 2**31 // math.prod(sample_shape) + 1
    if array_library.device == "cpu":
        free_bytes = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        free_bytes, _ = module.cuda.mem_get_info()
    if free_bytes < 2.2 * huge_batch_size * sample.call.x.nbytes:
        pytest.skip("not enough available memory")
    for batch_size in (2, 3, 1000, huge_batch_size, 5):
        shape = (batch_size, *sample_shape)
        x = module.zeros(shape, dtype=sample.x.dtype, device=array_library.device)
        x[-1:] = sample.x
        y = array_library.download_array(sample.function(x, *sample.args[1:])[-1:])
        assert_passed(check_forward(sample.call, Outputs(y))[:1])
    if array_library.device != "cpu":
        module.cuda.empty_cache()  # for the other xdist workers


def print_digests(array_library, step):
    """Print a digest of y and the gradients at each size, visited in the direction of `step`."""
    sizes = [(1, 1, 2), (2, 3, 4), (3, 5, 7), (4, 8, 8), (2, 33, 17), (9, 40, 31), (16, 64, 64)]
    for variant in VARIANTS:
        for size in sizes[::step]:
            runner = NormRunner(array_library, variant.make_call(get_shape(variant, size)))
            result = runner(full_output=True)
            arrays = result.y, *backward(result, runner.x)[:2]
            data = b"".join(array_library.download_array(array).tobytes() for array in arrays)
            print(variant, size, hashlib.sha256(data).hexdigest())


@parametrize_devices
def test_opposite_orders_of_sizes_give_the_same_bits(array_library):
    code = """
        from api.test_changing_sizes import print_digests
        from primkey.primitives.testing.array_libraries import get_device_library
        print_digests(get_device_library({!r}), {})
    """
    ascending, descending = (
        run_python(code.format(array_library.device, step)).splitlines() for step in (1, -1)
    )
    assert ascending != descending
    assert sorted(ascending) == sorted(descending)
