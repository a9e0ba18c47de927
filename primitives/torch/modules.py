"""The drop-in layers. Each subclasses a torch.nn layer, replaces `forward`, and adds `activation`.

Pickled models name these classes at this module path.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from primkey.primitives.arrays.torch_internals import skip_frames

from . import compiled_layers, layer_kinds
from .activations import find_post_op_token, to_activation_module
from .layer_program import LayerKey, entry
from .replacement import GuardedLayer


class Norm(GuardedLayer):
    """The mixin of all layers. The class after it in the MRO provides the fallback `forward`."""

    _key: LayerKey

    def __init__(self, *args: Any, activation: str | nn.Module | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.activation = to_activation_module(activation)

    def forward(self, input: Tensor) -> Tensor:
        activation = self.activation
        post_ops = "" if activation is None else find_post_op_token(activation)
        y: Tensor | None = None if post_ops is None else _run_kernel(self, input, post_ops)
        if y is None:
            y = super().forward(input)
            return y if activation is None else activation(y)  # type: ignore[no-any-return]
        return y


def _run_kernel(layer: Norm, x: Tensor, post_ops: str) -> Any:
    """Return post_ops(layer(x)), or None if PyTorch's code must run."""
    if is_dynamo_compiling():
        return compiled_layers.trace_layer(layer._key, layer, x, post_ops)
    return entry.call(layer._key, layer, x, post_ops)


skip_frames(_run_kernel)  # if Dynamo could not inline it, it must not compile what it calls


class GroupNorm(Norm, nn.GroupNorm):
    """`torch.nn.GroupNorm`, with an optional fused `activation`."""

    _key = LayerKey(layer_kinds.GROUP_NORM, keeps_channels_last=True)


class LayerNorm(Norm, nn.LayerNorm):
    """`torch.nn.LayerNorm`, with an optional fused `activation`."""

    _key = LayerKey(layer_kinds.LAYER_NORM)


class RMSNorm(Norm, nn.RMSNorm):
    """`torch.nn.RMSNorm`, with an optional fused `activation`."""

    _key = LayerKey(layer_kinds.RMS_NORM)

    def forward(self, x: Tensor) -> Tensor:  # PyTorch gives this parameter another name
        return Norm.forward(self, x)


class LlamaNorm:
    """Models that primkey 0.1.0 pickled name this class for a patched `LlamaRMSNorm`."""


class BatchNorm1d(Norm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with an optional fused `activation`."""

    _key = LayerKey(layer_kinds.BATCH_NORM, keeps_channels_last=True)


class BatchNorm2d(Norm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with an optional fused `activation`."""

    _key = LayerKey(layer_kinds.BATCH_NORM, keeps_channels_last=True)


class BatchNorm3d(Norm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with an optional fused `activation`."""

    _key = LayerKey(layer_kinds.BATCH_NORM, keeps_channels_last=True)


class InstanceNorm1d(Norm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, with an optional fused `activation`."""

    _key = LayerKey(layer_kinds.INSTANCE_NORM, keeps_channels_last=True)


class InstanceNorm2d(Norm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, with an optional fused `activation`."""

    _key = LayerKey(layer_kinds.INSTANCE_NORM, keeps_channels_last=True)


class InstanceNorm3d(Norm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, with an optional fused `activation`."""

    _key = LayerKey(layer_kinds.INSTANCE_NORM, keeps_channels_last=True)
