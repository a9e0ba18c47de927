"""Converts between `DataType` and the dtypes of the array libraries."""

from __future__ import annotations

from functools import cache

import numpy as np

from primkey.primitives.keys import DataType

DTYPE_NAMES = {
    DataType.f64: "float64",
    DataType.f32: "float32",
    DataType.f16: "float16",
    DataType.bf16: "bfloat16",
    DataType.s8: "int8",
    DataType.u8: "uint8",
    DataType.s32: "int32",
    DataType.s64: "int64",
    DataType.boolean: "bool",
    DataType.f8_e4m3: "float8_e4m3fn",
    DataType.f8_e5m2: "float8_e5m2",
    DataType.e8m0: "float8_e8m0fnu",
}
_DTYPES_BY_NAME = {
    name: dtype for dtype, long_name in DTYPE_NAMES.items() for name in (long_name, dtype.name)
}


@cache
def to_numpy_dtype(dtype: DataType) -> np.dtype[np.generic]:
    """Return the NumPy dtype for `dtype`, from `ml_dtypes` if NumPy lacks it."""
    name = DTYPE_NAMES[dtype]
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))  # type: ignore[no-any-return]


def to_data_type(dtype: object, subject: str = "dtype") -> DataType:
    """Convert a name, a `DataType` or a library's dtype. An error message begins with `subject`."""
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    if name not in _DTYPES_BY_NAME:
        raise TypeError(f"{subject} must be one of {', '.join(DTYPE_NAMES.values())}; got {name}")
    return _DTYPES_BY_NAME[name]
