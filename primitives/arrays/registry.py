"""Finds the `ArrayBackend` of an array by its type."""

from __future__ import annotations

import sys

import numpy as np

from .base import Array, ArrayBackend
from .numpy_backend import NumPyBackend

NUMPY_BACKEND = NumPyBackend()
BACKENDS_BY_TYPE: dict[type, ArrayBackend] = {np.ndarray: NUMPY_BACKEND}


def get_array_backend(array: Array, arg_name: str) -> ArrayBackend:
    """Return the backend of `array`, or raise a `TypeError` that names `arg_name`."""
    array_type = type(array)
    if array_type not in BACKENDS_BY_TYPE:
        if (backend := _find_backend(array_type)) is None:
            raise TypeError(
                f"{arg_name} must be a NumPy array, a PyTorch tensor or a CuPy array, got "
                f"{array_type.__module__}.{array_type.__qualname__}; "
                f"{_format_conversion_hint(array, arg_name)}"
            )
        BACKENDS_BY_TYPE[array_type] = backend
    return BACKENDS_BY_TYPE[array_type]


def _find_backend(array_type: type) -> ArrayBackend | None:
    """Search only the libraries that the program has imported. Subclasses share one backend."""
    torch, cupy, masked = map(sys.modules.get, ("torch", "cupy", "numpy.ma"))
    if issubclass(array_type, np.ndarray):
        return None if masked and issubclass(array_type, masked.MaskedArray) else NUMPY_BACKEND
    if cupy and issubclass(array_type, cupy.ndarray):
        from .cupy_backend import CuPyBackend

        return BACKENDS_BY_TYPE.setdefault(cupy.ndarray, CuPyBackend(cupy))
    if torch and issubclass(array_type, torch.Tensor):
        from .torch_backend import TorchBackend, has_own_memory

        if has_own_memory(array_type):
            return BACKENDS_BY_TYPE.setdefault(torch.Tensor, TorchBackend())
    return None


def _format_conversion_hint(value: object, arg_name: str) -> str:
    if hasattr(value, "__torch_dispatch__"):
        return "it defines __torch_dispatch__, so pass the plain tensor that holds its values"
    if hasattr(value, "__dlpack__"):
        return "convert it with from_dlpack of one of these"
    if arg_name == "weight" and isinstance(value, tuple) and {*map(type, value)} == {int}:
        return "these functions take axis=, and no normalized shape"
    return "convert it with numpy.asarray, or another library's array with from_dlpack"
