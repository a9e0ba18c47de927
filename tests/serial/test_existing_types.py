"""Keys of the types that authors already have, which need no registration."""

import collections
import copy
import enum
import os
import pickle
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field, make_dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

import ml_dtypes
import msgpack
import numpy as np
import pytest

from primkey.serial import (
    DecodeError,
    OrderedMap,
    describe,
    deserialize,
    diff,
    digest,
    record,
    serialize,
)


class Layout(enum.Enum):
    row_major = 0
    column_major = 1


class Access(enum.IntFlag):
    read = 1
    write = 2


class Shape(NamedTuple):
    rows: int
    columns: int


@dataclass(frozen=True)
class TileConfig:
    shape: Shape
    layout: Layout = Layout.row_major
    stages: int = field(default=2, kw_only=True)

    def __post_init__(self):
        if self.stages < 1:
            raise ValueError("stages must be positive")

    @cached_property
    def size(self):
        return self.shape.rows * self.shape.columns


@dataclass(frozen=True, slots=True)
class Schedule:
    loops: list[list[int]]
    options: "dict[str, set[int]] | None" = None


@dataclass(frozen=True)
class Scaled:
    size: int
    factor: InitVar[int]

    def __post_init__(self, factor):
        object.__setattr__(self, "scaled_size", self.size * factor)


@record("tests.existing.Box")
class Box:
    value: object


@record("tests.existing.Launch")
class Launch:
    config: TileConfig
    dtype: np.dtype
    source: Path
    version: str
    dims: tuple[int, ...]
    signature: OrderedMap[str, int]
    options: Mapping[str, int]


