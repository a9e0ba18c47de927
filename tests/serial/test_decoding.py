import pickle
import subprocess
import sys
from fractions import Fraction

import msgpack
import pytest

from primkey.serial import (
    MAX_DEPTH,
    DecodeError,
    Deserializer,
    RawRecord,
    Stream,
    annotate,
    describe,
    deserialize,
    record,
    serialize,
)


@record("tests.decoding.Step")
class Step:
    alpha: float
    count: int = 0


@record("tests.decoding.Chain")
class Chain:
    steps: tuple[Step, ...]
    next: "Chain | None" = None


class Bag:
    def __init__(self, *items):
        self.items = list(items)


@serialize.register(Bag, name="tests.decoding.Bag")
def write_bag(bag, stream):
    for item in bag.items:
        serialize(item, stream)


@deserialize.register(Bag)
def read_bag(deserializer):
    bag = Bag()
    while not deserializer.at_end:
        bag.items.append(deserialize(object, deserializer))
    return bag


@serialize.register(Fraction, name="tests.decoding.Fraction")
def write_fraction(value, stream):
    serialize(value.numerator, stream)
    serialize(value.denominator, stream)


@deserialize.register(Fraction)
def read_fraction(deserializer):
    return Fraction(deserialize(int, deserializer), deserialize(int, deserializer))


@record("tests.decoding.Holder")
class Holder:
    bag: Bag


def pack_message(value):
    return msgpack.packb([1, value])


STEP, FRACTION = {"@": "tests.decoding.Step"}, {"@": "tests.decoding.Fraction"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "lack the header"),
        (pickle.dumps(1), "lack the header"),
        (b"\x92\x02\x01", "format version 2"),
        (b"\x92\x01", "is truncated"),
        (b"\x92\x01\x01\x01", "follow the value"),
        (b"\x92\x01\xcc\x01", "not canonical: expected 01"),
        (b"\x92\x01\xd1\x01\x00", "not canonical: expected cd0100"),
        (b"\x92\x01\xd9\x01a", "not canonical"),
        (b"\x92\x01\xdc\x00\x00", "not canonical"),
        (b"\x92\x01\xca\x00\x00\x00\x00", "not canonical"),
        (b"\x92\x01\xcb\xff\xf8\x00\x00\x00\x00\x00\x00", "expected cb7ff8"),
        (b"\x92\x01\xa1\xff", "not UTF-8"),
        (b"\x92\x01\xd6\xff\x00\x00\x00\x00", "no MessagePack type"),
        (b"\x92\x01\xdd\xff\xff\xff\xff", "is truncated"),
        (b"\x92\x01\x83\xa1@\xa1x\xa1a\x01\xa1a\x01", "appears twice"),
        (pack_message({"a": 1}), "only the first is '@'"),
        (pack_message({"@": "map", "*": [["a", 1], ["a", 1]]}), "duplicate key"),
        (pack_message({"@": "map", "*": [["b", 1], ["a", 1]]}), "not sorted"),
        (pack_message({"@": "set", "*": [1, True]}), "not canonical"),
        (pack_message({"@": "os.system", "*": ["true"]}), "no class is registered as 'os.system'"),
        (pack_message({"@": "Nowhere", "=": "a"}), "no enum is registered"),
        (pack_message(STEP | {"alpha": 1.0}), "lacks its field 'count'"),
        (pack_message(STEP | {"alpha": 1.0, "count": 0, "beta": 0}), "has no field 'beta'"),
        (pack_message(STEP | {"count": 0, "alpha": 1.0}), "not canonical"),
        (pack_message(STEP | {"alpha": 1, "count": 0}), "alpha .* not canonical"),
        (pack_message(FRACTION | {"*": [2, 4]}), "not canonical"),
        (pack_message(FRACTION | {"*": [1, 0]}), r"Fraction\(1, 0\)"),
        (pack_message(FRACTION | {"*": [1]}), "no value is left"),
        (pack_message(FRACTION | {"*": [1, 2, 3]}), "left values unread"),
        (pack_message(FRACTION | {"*": [1, "2"]}), "expected an integer, got a string"),
    ],
)
def test_invalid_encoding_is_rejected_with_its_cause(data, cause):
    with pytest.raises(DecodeError, match=cause):
        deserialize(object, data)


