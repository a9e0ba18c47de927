import copy
import enum
import inspect
import math
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Annotated, ClassVar, Literal, NewType

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

from primkey import fuzz
from primkey.serial import (
    MISSING,
    DecodeError,
    added,
    describe,
    deserialize,
    diff,
    digest,
    fields,
    named_enum,
    record,
    registry,
    replace,
    schema,
    serialize,
)

Width = NewType("Width", int)


class Colour(enum.Enum):
    red = 1
    crimson = 1
    green = 2


class Finish(enum.Enum):
    red = "red"


class Mode(enum.Flag):
    read = 1
    write = 2


@record("tests.records.Tile")
class Tile:
    rows: int
    widths: tuple[int, ...] = ()


@record("tests.records.Box")
class Box:
    value: object


@record("tests.records.Gain")
class Gain:
    value: float


@record("tests.records.AllFieldTypes")
class AllFieldTypes:
    limit: ClassVar[int] = 3

    tile: Tile
    colour: Colour
    either: Colour | Finish | str
    number: float | int | None
    pair: tuple[str, bytes]
    by_tile: Mapping[Tile, tuple[Colour, ...]]
    tags: frozenset[str]
    speed: Literal["fast", "slow", 3]
    width: Annotated[Width, "pixels"]
    mode: Mode
    anything: object
    child: "AllFieldTypes | None" = None
    added_later: float = added(0.0)


@pytest.fixture
def unregister_name():
    """Return a function that frees a record name, to simulate another release of a program."""
    return lambda name: registry.CLASS_BY_NAME.pop(name)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(fuzz.records(AllFieldTypes))
def test_every_kind_of_field_round_trips_from_derived_strategies(obj):
    assert deserialize(AllFieldTypes, serialize(obj)) == obj
    fuzz.check_round_trip(obj)


def test_compiled_constructor_matches_the_interpreted_one():
    @record("tests.records.Compiled")
    class Compiled:
        colour: Colour
        tile: Tile = Tile(1)
        sizes: tuple[int, ...] = ()
        added_later: float = added(0.0)

        def __post_init__(self):
            object.__setattr__(self, "sizes", sorted(self.sizes))

    def collect_results():
        with pytest.raises(
            TypeError, match=r"Compiled.sizes\[1\]: expected an integer, got a bool"
        ):
            Compiled("red", sizes=(1, True))
        with pytest.raises(TypeError, match="expected a Colour, got a Finish"):
            Compiled(Finish.red)
        instances = [
            Compiled("red"),
            Compiled(Colour.green, Tile(2), [3, 1], -0.0),
            Compiled("crimson", added_later=0),
        ]
        return [(serialize(obj), repr(obj)) for obj in instances]

    interpreted_results, interpreted_init = collect_results(), Compiled.__init__
    for _ in range(schema.COMPILE_THRESHOLD):
        Compiled("red")
    assert Compiled.__init__ is not interpreted_init
    assert collect_results() == interpreted_results


def test_untyped_field_distinguishes_int_bool_and_float():
    boxes = [Box(1), Box(True), Box(1.0)]
    assert len(set(boxes)) == len({digest(box) for box in boxes}) == 3
    assert [type(deserialize(Box, serialize(box)).value) for box in boxes] == [int, bool, float]


def test_declared_float_accepts_an_integer_but_not_a_bool():
    assert Gain(1) == Gain(1.0)
    assert type(Gain(1).value) is float
    with pytest.raises(TypeError, match=r"Gain.value: expected a float, got a bool"):
        Gain(True)
    with pytest.raises(ValueError, match="no float equals"):
        Gain(2**53 + 1)


@pytest.mark.parametrize("value", [True, 1.0, "1", None, np.float32(1), np.timedelta64(1, "ns")])
def test_declared_int_rejects_other_types(value):
    with pytest.raises(TypeError, match=r"Tile.rows: expected an integer"):
        Tile(value)


def test_zeros_keep_their_signs():
    assert Gain(0.0) != Gain(-0.0)
    assert math.copysign(1, deserialize(Gain, serialize(Gain(-0.0))).value) == -1


def test_all_nans_are_one_value():
    payload_nan = np.uint64(0xFFF8000000000123).view(np.float64)
    assert (
        len({Gain(float("nan")), Gain(-math.nan), Gain(payload_nan), Gain(np.float32("nan"))}) == 1
    )


