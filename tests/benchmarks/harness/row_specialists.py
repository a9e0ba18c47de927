"""The peers Quack, FlashInfer, flash-linear-attention and cuDNN, for layer and RMS norm."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import torch

from . import cudnn_peer
from .tensors import EPS, Implementation
from .torch_peers import bind_forward, build_forward

_FLOAT32_WEIGHT_NORMS = {("quack", "layer"), ("flashinfer", "layer")}


class _KernelPair(torch.autograd.Function):
    """Records a library's forward kernel, which returns y and the statistics, in autograd."""

    @staticmethod
    def forward(ctx, run_forward, run_backward, x, weight, *bias):
        y, *statistics = run_forward(x, weight, *bias)
        ctx.run_backward = run_backward
        ctx.save_for_backward(x, weight, *statistics)
        return y

    @staticmethod
    def backward(ctx, dy):
        return None, None, *ctx.run_backward(dy, *ctx.saved_tensors)


def _run_quack(kind, x, weight, bias, residual=None):
    quack = import_module("quack.rmsnorm")
    if kind == "rms":
        return quack.rmsnorm(x, weight, residual=residual, eps=EPS, prenorm=residual is not None)
    if not x.requires_grad:
        return quack.layernorm_fwd(x, weight, bias, EPS)
    return _KernelPair.apply(
        partial(quack.layernorm_fwd, eps=EPS, return_rstd=True, return_mean=True),
        lambda dy, x, weight, *statistics: quack.layernorm_bwd(x, weight, dy, *statistics),
        *(x, weight, bias),
    )


def _run_flashinfer(kind, x, weight, bias):
    flashinfer = import_module("flashinfer.norm")
    if kind == "rms":
        return flashinfer.rmsnorm(x, weight, EPS)
    return flashinfer.layernorm(x, weight, bias, EPS)


def _run_fla(kind, x, weight, bias, residual=None):
    function = getattr(import_module("fla.modules.norm.layernorm"), f"{kind}_norm")
    return function(x, weight, bias, residual, EPS, prenorm=residual is not None)


def _run_cudnn(kind, x, weight, bias):
    x, parameters = x.contiguous(), (weight,) if kind == "rms" else (weight, bias)
    run_forward = cudnn_peer.build_forward(kind, x.shape, x.dtype, EPS, x.requires_grad)
    if not x.requires_grad:
        return run_forward(x, *parameters)[0]
    run_backward = cudnn_peer.build_backward(kind, x.shape, x.dtype)
    return _KernelPair.apply(run_forward, run_backward, x, *parameters)


_NORMS = {"quack": _run_quack, "flashinfer": _run_flashinfer, "fla": _run_fla, "cudnn": _run_cudnn}


def list_implementations(peer, case, device):
    """Return the norm of `peer`, with PyTorch's operators for whatever it does not fuse."""
    is_supported = case.kind in ("layer", "rms") and case.dtype in ("f32", "bf16", "f16")
    if device == "cpu" or not is_supported or (peer == "flashinfer" and case.has_gradients):
        return {}
    run_norm = partial(_NORMS[peer], case.kind)

    def normalize_rows(x, weight, bias):
        return run_norm(x.flatten(0, -2), weight, bias).view(x.shape)

    forward_function = build_forward(case, normalize_rows)
    has_fused_residual = peer == "fla" or (peer, case.kind) == ("quack", "rms")
    if has_fused_residual and case.fusion == "residual" and not (case.chain or case.pre_chain):

        def forward_function(constants, *tensors):
            return run_norm(*tensors)

    def bind_inputs(inputs):
        if (peer, case.kind) in _FLOAT32_WEIGHT_NORMS:
            inputs = replace(inputs, weight=inputs.weight.float(), bias=inputs.bias.float())
        return bind_forward(case, forward_function, inputs)

    return {peer: Implementation(bind_inputs)}
