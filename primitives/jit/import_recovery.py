"""Lets a lazy import of primkey's run again after Ctrl-C or a fork has cut it short."""

import os
import sys
from _thread import get_ident
from collections.abc import Iterable

_PREFIX = "primkey."


def discard_orphan_submodules(names: Iterable[str]) -> None:
    """Unload each module in `names` whose parent package failed to import.

    Python would run the package again without binding these to it, and a package such as asyncio
    would then raise on every retry. primkey's own modules stay, since they register record types.
    """
    for name in sorted(names):  # parents first
        parent = name.rpartition(".")[0]
        if parent and parent not in sys.modules and not name.startswith(_PREFIX):
            sys.modules.pop(name, None)


def _discard_inherited_imports() -> None:
    """In a forked child, undo the imports that other threads had begun.

    Those threads do not exist in the child, so their module locks would never be released. A first
    call imports libraries too, and a lock does not say who needs it. Python has no public interface
    to these locks.
    """
    references = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    owners = {name: getattr(lock(), "owner", None) for name, lock in list(references.items())}
    abandoned = [name for name, owner in owners.items() if owner not in (None, get_ident())]
    for name in abandoned:
        references.pop(name, None)
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]
    if prefixes := tuple(f"{name}." for name in abandoned):
        discard_orphan_submodules(name for name in list(sys.modules) if name.startswith(prefixes))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_discard_inherited_imports)
