"""Calls primkey through the `interface` of a case.

function: the norm function. prepared: the result of `prepare`. module: the PyTorch layer.
array: the norm function on NumPy or CuPy arrays. command: `primkey run`, which times itself.
The default is function on a GPU, and prepared on a CPU.
"""

import importlib
import io
import json
from contextlib import redirect_stdout, suppress
from functools import partial
from unittest.mock import patch

import torch

from primkey import primitives
from primkey.primitives import backward, ops

from .cases import BLOCK_SIZES, FIXED_SCALE, ROPES, SCALED_RESULT_DTYPES
from .random_problems import ACTIVATIONS
from .tensors import (
    EPS,
    SUM_SCALE,
    TORCH_POOL,
    TYPES,
    Implementation,
    as_cupy,
    as_numpy,
    make_output_tensor,
)
from .torch_peers import bind_direction

NAMES = ALLOCATING, PREALLOCATED = "primkey", "primkey:out"


def list_implementations(case, device, arrays="torch"):
    if case.interface == "module":
        return {ALLOCATING: Implementation(partial(_bind_module, case))}
    convert, thread_pool = (lambda tensor: tensor), TORCH_POOL
    if arrays == "numpy" or case.interface == "array":
        convert, thread_pool = as_numpy if device == "cpu" else as_cupy, "primkey"
    prepared = case.interface == "prepared" or (device == "cpu" and not case.interface)
    bind = partial(_bind_function, case, prepared, convert)
    implementations = {ALLOCATING: Implementation(partial(bind, False), True, thread_pool)}
    if device == "cpu":
        implementations[PREALLOCATED] = Implementation(partial(bind, True), False, thread_pool)
    return implementations


def time_cli_command(case, device, inputs):
    """Return the wall seconds of one call, as `primkey run` reports after its own check."""
    from primkey.primitives.cli import main
    from primkey.primitives.text import format_line

    function, arguments, keywords, _ = _build_request(case, lambda tensor: tensor, inputs)
    line = format_line(primitives.prepare(function, *arguments, **keywords).desc)
    argv = ["primkey", "run", "--json", "--device", device, line]
    # Run it in this process, which has already loaded the kernel and imported PyTorch.
    with patch("sys.argv", argv), redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main()
    (problem,) = json.loads(output.getvalue())["problems"]
    if problem["status"] != "passed":
        raise RuntimeError(f"primkey run: {problem['status']}: {problem['reason']}")
    return problem["seconds"]


def _build_post_op(post_op, operands, constants):
    if post_op.name in ROPES:
        return ops.rope(*constants, interleaved=post_op.name == "rope_interleaved")
    if post_op.name == "gate":
        return ops.mul(next(operands), operand_ops=[ops.silu()])
    if post_op.name == "cast":
        return ops.cast("bfloat16")
    if post_op.name == "sum":
        return ops.sum(SUM_SCALE)
    return getattr(ops, post_op.name)(
        *post_op.scalars, *(next(operands) for _ in range(post_op.array_count))
    )


def _build_request(case, convert, inputs):
    """Return the norm function, its arguments and keywords, and the prepared call's arrays."""
    x, weight, bias, *operands = map(convert, inputs.grad_inputs)
    affine = (weight,) if bias is None else (weight, bias)
    constants = tuple(convert(tensor.clone()) for tensor in inputs.constants)
    keywords, remaining_operands = {"eps": EPS}, iter(operands)
    if case.kind == "batch":
        keywords["stats" if case.direction == "inference" else "update_running"] = constants
    if case.fusion == "residual":
        keywords["residual"] = next(remaining_operands)
    if case.fusion == "weight_offset":
        keywords["weight_offset"] = 1.0
    if case.has_axes:
        keywords["axes"] = (1,)
    for keyword, chain in (("pre_ops", case.pre_ops), ("post_ops", case.post_ops)):
        if chain:
            keywords[keyword] = [_build_post_op(op, remaining_operands, constants) for op in chain]
    if case.accumulates:
        keywords["out"] = convert(inputs.operands[-1].clone())
        operands.pop()
    if case.result_dtype != case.dtype:
        mode = case.fusion if case.fusion in BLOCK_SIZES else "per_row"
        scale = FIXED_SCALE if case.quantized else mode
        keywords |= {"dtype": TYPES[case.result_dtype], "dst_scale": scale}
    if case.has_gradients or case.fusion in ("residual", *SCALED_RESULT_DTYPES):
        keywords["full_output"] = True
    arguments = x, *[case.groups] * (case.norm == "group"), *affine
    function = getattr(primitives, f"{case.norm}_norm")
    return function, arguments, keywords, (x, *affine, *constants, *operands)


def _bind_function(case, prepared, convert, preallocated, inputs):
    function, arguments, keywords, arrays = _build_request(case, convert, inputs)

    def make_output(dtype=None):
        return convert(make_output_tensor(case, inputs, dtype))

    outs = {"out": keywords["out"]} if case.accumulates else {}
    if preallocated and not outs:
        outs["out"] = make_output(case.result_dtype)
    if preallocated and case.fusion == "residual":
        outs["sum_out"] = make_output()
        keywords["full_output"] = case.has_gradients
    if prepared:
        forward = partial(primitives.prepare(function, *arguments, **keywords), *arrays, **outs)
    else:
        forward = partial(function, *arguments, **keywords | outs)

    if not case.has_gradients:
        if not keywords.get("full_output"):
            residual_sum = (outs["sum_out"],) if case.fusion == "residual" else ()
            return lambda: (forward(), *residual_sum)
        second_output = "sum" if case.fusion == "residual" else "scale"
        return lambda: ((result := forward()).y, getattr(result, second_output))

    output_grads = tuple(map(convert, inputs.output_grads))
    dx = make_output() if preallocated else None
    operand_indices = [index for index, post_op in enumerate(case.post_ops) if post_op.operand]

    def compute_grads(result):
        grads = backward(result, *output_grads, out=dx)
        others = (grads.residual,) if case.fusion == "residual" else ()
        return (
            grads.x,
            grads.weight,
            grads.bias,
            *others,
            *grads.pre_operands,
            *map(grads.operands.__getitem__, operand_indices),
        )

    if case.direction == "step":
        return lambda: compute_grads(forward())
    return partial(compute_grads, forward())


def _bind_module(case, inputs):
    layers = importlib.import_module("primkey.primitives.torch")
    keywords = {
        "eps": EPS,
        "activation": ACTIVATIONS[case.post_ops[0].name] if case.post_ops else None,
    }
    if case.is_row_norm:
        layer = getattr(layers, "RMSNorm" if case.kind == "rms" else "LayerNorm")
        module = layer(case.shape[-1], **keywords)
    elif case.norm == "group":
        module = layers.GroupNorm(case.groups, case.shape[1], **keywords)
    else:
        layer = getattr(layers, f"{case.norm.title()}Norm{max(1, len(case.shape) - 2)}d")
        module = layer(case.shape[1], affine=True, **keywords)
    module.to(inputs.x.device).train(case.direction != "inference")
    if inputs.constants:
        module.running_mean, module.running_var = (tensor.clone() for tensor in inputs.constants)
    x = inputs.x.detach().requires_grad_(case.has_gradients)
    module.weight = torch.nn.Parameter(inputs.weight, case.has_gradients)
    if inputs.bias is not None:
        module.bias = torch.nn.Parameter(inputs.bias, case.has_gradients)
    grad_inputs = x, module.weight, getattr(module, "bias", None)
    return bind_direction(case, lambda: (module(x),), grad_inputs, inputs.output_grads)
