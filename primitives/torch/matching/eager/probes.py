"""Builds the arguments of a recorded call: small random tensors, and proxies of modules.

A proxy guards each attribute as the code reads it, so a plan depends on nothing else.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from math import prod
from numbers import Number
from operator import is_
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from primkey.primitives.arrays import torch_internals
from primkey.primitives.torch import inlining, installation, sync
from primkey.primitives.torch.call_spec import is_plain_tensor
from primkey.primitives.torch.matching.errors import raise_unmatched
from primkey.primitives.torch.matching.graph.plan import Ranks

from .guards import (
    GuardSet,
    Layout,
    SizeVariable,
    Source,
    TensorGuard,
    ValueGuard,
    get_autocast_dtype,
    get_layout,
    make_constant_source,
)
from .monitor import TRUSTED_PACKAGES, ProxyBase, get_package
from .sizes import Dims

MAX_RANDOM_STATE_SIZE = 1 << 16  # a larger parameter is read in place
_MAX_PROBE_SIZE = 1 << 25
_MAX_GUARDED_ITEMS = 16  # of a global container
_CONSTANT_TYPES = (
    *(NoneType, Number, str, bytes, range, Enum, type(...)),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout, torch.Size),
    *(type, FunctionType, BuiltinFunctionType, ModuleType, frozenset, partial),
)
_MISSING = object()


class Probe(NamedTuple):
    """The `tensor` that stands in for the one at `guard.source`."""

    tensor: Tensor
    guard: TensorGuard
    is_module_state: bool


def is_constant(value: object) -> bool:
    """Return whether `value` is immutable, or is compared by identity."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return isinstance(value, _CONSTANT_TYPES)


def iterate_tensors(value: object) -> Iterator[Tensor]:
    """Yield the tensors in `value`, through tuples, lists and dictionaries."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_tensors(item)


def _compute_strides(shape: Sequence[int], layout: Layout) -> list[int]:
    """Return strides with `layout`. An axis of size 1 gets the stride of a new tensor's."""
    strides, dense_stride = [-1] * len(shape), 1
    for axis, kind in layout:
        strides[axis] = 0 if kind == "broadcast" else dense_stride * (2 if kind == "gap" else 1)
        dense_stride = strides[axis] * shape[axis] or dense_stride
    is_channels_last = len(shape) in (4, 5) and strides[1] == 1 and len(layout) > 1
    order = [0, *range(2, len(shape)), 1] if is_channels_last else [*range(len(shape))]
    extent = 1
    for axis in reversed(order):
        strides[axis] = extent if strides[axis] < 0 else strides[axis]
        extent = max(extent, strides[axis] * shape[axis])
    return strides


