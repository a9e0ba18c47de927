"""Decides when two loaders are equivalent, so that `KernelCache.load` can share their result.

Callers often create a new lambda for each call, so object identity alone would never hit. Two
functions are equivalent if they have the same code, and equal defaults, closure values and
referenced globals. A mutation inside a referenced object is not detected.
"""

from collections.abc import Hashable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType

_EMPTY_CELL = object()


class _ByIdentity:
    """Makes an unhashable object hashable. Holding the object keeps its `id` from being reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def compute_identity(value: object, enclosing: tuple[object, ...] = ()) -> Hashable:
    """Return a hashable snapshot of `value`, which is a loader or something that it refers to.

    `enclosing` holds the functions being visited, because a closure can refer to itself.
    """
    if isinstance(value, FunctionType):
        if value in enclosing:
            return "recursion", enclosing.index(value)
        return _compute_function_identity(value, (*enclosing, value))
    if type(value) is partial:
        bound = value.func, value.args, tuple(value.keywords.items())
        return partial, compute_identity(bound, enclosing)
    if isinstance(value, tuple):
        return type(value), *(compute_identity(item, enclosing) for item in value)
    if isinstance(value, float):
        return "float", value.hex()  # 0.0 == -0.0, and NaN != NaN
    try:
        hash(value)
    except (TypeError, ValueError):  # a writable memoryview raises ValueError
        return _ByIdentity(value)
    return type(value), value  # 1 == 1.0 == True


def _compute_function_identity(function: FunctionType, enclosing: tuple[object, ...]) -> Hashable:
    namespace = function.__globals__
    # A lambda in a module-level loop reads the loop variable as a global, not from its closure.
    global_values = tuple(namespace.get(name) for name in _iterate_names(function.__code__))
    referenced_values = (
        function.__defaults__,
        tuple((function.__kwdefaults__ or {}).items()),
        tuple(map(_read_cell, function.__closure__ or ())),
        # Global functions compare by identity, or the traversal could cover a whole library.
        tuple(_ByIdentity(x) if isinstance(x, FunctionType) else x for x in global_values),
    )
    return function.__code__, _ByIdentity(namespace), compute_identity(referenced_values, enclosing)


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names used by `code` and the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _read_cell(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY_CELL
