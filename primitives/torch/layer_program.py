"""The host program of a torch.nn norm layer, which replaces its Python code in eager mode.

The first call of a signature also runs PyTorch's `forward`. If that raises, no program is kept.
Otherwise the program gives y the dtype and the strides of that result.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from primkey.primitives.api import validation
from primkey.primitives.api.forward_pass import trace_forward
from primkey.primitives.api.traced_arrays import list_variable_axes, read_arrays
from primkey.primitives.arrays import torch_queries
from primkey.primitives.arrays.torch_internals import any_requires_grad
from primkey.primitives.dispatch.native_entry import LazyEntry
from primkey.primitives.errors import UnsupportedError
from primkey.primitives.keys import NormDesc
from primkey.primitives.lowering import support
from primkey.primitives.lowering.arg_table import Stage, get_arg_spec
from primkey.primitives.trace.arguments import guard_arguments
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from . import interception
from .attribute_reader import AttributeReader, is_computed_attribute
from .call_spec import CallSpec, build_desc, has_storage, is_supported_tensor
from .fork_safety import call_torch_ops
from .layer_backend import LayerBackend, MemoryOrder, find_memory_order
from .layer_calls import add_batch_axis, get_default_eps, run_layer_call
from .layer_kinds import ATTRIBUTE_NAMES, LayerCall, LayerKind
from .memory_format import is_channels_last, to_memory_order
from .observation import Observation, make_shallow_copy, observe_call, replace_if_misaligned

type References = dict[str, ObjectRef]  # by argument name


class LayerKey:
    """Selects a list of programs. It is hashed by identity, which costs least.

    With `keeps_channels_last`, group and instance norm keep that layout even if PyTorch would not.
    """

    def __init__(self, kind: LayerKind, keeps_channels_last: bool = False) -> None:
        self.kind = kind
        self.keeps_channels_last = keeps_channels_last


class _StagedCall(NamedTuple):
    """A call that needs Python code around its kernel.

    Attributes:
        y_order: The memory order of y, or None for that of x.
        converts_x: Whether x is first copied to that order.
        clones_x: Whether the kernel must save a copy of x, because PyTorch does not save x itself.
    """

    spec: CallSpec
    is_unbatched: bool
    y_order: MemoryOrder | None
    converts_x: bool
    clones_x: bool

    def run_stages(self, names: tuple[str, ...], momentum: float | None, *values: Tensor) -> Any:
        """Return y, or None if no kernel runs the call."""
        tensors = dict(zip(names, values, strict=True))
        if self.clones_x:
            tensors["x"] = call_torch_ops(Tensor.clone, tensors["x"])
        if self.converts_x and self.y_order:
            tensors["x"] = to_memory_order(tensors["x"], self.y_order)
        return run_layer_call(self._launch_kernel, self.spec, tensors, momentum, self.is_unbatched)

    def _launch_kernel(self, spec: CallSpec, tensors: dict[str, Tensor], momentum: object) -> Any:
        y_order = None if self.is_unbatched else self.y_order
        return _kernel_entry.call((spec, y_order), tensors, momentum)


def _get_examples(tracer: Tracer, references: References) -> dict[str, Tensor]:
    return {name: cast(Tensor, tracer.get_example(each)) for name, each in references.items()}


def _trace_kernel(
    tracer: Tracer, key: tuple[CallSpec, MemoryOrder | None], arguments: list[ObjectRef]
) -> object:
    spec, y_order = key
    tensors, momentum = arguments
    names = cast(dict[str, Tensor], tracer.get_example(tensors))
    variables = guard_arguments(tracer, [tensors], {(0, name) for name in names})
    references = {name: variables[0, name] for name in names}
    return _trace_launch(tracer, spec, references, momentum, LayerBackend(y_order))


_kernel_entry = LazyEntry(_trace_kernel)


def _validate_call(
    spec: CallSpec, tensors: Mapping[str, Tensor], backend: LayerBackend
) -> tuple[NormDesc, validation.InspectedArrays] | None:
    """Return the descriptors of a call, or None if no kernel runs it."""
    try:
        inspected = validation.inspect_arrays(tensors)._replace(array_backend=backend)
        support.require_support(desc := build_desc(spec, inspected.input_descs))
    except (TypeError, ValueError, UnsupportedError):
        return None
    return desc, inspected


def _trace_launch(
    tracer: Tracer, spec: CallSpec, references: References, momentum: object, backend: LayerBackend
) -> object:
    if (validated := _validate_call(spec, _get_examples(tracer, references), backend)) is None:
        return NotImplemented
    desc, inspected = validated
    scalars = {"momentum": tracer.query_python(float, momentum)} if desc.running else {}
    return trace_forward(tracer, desc, references, inspected, scalars)


def _compute_cumulative_momentum(batch_counter: Tensor) -> float:
    return 1 / (int(batch_counter) + 1)


def _guard_unsupported(tracer: Tracer, references: References) -> bool:
    """Return whether a tensor is of a kind that no kernel takes, and if so, guard that it stays."""
    for name, tensor in _get_examples(tracer, references).items():
        if name != "batches" and not is_supported_tensor(tensor):
            tracer.guard_class(references[name])
            if type(tensor) in (Tensor, nn.Parameter):
                tracer.guard_object(tracer.query_python(is_supported_tensor, references[name]))
            return True
    return False


def _run_with_computed_tensors(
    key: LayerKey, names: tuple[str, ...], layer: nn.Module, *arguments: object
) -> Any:
    """Evaluate the properties `names` exactly once, since a parametrization may have state."""
    cls = next(
        base
        for base in type(layer).__mro__
        if not any(is_computed_attribute(base, name) for name in names)
    )
    attributes = vars(layer) | {name: getattr(layer, name) for name in names}
    return entry.call(key, make_shallow_copy(cls, attributes), *arguments)


def _trace_layer(tracer: Tracer, key: LayerKey, arguments: list[ObjectRef]) -> object:
    """Record a layer's call. A program that returns None leaves such calls to PyTorch."""
    layer_ref, x_ref, post_ops_ref = arguments
    if interception.query_is_intercepted(tracer):
        retry = interception.call_without_modes
        return tracer.call_python(retry, None, entry.call, key, *arguments)
    references = {"x": x_ref}
    reader = AttributeReader(tracer, layer_ref, variable_names=("momentum",))
    layer = cast(nn.Module, tracer.get_example(layer_ref))
    function = tracer.guard_object(tracer.query_attribute(functional, key.kind.function_name))
    if (
        function is not key.kind.function
        or type(layer).__getattr__ is not interception.MODULE_GETATTR
        or _guard_unsupported(tracer, references)
    ):
        return None
    if names := tuple(n for n in ATTRIBUTE_NAMES.values() if is_computed_attribute(type(layer), n)):
        return tracer.call_python(_run_with_computed_tensors, key, names, *arguments)

    x = cast(Tensor, tracer.get_example(x_ref))
    call = None
    with suppress(AttributeError, TypeError):  # PyTorch reports a missing or invalid attribute
        eps = get_default_eps(x) if reader.eps is None else reader.eps
        call = key.kind.describe_call(reader, x)
    if call is None or not x.numel() or not isinstance(eps, int | float):
        return NotImplemented
    references |= {name: each for name, each in call.tensors.items() if each is not None}
    if not all(isinstance(reference, ObjectRef) for reference in references.values()):
        return NotImplemented
    if _guard_unsupported(tracer, references):
        return None
    post_ops = cast(str, tracer.guard_object(post_ops_ref))
    spec = CallSpec(call.kind, call.extent, float(eps), post_ops, None, False)
    return _trace_described_call(tracer, key, layer, call, spec, references)


