"""The adapter for CuPy arrays. It takes the `cupy` module that the program has imported."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import ModuleType

import numpy as np

from primkey.primitives.keys import DataType, TensorDesc
from primkey.primitives.trace.symbolic import specialize_value
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from .base import Array, ArrayFields, Device, TracedArray, compute_allocation_strides
from .dtypes import to_numpy_dtype
from .numpy_backend import NumPyBackend


class CuPyBackend(NumPyBackend):
    name = "CuPy"

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy = cupy

    def get_device(self, array: Array) -> Device:
        if self._cupy.cuda.runtime.is_hip:
            raise TypeError("arrays must be on the CPU or an NVIDIA GPU, but this CuPy uses ROCm")
        return int(array.data.device_id)

    def read_array(self, tracer: Tracer, reference: ObjectRef) -> ArrayFields:
        tracer.guard_class(reference)
        array: Array = tracer.get_example(reference)
        tracer.guard_object(tracer.query_attribute(reference, "dtype"))
        memory = tracer.query_attribute(reference, "data")
        tracer.guard_object(tracer.query_attribute(memory, "device_id"))
        shape = tracer.query_attribute(reference, "shape")
        rank = specialize_value(tracer.query_length(shape))
        strides = tracer.query_ints(tracer.query_attribute(reference, "strides"), rank)
        address = tracer.unbox_int(tracer.query_attribute(memory, "ptr"))
        return self._make_fields(array, tracer.query_ints(shape, rank), strides, address)

    def query_read_only_reason(self, tracer: Tracer, reference: ObjectRef) -> str | None:
        return None

    def allocate_array(
        self, tracer: Tracer, tensor: TensorDesc, device: Device, x: TracedArray | None = None
    ) -> TracedArray:
        dtype = to_numpy_dtype(DataType.u8 if tensor.dtype is DataType.e8m0 else tensor.dtype)
        strides = tuple(stride * dtype.itemsize for stride in compute_allocation_strides(tensor))
        memory = self._allocate_memory(tracer, tensor.size * dtype.itemsize, device)
        arguments = tensor.dims, dtype, memory, strides if tensor.size else None
        array = tracer.call_python(self._cupy.ndarray, *arguments)
        return TracedArray(array, tensor, tracer.unbox_int(tracer.query_attribute(memory, "ptr")))

    def allocate_workspace(self, tracer: Tracer, size_bytes: int, device: int) -> int:
        memory = self._allocate_memory(tracer, size_bytes, device)
        return tracer.unbox_int(tracer.query_attribute(memory, "ptr"))

    def _allocate_memory(self, tracer: Tracer, size_bytes: int, device: Device) -> ObjectRef:
        cuda = self._cupy.cuda
        has_one_device = cuda.runtime.getDeviceCount() == 1
        if (
            has_one_device
            or tracer.guard_object(tracer.query_python(cuda.runtime.getDevice)) == device
        ):
            return tracer.call_python(cuda.alloc, size_bytes)
        return tracer.call_python(self._allocate_on_device, size_bytes, device)

    def _allocate_on_device(self, size_bytes: int, device: int) -> object:
        with self._cupy.cuda.Device(device):
            return self._cupy.cuda.alloc(size_bytes)

    def copy_array(self, destination: Array, source: Array | float) -> None:
        with destination.device:
            destination[...] = source

    def sum_axes(self, array: Array, axes: tuple[int, ...]) -> Array:
        with array.device:
            return array.sum(axes, np.float64, keepdims=True)

    def get_current_stream(self, device: int) -> int:
        return self._cupy.cuda.get_current_stream(device).ptr  # type: ignore[no-any-return]

    def query_stream(self, tracer: Tracer, device: int) -> int:
        stream = tracer.query_python(self._cupy.cuda.get_current_stream, device)
        return tracer.unbox_int(tracer.query_attribute(stream, "ptr"))

    def select_device(self, device: Device) -> AbstractContextManager[object]:
        return self._cupy.cuda.Device(device)  # type: ignore[no-any-return]

    def is_capturing(self) -> bool:
        return bool(self._cupy.cuda.get_current_stream().is_capturing())

    def make_range(self, size: int, device: Device) -> Array:
        return self._cupy.arange(size, dtype=np.int64)

    def gather_bits(self, array: Array, indices: Array | None) -> Array | None:
        bits = array.view(f"u{array.itemsize}")
        # Unlike NumPy's, CuPy's `take` reads a non-contiguous array without copying it.
        return bits.copy() if indices is None else bits.take(indices)

    def download_bytes(self, array: Array) -> bytes:
        return array.get().tobytes()  # type: ignore[no-any-return]
