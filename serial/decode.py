"""Deserialization of bytes to values.

The value that `reader` returns must encode to exactly the input bytes. Only if that fails is the
input parsed again, to find the path and cause of the error.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache
from io import BytesIO
from typing import TYPE_CHECKING, Self

import msgpack

from .codec import Codec, make_codec
from .construct import ITEM_DECODERS, construct_named_value
from .encode import Stream
from .errors import DecodeError, ValidationError, quote_value
from .hints import split_hint
from .limits import MAX_UNCHECKED_BYTES, encode_within_limits, get_size_limit, prevalidate_message
from .parser import Node, check_buffer_type, parse_message, read_message_bytes
from .reader import read_message
from .registry import CLASS_BY_NAME, NAME_BY_CLASS, SCHEMAS
from .wire import HEADER, NAME_KEY

if TYPE_CHECKING:
    from typing_extensions import TypeForm


class Deserializer:
    """Reads the values of a stream in order, through `deserialize(cls, deserializer)`."""

    def __init__(self, source: bytes | bytearray | memoryview | Stream) -> None:
        if not isinstance(source, Stream):
            check_buffer_type(source)
        self._data = bytes(source)
        self._items: Sequence[object] | None = None
        self._position = 0

    @classmethod
    def _from_items(cls, items: Sequence[object]) -> Self:
        """Return a deserializer over the decoded `items` that a registered serializer wrote."""
        deserializer = cls(b"")
        deserializer._items = items
        return deserializer

    @property
    def at_end(self) -> bool:
        """Whether every value has been read."""
        return self._position == len(self._data if self._items is None else self._items)

    def _read_value(self, hint: object) -> object:
        start = self._position
        if self.at_end:
            raise DecodeError("no value is left to read")
        if self._items is not None:
            self._position += 1
            try:
                return _get_top_level_codec(hint).encode(self._items[start])[0]
            except ValidationError as error:
                raise error.prepend_path(f"[{start}]") from None
        message = self._data[start : start + self._measure_next_message()]
        try:
            value = _decode_message(hint, message)
        except DecodeError as error:
            offset = start + (error.offset or 0)
            raise DecodeError(error.cause, error.path, offset) from error.__cause__
        self._position += len(message)
        return value

    def _measure_next_message(self) -> int:
        """Return the size of the next message, or if it is malformed, enough to find the error."""
        file = BytesIO(self._data)
        file.seek(self._position)
        unpacker = msgpack.Unpacker(file, max_buffer_size=get_size_limit())
        try:
            unpacker.skip()
        except (ValueError, msgpack.UnpackException):
            return get_size_limit() + 1
        return int(unpacker.tell())


Source = bytes | bytearray | memoryview | Stream | Deserializer


class _Deserialize:
    """`deserialize(cls, source)` reads one value of type `cls`; `object` accepts any value."""

    def __call__[T](self, cls: "TypeForm[T]", source: Source) -> T:
        if type(source) is bytes:
            value = _decode_message(cls, source)
        elif isinstance(source, Deserializer):
            value = source._read_value(cls)
        else:
            buffer = bytes(source) if isinstance(source, Stream) else source
            value = _decode_message(cls, read_message_bytes(buffer))
        if type(value) is not cls and (origin := split_hint(cls)[0]) in (
            list,
            dict,
            set,
            OrderedDict,
        ):
            value = origin(value)  # type: ignore[call-overload]
        return value  # type: ignore[return-value]

    def register[Reader: Callable[[Deserializer], object]](
        self, cls: type
    ) -> Callable[[Reader], Reader]:
        """Register `read(deserializer)`, which rebuilds a `cls` from what its serializer wrote."""

        def register_reader(read: Reader) -> Reader:
            def decode_items(items: Sequence[object]) -> object:
                deserializer = Deserializer._from_items(items)
                value = read(deserializer)
                if not deserializer.at_end:
                    raise LookupError(
                        f"the deserializer of {NAME_BY_CLASS[cls]!r} left values unread"
                    )
                return value

            if cls in SCHEMAS or cls in ITEM_DECODERS:
                raise ValueError(f"{cls.__name__} already has a deserializer")
            ITEM_DECODERS[cls] = decode_items
            return read

        return register_reader


deserialize = _Deserialize()


@lru_cache(maxsize=256)
def _get_top_level_codec(hint: object) -> Codec:
    return make_codec(hint, enum_style="untyped")


def _decode_message(hint: object, data: bytes) -> object:
    codec = _get_top_level_codec(hint)
    if data.startswith(HEADER) and (len(data) <= MAX_UNCHECKED_BYTES or prevalidate_message(data)):
        try:
            value = read_message(data)
            schema = SCHEMAS.get(type(value))
            if schema and not schema.can_exceed_depth:
                value, body = codec.encode(value)
            else:
                value, body = encode_within_limits(codec.encode, value)
            if len(body) + len(HEADER) == len(data) and data.endswith(body):
                return value
        except Exception:
            pass  # _diagnose_message finds the error again, with its path
    raise _diagnose_message(codec, data)


def _diagnose_message(codec: Codec, data: bytes) -> DecodeError:
    """Raise or return the error that explains why `codec` cannot decode `data`."""
    root = parse_message(data)
    expected = HEADER + _call_at_node(root, codec.encode, _construct_node(root))[1]
    offset = next((i for i, (a, b) in enumerate(zip(data, expected, strict=False)) if a != b), 0)
    enclosing = [node for node in root.iter_nodes() if node.start <= offset < node.end]
    innermost = (enclosing or [root])[-1]
    return innermost.make_error("not canonical: the decoded value has a different encoding")


def _construct_node(node: Node) -> object:
    if node.children is None:
        return node.value
    if not node.is_map:
        return tuple(map(_construct_node, node.children))
    entries = node.get_entries()
    schema = SCHEMAS.get(CLASS_BY_NAME.get(str(entries[NAME_KEY].value), object))
    if schema:
        fields = {field.name: field for field in schema.resolve_fields()}
        for name, child in entries.items():
            if name != NAME_KEY and name not in fields:
                raise child.make_error(f"{schema.name} has no field {quote_value(name)}")
        for name, field in fields.items():
            if name not in entries and not field.added:
                raise node.make_error(f"{schema.name} lacks its field {name!r}")
    values = {name: _construct_node(child) for name, child in entries.items()}
    return _call_at_node(node, construct_named_value, values)


def _call_at_node[A, R](node: Node, function: Callable[[A], R], argument: A) -> R:
    """Return `function(argument)`, and convert any error to a `DecodeError` located in `node`."""
    try:
        return function(argument)
    except ValidationError as error:
        path = (node.path + error.path).removeprefix(".")
        offset = (node.find_descendant(error.path) or node).start
        raise DecodeError(error.args[0], path, offset) from None
    except Exception as error:
        raise node.make_error(str(error) or type(error).__name__) from error
