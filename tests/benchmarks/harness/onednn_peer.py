"""The oneDNN peer, with post-ops either fused or as separate primitives."""

import ctypes
from dataclasses import replace
from functools import partial

import numpy as np

from . import onednn
from .cases import FIXED_SCALE, SCALED_RESULT_DTYPES
from .tensors import EPS, TORCH_POOL, Implementation, as_numpy, load_openmp, make_output_tensor

# The post-ops whose name or default scalars in oneDNN differ from those in `ops`.
_ONEDNN_POST_OPS = {"silu": ("swish", 1.0), "elu": ("elu", 1.0), "soft_relu": ("soft_relu", 1.0)}
_ONEDNN_POST_OPS |= {name: (name, 1 / 6, 0.5) for name in ("hardsigmoid", "hardswish")}


def list_implementations(case, device):
    names = [_ONEDNN_POST_OPS.get(post_op.name, post_op)[0] for post_op in case.post_ops]
    has_supported_post_ops = all(name in onednn.ELTWISE or name in onednn.BINARY for name in names)
    if case.has_gradients:
        has_supported_grad = case.fusion == "add_relu" or (
            len(names) <= 1 and not set(names) & {*onednn.BINARY}
        )
        has_supported_post_ops = (
            has_supported_post_ops and has_supported_grad and case.kind != "rms"
        )
    has_supported_dtypes = (
        case.dtype != "f64"
        and case.result_dtype != "fp8"
        and case.fusion not in SCALED_RESULT_DTYPES
    )
    if device != "cpu" or not (
        has_supported_post_ops and has_supported_dtypes and case.has_plain_norm
    ):
        return {}
    is_fused_by_name = {"onednn": False}
    # Batch norm fuses only ReLU, and that alone has a fused gradient.
    if names and (case.fusion == "relu" if case.kind == "batch" else not case.has_gradients):
        is_fused_by_name["onednn:fused"] = True
    return {
        name: Implementation(partial(_bind_primitives, case, fused), False, _get_thread_pool())
        for name, fused in is_fused_by_name.items()
    }


def _get_thread_pool():
    """Return `TORCH_POOL` if oneDNN and PyTorch share one OpenMP runtime."""
    symbols = [
        getattr(library, "omp_get_max_threads", None)
        for library in (load_openmp(), onednn.load_library())
    ]
    torch_address, onednn_address = (
        ctypes.cast(symbol, ctypes.c_void_p).value for symbol in symbols
    )
    return TORCH_POOL if torch_address and torch_address == onednn_address else "oneDNN"


class _PrimitiveSequence(list):
    def add_primitive(self, primitive):
        execute, outputs = primitive
        self.append(execute)
        return outputs

    def execute_all(self, results=None):
        for execute in self:
            execute()
        return results


def _convert_post_ops(case, operands):
    """Yield each post-op as (name, alpha, beta) or (name, array)."""
    for post_op in case.post_ops:
        if post_op.operand:
            yield post_op.name, next(operands)
        elif post_op.name in onednn.BINARY:
            yield post_op.name, np.full((1,) * len(case.shape), post_op.scalars[0], "f4")
        else:
            yield (*_ONEDNN_POST_OPS.get(post_op.name, (post_op.name, *post_op.scalars)), 0.0, 0.0)[
                :3
            ]


def _bind_as_4d(case, fused, inputs):
    """Bind a 2-D group norm as 4-D, because oneDNN 3.13 corrupts the heap on 2-D input."""

    def add_spatial_axes(tensors):
        return tuple(tensor[..., None, None] for tensor in tensors)

    full_size_inputs = {
        "operands": add_spatial_axes(inputs.operands),
        "output_grads": add_spatial_axes(inputs.output_grads),
    }
    inputs_4d = replace(inputs, x=inputs.x[..., None, None], **full_size_inputs)
    call = _bind_primitives(replace(case, shape=(*case.shape, 1, 1)), fused, inputs_4d)
    return partial(call.func, [a[..., 0, 0] if a.ndim == 4 else a for a in call.args[0]])


