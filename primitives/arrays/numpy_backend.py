"""The adapter for NumPy arrays."""

from __future__ import annotations

import ctypes
from math import prod

import numpy as np

from primkey.primitives.keys import TensorDesc
from primkey.primitives.lowering import arg_table
from primkey.primitives.trace.opcodes import WORD_BYTES
from primkey.primitives.trace.tracer import (
    OBJECT_HEADER_BYTES,
    ObjectRef,
    Tracer,
)

from .base import Array, ArrayBackend, ArrayFields, Device, TracedArray, compute_allocation_strides
from .dtypes import to_data_type, to_numpy_dtype

# The offsets of fields in NumPy's public structs `PyArrayObject_fields` and `PyArray_Descr`.
_DATA, _RANK, _DIMS, _STRIDES, _BASE, _DTYPE, _FLAGS = (
    OBJECT_HEADER_BYTES + index * WORD_BYTES for index in range(7)
)
_DTYPE_CODES = OBJECT_HEADER_BYTES + WORD_BYTES
_BYTE_ORDER_MASK, _INT_MASK, _WRITEABLE_FLAG = 0xFF0000, 0xFFFFFFFF, 0x400
_READ_ONLY_REASON = "must be writable, got a read-only array"
# NumPy aligns to 16 bytes only, so vector stores would cross cache lines.
_ALIGNMENT_BYTES = 64
_MIN_ALIGNED_BYTES = 1 << 16


class NumPyBackend(ArrayBackend):
    name = "NumPy"

    def get_device(self, array: Array) -> Device:
        return None

    def describe_array(self, array: Array, arg_name: str) -> TensorDesc:
        dtype = to_data_type(array.dtype, f"the type of {arg_name}")
        if not self.is_directly_addressable(array):
            return arg_table.make_dense_desc(array.shape, dtype)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return TensorDesc(array.shape, dtype, strides)

    def is_directly_addressable(self, array: Array) -> bool:
        return not any(stride % array.itemsize for stride in array.strides)

    def read_array(self, tracer: Tracer, reference: ObjectRef) -> ArrayFields:
        tracer.guard_class(reference)
        array: Array = tracer.get_example(reference)
        # Equal dtypes need not be one object, as after unpickling, but they have one class.
        dtype = tracer.load_word(reference.address, _DTYPE)
        tracer.guard_class(ObjectRef(dtype))
        tracer.guard_word(dtype, _DTYPE_CODES, _BYTE_ORDER_MASK)
        rank = tracer.guard_word(reference.address, _RANK, _INT_MASK)
        dims, strides = (
            tracer.load_words(tracer.load_word(reference.address, offset), rank)
            for offset in (_DIMS, _STRIDES)
        )
        return self._make_fields(array, dims, strides, tracer.load_word(reference.address, _DATA))

    def _make_fields(
        self, array: Array, dims: tuple[int, ...], strides: tuple[int, ...], address: int
    ) -> ArrayFields:
        is_direct = self.is_directly_addressable(array) or not any(
            stride % array.itemsize for stride in strides
        )
        return ArrayFields(dims, strides if is_direct else None, array.itemsize, address)

    def query_read_only_reason(self, tracer: Tracer, reference: ObjectRef) -> str | None:
        is_writable = tracer.guard_word(reference.address, _FLAGS, _WRITEABLE_FLAG)
        return None if is_writable else _READ_ONLY_REASON

    def allocate_array(
        self, tracer: Tracer, tensor: TensorDesc, device: Device, x: TracedArray | None = None
    ) -> TracedArray:
        dtype = to_numpy_dtype(tensor.dtype)
        memory_order = arg_table.get_memory_order(tensor)
        allocate_small: object = np.empty
        arguments: tuple[object, ...] = tensor.dims, dtype
        if tensor.size and memory_order != sorted(memory_order):
            strides = tuple(each * dtype.itemsize for each in compute_allocation_strides(tensor))
            allocate_small, arguments = np.ndarray, (*arguments, None, 0, strides)
        allocate = tracer.select_object(
            tensor.size * dtype.itemsize < _MIN_ALIGNED_BYTES, allocate_small, _allocate_aligned
        )
        array = tracer.call_python(allocate, *arguments)
        return TracedArray(array, tensor, tracer.load_word(array.address, _DATA))

    def copy_array(self, destination: Array, source: Array | float) -> None:
        with np.errstate(all="ignore"):
            destination[...] = source

    def sum_axes(self, array: Array, axes: tuple[int, ...]) -> Array:
        return array.sum(axes, np.float64, keepdims=True)


def _allocate_aligned(
    dims: tuple[int, ...],
    dtype: np.dtype[np.generic],
    _buffer: None = None,
    _offset: int = 0,
    strides: tuple[int, ...] | None = None,
) -> Array:
    """Return an array that starts on a cache line. It takes the arguments of `np.ndarray`."""
    memory = np.empty(prod(dims) * dtype.itemsize + _ALIGNMENT_BYTES, np.uint8)
    # `memory.ctypes.data` gives the same address, but outlasts a small kernel.
    address = ctypes.c_int64.from_address(id(memory) + _DATA).value
    return np.ndarray(dims, dtype, memory, -address % _ALIGNMENT_BYTES, strides)
