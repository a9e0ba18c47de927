"""Runs the `NormCall` of a graph: on a kernel, or through PyTorch's operators as a check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from primkey.primitives.api import torch_ops, validation
from primkey.primitives.api.autograd import find_skip
from primkey.primitives.api.forward_pass import trace_forward
from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.keys import NormDesc
from primkey.primitives.lowering import arg_table, support
from primkey.primitives.lowering.arg_table import Stage, get_arg_spec
from primkey.primitives.torch import sync
from primkey.primitives.torch.call_spec import build_desc
from primkey.primitives.torch.layer_backend import LayerBackend
from primkey.primitives.torch.matching.errors import UnmatchedError
from primkey.primitives.torch.matching.graph.rewriting import NormCall
from primkey.primitives.trace.tracer import ObjectRef, Tracer

SUM_RESULT_NAMES = ("y", "sum")  # of a call with `returns_sum`


class _LaunchKey:
    """Selects the programs of `call`. It is hashed by identity, which costs least."""

    def __init__(self, call: NormCall) -> None:
        self.call = call


def trace_launch(
    tracer: Tracer,
    call: NormCall,
    tensors: Sequence[ObjectRef],
    backend: LayerBackend,
    result_names: Sequence[str] = SUM_RESULT_NAMES,
) -> object:
    """Record the kernel launch of `call`. With `returns_sum`, it returns its `result_names`."""
    references = dict(zip(call.arg_names, tensors, strict=True))
    inspected = validation.inspect_references(tracer, references)._replace(array_backend=backend)
    scalars = {} if call.momentum is None else {"momentum": call.momentum}
    desc = build_desc(call.spec._replace(full_output=call.returns_sum), inspected.input_descs)
    return trace_forward(tracer, desc, references, inspected, scalars, result_names=result_names)


@cache
def _get_entry() -> Callable[..., Any]:
    return create_entry(
        lambda tracer, key, tensors: trace_launch(
            tracer, cast(_LaunchKey, key).call, tensors, LayerBackend()
        )
    )


@cache
def make_launcher(call: NormCall) -> Callable[..., Any]:
    """Return the function that runs `call` on a kernel."""
    if call.ranks:
        options = call.ranks.process_group, call.spec, call.momentum, call.arg_names
        return partial(sync.launch_synchronized, *options)
    return partial(_get_entry(), _LaunchKey(call))


def _validate_call(call: NormCall, tensors: Mapping[str, Tensor]) -> NormDesc:
    """Return the descriptor of `call`, or raise `UnmatchedError` if no kernel runs it."""
    try:
        desc = build_desc(call.spec, validation.inspect_arrays(tensors).input_descs)
    except (TypeError, ValueError) as error:
        raise UnmatchedError(str(error)) from None
    reason = support.get_unsupported_reason(desc)
    if trainable := [name for name, tensor in tensors.items() if tensor.requires_grad]:
        reason = reason or support.get_no_gradient_reason(desc)
    for spec in map(get_arg_spec, trainable):
        if spec.stage is Stage.STATISTICS or not spec.grad_name:
            reason = reason or f"{spec.public_name} requires a gradient"
    if reason:
        raise UnmatchedError(reason)
    return desc


def emulate_call(call: NormCall, saved_tensors: list[Tensor], *inputs: Tensor) -> Any:
    """Return what the kernel of `call` would, and append what it would save to `saved_tensors`."""
    tensors = dict(zip(call.arg_names, inputs, strict=True))
    if not torch.is_grad_enabled():
        tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    desc = _validate_call(call, tensors)
    y, total = torch_ops.compute_forward(desc, tensors)
    y = torch.empty_like(tensors["x"], dtype=y.dtype).copy_(y)
    if total is not None:
        total = tensors["sum"] = torch.empty_like(tensors["residual"]).copy_(total)
    if y.requires_grad:
        saved_names = arg_table.map_saved_args(tensors, arg_table.needs_src(desc))
        if not call.ranks and (skip := find_skip(desc)):
            del saved_names[skip.arg_name]
            saved_tensors += [y] * skip.has_relu
        saved_tensors += [tensors[name] for name in saved_names.values()]
    return (y, total) if call.returns_sum else y
