"""Gets a kernel through the default cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from primkey.primitives import settings
from primkey.primitives.cache import default_cache
from primkey.primitives.keys import KernelKey


def compile_kernel(key: KernelKey) -> bytes:
    """Return the object file or cubin of `key`, built by this process's compiler subprocess."""
    from .client import DEFAULT_CLIENT  # a warm start does not pay for this import

    return DEFAULT_CLIENT.compile_kernel(key)


def load_first_available[T](
    keys: Iterable[KernelKey], loader: Callable[[bytes], T]
) -> tuple[KernelKey, T, str]:
    """Load the first key or, when compiling is off, the first that is cached.

    Returns that key, the loaded kernel, and where it came from.
    """
    cache, candidates = default_cache(), iter(keys)
    key = next(candidates)
    if settings.is_compile_disabled() and key not in cache:
        key = next((other for other in candidates if other in cache), key)
    value, outcome = cache.load(key, lambda: compile_kernel(key), loader)
    return key, value, outcome
