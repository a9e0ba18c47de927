"""The interface that primkey needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from primkey.primitives.keys import DataType, TensorDesc
from primkey.primitives.lowering import arg_table
from primkey.primitives.trace.tracer import ObjectRef, Tracer

type Array = Any  # a NumPy array, a PyTorch tensor or a CuPy array
type Device = int | None  # the index of a CUDA device, or None for the CPU


class StorageFields(NamedTuple):
    """The storage of a PyTorch tensor: the tensor's offset in it, in elements, and its size."""

    offset: int
    size_bytes: int


class ArrayFields(NamedTuple):
    """The symbolic fields of an array, as the library holds them.

    `strides` count `stride_unit`s per element. They are None if no kernel can address the array.
    """

    dims: tuple[int, ...]
    strides: tuple[int, ...] | None
    stride_unit: int
    address: int
    storage: StorageFields | None = None


class TracedArray(NamedTuple):
    """An array of the call being traced. `library_strides` are those of `ArrayFields`."""

    reference: ObjectRef
    desc: TensorDesc
    address: int
    library_strides: tuple[int, ...] | None = None


class ArrayBackend(ABC):
    """An adapter for one array library. The methods that take a `Tracer` record into it."""

    name: str
    # Whether autograd does not save `skip` for norm(x) + skip, nor for the ReLU of that.
    omits_saved_skip = False

    # Each of these hooks is None if the library does not need it.
    mark_written: Callable[[Sequence[Array]], None] | None = None
    # Returns each array's version counter, which each write increments, or None if it has none.
    get_versions: Callable[[Sequence[Array]], list[int | None]] | None = None

    @abstractmethod
    def get_device(self, array: Array) -> Device: ...

    @abstractmethod
    def describe_array(self, array: Array, arg_name: str) -> TensorDesc: ...

    @abstractmethod
    def is_directly_addressable(self, array: Array) -> bool:
        """Return whether a kernel can read `array` from its address and strides, with no copy."""

    @abstractmethod
    def read_array(self, tracer: Tracer, reference: ObjectRef) -> ArrayFields:
        """Guard an array's class, dtype, device, rank and addressability, and return the rest."""

    @abstractmethod
    def allocate_array(
        self, tracer: Tracer, tensor: TensorDesc, device: Device, x: TracedArray | None = None
    ) -> TracedArray:
        """Record the allocation of the dense array `tensor`. It is a result, if `x` is given."""

    def advise_huge_pages(self, tracer: Tracer, array: TracedArray, device: Device) -> None:  # noqa: B027
        """Record the request for huge pages that `allocate_array` makes, for another `array`."""

    def query_read_only_reason(self, tracer: Tracer, reference: ObjectRef) -> str | None:
        """Return why the array must not be written, or None."""
        return None

    def guard_interception(self, tracer: Tracer, references: Sequence[ObjectRef]) -> None:  # noqa: B027
        """Raise if a launch would be missing from a trace or a forward-mode gradient."""

    def query_needs_autograd(self, tracer: Tracer, references: Sequence[ObjectRef]) -> bool:
        """Return whether autograd must record a call on these arrays."""
        return False

    @abstractmethod
    def copy_array(self, destination: Array, source: Array | float) -> None:
        """Assign `source` to `destination`, with broadcasting and dtype conversion."""

    @abstractmethod
    def sum_axes(self, array: Array, axes: tuple[int, ...]) -> Array:
        """Return the sum of `array` over `axes`, which remain with size 1."""

    def query_thread_count(self, tracer: Tracer) -> int:
        """Return the size of the library's CPU thread pool, or 0 if it has none."""
        return 0

    # Only the libraries that support GPUs implement the remaining methods.

    def get_current_stream(self, device: int) -> int:
        """Return the handle of the current CUDA stream of `device`."""
        raise NotImplementedError

    def query_stream(self, tracer: Tracer, device: int) -> int:
        """Return `get_current_stream(device)`."""
        return tracer.unbox_int(tracer.query_python(self.get_current_stream, device))

    def allocate_workspace(self, tracer: Tracer, size_bytes: int, device: int) -> int:
        """Record the allocation of `size_bytes` in stream order, and return their address."""
        tensor = arg_table.make_dense_desc((size_bytes,), DataType.u8)
        return self.allocate_array(tracer, tensor, device).address

    def select_device(self, device: Device) -> AbstractContextManager[object]:
        """Return a context manager that makes `device` the current device."""
        raise NotImplementedError

    def is_capturing(self) -> bool:
        """Return whether the current stream is capturing a CUDA graph."""
        raise NotImplementedError

    def make_range(self, size: int, device: Device) -> Array:
        """Return the int64 array [0, `size`), computed on `device`, which is current."""
        raise NotImplementedError

    def gather_bits(self, array: Array, indices: Array | None) -> Array | None:
        """Copy the elements at the row-major `indices`, or all, into a new integer array.

        It does not synchronize. It returns None if `array` exceeds its storage.
        """
        raise NotImplementedError

    def download_bytes(self, array: Array) -> bytes:
        """Return the contents of a result of `gather_bits`. It synchronizes the current stream."""
        raise NotImplementedError


def format_device(device: Device) -> str:
    """Return "cpu" or "cuda:N"."""
    return "cpu" if device is None else f"cuda:{device}"


def compute_allocation_strides(tensor: TensorDesc) -> tuple[int, ...]:
    """Return the strides of the dense `tensor`, with nonzero ones for axes of size 1."""
    return arg_table.compute_strides(tensor.dims, arg_table.get_memory_order(tensor))
