"""A tool that replaces or folds a layer keeps its `activation`, or raises."""

import copy
import pickle

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.fx.experimental import optimization
from torch.nn.utils import fusion
from torch_frontend.support import assert_all_close, randomize_module, record_launches

import primkey.primitives.torch as pt

DROP_MESSAGE = "would drop (the|its) activation"


def build_model():
    return randomize_module(
        nn.Sequential(nn.Conv2d(8, 8, 1), pt.BatchNorm2d(8, activation="relu")).eval()
    )


def import_timm(name):
    return pytest.importorskip(f"timm.{name}")


@pytest.mark.parametrize("library", ["torch", "timm"])
@pytest.mark.parametrize("is_root", [False, True])
def test_convert_sync_batchnorm_keeps_the_activation(library, is_root):
    tools = nn.SyncBatchNorm if library == "torch" else import_timm("layers")
    model, x = build_model()[1] if is_root else build_model(), torch.randn(2, 8, 2, 16)
    with torch.no_grad():
        expected = model(x)
        converted = tools.convert_sync_batchnorm(model).eval()
        with record_launches() as launches:
            assert_all_close(converted(x), expected)
    assert isinstance(converted if is_root else converted[1], nn.SyncBatchNorm)
    assert launches == [["relu"]]


TOOLS = {
    "fuse_conv_bn_eval": lambda model: fusion.fuse_conv_bn_eval(*model),
    "fuse_linear_bn_eval": lambda model: fusion.fuse_linear_bn_eval(
        nn.Linear(8, 8).eval(), model[1]
    ),
    "timm freeze": lambda model: import_timm("utils").freeze(model),
    "timm freeze of the layer": lambda model: import_timm("layers.norm_act").freeze_batch_norm_2d(
        model[1]
    )(torch.ones(2, 8, 2, 2)),
    "timm split": lambda model: import_timm("layers").convert_splitbn_model(model[1]),
    "group norm": lambda model: model.add_module("1", nn.GroupNorm(2, model[1].num_features)),
    "identity": lambda model: setattr(model, "1", nn.Identity()),
}
COPIES = [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("make_copy", COPIES)
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_that_would_drop_the_activation_raises(tool, make_copy):
    model = make_copy(build_model())
    layer = model[1]
    with pytest.raises(RuntimeError, match=DROP_MESSAGE):
        TOOLS[tool](model)
    assert model[1] is layer


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_accepts_a_layer_whose_activation_was_removed(tool):
    model = build_model()
    model[1].activation = None
    TOOLS[tool](model)
    assert type(getattr(model[1], "eps", 0.0)) is float


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "InstanceNorm1d"])
def test_other_kinds_of_layer_cannot_be_replaced_by_their_base_classes(name):
    model = nn.Sequential(getattr(pt, name)(8, activation="silu"))
    with pytest.raises(RuntimeError, match="would drop its activation=SiLU"):
        model[0] = getattr(nn, name)(8)


def test_fusers_that_match_exact_classes_keep_the_activation_or_raise():
    with pytest.raises(AssertionError, match="did not find fuser method"):
        pytest.importorskip("torch.ao.quantization").fuse_modules(build_model(), ["0", "1"])

    class LeafTracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return True

    model, x = build_model(), torch.randn(2, 8, 2, 16)
    traced = torch.fx.GraphModule(model, LeafTracer().trace(model))
    with torch.no_grad():
        assert_all_close(optimization.fuse(traced, no_trace=True)(x), model(x))


def test_a_replacement_that_has_the_activation_is_accepted():
    for wrap in (
        nn.Sequential,
        lambda _: nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()),
        lambda layer: pt.BatchNorm2d(8, layer.eps, activation="silu"),
    ):
        model = build_model()
        model[1] = replacement = wrap(model[1])
        assert model[1] is replacement


def test_a_layer_with_an_activation_compiles_to_one_kernel(device, compiled):
    layer = pt.LayerNorm(16, eps=0.5, activation="silu", device=device)
    x = torch.randn(2, 8, 2, 16, device=device)
    with torch.no_grad(), record_launches() as launches:
        assert_all_close(
            compiled(layer)(x), nn.functional.silu(torch.layer_norm(x, (16,), eps=0.5))
        )
    assert launches == [["swish"]]


def test_eps_can_be_read_and_changed():
    layer, x = pt.BatchNorm2d(8, 0.5, activation="relu").eval(), torch.randn(2, 8, 2, 16)
    assert isinstance(layer.eps, float) and layer.eps == 0.5 and "eps=0.5," in repr(layer)
    layer.eps = 3
    with torch.no_grad():
        assert_all_close(layer(x), x.relu() / 2)


@pytest.mark.parametrize("name", ["BatchNorm1d", "InstanceNorm1d", "LayerNorm", "RMSNorm"])
def test_pytorchs_operators_accept_the_eps_when_they_run_the_layer(name, compiled):
    layer = getattr(pt, name)(8, eps=0.5, activation="relu", device="meta").eval()
    x = torch.empty(2, 8, 8, device="meta")
    assert layer(x).shape == compiled(layer)(x).shape == x.shape
    targets = [node.target for node in torch.export.export(layer, (x,)).graph.nodes]
    assert torch.ops.aten.relu.default in targets
