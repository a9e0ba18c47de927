"""Inspection of serialized bytes without the classes that wrote them."""

from typing import Any, NamedTuple

from . import wire
from .frozen import COLLECTION_CLASSES
from .parser import Node, parse_message, read_message_bytes


class RawRecord:
    """A record decoded without its class. A registered class has the one field "items"."""

    __slots__ = ("fields", "name")

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.name = name
        self.fields = fields

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.fields.items())
        return f"{self.name}({arguments})"

    def __eq__(self, other: object) -> bool:
        # Unlike ==, repr distinguishes 1 from True and 0.0 from -0.0, and equates NaNs.
        return isinstance(other, RawRecord) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


class Annotation(NamedTuple):
    """A range of bytes, with its field path and meaning."""

    offset: int
    raw: bytes
    path: str
    meaning: str


def describe(data: bytes) -> Any:
    """Return the value in `data` as a tree of `RawRecord`s, tuples, maps, sets and scalars.

    Enum members appear as their names. No class is needed, and no constructor runs.
    """
    return _convert_node(parse_message(read_message_bytes(data)))


def _convert_node(node: Node) -> object:
    if node.children is None:
        return node.value
    if not node.is_map:
        return tuple(map(_convert_node, node.children))
    fields: dict[str, Any] = {
        key: _convert_node(child) for key, child in node.get_entries().items()
    }
    name = fields.pop(wire.NAME_KEY)
    if wire.MEMBER_KEY in fields:
        return fields[wire.MEMBER_KEY]
    if wire.ITEMS_KEY not in fields:
        return RawRecord(name, fields)
    items = fields[wire.ITEMS_KEY]
    if name in COLLECTION_CLASSES:
        collection = COLLECTION_CLASSES[name](items)
        if len(collection) == len(items):  # members of two enums may share a name
            return collection
    return RawRecord(name, {"items": items})


def annotate(data: bytes) -> list[Annotation]:
    """Return rows of (offset, raw bytes, field path, meaning) that cover `data`, in order."""
    data = read_message_bytes(data)
    rows = [Annotation(0, wire.HEADER, "", f"format version {wire.FORMAT_VERSION}")]

    def append_rows(node: Node, start: int) -> None:
        """Append the rows of `node`. `start` is the offset of its key, if it has one."""
        children = node.children or []
        if node.children is None:
            end, meaning = node.end, repr(node.value)
        elif not node.is_map:
            end = children[0].start if children else node.end
            meaning = f"array of {len(children)}"
        else:
            end, meaning = children[1].end, repr(children[1].value)[1:-1]
        rows.append(Annotation(start, data[start:end], node.path.removeprefix("."), meaning))
        if node.is_map:
            for key, value in zip(children[2::2], children[3::2], strict=True):
                append_rows(value, key.start)
        else:
            for item in children:
                append_rows(item, item.start)

    append_rows(parse_message(data), len(wire.HEADER))
    return rows
