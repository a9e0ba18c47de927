"""The `njit` decorator. Importing it does not import NumPy."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, overload

from primkey.primitives.function_cache.dependencies import libraries


@overload
def njit[**P, R](function: Callable[P, R], /, **options: Any) -> Callable[P, R]: ...
@overload
def njit[**P, R](
    signatures: object = None, /, **options: Any
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def njit(function_or_signatures: Any = None, /, **options: Any) -> Any:
    """Like `numba.njit`, with the machine code stored in the default cache.

    The key has the `fingerprint` of the function, the argument types, numba's version and settings,
    and the CPU. Nothing is compiled or loaded before the first call, even with signatures.
    """
    libraries.register_decorator_user(sys._getframe(1).f_globals)
    options.pop("cache", None)
    if hasattr(function_or_signatures, "__name__"):
        return _decorate_function(None, options, function_or_signatures)
    signatures = function_or_signatures
    if signatures is not None and not isinstance(signatures, list):
        signatures = [signatures]
    return functools.partial(_decorate_function, signatures, options)


def _decorate_function(
    signatures: list[Any] | None, options: dict[str, Any], function: object
) -> object:
    if not isinstance(function, FunctionType):
        raise TypeError(f"njit: expected a Python function, got {function!r}")
    is_disabled = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("0", "")
    if getattr(sys.modules.get("numba.core.config"), "DISABLE_JIT", is_disabled):
        return function
    from .dispatcher import Dispatcher

    return Dispatcher(function, signatures, options)
