"""Guards the structure of a call's arguments: its containers, and the constants in them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from .symbolic import specialize_value
from .tracer import ObjectRef, Tracer

type Path = tuple[int | str, ...]  # an argument's position, then a key in each nested container


def get_by_path(arguments: Sequence[object], path: Path) -> object:
    """Return the object at `path` in `arguments`."""
    value: object = arguments
    for key in path:
        value = value[key]  # type: ignore[index]
    return value


def guard_arguments(
    tracer: Tracer, arguments: Sequence[ObjectRef], paths: Collection[Path]
) -> dict[Path, ObjectRef]:
    """Return the objects at `paths`, unguarded, and guard that all else in `arguments` stays."""
    prefixes = {path[:length] for path in paths for length in range(len(path))}
    variables: dict[Path, ObjectRef] = {}

    def guard_value(reference: ObjectRef, path: Path) -> None:
        value = tracer.get_example(reference)
        if path in paths:
            variables[path] = reference
        elif path in prefixes or not _is_hashable(value):
            if not isinstance(value, (dict, list, tuple)):
                raise TypeError(f"unhashable type: {type(value).__name__!r}")
            tracer.guard_class(reference)
            specialize_value(tracer.query_length(reference))
            for key in value if isinstance(value, dict) else range(len(value)):
                guard_value(tracer.query_item(reference, key), (*path, key))
        else:
            tracer.guard_object(reference)

    for index, reference in enumerate(arguments):
        guard_value(reference, (index,))
    return variables


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