def _trace_described_call(
    tracer: Tracer,
    key: LayerKey,
    layer: nn.Module,
    call: LayerCall,
    spec: CallSpec,
    references: References,
) -> object:
    tensors = _get_examples(tracer, references)
    x, backend = tensors["x"], LayerBackend()
    has_own_update = call.kind == "instance" and "running_mean" in tensors
    if not _is_valid_counter(tensors) or not _read_tensors(tracer, call, spec, references, backend):
        return NotImplemented
    torch_queries.guard_autocast(tracer, x.device.type)
    is_recorded = _guard_gradient_flags(tracer, references, backend)
    statistics = [t for name, t in tensors.items() if get_arg_spec(name).stage is Stage.STATISTICS]
    observed_x = replace_if_misaligned(x)
    observation = _observe_original(key.kind, layer, tensors, observed_x)
    if observation is None or (is_recorded and statistics and any_requires_grad(*statistics)):
        return NotImplemented

    y = observation.result
    spec = spec._replace(dtype=None if y.dtype is x.dtype else y.dtype)
    keeps_layout = key.keeps_channels_last and call.kind not in ("layer", "rms")
    y_order = None if keeps_layout and is_channels_last(x) else find_memory_order(y)
    converts_x = y_order is not None and not backend.guard_x_order(tracer, references["x"], y_order)
    clones_x = is_recorded and not (converts_x or observation.is_saved(observed_x))
    momentum = call.momentum
    if momentum is None and "running_mean" in tensors:
        counter = references.get("batches")
        momentum = tracer.query_python(_compute_cumulative_momentum, counter) if counter else 0.0
    if converts_x or clones_x or call.is_unbatched or has_own_update:
        staged = _StagedCall(spec, call.is_unbatched, y_order, converts_x, clones_x)
        return tracer.call_python(
            staged.run_stages, tuple(references), momentum, *references.values()
        )
    backend.y_order = y_order
    return _trace_launch(tracer, spec, references, momentum, backend)


