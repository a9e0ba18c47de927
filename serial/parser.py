"""A parser that records the offset and path of every value, for errors and inspection tools.

It is slow, and enforces only those rules of the format that need no registered classes.
"""

from collections.abc import Iterator
from itertools import pairwise

import msgpack

from . import wire
from .errors import DecodeError, describe_type, format_key_segment, quote_value
from .limits import (
    DEPTH_MESSAGE,
    MAX_UNCHECKED_BYTES,
    check_message_size,
    get_size_limit,
    prevalidate_message,
)

# The reserved byte, and the extension types.
_FORBIDDEN_MARKERS = frozenset({0xC1, *range(0xC7, 0xCA), *range(0xD4, 0xD9)})
_MAP_NAMES = (wire.MAP_NAME, wire.ORDERED_MAP_NAME)
_COLLECTION_NAMES = (*_MAP_NAMES, wire.SET_NAME)
_TRUNCATED_MESSAGE = "the message is truncated"


class Node:
    """One MessagePack value, at bytes `start` to `end` of its message.

    `children` is None for a scalar, and alternates keys and values for a map. `segment` is the
    part of the path that leads here from `parent`.
    """

    __slots__ = ("children", "end", "is_map", "parent", "segment", "start", "value")

    def __init__(self, parent: "Node | None", segment: str, start: int) -> None:
        self.parent = parent
        self.segment = segment
        self.start = self.end = start
        self.value: object = None
        self.is_map = False
        self.children: list[Node] | None = None

    @property
    def path(self) -> str:
        """The path from the root, such as ".ops[1].alpha"."""
        return (self.parent.path if self.parent else "") + self.segment

    def find_descendant(self, path: str) -> "Node | None":
        """Return the node at `path`, relative to this one, or None."""
        if not path:
            return self
        for child in self.get_entries().values() if self.is_map else self.children or ():
            remainder = path[len(child.segment) :]
            if path.startswith(child.segment) and (descendant := child.find_descendant(remainder)):
                return descendant
        return None

    def get_entries(self) -> dict[str, "Node"]:
        """Return the values of this map by key."""
        children = self.children or []
        pairs = zip(children[::2], children[1::2], strict=True)
        return {str(key.value): value for key, value in pairs}

    def iter_nodes(self) -> Iterator["Node"]:
        """Yield this node and its descendants, in byte order."""
        yield self
        for child in self.children or ():
            yield from child.iter_nodes()

    def make_error(self, cause: str) -> DecodeError:
        """Return a `DecodeError` with `cause`, and the path and offset of this node."""
        return DecodeError(cause, self.path.removeprefix("."), self.start)


