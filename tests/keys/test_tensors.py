import itertools

import numpy as np
import pytest

from primkey.primitives.keys import DataType, FormatKind, ShapeError, TensorDesc

F32 = DataType.f32


@pytest.mark.parametrize(
    ("tag", "strides"),
    [
        ("nchw", (60, 20, 5, 1)),
        ("abx", (60, 20, 5, 1)),
        ("nhwc", (60, 1, 15, 3)),
        ("axb", (60, 1, 15, 3)),
        ("chwn", (1, 40, 10, 2)),
        ("nChw16c", (320, 320, 80, 16)),
        ("aBx16b", (320, 320, 80, 16)),
        ("NChw16n16c", (5120, 5120, 1280, 256)),
    ],
)
def test_tags_give_onednn_strides(tag, strides):
    assert TensorDesc.from_tag((2, 3, 4, 5), F32, tag).strides == strides


@pytest.mark.parametrize(
    ("alias", "tag"),
    {"nc": "ab", "tn": "ab", "tnc": "abc", "ntc": "bac", "nwc": "acb", "ndhwc": "acdeb"}.items(),
)
def test_aliases_name_plain_tags(alias, tag):
    assert TensorDesc.from_tag((2, 3, 4, 5, 6)[: len(tag)], F32, alias).tag == tag


def test_every_order_agrees_with_numpy():
    for order in itertools.permutations(range(4)):
        array = np.empty([(2, 3, 4, 5)[axis] for axis in order], "u1").transpose(np.argsort(order))
        tag = "".join("abcd"[axis] for axis in order)
        tensor = TensorDesc(array.shape, F32, array.strides)
        assert tensor == TensorDesc.from_tag((2, 3, 4, 5), F32, tag)
        assert (tensor.tag, tensor.is_dense) == (tag, True)


def test_blocked_layout_is_padded_and_addressed_as_in_onednn():
    tensor = TensorDesc.from_tag((2, 20, 3, 4), F32, "aBcd16b")
    assert tensor.padded_dims == (2, 32, 3, 4)
    for n, c, h, w in np.ndindex(tensor.dims):
        assert tensor.offset_of((n, c, h, w)) == (((n * 2 + c // 16) * 3 + h) * 4 + w) * 16 + c % 16


def test_doubly_blocked_layout_maps_each_index_to_a_distinct_offset():
    tensor = TensorDesc.from_tag((8, 8), F32, "AB2b4a2b")
    assert sorted(map(tensor.offset_of, np.ndindex(8, 8))) == list(range(64))


def test_stride_of_a_size_one_dimension_does_not_matter():
    assert TensorDesc.from_tag((2, 1, 4, 5), F32, "nchw") == TensorDesc.from_tag(
        (2, 1, 4, 5), F32, "nhwc"
    )
    assert TensorDesc((1, 4), F32, (77, -1)).strides == (0, -1)


def test_four_bit_values_share_bytes():
    assert TensorDesc.from_tag((5,), DataType.u4).dense_bytes == 3


def test_every_dtype_has_a_bit_width():
    widths = [dtype.bits for dtype in DataType]
    assert widths == [64, 32, 16, 16, 8, 8, 32, 64, 8, 8, 8, 8, 4, 4, 4, 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dims": (1,) * 13}, "at most 12"),
        ({"dims": (-1, 3)}, "dims must be"),
        ({"dims": (2**63, 3)}, "dims must be"),
        ({"strides": (1,)}, "needs 2 strides"),
        ({"blocks": ((4, 2),)}, "dimension below 2"),
        ({"blocks": ((4, 1),), "padding": (0, 2)}, "not a multiple of block size"),
        ({"padded_offsets": (1, 0)}, "padded offset"),
        ({"offset": -1}, "offset must be"),
        ({"format": FormatKind.any}, "has no strides"),
        ({"format": FormatKind.host_scalar}, "has no dimensions"),
    ],
)
def test_invalid_tensor_cannot_be_built(changes, message):
    with pytest.raises(ValueError, match=message):
        TensorDesc(**{"dims": (2, 3), "dtype": F32, "strides": (3, 1)} | changes)


@pytest.mark.parametrize("tag", ["abc", "aa", "aB", "ab4b", "aB1b", "nchw", ""])
def test_tag_that_does_not_match_the_shape_is_rejected(tag):
    with pytest.raises(ShapeError):
        TensorDesc.from_tag((2, 3), F32, tag)
