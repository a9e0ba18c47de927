"""Decides whether a parent may compute a child module's `forward` without calling the child."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from torch import nn
from torch.compiler import is_dynamo_compiling

from primkey.primitives.arrays.torch_internals import find_checkpoint_pass, is_free_of_hooks

from .installation import get_replacement

_MODULE_CALL = nn.Module.__call__  # torch.fx replaces it while it traces
# The ids of the modules that could not be inlined in the forward pass of a checkpointed region.
_called_ids_by_frame: WeakKeyDictionary[object, set[int]] = WeakKeyDictionary()


def can_inline(module: nn.Module) -> bool:
    """Return whether a call of `module` computes its class's `forward`, and runs no other code.

    The recomputation of a checkpointed region gets the answer that its forward pass got, since both
    must save the same tensors. A hook, such as a FLOP counter's, may exist in only one of the two.
    """
    is_plain_call = (
        is_free_of_hooks(module)
        and type(module).__call__ is _MODULE_CALL
        and "_compiled_call_impl" not in module.__dict__  # set by `Module.compile`
        and ("forward" not in module.__dict__ or get_replacement(module) is not None)
    )
    if is_dynamo_compiling() or (is_plain_call and not _called_ids_by_frame):
        return is_plain_call
    if (checkpoint_pass := find_checkpoint_pass()) is None:
        return is_plain_call
    if checkpoint_pass.is_recomputation:
        return id(module) not in _called_ids_by_frame.get(checkpoint_pass.frame, ())
    if not is_plain_call:
        _called_ids_by_frame.setdefault(checkpoint_pass.frame, set()).add(id(module))
    return is_plain_call
