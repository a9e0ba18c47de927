"""The whole models that `models.py` times. Each builder takes torch, a device and `small`."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple


class Workload(NamedTuple):
    """`step(call)` runs once through `call`, which is `module` or its compiled form.

    If there are `blocks`, each of them is compiled instead of the whole module.
    """

    description: str
    module: Callable
    step: Callable
    reset: Callable = lambda: None
    warm_up: Callable = lambda call: None
    blocks: tuple = ()


def build_vae(torch, device, small, channels_last=True):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(32,) * 4 if small else (128, 256, 512, 512),
        layers_per_block=1 if small else 2,
    )
    side, dtype = 8 if small else 64 if device == "cuda" else 32, get_model_dtype(torch, device)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    decoder = torch.nn.Sequential(model.post_quant_conv, model.decoder)
    decoder.to(dtype=dtype, memory_format=layout).eval()
    latents = torch.randn(1, 4, side, side).to(dtype=dtype, memory_format=layout)
    layout_name = "channels-last" if channels_last else "channels-first"
    description = f"Stable Diffusion VAE decode, {side * 8}×{side * 8}, {layout_name}"
    return Workload(description, decoder, torch.no_grad()(lambda call: call(latents)))


def build_vae_channels_first(torch, device, small):
    return build_vae(torch, device, small, channels_last=False)


def build_wan_vae(torch, device, small):
    from diffusers import AutoencoderKLWan

    dtype = get_model_dtype(torch, device)
    model = AutoencoderKLWan(base_dim=8 if small else 96).to(dtype).eval()
    height, width = (4, 4) if small else (60, 104) if device == "cuda" else (8, 8)
    latents = torch.randn(1, 16, 3, height, width, dtype=dtype)
    model.forward = lambda latents: model.decode(latents).sample
    blocks = [module for module in model.decoder.modules() if hasattr(module, "norm2")]
    description = f"Wan VAE decode, 9 frames of {height * 8}×{width * 8}"
    step = torch.no_grad()(lambda call: call(latents))
    return Workload(description, model, step, blocks=tuple(blocks))


def build_flux(torch, device, small):
    from diffusers import FluxTransformer2DModel

    dtype, is_full_size = get_model_dtype(torch, device), device == "cuda" and not small
    model = FluxTransformer2DModel(
        num_layers=2, num_single_layers=4, num_attention_heads=24 if is_full_size else 2
    )
    model.to(dtype).eval()
    image_tokens, text_tokens = (4096, 512) if is_full_size else (256, 32)
    inputs = {
        "hidden_states": torch.randn(1, image_tokens, 64, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, text_tokens, 4096, dtype=dtype),
        "pooled_projections": torch.randn(1, 768, dtype=dtype),
        "timestep": torch.tensor([0.5], dtype=dtype),
        "img_ids": torch.randint(64, (image_tokens, 3)).float(),
        "txt_ids": torch.zeros(text_tokens, 3),
    }
    description = f"Flux step, 2 + 4 blocks, {image_tokens} + {text_tokens} tokens"
    blocks = *model.transformer_blocks, *model.single_transformer_blocks
    step = torch.no_grad()(lambda call: call(**inputs).sample)
    return Workload(description, model, step, blocks=blocks)


def build_decoder_training(family, sizes, torch, device, small):
    """A forward and backward pass of 12 decoder layers, without a head or an optimizer."""
    import transformers

    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = getattr(transformers, f"{family}Config")(
        **dict(zip((*names, "head_dim"), (64, 128, 2, 1, 32) if small else sizes, strict=True)),
        num_hidden_layers=12 if device == "cuda" and not small else 2,
        vocab_size=4096,
    )
    dtype = get_model_dtype(torch, device)
    model = getattr(transformers, f"{family}Model")(config).to(dtype)
    shape = (1, 32) if small else (8, 1024) if device == "cuda" else (1, 256)
    tokens = torch.randint(4096, shape)
    output_grad = torch.randn(*shape, config.hidden_size, dtype=dtype)

    def run_training_step(call):
        model.zero_grad()
        hidden = call(tokens, use_cache=False).last_hidden_state
        hidden.backward(output_grad)
        return hidden.detach()

    description = (
        f"{family.replace('3Text', ' 3')} training step, {config.num_hidden_layers} layers "
        f"of width {config.hidden_size}, {shape[0]}×{shape[1]} tokens"
    )
    return Workload(description, model, run_training_step, blocks=tuple(model.layers))


def build_timm_training(name, small_name, torch, device, small):
    import timm

    model = timm.create_model(small_name if small else name)
    model.to(memory_format=torch.channels_last)
    batch, side = (4, 64) if small else (128 if device == "cuda" else 8, 224)
    images = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def run_training_step(call):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = call(images)
        torch.nn.functional.cross_entropy(logits.float(), labels).backward()
        optimizer.step()
        return logits.detach()

    return Workload(f"`{name}` training step, batch {batch}", model, run_training_step)


def build_bert(torch, device, small):
    from transformers import BertConfig, BertModel

    dtype = get_model_dtype(torch, device)
    model = BertModel(BertConfig(num_hidden_layers=1 if small else 12)).to(dtype).eval()
    batch = 32 if device == "cuda" else 4
    tokens = torch.randint(30000, (batch, 128))
    step = torch.no_grad()(lambda call: call(tokens).last_hidden_state)
    return Workload(f"BERT-base inference, {batch}×128 tokens", model, step)


def build_llama(torch, device, small):
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    names += ("num_key_value_heads", "vocab_size")
    sizes = (2048, 8192, 16, 32, 8, 128256) if device == "cuda" else (576, 1536, 30, 9, 3, 49152)
    sizes = (64, 128, 2, 2, 2, 256) if small else sizes
    config = LlamaConfig(**dict(zip(names, sizes, strict=True)), tie_word_embeddings=True)
    dtype = get_model_dtype(torch, device)
    model = LlamaForCausalLM(config).to(dtype).eval()
    cache, token = StaticCache(config, max_cache_len=256), torch.tensor([[7]])
    step = torch.no_grad()(lambda call: call(token, past_key_values=cache, use_cache=True).logits)
    step(model)  # the cache allocates in its first call, which would compile a second graph
    millions = model.num_parameters() / 1e6
    description = f"Llama decode step, {millions:.0f}M parameters"
    return Workload(description, model, step, cache.reset)


def build_qwen3_prefill(torch, device, small):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    names += ("num_key_value_heads", "head_dim", "vocab_size")
    sizes = (1024, 3072, 28, 16, 8, 128, 151936)
    sizes = sizes if device == "cuda" else (256, 768, 4, 4, 2, 64, 4096)
    sizes = (64, 128, 1, 1, 1, 64, 256) if small else sizes
    config = Qwen3Config(**dict(zip(names, sizes, strict=True)), tie_word_embeddings=True)
    dtype = get_model_dtype(torch, device)
    model = Qwen3ForCausalLM(config).to(dtype).eval()
    # cuDNN plans attention for each new length, which takes longer than the rest of a step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    tokens = torch.randint(config.vocab_size, (1, 1024))
    warmup_lengths = (16, 23, 32, 47, 64, 93, 128, 187, 256, 375, 512, 751, 1024)
    new_lengths = [length for length in range(16, 1025) if length not in warmup_lengths]
    random.Random(0).shuffle(new_lengths)

    @torch.no_grad()
    def run_prefill(call, length):
        return call(tokens[:, :length], use_cache=True, logits_to_keep=1).logits

    def run_new_length(call):
        if not new_lengths:
            raise RuntimeError("every length has been used; lower --seconds or --rounds")
        return run_prefill(call, new_lengths.pop())

    def compile_kernels(call):
        for length in warmup_lengths:
            run_prefill(call, length)

    millions = model.num_parameters() / 1e6
    description = f"Qwen3 prefill, a new length each time, {millions:.0f}M parameters"
    return Workload(description, model, run_new_length, warm_up=compile_kernels)


def get_model_dtype(torch, device):
    return torch.bfloat16 if device == "cuda" else torch.float32


MODELS = {
    "vae": build_vae,
    "vae_channels_first": build_vae_channels_first,
    "wan_vae": build_wan_vae,
    "flux": build_flux,
    "resnet": partial(build_timm_training, "resnet50", "resnet10t"),
    "efficientnet": partial(build_timm_training, "efficientnet_b0", "test_efficientnet"),
    "convnext": partial(build_timm_training, "convnext_tiny", "test_convnext"),
    "gemma3_training": partial(build_decoder_training, "Gemma3Text", (1152, 6912, 4, 1, 256)),
    "qwen3_training": partial(build_decoder_training, "Qwen3", (1024, 3072, 16, 8, 128)),
    "bert": build_bert,
    "llama": build_llama,
    "qwen3_prefill": build_qwen3_prefill,
}
# Inductor picks the layout of convolutions itself, and would compile each length of a prefill.
EAGER_ONLY_MODELS = ("vae_channels_first", "qwen3_prefill")
# The suffix of the function of `liger_kernel.transformers` that patches each model.
LIGER_FAMILIES = {
    "gemma3_training": "gemma3_text",
    "qwen3_training": "qwen3",
    "qwen3_prefill": "qwen3",
    "llama": "llama",
}
