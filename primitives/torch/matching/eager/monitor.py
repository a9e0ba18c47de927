"""Watches the Python code of a recorded call, and stops it before its first side effect."""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType
from typing import Any, NamedTuple

from primkey.primitives.torch.matching.errors import raise_unmatched

_monitoring = sys.monitoring
_EVENTS = _monitoring.events
_UNRESERVED_TOOL_IDS = (3, 4)
# Code in these packages changes no state that a model relies on, unless it calls other code.
TRUSTED_PACKAGES = frozenset(
    {"torch", "primkey", "abc", "builtins", "collections", "contextlib", "enum", "functools"}
    | {"inspect", "itertools", "math", "operator", "types", "typing", "weakref"}
)
_PURE_EXTENSIONS = frozenset(
    {"torch", "builtins", "collections", "math", "_operator", "itertools", "_functools"}
)
_IMPURE_BUILTINS = frozenset(
    {"print", "input", "open", "exec", "eval", "setattr", "delattr", "next", "id", "globals"}
    | {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "update", "setdefault"}
    | {"add", "discard", "sort", "reverse", "send", "__setitem__", "__setattr__"}
)
# The recording runs in inference mode with gradients enabled, whatever the caller's mode is.
_MODE_QUERIES = frozenset({"is_grad_enabled", "is_inference_mode_enabled"})
_STORE_TARGETS = {"GLOBAL": "the global", "ATTR": "the attribute", "DEREF": "the variable"}


class ProxyBase:
    """The base of the objects that stand in for a module, whose exact class thus differs."""


class _CodeSummary(NamedTuple):
    stores: dict[int, str]  # a description of each instruction with a side effect, by offset
    global_paths: list[list[str]]  # each global that is read, and the attributes read from it


@lru_cache(1024)
def _summarize_code(code: CodeType) -> _CodeSummary:
    summary = _CodeSummary({}, [])
    path: list[str] | None = None
    for instruction in dis.get_instructions(code):
        action, _, target = instruction.opname.partition("_")
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            summary.global_paths.append(path := [name])
        elif instruction.opname == "LOAD_ATTR" and path is not None:
            path.append(name)
        else:
            path = None
        if action not in ("STORE", "DELETE") or code.co_name == "__init__":
            continue
        if target in ("SUBSCR", "SLICE"):
            summary.stores[instruction.offset] = "it assigns to an item"
        elif target in _STORE_TARGETS and (target != "DEREF" or name in code.co_freevars):
            summary.stores[instruction.offset] = f"it assigns to {_STORE_TARGETS[target]} {name}"
    return summary


def get_package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _is_exempt(frame: FrameType | None) -> bool:
    """Return whether `frame` is part of an import or of an operator, and not the code's own."""
    while frame is not None and frame.f_code is not call_monitored.__code__:
        code = frame.f_code
        if code.co_filename.startswith("<frozen importlib") or code.co_name == "__torch_dispatch__":
            return True
        frame = frame.f_back
    return False


def _find_method_owner(method: Any) -> str:
    """Return the module of the built-in class that defines the bound `method`."""
    cls = method.__self__ if isinstance(method.__self__, type) else type(method.__self__)
    owners = [base for base in cls.__mro__ if method.__name__ in vars(base)]
    return str((owners or [cls])[-1].__module__)


def _find_impurity(function: Any) -> str | None:
    """Return the name of the built-in `function` if it may have a side effect or vary."""
    if type(function) is MethodDescriptorType:
        owner = function.__objclass__.__module__
    elif type(function) is BuiltinFunctionType:
        owner = function.__module__ or _find_method_owner(function)
    else:
        return None
    name, package = function.__name__, get_package(owner)
    if package not in _PURE_EXTENSIONS or name in _MODE_QUERIES:
        return f"{owner}.{name}"
    return name if package in ("builtins", "collections") and name in _IMPURE_BUILTINS else None


class _Monitor:
    def __init__(self, tool_id: int, on_global: Callable[[dict[str, Any], list[str]], None]):
        self._tool_id = tool_id
        self._on_global = on_global
        self._thread = threading.get_ident()
        self.watched_code: list[CodeType] = []

    def _abort_recording(self, reason: str) -> None:
        if threading.get_ident() == self._thread and not _is_exempt(sys._getframe()):
            raise_unmatched(reason)

    def handle_start(self, code: CodeType, _: int) -> None:
        frame = sys._getframe(1)
        module_name = str(frame.f_globals.get("__name__"))
        is_torch_layer = module_name.startswith("torch.nn.modules.")
        if get_package(module_name) in TRUSTED_PACKAGES and not is_torch_layer:
            return
        if module_name.startswith("namedtuple_"):  # a constructor that `collections` generated
            return
        if threading.get_ident() != self._thread or _is_exempt(frame):
            return
        if is_torch_layer:  # only its calls of `torch.nn.functional` may change
            for path in _summarize_code(code).global_paths:
                if path[0] == "F":
                    self._on_global(frame.f_globals, path)
            return
        if module_name == "os":
            raise_unmatched("it reads the environment or the file system")
        summary = _summarize_code(code)
        self.watched_code.append(code)
        events = _EVENTS.CALL | (_EVENTS.INSTRUCTION if summary.stores else 0)
        _monitoring.set_local_events(self._tool_id, code, events)
        for path in summary.global_paths:
            self._on_global(frame.f_globals, path)

    def handle_instruction(self, code: CodeType, offset: int) -> None:
        if reason := _summarize_code(code).stores.get(offset):
            self._abort_recording(reason)

    def handle_call(self, _code: CodeType, _offset: int, function: object, first: object) -> None:
        if function is type and issubclass(type(first), ProxyBase):
            self._abort_recording("it tests the exact class of a module")
        if name := _find_impurity(function):
            self._abort_recording(f"it calls {name}")


@contextmanager
def _monitor_code(on_global: Callable[[dict[str, Any], list[str]], None]) -> Iterator[None]:
    free_ids = [each for each in _UNRESERVED_TOOL_IDS if _monitoring.get_tool(each) is None]
    if not free_ids:
        raise_unmatched("other tools occupy sys.monitoring")
    _monitoring.use_tool_id(tool_id := free_ids[0], "primkey")
    monitor = _Monitor(tool_id, on_global)
    handlers: dict[int, Any] = {
        _EVENTS.PY_START: monitor.handle_start,
        _EVENTS.INSTRUCTION: monitor.handle_instruction,
        _EVENTS.CALL: monitor.handle_call,
    }
    try:
        for event, handler in handlers.items():
            _monitoring.register_callback(tool_id, event, handler)
        _monitoring.set_events(tool_id, _EVENTS.PY_START)
        yield
    finally:
        _monitoring.set_events(tool_id, 0)
        for code in monitor.watched_code:
            _monitoring.set_local_events(tool_id, code, 0)
        for event in handlers:
            _monitoring.register_callback(tool_id, event, None)
        _monitoring.free_tool_id(tool_id)


def call_monitored[T](
    function: Callable[[], T], on_global: Callable[[dict[str, Any], list[str]], None]
) -> T:
    """Return `function()`, or raise `RecordingAbortedError` before its first side effect.

    `on_global(namespace, path)` is called for each global that the code may read, with the names
    of the attributes that it reads from that.
    """
    with _monitor_code(on_global):
        return function()
