"""The kernels of Quack, FlashInfer, flash-linear-attention, Liger and cuDNN for each fusion.

Each function takes the tensors of its workload in `fusion_workloads`, and imports its library when
it is called. FlashInfer and cuDNN are timed in the forward pass only.
"""

import functools
from importlib import import_module

import torch

from . import cudnn_peer
from .fusion_workloads import EPS, FP8

FORWARD_ONLY_PEERS = ("flashinfer", "cudnn")


def run_quack(x, weight, **options):
    result = import_module("quack.rmsnorm").rmsnorm(x, weight, eps=EPS, **options)
    return result if isinstance(result, tuple) else (result,)


def run_quack_rope(interleaved, x, weight, cos, sin):
    """Two kernels. Quack takes one table column for each pair, so the copies are made once."""
    if not hasattr(cos, "halves"):
        columns = slice(None, None, 2) if interleaved else slice(cos.shape[-1] // 2)
        cos.halves = [table[0, :, 0, columns].contiguous() for table in (cos, sin)]
    (y,) = run_quack(x, weight)
    return (import_module("quack.rotary").apply_rotary_emb(y, *cos.halves, interleaved),)


def run_liger(module, class_name, *arguments):
    result = getattr(import_module(f"liger_kernel.ops.{module}"), class_name).apply(*arguments)
    return result if isinstance(result, tuple) else (result,)


def run_fla(x, gate, weight, norm_before_gate):
    module = import_module("fla.modules.norm.layernorm_gated")
    return (module.rmsnorm_fn(x, weight, None, gate, EPS, None, norm_before_gate),)


def run_fla_fused(x, gate, weight):
    module = import_module("fla.modules.norm.fused_norm_gate")
    return (module.rms_norm_gated(x, gate, weight, None, eps=EPS),)


def load_flashinfer():
    return import_module("flashinfer.norm")


def run_flashinfer_residual(x, residual, weight):
    load_flashinfer().fused_add_rmsnorm(x, residual, weight, EPS)
    return x, residual


def run_flashinfer_blocks(x, residual, weight, scale):
    """It also writes the unquantized result."""
    y = torch.empty_like(x, dtype=FP8)
    load_flashinfer().fused_add_rmsnorm_fp8_block_quant(
        y, scale.T, torch.empty_like(x), x, residual, weight, EPS
    )
    return y, scale, residual


@functools.cache
def make_zeros(width):
    return torch.zeros(width, device="cuda")


def run_flashinfer_adaln(x, hidden, gate, scale, shift):
    fuse = load_flashinfer().fused_dit_gate_residual_layernorm_scale_shift
    # The biases are optional in Python, but the kernel reads them.
    biases = dict.fromkeys(("gate_bias", "scale_bias", "shift_bias"), make_zeros(x.shape[-1]))
    return fuse(x, hidden, gate, scale, shift, epsilon=EPS, **biases)[::-1]


def run_cudnn(x, weight):
    return cudnn_peer.build_forward("rms", x.shape, x.dtype, EPS, False, 1.0)(x, weight)


SPECIALISTS = {
    "weight_offset": {
        "quack": functools.partial(run_quack, weight_offset=1.0),
        "flashinfer": lambda x, weight: (load_flashinfer().gemma_rmsnorm(x, weight, EPS),),
        "liger": lambda x, weight: run_liger(
            "rms_norm", "LigerRMSNormFunction", x, weight, EPS, 1.0, "gemma", False
        ),
        "cudnn": run_cudnn,
    },
    "residual_cast": {
        "quack": functools.partial(run_quack, prenorm=True),
        "flashinfer": run_flashinfer_residual,
        "liger": lambda x, residual, weight: run_liger(
            *("fused_add_rms_norm", "LigerFusedAddRMSNormFunction"),
            *(x, residual, weight, EPS, 0.0, "llama", False),
        ),
    },
    "gate_after": {
        "fla": functools.partial(run_fla, norm_before_gate=True),
        "fla_fused": run_fla_fused,
    },
    "gate_before": {"fla": functools.partial(run_fla, norm_before_gate=False)},
    "rope": {"quack": functools.partial(run_quack_rope, False)},
    "rope_interleaved": {"quack": functools.partial(run_quack_rope, True)},
    "adaln_per_token": {"flashinfer": run_flashinfer_adaln},
    "fp8_per_block": {"flashinfer": run_flashinfer_blocks},
}
