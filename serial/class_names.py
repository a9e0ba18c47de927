"""The serialized names of classes that are not registered, and the lookup of a class by name.

A name is "module:QualifiedName". If that does not identify the class, as for one that a function
or a notebook defines, "#" and a digest of its definition follow. A lookup imports nothing.
"""

import os
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from weakref import WeakKeyDictionary, WeakValueDictionary

from xxhash import xxh3_64_hexdigest

from .errors import FieldTypeError, quote_value
from .wire import Encoder

_MAIN_MODULES = ("__main__", "__mp_main__")  # multiprocessing runs the script as the second
# Other special attributes are generated from the fields, or do not affect computed values.
_DIGESTED_SPECIAL_METHODS = ("__post_init__", "__call__")
_GENERATED_ATTRIBUTES = ("_abc_impl", "_asdict", "_field_defaults", "_make", "_replace")

_name_by_class: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_local_class_by_name: WeakValueDictionary[str, type] = WeakValueDictionary()


def _get_module_name(module_name: str) -> str:
    """Return `module_name`, or for a script, the name under which it would be imported."""
    if module_name not in _MAIN_MODULES:
        return module_name
    namespace = getattr(sys.modules.get(module_name), "__dict__", {})
    if spec := namespace.get("__spec__"):
        return str(spec.name)
    stem, extension = os.path.splitext(os.path.basename(namespace.get("__file__") or "<stdin>"))
    return "__main__" if stem.startswith("<") and not extension else str(stem)


def _format_name(definition: type | FunctionType) -> str:
    return f"{_get_module_name(definition.__module__)}:{definition.__qualname__}"


def get_loaded_attribute(module_name: str, qualified_name: str) -> object:
    """Return an attribute of a module that is already imported, or None.

    It reads `__dict__`, because the `__getattr__` of a module may import.
    """
    value: object = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        value = vars(value).get(name) if isinstance(value, ModuleType | type) else None
    return value


def _is_identified_by_name(definition: type | FunctionType) -> bool:
    return (
        get_loaded_attribute(definition.__module__, definition.__qualname__) is definition
        and _get_module_name(definition.__module__) != "__main__"
    )


def _describe_definition(value: object, enclosing: tuple[object, ...]) -> object:
    """Return a serializable description of a class, or of a part of one, without line numbers."""
    if any(value is outer for outer in enclosing):
        return None
    enclosing = (*enclosing, value)
    parts: list[object]
    if isinstance(value, type | FunctionType) and _is_identified_by_name(value):
        return _format_name(value)
    if isinstance(value, type):
        parts = [value.__qualname__, *value.__bases__, *_iter_own_attributes(value)]
    elif isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items()]
        parts += [cell.cell_contents for cell in value.__closure__ or ()]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, *value.co_consts]
    elif isinstance(value, property):
        parts = [value.fget]
    elif isinstance(value, cached_property):
        parts = [value.func]
    elif isinstance(value, staticmethod | classmethod):
        parts = [value.__func__]
    elif isinstance(value, ModuleType):
        return value.__name__
    elif type(value) is tuple:
        parts = list(value)
    elif value is ... or type(value) in (complex, slice, int):
        return [repr(value)]  # constants of bytecode that may have no encoding
    elif isinstance(value, Enum) and type(value) in enclosing:
        return value._name_
    else:
        return value
    return [_describe_definition(part, enclosing) for part in parts]


def _iter_own_attributes(cls: type) -> Iterator[tuple[str, object]]:
    """Yield the methods and class attributes that the author of `cls` wrote."""
    fields = (*getattr(cls, "__dataclass_fields__", ()), *getattr(cls, "_fields", ()))
    for name, value in sorted(vars(cls).items()):
        is_special = name.startswith("_") and name.endswith("_")
        if is_special and name not in _DIGESTED_SPECIAL_METHODS:
            continue
        is_field_accessor = name in fields and hasattr(value, "__set__")
        is_member = name in getattr(cls, "_member_map_", ())
        if not (is_field_accessor or is_member or name in _GENERATED_ATTRIBUTES):
            yield name, value


def get_class_name(cls: type, encode: Encoder) -> str:
    """Return the serialized name of `cls`. `encode` encodes the values in its definition."""
    name = _name_by_class.get(cls)
    if name is None:
        name = _format_name(cls)
        if not _is_identified_by_name(cls):
            try:
                name += "#" + xxh3_64_hexdigest(encode(_describe_definition(cls, ()))[1])
            except (TypeError, ValueError, RecursionError) as error:
                raise FieldTypeError(
                    f"{cls.__qualname__} is identified by its definition, which has a class "
                    f"attribute or closure value without an encoding ({error.args[0]}); "
                    "define the class at the top level of a module"
                ) from None
        _name_by_class[cls] = name
    if "#" in name:
        _local_class_by_name[name] = cls
    return name


def _iter_loaded_classes() -> Iterator[type]:
    """Yield every class of the process, the later of two sibling classes first."""
    pending: list[type] = [object]
    visited: set[int] = set()
    while pending:
        cls = pending.pop()
        if id(cls) not in visited:
            visited.add(id(cls))
            yield cls
            pending += type.__subclasses__(cls)


def find_class(name: str, encode: Encoder) -> type:
    """Return the loaded class whose `get_class_name` is `name`, or raise `LookupError`."""
    path, has_digest, _ = name.partition("#")
    module_name, _, qualified_name = path.partition(":")
    if not has_digest:
        scripts = [main for main in _MAIN_MODULES if _get_module_name(main) == module_name]
        for candidate_module in (*scripts, module_name):
            cls = get_loaded_attribute(candidate_module, qualified_name)
            if isinstance(cls, type):
                return cls
    elif (cls := _local_class_by_name.get(name)) is not None:
        return cls
    else:
        for cls in _iter_loaded_classes():
            if cls.__qualname__ == qualified_name and _format_name(cls) == path:
                try:
                    if get_class_name(cls, encode) == name:
                        return cls
                except FieldTypeError:
                    continue
    raise make_unknown_class_error(name)


def make_unknown_class_error(name: str) -> LookupError:
    """Return the error for a serialized `name` that no loaded class has."""
    return LookupError(
        f"no class is registered as {quote_value(name)}; import the module that defines it"
    )
