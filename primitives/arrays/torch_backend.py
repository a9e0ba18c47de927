"""The adapter for PyTorch tensors. Import it only once the program has imported PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from primkey.primitives.keys import TensorDesc
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from . import huge_pages, openmp, torch_queries
from . import torch_internals as internals
from .base import (
    ArrayBackend,
    ArrayFields,
    Device,
    TracedArray,
    compute_allocation_strides,
    format_device,
)
from .dtypes import DTYPE_NAMES, to_data_type

type _EmptyStrided = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_own_memory(tensor_type: type[Any]) -> bool:
    """Return False for subclasses that intercept operators, such as DTensor and FakeTensor."""
    return tensor_type.__torch_dispatch__ is Tensor.__torch_dispatch__


class TorchBackend(ArrayBackend):
    name = "PyTorch"

    def __init__(self) -> None:
        self.mark_written = internals.increment_versions
        self.get_versions = internals.get_versions

    def get_device(self, array: Tensor) -> Device:
        if array.device.type not in ("cpu", "cuda") or (array.is_cuda and torch.version.hip):
            raise TypeError(f"tensors must be on the CPU or an NVIDIA GPU, got {array.device}")
        return array.device.index if array.is_cuda else None

    def describe_array(self, array: Tensor, arg_name: str) -> TensorDesc:
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(f"{arg_name} must be an ordinary strided tensor, got {array.layout}")
        if not (internals.has_data_pointer(array) or internals.is_zero_tensor(array)):
            raise TypeError(
                f"{arg_name} has no memory of its own: it is a wrapper from torch.func, batched "
                "gradients or functionalization, which primkey's norm functions do not support"
            )
        if internals.is_tracer_active():
            raise NotImplementedError(
                "torch.jit.trace and make_fx cannot see primkey's kernels; use torch.compile"
            )
        dtype = to_data_type(array.dtype, f"the type of {arg_name}")
        return TensorDesc(tuple(array.shape), dtype, array.stride())

    def is_directly_addressable(self, array: Tensor) -> bool:
        # Autograd passes some zero gradients, such as that of `sgn`, as tensors without memory.
        return not (array.is_neg() or internals.is_zero_tensor(array))

    def read_array(self, tracer: Tracer, reference: ObjectRef) -> ArrayFields:
        return torch_queries.read_tensor(tracer, reference)

    def query_read_only_reason(self, tracer: Tracer, reference: ObjectRef) -> str | None:
        if cast(Tensor, tracer.get_example(reference)).is_inference() and not tracer.guard_object(
            tracer.query_python(torch.is_inference_mode_enabled)
        ):
            return "was made in inference mode and cannot be written outside it"
        return None

    def guard_interception(self, tracer: Tracer, references: Sequence[ObjectRef]) -> None:
        if torch_queries.query_is_intercepted(tracer):
            tracer.query_python(internals.reject_interception, tuple(references))

    def query_needs_autograd(self, tracer: Tracer, references: Sequence[ObjectRef]) -> bool:
        return torch_queries.query_grad_mode(tracer) and bool(
            tracer.guard_object(tracer.query_python(internals.any_requires_grad, *references))
        )

    def allocate_array(
        self, tracer: Tracer, tensor: TensorDesc, device: Device, x: TracedArray | None = None
    ) -> TracedArray:
        dtype = getattr(torch, DTYPE_NAMES[tensor.dtype])
        allocate: Callable[..., Tensor] = _select_empty_strided(tracer, device)
        arguments: tuple[object, ...] = tensor.dims, compute_allocation_strides(tensor), dtype
        if x is not None and (tensor.dims, tensor.strides) == (x.desc.dims, x.desc.strides):
            if type(tracer.get_example(x.reference)) is not Tensor:
                allocate, arguments = _allocate_subclass, (x.reference, dtype)
            elif any(size < 2 for size in tensor.dims):
                # PyTorch infers the memory format from the strides of size-1 axes too.
                arguments = tensor.dims, x.library_strides, dtype
        allocator: object = allocate
        if device is None:
            is_large = tensor.size * dtype.itemsize >= huge_pages.HUGE_PAGE_MIN_BYTES
            allocator = tracer.select_object(
                is_large, partial(_allocate_huge_pages, allocate), allocate
            )
        result = tracer.call_python(allocator, *arguments)
        return TracedArray(result, tensor, torch_queries.read_new_address(tracer, result))

    def advise_huge_pages(self, tracer: Tracer, array: TracedArray, device: Device) -> None:
        size_bytes = array.desc.size * (array.desc.dtype.bits // 8)
        if device is None and size_bytes >= huge_pages.HUGE_PAGE_MIN_BYTES:
            tracer.call_python(huge_pages.advise_huge_pages, array.address, size_bytes)

    def query_thread_count(self, tracer: Tracer) -> int:
        return tracer.unbox_int(tracer.query_python(torch.get_num_threads))

    def get_current_stream(self, device: int) -> int:
        return internals.get_current_stream(device)

    def query_stream(self, tracer: Tracer, device: int) -> int:
        return torch_queries.query_stream(tracer, device)

    def copy_array(self, destination: Tensor, source: Tensor | float) -> None:
        if isinstance(source, float):
            openmp.call_fork_safe(destination.fill_, source)
        elif destination.dtype is source.dtype:
            openmp.call_fork_safe(destination.detach().copy_, source.detach())
        else:  # a conversion rounds by the floating-point modes of the thread that runs it
            openmp.call_single_threaded(destination.detach().copy_, source.detach())

    def sum_axes(self, array: Tensor, axes: tuple[int, ...]) -> Tensor:
        # PyTorch's order of summation on the CPU depends on its thread count.
        return openmp.call_single_threaded(array.sum, axes, keepdim=True)

    def select_device(self, device: Device) -> AbstractContextManager[object]:
        return nullcontext() if device is None else torch.cuda.device(device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def make_range(self, size: int, device: Device) -> Tensor:
        return torch.arange(size, dtype=torch.int64, device=format_device(device))

    def gather_bits(self, array: Tensor, indices: Tensor | None) -> Tensor | None:
        try:
            array = array.as_strided(array.shape, array.stride())  # checks the storage bounds
        except RuntimeError:
            return None
        if not self.is_directly_addressable(array):
            array = openmp.call_fork_safe(array.clone)
        bits = array.view(_INTEGER_DTYPES[array.itemsize])
        if indices is None:
            return openmp.call_fork_safe(bits.clone)
        return openmp.call_fork_safe(bits.take, indices)

    def download_bytes(self, array: Tensor) -> bytes:
        return array.numpy(force=True).tobytes()


def _allocate_subclass(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A subclass decides the class of its results."""
    return _require_memory(torch.empty_like(x, dtype=dtype))


