"""Symbolic integers, and the graph that records their arithmetic and the branches taken on them.

A `SymInt` stands in for an `int`, and is annotated as one, so traced functions also run on plain
integers. A branch on one adds a guard. A use that needs its exact value, such as `range`, `hash` or
float arithmetic, *specializes* it: the program then serves that value only.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextvars import ContextVar
from math import prod
from typing import Any, NamedTuple, cast

from .opcodes import Opcode

_MIN, _MAX = -(1 << 63), (1 << 63) - 1  # of a register
EVALUATORS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.FLOOR_DIV: operator.floordiv,
    Opcode.MOD: operator.mod,
    Opcode.SHIFT_LEFT: operator.lshift,
    Opcode.SHIFT_RIGHT: operator.rshift,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.XOR: operator.xor,
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.LESS: operator.lt,
    Opcode.LESS_EQUAL: operator.le,
    Opcode.EQUAL: operator.eq,
    Opcode.NOT_EQUAL: operator.ne,
    Opcode.BIT_LENGTH: lambda value, _: value.bit_length(),
}
# The guard of a true comparison, that of a false one, and whether the latter swaps the operands.
_GUARDS = {
    Opcode.LESS: (Opcode.GUARD_LESS, Opcode.GUARD_LESS_EQUAL, True),
    Opcode.LESS_EQUAL: (Opcode.GUARD_LESS_EQUAL, Opcode.GUARD_LESS, True),
    Opcode.EQUAL: (Opcode.GUARD_EQUAL, Opcode.GUARD_NOT_EQUAL, False),
    Opcode.NOT_EQUAL: (Opcode.GUARD_NOT_EQUAL, Opcode.GUARD_EQUAL, False),
}
_RIGHT_IDENTITIES = {
    **dict.fromkeys((Opcode.ADD, Opcode.SUB, Opcode.OR, Opcode.XOR), 0),
    **dict.fromkeys((Opcode.SHIFT_LEFT, Opcode.SHIFT_RIGHT), 0),
    **dict.fromkeys((Opcode.MUL, Opcode.FLOOR_DIV), 1),
}
_COMMUTATIVE = frozenset((Opcode.ADD, Opcode.MUL, Opcode.AND, Opcode.OR, Opcode.XOR))
_ABSORB_ZERO = frozenset((Opcode.MUL, Opcode.AND))
_DIVISIONS = frozenset((Opcode.FLOOR_DIV, Opcode.MOD))
_MONOMIAL_OPERATORS = frozenset((Opcode.MUL, *_DIVISIONS, *_GUARDS))
CURRENT_GRAPH: ContextVar[Graph] = ContextVar("primkey_graph")


class Node(NamedTuple):
    """An instruction whose `operands` are node indices, or a constant if `opcode` is None."""

    opcode: Opcode | None
    operands: tuple[int, ...] = ()
    immediates: tuple[int, ...] = ()


# A coefficient, and the nodes that it is multiplied by, each of which is at least 2.
type Monomial = tuple[int, tuple[int, ...]]


class Graph:
    """The nodes of one trace, with the values that they have in the call being traced.

    The value of a node that depends on a side effect is None, since tracing performs none.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: list[int | None] = []
        self.checks: list[int] = []  # guards, and the reads that they depend on, in order
        self._indices: dict[object, int] = {}  # of constants, operators, guards and monomials
        self._monomials: dict[int, Monomial] = {}

    def inherit_nodes(self, parent: Graph, read_node: Callable[[int], int | None]) -> None:
        """Continue `parent` in another call, where its impure nodes have `read_node(index)`."""
        self.nodes = parent.nodes.copy()
        self._indices = parent._indices.copy()
        self._monomials = parent._monomials.copy()
        values = self.values
        for index, (opcode, operands, immediates) in enumerate(self.nodes):
            if opcode is None:
                values.append(immediates[0])
            elif opcode in EVALUATORS:
                a, b = values[operands[0]], values[operands[1]]
                values.append(None if a is None or b is None else EVALUATORS[opcode](a, b))
            else:
                values.append(read_node(index))

    def add_node(self, node: Node, value: int | None) -> int:
        """Append `node`, and return its index."""
        self.nodes.append(node)
        self.values.append(value)
        return len(self.values) - 1

    def get_index(self, value: int) -> int:
        """Return the index of the node of `value`, which is symbolic or a constant."""
        if isinstance(value, SymInt):
            return value.index
        if (index := self._indices.get(value)) is None:
            index = self._indices[value] = self.add_node(Node(None, (), (int(value),)), int(value))
        return index

    def get_value(self, value: int) -> int:
        """Return what `value` is in the call being traced, without adding a guard."""
        if not isinstance(value, SymInt):
            return value
        if (actual := self.values[value.index]) is None:
            raise RuntimeError("the result of a side effect has no value while it is traced")
        return actual

    def add_guard(self, opcode: Opcode, a: int, b: int) -> None:
        """Add a guard on the nodes `a` and `b`, unless this trace or its parent has it."""
        if (node := Node(opcode, (a, b))) not in self._indices:
            self._indices[node] = index = self.add_node(node, None)
            self.checks.append(index)

    def guard_equal(self, actual: int, expected: int) -> None:
        """Guard that two values stay equal, as they are in the call being traced."""
        if actual != expected:
            raise RuntimeError(f"an array changed while it was read: {actual} is now {expected}")

    def declare_size(self, size: int) -> int:
        """Return `size` as a constant if it is 0 or 1, and else guard that it is at least 2."""
        if (actual := self.get_value(size)) < 2:
            self.add_guard(Opcode.GUARD_EQUAL, self.get_index(size), self.get_index(actual))
            return actual
        if size >= 2 and isinstance(size, SymInt):
            self._monomials[size.index] = 1, (size.index,)
        return size

    def apply_operator(self, opcode: Opcode, a: int, b: int) -> int:
        """Return `a` `opcode` `b`, of which at least one is symbolic."""
        if not isinstance(a, SymInt) and opcode in _COMMUTATIVE:
            a, b = b, a
        if not isinstance(b, SymInt):
            if _RIGHT_IDENTITIES.get(opcode) == b:
                return a
            if b == 0 and opcode in _ABSORB_ZERO:
                return 0
        if (
            opcode in _MONOMIAL_OPERATORS
            and (left := self._get_monomial(a))
            and (right := self._get_monomial(b))
            and (folded := self._fold_monomials(opcode, left, right)) is not None
        ):
            return folded
        if opcode in _DIVISIONS and not isinstance(b, SymInt) and b > 0 and not b & (b - 1):
            return a & (b - 1) if opcode is Opcode.MOD else a >> (b.bit_length() - 1)
        return self._add_operator(opcode, a, b)

    def _add_operator(self, opcode: Opcode, a: int, b: int) -> int:
        operands = left_index, right_index = self.get_index(a), self.get_index(b)
        if left_index == right_index and opcode in _GUARDS:
            return EVALUATORS[opcode](0, 0)
        if (index := self._indices.get(fields := (opcode, operands, ()))) is None:
            left, right = self.values[left_index], self.values[right_index]
            value = None
            if left is not None and right is not None:
                value = +EVALUATORS[opcode](left, right)  # a comparison gives a bool
                if not (_MIN <= left <= _MAX and _MIN <= right <= _MAX and _MIN <= value <= _MAX):
                    return EVALUATORS[opcode](specialize_value(a), specialize_value(b))
            index = self._indices[fields] = self.add_node(Node._make(fields), value)
        return SymInt(index)  # type: ignore[return-value]

    def _get_monomial(self, value: int) -> Monomial | None:
        return self._monomials.get(value.index) if isinstance(value, SymInt) else (value, ())

    def _fold_monomials(self, opcode: Opcode, left: Monomial, right: Monomial) -> int | None:
        """Simplify products of sizes, so that most comparisons of strides need no guard."""
        (left_coefficient, left_factors), (right_coefficient, right_factors) = left, right
        if opcode is Opcode.MUL:
            factors = tuple(sorted(left_factors + right_factors))
            return self._build_monomial(left_coefficient * right_coefficient, factors)
        left_only, right_only = _cancel_factors(left_factors, right_factors)
        if opcode in _DIVISIONS:
            if right_only or not right_coefficient or left_coefficient % right_coefficient:
                return None
            quotient = left_coefficient // right_coefficient
            return 0 if opcode is Opcode.MOD else self._build_monomial(quotient, left_only)
        if left_only and right_only:
            return None
        # Each remaining factor is at least 2, which gives its side a lower bound in magnitude.
        low_left = left_coefficient << len(left_only)
        low_right = right_coefficient << len(right_only)
        if left_only and not (low_left > max(low_right, 0) or low_left < min(low_right, 0)):
            return None
        if right_only and not (low_right > max(low_left, 0) or low_right < min(low_left, 0)):
            return None
        return EVALUATORS[opcode](low_left, low_right)

    def _build_monomial(self, coefficient: int, factors: tuple[int, ...]) -> int:
        if not (coefficient and factors):
            return coefficient
        if (index := self._indices.get(monomial := (coefficient, factors))) is not None:
            return cast(int, SymInt(index))
        last_factor = cast(int, SymInt(factors[-1]))
        if coefficient != 1:
            result = self._add_operator(Opcode.MUL, self._build_monomial(1, factors), coefficient)
        elif len(factors) > 1:
            result = self._add_operator(
                Opcode.MUL, self._build_monomial(1, factors[:-1]), last_factor
            )
        else:
            result = last_factor
        if isinstance(result, SymInt):
            self._monomials[result.index], self._indices[monomial] = monomial, result.index
        return result

    def guard_truth(self, condition: SymInt) -> bool:
        """Return whether `condition` is nonzero in this call, and guard that it stays so."""
        if condition.index in self._monomials:
            return True
        is_true = bool(self.get_value(cast(int, condition)))
        opcode, operands, _ = self.nodes[condition.index]
        if opcode is None or opcode not in _GUARDS:
            opcode, operands = Opcode.NOT_EQUAL, (condition.index, self.get_index(0))
        if_true, if_false, swaps = _GUARDS[opcode]
        a, b = reversed(operands) if swaps and not is_true else operands
        self.add_guard(if_true if is_true else if_false, a, b)
        return is_true


