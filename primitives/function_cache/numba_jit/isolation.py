"""Compiles a function so that its code depends only on what its fingerprint describes.

numba links the code that a callee already has. That code may hold a global's earlier value, or come
from numba's own disk cache, which misses edits. So every callee is compiled anew, as a copy.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numba.core import serialize, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.typing.typeof import typeof_impl
from numba.np.ufunc.dufunc import DUFunc

from primkey.primitives.function_cache.dependencies.numba_objects import TEMPLATE_CACHES

type DispatcherFactory = Callable[[Any, Callable[[Any], None]], None]


class Isolation:
    """The state of one compilation. `create_copy(original, publish)` copies an `njit` function."""

    def __init__(self, memoizing_objects: list[Any], create_copy: DispatcherFactory) -> None:
        self.local_classes: list[type] = []  # pickled by value, so another process cannot use them
        self._objects = {id(each): each for each in memoizing_objects}
        self._create_copy = create_copy
        self._copies: dict[int, Any] = {}
        self._template_caches: list[dict[object, object]] = []

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply to the compilations of this thread inside the block."""
        _retained_isolations.append(self)
        with global_compiler_lock, ExitStack() as stack:
            _replace_attribute(stack, _state, "isolation", self)
            for template in self._objects.values():
                for name in TEMPLATE_CACHES if isinstance(template, type) else ():
                    if name in vars(template):
                        self._template_caches.append({})
                        _replace_attribute(stack, template, name, self._template_caches[-1])
            yield

    def get_copy(self, original: Any) -> Any:
        """Return the copy of the dispatcher or ufunc `original`, or itself if it is a library's."""
        if id(original) in self._objects and id(original) not in self._copies:

            def publish_copy(copy: Any) -> None:
                self._copies[id(original)] = copy

            if type(original) is CPUDispatcher:
                _copy_dispatcher(original, publish_copy)
            elif isinstance(original, DUFunc):
                publish_copy(_copy_ufunc(original))
            elif hasattr(type(original), "get_numba_dispatcher"):
                self._create_copy(original, publish_copy)
        return self._copies.get(id(original), original)


class _ThreadState(threading.local):
    isolation: Isolation | None = None


_state = _ThreadState()
_retained_isolations: list[Isolation] = []  # numba's types and caches refer to the copies weakly


def _replace_attribute(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def compile_signatures(dispatcher: Any, signatures: list[Any]) -> None:
    """Compile `signatures`, and restrict `dispatcher` to them."""
    for signature in signatures:
        dispatcher.compile(signature)
    dispatcher.disable_compile()


def _copy_dispatcher(original: Any, publish_copy: Callable[[Any], None]) -> None:
    pipeline_class = original._compiler.pipeline_class
    copy = CPUDispatcher(original.py_func, original.locals, original.targetoptions, pipeline_class)
    publish_copy(copy)  # before it is compiled, since it may call itself
    if not original._can_compile:
        compile_signatures(copy, original.nopython_signatures)


def _copy_ufunc(original: Any) -> Any:
    dispatcher = original._dispatcher
    options = dict(dispatcher.targetoptions)
    copy = DUFunc(dispatcher.py_func, original.identity, targetoptions=options)
    if original._frozen:
        for result in dispatcher.overloads.values():
            copy.add(result.signature)
        copy.disable_compile()
    return copy


def _get_dispatcher_type(dispatcher: Any, context: object) -> Any:
    copy = _state.isolation.get_copy(dispatcher) if _state.isolation else dispatcher
    return copy._numba_type_


def _get_ufunc_type(ufunc: Any, context: object) -> types.Type | None:
    """Return the type of the copy of `ufunc`, or None to make numba search its typed globals."""
    if _state.isolation is None:
        return None
    return cpu_target.typing_context._get_global_type(_state.isolation.get_copy(ufunc))


def _reduce_object(pickler: Any, value: Any) -> Any:
    """Pickle a class of `__main__` by name. numba copies it, and `except` would miss the copy."""
    if _state.isolation and isinstance(value, type) and value.__module__ != "builtins":
        if _is_global_class(value):
            return NotImplemented
        _state.isolation.local_classes.append(value)
    return _reduce_as_numba(pickler, value)


def _is_global_class(cls: type) -> bool:
    owner: object = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        owner = getattr(owner, name, None)
    return owner is cls


# Outside `Isolation.activate`, each hook does what numba does without it.
typeof_impl.register(Dispatcher, _get_dispatcher_type)
typeof_impl.register(DUFunc, _get_ufunc_type)
_reduce_as_numba = serialize.NumbaPickler.reducer_override
serialize.NumbaPickler.reducer_override = _reduce_object
