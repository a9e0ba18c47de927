"""Every keyword and op of the norm functions compiles to one graph, with the eager results."""

import pytest

pytest.importorskip("torch")

import torch
from torch._inductor.utils import run_and_get_code
from torch_frontend.fusion_cases import DIFFERENTIABLE_CASES, ROWS
from torch_frontend.support import assert_all_close, record_launches

from primkey.primitives import UnsupportedError, layer_norm, ops, rms_norm


def run_step(function, inputs):
    y = function(**inputs)
    variables = [tensor for tensor in inputs.values() if tensor.requires_grad]
    return y, torch.autograd.grad(y, variables, y.detach().cos())


def assert_same_bits(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.dtype is expected_tensor.dtype
        assert torch.equal(actual_tensor.float(), expected_tensor.float())


@pytest.mark.parametrize("name", DIFFERENTIABLE_CASES)
def test_a_fusion_compiles_to_one_kernel_in_each_direction(name, device, compiled):
    case = DIFFERENTIABLE_CASES[name]
    inputs = case.make_inputs(device)
    backend = "inductor" if device == "cuda" else "aot_eager"  # C++ compiles slowly
    with record_launches() as launches:
        actual = run_step(compiled(case.function, backend=backend), inputs)
    assert len(launches) == 2
    assert_all_close(actual, run_step(case.function, inputs))


QUANTIZATIONS = {
    "static": {"dtype": torch.int8, "dst_scale": 0.05, "dst_zero_point": 3},
    "per_row": {"dtype": "float8_e4m3fn", "dst_scale": "per_row"},
    "per_block": {"dtype": torch.float8_e4m3fn, "dst_scale": "per_block", "block_size": 64},
    "mx_ceil": {"dtype": torch.float8_e4m3fn, "dst_scale": "mx_ceil"},
}


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_a_quantized_output_compiles_for_any_row_count(name, device, compiled):
    def quantize_rows(x, residual):
        result = rms_norm(x, residual=residual, full_output=True, **QUANTIZATIONS[name])
        return [tensor for tensor in (result.y, result.sum, result.scale) if tensor is not None]

    call = compiled(quantize_rows, dynamic=True, backend="inductor")
    for row_count in (3, 7):
        x, residual = torch.randn(2, row_count, 128, device=device).unbind()
        x, residual = x.clone(), residual.clone()
        assert_same_bits(call(x, residual), quantize_rows(x, residual))


def test_inductor_writes_each_destination_without_a_copy(device, compiled):
    def quantize_rows(x, hidden, out, scale):
        rms_norm(
            x,
            residual=hidden,
            sum_out=hidden,
            out=out,
            dst_scale="per_block",
            block_size=64,
            scale_out=scale,
        )

    def make_arguments():
        torch.manual_seed(0)
        x, hidden = (torch.randn(6, 128, device=device) for _ in range(2))
        out = torch.zeros(6, 128, device=device).to(torch.float8_e4m3fn)
        return x, hidden, out, torch.zeros(2, 6, device=device).T

    quantize_rows(*(expected := make_arguments()))
    _, (code,) = run_and_get_code(
        compiled(quantize_rows, backend="inductor"), *(actual := make_arguments())
    )
    assert_same_bits(actual, expected)
    assert "async_compile.triton(" not in code and "async_compile.cpp" not in code


def test_a_destination_that_the_graph_also_reads_keeps_its_old_values(device, compiled):
    def update_hidden(x, hidden):
        previous = hidden.flip(0)
        y = layer_norm(x, residual=hidden, sum_out=hidden)
        return y + previous, hidden * 2

    x, hidden = (torch.randn(ROWS, device=device) for _ in range(2))
    expected_hidden = hidden.clone()
    actual = compiled(update_hidden, backend="inductor")(x, hidden)
    assert_all_close((actual, hidden), (update_hidden(x, expected_hidden), expected_hidden))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": torch.int8}, UnsupportedError, "no backward pass"),
        ({"axes": (0, 2)}, ValueError, "axes must be adjacent"),
        ({"block_size": 64}, ValueError, "block_size needs"),
        ({"dst_scale": 0.0}, ValueError, "dst_scale must have a magnitude"),
        ({"post_ops": [ops.add(1.0, operand_ops=[ops.add(1.0)])]}, TypeError, "operand_ops"),
    ],
)
def test_a_bad_request_raises_when_compiled(options, error, message, device, compiled):
    x = torch.randn(ROWS, device=device, requires_grad=True)
    # Dynamo wraps an error that an operator raises while it is traced.
    with pytest.raises((error, torch._dynamo.exc.TorchRuntimeError), match=message):
        compiled(lambda x: rms_norm(x, **options), fullgraph=False)(x)


@pytest.mark.parametrize("name", ["gated", "adaln"])
def test_compiled_autograd_traces_an_eager_call_without_a_graph_break(name, device, compiled):
    case = DIFFERENTIABLE_CASES[name]
    inputs = case.make_inputs(device)
    _, expected = run_step(case.function, inputs)
    y = case.function(**inputs)
    with torch._dynamo.compiled_autograd._enable(compiled), record_launches() as launches:
        y.backward(y.detach().cos())
    assert len(launches) == 1
    assert_all_close([tensor.grad for tensor in inputs.values()], expected)
