"""Recognizes copies that are batched matrix transposes, at which array libraries are slow."""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.keys import TensorDesc

from .arg_table import get_memory_order

MIN_TRANSPOSE_SIDE = 8
# For smaller matrices, and for copies that are all overhead, the library's own copy is as fast.
MIN_MATRIX_ELEMENTS = 256
MIN_ELEMENTS = 4096
MAX_ELEMENTS = 8 << 30  # so that a GPU can count rows and tiles in 31 bits


class TransposeLayout(NamedTuple):
    """A batch of `outer_count` x `inner_count` matrices. Pitches and strides are in bytes.

    Each matrix is row-major in the source, and column-major in the result.
    """

    item_bytes: int
    row_count: int
    source_pitch: int
    column_count: int
    result_pitch: int
    inner_count: int
    inner_source_stride: int
    inner_result_stride: int
    outer_count: int
    outer_source_stride: int
    outer_result_stride: int


class _Axis(NamedTuple):
    size: int
    source_stride: int
    result_stride: int


def _merge_axes(source: TensorDesc, result: TensorDesc) -> list[_Axis]:
    """Return the fewest axes that describe both tensors, innermost first, with byte strides."""
    item_bytes = source.dtype.bits // 8
    axes: list[_Axis] = []
    for index in reversed(get_memory_order(result)):
        size = source.dims[index]
        source_stride = source.strides[index] * item_bytes
        result_stride = result.strides[index] * item_bytes
        if (
            axes
            and source_stride == (inner := axes[-1]).source_stride * inner.size
            and result_stride == inner.result_stride * inner.size
        ):
            axes[-1] = inner._replace(size=inner.size * size)
        elif size > 1:
            axes.append(_Axis(size, source_stride, result_stride))
    return axes


def match_transpose(source: TensorDesc, result: TensorDesc) -> TransposeLayout | None:
    """Return the layout of the copy from `source` to `result`, if a transpose kernel suits it."""
    is_same_type = (source.dims, source.dtype) == (result.dims, result.dtype)
    if not (is_same_type and MIN_ELEMENTS <= source.size <= MAX_ELEMENTS):
        return None
    item_bytes = source.dtype.bits // 8
    rows, *other_axes = _merge_axes(source, result)
    columns = next((axis for axis in other_axes if axis.source_stride == item_bytes), None)
    if columns is None or rows.result_stride != item_bytes or len(other_axes) > 3:
        return None
    if (
        min(rows.size, columns.size) < MIN_TRANSPOSE_SIDE
        or rows.size * columns.size < MIN_MATRIX_ELEMENTS
    ):
        return None
    other_axes.remove(columns)
    inner, outer, *_ = *other_axes, _Axis(1, 0, 0), _Axis(1, 0, 0)
    return TransposeLayout(
        item_bytes,
        rows.size,
        rows.source_stride,
        columns.size,
        columns.result_stride,
        *inner,
        *outer,
    )
