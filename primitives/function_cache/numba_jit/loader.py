"""Links stored numba code into this process. It imports numba only for code that needs it."""

from __future__ import annotations

import ctypes
import pickle
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from primkey.primitives.cache import LoadError
from primkey.primitives.cpu.runtime import builtin_functions
from primkey.primitives.cpu.runtime.object_loader import LoadedObject
from primkey.primitives.jit import toolchain, versions

from .helpers import list_helpers, load_extension
from .payload import DISPATCH_SYMBOL, UNPICKLE_SYMBOL, UNPICKLER_SYMBOL, NumbaCode, UnstorableCode

# The code unpickles a class each time that it returns an array or a named tuple, or raises.
unpickle_constant = lru_cache(maxsize=1024)(pickle.loads)


class Specialization(NamedTuple):
    """A loaded function. `function` takes every parameter by position, and checks no type."""

    function: Callable[..., Any]
    address: int  # of the C function behind `function`
    dispatch_definition: int  # the `PyMethodDef` of `dispatch_ir`
    argument_types: bytes  # pickled numba types


def load_specialization(stored: NumbaCode | UnstorableCode) -> Specialization | UnstorableCode:
    """Link `stored`. Like numba's own code, it stays loaded until the process exits."""
    if isinstance(stored, UnstorableCode):
        return stored
    if stored.plugins:
        installed = versions.list_distributions(toolchain.get_library_path())
        for name, version in stored.plugins.items():
            if installed.get(name) != version:
                raise LoadError(f"it was compiled with {name} {version}, which is not installed")
    dispatch_definition, unpickle_address = _load_dispatch_code(stored.dispatch_code)
    for initializer in pickle.loads(stored.initializers):
        initializer()
    imports = {
        symbol: list_helpers()[helper_name] if helper_name else _find_compiler_symbol(symbol)
        for symbol, helper_name in stored.imports.items()
    }
    code = LoadedObject(stored.code, imports | {UNPICKLE_SYMBOL: unpickle_address})
    dynfunc = load_extension("numba._dynfunc")
    for symbol, constants in stored.constants.items():
        environment = dynfunc.Environment({})
        environment.consts.extend(pickle.loads(constants))
        _store_object(code.get_address(symbol), environment)
    address = code.get_address(stored.entry_symbol)
    code.pin_code()
    module, environment = sys.modules[__name__], dynfunc.Environment({})
    function = dynfunc.make_function(
        module, "wrapper", stored.signature, address, environment, code
    )
    return Specialization(function, address, dispatch_definition, stored.argument_types)


@cache
def _load_dispatch_code(object_file: bytes) -> tuple[int, int]:
    """Return the `PyMethodDef` of the dispatch function, and the address of `numba_unpickle`."""
    code = LoadedObject(object_file)
    _store_object(code.get_address(UNPICKLER_SYMBOL), unpickle_constant)
    unpickle_address = code.get_address(UNPICKLE_SYMBOL)
    definition = builtin_functions.define_method(code, DISPATCH_SYMBOL, takes_keywords=True)
    return definition, unpickle_address


def _store_object(address: int, value: object) -> None:
    """Write a reference to `value`, which is never released, to the C variable at `address`."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    ctypes.c_void_p.from_address(address).value = id(value)


def _find_compiler_symbol(symbol: str) -> int:
    from . import compiler

    if not (address := compiler.find_symbol(symbol)):
        raise LoadError(f"the object file needs the symbol {symbol!r}, which is not loaded")
    return address
