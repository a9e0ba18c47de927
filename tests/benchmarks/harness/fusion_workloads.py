"""The fused norms of current models: their inputs, primkey's call, and PyTorch's spelling."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from primkey.primitives import group_norm, layer_norm, ops, rms_norm

from .torch_peers import apply_rope

EPS = 1e-6
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0


class Fusion(NamedTuple):
    """A workload. Both functions take the tensors by name, and return a tuple of outputs.

    Attributes:
        make_inputs: Maps `make_tensor(*shape)` and a token count to the tensors.
        constants: The tensors that get no gradient. None if there is no backward pass.
        unsaved: The inputs that the backward pass need not read.
    """

    make_inputs: Callable
    run_primkey: Callable
    run_torch: Callable
    constants: tuple | None = ()
    unsaved: tuple = ()


def normalize_rms(x, axis=-1):
    x = x.float()
    return x * torch.rsqrt(x.square().mean(axis, keepdim=True) + EPS)


def make_row_inputs(width, *full_size_names, rows_per_token=1):
    def make_inputs(make_tensor, tokens):
        names = ("x", *full_size_names)
        tensors = {name: make_tensor(tokens * rows_per_token, width) for name in names}
        return tensors | {"weight": make_tensor(width)}

    return make_inputs


def fuse_llama_block(x, residual, weight):
    post_ops = [ops.cast(x.dtype), ops.mul(weight)]
    result = rms_norm(x, eps=EPS, residual=residual, post_ops=post_ops, full_output=True)
    return result.y, result.sum


def run_llama_block(x, residual, weight):
    hidden = x + residual
    return normalize_rms(hidden).to(x.dtype) * weight, hidden


def fuse_gate(keyword, x, gate, weight):
    return (rms_norm(x, weight, eps=EPS, **{keyword: [ops.mul(gate, operand_ops=[ops.silu()])]}),)


def make_rope_inputs(head_count, packed_head_count, table_dtype=None):
    def make_inputs(make_tensor, tokens):
        batch, length = 4, tokens // 4
        cos, sin = (make_tensor(1, length, 1, 64) for _ in range(2))
        if table_dtype:  # as diffusers keeps them
            cos, sin = (table.repeat_interleave(2, -1).to(table_dtype) for table in (cos, sin))
        else:
            cos, sin = (table.repeat(1, 1, 1, 2) for table in (cos, sin))
        x = make_tensor(batch, length, packed_head_count, 128)[:, :, :head_count]
        return {"x": x, "weight": make_tensor(128), "cos": cos, "sin": sin}

    return make_inputs


def fuse_rope(interleaved, x, weight, cos, sin):
    return (rms_norm(x, weight, eps=EPS, post_ops=[ops.rope(cos, sin, interleaved)]),)


def run_rope(interleaved, x, weight, cos, sin):
    return (apply_rope(interleaved, normalize_rms(x) * weight, cos, sin).to(x.dtype),)


def make_adaln_inputs(is_per_token, make_tensor, tokens):
    shape = (4, tokens // 4, 3072)
    modulation = make_tensor(4, shape[1] if is_per_token else 1, 6 * 3072).chunk(6, -1)
    tensors = {"x": make_tensor(*shape), "hidden": make_tensor(*shape)}
    return tensors | dict(zip(("gate", "scale", "shift"), modulation, strict=False))


def fuse_adaln(x, hidden, gate, scale, shift):
    post_ops = [ops.mul(scale, operand_ops=[ops.linear(1, 1)]), ops.add(shift)]
    result = layer_norm(
        x, eps=EPS, pre_ops=[ops.mul(gate)], residual=hidden, post_ops=post_ops, full_output=True
    )
    return result.y, result.sum


def run_adaln(x, hidden, gate, scale, shift):
    hidden = hidden + gate * x
    return F.layer_norm(hidden, x.shape[-1:], eps=EPS) * (1 + scale) + shift, hidden


def make_image_inputs(channels, layout, *names):
    """A token is 4 pixels, so that the sizes match those of the other workloads."""

    def make_inputs(make_tensor, tokens):
        batch = 1 if tokens <= 1024 else 16
        side = round((4 * tokens / batch) ** 0.5)
        x = make_tensor(batch, channels, side, side).contiguous(memory_format=layout)
        shapes = {"weight": (channels,), "bias": (channels,), "embedding": (batch, channels, 1, 1)}
        return {"x": x} | {name: make_tensor(*shapes[name]) for name in names}

    return make_inputs


def fuse_time_embedding(x, weight, bias, embedding):
    pre_ops, post_ops = [ops.add(embedding)], [ops.silu()]
    return (group_norm(x, 32, weight, bias, eps=EPS, pre_ops=pre_ops, post_ops=post_ops),)


def make_time_embedding(layout):
    return Fusion(
        make_image_inputs(640, layout, "weight", "bias", "embedding"),
        fuse_time_embedding,
        lambda x, weight, bias, embedding: (
            F.silu(F.group_norm(x + embedding, 32, weight, bias, EPS)),
        ),
    )


def run_channel_layer_norm(x, weight, bias):
    y = F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias, EPS)
    return (y.movedim(-1, 1).contiguous(),)


def make_block_inputs(make_tensor, tokens):
    tensors = make_row_inputs(7168, "residual")(make_tensor, tokens)
    return tensors | {"scale": make_tensor(7168 // 128, tokens).float().T}


def fuse_quantization(mode, x, residual, weight, scale=None):
    options = {} if scale is None else {"scale_out": scale}
    result = rms_norm(
        x,
        weight,
        eps=EPS,
        residual=residual,
        dtype=FP8,
        dst_scale=mode,
        full_output=True,
        **options,
    )
    return result.y, result.scale, result.sum


def run_quantization(mode, x, residual, weight, scale=None):
    hidden = x + residual
    blocks = (normalize_rms(hidden) * weight).unflatten(
        -1, (-1, 128 if mode == "per_block" else 32)
    )
    ratio = blocks.abs().amax(-1) / FP8_MAX
    if mode == "mx_ceil":
        exponent = (ratio.view(torch.int32) + (2**23 - 1)) >> 23
        ratio = (exponent << 23).view(torch.float32)
        scale = exponent.to(torch.uint8).view(torch.float8_e8m0fnu)
    else:
        scale = ratio.T.contiguous().T
    return (blocks / ratio[..., None]).to(FP8).flatten(-2), scale, hidden


FUSIONS = {
    "weight_offset": Fusion(
        make_row_inputs(3840),
        lambda x, weight: (rms_norm(x, weight, eps=EPS, weight_offset=1.0),),
        lambda x, weight: ((normalize_rms(x) * (1 + weight.float())).to(x.dtype),),
    ),
    "residual_cast": Fusion(
        make_row_inputs(4096, "residual"), fuse_llama_block, run_llama_block, unsaved=("x",)
    ),
    "gate_after": Fusion(
        make_row_inputs(128, "gate", rows_per_token=32),
        partial(fuse_gate, "post_ops"),
        lambda x, gate, weight: ((normalize_rms(x) * weight * F.silu(gate.float())).to(x.dtype),),
    ),
    "gate_before": Fusion(
        make_row_inputs(4096, "gate"),
        partial(fuse_gate, "pre_ops"),
        lambda x, gate, weight: ((normalize_rms(x * F.silu(gate.float())) * weight).to(x.dtype),),
    ),
    "rope": Fusion(
        make_rope_inputs(32, 48),
        partial(fuse_rope, False),
        partial(run_rope, False),
        ("cos", "sin"),
    ),
    "rope_interleaved": Fusion(
        make_rope_inputs(24, 24, torch.float32),
        partial(fuse_rope, True),
        partial(run_rope, True),
        ("cos", "sin"),
    ),
    "adaln": Fusion(partial(make_adaln_inputs, False), fuse_adaln, run_adaln, unsaved=("shift",)),
    "adaln_per_token": Fusion(
        partial(make_adaln_inputs, True), fuse_adaln, run_adaln, unsaved=("shift",)
    ),
    "embedding_nhwc": make_time_embedding(torch.channels_last),
    "embedding_nchw": make_time_embedding(torch.contiguous_format),
    "axes_rms_silu": Fusion(
        make_image_inputs(384, torch.contiguous_format, "weight"),
        lambda x, weight: (rms_norm(x, weight, eps=EPS, axes=(1,), post_ops=[ops.silu()]),),
        lambda x, weight: (F.silu(normalize_rms(x, 1) * weight[:, None, None]).to(x.dtype),),
    ),
    "axes_layer": Fusion(
        make_image_inputs(192, torch.contiguous_format, "weight", "bias"),
        lambda x, weight, bias: (layer_norm(x, weight, bias, eps=EPS, axes=(1,)),),
        run_channel_layer_norm,
    ),
    "fp8_per_block": Fusion(
        make_block_inputs,
        partial(fuse_quantization, "per_block"),
        partial(run_quantization, "per_block"),
        None,
    ),
    "fp8_mx_ceil": Fusion(
        make_row_inputs(4096, "residual"),
        partial(fuse_quantization, "mx_ceil"),
        partial(run_quantization, "mx_ceil"),
        None,
    ),
}
