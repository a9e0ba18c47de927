"""Walks from a function to every function, class, variable and library that it can reach."""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from primkey.primitives.cache.errors import FingerprintError
from primkey.primitives.function_cache.keys import Fingerprint

from . import libraries, numba_objects, values
from .bytecode import CodeSummary, Import, Reference, summarize_code
from .libraries import Library
from .numba_objects import is_user_definition
from .values import SCALAR_TYPES, UNDEFINED, OpaqueValueError

# A wrapper of primkey's has this attribute: its function, and the options that affect the result.
WRAPPED_ATTRIBUTE = "_fingerprint_parts"
# A function that imports one of these may reach `os.environ` or a dynamic import through it.
_FOLLOWED_STDLIB_MODULES = ("builtins", "importlib", "os", "sys")
_IMPLICIT_CALLEE_MODULES = ("_operator", "builtins")
_IMMUTABLE_TYPE_FLAG = 1 << 8


class DependencyWalker:
    """Collects the definitions and libraries of one fingerprint.

    Every `path` argument says how the function reaches a value, for error messages.
    """

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}
        self.libraries: dict[str, str] = dict([libraries.PYTHON])
        self.memoizing_objects: list[object] = []  # dispatchers, templates and `functools.cache`s
        self.deferred_imports: list[str] = []  # of libraries, inside functions
        self.absent_modules: list[str] = []
        self.uses_njit = False
        self._function_name = ""
        self._descriptions: dict[int, str] = {}  # by the `id` of each object in `_reached`
        self._reached: dict[int, object] = {}
        self._namespace_names: dict[int, str] = {}
        self._name_counts: dict[str, int] = {}
        self._pending: deque[Callable[[], None]] = deque()
        self._strings: set[str] = set()  # every string and attribute name in reach
        self._reads_environment = False

    def add_function(self, function: object) -> None:
        """Add all that `function`, or a value described before this call, can reach."""
        name = self._function_name = get_function_name(function)
        try:
            self.definitions["<function>"] = self.describe_value(function, name)
            self._visit_pending()
            while self._add_extensions():
                self._visit_pending()
        except RecursionError:
            raise FingerprintError(f"{name} reaches a value that is nested too deeply") from None
        if self._reads_environment:
            for variable in self._strings.intersection(os.environ):
                self.definitions[f"os.environ[{variable}]"] = values.describe_scalar(
                    os.environ[variable]
                )
        if "__doc__" in self._strings:
            documented = (each for each in self._reached.values() if id(each) in self._descriptions)
            docstrings = [each.__doc__ for each in documented if is_user_definition(each)]
            self._define_name("<docstrings>", docstrings, name)

    def build_fingerprint(self) -> Fingerprint:
        """Return the fingerprint of the function that `add_function` added."""
        return Fingerprint(self._function_name, self.definitions, self.libraries)

    def describe_value(self, value: object, path: str) -> str:
        """Return text that identifies `value`. Functions and classes are defined under a name."""
        if type(value) in SCALAR_TYPES:
            if type(value) is str:
                self._strings.add(value)
            return values.describe_scalar(value)
        if (text := self._descriptions.get(id(value))) is None:
            self._reached[id(value)] = value
            self._descriptions[id(value)] = f"<cycle to object {len(self._descriptions)}>"
            try:
                text = values.shorten_text(self._describe_object(value, path))
            except (FingerprintError, RecursionError):
                raise
            except Exception as error:
                if (text := self._describe_library_global(value, type(value))) is None:
                    raise _make_fingerprint_error(value, path, error) from None
            self._descriptions[id(value)] = text
        return text

    def _visit_pending(self) -> None:
        while self._pending:
            self._pending.popleft()()

    def _allocate_name(self, name: str) -> str:
        """Return `name`, with a number if another object has it, as a factory's closures do."""
        count = self._name_counts[name] = self._name_counts.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"

    def _name_namespace(self, namespace: dict[str, Any]) -> str:
        if id(namespace) not in self._namespace_names:
            name = self._allocate_name(_normalize_module_name(namespace.get("__name__")))
            self._namespace_names[id(namespace)] = name
            self._reached[id(namespace)] = namespace
            if digest := libraries.hash_extension_file(namespace):
                self.definitions[name] = f"extension module {digest}"
        return self._namespace_names[id(namespace)]

    def add_library(self, library: Library | None) -> bool:
        """Record `library` as a dependency. Return False if it is None."""
        if library is None:
            return False
        self.libraries[library.name] = library.version
        return True

    def _describe_object(self, value: Any, path: str) -> str:
        if value is UNDEFINED:
            return "undefined"
        if value is os.environ or value is os.getenv:
            self._reads_environment = True
            return "environment"
        if _is_dynamic_importer(value):
            raise FingerprintError(
                f"cannot fingerprint {path}: it looks up a module by a computed name; "
                "use an import statement, or pass the module as an argument"
            )
        if isinstance(value, ModuleType):
            return self._describe_module(value, path)
        if name := self._find_library_name(value):
            return name
        # `random.random` is a method of a generator whose state differs in each process.
        is_method = isinstance(value, MethodType | BuiltinFunctionType)
        if is_method and (name := self._describe_library_global(value, type(value.__self__))):
            return name
        if parts := _get_wrapped_parts(value):
            if "py_func" in parts:
                self.memoizing_objects.append(value)
                self.uses_njit = True
            name = "njit" if "py_func" in parts else "cached"
            return values.describe_fields(self, name, parts.items(), path)
        if isinstance(value, FunctionType):
            return self._describe_function(value, path)
        if isinstance(value, type):
            return self._describe_class(value, path)
        if type(value) is object:  # a sentinel, which only its identity distinguishes
            return self._allocate_name("object")
        if (fields := numba_objects.list_compiler_fields(value)) is not None:
            if "py_func" in fields:
                self.memoizing_objects.append(value)
            class_name = self.describe_value(type(value), path).rpartition(".")[2]
            return values.describe_fields(self, class_name, fields.items(), path)
        if isinstance(value, functools._lru_cache_wrapper):
            self.memoizing_objects.append(value)
            return f"cache({self.describe_value(value.__wrapped__, path)})"
        if (text := values.describe_known_type(self, value, path)) is not None:
            return text
        if callable(value) and (module := _find_extension_module(value)):
            return f"{self._name_namespace(vars(module))}.{value.__qualname__}"
        is_user_class = libraries.find_named_library(type(value).__module__) is None
        return values.describe_instance(self, value, path, is_user_class)

    def _find_library_name(self, value: Any) -> str | None:
        """Return the qualified name of `value` if a library defines it under that name."""
        if not callable(value) or type(value).__module__ == "typing":
            return None
        module_name, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if not (isinstance(name, str) and (library := libraries.find_named_library(module_name))):
            return None
        if isinstance(value, FunctionType) and libraries.find_library(value.__globals__) is None:
            return None  # a user's wrapper has taken the name of a library's function
        owner: object = sys.modules[str(module_name)]
        for part in name.split("."):
            owner = getattr(owner, "__dict__", {}).get(part)
        is_native = isinstance(value, type) and value.__flags__ & _IMMUTABLE_TYPE_FLAG
        if isinstance(value, BuiltinFunctionType):
            is_native = isinstance(value.__self__, ModuleType | None)
        if owner is not value and not is_native:
            return None
        self.add_library(library)
        return f"{module_name}.{name}"

    def _describe_library_global(self, value: object, cls: type) -> str | None:
        """Return the name of `value` if it is a global of `sys` or of the library of `cls`."""
        module_names = ("sys", cls.__module__, cls.__module__.partition(".")[0])
        for module_name in module_names:
            if library := libraries.find_named_library(module_name):
                for name, candidate in list(vars(sys.modules[module_name]).items()):
                    if candidate is value:
                        self.add_library(library)
                        return f"{module_name}.{name.strip('_')}"
        return None

    def _describe_module(self, module: ModuleType, path: str) -> str:
        """Describe a module that is used as a value, so that any of its globals may be read."""
        if self.add_library(libraries.find_library(vars(module))):
            return f"module {module.__name__}"
        name = self._name_namespace(vars(module))
        self._pending.append(partial(self._add_namespace, vars(module), path))
        return f"module {name}"

    def _add_namespace(self, namespace: dict[str, Any], path: str) -> None:
        prefix = self._name_namespace(namespace)
        for name in list(namespace):
            if not name.startswith(("__", "@")) or name == "__getattr__":
                self._define_name(f"{prefix}.{name}", values.read_global(namespace, name), path)

    def _define_name(self, name: str, value: object, path: str) -> None:
        """Record that the variable or attribute `name` has `value`."""
        text = self.describe_value(value, f"{path} -> {name}")
        if text.partition(" ")[2] != name:  # a function or class under its own name says nothing
            self.definitions[name] = text

    def _describe_function(self, function: FunctionType, path: str) -> str:
        code, namespace = function.__code__, function.__globals__
        if self.add_library(libraries.find_library(namespace)):
            # A library's decorator made it, and its closure may hold the user's function.
            fields: dict[str, object] = {"registry": vars(function).get("registry")}
            if namespace["__name__"] != "functools" or fields["registry"] is None:
                fields = {
                    "closure": function.__closure__,
                    "defaults": (function.__defaults__, function.__kwdefaults__),
                }
            name = f"{namespace['__name__']}.{code.co_qualname}"
            return values.describe_fields(self, name, fields.items(), path)
        name = self._allocate_name(f"{self._name_namespace(namespace)}.{code.co_qualname}")
        self._pending.append(partial(self._add_function, function, name, path))
        return f"function {name}"

    def _add_function(self, function: FunctionType, name: str, path: str) -> None:
        code, namespace = function.__code__, function.__globals__
        summary = summarize_code(code)
        self.definitions[f"{name}.<code>"] = summary.digest
        self._strings |= summary.strings
        positional_names = code.co_varnames[: code.co_argcount]
        defaults = zip(positional_names[::-1], (function.__defaults__ or ())[::-1], strict=False)
        for parameter, default in (*defaults, *(function.__kwdefaults__ or {}).items()):
            self._define_name(f"{name}.<default>.{parameter}", default, path)
        for attribute, value in list(vars(function).items()):
            self._define_name(f"{name}.{attribute}", value, path)
        if annotations := _read_annotations(function):
            self._define_name(f"{name}.<annotations>", annotations, path)
        if function.__name__ != code.co_name:
            self._define_name(f"{name}.__name__", function.__name__, path)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            for reference in _select_references(summary, variable):
                self._add_reference(
                    f"{name}.<closure>.{variable}", values.read_cell(cell), reference, path
                )
        for reference in summary.global_references:
            self._add_global(namespace, reference, path)
        for statement in summary.imports:
            self._add_import(statement, namespace, summary, f"{name}.<import>", path)

    def _add_global(self, namespace: dict[str, Any], reference: Reference, path: str) -> None:
        name = reference.name
        if (value := values.read_global(namespace, name)) is UNDEFINED:
            value = vars(builtins).get(name, UNDEFINED)
            if name == "globals" or (name in ("eval", "exec") and reference.argument_count < 2):
                self._add_namespace(namespace, path)
            if name != "__import__" and getattr(value, "__module__", None) == "builtins":
                return
        self._add_reference(f"{self._name_namespace(namespace)}.{name}", value, reference, path)

    def _add_reference(self, name: str, value: object, reference: Reference, path: str) -> None:
        """Define the variable `name`. Of a module, define only the attribute that is read."""
        is_library_attribute = False
        for attribute in reference.attributes:
            if not isinstance(value, ModuleType) or attribute == "__dict__":
                break
            namespace = vars(value)
            if not is_library_attribute and name.rpartition(".")[2] != value.__name__:
                self.definitions[name] = f"module {value.__name__}"
            is_library_attribute = self.add_library(libraries.find_library(namespace))
            if is_library_attribute:
                name, value = f"{value.__name__}.{attribute}", namespace.get(attribute, UNDEFINED)
            else:
                name = f"{self._name_namespace(namespace)}.{attribute}"
                value = _read_module_attribute(value, attribute)
        if _is_dynamic_importer(value) and reference.operand and reference.operand[0] != ".":
            self._add_module_import(reference.operand, [Reference("", (), -1, None)], name, path)
        elif not is_library_attribute or _can_change_in_library(value):
            self._define_name(name, value, path)
        else:
            self._reached[id(value)] = value

    def _add_import(
        self,
        statement: Import,
        namespace: dict[str, Any],
        summary: CodeSummary,
        prefix: str,
        path: str,
    ) -> None:
        """Add what a function reads through an import statement in its body."""
        module_name = "." * statement.level + statement.module
        try:
            module_name = importlib.util.resolve_name(module_name, namespace.get("__package__"))
        except ImportError:
            return  # the statement raises too
        references = _select_references(summary, statement.variable)
        if statement.variable in (each.name for each in summary.global_references):
            references = [Reference("", (), -1, None)]
        if statement.member:
            member = (statement.member,)
            references = [r._replace(attributes=member + r.attributes) for r in references]
        name = f"{prefix}.{statement.variable}"
        self._add_module_import(module_name, references, name, path, statement)

    def _add_module_import(
        self,
        module_name: str,
        references: Iterable[Reference],
        name: str,
        path: str,
        statement: Import | None = None,
    ) -> None:
        """Add `references` to the module `module_name`. Import it, unless it is a library's."""
        members = [statement.member] if statement and statement.member else []
        library = _find_imported_library([*module_name.split("."), *members])
        if self.add_library(library) and module_name not in _FOLLOWED_STDLIB_MODULES:
            self.deferred_imports.append(module_name)
            if not module_name.startswith("os."):
                return
        try:
            module = __import__(module_name, fromlist=members or ["__name__"])
        except ImportError:
            self.definitions[name] = f"absent module {module_name}"
            self.absent_modules.append(module_name)
            return
        if statement and statement.binds_package:
            module = sys.modules[module_name.partition(".")[0]]
        for reference in references:
            self._add_reference(name, module, reference, path)

    def _describe_class(self, cls: type, path: str) -> str:
        module = sys.modules.get(cls.__module__)
        self.add_library(library := libraries.find_named_library(cls.__module__))
        prefix = self._name_namespace(vars(module)) if module and not library else cls.__module__
        name = self._allocate_name(f"{prefix}.{cls.__qualname__}")
        self._pending.append(partial(self._add_class, cls, name, path))
        return f"class {name}"

    def _add_class(self, cls: type, name: str, path: str) -> None:
        self._define_name(f"{name}.<bases>", (type(cls), *cls.__bases__), path)
        if hooks := numba_objects.list_type_hooks(cls):
            self._define_name(f"{name}.<numba hooks>", hooks, path)
        for attribute, value in values.list_class_attributes(cls).items():
            self._define_name(f"{name}.{attribute}", value, path)

    def _add_extensions(self) -> bool:
        """Add the numba extensions that the code so far can call. Return whether any is new."""
        reached_count = len(self._reached)
        uses_numba = self.uses_njit or any(name.startswith("numba") for name in self.libraries)
        for extension in numba_objects.list_user_extensions() if uses_numba else ():
            if id(extension) not in self._reached and self._can_call(extension):
                self._reached[id(extension)] = extension
                if extension.template:
                    self.memoizing_objects.append(extension.template)
                key_name = extension.attribute or getattr(extension.key, "__name__", "type")
                name = self._allocate_name(f"<overload>.{key_name}")
                self._define_name(name, extension.definition, "numba")
        return len(self._reached) > reached_count

    def _can_call(self, extension: numba_objects.Extension) -> bool:
        key = extension.key
        if extension.attribute is not None:
            return extension.attribute in self._strings
        if id(key) in self._reached:
            return True
        if is_user_definition(key):
            return False
        # Syntax calls operators and built-in functions, and numba applies casts, without a name.
        name = getattr(key, "__name__", None)
        is_implicit = getattr(key, "__module__", None) in _IMPLICIT_CALLEE_MODULES
        return name is None or name in self._strings or is_implicit or isinstance(key, type)


