"""Prepared calls, from arrays and from a problem description."""

import numpy as np
import pytest
from norm_helpers import (
    BATCH,
    F32,
    F64,
    GROUP,
    LAYER,
    NORM_VARIANTS,
    RELU,
    RMS,
    S8,
    SHAPE,
    NormRunner,
    Op,
    assert_passed,
    assert_same_bits,
    make_misaligned_copy,
    make_poisoned_array,
    make_positive_array,
    make_random_array,
    parametrize_cases,
    parametrize_devices,
    parametrize_libraries,
    replace,
    to_channels_last,
    upload_array,
    verify_forward,
)

from primkey.primitives import (
    Attributes,
    DataType,
    Depthwise,
    NormDesc,
    NormResult,
    PostOps,
    TensorDesc,
    UnsupportedError,
    group_norm,
    layer_norm,
    ops,
    prepare,
)
from primkey.primitives.keys import NormKind, PropKind
from primkey.primitives.testing.random_problem import RandomProblem
from primkey.primitives.text import read_problems
from primkey.serial import deserialize, serialize


def make_dense_desc(dims=SHAPE, tag="abx"):
    return TensorDesc.from_tag(dims, DataType.f32, tag)


def make_rms_desc(row_count, prop):
    x = make_dense_desc((row_count, 768))
    return NormDesc(NormKind.rms, prop, x, x, axis=1, weight=DataType.f32)


def get_kernel_keys(norm):
    return {key for key, _ in norm.kernels}


@parametrize_cases("variant", NORM_VARIANTS)
def test_prepared_call_on_new_arrays_is_bitwise_equal_to_the_function(array_library, variant):
    norm = NormRunner(array_library, variant.make_call()).prepare_call()
    other = NormRunner(array_library, variant.make_call(seed=5))
    expected = other.verify_forward().y
    assert_same_bits(array_library.download_array(norm(other.x, *other.affine)), expected)
    out = make_poisoned_array(array_library, other.call.x)
    assert norm(other.x, *other.affine, out=out) is out
    assert_same_bits(array_library.download_array(out), expected)


def test_preparing_writes_nothing(array_library):
    runner = NormRunner(
        array_library,
        BATCH.make_call(update_running=(make_random_array((12,)), make_positive_array((12,)))),
    )
    runner.prepare_call()
    runner.assert_inputs_unchanged()


def test_desc_describes_the_call_and_round_trips(array_library):
    desc = NormRunner(array_library, GROUP.make_call(eps=0.25)).prepare_call().desc
    assert (desc.kind, desc.groups, desc.eps) == (NormKind.group, 4, 0.25)
    assert desc.src == desc.dst == make_dense_desc()
    assert deserialize(NormDesc, serialize(desc)) == desc


def test_inputs_lists_the_arrays_in_the_order_of_the_call(array_library):
    shortcut = make_random_array(SHAPE, seed=3)
    runner = NormRunner(
        array_library, GROUP.make_call(post_ops=(Op("add", operand=shortcut), RELU))
    )
    norm = runner.prepare_call(full_output=True)
    assert list(norm.inputs) == ["x", "weight", "bias", "operand0"]
    other = replace(runner.call, post_ops=(Op("add", operand=-shortcut), RELU))
    result = norm(runner.x, *runner.affine, upload_array(array_library, -shortcut))
    assert isinstance(result, NormResult)
    assert_same_bits(array_library.download_array(result.y), verify_forward(array_library, other).y)


def test_prepared_call_takes_sum_out(array_library):
    runner = NormRunner(array_library, RMS.make_call(residual=make_random_array(SHAPE, seed=3)))
    expected, residual = runner.verify_forward(), runner.keywords["residual"]
    y = runner.prepare_call()(runner.x, *runner.affine, residual, sum_out=residual)
    assert_same_bits(array_library.download_array(y), expected.y)
    assert_same_bits(array_library.download_array(residual), expected.sum)


