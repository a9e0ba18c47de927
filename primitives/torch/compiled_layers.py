"""What Dynamo traces for a torch.nn norm layer: `primkey::norm`, or else PyTorch's own code."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from primkey.primitives.arrays.torch_internals import (
    find_autocast_float32_norms,
    has_function_mode,
    is_trace_transformed,
)

from .call_spec import CallSpec, is_supported_tensor
from .layer_calls import get_default_eps, run_layer_call
from .layer_kinds import LayerCall
from .layer_program import LayerKey
from .memory_format import is_channels_last, to_standard_format
from .replacement import GuardedLayer
from .routing import trace_call

# Which norms CUDA autocast runs in float32 depends on PyTorch's release.
_AUTOCAST_FLOAT32_KINDS = find_autocast_float32_norms()


def trace_layer(key: LayerKey, layer: Any, x: Tensor, post_ops: str) -> Any:
    """Return what `layer_program.entry` does: y, or None if PyTorch's code must run."""
    kind = key.kind
    if (
        not (isinstance(x, Tensor) and is_supported_tensor(x))
        or is_trace_transformed(default=True)
        or has_function_mode()
        or getattr(functional, kind.function_name) is not kind.function
    ):
        return None
    is_drop_in = isinstance(layer, GuardedLayer)
    if (call := kind.describe_call(layer, x)) is None or x.numel() == 0:
        return None
    # With given statistics it is elementwise. Inductor fuses it, or folds it into a convolution.
    if "variance" in call.tensors and not is_drop_in:
        return None
    if call.kind in ("batch", "instance"):
        layer._check_input_dim(x)
    eps = layer._get_eps() if is_drop_in else layer.eps
    eps = get_default_eps(x) if eps is None and call.kind == "rms" else eps
    optional = {"x": x, **call.tensors}
    tensors = {name: tensor for name, tensor in optional.items() if tensor is not None}
    batch_counter = tensors.pop("batches", None)
    is_upcast = (
        x.is_cuda and torch.is_autocast_enabled("cuda") and call.kind in _AUTOCAST_FLOAT32_KINDS
    )
    dtype = torch.float32 if is_upcast and x.dtype is not torch.float64 else None
    if eps is None or eps <= 0 or not _accepts_tensors(call, tensors, dtype is not None):
        return None

    needs_row_major_y = False
    if key.keeps_channels_last and call.kind not in ("layer", "rms"):
        tensors["x"] = to_standard_format(x)
    elif x.is_contiguous() or _keeps_memory_order(call, x):
        pass
    elif is_channels_last(x) and call.kind == "group":
        needs_row_major_y = True  # Inductor can fuse this copy into the next operator
    else:
        tensors["x"] = x.contiguous()
    momentum = call.momentum
    if batch_counter is not None:
        batch_counter.add_(1)
    if momentum is None and "running_mean" in tensors:
        momentum = 0.0 if batch_counter is None else 1 / batch_counter.double()
    spec = CallSpec(call.kind, call.extent, eps, post_ops, dtype, False)
    y = run_layer_call(trace_call, spec, tensors, momentum, call.is_unbatched)
    return y.contiguous() if needs_row_major_y else y


def _accepts_tensors(call: LayerCall, tensors: dict[str, Tensor], is_upcast: bool) -> bool:
    """Return whether both PyTorch and the operator take the layer's tensors together with x."""
    x = tensors["x"]
    own_tensors = [tensors[name] for name in call.tensors if name in tensors]
    if not all([is_supported_tensor(tensor) for tensor in tensors.values()]):  # noqa: C419
        return False
    channel_axis = 0 if call.is_unbatched else 1
    is_row_norm = call.kind in ("layer", "rms")
    shape = x.shape[call.extent :] if is_row_norm else x.shape[channel_axis : channel_axis + 1]
    allows_float32 = x.dtype in (torch.float16, torch.bfloat16) and (
        not x.is_cuda or call.kind in ("batch", "instance", "rms")
    )
    for tensor in own_tensors:
        is_float32 = tensor.dtype is own_tensors[0].dtype is torch.float32
        has_valid_dtype = tensor.dtype is own_tensors[0].dtype is x.dtype or is_upcast
        if tensor.shape != shape or tensor.device != x.device:
            return False
        if not (has_valid_dtype or (allows_float32 and is_float32)):
            return False
    return True


def _keeps_memory_order(call: LayerCall, x: Tensor) -> bool:
    """Return whether PyTorch's result has the memory order of `x`, which is not contiguous."""
    # Only the strides of these results are read, so no backend computes them.
    if call.kind == "rms":
        return not functional.rms_norm(x.detach(), x.shape[call.extent :]).is_contiguous()
    if call.kind == "group":
        return not functional.group_norm(x.detach(), call.extent).is_contiguous()
    return call.kind == "batch" and is_channels_last(x)