def test_error_gives_the_path_and_the_offset():
    steps = [STEP | {"alpha": 1.0, "count": 0}, STEP | {"alpha": "wrong", "count": 0}]
    data = pack_message({"@": "tests.decoding.Chain", "steps": steps, "next": None})
    with pytest.raises(DecodeError) as exc_info:
        deserialize(Chain, data)
    offset = data.index(b"\xa5wrong")
    assert str(exc_info.value) == f"steps[1].alpha (byte {offset}): expected a float, got a string"
    assert pickle.loads(pickle.dumps(exc_info.value)).path == "steps[1].alpha"


def test_every_truncation_is_rejected():
    data = serialize(Chain((Step(1.5),), Chain(())))
    for length in range(len(data)):
        with pytest.raises(DecodeError):
            deserialize(Chain, data[:length])


def test_value_of_another_class_is_rejected():
    with pytest.raises(DecodeError, match="expected a Chain, got a Step"):
        deserialize(Chain, serialize(Step(1.0)))


def test_containers_deserialize_to_the_requested_type():
    assert deserialize(list[int], bytearray(serialize((1, 2)))) == [1, 2]
    assert type(deserialize(dict[str, int], memoryview(serialize({"a": 1})))) is dict


def test_record_too_deep_to_decode_cannot_be_built():
    chain = None
    for _ in range(MAX_DEPTH - 1):
        chain = Chain((), chain)
    assert deserialize(Chain, serialize(chain)) == chain
    with pytest.raises(ValueError, match="levels deep"):
        Chain((), chain)


def test_stream_is_read_back_in_order():
    stream = Stream()
    serialize(Step(1.0), stream)
    serialize(Fraction(1, 3), stream)
    assert bytes(stream) == serialize(Step(1.0)) + serialize(Fraction(1, 3))
    deserializer = Deserializer(stream)
    assert deserialize(Step, deserializer) == Step(1.0)
    with pytest.raises(DecodeError, match=f"byte {len(serialize(Step(1.0))) + 2}: expected a Step"):
        deserialize(Step, deserializer)
    assert deserialize(Fraction, deserializer) == Fraction(1, 3)
    assert deserializer.at_end


def test_stream_of_one_value_is_a_source():
    stream = Stream()
    serialize("a", stream)
    assert deserialize(str, stream) == "a"


def test_registered_classes_nest_and_a_record_keeps_its_own_copy():
    bag = Bag(Fraction(1, 2), Bag(Step(2.0)))
    holder = Holder(bag)
    bag.items.clear()
    assert holder.bag.items[0] == Fraction(1, 2)
    assert deserialize(Holder, serialize(holder)).bag.items[1].items == [Step(2.0)]


def test_subclass_of_a_registered_class_is_not_written_as_its_base():
    class BagSubclass(Bag):
        pass

    with pytest.raises(TypeError, match="base Bag would drop"):
        serialize(BagSubclass())


def test_serializer_may_cover_subclasses_and_the_nearest_base_wins():
    class Target:
        def __init__(self, name):
            self.name = name

    class GpuTarget(Target):
        pass

    class HopperTarget(GpuTarget):
        pass

    def write_target(target, stream):
        serialize(target.name, stream)

    serialize.register(Target, name="tests.decoding.Target", subclasses=True)(write_target)
    deserialize.register(Target)(lambda source: Target(deserialize(str, source)))
    assert deserialize(Target, serialize(HopperTarget("sm_90"))).name == "sm_90"
    serialize.register(GpuTarget, name="tests.decoding.Gpu", subclasses=True)(write_target)
    assert describe(serialize(HopperTarget("sm_90"))).name == "tests.decoding.Gpu"


def test_registered_serializer_wins_over_a_built_in_encoding():
    code = """
import numpy, pathlib
from primkey.serial import describe, serialize
for cls in (numpy.dtype, pathlib.Path):
    serialize.register(cls, name=cls.__name__, subclasses=True)(lambda value, stream: None)
print([raw.name for raw in describe(serialize([numpy.dtype("f4"), pathlib.Path()]))])
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == "['dtype', 'Path']"


def test_describe_needs_no_class():
    data = pack_message({"@": "gone.Tile", "rows": {"@": "gone.Rows", "=": "few"}, "widths": [1]})
    assert describe(data) == RawRecord("gone.Tile", {"rows": "few", "widths": (1,)})


def test_annotate_covers_every_byte_with_its_path():
    data = serialize(Chain((Step(1.5),)))
    rows = annotate(data)
    assert b"".join(row.raw for row in rows) == data
    assert all(data[row.offset :].startswith(row.raw) for row in rows)
    assert ("steps[0].alpha", "1.5") in [(row.path, row.meaning) for row in rows]
