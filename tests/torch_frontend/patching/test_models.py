"""Models of timm, transformers and diffusers give the same outputs and loss curves when patched.

PRIMKEY_TEST_PRETRAINED=1 adds the tests that download weights from the Hugging Face hub.
"""

import os
import pickle
import re

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F
from torch_frontend.support import (
    assert_all_close,
    make_patched_copy,
    randomize_module,
    record_launches,
)

import primkey.primitives.torch as pt

STEP_COUNT = 20
TEXT = ["A cache that can be trusted is worth more than a fast one, said nobody in a hurry."]
SMALL_TRANSFORMER_CONFIG = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SMALL_ATTENTION_CONFIG = {"intermediate_size": 32, "head_dim": 32, "num_key_value_heads": 1}
SMALL_DIFFUSION_CONFIG = {
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
requires_download = pytest.mark.skipif(
    not os.environ.get("PRIMKEY_TEST_PRETRAINED"), reason="downloads; set PRIMKEY_TEST_PRETRAINED=1"
)


def make_classifier_case(model, device, size):
    x, labels = torch.randn(8, 3, size, size, device=device), torch.arange(8, device=device)
    return model, lambda model: (y := model(x.to(model.fc.weight)), F.cross_entropy(y, labels))


def make_language_model_case(model, tokens):
    return model, lambda model: ((out := model(tokens, labels=tokens)).logits, out.loss)


def build_small_language_model(family, head, device, **config):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**SMALL_TRANSFORMER_CONFIG, **config)
    model = randomize_module(getattr(transformers, family + head)(config))
    return make_language_model_case(model, torch.randint(64, (2, 9), device=device))


def load_language_model(name, head, device):
    transformers = pytest.importorskip("transformers")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return make_language_model_case(
        getattr(transformers, head).from_pretrained(name), tokens.to(device)
    )


def build_resnet(device):
    models = pytest.importorskip("timm.models.resnet")
    model = models.ResNet(models.Bottleneck, (2, 1, 1, 1), num_classes=8, channels=(8, 8, 16, 16))
    return make_classifier_case(randomize_module(model), device, 64)


def build_bert(device):
    return build_small_language_model("Bert", "ForMaskedLM", device, intermediate_size=32)


def build_gpt2(device):
    return build_small_language_model("GPT2", "LMHeadModel", device, bos_token_id=0, eos_token_id=0)


def build_llama(device):
    return build_small_language_model("Llama", "ForCausalLM", device, intermediate_size=32)


def build_unet(device):
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        **SMALL_DIFFUSION_CONFIG,
    )
    x, text = torch.randn(2, 4, 8, 8, device=device), torch.randn(2, 3, 16, device=device)
    return randomize_module(model), lambda model: (y := model(x, 10, text).sample, F.mse_loss(y, x))


def build_vae(device):
    model = pytest.importorskip("diffusers").AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        **SMALL_DIFFUSION_CONFIG,
    )
    x = torch.randn(2, 3, 16, 16, device=device)
    return randomize_module(model), lambda model: (y := model(x).sample, F.mse_loss(y, x))


def build_gemma3(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.Gemma3TextConfig(**SMALL_TRANSFORMER_CONFIG, **SMALL_ATTENTION_CONFIG)
    model = randomize_module(transformers.Gemma3ForCausalLM(config))
    return make_language_model_case(model, torch.randint(64, (2, 9), device=device))


def build_qwen3_5(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3_5TextConfig(
        **SMALL_TRANSFORMER_CONFIG,
        **SMALL_ATTENTION_CONFIG,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
    )
    model = randomize_module(transformers.Qwen3_5ForCausalLM(config))
    return make_language_model_case(model, torch.randint(64, (2, 9), device=device))


def build_flux(device):
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(8, 12, 12),
    )
    shapes = (2, 6, 4), (2, 3, 16), (2, 8), (2,), (6, 3), (3, 3)
    x, *conditions = (torch.rand(shape, device=device) for shape in shapes)
    return randomize_module(model), lambda model: (
        y := model(x, *conditions).sample,
        F.mse_loss(y, x),
    )


def build_wan_vae(device):
    model = pytest.importorskip("diffusers").AutoencoderKLWan(
        base_dim=8, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False]
    )
    x = torch.rand(2, 3, 1, 8, 8, device=device)
    return model, lambda model: (y := model(x).sample, F.mse_loss(y, x))


def build_convnext(device):
    models = pytest.importorskip("timm.models.convnext")
    model = models.ConvNeXt(depths=(1, 1, 1, 1), dims=(32,) * 4, num_classes=8)
    x, labels = torch.randn(8, 3, 64, 64, device=device), torch.arange(8, device=device)
    return randomize_module(model), lambda model: (y := model(x), F.cross_entropy(y, labels))