CONFIG = TileConfig(Shape(8, 16))
VALUES = [
    CONFIG,
    Shape(8, 16),
    (8, 16),
    Schedule([[1], [2, 3]], {"unroll": {4}}),
    Layout.column_major,
    Access.read | Access.write,
    Access(0),
    *(cls("a/b") for cls in (Path, PurePosixPath, PureWindowsPath, str)),
    Path(os.fsdecode(b"\xff")),
    *map(np.dtype, ["f4", ">f4", "?", "U3", "M8[ns]", "V1", "V2", "T", "O", ("f4", (2, 3))]),
    *map(np.dtype, [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]),
    *(np.dtype([("a", "u1"), (("title", "b"), "f4", 2)], align=align) for align in (False, True)),
    np.float32,
    ml_dtypes.bfloat16,
    OrderedMap(a=1, b=2),
    OrderedMap(b=2, a=1),
    OrderedMap(),
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def run_python(*arguments, cwd):
    return subprocess.check_output([sys.executable, *arguments], cwd=cwd, text=True).strip()


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_value_comes_back_as_its_own_type(value):
    data = serialize(value)
    for decoded in (
        deserialize(object, data),
        deserialize(type(value), data),
        deserialize(Box, serialize(Box(value))).value,
    ):
        assert type(decoded) is type(value)
        assert decoded == value
    assert diff(describe(serialize(Box(value))), Box(value)) == diff(value, value) == []


def test_different_values_have_different_digests():
    assert len(set(map(digest, [*VALUES, {}, {"a": 1, "b": 2}]))) == len(VALUES) + 2


def test_torch_values_come_back_and_have_different_digests(torch):
    values = [torch.Size([8, 16]), torch.float32, torch.bfloat16]
    values += map(torch.device, ["cpu", "cuda", "cuda:0", "cuda:1"])
    for value in values:
        test_value_comes_back_as_its_own_type(value)
    assert len(set(map(digest, values + VALUES))) == len(values + VALUES)


def test_field_may_declare_a_union_of_dtypes(torch):
    @record("tests.existing.Cast")
    class Cast:
        dtype: np.dtype | torch.dtype

    for dtype in (np.dtype("f2"), torch.float16):
        assert deserialize(Cast, serialize(Cast(dtype))).dtype == dtype


def test_declared_fields_accept_the_types(torch):
    signature = OrderedDict(y=1, x=2)
    arguments = CONFIG, np.dtype("f2"), Path("k.cu"), torch.__version__, torch.Size([2])
    launch = deserialize(Launch, serialize(Launch(*arguments, {"y": 1, "x": 2}, signature)))
    assert (launch.config, launch.dtype, launch.source, launch.version, launch.dims) == arguments
    assert (list(launch.signature), list(launch.options)) == (["y", "x"], ["x", "y"])


def test_subclass_of_str_is_encoded_as_its_text(torch):
    data = serialize(torch.__version__)
    assert data == serialize(str(torch.__version__))
    assert type(deserialize(type(torch.__version__), data)) is type(torch.__version__)


def test_subclass_of_str_with_attributes_is_rejected():
    class Token(str):
        pass

    token = Token("a")
    token.kind = 1
    with pytest.raises(TypeError, match="would drop what the subclass adds"):
        serialize(token)


def test_ordered_dict_keeps_its_order():
    data = serialize(OrderedDict(b=1, a=2))
    assert data == serialize(OrderedMap(b=1, a=2))
    assert type(deserialize(OrderedDict, data)) is OrderedDict
    assert list(deserialize(object, data)) == list(describe(data)) == ["b", "a"]


def test_ordered_map_is_immutable_and_can_be_copied():
    mapping = OrderedMap(b=1, a=2)
    assert pickle.loads(pickle.dumps(mapping)) == copy.deepcopy(mapping) == mapping.copy()
    assert len({mapping, OrderedMap(b=1) | {"a": 2}, OrderedMap(a=2, b=1)}) == 2
    with pytest.raises(TypeError, match="an OrderedMap cannot be changed"):
        mapping.move_to_end("b")


def test_diff_names_the_field_of_a_dataclass_or_ordered_map():
    assert diff(CONFIG, TileConfig(Shape(8, 32))) == [("shape.columns", 16, 32)]
    assert diff(OrderedMap(a=1, b=2), OrderedMap(a=1, b=3)) == [("[b]", 2, 3)]
    assert [d.path for d in diff(Box(OrderedMap(a=1, b=2)), Box(OrderedMap(b=2, a=1)))] == ["value"]


def test_attribute_that_is_not_a_field_is_part_of_the_key():
    assert digest(Scaled(2, 3)) != digest(Scaled(2, 4))
    assert deserialize(Scaled, serialize(Scaled(2, 3))).scaled_size == 6


def test_cached_property_is_not_part_of_the_key():
    config = TileConfig(Shape(8, 16))
    assert config.size == 128
    assert digest(config) == digest(TileConfig(Shape(8, 16)))


def test_record_keeps_its_own_copy_of_a_list_in_a_dataclass():
    schedule = Schedule([[1]])
    box = Box(schedule)
    schedule.loops[0].append(2)
    assert box.value == Schedule([[1]])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (make_dataclass("Mutable", ["size"])(1), r"use @dataclass\(frozen=True\)"),
        (TileConfig(Shape(1, print)), r"shape\.columns: no serializer for builtin_function"),
        (np.dtype("f4", metadata={"unit": "m"}), "has metadata"),
        (np.dtypes.StringDType(na_object=None), "parameters"),
        (np.floating, "not the scalar type"),
    ],
)
def test_value_that_would_lose_information_is_rejected(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        serialize(value)


def make_local_class(factor):
    @dataclass(frozen=True)
    class Local:
        size: int

        def scale_size(self):
            return self.size * factor

    return Local


def test_local_classes_with_one_name_differ_by_their_definitions():
    values = [
        make_local_class(2)(1),
        make_local_class(3)(1),
        make_dataclass("Local", ["size"], frozen=True)(1),
        make_dataclass("Local", ["size"], frozen=True, namespace={"warp_count": 4})(1),
        collections.namedtuple("Local", "size")(1),
        collections.namedtuple("Local", "rows")(1),
        enum.Enum("Local", {"size": 1}).size,
        enum.Enum("Local", {"size": 2}).size,
    ]
    assert len(set(map(digest, values))) == len(values)


def test_local_class_that_is_defined_twice_decodes_as_the_requested_one():
    first, second = make_local_class(5), make_local_class(5)
    assert serialize(first(1)) == serialize(second(1))
    assert deserialize(first, serialize(second(1))) == first(1)


def test_local_class_with_an_opaque_closure_value_is_rejected():
    with pytest.raises(TypeError, match="define the class at the top level"):
        serialize(make_local_class(object())(1))


SHAPE = {"@": f"{__name__}:Shape"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (SHAPE | {"rows": 1}, "lacks its field 'columns'"),
        (SHAPE | {"rows": 1, "columns": 2, "depth": 3}, "has no field 'depth'"),
        (SHAPE | {"columns": 2, "rows": 1}, "not canonical"),
        ({"@": f"{__name__}:TileConfig", "shape": 0, "layout": 0, "stages": 0}, "must be positive"),
        ({"@": f"{__name__}:Layout", "name": "row_major", "value": 7}, "value .* not canonical"),
        ({"@": "collections:Counter"}, "not a frozen dataclass"),
        ({"@": "colorsys:Color"}, "import the module"),
        ({"@": "numpy:dtype", "*": ["f4"]}, "not canonical"),
        ({"@": "pathlib:PurePosixPath", "*": ["a//b"]}, "not canonical"),
        ({"@": "collections:OrderedDict", "*": [[2, 0], [1, 0], [2, 0]]}, "duplicate key"),
    ],
)
def test_invalid_encoding_is_rejected_with_its_cause(value, cause):
    with pytest.raises(DecodeError, match=cause):
        deserialize(object, msgpack.packb([1, value]))


