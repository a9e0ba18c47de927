"""Encoding of values without a declared type, and decoding of classes that are not registered."""

import copy
from collections import OrderedDict
from enum import Enum
from itertools import repeat
from typing import Any

from . import containers, scalars, wire
from .class_names import find_class, get_class_name, make_unknown_class_error
from .errors import FieldTypeError, FieldValueError, ValidationError, quote_value
from .frozen import OrderedMap
from .libraries import ADAPTERS, find_adapter_name, get_library_class
from .limits import check_body_size, memoize_encoder
from .registry import CLASS_BY_NAME, ENCODERS, find_inherited_encoder
from .structs import build_struct, is_struct_class, read_fields
from .wire import Encoded


def encode_untyped(value: object) -> Encoded:
    """Encode a `value` that has no declared type, with the encoder of its class."""
    return ENCODERS.get(type(value), _encode_unregistered)(value)


def _encode_unregistered(value: object) -> Encoded:
    cls = type(value)
    if encode := find_inherited_encoder(cls):
        return encode(value)
    if (scalar := scalars.convert_numpy_scalar(value)) is not value and type(scalar) in ENCODERS:
        return encode_untyped(scalar)
    if is_struct_class(cls):
        return _encode_struct(value)
    if name := find_adapter_name(value):
        items = ADAPTERS[name].split(value)
        body = containers.encode_items(repeat(encode_untyped), items)[1]
        return value, wire.pack_items_prefix(name) + body
    if cls is OrderedDict:
        return ENCODERS[OrderedMap](value)
    if isinstance(value, str) and not object.__getstate__(value):
        return encode_untyped(str.__str__(value))
    raise _make_unregistered_error(value)


def _make_unregistered_error(value: object) -> ValidationError:
    if type(value) is scalars.UnresolvedMember:
        return FieldValueError(f"no enum is registered as {quote_value(value[0])}")
    problem = f"no serializer for {type(value).__name__}"
    if hasattr(type(value), "__dataclass_fields__"):
        return FieldTypeError(f"{problem}, which is mutable; use @dataclass(frozen=True)")
    if base := next((base for base in type(value).__mro__ if base in ENCODERS), None):
        problem += f": that of its base {base.__name__} would drop what the subclass adds"
    return FieldTypeError(f"{problem}; add one with @record or @serialize.register")


def _is_immutable(value: Any, normalized: Any) -> bool:
    """Return whether the normal form of `value` shows that it has no mutable part."""
    return value is normalized or (
        type(value) is tuple and all(map(_is_immutable, value, normalized))
    )


@memoize_encoder
def _encode_struct(value: object) -> Encoded:
    name = get_class_name(type(value), encode_untyped)
    if name in CLASS_BY_NAME:
        raise FieldTypeError(f"the name {name!r} already belongs to a registered class")
    entries, size, is_immutable = [], 0, True
    for field_name, field_value in read_fields(value).items():
        try:
            normalized, body = encode_untyped(field_value)
        except ValidationError as error:
            if isinstance(value, Enum) and isinstance(error, FieldTypeError):
                continue  # a member whose value is an arbitrary object has only its name
            raise error.prepend_path(f".{field_name}") from None
        size += len(body)
        check_body_size(size)
        entries += [wire.pack_builtin(field_name), body]
        is_immutable = is_immutable and _is_immutable(field_value, normalized)
    body = b"".join([wire.pack_named_prefix(name, len(entries) // 2), *entries])
    # The caller may mutate a list in `value` later, and a record must keep what it encoded.
    return value if is_immutable else copy.deepcopy(value), body


def construct_unregistered(name: str, entries: dict[str, Any]) -> object:
    """Return the struct or library value called `name`, from its decoded map `entries`."""
    if name in ADAPTERS:
        if (cls := get_library_class(name)) is None:
            raise make_unknown_class_error(name)
        if wire.ITEMS_KEY not in entries:
            raise LookupError(f"{name!r} must have one array of items")
        return ADAPTERS[name].build(cls, entries[wire.ITEMS_KEY])
    cls = find_class(name, encode_untyped)
    if not is_struct_class(cls):
        raise LookupError(f"{quote_value(name)} is not a frozen dataclass, NamedTuple or enum")
    return build_struct(cls, entries)


def convert_to_declared_class(value: object, cls: type) -> object:
    """Return `value` as a `cls` if the two have one encoding, and otherwise unchanged.

    A subclass of `str` is encoded as a string. A function that runs twice defines two classes
    with one name, and the decoder may have found the other.
    """
    if cls in ENCODERS or find_inherited_encoder(cls):
        return value
    if not is_struct_class(cls):
        return cls(value) if type(value) is str and issubclass(cls, str) else value
    if (
        type(value).__qualname__ == cls.__qualname__
        and is_struct_class(type(value))
        and get_class_name(type(value), encode_untyped) == get_class_name(cls, encode_untyped)
    ):
        converted = build_struct(cls, read_fields(value))
        if encode_untyped(converted)[1] == encode_untyped(value)[1]:
            return converted
    return value