def check_buffer_type(data: object) -> None:
    """Raise `TypeError` unless `data` is a bytes, bytearray or memoryview object."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"expected bytes to decode, got {describe_type(type(data))}")


def read_message_bytes(data: bytes | bytearray | memoryview) -> bytes:
    """Return the message `data` as bytes. Its size is checked before it is copied."""
    check_buffer_type(data)
    check_message_size(memoryview(data).nbytes)
    return bytes(data)


def parse_message(data: bytes) -> Node:
    """Return the root node of the message `data`, or raise `DecodeError`."""
    check_message_size(len(data))
    if len(data) < 2 or data[0] != wire.HEADER[0] or data[1] > 0x7F:
        raise DecodeError("these are not primkey bytes: they lack the header", offset=0)
    if data[1] != wire.FORMAT_VERSION:
        cause = f"format version {data[1]}, but this release reads {wire.FORMAT_VERSION}"
        raise DecodeError(cause, offset=1)
    if len(data) > MAX_UNCHECKED_BYTES:
        prevalidate_message(data)
    root = _Parser(data).read_node(None, "", depth=0)
    if root.end != len(data):
        cause = f"{len(data) - root.end} bytes follow the value; a Deserializer reads several"
        raise DecodeError(cause, offset=root.end)
    return root


def _format_key_node(key: Node) -> str:
    name = key.get_entries().get(wire.MEMBER_KEY, key) if key.is_map else key
    return format_key_segment(name.value) if name.children is None else "[...]"


class _Parser:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.packer = msgpack.Packer()
        self.unpacker = msgpack.Unpacker(max_buffer_size=get_size_limit())
        self.unpacker.feed(data)
        self.unpacker.read_bytes(len(wire.HEADER))

    def read_node(self, parent: Node | None, segment: str, depth: int, context: str = "") -> Node:
        """Read one value. `context` is "pairs" for the array of a map, "pair" for an entry."""
        node = Node(parent, segment, self.unpacker.tell())
        count = self._read_token(node)
        if node.children is not None:
            if depth >= wire.MAX_DEPTH:
                raise node.make_error(DEPTH_MESSAGE)
            read_children = self._read_entries if node.is_map else self._read_items
            read_children(node, node.children, count, depth + 1, context)
        node.end = self.unpacker.tell()
        return node

    def _read_token(self, node: Node) -> int:
        """Read a scalar or a container header into `node`, and return the container's length."""
        marker = self.data[node.start] if node.start < len(self.data) else 0
        if marker in _FORBIDDEN_MARKERS:
            raise node.make_error(f"the format has no MessagePack type 0x{marker:02x}")
        count = 0
        try:
            if marker in wire.MAP_MARKERS:
                node.is_map, node.children = True, []
                count = self.unpacker.read_map_header()
                canonical = self.packer.pack_map_header(count)
            elif marker in wire.ARRAY_MARKERS:
                node.children = []
                count = self.unpacker.read_array_header()
                canonical = self.packer.pack_array_header(count)
            else:
                value = node.value = self.unpacker.unpack()
                canonical = self.packer.pack(value) if value == value else wire.CANONICAL_NAN
        except UnicodeDecodeError:
            raise node.make_error("the string is not UTF-8") from None
        except (msgpack.OutOfData, ValueError):
            raise node.make_error(_TRUNCATED_MESSAGE) from None
        actual = self.data[node.start : self.unpacker.tell()]
        if actual != canonical:
            raise node.make_error(
                f"not canonical: expected {canonical[:9].hex()}, got {actual[:9].hex()}"
            )
        if count > len(self.data) - node.start:
            raise node.make_error(_TRUNCATED_MESSAGE)
        return count

    def _read_items(
        self, node: Node, items: list[Node], count: int, depth: int, context: str
    ) -> None:
        for index in range(count):
            if context == "pair":
                segment = _format_key_node(items[0]) if index else ""
            else:
                segment = "" if context == "pairs" else f"[{index}]"
            items.append(self.read_node(node, segment, depth, "pair" if context == "pairs" else ""))

    def _read_entries(
        self, node: Node, children: list[Node], count: int, depth: int, context: str
    ) -> None:
        seen_keys: set[str] = set()
        for index in range(count):
            key = self.read_node(node, "", depth)
            if type(key.value) is not str or (key.value == wire.NAME_KEY) != (index == 0):
                raise key.make_error(
                    f"map keys must be strings, and only the first is {wire.NAME_KEY!r}"
                )
            if key.value in seen_keys:
                raise key.make_error(f"the field {quote_value(key.value)} appears twice")
            seen_keys.add(key.value)
            if key.value not in (wire.NAME_KEY, wire.ITEMS_KEY, wire.MEMBER_KEY):
                key.segment = "." + format_key_segment(key.value)[1:-1]
            is_map_items = key.value == wire.ITEMS_KEY and children[1].value in _MAP_NAMES
            children += [
                key,
                self.read_node(node, key.segment, depth, "pairs" if is_map_items else ""),
            ]
        self._check_named_value(node)

    def _check_named_value(self, node: Node) -> None:
        entries = node.get_entries()
        name = entries.pop(wire.NAME_KEY, node).value
        if type(name) is not str:
            raise node.make_error(f"a map must start with {wire.NAME_KEY!r} and a name")
        if wire.MEMBER_KEY in entries and name not in _COLLECTION_NAMES:
            if len(entries) != 1 or type(entries[wire.MEMBER_KEY].value) is not str:
                raise node.make_error("an enum member must be one string")
        elif wire.ITEMS_KEY in entries or name in _COLLECTION_NAMES:
            items = entries.get(wire.ITEMS_KEY, node)
            if len(entries) != 1 or items.is_map or items.children is None:
                raise node.make_error(f"{quote_value(name)} must have one array of items")
            if name == wire.MAP_NAME:
                self._check_sorted([self._get_pair_key(pair) for pair in items.children])
            elif name == wire.ORDERED_MAP_NAME:
                keys = [self._get_pair_key(pair) for pair in items.children]
                self._check_sorted(sorted(keys, key=lambda key: self.data[key.start : key.end]))
            elif name == wire.SET_NAME:
                self._check_sorted(items.children)

    def _get_pair_key(self, pair: Node) -> Node:
        if pair.is_map or pair.children is None or len(pair.children) != 2:
            raise pair.make_error("a map entry must be an array of a key and a value")
        return pair.children[0]

    def _check_sorted(self, keys: list[Node]) -> None:
        for previous, current in pairwise(keys):
            left = self.data[previous.start : previous.end]
            right = self.data[current.start : current.end]
            if left >= right:
                raise current.make_error(
                    "duplicate key" if left == right else "keys are not sorted"
                )
