"""A comparison of values that is as strict as their bytes, but does not use them."""

import collections.abc as abc
from collections import OrderedDict
from enum import Enum
from typing import Any

from primkey.serial import MISSING, Difference, RawRecord, fields, is_record
from primkey.serial.errors import format_key_segment
from primkey.serial.scalars import convert_numpy_scalar
from primkey.serial.structs import is_struct_class, read_fields


def _split_value(value: Any) -> tuple[object, dict[object, tuple[str, object]]]:
    """Return the kind of `value`, and its (path segment, part) pairs by field, index or map key."""
    cls = type(value)
    if isinstance(value, Enum):
        return (cls, repr(value)), {}
    if is_record(cls):
        attributes = {field.name: getattr(value, field.name) for field in fields(cls)}
    elif cls is RawRecord:
        cls, attributes = value.name, value.fields
    elif is_struct_class(cls):
        attributes = read_fields(value)
    elif cls in (tuple, list):
        return len(value), {index: (f"[{index}]", item) for index, item in enumerate(value)}
    elif isinstance(value, abc.Mapping):
        parts = {make_reference_key(k): (format_key_segment(k), v) for k, v in value.items()}
        return (OrderedDict, *parts) if isinstance(value, OrderedDict) else dict, parts
    elif isinstance(value, abc.Set):
        return frozenset(map(make_reference_key, value)), {}
    elif hasattr(value, "__dict__") and repr(value) == object.__repr__(value):
        attributes = vars(value)
    else:
        value = str.__str__(value) if isinstance(value, str) else convert_numpy_scalar(value)
        return (type(value), repr(value)), {}
    return cls, {name: (f".{name}", part) for name, part in attributes.items()}


def make_reference_key(value: object) -> object:
    """Return a hashable object that should be equal for two values exactly when their bytes are."""
    kind, parts = _split_value(value)
    return kind, frozenset((key, make_reference_key(part)) for key, (_, part) in parts.items())


def find_difference(left: object, right: object, path: str) -> Difference | None:
    """Return the first innermost difference of `left` and `right`, which are at `path`, or None."""
    (left_kind, left_parts), (right_kind, right_parts) = _split_value(left), _split_value(right)
    if left_kind != right_kind:
        return Difference(path, left, right)
    for key, (segment, _) in (left_parts | right_parts).items():
        left_part = left_parts[key][1] if key in left_parts else MISSING
        right_part = right_parts[key][1] if key in right_parts else MISSING
        if difference := find_difference(left_part, right_part, path + segment):
            return difference
    return None
