"""Creates the built-in functions through which every call enters its host program."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from primkey.primitives import settings
from primkey.primitives.cpu import host
from primkey.primitives.cpu.runtime.builtin_functions import create_builtin, define_method
from primkey.primitives.cpu.runtime.object_loader import LoadedObject
from primkey.primitives.jit import toolchain
from primkey.primitives.jit.loading import load_first_available
from primkey.primitives.keys import HostInterpreter, KernelKey
from primkey.primitives.trace.opcodes import ENTRY_SYMBOL
from primkey.primitives.trace.program_table import SIGNATURE_POOL, Program, ProgramTable
from primkey.primitives.trace.tracer import ObjectRef, Tracer

type CallTracer[K] = Callable[[Tracer, K, list[ObjectRef]], object]


def make_interpreter_key() -> KernelKey:
    """Return the key of the interpreter, which is built for every processor of this kind."""
    versions, digest = toolchain.get_versions("cpu"), toolchain.get_source_digest("cpu")
    return KernelKey(HostInterpreter(), None, host.get_baseline_target(), versions, digest)


def _load_method_definition(object_file: bytes) -> int:
    return define_method(LoadedObject(object_file), ENTRY_SYMBOL)


@cache
def _load_interpreter_once() -> tuple[KernelKey, int, str]:
    settings.require_supported_platform()
    return load_first_available([make_interpreter_key()], _load_method_definition)


def load_interpreter() -> tuple[KernelKey, str]:
    """Load the interpreter. Return its key, and where this call found it."""
    is_loaded = _load_interpreter_once.cache_info().currsize
    key, _, outcome = _load_interpreter_once()
    return key, "memory" if is_loaded else outcome


def create_entry[K: Hashable](trace_call: CallTracer[K]) -> Callable[..., Any]:
    """Return the function `entry(key, *arguments)`, which has a table of programs of its own.

    When no program under `key` accepts the arguments, `trace_call(tracer, key, arguments)` traces
    one and returns the call's result. If that is `NotImplemented`, the entry returns None.
    """

    def trace_program(key: Any, frame_address: int, argument_count: int) -> Program | None:
        with Tracer().activate() as tracer:
            result = trace_call(tracer, key, tracer.load_arguments(frame_address, argument_count))
            return None if result is NotImplemented else tracer.build_program(result)

    state = ProgramTable(trace_program, SIGNATURE_POOL).native_state
    _, method_definition, _ = _load_interpreter_once()
    entry: Callable[..., Any] = create_builtin(method_definition, state, None)
    return entry


class LazyEntry[K: Hashable]:
    """Has `create_entry(trace_call)` as `call`, and loads no code until that is first called."""

    call: Callable[..., Any]

    def __init__(self, trace_call: CallTracer[K]) -> None:
        def create_and_call(*arguments: object) -> object:
            self.call = create_entry(trace_call)
            return self.call(*arguments)

        self.call = create_and_call
