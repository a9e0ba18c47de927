"""A Python function and the arguments of its `njit` decorator."""

from __future__ import annotations

from inspect import Signature
from types import FunctionType
from typing import Any, NamedTuple


class Definition(NamedTuple):
    """`signatures` is None unless the decorator lists the only ones that may be compiled."""

    py_func: FunctionType
    parameters: Signature
    signatures: list[Any] | None
    options: dict[str, Any]
