"""Hypothesis strategies derived from type annotations, so new record fields are covered too."""

import math
import sys
import typing
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, cast

import ml_dtypes
import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

from primkey.serial import OrderedMap
from primkey.serial.codec import MAP_ORIGINS, ORDERED_MAP_ORIGINS, SEQUENCE_ORIGINS, SET_ORIGINS
from primkey.serial.hints import UNION_ORIGINS, is_fixed_tuple, split_hint

from .reference import make_reference_key
from .search import (
    COMMON_INTS,
    find_instance,
    has_fields,
    list_arguments,
    list_candidates,
    list_constants,
)

_MAX_ITEMS = 4
_MAX_ATTEMPTS = 8
_REJECTIONS = (ValueError, AssertionError)  # what a __post_init__ raises for an invalid value
_BOUNDARY_INTS = [
    number
    for bits in (5, 7, 8, 15, 16, 31, 32, 63)
    for number in (2**bits - 1, 2**bits, -(2**bits), 1 - 2**bits)
]
_SCALAR_STRATEGIES: dict[object, st.SearchStrategy[object]] = {
    type(None): st.none(),
    bool: st.booleans(),
    int: st.one_of(
        st.sampled_from(COMMON_INTS),
        st.integers(-4, 300),
        st.sampled_from(_BOUNDARY_INTS),
        st.integers(-(2**63), 2**64 - 1),
    ),
    float: st.sampled_from([0.0, -0.0, 1.0, 0.5, 1e-5, math.nan, math.inf]) | st.floats(),
    str: st.text(max_size=40),
    bytes: st.binary(max_size=40),
}
_PATH_TEXTS = st.lists(st.sampled_from(["/", ".", "..", "a", "B", "C:", "\\", "é", "\udcff"])).map(
    "".join
)
_SCALAR_DTYPES = st.sampled_from(
    [
        *("?", "i1", "u8", "f2", "f4", ">f4", "c16", "S2", "U3", "V2", "M8[ns]"),
        *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    ]
).map(np.dtype)
_NUMPY_DTYPES = _SCALAR_DTYPES | st.builds(
    lambda first, second, length, align: np.dtype(
        [("a", first), ("b", second, length)], align=align
    ),
    _SCALAR_DTYPES,
    _SCALAR_DTYPES,
    st.integers(1, 3),
    st.booleans(),
)


class SampleEnum(Enum):
    """An enum that is not registered, for untyped values."""

    first = 1
    second = 2


class SampleTuple(NamedTuple):
    """A NamedTuple for untyped values."""

    value: object


@dataclass(frozen=True)
class SampleDataclass:
    """A dataclass for untyped values."""

    value: object


def _make_container_strategy(items: st.SearchStrategy[object]) -> st.SearchStrategy[object]:
    keys = _SCALAR_STRATEGIES[str] | _SCALAR_STRATEGIES[int]
    maps = st.dictionaries(keys, items, max_size=_MAX_ITEMS)
    return st.one_of(
        st.lists(items, max_size=_MAX_ITEMS).map(tuple),
        maps,
        maps.map(OrderedMap),
        st.frozensets(_SCALAR_STRATEGIES[int], max_size=_MAX_ITEMS),
        items.map(SampleTuple),
        items.map(SampleDataclass),
    )


_UNTYPED_STRATEGY = st.recursive(
    st.one_of(
        *_SCALAR_STRATEGIES.values(),
        st.sampled_from(SampleEnum),
        _PATH_TEXTS.map(PurePosixPath),
        _NUMPY_DTYPES,
    ),
    _make_container_strategy,
    max_leaves=8,
)
_BASE_STRATEGIES: dict[type, st.SearchStrategy[Any]] = {}


def start_from[T](cls: type[T], strategy: st.SearchStrategy[T]) -> None:
    """Make `records(cls)` mutate instances from `strategy`, for fields with joint constraints."""
    _BASE_STRATEGIES[cls] = strategy


def values(hint: object) -> st.SearchStrategy[Any]:
    """Return a strategy for values of the field type `hint`."""
    origin, args = split_hint(hint)
    if origin in (object, Any):
        return _UNTYPED_STRATEGY
    if origin in _SCALAR_STRATEGIES:
        return _SCALAR_STRATEGIES[origin]
    if origin is typing.Literal:
        return st.sampled_from(args)
    if origin in UNION_ORIGINS:
        return st.one_of(*map(values, args))
    if is_fixed_tuple(hint):
        return st.tuples(*map(values, args))
    if origin in SEQUENCE_ORIGINS:
        return st.lists(values(args[0] if args else object), max_size=_MAX_ITEMS).map(tuple)
    if origin in SET_ORIGINS:
        return st.frozensets(values(args[0] if args else int), max_size=_MAX_ITEMS)
    if origin in MAP_ORIGINS:
        keys, items = map(values, args or (str, object))
        maps = st.dictionaries(keys, items, max_size=_MAX_ITEMS)
        return maps.map(OrderedMap) if origin in ORDERED_MAP_ORIGINS else maps
    if not isinstance(origin, type):
        raise TypeError(f"hint must be a type that a record field can declare, got {hint!r}")
    if has_fields(origin):
        return records(origin)
    if issubclass(origin, Enum):
        return st.sampled_from(origin)
    return _make_class_strategy(origin)


