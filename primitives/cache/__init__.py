"""A compiler-independent cache from keys to values: in memory, on disk and in bundles.

`fingerprint`, `cached` and `njit` are built on it in `function_cache`, and load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import (
    BuildError,
    BundleError,
    CacheError,
    CacheWarning,
    CompileDisabledError,
    FingerprintError,
    LoadError,
    RemoteError,
)
from .kernel_cache import KernelCache, Loaded, default_cache

if TYPE_CHECKING:
    from primkey.primitives.function_cache.builders import cached
    from primkey.primitives.function_cache.fingerprints import fingerprint
    from primkey.primitives.function_cache.numba_jit.decorator import njit
else:
    _MODULE_BY_NAME = {
        "cached": "builders",
        "fingerprint": "fingerprints",
        "njit": "numba_jit.decorator",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"primkey.primitives.function_cache.{_MODULE_BY_NAME[name]}")
        return globals().setdefault(name, getattr(module, name))


__all__ = [
    "BuildError",
    "BundleError",
    "CacheError",
    "CacheWarning",
    "CompileDisabledError",
    "FingerprintError",
    "KernelCache",
    "LoadError",
    "Loaded",
    "RemoteError",
    "cached",
    "default_cache",
    "fingerprint",
    "njit",
]
