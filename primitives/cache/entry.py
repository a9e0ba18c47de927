"""The entry format: a serialized key, its payload and a checksum. See docs/cache.md."""

import struct
from typing import NamedTuple

import xxhash

from .errors import DamagedEntryError, NewerFormatError

MAGIC = b"PKENTRY\n"
BYTES_VERSION = 1
VALUE_VERSION = 2  # the same layout, with a serialized value as the payload
MAX_ENTRY_BYTES = 1 << 30
MAX_TEXT_BYTES = 255

# Every version starts with the magic, a checksum of all that follows it, and the version number.
# So a reader can tell a later format from a flipped bit.
_BODY_OFFSET = len(MAGIC) + 16
_FIELDS = struct.Struct("<BBBBIIQ")  # version, keep, four lengths, build time
_LABEL_OFFSET = _BODY_OFFSET + _FIELDS.size
MAX_HEADER_BYTES = _LABEL_OFFSET + 2 * MAX_TEXT_BYTES


class Header(NamedTuple):
    """The metadata of an entry.

    `keep` pins the entry, so that it is never evicted. With `is_value`, the payload is a serialized
    value instead of plain bytes.
    """

    label: str
    target: str
    build_us: int
    keep: bool
    is_value: bool = False


class Entry(NamedTuple):
    """A serialized key, the payload that was built for it, and their metadata."""

    key: bytes
    payload: bytes
    header: Header


def compute_digest(key: bytes) -> str:
    """Return the `primkey.serial.digest` of the serialized `key` in hex, which names its entry."""
    return xxhash.xxh3_128_hexdigest(key)


def encode_entry(entry: Entry) -> bytes:
    """Return the file contents for `entry`."""
    key, payload, header = entry
    label, target = (
        text.encode(errors="replace")[:MAX_TEXT_BYTES] for text in (header.label, header.target)
    )
    lengths = len(label), len(target), len(key), len(payload)
    if _LABEL_OFFSET + sum(lengths) > MAX_ENTRY_BYTES:
        raise OverflowError(
            f"payload of {len(payload)} bytes exceeds the entry limit of {MAX_ENTRY_BYTES} bytes"
        )
    version = VALUE_VERSION if header.is_value else BYTES_VERSION
    fields = _FIELDS.pack(version, header.keep, *lengths, header.build_us)
    body = b"".join((fields, label, target, key, payload))
    return MAGIC + xxhash.xxh3_128_digest(body) + body


def decode_entry(data: bytes) -> Entry:
    """Verify the checksum of the file contents `data`, and parse them."""
    _check_prefix(data)
    if xxhash.xxh3_128_digest(memoryview(data)[_BODY_OFFSET:]) != data[len(MAGIC) : _BODY_OFFSET]:
        if data[_BODY_OFFSET] in (BYTES_VERSION, VALUE_VERSION):
            _parse_header(data, len(data))  # raises a more specific error for a truncated entry
        raise DamagedEntryError("fails its checksum")
    header, key_offset, payload_offset = _parse_header(data, len(data))
    return Entry(data[key_offset:payload_offset], data[payload_offset:], header)


def decode_header(prefix: bytes, size_bytes: int) -> Header:
    """Parse the header from `prefix`, the start of an entry of `size_bytes`. Skip the checksum."""
    _check_prefix(prefix)
    header, _, _ = _parse_header(prefix, size_bytes)
    return header


def _check_prefix(data: bytes) -> None:
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise DamagedEntryError("does not start with the entry magic number")
    if len(data) < _LABEL_OFFSET:
        raise DamagedEntryError("is truncated")


def _parse_header(data: bytes, size_bytes: int) -> tuple[Header, int, int]:
    """Return the header, key offset and payload offset of an entry of `size_bytes`."""
    version, keep, label_bytes, target_bytes, key_bytes, payload_bytes, build_us = (
        _FIELDS.unpack_from(data, _BODY_OFFSET)
    )
    if version not in (BYTES_VERSION, VALUE_VERSION):
        raise NewerFormatError(
            f"has format {version}, and this release reads up to format {VALUE_VERSION}"
        )
    target_offset = _LABEL_OFFSET + label_bytes
    key_offset = target_offset + target_bytes
    payload_offset = key_offset + key_bytes
    if payload_offset + payload_bytes > size_bytes:
        raise DamagedEntryError("is truncated")
    if payload_offset + payload_bytes < size_bytes:
        raise DamagedEntryError("has trailing bytes")
    label = data[_LABEL_OFFSET:target_offset].decode(errors="ignore")
    target = data[target_offset:key_offset].decode(errors="ignore")
    header = Header(label, target, build_us, bool(keep), version == VALUE_VERSION)
    return header, key_offset, payload_offset
