"""`fingerprint`: a record of the code that a function can run."""

from collections.abc import Callable

from .compiler_settings import add_compiler_versions
from .dependencies.walker import DependencyWalker
from .keys import Fingerprint


def fingerprint(function: Callable[..., object]) -> Fingerprint:
    """Return a record of the loaded code of `function` and of everything that it reaches.

    It has no path or line number. `primkey.serial.diff` of two names what changed. A dependency
    that cannot be read raises `FingerprintError`.
    """
    if not callable(function):
        raise TypeError(f"function: expected a callable, got {type(function).__name__}")
    return take_fingerprint(DependencyWalker(), function)


def take_fingerprint(walker: DependencyWalker, function: object) -> Fingerprint:
    """Return the fingerprint of `function`, with whatever `walker` has described already."""
    walker.add_function(function)
    add_compiler_versions(walker)
    return walker.build_fingerprint()
