"""Converts a layer's input to the memory format that PyTorch's layer gives its output.

A kernel's output has the dimension order of its input, and models call `view` on that output.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from primkey.primitives.api import validation
from primkey.primitives.api.traced_arrays import read_arrays
from primkey.primitives.arrays import openmp, torch_queries
from primkey.primitives.arrays.torch_internals import is_intercepted, is_tracer_active
from primkey.primitives.dispatch.copy_ops import find_transpose, trace_copy
from primkey.primitives.dispatch.native_entry import LazyEntry
from primkey.primitives.lowering import arg_table
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from .call_spec import is_supported_tensor


def is_channels_last(x: Tensor) -> bool:
    """Return whether `x` is a batch of images or volumes whose innermost axis is the channel."""
    return x.dim() in (4, 5) and x.stride(1) == 1


def to_memory_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Return `x` or a copy, whose axes are in `order`, outermost first."""
    if order == tuple(range(x.dim())):
        return to_row_major(x)
    return to_row_major(x.permute(order)).permute([*map(order.index, range(x.dim()))])


def to_standard_format(x: Tensor) -> Tensor:
    """Return `x` or a copy, whose dimension order is row-major or channels-last."""
    if x.is_contiguous() or is_channels_last(x):
        return x
    return to_row_major(x)


def to_row_major(x: Tensor) -> Tensor:
    """Return `x` or a copy, whose dimension order is row-major. It may be a slice with gaps."""
    if x.is_contiguous():
        return x
    converted: Tensor | None = None if is_dynamo_compiling() else _entry.call(None, x)
    return x.contiguous() if converted is None else converted


def _make_contiguous(x: Tensor) -> Tensor:
    return openmp.call_fork_safe(x.contiguous)


def _trace_conversion(tracer: Tracer, _: None, arguments: list[ObjectRef]) -> object:
    """Record `to_row_major`, after a check of the storage that `Tensor.contiguous` lacks."""
    (reference,) = arguments
    example = cast(Tensor, tracer.get_example(reference))
    if is_intercepted() or is_tracer_active() or not is_supported_tensor(example):
        return NotImplemented
    array_backend, device, _descs, needs_copy = inspected = validation.inspect_arrays(
        {"x": example}
    )
    x = read_arrays(tracer, {"x": reference}, inspected, range(example.dim())).arrays["x"]
    torch_queries.query_is_intercepted(tracer)
    dst_desc = arg_table.make_dense_desc(x.desc.dims, x.desc.dtype)
    is_row_major = arg_table.make_dense_like(x.desc, x.desc.dtype) == dst_desc
    if not needs_copy and is_row_major and x.desc.strides[-1] == 1:
        # Kernels read a slice in place. Autograd saves a copy, so that the slice's base may change.
        if not torch_queries.query_grad_mode(tracer):
            return reference
    elif not needs_copy and find_transpose(device, dst_desc, x.desc):
        dst = array_backend.allocate_array(tracer, dst_desc, device)
        trace_copy(tracer, array_backend, device, dst, x)
        if array_backend.query_needs_autograd(tracer, arguments):
            return tracer.call_python(_record_copy, (dst.reference,), reference)
        return dst.reference
    return tracer.call_python(_make_contiguous, reference)


_entry = LazyEntry(_trace_conversion)


class _CopyFunction(torch.autograd.Function):
    """Records in autograd a copy of `x` that has been made. Its backward pass is the identity."""

    @staticmethod
    def forward(ctx: Any, copy: tuple[Tensor], x: Tensor) -> Tensor:
        return copy[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor]:
        return None, dy


_record_copy: Callable[[tuple[Tensor], Tensor], Tensor] = _CopyFunction.apply
