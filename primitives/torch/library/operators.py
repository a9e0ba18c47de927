"""The `torch.library` operators through which compiled graphs call the kernels.

`primkey::norm` is public. It decomposes into one `primkey::_run` for each pass. `_run` has no
autograd kernel, because a compiled graph would pay for that Python layer in every call.
`primkey::_fill` is the out variant of `_run`, and only Inductor's lowering calls it as an operator.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from primkey.primitives.api import autograd, torch_ops
from primkey.primitives.arrays import openmp, to_data_type
from primkey.primitives.arrays.torch_internals import reject_tangents
from primkey.primitives.errors import UnsupportedError
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.arg_table import Stage, ValueKind, get_arg_spec, get_grad_name
from primkey.primitives.torch.call_spec import CallSpec, needs_src
from primkey.primitives.utils.dynamo import mark_dynamo_constant

from . import kernel_calls
from .kernel_calls import KernelCall

_SCHEMA = (
    "norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, "
    "Tensor? residual, Tensor[] operands, str kind, int extent, float eps, str post_ops, "
    "ScalarType? dtype, bool full_output, Tensor? running_mean=None, "
    "Tensor? running_variance=None, float momentum=0.1, *, str pre_ops='', "
    "float weight_offset=0.0, int end_axis=0, str quantization='', bool deterministic=True, "
    "bool clamp_eps=False, str revision='') -> Tensor[]"
)
# The argument names of the operator's tensors, in the order of the schema.
_LEADING_INPUTS = ("x", "weight", "bias", "mean", "variance", "residual")
_RUNNING_STATS = ("running_mean", "running_variance")
_FULL_OUTPUTS = ("y", "sum", "mean_out", "variance_out")


def _allocate_outputs(tensors: list[Tensor], call: KernelCall) -> list[Tensor]:
    inputs = dict(zip(call.inputs, tensors, strict=True))
    input_dtypes = {name: tensor.dtype for name, tensor in inputs.items()}

    def allocate_output(name: str) -> Tensor:
        if name in inputs:  # a running statistic
            return openmp.call_fork_safe(inputs[name].clone)
        dtype = call.get_output_dtype(name, input_dtypes)
        if source_name := call.get_shape_source(name):
            return torch.empty_like(inputs[source_name], dtype=dtype)
        return inputs["x"].new_empty(call.get_reduced_shape(name, inputs["x"].shape), dtype=dtype)

    return [*map(allocate_output, call.outputs)]


def _run_functional(tensors: list[Tensor], call_text: str) -> list[Tensor]:
    """Implement `primkey::_run`."""
    call = kernel_calls.parse_call(call_text)
    outputs = _allocate_outputs(tensors, call)
    args = dict(zip(call.inputs + call.outputs, tensors + outputs, strict=True))
    kernel_calls.entry.call(call_text, *args.values())
    return outputs


def _run_out_variant(inputs: list[Tensor], outputs: list[Tensor], call_text: str) -> None:
    """Implement `primkey::_fill`. The running statistics are only in `outputs`."""
    call = kernel_calls.parse_call(call_text)
    args = dict(zip(call.read_only_inputs + call.outputs, inputs + outputs, strict=True))
    kernel_calls.entry.call(call_text, *[args[name] for name in call.arg_names])


def _run_fake(tensors: list[Tensor], call_text: str) -> list[Tensor]:
    # Every graph is traced through here before it is lowered, and importing Inductor takes seconds.
    if "torch._inductor.compile_fx" in sys.modules:
        _register_inductor_lowering()
    return _allocate_outputs(tensors, kernel_calls.parse_call(call_text))


@cache
def _register_inductor_lowering() -> None:
    """Import the lowering. If Inductor lacks a name that it needs, `_run` stays a fallback op."""
    with suppress(ImportError, AttributeError, TypeError):
        import_module(f"{__package__}.inductor")


def _dispatch_call(call: KernelCall, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Call `primkey::_run`, and return its outputs keyed by argument name."""
    outputs = torch.ops.primkey._run([inputs[name] for name in call.inputs], call.to_string())
    return dict(zip(call.outputs, outputs, strict=True))


