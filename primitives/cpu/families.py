"""Identifies the kernel family of a normalization kernel, for the planner and the compiler."""

from __future__ import annotations

from enum import Enum

from primkey.primitives.keys import CpuVariant, NormKernel, Pattern


class KernelFamily(Enum):
    """A normalization algorithm, implemented by the `cpu.kernels` module of the same name."""

    # Layer and RMS norm of rows that fit in registers, with the row width compiled in.
    SHORT_ROWS = "short_rows"
    # The backward pass of layer and RMS norm of longer rows.
    LAYER_BACKWARD = "layer_backward"
    # The backward pass of group, instance and batch norm.
    CHANNEL_BACKWARD = "channel_backward"
    # Layer and RMS norm across a strided axis, in both directions.
    STRIDED = "strided"
    # The forward pass of every other norm.
    FORWARD = "forward"


def get_family(kernel: NormKernel, variant: CpuVariant | None) -> KernelFamily:
    """Return the family that implements `variant` of `kernel`."""
    if variant is not None:
        return KernelFamily.SHORT_ROWS
    if kernel.pattern is Pattern.strided:
        return KernelFamily.STRIDED
    if not kernel.backward:
        return KernelFamily.FORWARD
    is_layer = kernel.pattern is Pattern.layer
    return KernelFamily.LAYER_BACKWARD if is_layer else KernelFamily.CHANNEL_BACKWARD
