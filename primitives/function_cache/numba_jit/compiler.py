"""Compiles one specialization with numba, in this process, and extracts what is stored."""

from __future__ import annotations

import importlib.metadata
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import errors, serialize, types
from numba.core.dispatcher import Dispatcher
from numba.core.environment import lookup_environment
from numba.core.registry import cpu_target

from primkey.primitives.cpu import host
from primkey.primitives.cpu.codegen.object_file import emit_object_file
from primkey.primitives.cpu.runtime.elf_linker import find_process_symbol
from primkey.primitives.jit import toolchain, versions

from . import dispatch_ir, isolation
from .definition import Definition
from .helpers import list_helpers
from .payload import NumbaCode, UnstorableCode

_ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"
_UNRESOLVED_PREFIX = ".numba.unresolved$"


class TypingError(errors.TypingError, TypeError):  # type: ignore[misc]
    """numba cannot compile a function for the types of its arguments."""


def register_dispatcher_class(cls: type) -> None:
    """Make numba treat an instance of `cls` as one of its own dispatchers."""
    Dispatcher.register(cls)


def reduce_by_value(cls: type, states: dict[str, object]) -> Any:
    """Return a reduction that calls `cls._rebuild(**states)`, and copies functions in `states`."""
    return serialize.custom_reduce(cls, states)


def get_argument_type(value: object, *, is_omitted: bool) -> Any:
    """Return the numba type of the argument, or of the default, `value`."""
    return types.Omitted(value) if is_omitted else numba.typeof(value)


def create_dispatcher(definition: Definition, publish: Callable[[Any], None]) -> None:
    """Create numba's dispatcher of `definition`. `publish` gets it before anything is compiled."""
    dispatcher = numba.njit(**definition.options)(definition.py_func)
    publish(dispatcher)
    if definition.signatures is not None:
        isolation.compile_signatures(dispatcher, definition.signatures)


def compile_overload(dispatcher: Any, argument_types: tuple[Any, ...]) -> Any:
    """Return numba's result for `argument_types`, or for a signature that they convert to."""
    if dispatcher._can_compile:
        try:
            dispatcher.compile(argument_types)
        except errors.TypingError as error:
            raise TypingError(str(error)) from None
        return dispatcher.overloads[argument_types]
    signature = dispatcher.typingctx.resolve_overload(
        dispatcher.py_func, dispatcher.nopython_signatures, argument_types, {}, False
    )
    if signature is None:
        raise TypeError(
            f"{dispatcher.py_func.__qualname__} has no signature for arguments of the types "
            f"{argument_types}; it has {', '.join(map(str, dispatcher.signatures))}"
        )
    return dispatcher.overloads[signature.args]


def compile_code(
    owner: Any, argument_types: tuple[Any, ...], memoizing_objects: list[object]
) -> NumbaCode | UnstorableCode:
    """Compile the `njit` function `owner`, which reaches `memoizing_objects`."""
    state = isolation.Isolation(
        [owner, *memoizing_objects],
        lambda each, publish: create_dispatcher(each._definition, publish),
    )
    with state.activate():
        try:
            result = compile_overload(state.get_copy(owner), argument_types)
        except errors.ForceLiteralArg as request:
            indices = tuple(sorted(request.requested_args))
            return UnstorableCode("it is compiled for the value of an argument", indices)
        if reason := _find_unstorable_reason(result):
            return UnstorableCode(reason)
        try:
            code = _extract_code(result)
        except (pickle.PicklingError, TypeError) as error:
            return UnstorableCode(f"it has a constant that cannot be pickled: {error}")
        if state.local_classes:
            return UnstorableCode(f"it uses the local class {state.local_classes[0].__qualname__}")
        return code


def _find_unstorable_reason(result: Any) -> str | None:
    """Return why the code of `result` works only in this process, or None."""
    module = result.library._final_module
    if result.lifted or result.objectmode:
        return "it runs Python code in object mode"
    if result.library.has_dynamic_globals:
        return (
            "it holds the address of a Python object, such as a global array over 1 MB, a "
            "function that is used as a value, or an objmode block"
        )
    if any(each.name.startswith(_UNRESOLVED_PREFIX) for each in module.global_variables):
        return "it is mutually recursive"
    if "llvm.dbg.cu" in str(module):
        return "it has debug information, which names paths and lines"
    return None


def _extract_code(result: Any) -> NumbaCode:
    library = result.library
    module = library._final_module
    helper_names = {address: name for name, address in list_helpers().items()}
    imports, constants = {}, {}
    for symbol in (*module.functions, *module.global_variables):
        if symbol.is_declaration:
            address = llvm.address_of_symbol(symbol.name)
            if address and address != find_process_symbol(symbol.name):
                imports[symbol.name] = helper_names.get(address)
        elif symbol.name.startswith(_ENVIRONMENT_PREFIX):
            environment = lookup_environment(symbol.name)
            constants[symbol.name] = serialize.dumps(environment.consts if environment else [])
    return NumbaCode(
        signature=str(result.signature),
        code=library._get_compiled_object(),
        entry_symbol=result.fndesc.llvm_cpython_wrapper_name,
        dispatch_code=_compile_dispatch_code(),
        imports=imports,
        constants=constants,
        initializers=serialize.dumps([*{*(result.reload_init or ()), *library._reload_init}]),
        argument_types=serialize.dumps(tuple(result.signature.args)),
        plugins=_list_plugins(),
    )


@cache
def _compile_dispatch_code() -> bytes:
    module = llvm.parse_assembly(dispatch_ir.format_module())
    return emit_object_file(module, dispatch_ir.EXPORTS, host.get_baseline_target())


@cache
def _list_plugins() -> dict[str, str]:
    """Return the versions of the distributions that numba loads by itself, as numba-scipy."""
    installed = versions.list_distributions(toolchain.get_library_path())
    entry_points = importlib.metadata.entry_points(group="numba_extensions")
    names = {each.dist.name.lower().replace("-", "_") for each in entry_points if each.dist}
    return {name: installed[name] for name in names if name in installed}


def find_symbol(name: str) -> int | None:
    """Return the address that numba's linker has for the symbol `name`."""
    cpu_target.target_context.refresh()
    address: int | None = llvm.address_of_symbol(name)
    return address