class _NormFunction(torch.autograd.Function):
    """Records a forward `primkey::_run`. `ARG_SPECS` says what is saved and differentiated."""

    @staticmethod
    def forward(ctx: Any, call: KernelCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(call.inputs, tensors, strict=True))
        outputs = _dispatch_call(call, inputs)
        args = inputs | outputs
        saved_names = arg_table.map_saved_args(args, "residual" in args and needs_src(call.spec))
        ctx.call = call
        ctx.saved_names = [*saved_names]
        ctx.save_for_backward(*[args[name] for name in saved_names.values()])
        ctx.mark_non_differentiable(
            *[tensor for name, tensor in outputs.items() if not get_arg_spec(name).grad_name]
        )
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        forward_call: KernelCall = ctx.call
        inputs = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        _, *needs_grad = ctx.needs_input_grad
        required_names = [*compress(forward_call.inputs, needs_grad)]
        for name, grad in zip(forward_call.outputs, grad_outputs, strict=True):
            if grad is not None and get_arg_spec(name).grad_name:
                inputs[get_grad_name(name)] = grad
        if "dy" not in inputs:
            inputs["dy"] = openmp.call_fork_safe(torch.zeros_like, inputs["x"])
        has_given_stats = "variance" in forward_call.inputs
        has_residual = "residual" in forward_call.inputs
        if torch.is_grad_enabled() or autograd.is_transformed(inputs["dy"], inputs.get("dsum")):
            call = KernelCall(forward_call.spec, [*inputs], [], None, has_given_stats)
            grads = _differentiate_by_torch_ops(call, inputs, has_residual, required_names)
        else:
            grads = call_backward_pass(
                forward_call.spec, has_given_stats, inputs, has_residual, required_names
            )
        return None, *map(grads.get, forward_call.inputs)


def _differentiate_by_torch_ops(
    call: KernelCall, inputs: dict[str, Tensor], has_residual: bool, required_names: list[str]
) -> dict[str, Tensor]:
    descs = {
        name: arg_table.make_dense_desc(tensor.shape, to_data_type(tensor.dtype))
        for name, tensor in inputs.items()
    }
    call = call._replace(outputs=["dresidual"] * has_residual)
    desc = kernel_calls.rebuild_forward_desc(call, descs)
    dy, dsum = inputs.pop("dy"), inputs.pop("dsum", None)
    return torch_ops.compute_gradients(desc, inputs, required_names, dy, dsum)


@mark_dynamo_constant
def _format_backward_call(
    spec_fields: tuple[Any, ...],
    has_given_stats: bool,
    input_names: tuple[str, ...],
    primal_names: tuple[str, ...],
) -> str:
    grad_names = [*map(get_grad_name, primal_names)]
    call = KernelCall(CallSpec(*spec_fields), [*input_names], grad_names, None, has_given_stats)
    return call.to_string()


def call_backward_pass(
    spec: CallSpec,
    has_given_stats: bool,
    inputs: Mapping[str, Tensor],
    has_residual: bool,
    required_names: Collection[str],
) -> dict[str, Tensor]:
    """Call `primkey::_run` on the backward kernel's `inputs`.

    Return the gradients of x, the residual and the forward inputs `required_names`, by those names.
    """
    primal_names = [name for name in inputs if name == "x" or name in required_names]
    if has_residual and spec.pre_ops:  # otherwise its gradient is dx
        primal_names.append("residual")
    call_text = _format_backward_call(
        tuple(spec), has_given_stats, tuple(inputs), tuple(primal_names)
    )
    outputs = torch.ops.primkey._run([*inputs.values()], call_text)
    grads = {name: outputs[index] for index, name in enumerate(primal_names)}
    return {"residual": grads["x"], **grads}


def _decompose_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    residual: Tensor | None,
    operands: list[Tensor],
    kind: str,
    extent: int,
    eps: float,
    post_ops: str,
    dtype: torch.dtype | None,
    full_output: bool,
    running_mean: Tensor | None = None,
    running_variance: Tensor | None = None,
    momentum: float = 0.1,
    *,
    pre_ops: str = "",
    weight_offset: float = 0.0,
    end_axis: int = 0,
    quantization: str = "",
    deterministic: bool = True,
    clamp_eps: bool = False,
    revision: str = "",
) -> list[Tensor]:
    """Implement `primkey::norm`. The dispatcher omits trailing arguments that have defaults."""
    added_fields = pre_ops, weight_offset, end_axis, quantization, deterministic, clamp_eps
    spec = CallSpec(kind, extent, eps, post_ops, dtype, full_output, *added_fields)
    if len(operands) != len(operand_names := spec.operand_names):
        raise ValueError(
            f"post_ops {post_ops!r}, pre_ops {pre_ops!r} and quantization {quantization!r} need "
            f"{len(operand_names)} operands, got {len(operands)}"
        )
    optional_inputs = {
        **dict(zip(_LEADING_INPUTS, (x, weight, bias, mean, variance, residual), strict=True)),
        **dict(zip(operand_names, operands, strict=True)),
        **dict(zip(_RUNNING_STATS, (running_mean, running_variance), strict=True)),
    }
    inputs = {name: tensor for name, tensor in optional_inputs.items() if tensor is not None}
    reject_tangents([*inputs.values()])
    trainable = [name for name in inputs if inputs[name].requires_grad and torch.is_grad_enabled()]
    if trainable:
        _require_gradient(spec, inputs, trainable)

    call_spec = spec._replace(full_output=full_output or bool(trainable))
    is_absent = {"sum": residual is None, "mean_out": kind == "rms"}
    updated_names = [name for name in _RUNNING_STATS if name in inputs]
    output_names = [n for n in _list_output_names(call_spec, updated_names) if not is_absent.get(n)]
    if trainable and _saves_mean_lo(spec, inputs):
        output_names.append("mean_lo_out")
    call = KernelCall(call_spec, [*inputs], output_names, momentum if updated_names else None)
    if trainable:
        outputs = dict(zip(output_names, _NormFunction.apply(call, *inputs.values()), strict=True))
    else:
        outputs = _dispatch_call(call, inputs)
    return [
        outputs[name] if name in outputs else x.detach().new_empty(0)
        for name in _list_output_names(spec, updated_names)
    ]


