"""The replacements for the `forward` of a norm layer.

Pickled models name the factories at this module path.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from primkey.primitives.arrays.torch_internals import skip_frames
from primkey.primitives.torch import compiled_layers, installation, layer_kinds, matching, sync
from primkey.primitives.torch.call_spec import is_supported_tensor
from primkey.primitives.torch.layer_program import LayerKey, entry
from primkey.primitives.torch.matching import UnmatchedError

type Forward = Callable[..., Any]


def make_torch_forward(original: Forward, width: Hashable = None) -> Forward:
    """Return the replacement of the `forward` of a torch.nn norm layer.

    `width` only spreads a model's programs over several lists, which a call searches linearly.
    """
    if (kind := layer_kinds.find_forward_kind(original)) is None:
        return original  # a pickled model is loaded after its class's `forward` was replaced
    key = LayerKey(kind)
    is_sync_batch_norm = kind is layer_kinds.SYNC_BATCH_NORM

    def run_torch_layer(layer: Any, x: Any) -> Any:
        if is_sync_batch_norm and sync.is_synchronized(layer):
            # The collectives differ, so this choice must be the same on every rank.
            is_supported = isinstance(x, Tensor) and is_supported_tensor(x)
            return sync.run_synchronized(layer, x, None) if is_supported else original(layer, x)
        if is_dynamo_compiling():
            if matching.find_pass_revision():
                return matching.mark_output(original(layer, x))
            y = compiled_layers.trace_layer(key, layer, x, "")
        else:
            y = entry.call(key, layer, x, "")
        return original(layer, x) if y is None else y

    # It takes the keywords of `original`. `**kwargs` would add a tenth to a small layer's time.
    code = run_torch_layer.__code__
    names = *original.__code__.co_varnames[:2], *code.co_varnames[2:]
    run_torch_layer.__code__ = code.replace(co_varnames=names)
    run_torch_layer.__qualname__ = original.__qualname__
    skip_frames(run_torch_layer)
    return run_torch_layer


def make_matched_forward(original: Forward, width: Hashable = None) -> Forward:
    """Return the replacement of any other `forward` that computes a norm. `width` is as above."""
    specialized = matching.specialize_function(original, width)

    def run_matched_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return matching.mark_output(original(layer, *args, **kwargs))
        if kwargs:
            result = specialized.call_with_keywords((layer, *args), kwargs)
        else:
            result = specialized.call(layer, *args)
        return original(layer, *args, **kwargs) if result is NotImplemented else result

    skip_frames(run_matched_layer)
    return run_matched_layer


def patch_layer(layer: nn.Module) -> tuple[str, ...]:
    """Replace the `forward` of a norm layer, and return what its own kernel fuses with the norm.

    Raise `UnmatchedError` with the reason if `layer` must be left.
    """
    fused_ops: tuple[str, ...] = ()
    if layer_kinds.find_layer_kind(type(layer)):
        factory = make_torch_forward
    elif not installation.is_replaceable(layer):
        raise UnmatchedError("its forward is not a Python function, as in a TorchScript module")
    elif matching.is_norm_candidate(layer):
        factory, fused_ops = make_matched_forward, matching.describe_layer(layer).fused
    else:
        raise UnmatchedError(
            "it contains other layers, and each norm among those has its own entry"
        )
    if not installation.install_method(layer, "forward", factory, estimate_width(layer)):
        raise UnmatchedError("its forward was replaced on the instance")
    return fused_ops


def estimate_width(layer: nn.Module) -> int:
    """Return a number that tends to differ between layers of one class with different widths."""
    tensors = chain(layer.parameters(), layer.buffers())
    return next((each.numel() for each in tensors if not nn.parameter.is_lazy(each)), 0)


def is_patched(layer: nn.Module) -> bool:
    """Return whether `patch_layer` has replaced the `forward` of `layer`."""
    return installation.is_installed(layer, make_torch_forward, make_matched_forward)
