"""Fuses the blocks that primkey 0.1.0 pickled, which are created before their layers.

Pickled models name `make_deferred_forward` and `Sequential` at this module path.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .installation import get_replacement, install_method, restore_methods
from .patching.blocks import fuse_block


def make_deferred_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `forward` that fuses the block in its first call, when it has its layers."""

    def fuse_and_run(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        restore_methods(self)
        fuse_block(self)
        return (get_replacement(self) or original)(self, *args, **kwargs)

    return fuse_and_run


class Sequential:
    """The class of a patched `nn.Sequential`, which loads as a plain one."""

    def __new__(cls) -> Any:
        module = object.__new__(nn.Sequential)
        install_method(module, "forward", make_deferred_forward)
        return module
