"""Describes data as text that is equal in two processes only if the data is."""

from __future__ import annotations

import copyreg
import ctypes
import enum
import functools
import struct
import sys
import threading
import weakref
from collections.abc import Iterable
from types import CellType, CodeType, MappingProxyType, MethodType, ModuleType
from typing import Any, Protocol

import xxhash

from primkey import serial

from .bytecode import summarize_code

SCALAR_TYPES = frozenset(
    (type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented))
)
_MAX_DESCRIPTION_CHARS = 100
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
# Python derives these from the rest of a class, or fills them in when they are first used.
_DERIVED_CLASS_ATTRIBUTES = {
    "__annotate__",
    "__annotate_func__",
    "__annotations__",
    "__annotations_cache__",
    "__classdictcell__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__module__",
    "__slotnames__",
    "__static_attributes__",
    "__weakref__",
    "_abc_impl",
    "_hashable_values_",
    "_inverted_",
    "_member_map_",
    "_unhashable_values_",
    "_unhashable_values_map_",
    "_value2member_map_",
}


class OpaqueValueError(Exception):
    """A value has state that cannot be read. The message completes "its value ..."."""


class Describer(Protocol):
    """Describes the parts of a value. `path` says how the function reaches each of them."""

    def describe_value(self, value: object, path: str) -> str: ...


def shorten_text(text: str) -> str:
    """Return `text`, or its start and its digest if it is long."""
    if len(text) <= _MAX_DESCRIPTION_CHARS:
        return text
    return f"{text[:60]}... {xxhash.xxh3_128_hexdigest(text.encode(errors='surrogatepass'))}"


def describe_scalar(value: object) -> str:
    """Describe an instance of one of `SCALAR_TYPES`."""
    if isinstance(value, str | bytes):
        import hashlib

        # It may be a secret, and keys are printed and exported.
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        return f"{type(value).__name__} {hashlib.sha256(data).hexdigest()[:32]}"
    if isinstance(value, float) and value != value:
        return f"nan {struct.pack('>d', value).hex()}"
    is_huge = isinstance(value, int) and value.bit_length() > 256
    return shorten_text(f"{value:#x}" if is_huge else ascii(value))


def describe_fields(
    describer: Describer, name: str, fields: Iterable[tuple[str, object]], path: str
) -> str:
    """Describe an object of the kind `name` by its `fields`."""
    texts = (f"{key}={describer.describe_value(part, f'{path}.{key}')}" for key, part in fields)
    return f"{name}({', '.join(texts)})"


def describe_known_type(describer: Describer, value: Any, path: str) -> str | None:
    """Describe a container, an array, or a wrapper from the standard library. Else return None."""
    cls = type(value)

    def describe_items(items: Iterable[object]) -> list[str]:
        return [describer.describe_value(item, f"{path}[{i}]") for i, item in enumerate(items)]

    def describe_attributes(*names: str) -> str:
        fields = ((name, getattr(value, name)) for name in names)
        return describe_fields(describer, cls.__name__, fields, path)

    if cls is tuple or cls is list:
        return ("({})" if cls is tuple else "[{}]").format(", ".join(describe_items(value)))
    if cls is set or cls is frozenset:
        return f"{cls.__name__}({', '.join(sorted(describe_items(value)))})"
    if cls is dict or cls is MappingProxyType:
        entries = dict(value)
        texts = (
            f"{key_text}: {describer.describe_value(item, f'{path}[{_format_key(key)}]')}"
            for key_text, (key, item) in zip(describe_items(entries), entries.items(), strict=True)
        )
        return f"{{{', '.join(texts)}}}"
    if cls is MethodType:
        return describe_attributes("__func__", "__self__")
    if cls is staticmethod or cls is classmethod:
        return describe_attributes("__func__")
    if isinstance(value, property | enum.property):
        return describe_attributes("__class__", "fget", "fset", "fdel")
    if cls is functools.cached_property:
        return describe_attributes("func")
    if cls is functools.singledispatchmethod:
        return describe_attributes("dispatcher")
    if cls is CellType:
        return describer.describe_value(read_cell(value), path)
    if cls is weakref.ref:
        return describer.describe_value(value(), path)
    if cls is CodeType:
        return f"code {summarize_code(value).digest}"
    if cls is memoryview:
        return describe_attributes("format", "shape") + describe_scalar(value.tobytes())
    if isinstance(value, _LOCK_TYPES):
        return "lock"
    if isinstance(value, ctypes.CDLL | ctypes._CFuncPtr):  # type: ignore[attr-defined]
        raise OpaqueValueError("refers to native code, which has no version")
    if cls.__module__ in ("typing", "annotationlib"):
        names = ("__origin__", "__args__", "__value__", "__supertype__")
        return repr(value) + describe_attributes(*(n for n in names if hasattr(value, n)))
    return _describe_array(describer, value, path)


