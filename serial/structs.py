"""Conversion between named fields and *structs*: frozen dataclasses, NamedTuples and enum members.

Python does not enforce the annotations of these classes, so their fields are encoded by value.
"""

import sys
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property
from typing import Any

from .frozen import FrozenMap, OrderedMap
from .hints import UNION_ORIGINS, is_fixed_tuple, split_hint
from .registry import get_member_name
from .scalars import find_member

ATTRIBUTES_KEY = "__dict__"
"""The entry for the attributes of an instance that are not fields."""


def is_struct_class(cls: type) -> bool:
    """Return whether `cls` is a frozen dataclass, a NamedTuple or an enum."""
    if issubclass(cls, Enum):
        return True
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields") and hasattr(cls, "_make")
    return bool(getattr(getattr(cls, "__dataclass_params__", None), "frozen", False))


def list_field_names(cls: Any) -> tuple[str, ...]:
    """Return the field names of the dataclass or NamedTuple `cls`."""
    if issubclass(cls, tuple):
        return tuple(cls._fields)
    return tuple(field.name for field in sys.modules["dataclasses"].fields(cls))


def read_fields(value: object) -> dict[str, object]:
    """Return the serialized fields of the struct `value`, in order."""
    if isinstance(value, Enum):
        return {"name": get_member_name(value), "value": value._value_}
    cls = type(value)
    names = list_field_names(cls)
    if isinstance(value, tuple):
        fields = dict(zip(names, value, strict=True))
        attributes = getattr(value, "__dict__", {})
    else:
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        state: Any = object.__getstate__(value)  # the __dict__, or that and the slots
        attributes = (state[0] or {}) | state[1] if type(state) is tuple else state or {}
    extra_attributes = {
        name: attribute
        for name, attribute in attributes.items()
        if name not in fields and not isinstance(getattr(cls, name, None), cached_property)
    }
    return fields | {ATTRIBUTES_KEY: extra_attributes} if extra_attributes else fields


def build_struct(cls: Any, entries: Mapping[str, Any]) -> object:
    """Return the instance of the struct class `cls` whose `read_fields` are `entries`."""
    if issubclass(cls, Enum):
        if type(entries.get("name")) is not str:
            raise LookupError(f"a member of {cls.__name__} must have a name")
        return find_member(cls, entries["name"])
    names = list_field_names(cls)
    declarations = getattr(cls, "__dataclass_fields__", {})
    if unknown := [name for name in entries if name not in (*names, ATTRIBUTES_KEY)]:
        raise LookupError(f"{cls.__name__} has no field {unknown[0][:100]!r}")
    for name in names:
        if name not in entries and (name not in declarations or declarations[name].init):
            raise LookupError(f"{cls.__name__} lacks its field {name!r}")
    fields = {
        name: _restore_containers(entries[name], get_field_hint(cls, name))
        for name in names
        if name in entries
    }
    attributes = dict(entries.get(ATTRIBUTES_KEY, ()))
    if issubclass(cls, tuple):
        instance = tuple.__new__(cls, fields.values())
    else:
        instance = object.__new__(cls)
        attributes |= fields
    _set_attributes(instance, attributes)
    has_init_variables = any(f._field_type.name == "_FIELD_INITVAR" for f in declarations.values())
    if hasattr(cls, "__post_init__") and declarations and not has_init_variables:
        instance.__post_init__()
        _set_attributes(instance, attributes)  # the stored values have been normalized already
    return instance


def _set_attributes(instance: object, attributes: Mapping[str, object]) -> None:
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)


def get_field_hint(cls: type, name: str) -> object:
    """Return the annotation of field `name` of a struct class, or `object` if it is undefined."""
    # Annotations may name anything, such as a module that is imported only for type checkers.
    with suppress(Exception):
        declaration = getattr(cls, "__dataclass_fields__", {}).get(name)
        if declaration is None:
            cls = next(base for base in cls.__mro__ if "_fields" in vars(base))
        hint = cls.__annotations__[name] if declaration is None else declaration.type
        hint = getattr(hint, "__forward_arg__", hint)
        return eval(hint, vars(sys.modules[cls.__module__])) if isinstance(hint, str) else hint
    return object


_DECODED_CLASSES: dict[object, type] = {
    tuple: tuple,
    list: tuple,
    set: frozenset,
    dict: FrozenMap,
    OrderedDict: OrderedMap,
}


def _restore_containers(value: Any, hint: object) -> object:
    """Return the decoded `value`, with mutable containers where `hint` declares them."""
    value_class = type(value)
    if value_class not in _DECODED_CLASSES.values():
        return value
    origin, args = split_hint(hint)
    if origin in UNION_ORIGINS:
        options = [arg for arg in args if _DECODED_CLASSES.get(split_hint(arg)[0]) is value_class]
        return _restore_containers(value, options[0]) if len(options) == 1 else value
    if not isinstance(origin, type) or _DECODED_CLASSES.get(origin) is not value_class:
        return value
    if isinstance(value, dict):
        item_hint = args[-1] if args else object
        return origin({key: _restore_containers(item, item_hint) for key, item in value.items()})
    if origin is set or not args:
        return origin(value)
    item_hints = args if is_fixed_tuple(hint) else args[:1] * len(value)
    if len(item_hints) != len(value):
        return value
    return origin(map(_restore_containers, value, item_hints))
