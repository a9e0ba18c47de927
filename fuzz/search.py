"""A search for valid instances of a class whose `__post_init__` accepts only a few values.

Random values almost never pass such a check. The candidates are therefore the constants that the
check refers to, and a candidate is kept if it makes the check run new code.
"""

import sys
import typing
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import InitVar
from dis import get_instructions, hasconst
from enum import Enum
from functools import cache
from inspect import getattr_static, signature
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from primkey.serial import Field, fields, is_record
from primkey.serial.codec import make_codec
from primkey.serial.field import NO_DEFAULT
from primkey.serial.hints import split_hint
from primkey.serial.structs import get_field_hint, is_struct_class

# Most integer fields are sizes, so valid values are small, and often powers of two.
COMMON_INTS = (1, 32, 2, 128, 8, 0, 1024, 4, 3, 64)
_COMMON_VALUES: list[object] = [*COMMON_INTS, 16, 256, 0.5, False, True, None, "a", b"a"]
_EMPTY_CONTAINERS: list[object] = [(), {}, frozenset()]
_MAX_CONSTANTS = 500
_MAX_ATTEMPTS = 20_000


def has_fields(cls: type) -> bool:
    """Return whether `cls` is a record, a frozen dataclass or a NamedTuple."""
    return is_record(cls) or (is_struct_class(cls) and not issubclass(cls, Enum))


def list_arguments(cls: type) -> tuple[Field, ...]:
    """Return the constructor's parameters of a record, a frozen dataclass or a NamedTuple."""
    if is_record(cls):
        return fields(cls)
    arguments = []
    for name, parameter in signature(cls).parameters.items():
        hint = get_field_hint(cls, name)
        default = NO_DEFAULT if parameter.default is parameter.empty else parameter.default
        arguments.append(
            Field(name, hint.type if isinstance(hint, InitVar) else hint, default, added=False)
        )
    return tuple(arguments)


def _iter_constants(value: object, cls: type, visited: dict[int, object]) -> Iterator[object]:
    """Yield `value`, the items in it, and the constants that it refers to if it is a function."""
    if id(value) in visited or isinstance(value, ModuleType):
        return
    visited[id(value)] = value  # holding `value` keeps its id unique
    parts: list[object] = []
    if isinstance(value, FunctionType):
        parts = [*_iter_references(value.__code__, value, cls), *(value.__defaults__ or ())]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                parts.append(cell.cell_contents)
    elif isinstance(value, property):
        parts = [value.fget]
    else:
        yield value
        if isinstance(value, Mapping):
            parts = [*islice(value, _MAX_CONSTANTS), *islice(value.values(), _MAX_CONSTANTS)]
        elif isinstance(value, set | frozenset):
            parts = sorted(value, key=repr)
        elif isinstance(value, tuple | list | range):
            parts = list(value[:_MAX_CONSTANTS])
        elif type(value) is int:
            yield from (value + 1, value - 1)  # the constant may be an exclusive bound
    for part in parts:
        yield from _iter_constants(part, cls, visited)


def _iter_references(code: CodeType, function: FunctionType, cls: type) -> Iterator[object]:
    """Yield the literals of `code`, and the globals and attributes of `cls` that it names."""
    for instruction in get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            yield from _iter_references(argument, function, cls)
        elif instruction.opcode in hasconst or instruction.opname == "LOAD_SMALL_INT":
            yield argument
    references = [function.__globals__.get(name) for name in code.co_names]
    for owner in (cls, *(value for value in references if isinstance(value, ModuleType | type))):
        references += [getattr_static(owner, name, None) for name in code.co_names]
    yield from references


def _iter_typed_values(hint: object, enclosing: tuple[type, ...]) -> Iterator[object]:
    """Yield the literals, enum members and valid instances of the classes that `hint` names."""
    origin, args = split_hint(hint)
    if origin is typing.Literal:
        yield from args
    elif isinstance(origin, type) and issubclass(origin, Enum):
        yield from origin
    elif isinstance(origin, type) and has_fields(origin):
        if origin not in enclosing and (instance := find_instance(origin, enclosing)) is not None:
            yield instance
    else:
        for arg in args:
            yield from _iter_typed_values(arg, enclosing)


def list_constants(cls: type, field: Field) -> list[object]:
    """Return the constants of `cls.__post_init__` that have the type of `field`."""
    return _filter_by_type(field, _collect_constants(cls))


@cache
def _collect_constants(cls: type) -> list[object]:
    post_inits = [vars(base).get("__post_init__") for base in cls.__mro__]
    constants = _iter_constants([f for f in post_inits if f], cls, {})
    return list(islice(constants, _MAX_CONSTANTS))


def _filter_by_type(field: Field, values: Iterable[object]) -> list[object]:
    """Return the distinct normal forms of those `values` that have the type of `field`."""
    value_by_body: dict[bytes, object] = {}
    with suppress(TypeError):  # a dataclass may have any annotation
        encode = make_codec(field.type).encode
        for value in values:
            with suppress(TypeError, ValueError):
                normalized, body = encode(value)
                value_by_body.setdefault(body, normalized)
    return list(value_by_body.values())


def list_candidates(cls: type, field: Field, enclosing: tuple[type, ...] = ()) -> list[object]:
    """Return the values that the search tries for `field` of `cls`, its default first."""
    typed_values = _iter_typed_values(field.type, (*enclosing, cls))
    values = [*typed_values, *_collect_constants(cls), *_COMMON_VALUES, *_EMPTY_CONTAINERS]
    values += [(value,) * length for length in range(1, 5) for value in values]
    return _filter_by_type(field, values if field.required else [field.default, *values])


def _trace_constructor(cls: type, arguments: Mapping[str, object]) -> tuple[object, set[object]]:
    """Return `cls(**arguments)` or None, and the instructions that its `__post_init__` ran."""
    counts: Counter[tuple[CodeType, int]] = Counter()

    def count_instruction(frame: FrameType, event: str, argument: object) -> Any:
        counts[frame.f_code, frame.f_lasti] += 1
        return count_instruction

    def trace_call(frame: FrameType, event: str, argument: object) -> Any:
        caller = frame.f_back
        if frame.f_code.co_name != "__post_init__" and not (
            caller and caller.f_trace is count_instruction
        ):
            return None
        frame.f_trace = count_instruction
        frame.f_trace_opcodes = True
        return count_instruction

    previous_trace = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before `settrace`
    sys.settrace(trace_call)
    try:
        return cls(**arguments), set()
    except Exception:
        return None, set(counts.items())
    finally:
        sys.settrace(previous_trace)


@cache
def find_instance(cls: type, enclosing: tuple[type, ...] = ()) -> Any:
    """Return a valid instance of `cls`, the same on every run, or None if the search fails.

    `enclosing` are the classes whose search needs this instance.
    """
    candidates = {
        field.name: list_candidates(cls, field, enclosing) for field in list_arguments(cls)
    }
    if not all(candidates.values()):
        return None
    pending = [{name: values[0] for name, values in candidates.items()}]
    coverage: set[object] = set()
    attempt_count = 0
    while pending and attempt_count < _MAX_ATTEMPTS:
        base = pending.pop()
        for name, values in candidates.items():
            for value in values:
                attempt_count += 1
                arguments = base | {name: value}
                instance, instructions = _trace_constructor(cls, arguments)
                if instance is not None:
                    return instance
                if not instructions <= coverage:
                    coverage |= instructions
                    pending.append(arguments)
    return None
