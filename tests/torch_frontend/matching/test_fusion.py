"""The operators around a norm join its kernel, and keep their rounding points."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch_frontend.matching_blocks import (
    SpelledRMSNorm,
    rotate_halves,
    rotate_leading_columns,
    rotate_pairs,
)
from torch_frontend.matching_support import assert_same_rounding, list_operators
from torch_frontend.support import assert_all_close, randomize_module, record_launches

from primkey.primitives.torch.matching import specialize_function

WIDTH = 64
ROWS, HEADS = (3, 20, WIDTH), (3, 20, 4, WIDTH)


def add_residual(norm, x, residual):
    total = residual + x
    return norm(total), total


def modulate(norm, x, hidden, modulation):
    gate, scale, shift = modulation.chunk(3, 1)
    hidden = hidden + gate.unsqueeze(1) * x
    return F.layer_norm(hidden, [WIDTH]) * (1 + scale[:, None]) + shift[:, None], hidden


def gate_groups(norm, x, gate):
    gated = x.float() * F.silu(gate.float())
    groups = gated.unflatten(-1, (2, -1))
    groups = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + 1e-5)
    return (norm.weight * groups.flatten(-2).to(x.dtype),)


def rotate_transposed(norm, x, cos, sin):
    return (rotate_halves(norm(x).transpose(1, 2), cos.unsqueeze(1), sin.unsqueeze(1)),)


def rotate_interleaved(norm, x, cos, sin):
    return (rotate_pairs(norm(x), cos[None, :, None], sin[None, :, None]),)


def rotate_partially(norm, x, cos, sin):
    return (rotate_leading_columns(norm(x), cos[:, None], sin[:, None]),)


# The function, the shapes of its tensors, and the names of what its one kernel fuses.
CASES = [
    (add_residual, [ROWS, ROWS], ("residual",)),
    (modulate, [ROWS, ROWS, (3, 3 * WIDTH)], ("mul", "residual", "add")),
    (gate_groups, [ROWS, ROWS], ("gate",)),
    (rotate_transposed, [HEADS, (1, 20, WIDTH), (1, 20, WIDTH)], ("rope",)),
    (rotate_interleaved, [HEADS, (20, WIDTH), (20, WIDTH)], ("rope",)),
    (rotate_partially, [HEADS, (20, 16), (20, 16)], ("rope",)),
]


@pytest.mark.parametrize("function, shapes, fused", CASES, ids=lambda v: getattr(v, "__name__", ""))
def test_region_is_one_kernel_with_the_same_bfloat16_rounding(device, function, shapes, fused):
    norm = SpelledRMSNorm(WIDTH).to(device, torch.bfloat16)
    runner = specialize_function(function, device)
    for length in (20, 33):
        inputs = [
            torch.randn([length if size == 20 else size for size in shape]).to(
                device, torch.bfloat16
            )
            for shape in shapes
        ]
        with torch.inference_mode(), record_launches() as launches:
            actual = runner.call(norm, *inputs)
            assert len(launches) == 1, runner.last_reason
            for pair in zip(actual, function(norm, *inputs), strict=True):
                assert_same_rounding(*pair)
    with torch.inference_mode():
        assert list_operators(runner.call, norm, *inputs) == []
    assert [each.summaries[0].fused for each in runner.list_specializations()] == [fused]


def test_a_rotation_after_a_concatenation_joins_the_norm_of_each_part(device):
    def rotate_joint_tokens(norm, text, image, cos, sin):
        return rotate_interleaved(lambda x: x, torch.cat([norm(text), norm(image)], 1), cos, sin)[0]

    norm = SpelledRMSNorm(WIDTH).to(device, torch.bfloat16)
    runner = specialize_function(rotate_joint_tokens)
    for lengths in ((6, 20), (9, 31)):
        tokens = [torch.randn(3, n, 4, WIDTH).to(device, torch.bfloat16) for n in lengths]
        inputs = norm, *tokens, *torch.randn(2, sum(lengths), WIDTH, device=device)
        with torch.no_grad():
            assert_same_rounding(runner.call(*inputs), rotate_joint_tokens(*inputs))
            assert {*list_operators(runner.call, *inputs)} == {"aten::narrow", "aten::cat"}
    assert len(runner.list_specializations()) == 1


def test_the_bias_of_a_convolution_joins_the_norm_where_it_is_a_separate_kernel(device):
    def convolve_and_normalize(convolution, x):
        return F.silu(F.group_norm(convolution(x), 2))

    convolution, x = nn.Conv2d(4, 8, 3, device=device), torch.randn(3, 4, 12, 9, device=device)
    runner = specialize_function(convolve_and_normalize)
    with torch.no_grad():
        assert_all_close(runner.call(convolution, x), convolve_and_normalize(convolution, x))
    (call,) = [c for c in runner.list_specializations()[-1].code.constants if hasattr(c, "spec")]
    assert call.spec.pre_ops == ("add" if device == "cuda" else "")


def test_gradients_flow_through_the_sum_and_the_modulation(device):
    shapes = ROWS, ROWS, (3, 3 * WIDTH)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    grads = [torch.randn(ROWS, device=device) for _ in range(2)]
    actual = torch.autograd.grad(specialize_function(modulate).call(None, *inputs), inputs, grads)
    expected = torch.autograd.grad(modulate(None, *inputs), inputs, grads)
    assert_all_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_tables_that_require_a_gradient_are_left():
    x, cos, sin = torch.randn(HEADS), *torch.randn(2, 20, WIDTH, requires_grad=True)
    runner = specialize_function(rotate_interleaved)
    assert runner.call(SpelledRMSNorm(WIDTH), x, cos, sin) is NotImplemented
    assert "requires a gradient" in runner.last_reason


def test_an_intermediate_that_is_also_returned_ends_the_kernel():
    def return_both(x):
        y = F.rms_norm(x, [WIDTH])
        return y, y.relu()

    x = torch.randn(ROWS)
    assert_all_close(specialize_function(return_both).call(x), return_both(x))


def test_a_shared_batch_norm_updates_its_statistics_in_order():
    def add_two_norms(norm, x, other):
        return norm(x) + norm(other)

    norm = randomize_module(nn.BatchNorm1d(8, momentum=0.5))
    reference = nn.BatchNorm1d(8, momentum=0.5)
    reference.load_state_dict(norm.state_dict())
    inputs = torch.randn(6, 8), torch.randn(6, 8) + 5
    with torch.no_grad():
        actual = specialize_function(add_two_norms).call(norm, *inputs)
        assert_all_close(actual, add_two_norms(reference, *inputs))
    assert_all_close(norm.state_dict(), reference.state_dict())