def test_numpy_scalars_equal_python_scalars():
    assert Tile(np.int64(4), np.array([1, 2], np.uint8)) == Tile(4, (1, 2))
    scalars = (np.bool_(True), np.float32(0.5), ml_dtypes.bfloat16(2), np.str_("a"), np.int8(-3))
    assert Box(scalars) == Box((True, 0.5, 2.0, "a", -3))


def test_untyped_array_is_rejected_because_its_type_would_be_lost():
    with pytest.raises(TypeError, match="no serializer for ndarray"):
        Box(np.ones(1))


def test_sharing_and_map_order_do_not_matter():
    a = ["x" * 20]
    assert digest([a, a]) == digest([a, copy.deepcopy(a)])
    assert Box({"a": 1, "b": 2}) == Box({"b": 2, "a": 1})


def test_nesting_is_part_of_the_bytes():
    assert Box((1, 23)) != Box((12, 3))
    assert Box(((1,), (2, 3))) != Box(((1, 2), (3,)))


def test_digest_is_the_same_under_any_hash_seed_and_needs_no_numpy():
    code = (
        "import sys; from primkey.serial import digest;"
        "print(digest({'a': {'x', 'y', 'z'}, 'b': 1}).hex(), 'numpy' in sys.modules)"
    )
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed}
        output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        assert output.split() == [digest({"b": 1, "a": {"z", "y", "x"}}).hex(), "False"]


def test_mutating_the_arguments_later_does_not_change_the_record():
    widths, array, nested = [1, 2], np.array([1, 2]), {"a": [1]}
    keys = Tile(1, widths), Tile(1, array), Box(nested)
    widths[0] = array[0] = nested["a"][0] = 9
    assert (keys[0].widths, keys[1].widths, keys[2].value) == ((1, 2), (1, 2), {"a": (1,)})
    assert Tile(1, widths) != keys[0]


def test_records_and_their_maps_are_frozen():
    box = Box({"a": 1})
    with pytest.raises(AttributeError, match="frozen"):
        box.value = 2
    with pytest.raises(AttributeError, match="frozen"):
        del box.value
    with pytest.raises(TypeError, match="cannot be changed"):
        box.value["b"] = 2


def test_copies_and_pickles_are_equal():
    from primkey.primitives.keys import Arg, QuantEntry, Scales

    key = Scales({Arg.dst: QuantEntry(0, "f32")})
    assert copy.copy(key) == copy.deepcopy(key) == pickle.loads(pickle.dumps(key)) == key


