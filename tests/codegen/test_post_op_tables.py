"""Every eltwise and binary algorithm is defined in each place that adding a post-op touches."""

import pytest

from primkey.primitives import ops
from primkey.primitives.codegen import post_ops as codegen_post_ops
from primkey.primitives.keys import BinaryAlg, EltwiseAlg
from primkey.primitives.keys.post_ops import NONDIFFERENTIABLE_ALGS
from primkey.primitives.reference import post_ops as reference_post_ops

for_each_alg = pytest.mark.parametrize("alg", [*EltwiseAlg, *BinaryAlg], ids=str)


def get_base_alg(alg):
    return alg.base if isinstance(alg, EltwiseAlg) else alg


def get_table_entry(module, alg):
    """Return the entry of `alg` in the `ELTWISE` or `BINARY` table of `module`."""
    table_name = "ELTWISE" if isinstance(alg, EltwiseAlg) else "BINARY"
    entry = getattr(module, table_name).get(get_base_alg(alg))
    assert entry, f"add {get_base_alg(alg)} to {table_name} in {module.__file__}"
    return entry


def assert_gradient_matches_declaration(module, alg, gradient_function):
    if get_base_alg(alg) in NONDIFFERENTIABLE_ALGS:
        assert gradient_function is None, (
            f"remove {alg} from NONDIFFERENTIABLE_ALGS in keys/post_ops.py: "
            f"{module.__file__} defines its gradient"
        )
    else:
        assert gradient_function, (
            f"add the gradient of {alg} to {module.__file__}, "
            f"or add {alg} to NONDIFFERENTIABLE_ALGS in keys/post_ops.py"
        )


@for_each_alg
def test_codegen_defines_the_value_and_gradient(alg):
    if alg is BinaryAlg.select:
        entry = codegen_post_ops.make_select(condition=None)
    else:
        entry = get_table_entry(codegen_post_ops, alg)
    gradient_function = entry.gradient if isinstance(alg, EltwiseAlg) else entry.gradients
    assert_gradient_matches_declaration(codegen_post_ops, alg, gradient_function)


@for_each_alg
def test_reference_defines_the_value_and_derivatives(alg):
    entry = get_table_entry(reference_post_ops, alg)
    assert_gradient_matches_declaration(reference_post_ops, alg, entry.derivative)
    if isinstance(alg, BinaryAlg):
        assert_gradient_matches_declaration(reference_post_ops, alg, entry.operand_derivative)


@for_each_alg
def test_ops_has_a_function(alg):
    name = get_base_alg(alg).value
    assert callable(getattr(ops, name, None)), f"add a function {name} to {ops.__file__}"


@for_each_alg
def test_pytorchs_operators_define_each_differentiable_algorithm(alg):
    pytest.importorskip("torch")
    from primkey.primitives.api import torch_ops

    if get_base_alg(alg) not in {*NONDIFFERENTIABLE_ALGS, BinaryAlg.select}:
        get_table_entry(torch_ops, alg)
