"""Gets the specialization of an `njit` function for some argument types through the cache."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from primkey.primitives.cache import default_cache
from primkey.primitives.function_cache.compiler_settings import read_compiler_settings
from primkey.primitives.function_cache.dependencies.walker import DependencyWalker
from primkey.primitives.function_cache.fingerprints import take_fingerprint
from primkey.primitives.function_cache.keys import Description, FunctionKey
from primkey.serial import OrderedMap

from . import loader
from .definition import Definition
from .loader import Specialization
from .payload import NumbaCode, UnstorableCode

OMITTED = "omitted"
_NUMBER_NAMES = frozenset(("bool", "float32", "float64", "complex64", "complex128")) | frozenset(
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
)
_SCALAR_NAMES = {
    bool: "bool",
    float: "float64",
    complex: "complex128",
    str: "unicode_type",
    type(None): "none",
}

type TypeNamer = Callable[[DependencyWalker], Sequence[str]]


def name_value_type(value: Any) -> str | None:
    """Return the name of the numba type of `value`, or None if that takes numba to find.

    The name may depend only on what `dispatch_ir` reads from `value`.
    """
    cls = type(value)
    if cls is int:
        return "int64" if -(2**63) <= value < 2**63 else None
    if cls is tuple:
        names = [name_value_type(item) for item in value]
        return None if None in names else format_tuple_type(names)  # type: ignore[arg-type]
    if cls is np.ndarray or (isinstance(value, np.generic) and cls is value.dtype.type):
        if not value.dtype.isnative or value.dtype.name not in _NUMBER_NAMES:
            return None
        if cls is not np.ndarray:
            return str(value.dtype.name)
        flags = value.flags
        layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"
        return format_array_type(value.dtype.name, value.ndim, layout, flags.writeable)
    return _SCALAR_NAMES.get(cls)


def format_array_type(dtype_name: str, rank: int, layout: str, is_writeable: bool) -> str:
    """Name an array type, such as "float32[2d C]"."""
    return f"{dtype_name}[{rank}d {layout}{'' if is_writeable else ' readonly'}]"


def format_tuple_type(item_names: Sequence[str]) -> str:
    """Name a tuple type."""
    return f"({', '.join(item_names)})"


def get_specialization(
    owner: object,
    definition: Definition,
    name_types: TypeNamer,
    compile_code: Callable[[list[object]], NumbaCode | UnstorableCode],
) -> Specialization | UnstorableCode:
    """Load the function `owner` for the types that `name_types` names.

    On a miss, `compile_code` gets the dispatchers and templates that the function reaches.
    """
    cache = default_cache()
    key, walker = _make_key(owner, definition, name_types)
    if "numba" not in sys.modules and key not in cache:
        __import__("numba")  # its version and settings are then read from memory, not from disk
        key, walker = _make_key(owner, definition, name_types)
    loaded = cache.load(
        key, lambda: compile_code(walker.memoizing_objects), loader.load_specialization
    )
    loader.unpickle_constant.cache_clear()  # a class may have been defined again
    return loaded.value


def _make_key(
    owner: object, definition: Definition, name_types: TypeNamer
) -> tuple[FunctionKey, DependencyWalker]:
    walker = DependencyWalker()
    walker.uses_njit = True
    type_names = name_types(walker)
    fingerprint = take_fingerprint(walker, owner)
    settings = read_compiler_settings(fingerprint)
    arguments = zip(definition.parameters.parameters, map(Description, type_names), strict=True)
    return FunctionKey(fingerprint, OrderedMap(arguments), settings), walker
