"""Keeps what a builder's helpers memoized for earlier globals out of the builder's result.

A numba dispatcher holds compiled code, and `functools.cache` holds results. Neither notices that a
global changed, so the builder would store an old result under the new fingerprint.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .dependencies.numba_objects import TEMPLATE_CACHES, is_instance
from .fingerprints import fingerprint
from .keys import Fingerprint

# By `id`: each helper that a build has reached, which keeps the `id` unique, and its fingerprint.
_last_fingerprints: dict[int, tuple[object, Fingerprint]] = {}


@contextmanager
def refresh_helpers(helpers: list[Any]) -> Iterator[None]:
    """Run a build. `helpers` has the `DependencyWalker.memoizing_objects` of its builder."""
    stale_compilers = []
    for helper in helpers:
        if isinstance(helper, type):  # the template of an overload or intrinsic
            for name in TEMPLATE_CACHES:
                vars(helper).get(name, {}).clear()
            continue
        current = fingerprint(helper)
        _, previous = _last_fingerprints.get(id(helper), (None, None))
        _last_fingerprints[id(helper)] = helper, current
        if previous == current:
            continue
        # A helper that no build has reached yet may have been filled before a global changed.
        if _is_numba_dispatcher(helper) or is_instance(helper, "DUFunc"):
            stale_compilers.append(helper)
        elif hasattr(type(helper), "recompile"):
            helper.recompile()
        elif previous is not None or _reads_variables(current):
            helper.cache_clear()
    _discard_code(stale_compilers)
    saved_options = [
        (each, dict(each.targetoptions)) for each in filter(_is_numba_dispatcher, helpers)
    ]
    try:
        yield
    finally:
        # numba-cuda-mlir writes a compilation's target into the options, which are in the key.
        for dispatcher, options in saved_options:
            if dispatcher.targetoptions != options:
                dispatcher.targetoptions.clear()
                dispatcher.targetoptions.update(options)
                _discard_code([dispatcher])


def _is_numba_dispatcher(helper: object) -> bool:
    return is_instance(helper, "_DispatcherBase")


def _reads_variables(helper: Fingerprint) -> bool:
    """Return whether a helper reaches more than its own code and modules.

    One that does not, such as the constructor of a singleton, holds nothing stale.
    """
    own_names = "<function>", f"{helper.function}.<code>"
    return any(
        name not in own_names and not description.startswith("module ")
        for name, description in helper.definitions.items()
    )


def _discard_code(compilers: list[Any]) -> None:
    """Empty all `compilers`, which lists callers first, and then compile the fixed signatures."""
    # All are emptied first, or a caller would link the old code of its callee.
    restore_functions = [
        _empty_dispatcher(each) if _is_numba_dispatcher(each) else _empty_ufunc(each)
        for each in compilers
    ]
    for restore_signatures in reversed(restore_functions):
        restore_signatures()


def _empty_dispatcher(dispatcher: Any) -> Callable[[], None]:
    """Discard the code of `dispatcher`. Return the function that compiles its fixed signatures."""
    can_compile = dispatcher._can_compile
    signatures = [] if can_compile else dispatcher.nopython_signatures
    dispatcher.overloads.clear()
    dispatcher.recompile()
    dispatcher._can_compile = True

    def restore_signatures() -> None:
        try:
            for signature in signatures:
                dispatcher.compile(signature)
        finally:
            dispatcher._can_compile = can_compile

    return restore_signatures


def _empty_ufunc(ufunc: Any) -> Callable[[], None]:
    """Discard the loops of a `vectorize` function, as `_empty_dispatcher` does."""
    from numba.np.ufunc import _internal

    is_frozen, dispatcher = ufunc._frozen, ufunc._dispatcher
    signatures = [result.signature for result in dispatcher.overloads.values()] if is_frozen else []
    dispatcher.overloads.clear()
    ufunc._lower_me.libs.clear()
    # NumPy cannot remove a loop, so this replaces the NumPy ufunc inside.
    _internal._DUFunc.__init__(ufunc, dispatcher, identity=_get_identity_code(ufunc))

    def restore_signatures() -> None:
        for signature in signatures:
            ufunc.add(signature)
        if is_frozen:
            ufunc.disable_compile()

    return restore_signatures


def _get_identity_code(ufunc: Any) -> object:
    from numba.np.ufunc.ufuncbuilder import parse_identity

    is_only_reorderable = ufunc.identity is None and ufunc.reorderable
    return parse_identity("reorderable" if is_only_reorderable else ufunc.identity)
