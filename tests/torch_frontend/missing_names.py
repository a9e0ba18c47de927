"""Runs a workload in one forked child for each private name or native symbol, with that hidden.

PyTorch itself needs these names, so they are hidden from primkey's look-up instead of deleted.
The output is a JSON object from each hidden name to a traceback, or to null after a success.
"""

import copy
import ctypes
import json
import multiprocessing
import pkgutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from primkey.primitives import backward, layer_norm

EVERY_NAME, NO_NAME = "every name", "no name"


def compute_gradients(function, x, dy):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y, x, dy)


def check_eager_calls(layer, reference, x):
    for _ in range(3):
        for dy in (x.cos(), torch._efficientzerotensor(x.shape, device=x.device)):
            for function in (layer, layer_norm):
                assert_close(*(compute_gradients(f, x, dy) for f in (function, reference)))
    out = torch.empty_like(x)
    layer_norm(x, out=out)
    assert out._version > 0
    result = layer_norm(out, full_output=True)
    backward(result, x)
    out.add_(1)
    with pytest.raises(ValueError, match="was changed"):
        backward(result, x)
    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="x needs a storage"):
        layer_norm(out)


def compute_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def check_transforms(layer, reference, x):
    transforms = (
        compute_tangent,
        lambda f, x: torch.vmap(f)(x[None]),
        lambda f, x: torch.func.functionalize(f)(x),
        lambda f, x: make_fx(lambda x: f(x))(x)(x.cos()),
        lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x)(x.cos()),
    )
    for transform in transforms:
        assert_close(transform(layer, x), transform(reference, x))
        with pytest.raises((TypeError, NotImplementedError), match="primkey"):
            transform(layer_norm, x)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(NotImplementedError):
        layer_norm(x)


def check_compiled_calls(layer, reference, x):
    call = torch.compile(lambda x: layer(layer_norm(x)), backend="eager", fullgraph=True)
    assert_close(call(x), reference(reference(x)))
    call = torch.compile(lambda x: layer_norm(x, out=x.clone()) + 1, backend="eager")
    assert_close(call(x), reference(x) + 1)


def check_patched_model(x):
    from primkey.primitives.torch import patch

    layers = nn.BatchNorm1d(64), nn.ReLU(), nn.InstanceNorm1d(4), nn.LayerNorm(64)
    reference = nn.Sequential(*layers).to(x.device)
    model, outputs = copy.deepcopy(reference), []
    assert len(patch(model).replaced) == 3
    assert_close(model(x), reference(x), rtol=1e-4, atol=1e-4)
    assert_close(model.state_dict(), reference.state_dict())
    model[0].register_forward_hook(lambda *args: outputs.append(args[-1]))
    model(x)
    assert outputs[0].min() < 0


def run_workload(hidden_name):
    """Return the private names that primkey looked up, and the traceback of any failure."""
    resolve_name, get_symbol, names = pkgutil.resolve_name, ctypes.CDLL.__getattr__, []

    def resolve_visible_name(name):
        if sys._getframe(1).f_code.co_name == "find_private":
            names.append(name)
            if hidden_name in (name, EVERY_NAME):
                raise AttributeError(name)
        return resolve_name(name)

    def get_visible_symbol(library, name):
        if sys._getframe(1).f_code.co_name == "find_native_function":
            names.append(name)
            if hidden_name in (name, EVERY_NAME):
                raise AttributeError(name)
        return get_symbol(library, name)

    pkgutil.resolve_name, ctypes.CDLL.__getattr__ = resolve_visible_name, get_visible_symbol
    try:
        from primkey.primitives.torch import LayerNorm

        layers = [cls(64, elementwise_affine=False) for cls in (LayerNorm, nn.LayerNorm)]
        x = torch.randn(4, 64, device=sys.argv[1])
        check_eager_calls(*layers, x)
        check_transforms(*layers, x)
        check_patched_model(x)
        if hidden_name in (EVERY_NAME, NO_NAME) or "Frame" in hidden_name or "exec" in hidden_name:
            check_compiled_calls(*layers, x)
    except BaseException:  # `pytest.raises` fails with a BaseException
        return names, traceback.format_exc()
    return names, None


def run_in_child(hidden_name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(run_workload, hidden_name).result()


if __name__ == "__main__":
    if sys.argv[1] == "cuda":  # CUDA does not survive a fork
        print(json.dumps({EVERY_NAME: run_workload(EVERY_NAME)[1]}))
        sys.exit()
    # Children inherit what PyTorch and primkey import on first use.
    layer_norm(torch.ones(4, 64).numpy())
    compute_tangent(nn.LayerNorm(64), torch.ones(4, 64))
    make_fx(lambda x: x.cos())(torch.ones(1))
    names, failure = run_in_child(NO_NAME)
    failures = {name: run_in_child(name)[1] for name in dict.fromkeys([*names, EVERY_NAME])}
    print(json.dumps({NO_NAME: failure} | failures))
