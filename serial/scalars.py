"""Encoders for None, bools, numbers, strings, bytes and enum members."""

import math
import sys
from enum import Enum, Flag

import msgpack

from . import wire
from .errors import FieldValueError, describe_type, make_type_error, quote_value
from .limits import check_body_size
from .registry import NAME_BY_CLASS, get_member_name
from .wire import MAX_BODY_BYTES, Encoded, Encoder, pack_builtin


class UnresolvedMember(tuple[str, str]):
    """A decoded (enum name, member name) pair that only a declared field type can resolve."""


def convert_numpy_scalar(value: object) -> object:
    """Return the Python scalar equal to a NumPy scalar `value`, and any other value unchanged."""
    cls = type(value)
    if cls.__module__ in ("numpy", "ml_dtypes") and isinstance(value, sys.modules["numpy"].generic):
        dtype_kind = getattr(getattr(value, "dtype", None), "kind", "O")
        if dtype_kind in "biufSU" or cls.__module__ == "ml_dtypes":
            return value.item()
    return value


def make_scalar_encoder(cls: type) -> Encoder:
    """Return the encoder for `cls`, which is NoneType, bool or int."""
    expected = describe_type(cls)

    def encode_scalar(value: object) -> Encoded:
        if type(value) is not cls:
            value = convert_numpy_scalar(value)
            if type(value) is not cls:
                raise make_type_error(expected, value)
        try:
            return value, pack_builtin(value)
        except OverflowError:
            raise FieldValueError("an integer must be in [-2**63, 2**64)") from None

    return encode_scalar


def make_string_encoder(cls: type[str] | type[bytes]) -> Encoder:
    """Return the encoder for `cls`, which is str or bytes."""
    expected = describe_type(cls)

    def encode_string(value: object) -> Encoded:
        if type(value) is not cls:
            value = convert_numpy_scalar(value)
            if cls is str and isinstance(value, str):
                value = str.__str__(value)  # a subclass may override __str__
            elif cls is bytes and type(value) is bytearray:
                check_body_size(len(value))
                value = bytes(value)
            elif type(value) is not cls:
                raise make_type_error(expected, value)
        try:
            if len(value) > MAX_BODY_BYTES:
                check_body_size(len(value))
                return value, msgpack.packb(value)  # the shared packer would keep its buffer
            return value, pack_builtin(value)
        except UnicodeEncodeError:
            raise FieldValueError("a string must not contain lone surrogates") from None

    return encode_string


def encode_float(value: object) -> Encoded:
    """Encode a float, or an integer that a float represents exactly."""
    if type(value) is not float:
        value = convert_numpy_scalar(value)
        if type(value) is int:
            if value.bit_length() > 1023 or float(value) != value:
                raise FieldValueError("no float equals this integer")
            value = float(value)
        elif type(value) is not float:
            raise make_type_error("a float", value)
    return (value, pack_builtin(value)) if value == value else (math.nan, wire.CANONICAL_NAN)


def get_enum_name(cls: type[Enum]) -> str:
    """Return the name that tagged members of `cls` are serialized with."""
    return NAME_BY_CLASS.get(cls, cls.__name__)


def find_member(cls: type[Enum], name: str) -> Enum:
    """Return the member of `cls` called `name`, or the combination of flags that it lists."""
    members = cls.__members__
    if name in members:
        return members[name]
    if len(name) > MAX_BODY_BYTES:
        check_body_size(len(name))
    if issubclass(cls, Flag) and (flag_names := set(name.split("|")) - {""}) <= members.keys():
        combination = cls(0)
        for flag_name in flag_names:
            combination |= cls[flag_name]
        return combination
    raise FieldValueError(
        f"{cls.__name__} has no member {quote_value(name)}; it has {', '.join(members)}"
    )


def make_enum_encoder(cls: type[Enum], tagged: bool, cache: dict[str, Encoded]) -> Encoder:
    """Return the encoder for members of `cls`. It stores its results in `cache`, by member name.

    If `tagged` is true, the encoding includes the name of the enum.
    """
    enum_name, expected = get_enum_name(cls), describe_type(cls)

    def encode_uncached(member: Enum) -> Encoded:
        name = get_member_name(member)
        body = wire.pack_tagged_member(enum_name, name) if tagged else pack_builtin(name)
        return cache.setdefault(name, (member, body))

    def encode_member(value: object) -> Encoded:
        if type(value) is cls:
            return cache.get(value._name_) or encode_uncached(value)
        if type(value) is str and not tagged:
            name = value
        elif type(value) is UnresolvedMember and value[0] == enum_name:
            name = value[1]
        else:
            raise make_type_error(expected, value)
        return cache.get(name) or encode_uncached(find_member(cls, name))

    return encode_member
