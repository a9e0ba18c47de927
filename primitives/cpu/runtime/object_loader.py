"""Links a cached object file into this process. It needs no numba, and on x86-64 no llvmlite."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping

import numpy as np

from primkey.primitives.cache import LoadError

from . import elf_linker


class LoadedObject:
    """Machine code, which stays mapped while this object lives.

    `imports` has the addresses of the symbols that the process does not export.
    """

    def __init__(self, object_file: bytes, imports: Mapping[str, int] | None = None) -> None:
        owner: object
        find_address: Callable[[str], int | None]
        try:
            owner, exports = elf_linker.link_object(object_file, imports or {})
            find_address = exports.get
        except elf_linker.UnsupportedObjectError:
            from . import llvm_linker

            owner, find_address = llvm_linker.link_object(object_file, imports or {})
        # The garbage collector does not traverse an object array. Otherwise it could finalize the
        # owner, which unmaps the code, before another finalizer in the same cycle calls a kernel.
        self._holder = np.fromiter([find_address, owner], object)

    def get_address(self, name: str) -> int:
        """Return the address of the function or variable `name`."""
        if not (address := self._holder[0](name)):
            raise LoadError(f"the object file has no symbol {name!r}")
        return int(address)

    def pin_code(self) -> None:
        """Keep the code mapped during interpreter exit, when threads may still be running it.

        Call `get_address` before this.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._holder))
        if detach := getattr(self._holder[1], "detach", None):  # llvmlite frees engines at exit
            detach()
