"""Encoders for tuples, sets and maps. Each stops as soon as its size exceeds the limit."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from collections.abc import Set as AbstractSet
from enum import Enum
from itertools import repeat

from . import wire
from .errors import FieldValueError, ValidationError, format_key_segment, make_type_error
from .frozen import EMPTY_MAP, FrozenMap, OrderedMap
from .limits import check_body_size
from .scalars import UnresolvedMember
from .wire import MAX_BODY_BYTES, Encoded, Encoder, pack_builtin

_SET_PREFIX = wire.pack_items_prefix(wire.SET_NAME)
_MAP_PREFIX = wire.pack_items_prefix(wire.MAP_NAME)
_ORDERED_MAP_PREFIX = wire.pack_items_prefix(wire.ORDERED_MAP_NAME)
_ENCODED_EMPTY_MAP: Encoded = EMPTY_MAP, _MAP_PREFIX + wire.pack_array([])
_PAIR_HEADER = b"\x92"
_MAX_PACKED_INTS = 4096  # bounds the tuple that an encoder keeps


def _check_length(container: Sized) -> None:
    """Raise `LimitError` if `container` is too long even at one byte per item."""
    try:
        length = len(container)
    except OverflowError:  # a range can be longer than len() can return
        length = sys.maxsize
    if length > MAX_BODY_BYTES:
        check_body_size(length)


def _convert_to_sequence(value: object) -> Collection[object]:
    """Return the items of a tuple, list, range or NumPy array `value`, if they are few enough."""
    if isinstance(value, tuple | list | range) and type(value) is not UnresolvedMember:
        _check_length(value)
        return value
    if type(value).__module__ == "numpy" and (shape := getattr(value, "shape", ())):
        assert isinstance(value, Collection)
        item_count = 1
        for size in shape:  # a broadcast view has many items in little memory
            item_count *= size
            if item_count > MAX_BODY_BYTES:
                check_body_size(item_count)
        return value
    raise make_type_error("a tuple", value)


def encode_items(encoders: Iterator[Encoder], items: Iterable[object]) -> Encoded:
    """Encode each of `items` with the next of `encoders`, as one array."""
    values: list[object] = []
    bodies = []
    size = 0
    for item in items:
        try:
            value, body = next(encoders)(item)
        except ValidationError as error:
            raise error.prepend_path(f"[{len(values)}]") from None
        size += len(body)
        if size > MAX_BODY_BYTES:
            check_body_size(size)
        values.append(value)
        bodies.append(body)
    return tuple(values), wire.pack_array(bodies)


def make_sequence_encoder(encode_item: Encoder) -> Encoder:
    """Return the encoder for `tuple[X, ...]`, where `encode_item` encodes an X."""
    encoders = repeat(encode_item)

    def encode_sequence(value: object) -> Encoded:
        if type(value) is tuple and len(value) <= MAX_BODY_BYTES:
            return encode_items(encoders, value)
        return encode_items(encoders, _convert_to_sequence(value))

    return encode_sequence


def make_int_sequence_encoder(encode_int: Encoder) -> Encoder:
    """Return the encoder for `tuple[int, ...]`, which packs a valid tuple in one msgpack call."""
    encode_sequence = make_sequence_encoder(encode_int)
    previous: Encoded = (), wire.pack_array([])

    def encode_int_sequence(value: object) -> Encoded:
        nonlocal previous
        encoded = previous  # the tensors of one key often share one tuple of sizes
        if value is encoded[0]:
            return encoded
        if type(value) is tuple and len(value) <= _MAX_PACKED_INTS:
            for item in value:
                if type(item) is not int:
                    break
            else:
                try:
                    previous = encoded = value, pack_builtin(value)
                    return encoded
                except OverflowError:
                    pass
        return encode_sequence(value)

    return encode_int_sequence


def make_record_sequence_encoder(encode_item: Encoder, classes: AbstractSet[object]) -> Encoder:
    """Return the encoder for `tuple[X, ...]`, which copies the bodies of records of `classes`."""
    encode_sequence = make_sequence_encoder(encode_item)

    def encode_record_sequence(value: object) -> Encoded:
        if type(value) is not tuple or len(value) >= len(wire.FIXARRAY_HEADERS):
            return encode_sequence(value)
        body = wire.FIXARRAY_HEADERS[len(value)]
        for item in value:
            if type(item) not in classes or len(body) > MAX_BODY_BYTES:
                return encode_sequence(value)
            body += item._body
        return value, body

    return encode_record_sequence


def make_fixed_tuple_encoder(item_encoders: Sequence[Encoder]) -> Encoder:
    """Return the encoder for `tuple[X, Y]`, with one of `item_encoders` per position."""

    def encode_fixed_tuple(value: object) -> Encoded:
        items = _convert_to_sequence(value)
        if len(items) != len(item_encoders):
            raise FieldValueError(f"expected {len(item_encoders)} items, got {len(items)}")
        return encode_items(iter(item_encoders), items)

    return encode_fixed_tuple


def make_set_encoder(encode_item: Encoder) -> Encoder:
    """Return the encoder for `frozenset[X]`, where `encode_item` encodes an X."""

    def encode_set(value: object) -> Encoded:
        if not isinstance(value, AbstractSet):
            raise make_type_error("a set", value)
        _check_length(value)
        items_by_body = {}
        size = 0
        for item, body in map(encode_item, value):
            size += len(body)
            if size > MAX_BODY_BYTES:
                check_body_size(size)
            items_by_body[body] = item
        items = frozenset(items_by_body.values())
        if len(items) != len(items_by_body):
            raise FieldValueError("two items of the set differ in bytes but are equal in Python")
        return items, _SET_PREFIX + wire.pack_array(sorted(items_by_body))

    return encode_set


def _format_invalid_key_segment(key: object) -> str:
    """Return the path segment of a `key` that failed to encode, whose repr could be unbounded."""
    is_small_int = type(key) is int and key.bit_length() <= 256
    is_scalar = key is None or isinstance(key, str | bytes | float | bool | Enum)
    return format_key_segment(key) if is_small_int or is_scalar else "[...]"


def make_map_encoder(encode_key: Encoder, encode_value: Encoder, *, is_ordered: bool) -> Encoder:
    """Return the encoder for `Mapping[K, V]` or `OrderedMap[K, V]`, from those of a K and a V."""
    map_class, prefix = (
        (OrderedMap, _ORDERED_MAP_PREFIX) if is_ordered else (FrozenMap, _MAP_PREFIX)
    )

    def encode_map(mapping: object) -> Encoded:
        if not isinstance(mapping, dict) and not isinstance(mapping, Mapping):
            raise make_type_error("a map", mapping)
        if type(mapping) is not dict or len(mapping) > MAX_BODY_BYTES:
            _check_length(mapping)
        if not mapping and not is_ordered:
            return _ENCODED_EMPTY_MAP
        pairs = {}
        key_bodies = set()
        size = 0
        for key, value in mapping.items():
            try:
                key, key_body = encode_key(key)
            except ValidationError as error:
                raise error.prepend_path(_format_invalid_key_segment(key)) from None
            try:
                value, value_body = encode_value(value)
            except ValidationError as error:
                raise error.prepend_path(format_key_segment(key)) from None
            pair_body = _PAIR_HEADER + key_body + value_body
            size += len(pair_body)
            if size > MAX_BODY_BYTES:
                check_body_size(size)
            pairs[pair_body] = key, value
            key_bodies.add(key_body)
        # No body is a prefix of another, so sorting the pairs sorts their keys.
        bodies = list(pairs) if is_ordered else sorted(pairs)
        frozen = map_class(map(pairs.__getitem__, bodies))
        if not len(frozen) == len(key_bodies) == len(mapping):
            raise FieldValueError("the map has the same key twice")
        return frozen, prefix + wire.pack_array(bodies)

    return encode_map
