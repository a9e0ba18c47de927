"""Adds a norm to Dynamo's graph, as the operator `primkey::norm`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .call_spec import CallSpec
from .library import operators
from .running_stats import update_running_stats


class TracedNormResult(NamedTuple):
    """The result of `full_output=True` in a compiled graph, with the fields of `NormResult`."""

    y: Tensor
    sum: Tensor | None
    scale: Tensor | None
    mean: Tensor | None
    variance: Tensor


def trace_call(
    spec: CallSpec,
    tensors: dict[str, Tensor],
    momentum: float | Tensor | None,
    destinations: dict[str, Tensor] | None = None,
) -> Tensor | TracedNormResult:
    """Add `primkey::norm` to Dynamo's graph, and the copies of its outputs to `destinations`.

    The operator is functional, so it also returns the new values of any running statistics.
    """
    destinations = destinations or {}
    has_tensor_momentum = isinstance(momentum, Tensor)  # the kernels take only a host scalar
    full_output = spec.full_output or has_tensor_momentum or "sum" in destinations
    operator_spec = CallSpec(*spec[:5], full_output, *spec[6:])  # type: ignore[arg-type]
    if momentum is None or "running_mean" not in tensors:
        outputs = operators.call_norm_operator(operator_spec, tensors)
    elif has_tensor_momentum:
        outputs = operators.call_norm_operator(operator_spec, tensors)
        x = tensors["x"]
        running_stats = tensors["running_mean"], tensors["running_variance"]
        count = x.numel() // x.shape[1]
        mean, variance = outputs["mean_out"], outputs["variance_out"]
        update_running_stats(running_stats, mean, variance, count, momentum)
    else:
        outputs = operators.call_norm_operator(operator_spec, tensors, float(momentum))
        with torch.no_grad():
            tensors["running_mean"].copy_(outputs["running_mean"])
            tensors["running_variance"].copy_(outputs["running_variance"])
    for output_name, destination in destinations.items():
        output = outputs[output_name]
        if output.dtype is not destination.dtype:  # MX scales in a tensor of bytes
            output = output.view(destination.dtype)
        outputs[output_name] = destination.copy_(output)
    if not spec.full_output:
        return outputs["y"]
    return TracedNormResult(
        outputs["y"],
        outputs["sum"] if "residual" in tensors else None,
        outputs.get("scale"),
        None if spec.kind == "rms" else outputs["mean_out"],
        outputs["variance_out"],
    )
