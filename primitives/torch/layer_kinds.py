"""Describes the `forward` of each torch.nn norm layer as one call of a kernel.

A description reads its layer, or in a host program an `AttributeReader` for it. It is None for a
call that PyTorch's own code must compute or reject.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from primkey.primitives.arrays.torch_internals import (
    HAS_RANK_CHECKS,
    BatchNormBase,
    InstanceNormBase,
)

# The attribute that holds each tensor of a layer, by the name of its kernel argument.
ATTRIBUTE_NAMES = {
    "weight": "weight",
    "bias": "bias",
    "running_mean": "running_mean",
    "running_variance": "running_var",
    "batches": "num_batches_tracked",
}


class LayerCall(NamedTuple):
    """One call of a norm. `kind` and `extent` are those of a `CallSpec`.

    Attributes:
        tensors: The layer's tensors by argument name. An absent one may be None.
        momentum: That of the running statistics. None is a cumulative moving average.
        is_unbatched: Whether x lacks the batch axis.
    """

    kind: str
    extent: int
    tensors: dict[str, Any]
    momentum: Any = None
    is_unbatched: bool = False


class LayerKind(NamedTuple):
    """The layers that have the `forward` of `torch_class`, which calls `function`."""

    torch_class: type[nn.Module]
    describe_call: Callable[[Any, Tensor], LayerCall | None]
    function_name: str  # in `torch.nn.functional`
    function: object  # None if a library had replaced it before primkey was imported


def _describe_row_norm(
    kind: str, layer: Any, x: Tensor, tensors: dict[str, Any]
) -> LayerCall | None:
    shape = tuple(layer.normalized_shape)
    axis = -len(shape)
    return LayerCall(kind, axis, tensors) if axis and tuple(x.shape[axis:]) == shape else None


def _describe_layer_norm(layer: Any, x: Tensor) -> LayerCall | None:
    return _describe_row_norm("layer", layer, x, {"weight": layer.weight, "bias": layer.bias})


def _describe_rms_norm(layer: Any, x: Tensor) -> LayerCall | None:
    return _describe_row_norm("rms", layer, x, {"weight": layer.weight})


def _describe_group_norm(layer: Any, x: Tensor) -> LayerCall | None:
    if x.dim() < 2 or layer.num_groups < 1 or x.shape[1] % layer.num_groups or x.numel() == 1:
        return None
    return LayerCall("group", layer.num_groups, {"weight": layer.weight, "bias": layer.bias})


def _describe_batch_norm(layer: Any, x: Tensor) -> LayerCall | None:
    tensors = {"weight": layer.weight, "bias": layer.bias}
    mean, variance = layer.running_mean, layer.running_var
    if not HAS_RANK_CHECKS or x.dim() < 2 or (mean is None) != (variance is None):
        return None
    if not layer.training and mean is not None:
        return LayerCall("batch", 0, {**tensors, "mean": mean, "variance": variance})
    if x.numel() == x.shape[1]:
        return None
    if not (layer.training and layer.track_running_stats):
        return LayerCall("batch", 0, tensors)
    if mean is None:
        return None
    tensors["running_mean"], tensors["running_variance"] = mean, variance
    tensors["batches"] = layer.num_batches_tracked
    return LayerCall("batch", 0, tensors, layer.momentum)


def _describe_instance_norm(layer: Any, x: Tensor) -> LayerCall | None:
    if not HAS_RANK_CHECKS or x.dim() < 2:
        return None
    is_unbatched = x.dim() == layer._get_no_batch_dim()
    channel_axis = 0 if is_unbatched else 1
    tensors = {"weight": layer.weight, "bias": layer.bias}
    mean, variance = layer.running_mean, layer.running_var
    if x.shape[channel_axis] != layer.num_features or (mean is None) != (variance is None):
        return None
    if layer.track_running_stats and not layer.training:
        tensors["mean"], tensors["variance"] = mean, variance
        return None if mean is None else LayerCall("batch", 0, tensors, None, is_unbatched)
    if prod(x.shape[channel_axis + 1 :]) == 1:
        return None
    tensors["running_mean"], tensors["running_variance"] = mean, variance
    momentum = 0.0 if layer.momentum is None else layer.momentum
    return LayerCall("instance", 0, tensors, momentum, is_unbatched)


def _is_torch_function(function: object) -> bool:
    """Return whether torch.nn defines `function`. `functools.wraps` copies no `__globals__`."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.nn.")


def _define_kind(
    torch_class: type[nn.Module],
    describe_call: Callable[[Any, Tensor], LayerCall | None],
    function_name: str,
) -> LayerKind:
    function = getattr(functional, function_name)
    original = function if _is_torch_function(function) else None
    return LayerKind(torch_class, describe_call, function_name, original)


LAYER_NORM = _define_kind(nn.LayerNorm, _describe_layer_norm, "layer_norm")
RMS_NORM = _define_kind(nn.RMSNorm, _describe_rms_norm, "rms_norm")
GROUP_NORM = _define_kind(nn.GroupNorm, _describe_group_norm, "group_norm")
BATCH_NORM = _define_kind(BatchNormBase, _describe_batch_norm, "batch_norm")
SYNC_BATCH_NORM = _define_kind(nn.SyncBatchNorm, _describe_batch_norm, "batch_norm")
INSTANCE_NORM = _define_kind(InstanceNormBase, _describe_instance_norm, "instance_norm")
_KINDS = (LAYER_NORM, RMS_NORM, GROUP_NORM, SYNC_BATCH_NORM, BATCH_NORM, INSTANCE_NORM)
# A subclass that overrides one of these may compute something else.
_COMPUTING_METHODS = ("forward", "_apply_instance_norm", "_handle_no_batch_input")


def find_layer_kind(cls: type) -> LayerKind | None:
    """Return the kind of the layers of `cls`, if they run the unmodified code of torch.nn."""
    for kind in _KINDS:
        if issubclass(cls, kind.torch_class):
            names = [name for name in _COMPUTING_METHODS if hasattr(kind.torch_class, name)]
            is_unmodified = all(
                (method := getattr(cls, name)) is getattr(kind.torch_class, name)
                and _is_torch_function(method)
                for name in names
            )
            return kind if is_unmodified else None
    return None


def find_forward_kind(forward: object) -> LayerKind | None:
    """Return the kind whose `forward` in torch.nn is `forward`, if there is one."""
    kinds = (kind for kind in _KINDS if kind.torch_class.forward is forward)
    return next(kinds, None) if _is_torch_function(forward) else None