def get_function_name(function: object) -> str:
    """Return the qualified name of `function`, or of what it wraps, or of its class."""
    while isinstance(function, partial) and not _get_wrapped_parts(function):
        function = function.func
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    return f"{_normalize_module_name(getattr(named, '__module__', None))}.{named.__qualname__}"


def _normalize_module_name(name: object) -> str:
    return "__main__" if name == "__mp_main__" else str(name)  # as in a spawned process


def _make_fingerprint_error(value: object, path: str, error: Exception) -> FingerprintError:
    cause = error if isinstance(error, OpaqueValueError) else f"cannot be read ({error!r})"
    class_name = f"{type(value).__module__}.{type(value).__qualname__}"
    return FingerprintError(f"cannot fingerprint {path}: this {class_name} {cause}")


def _get_wrapped_parts(value: object) -> dict[str, object] | None:
    """Return the `WRAPPED_ATTRIBUTE` of `value`, if it is one of primkey's wrappers."""
    # `functools.wraps` copies the attribute to outer wrappers, so the owner is checked too.
    is_function = isinstance(value, FunctionType)
    owner = value.__globals__.get("__name__") if is_function else type(value).__module__  # type: ignore[attr-defined]
    return getattr(value, WRAPPED_ATTRIBUTE, None) if str(owner).startswith("primkey.") else None


