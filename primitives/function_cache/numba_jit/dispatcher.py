"""The callable that `njit` returns."""

from __future__ import annotations

import functools
import pickle
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, Self

import numpy as np

from primkey.primitives.cache import FingerprintError
from primkey.primitives.cpu.runtime.builtin_functions import create_builtin
from primkey.primitives.function_cache.signatures import read_signature

from .definition import Definition
from .loader import Specialization
from .specializations import OMITTED, get_specialization, name_value_type

# These attributes of numba's dispatcher report on code that numba compiled in this process.
_INSPECTION_PREFIXES = ("inspect_", "signatures", "nopython_signatures", "parallel_diagnostics")

type _Row = tuple[bytes, bytes, tuple[object, ...]]  # see `dispatch_ir`


class Dispatcher(functools.partial[Any]):
    """A function that numba compiles for each combination of argument types, through the cache.

    It is a `partial` without arguments, because that forwards a call in C to a function that can be
    replaced. The function is first `_handle_miss`, and then the native code of `dispatch_ir`. It is
    a `Router` once only numba can tell an argument's type, or only numba can hold the code.
    """

    __numba__ = "py_func"

    py_func: Any
    _definition: Definition
    _specializations: dict[tuple[str | None, ...], Specialization]
    _rows: tuple[_Row, ...]
    _targets: list[Callable[..., Any]]  # each stays alive, since a call may still be inside it
    _router: Any
    _numba_dispatcher: Any

    def __new__(
        cls, function: FunctionType, signatures: list[Any] | None, options: dict[str, Any]
    ) -> Self:
        self = super().__new__(cls, function)
        functools.update_wrapper(self, function)
        self.py_func = function
        self._definition = Definition(function, read_signature(function), signatures, options)
        self._targets = []
        self.recompile()
        if "numba" in sys.modules:  # its decorators may be applied to this object
            _import_compiler()
        return self

    def recompile(self) -> None:
        """Forget the loaded code, so that the next call sees the current globals."""
        self._specializations, self._rows = {}, ()
        self._router = self._numba_dispatcher = None
        self._set_target(functools.partial(self._handle_miss, b""))

    def _set_target(self, target: Callable[..., Any]) -> None:
        self._targets.append(target)
        self.__setstate__((target, (), {}, vars(self)))

    def _handle_miss(self, words: bytes, /, *args: object, **kwargs: object) -> Any:
        """Run a call that has no row. Add one if the native code described it in `words`."""
        parameters = self._definition.parameters.parameters
        if any(
            each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters.values()
        ):
            return self._start_routing()(*args, **kwargs)
        values = [*args, *kwargs.values()]
        try:
            positions = self._definition.parameters.bind(
                *range(len(args)), **dict(zip(kwargs, range(len(args), len(values)), strict=True))
            ).arguments
        except TypeError as error:
            raise TypeError(f"{self.py_func.__qualname__}(): {error}") from None
        plan = [positions.get(name, -1) for name in parameters]
        defaults = tuple(parameter.default for parameter in parameters.values())
        arguments = [values[i] if i >= 0 else each for i, each in zip(plan, defaults, strict=True)]
        type_names = tuple(name_value_type(values[i]) if i >= 0 else OMITTED for i in plan)
        if (specialization := self._get_specialization(type_names, arguments)) is None:
            return self._start_routing()(*args, **kwargs)
        if words:
            packed_plan = struct.pack(f"P{len(plan)}q", specialization.address, *plan)
            self._rows += ((words, packed_plan, defaults),)
        if self._router is None and (words or isinstance(self.func, functools.partial)):
            handler = functools.partial(functools.partial, self._handle_miss)
            state = (handler, np.ndarray, *self._rows)
            self._set_target(create_builtin(specialization.dispatch_definition, state, None))
        return specialization.function(*arguments)

    def _get_specialization(
        self, type_names: tuple[Any, ...], arguments: list[object]
    ) -> Specialization | None:
        """Return the loaded code for `arguments`, or None if the call needs a `Router`."""

        def compile_code(memoizing_objects: list[object]) -> Any:
            compiler = _import_compiler()
            argument_types = tuple(
                compiler.get_argument_type(value, is_omitted=name == OMITTED)
                for name, value in zip(type_names, arguments, strict=True)
            )
            return compiler.compile_code(self, argument_types, memoizing_objects)

        if type_names not in self._specializations and None not in type_names:
            with suppress(FingerprintError):  # the router warns about it
                loaded = get_specialization(
                    self, self._definition, lambda walker: type_names, compile_code
                )
                if isinstance(loaded, Specialization):
                    self._specializations[type_names] = loaded
        return self._specializations.get(type_names)

    def _start_routing(self) -> Any:
        from .router import Router

        if self._router is None:
            self._router = Router(self, self._definition)
        self._set_target(self._router)
        return self._router

    def get_numba_dispatcher(self) -> Any:
        """Return numba's dispatcher of the function, which compiles in memory."""
        if self._numba_dispatcher is None:
            _import_compiler().create_dispatcher(
                self._definition, functools.partial(setattr, self, "_numba_dispatcher")
            )
        return self._numba_dispatcher

    @property
    def _numba_type_(self) -> Any:
        return self.get_numba_dispatcher()._numba_type_

    @property
    def _fingerprint_parts(self) -> dict[str, object]:
        py_func, _, signatures, options = self._definition
        return {"py_func": py_func, "signatures": signatures, **dict(sorted(options.items()))}

    @property
    def targetoptions(self) -> dict[str, Any]:
        """The options. numba reads `inline` from here, and then inlines `py_func`."""
        return self._definition.options | {"nopython": True}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        dispatcher = self.get_numba_dispatcher()
        if name.startswith(_INSPECTION_PREFIXES) and self._definition.signatures is None:
            loaded = [*self._specializations.values(), *getattr(self._router, "loaded", ())]
            for specialization in loaded:
                dispatcher.compile(pickle.loads(specialization.argument_types))
        return getattr(dispatcher, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<njit function {self.py_func.__module__}.{self.py_func.__qualname__}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        name, module_name = self.py_func.__qualname__, self.py_func.__module__
        if module_name != "__main__" and getattr(sys.modules.get(module_name), name, None) is self:
            return name
        py_func, _, signatures, options = self._definition
        states = {"function": py_func, "signatures": signatures, "options": options}
        return _import_compiler().reduce_by_value(type(self), states)

    @classmethod
    def _rebuild(cls, **states: Any) -> Self:
        return cls(**states)


@functools.cache
def _import_compiler() -> Any:
    from . import compiler

    compiler.register_dispatcher_class(Dispatcher)
    return compiler
