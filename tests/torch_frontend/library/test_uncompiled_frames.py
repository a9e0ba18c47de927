"""Dynamo compiles none of the Python frames that an eager call runs when it has no program."""

from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from torch._dynamo import convert_frame
from torch.autograd import forward_ad
from torch_frontend.support import assert_all_close, make_layer_pair, record_launches

import primkey.primitives.torch as pt
from primkey import primitives
from primkey.primitives import backward, layer_norm, prepare

PACKAGE_DIRECTORY = Path(primitives.__file__).parent
# Dynamo may compile the public functions and the layers, which lead it to the operator.
TRACEABLE_FILES = ("torch/", "api/functional.py")


def call_with_graph_break(x):
    return layer_norm(x.cos(), out=torch.empty_like(x)) + 1


def call_prepared(x):
    return prepare(layer_norm, x)(x.cos()) + 1


def call_backward_function(x):
    result = torch.compiler.disable(layer_norm)(x, full_output=True)
    return backward(result, x.cos()).x + 1


def call_autograd(x):
    leaf = x.clone().requires_grad_()
    torch.compiler.disable(layer_norm)(leaf).backward(x.cos())
    return leaf.grad + 1


LAYER = pt.LayerNorm(64, elementwise_affine=False)


def call_layer_in_skipped_frame(x):
    for _ in range(2):
        torch._dynamo.graph_break()  # Dynamo skips a frame that has a graph break in a loop
        x = LAYER(x.cos())
    return x


def call_disabled_layer(x):
    return torch.compiler.disable(LAYER.forward, recursive=False)(x.cos()) + 1


def list_compiled_internal_frames():
    """Return "path:function" for each internal frame that Dynamo has tried to compile."""
    codes = filter(None, (reference() for reference in convert_frame.input_codes.seen))
    frames = [
        f"{path.relative_to(PACKAGE_DIRECTORY).as_posix()}:{code.co_name}"
        for code in codes
        if (path := Path(code.co_filename)).is_relative_to(PACKAGE_DIRECTORY)
    ]
    return [frame for frame in frames if not frame.startswith(TRACEABLE_FILES)]


@pytest.mark.parametrize(
    "function",
    [
        call_with_graph_break,
        call_prepared,
        call_backward_function,
        call_autograd,
        call_layer_in_skipped_frame,
        call_disabled_layer,
    ],
)
def test_dynamo_compiles_no_internal_frame(device, compiled, function):
    x = torch.randn(4, 64, device=device)
    torch.compiler.reset()
    with record_launches() as launches:
        actual = compiled(function, backend="eager", fullgraph=False)(x)
    assert launches
    assert convert_frame.input_codes.seen
    assert list_compiled_internal_frames() == []
    assert_all_close(actual, function(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.usefixtures("deferred_gc")
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("name", "args"), [("LayerNorm", (8,)), ("GroupNorm", (2, 8))])
def test_dynamo_compiles_no_internal_frame_under_forward_ad(
    device, compiled, name, args, is_transposed
):
    """Dynamo then skips the layer's own frames, and tries each frame that they call."""
    layer, reference = make_layer_pair(name, *args, device=device)
    x = torch.randn(8, 8, device=device)
    x = x.T if is_transposed else x

    def compute_tangent(module, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))).tangent

    call = compiled(compute_tangent, backend="eager", fullgraph=False)
    try:
        call(reference, x)
    except RuntimeError:
        pytest.skip("this PyTorch cannot compile the transform of its own layer")
    torch.compiler.reset()
    actual = call(layer, x)
    assert list_compiled_internal_frames() == []
    assert_all_close(actual, compute_tangent(reference, x))
