"""QK norm with `ops.rope` equals the layers of transformers and diffusers, in bfloat16."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch

from primkey.primitives import ops, rms_norm

BATCH, TOKENS, HEADS, HEAD_SIZE = 2, 6, 4, 128
TO_BF16 = ops.cast("bfloat16")


def build_transformers_case(family, prefix, device):
    """Return the model's q_norm, its rotation of q, and the tables of two sequences."""
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    norm = getattr(modeling, f"{prefix}RMSNorm")(HEAD_SIZE, eps=1e-6)
    # Gemma 3's own embedding differs only in its frequencies.
    qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
    embedding = qwen3.Qwen3RotaryEmbedding(qwen3.Qwen3Config(head_dim=HEAD_SIZE))
    positions = torch.arange(BATCH * TOKENS).view(BATCH, TOKENS) * 37
    cos, sin = (t.to(device) for t in embedding(torch.empty(0, dtype=torch.bfloat16), positions))

    def run_original(norm, q):
        q = norm(q.transpose(1, 2))
        return modeling.apply_rotary_pos_emb(q, q, cos.to(q.dtype), sin.to(q.dtype))[0]

    return norm, run_original, ops.rope(cos[:, None], sin[:, None], product_dtype="bfloat16")


def build_qwen3_case(device):
    norm, run_original, rope = build_transformers_case("qwen3", "Qwen3", device)

    def run_fused(weight, q):
        post_ops = [TO_BF16, ops.mul(weight), TO_BF16, rope]
        return rms_norm(q.transpose(1, 2), eps=1e-6, post_ops=post_ops)

    return norm, run_original, run_fused


def build_gemma3_case(device):
    norm, run_original, rope = build_transformers_case("gemma3", "Gemma3", device)

    def run_fused(weight, q):
        post_ops = [TO_BF16, rope]
        return rms_norm(q.transpose(1, 2), weight, eps=1e-6, weight_offset=1.0, post_ops=post_ops)

    return norm, run_original, run_fused


def build_flux_case(device):
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    token_ids = torch.arange(3.0 * TOKENS, device=device).view(TOKENS, 3)
    cos, sin = flux.FluxPosEmbed(theta=10000, axes_dim=[16, 56, 56])(token_ids)

    def run_fused(weight, q):
        rope = ops.rope(cos[:, None], sin[:, None], interleaved=True)
        return rms_norm(q, weight, eps=1e-6, post_ops=[TO_BF16, rope])

    def run_original(norm, q):
        return flux.apply_rotary_emb(norm(q), (cos, sin), sequence_dim=1)

    return torch.nn.RMSNorm(HEAD_SIZE, eps=1e-6), run_original, run_fused


def build_wan_case(device):
    """Wan's rotation is local to its attention processor, so capture the query that it attends."""
    wan = pytest.importorskip("diffusers.models.transformers.transformer_wan")
    embedding = wan.WanRotaryPosEmbed(HEAD_SIZE, (1, 1, 1), 8)
    cos, sin = (t.to(device, torch.float32) for t in embedding(torch.empty(1, 1, 1, 2, 3)))

    def run_fused(weight, q):
        post_ops = [TO_BF16, ops.rope(cos, sin, interleaved=True)]
        return rms_norm(q, weight.view(HEADS, -1), axis=-2, eps=1e-6, post_ops=post_ops)

    def run_original(norm, q):
        identity = torch.nn.Identity()
        attention = SimpleNamespace(
            **dict.fromkeys(("to_q", "to_k", "to_v", "norm_k"), identity),
            **dict.fromkeys(("add_k_proj", "fused_projections", "is_cross_attention")),
            heads=HEADS,
            norm_q=norm,
            to_out=[identity] * 2,
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(wan, "dispatch_attention_fn", lambda query, *_, **__: query)
            return wan.WanAttnProcessor()(attention, q.flatten(2), rotary_emb=(cos, sin)).view_as(q)

    return torch.nn.RMSNorm(HEADS * HEAD_SIZE, eps=1e-6), run_original, run_fused


@pytest.fixture(params=[build_qwen3_case, build_gemma3_case, build_flux_case, build_wan_case])
def case(request, device):
    """The original norm, and two functions of a q that is a slice of a packed QKV."""
    norm, run_original, run_fused = request.param(device)
    torch.nn.init.normal_(norm.weight)
    # The squares of these values have the same sum in any order.
    qkv = torch.randint(-32, 32, (BATCH, TOKENS, 3 * HEADS, HEAD_SIZE), device=device) / 8
    return SimpleNamespace(
        norm=norm.to(device, torch.bfloat16),
        run_original=run_original,
        run_fused=run_fused,
        q=qkv.bfloat16()[:, :, :HEADS].requires_grad_(),
    )


def compute_grads(function, weight, q):
    y = function(q)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return torch.autograd.grad(y, (q, weight), dy.to(y))


def test_values_have_the_same_bits(case):
    assert torch.equal(
        case.run_fused(case.norm.weight, case.q), case.run_original(case.norm, case.q)
    )


def test_gradients_are_those_of_the_layer_in_float32(case):
    weight, wide_norm = case.norm.weight, copy.deepcopy(case.norm).float()
    wide_q = case.q.detach().float().requires_grad_()
    expected = compute_grads(partial(case.run_original, wide_norm), wide_norm.weight, wide_q)
    actual = compute_grads(partial(case.run_fused, weight), weight, case.q)
    for actual_grad, expected_grad in zip(actual, expected, strict=True):
        error = (actual_grad - expected_grad).norm() / expected_grad.norm()
        assert error < torch.finfo(torch.bfloat16).eps / 2


def test_compiled_graph_gives_the_eager_gradients(case, compiled):
    weight = case.norm.weight
    expected = compute_grads(partial(case.run_fused, weight), weight, case.q)
    actual = compute_grads(partial(compiled(case.run_fused), weight), weight, case.q)
    assert all(map(torch.equal, actual, expected))
