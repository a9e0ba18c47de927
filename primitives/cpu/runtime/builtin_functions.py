"""Turns a loaded C function into a Python built-in function."""

from __future__ import annotations

import ctypes
import struct

from .object_loader import LoadedObject

_METH_KEYWORDS, _METH_FASTCALL = 0x2, 0x80
_METHOD_DEF = struct.Struct("PPiP")  # name, function, calling convention, docstring
_allocate_raw = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(
    ("PyMem_RawMalloc", ctypes.pythonapi)
)

create_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
"""`create_builtin(definition, state, None)` is a function that passes `state` as its `self`."""


def define_method(code: LoadedObject, symbol: str, *, takes_keywords: bool = False) -> int:
    """Return a `PyMethodDef` for the fast-call function `symbol` of `code`.

    Neither it nor the code is ever freed: a call may run during shutdown.
    """
    name, function = symbol.encode() + b"\0", code.get_address(symbol)
    code.pin_code()
    address: int = _allocate_raw(_METHOD_DEF.size + len(name))
    flags = _METH_FASTCALL | (_METH_KEYWORDS if takes_keywords else 0)
    fields = _METHOD_DEF.pack(address + _METHOD_DEF.size, function, flags, 0) + name
    ctypes.memmove(address, fields, len(fields))
    return address
