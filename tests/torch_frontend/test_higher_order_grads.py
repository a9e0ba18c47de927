"""Double backward and batched gradients, which go through PyTorch's operators."""

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch_frontend.fusion_cases import DIFFERENTIABLE_CASES
from torch_frontend.support import assert_all_close, record_launches

from primkey.primitives import layer_norm, ops
from primkey.primitives.api import torch_ops
from primkey.primitives.reference import post_ops as reference_post_ops


def run_forward(name, device):
    case = DIFFERENTIABLE_CASES[name]
    inputs = case.make_inputs(device)
    return case.function(**inputs), [tensor for tensor in inputs.values() if tensor.requires_grad]


@pytest.mark.parametrize("name", DIFFERENTIABLE_CASES)
def test_recorded_gradients_equal_the_kernels(name, device):
    y, variables = run_forward(name, device)
    dy = torch.randn_like(y)
    with record_launches() as launches:
        expected = torch.autograd.grad(y, variables, dy, retain_graph=True)
        actual = torch.autograd.grad(y, variables, dy, create_graph=True)
    assert len(launches) == 1
    assert_all_close(actual, expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE_CASES)
def test_batched_gradients_equal_the_kernels(name, device):
    y, variables = run_forward(name, device)
    dys = torch.randn(3, *y.shape, device=device)
    expected = [torch.autograd.grad(y, variables, dy, retain_graph=True) for dy in dys]
    actual = torch.autograd.grad(y, variables, dys, is_grads_batched=True)
    assert_all_close(actual, [torch.stack(grads) for grads in zip(*expected, strict=True)])


def compute_penalty_gradients(normalize, *inputs):
    (dx,) = torch.autograd.grad(normalize(*inputs).sin().sum(), inputs[0], create_graph=True)
    return torch.autograd.grad(dx.square().sum(), inputs)


def test_a_gradient_penalty_matches_pytorch(device):
    def run_fused(x, residual, weight):  # x is also an operand, and the sum an output
        post_ops = [ops.silu(), ops.mul(x)]
        result = layer_norm(x, weight, residual=residual, post_ops=post_ops, full_output=True)
        return result.y + result.sum

    def run_separately(x, residual, weight):
        return functional.silu(functional.layer_norm(x + residual, (8,), weight)) * x + x + residual

    inputs = [
        torch.randn(shape, device=device).requires_grad_() for shape in [(3, 8), (3, 8), (8,)]
    ]
    assert_all_close(
        compute_penalty_gradients(run_fused, *inputs),
        compute_penalty_gradients(run_separately, *inputs),
    )


def test_the_tangent_of_a_gradient_is_propagated(device):
    x, dy, tangent = torch.randn(3, 3, 8, device=device).unbind()
    y = layer_norm(x.requires_grad_())
    expected = torch.autograd.grad(y, x, tangent, retain_graph=True)[0]
    with forward_ad.dual_level():
        (dx,) = torch.autograd.grad(y, x, forward_ad.make_dual(dy, tangent))
        assert_all_close(forward_ad.unpack_dual(dx).tangent, expected)


@pytest.mark.parametrize("alg", torch_ops.ELTWISE, ids=str)
def test_an_eltwise_op_matches_the_reference(alg):
    values = np.linspace(0.25, 4, 16) if alg in ("sqrt", "log", "pow") else np.linspace(-4, 4, 32)
    x = torch.tensor(values, requires_grad=True)
    y = torch_ops.ELTWISE[alg](x, 0.25, 1.5)
    definition = reference_post_ops.ELTWISE[alg]
    np.testing.assert_allclose(y.detach(), definition.value(values, 0.25, 1.5), atol=1e-12)
    (dx,) = torch.autograd.grad(y.sum(), x)
    np.testing.assert_allclose(dx, definition.derivative(values, 0.25, 1.5), atol=1e-12)
