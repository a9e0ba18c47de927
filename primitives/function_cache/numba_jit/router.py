"""Dispatches the calls whose argument types only numba can tell, such as typed lists."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from numba.core import errors, types
from numba.core.registry import CPUDispatcher

from primkey.primitives import settings
from primkey.primitives.cache import CacheWarning, CompileDisabledError, FingerprintError
from primkey.primitives.function_cache.dependencies.walker import DependencyWalker

from . import compiler, specializations
from .definition import Definition
from .loader import Specialization
from .payload import UnstorableCode


class Router(CPUDispatcher):  # type: ignore[misc]
    """A numba dispatcher for calls from Python, whose code comes from the cache if it can."""

    def __init__(self, owner: Any, definition: Definition) -> None:
        super().__init__(definition.py_func, targetoptions={"nopython": True})
        self.loaded: list[Specialization] = []
        self._owner = owner
        self._definition = definition
        self._functions: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._literal_requests: dict[tuple[Any, ...], tuple[int, ...]] = {}

    def compile(self, argument_types: tuple[Any, ...]) -> Callable[..., Any]:
        """Return the built-in function for `argument_types`. numba calls this on a miss."""
        if indices := self._literal_requests.get(argument_types):
            raise errors.ForceLiteralArg(frozenset(indices))  # numba calls again with the values
        if argument_types not in self._functions:
            stored = self._load_specialization(argument_types)
            if isinstance(stored, Specialization):
                self.loaded.append(stored)
                function = stored.function
            elif stored.literal_indices:
                self._literal_requests[argument_types] = stored.literal_indices
                return self.compile(argument_types)
            else:
                function = self._compile_in_memory(argument_types, stored.reason)
            if self._functions.setdefault(argument_types, function) is function:
                self._insert([each._code for each in argument_types], function, False)
        return self._functions[argument_types]

    def _load_specialization(
        self, argument_types: tuple[Any, ...]
    ) -> Specialization | UnstorableCode:
        try:
            return specializations.get_specialization(
                self._owner,
                self._definition,
                lambda walker: [_name_type(walker, each) for each in argument_types],
                lambda objects: compiler.compile_code(self._owner, argument_types, objects),
            )
        except FingerprintError as error:
            return UnstorableCode(str(error))

    def _compile_in_memory(self, argument_types: tuple[Any, ...], reason: str) -> Any:
        message = f"the code of {self.py_func.__qualname__} cannot be stored: {reason}"
        if settings.is_compile_disabled():
            raise CompileDisabledError(f"{message}; and compiling is off (PRIMKEY_NO_COMPILE)")
        result = compiler.compile_overload(self._owner.get_numba_dispatcher(), argument_types)
        code = self.py_func.__code__
        location = code.co_filename, code.co_firstlineno
        try:
            warnings.warn_explicit(f"{message}; each process compiles it", CacheWarning, *location)
        except CacheWarning as warning:  # -W error must not turn this into a lost result
            warnings.showwarning(warning, CacheWarning, *location)
        return result.entry_point


def _name_type(walker: DependencyWalker, numba_type: Any) -> str:
    """Name `numba_type` as `name_value_type` does, or else by everything that defines it."""
    cls = type(numba_type)
    if cls is types.Omitted:
        return specializations.OMITTED
    if cls is types.Dispatcher:
        raise FingerprintError("an argument is a function")
    if cls is types.Tuple or cls is types.UniTuple:
        return specializations.format_tuple_type([_name_type(walker, each) for each in numba_type])
    if cls is types.Array and numba_type.aligned:
        return specializations.format_array_type(
            _name_type(walker, numba_type.dtype),
            numba_type.ndim,
            numba_type.layout,
            numba_type.mutable,
        )
    if cls in _NAMED_TYPES:
        return str(numba_type)
    return f"{numba_type} {walker.describe_value(numba_type, f'the argument type {numba_type}')}"


_NAMED_TYPES = (
    types.Boolean,
    types.Complex,
    types.Float,
    types.Integer,
    types.NoneType,
    types.UnicodeType,
)
