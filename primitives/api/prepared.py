"""`prepare`, which loads a norm's kernels and validates its arguments ahead of the calls."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, cast

from primkey.primitives.arrays import Array, Device, format_device
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.dispatch.native_entry import create_entry, load_interpreter
from primkey.primitives.keys import KernelKey, NormDesc, PropKind, ShapeError
from primkey.primitives.lowering import arg_table, support
from primkey.primitives.lowering.arg_table import ValueKind, get_arg_spec
from primkey.primitives.trace.arguments import Path, guard_arguments
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from . import compile_hooks, functional, validation
from .forward_pass import trace_forward
from .primitive import check_problem, lower_call

_NORM_FUNCTION_NAMES = ("group_norm", "instance_norm", "batch_norm", "layer_norm", "rms_norm")


class Prepared:
    """A norm for arrays with fixed shapes, dtypes, strides and device.

    `inputs` describes the arrays that a call takes, by argument name and in order. `kernels` pairs
    each kernel's key with where it was loaded from: "memory", "disk", "source" or "built". The last
    is the host interpreter.
    """

    def __init__(
        self,
        desc: NormDesc,
        device: Device,
        inputs: arg_table.TensorDescs,
        scalars: dict[str, float],
        kernels: tuple[tuple[KernelKey, str], ...],
    ) -> None:
        self.desc = desc
        self.inputs = inputs
        self.kernels = (*kernels, load_interpreter())
        self._device = device
        self._scalars = scalars
        self._entry = create_entry(self._trace_call)

    def __call__(
        self, *inputs: Array, out: Array = None, sum_out: Array = None, scale_out: Array = None
    ) -> Array:
        if compile_hooks.find_torch_compiler() and compile_hooks.compiler.is_dynamo_compiling():
            compile_hooks.load_hooks()
            return compile_hooks.hooks.call_prepared(
                self, *inputs, out=out, sum_out=sum_out, scale_out=scale_out
            )
        return self._entry(None, inputs, out, sum_out, scale_out)

    def _trace_call(self, tracer: Tracer, _: None, arguments: list[ObjectRef]) -> object:
        inputs, *outputs = map(tracer.get_example, arguments)
        if (count := len(cast(tuple[Array, ...], inputs))) != len(self.inputs):
            raise TypeError(f"this norm takes {', '.join(self.inputs)}; got {count} arrays")
        paths: dict[str, Path] = {name: (0, index) for index, name in enumerate(self.inputs)}
        for position, (name, array) in enumerate(
            zip(("y", "sum", "scale"), outputs, strict=True), 1
        ):
            if array is not None:
                paths[name] = (position,)
        variables = guard_arguments(tracer, arguments, {*paths.values()})
        references = {arg_name: variables[path] for arg_name, path in paths.items()}
        inspected = validation.inspect_references(tracer, references)
        desc = self.desc if self.desc.is_forward else dispatcher.to_training_desc(self.desc)
        self._validate_arrays(desc, inspected)
        is_data_only = self.desc.prop is PropKind.backward_data
        frozen = frozenset(arg_table.get_differentiable_descs(desc) if is_data_only else ())
        return trace_forward(tracer, desc, references, inspected, self._scalars, (), frozen)

    def _validate_arrays(self, desc: NormDesc, inspected: validation.InspectedArrays) -> None:
        """Check the arrays of a call against the prepared descriptors."""
        _, device, input_descs, _ = inspected
        if device != self._device:
            raise ValueError(
                f"this norm was prepared for {format_device(self._device)}, "
                f"but x is on {format_device(device)}"
            )
        for arg_name, expected in (
            self.inputs | ({"y": desc.dst} if "y" in input_descs else {})
        ).items():
            rank = max(expected.rank, input_descs[arg_name].rank) if arg_name != "x" else 0
            expected = arg_table.expand_rank(expected, rank)
            actual = arg_table.expand_rank(input_descs[arg_name], rank)
            validation.require_like(arg_name, actual, expected.dims, expected.dtype)
            if actual.size and actual.strides != expected.strides:
                raise ShapeError(
                    f"{arg_name} was prepared with strides {expected.strides}, got {actual.strides}"
                )
        validation.validate_sum_out(input_descs)
        validation.validate_scale_out(desc, input_descs)
        for op in desc.attrs.post_ops:
            validation.validate_sum_post_op(op, input_descs)


def prepare(norm: Callable[..., Array] | NormDesc, /, *args: Any, **kwargs: Any) -> Prepared:
    """Load a norm's kernels and validate its arguments, ahead of the first call.

    `prepare(group_norm, x, 32, w, b, ...)` takes the function's arguments, and runs nothing.
    `prepare(desc, device="cpu", **scalars)` takes a `NormDesc`, and its host scalars by name.
    """
    if isinstance(norm, NormDesc):
        return _prepare_desc(norm, *args, **kwargs)
    if not any(norm is getattr(functional, name) for name in _NORM_FUNCTION_NAMES):
        raise TypeError(
            f"prepare takes a NormDesc or one of {', '.join(_NORM_FUNCTION_NAMES)}; "
            f"got {validation.format_brief(norm)}"
        )
    x, *other_args = args or (kwargs.pop("x", None),)
    norm(marker := functional.PrepareOnly(x), *other_args, **kwargs)
    desc, (_, device, input_descs, needs_copy), _, scalars = marker.call
    check_problem(desc)
    kernels = _load_kernels(desc, input_descs, needs_copy, device)
    inputs = {
        arg_name: input_descs[arg_name]
        for arg_name in arg_table.get_input_descs(desc)
        if arg_name in input_descs
    }
    return Prepared(desc, device, inputs, scalars, _drop_repeats(kernels))


def _load_kernels(
    desc: NormDesc, input_descs: arg_table.TensorDescs, needs_copy: Collection[str], device: Device
) -> dispatcher.LoadedKernels:
    """Load the norm kernel of `desc`, and the transposes that its arrays need."""
    layout, output_descs = lower_call(desc, input_descs, needs_copy)
    if layout is None:
        return ()
    kernels = dispatcher.load_kernels(layout, device)
    buffer_descs = {n: d for n, d in (input_descs | output_descs).items() if n not in needs_copy}
    for transpose in dispatcher.list_transposes(layout, buffer_descs):
        kernels += dispatcher.load_transpose_kernels(transpose.item_bytes, device)
    return kernels


def _drop_repeats(kernels: dispatcher.LoadedKernels) -> dispatcher.LoadedKernels:
    """Return each kernel key once, with where it was first loaded from."""
    origins: dict[KernelKey, str] = {}
    for key, origin in kernels:
        origins.setdefault(key, origin)
    return tuple(origins.items())


def _prepare_desc(desc: NormDesc, device: object = "cpu", **scalars: float) -> Prepared:
    support.require_support(desc)
    device_index = dispatcher.parse_device(str(device))
    input_descs = arg_table.get_input_descs(desc)
    defaults = {
        arg_name: 0.0 if get_arg_spec(arg_name).value_kind is ValueKind.ZERO_POINT else 1.0
        for arg_name, tensor in input_descs.items()
        if tensor.is_host_scalar
    }
    if desc.running:
        defaults["momentum"] = 0.1
    if unknown := scalars.keys() - defaults.keys():
        known = ", ".join(defaults) or "none"
        raise TypeError(f"this problem has no number {min(unknown)!r}; its numbers are: {known}")
    scalars = {
        arg_name: validation.validate_scalar(arg_name, value)
        for arg_name, value in (defaults | scalars).items()
    }
    pass_descs = [desc] if desc.is_forward else [dispatcher.to_training_desc(desc), desc]
    kernels: dispatcher.LoadedKernels = ()
    for pass_desc in pass_descs:
        arg_descs = arg_table.get_arg_descs(pass_desc)
        passed_descs = {
            name: tensor
            for name, tensor in arg_descs.items()
            if name == "y" or not get_arg_spec(name).is_output
        }
        kernels += _load_kernels(pass_desc, passed_descs, (), device_index)
    array_descs = {name: tensor for name, tensor in input_descs.items() if name not in scalars}
    return Prepared(desc, device_index, array_descs, scalars, _drop_repeats(kernels))
