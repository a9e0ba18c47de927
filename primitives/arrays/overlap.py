"""Tests whether arrays overlap in memory, from their addresses and strides alone."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from primkey.primitives.keys import TensorDesc
from primkey.primitives.lowering.arg_table import is_dense

# The candidate solutions that `np.shares_memory` may try before an overlap is assumed.
_MAX_WORK = 100_000


def compute_byte_range(tensor: TensorDesc) -> tuple[int, int]:
    """Return the start and end of the bytes that `tensor` spans, relative to its address."""
    if not tensor.size:
        return 0, 0
    item_bytes = tensor.dtype.bits // 8
    if is_dense(tensor):
        return 0, tensor.size * item_bytes
    last_offsets = [
        (size - 1) * stride * item_bytes
        for size, stride in zip(tensor.dims, tensor.strides, strict=True)
    ]
    start = sum(offset for offset in last_offsets if offset < 0)
    return start, sum(offset for offset in last_offsets if offset > 0) + item_bytes


def overlaps_itself(tensor: TensorDesc) -> bool:
    """Return True unless each stride exceeds the span of all axes with smaller strides."""
    if is_dense(tensor):
        return False
    inner_span = 0
    for stride, size in sorted(zip(map(abs, tensor.strides), tensor.dims, strict=True)):
        if size > 1 and stride <= inner_span:
            return bool(tensor.size)
        inner_span += stride * (size - 1)
    return False


def _make_address_view(tensor: TensorDesc, address: int) -> np.typing.NDArray[np.void]:
    """Return a NumPy view of `address`. It is never dereferenced, so it may be GPU memory."""
    item_bytes = tensor.dtype.bits // 8
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": tensor.dims,
        "strides": tuple(stride * item_bytes for stride in tensor.strides),
        "typestr": f"|V{item_bytes}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def has_overlap(
    first: TensorDesc, first_address: int, second: TensorDesc, second_address: int
) -> bool:
    """Return whether two arrays share a byte. It is exact for the Q and K of a packed QKV too."""
    if not (first.size and second.size):
        return False
    views = _make_address_view(first, first_address), _make_address_view(second, second_address)
    try:
        return bool(np.shares_memory(*views, max_work=_MAX_WORK))
    except np.exceptions.TooHardError:
        return True
