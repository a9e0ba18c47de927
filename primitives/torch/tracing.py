"""The implementation of the norm functions that Dynamo traces under `torch.compile`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from primkey.primitives.api import functional, validation
from primkey.primitives.api.prepared import Prepared, prepare
from primkey.primitives.api.results import backward
from primkey.primitives.arrays import DTYPE_NAMES
from primkey.primitives.arrays.torch_internals import is_trace_transformed, skip_frames
from primkey.primitives.keys import NormDesc
from primkey.primitives.keys.norm import OUTPUT_DTYPES
from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES, PRE_OP_ARG_NAMES
from primkey.primitives.utils.dynamo import mark_dynamo_constant
from primkey.serial import deserialize

from . import routing
from .call_spec import QUANTIZATION_ARG_NAMES, CallSpec, build_spec, is_plain_tensor
from .library import operators
from .post_ops import format_chain

_TRACEABLE_OPTIONS = frozenset(
    {*functional.RowOptions.__annotations__, "update_running", "momentum"}
)
# Maps each keyword that takes a destination to the name of the output that it receives.
_DESTINATIONS = {"out": "y", "sum_out": "sum", "scale_out": "scale"}
# Every spelling of `dtype` that the operator supports.
_OUTPUT_DTYPES = {
    name: getattr(torch, DTYPE_NAMES[data_type])
    for data_type in OUTPUT_DTYPES
    for name in (data_type.name, DTYPE_NAMES[data_type], getattr(torch, DTYPE_NAMES[data_type]))
}

# After a graph break each of these runs as its own frame, which has nothing to compile.
skip_frames(functional.run_norm)
skip_frames(Prepared.__call__)
skip_frames(prepare)
skip_frames(backward)


@torch.compiler.disable(  # type: ignore[no-untyped-call, untyped-decorator]
    reason="primkey's operators take valid arguments and plain tensors, and support no ops.sum, "
    "torch.func transform or forward-mode gradient"
)
def _run_uncompiled(*arguments: Any) -> Any:
    return functional.run_norm(*arguments)


@torch.compiler.disable(  # type: ignore[no-untyped-call, untyped-decorator]
    reason="a prepared norm launches its kernel directly; call the norm function to compile it"
)
def call_prepared(prepared: Prepared, *arrays: object, **destinations: object) -> object:
    """Break the graph, and call `prepared` in eager mode."""
    return prepared(*arrays, **destinations)


call_backward = torch.compiler.disable(  # type: ignore[no-untyped-call]
    backward, reason="backward launches its kernel directly; use autograd to compile the gradient"
)


class OperatorCall(NamedTuple):
    """A call of a norm function, as `primkey::norm` takes it. An input may still be a number."""

    spec: CallSpec
    inputs: dict[str, Any]


def _format_quantization(options: Mapping[str, Any], inputs: dict[str, Any]) -> str | None:
    """Return `CallSpec.quantization` and add the given scales to `inputs`, or return None."""
    tokens = []
    block_size = options.get("block_size")
    for arg_name in QUANTIZATION_ARG_NAMES:
        value = options.get(arg_name)
        if isinstance(value, str):
            if arg_name != "dst_scale" or value not in validation.DYNAMIC_SCALE_MODES:
                return None
            if value == "per_block":
                value, block_size = f"per_block:{validation.validate_block_size(block_size)}", None
            tokens.append(value)
        elif value is not None:
            is_number = isinstance(value, (int, float))
            inputs[arg_name] = validation.validate_scalar(arg_name, value) if is_number else value
            tokens.append(arg_name)
    return " ".join(tokens) if block_size is None else None


def build_operator_call(
    kind: str, x: Any, extent: int | None, weight: object, bias: object, options: Mapping[str, Any]
) -> OperatorCall | None:
    """Convert the arguments of `functional.run_norm`. Return None if no operator expresses them.

    It reads only `ndim` of x, and no other input, so the inputs may be nodes of a graph.
    """
    inputs = {"x": x, "weight": weight, "bias": bias, "residual": options.get("residual")}
    inputs["mean"], inputs["variance"] = options.get("stats") or (None, None)
    running_stats = options.get("update_running") or (None, None)
    inputs["running_mean"], inputs["running_variance"] = running_stats
    pre_ops = format_chain(options.get("pre_ops"), PRE_OP_ARG_NAMES, inputs)
    post_ops = format_chain(options.get("post_ops"), POST_OP_ARG_NAMES, inputs)
    quantization = _format_quantization(options, inputs)
    inputs = {arg_name: value for arg_name, value in inputs.items() if value is not None}
    dtype, axes = options.get("dtype"), options.get("axes")
    is_row_norm = kind in ("layer", "rms")
    if (
        pre_ops is None
        or post_ops is None
        or quantization is None
        or not all([keyword in _TRACEABLE_OPTIONS for keyword in options])  # noqa: C419
        or not (dtype is None or dtype in _OUTPUT_DTYPES)
        or (axes is not None and not is_row_norm)
        or ("running_mean" in inputs and (kind != "batch" or "variance" in inputs))
    ):
        return None
    end_axis = 0
    if axes is not None:
        extent, end_axis = validation.validate_axes(extent, axes, x.ndim)
        end_axis %= x.ndim
    spec = CallSpec(
        kind,
        (-1 if is_row_norm else 0) if extent is None else extent,
        options.get("eps", 1e-5),
        post_ops,
        _OUTPUT_DTYPES.get(dtype),
        options.get("full_output", False),
        pre_ops,
        options.get("weight_offset", 0.0),
        end_axis,
        quantization,
        options.get("deterministic", True),
        options.get("clamp_eps", False),
    )
    return OperatorCall(spec, inputs)


def _to_tensors(x: Tensor, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `inputs` with a tensor for each number, since an operator takes no host scalar."""
    float_dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    return {
        arg_name: (
            x.new_full((), value, dtype=float_dtype).to(
                torch.int32 if arg_name in ("src_zero_point", "dst_zero_point") else float_dtype
            )
            if isinstance(value, (int, float))
            else value
        )
        for arg_name, value in inputs.items()
    }