def _format_key(key: object) -> str:
    return repr(key) if type(key) is str else "..."


def _describe_array(describer: Describer, value: Any, path: str) -> str | None:
    if numpy := sys.modules.get("numpy"):
        if isinstance(value, numpy.dtype):
            return repr(value)
        if isinstance(value, numpy.number | numpy.bool_) and value.dtype.kind in "biufc":
            return f"{value.dtype}({value})"
        if type(value) is numpy.ndarray:
            if value.dtype.hasobject:
                contents = describer.describe_value(value.tolist(), path)
            else:
                flat = numpy.ascontiguousarray(value).reshape(-1)
                contents = xxhash.xxh3_128_hexdigest(flat.view("u1") if flat.nbytes else b"")
            return f"array({value.dtype}, {value.shape}, strides={value.strides}) {contents}"
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "Tensor") and issubclass(type(value), torch.Tensor):
        flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        contents = xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy())
        layout = f"{value.dtype}, {tuple(value.shape)}, strides={value.stride()}, {value.device}"
        return f"{describer.describe_value(type(value), path)}({layout}) {contents}"
    return None


def describe_instance(describer: Describer, value: Any, path: str, is_user_class: bool) -> str:
    """Describe `value` by its class and its state, which `pickle` would store."""
    cls = type(value)
    class_name = describer.describe_value(cls, f"{path}.__class__").removeprefix("class ")
    if serial.is_record(cls):
        fields = ((field.name, getattr(value, field.name)) for field in serial.fields(cls))
        return describe_fields(describer, class_name, fields, path)
    if isinstance(value, enum.Enum):
        attributes = {"name": value._name_, "value": value._value_} | {
            name: part for name, part in vars(value).items() if not name.endswith("_")
        }
        return describe_fields(describer, class_name, attributes.items(), path)
    reduction: Any = reduce_value(value)
    if isinstance(reduction, str):  # the name of a global
        reduction = (cls, (reduction,))
    parts: list[Any] = list(reduction) + [None] * 3
    constructor, arguments, state, items, entries = parts[:5]
    if constructor is vars(copyreg)["__newobj__"]:
        constructor, arguments = None, arguments[1:]
    attributes = {"<constructor>": constructor, "<arguments>": arguments or None}
    attributes |= {"<items>": items and list(items), "<entries>": entries and list(entries)}
    attributes = {name: part for name, part in attributes.items() if part is not None}
    # The state may leave out attributes that the user's methods read.
    for part in (state, object.__getstate__(value) if is_user_class else None):
        if type(part) is dict and all(type(name) is str for name in part):
            attributes |= part
        elif part is not None:
            attributes["<state>"] = attributes.get("<state>"), part
    return describe_fields(describer, class_name, attributes.items(), path)


def reduce_value(value: object) -> Any:
    """Return what `pickle` would store for `value`."""
    reducer: Any = copyreg.dispatch_table.get(type(value))
    try:
        return reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as error:
        raise OpaqueValueError(f"has state that cannot be read ({error})") from None


def list_class_attributes(cls: type) -> dict[str, object]:
    """Return what defines `cls`: its bases, its fields' types and defaults, and its attributes."""
    attributes = {
        name: value for name, value in vars(cls).items() if name not in _DERIVED_CLASS_ATTRIBUTES
    }
    if serial.is_record(cls):  # primkey generates and replaces the special methods of a record
        attributes = {
            name: value
            for name, value in attributes.items()
            if name != "__init__" and not _is_generated_by_primkey(value)
        }
        attributes["<fields>"] = [
            (field.name, field.type, field.required or (field.default,))
            for field in serial.fields(cls)
        ]
    if dataclass_fields := vars(cls).get("__dataclass_fields__"):
        attributes["<fields>"] = [
            (name, field.type, field.metadata) for name, field in dataclass_fields.items()
        ]
    return attributes


def _is_generated_by_primkey(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("primkey.serial")


def read_cell(cell: CellType) -> object:
    """Return the value of a closure variable, or `UNDEFINED`."""
    try:
        return cell.cell_contents
    except ValueError:
        return UNDEFINED


def read_global(module: ModuleType | dict[str, Any], name: str) -> object:
    """Return the global `name` of `module`, or `UNDEFINED`. This resolves a lazy import."""
    namespace = module if isinstance(module, dict) else vars(module)
    value = namespace.get(name, UNDEFINED)
    if type(value).__name__ == "lazy_import":  # Python 3.15
        return value.resolve()
    return value


UNDEFINED = object()
"""Stands for a variable that has no value."""
