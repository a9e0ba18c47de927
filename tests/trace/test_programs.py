"""A traced program computes what its Python function does, for every call that it accepts."""

import gc
import operator
import sys
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.trace import program_table
from primkey.primitives.trace.arguments import guard_arguments
from primkey.primitives.trace.symbolic import select_max, select_min


def trace_on_ints(function, traces=None, as_sizes=False):
    """Return `function` of integers as a native entry. Each trace is appended to `traces`."""

    def trace_call(tracer, key, arguments):
        values = [*map(tracer.unbox_int, arguments)]
        if traces is not None:
            traces.append([*map(tracer.get_value, values)])
        return (function(*map(tracer.declare_size, values) if as_sizes else values),)

    entry = create_entry(trace_call)
    return lambda *values: entry(None, *values)[0]


def get_outcome(function, *values):
    try:
        return int(function(*values))
    except (ZeroDivisionError, ValueError) as error:
        return type(error)


OPERATORS = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "and_", "or_")),
    *(getattr(operator, name) for name in ("xor", "lt", "le", "gt", "ge", "eq", "ne")),
    *(min, max, select_min, select_max),
    lambda a, b: a << (b & 63),
    lambda a, b: a >> (b & 127),
    lambda a, b: (a + 0).bit_length() + abs(b),
    lambda a, b: a if b else -a,
]
EDGES = [0, 1, 2, 3, 8, 768, 2**31 - 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1]
INTEGERS = st.sampled_from([*EDGES, *(-n for n in EDGES), -(2**63)]) | st.integers(-99, 99)
EXPRESSIONS = st.recursive(
    st.sampled_from("abc") | st.sampled_from([-4, -1, 0, 1, 2, 3, 4, 16, 768]),
    lambda inner: st.tuples(st.sampled_from([*OPERATORS, *[operator.mul] * 8]), inner, inner),
    max_leaves=8,
)


def evaluate_expression(expression, variables):
    if isinstance(expression, tuple):
        function, *operands = expression
        return function(*(evaluate_expression(operand, variables) for operand in operands))
    return variables.get(expression, expression)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(EXPRESSIONS, st.lists(st.tuples(*[INTEGERS] * 3), min_size=4, max_size=8), st.booleans())
def test_a_program_agrees_with_python_on_any_integers(expression, calls, as_sizes):
    def compute_value(*values):
        return evaluate_expression(expression, dict(zip("abc", values, strict=True)))

    entry = trace_on_ints(compute_value, as_sizes=as_sizes)
    for values in calls:
        assert get_outcome(entry, *values) == get_outcome(compute_value, *values)


def test_each_path_through_a_function_is_traced_once():
    traces = []
    entry = trace_on_ints(lambda n: n * 3 if n < 100 else n // 7, traces)
    assert [entry(n) for n in (5, 6, 700, 99, 770)] == [15, 18, 100, 297, 110]
    assert traces == [[5], [700]]


def test_a_subprogram_branches_on_its_parents_values_and_calls():
    traces, log = [], []

    def trace_call(tracer, key, arguments):
        size = tracer.unbox_int(arguments[0]) + 1
        doubled = tracer.unbox_int(tracer.call_python(operator.mul, size, 2))

        def trace_body(child):
            traces.append(child.get_value(size))
            child.call_python(log.append, (size * 10, "small" if doubled < 20 else "large"))

        tracer.call_subprogram(size % 2, trace_body)

    entry = create_entry(trace_call)
    for value in (1, 3, 2, 11, 13):
        entry(None, value)
    assert log == [(20, "small"), (40, "small"), (30, "small"), (120, "large"), (140, "large")]
    assert traces == [2, 3, 12]


def test_no_call_is_made_before_every_guard_has_passed():
    log = []

    def trace_call(tracer, key, arguments):
        tracer.call_python(log.append, value := tracer.unbox_int(arguments[0]))
        if value > 9:
            raise ValueError(f"got {value}")

    entry = create_entry(trace_call)
    entry(None, 1)
    with pytest.raises(ValueError, match="got 10"):
        entry(None, 10)
    assert log == [1]


def test_constants_are_guarded_by_class_and_value_inside_containers():
    traces = []

    def trace_call(tracer, key, arguments):
        traces.append(key)
        return guard_arguments(tracer, arguments, [(0, "items", 1)])[0, "items", 1]

    entry = create_entry(trace_call)
    calls = [{"items": [1000, "a"]}, {"items": [int("1000"), "b"]}, {"items": [1000.0, "c"]}]
    calls += [{"items": (1000, "d")}, {"items": [1000, "e"], "more": None}, {"items": [1000, "f"]}]
    assert [entry(None, options) for options in calls] == list("abcdef")
    assert len(traces) == 4


def test_a_program_keeps_no_argument_and_leaks_no_reference():
    class Value:
        pass

    def trace_call(tracer, key, arguments):
        item = tracer.query_item(arguments[0], 0)
        return tracer.call_python(operator.getitem, (item, item), tracer.query_length(arguments[0]))

    entry, value = create_entry(trace_call), Value()
    before = sys.getrefcount(value)
    for _ in range(3):
        assert entry(None, [value]) is value
        with pytest.raises(IndexError):
            entry(None, [value, value])
    gc.collect()
    assert sys.getrefcount(value) == before
    reference = weakref.ref(value)
    del value
    assert reference() is None


def test_the_least_recently_used_programs_are_evicted(monkeypatch):
    monkeypatch.setattr(program_table.SIGNATURE_POOL, "capacity", 32)
    program_table.clear_programs()
    traces = []
    entry = trace_on_ints(lambda n: int(n), traces)
    for value in range(1, 200):
        assert (entry(0), entry(value)) == (0, value)
        assert program_table.count_programs() <= 32
    entry(190)
    assert traces.count([0]) == traces.count([190]) == 1
    entry(1)
    assert traces.count([1]) == 2
