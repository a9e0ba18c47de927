"""PyTorch's rules for in-place writes: version counters, grad mode and special tensors."""

import pytest
from norm_helpers import (
    BATCH,
    RMS,
    SHAPE,
    NormRunner,
    assert_same_bits,
    make_positive_array,
    make_random_array,
    parametrize_libraries,
)

from primkey.primitives import backward, rms_norm

torch = pytest.importorskip("torch")
pytestmark = parametrize_libraries("torch", "torch-cuda")


def test_only_written_tensors_get_a_new_version(array_library):
    running_stats = make_random_array((12,)), make_positive_array((12,))
    runner = NormRunner(
        array_library,
        BATCH.make_call(update_running=running_stats, residual=make_random_array(SHAPE)),
    )
    out, sum_out, dx = (torch.empty_like(runner.x) for _ in range(3))
    written = out, sum_out, dx, *runner.keywords["update_running"]
    read = runner.x, *runner.affine, runner.keywords["residual"]
    for _ in range(2):
        before = {id(tensor): tensor._version for tensor in (*written, *read)}
        backward(runner(out=out, sum_out=sum_out, full_output=True), runner.x, out=dx)
        assert all(tensor._version > before[id(tensor)] for tensor in written)
        assert all(tensor._version == before[id(tensor)] for tensor in read)


def test_prepared_call_bumps_the_version_too(array_library):
    runner = NormRunner(array_library, RMS.make_call())
    before = runner.x._version
    runner.prepare_call()(runner.x, *runner.affine, out=runner.x)
    assert runner.x._version > before


def test_out_raises_while_autograd_is_recording(array_library):
    runner = NormRunner(array_library, RMS.make_call())
    out = torch.zeros_like(runner.x)
    runner(out=out.clone())
    runner.affine[0].requires_grad_()
    with pytest.raises((ValueError, RuntimeError), match="grad"):
        runner(out=out)
    assert not out.any()
    with torch.no_grad():
        runner.verify_forward(out=out)


def test_inference_tensors_can_be_read_and_written(array_library):
    with torch.inference_mode():
        runner = NormRunner(array_library, RMS.make_call())
        runner.verify_forward(out=runner.x)


def test_weight_may_be_a_parameter(array_library):
    runner = NormRunner(array_library, RMS.make_call())
    with torch.no_grad():
        y = rms_norm(runner.x, torch.nn.Parameter(*runner.affine))
    assert_same_bits(array_library.download_array(y), runner.verify_forward().y)


def test_lazily_negated_tensor_is_not_misread(array_library):
    runner = NormRunner(array_library, RMS.make_call())
    expected = runner.verify_forward().y
    negated = torch.complex(runner.x, -runner.x).conj().imag
    assert negated.is_neg()
    try:
        y = rms_norm(negated, *runner.affine)
    except (TypeError, ValueError) as error:
        assert "resolve_neg" in str(error)
    else:
        assert_same_bits(array_library.download_array(y), expected)


def test_meta_and_sparse_tensors_are_rejected(array_library):
    x = array_library.upload_array(make_random_array((4, 8)))
    for tensor in (x.to("meta"), x.to_sparse()):
        with pytest.raises((TypeError, ValueError)):
            rms_norm(tensor)
