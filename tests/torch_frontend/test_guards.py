"""A program traced for an ordinary call rejects a special call that has the same shapes.

Each test compares a call that follows an ordinary one with the same call made with no programs.
"""

import contextlib

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch_frontend.support import assert_all_close, make_layer_pair, record_launches

import primkey.primitives.torch as pt
from primkey.primitives import backward, layer_norm, prepare
from primkey.primitives.arrays.torch_internals import has_data_pointer
from primkey.primitives.trace.program_table import clear_programs, count_programs

pytestmark = pytest.mark.filterwarnings("ignore")  # from PyTorch's tracers and prototype tensors
SHAPE = (4, 64)


class PlainSubclass(torch.Tensor):
    pass


class PassThroughDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class PassThroughFunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def capture_wrapper(transform, tensor):
    """Return the wrapper of `tensor` that has outlived `transform`."""
    wrappers = []
    transform(lambda wrapper: wrappers.append(wrapper) or wrapper.sum())(tensor)
    return wrappers[0]


def make_inference_tensor(tensor):
    with torch.inference_mode():
        return tensor.clone()


def make_freed_tensor(tensor):
    freed = tensor.clone()
    freed.untyped_storage().resize_(0)
    return freed


SPECIAL_TENSORS = {
    "subclass": lambda t: t.as_subclass(PlainSubclass),
    "parameter": nn.Parameter,
    "requires_grad": lambda t: t.clone().requires_grad_(),
    "wrapper_subclass": lambda t: TwoTensor(t, t.cos()),
    "fake": lambda t: FakeTensorMode().from_tensor(t),
    "functional": torch._to_functional_tensor,
    "escaped_grad": lambda t: capture_wrapper(torch.func.grad, t),
    "escaped_vmap": lambda t: capture_wrapper(torch.vmap, t[None]),
    "negated": torch._neg_view,
    "zero": lambda t: torch._efficientzerotensor(t.shape, device=t.device),
    "copy_on_write": lambda t: t.clone()._lazy_clone(),
    "inference": make_inference_tensor,
    "freed": make_freed_tensor,
    "meta": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "mkldnn": lambda t: t.cpu().to_mkldnn(),
    "nested": lambda t: torch.nested.as_nested_tensor(t.reshape(4, -1)),
    "int32": lambda t: t.view(torch.int32),
    "complex": lambda t: t.cfloat(),
    "broadcast": lambda t: t[:1].expand(t.shape),
}


def run_in_context(make_context):
    def run_call(function, x):
        with make_context():
            return function(x)

    return run_call


def compute_dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def run_inside_transform(transform):
    """The transform wraps only a scale factor, so the norm sees an ordinary x."""
    return lambda f, x: transform(lambda scale: (f(x) * scale).sum())(x[0])


CONTEXTS = {
    "no_grad": run_in_context(torch.no_grad),
    "inference_mode": run_in_context(torch.inference_mode),
    "dispatch_mode": run_in_context(PassThroughDispatchMode),
    "function_mode": run_in_context(PassThroughFunctionMode),
    "fake_mode": run_in_context(lambda: FakeTensorMode(allow_non_fake_inputs=True)),
    "functional_mode": run_in_context(FunctionalTensorMode),
    "default_device": run_in_context(lambda: torch.device("meta")),
    "dual_level": run_in_context(forward_ad.dual_level),
    "dual_input": compute_dual_tangent,
    "jit_trace": lambda f, x: torch.jit.trace(lambda x: f(x), x, check_trace=False)(x.cos()),
    "make_fx": lambda f, x: make_fx(lambda x: f(x))(x)(x.cos()),
    "pre_dispatch": lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x)(x.cos()),
    "vmap": run_inside_transform(torch.vmap),
    "grad": run_inside_transform(torch.func.grad),
    "jacfwd": run_inside_transform(torch.func.jacfwd),
    "functionalize": run_inside_transform(torch.func.functionalize),
}


def make_entry_points(x):
    """Return functions of one tensor like `x`, which pass it to each entry and in each role."""
    layer = pt.LayerNorm(64, elementwise_affine=False)
    result = layer_norm(x, full_output=True)
    leaf = x.clone().requires_grad_()
    y = layer_norm(leaf)
    return {
        "function": layer_norm,
        "residual": lambda tensor: layer_norm(x, residual=tensor),
        "prepared": prepare(layer_norm, x),
        "layer": layer,
        "backward": lambda dy: backward(result, dy).x,
        "autograd": lambda dy: torch.autograd.grad(y, leaf, dy, retain_graph=True)[0],
    }