def _bind_primitives(case, fused, inputs):
    if case.kind == "group" and len(case.shape) == 2:
        return _bind_as_4d(case, fused, inputs)

    def make_output(dtype=None):
        return as_numpy(make_output_tensor(case, inputs, dtype))

    x, operands = as_numpy(inputs.x), map(as_numpy, inputs.operands)
    weight, bias = (None if t is None else as_numpy(t.float()) for t in inputs.grad_inputs[1:3])
    common = {"groups": case.groups, "eps": EPS}
    use_global_stats = case.direction == "inference"

    forward = _PrimitiveSequence()
    if case.view == "sliced":  # oneDNN's result is wrong for a strided x with a dense y
        dense = make_output_tensor(case, inputs)
        x = forward.add_primitive((partial(dense.copy_, inputs.x), as_numpy(dense)))
    if case.fusion == "residual":
        x = forward.add_primitive(onednn.build_binary("add", x, next(operands), make_output()))
    post_ops = list(_convert_post_ops(case, operands))
    fused_ops, unfused_ops = (post_ops, []) if fused else ([], post_ops)
    # No eltwise primitive converts, or computes SiLU on integers, but a binary one can.
    scale = np.full((1,) * x.ndim, 1 / FIXED_SCALE if case.quantized else 1, "f4")
    converts = (case.dtype, case.fusion, fused) == ("s8", "silu", False)
    if case.quantized and (unfused_ops or case.kind == "batch"):
        converts = True  # ReLU, the only such post-op, commutes with the scale
    intermediate_dtype = (
        ("f32" if case.dtype == "s8" else case.dtype) if converts else case.result_dtype
    )
    y, mean, variance, workspace = forward.add_primitive(
        onednn.build_forward(
            *(case.kind, x, weight, bias, make_output(intermediate_dtype)),
            post_ops=fused_ops if case.kind != "batch" else (),
            relu=fused and case.kind == "batch",
            dst_scale=FIXED_SCALE if case.quantized and not converts else None,
            stats=tuple(map(as_numpy, inputs.constants)) if use_global_stats else None,
            training=case.has_gradients or (case.kind == "batch" and not use_global_stats),
            **common,
        )
    )
    if converts:
        y = forward.add_primitive(
            onednn.build_binary("mul", y, scale, make_output(case.result_dtype), unfused_ops)
        )
    elif unfused_ops and unfused_ops[0][0] in onednn.BINARY:
        forward.add_primitive(
            onednn.build_binary(unfused_ops[0][0], y, unfused_ops[0][1], y, unfused_ops[1:])
        )
    elif len(unfused_ops) > 1:
        forward.add_primitive(onednn.build_binary("mul", y, scale, y, unfused_ops))
    elif unfused_ops:
        # ReLU's gradient can be computed from its output, but the others need their input.
        needs_input = case.has_gradients and case.fusion != "relu"
        forward.add_primitive(
            onednn.build_eltwise(*unfused_ops[0], y, make_output() if needs_input else y)
        )
    if not case.has_gradients:
        return partial(forward.execute_all, (y, x) if case.fusion == "residual" else (y,))

    forward.execute_all()
    sequence = forward if case.direction == "step" else _PrimitiveSequence()
    dy, *dsum = map(as_numpy, inputs.output_grads)
    if unfused_ops:
        dy = sequence.add_primitive(
            onednn.build_eltwise_backward(*unfused_ops[-1], dy, y, make_output())
        )
    grads = sequence.add_primitive(
        onednn.build_backward(
            case.kind, dy, x, mean, variance, weight, make_output(), workspace=workspace, **common
        )
    )
    if dsum:
        sequence.add_primitive(onednn.build_binary("add", grads[0], dsum[0], grads[0]))
    others = {"residual": grads[:1], "add_relu": (dy,)}.get(case.fusion, ())
    return partial(sequence.execute_all, (*grads, *others))
