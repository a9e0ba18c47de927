"""The constants and MessagePack building blocks of the wire format. See docs/format.md.

A *message* is `HEADER` followed by a *body*, which is the encoding of one value.
"""

from collections.abc import Callable, Sequence

import msgpack

FORMAT_VERSION = 1
MAX_BYTES = 4 * 2**20
MAX_DEPTH = 64

HEADER = bytes([0x92, FORMAT_VERSION])
MAX_BODY_BYTES = MAX_BYTES - len(HEADER)
NAME_KEY, ITEMS_KEY, MEMBER_KEY = "@", "*", "="
MAP_NAME, SET_NAME, ORDERED_MAP_NAME = "map", "set", "collections:OrderedDict"
CANONICAL_NAN = bytes.fromhex("cb7ff8000000000000")

# The first byte of a MessagePack map or array.
MAP_MARKERS = frozenset({*range(0x80, 0x90), 0xDE, 0xDF})
ARRAY_MARKERS = frozenset({*range(0x90, 0xA0), 0xDC, 0xDD})

Encoded = tuple[object, bytes]
"""A value in its immutable normal form, and its body."""

Encoder = Callable[[object], Encoded]
"""A function that validates, normalizes and encodes one value."""

# Threads can share the C packer, because it runs no Python code on built-in values.
pack_builtin: Callable[[object], bytes] = (
    msgpack.packb if msgpack.Packer.__module__.endswith("fallback") else msgpack.Packer().pack
)

FIXARRAY_HEADERS = [bytes([0x90 + count]) for count in range(16)]


def pack_array(bodies: Sequence[bytes]) -> bytes:
    """Return the array whose items are the already encoded `bodies`."""
    count = len(bodies)
    header = FIXARRAY_HEADERS[count] if count < 16 else msgpack.Packer().pack_array_header(count)
    return header + b"".join(bodies)


def pack_named_prefix(name: str, entry_count: int) -> bytes:
    """Return the start of a value called `name`. `entry_count` map entries must follow it."""
    header: bytes = msgpack.Packer().pack_map_header(entry_count + 1)
    return header + pack_builtin(NAME_KEY) + pack_builtin(name)


def pack_items_prefix(name: str) -> bytes:
    """Return the start of a map, set or registered class called `name`. An array must follow it."""
    return pack_named_prefix(name, 1) + pack_builtin(ITEMS_KEY)


def pack_tagged_member(enum_name: str, member_name: str) -> bytes:
    """Return the encoding of an enum member that includes the name of its enum."""
    return pack_builtin({NAME_KEY: enum_name, MEMBER_KEY: member_name})
