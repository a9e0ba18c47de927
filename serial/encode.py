"""Serialization of values to bytes, and digests of those bytes."""

import copy
from collections.abc import Callable
from typing import Never, overload

from xxhash import xxh3_128_digest

from . import wire
from .limits import check_body_size, encode_within_limits, memoize_encoder
from .registry import INHERITABLE_CLASSES, SCHEMAS, register_class
from .untyped import encode_untyped
from .wire import Encoded


class Stream:
    """A sequence of serialized values. `bytes(stream)` concatenates their messages."""

    def __init__(self) -> None:
        self._bodies: list[bytes] = []

    def __bytes__(self) -> bytes:
        return b"".join([wire.HEADER + body for body in self._bodies])

    def _append_value(self, value: object) -> None:
        self._bodies.append(_encode_body(value))


class _ItemStream(Stream):
    """The stream of a registered serializer. Its items share one message, and so its limits."""

    _size = 0

    def _append_value(self, value: object) -> None:
        body = encode_untyped(value)[1]
        self._size += len(body)
        if self._size > wire.MAX_BODY_BYTES:
            check_body_size(self._size)
        self._bodies.append(body)


def _encode_body(value: object) -> bytes:
    if type(value) in SCHEMAS:
        body: bytes = value._body  # type: ignore[attr-defined]
        if len(body) > wire.MAX_BODY_BYTES:  # it was built under an extended limit
            check_body_size(len(body))
        return body
    return encode_within_limits(encode_untyped, value)[1]


class _Serialize:
    """`serialize(obj)` returns the bytes of `obj`; `serialize(obj, stream)` appends them."""

    @overload
    def __call__(self, obj: object) -> bytes: ...
    @overload
    def __call__(self, obj: object, stream: Stream) -> None: ...
    def __call__(self, obj: object, stream: Stream | None = None) -> bytes | None:
        if stream is None:
            return wire.HEADER + _encode_body(obj)
        if not isinstance(stream, Stream):
            raise TypeError(f"stream must be a Stream, got {type(stream).__name__}")
        stream._append_value(obj)
        return None

    def register[Writer: Callable[[Never, Stream], object]](
        self, cls: type, *, name: str, subclasses: bool = False
    ) -> Callable[[Writer], Writer]:
        """Register `write(obj, stream)`, which serializes the parts of a `cls` to `stream`.

        If `subclasses` is true, `write` also serves each subclass without its own serializer.
        """

        def register_writer(write: Writer) -> Writer:
            def encode_instance(value: object) -> Encoded:
                stream = _ItemStream()
                write(value, stream)  # type: ignore[arg-type]
                # The caller may mutate `value` later, and a record must keep what it encoded.
                return copy.deepcopy(value), prefix + wire.pack_array(stream._bodies)

            register_class(name, cls, memoize_encoder(encode_instance, runs_user_code=True))
            prefix = wire.pack_items_prefix(name)
            if subclasses:
                INHERITABLE_CLASSES.append(cls)
            return write

        return register_writer


serialize = _Serialize()


def digest(obj: object) -> bytes:
    """Return the 16-byte XXH3-128 of `serialize(obj)`. A record caches its digest."""
    if type(obj) not in SCHEMAS:
        return xxh3_128_digest(serialize(obj))
    cached: bytes | None = obj._digest  # type: ignore[attr-defined]
    if cached is None:
        message = wire.HEADER + obj._body  # type: ignore[attr-defined]
        cached = obj.__dict__["_digest"] = xxh3_128_digest(message)
    return cached
