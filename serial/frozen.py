"""The immutable mappings that records store instead of dicts."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Never, NoReturn, Self, cast

from . import wire
from .errors import describe_type


class FrozenMap[K, V](dict[K, V]):
    """An immutable, hashable dict."""

    __slots__ = ()

    def _reject_mutation(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{describe_type(type(self))} cannot be changed; copy it with dict() first")

    __setitem__ = __delitem__ = __ior__ = _reject_mutation
    clear = pop = popitem = setdefault = update = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[type, tuple[dict[K, V]]]:
        return FrozenMap, (dict(self),)


class OrderedMap[K, V](OrderedDict[K, V]):
    """An immutable, hashable `OrderedDict`. Its order is part of its bytes and of its equality."""

    __slots__ = ()

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = (), /, **named: V) -> None:
        for key, value in (dict(items) | named).items():
            super().__setitem__(cast(K, key), value)

    __setitem__ = __delitem__ = __ior__ = FrozenMap._reject_mutation
    clear = move_to_end = pop = popitem = setdefault = update = FrozenMap._reject_mutation

    def copy(self) -> Self:
        """Return this map, since it cannot change."""
        return self

    def __or__(self, other: Mapping[K, V]) -> "OrderedMap[K, V]":  # type: ignore[override]
        return OrderedMap({**self, **other})

    def __ror__(self, other: Mapping[K, V]) -> "OrderedMap[K, V]":  # type: ignore[override]
        return OrderedMap({**other, **self})

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))  # it equals a FrozenMap of the same items

    def __reduce__(self) -> tuple[type, tuple[dict[K, V]]]:
        return OrderedMap, (dict(self),)


EMPTY_MAP: FrozenMap[Never, Never] = FrozenMap()

COLLECTION_CLASSES: dict[str, Callable[[Any], Collection[object]]] = {
    wire.MAP_NAME: FrozenMap,
    wire.ORDERED_MAP_NAME: OrderedMap,
    wire.SET_NAME: frozenset,
}
"""The class of each decoded collection, by serialized name."""