def _list_value_dtypes(spec: CallSpec, inputs: Mapping[str, Tensor]) -> list[torch.dtype]:
    """Return the dtypes of x, any residual, and y if `spec` has one."""
    dtypes = [inputs[name].dtype for name in ("x", "residual") if name in inputs]
    return [*dtypes, spec.dtype] if spec.dtype else dtypes


def _saves_mean_lo(spec: CallSpec, inputs: Mapping[str, Tensor]) -> bool:
    dtypes = [*map(to_data_type, _list_value_dtypes(spec, inputs))]
    return arg_table.saves_mean_lo(spec.kind != "rms", "variance" in inputs, dtypes)


def _require_gradient(spec: CallSpec, inputs: Mapping[str, Tensor], trainable: list[str]) -> None:
    """Raise, as the eager call does, if the inputs `trainable` can get no gradient."""
    for arg_name in trainable:
        if get_arg_spec(arg_name).stage is Stage.STATISTICS:
            raise ValueError("stats require a gradient, but statistics get none; detach them")
        if get_arg_spec(arg_name).value_kind is ValueKind.ROTATION:
            autograd.reject_table_gradient(arg_name, inputs[arg_name])
    if spec.quantization or any(dtype.itemsize == 1 for dtype in _list_value_dtypes(spec, inputs)):
        raise UnsupportedError(
            f"this {spec.kind} norm has no backward pass: quantization has no gradient"
        )


def _list_output_names(spec: CallSpec, updated_names: list[str]) -> list[str]:
    """Return the argument names of the list that `primkey::norm` returns."""
    scale_names = ["scale"] if spec.dynamic_scale else []
    return [*(_FULL_OUTPUTS if spec.full_output else ["y"]), *updated_names, *scale_names]


_library: Any = torch.library.Library("primkey", "DEF")  # type: ignore[no-untyped-call]
_library.define(_SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("norm", _decompose_norm, "CompositeImplicitAutograd")
# A flexible layout lets Inductor keep the channels-last order that it picks for convolutions.
# Saved programs store the names in this schema.
_library.define(
    "_run(Tensor[] tensors, str job) -> Tensor[]",
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)
_library.impl("_run", _run_functional, "CompositeExplicitAutograd")
torch.library.register_fake("primkey::_run", _run_fake, lib=_library)
_library.define("_fill(Tensor[] inputs, Tensor(a!)[] outputs, str call) -> ()")
_library.impl("_fill", _run_out_variant, "CompositeExplicitAutograd")
torch.library.register_fake("primkey::_fill", lambda *_: None, lib=_library)


def call_norm_operator(
    spec: CallSpec, tensors: dict[str, Tensor], momentum: float | None = None
) -> dict[str, Tensor]:
    """Call `primkey::norm`, with `tensors` and the outputs keyed by argument name.

    The running statistics are passed, and their new values returned, only with a `momentum`.
    """
    leading_inputs = [tensors.get(name) for name in _LEADING_INPUTS]
    operands = [tensors[name] for name in spec.operand_names]
    updated_names = [] if momentum is None else [*_RUNNING_STATS]
    update_args = [] if momentum is None else [*[tensors[n] for n in updated_names], momentum]
    outputs = torch.ops.primkey.norm(
        *leading_inputs,
        operands,
        *spec[:6],
        *update_args,
        pre_ops=spec.pre_ops,
        weight_offset=spec.weight_offset,
        end_axis=spec.end_axis,
        quantization=spec.quantization,
        deterministic=spec.deterministic,
        clamp_eps=spec.clamp_eps,
        revision=kernel_calls.REVISION,
    )
    output_names = _list_output_names(spec, updated_names)
    return {name: outputs[index] for index, name in enumerate(output_names)}
