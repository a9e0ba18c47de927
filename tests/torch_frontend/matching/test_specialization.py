"""A recorded call is reused exactly while it is valid, and recording it has no visible effect."""

import os
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch_frontend.matching_support import (
    get_runner,
    get_unmatched_reason,
    make_layer,
    run_matched,
)
from torch_frontend.support import assert_all_close

from primkey.primitives.torch.matching import UnmatchedError, describe_layer, is_norm_candidate
from primkey.primitives.trace.program_table import SIGNATURE_POOL

IS_NEGATED = False
SETTINGS = {"eps": 0.1}
call_log = []
call_count = 0


def normalize(x, eps=1e-3):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def assert_matches(layer, *inputs):
    assert_all_close(run_matched(layer, *inputs), layer(*inputs), check_stride=True)


@pytest.fixture(autouse=True)
def _disable_gradients():
    with torch.no_grad():
        yield


def test_new_sizes_and_other_instances_need_no_recording_or_program():
    layer = make_layer(lambda self, x: self.weight * normalize(x))
    assert_matches(layer, torch.randn(2, 5, 32))
    programs = {*map(id, SIGNATURE_POOL.list_programs())}
    for shape in ((3, 5, 32), (9, 9, 32), (2, 77, 32)):
        assert_matches(type(layer)(32), torch.randn(shape))
    assert {*map(id, SIGNATURE_POOL.list_programs())} <= programs


def test_a_branch_on_a_size_is_followed_at_each_size():
    layer = make_layer(lambda self, x: normalize(x, 0.5 if x.shape[0] > 100 else 0.1))
    for row_count in (4, 200, 100, 4):
        assert_matches(layer, torch.randn(row_count, 32))


def test_a_constant_computed_from_a_size_is_not_reused():
    layer = make_layer(lambda self, x: normalize(x, 0.1 * x.shape[0]))
    for row_count in (4, 9):
        assert_matches(layer, torch.randn(row_count, 32))


def test_recording_stops_once_a_number_keeps_changing():
    layer, x = make_layer(lambda self, x, eps: normalize(x, eps)), torch.randn(1, 32)
    results = [get_runner(layer).call(layer, x, 1 / step) for step in range(1, 30)]
    assert_all_close(results[3], layer(x, 1 / 4))
    assert results[-1] is NotImplemented
    assert len(get_runner(layer).list_specializations()) == 16


def read_all_state(self, x):
    eps = self.eps + self.config.eps + SETTINGS["eps"] + getattr(self, "extra_eps", 0)
    y = self.activation(self.normalize(x, eps * (1 + self.training)))
    return -y if IS_NEGATED else y


STATE_CHANGES = {
    "attribute": lambda layer, patch: setattr(layer, "eps", 0.5),
    "new attribute": lambda layer, patch: setattr(layer, "extra_eps", 0.5),
    "mode": lambda layer, patch: layer.eval(),
    "configuration": lambda layer, patch: setattr(layer.config, "eps", 0.5),
    "child": lambda layer, patch: setattr(layer, "activation", nn.Identity()),
    "method": lambda layer, patch: setattr(
        type(layer), "normalize", lambda self, x, eps: normalize(x)
    ),
    "instance method": lambda layer, patch: setattr(
        layer, "normalize", lambda x, eps: normalize(x)
    ),
    "global": lambda layer, patch: patch.setitem(globals(), "IS_NEGATED", True),
    "global item": lambda layer, patch: patch.setitem(SETTINGS, "eps", 0.7),
}


class Configuration:
    eps = 0.1


def make_stateful_layer():
    layer = make_layer(types.FunctionType(read_all_state.__code__, globals()))
    type(layer).normalize = lambda self, x, eps: normalize(x, eps)
    layer.config, layer.activation = Configuration(), nn.ReLU()
    return layer


@pytest.mark.parametrize("name", STATE_CHANGES)
def test_a_change_to_anything_that_the_code_reads_takes_effect(name, monkeypatch):
    layer, x = make_stateful_layer(), torch.randn(3, 32)
    before = run_matched(layer, x)
    STATE_CHANGES[name](layer, monkeypatch)
    assert not torch.allclose(layer(x), before)
    assert_matches(layer, x)


def test_a_hook_on_a_child_runs_the_original_until_it_is_removed():
    layer, x = make_stateful_layer(), torch.randn(3, 32)
    assert_matches(layer, x)
    with layer.activation.register_forward_hook(lambda *_: None):
        assert "hook" in get_unmatched_reason(layer, x)
    assert_matches(layer, x)


def test_a_parameter_is_told_from_a_buffer():
    layer = make_layer(lambda self, x: normalize(x, 0.1 + isinstance(self.bias, nn.Parameter)))
    x, bias = torch.randn(3, 32), layer.bias.detach()
    assert_matches(layer, x)
    del layer.bias
    layer.register_buffer("bias", bias)
    assert_matches(layer, x)


def count_in_attribute(self, x):
    self.eps += 1
    return normalize(x)


