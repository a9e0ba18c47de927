"""`axes=(1,)` computes what the layers of diffusers and timm compute across channels."""

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F
from torch_frontend.support import (
    assert_all_close,
    randomize_module,
    record_launches,
    run_training_step,
)

from primkey.primitives import layer_norm, ops, rms_norm

WIDTH = 96
WAN_EPS = 1e-24 / WIDTH  # F.normalize bounds the norm below by 1e-12


def make_wan_norm(device, dtype):
    wan = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan")
    layer = wan.WanRMS_norm(WIDTH, images=False).to(device, dtype)
    torch.nn.init.uniform_(layer.gamma, 0.5, 1.5)
    return layer


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_layer_norm_matches_timm_layer_norm_2d(device, memory_format):
    layer = randomize_module(pytest.importorskip("timm.layers").LayerNorm2d(WIDTH)).to(device)
    x = torch.randn(3, WIDTH, 7, 7, device=device).contiguous(memory_format=memory_format)
    expected = run_training_step(layer, x)
    with record_launches() as launches:
        actual = run_training_step(
            layer,
            x,
            call=lambda x: layer_norm(x, layer.weight, layer.bias, axes=(1,), eps=layer.eps),
        )
    assert len(launches) == 2
    assert_all_close(actual, expected)


def test_rms_norm_matches_wan_rms_norm_between_a_bias_and_silu(device):
    layer = make_wan_norm(device, torch.float32)
    x, bias = (
        torch.randn(1, WIDTH, 2, 6, 10, device=device),
        torch.randn(WIDTH, 1, 1, 1, device=device),
    )

    def run_fused(x, bias):
        fused_ops = {"pre_ops": [ops.add(bias)], "post_ops": [ops.silu()]}
        return rms_norm(x, layer.gamma.view(-1), axes=(1,), eps=WAN_EPS, **fused_ops)

    expected = run_training_step(layer, x, bias, call=lambda x, bias: F.silu(layer(x + bias)))
    with record_launches() as launches:
        actual = run_training_step(layer, x, bias, call=run_fused)
    assert len(launches) == 2
    assert_all_close(actual, expected)


@torch.no_grad()
def test_casts_reproduce_the_rounding_of_wan_rms_norm(device):
    layer = make_wan_norm(device, torch.bfloat16)
    x = torch.randn(1, WIDTH, 2, 12, 20, device=device, dtype=torch.bfloat16)
    rounding = ops.cast("bfloat16")
    post_ops = [ops.linear(1 / layer.scale, 0), rounding, ops.linear(layer.scale, 0), rounding]
    y = rms_norm(x, axes=(1,), eps=WAN_EPS, post_ops=[*post_ops, ops.mul(layer.gamma)])
    # The order of summation moves a few values across a rounding boundary.
    assert (y != layer(x)).float().mean() < 0.002
