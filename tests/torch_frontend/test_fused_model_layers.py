"""Gated norm, adaLN and the time embedding, against the layers of transformers and diffusers."""

from functools import partial
from inspect import signature

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch_frontend.support import (
    assert_all_close,
    randomize_module,
    record_launches,
    run_training_step,
)

from primkey.primitives import group_norm, layer_norm, ops, rms_norm

ONE_PLUS = ops.linear(1, 1)
# The share of bfloat16 results that another order of summation may round differently.
MAX_DIFFERENT_FRACTION = 0.01


def import_class(module_name, *class_names):
    """Return the first of `class_names` that the installed release has."""
    pytest.importorskip(module_name.partition(".")[0])
    module = pytest.importorskip(module_name)
    return next(getattr(module, name) for name in class_names if hasattr(module, name))


def call_qwen3_next_norm(layer, x, gate):
    cast = ops.cast(x.dtype)
    post_ops = [cast, ops.mul(layer.weight), cast, ops.mul(gate, operand_ops=[ops.silu()])]
    return rms_norm(x, eps=layer.variance_epsilon, post_ops=post_ops)


def call_mamba_norm(layer, x, gate):
    group_shape = -1, getattr(layer, "group_size", x.shape[-1])
    x, gate, weight = (tensor.unflatten(-1, group_shape) for tensor in (x, gate, layer.weight))
    y = rms_norm(
        x,
        eps=layer.variance_epsilon,
        pre_ops=[ops.mul(gate, operand_ops=[ops.silu()])],
        post_ops=[ops.cast(x.dtype), ops.mul(weight)],
    )
    return y.flatten(-2)


GATED_NORMS = {
    "qwen3_next": (call_qwen3_next_norm, "Qwen3NextRMSNormGated"),
    "mamba2": (call_mamba_norm, "Mamba2RMSNormGated", "MambaRMSNormGated"),
}


def make_gated_norm(model_name, device, dtype):
    """Return the layer, its fused equivalent, and their inputs."""
    call_fused, *class_names = GATED_NORMS[model_name]
    module_name = f"transformers.models.{model_name}.modeling_{model_name}"
    layer_class = import_class(module_name, *class_names)
    sizes = (128, 64) if "group_size" in signature(layer_class).parameters else (128,)
    layer = randomize_module(layer_class(*sizes)).to(device, dtype)
    inputs = torch.randn(2, 3, 17, 128, device=device, dtype=dtype).unbind()
    return layer, partial(call_fused, layer), inputs


def run_dit_step(layer, attention_output, hidden, embedding):
    """Apply a gated residual and then `layer`, as consecutive DiT blocks do."""
    gate = layer.linear(layer.silu(embedding)).chunk(6, dim=1)[5]
    hidden = hidden + gate[:, None] * attention_output
    return torch.stack([layer(hidden, emb=embedding)[0], hidden])


def run_fused_dit_step(layer, attention_output, hidden, embedding):
    shift, scale, *_, gate = layer.linear(layer.silu(embedding))[:, None].chunk(6, dim=2)
    cast = ops.cast(hidden.dtype)
    result = layer_norm(
        attention_output,
        eps=layer.norm.eps,
        pre_ops=[ops.mul(gate), cast],
        residual=hidden,
        post_ops=[cast, ops.mul(scale, operand_ops=[ONE_PLUS, cast]), cast, ops.add(shift)],
        full_output=True,
    )
    return torch.stack([result.y, result.sum])


def make_dit_step(device, dtype):
    """Return an `AdaLayerNormZero`, and the inputs of `run_dit_step`."""
    layer = import_class("diffusers.models.normalization", "AdaLayerNormZero")(72)
    shapes = (3, 17, 72), (3, 17, 72), (3, 72)
    return layer.to(device, dtype), [torch.randn(shape).to(device, dtype) for shape in shapes]


def assert_same_training_step(layer, inputs, call_original, call_fused):
    expected = run_training_step(layer, *inputs, call=call_original)
    with record_launches() as launches:
        actual = run_training_step(layer, *inputs, call=call_fused)
    assert len(launches) == 2  # one for each direction
    assert_all_close(actual, expected)


def assert_same_rounding(actual, expected):
    assert (actual != expected).float().mean() < MAX_DIFFERENT_FRACTION
    assert_all_close(actual, expected, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("model_name", GATED_NORMS)
def test_gated_norm_matches_layer_in_values_and_gradients(device, model_name):
    layer, call_fused, inputs = make_gated_norm(model_name, device, torch.float32)
    assert_same_training_step(layer, inputs, layer, call_fused)


@pytest.mark.parametrize("model_name", GATED_NORMS)
@torch.no_grad()
def test_gated_norm_reproduces_rounding_of_layer(device, model_name):
    layer, call_fused, inputs = make_gated_norm(model_name, device, torch.bfloat16)
    assert_same_rounding(call_fused(*inputs), layer(*inputs))


def test_gated_residual_and_adaln_match_layer_in_values_and_gradients(device):
    layer, inputs = make_dit_step(device, torch.float32)
    calls = (partial(step, layer) for step in (run_dit_step, run_fused_dit_step))
    assert_same_training_step(layer, inputs, *calls)


@torch.no_grad()
def test_gated_residual_and_adaln_reproduce_rounding_of_layer(device):
    layer, inputs = make_dit_step(device, torch.bfloat16)
    assert_same_rounding(run_fused_dit_step(layer, *inputs), run_dit_step(layer, *inputs))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_time_embedding_matches_resnet_block_in_values_and_gradients(device, memory_format):
    block_class = import_class("diffusers.models.resnet", "ResnetBlock2D")
    block = randomize_module(block_class(in_channels=16, temb_channels=8, groups=4)).to(device)
    x = torch.randn(3, 16, 6, 10, device=device).contiguous(memory_format=memory_format)

    def call_fused(x, embedding):
        hidden = block.conv1(nn.functional.silu(block.norm1(x)))
        addend = block.time_emb_proj(nn.functional.silu(embedding))[:, :, None, None]
        norm = block.norm2
        hidden = group_norm(
            hidden.contiguous(memory_format=memory_format),
            norm.num_groups,
            norm.weight,
            norm.bias,
            eps=norm.eps,
            pre_ops=[ops.add(addend)],
            post_ops=[ops.silu()],
        )
        return x + block.conv2(hidden)

    assert_same_training_step(block, (x, torch.randn(3, 8, device=device)), block, call_fused)
