"""Reads a call's arrays into descriptors with symbolic sizes, and guards their signature.

A *signature* is what selects the code of a call: the library, dtypes, device, rank, stride order,
the axes of size 1, and the normalized width or channel count. The other sizes are symbolic.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from primkey.primitives import settings
from primkey.primitives.arrays import ArrayFields, TracedArray
from primkey.primitives.arrays.overlap import compute_byte_range
from primkey.primitives.keys import NormDesc, TensorDesc
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.arg_table import ShapeClass, get_arg_spec
from primkey.primitives.lowering.symbolic_descs import make_tensor_desc, replace_fields
from primkey.primitives.trace.symbolic import get_example_value, is_symbolic, specialize_value
from primkey.primitives.trace.tracer import ObjectRef, Tracer

from .validation import InspectedArrays

type TracedArrays = dict[str, TracedArray]


class TracedCall(NamedTuple):
    """The arrays of a call, by argument name, and the shape of its x."""

    inspected: InspectedArrays
    arrays: TracedArrays
    dims: tuple[int, ...]


def list_variable_axes(desc: NormDesc) -> Container[int]:
    """Return the axes of x whose sizes are not part of the signature of `desc`."""
    if settings.is_verbose() or not desc.src.size:  # the log names each exact problem
        return ()
    return desc.variable_axes


def read_arrays(
    tracer: Tracer,
    references: Mapping[str, ObjectRef],
    inspected: InspectedArrays,
    variable_axes: Container[int],
    desc: NormDesc | None = None,
) -> TracedCall:
    """Guard that the arrays of each call are like those that `inspected` describes and `desc`
    has validated, at any size on the `variable_axes` of x, and that their storage covers them.
    """
    array_backend = inspected.array_backend
    x_fields = array_backend.read_array(tracer, references["x"])
    dims = tuple(
        tracer.declare_size(size) if axis in variable_axes else specialize_value(size)
        for axis, size in enumerate(x_fields.dims)
    )
    sized_desc = desc and replace_fields(desc, src=_resize_dense(desc.src, dims))
    arrays = {}
    for arg_name, reference in references.items():
        fields = x_fields if arg_name == "x" else array_backend.read_array(tracer, reference)
        example = inspected.input_descs[arg_name]
        match get_arg_spec(arg_name).shape_class:
            case ShapeClass.FULL | ShapeClass.BROADCAST | ShapeClass.ROTARY:
                expected_dims = _match_trailing_dims(example, dims)
            case ShapeClass.PER_GROUP:
                group_dims = (
                    arg_table.get_per_group_dims(sized_desc, arg_name) if sized_desc else ()
                )
                expected_dims = _match_trailing_dims(example, group_dims)
            case _:
                expected_dims = example.dims
        for actual, expected in zip(fields.dims, expected_dims, strict=True):
            tracer.guard_equal(actual, expected)
        if fields.strides is None:
            tensor = arg_table.make_dense_desc(expected_dims, example.dtype)
        else:
            strides = _read_strides(tracer, fields, example, expected_dims, bool(variable_axes))
            tensor = make_tensor_desc(expected_dims, example.dtype, strides)
        _require_storage(get_arg_spec(arg_name).public_name, fields, tensor)
        arrays[arg_name] = TracedArray(reference, tensor, fields.address, fields.strides)
    return TracedCall(inspected, arrays, dims)


def _resize_dense(tensor: TensorDesc, dims: tuple[int, ...]) -> TensorDesc:
    if not any(map(is_symbolic, dims)):
        return tensor
    return arg_table.make_dense_desc(dims, tensor.dtype, arg_table.get_memory_order(tensor))


def _match_trailing_dims(example: TensorDesc, dims: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of `example`, with the symbolic size of `dims` where it is not 1."""
    aligned = ((1,) * example.rank + dims)[len(dims) :]
    return tuple(
        size if size == 1 or not is_symbolic(symbol) else symbol
        for size, symbol in zip(example.dims, aligned, strict=True)
    )


def _read_strides(
    tracer: Tracer, fields: ArrayFields, example: TensorDesc, dims: tuple[int, ...], may_vary: bool
) -> tuple[int, ...]:
    """Return the strides in elements, each as a product of sizes where the example's is one.

    Lowering then compares most strides without a guard. Only the gap of a view is a variable.
    """
    assert fields.strides is not None
    strides = [0] * example.rank
    dense_stride = 1
    for axis in sorted(range(example.rank), key=lambda axis: abs(example.strides[axis])):
        if example.dims[axis] == 1:
            continue
        actual, example_stride = fields.strides[axis], example.strides[axis]
        if not (may_vary and example_stride):
            stride = example_stride
        elif example_stride == get_example_value(dense_stride):
            stride = dense_stride
        else:
            sign = 1 if example_stride > 0 else -1
            stride = sign * tracer.declare_size(sign * actual // fields.stride_unit)
        tracer.guard_equal(actual, stride * fields.stride_unit)
        strides[axis] = stride
        if example_stride:
            dense_stride = abs(stride) * dims[axis]
    return tuple(strides)


def _require_storage(name: str, fields: ArrayFields, tensor: TensorDesc) -> None:
    """Raise unless the storage of a PyTorch tensor covers its extent."""
    if fields.storage is None or not tensor.size:
        return
    offset_bytes = fields.storage.offset * (tensor.dtype.bits // 8)
    required_bytes = offset_bytes + compute_byte_range(tensor)[1]
    if fields.storage.size_bytes < required_bytes:
        raise RuntimeError(
            f"{name} needs a storage of {required_bytes} bytes, but its storage has "
            f"{fields.storage.size_bytes}: it was freed or resized"
        )
    if fields.address <= offset_bytes:
        raise RuntimeError(f"{name} has no memory: its storage has a null data pointer")


def bind_desc(desc: NormDesc, call: TracedCall) -> NormDesc:
    """Return `desc` with the sizes and strides of the arrays of `call`."""
    return substitute_arrays(desc, call.dims, {n: array.desc for n, array in call.arrays.items()})


def substitute_arrays(
    desc: NormDesc, dims: tuple[int, ...], input_descs: arg_table.TensorDescs
) -> NormDesc:
    """Return `desc` for an x of shape `dims`, with the tensors that `input_descs` has.

    Any other tensor becomes dense, in the memory order that it has in `desc`.
    """

    def get_tensor(arg_name: str, original: TensorDesc) -> TensorDesc:
        if arg_name in input_descs:
            return arg_table.expand_rank(input_descs[arg_name], len(dims))
        if original.is_host_scalar:
            return original
        return arg_table.make_dense_desc(dims, original.dtype, arg_table.get_memory_order(original))

    # With a residual, the x of a backward pass is the saved sum, and `src` is the forward pass's x.
    has_own_x = desc.is_forward or desc.residual is None
    return arg_table.replace_op_tensors(
        desc,
        get_tensor,
        src=get_tensor("x" if has_own_x else "src", desc.src),
        dst=get_tensor("y" if desc.is_forward else "dy", desc.dst),
        residual=desc.residual and get_tensor("residual", desc.residual),
    )
