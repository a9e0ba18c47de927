"""Checks that the arrays that a call writes are writable, and overlap only in place."""

from __future__ import annotations

from functools import partial

from primkey.primitives.arrays import TracedArray
from primkey.primitives.arrays.overlap import compute_byte_range, has_overlap, overlaps_itself
from primkey.primitives.keys import DataType, TensorDesc
from primkey.primitives.lowering.arg_table import get_arg_spec
from primkey.primitives.trace.tracer import Tracer

from .traced_arrays import TracedArrays, TracedCall

type _View = tuple[tuple[int, ...], DataType, tuple[int, ...], int]  # dims, dtype, strides, address


def check_written_arrays(tracer: Tracer, call: TracedCall) -> None:
    """Raise if a written array of `call` overlaps itself or another array, or is read-only."""
    written_names = [name for name in call.arrays if get_arg_spec(name).is_written]
    for name in written_names:
        if overlaps_itself(tensor := call.arrays[name].desc):
            public_name = get_arg_spec(name).public_name
            raise ValueError(f"{public_name} overlaps itself: strides {tensor.strides}")
    for name in written_names:
        for other_name in call.arrays:
            if other_name != name:
                _check_pair(tracer, call.arrays, name, other_name)
    for name in written_names:
        reference = call.arrays[name].reference
        if reason := call.inspected.array_backend.query_read_only_reason(tracer, reference):
            raise ValueError(f"{get_arg_spec(name).public_name} {reason}")


def _check_pair(tracer: Tracer, arrays: TracedArrays, written_name: str, other_name: str) -> None:
    written, other = arrays[written_name], arrays[other_name]
    start, end = compute_byte_range(written.desc)
    other_start, other_end = compute_byte_range(other.desc)
    distance = other.address - written.address
    if not (start - other_end < distance) & (distance < end - other_start):
        return

    def is_exact_alias(arg_name: str | None) -> bool:
        array = arrays.get(arg_name or "")
        return array is not None and array.address == written.address and array.desc == written.desc

    # An in-place kernel reads each element before it writes it, so any exact alias is safe.
    spec, other_spec = get_arg_spec(written_name), get_arg_spec(other_name)
    if is_exact_alias(spec.may_alias) and is_exact_alias(other_name) and not other_spec.is_written:
        return
    allowed = f"be exactly {spec.may_alias} or " if spec.may_alias else ""
    message = (
        f"{spec.public_name} must {allowed}overlap no other array, "
        f"but overlaps {other_spec.public_name}"
    )
    # Interleaved views, such as the Q and K of a packed QKV, take NumPy's solver in each call.
    tracer.query_python(partial(_reject_overlap, message), _get_view(written), _get_view(other))


def _get_view(array: TracedArray) -> _View:
    return array.desc.dims, array.desc.dtype, array.desc.strides, array.address


def _reject_overlap(message: str, first: _View, second: _View) -> None:
    *first_fields, first_address = first
    *second_fields, second_address = second
    first_desc, second_desc = TensorDesc(*first_fields), TensorDesc(*second_fields)  # type: ignore[arg-type]
    if has_overlap(first_desc, first_address, second_desc, second_address):
        raise ValueError(message)
