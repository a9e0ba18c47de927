"""Stand-ins for descriptors whose sizes are symbolic, which a record's constructor would reject.

A stand-in has a record's fields and properties. It is not validated, and has no bytes or hash.
"""

from __future__ import annotations

from primkey.primitives.keys import DataType, FormatKind, TensorDesc
from primkey.primitives.trace.symbolic import SymInt
from primkey.serial import fields, replace

_PLAIN_FIELDS = {
    "blocks": (),
    "padding": (),
    "padded_offsets": (),
    "offset": 0,
    "format": FormatKind.blocked,
    "extra": None,
}


class _SymbolicTensorDesc(TensorDesc):
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorDesc):
            return NotImplemented
        return (self.dtype, self.dims, self.strides) == (other.dtype, other.dims, other.strides)


def make_tensor_desc(
    dims: tuple[int, ...], dtype: DataType, strides: tuple[int, ...]
) -> TensorDesc:
    """Return `TensorDesc(dims, dtype, strides)`, or its stand-in if any number is symbolic."""
    if SymInt not in map(type, dims + strides):
        return TensorDesc(dims, dtype, strides)
    pairs = zip(dims, strides, strict=True)
    strides = tuple([0 if type(size) is int and size == 1 else stride for size, stride in pairs])
    stand_in = object.__new__(_SymbolicTensorDesc)
    vars(stand_in).update(_PLAIN_FIELDS, dims=dims, dtype=dtype, strides=strides)
    return stand_in


def _is_stand_in(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_stand_in, value))
    return type(value) is _SymbolicTensorDesc or hasattr(value, "_has_symbolic_fields")


def replace_fields[T](record: T, **changes: object) -> T:
    """Return `replace(record, **changes)`, or a stand-in if any field would be one."""
    values = {field.name: getattr(record, field.name) for field in fields(record)} | changes
    if not any(map(_is_stand_in, values.values())):
        return replace(record, **changes)
    stand_in = object.__new__(type(record))
    vars(stand_in).update(values, _has_symbolic_fields=True)
    return stand_in