def _allocate_huge_pages(allocate: Callable[..., Tensor], *arguments: object) -> Tensor:
    result = allocate(*arguments)
    huge_pages.advise_huge_pages(result.data_ptr(), result.nbytes)
    return result


def _allocate_public(
    device_name: str, dims: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return _require_memory(torch.empty_strided(dims, strides, dtype=dtype, device=device_name))


def _select_empty_strided(tracer: Tracer, device: Device) -> _EmptyStrided:
    """Return Inductor's allocator for `device`, which skips the dispatcher, or else the public."""
    allocate_fast = internals.empty_strided_cpu if device is None else internals.empty_strided_cuda
    # Inductor's allocator uses the current device.
    has_other_devices = device is not None and torch.cuda.device_count() > 1
    get_current_device = internals.get_current_device
    if has_other_devices and tracer.guard_object(tracer.query_python(get_current_device)) != device:
        allocate_fast = None
    return allocate_fast or partial(_allocate_public, format_device(device))


def _require_memory(result: Tensor) -> Tensor:
    """Check a tensor from the dispatcher, which a mode, transform or subclass can replace."""
    if has_own_memory(type(result)) and internals.has_data_pointer(result):
        return result
    raise TypeError(
        f"a dispatch mode, transform or subclass allocated a {type(result).__name__} without "
        "memory of its own, which primkey's kernels cannot write to"
    )
