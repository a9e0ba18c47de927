"""Converts between a cached value and an entry's payload. Bytes are stored as they are."""

from contextlib import AbstractContextManager

from primkey import serial

from .entry import MAX_ENTRY_BYTES, Entry
from .errors import LoadError


def allow_large_values() -> AbstractContextManager[None]:
    """Raise the size limit of `primkey.serial`, which suits keys, to that of an entry."""
    return serial.extend_size_limit(MAX_ENTRY_BYTES)


def encode_value(value: object, label: str) -> tuple[bytes, bool]:
    """Return the payload for `value`, and whether it is serialized. `label` names its key."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), False
    try:
        with allow_large_values():
            return serial.serialize(value), True
    except TypeError as error:
        raise TypeError(f"the value of {label} must be bytes or serializable: {error}") from None


def decode_value(entry: Entry) -> object:
    """Return the value of `entry`. Raise `LoadError` if a class in it is changed or not loaded."""
    if not entry.header.is_value:
        return entry.payload
    try:
        with allow_large_values():
            return serial.deserialize(object, entry.payload)
    except serial.DecodeError as error:
        raise LoadError(f"cannot read the value of {entry.header.label}: {error}") from error


def describe_payload(payload: bytes) -> object:
    """Decode the serialized value `payload` without its classes."""
    with allow_large_values():
        return serial.describe(payload)
