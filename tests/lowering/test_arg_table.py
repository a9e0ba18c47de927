"""`ARG_SPECS` decides the facts about an argument, whatever its name."""

import pytest

from primkey.primitives.keys import MAX_POST_OPS, DataType, NormDesc, NormKind, PropKind
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.arg_table import ARG_SPECS, get_arg_spec
from primkey.primitives.lowering.index_mapping import compute_layout


def test_an_input_whose_name_begins_like_an_output_is_no_output(monkeypatch):
    monkeypatch.setitem(ARG_SPECS, "sum_scale", ARG_SPECS["src_scale"]._replace(name="sum_scale"))
    x = arg_table.make_dense_desc((4, 64), DataType.f32)
    desc = NormDesc(NormKind.layer, PropKind.forward_inference, x, x, 1e-5, 0, 1)
    layout = compute_layout(desc, arg_table.get_arg_descs(desc) | {"sum_scale": x})
    assert "sum_scale" in layout.list_full_size_args()
    assert layout.list_full_size_outputs() == ["y"]


@pytest.mark.parametrize("index", [0, 3, MAX_POST_OPS - 1])
def test_post_op_arguments_have_the_index_of_their_post_op(index):
    for arg_name in (f"operand{index}", f"cond{index}", f"doperand{index}"):
        assert get_arg_spec(arg_name).op_index == index


def test_every_argument_that_a_spec_refers_to_is_in_the_table():
    for spec in ARG_SPECS.values():
        assert {spec.grad_name, spec.saved_from, spec.may_alias} <= {None, *ARG_SPECS}


def test_an_unknown_argument_raises():
    with pytest.raises(KeyError, match="no argument named 'sum_scale'"):
        get_arg_spec("sum_scale")
