"""Selects the inputs that the layer norm kernels hold in registers, for them and their planner."""

from __future__ import annotations

from primkey.primitives.keys import Access, GpuVariant, NormKernel
from primkey.primitives.lowering.arg_table import Stage, get_arg_spec
from primkey.primitives.lowering.operand_grads import list_unread_operands
from primkey.primitives.utils.integer_math import ceil_div

# The most registers of a thread for the raw bits of a row and of its weights.
MAX_FORWARD_INPUT_REGISTERS = 80
MAX_BACKWARD_INPUT_REGISTERS = 48
MAX_EARLY_LOAD_THREADS = 256  # per row. Wider rows leave few blocks on an SM.


def list_column_args(kernel: NormKernel, variant: GpuVariant) -> list[str]:
    """List the inputs that vary along a row but are shared between rows, such as the weights."""
    skipped_args = [*variant.staged, *list_unread_operands(kernel)]
    if kernel.backward and not kernel.post_ops:  # only their gradients depend on the bias
        skipped_args.append("bias")
    return [
        operand.role
        for operand in kernel.operands
        if operand.access is Access.contiguous
        and get_arg_spec(operand.role).is_parameter
        and operand.role not in skipped_args
    ]


def is_light_kernel(kernel: NormKernel, variant: GpuVariant) -> bool:
    """Return whether `kernel` is an RMS norm with at most one column argument and no rope.

    Its forward pass does not prefetch later rows. It nearly saturates memory without that, and the
    branch would add 5% to the time of a single row.
    """
    return not (kernel.centered or kernel.rotations or len(list_column_args(kernel, variant)) > 1)


def list_early_column_args(kernel: NormKernel, variant: GpuVariant) -> list[str]:
    """List the column arguments that a thread with a single row loads together with x.

    That hides their latency, but takes registers from the other rows in flight. A pre-op's operand
    is consumed at once, and the row's registers then hold only the result.
    """
    if not (variant.aligned and variant.resident):
        return []
    column_args = list_column_args(kernel, variant)
    dtypes = {operand.role: operand.dtype for operand in kernel.operands}
    register_count = variant.unroll * sum(
        ceil_div(variant.vector * dtypes[arg_name].bits, 32)
        for arg_name in (*variant.staged, *column_args)
    )
    if kernel.backward:
        has_room = register_count <= MAX_BACKWARD_INPUT_REGISTERS
    else:
        has_room = variant.row_threads * variant.cluster <= MAX_EARLY_LOAD_THREADS and (
            len(column_args) <= len(variant.staged)
            or (register_count <= MAX_FORWARD_INPUT_REGISTERS)
        )
    return [
        arg_name
        for arg_name in column_args
        if has_room or get_arg_spec(arg_name).stage is Stage.PRE_OP
    ]
