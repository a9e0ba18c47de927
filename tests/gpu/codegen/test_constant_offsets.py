"""Reassociating constant offsets preserves the value of an integer expression."""

import operator
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from primkey.primitives.gpu.codegen.constant_offsets import OffsetReassociator

BITS = {"i32": 32, "i64": 64}
OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_}


class Register(NamedTuple):
    identity: object
    scalar_type: str
    number: int


class Interpreter:
    """A `ScalarBuilder` that evaluates each instruction immediately."""

    def emit_constant(self, scalar_type, number):
        return Register(object(), scalar_type, number % 2 ** BITS[scalar_type])

    def emit_integer_op(self, op, x, y):
        assert x.scalar_type == y.scalar_type
        return self.emit_constant(x.scalar_type, OPERATORS[op](x.number, y.number))

    def emit_cast(self, name, scalar_type, x):
        assert (name, x.scalar_type) == ("trunci", "i64")
        return self.emit_constant(scalar_type, x.number)


NUMBERS = st.integers(-300, 300) | st.integers(-(2**63), 2**64)
EXPRESSIONS = st.recursive(
    st.tuples(st.sampled_from(["constant", "register"]), NUMBERS),
    lambda inner: st.tuples(st.sampled_from(list(OPERATORS)), inner, inner),
)


@settings(derandomize=True, database=None, deadline=None)
@given(EXPRESSIONS)
def test_an_expression_keeps_its_value_and_its_low_word(expression):
    offsets = OffsetReassociator(interpreter := Interpreter())

    def emit_expression(op, *operands):
        if op == "constant":
            return offsets.emit_sum("i64", None, *operands), *operands
        if op == "register":
            return interpreter.emit_constant("i64", *operands), *operands
        (x, x_value), (y, y_value) = (emit_expression(*operand) for operand in operands)
        return offsets.emit_integer_op(op, "i64", x, y), OPERATORS[op](x_value, y_value)

    actual, expected = emit_expression(*expression)
    assert actual.number == expected % 2**64
    low_word = offsets.emit_low_word(actual)
    assert (low_word.scalar_type, low_word.number) == ("i32", expected % 2**32)
