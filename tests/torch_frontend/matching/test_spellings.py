"""A norm is recognized by what it computes, and code that only resembles one is left."""

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F
from torch_frontend.matching_support import (
    get_runner,
    get_unmatched_reason,
    make_layer,
    run_matched,
)
from torch_frontend.support import assert_all_close

from primkey.primitives.torch.matching import UnmatchedError, describe_layer


def center(x, dim=-1):
    return x - x.mean(dim, keepdim=True)


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


def use_var_mean(self, x):
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=0)
    return (x - mean) * (variance + self.eps) ** -0.5 * self.weight + self.bias


def use_moment_difference(self, x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt(mean_square(x) - mean * mean + self.eps)


def work_in_place(self, x):
    y = x / (x * x).mean(-1).add_(self.eps).sqrt_().unsqueeze(-1).expand_as(x)
    y *= self.weight
    return y


def normalize_groups(self, x):
    *leading_sizes, width = x.shape
    groups = x.view(*leading_sizes, width // 16, 16)
    groups = groups * torch.rsqrt(mean_square(groups) + self.eps)
    return self.weight * groups.view(*leading_sizes, width)


def fold_statistics(self, x):
    mean, variance = self.bias.detach() * 2, self.weight.detach() + 1
    scale = self.weight * (variance + self.eps).rsqrt()
    return x * scale.view(1, -1, 1, 1) + (self.bias - mean * scale).view(1, -1, 1, 1)


def fold_frames(self, x):
    batch_size, channel_count, frame_count, height = x.shape
    frames = x.transpose(1, 2).reshape(batch_size * frame_count, channel_count, height)
    y = F.group_norm(frames, 4, self.weight, self.bias)
    return y.view(batch_size, frame_count, channel_count, height).transpose(1, 2)


ROW_SHAPES = (3, 7, 32), (2, 12, 32)
IMAGE_SHAPES = (3, 32, 4, 6), (2, 32, 5, 5)
ROW_NORMS = {
    "rsqrt": ("rms", lambda self, x: self.weight * (x * torch.rsqrt(mean_square(x) + self.eps))),
    "weight first": ("rms", lambda self, x: self.weight * x * (mean_square(x) + self.eps).rsqrt()),
    "sum": ("rms", lambda self, x: x / (x.square().sum(-1, True) / x.shape[-1] + 0.5).sqrt()),
    "l2": ("rms", lambda self, x: x * (x.square().sum(-1, True) + 9).rsqrt() * 32**0.5),
    "native": ("rms", lambda self, x: F.rms_norm(x, x.shape[-1:], self.weight + 1)),
    "normalize": ("rms", lambda self, x: F.normalize(x, dim=-1, eps=5.5)),
    "in place": ("rms", work_in_place),
    "groups": ("rms", normalize_groups),
    "var_mean": ("layer", use_var_mean),
    "moments": ("layer", use_moment_difference),
    "sqrt": ("layer", lambda self, x: center(x) / torch.sqrt(mean_square(center(x)) + 0.5)),
    "unbiased": ("layer", lambda self, x: center(x) / (x.var(-1, keepdim=True) + 0.5).sqrt()),
}
IMAGE_NORMS = {
    "channels": ("layer", lambda self, x: center(x, 1) / (mean_square(center(x, 1), 1) + 1).sqrt()),
    "permuted": (
        "layer",
        lambda self, x: F.layer_norm(x.permute(0, 2, 3, 1), [32]).permute(0, 3, 1, 2),
    ),
    "spatial": (
        "instance",
        lambda self, x: center(x, (2, 3)) * (x.var((2, 3), False, True) + 1).rsqrt(),
    ),
    "instance": ("instance", lambda self, x: F.instance_norm(x)),
    "frozen": ("batch", fold_statistics),
    "frames": ("group", fold_frames),
}


@pytest.mark.parametrize("name", [*ROW_NORMS, *IMAGE_NORMS])
def test_spelling_runs_on_a_kernel_at_every_size(device, name):
    kind, forward = (ROW_NORMS | IMAGE_NORMS)[name]
    layer = make_layer(forward).to(device)
    assert describe_layer(layer).kind == kind
    other_device_count = len(get_runner(layer).list_specializations())
    for shape in ROW_SHAPES if name in ROW_NORMS else IMAGE_SHAPES:
        x = torch.randn(shape, device=device)
        with torch.no_grad():
            assert_all_close(run_matched(layer, x), layer(x), check_stride=True)
    assert len(get_runner(layer).list_specializations()) == other_device_count + 1


LOOK_ALIKES = {
    "eps outside the square root": lambda self, x: center(x) / (x.std(-1, keepdim=True) + 0.1),
    "without subtracting the mean": lambda self, x: x * (x.var(-1, keepdim=True) + 1).rsqrt(),
    "clamps the variance": lambda self, x: center(x) / x.std(-1, keepdim=True).clamp_min(0.1),
    "adds eps and clamps": lambda self, x: x * (mean_square(x) + 1).clamp(min=2).rsqrt(),
    "not adjacent": lambda self, x: x * mean_square(x, (0, 2)).rsqrt(),
    "rounds its statistics": lambda self, x: x * mean_square(x).bfloat16().rsqrt(),
    "no norm": lambda self, x: x * mean_square(x).detach().rsqrt(),
    "no norm that": lambda self, x: x / (x.abs().mean(-1, keepdim=True) + 1),
    "no norm that has": lambda self, x: center(x, 1) * x.var(-1, False, True).rsqrt(),
}


@pytest.mark.parametrize("reason", LOOK_ALIKES)
def test_code_that_only_resembles_a_norm_is_left_with_a_reason(reason):
    layer = make_layer(LOOK_ALIKES[reason])
    with pytest.raises(UnmatchedError, match=reason):
        describe_layer(layer)
    assert reason in get_unmatched_reason(layer, torch.randn(3, 7, 32))