def describe_outcome(call, launches):
    """Return the launch count of `call()`, with its error or else the properties of its result."""
    launches.clear()
    try:
        y = call()
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        return len(launches), type(error), str(error).partition("\n")[0][:60]
    values = None
    with contextlib.suppress(RuntimeError, TypeError):  # the result has no plain memory
        values = y.numpy(force=True).tobytes() if has_data_pointer(y) else None
    return len(launches), type(y), y.dtype, y.device, y.requires_grad, y.is_inference(), values


def assert_order_is_irrelevant(run_special, x, is_safe=lambda name: True):
    """Assert that the special and the ordinary call each have one outcome, in either order."""
    with record_launches() as launches:
        for name, function in make_entry_points(x).items():
            if not is_safe(name):
                continue
            calls = [lambda f=function: run_special(f), lambda f=function: f(x)]
            outcomes = []
            for ordered_calls in (calls, calls[::-1]):
                clear_programs()
                outcomes.append({call: describe_outcome(call, launches) for call in ordered_calls})
            assert outcomes[0] == outcomes[1], name
            assert outcomes[0][calls[1]][:2] == (1, torch.Tensor), name


@pytest.mark.parametrize("kind", SPECIAL_TENSORS)
def test_a_special_tensor_does_not_reuse_an_ordinary_program(device, kind):
    x = torch.randn(SHAPE, device=device)
    assert_order_is_irrelevant(
        lambda function: function(SPECIAL_TENSORS[kind](x)),
        x,
        # A layer can fall back to PyTorch, which may dereference a freed storage.
        lambda name: (name, kind) != ("layer", "freed"),
    )


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_mode_or_transform_does_not_reuse_an_ordinary_program(device, context):
    if context == "jit_trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("no torch.jit.trace")
    x = torch.randn(SHAPE, device=device)
    assert_order_is_irrelevant(lambda function: CONTEXTS[context](function, x), x)


def test_an_inference_tensor_is_writable_only_in_inference_mode(device):
    x = torch.randn(SHAPE, device=device)
    out = make_inference_tensor(x)
    for _ in range(2):
        layer_norm(x, out=x.clone())
        with torch.inference_mode():
            layer_norm(x, out=out)
        with pytest.raises(ValueError, match="inference mode"):
            layer_norm(x, out=out)


def test_a_subclass_keeps_its_class_after_ordinary_calls(device):
    x = torch.randn(SHAPE, device=device)
    for tensor_type in (torch.Tensor, PlainSubclass) * 2:
        y = layer_norm(x.as_subclass(tensor_type))
        assert type(y) is tensor_type
        assert_all_close(y.as_subclass(torch.Tensor), nn.functional.layer_norm(x, (64,)))


def test_autograd_follows_grad_mode_and_requires_grad(device):
    layer, reference = make_layer_pair("LayerNorm", 64, device=device)
    x, dy = torch.randn(2, *SHAPE, device=device)
    states = [(False, False), (True, False), (True, True), (False, True)]
    modes = (torch.enable_grad, torch.no_grad, torch.inference_mode)

    def compute_gradients(module, mode, requires_grad):
        for parameter, flag in zip(module.parameters(), requires_grad, strict=True):
            parameter.requires_grad_(flag).grad = None
        with mode():
            y = module(x)
        if y.requires_grad:
            y.backward(dy)
        return y, y.requires_grad, y.is_inference(), [p.grad for p in module.parameters()]

    with record_launches() as launches:
        for state in states * 2:
            for mode in modes:
                assert_all_close(*(compute_gradients(m, mode, state) for m in (layer, reference)))
    assert len(launches) == 2 * (len(states) * len(modes) + 3)


def test_double_backward_is_recorded_after_an_ordinary_backward(device):
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    for create_graph in (False, True) * 2:
        (dx,) = torch.autograd.grad(layer_norm(x), x, x.detach(), create_graph=create_graph)
        assert dx.requires_grad == create_graph


def test_repeated_ordinary_calls_are_not_traced_again(device):
    x = torch.randn(SHAPE, device=device)
    functions = make_entry_points(x).values()
    program_counts = []
    for _ in range(2):
        for function in functions:
            function(x)
        program_counts.append(count_programs())
    assert program_counts[0] == program_counts[1] > 0