class ProbeBuilder:
    """Maps the values of one call to their probes, and collects the guards.

    `argument_dims` has the shape of each tensor that `iterate_tensors` finds in the arguments, and
    `sizes` the value of each variable. With `is_symbolic_only`, only the operators matter: probes
    are CPU tensors, whatever the device of the module is.
    """

    def __init__(
        self, argument_dims: Sequence[Dims], sizes: dict[SizeVariable, int], is_symbolic_only: bool
    ) -> None:
        self.guards = GuardSet(torch.is_grad_enabled())
        self.probes: dict[Source, Probe] = {}
        self.synchronized_calls: list[Ranks] = []  # of SyncBatchNorm layers
        self.tracks_gradients = False  # whether a probe requires a gradient if its original does
        self._argument_dims = iter(argument_dims)
        self._sizes = sizes
        self._is_symbolic_only = is_symbolic_only
        self._running_means: dict[Source, Tensor] = {}
        self._proxies: dict[Source, object] = {}

    def bind_value(self, value: Any, source: Source, is_argument: bool = False) -> Any:
        """Return what the recorded code gets in place of `value`."""
        if isinstance(value, Tensor):
            if source not in self.probes:
                if source.key == "running_mean":
                    self._guard_distinct_statistics(value, source)
                with torch_internals.disable_modes(), torch.inference_mode(False):
                    self.probes[source] = self._make_probe(value, source, is_argument)
            return self.probes[source].tensor
        if is_constant(value):
            self.guard_constant(value, source)
            return value
        self.guards.add_value(ValueGuard(source, type(value), type))
        if type(value) is MethodType:
            function = self.bind_value(value.__func__, source.select_attribute("__func__"))
            owner = self.bind_value(value.__self__, source.select_attribute("__self__"))
            return MethodType(function, owner)
        if type(value) in (dict, OrderedDict):  # a subclass may compute its items
            self.guards.add_value(ValueGuard(source, tuple(value), tuple))
            return {
                key: self.bind_value(item, source.select_item(key), is_argument)
                for key, item in value.items()
            }
        if isinstance(value, tuple) or type(value) is list:
            self.guards.add_value(ValueGuard(source, len(value), len))
            items = [
                self.bind_value(item, source.select_item(index), is_argument)
                for index, item in enumerate(value)
            ]
            return items if isinstance(value, list) else tuple.__new__(type(value), items)
        if source not in self._proxies:
            self._proxies[source] = _make_proxy(_ProxyState(self, value, source))
        return self._proxies[source]

    def _guard_distinct_statistics(self, tensor: Tensor, source: Source) -> None:
        """Refuse a layer that is called by two names, since its updates could be reordered."""
        for other_source, other in self._running_means.items():
            self.guards.add_value(ValueGuard(source, tensor is other, is_, (other_source,)))
            if tensor is other:
                raise_unmatched("two of its layers share their running statistics")
        self._running_means[source] = tensor

    def guard_constant(self, value: object, source: Source) -> None:
        """Guard `value`, and the closure of a function."""
        if (source, None, ()) in self.guards.values:
            return
        self.guards.add_value(ValueGuard(source, value))
        if type(value) is FunctionType and get_package(value.__module__) not in TRUSTED_PACKAGES:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if name != "__class__":
                    self._guard_path(cell, make_constant_source(cell), ["cell_contents"])

    def guard_global(self, namespace: dict[str, Any], path: list[str]) -> None:
        """Guard the global `path[0]`, and the attributes `path[1:]` that code reads from it."""
        if path[0] in namespace:
            source = make_constant_source(namespace).select_item(path[0])
            self._guard_path(namespace[path[0]], source, path[1:])

    def _guard_path(self, value: Any, source: Source, names: Sequence[str]) -> None:
        if isinstance(value, ModuleType) and get_package(value.__name__) in TRUSTED_PACKAGES:
            if names and value is nn.functional:  # programs replace its functions
                self.guard_global(vars(value), [names[0]])
            elif names and isinstance(member := vars(value).get(names[0]), ModuleType):
                self._guard_path(member, source, names[1:])
        elif isinstance(value, nn.Module):
            self._guard_global_module(value, source)
        elif type(value) in (dict, list) and len(value) <= _MAX_GUARDED_ITEMS:
            self.guards.add_value(ValueGuard(source, len(value), len))
            for key in value if type(value) is dict else range(len(value)):
                if is_constant(value[key]):
                    self.guards.add_value(ValueGuard(source.select_item(key), value[key]))
        elif names and inspect.getattr_static(value, names[0], _MISSING) is not _MISSING:
            with suppress(ValueError):  # an empty cell
                attribute = getattr(value, names[0])
                if not inspect.ismethod(attribute) and not inspect.isbuiltin(attribute):
                    self._guard_path(attribute, source.select_attribute(names[0]), names[1:])
        elif is_constant(value):
            self.guard_constant(value, source)
        else:
            self.guards.add_value(ValueGuard(source, type(value), type))

    def _guard_global_module(self, module: nn.Module, source: Source) -> None:
        """Guard a module that code calls directly, and not through a proxy."""
        self.guards.add_value(ValueGuard(source, module))
        self.guard_call(module, source)
        for name, value in vars(module).items():
            if not name.startswith("_"):
                self._guard_path(value, source.select_attribute(name), [])

    def guard_call(self, module: nn.Module, source: Source) -> None:
        """Guard that a call of `module` runs only the present `forward` of its class."""
        can_inline = inlining.can_inline(module)
        self.guards.add_value(ValueGuard(source, can_inline, inlining.can_inline))
        if not can_inline:
            raise_unmatched(f"it calls a {type(module).__name__} that has a hook or a wrapper")
        self.guard_constant(type(module).forward, source.select_class().select_attribute("forward"))

    def _make_probe(self, tensor: Tensor, source: Source, is_argument: bool) -> Probe:
        if not self._is_symbolic_only and not is_plain_tensor(tensor):
            self.guards.add_value(ValueGuard(source, type(tensor), type))
            if type(tensor) in (Tensor, nn.Parameter):
                self.guards.add_value(ValueGuard(source, False, is_plain_tensor))
            raise_unmatched(f"{source.name} is not a plain tensor on the CPU or a GPU")
        if nn.parameter.is_lazy(tensor):
            self.guards.add_value(ValueGuard(source, type(tensor), type))
            raise_unmatched("it is lazy: run the model once, then patch")
        dims = next(self._argument_dims) if is_argument else tuple(tensor.shape)
        requires_grad = tensor.requires_grad if self.guards.is_grad_enabled else None
        layout = get_layout(tensor)
        guard = TensorGuard(source, tensor.dtype, tensor.device, requires_grad, dims, layout)
        if self._is_symbolic_only:
            if not is_argument:
                description = _describe_tensor(tensor)
                self.guards.add_value(ValueGuard(source, description, _describe_tensor))
        else:
            self.guards.add_value(ValueGuard(source, type(tensor), type))
            self.guards.tensors.append(guard)
            self.guards.autocast_dtypes.setdefault(
                tensor.device.type, get_autocast_dtype(tensor.device.type)
            )
        shape = [self._sizes[size] if isinstance(size, SizeVariable) else size for size in dims]
        if not 0 < prod(shape) <= _MAX_PROBE_SIZE and (is_argument or not prod(shape)):
            raise_unmatched(f"{source.name} is empty, or the code depends on its large sizes")
        if is_argument or self._is_symbolic_only or tensor.numel() <= MAX_RANDOM_STATE_SIZE:
            probe = self._generate_tensor(shape, guard, is_argument)
        else:
            probe = tensor.detach()
        if isinstance(tensor, nn.Parameter):
            probe = nn.Parameter(probe, requires_grad=False)
        if self.tracks_gradients and requires_grad:
            probe.requires_grad_()
        return Probe(probe, guard, not is_argument)

    def _generate_tensor(self, shape: list[int], guard: TensorGuard, is_argument: bool) -> Tensor:
        strides = _compute_strides(shape, guard.layout)
        size = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if self._is_symbolic_only:
            return torch.zeros(size, dtype=guard.dtype, device="cpu").as_strided(shape, strides)
        values = torch.zeros(size, dtype=torch.float32, device=guard.device)
        generator = torch.Generator(guard.device).manual_seed(len(self.probes))
        if guard.dtype.is_floating_point:  # a variance must be positive
            values.uniform_(*((-1.5, 2.5) if is_argument else (0.5, 1.5)), generator=generator)
        elif guard.dtype is torch.bool:
            values.fill_(1)
        return values.to(guard.dtype).as_strided(shape, strides).detach()


