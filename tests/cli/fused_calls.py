"""Typical calls that use every fusion between them, at any batch size and length."""

import numpy as np
from norm_helpers import make_random_array

from primkey.primitives import group_norm, layer_norm, ops, rms_norm

WIDTH, HEAD_SIZE, HEAD_COUNT, CHANNEL_COUNT = 256, 32, 4, 8


def make_dit_block(batch_size, length):
    x, hidden = make_random_array((2, batch_size, length, WIDTH))
    gate, scale, shift = np.split(make_random_array((batch_size, 1, 3 * WIDTH)), 3, -1)
    post_ops = [ops.mul(scale, operand_ops=[ops.linear(1, 1)]), ops.add(shift)]
    return layer_norm, (x,), {"pre_ops": [ops.mul(gate)], "residual": hidden, "post_ops": post_ops}


def make_qk_norm(batch_size, length):
    qkv = make_random_array((batch_size, length, 3 * HEAD_COUNT, HEAD_SIZE))
    cos, sin = make_random_array((2, length, 1, HEAD_SIZE))
    keywords = {"weight_offset": 1.0, "post_ops": [ops.cast("bfloat16"), ops.rope(cos, sin)]}
    return rms_norm, (qkv[:, :, :HEAD_COUNT], make_random_array((HEAD_SIZE,))), keywords


def make_channel_norm(batch_size, length):
    x = make_random_array((batch_size, CHANNEL_COUNT, length, 3))
    return rms_norm, (x, make_random_array((CHANNEL_COUNT,))), {"axes": (1,)}


def make_time_embedding(batch_size, length):
    x = make_random_array((batch_size, CHANNEL_COUNT, length, 3))
    embedding = make_random_array((batch_size, CHANNEL_COUNT, 1, 1))
    return group_norm, (x, 2), {"pre_ops": [ops.add(embedding)]}


def make_block_fp8(batch_size, length):
    x, hidden = make_random_array((2, batch_size * length, WIDTH))
    scale = np.empty((WIDTH // 128, batch_size * length + 3), np.float32).T[: len(x)]
    keywords = {"dtype": "float8_e4m3fn", "dst_scale": "per_block", "scale_out": scale}
    return rms_norm, (x,), keywords | {"residual": hidden, "sum_out": hidden}


def make_mx_fp8(batch_size, length):
    x = make_random_array((batch_size, length, WIDTH))
    return rms_norm, (x,), {"dtype": "float8_e4m3fn", "dst_scale": "mx_ceil"}


# Each returns the norm function, its positional arguments and its keywords.
FUSED_CALLS = {
    "dit_block": make_dit_block,
    "qk_norm": make_qk_norm,
    "channel_norm": make_channel_norm,
    "time_embedding": make_time_embedding,
    "block_fp8": make_block_fp8,
    "mx_fp8": make_mx_fp8,
}
