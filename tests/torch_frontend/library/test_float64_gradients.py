"""A compiled graph saves all that the float64 backward kernel reads in eager mode."""

import pytest

pytest.importorskip("torch")

import torch

from primkey.primitives import layer_norm


def test_compiled_gradient_equals_eager_with_a_mean_much_larger_than_the_deviation():
    generator = torch.Generator().manual_seed(0)
    x, dy = torch.randn(2, 3, 770, dtype=torch.float64, generator=generator)
    x = (x + 1e9).requires_grad_()
    weight, bias = torch.randn(2, 770, dtype=torch.float64, generator=generator).requires_grad_()
    compiled = torch.compile(layer_norm, backend="aot_eager", fullgraph=True)
    expected, actual = (
        torch.autograd.grad(function(x, weight, bias), (x, weight), dy)
        for function in (layer_norm, compiled)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