def test_prepared_call_takes_misaligned_arrays(array_library):
    call = RMS.make_call((4, 3584))
    runner = NormRunner(array_library, call)
    y = runner.prepare_call()(
        upload_array(array_library, make_misaligned_copy(call.x)),
        upload_array(array_library, make_misaligned_copy(call.weight)),
    )
    assert_same_bits(array_library.download_array(y), runner.verify_forward().y)


MISMATCHES = {
    "shape": lambda x, weight, bias: (x[:2], weight, bias),
    "type": lambda x, weight, bias: (x.astype(F64), weight, bias),
    "same_width_type": lambda x, weight, bias: (x.view("i4"), weight, bias),
    "layout": lambda x, weight, bias: (to_channels_last(x), weight, bias),
    "weight_shape": lambda x, weight, bias: (x, weight[:6], bias),
    "weight_stride": lambda x, weight, bias: (x, np.repeat(weight, 2)[::2], bias),
    "too_few": lambda x, weight, bias: (x, weight),
    "too_many": lambda x, weight, bias: (x, weight, bias, bias),
}


@parametrize_cases("name", MISMATCHES)
def test_any_mismatch_raises_and_writes_nothing(array_library, name):
    call = GROUP.make_call()
    norm, out = (
        NormRunner(array_library, call).prepare_call(),
        make_poisoned_array(array_library, call.x),
    )
    arrays = [
        upload_array(array_library, array)
        for array in MISMATCHES[name](call.x, call.weight, call.bias)
    ]
    with pytest.raises((TypeError, ValueError)):
        norm(*arrays, out=out)
    assert np.isnan(array_library.download_array(out)).all()


def test_prepared_call_validates_out(array_library):
    runner = NormRunner(array_library, RMS.make_call((8, 8)))
    memory = upload_array(array_library, make_random_array((16, 8)))
    norm = runner.prepare_call()
    with pytest.raises(ValueError, match="overlap"):
        norm(memory[:8], *runner.affine, out=memory[1:9])
    with pytest.raises(ValueError, match="out"):
        norm(runner.x, *runner.affine, out=memory[:7])


@parametrize_libraries("torch-cuda", "cupy")
def test_call_prepared_for_a_gpu_rejects_host_arrays(array_library):
    runner = NormRunner(array_library, RMS.make_call())
    with pytest.raises((TypeError, ValueError)):
        runner.prepare_call()(runner.call.x, runner.call.weight)


@parametrize_cases("variant", NORM_VARIANTS)
def test_desc_prepares_the_same_call(array_library, variant):
    runner = NormRunner(array_library, variant.make_call())
    norm = prepare(runner.prepare_call().desc, device=array_library.device)
    assert_same_bits(
        array_library.download_array(norm(runner.x, *runner.affine)), runner.verify_forward().y
    )
    assert {outcome for _, outcome in norm.kernels} == {"memory"}


def test_kernels_end_with_the_host_interpreter(array_library):
    norm = NormRunner(array_library, RMS.make_call()).prepare_call()
    assert norm.kernels[-1][0].label == "host interpreter"


def test_scalars_are_passed_by_name_and_default_to_one(array_library):
    call = replace(LAYER.make_call(dst_scale=0.5), dtype=S8)
    runner = NormRunner(array_library, call)
    desc = runner.prepare_call().desc
    for scalars, scale in (({"dst_scale": 0.125}, 0.125), ({}, 1.0)):
        y = prepare(desc, device=array_library.device, **scalars)(runner.x, *runner.affine)
        assert_same_bits(
            array_library.download_array(y),
            verify_forward(array_library, replace(call, dst_scale=scale)).y,
        )
    with pytest.raises((TypeError, ValueError), match="dst_scael"):
        prepare(desc, device=array_library.device, dst_scael=2.0)


