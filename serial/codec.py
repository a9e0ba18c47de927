"""Selection of the codec that validates, normalizes and encodes values of a declared type.

A codec accepts both what a caller passes and what the MessagePack reader returns, so constructing
a value and decoding one run the same checks.
"""

import builtins
import collections.abc as abc
import math
import typing
from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum

from . import containers, scalars
from .errors import (
    FieldTypeError,
    FieldValueError,
    LimitError,
    ValidationError,
    describe_type,
    make_type_error,
    quote_value,
)
from .frozen import FrozenMap, OrderedMap
from .hints import UNION_ORIGINS, is_fixed_tuple, split_hint
from .limits import memoize_encoder
from .registry import ENCODERS, NAME_BY_CLASS, SCHEMAS
from .untyped import convert_to_declared_class, encode_untyped
from .wire import Encoded, Encoder

# frozendict is built in from Python 3.15.
_DICT_CLASSES: tuple[type, ...] = (dict, FrozenMap, getattr(builtins, "frozendict", dict))

SEQUENCE_ORIGINS = (tuple, list, abc.Sequence)
SET_ORIGINS = (frozenset, set, abc.Set)
ORDERED_MAP_ORIGINS = (OrderedMap, OrderedDict)
MAP_ORIGINS = (*_DICT_CLASSES, abc.Mapping, *ORDERED_MAP_ORIGINS)

type EnumStyle = typing.Literal["bare", "tagged", "untyped"]
"""How a member is encoded: as its name, with the name of its enum too, or as outside a record."""


class Codec:
    """The encoder of one declared type, and what unions and constructors need to know about it."""

    __slots__ = ("can_nest", "description", "encode", "exact_class", "member_cache", "options")

    def __init__(
        self,
        encode: Encoder,
        description: str,
        exact_class: type | None = None,
        *,
        can_nest: bool = False,
    ) -> None:
        self.encode = encode
        self.description = description  # for error messages, such as "an integer"
        self.exact_class = exact_class  # a union selects this codec for values of this class
        self.can_nest = can_nest  # encoding a value can recurse into other objects
        self.member_cache: dict[str, Encoded] | None = None  # an enum's results, by member name
        self.options: list[Codec] = []  # a union's alternatives that it selects by exact class


def make_codec(hint: object, *, enum_style: EnumStyle = "bare", is_item: bool = False) -> Codec:
    """Return the codec of the type annotation `hint`.

    `is_item` says that the values are items of a container, which may refer to the same object
    many times.
    """
    origin, args = split_hint(hint)
    if origin in UNION_ORIGINS:
        return _make_union_codec(args, enum_style, is_item)
    if origin is typing.Literal:
        return _make_literal_codec(args, enum_style)
    if origin in _LEAF_CODECS:
        return _LEAF_CODECS[origin]
    if origin in (*SEQUENCE_ORIGINS, *SET_ORIGINS, *MAP_ORIGINS) and origin not in NAME_BY_CLASS:
        return _make_container_codec(hint, enum_style, is_item)
    if not isinstance(origin, type):
        raise TypeError(f"cannot serialize values declared as {hint!r}")
    if issubclass(origin, Enum) and enum_style != "untyped":
        return _make_enum_codec(origin, enum_style == "tagged")
    return _make_instance_codec(origin)


def _make_enum_codec(cls: type[Enum], tagged: bool) -> Codec:
    cache: dict[str, Encoded] = {}
    codec = Codec(scalars.make_enum_encoder(cls, tagged, cache), describe_type(cls), cls)
    codec.member_cache = None if tagged else cache
    return codec


def _make_instance_codec(cls: type) -> Codec:
    expected, is_record = describe_type(cls), cls in SCHEMAS

    def encode_instance(value: object) -> Encoded:
        if is_record and type(value) is cls:
            return value, value._body  # type: ignore[attr-defined]
        if not isinstance(value, cls):
            value = convert_to_declared_class(value, cls)
            if not isinstance(value, cls):
                raise make_type_error(expected, value)
        normalized, body = encode_untyped(value)
        return value if type(normalized) is str else normalized, body  # keep a subclass of str

    return Codec(encode_instance, expected, cls, can_nest=not is_record)


def _make_container_codec(hint: object, enum_style: EnumStyle, is_item: bool) -> Codec:
    origin, args = split_hint(hint)
    has_fixed_length = is_fixed_tuple(hint)
    if not has_fixed_length:
        args = (args or (object, object))[: 2 if origin in MAP_ORIGINS else 1]
    items = [make_codec(arg, enum_style=enum_style, is_item=True) for arg in args]
    encoders = [item.encode for item in items]
    is_ordered = origin in ORDERED_MAP_ORIGINS
    if origin in MAP_ORIGINS:
        description, encode = "a map", containers.make_map_encoder(*encoders, is_ordered=is_ordered)
    elif origin in SET_ORIGINS:
        description, encode = "a set", containers.make_set_encoder(*encoders)
    elif has_fixed_length:
        description, encode = "a tuple", containers.make_fixed_tuple_encoder(encoders)
    elif items[0] is _LEAF_CODECS[int]:
        description, encode = "a tuple", containers.make_int_sequence_encoder(*encoders)
    elif classes := {item.exact_class for item in items[0].options or items} & SCHEMAS.keys():
        description, encode = (
            "a tuple",
            containers.make_record_sequence_encoder(encoders[0], classes),
        )
    else:
        description, encode = "a tuple", containers.make_sequence_encoder(*encoders)
    # A flat container that is a whole field, as in most keys, has nothing to memoize.
    if is_item or any(item.can_nest for item in items):
        encode = memoize_encoder(encode)
    return Codec(encode, description, OrderedMap if is_ordered else None, can_nest=True)