def _is_dynamic_importer(value: object) -> bool:
    return value is importlib.import_module or value is __import__ or value is sys.modules


def _can_change_in_library(value: object) -> bool:
    """Return whether the library attribute `value` is a setting, or code that a user put there."""
    return (
        type(value) in SCALAR_TYPES
        or value is os.environ
        or value is os.getenv
        or _is_dynamic_importer(value)
        or (isinstance(value, FunctionType) and is_user_definition(value))
    )


def _find_extension_module(function: object) -> ModuleType | None:
    """Return the user's C extension module that defines `function`, if there is one."""
    module = sys.modules.get(str(getattr(function, "__module__", None)))
    is_global = getattr(module, str(getattr(function, "__qualname__", None)), None) is function
    return module if module and is_global and libraries.hash_extension_file(vars(module)) else None


def _select_references(summary: CodeSummary, variable: str) -> list[Reference]:
    """Return the reads of the local or closure `variable`, or else one read of the whole value."""
    references = [each for each in summary.local_references if each.name == variable]
    return references or [Reference(variable, (), -1, None)]


def _read_module_attribute(module: ModuleType, name: str) -> object:
    value = values.read_global(module, name)
    return getattr(module, name, UNDEFINED) if value is UNDEFINED else value


def _read_annotations(function: FunctionType) -> object:
    """Return the annotations, which some compilers take as the signature."""
    try:
        return function.__annotations__
    except Exception:  # evaluated lazily, and a name is imported only for type checkers
        return summarize_code(getattr(function, "__annotate__").__code__).digest  # noqa: B009


def _find_imported_library(parts: list[str]) -> Library | None:
    """Return the library of the module `parts`, importing only namespace packages on the way."""
    for count in range(1, len(parts) + 1):
        name = ".".join(parts[:count])
        if library := libraries.find_named_library(name):
            return library
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
        if spec is None or spec.origin is not None:
            return libraries.find_spec_library(spec) if spec else None
    return None
