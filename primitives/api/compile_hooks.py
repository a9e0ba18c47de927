"""Finds the functions that `torch.compile` traces in place of the norm functions.

They belong to the PyTorch front end, which is a layer above this package. It is loaded by name, as
a plugin is, when Dynamo first traces a norm function: the program need not have imported it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol

from primkey.primitives.utils.dynamo import mark_dynamo_constant

_HOOKS_MODULE = "primkey.primitives.torch.tracing"


class CompileHooks(Protocol):
    """The replacements for `functional.run_norm`, `Prepared.__call__` and both backward passes."""

    trace_norm: Callable[..., object]
    call_prepared: Callable[..., object]
    call_backward: Callable[..., object]
    trace_backward: Callable[..., Any]


# Dynamo can call a module's functions only if it reads the module from a variable, so the functions
# below set these globals and return a bool.
compiler: ModuleType
hooks: CompileHooks


# Dynamo must not trace a read of `sys.modules`. PyTorch 2.11 iterates over the whole dict, and
# fails with "dictionary changed size during iteration" if any thread imports a module meanwhile.
@mark_dynamo_constant
def find_torch_compiler() -> bool:
    """Set `compiler` to `torch.compiler`. Return False if the program has not imported PyTorch."""
    global compiler
    if (module := sys.modules.get("torch.compiler")) is None:
        return False
    compiler = module
    return True


@mark_dynamo_constant  # Dynamo cannot trace `import_module`, but it calls such a function eagerly
def load_hooks() -> bool:
    """Set `hooks`. Return True, because Dynamo needs a constant result."""
    global hooks
    hooks = import_module(_HOOKS_MODULE)
    return True