@parametrize_devices
@parametrize_cases("prop", PropKind)
def test_desc_of_each_prop_kind_runs(array_library, prop):
    assert_passed(RandomProblem(make_rms_desc(5, prop), array_library.device).check_results())


@parametrize_devices
def test_row_count_never_needs_another_kernel(array_library):
    warm_keys = get_kernel_keys(
        prepare(make_rms_desc(64, PropKind.backward), device=array_library.device)
    )
    for row_count in (*range(1, 40), 127, 255, 256, 257, 1000, 2048, 4095, 4096):
        assert (
            get_kernel_keys(
                prepare(make_rms_desc(row_count, PropKind.backward), device=array_library.device)
            )
            <= warm_keys
        )


def test_eps_and_groups_need_no_other_kernel(array_library):
    def prepare_kernel_keys(**fields):
        return get_kernel_keys(NormRunner(array_library, GROUP.make_call(**fields)).prepare_call())

    assert prepare_kernel_keys(eps=0.5) == prepare_kernel_keys()
    if array_library.device == "cpu":
        assert prepare_kernel_keys(groups=3) == prepare_kernel_keys()


@parametrize_devices
@parametrize_cases(
    "fields, reason",
    [
        ({"src": make_dense_desc(tag="aBx16b")}, "block"),
        ({"attrs": Attributes(post_ops=PostOps((Depthwise(3, 1, 1),)))}, "depthwise"),
    ],
)
def test_unsupported_desc_raises_with_the_reason(array_library, fields, reason):
    fields = {"src": make_dense_desc(), "dst": make_dense_desc(), "groups": 4} | fields
    with pytest.raises(UnsupportedError, match=f"(?i){reason}"):
        prepare(
            NormDesc(NormKind.group, PropKind.forward_inference, **fields),
            device=array_library.device,
        )


@parametrize_cases(
    "invalid_call, error, pattern",
    [
        (lambda x: layer_norm(x, (8,), x[0]), TypeError, "axis=, and no normalized shape"),
        (lambda x: layer_norm(x.tolist()), TypeError, "numpy.asarray"),
        (lambda x: group_norm(x, x[0]), TypeError, r"groups .* an array of shape \(8,\)$"),
        (prepare, TypeError, r"got an array of shape \(3, 8\)$"),
        (lambda x: ops.eltwise("silu"), ValueError, "one of .*swish.*got 'silu'"),
    ],
)
def test_error_for_a_common_mistake_names_the_fix(invalid_call, error, pattern):
    with pytest.raises(error, match=pattern):
        invalid_call(make_random_array((3, 8)))


def test_unknown_device_is_rejected():
    with pytest.raises(ValueError, match="tpu"):
        prepare(make_rms_desc(1, PropKind.forward_inference), device="tpu")


@parametrize_devices
@parametrize_cases(
    "text",
    [
        "--gnorm --tag=abx:axb --flags=CH g4mb3ic12ih5iw7",
        "--lnorm --tag=bac --flags=CH 3x5x40",
        "--bnorm --tag=axb --flags=CHA --dir=BWD_DW mb3ic12ih5iw7",
        "--lnorm --flags=CM --dt=f32:f8_e4m3 --dir=FWD_I --attr-scales=dst:mx:e8m0:1x32 4x64",
    ],
)
def test_parsed_problems_match_the_reference(array_library, text):
    (problem,) = read_problems(text)
    assert_passed(RandomProblem(problem.desc, array_library.device).check_results())


@parametrize_devices
def test_random_problem_depends_only_on_its_seed(array_library):
    def compute_y(seed):
        random_problem = RandomProblem(
            make_rms_desc(5, PropKind.forward_training), array_library.device, seed=seed
        )
        return random_problem.array_library.download_array(random_problem.run().y)

    assert compute_y(1).dtype == F32
    assert np.array_equal(compute_y(1), compute_y(1))
    assert not np.array_equal(compute_y(1), compute_y(2))
