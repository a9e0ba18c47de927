"""The compiled readers, which decode a class once it has had enough instances."""

import enum
import gc
import math
import weakref
from collections.abc import Mapping

import msgpack
import pytest

from primkey import fuzz
from primkey.serial import (
    MAX_DEPTH,
    DecodeError,
    added,
    deserialize,
    reader,
    record,
    schema,
    serialize,
)


class Mode(enum.Enum):
    up = 1
    down = 2


@record("t.Leaf")
class Leaf:
    gain: float
    mode: Mode | None = None
    depth: int = added(1)

    def __post_init__(self):
        if self.gain < 0:
            raise ValueError("gain is negative")
        object.__setattr__(self, "gain", self.gain + 0.0)  # -0.0 becomes 0.0


@record("tests.reader.TreeWithANameOfOver31Bytes")
class Tree:
    leaf: Leaf
    depth: int = 2  # follows an omitted field of the same name
    parts: tuple[Leaf | int, ...] = ()
    table: Mapping[Mode, Leaf] | None = None
    extra: Leaf = added(Leaf(1))
    is_open: bool = False


@record("tests.reader.Chain")
class Chain:
    value: object


class Buffer:
    def __init__(self, size):
        self.size = size


serialize.register(Buffer, name="tests.reader.Buffer")(lambda obj, out: serialize(obj.size, out))
deserialize.register(Buffer)(lambda source: Buffer(deserialize(int, source)))

TREES = [
    Tree(Leaf(0)),
    Tree(Leaf(2, "up", 3), 1, (Leaf(math.nan), 300, Leaf(1, "down")), {"up": Leaf(1)}, Leaf(3)),
]


@pytest.fixture(autouse=True, scope="module")
def compile_readers():
    for _ in range(schema.COMPILE_THRESHOLD + 1):
        Chain(Tree(Leaf(1)))


def try_decoding(data):
    try:
        return repr(deserialize(object, data))
    except DecodeError:
        return None


@pytest.mark.parametrize("tree", TREES)
def test_reader_accepts_exactly_what_the_constructors_accept(tree, monkeypatch):
    data = serialize(tree)
    messages = [data, data + b"\0"]
    for offset, byte in enumerate(data):
        replacements = [b"", *(bytes([new]) for new in (byte ^ 1, byte ^ 0x80, 0xC1))]
        messages += [data[:offset] + new + data[offset + 1 :] for new in replacements]
    results = list(map(try_decoding, messages))
    assert results[0] == repr(tree)
    monkeypatch.setattr(reader, "_read_records", lambda *arguments: None)
    assert list(map(try_decoding, messages)) == results


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"gain": -1.0, "mode": None}, "gain is negative"),
        ({"gain": -0.0, "mode": None}, "not canonical"),
        ({"gain": 1, "mode": None}, "not canonical"),
        ({"gain": 1.0, "mode": None, "depth": 1}, "not canonical"),
        ({"gain": 1.0, "mode": None, "depth": True}, "expected an integer"),
        ({"gain": 1.0, "mode": None, "width": 2}, "has no field"),
        ({"mode": None, "gain": 1.0}, "not canonical"),
        ({"gain": 1.0, "depth": 2}, "lacks its field"),
    ],
)
def test_invalid_record_is_rejected(fields, cause):
    with pytest.raises(DecodeError, match=cause):
        deserialize(Leaf, msgpack.packb([1, {"@": "t.Leaf"} | fields]))


def test_decoded_record_has_the_fields_of_its_bytes():
    assert all(fuzz.check_bytes(serialize(tree)) for tree in TREES)


def test_equal_sub_records_are_shared_and_only_the_last_is_kept():
    first, second = (deserialize(Tree, serialize(Tree(Leaf(7), depth))) for depth in (3, 4))
    assert first.leaf is second.leaf
    reference = weakref.ref(first.leaf)
    del first, second
    deserialize(Tree, serialize(Tree(Leaf(8))))
    gc.collect()
    assert reference() is None


def test_mutable_values_are_not_shared():
    data = serialize(Chain(Buffer(1)))
    deserialize(Chain, data).value.size = 2
    assert deserialize(Chain, data).value.size == 1


def test_depth_limit_applies():
    data = serialize(Chain(None))
    prefix = data[2:-1]
    assert deserialize(Chain, data[:2] + prefix * MAX_DEPTH + data[-1:])
    with pytest.raises(DecodeError, match="levels deep"):
        deserialize(Chain, data[:2] + prefix * (MAX_DEPTH + 1) + data[-1:])


def test_redefined_class_gets_a_new_reader():
    cell, namespace = "@record('tests.reader.Cell')\nclass Cell:\n n: int", {"record": record}
    for _ in range(2):
        exec(cell, namespace)
        for n in range(schema.COMPILE_THRESHOLD + 2):
            assert type(deserialize(object, serialize(namespace["Cell"](n)))) is namespace["Cell"]
