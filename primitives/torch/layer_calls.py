"""The steps around a layer's kernel that eager mode and Dynamo share."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from .call_spec import CallSpec
from .fork_safety import call_torch_ops
from .running_stats import update_running_stats

# Takes the tensors by argument name, and the momentum. It may return None if no kernel runs them.
type Launcher = Callable[[CallSpec, dict[str, Tensor], Any], Any]

_FLOAT32_EPS = torch.finfo(torch.float32).eps
_FLOAT64_EPS = torch.finfo(torch.float64).eps


def get_default_eps(x: Tensor) -> float:
    """Return what `eps=None` means to `nn.RMSNorm`."""
    return _FLOAT64_EPS if x.dtype is torch.float64 else _FLOAT32_EPS


def add_batch_axis(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors`, with a leading axis of size 1 on x."""
    return {**tensors, "x": tensors["x"].unsqueeze(0)}


def run_layer_call(
    launch: Launcher, spec: CallSpec, tensors: dict[str, Tensor], momentum: Any, is_unbatched: bool
) -> Any:
    """Return y or None. Instance norm's running statistics, which no kernel updates, follow."""
    if is_unbatched:
        y = run_layer_call(launch, spec, add_batch_axis(tensors), momentum, False)
        return None if y is None else y.squeeze(0)
    if spec.kind != "instance" or "running_mean" not in tensors:
        return launch(spec, tensors, momentum)
    running_stats = tensors.pop("running_mean"), tensors.pop("running_variance")
    full_spec = CallSpec(spec.kind, spec.extent, spec.eps, spec.post_ops, spec.dtype, True)
    if (result := launch(full_spec, tensors, None)) is None:
        return None
    mean = call_torch_ops(torch.mean, result.mean, 0)
    variance = call_torch_ops(torch.mean, result.variance, 0)
    update_running_stats(running_stats, mean, variance, prod(tensors["x"].shape[2:]), momentum)
    return result.y
