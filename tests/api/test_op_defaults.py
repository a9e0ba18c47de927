"""The default arguments of the post-ops."""

import numpy as np
import pytest

from primkey.primitives import layer_norm, ops

X = np.linspace(-5, 5, 41, dtype=np.float32)
HARDSIGMOID = np.clip(X / 6 + 0.5, 0, 1)
CASES = {
    "linear": (ops.linear(3), 3 * X),
    "soft_relu": (ops.soft_relu(), np.logaddexp(0, X)),
    "hardsigmoid": (ops.hardsigmoid(), HARDSIGMOID),
    "hardswish": (ops.hardswish(), X * HARDSIGMOID),
    "prelu of a number": (ops.prelu(0.25), np.where(X < 0, X / 4, X)),
}


@pytest.mark.parametrize("name", CASES)
def test_default_arguments_match_pytorch(name):
    op, expected = CASES[name]
    x = np.ones((2, X.size), np.float32)
    stats = (np.ones(2, np.float32),) * 2
    y = layer_norm(x, np.zeros_like(X), X, stats=stats, post_ops=[op])
    np.testing.assert_allclose(y[0], expected, rtol=2e-5, atol=2e-5)


def test_elu_and_swish_and_sum_default_to_unit_scale():
    assert [ops.elu(), ops.swish(), ops.sum()] == [ops.elu(1), ops.silu(), ops.sum(1, 0)]