def _make_class_strategy(cls: type) -> st.SearchStrategy[Any]:
    """Return a strategy for instances of `cls`, which has no fields."""
    if cls is np.dtype:
        return _NUMPY_DTYPES
    if cls is PurePath:
        return st.one_of(*map(values, (Path, PurePosixPath, PureWindowsPath)))
    if issubclass(cls, PurePath):
        return _PATH_TEXTS.map(cls)
    if issubclass(cls, str):
        return _SCALAR_STRATEGIES[str].map(cls)
    if torch := sys.modules.get("torch"):
        if cls is torch.dtype:
            dtypes = {value for value in vars(torch).values() if type(value) is cls}
            return st.sampled_from(sorted(dtypes, key=str))
        if cls is torch.Size:
            return st.lists(st.integers(0, 2**63 - 1), max_size=_MAX_ITEMS).map(cls)
        if cls is torch.device:
            types = st.sampled_from(["cpu", "cuda", "meta"])
            return st.builds(cls, types, st.none() | st.integers(0, 7))
    return st.from_type(cls)


@cache
def _get_field_strategies(cls: type) -> dict[str, st.SearchStrategy[Any]]:
    strategies = {}
    for field in list_arguments(cls):
        strategy = values(field.type)
        if constants := list_constants(cls, field):
            # Unlike `|`, this does not flatten the alternatives, so half the draws are constants.
            strategy = st.sampled_from([strategy, st.sampled_from(constants)]).flatmap(lambda s: s)
        strategies[field.name] = strategy
    return strategies


def _replace_field[T](obj: T, name: str, value: object) -> T:
    """Return a copy of `obj` whose field `name` is `value`."""
    # An InitVar is not stored, so it takes its default, and without one `obj` is returned.
    arguments = list_arguments(type(obj))
    if any(field.required and not hasattr(obj, field.name) for field in arguments):
        return obj
    current = {field.name: getattr(obj, field.name) for field in arguments}
    return type(obj)(**current | {name: value})


@st.composite
def records[T](draw: st.DrawFn, cls: type[T]) -> T:
    """Draw a valid instance of a record, dataclass or NamedTuple, then redraw some fields."""
    obj: T = (
        draw(_BASE_STRATEGIES[cls])
        if cls in _BASE_STRATEGIES
        else _draw_initial_instance(draw, cls)
    )
    strategies = _get_field_strategies(cast(type, cls))
    if strategies:
        for name in draw(st.lists(st.sampled_from(list(strategies)), max_size=_MAX_ITEMS)):
            with suppress(*_REJECTIONS):
                obj = _replace_field(obj, name, draw(strategies[name]))
    return obj


def _draw_initial_instance(draw: st.DrawFn, cls: type) -> Any:
    required = [field for field in list_arguments(cls) if field.required]
    draws: list[tuple[str, object]] = []
    for attempt in range(_MAX_ATTEMPTS):
        drawn = {field.name: draw(_get_field_strategies(cls)[field.name]) for field in required}
        draws += drawn.items()
        common_ints = {field.name: COMMON_INTS[attempt] for field in required if field.type is int}
        for arguments in (drawn, drawn | common_ints):
            with suppress(*_REJECTIONS):
                return cls(**arguments)
    if find_instance(cls) is None:
        reject()
    obj = find_instance(cls)
    choices = [(name, draw(st.sampled_from(valid))) for name, valid in _list_valid_values(cls)]
    for name, value in (*choices, *draws):
        with suppress(*_REJECTIONS):
            obj = _replace_field(obj, name, value)
    return obj


@cache
def _list_valid_values(cls: type) -> list[tuple[str, list[object]]]:
    """Return each field's name, and the candidates that it may take in `find_instance(cls)`."""
    valid_values: dict[str, list[object]] = {}
    for field in list_arguments(cls):
        for value in list_candidates(cls, field):
            with suppress(Exception):  # as in the search, which tries values of every shape
                _replace_field(find_instance(cls), field.name, value)
                valid_values.setdefault(field.name, []).append(value)
    return list(valid_values.items())


@st.composite
def with_field_changed[T](draw: st.DrawFn, obj: T, name: str) -> T | None:
    """Draw a valid copy of `obj` that differs only in field `name`, or None if the search fails.

    Values are compared with `make_reference_key`, because their bytes are under test.
    """
    current, strategy = getattr(obj, name), _get_field_strategies(cast(type, type(obj)))[name]
    for attempt in range(_MAX_ATTEMPTS):
        if attempt % 2:
            value = getattr(draw(records(type(obj))), name)
        else:
            value = draw(_make_neighbor_strategy(current) | strategy)
        with suppress(*_REJECTIONS, TypeError):
            other = _replace_field(obj, name, value)
            changed = [
                field.name
                for field in list_arguments(type(obj))
                if make_reference_key(getattr(obj, field.name))
                != make_reference_key(getattr(other, field.name))
            ]
            if changed == [name]:
                return other
    return None


def _make_neighbor_strategy(value: object) -> st.SearchStrategy[Any]:
    """Return a strategy for small changes to `value`, which tend to satisfy joint constraints."""
    if type(value) is int:
        return st.sampled_from([value + 1, value * 2, value - 1, value // 2])
    if type(value) is tuple and value:
        return st.tuples(*(st.just(item) | _make_neighbor_strategy(item) for item in value))
    if has_fields(type(value)) and (arguments := list_arguments(type(value))):
        names = st.sampled_from([field.name for field in arguments])
        return names.flatmap(lambda name: with_field_changed(value, name))
    return st.nothing()


@st.composite
def mutations(draw: st.DrawFn, data: bytes) -> bytes:
    """Draw a copy of `data` with up to three byte ranges replaced, deleted or inserted."""
    changed = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(changed)))
        source = draw(st.integers(0, len(changed)))
        repeated = bytes(changed[source : source + draw(st.integers(1, 24))])
        new = draw(st.binary(min_size=1, max_size=1) | st.binary(max_size=9) | st.just(repeated))
        changed[start : start + draw(st.sampled_from([len(new), 0, 1, 4]))] = new
    return bytes(changed)
