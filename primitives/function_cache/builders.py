"""`cached`: stores what a function returns, under its fingerprint and its arguments."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, overload

from primkey import serial
from primkey.primitives.cache import FingerprintError, default_cache

from .compiler_settings import read_compiler_settings
from .dependencies import libraries
from .dependencies.values import SCALAR_TYPES, describe_scalar, shorten_text
from .dependencies.walker import WRAPPED_ATTRIBUTE, DependencyWalker, get_function_name
from .fingerprints import take_fingerprint
from .keys import Description, FunctionKey
from .memoized_helpers import refresh_helpers
from .signatures import read_signature

# A larger argument enters the key as a digest.
_MAX_ARGUMENT_BYTES = 1 << 16


@overload
def cached[**P, R](function: Callable[P, R], /, *, keep: bool = False) -> Callable[P, R]: ...
@overload
def cached[**P, R](*, keep: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def cached(function: Any = None, /, *, keep: bool = False) -> Any:
    """Store the results of `function` in the default cache. `keep` pins them, as for tuning.

    The key has the arguments and the `fingerprint` of `function`, which each call takes anew. The
    result is bytes or any serializable value, and is returned as it is read back, on a miss too.
    """
    libraries.register_decorator_user(sys._getframe(1).f_globals)
    if function is None:
        return functools.partial(cached, keep=keep)
    if not callable(function):
        raise TypeError(f"function: expected a callable, got {type(function).__name__}")
    signature = read_signature(function)

    @functools.wraps(function)
    def call_cached(*args: object, **kwargs: object) -> object:
        # The fingerprint has the defaults, with their strings hashed.
        arguments = {
            name: value
            for name, value in signature.bind(*args, **kwargs).arguments.items()
            if not _is_default(value, signature.parameters[name].default)
        }
        walker = DependencyWalker()
        key = _make_key(walker, function, arguments)

        def build_value() -> object:
            with refresh_helpers(walker.memoizing_objects):
                value = function(*args, **kwargs)
            for module_name in filter(sys.modules.get, walker.absent_modules):
                raise FingerprintError(
                    f"cannot fingerprint {key.fingerprint.function}: it imports {module_name}, "
                    "which is found only while it runs; import that module before the call"
                )
            return value

        cache = default_cache()
        if any(name not in sys.modules for name in walker.deferred_imports):
            _import_result_classes(key, tuple(walker.deferred_imports))
        return cache.load(key, build_value, _return_value, keep=keep).value

    setattr(call_cached, WRAPPED_ATTRIBUTE, {"function": function})
    return call_cached


def _is_default(value: object, default: object) -> bool:
    if type(value) is type(default) and type(value) in SCALAR_TYPES:
        return describe_scalar(value) == describe_scalar(default)
    return value is default


def _return_value(value: object) -> object:
    return value


@functools.lru_cache(maxsize=1024)
def _import_result_classes(key: FunctionKey, module_names: tuple[str, ...]) -> None:
    """Import the builder's libraries if its stored result, such as a dtype, needs their classes."""
    cache = default_cache()
    if cache.get(key) is None and key in cache:
        for module_name in module_names:
            with suppress(ImportError):
                importlib.import_module(module_name)


def _make_key(
    walker: DependencyWalker, function: Callable[..., object], arguments: Mapping[str, object]
) -> FunctionKey:
    name = get_function_name(function)
    key_arguments: dict[str, object] = {}
    for parameter, value in arguments.items():
        path = f"{name} -> argument {parameter}"
        if _is_small_key(value):
            key_arguments[parameter] = value
            if type(value) in SCALAR_TYPES:
                walker.describe_value(value, path)  # it may name an environment variable
            else:
                shape = " ".join(_iterate_structure(walker, value, path))
                walker.definitions[f"<argument>.{parameter}"] = shorten_text(shape)
        else:
            key_arguments[parameter] = Description(walker.describe_value(value, path))
    fingerprint = take_fingerprint(walker, function)
    settings = read_compiler_settings(fingerprint)
    return FunctionKey(fingerprint, serial.OrderedMap(key_arguments), settings)


def _is_small_key(value: object) -> bool:
    try:
        return len(serial.serialize(value)) <= _MAX_ARGUMENT_BYTES
    except (TypeError, ValueError):
        return False


def _iterate_structure(walker: DependencyWalker, value: Any, path: str) -> Iterator[str]:
    """Yield what the bytes of `value` omit: each part's class, its code, and the order of keys."""
    if type(value) in SCALAR_TYPES:
        walker.describe_value(value, path)
        yield type(value).__name__
        return
    yield walker.describe_value(value if isinstance(value, type) else type(value), path)
    parts: Any = ()
    if isinstance(value, Mapping):
        yield walker.describe_value(list(value), path)
        parts = value.values()
    elif isinstance(value, tuple | list):
        parts = value
    elif isinstance(value, set | frozenset):
        yield walker.describe_value(value, path)
    elif serial.is_record(value):
        parts = (getattr(value, field.name) for field in serial.fields(value))
    elif hasattr(type(value), "__dataclass_fields__"):
        parts = (getattr(value, name) for name in type(value).__dataclass_fields__)
    for part in parts:
        yield from _iterate_structure(walker, part, path)
