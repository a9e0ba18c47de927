"""The forward pass of a validated call, which the functions, `prepare` and the layers share."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from primkey.primitives.dispatch import dispatcher
from primkey.primitives.keys import NormDesc, PropKind
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.arg_table import get_arg_spec
from primkey.primitives.lowering.support import get_no_gradient_reason
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from .backward_pass import ForwardSignature
from .input_snapshots import create_detector
from .primitive import Scalars, check_problem, trace_planned_copies, trace_primitive
from .results import NormResult, ResultSignature
from .traced_arrays import TracedArrays, TracedCall, list_variable_axes, read_arrays
from .validation import InspectedArrays, require_gradient


def trace_forward(
    tracer: Tracer,
    desc: NormDesc,
    references: Mapping[str, ObjectRef],
    inspected: InspectedArrays,
    scalars: Scalars,
    variable_axes: Container[int] | None = None,
    frozen: frozenset[str] = frozenset(),
    result_names: Sequence[str] = (),
) -> object:
    """Record `desc` on the arrays `references`, and return y, or a `NormResult` for training.

    The program serves any size on `variable_axes`, by default all that a signature leaves open.
    `backward` of the result omits the gradients of `frozen`. If there are `result_names`, a tuple
    of those outputs replaces the `NormResult`.
    """
    check_problem(desc)
    if variable_axes is None:
        variable_axes = list_variable_axes(desc)
    call = read_arrays(tracer, references, inspected, variable_axes, desc)
    array_backend = inspected.array_backend
    has_full_output = desc.prop is not PropKind.forward_inference
    array_backend.guard_interception(tracer, [*references.values()])
    is_recorded = array_backend.query_needs_autograd(tracer, [*references.values()])
    if not (is_recorded or has_full_output):
        return trace_primitive(tracer, desc, call, scalars)["y"].reference
    if is_recorded:
        from . import autograd

        if any(get_arg_spec(arg_name).is_output for arg_name in references):
            raise ValueError(
                "out=, sum_out= and scale_out= cannot be used while autograd is recording"
            )
        require_gradient(desc)
        autograd.check_recordable(tracer, call)
        check_problem(desc := dispatcher.to_training_desc(desc))
    buffers = trace_primitive(tracer, desc, call, scalars)
    saved_args = arg_table.map_saved_args(buffers, arg_table.needs_src(desc))
    saved_arrays = tuple(buffers[name].reference for name in saved_args.values())
    forward = ForwardSignature(desc, list(saved_args), list(scalars))
    scalar_values = tuple(scalars.values())
    if is_recorded:
        autograd.trace_recording(tracer, forward, call, buffers, saved_arrays, scalar_values)
    if not has_full_output:
        return buffers["y"].reference
    if result_names:
        return _list_references(buffers, result_names)
    detector = (
        None if get_no_gradient_reason(desc) else create_detector(array_backend, inspected.device)
    )
    overwrite_error = _explain_overwritten_input(call, saved_args) if desc.src.size else None
    signature = ResultSignature(forward, detector, frozen, overwrite_error)
    outputs = _list_references(buffers, NormResult.OUTPUT_NAMES)
    return tracer.call_python(
        NormResult, signature, outputs, saved_arrays, call.dims, scalar_values
    )


def trace_planned_forward(
    tracer: Tracer,
    desc: NormDesc,
    references: Mapping[str, ObjectRef],
    inspected: InspectedArrays,
    scalars: Scalars,
    output_names: Sequence[str],
) -> None:
    """Record a compiled graph's forward pass into the `output_names` among `references`."""
    check_problem(desc)
    call = read_arrays(tracer, references, inspected, list_variable_axes(desc), desc)
    outputs = {name: call.arrays.pop(name) for name in output_names}
    buffers = trace_primitive(tracer, desc, call, scalars, planned_outputs=outputs)
    outputs = {name: planned for name, planned in outputs.items() if name in buffers}
    trace_planned_copies(tracer, call, outputs, {name: buffers[name].reference for name in outputs})


def _list_references(buffers: TracedArrays, names: Sequence[str]) -> tuple[ObjectRef | None, ...]:
    return tuple(buffers[name].reference if name in buffers else None for name in names)


def _explain_overwritten_input(call: TracedCall, saved_args: Mapping[str, str]) -> str | None:
    """Return an error message if `call` runs in place on an array that the backward pass reads."""
    for output_name, output in call.arrays.items():
        spec = get_arg_spec(output_name)
        for backward_name, forward_name in saved_args.items() if spec.may_alias else ():
            saved = call.arrays.get(forward_name)
            if forward_name != output_name and saved and saved.address == output.address:
                saved_name = get_arg_spec(backward_name).public_name
                return (
                    f"backward needs {saved_name}, which the forward pass overwrote as "
                    f"{spec.public_name}"
                )
    return None
