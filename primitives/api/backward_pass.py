"""The backward pass of a forward call, which `backward`, autograd and compiled graphs share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from primkey.primitives import settings
from primkey.primitives.arrays import Array, TracedArray
from primkey.primitives.cache import CompileDisabledError
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.keys import NormDesc, PropKind
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.arg_table import PRIMAL_NAMES, ShapeClass, get_arg_spec
from primkey.primitives.lowering.operand_grads import COEFFICIENT_ARGS
from primkey.primitives.trace.tracer import ObjectRef, Tracer
from primkey.serial import replace

from . import validation
from .primitive import Scalars, check_problem, lower_call, trace_planned_copies, trace_primitive
from .traced_arrays import TracedCall, list_variable_axes, read_arrays, substitute_arrays
from .validation import InspectedArrays

type GradientRefs = dict[str, ObjectRef]  # by the name of the input that each belongs to


class Gradients(NamedTuple):
    """The gradient of each input, with its shape and dtype, or None.

    `residual` is the same array as `x` if their dtypes are equal and there are no pre-ops.
    """

    x: Array
    weight: Array | None
    bias: Array | None
    residual: Array | None
    operands: tuple[Array | None, ...]
    pre_operands: tuple[Array | None, ...] = ()


class ForwardSignature:
    """What a backward pass needs to know of the forward calls of one signature, at any size.

    `desc` is that of one such call. `saved_names` and `scalar_names` give the order of the saved
    arrays and the scalars, by their names in the backward kernel.
    """

    def __init__(
        self, desc: NormDesc, saved_names: Sequence[str], scalar_names: Sequence[str]
    ) -> None:
        self.desc = desc
        self.saved_names = tuple(saved_names)
        self.scalar_names = tuple(scalar_names)


class BackwardArguments(NamedTuple):
    """The arguments of a backward program, in order. `dsum` and `out` may be None."""

    saved_arrays: ObjectRef
    forward_dims: ObjectRef
    scalars: ObjectRef
    dy: ObjectRef
    dsum: ObjectRef
    out: ObjectRef


def trace_saved_backward(
    tracer: Tracer, forward: ForwardSignature, arguments: BackwardArguments, frozen: frozenset[str]
) -> GradientRefs:
    """Record the backward pass of a call of `forward`, without the gradients of `frozen`."""
    saved_arrays, forward_dims, scalars, dy, dsum, out = arguments
    # The forward program built these three tuples, so their lengths are known.
    references = {
        name: tracer.query_item(saved_arrays, index)
        for index, name in enumerate(forward.saved_names)
    }
    scalar_refs = {
        name: tracer.query_item(scalars, index) for index, name in enumerate(forward.scalar_names)
    }
    dims = tracer.query_ints(forward_dims, forward.desc.src.rank)
    references["dy"] = dy
    for arg_name, reference in (("dsum", dsum), ("dx", out)):
        if tracer.get_example(reference) is None:
            tracer.guard_object(reference)
        else:
            references[arg_name] = reference
    example_dims = tuple(map(tracer.get_value, dims))
    inspected = validation.inspect_references(tracer, references)
    desc = _build_backward_desc(forward.desc, example_dims, inspected.input_descs, frozen)
    call, frozen = _read_backward_call(tracer, desc, references, inspected, frozen)
    for size, expected in zip(dims, call.dims, strict=True):
        tracer.guard_equal(size, expected)
    return _trace_gradients(tracer, _select_prop_kind(desc, frozen), call, scalar_refs, frozen)


def trace_planned_backward(
    tracer: Tracer,
    forward_desc: NormDesc,
    references: Mapping[str, ObjectRef],
    output_names: Sequence[str],
) -> None:
    """Record a compiled graph's backward pass into the `output_names` among `references`."""
    frozen = frozenset(
        arg_name
        for arg_name in arg_table.get_differentiable_descs(forward_desc)
        if arg_table.get_grad_name(arg_name) not in output_names
    )
    inspected = validation.inspect_references(tracer, references)
    input_descs = {n: each for n, each in inspected.input_descs.items() if n not in output_names}
    desc = _build_backward_desc(forward_desc, forward_desc.src.dims, input_descs, frozen)
    call, frozen = _read_backward_call(tracer, desc, references, inspected, frozen, output_names)
    outputs = {name: call.arrays.pop(name) for name in output_names}
    gradients = _trace_gradients(tracer, _select_prop_kind(desc, frozen), call, {}, frozen, outputs)
    results = {name: gradients[PRIMAL_NAMES[name]] for name in output_names}
    trace_planned_copies(tracer, call, outputs, results)


