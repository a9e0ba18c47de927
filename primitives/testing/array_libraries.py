"""Copies NumPy arrays to NumPy, PyTorch or CuPy and back, bit for bit.

An upload preserves the strides and the misalignment, so that kernels see the same kind of view.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401 - gives NumPy the names of bfloat16 and the fp8 types
import numpy as np

from primkey.primitives.reference.call import Array, DType

type LibraryArray = Any
"""A NumPy, PyTorch or CuPy array. The last two libraries are optional dependencies."""

_ALIGNMENT = 16
# All-ones is NaN in every float type, which exposes a read between the elements of a view.
_POISON_BYTE = 0xFF


class UnrepresentableArrayError(ValueError):
    """An array library does not support the data type or the strides of an array."""


def make_strided_array(
    shape: Sequence[int], dtype: DType, strides: Sequence[int], misalignment: int = 0
) -> Array:
    """Return a view of a new poisoned buffer. `strides` and `misalignment` are in bytes."""
    if 0 in shape:
        return np.empty(shape, dtype)
    extents = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    negative_extent = -sum(extent for extent in extents if extent < 0)
    start = negative_extent + (misalignment - negative_extent) % _ALIGNMENT
    end = start + sum(extent for extent in extents if extent > 0) + dtype.itemsize
    return np.ndarray(shape, dtype, np.full(end, _POISON_BYTE, np.uint8), start, strides)


class NumPyLibrary:
    """Uploads to and downloads from NumPy. This is the base class of the other libraries."""

    name = "numpy"
    device = "cpu"

    def upload_array(self, array: Array) -> LibraryArray:
        """Return a copy of `array` in this library, on its device."""
        copy = make_strided_array(
            array.shape, array.dtype, array.strides, array.ctypes.data % _ALIGNMENT
        )
        copy[...] = array
        if copy.base is None:
            return self._import_view(np.empty(_ALIGNMENT, np.uint8), 0, copy)
        memory = np.asarray(copy.base)
        return self._import_view(memory, copy.ctypes.data - memory.ctypes.data, copy)

    def download_array(self, array: LibraryArray) -> Array:
        """Return a NumPy copy of `array`."""
        return np.array(array)

    def copy_array(self, destination: LibraryArray, source: LibraryArray) -> None:
        """Copy `source` to `destination`, which are both arrays of this library."""
        destination[...] = source

    def synchronize_device(self) -> None:
        """Wait until the device has finished all queued work."""

    def _import_view(self, memory: Array, offset: int, view: Array) -> LibraryArray:
        """Recreate `view`, which starts `offset` bytes into the uint8 array `memory`."""
        return view


class TorchLibrary(NumPyLibrary):
    """PyTorch, on the CPU or a GPU."""

    name = "torch"

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self._torch = importlib.import_module("torch")

    def download_array(self, array: LibraryArray) -> Array:
        bits = array.detach().view(getattr(self._torch, f"int{8 * array.element_size()}"))
        return np.array(bits.cpu().numpy()).view(str(array.dtype).removeprefix("torch."))

    def synchronize_device(self) -> None:
        if self.device != "cpu":
            self._torch.cuda.synchronize(self.device)

    def _import_view(self, memory: Array, offset: int, view: Array) -> LibraryArray:
        if any(
            stride < 0 and size > 1 for size, stride in zip(view.shape, view.strides, strict=True)
        ):
            raise UnrepresentableArrayError("PyTorch has no negative strides")
        strides = [abs(stride) // view.itemsize for stride in view.strides]
        storage = self._torch.from_numpy(memory).to(self.device)
        storage = storage.view(getattr(self._torch, view.dtype.name))
        return storage.as_strided(view.shape, strides, offset // view.itemsize)


class CuPyLibrary(NumPyLibrary):
    """CuPy, on one GPU."""

    name = "cupy"

    def __init__(self, device: str = "cuda") -> None:
        self.device = device
        self._cupy = importlib.import_module("cupy")
        self._cuda_device = self._cupy.cuda.Device(int(device.partition(":")[2] or 0))

    def download_array(self, array: LibraryArray) -> Array:
        with self._cuda_device:
            bits = np.array(array.view(f"i{array.itemsize}").get())
        return bits.view(str(array.dtype))

    def synchronize_device(self) -> None:
        self._cuda_device.synchronize()

    def _import_view(self, memory: Array, offset: int, view: Array) -> LibraryArray:
        with self._cuda_device:
            pointer = self._cupy.asarray(memory).data + offset
            try:
                return self._cupy.ndarray(view.shape, view.dtype, pointer, view.strides)
            except (TypeError, ValueError) as error:
                raise UnrepresentableArrayError(
                    f"CuPy cannot hold this {view.dtype}: {error}"
                ) from error


def get_device_library(device: str) -> NumPyLibrary:
    """Return NumPy for `device` "cpu". For a GPU, prefer a CUDA build of PyTorch to CuPy."""
    if device == "cpu":
        return NumPyLibrary()
    try:
        if importlib.import_module("torch").cuda.is_available():
            return TorchLibrary(device)
    except ImportError:
        pass
    try:
        return CuPyLibrary(device)
    except ImportError:
        raise ImportError(
            f"arrays on {device} need a GPU, and either CuPy or PyTorch built for CUDA"
        ) from None
