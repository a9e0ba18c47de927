"""The bias of a convolution subclass with its own `forward` joins the kernel of the next norm."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch_frontend.support import (
    assert_all_close,
    make_patched_copy,
    observe_launches,
    randomize_module,
    record_launches,
)

from primkey.primitives.torch.patching.regions import convolutions


class CausalConvolution(nn.Conv1d):
    def forward(self, x, history=None):
        if history is None:
            return super().forward(F.pad(x, (2, 0)))
        return super().forward(torch.cat([history, x], -1))


class ScaledConvolution(nn.Conv1d):
    def forward(self, x, history=None):
        return 2 * super().forward(F.pad(x, (2, 0)))


class StreamingBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = CausalConvolution(8, 8, 3), nn.GroupNorm(2, 8)

    def forward(self, x, cache=None):
        if cache is None:
            x = self.conv(x)
        elif cache:
            frames = x[..., -2:]
            x = self.conv(x, history=cache[0])
            cache[0] = frames
        return F.silu(self.norm(x))


class LeakingBlock(StreamingBlock):
    def forward(self, x, cache):
        x = self.conv(x)
        cache[0] = x
        return F.silu(self.norm(x))


@pytest.fixture(autouse=True)
def defer_on_any_device(monkeypatch):
    monkeypatch.setattr(convolutions, "_adds_bias_separately", lambda bias: True)


def count_fused_biases(patched, model, cache_length, device="cpu"):
    """Assert that both blocks give the same result and cache, and return the count of pre-ops."""
    x, counts = torch.randn(3, 8, 5, device=device), []
    caches = [None if cache_length is None else [x[..., :2]] * cache_length for _ in range(2)]
    with torch.no_grad(), observe_launches(lambda layout: counts.append(layout.kernel.pre_ops)):
        assert_all_close((patched(x, caches[0]), caches[0]), (model(x, caches[1]), caches[1]))
    return sum(map(len, counts))


@pytest.mark.parametrize("cache_length, expected", [(None, 1), (1, 1), (0, 0)])
def test_the_bias_is_fused_in_each_branch_that_convolves(device, cache_length, expected):
    model = randomize_module(StreamingBlock()).to(device)
    assert count_fused_biases(make_patched_copy(model)[0], model, cache_length, device) == expected


def test_a_result_that_another_statement_reads_has_its_bias():
    model = randomize_module(LeakingBlock())
    assert count_fused_biases(make_patched_copy(model)[0], model, 1) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.conv.register_forward_hook(lambda layer, inputs, y: y.sin()),
        lambda block: block.norm.register_forward_pre_hook(lambda layer, inputs: inputs[0].sin()),
        lambda block: setattr(block.conv, "__class__", ScaledConvolution),
        lambda block: setattr(block.conv, "_conv_forward", lambda *args: F.conv1d(*args).sin()),
        lambda block: setattr(block.conv, "bias", None),
    ],
)
def test_a_change_that_depends_on_the_bias_takes_effect(change):
    model = randomize_module(StreamingBlock())
    patched, _ = make_patched_copy(model)
    change(model), change(patched)
    assert count_fused_biases(patched, model, 1) == 0


class ResidualBlock(StreamingBlock):
    def forward(self, x, skip):
        x = self.conv(F.silu(self.norm(x)))
        return skip + x


@pytest.mark.parametrize("skip_shape, expected", [((3, 8, 5), 2), ((8, 1), 1)])
def test_the_bias_joins_the_last_addition_of_a_block(device, skip_shape, expected):
    model = randomize_module(ResidualBlock()).to(device)
    inputs = torch.randn(3, 8, 5, device=device), torch.randn(skip_shape, device=device)
    patched, _ = make_patched_copy(model)
    with torch.no_grad(), record_launches() as launches:
        assert_all_close(patched(*inputs), model(*inputs))
    assert len(launches) == expected


def test_the_bias_and_the_skip_are_rounded_separately(device):
    y, skip = torch.randn(2, 3, 8, 64, device=device).bfloat16()
    bias = torch.randn(8, 1, device=device).bfloat16()
    assert torch.equal(convolutions.add_bias_and_skip(y, bias, skip, False), y + bias + skip)