def _build_backward_desc(
    forward_desc: NormDesc,
    dims: tuple[int, ...],
    input_descs: arg_table.TensorDescs,
    frozen: frozenset[str],
) -> NormDesc:
    """Validate the arrays of a backward pass whose forward pass had an x of shape `dims`."""
    for arg_name, dtype in (("dy", None), ("dsum", None), ("dx", forward_desc.src.dtype)):
        if arg_name in input_descs:
            validation.require_like(arg_name, input_descs[arg_name], dims, dtype)
    if "dsum" in input_descs and forward_desc.residual is None:
        raise ValueError("dsum is the gradient of x + residual, but the call had no residual")
    if dims != forward_desc.src.dims:
        forward_desc = dispatcher.resize_desc(forward_desc, dims)
    desc = replace(forward_desc, prop=PropKind.backward, dst=input_descs["dy"])
    if desc.src.size:
        _require_saved_descs(input_descs, arg_table.get_arg_descs(desc))
    check_problem(_select_prop_kind(desc, frozen))
    return desc


def _select_prop_kind(desc: NormDesc, frozen: frozenset[str]) -> NormDesc:
    is_data_only = frozen and not arg_table.get_differentiable_descs(desc, frozen)
    return replace(desc, prop=PropKind.backward_data) if is_data_only else desc


def _require_saved_descs(
    input_descs: arg_table.TensorDescs, expected_descs: arg_table.TensorDescs
) -> None:
    """Raise if a saved array has changed its shape, or x its dtype, since the forward pass.

    `tensor.data = other` replaces a saved tensor without incrementing its version counter.
    """
    for arg_name, actual in input_descs.items():
        expected = expected_descs.get(arg_name)
        if expected is None or arg_name in PRIMAL_NAMES:
            continue
        if arg_table.expand_rank(actual, expected.rank).dims != expected.dims:
            raise RuntimeError(
                f"{arg_name} has shape {actual.dims}, but had {expected.dims} in the forward pass"
            )
        if arg_name in ("x", "src") and actual.dtype is not expected.dtype:
            raise RuntimeError(
                f"x has type {actual.dtype}, but had {expected.dtype} in the forward pass"
            )


def _read_backward_call(
    tracer: Tracer,
    desc: NormDesc,
    references: Mapping[str, ObjectRef],
    inspected: InspectedArrays,
    frozen: frozenset[str],
    output_names: Sequence[str] = (),
) -> tuple[TracedCall, frozenset[str]]:
    """Guard the arrays. Return them, and the parameters whose gradients the kernel can omit.

    A logged problem does not say which parameters are frozen unless all are, so `primkey warm`
    builds the kernel for every gradient. That kernel is the fallback if compilation is disabled.
    """
    call = read_arrays(tracer, references, inspected, list_variable_axes(desc), desc)
    if not output_names:
        inspected.array_backend.guard_interception(tracer, [*references.values()])
    if frozen and settings.is_compile_disabled():
        input_descs = {n: d for n, d in inspected.input_descs.items() if n not in output_names}
        for candidate in (frozen, frozenset[str]()):
            exact_desc = substitute_arrays(
                _select_prop_kind(desc, candidate), desc.src.dims, input_descs
            )
            layout, _ = lower_call(exact_desc, input_descs, inspected.needs_copy, candidate)
            with suppress(CompileDisabledError):
                if layout is not None:
                    dispatcher.load_kernels(layout, inspected.device)
                return call, candidate
    return call, frozen


def _trace_gradients(
    tracer: Tracer,
    desc: NormDesc,
    call: TracedCall,
    scalars: Scalars,
    frozen: frozenset[str],
    planned_outputs: Mapping[str, TracedArray] | None = None,
) -> GradientRefs:
    buffers = trace_primitive(tracer, desc, call, scalars, frozen, planned_outputs)
    gradients = {"residual": buffers["dx"].reference} if desc.residual else {}
    for grad_name, buffer in buffers.items():
        spec = get_arg_spec(grad_name)
        if spec.is_output and spec.shape_class is ShapeClass.BROADCAST:
            operand = call.arrays[PRIMAL_NAMES[grad_name]]
            gradients[PRIMAL_NAMES[grad_name]] = _reduce_operand_grad(tracer, call, buffer, operand)
        elif spec.is_output and grad_name not in COEFFICIENT_ARGS:
            # The kernel has a dresidual only if it differs from dx.
            gradients[PRIMAL_NAMES[grad_name]] = buffer.reference
    return gradients


def _reduce_operand_grad(
    tracer: Tracer, call: TracedCall, gradient: TracedArray, operand: TracedArray
) -> ObjectRef:
    """Sum the kernel's `gradient` down to the shape and dtype of `operand`."""
    array_backend, device, _, _ = call.inspected
    expanded = arg_table.expand_rank(operand.desc, gradient.desc.rank)
    result = gradient.reference
    if broadcast_axes := tuple(
        axis for axis, size in enumerate(gradient.desc.dims) if size != expanded.dims[axis]
    ):
        reduced = tracer.call_python(array_backend.sum_axes, result, broadcast_axes)
        dense_desc = arg_table.make_dense_like(expanded, expanded.dtype)
        result = array_backend.allocate_array(tracer, dense_desc, device).reference
        tracer.call_python(array_backend.copy_array, result, reduced)
    if operand.desc.rank == gradient.desc.rank:
        return result
    return tracer.call_python(_reshape_array, result, operand.desc.dims)


def _reshape_array(array: Array, dims: tuple[int, ...]) -> Array:
    return array.reshape(dims)
