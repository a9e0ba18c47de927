"""Decides how a backward kernel reduces the gradient of a broadcast operand, and in which pass."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from math import prod

from primkey.primitives.keys import BinaryAlg, Cast, NormKernel, Pattern, TensorDesc
from primkey.primitives.trace.symbolic import select_max
from primkey.primitives.utils.integer_math import ceil_div

from .arg_table import POST_OP_ARG_NAMES, Stage, get_arg_spec

type Axes = Sequence[list[int]]  # the axes of x that each of the indices i, j and k covers

# The least that a layer norm sums into one vector of a gradient. With fewer rows, the partial sums
# take about as much memory as x. With fewer elements, a GPU block has too little work: at 16 rows
# of 128, the backward pass took 2.5 times as long as with the operand pass.
MIN_SUMMED_ROWS, MIN_SUMMED_ELEMENTS = 16, 8192
PASS_INDEX_BITS = 31  # of each index and loop counter of the operand pass
# The outputs of a backward kernel that only the operand pass reads.
COEFFICIENT_ARGS = ("dxhat_shift", "dxhat_scale", "dx_coefficients")
DX_COEFFICIENT_COUNT = 5  # for each channel in the last of those


class GradReduction(Enum):
    """The elements whose terms are summed into one value of an operand's gradient."""

    NONE = auto()
    WEIGHT = auto()  # those that share a weight, in the batch or in one sample: `summed`
    GROUP = auto()  # a reduction group of layer or RMS norm: `group_summed`
    PASS = auto()  # those along any axes, by another kernel: see `operand_pass`


def get_varying_axes(operand: TensorDesc) -> set[int]:
    """Return the axes along which `operand` is not broadcast."""
    return {axis for axis, size in enumerate(operand.dims) if size != 1}


def count_min_summed_rows(row_width: int) -> int:
    """Count the rows per sample from which a layer norm's kernel sums a per-sample gradient."""
    return select_max(MIN_SUMMED_ROWS, ceil_div(MIN_SUMMED_ELEMENTS, row_width))


def select_grad_reduction(
    operand: TensorDesc, dims: Sequence[int], pattern: Pattern, axes: Axes
) -> tuple[GradReduction, list[int]]:
    """Return the reduction of the gradient of `operand`, and the axes of x that its result has.

    x has the shape `dims`. The host sums the result over any of those axes along which `operand`
    is broadcast.
    """
    i_axes, j_axes, k_axes = axes
    all_axes = i_axes + j_axes + k_axes
    varying_axes = get_varying_axes(operand)

    def count_elements(counted_axes: Sequence[int]) -> int:
        return prod(dims[axis] for axis in counted_axes)

    if pattern is Pattern.layer and k_axes and varying_axes and varying_axes.isdisjoint(k_axes):
        return GradReduction.GROUP, i_axes + j_axes
    weight_axes = j_axes if pattern in (Pattern.rows, Pattern.strided) else k_axes
    if varying_axes <= {*weight_axes}:
        return GradReduction.WEIGHT, weight_axes
    if varying_axes <= {*i_axes, *weight_axes} and (
        pattern is not Pattern.layer
        or count_elements(j_axes) >= count_min_summed_rows(count_elements(k_axes))
    ):
        return GradReduction.WEIGHT, i_axes + weight_axes
    if pattern is Pattern.strided and varying_axes.isdisjoint(j_axes):
        return GradReduction.GROUP, i_axes + k_axes
    result_axes = [axis for axis in all_axes if axis in varying_axes]
    summed_axes = [axis for axis in all_axes if axis not in varying_axes]
    if not summed_axes or any(
        count_elements(each) >> PASS_INDEX_BITS for each in (*axes, result_axes, summed_axes)
    ):
        return GradReduction.NONE, all_axes
    return GradReduction.PASS, result_axes


def list_reduced_operands(kernel: NormKernel) -> tuple[str, ...]:
    """Return the arguments whose gradients `kernel` reduces in any way."""
    return kernel.summed + kernel.group_summed


def list_unread_operands(kernel: NormKernel) -> list[str]:
    """Return the addends that end a backward kernel's post-ops, on which no gradient depends."""
    unread = []
    for names, op in reversed([*zip(POST_OP_ARG_NAMES, kernel.post_ops, strict=False)]):
        if kernel.backward and op in (BinaryAlg.add, BinaryAlg.sub):
            unread.append(names.operand)
        elif not isinstance(op, Cast):
            break
    return unread


def split_reduced_grads(kernel: NormKernel) -> tuple[range, range]:
    """Return the indices in `kernel.reduced_grads` that the reduce and the apply pass sum.

    The gradient of a pre-op's operand depends on that of the norm's input, so it comes from the
    apply pass.
    """
    stages = [get_arg_spec(arg_name).stage for arg_name in kernel.reduced_grads]
    split = len(stages) - stages.count(Stage.PRE_OP)
    return range(split), range(split, len(stages))


def has_apply_pass_grads(kernel: NormKernel) -> bool:
    """Return whether the apply pass of `kernel` sums any of `kernel.reduced_grads`."""
    return bool(split_reduced_grads(kernel)[1])


def sums_in_apply_pass(kernel: NormKernel) -> bool:
    """Return whether the apply pass of `kernel` sums anything, by weight or by reduction group."""
    return has_apply_pass_grads(kernel) or bool(kernel.group_summed)
