"""The gradient of a full-size operand that is added last is dy itself, which no kernel copies."""

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional

from primkey.primitives import ops, rms_norm


def compute_gradients(device, x_shape, addend_shape, addend_dtype=torch.float32):
    """Return dy and the addend's gradient, after comparing all gradients with PyTorch's."""
    x = torch.randn(x_shape, device=device, requires_grad=True)
    addend = torch.randn(addend_shape, device=device, dtype=addend_dtype, requires_grad=True)
    dy = torch.randn(x_shape, device=device)
    y = rms_norm(x, eps=1e-6, post_ops=[ops.add(addend)])
    expected_y = functional.rms_norm(x, x_shape[-1:], eps=1e-6) + addend
    actual, expected = (torch.autograd.grad(each, (x, addend), dy) for each in (y, expected_y))
    torch.testing.assert_close(actual, expected)
    return dy, actual[1]


def test_gradient_of_full_size_addend_aliases_dy(device):
    dy, gradient = compute_gradients(device, (2, 3, 40), (2, 3, 40))
    assert gradient.data_ptr() == dy.data_ptr()


def test_gradient_of_addend_with_another_dtype_is_converted(device):
    _, gradient = compute_gradients(device, (2, 3, 40), (2, 3, 40), torch.bfloat16)
    assert gradient.dtype == torch.bfloat16


def test_addend_that_broadcasts_only_at_a_later_size_gets_a_sum(device):
    compute_gradients(device, (2, 1, 40), (2, 1, 40))
    _, gradient = compute_gradients(device, (2, 3, 40), (2, 1, 40))
    assert gradient.shape == (2, 1, 40)