def _describe_tensor(tensor: object) -> object:
    is_described = isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    return is_described and (tensor.shape, tensor.dtype)  # type: ignore[attr-defined]


class _ProxyState(NamedTuple):
    builder: ProbeBuilder
    original: Any
    source: Source


def _has_own_method(instance: object, name: str) -> bool:
    """Return whether `instance` shadows the method `name` of its class, other than by `patch`."""
    method = getattr(instance, "__dict__", {}).get(name)
    return method is not None and installation.get_binding(method) is None


class _Proxy(ProxyBase):
    """The first base of a proxy's class. The second is the class of the original."""

    def __init_subclass__(cls) -> None:
        """Keep the original class from seeing the subclass."""

    def __del__(self) -> None:
        """Keep the original class's finalizer from running."""

    def __getattribute__(self, name: str) -> Any:
        builder, original, source = _get_state(self)
        cls = type(original)
        if name == "__class__":
            return cls
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, property) or (
            type(member) is FunctionType and not _has_own_method(original, name)
        ):
            builder.guard_constant(member, source.select_class().select_attribute(name))
            builder.guards.add_value(ValueGuard(source, False, _has_own_method, (name,)))
            return member.__get__(self, cls)
        if (value := getattr(original, name, _MISSING)) is _MISSING:
            builder.guards.add_value(ValueGuard(source, False, hasattr, (name,)))
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
        return builder.bind_value(value, source.select_attribute(name))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        raise_unmatched(f"it assigns to the attribute {name}")

    def __delattr__(self, name: str) -> None:
        raise_unmatched(f"it deletes the attribute {name}")


class _ModuleProxy(_Proxy):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        builder, module, source = _get_state(self)
        builder.guard_call(module, source)
        if isinstance(module, nn.SyncBatchNorm) and sync.is_synchronized(module):
            builder.guard_constant(module.process_group, source.select_attribute("process_group"))
            builder.synchronized_calls.append(Ranks(module.process_group))
            return sync.run_locally(self, *args, **kwargs)
        return type(module).forward(self, *args, **kwargs)


def _get_state(proxy: _Proxy) -> _ProxyState:
    state: _ProxyState = object.__getattribute__(proxy, "__dict__")["state"]
    return state


def evaluate_guarded[T](proxy: Any, query: Callable[[Any], T]) -> T:
    """Return `query` of the object for which recorded code got `proxy`, and guard the result."""
    if not isinstance(proxy, _Proxy):
        return query(proxy)
    builder, original, source = _get_state(proxy)
    builder.guards.add_value(ValueGuard(source, result := query(original), query))
    return result


@cache
def _make_proxy_class(cls: type) -> type:
    base = _ModuleProxy if issubclass(cls, nn.Module) else _Proxy
    metaclass: Callable[..., type] = type(cls)
    return metaclass(cls.__name__, (base, cls), {"__module__": __name__})


def _make_proxy(state: _ProxyState) -> object:
    if isinstance(state.original, nn.SyncBatchNorm):
        is_synchronized = sync.is_synchronized(state.original)
        guard = ValueGuard(state.source, is_synchronized, sync.is_synchronized)
        state.builder.guards.add_value(guard)
        if is_synchronized:
            is_fusable = sync.has_primkey_collectives(state.original)
            guard = ValueGuard(state.source, is_fusable, sync.has_primkey_collectives)
            state.builder.guards.add_value(guard)
            if not is_fusable:
                raise_unmatched("it contains a SyncBatchNorm that runs PyTorch's collectives")
    try:
        cls: Any = type(state.original)
        proxy: Any = object.__new__(_make_proxy_class(cls))
    except TypeError:
        raise_unmatched(
            f"it reads a {type(state.original).__name__}, whose state cannot be guarded"
        )
    object.__getattribute__(proxy, "__dict__")["state"] = state
    return proxy
