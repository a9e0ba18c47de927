"""Reads the objects and registries of numba and numba-cuda-mlir, without importing either."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

from .libraries import decorator_users, find_library, find_named_library
from .values import OpaqueValueError, read_cell

# The module and the name of each registry that the extension decorators append to.
_REGISTRIES = (
    ("numba.core.typing.templates", "builtin_registry"),
    ("numba.core.imputils", "builtin_registry"),
    ("numba_cuda_mlir.extending", "typing_registry"),
    ("numba_cuda_mlir.extending", "lowering_registry"),
)
_REGISTRY_LISTS = (
    "functions",
    "attributes",
    "globals",
    "getattrs",
    "setattrs",
    "casts",
    "constants",
)
TEMPLATE_CACHES = ("_impl_cache", "_compiled_overloads", "_inline_overloads")
_TEMPLATE_OPTIONS = ("_attr", "_inline", "_jit_options", "cases", "metadata", "prefer_literal")
# A type's number depends on the order of creation, and the others are caches.
_TRANSIENT_TYPE_ATTRIBUTES = ("_code", "_depth", "_impl_keys", "_literal_type_cache")


class Extension(NamedTuple):
    """A user's overload or lowering of `key`, which is a function, an operator or a type."""

    key: object
    attribute: str | None  # if it implements a method or an attribute
    definition: tuple[object, ...]
    template: type | None


def is_instance(value: object, class_name: str) -> bool:
    """Return whether `value` is an instance of a class `class_name` of either compiler."""
    return any(
        base.__name__ == class_name and base.__module__.startswith("numba")
        for base in type(value).__mro__
    )


def list_compiler_fields(value: Any) -> dict[str, object] | None:
    """Return what defines `value` if it is a dispatcher, intrinsic, ufunc or type, else None."""
    if not any(base.__module__.startswith("numba") for base in type(value).__mro__):
        return None
    if is_instance(value, "_DispatcherBase"):
        return {
            "py_func": value.py_func,
            "options": dict(sorted(value.targetoptions.items())),
            "locals": dict(value.locals),
            "signatures": None if value._can_compile else value.nopython_signatures,
            "pipeline_class": value._compiler.pipeline_class.__qualname__
            if find_named_library(value._compiler.pipeline_class.__module__)
            else value._compiler.pipeline_class,
        }
    if is_instance(value, "_Intrinsic"):
        return {"definition": value._defn, "options": (value._prefer_literal, value._ctor_kwargs)}
    if is_instance(value, "DUFunc"):
        return {
            "py_func": value._dispatcher.py_func,
            "options": (value._dispatcher.targetoptions, value.identity),
            "signatures": value.types if value._frozen else None,
        }
    if is_instance(value, "Signature"):
        return {"arguments": value.args, "result": value.return_type}
    if any(is_instance(value, name) for name in ("ClassType", "CFunc", "GUFunc", "StencilFunc")):
        raise OpaqueValueError("holds code that numba compiled, or began to compile, earlier")
    if is_instance(value, "WeakType"):  # its name has an address
        return {"object": value._get_object()}
    if is_instance(value, "Type"):
        return {
            name: part
            for name, part in sorted(vars(value).items())
            if name not in _TRANSIENT_TYPE_ATTRIBUTES
            and not isinstance(getattr(type(value), name, None), cached_property)
        }
    return None


def list_type_hooks(cls: type) -> list[object]:
    """Return the data model and the boxing functions that are registered for the type `cls`."""
    hooks = []
    if models := sys.modules.get("numba.core.datamodel"):
        hooks.append(models.default_manager._handlers.get(cls))
    if api := sys.modules.get("numba.core.pythonapi"):
        hooks += (each.functions.get(cls) for each in (api._boxers, api._unboxers, api._reflectors))
    return [hook for hook in hooks if hook is not None]


def is_user_definition(value: object) -> bool:
    """Return whether `value` is a function, intrinsic or class that no library defines."""
    value = vars(value).get("_defn") if is_instance(value, "_Intrinsic") else value
    if isinstance(value, FunctionType):
        return find_library(value.__globals__) is None
    return isinstance(value, type) and find_named_library(value.__module__) is None


# By the `id` of a registry's list, which only grows, and the count of `decorator_users`: the list's
# scanned length, and the result.
_scans: dict[tuple[int, int], tuple[int, list[Extension]]] = {}


def list_user_extensions() -> Iterator[Extension]:
    """Yield the extensions that users' code has registered. No global variable leads to them."""
    for module_name, registry_name in _REGISTRIES:
        registry = getattr(sys.modules.get(module_name), registry_name, None)
        for list_name in _REGISTRY_LISTS:
            if items := getattr(registry, list_name, None):
                scan_key = id(items), len(decorator_users)
                scanned_count, extensions = _scans.get(scan_key, (0, []))
                if new_items := items[scanned_count:]:
                    extensions = [*extensions, *_select_user_extensions(list_name, new_items)]
                    _scans[scan_key] = scanned_count + len(new_items), extensions
                yield from extensions


def _select_user_extensions(list_name: str, items: list[Any]) -> Iterator[Extension]:
    for item in items:
        if list_name == "globals":  # a value and its type
            candidates = [_read_template(each) for each in getattr(item[1], "templates", ())]
        elif isinstance(item, type):
            candidates = [_read_template(item)]
        else:  # a lowering: its function first, and its argument types last
            attribute = item[1] if list_name in ("getattrs", "setattrs") else None
            key = item[1] if list_name == "functions" else None
            candidates = [Extension(key, attribute, (item[0], item[-1]), None)]
        for extension in candidates:
            if is_user_definition(extension.key) or any(
                map(_wraps_user_code, extension.definition)
            ):
                yield extension


def _read_template(template: type) -> Extension:
    attributes: dict[str, Any] = {
        name: value.__func__ if isinstance(value, staticmethod) else value
        for name, value in vars(template).items()
    }
    definition = tuple(
        value
        for name, value in attributes.items()
        if name in _TEMPLATE_OPTIONS or (isinstance(value, FunctionType) and name != "key")
    )
    return Extension(attributes.get("key"), attributes.get("_attr"), definition, template)


def _wraps_user_code(value: object, depth: int = 2) -> bool:
    """Return whether `value` is a user's function, or a decorator's closure around one."""
    if not isinstance(value, FunctionType):
        return False
    return is_user_definition(value) or (
        depth > 0
        and any(_wraps_user_code(read_cell(cell), depth - 1) for cell in value.__closure__ or ())
    )
