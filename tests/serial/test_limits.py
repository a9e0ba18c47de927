"""Every entry point rejects input past the size or depth limit without first expanding it."""

from collections import namedtuple
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest

from primkey.primitives.keys import TensorDesc
from primkey.serial import (
    MAX_BYTES,
    MAX_DEPTH,
    DecodeError,
    RawRecord,
    Stream,
    annotate,
    describe,
    deserialize,
    diff,
    digest,
    extend_size_limit,
    record,
    replace,
    serialize,
)

# The inputs expand to gigabytes or more, so a missing check shows as a hang.
pytestmark = pytest.mark.timeout(30)

SIZE_ERROR = "the limit is 4,194,304"
DEPTH_ERROR = "more than 64 levels deep"
ENOUGH_INSTANCES_TO_COMPILE = 60


@record("tests.limits.Untyped")
class Untyped:
    value: object


@record("tests.limits.Typed")
class Typed:
    numbers: tuple[int, ...] = ()
    strings: tuple[str, ...] = ()
    cube: tuple[tuple[tuple[int, ...], ...], ...] = ()
    nested_map: Mapping[int, Mapping[int, Mapping[int, int]]] | None = None
    names: Mapping[str, int] | None = None


Pair = namedtuple("Pair", "left right")


class Group:
    def __init__(self, items):
        self.items = items


@serialize.register(Group, name="tests.limits.Group")
def write_group(group, stream):
    for item in group.items:
        serialize(item, stream)


def make_nested(wrap, depth, leaf=0):
    value = leaf
    for _ in range(depth):
        value = wrap(value)
    return value


def make_interleaved_tuples():
    return make_nested(lambda pair: ((pair[0], pair[1]), (pair[1], pair[0])), 40, (0, 1))


SHARED_VALUES = {
    "tuple": lambda: make_nested(lambda value: (value, value), 30),
    "interleaved tuples": make_interleaved_tuples,
    "list": lambda: make_nested(lambda value: [value] * 1000, 4),
    "dict": lambda: make_nested(lambda value: dict.fromkeys(range(1000), value), 4),
    "set": lambda: make_nested(lambda value: frozenset((i, value) for i in range(100)), 6),
    "registered class": lambda: make_nested(lambda value: Group([value, value]), 30),
    "named tuple": lambda: make_nested(lambda value: Pair(value, value), 30),
    "string": lambda: ["x" * 2**20] * 2**20,
    "record": lambda: [Untyped(bytes(2**20))] * 2**20,
}
ENTRY_POINTS = {
    "serialize": serialize,
    "stream": lambda value: serialize(value, Stream()),
    "digest": digest,
    "constructor": Untyped,
    "replace": lambda value: replace(Untyped(0), value=value),
    "diff": lambda value: diff(value, value),
}


def assert_raises(error_type, message, function):
    """Like `pytest.raises`, with no argument in a traceback that pytest would try to print."""
    try:
        function()
    except BaseException as error:
        actual_type, actual_message = type(error), str(error)
    else:
        actual_type, actual_message = type(None), "no error"
    assert issubclass(actual_type, error_type), actual_message
    assert message in actual_message
    assert len(actual_message) < 1000


@pytest.mark.parametrize("kind", SHARED_VALUES)
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_shared_references_are_rejected_before_they_expand(entry_point, kind):
    assert_raises(ValueError, SIZE_ERROR, lambda: ENTRY_POINTS[entry_point](SHARED_VALUES[kind]()))


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_cycle_is_rejected_as_too_deep(entry_point):
    cycle = [[0.5] * 100_000]
    cycle.append(cycle)
    assert_raises(ValueError, DEPTH_ERROR, lambda: ENTRY_POINTS[entry_point](cycle))


TYPED_ARGUMENTS = {
    "range": lambda: {"numbers": range(10**12)},
    "range longer than sys.maxsize": lambda: {"numbers": range(10**30)},
    "broadcast vector": lambda: {"numbers": np.broadcast_to(0, 10**12)},
    "broadcast cube": lambda: {"cube": np.broadcast_to(0, (10**4,) * 3)},
    "shared string": lambda: {"strings": ("x" * 2**20,) * 2**20},
    "shared lists": lambda: {"cube": [[[0] * 3000] * 3000] * 3000},
    "shared maps": lambda: {"nested_map": make_nested(lambda v: dict.fromkeys(range(3000), v), 3)},
}


@pytest.mark.parametrize("kind", TYPED_ARGUMENTS)
def test_typed_field_is_rejected_before_it_expands(kind):
    for _ in range(ENOUGH_INSTANCES_TO_COMPILE):
        Typed()
    assert_raises(ValueError, SIZE_ERROR, lambda: Typed(**TYPED_ARGUMENTS[kind]()))


def test_serializer_that_never_ends_is_stopped():
    assert_raises(ValueError, SIZE_ERROR, lambda: serialize(Group(iter(lambda: "x" * 999, None))))