def count_in_global(self, x):
    global call_count
    call_count += 1
    return normalize(x)


def store_item(self, x):
    SETTINGS["input"] = x
    return normalize(x)


class ScaleGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, dy: dy * 2)


IMPURE_FUNCTIONS = {
    "assigns to the attribute eps": count_in_attribute,
    "assigns to the global call_count": count_in_global,
    "assigns to an item": store_item,
    "calls append": lambda self, x: call_log.append(x) or normalize(x),
    "calls print": lambda self, x: print(x.shape) or normalize(x),
    "random": lambda self, x: normalize(x, random.random()),
    "draws random numbers": lambda self, x: F.dropout(normalize(x)),
    "values of a tensor": lambda self, x: normalize(x) if x.sum() > 0 else x,
    "in place": lambda self, x: normalize(x.mul_(2)),
    "a buffer in place": lambda self, x: normalize(x) * self.weight.add_(1),
    "custom autograd function": lambda self, x: ScaleGradient.apply(normalize(x)),
    "exact class": lambda self, x: normalize(x, 0.1 if type(self).__module__ else 0.2),
    "environment": lambda self, x: normalize(x, float(os.environ.get("NORM_EPS", 0.1))),
    "register_hook": lambda self, x: x.register_hook(print) and normalize(x),
}


@pytest.mark.parametrize("reason", IMPURE_FUNCTIONS)
def test_code_with_a_side_effect_is_left_before_it_has_one(reason, capsys):
    layer, x = make_layer(IMPURE_FUNCTIONS[reason]), torch.randn(3, 32)

    def get_state():
        tensors = x, layer.weight, torch.get_rng_state()
        values = layer.eps, call_count, len(call_log), len(SETTINGS), random.getstate()
        return [tensor.tolist() for tensor in tensors], values

    state = get_state()
    with pytest.raises(UnmatchedError, match=reason):
        describe_layer(layer)
    assert reason in get_unmatched_reason(layer, x)
    assert get_state() == state
    assert capsys.readouterr().out == ""
    assert sys.monitoring.get_tool(3) is None


def test_a_matched_call_consumes_no_random_numbers():
    layer, x = make_layer(lambda self, x: self.weight * normalize(x)), torch.randn(3, 32)
    state = torch.get_rng_state()
    describe_layer(layer)
    run_matched(layer, x)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("shape", [(3, 31), (0, 32)])
def test_a_wrong_or_empty_input_is_left_and_does_not_affect_valid_ones(shape):
    layer = make_layer(lambda self, x: self.weight * normalize(x))
    assert get_unmatched_reason(layer, torch.randn(shape))
    assert_matches(layer, torch.randn(3, 32))


@pytest.mark.parametrize(
    "make_view",
    [
        lambda x: x.transpose(0, 1),
        lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        lambda x: x[:, ::2],
        lambda x: x[:1].expand(x.shape),
        lambda x: x[:, :1],
    ],
)
def test_a_view_gives_the_strides_of_the_original(make_view):
    layer = make_layer(lambda self, x: self.weight * normalize(x))
    assert_matches(layer, make_view(torch.randn(4, 6, 32)))


def test_autocast_selects_its_own_specialization(device):
    layer = make_layer(lambda self, x: F.layer_norm(x, [32]).relu() @ self.weight).to(device)
    x = torch.randn(3, 32, device=device)
    for is_enabled in (False, True, False):
        with torch.autocast(device, torch.bfloat16, is_enabled):
            assert_all_close(run_matched(layer, x), layer(x), rtol=2e-2, atol=1e-3)


def test_an_input_that_the_original_does_not_save_may_change_before_backward():
    layer = make_layer(lambda self, x: normalize(x.float()).to(x.dtype))
    x = torch.randn(3, 32, dtype=torch.bfloat16, requires_grad=True)

    def compute_gradient(function):
        with torch.enable_grad():
            hidden = x * 2
            hidden += function(hidden)
            return torch.autograd.grad(hidden.square().sum(), x)

    actual = compute_gradient(lambda hidden: run_matched(layer, hidden))
    assert_all_close(actual, compute_gradient(layer), rtol=2e-2, atol=2e-2)


def test_keywords_are_passed_by_name():
    layer = make_layer(lambda self, x, scale=1.0, eps=0.1: normalize(x, eps) * scale)
    x = torch.randn(3, 32)
    actual = get_runner(layer).call_with_keywords([layer], {"eps": 0.5, "x": x})
    assert_all_close(actual, layer(x, eps=0.5))


def test_threads_record_concurrently():
    layers = [make_layer(lambda self, x: self.weight * normalize(x)) for _ in range(6)]
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda layer: assert_matches(layer, torch.randn(3, 32)), layers))


def test_a_block_that_contains_a_norm_is_no_candidate():
    layer = make_layer(lambda self, x: self.norm(x))
    assert is_norm_candidate(layer)
    layer.norm = nn.LayerNorm(32)
    assert not is_norm_candidate(layer)
