"""Keeps sizes free: each variable size of a recorded call is a distinct small prime.

Every shape in the recording then factorizes into a product of those sizes. A size that the code
uses in any other way is *static*: the call is recorded again at its real value, which is guarded.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count, permutations
from math import gcd
from typing import Any

from torch import Tensor

from .guards import SizeVariable

type Dims = tuple[int | SizeVariable, ...]


class StaticSizeError(BaseException):
    """The code depends on the value of `variables`. Its own handlers must not catch this."""

    def __init__(self, variables: Collection[SizeVariable]) -> None:
        self.variables = frozenset(variables)


class ArgumentSizes:
    """The sizes of a call's tensor arguments, as variables. Axes that may broadcast share one.

    Attributes:
        dims: The shape of each tensor.
        values: The real value of each variable.
        sums: The two terms of each variable that is a sum, as the length of a concatenation is.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.values: dict[SizeVariable, int] = {}
        largest = max(tensors, key=Tensor.numel, default=None)
        self._main_dims: Dims = () if largest is None else self._assign_variables(largest.shape, [])
        known = [self._main_dims]
        self.dims: list[Dims] = []
        for tensor in tensors:
            is_main = tensor is largest
            known.append(known[0] if is_main else self._assign_variables(tensor.shape, known))
            self.dims.append(known[-1])
        self.sums = self._find_sums()

    def _find_sums(self) -> dict[SizeVariable, tuple[SizeVariable, SizeVariable]]:
        for total, first, second in permutations(self.values, 3):
            is_sum = self.values[total] == self.values[first] + self.values[second]
            if is_sum and total not in self._main_dims:
                return {total: (first, second)}
        return {}

    def _assign_variables(self, shape: Sequence[int], known: Sequence[Dims]) -> Dims:
        dims: list[int | SizeVariable] = []
        for axis, size in enumerate(shape):
            offset = axis - len(shape)
            candidates = [
                variable
                for other in known
                for variable in (*other[offset:][:1], *other[axis : axis + 1], *other)
                if isinstance(variable, SizeVariable)
                and self.values[variable] == size
                and variable not in dims
            ]
            if size <= 1 or (known and offset == -1 and not candidates):
                dims.append(size)  # a last axis that only this tensor has is a width
            else:
                dims.append(variable := (*candidates, SizeVariable(len(self.values)))[0])
                self.values[variable] = size
        return tuple(dims)

    def iterate_static_sets(self) -> Iterator[frozenset[SizeVariable]]:
        """Yield guesses of the variables that are widths or channel counts, and finally all."""
        dims = self._main_dims
        guesses = (), dims[-1:], dims[1:2], dims[-2:], dims[1:2] + dims[-1:], dims[:1], dims[1:]
        all_but_batch = [variable for variable in self.values if variable not in dims[:1]]
        for guess in (*guesses, all_but_batch, tuple(self.values)):
            yield frozenset(each for each in guess if isinstance(each, SizeVariable))

    def choose_primes(self, static: Collection[SizeVariable], skip: int) -> dict[SizeVariable, int]:
        """Return a prime for each free variable that divides no other size, but skip `skip`."""
        constants = [self.values[variable] for variable in static]
        constants += [size for dims in self.dims for size in dims if isinstance(size, int) and size]
        primes = (
            number
            for number in count(3, 2)
            if all(number % divisor for divisor in range(3, number))
            and all(constant % number for constant in constants)
        )
        for _ in range(skip):
            next(primes)
        free_variables = [each for each in self.values if each not in (*static, *self.sums)]
        sizes = {variable: next(primes) for variable in free_variables}
        for total, (first, second) in self.sums.items():
            # The sum factorizes like a prime once it shares no odd factor with another size.
            while total not in static and not (
                (half := (sizes[first] + sizes[second]) // 2) % 2
                and all(gcd(half, size) == 1 for size in (*constants, *sizes.values()))
            ):
                sizes[second] = next(primes)
            sizes |= {} if total in static else {total: sizes[first] + sizes[second]}
        return sizes

    def close_static_set(self, static: frozenset[SizeVariable]) -> frozenset[SizeVariable]:
        """Return `static`, with all sizes of a sum if it has one of them."""
        groups = [{total, *terms} for total, terms in self.sums.items()]
        return static.union(*[group for group in groups if not static.isdisjoint(group)])


def factorize_size(size: int, primes: dict[SizeVariable, int]) -> tuple[int, list[SizeVariable]]:
    """Return the constant and the variables whose product is `size`."""
    variables = []
    for variable, prime in primes.items():
        while size > 0 and size % prime == 0:
            size //= prime
            variables.append(variable)
    return size, variables


def require_constant(size: int, primes: dict[SizeVariable, int]) -> None:
    """Raise `StaticSizeError` if `size` depends on a variable."""
    if variables := factorize_size(int.__int__(size), primes)[1]:
        raise StaticSizeError(variables)


class TrackedSize(int):
    """A size that depends on a variable. Only products and exact quotients leave that free."""

    primes: dict[SizeVariable, int]

    def __mul__(self, other: Any) -> Any:
        return (
            track_size(int.__mul__(self, other), self.primes)
            if _is_int(other)
            else self._pin_size()
        )

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        is_exact = _is_int(other) and int.__mod__(self, other) == 0
        return (
            track_size(int.__floordiv__(self, other), self.primes) if is_exact else self._pin_size()
        )

    def _pin_size(self, *_: object) -> Any:
        require_constant(self, self.primes)

    def _compare_size(self, other: object, compare: Callable[[int, Any], bool]) -> bool:
        """Compare with a value for which the result is the same at every size above 1."""
        if isinstance(other, int | float) and not (
            int.__eq__(self, other) if type(other) is TrackedSize else other < 2
        ):
            self._pin_size()
        return compare(self, other)


def _is_int(value: object) -> bool:
    return type(value) in (int, TrackedSize)


def _define_comparison(name: str) -> None:
    compare = getattr(int, name)
    setattr(TrackedSize, name, lambda self, other: self._compare_size(other, compare))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define_comparison(f"__{_name}__")
for _name in ("add", "sub", "truediv", "mod", "divmod", "pow", "and", "lshift", "rshift"):
    setattr(TrackedSize, f"__{_name}__", TrackedSize._pin_size)
    setattr(TrackedSize, f"__r{_name}__", TrackedSize._pin_size)
for _name in ("rfloordiv", "float", "int", "neg", "hash"):
    setattr(TrackedSize, f"__{_name}__", TrackedSize._pin_size)


def track_size(size: int, primes: dict[SizeVariable, int]) -> int:
    """Return `size`, as a `TrackedSize` if it depends on one of the variables in `primes`."""
    if not factorize_size(size, primes)[1]:
        return size
    tracked = TrackedSize(size)
    tracked.primes = primes
    return tracked