def test_threads_can_race_to_use_a_new_class():
    @record("tests.records.Raced")
    class Raced:
        tile: Tile
        text: str

    def digest_keys(_):
        keys = [Raced(Tile(n, (n,) * (n % 20)), "x" * n) for n in range(150)]
        return [digest(deserialize(Raced, serialize(key))) for key in keys]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(digest_keys, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert results == [digest_keys(0)] * 4


def test_validation_runs_when_building_replacing_and_decoding():
    @record("tests.records.Even")
    class Even:
        n: int

        def __post_init__(self):
            if self.n % 2:
                raise ValueError("n is odd")

        @cached_property
        def half(self):
            return self.n // 2

    assert Even(4).half == 2
    with pytest.raises(ValueError, match="odd"):
        replace(Even(2), n=3)
    with pytest.raises(DecodeError, match="odd"):
        deserialize(Even, serialize(Even(2))[:-1] + b"\x03")


def test_added_field_keeps_old_bytes_and_old_readers_reject_new_values(unregister_name):
    @record("tests.records.Growing")
    class New:
        rows: int
        depth: int = added(1)

    unchanged, changed = serialize(New(2)), serialize(New(2, 5))
    assert deserialize(New, unchanged).depth == 1
    with pytest.raises(DecodeError, match="not canonical"):
        deserialize(New, changed[:-1] + b"\x01")
    unregister_name("tests.records.Growing")

    @record("tests.records.Growing")
    class Old:
        rows: int

    assert serialize(Old(2)) == unchanged
    with pytest.raises(DecodeError, match="has no field 'depth'"):
        deserialize(Old, changed)


def test_defaults_without_added_are_serialized():
    assert describe(serialize(Tile(1))).fields == {"rows": 1, "widths": ()}


def test_flags_and_named_enums_round_trip():
    @named_enum("tests.records.Side")
    class Side(enum.Enum):
        left = 0

    @record("tests.records.Opened")
    class Opened:
        modes: tuple[Mode, ...]

    opened = Opened((Mode(0), Mode.write | Mode.read, Mode.read))
    assert deserialize(Opened, serialize(opened)).modes == opened.modes
    assert deserialize(object, serialize([Side.left])) == (Side.left,)


def test_registered_subclass_keeps_its_fields_and_an_unregistered_one_raises():
    @record("tests.records.Deep")
    class Deep(Tile):
        depth: int = 1

    class Unregistered(Tile):
        pass

    assert deserialize(Tile, serialize(Deep(1, (), 7))).depth == 7
    assert Deep(1) != Tile(1)
    for use in (serialize, digest, Box):
        with pytest.raises(TypeError, match="no serializer for Unregistered"):
            use(Unregistered(1))


def test_two_classes_cannot_share_a_name():
    with pytest.raises(ValueError, match="already belongs to"):

        @record("tests.records.Tile")
        class Other:
            rows: int


def test_running_a_notebook_cell_again_replaces_its_class():
    cell, namespace = "@record('tests.records.Cell')\nclass Cell:\n n: int", {"record": record}
    exec(cell, namespace)
    old = namespace["Cell"](1)
    data = serialize(old)
    exec(cell, namespace)
    assert deserialize(namespace["Cell"], data) == namespace["Cell"](1)
    with pytest.raises(TypeError, match="defined again"):
        serialize(old)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing 1 required"),
        ((1, (), 3), {}, "positional arguments"),
        ((1,), {"rows": 1}, "multiple values"),
        ((1,), {"height": 1}, "unexpected keyword"),
    ],
)
def test_invalid_arguments_raise_the_usual_type_error(args, kwargs, message):
    @record(f"tests.records.NewRecord.{message}")
    class NewRecord:
        rows: int
        widths: tuple[int, ...] = ()

    with pytest.raises(TypeError, match=message):
        NewRecord(*args, **kwargs)


def test_fields_and_signature_describe_the_class():
    assert [(f.name, f.type, f.required) for f in fields(Tile)] == [
        ("rows", int, True),
        ("widths", tuple[int, ...], False),
    ]
    assert str(inspect.signature(Tile)) == "(rows, widths=())"


def test_diff_reports_the_innermost_paths():
    a = Box({"t": Tile(1, (2, 3)), "removed": 0, "z": 0.0, "n": math.nan, "k": (1,)})
    b = Box({"t": Tile(1, (2, 4)), "z": -0.0, "n": math.nan, "k": (1, 2)})
    assert {d.path: (d.left, d.right) for d in diff(a, b)} == {
        "value[t].widths[1]": (3, 4),
        "value[removed]": (0, MISSING),
        "value[z]": (0.0, -0.0),
        "value[k]": ((1,), (1, 2)),
    }
    raw = diff(describe(serialize(a)), describe(serialize(b)))
    assert [d.path for d in raw] == [d.path for d in diff(a, b)]
    assert diff(Box(1), Box(True)) != []


def test_post_init_that_is_not_idempotent_is_rejected():
    @record("tests.records.Doubled")
    class Doubled:
        size: int

        def __post_init__(self):
            object.__setattr__(self, "size", 2 * self.size)

    for _ in range(60):  # both before and after __init__ is compiled
        with pytest.raises(ValueError, match=r"Doubled.size: __post_init__ must be idempotent"):
            Doubled(1)


def test_union_of_enums_with_the_same_encoding_is_rejected():
    first, second = enum.Enum("Side", "left"), enum.Enum("Side", "left")

    @record("tests.records.Ambiguous")
    class Ambiguous:
        side: first | second

    with pytest.raises(TypeError, match=r"two enums in this union would serialize as Side\.left"):
        Ambiguous(first.left)


@pytest.mark.parametrize("bits", [8, 9])
def test_flag_with_unnamed_bits_is_rejected(bits):
    flags = named_enum(f"tests.records.Flags{bits}")(enum.IntFlag(f"Flags{bits}", "read write"))
    with pytest.raises(ValueError, match="has no name"):
        serialize(flags(bits))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="frozendict is new in Python 3.15")
def test_frozendict_serializes_as_a_map():
    assert serialize(frozendict(a=1)) == serialize({"a": 1})  # noqa: F821
