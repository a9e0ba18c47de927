"""Copies between arrays: by a transpose kernel where one applies, or by the array library."""

from __future__ import annotations

from primkey.primitives.arrays import ArrayBackend, Device, TracedArray
from primkey.primitives.keys import TensorDesc
from primkey.primitives.lowering.transpose import TransposeLayout, match_transpose
from primkey.primitives.trace.tracer import Tracer

from . import dispatcher


def find_transpose(
    device: Device, result: TensorDesc, source: TensorDesc
) -> TransposeLayout | None:
    """Return the layout of the copy from `source` to `result`, if a loaded kernel can make it."""
    layout = match_transpose(source, result)
    return (
        layout if layout and dispatcher.load_transpose_kernels(layout.item_bytes, device) else None
    )


def trace_copy(
    tracer: Tracer,
    array_backend: ArrayBackend,
    device: Device,
    result: TracedArray,
    source: TracedArray,
    is_direct: bool = True,
) -> None:
    """Record a copy between disjoint arrays. Unless `is_direct`, no kernel can address them."""
    if is_direct and (layout := find_transpose(device, result.desc, source.desc)):
        dispatcher.get_backend(device).trace_transpose_launch(
            tracer, layout, source.address, result.address, array_backend, device
        )
    else:
        tracer.call_python(array_backend.copy_array, result.reference, source.reference)
