"""The peers PyTorch eager, torch.compile and Liger-Kernel, and the reference outputs."""

import functools
import importlib
import types
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from .cases import (
    BLOCK_SIZES,
    COMPARISONS,
    FIXED_SCALE,
    INTEGER_DTYPES,
    ROPES,
    SCALED_RESULT_DTYPES,
    PostOp,
)
from .tensors import EPS, SUM_SCALE, TYPES, Implementation, Inputs

_SMALL_BYTES = 1 << 20


def list_eager_implementations(case, device):
    implementations = {"eager": Implementation(partial(bind_forward, case, build_forward(case)))}
    if case.instance:

        def apply_instance_norm(x, weight, bias):
            return F.instance_norm(x, weight=weight, bias=bias, eps=EPS)

        implementations["eager:instance"] = Implementation(
            partial(bind_forward, case, build_forward(case, apply_instance_norm))
        )
    return implementations


def list_compiled_implementations(case, device):
    direction = "step" if case.has_gradients else case.direction
    return {
        "compile": Implementation(
            partial(
                bind_forward, case, _compile_forward(replace(case, direction=direction), device)
            )
        )
    }


def list_liger_implementations(case, device):
    if device == "cpu" or case.kind == "batch" or case.dtype == "f64":
        return {}

    def load_operator(module, name):
        return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply

    if (case.kind, case.fusion, case.chain, case.pre_chain) == ("rms", "residual", (), ()):
        fused = load_operator("fused_add_rms_norm", "LigerFusedAddRMSNormFunction")

        def forward_function(constants, x, weight, bias, residual):
            return fused(x, residual, weight, EPS, 0.0, "llama", False)

        return {"liger": Implementation(partial(bind_forward, case, forward_function))}

    apply = load_operator(
        f"{case.kind}_norm", f"Liger{case.kind.title().replace('Rms', 'RMS')}NormFunction"
    )
    norm = {
        "rms": lambda x, weight, bias: apply(x, weight, EPS, 0.0, "llama", False),
        "layer": lambda x, weight, bias: apply(x, weight, bias, EPS),
        "group": lambda x, weight, bias: apply(x, weight, bias, x.shape[1], case.groups, EPS),
    }[case.kind]
    return {"liger": Implementation(partial(bind_forward, case, build_forward(case, norm)))}


def can_use_eager_as_reference(case):
    """Return whether `compute_expected` would only repeat the computation of eager mode."""
    return case.x_bytes > _SMALL_BYTES and case.dtype == case.result_dtype in ("f32", "f64")


def compute_expected(case, inputs):
    """Return the unquantized outputs, in f64 for small or f64 cases and otherwise in f32."""
    dtype = torch.float64 if case.x_bytes <= _SMALL_BYTES or case.dtype == "f64" else torch.float32

    def cast_tensors(*tensors):
        return tuple(
            t if t is None or t.dtype == torch.bool else t.to(dtype).contiguous() for t in tensors
        )

    fusion = "plain" if case.fusion in SCALED_RESULT_DTYPES else case.fusion
    unquantized_case = replace(case, dtype="f32", fusion=fusion, quantized="")
    parts = (
        cast_tensors(*inputs.constants),
        cast_tensors(*inputs.operands),
        cast_tensors(*inputs.output_grads),
    )
    return bind_forward(
        unquantized_case,
        build_forward(unquantized_case),
        Inputs(*cast_tensors(*inputs.grad_inputs[:3]), *parts),
    )()


def build_forward(case, norm=None):
    kind, fusion, groups = case.kind, case.fusion, case.groups
    training, integer = case.direction != "inference", case.dtype in INTEGER_DTYPES
    pre_chain, chain = (
        [(op.name, op.scalars, op.array_count) for op in map(PostOp.from_text, texts)]
        for texts in (case.pre_chain, case.chain)
    )
    result_dtype, fixed_scale, has_axes = case.result_dtype, bool(case.quantized), case.has_axes

    def forward_function(constants, x, weight, bias, *operands):
        if integer:
            x = x.float()
        start = int(fusion == "residual")
        for name, _, _ in pre_chain:
            x = _PRE_OPS[name](x, operands[start])
            start += 1
        if fusion == "residual":
            x = x + operands[0]
        if fusion == "weight_offset":
            weight = 1 + weight
        if has_axes:
            x = x.movedim(1, -1)
        if norm is not None:
            y = norm(x, weight, bias)
        elif kind == "group":
            y = F.group_norm(x, groups, weight, bias, EPS)
        elif kind == "batch":
            y = F.batch_norm(x, *constants, weight, bias, training, 0.1, EPS)
        elif kind == "layer":
            y = F.layer_norm(x, x.shape[-1:], weight, bias, EPS)
        else:
            y = F.rms_norm(x, x.shape[-1:], weight, EPS)
        if has_axes:
            y = y.movedim(-1, 1).contiguous()

        # Operations are in place wherever autograd allows it, which is fastest in eager mode.
        if fusion == "silu":
            y = F.silu(y, inplace=not y.requires_grad)
        elif fusion == "relu":
            y = y.relu_()
        elif fusion == "add_relu":
            y = y.add_(operands[0]).relu_()
        elif fusion == "modulate":
            y = torch.addcmul(operands[1], y, operands[0])
        for name, scalars, array_count in chain:
            arrays = constants if name in ROPES else operands[start : start + array_count]
            y = _POST_OPS[name](y, *scalars, *arrays)
            start += array_count

        if fusion == "residual":
            return y, x
        if fusion in BLOCK_SIZES:
            return _quantize_blocks(y, fusion)
        if fusion in ("fp8", "s8"):
            max_value = 448 if fusion == "fp8" else 127
            scale = (y.abs().amax(-1, keepdim=True).float() / max_value).clamp_min(2.0**-126)
            y = y / scale
            return (y if fusion == "fp8" else y.round_()).to(TYPES[fusion]), scale.squeeze(-1)
        if fixed_scale:
            y = y.mul_(1 / FIXED_SCALE)
        if result_dtype in INTEGER_DTYPES:
            y = y.round_().clamp_(*((-128, 127) if result_dtype == "s8" else (0, 255)))
        return (y.to(TYPES[result_dtype]) if integer or fixed_scale else y,)

    return forward_function


