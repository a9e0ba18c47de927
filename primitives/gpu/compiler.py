"""Compiles a kernel key into a cubin. This needs no GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from primkey.primitives.codegen.kernel_args import count_arg_slots
from primkey.primitives.codegen.operand_terms import count_pass_slots
from primkey.primitives.errors import DeviceError
from primkey.primitives.keys import (
    GpuTarget,
    GpuVariant,
    KernelKey,
    NormKernel,
    OperandReducer,
    Transposer,
)

from .families import KernelFamily, get_family
from .kernel_names import format_kernel_name
from .params import (
    OPERAND_PASS_THREADS,
    TRANSPOSE_MAX_THREADS,
    ChannelNormParams,
    LayerNormParams,
    OperandPassParams,
    RegisterNormParams,
    StridedNormParams,
    TransposeParams,
    make_flat_class,
)
from .resources import list_launch_bounds

try:
    from .codegen.cubin import get_stack_frame_bytes
    from .codegen.frontend import compile_cubin
    from .kernels import operand_reducer, transpose
    from .kernels.channel_norm import kernel as channel_norm
    from .kernels.common import KernelFunction
    from .kernels.layer_norm import backward as layer_norm_backward
    from .kernels.layer_norm import forward as layer_norm_forward
    from .kernels.register_norm import kernel as register_norm
    from .kernels.strided_norm import backward as strided_norm_backward
    from .kernels.strided_norm import forward as strided_norm_forward
except ImportError as error:
    raise DeviceError(f"compiling for a GPU needs primkey's `cuda` extra: {error}") from error

MAX_TOLERATED_SPILL_BYTES = 32


class KernelBuilder(NamedTuple):
    """How to build the kernels of one family, and the class of their launch parameters."""

    build_kernel: Callable[[NormKernel, GpuVariant], KernelFunction]
    params_class: type[NamedTuple]


def _build_layer_norm(kernel: NormKernel, variant: GpuVariant) -> KernelFunction:
    if kernel.backward:
        return layer_norm_backward.build_kernel(kernel, variant)
    return layer_norm_forward.build_kernel(kernel, variant)


def _build_strided_norm(kernel: NormKernel, variant: GpuVariant) -> KernelFunction:
    if kernel.backward:
        return strided_norm_backward.build_kernel(kernel, variant)
    return strided_norm_forward.build_kernel(kernel, variant)


KERNEL_BUILDERS = {
    KernelFamily.LAYER_NORM: KernelBuilder(_build_layer_norm, LayerNormParams),
    KernelFamily.REGISTER_NORM: KernelBuilder(register_norm.build_kernel, RegisterNormParams),
    KernelFamily.CHANNEL_NORM: KernelBuilder(channel_norm.build_kernel, ChannelNormParams),
    KernelFamily.STRIDED_NORM: KernelBuilder(_build_strided_norm, StridedNormParams),
}


def compile_kernel(key: KernelKey) -> bytes:
    """Return the cubin of `key`, under the largest launch bound that does not spill registers."""
    kernel = key.kernel
    target = key.target
    variant = key.config
    assert isinstance(kernel, NormKernel | OperandReducer | Transposer)
    assert isinstance(target, GpuTarget) and isinstance(variant, GpuVariant)
    name = format_kernel_name(kernel, variant)
    if isinstance(kernel, Transposer):
        function = transpose.build_kernel(kernel.item_bytes)
        return compile_cubin(
            function, name, 2, TransposeParams, TRANSPOSE_MAX_THREADS, target, variant
        )
    if isinstance(kernel, OperandReducer):
        function = operand_reducer.build_kernel(kernel, variant)
        slot_count = count_pass_slots(kernel)
        return compile_cubin(
            function, name, slot_count, OperandPassParams, OPERAND_PASS_THREADS, target, variant
        )
    builder = KERNEL_BUILDERS[get_family(kernel, variant)]
    function = builder.build_kernel(kernel, variant)
    argument_count = count_arg_slots(kernel)
    params_class = make_flat_class(builder.params_class)
    for max_threads in list_launch_bounds(kernel, variant):
        cubin = compile_cubin(
            function, name, argument_count, params_class, max_threads, target, variant
        )
        # The next bound would leave one row per SM, which costs more than a few spills.
        fits_two_rows = max_threads == 2 * variant.row_threads
        if get_stack_frame_bytes(cubin) <= (MAX_TOLERATED_SPILL_BYTES if fits_two_rows else 0):
            break
    return cubin
