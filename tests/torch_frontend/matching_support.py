"""Helpers of the matcher's tests."""

import torch
from torch import nn

from primkey.primitives.torch.matching import specialize_function


class FunctionLayer(nn.Module):
    """The base of the layers that `make_layer` defines."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)
        self.bias = nn.Parameter(torch.randn(width))
        self.eps = 1e-3


def make_layer(forward, width=32):
    """Return a layer of a new class, whose `forward` is the function `forward(self, x, ...)`."""
    return type("CustomNorm", (FunctionLayer,), {"forward": forward})(width)


def get_runner(layer):
    return specialize_function(type(layer).forward)


def run_matched(layer, *inputs):
    """Return the result of the kernels that replace `layer`, which must exist."""
    runner = get_runner(layer)
    result = runner.call(layer, *inputs)
    assert result is not NotImplemented, runner.last_reason
    return result


def get_unmatched_reason(layer, *inputs):
    """Return why no kernel replaces `layer`."""
    runner = get_runner(layer)
    assert runner.call(layer, *inputs) is NotImplemented
    return runner.last_reason


def list_operators(function, *arguments):
    """Return the names of the PyTorch operators of a call that move data."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    names = [event.name for event in profile.events() if event.cpu_parent is None]
    views = ("view", "reshape", "permute", "transpose", "empty", "unsqueeze", "chunk", "slice")
    return [n for n in names if n.startswith("aten::") and not n[6:].startswith(views)]


def assert_same_rounding(actual, expected, step_count=2):
    """Assert that 99.5% of two bfloat16 results are equal, and the rest `step_count` steps apart.

    A step is that of the largest intermediate value, since an addition may cancel.
    """
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    assert (actual == expected).float().mean() >= 0.995
    step = torch.finfo(torch.bfloat16).eps * expected.abs().clamp_min(expected.std()).float()
    assert ((actual.float() - expected.float()).abs() <= step_count * step).all()
