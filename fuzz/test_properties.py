"""Property tests of every registered key. PRIMKEY_FUZZ_SCALE multiplies the example count."""

import os

import pytest
from hypothesis import HealthCheck, Phase, find, given, settings
from hypothesis import strategies as st

from primkey import fuzz
from primkey.fuzz.keys import check_text, check_text_round_trip, list_key_classes
from primkey.fuzz.samples import SAMPLE_TEXTS
from primkey.primitives.keys import NormDesc
from primkey.serial import fields, serialize

SCALE = int(os.environ.get("PRIMKEY_FUZZ_SCALE", "1"))

parametrize_key_classes = pytest.mark.parametrize(
    "cls", list_key_classes(), ids=lambda cls: cls.__name__
)


def make_settings(count: int) -> settings:
    return settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@parametrize_key_classes
@make_settings(15)
@given(data=st.data())
def test_keys_round_trip_and_are_equal_exactly_when_their_bytes_are(
    cls: type, data: st.DataObject
) -> None:
    a: object = data.draw(fuzz.records(cls))
    fuzz.check_round_trip(a)
    fuzz.check_equality(a, data.draw(fuzz.records(cls)))


@st.composite
def draw_changed_pair(draw: st.DrawFn, cls: type, name: str) -> tuple[object, object]:
    obj: object = draw(fuzz.records(cls))
    return obj, draw(fuzz.with_field_changed(obj, name))


def check_field_changes(cls: type, name: str) -> None:
    """Check two changes of field `name`. Fail if Hypothesis finds fewer."""
    checked_count = 0

    def check_pair(pair: tuple[object, object]) -> bool:
        nonlocal checked_count
        if pair[1] is None:
            return False
        fuzz.check_changed_field(*pair, name)
        checked_count += 1
        return checked_count >= 2

    search_settings = settings(make_settings(500), phases=[Phase.generate])
    find(draw_changed_pair(cls, name), check_pair, settings=search_settings)


@parametrize_key_classes
def test_changing_any_one_field_changes_the_digest(cls: type) -> None:
    for field in fields(cls):
        check_field_changes(cls, field.name)


@parametrize_key_classes
@make_settings(12)
@given(data=st.data())
def test_mutated_keys_are_rejected_or_serialize_back(cls: type, data: st.DataObject) -> None:
    encoded = serialize(data.draw(fuzz.records(cls)))
    for _ in range(6):
        fuzz.check_bytes(data.draw(fuzz.mutations(encoded)))


@make_settings(200)
@given(st.binary(), st.sampled_from([b"\x92\x01", b"", b"\x92\x01\x82\xa1@\xa3map\xa1*"]))
def test_arbitrary_bytes_are_rejected_or_serialize_back(data: bytes, start: bytes) -> None:
    fuzz.check_bytes(start + data)


@make_settings(100)
@given(fuzz.values(object))
def test_plain_values_round_trip(value: object) -> None:
    data = serialize(value)
    assert fuzz.check_bytes(data)
    fuzz.check_round_trip(value)


@make_settings(120)
@given(fuzz.records(NormDesc))
def test_formatted_line_parses_back_to_the_same_key(desc: NormDesc) -> None:
    check_text_round_trip(desc)


@pytest.mark.parametrize("text", SAMPLE_TEXTS, ids=range(len(SAMPLE_TEXTS)))
def test_sample_texts_parse(text: str) -> None:
    assert check_text(text)


@make_settings(300)
@given(st.sampled_from(SAMPLE_TEXTS).flatmap(lambda text: fuzz.mutations(text.encode())))
def test_mutated_text_is_rejected_or_parsed(data: bytes) -> None:
    check_text(data.decode(errors="replace"))
