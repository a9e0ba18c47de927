"""Traces one pass of a norm: the allocation of its outputs, copies of odd views, and its launch."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Mapping
from typing import NamedTuple

from primkey.primitives import settings
from primkey.primitives.arrays import TracedArray
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.dispatch.copy_ops import trace_copy
from primkey.primitives.keys import Access, DataType, NormDesc, PropKind, Sum, TensorDesc
from primkey.primitives.lowering import arg_table, support
from primkey.primitives.lowering.arg_table import ShapeClass, Stage, ValueKind, get_arg_spec
from primkey.primitives.lowering.index_mapping import compute_layout
from primkey.primitives.lowering.layout import ArgLayout, IndexLayout
from primkey.primitives.lowering.operand_pass import list_operand_passes
from primkey.primitives.lowering.rotation import rereads_partners
from primkey.primitives.lowering.symbolic_descs import make_tensor_desc
from primkey.primitives.trace.tracer import ObjectRef, Tracer, convert_to_bits

from .aliasing import check_written_arrays
from .traced_arrays import TracedArrays, TracedCall, bind_desc
from .validation import MIN_SCALE

type Scalars = Mapping[str, ObjectRef | float]  # validated floats, by argument name

_logged_descs: set[NormDesc] = set()


class LoweredCall(NamedTuple):
    """The layout of a call's kernel, or None if x is empty, and the outputs to allocate."""

    layout: IndexLayout | None
    output_descs: arg_table.TensorDescs


def check_problem(desc: NormDesc) -> None:
    """Raise if no kernel runs `desc` here. In verbose mode, print it to stderr on its first use."""
    settings.require_supported_platform()
    support.require_support(desc)
    if settings.is_verbose() and desc not in _logged_descs:
        from primkey.primitives.text import format_line

        _logged_descs.add(desc)
        sys.stderr.write(format_line(desc) + "\n")


def lower_call(
    desc: NormDesc,
    input_descs: arg_table.TensorDescs,
    needs_copy: Collection[str] = (),
    frozen: Collection[str] = (),
) -> LoweredCall:
    """Lower `desc` for the caller's arrays, which include outputs such as `out=`.

    `needs_copy` names the arrays that must be copied whatever their strides, and `frozen` the
    parameters whose gradients a backward pass omits.
    """
    arg_descs = arg_table.get_arg_descs(desc)
    arg_descs |= {name: tensor for name, tensor in input_descs.items() if _is_full_size(name)}
    if "mean_lo" not in input_descs:  # the forward pass had another compute type than dy gives
        arg_descs.pop("mean_lo", None)
    if scale := input_descs.get("scale"):  # one kernel serves an e8m0 array and its bits as uint8
        arg_descs["scale"] = _view_as(scale, arg_descs["scale"].dtype)
    output_descs = {
        arg_name: arg_table.make_dense_like(tensor, tensor.dtype)
        for arg_name, tensor in arg_descs.items()
        if arg_name not in input_descs and not tensor.is_host_scalar
    }
    layout = None
    if desc.src.size:
        layout = compute_layout(desc, arg_descs | output_descs, needs_copy, frozen)
        layout = layout._replace(in_place=any(get_arg_spec(name).may_alias for name in input_descs))
        if scale:  # a temporary has the caller's dtype, so that its copy converts nothing
            scale_layout = layout.arg_layouts["scale"]
            scale_tensor = _view_as(scale_layout.tensor, scale.dtype)
            layout.arg_layouts["scale"] = scale_layout._replace(tensor=scale_tensor)
        output_descs |= {
            arg_name: tensor
            for arg_name, (tensor, access, _) in _collect_arg_layouts(layout).items()
            if access is not Access.number
            and arg_name not in input_descs
            and not _is_full_size(arg_name)
        }
    else:
        output_descs |= arg_table.get_empty_grad_descs(desc, frozen)
    required = {name: each for name, each in output_descs.items() if _needs_allocation(desc, name)}
    return LoweredCall(layout, required)


def _collect_arg_layouts(layout: IndexLayout) -> dict[str, ArgLayout]:
    """Return the arguments of the kernel of `layout`, and those of its operand passes."""
    arg_layouts = dict(layout.arg_layouts)
    for operand_pass in list_operand_passes(layout):
        arg_layouts |= operand_pass.layout.arg_layouts
    return arg_layouts


def _view_as(tensor: TensorDesc, dtype: DataType) -> TensorDesc:
    return make_tensor_desc(tensor.dims, dtype, tensor.strides)


def trace_primitive(
    tracer: Tracer,
    desc: NormDesc,
    call: TracedCall,
    scalars: Scalars,
    frozen: Collection[str] = (),
    planned_outputs: Mapping[str, TracedArray] | None = None,
) -> TracedArrays:
    """Record `desc` on the arrays of `call`, and return those and the outputs by argument name.

    `planned_outputs` are the buffers of a compiled graph, which overlap no input and need no
    version bump. The kernel writes to each that has the layout that it needs.
    """
    if rereads_partners(desc):
        call = _separate_in_place_outputs(call)
    array_backend, device, _, needs_copy = call.inspected
    desc = bind_desc(desc, call)
    input_descs = {arg_name: array.desc for arg_name, array in call.arrays.items()}
    layout, output_descs = lower_call(desc, input_descs, needs_copy, frozen)
    passes = list_operand_passes(layout) if layout else []
    if any(each.needs_coefficients for each in passes) and _overwrites_dy(call):
        # That pass reads dy after dx is stored, so dx goes through a temporary.
        needs_copy = frozenset({*needs_copy, "dx"})
        call = call._replace(inspected=call.inspected._replace(needs_copy=needs_copy))
        layout, output_descs = lower_call(desc, input_descs, needs_copy, frozen)
    if planned_outputs is None:
        check_written_arrays(tracer, call)
    buffers = dict(call.arrays)
    for arg_name, tensor in output_descs.items():
        planned = (planned_outputs or {}).get(arg_name)
        if planned is not None and planned.desc == tensor:
            array_backend.advise_huge_pages(tracer, planned, device)
            buffers[arg_name] = planned
        else:
            buffers[arg_name] = array_backend.allocate_array(tracer, tensor, device, buffers["x"])
    if layout is None:
        _trace_empty_outputs(tracer, call, buffers, output_descs)
    else:
        _trace_launch(tracer, desc, layout, call, buffers, {"eps": desc.eps, **scalars})
    written = [a.reference for name, a in call.arrays.items() if get_arg_spec(name).is_written]
    if written and array_backend.mark_written and planned_outputs is None:
        tracer.call_python(array_backend.mark_written, tuple(written))
    return buffers


