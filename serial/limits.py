"""Enforcement of the size and depth limits, before the work that they are meant to bound.

An object graph with shared references can have an encoding that is exponentially larger than the
graph. Containers therefore check their running size, and encode each shared object only once.
"""

from _thread import _local
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import msgpack

from .errors import DecodeError, LimitError
from .wire import (
    ARRAY_MARKERS,
    HEADER,
    MAP_MARKERS,
    MAX_BODY_BYTES,
    MAX_BYTES,
    MAX_DEPTH,
    Encoded,
    Encoder,
)

DEPTH_MESSAGE = f"the value is nested more than {MAX_DEPTH} levels deep"

# msgpack allocates the length that an array header declares, which in a longer message could be
# gigabytes. Shorter messages are also cheap to parse again for an error.
MAX_UNCHECKED_BYTES = 4096

_NON_CONTAINER_BYTES = bytes(set(range(256)) - MAP_MARKERS - ARRAY_MARKERS)

_MAX_MESSAGEPACK_BYTES = 2**32 - 1

_size_limit = ContextVar("primkey.serial.size_limit", default=MAX_BYTES)
get_size_limit = _size_limit.get


@contextmanager
def extend_size_limit(max_bytes: int) -> Iterator[None]:
    """Allow encodings of up to `max_bytes` inside the block, in this thread or task only."""
    if type(max_bytes) is not int:
        raise TypeError(f"max_bytes must be an integer, got {type(max_bytes).__name__}")
    if not MAX_BYTES <= max_bytes <= _MAX_MESSAGEPACK_BYTES:
        raise ValueError(
            f"max_bytes must be from {MAX_BYTES:,} to {_MAX_MESSAGEPACK_BYTES:,}, got {max_bytes:,}"
        )
    token = _size_limit.set(max_bytes)
    try:
        yield
    finally:
        _size_limit.reset(token)


def check_body_size(min_body_size: int) -> None:
    """Raise `LimitError` if a body of `min_body_size` bytes exceeds the size limit.

    The limit is never below `MAX_BYTES`, so a loop may skip the call up to `MAX_BODY_BYTES`.
    """
    size, limit = min_body_size + len(HEADER), get_size_limit()
    if size > limit:
        raise LimitError(f"the encoding has at least {size:,} bytes; the limit is {limit:,}")


def check_body_limits(body: bytes) -> None:
    """Raise `LimitError` if the decoder would reject `body` for its size or depth."""
    if len(body) > MAX_BODY_BYTES:
        check_body_size(len(body))
    if len(body.translate(None, _NON_CONTAINER_BYTES)) <= MAX_DEPTH:
        return
    try:
        level = [[msgpack.unpackb(body, object_hook=lambda entries: list(entries.values()))]]
    except msgpack.StackError:
        raise LimitError(DEPTH_MESSAGE) from None
    for _ in range(MAX_DEPTH + 1):
        level = [item for container in level for item in container if type(item) is list]
    if level:
        raise LimitError(DEPTH_MESSAGE)


def encode_within_limits(encode: Encoder, value: object) -> Encoded:
    """Return `encode(value)` for a top-level value, after checking both limits."""
    try:
        encoded = encode(value)
    except RecursionError:
        raise LimitError(DEPTH_MESSAGE) from None
    check_body_limits(encoded[1])
    return encoded


def check_message_size(size: int) -> None:
    """Raise `DecodeError` if a message of `size` bytes exceeds the size limit."""
    if size > (limit := get_size_limit()):
        raise DecodeError(f"the message has {size:,} bytes; the limit is {limit:,}")


def prevalidate_message(data: bytes) -> bool:
    """Check the limits of the message `data` at C speed, and raise `DecodeError` past them.

    Return whether `data` is well-formed MessagePack, and so safe to pass to `msgpack.unpackb`.
    """
    check_message_size(len(data))
    body = data[len(HEADER) :]
    unpacker = msgpack.Unpacker(max_buffer_size=get_size_limit())
    unpacker.feed(body)
    try:
        unpacker.skip()
        check_body_limits(body)
    except (LimitError, msgpack.StackError):
        raise DecodeError(DEPTH_MESSAGE) from None
    except (ValueError, msgpack.UnpackException):
        return False
    return True


class _Memo:
    """The results of the encoders within one outermost call, by encoder and object identity."""

    __slots__ = ("entries", "had_hit", "is_enabled", "ran_user_code")

    def __init__(self, *, is_enabled: bool) -> None:
        # An entry holds its object so that the id stays unique. None marks a call in progress.
        self.entries: dict[tuple[Encoder, int], tuple[object, Encoded | None]] = {}
        self.is_enabled = is_enabled
        self.had_hit = self.ran_user_code = False


class _ThreadState(_local):
    memo: _Memo | None = None


_thread_state = _ThreadState()


def memoize_encoder(encode: Encoder, *, runs_user_code: bool = False) -> Encoder:
    """Wrap `encode` so that it detects cycles, and runs once per object in an outermost call."""

    def encode_once(value: object) -> Encoded:
        memo = _thread_state.memo
        if memo is None:
            return _encode_outermost(encode_once, value)
        entries, key = memo.entries, (encode, id(value))
        if key in entries:
            encoded = entries[key][1]
            if encoded is None:
                raise LimitError(f"{DEPTH_MESSAGE}, because it contains itself")
            memo.had_hit = True
            return encoded
        memo.ran_user_code |= runs_user_code
        entries[key] = value, None
        try:
            encoded = encode(value)
        finally:
            del entries[key]
        if memo.is_enabled:
            entries[key] = value, encoded
        return encoded

    return encode_once


def _encode_outermost(encode: Encoder, value: object) -> Encoded:
    try:
        memo = _thread_state.memo = _Memo(is_enabled=True)
        encoded = encode(value)
        if memo.had_hit and memo.ran_user_code:
            # A registered serializer may mutate an object between two uses of it, so a memoized
            # body could be stale. The first pass then serves only to check the size.
            _thread_state.memo = _Memo(is_enabled=False)
            encoded = encode(value)
        return encoded
    finally:
        _thread_state.memo = None
