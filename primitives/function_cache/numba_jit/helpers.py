"""Loads the C functions that numba's code calls, without importing numba."""

from __future__ import annotations

import builtins
import importlib.util
import os
import sys
from functools import cache
from importlib.machinery import PathFinder
from types import ModuleType


@cache
def list_helpers() -> dict[str, int]:
    """Return the addresses that numba gives its linker, and that are known without numba."""
    runtime = load_extension("numba.core.runtime._nrt_python")
    runtime.memsys_use_cpython_allocator()  # as numba does, which frees what this code allocates
    modules = (runtime, load_extension("numba._helperlib"), load_extension("numba._dynfunc"))
    helpers = {
        f"{module.__name__}.{name}": address
        for module in modules
        for name, address in module.c_helpers.items()
    }
    return helpers | {
        name: id(value)
        for name, value in vars(builtins).items()
        if isinstance(value, type) and issubclass(value, BaseException)
    }


@cache
def load_extension(name: str) -> ModuleType:
    """Return numba's C extension module `name`, without running `numba/__init__.py`.

    Python initializes such a module once, so a later `import numba` shares its state.
    """
    if "numba" in sys.modules:
        return importlib.import_module(name)
    package = importlib.util.find_spec("numba")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("njit needs numba, which is not installed", name="numba")
    directory = os.path.join(os.path.dirname(package.origin), *name.split(".")[1:-1])
    if (spec := PathFinder.find_spec(name, [directory])) is None:
        return importlib.import_module(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)  # type: ignore[union-attr]
    if "numba" not in sys.modules:
        sys.modules.pop(name, None)  # or numba's own import would not bind it to its package
    return module