@pytest.mark.parametrize(("name", "cause"), [("half", "not canonical"), ("zeros", "no dtype")])
def test_invalid_torch_dtype_is_rejected_with_its_cause(torch, name, cause):
    with pytest.raises(DecodeError, match=cause):
        deserialize(object, msgpack.packb([1, {"@": "torch:dtype", "*": [name]}]))


SCRIPT = """
import dataclasses, sys, typing
from primkey.serial import deserialize, serialize

@dataclasses.dataclass(frozen=True)
class Config:
    tile: object

def make_tile():
    class Tile(typing.NamedTuple):
        rows: int
        def count_bytes(self):
            return self.rows * 4
    return Tile(8)

config = Config(make_tile())
if sys.argv[1:]:
    print(deserialize(object, bytes.fromhex(sys.argv[1])) == config)
else:
    print(serialize(config).hex())
"""


def test_classes_of_a_script_are_named_after_it_and_decode_in_another_process(tmp_path):
    (tmp_path / "moved").mkdir()
    for name in ("first.py", "second.py", "moved/first.py"):
        (tmp_path / name).write_text("\n" * len(name) + SCRIPT)
    data = run_python("first.py", cwd=tmp_path)
    assert run_python("second.py", cwd=tmp_path) != data
    assert run_python("-c", "import first", cwd=tmp_path) == data
    assert run_python("moved/first.py", data, cwd=tmp_path) == "True"


def test_decoding_imports_nothing(tmp_path, torch):
    code = """
import sys
from primkey.serial import DecodeError, deserialize
modules = set(sys.modules)
for data in sys.argv[1:]:
    try:
        deserialize(object, bytes.fromhex(data))
    except DecodeError as error:
        assert "import the module" in str(error)
print(set(sys.modules) - modules, {"numpy", "torch"} & modules)
"""
    messages = [serialize(value).hex() for value in (torch.int8, np.dtype("f4"), CONFIG)]
    assert run_python("-c", code, *messages, cwd=tmp_path) == "set() set()"