def _cancel_factors(
    left: tuple[int, ...], right: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if not (left and right):
        return left, right
    left_only, right_only = list(left), []
    for factor in right:
        if factor in left_only:
            left_only.remove(factor)
        else:
            right_only.append(factor)
    return tuple(left_only), tuple(right_only)


def _define_operator(opcode: Opcode, reflected: bool = False) -> Callable[[SymInt, object], int]:
    def apply_operator(self: Any, other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        if isinstance(other, _INTEGER_TYPES):
            return CURRENT_GRAPH.get().apply_operator(opcode, a, b)
        if isinstance(other, float):
            return EVALUATORS[opcode](*((other, int(self)) if reflected else (int(self), other)))
        return NotImplemented

    return apply_operator


class SymInt:
    """The node `index` of the current graph. A comparison gives a `SymInt` that is 0 or 1."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index

    __add__ = __radd__ = _define_operator(Opcode.ADD)
    __mul__ = __rmul__ = _define_operator(Opcode.MUL)
    __and__ = __rand__ = _define_operator(Opcode.AND)
    __or__ = __ror__ = _define_operator(Opcode.OR)
    __xor__ = __rxor__ = _define_operator(Opcode.XOR)
    __sub__ = _define_operator(Opcode.SUB)
    __rsub__ = _define_operator(Opcode.SUB, reflected=True)
    __floordiv__ = _define_operator(Opcode.FLOOR_DIV)
    __rfloordiv__ = _define_operator(Opcode.FLOOR_DIV, reflected=True)
    __mod__ = _define_operator(Opcode.MOD)
    __rmod__ = _define_operator(Opcode.MOD, reflected=True)
    __lshift__ = _define_operator(Opcode.SHIFT_LEFT)
    __rlshift__ = _define_operator(Opcode.SHIFT_LEFT, reflected=True)
    __rshift__ = _define_operator(Opcode.SHIFT_RIGHT)
    __rrshift__ = _define_operator(Opcode.SHIFT_RIGHT, reflected=True)
    __lt__ = _define_operator(Opcode.LESS)
    __gt__ = _define_operator(Opcode.LESS, reflected=True)
    __le__ = _define_operator(Opcode.LESS_EQUAL)
    __ge__ = _define_operator(Opcode.LESS_EQUAL, reflected=True)
    __eq__ = _define_operator(Opcode.EQUAL)  # type: ignore[assignment]
    __ne__ = _define_operator(Opcode.NOT_EQUAL)  # type: ignore[assignment]

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return -self if self < 0 else cast(int, self)

    def __divmod__(self, divisor: int) -> tuple[int, int]:
        return self // divisor, self % divisor

    def __pow__(self, exponent: int) -> int:
        return prod([cast(int, self)] * exponent)

    def bit_length(self) -> int:
        """Return the number of bits of the absolute value, as `int.bit_length` does."""
        return CURRENT_GRAPH.get().apply_operator(Opcode.BIT_LENGTH, cast(int, self), 0)

    def __bool__(self) -> bool:
        return CURRENT_GRAPH.get().guard_truth(self)

    def __index__(self) -> int:
        return specialize_value(cast(int, self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __truediv__(self, divisor: float) -> float:
        return int(self) / float(divisor)

    def __rtruediv__(self, dividend: float) -> float:
        return dividend / int(self)

    def __repr__(self) -> str:
        """Return the value without a guard: traced code formats a number only to raise an error."""
        graph = CURRENT_GRAPH.get(None)
        return f"SymInt({self.index})" if graph is None else repr(graph.values[self.index])

    def __format__(self, format_spec: str) -> str:
        return format(get_example_value(cast(int, self)), format_spec)


_INTEGER_TYPES = (int, SymInt)


def is_symbolic(value: object) -> bool:
    """Return whether `value` is a `SymInt`."""
    return isinstance(value, SymInt)


def get_example_value(value: int) -> int:
    """Return what `value` is in the call being traced. The program must not depend on that."""
    return CURRENT_GRAPH.get().get_value(value) if isinstance(value, SymInt) else value


def specialize_value(value: int) -> int:
    """Return `value` as a plain integer, and guard that it has that value in every call."""
    if not isinstance(value, SymInt):
        return value
    graph = CURRENT_GRAPH.get()
    actual = graph.get_value(value)
    graph.add_guard(Opcode.GUARD_EQUAL, value.index, graph.get_index(actual))
    return actual


def _apply_extremum(opcode: Opcode, values: tuple[int, ...]) -> int:
    result, *others = values
    for other in others:
        if isinstance(result, SymInt) or isinstance(other, SymInt):
            result = CURRENT_GRAPH.get().apply_operator(opcode, result, other)
        else:
            result = EVALUATORS[opcode](result, other)
    return result


def select_min(*values: int) -> int:
    """Return `min(values)` without a branch, so that one program serves every outcome."""
    return _apply_extremum(Opcode.MIN, values) if SymInt in map(type, values) else min(values)


def select_max(*values: int) -> int:
    """Return `max(values)` without a branch."""
    return _apply_extremum(Opcode.MAX, values) if SymInt in map(type, values) else max(values)


def select_value(condition: bool, if_true: int, if_false: int) -> int:
    """Return `if_true if condition else if_false` without a branch. `condition` is 0 or 1."""
    return if_false + (if_true - if_false) * condition
