"""`primkey.fuzz` on users' own classes."""

from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import ClassVar, NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from primkey import fuzz
from primkey.serial import OrderedMap, deserialize, record, serialize

torch = pytest.importorskip("torch")

ARCHITECTURES = {"sm_80": 108, "sm_90a": 132}
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def check_member(name, value, choices):
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value}")


@record("tests.fuzz.Restricted")
class Restricted:
    layouts: ClassVar = ("row_major", "column_major")

    rows: int
    columns: int
    stages: int
    architecture: str
    layout: str
    cluster: tuple[int, int]

    def __post_init__(self):
        if self.rows not in (48, 96) or self.columns not in {208, 224} or not 4 < self.stages < 7:
            raise ValueError("the tile is not supported")
        for name, choices in (("architecture", ARCHITECTURES), ("layout", self.layouts)):
            check_member(name, getattr(self, name), choices)
        assert self.cluster in [(7, 1), (5, 9)]


class Placement(NamedTuple):
    device: torch.device
    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class Kernel:
    placement: Placement
    accumulator: np.dtype
    source: Path
    include: PurePath
    version: type(torch.__version__)
    signature: OrderedMap[str, float]
    flags: list[str]


class Target:
    def __init__(self, name, warp_count):
        self.name, self.warp_count = name, warp_count


serialize.register(Target, name="tests.fuzz.Target")(
    lambda target, stream: serialize(target.name, stream)  # the defect: warp_count is omitted
)
deserialize.register(Target)(lambda source: Target(deserialize(str, source), 4))


@record("tests.fuzz.Launch")
class Launch:
    rows: int
    target: Target


def test_records_finds_every_value_of_restricted_fields():
    instances = []

    @seeded
    @given(fuzz.records(Restricted))
    def collect_instance(obj):
        instances.append(obj)

    collect_instance()
    for name in Restricted.__match_args__:
        assert len({getattr(obj, name) for obj in instances}) == 2, name


@seeded
@given(st.data())
def test_existing_types_satisfy_the_properties(data):
    kernel = data.draw(fuzz.records(Kernel))
    fuzz.check_round_trip(kernel)
    fuzz.check_equality(kernel, data.draw(fuzz.records(Kernel)))
    name = data.draw(st.sampled_from(Kernel.__match_args__))
    if changed := data.draw(fuzz.with_field_changed(kernel, name)):
        fuzz.check_changed_field(kernel, changed, name)
    fuzz.check_bytes(data.draw(fuzz.mutations(serialize(kernel))))


@pytest.mark.parametrize(
    "check",
    [
        lambda a, b: fuzz.check_round_trip(a),
        fuzz.check_equality,
        lambda a, b: fuzz.check_changed_field(a, b, "target"),
    ],
)
def test_failure_names_the_field_and_shows_both_values(check):
    with pytest.raises(AssertionError, match=r"Launch\.target\.warp_count: 8 != 4"):
        check(Launch(1, Target("sm_90", 8)), Launch(1, Target("sm_90", 4)))


def test_change_of_another_field_is_reported():
    target = Target("sm_90", 4)
    with pytest.raises(AssertionError, match="only target should differ, but rows: 1 != 2"):
        fuzz.check_changed_field(Launch(1, target), Launch(2, target), "target")
