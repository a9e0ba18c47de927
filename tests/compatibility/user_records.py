"""A user's key classes. The stored fixtures name them, so their names and fields must stay."""

from collections.abc import Mapping
from enum import StrEnum
from fractions import Fraction

from primkey.serial import added, deserialize, named_enum, record, serialize


@named_enum("compatibility.Order")
class Order(StrEnum):
    row_major = "row_major"
    column_major = "column_major"


@record("compatibility.Tile")
class Tile:
    rows: int
    widths: tuple[int, ...] = ()
    swizzle: bool = added(False)


@record("compatibility.Matmul")
class Matmul:
    tile: Tile
    order: Order
    alpha: float
    options: Mapping[str, object]
    target: str

    @property
    def label(self):
        return f"matmul of {self.tile.rows} rows"


class Ratio(Fraction):
    """A class that is serialized by registered functions."""


@serialize.register(Ratio, name="compatibility.Ratio")
def write_ratio(value, stream):
    serialize(value.numerator, stream)
    serialize(value.denominator, stream)


@deserialize.register(Ratio)
def read_ratio(source):
    return Ratio(deserialize(int, source), deserialize(int, source))


PINNED_KEY = Matmul(Tile(8, (16, 32)), Order.row_major, 0.5, {"é": b"\x00", "split": 2}, "sm_90")
BUILT_KEY = Matmul(Tile(64, (), True), Order.column_major, -0.0, {}, "x86-64-v3")
TUPLE_KEY = ("table", 1, None, frozenset({-1, 2**64 - 1}))
USER_KEYS = {
    "kept": PINNED_KEY,
    "built": BUILT_KEY,
    "tuple": TUPLE_KEY,
    "ratio": Ratio(1, 3),
    "enum": Order.row_major,
}
# (key, payload, keep)
USER_ENTRIES = [
    (PINNED_KEY, b"a measured result", True),
    (BUILT_KEY, bytes(range(256)), False),
    (TUPLE_KEY, b"", False),
]
