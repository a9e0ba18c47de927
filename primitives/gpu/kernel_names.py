"""The symbol names of GPU kernels, which is what Nsight and the PyTorch profiler show."""

from __future__ import annotations

import re

from primkey.primitives.keys import GpuVariant, NormKernel, OperandReducer, Pattern, Transposer

from .families import get_family

_MEMORY_FORMATS = {
    Pattern.rows: "channels_first",
    Pattern.columns: "channels_last",
    Pattern.strided: "channels_first",
}


def format_kernel_name(
    kernel: NormKernel | OperandReducer | Transposer, variant: GpuVariant
) -> str:
    """Return the symbol of `kernel`, such as `primkey_rms_norm_forward_bf16_residual`."""
    if isinstance(kernel, Transposer):
        return f"primkey_transpose_{8 * kernel.item_bytes}bit"
    if isinstance(kernel, OperandReducer):
        return re.sub(r"\W+", "_", f"primkey {kernel.label}")
    algorithm = get_family(kernel, variant).value if kernel.centered else "rms_norm"
    # After the pattern, the label has the direction, the data types and the fused operations.
    _pattern, details = kernel.label.replace(">", " to ").split(" ", 1)
    memory_format = _MEMORY_FORMATS.get(kernel.pattern, "")
    return re.sub(r"\W+", "_", f"primkey {algorithm} {memory_format} {details}")