def _make_literal_codec(choices: tuple[object, ...], enum_style: EnumStyle) -> Codec:
    encode = _make_union_codec(tuple(dict.fromkeys(map(type, choices))), enum_style, False).encode
    allowed_bodies = {encode(choice)[1] for choice in choices}
    expected = " or ".join(map(repr, choices))

    def encode_literal(value: object) -> Encoded:
        encoded = encode(value)
        if encoded[1] not in allowed_bodies:
            raise FieldValueError(f"expected {expected}, got {quote_value(value)}")
        return encoded

    return Codec(encode_literal, expected)


def _iter_leaf_classes(hint: object) -> Iterator[type]:
    """Yield the classes that `hint` names, without looking into the fields of records."""
    origin, args = split_hint(hint)
    if origin is typing.Literal:
        yield from map(type, args)
    elif args:
        for arg in args:
            yield from _iter_leaf_classes(arg)
    elif isinstance(origin, type):
        yield origin


def _can_encode_as_string(cls: type) -> bool:
    """Return whether a value of `cls` can put a bare string in the encoding, outside a record."""
    if issubclass(cls, Enum):
        return True
    return cls is not bytes and cls not in NAME_BY_CLASS and issubclass(cls, abc.Collection)


def _check_enums_are_distinct(classes: set[type]) -> None:
    """Raise `TypeError` if members of two of `classes` would have the same tagged encoding."""
    owners: dict[tuple[str, str], type] = {}
    for cls in classes:
        if issubclass(cls, Enum):
            enum_name = scalars.get_enum_name(cls)
            for member in cls:
                if owners.setdefault((enum_name, member.name), cls) is not cls:
                    raise TypeError(
                        f"two enums in this union would serialize as {enum_name}.{member.name}; "
                        "give them distinct names with @named_enum"
                    )


def _make_union_codec(hints: tuple[object, ...], enum_style: EnumStyle, is_item: bool) -> Codec:
    leaf_classes = [set(_iter_leaf_classes(hint)) for hint in hints]
    string_option_count = sum(any(map(_can_encode_as_string, leaves)) for leaves in leaf_classes)
    if string_option_count > 1 and enum_style != "untyped":
        enum_style = "tagged"
        _check_enums_are_distinct(set().union(*leaf_classes))
    options = [make_codec(hint, enum_style=enum_style, is_item=is_item) for hint in hints]
    if _UNTYPED_CODEC in options:
        return _UNTYPED_CODEC
    options.sort(key=lambda option: option.exact_class is float)  # float also accepts integers
    encoder_by_class = {option.exact_class: option.encode for option in options}
    expected = " or ".join(dict.fromkeys(option.description for option in options))
    options.sort(key=lambda option: option.exact_class is str)  # str also accepts its subclasses
    if OrderedMap in encoder_by_class:
        encoder_by_class[OrderedDict] = encoder_by_class[OrderedMap]

    def encode_union(value: object) -> Encoded:
        encode = encoder_by_class.get(type(value))
        if encode:
            return encode(value)
        first_error = None
        for option in options:
            try:
                return option.encode(value)
            except LimitError:
                raise
            except ValidationError as error:
                if error.path or not (isinstance(error, FieldTypeError) and error.is_type_mismatch):
                    first_error = first_error or error
        raise first_error or make_type_error(expected, value)

    codec = Codec(encode_union, expected, can_nest=any(option.can_nest for option in options))
    codec.options = [option for option in options if option.encode in encoder_by_class.values()]
    return codec


def compute_max_depth(hint: object, enclosing_records: tuple[type, ...] = ()) -> float:
    """Return an upper bound on the nesting depth of values declared as `hint`, or infinity."""
    origin, args = split_hint(hint)
    if origin is typing.Literal or (isinstance(origin, type) and issubclass(origin, Enum)):
        return 1
    if isinstance(origin, type) and origin in SCHEMAS:
        if origin in enclosing_records or origin.__subclasses__():
            return math.inf
        args = tuple(field.type for field in SCHEMAS[origin].resolve_fields())
        enclosing_records = (*enclosing_records, origin)
    elif origin is ... or origin in _SCALAR_ENCODERS:
        return 0
    elif not args or origin not in (*UNION_ORIGINS, *SEQUENCE_ORIGINS, *SET_ORIGINS, *MAP_ORIGINS):
        return math.inf
    # A map adds the most levels: the named value, its array of pairs, and a pair.
    return 3 + max((compute_max_depth(arg, enclosing_records) for arg in args), default=0)


_SCALAR_ENCODERS: dict[type, Encoder] = {
    **{cls: scalars.make_scalar_encoder(cls) for cls in (type(None), bool, int)},
    float: scalars.encode_float,
    str: scalars.make_string_encoder(str),
    bytes: scalars.make_string_encoder(bytes),
}
_UNTYPED_CODEC = Codec(encode_untyped, "a value", can_nest=True)
_LEAF_CODECS: dict[object, Codec] = {
    **{cls: Codec(encode, describe_type(cls), cls) for cls, encode in _SCALAR_ENCODERS.items()},
    object: _UNTYPED_CODEC,
    typing.Any: _UNTYPED_CODEC,
}

ENCODERS.update(_SCALAR_ENCODERS)
ENCODERS[bytearray] = _SCALAR_ENCODERS[bytes]
ENCODERS.update(dict.fromkeys((tuple, list), make_codec(tuple).encode))
ENCODERS.update(dict.fromkeys((frozenset, set), make_codec(frozenset).encode))
ENCODERS.update(dict.fromkeys(_DICT_CLASSES, make_codec(dict).encode))
ENCODERS[OrderedMap] = make_codec(OrderedMap).encode