def _quantize_blocks(y, fusion):
    """Return y in fp8 and the scale of each block, which is a biased exponent for MX."""
    blocks = y.unflatten(-1, (-1, BLOCK_SIZES[fusion]))
    largest = blocks.abs().amax(-1, keepdim=True).float()
    if fusion == "per_block":
        scale = (largest / 448).clamp_min_(2.0**-126)
        blocks = blocks / scale
    else:
        power = largest.log2_().floor_() - 8 if fusion == "mx" else (largest / 448).log2_().ceil_()
        blocks = blocks * (-power.clamp_min_(-127)).exp2_()
        scale = (power + 127).to(torch.uint8)
    return blocks.clamp_(-448, 448).flatten(-2).to(TYPES["fp8"]), scale.squeeze(-1)


def apply_rope(interleaved, y, cos, sin):
    if interleaved:
        first, second = y.unflatten(-1, (-1, 2)).unbind(-1)
        rotated = torch.stack([-second, first], -1).flatten(-2)
    else:
        first, second = y.chunk(2, -1)
        rotated = torch.cat([-second, first], -1)
    return y * cos + rotated * sin


def _wrap_method(name):
    in_place = f"{name}_"
    return lambda y, *arguments: getattr(y, name if y.requires_grad else in_place)(*arguments)


def _wrap_function(function):
    return lambda y, *arguments: function(y, *arguments, inplace=not y.requires_grad)


_mul, _add, _pow = map(_wrap_method, ("mul", "add", "pow"))
_SAME_NAME = "tanh exp log sqrt square abs round add sub mul div"
_POST_OPS = {name: _wrap_method(name) for name in (*_SAME_NAME.split(), *COMPARISONS)}
_POST_OPS |= {
    n: _wrap_function(getattr(F, n)) for n in ("elu", "silu", "mish", "hardswish", "hardsigmoid")
}
_POST_OPS |= {
    "relu": _wrap_function(F.leaky_relu),
    "logistic": _wrap_method("sigmoid"),
    "max": _wrap_method("clamp_min"),
    "min": _wrap_method("clamp_max"),
    "clip": _wrap_function(F.hardtanh),
    "clip_v2": _wrap_function(F.hardtanh),
    "gelu_erf": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "soft_relu": F.softplus,
    "swish": lambda y, alpha: _mul(y, (y * alpha).sigmoid_()),
    "linear": lambda y, alpha, beta: _add(_mul(y, alpha), beta),
    "pow": lambda y, alpha, beta: _mul(_pow(y, beta), alpha),
    "prelu": lambda y, weights: F.prelu(y, weights.flatten()),
    "select": lambda y, other, condition: torch.where(condition, y, other),
    "sum": lambda y, destination: torch.add(y, destination, alpha=SUM_SCALE, out=destination),
    "gate": lambda y, gate: _mul(y, F.silu(gate)),
    "cast": lambda y: y.bfloat16().to(y.dtype),
    "rope": partial(apply_rope, False),
    "rope_interleaved": partial(apply_rope, True),
}
_PRE_OPS = {"add": torch.add, "mul": torch.mul, "gate": lambda x, gate: x * F.silu(gate)}


@functools.cache
def _compile_forward(case, device):
    # Donated buffers would prevent repeating the backward pass of one forward pass.
    importlib.import_module("torch._functorch.config").donated_buffer = False
    forward_function = build_forward(case)
    # Dynamo caches graphs per code object. With a copy, a case evaluates only its own guards.
    function_copy = types.FunctionType(
        forward_function.__code__.replace(),
        forward_function.__globals__,
        closure=forward_function.__closure__,
    )
    options = None if device == "cpu" else {"coordinate_descent_tuning": True}
    return torch.compile(function_copy, dynamic=False, fullgraph=True, options=options)


def bind_forward(case, forward_function, inputs):
    constants = tuple(tensor.clone() for tensor in inputs.constants)
    grad_inputs = list(inputs.grad_inputs)
    if case.accumulates:
        grad_inputs[-1] = grad_inputs[-1].clone()
    if case.has_gradients:
        grad_inputs = [
            None if tensor is None else tensor.detach().requires_grad_() for tensor in grad_inputs
        ]
    return bind_direction(
        case, partial(forward_function, constants, *grad_inputs), grad_inputs, inputs.output_grads
    )


def bind_direction(case, forward, grad_inputs, output_grads):
    """Return the function to time for `case.direction`. In `grad_inputs`, the bias may be None."""
    if not case.has_gradients:
        return forward
    present = [tensor for tensor in grad_inputs if tensor is not None]
    is_backward_only = case.direction == "backward"

    def compute_grads(outputs):
        grads = torch.autograd.grad(outputs, present, output_grads, retain_graph=is_backward_only)
        return grads if grad_inputs[2] is not None else (*grads[:2], None, *grads[2:])

    return (
        partial(compute_grads, forward()) if is_backward_only else lambda: compute_grads(forward())
    )
