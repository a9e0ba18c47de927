"""Calls of the norm functions that use each fusion, as functions of named tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from primkey.primitives import batch_norm, group_norm, layer_norm, ops, rms_norm

ROWS, IMAGE = (2, 6, 128), (2, 8, 5, 4)


class FusionCase(NamedTuple):
    function: Callable
    shapes: dict[str, tuple[int, ...]]
    constants: tuple[str, ...] = ()  # the tensors that get no gradient

    def make_inputs(self, device, dtype=torch.float32, requires_grad=True):
        return {
            name: torch.randn(shape, device=device, dtype=dtype).requires_grad_(
                requires_grad and name not in self.constants
            )
            for name, shape in self.shapes.items()
        }


def run_gated_norm(x, weight, gate):
    post_ops = [ops.cast(x.dtype), ops.mul(gate, operand_ops=[ops.silu()]), ops.mul(0.5)]
    return rms_norm(x, weight, weight_offset=1.0, post_ops=post_ops)


def run_adaln_block(x, hidden, modulation):
    gate, scale, shift = modulation.chunk(3, -1)
    post_ops = [ops.mul(scale, operand_ops=[ops.linear(1, 1)]), ops.add(shift)]
    result = layer_norm(
        x, pre_ops=[ops.mul(gate)], residual=hidden, post_ops=post_ops, full_output=True
    )
    return result.y + result.sum.sin()


def run_qk_norm(qkv, weight, cos, sin):
    return rms_norm(qkv[:, :, :2], weight, post_ops=[ops.rope(cos[:, None], sin[:, None])])


def run_interleaved_rope(x, cos, sin):
    return layer_norm(x, post_ops=[ops.rope(cos, sin, interleaved=True)])


def run_time_embedding(x, weight, bias, embedding):
    pre_ops = [ops.add(embedding[:, :, None, None])]
    return group_norm(x, 2, weight, bias, pre_ops=pre_ops, post_ops=[ops.silu()])


def run_channel_norm(x, weight, bias):
    return layer_norm(x, weight, bias, axes=(1,))


def run_given_stats(x, weight, other, mean, deviation):
    post_ops = [ops.select(other, other.detach() > 0)]
    return batch_norm(x, weight, stats=(mean, deviation.square() + 0.5), post_ops=post_ops)


DIFFERENTIABLE_CASES = {
    "gated": FusionCase(run_gated_norm, {"x": ROWS, "weight": (128,), "gate": ROWS}),
    "given_stats": FusionCase(
        run_given_stats,
        {"x": IMAGE, "weight": (8,), "other": IMAGE, "mean": (8,), "deviation": (8,)},
        ("mean", "deviation"),
    ),
    "adaln": FusionCase(run_adaln_block, {"x": ROWS, "hidden": ROWS, "modulation": (2, 1, 384)}),
    "qk_rope": FusionCase(
        run_qk_norm,
        {"qkv": (2, 6, 4, 16), "weight": (16,), "cos": (6, 16), "sin": (6, 16)},
        ("cos", "sin"),
    ),
    "interleaved_rope": FusionCase(
        run_interleaved_rope, {"x": ROWS, "cos": (6, 32), "sin": (6, 32)}, ("cos", "sin")
    ),
    "time_embedding": FusionCase(
        run_time_embedding, {"x": IMAGE, "weight": (8,), "bias": (8,), "embedding": (2, 8)}
    ),
    "axes": FusionCase(run_channel_norm, {"x": IMAGE, "weight": (8,), "bias": (8,)}),
}
