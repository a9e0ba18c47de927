"""Updates running statistics with PyTorch's operators, where no kernel does."""

from __future__ import annotations

import torch
from torch import Tensor

from .fork_safety import call_torch_ops

type RunningStats = tuple[Tensor, Tensor]  # the running mean and the running variance


def update_running_stats(
    running_stats: RunningStats,
    mean: Tensor,
    variance: Tensor,
    count: int | Tensor,
    momentum: float | Tensor,
) -> None:
    """Update `running_stats` from the `mean` and biased `variance` of `count` values, if any."""
    if isinstance(count, Tensor) or count != 0:
        call_torch_ops(_update_moving_averages, running_stats, mean, variance, count, momentum)


def _update_moving_averages(
    running_stats: RunningStats,
    mean: Tensor,
    variance: Tensor,
    count: int | Tensor,
    momentum: float | Tensor,
) -> None:
    with torch.no_grad():
        unbiased_variance = variance * count / (count - 1)
        for average, sample in zip(running_stats, (mean, unbiased_variance), strict=True):
            average.copy_(average.double() * (1 - momentum) + sample * momentum)
