"""The functions that rewritten code calls. Most run only inside a recording."""

from __future__ import annotations

from functools import cache
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from primkey.primitives.torch import installation
from primkey.primitives.torch.inlining import can_inline
from primkey.primitives.torch.matching import evaluate_guarded, raise_unmatched
from primkey.primitives.torch.modules import Norm

from .convolutions import add_bias as add_bias
from .convolutions import add_bias_and_skip as add_bias_and_skip
from .convolutions import call_without_bias as call_without_bias
from .source import get_cells


def unwrap_helper(helper: Any) -> Any:
    """Return the function that a call of `helper` runs now, if the `kernels` package wraps it.

    That package makes it a module, which calls the current model's own copy of that module.
    """
    forward = getattr(type(helper), "forward", None)
    try:
        copies = forward.__globals__["_ACTIVE_KERNEL_FUNCS"].get() or {}  # type: ignore[union-attr]
        copy, _ = copies.get(id(helper), (helper, None))
        function = _get_wrapped_function(forward)
    except (AttributeError, LookupError, TypeError, ValueError):
        return helper
    is_plain_call = type(copy) is type(helper) and can_inline(helper) and can_inline(copy)
    return function if is_plain_call else helper


@cache
def _get_wrapped_function(forward: FunctionType) -> object:
    return get_cells(forward)["func"].cell_contents


def decline_branch() -> NoReturn:
    raise_unmatched("it takes a branch that a region cannot contain")


def require_autocast() -> None:
    """Decline the region unless autocast is enabled, which the guards of its tensors cover."""
    if not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        raise_unmatched("it contains an MLP, whose input has no cast to fuse outside autocast")


def require_patched(norm: nn.Module) -> nn.Module:
    """Return `norm`, or decline the region if it was unpatched or swapped since `patch`."""
    if not evaluate_guarded(norm, _runs_on_kernel):
        raise_unmatched("its norm layer is not patched")
    return norm


def _runs_on_kernel(norm: nn.Module) -> bool:
    return installation.get_replacement(norm) is not None or isinstance(norm, Norm)


class Index:
    """`Index[...]` is the key of that subscript."""

    def __class_getitem__(cls, key: object) -> object:
        return key


def assign_item(value: object, target: object, key: Any) -> None:
    """Run `target[key] = value`. A recording follows that only for a tensor."""
    if not isinstance(target, Tensor):
        raise_unmatched(f"it assigns to an item of a {type(target).__name__}")
    target[key] = value  # type: ignore[assignment]


def check_result(result: object) -> object:
    """Return `result`, or decline the region if a copy of it would not be equivalent."""
    if type(result) is tuple:
        for item in result:
            check_result(item)
    elif not (result is None or isinstance(result, Tensor | int | float | str)):
        raise_unmatched(f"it assigns a {type(result).__name__} that later statements read")
    return result
