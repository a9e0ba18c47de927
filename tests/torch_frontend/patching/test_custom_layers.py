"""Layers with a `forward` of their own are patched by what they compute, or reported."""

import copy
import pickle
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_frontend.outcomes import assert_same_outcome, make_patched_pair
from torch_frontend.support import (
    assert_all_close,
    make_patched_copy,
    record_launches,
    run_training_step,
)

import primkey.primitives.torch as pt

SHAPE = (3, 5, 8)


class Rescale(nn.Module):
    """An RMS norm whose name does not say so."""

    def __init__(self):
        super().__init__()
        self.gain, self.epsilon = nn.Parameter(torch.rand(8) + 0.5), 1e-6

    def compute_scale(self, x):
        return torch.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon)

    def forward(self, hidden):
        x = hidden.float()
        return self.gain * (x * self.compute_scale(x)).to(hidden.dtype)


def import_class(module_name, class_name):
    return getattr(pytest.importorskip(module_name), class_name)


def test_layers_of_libraries_are_replaced_and_run_kernels():
    wan_norm = import_class("diffusers.models.autoencoders.autoencoder_kl_wan", "WanRMS_norm")
    gated_norm = import_class(
        "transformers.models.qwen3_next.modeling_qwen3_next", "Qwen3NextRMSNormGated"
    )
    layers = nn.ModuleList([wan_norm(8), gated_norm(8)])
    patched, report = make_patched_copy(layers)
    assert report.replaced == {"0": "WanRMS_norm", "1": "Qwen3NextRMSNormGated"}
    assert list(report.fused) == ["1"]
    with torch.no_grad(), record_launches() as launches:
        assert_same_outcome(patched[0], layers[0], torch.randn(2, 8, 3, 4))
        assert_same_outcome(patched[1], layers[1], torch.randn(SHAPE), gate=torch.randn(SHAPE))
    assert len(launches) == 2


def test_every_module_named_like_a_norm_is_in_the_report():
    class AdaptiveNormZero(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    class Sorting_norm(nn.Module):
        def forward(self, x):
            return x.sort().values

    layers = [
        AdaptiveNormZero(),
        Sorting_norm(),
        nn.LocalResponseNorm(2),
        nn.Softmax(-1),
        Rescale(),
    ]
    report = pt.patch(nn.ModuleList(layers))
    assert list(report.replaced) == ["0.norm", "4"]
    assert list(report.left) == ["0", "1", "2"] and all(report.left.values())


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, _: setattr(layer, "epsilon", 0.5),
        lambda layer, _: setattr(layer, "epsilon", -1e-3),
        lambda layer, _: setattr(layer, "gain", nn.Parameter(layer.gain.detach() * 3)),
        lambda layer, _: setattr(layer, "gain", nn.Parameter(layer.gain.detach()[:7])),
        lambda layer, _: setattr(layer, "compute_scale", torch.cos),
        lambda layer, _: layer.bfloat16(),
        lambda layer, _: nn.utils.parametrize.register_parametrization(layer, "gain", nn.Tanh()),
        lambda _, monkeypatch: monkeypatch.setattr(Rescale, "compute_scale", lambda _, x: x),
        lambda _, monkeypatch: monkeypatch.setattr(Rescale, "forward", lambda _, x: -x),
    ],
)
def test_a_change_after_a_call_is_honoured(change, monkeypatch, device):
    pair, x = make_patched_pair(Rescale(), device), torch.randn(SHAPE, device=device)
    with torch.no_grad(), record_launches() as launches:
        assert_same_outcome(*pair, x)
        assert len(launches) == 1
        for layer in pair:
            change(layer, monkeypatch)
        assert_same_outcome(*pair, x)


class InputDtypeNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


@pytest.mark.parametrize("name", ["InputDtypeNorm", "Unnamed"])
@pytest.mark.parametrize(
    "change", [nn.Module.bfloat16, lambda layer: layer.add_module("child", nn.Linear(8, 8))]
)
def test_patching_again_restores_a_layer_that_no_longer_matches(name, change):
    layer = type(name, (InputDtypeNorm,), {})()
    model = nn.Sequential(layer, nn.SiLU())
    assert list(pt.patch(model).fused) == ["0"]
    change(layer)
    assert not pt.patch(model).replaced
    assert "forward" not in vars(layer)


@pytest.mark.parametrize("copy_layer", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_a_kernel_on_its_own_parameter(copy_layer):
    (patched, reference), x = make_patched_pair(Rescale(), "cpu"), torch.randn(SHAPE)
    with torch.no_grad(), record_launches() as launches:
        patched(x)
        duplicate = copy_layer(patched)
        patched.gain.zero_()
        assert_same_outcome(duplicate, reference, x)
    assert len(launches) == 2


def test_the_input_of_a_bfloat16_layer_may_change_in_place(device):
    def add_in_place(layer, x):
        hidden = x * 1
        hidden += layer(hidden)
        return hidden

    x = torch.randn(SHAPE, device=device).bfloat16()
    with record_launches() as launches:
        actual, expected = (
            run_training_step(layer, x, call=partial(add_in_place, layer))
            for layer in make_patched_pair(Rescale().bfloat16(), device)
        )
    assert_all_close(actual, expected, rtol=2**-6, atol=2**-5)
    assert len(launches) == 2


@pytest.mark.parametrize(
    "run_tool",
    [
        lambda model, x: torch.fx.symbolic_trace(model)(x),
        lambda model, x: torch.export.export(model, (x.cos(),)).module()(x),
        lambda model, x: torch.vmap(model)(x),
        lambda model, x: torch.func.grad(lambda x: model(x).sin().sum())(x),
    ],
    ids=["fx", "export", "vmap", "grad"],
)
def test_tracers_and_transforms_run_the_original_code(run_tool):
    pair, x = make_patched_pair(nn.Sequential(Rescale()), "cpu"), torch.randn(SHAPE)
    with record_launches() as launches:
        pair[0](x)
        assert_all_close(*(run_tool(model, x) for model in pair))
    assert len(launches) == 1


def test_a_flop_counter_may_cover_the_forward_pass_of_a_checkpointed_layer_with_children():
    def call_with_counter(layer, x):
        with FlopCounterMode(display=False):
            return checkpoint(layer, x, use_reentrant=False)

    x = torch.randn(3, 8, 5, 4)
    pair = make_patched_pair(import_class("timm.layers", "BatchNormAct2d")(8), "cpu")
    with record_launches() as launches:
        assert_all_close(*(run_training_step(layer, x) for layer in pair))
    assert launches == [["relu"]] * 2
    assert_all_close(
        *(run_training_step(layer, x, call=partial(call_with_counter, layer)) for layer in pair)
    )


def test_kernels_run_with_parameters_that_accelerate_has_offloaded():
    model, x = nn.Sequential(Rescale()), torch.randn(SHAPE)
    expected = model(x)
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    assert pt.patch(model).replaced == {"0": "Rescale"}
    with record_launches() as launches:
        assert_all_close(model(x), expected)
    assert len(launches) == 1
