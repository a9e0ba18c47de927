"""Compares the result or the error of a patched layer with that of the original."""

import copy

import torch
from torch_frontend.support import assert_all_close, make_patched_copy, randomize_module

TOLERANCES = {
    torch.float64: {"rtol": 1e-9, "atol": 1e-9},
    torch.float32: {},
    torch.bfloat16: {"rtol": 2**-8, "atol": 1e-5},
}


def call_or_catch(module, *args, **kwargs):
    try:
        return module(*args, **kwargs)
    except Exception as error:
        return error


def assert_same_outcome(patched, reference, *args, **kwargs):
    """Assert that both raise one error, or give one result and leave one state. Return it."""
    is_bfloat16 = getattr(args[0], "dtype", None) is torch.bfloat16
    exact_layer = copy.deepcopy(reference).double() if is_bfloat16 else reference
    actual, expected = (call_or_catch(each, *args, **kwargs) for each in (patched, reference))
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, Exception):
        assert str(actual) == str(expected)
        return expected
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    # Some of PyTorch's bfloat16 kernels round the mean, so its float64 result is the reference.
    exact = exact_layer(args[0].double()) if is_bfloat16 else expected
    tolerance = TOLERANCES[args[0].dtype]
    assert_all_close(actual.to(exact.dtype), exact, **tolerance)
    for name, tensor in exact_layer.state_dict().items():
        assert_all_close(patched.state_dict()[name].to(tensor.dtype), tensor, **tolerance)
    return expected


def make_patched_pair(layer, device):
    return make_patched_copy(randomize_module(layer).to(device))[0], layer
