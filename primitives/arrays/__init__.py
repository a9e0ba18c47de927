"""NumPy, PyTorch and CuPy arrays behind one interface, with one module for each library.

PyTorch and CuPy are used only if the program has already imported them.
"""

from .base import Array, ArrayBackend, ArrayFields, Device, TracedArray, format_device
from .dtypes import DTYPE_NAMES, to_data_type, to_numpy_dtype
from .registry import NUMPY_BACKEND, get_array_backend

__all__ = [
    "DTYPE_NAMES",
    "NUMPY_BACKEND",
    "Array",
    "ArrayBackend",
    "ArrayFields",
    "Device",
    "TracedArray",
    "format_device",
    "get_array_backend",
    "to_data_type",
    "to_numpy_dtype",
]