def _separate_in_place_outputs(call: TracedCall) -> TracedCall:
    """Return `call` with each output that aliases an input marked as needing a temporary."""
    aliased = {
        arg_name
        for arg_name, output in call.arrays.items()
        if (source := call.arrays.get(get_arg_spec(arg_name).may_alias or ""))
        and source.address == output.address
    }
    needs_copy = call.inspected.needs_copy | aliased
    return call._replace(inspected=call.inspected._replace(needs_copy=needs_copy))


def _overwrites_dy(call: TracedCall) -> bool:
    return "dx" in call.arrays and call.arrays["dx"].address == call.arrays["dy"].address


def _trace_launch(
    tracer: Tracer,
    desc: NormDesc,
    layout: IndexLayout,
    call: TracedCall,
    buffers: TracedArrays,
    scalars: Scalars,
) -> None:
    """Record the launch, with a temporary for each buffer whose layout the kernel cannot use."""
    array_backend, device, _, needs_copy = call.inspected
    reads_y = any(isinstance(op, Sum) for op in desc.attrs.post_ops)
    arg_words = {}
    copies_out = []
    for arg_name, (kernel_desc, access, _) in _collect_arg_layouts(layout).items():
        if access is Access.number:
            arg_words[arg_name] = _get_scalar_bits(tracer, scalars[arg_name])
            continue
        if (buffer := buffers.get(arg_name)) is None:
            arg_words[arg_name] = 0  # the kernel skips an optional output whose pointer is null
            continue
        is_direct = arg_name not in needs_copy
        if is_direct and arg_table.expand_rank(buffer.desc, kernel_desc.rank) == kernel_desc:
            arg_words[arg_name] = buffer.address
            continue
        temporary = array_backend.allocate_array(tracer, kernel_desc, device)
        arg_words[arg_name] = temporary.address
        spec = get_arg_spec(arg_name)
        if arg_name in call.arrays and (not spec.is_output or (arg_name == "y" and reads_y)):
            trace_copy(tracer, array_backend, device, temporary, buffer, is_direct)
        if spec.is_written or arg_name not in call.arrays:
            copies_out.append((buffer, temporary, is_direct))
    dispatcher.trace_launches(tracer, layout, arg_words, array_backend, device)
    for buffer, temporary, is_direct in copies_out:
        trace_copy(tracer, array_backend, device, buffer, temporary, is_direct)


def _get_scalar_bits(tracer: Tracer, value: ObjectRef | float) -> int:
    return (
        tracer.unbox_float_bits(value) if isinstance(value, ObjectRef) else convert_to_bits(value)
    )


def _trace_empty_outputs(
    tracer: Tracer, call: TracedCall, buffers: TracedArrays, output_descs: arg_table.TensorDescs
) -> None:
    """Record the outputs for an empty x: gradients are 0, and computed statistics are NaN.

    Running statistics are not updated.
    """
    scale_descs = {"scale": buffers["scale"].desc} if "scale" in buffers else {}
    for arg_name, tensor in (output_descs | scale_descs).items():
        spec = get_arg_spec(arg_name)
        source: ObjectRef | float = MIN_SCALE if spec.value_kind is ValueKind.SCALE else 0.0
        if spec.stage is Stage.STATISTICS:
            statistic = buffers.get(arg_table.SAVED_OUTPUT_NAMES[arg_name])
            source = math.nan if statistic is None else statistic.reference
        if tensor.size:
            copy_array = call.inspected.array_backend.copy_array
            tracer.call_python(copy_array, buffers[arg_name].reference, source)


def _is_full_size(arg_name: str) -> bool:
    return get_arg_spec(arg_name).shape_class is ShapeClass.FULL


def _needs_allocation(desc: NormDesc, arg_name: str) -> bool:
    """Return False for the optional outputs, which the kernel skips if their pointer is null."""
    spec = get_arg_spec(arg_name)
    if spec.shape_class is ShapeClass.COUNTER:
        return False
    return desc.prop is not PropKind.forward_inference or spec.stage is not Stage.STATISTICS


def trace_planned_copies(
    tracer: Tracer,
    call: TracedCall,
    planned_outputs: Mapping[str, TracedArray],
    results: Mapping[str, ObjectRef],
) -> None:
    """Record a copy of each of `results` that the kernel did not write to its planned buffer."""
    for arg_name, planned in planned_outputs.items():
        if (result := results[arg_name]) is not planned.reference:
            tracer.call_python(call.inspected.array_backend.copy_array, planned.reference, result)
