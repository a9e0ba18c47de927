"""Structural comparison of two values."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from itertools import chain
from typing import Any, NamedTuple

from .class_names import get_class_name
from .encode import serialize
from .errors import LimitError, format_key_segment
from .libraries import find_adapter_name
from .limits import DEPTH_MESSAGE, check_body_size
from .raw import RawRecord, describe
from .records import fields
from .registry import NAME_BY_CLASS, SCHEMAS, find_inherited_encoder
from .structs import is_struct_class, read_fields
from .untyped import encode_untyped
from .wire import HEADER, MAX_BODY_BYTES, MAX_DEPTH


class _Missing:
    def __repr__(self) -> str:
        return "(absent)"


MISSING: object = _Missing()
"""The side of a `Difference` that lacks the map entry or field."""


class Difference(NamedTuple):
    """The path at which two values differ, and their parts at that path."""

    path: str
    left: Any
    right: Any

    def __str__(self) -> str:
        return f"{self.path or 'value'}: {self.left!r} != {self.right!r}"


def diff(a: object, b: object) -> list[Difference]:
    """Return the innermost differences between `a` and `b`: none if their bytes are equal.

    Either may be a tree from `describe`. Records of different classes, and tuples of different
    lengths, count as one difference, as do ordered maps in different orders. A value past
    the size or depth limit raises `ValueError`.
    """
    for value in (a, b):
        _measure_tree(value, 0, {})
    if isinstance(a, RawRecord) and not isinstance(b, RawRecord) and _is_named(b):
        b = describe(serialize(b))
    elif isinstance(b, RawRecord) and not isinstance(a, RawRecord) and _is_named(a):
        a = describe(serialize(a))
    return list(_iter_differences(a, b, ""))


def _has_serializer(value: object) -> bool:
    return type(value) in NAME_BY_CLASS or find_inherited_encoder(type(value)) is not None


def _is_struct(value: object) -> bool:
    return is_struct_class(type(value)) and not _has_serializer(value)


def _is_named(value: object) -> bool:
    """Return whether `value` is encoded under the name of its class."""
    return _has_serializer(value) or _is_struct(value) or find_adapter_name(value) is not None


def _measure_tree(
    value: object, depth: int, memo: dict[int, tuple[object, int, int]]
) -> tuple[int, int]:
    """Return lower bounds on the body size and height of `value`, and raise past the limits.

    `serialize` cannot do this, because a tree may contain `RawRecord`s and unnamed enums.
    """
    if id(value) in memo:
        _, size, height = memo[id(value)]
    elif (children := _get_children(value)) is None:
        is_serializable = value is not MISSING and not isinstance(value, Enum)
        size, height = len(serialize(value)) - len(HEADER) if is_serializable else 1, 0
    elif depth >= MAX_DEPTH:
        raise LimitError(DEPTH_MESSAGE)
    else:
        size = height = 1
        for child in children:
            child_size, child_height = _measure_tree(child, depth + 1, memo)
            size, height = size + child_size, max(height, child_height + 1)
            if size > MAX_BODY_BYTES:
                check_body_size(size)
    if depth + height > MAX_DEPTH:
        raise LimitError(DEPTH_MESSAGE)
    memo[id(value)] = value, size, height  # holding `value` keeps its id unique
    return size, height


def _get_children(value: object) -> Iterable[object] | None:
    """Return the objects directly inside a container `value`, or None for any other value."""
    if isinstance(value, RawRecord):
        return value.fields.values()
    if isinstance(value, tuple | list | set | frozenset | Mapping):
        if _is_named(value):
            return None
        if len(value) > MAX_BODY_BYTES:
            check_body_size(len(value))
        return chain.from_iterable(value.items()) if isinstance(value, Mapping) else value
    return None


def _iter_differences(a: object, b: object, path: str) -> Iterator[Difference]:
    (left_kind, left), (right_kind, right) = _split_value(a), _split_value(b)
    if left_kind != right_kind or (left_kind is OrderedDict and _is_reordered(left, right)):
        yield Difference(path.removeprefix("."), a, b)
    elif a is not b:
        for key, (segment, _) in (left | right).items():
            left_part = left[key][1] if key in left else MISSING
            right_part = right[key][1] if key in right else MISSING
            yield from _iter_differences(left_part, right_part, path + segment)


def _is_reordered(left: Mapping[object, object], right: Mapping[object, object]) -> bool:
    """Return whether the keys that `left` and `right` share are in different orders."""
    return [key for key in left if key in right] != [key for key in right if key in left]


def _split_value(value: object) -> tuple[object, dict[object, tuple[str, object]]]:
    """Return the kind of `value`, and its (path segment, part) pairs by field, index or map key.

    Two values are compared part by part only if their kinds are equal.
    """
    if type(value) in SCHEMAS:
        values = {field.name: getattr(value, field.name) for field in fields(value)}
        value = RawRecord(NAME_BY_CLASS[type(value)], values)
    if _is_struct(value) and not isinstance(value, Enum):
        value = RawRecord(get_class_name(type(value), encode_untyped), read_fields(value))
    if isinstance(value, RawRecord):
        return value.name, {name: (f".{name}", part) for name, part in value.fields.items()}
    if type(value) is tuple or type(value) is list:
        return len(value), {index: (f"[{index}]", part) for index, part in enumerate(value)}
    if isinstance(value, Mapping) and not _is_named(value):
        return OrderedDict if isinstance(value, OrderedDict) else Mapping, {
            _make_comparison_key(key): (format_key_segment(key), part)
            for key, part in value.items()
        }
    return _make_comparison_key(value), {}


def _make_comparison_key(value: object) -> object:
    """Return a hashable object that is equal for two values exactly when their bytes are."""
    if value is MISSING or isinstance(value, RawRecord):
        return value
    if isinstance(value, Enum):
        return type(value), value
    if type(value) is set or type(value) is frozenset:
        return frozenset(map(_make_comparison_key, value))
    if type(value) is tuple:
        return tuple(map(_make_comparison_key, value))
    if isinstance(value, Mapping) and not _is_named(value):
        items = map(_make_comparison_key, value.items())
        return Mapping, tuple(items) if isinstance(value, OrderedDict) else frozenset(items)
    return serialize(value)
