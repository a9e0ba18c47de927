"""For transforms and tensors without real storage, layers fall back and functions raise."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch_frontend.support import (
    assert_all_close,
    make_layer_pair,
    make_patched_copy,
    randomize_module,
    record_launches,
)

from primkey.primitives import backward, layer_norm, prepare

# Forward-mode AD scripts its decompositions.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
SHAPE = (4, 64)


def compute_dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def capture_wrapper(transform, x):
    """Return the wrapper of x that has outlived `transform`."""
    wrappers = []
    transform(lambda wrapper: wrappers.append(wrapper) or wrapper.sum())(x)
    return wrappers[0]


def run_in_fake_mode(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return type(function(x)).__name__ == "FakeTensor"


TRANSFORMS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x.cos()])),
    "dual": compute_dual_tangent,
}
EAGER_CASES = TRANSFORMS | {
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "escaped_grad": lambda f, x: f(capture_wrapper(torch.func.grad, x)),
    "functional_tensor": lambda f, x: torch._from_functional_tensor(
        f(torch._to_functional_tensor(x))
    ),
    "wrapper_subclass": lambda f, x: f(TwoTensor(x, x.cos())).b,
    "make_fx": lambda f, x: make_fx(lambda x: f(x))(x)(x.cos()),
    "pre_dispatch": lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x)(x.cos()),
    "fake_mode": run_in_fake_mode,
}


@pytest.mark.parametrize("case", EAGER_CASES)
def test_a_layer_gives_pytorchs_result_before_and_after_kernel_calls(device, case):
    layer, reference = make_layer_pair("LayerNorm", 64, elementwise_affine=False, device=device)
    x = torch.randn(SHAPE, device=device)
    with record_launches() as launches:
        for call_count in range(3):
            assert_all_close(EAGER_CASES[case](layer, x), EAGER_CASES[case](reference, x))
            assert len(launches) == call_count
            layer(x)


@pytest.mark.parametrize("case", EAGER_CASES)
def test_a_function_raises_before_and_after_kernel_calls(device, case):
    x = torch.randn(SHAPE, device=device)
    for function in (layer_norm, prepare(layer_norm, x)):
        for _ in range(3):
            with pytest.raises((TypeError, NotImplementedError), match=r"primkey|__torch_disp"):
                EAGER_CASES[case](function, x)
            function(x)


@pytest.mark.parametrize("case", TRANSFORMS)
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.usefixtures("deferred_gc")
def test_a_transform_inside_compiled_code_gives_the_eager_result(device, compiled, case, norm):
    model = nn.Sequential(nn.Linear(64, 64), norm(64), nn.Linear(64, 3))
    patched, _ = make_patched_copy(randomize_module(model.to(device)))
    x, transform = torch.randn(SHAPE, device=device), TRANSFORMS[case]

    def run_compiled(module):
        torch.compiler.reset()
        return compiled(lambda x: transform(lambda x: module(x), x), fullgraph=False)(x)

    try:
        actual = run_compiled(patched)
    except RuntimeError as error:
        with pytest.raises(type(error)):
            run_compiled(model)
        pytest.skip("this PyTorch cannot compile the transform of its own layer")
    assert_all_close(actual, transform(model, x))


@pytest.mark.parametrize("case", TRANSFORMS)
@pytest.mark.usefixtures("deferred_gc")
def test_a_transform_of_a_function_inside_compiled_code_raises(device, compiled, case):
    x, transform = torch.randn(SHAPE, device=device), TRANSFORMS[case]
    with pytest.raises((TypeError, NotImplementedError), match="primkey"):
        compiled(lambda x: transform(layer_norm, x), fullgraph=False)(x)


@pytest.mark.usefixtures("deferred_gc")
def test_a_compiled_layer_is_traced_again_for_a_dual_input(device, compiled):
    layer, reference = make_layer_pair("LayerNorm", 64, device=device)
    call, x = compiled(layer, backend="eager", fullgraph=False), torch.randn(SHAPE, device=device)
    call(x)
    assert_all_close(compute_dual_tangent(call, x), compute_dual_tangent(reference, x))


@pytest.mark.parametrize("case", ["dual", "make_fx", "vmap", "functionalize"])
def test_backward_raises_for_a_transformed_gradient(device, case):
    x = torch.randn(SHAPE, device=device)
    result = layer_norm(x, full_output=True)
    for _ in range(3):
        backward(result, x)
        with pytest.raises((TypeError, NotImplementedError), match="primkey"):
            EAGER_CASES[case](lambda dy: backward(result, dy).x, x)


def test_the_operator_raises_instead_of_dropping_a_tangent(device):
    def call_operator(x):
        return torch.ops.primkey.norm(x, *[None] * 5, [], "layer", -1, 1e-5, "", None, False)[0]

    for case in ("jvp", "dual"):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            TRANSFORMS[case](call_operator, torch.randn(SHAPE, device=device))


def test_a_layer_takes_the_results_of_asynchronous_collectives(device):
    collectives = pytest.importorskip("torch.distributed._functional_collectives")
    layer, reference = make_layer_pair("LayerNorm", 64, device=device)
    x, dy = torch.randn(SHAPE, device=device, requires_grad=True), torch.randn(SHAPE, device=device)
    with record_launches() as launches:
        actual = torch.autograd.grad(layer(x), x, collectives.AsyncCollectiveTensor(dy))
        assert_all_close(layer(collectives.AsyncCollectiveTensor(dy)), reference(dy))
    assert len(launches) == 2
    assert_all_close(actual, torch.autograd.grad(reference(x), x, dy))


LAZY_TENSORS = {
    "zero": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    "negated": lambda x: x._neg_view(),
    "copy_on_write": lambda x: x._lazy_clone(),
}


@pytest.mark.parametrize("kind", LAZY_TENSORS)
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_lazy_inputs_and_gradients_are_read_by_value(device, compiled, kind, backend):
    layer, reference = make_layer_pair("LayerNorm", 64, device=device)
    call = compiled(layer, backend=backend) if backend else layer
    x, dy = torch.randn(SHAPE, device=device, requires_grad=True), torch.randn(SHAPE, device=device)
    for convert in (torch.clone, torch.clone, LAZY_TENSORS[kind]):
        actual, expected = (torch.autograd.grad(f(x), x, convert(dy)) for f in (call, reference))
        assert_all_close(actual, expected)
    assert_all_close(layer(convert(dy)), reference(convert(dy).clone()))


def test_writing_to_a_copy_on_write_tensor_leaves_its_source(device):
    x = torch.randn(SHAPE, device=device)
    expected = x.clone()
    assert_all_close(layer_norm(x, out=x._lazy_clone()), layer_norm(expected))
    assert torch.equal(x, expected)


@pytest.mark.filterwarnings("ignore")
def test_other_layouts_raise_after_kernel_calls():
    x = torch.randn(SHAPE)
    others = [x.to_sparse(), x.to_sparse_csr(), x.to_mkldnn(), x.to("meta"), x.cfloat().conj()]
    others += [torch.nested.nested_tensor([*x], layout=k) for k in (torch.strided, torch.jagged)]
    for function in (layer_norm, prepare(layer_norm, x)):
        for other in others:
            function(x)
            with pytest.raises(TypeError, match=r"must be"):
                function(other)


def test_a_prepared_norm_runs_inside_compiled_code(device, compiled):
    x = torch.randn(SHAPE, device=device)
    prepared = prepare(layer_norm, x)
    call = compiled(lambda x: prepared(x.cos()) + 1, fullgraph=False)
    for _ in range(2):
        assert_all_close(call(x), layer_norm(x.cos()) + 1)
