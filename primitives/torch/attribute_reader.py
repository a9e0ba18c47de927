"""Reads a module's attributes in a host program, and guards what it has read."""

from __future__ import annotations

import ctypes
import inspect
from typing import Any, cast

from torch import Tensor, nn

from primkey.primitives.arrays.torch_internals import HAS_DICTIONARIES
from primkey.primitives.trace.arguments import guard_arguments
from primkey.primitives.trace.symbolic import specialize_value
from primkey.primitives.trace.tracer import ObjectRef, Tracer, get_function_address

_DICT_CONTAINS = get_function_address(ctypes.pythonapi.PyDict_Contains)


def is_computed_attribute(cls: type, name: str) -> bool:
    """Return whether `cls` has a property `name`, as it does for a parametrized tensor."""
    return inspect.isdatadescriptor(inspect.getattr_static(cls, name, None))


class AttributeReader:
    """Stands in for a module while a program is traced.

    A tensor, and any attribute in `variable_names`, reads as an `ObjectRef`. A method reads as
    itself. Any other attribute reads as its value, which the program guards.
    """

    def __init__(
        self, tracer: Tracer, module: ObjectRef, variable_names: tuple[str, ...] = ()
    ) -> None:
        tracer.guard_class(module)
        self._tracer = tracer
        self._reference = module
        self._module = cast(nn.Module, tracer.get_example(module))
        self._variable_names = variable_names
        self._dictionaries: dict[str, ObjectRef] = {}
        self._values: dict[str, object] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._read_value(name)
        return self._values[name]

    def _read_value(self, name: str) -> object:
        if inspect.isfunction(getattr(type(self._module), name, None)):
            return getattr(self._module, name)
        reference = self.query_reference(name)
        value = self._tracer.get_example(reference)
        if isinstance(value, Tensor) or (name in self._variable_names and value is not None):
            self._tracer.guard_class(reference)
            return reference
        guard_arguments(self._tracer, [reference], ())
        return value

    def query_reference(self, name: str) -> ObjectRef:
        """Return the attribute `name`, without a guard on its value."""
        # `Module.__getattr__` takes as long as a small kernel, so read its dictionaries.
        attributes = vars(self._module)
        if HAS_DICTIONARIES and name not in attributes:
            for dictionary_name in ("_parameters", "_buffers", "_modules"):
                if name in attributes[dictionary_name]:
                    self._guard_not_shadowed(name)
                    return self._tracer.query_item(self._query_dictionary(dictionary_name), name)
        if name in attributes:  # a module that lacks it fails here, and runs no Python code
            return self._tracer.query_item(self._query_dictionary("__dict__"), name)
        return self._tracer.query_attribute(self._reference, name)

    def _guard_not_shadowed(self, name: str) -> None:
        arguments = self._query_dictionary("__dict__").address, self._tracer.keep_alive(name)
        specialize_value(self._tracer.query_native(_DICT_CONTAINS, *arguments) & 1)

    def _query_dictionary(self, name: str) -> ObjectRef:
        if name not in self._dictionaries:
            self._dictionaries[name] = self._tracer.query_attribute(self._reference, name)
        return self._dictionaries[name]
