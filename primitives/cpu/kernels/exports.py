"""Maps a kernel key to the numba functions that its object file exports."""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.cpu.codegen.frontend import Int64
from primkey.primitives.cpu.families import KernelFamily, get_family
from primkey.primitives.cpu.params import KERNEL_SYMBOL
from primkey.primitives.keys import (
    CpuTarget,
    CpuVariant,
    NormKernel,
    OperandReducer,
    ThreadRuntime,
    Transposer,
)

from . import (
    channel_backward,
    forward,
    layer_backward,
    operand_reducer,
    scheduler,
    short_rows,
    transpose,
)
from .context import KernelFunction
from .kernel_builder import KernelBuilder
from .strided import backward as strided_backward
from .strided import forward as strided_forward


def _build_strided_kernel(builder: KernelBuilder) -> KernelFunction:
    if builder.kernel.backward:
        return strided_backward.build_kernel(builder)
    return strided_forward.build_kernel(builder)


KERNEL_BUILDERS: dict[KernelFamily, Callable[[KernelBuilder], KernelFunction]] = {
    KernelFamily.SHORT_ROWS: short_rows.build_kernel,
    KernelFamily.LAYER_BACKWARD: layer_backward.build_kernel,
    KernelFamily.CHANNEL_BACKWARD: channel_backward.build_kernel,
    KernelFamily.STRIDED: _build_strided_kernel,
    KernelFamily.FORWARD: forward.build_kernel,
}


def build_exports(
    kernel: NormKernel | OperandReducer | ThreadRuntime | Transposer,
    variant: CpuVariant | None,
    target: CpuTarget,
) -> dict[str, Callable[..., Int64]]:
    """Return the functions of `kernel`, by symbol."""
    if isinstance(kernel, ThreadRuntime):
        return scheduler.build_scheduler()
    if isinstance(kernel, OperandReducer):
        return {KERNEL_SYMBOL: operand_reducer.build_kernel(kernel, target)}
    if isinstance(kernel, Transposer):
        return {KERNEL_SYMBOL: transpose.build_kernel(kernel.item_bytes)}
    build_kernel = KERNEL_BUILDERS[get_family(kernel, variant)]
    return {KERNEL_SYMBOL: build_kernel(KernelBuilder(kernel, target, variant))}
