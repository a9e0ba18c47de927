"""The bytes of types that need no registration. Stored keys depend on them: never change one."""

import dataclasses
import enum
import sys
from collections import OrderedDict
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from types import ModuleType
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from primkey.serial import deserialize, serialize

app = ModuleType("app")


def move_to_app(cls):
    cls.__module__ = app.__name__
    setattr(app, cls.__name__, cls)
    return cls


@move_to_app
class Shape(NamedTuple):
    rows: int
    columns: int


@move_to_app
@dataclasses.dataclass(frozen=True)
class Tile:
    shape: Shape


@move_to_app
@dataclasses.dataclass(frozen=True)
class Square:
    side: int

    def __post_init__(self):
        object.__setattr__(self, "area", self.side**2)


@move_to_app
class Layout(enum.Enum):
    rows = 7


@pytest.fixture(autouse=True)
def load_app(monkeypatch):
    monkeypatch.setitem(sys.modules, app.__name__, app)


# The bytes are written from docs/format.md, and follow the header 92 01.
SHAPE = b"\x83\xa1@\xa9app:Shape\xa4rows\x08\xa7columns\x10"
DTYPE = b"\x82\xa1@\xabnumpy:dtype\xa1*"
UINT8 = DTYPE + b"\x91\xa5uint8"
GOLDEN_BODIES = [
    (Shape(8, 16), SHAPE),
    (Tile(Shape(8, 16)), b"\x82\xa1@\xa8app:Tile\xa5shape" + SHAPE),
    (
        Square(3),
        b"\x83\xa1@\xaaapp:Square\xa4side\x03\xa8__dict__\x82\xa1@\xa3map\xa1*\x91\x92\xa4area\x09",
    ),
    (Layout.rows, b"\x83\xa1@\xaaapp:Layout\xa4name\xa4rows\xa5value\x07"),
    (
        OrderedDict(b=1, a=2),
        b"\x82\xa1@\xb7collections:OrderedDict\xa1*\x92\x92\xa1b\x01\x92\xa1a\x02",
    ),
    (PosixPath("a/b"), b"\x82\xa1@\xb1pathlib:PosixPath\xa1*\x91\xa3a/b"),
    (PurePosixPath("\udcff"), b"\x82\xa1@\xb5pathlib:PurePosixPath\xa1*\x91\xc4\x03\xed\xb3\xbf"),
    (PureWindowsPath("a/b"), b"\x82\xa1@\xb7pathlib:PureWindowsPath\xa1*\x91\xa3a\\b"),
    (np.dtype("u1"), UINT8),
    (np.dtype(ml_dtypes.bfloat16), DTYPE + b"\x91\xa8bfloat16"),
    (np.dtype(">f4"), DTYPE + b"\x91\xa3>f4"),
    (np.dtype("T"), DTYPE + b"\x91\xa1T"),
    (np.dtype(("u1", 2)), DTYPE + b"\x92" + UINT8 + b"\x91\x02"),
    (np.dtype([("a", "u1")]), DTYPE + b"\x93\x91\x93\xa1a" + UINT8 + b"\x00\x01\xc2"),
    (np.float32, b"\x82\xa1@\xadnumpy:generic\xa1*\x91\xa7float32"),
]


@pytest.mark.parametrize(
    ("value", "body"), GOLDEN_BODIES, ids=[repr(value) for value, _ in GOLDEN_BODIES]
)
def test_value_keeps_its_bytes(value, body):
    assert serialize(value) == b"\x92\x01" + body
    assert deserialize(object, b"\x92\x01" + body) == value


def test_torch_values_keep_their_bytes():
    torch = pytest.importorskip("torch")
    for value, body in [
        (type(torch.__version__)("2.11.0"), b"\xa62.11.0"),
        (torch.half, b"\x82\xa1@\xabtorch:dtype\xa1*\x91\xa7float16"),
        (torch.Size([2, 300]), b"\x82\xa1@\xaatorch:Size\xa1*\x92\x02\xcd\x01\x2c"),
        (torch.device("cpu"), b"\x82\xa1@\xactorch:device\xa1*\x92\xa3cpu\xc0"),
        (torch.device("cuda:1"), b"\x82\xa1@\xactorch:device\xa1*\x92\xa4cuda\x01"),
    ]:
        test_value_keeps_its_bytes(value, body)