def _can_write_destinations(
    spec: CallSpec, tensors: Mapping[str, Tensor], destinations: Mapping[str, Tensor]
) -> bool:
    """Return whether the eager call accepts the shapes and dtypes of `destinations`."""
    x = tensors["x"]
    if torch.is_grad_enabled() and any(
        [tensor.requires_grad for tensor in [*tensors.values(), *destinations.values()]]  # noqa: C419
    ):
        return False
    if "sum" in destinations and not (
        "residual" in tensors and destinations["sum"].dtype is tensors["residual"].dtype
    ):
        return False
    if "y" in destinations and spec.dtype not in (None, destinations["y"].dtype):
        return False
    if "scale" in destinations:
        scale = destinations["scale"]
        dtype = torch.float8_e8m0fnu if scale.dtype is torch.uint8 else scale.dtype
        if dtype is not spec.scale_dtype or [*scale.shape] != spec.get_scale_shape(x.shape):
            return False
    return all([destinations.get(name, x).shape == x.shape for name in ("y", "sum")])  # noqa: C419


def trace_norm(
    kind: str, x: Any, extent: int | None, weight: object, bias: object, options: Mapping[str, Any]
) -> object:
    """Trace a norm function as `primkey::norm`, or break the graph if that cannot express it."""
    arguments = kind, x, extent, weight, bias, options
    if (
        not isinstance(x, Tensor)
        or is_trace_transformed(default=False)  # the operator rejects tangents too
        or (call := build_operator_call(*arguments)) is None
    ):
        return _run_uncompiled(*arguments)
    spec, tensors = call.spec, _to_tensors(x, call.inputs)
    destinations = {
        output_name: options[keyword]
        for keyword, output_name in _DESTINATIONS.items()
        if options.get(keyword) is not None
    }
    is_plain = [is_plain_tensor(tensor) for tensor in [*tensors.values(), *destinations.values()]]
    if not all(is_plain) or (
        destinations and not _can_write_destinations(spec, tensors, destinations)
    ):
        return _run_uncompiled(*arguments)
    if "y" in destinations:
        spec = CallSpec(*spec[:4], destinations["y"].dtype, *spec[5:])  # type: ignore[arg-type]
    return routing.trace_call(spec, tensors, options.get("momentum"), destinations)


@mark_dynamo_constant
def _list_spec_fields(desc_bytes: bytes) -> tuple[Any, ...]:
    return tuple(build_spec(deserialize(NormDesc, desc_bytes)))


def trace_backward(
    desc_bytes: bytes,
    has_given_stats: bool,
    inputs: dict[str, Any],
    forward_names: Sequence[str],
    required_names: Sequence[str],
) -> dict[str, Tensor]:
    """Trace the backward pass of an eager call, for compiled autograd. See `call_backward_pass`."""
    spec = CallSpec(*_list_spec_fields(desc_bytes))
    tensors = _to_tensors(inputs["x"], inputs)
    return operators.call_backward_pass(
        spec, has_given_stats, tensors, "residual" in forward_names, required_names
    )
