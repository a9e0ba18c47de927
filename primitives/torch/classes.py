"""Loads the subclasses that primkey 0.1.0 gave to patched modules, as patched instances.

Its pickles call `_instance` with one of the other two functions, at this module path.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from . import fusion, installation
from .modules import LlamaNorm
from .patching import layers


def _instance(create_module: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    return create_module(*arguments)


def mixed(mixin: type, original: type[nn.Module]) -> nn.Module:
    """Return a norm layer or an `nn.Sequential` of the class `original`, without its state."""
    module = object.__new__(original)
    factories: dict[type, installation.Factory] = {
        fusion.Sequential: fusion.make_deferred_forward,
        LlamaNorm: layers.make_matched_forward,
    }
    installation.install_method(module, "forward", factories.get(mixin, layers.make_torch_forward))
    return module


def rewritten(original: type[nn.Module], _member_kinds: object) -> nn.Module:
    """Return a block of the class `original`, without its state."""
    module = object.__new__(original)
    installation.install_method(module, "forward", fusion.make_deferred_forward)
    return module