def load_resnet(device):
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)
    return make_classifier_case(model, device, 96)


def load_distilbert(device):
    name = "distilbert/distilbert-base-uncased"
    return load_language_model(name, "AutoModelForMaskedLM", device)


def load_gpt2(device):
    return load_language_model("openai-community/gpt2", "AutoModelForCausalLM", device)


def compute_loss_curve(model, run_model, learning_rate):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.train().parameters(), learning_rate), []
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        loss = run_model(model)[1]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compute_parameter_gradients(model, run_model):
    torch.manual_seed(1)
    model.zero_grad()
    run_model(model)[1].backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("build", "learning_rate", "replaced_count", "fused_count"),
    [
        (build_resnet, 1e-3, 20, 16),
        (build_bert, 0.1, 6, 5),
        (build_gpt2, 0.1, 5, 2),
        (build_llama, 0.1, 5, 2),
        (build_unet, 0.02, 33, 21),
        (build_vae, 0.02, 24, 22),
        (build_gemma3, 3e-3, 13, 8),
        (build_qwen3_5, 2e-3, 8, 5),
        (build_flux, 0.02, 12, 12),
        (build_wan_vae, 5e-3, 24, 22),
        (build_convnext, 0.05, 9, 0),
        pytest.param(load_resnet, 1e-3, 20, 17, marks=requires_download),
        pytest.param(load_distilbert, 2e-4, 14, 13, marks=requires_download),
        pytest.param(load_gpt2, 2e-4, 25, 12, marks=requires_download),
    ],
)
def test_outputs_gradients_and_the_loss_curve_match(
    build, learning_rate, replaced_count, fused_count, device
):
    model, run_model = build(device)
    patched, report = make_patched_copy(model.to(device).eval())
    # Only a GPU fuses a convolution's bias.
    fused = [text for text in report.fused.values() if not re.fullmatch(r"\w+\.bias[^,]*", text)]
    assert (len(report.replaced), len(fused)) == (replaced_count, fused_count)
    assert all("contains other layers" in reason for reason in report.left.values())
    with torch.no_grad(), record_launches() as launches:
        assert_all_close(run_model(patched), run_model(model))
    # Without gradients, a kernel also adds the last bias and the skip of six of Wan's blocks.
    addition_count = 6 * (build is build_wan_vae and device == "cuda")
    assert len(launches) == replaced_count + addition_count
    with record_launches() as launches:
        assert_all_close(*(compute_parameter_gradients(m, run_model) for m in (patched, model)))
    assert len(launches) == 2 * replaced_count
    if build in (build_resnet, load_resnet):
        # A rounding error flips a ReLU and grows: in float32, the unpatched model itself deviates
        # from its float64 losses by 4% or more within these steps.
        model.double(), patched.double()
    expected = compute_loss_curve(model, run_model, learning_rate)
    assert_all_close(
        compute_loss_curve(patched, run_model, learning_rate), expected, rtol=1e-3, atol=0
    )
    assert expected[-1] < 0.95 * expected[0]


@pytest.mark.parametrize("build", [build_bert, build_llama, build_unet])
def test_a_patched_model_supports_save_pretrained_and_pickle(build, tmp_path):
    model, run_model = build("cpu")
    patched, _ = make_patched_copy(model.eval())
    patched.save_pretrained(tmp_path)
    with torch.no_grad():
        assert_all_close(run_model(type(model).from_pretrained(tmp_path)), run_model(model))
        assert_all_close(
            run_model(pickle.loads(pickle.dumps(patched))), run_model(patched), rtol=0, atol=0
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("build", [build_resnet, build_bert, build_llama, build_vae])
def test_a_patched_model_compiles_to_one_graph(build, device, compiled):
    model, run_model = build(device)
    # Inductor itself computes batch norm with given statistics, and its pass finds Llama's norms.
    patched, report = make_patched_copy(model.to(device).train(build is build_resnet))
    call = compiled(patched, backend="inductor" if build is build_llama else "aot_eager")
    with torch.no_grad(), record_launches() as launches:
        assert_all_close(run_model(call), run_model(model))
    assert len(launches) == len(report.replaced)


@requires_download
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_greedy_generation_gives_the_same_tokens(dtype, device):
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    messages = [{"role": "user", "content": "Explain what a hash table is."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)
    options = {"do_sample": False, "min_new_tokens": 48, "max_new_tokens": 48}
    expected = model.generate(**inputs, **options)
    report = pt.patch(model)
    with record_launches() as launches:
        actual = model.generate(**inputs, **options)
    assert actual.tolist() == expected.tolist()
    assert len(launches) == 48 * len(report.replaced) == 48 * 61