def _is_valid_counter(tensors: Mapping[str, Tensor]) -> bool:
    """Return whether a kernel can increment the batch counter, if there is one."""
    if (counter := tensors.get("batches")) is None:
        return True
    is_int64_scalar = type(counter) is Tensor and counter.dtype is torch.int64 and not counter.dim()
    return is_int64_scalar and counter.device == tensors["x"].device and has_storage(counter)


def _read_tensors(
    tracer: Tracer, call: LayerCall, spec: CallSpec, references: References, backend: LayerBackend
) -> bool:
    """Guard the signature of the call, and return whether a kernel runs it.

    It raises for a freed storage, which PyTorch's operators may dereference.
    """
    tensors = _get_examples(tracer, references)
    kernel_tensors = add_batch_axis(tensors) if call.is_unbatched else dict(tensors)
    if call.kind == "instance" and "running_mean" in tensors:
        del kernel_tensors["running_mean"], kernel_tensors["running_variance"]
    if (validated := _validate_call(spec, kernel_tensors, backend)) is None:
        return False
    desc, inspected = validated
    variable_axes = list_variable_axes(desc)
    if call.is_unbatched or len(kernel_tensors) < len(tensors):
        try:
            inspected = validation.inspect_arrays(tensors)._replace(array_backend=backend)
        except (TypeError, ValueError):
            return False
    if call.is_unbatched:
        variable_axes = range(1, tensors["x"].dim())
    read_arrays(tracer, references, inspected, variable_axes)
    return True


def _guard_gradient_flags(tracer: Tracer, references: References, backend: LayerBackend) -> bool:
    """Return whether autograd records the call. What PyTorch saves also depends on x's flag."""
    is_recorded = backend.query_needs_autograd(tracer, [*references.values()])
    if is_recorded:
        tracer.guard_object(tracer.query_attribute(references["x"], "requires_grad"))
    return is_recorded


def _observe_original(
    kind: LayerKind, layer: nn.Module, tensors: Mapping[str, Tensor], x: Tensor
) -> Observation | None:
    """Run PyTorch's `forward` on copies of the running statistics. Return None if it raises."""
    attributes = vars(layer) | {
        ATTRIBUTE_NAMES[name]: tensor.clone()
        for name, tensor in tensors.items()
        if get_arg_spec(name).is_written
    }
    copy = make_shallow_copy(type(layer), attributes)
    try:
        return observe_call(kind.torch_class.forward, copy, x)
    except Exception:  # the caller runs the same code again, and that raises
        return None


# `entry.call(key, layer, x, post_ops)` returns y, or None if PyTorch's code must run. Nothing has
# been written then.
entry = LazyEntry(_trace_layer)
