"""The norm layers of popular libraries become one kernel, with the original's rounding points."""

import copy
from importlib import import_module

import pytest

pytest.importorskip("torch")

import torch
from torch_frontend.matching_support import (
    assert_same_rounding,
    list_operators,
    run_matched,
)
from torch_frontend.support import assert_all_close, randomize_module, record_launches

from primkey.primitives.torch.matching import describe_layer

WIDTH = 64
ROWS, IMAGE, VIDEO = (4, 50, WIDTH), (4, WIDTH, 6, 9), (2, WIDTH, 3, 6, 7)
CHANNELS_LAST = {"memory_format": torch.channels_last}


def define_case(path, shape, kind, fused=(), input_count=1, layout=None, **keywords):
    case = path, keywords, shape, input_count, layout or {}, (kind, fused)
    return pytest.param(*case, id=path.rpartition(".")[2])


def in_transformers(model, name):
    return f"transformers.models.{model}.modeling_{model}.{name}"


CASES = [
    define_case(in_transformers("llama", "LlamaRMSNorm"), ROWS, "rms"),
    define_case(in_transformers("t5", "T5LayerNorm"), ROWS, "rms"),
    define_case(in_transformers("gemma3", "Gemma3RMSNorm"), ROWS, "rms"),
    define_case(in_transformers("cohere", "CohereLayerNorm"), ROWS, "layer"),
    define_case(in_transformers("qwen3_next", "Qwen3NextRMSNormGated"), ROWS, "rms", ("gate",), 2),
    define_case(
        in_transformers("convnext", "ConvNextLayerNorm"),
        IMAGE,
        "layer",
        layout=CHANNELS_LAST,
        data_format="channels_first",
    ),
    define_case(
        "diffusers.models.autoencoders.autoencoder_kl_wan.WanRMS_norm", VIDEO, "rms", images=False
    ),
    define_case("timm.layers.LayerNorm2d", IMAGE, "layer", layout=CHANNELS_LAST),
    define_case("timm.layers.BatchNormAct2d", IMAGE, "batch", ("relu",)),
]
PARAMETER_NAMES = "path, keywords, shape, input_count, layout, summary"
# Each case compiles two more kernels, and these two cover the gate and the clamp.
GRADIENT_CASES = [
    case
    if case.id in ("Qwen3NextRMSNormGated", "WanRMS_norm")
    else pytest.param(*case.values, id=case.id, marks=pytest.mark.exhaustive)
    for case in CASES
]


def build_layer(path, keywords, device, dtype):
    module_name, _, class_name = path.rpartition(".")
    pytest.importorskip(module_name.partition(".")[0])
    layer = getattr(import_module(module_name), class_name)(WIDTH, **keywords)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, 0.5, 0.5)
    # As under autocast, batch norm stays in float32. PyTorch would round its statistics otherwise.
    return layer.to(device, torch.float32 if "BatchNorm" in class_name else dtype)


def make_inputs(shape, count, layout, device, dtype):
    return [(torch.randn(shape) * 3 + 1).to(device, dtype, **layout) for _ in range(count)]


@pytest.mark.parametrize(PARAMETER_NAMES, CASES)
def test_layer_is_one_kernel_with_the_same_bfloat16_rounding(
    device, path, keywords, shape, input_count, layout, summary
):
    layer = build_layer(path, keywords, device, torch.bfloat16)
    reference = copy.deepcopy(layer)
    inputs = make_inputs(shape, input_count, layout, device, torch.bfloat16)
    assert describe_layer(layer) == summary
    with torch.no_grad():
        with record_launches() as launches:
            actual = run_matched(layer, *inputs)
        assert len(launches) == 1
        assert_same_rounding(actual, reference(*inputs))
        assert_all_close(layer.state_dict(), reference.state_dict())
        assert list_operators(run_matched, layer, *inputs) == []


@pytest.mark.parametrize(PARAMETER_NAMES, GRADIENT_CASES)
def test_gradients_match_in_float32(device, path, keywords, shape, input_count, layout, summary):
    layer = build_layer(path, keywords, device, torch.float32)
    inputs = make_inputs(shape, input_count, layout, device, torch.float32)
    leaves = [*[x.requires_grad_() for x in inputs], *layer.parameters()]
    dy = torch.randn_like(inputs[0])
    expected = torch.autograd.grad(layer(*inputs), leaves, dy)
    actual = torch.autograd.grad(run_matched(layer, *inputs), leaves, dy)
    assert_all_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "path, layout",
    [("timm.layers.RmsNormAct2d", CHANNELS_LAST), ("torchvision.ops.FrozenBatchNorm2d", {})],
)
def test_coefficients_that_are_rounded_to_bfloat16_stay_exact(device, path, layout):
    layer = randomize_module(build_layer(path, {}, device, torch.bfloat16)).bfloat16()
    (x,) = make_inputs(IMAGE, 1, layout, device, torch.bfloat16)
    with torch.no_grad(), record_launches() as launches:
        assert torch.equal(run_matched(layer, x), layer(x))
    assert len(launches) == 1
