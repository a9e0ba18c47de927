"""Decides whether a patched module may launch kernels, or must run its original code.

Tracers, transforms and modes follow PyTorch's operators and would miss a kernel, so they get the
original code. The exception is a mode inside `torch.utils.checkpoint`: the recomputation must save
the same tensors as the forward pass, and a mode may be active in only one of the two.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from primkey.primitives.arrays import torch_internals, torch_queries
from primkey.primitives.trace.tracer import Tracer

MODULE_GETATTR = nn.Module.__getattr__  # torch.fx replaces it while it traces


def query_is_intercepted(tracer: Tracer) -> bool:
    """Return whether a tracer, a transform or a mode is active, and guard that it stays so."""
    return (
        torch_queries.query_is_intercepted(tracer)
        or torch_internals.is_tracer_active()
        or torch_queries.query_has_function_mode(tracer)
        or tracer.guard_object(tracer.query_attribute(nn.Module, "__getattr__"))
        is not MODULE_GETATTR
    )


def call_without_modes(default: object, function: Callable[..., Any], *arguments: object) -> Any:
    """Return `function(*arguments)` with the modes disabled, if inside a checkpointed region.

    Return `default` outside one, and under a tracer or a transform.
    """
    if torch_internals.find_checkpoint_pass() is None:
        return default
    with torch_internals.disable_modes():
        with Tracer().activate() as tracer:
            is_intercepted = query_is_intercepted(tracer)
        return default if is_intercepted else function(*arguments)
