"""Formats key trees, the class-free keys of `primkey.serial.describe`, as text and JSON."""

import math
from collections.abc import Callable, Iterator, Mapping

from primkey.serial import MISSING, RawRecord

_MAX_DIFFERENCE_CHARS = 1000


def list_children(tree: object) -> list[tuple[str, object]]:
    """Return the children of a record, map, tuple or set, each with its name, key or index."""
    if isinstance(tree, RawRecord):
        return list(tree.fields.items())
    if isinstance(tree, Mapping):
        return [
            (key if isinstance(key, str) else format_inline(key), child)
            for key, child in tree.items()
        ]
    if isinstance(tree, tuple | frozenset):
        items = tree if isinstance(tree, tuple) else sorted(tree, key=format_inline)
        return [(f"[{index}]", item) for index, item in enumerate(items)]
    return []


def iterate_leaves(tree: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Yield each leaf of `tree` with its path, such as "kernels[0].cubin"."""
    if not (children := list_children(tree)):
        yield path, tree
    for name, child in children:
        yield from iterate_leaves(
            child, f"{path}.{name}" if path and name[:1] != "[" else path + name
        )


def replace_bytes(tree: object, replace: Callable[[bytes], object]) -> object:
    """Return `tree` with `replace(leaf)` in place of each value that is bytes."""
    if isinstance(tree, RawRecord):
        fields = {name: replace_bytes(child, replace) for name, child in tree.fields.items()}
        return RawRecord(tree.name, fields)
    if isinstance(tree, Mapping):
        return {key: replace_bytes(child, replace) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(replace_bytes(child, replace) for child in tree)
    return replace(tree) if isinstance(tree, bytes) else tree


def count_leaves(tree: object) -> int:
    """Return the number of leaves in `tree`, at least 1."""
    return sum(count_leaves(child) for _, child in list_children(tree)) or 1


def has_same_type(left: object, right: object) -> bool:
    """Return whether `left` and `right` have the same record name or Python type."""
    if isinstance(left, RawRecord) and isinstance(right, RawRecord):
        return left.name == right.name
    return type(left) is type(right)


def format_inline(tree: object, max_chars: int = 200) -> str:
    """Format `tree` on one line, truncated to `max_chars`."""
    return truncate_text(tree.hex() if isinstance(tree, bytes) and tree else repr(tree), max_chars)


def truncate_text(text: str, max_chars: int) -> str:
    """Return `text`, cut to `max_chars` with an ellipsis if it is longer."""
    return text if len(text) <= max_chars else text[: max_chars - 3] + "..."


def format_difference(left: object, right: object) -> tuple[str, str]:
    """Format `left` and `right` on one line each, eliding the common items of long sequences."""
    if isinstance(left, tuple | frozenset) and isinstance(right, tuple | frozenset):
        left_items, right_items = (
            [repr(item) for _, item in list_children(side)] for side in (left, right)
        )
        if (
            (shared := set(left_items) & set(right_items))
            and set(left_items) != set(right_items)
            and len(", ".join(left_items + right_items)) > 80
        ):
            left_text, right_text = (
                ", ".join(
                    [f"{len(shared)} in common", *(item for item in side if item not in shared)]
                )
                for side in (left_items, right_items)
            )
            return f"({left_text})", f"({right_text})"
    return format_inline(left, _MAX_DIFFERENCE_CHARS), format_inline(right, _MAX_DIFFERENCE_CHARS)


def to_json(tree: object) -> object:
    """Convert `tree` to strict JSON. "@" holds a record's name; bytes, NaN and inf become text."""
    if isinstance(tree, RawRecord):
        return {"@": tree.name} | {name: to_json(child) for name, child in list_children(tree)}
    if isinstance(tree, Mapping):
        if all(isinstance(key, str) for key in tree):
            return {key: to_json(child) for key, child in tree.items()}
        return [[to_json(key), to_json(child)] for key, child in tree.items()]
    if isinstance(tree, tuple | frozenset):
        return [to_json(child) for _, child in list_children(tree)]
    if isinstance(tree, bytes):
        return tree.hex()
    if tree is MISSING or (isinstance(tree, float) and not math.isfinite(tree)):
        return repr(tree)
    return tree
