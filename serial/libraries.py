"""Conversion between lists of items and the values of pathlib, NumPy and PyTorch.

No library is imported: a value or a name is recognized only if its library is already loaded.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .class_names import get_loaded_attribute
from .errors import FieldTypeError, FieldValueError


class Adapter(NamedTuple):
    """`split(value)` returns the items of a value, and `build(cls, items)` is its inverse."""

    split: Callable[[Any], Sequence[object]]
    build: Callable[[Any, Any], object]


def _split_path(path: object) -> Sequence[object]:
    text = str(path)
    try:
        text.encode()
    except UnicodeEncodeError:  # a file name that is not UTF-8
        return (text.encode(errors="surrogatepass"),)
    return (text,)


def _build_path(cls: Any, items: Any) -> object:
    (text,) = items
    return cls(text.decode(errors="surrogatepass") if type(text) is bytes else text)


def _split_numpy_dtype(dtype: Any) -> Sequence[object]:
    items: tuple[object, ...]
    if dtype.names is not None:
        fields = tuple((name, *dtype.fields[name]) for name in dtype.names)
        items = fields, dtype.itemsize, dtype.isalignedstruct
    elif dtype.subdtype is not None:
        items = dtype.subdtype
    elif dtype.isnative and (dtype.kind in "biufc" or dtype.isbuiltin == 2):
        items = (dtype.name,)  # `str` is "<V1" for several types of ml_dtypes
    else:
        items = ("T" if dtype.kind == "T" else dtype.str,)
    try:
        is_complete = _build_numpy_dtype(sys.modules["numpy"].dtype, items) == dtype
    except TypeError:
        is_complete = False
    if not is_complete or dtype.metadata:
        raise FieldValueError(f"{dtype!r} has metadata or parameters that have no encoding")
    return items


def _build_numpy_dtype(cls: Any, items: Any) -> object:
    if len(items) != 3:
        return cls(items[0] if len(items) == 1 else items)
    fields, item_size, is_aligned = items
    layout = {
        "names": [field[0] for field in fields],
        "formats": [field[1] for field in fields],
        "offsets": [field[2] for field in fields],
        "titles": [field[3] if len(field) > 3 else None for field in fields],
        "itemsize": item_size,
    }
    return cls(layout, align=is_aligned)


def _split_numpy_scalar_type(scalar_type: type) -> Sequence[object]:
    dtype_class = sys.modules["numpy"].dtype
    try:
        dtype = dtype_class(scalar_type)
    except TypeError:
        dtype = None
    if dtype is None or dtype.type is not scalar_type:
        raise FieldTypeError(f"{scalar_type.__name__} is not the scalar type of a NumPy dtype")
    return _split_numpy_dtype(dtype)


def _build_torch_dtype(cls: Any, items: Any) -> object:
    (name,) = items
    dtype = get_loaded_attribute("torch", name)
    if not isinstance(dtype, cls):
        raise LookupError(f"PyTorch has no dtype {name[:100]!r}")
    return dtype


_PATH_CLASS_NAMES = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_NUMPY_DTYPE, _NUMPY_SCALAR_TYPE = "numpy:dtype", "numpy:generic"

ADAPTERS: dict[str, Adapter] = {
    **{f"pathlib:{name}": Adapter(_split_path, _build_path) for name in _PATH_CLASS_NAMES},
    _NUMPY_DTYPE: Adapter(_split_numpy_dtype, _build_numpy_dtype),
    _NUMPY_SCALAR_TYPE: Adapter(
        _split_numpy_scalar_type,
        lambda _, items: sys.modules["numpy"].dtype(*items).type,
    ),
    "torch:dtype": Adapter(lambda dtype: (str(dtype).removeprefix("torch."),), _build_torch_dtype),
    "torch:Size": Adapter(tuple, lambda cls, items: cls(items)),
    "torch:device": Adapter(
        lambda device: (device.type, device.index), lambda cls, items: cls(*items)
    ),
}
"""The adapters by serialized name, which is also the module and the name of their class."""


def get_library_class(name: str) -> type | None:
    """Return the class of the adapter `name`, or None if its library is not imported."""
    cls = get_loaded_attribute(*name.split(":"))
    return cls if isinstance(cls, type) else None


def find_adapter_name(value: object) -> str | None:
    """Return the name of the adapter for `value`, or None."""
    cls = type(value)
    name = f"{cls.__module__.partition('.')[0]}:{cls.__name__}"
    if name in ADAPTERS and name != _NUMPY_SCALAR_TYPE and get_library_class(name) is cls:
        return name
    if issubclass(cls, get_library_class(_NUMPY_DTYPE) or ()):
        return _NUMPY_DTYPE
    if isinstance(value, type) and issubclass(value, get_library_class(_NUMPY_SCALAR_TYPE) or ()):
        return _NUMPY_SCALAR_TYPE
    return None
