"""Construction of values from the maps that the MessagePack reader returns."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from .frozen import COLLECTION_CLASSES
from .registry import CLASS_BY_NAME, SCHEMAS
from .scalars import UnresolvedMember, find_member
from .untyped import construct_unregistered
from .wire import ITEMS_KEY, MEMBER_KEY, NAME_KEY

ITEM_DECODERS: dict[type, Callable[[tuple[object, ...]], object]] = {}
"""For each class with a deserializer, the function that builds an instance from its items."""


def construct_named_value(entries: dict[str, Any]) -> object:
    """Return the value of the MessagePack map `entries`, whose own values are already built."""
    name = entries.pop(NAME_KEY)
    cls = CLASS_BY_NAME.get(name)
    if cls in SCHEMAS:
        return cls(**entries)
    if name in COLLECTION_CLASSES:
        return COLLECTION_CLASSES[name](entries[ITEMS_KEY])
    if MEMBER_KEY in entries:
        if cls is not None and issubclass(cls, Enum):
            return find_member(cls, entries[MEMBER_KEY])
        return UnresolvedMember((name, entries[MEMBER_KEY]))
    if cls is None:
        return construct_unregistered(name, entries)
    if cls not in ITEM_DECODERS:
        raise LookupError(f"no deserializer for {name!r}; add one with @deserialize.register")
    if ITEMS_KEY not in entries:
        raise LookupError(f"{name!r} must have one array of items")
    return ITEM_DECODERS[cls](entries[ITEMS_KEY])
