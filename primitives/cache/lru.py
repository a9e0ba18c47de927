"""An LRU cache without a lock, which a fork could copy while it is held."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress


class LruCache[K: Hashable, T]:
    """Holds the `capacity` most recently used values. Each step is one atomic dict operation."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[K, T] = OrderedDict()

    def get_value(self, key: K) -> T | None:
        """Return the value of `key` and mark it as most recently used, or return None."""
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            return None

    def put_value(self, key: K, value: T) -> None:
        """Store `value` under `key`, and evict the least recently used items beyond capacity."""
        self._values[key] = value
        with suppress(KeyError):
            self._values.move_to_end(key)
            while len(self._values) > self._capacity:
                self._values.popitem(last=False)

    def discard_key(self, key: K) -> None:
        """Remove `key` if it is present."""
        self._values.pop(key, None)

    def list_items(self) -> list[tuple[K, T]]:
        """Return a snapshot of the (key, value) pairs."""
        return list(self._values.copy().items())

    def clear_items(self) -> None:
        """Remove every item."""
        self._values.clear()
