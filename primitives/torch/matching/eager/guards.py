"""The conditions under which a recorded call repeats, checked in Python or in a host program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from primkey.primitives.arrays import torch_queries
from primkey.primitives.torch.attribute_reader import AttributeReader
from primkey.primitives.torch.call_spec import is_plain_tensor
from primkey.primitives.trace.tracer import ObjectRef, Tracer

type Layout = tuple[tuple[int, Literal["dense", "gap", "broadcast"]], ...]  # innermost axis first


@dataclass(frozen=True)
class Source:
    """Where a call finds a value: `key` of `parent`. Two sources are equal if their names are."""

    name: str
    access: Literal["argument", "constant", "attribute", "item", "class"] = field(compare=False)
    key: Any = field(default=None, compare=False)
    parent: Source | None = field(default=None, compare=False)

    def select_attribute(self, name: str) -> Source:
        return Source(f"{self.name}.{name}", "attribute", name, self)

    def select_item(self, key: object) -> Source:
        return Source(f"{self.name}[{key!r}]", "item", key, self)

    def select_class(self) -> Source:
        return Source(f"type({self.name})", "class", None, self)

    def read_value(self, arguments: Sequence[object]) -> Any:
        """Return the value in a call with `arguments`."""
        if self.parent is None:
            return arguments[self.key] if self.access == "argument" else self.key
        parent = self.parent.read_value(arguments)
        if self.access == "class":
            return type(parent)
        return parent[self.key] if self.access == "item" else getattr(parent, self.key)


def make_constant_source(value: object) -> Source:
    return Source(f"<{id(value)}>", "constant", value)


class ValueGuard(NamedTuple):
    """`query(value, *parameters)` is `expected`. Without a `query`, the value itself is.

    A parameter that is a `Source` stands for its value.
    """

    source: Source
    expected: object
    query: Callable[..., object] | None = None
    parameters: tuple[object, ...] = ()

    def resolve_parameters(self, resolve: Callable[[Source], object]) -> list[object]:
        return [resolve(each) if isinstance(each, Source) else each for each in self.parameters]

    def check_arguments(self, arguments: Sequence[object]) -> bool:
        value = self.source.read_value(arguments)
        parameters = self.resolve_parameters(lambda source: source.read_value(arguments))
        actual = value if self.query is None else self.query(value, *parameters)
        return actual is self.expected or (
            type(actual) is type(self.expected) and actual == self.expected
        )


class SizeVariable(NamedTuple):
    """A size above 1 that may differ between calls. Axes with one `number` have equal sizes."""

    number: int


def get_layout(tensor: Tensor) -> Layout:
    """Return the order of the axes whose size is not 1, and how each follows the previous one."""
    layout: list[Any] = []
    dims, strides, dense_stride = tensor.shape, tensor.stride(), 1
    for axis in sorted(range(len(dims)), key=lambda axis: (strides[axis], -axis)):
        if dims[axis] != 1:
            stride = strides[axis]
            kind = "broadcast" if not stride else "dense" if stride == dense_stride else "gap"
            layout.append((axis, kind))
            dense_stride = stride * dims[axis] or dense_stride
    return tuple(layout)


class TensorGuard(NamedTuple):
    """The metadata of a plain tensor. `requires_grad` is None if gradients are disabled."""

    source: Source
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool | None
    dims: tuple[int | SizeVariable, ...]
    layout: Layout

    def check_arguments(self, arguments: Sequence[object], sizes: dict[SizeVariable, int]) -> bool:
        tensor = self.source.read_value(arguments)
        return (
            is_plain_tensor(tensor)
            and (tensor.dtype, tensor.device) == (self.dtype, self.device)
            and tensor.dim() == len(self.dims)
            and self.requires_grad in (None, tensor.requires_grad)
            and self.check_geometry(tensor.shape, tensor.stride(), sizes)
        )

    def check_geometry(
        self, dims: Sequence[int], strides: Sequence[int], sizes: dict[SizeVariable, int]
    ) -> bool:
        """Check `dims` and `strides`, which may be symbolic. `sizes` collects the variables."""
        for actual, expected in zip(dims, self.dims, strict=True):
            if isinstance(expected, SizeVariable) and expected not in sizes:
                sizes[expected] = actual
                if actual < 2:
                    return False
            elif actual != (sizes[expected] if isinstance(expected, SizeVariable) else expected):
                return False
        dense_stride, inner_stride = 1, 0
        for axis, kind in self.layout:
            stride = strides[axis]
            if kind == "broadcast":
                if stride != 0:
                    return False
                continue
            if (stride == dense_stride) != (kind == "dense") or stride < max(inner_stride, 1):
                return False
            dense_stride, inner_stride = stride * dims[axis], stride
        return True


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else type(value) in (int, float)


def get_autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


@dataclass
class GuardSet:
    """All that a recorded call depends on, in the order in which it was read."""

    is_grad_enabled: bool
    values: dict[object, ValueGuard] = field(default_factory=dict)
    tensors: list[TensorGuard] = field(default_factory=list)
    sums: Mapping[SizeVariable, Sequence[SizeVariable]] = field(default_factory=dict)
    autocast_dtypes: dict[str, torch.dtype | None] = field(default_factory=dict)

    def add_value(self, guard: ValueGuard) -> None:
        self.values.setdefault((guard.source, guard.query, guard.parameters), guard)

    def fix_sizes(self, sizes: Mapping[Any, int]) -> GuardSet:
        """Return these guards with the variables in `sizes` replaced by their values."""
        tensors = [
            guard._replace(dims=tuple(sizes.get(size, size) for size in guard.dims))
            for guard in self.tensors
        ]
        return replace(self, tensors=tensors)

    def drop_numbers(self) -> GuardSet:
        """Return these guards without those on the value of a number, or of a shape."""
        values = {
            key: guard
            for key, guard in self.values.items()
            if guard.query or not _is_numeric(guard.expected)
        }
        return replace(self, values=values)

    def check_values(self, arguments: Sequence[object]) -> bool:
        try:
            return all(guard.check_arguments(arguments) for guard in self.values.values())
        except (AttributeError, LookupError, ValueError):
            return False

    def check_arguments(self, arguments: Sequence[object]) -> bool:
        """Return whether a call with `arguments` passes all guards."""
        sizes: dict[SizeVariable, int] = {}
        return (
            self.is_grad_enabled == torch.is_grad_enabled()
            and all(get_autocast_dtype(name) is each for name, each in self.autocast_dtypes.items())
            and self.check_values(arguments)
            and all(guard.check_arguments(arguments, sizes) for guard in self.tensors)
            and self._check_sums(sizes)
        )

    def _check_sums(self, sizes: Mapping[SizeVariable, int]) -> bool:
        return all(
            sizes[total] == sizes[first] + sizes[second]
            for total, (first, second) in self.sums.items()
            if {total, first, second} <= sizes.keys()
        )

    def trace_checks(self, resolver: TracedResolver) -> None:
        """Add the guards to a program, whose example call passes them."""
        tracer = resolver.tracer
        for guard in self.values.values():
            reference = resolver.query_reference(guard.source)
            if guard.query is type:
                tracer.guard_class(reference)
            elif guard.query is None:
                tracer.guard_object(reference)
            else:
                parameters = guard.resolve_parameters(resolver.query_reference)
                tracer.guard_object(tracer.query_python(guard.query, reference, *parameters))
        torch_queries.query_grad_mode(tracer)
        for device_type in self.autocast_dtypes:
            torch_queries.guard_autocast(tracer, device_type)
        sizes: dict[SizeVariable, int] = {}
        for tensor_guard in self.tensors:
            reference = resolver.query_reference(tensor_guard.source)
            dims, strides, *_ = resolver.read_tensor(tracer, reference)
            tensor_guard.check_geometry(dims, cast(Sequence[int], strides), sizes)
            if tensor_guard.requires_grad is not None:
                tracer.guard_object(tracer.query_attribute(reference, "requires_grad"))
        self._check_sums(sizes)


def load_constant(tracer: Tracer, value: object) -> ObjectRef:
    return ObjectRef(tracer.keep_alive(value))


class TracedResolver:
    """Reads each source once in a host program."""

    def __init__(
        self, tracer: Tracer, arguments: Sequence[ObjectRef], read_tensor: Callable[..., Any]
    ) -> None:
        self.tracer = tracer
        self.read_tensor = read_tensor
        self._arguments = arguments
        self._references: dict[Source, Any] = {}
        self._readers: dict[Source, AttributeReader] = {}

    def query_reference(self, source: Source) -> ObjectRef:
        if source not in self._references:
            self._references[source] = self._query_source(source)
        reference: ObjectRef = self._references[source]
        return reference

    def _query_source(self, source: Source) -> ObjectRef:
        tracer = self.tracer
        if source.parent is None:
            is_argument = source.access == "argument"
            return self._arguments[source.key] if is_argument else load_constant(tracer, source.key)
        parent = self.query_reference(source.parent)
        if source.access == "class":
            tracer.guard_class(parent)
            return load_constant(tracer, type(tracer.get_example(parent)))
        if source.access == "item":
            return tracer.query_item(parent, source.key)
        if not isinstance(tracer.get_example(parent), nn.Module):
            return tracer.query_attribute(parent, source.key)
        if source.parent not in self._readers:
            self._readers[source.parent] = AttributeReader(tracer, parent)
        return self._readers[source.parent].query_reference(source.key)