def test_error_does_not_print_an_invalid_map_key_in_full():
    assert_raises(TypeError, "Typed.names[...]: ", lambda: Typed(names={SHARED_VALUES["set"](): 1}))


def test_error_does_not_print_a_long_enum_name_in_full():
    assert_raises(ValueError, "has no member", lambda: TensorDesc((), "x" * 2**20, ()))


def test_from_tag_does_not_expand_its_dims():
    assert_raises(ValueError, "at most 12", lambda: TensorDesc.from_tag(range(10**12), "f32"))


def test_from_tag_does_not_print_a_long_tag():
    assert_raises(ValueError, "at most", lambda: TensorDesc.from_tag((2,), "f32", "a" * 2**20))


def test_diff_rejects_shared_references_between_raw_records():
    def compare_trees():
        tree = make_nested(lambda value: RawRecord("Pair", {"left": value, "right": value}), 30)
        diff(tree, tree)

    assert_raises(ValueError, SIZE_ERROR, compare_trees)


@pytest.mark.parametrize("read", [describe, annotate, lambda data: deserialize(object, data)])
def test_depth_of_a_large_message_is_checked_before_it_is_parsed(read, monkeypatch):
    data = msgpack.packb([1, [[0] * 10_000, make_nested(lambda value: [value], MAX_DEPTH)]])
    monkeypatch.setattr(msgpack, "Packer", None)  # the slow parser starts by making one
    assert_raises(DecodeError, DEPTH_ERROR, lambda: read(data))


@pytest.mark.parametrize("read", [describe, annotate, lambda data: deserialize(object, data)])
def test_oversized_buffer_is_rejected_before_it_is_copied(read):
    assert_raises(DecodeError, SIZE_ERROR, lambda: read(np.broadcast_to(np.uint8(0), 2**50).data))


def test_shared_references_within_the_limit_encode_like_copies():
    shared = make_nested(lambda value: (value, value), 12)
    assert serialize(shared) == msgpack.packb([1, shared])


def test_serializer_may_reuse_a_mutable_buffer():
    class Counter:
        pass

    @serialize.register(Counter, name="tests.limits.Counter")
    def write_counter(counter, stream):
        buffer = []
        for count in range(3):
            buffer[:] = [count]
            serialize(buffer, stream)

    assert describe(serialize(Counter())).fields["items"] == ((0,), (1,), (2,))


def test_list_changed_between_calls_is_encoded_again():
    inner = [1]
    outer = [inner, inner]
    serialize(outer)
    inner.append(2)
    assert deserialize(object, serialize(outer)) == ((1, 2), (1, 2))


def test_depth_limit_covers_a_subclass_defined_after_the_constructor_was_compiled():
    @record("tests.limits.Base")
    class Base:
        pass

    @record("tests.limits.Holder")
    class Holder:
        base: Base

    for _ in range(ENOUGH_INSTANCES_TO_COMPILE):
        Holder(Base())

    @record("tests.limits.Derived")
    class Derived(Base):
        value: object

    deepest = Derived(make_nested(lambda value: (value,), MAX_DEPTH - 1))
    with pytest.raises(ValueError, match=DEPTH_ERROR):
        Holder(deepest)


def test_depth_limit_is_the_same_in_both_directions():
    value = make_nested(lambda value: (value,), MAX_DEPTH)
    data = serialize(value)
    assert deserialize(object, data) == describe(data) == value
    assert diff(value, describe(data)) == []
    with pytest.raises(ValueError, match=DEPTH_ERROR):
        serialize((value,))
    for extra_depth in (1, 500, 100_000):
        with pytest.raises(DecodeError, match=DEPTH_ERROR):
            deserialize(object, data[:2] + b"\x91" * extra_depth + data[2:])


def test_size_limit_is_the_same_in_both_directions():
    data = serialize(bytes(MAX_BYTES - 7))
    assert len(data) == MAX_BYTES
    assert len(deserialize(bytes, data)) == MAX_BYTES - 7
    with pytest.raises(ValueError, match=SIZE_ERROR):
        serialize(bytes(MAX_BYTES - 6))
    with pytest.raises(DecodeError, match=SIZE_ERROR):
        deserialize(bytes, data + b"0")


def test_extended_size_limit_holds_only_inside_its_block():
    code = bytes(MAX_BYTES)
    with extend_size_limit(3 * MAX_BYTES):
        value = Untyped({"kernels": [Pair(code, code)]})
        data = serialize(value)
        assert deserialize(Untyped, data) == value
        assert diff(describe(data), value) == []
        assert_raises(ValueError, "the limit is 12,582,912", lambda: serialize([code] * 3))
    assert_raises(ValueError, SIZE_ERROR, lambda: serialize(value))
    assert_raises(DecodeError, SIZE_ERROR, lambda: deserialize(Untyped, data))


def test_extended_size_limit_does_not_apply_to_a_running_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with extend_size_limit(2 * MAX_BYTES):
            assert_raises(ValueError, SIZE_ERROR, pool.submit(serialize, bytes(MAX_BYTES)).result)
