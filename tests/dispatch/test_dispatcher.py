"""Device names."""

import pytest

from primkey.primitives.dispatch.dispatcher import parse_device


@pytest.mark.parametrize(("name", "index"), [("cpu", None), ("cuda:0", 0), ("cuda:12", 12)])
def test_a_device_name_gives_its_index(name, index):
    assert parse_device(name) == index
