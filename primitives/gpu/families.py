"""Identifies the kernel family of a normalization kernel, for the planners and the compiler."""

from __future__ import annotations

from enum import Enum

from primkey.primitives.keys import GpuVariant, NormKernel, Pattern


class KernelFamily(Enum):
    """A normalization algorithm, implemented by the `gpu.kernels` package of the same name."""

    # Layer and RMS norm: a warp, block or cluster reduces each row.
    LAYER_NORM = "layer_norm"
    # Group, instance and batch norm with reduction groups that fit in one block's registers.
    REGISTER_NORM = "register_norm"
    # Group, instance and batch norm of any size: two passes through a cp.async pipeline.
    CHANNEL_NORM = "channel_norm"
    # Layer and RMS norm across a strided axis: a block reduces the channels of some positions.
    STRIDED_NORM = "strided_norm"


def get_family(kernel: NormKernel, variant: GpuVariant) -> KernelFamily:
    """Return the family that implements `variant` of `kernel`."""
    if kernel.pattern is Pattern.layer:
        return KernelFamily.LAYER_NORM
    if kernel.pattern is Pattern.strided:
        return KernelFamily.STRIDED_NORM
    return KernelFamily.REGISTER_NORM if variant.is_register_norm else KernelFamily.CHANNEL_NORM
