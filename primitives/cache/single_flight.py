"""Single-flight: concurrent calls with the same key share one execution and its result.

Registration is one atomic dict operation, so there is no global lock that a fork could copy while
it is held.
"""

import os
import threading
from collections.abc import Callable, Hashable


class _Flight[T]:
    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        # Held in a `with` statement, whose release Ctrl-C cannot skip, as it could an `Event.set`.
        self.running_lock = threading.Lock()
        self.result: T | None = None
        self.error: Exception | None = None


class SingleFlight[T]:
    """Runs a function in the first thread that requests a key, while the other threads wait."""

    def __init__(self) -> None:
        self._flights: dict[tuple[int, Hashable], _Flight[T]] = {}

    def run_once(self, key: Hashable, function: Callable[[], T]) -> tuple[T, bool]:
        """Return the result of `function` for `key`, and whether this thread executed it."""
        # A forked child must not wait for a thread that exists only in its parent.
        flight_key = os.getpid(), key
        own_flight: _Flight[T] = _Flight()
        with own_flight.running_lock:
            try:
                while (
                    flight := self._flights.setdefault(flight_key, own_flight)
                ) is not own_flight:
                    if flight.thread_id == own_flight.thread_id and flight.running_lock.locked():
                        raise RecursionError("a build requested the key it is building")
                    with flight.running_lock:
                        self._remove_flight(flight_key, flight)  # Ctrl-C may have skipped it
                    if flight.error is not None:
                        raise flight.error
                    if flight.result is not None:
                        return flight.result, False
                    # The owner was interrupted, which is not a failure of `function`: retry.
                own_flight.result = function()
                return own_flight.result, True
            except Exception as error:
                own_flight.error = error
                raise
            finally:
                self._remove_flight(flight_key, own_flight)

    def _remove_flight(self, flight_key: tuple[int, Hashable], flight: _Flight[T]) -> None:
        if self._flights.get(flight_key) is flight:
            self._flights.pop(flight_key, None)
