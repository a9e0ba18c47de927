"""The arithmetic of the operand pass, which `lowering/operand_pass.py` describes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from primkey.primitives.keys import OperandReducer, Pattern
from primkey.primitives.lowering.arg_table import get_grad_name
from primkey.primitives.lowering.operand_grads import DX_COEFFICIENT_COUNT

from .fragment import Coord, Fragment
from .kernel_args import KernelArgs, count_arg_slots
from .moments import GradCoefficients, MeanRstd, ScaleShift, split_dx_coefficients
from .values import Value, make_constant

type Indices = list[Value]  # i, j and k, as i32


class _LoopSlots(NamedTuple):
    """The result of `Loop.list_slots`."""

    extent: Value
    multiplier: Value
    shift: Value
    i_step: Value
    j_step: Value
    k_step: Value


_SIZE_SLOT_COUNT = 3
_LOOP_SLOT_COUNT = len(_LoopSlots._fields)


def count_pass_slots(reducer: OperandReducer) -> int:
    """Count the 64-bit launch parameters that `OperandTerms` unpacks."""
    loop_count = reducer.result_loop_count + reducer.term_loop_count
    return count_arg_slots(reducer.norm) + _SIZE_SLOT_COUNT + loop_count * _LOOP_SLOT_COUNT


def _extend(index: Value) -> Value:
    return index.convert("extend", "i64")


def _advance_indices(indices: Indices, loops: Sequence[_LoopSlots], iteration: Value) -> Indices:
    """Return `indices` after `iteration` iterations of the nested `loops`, innermost first."""
    quotient = iteration.to("i32")
    for loop in loops:
        remainder = quotient
        if loop is not loops[-1]:
            # The mask changes nothing, but tells the compiler that one multiplication suffices.
            quotient = (_extend(remainder) * (loop.multiplier & 0xFFFFFFFF) >> loop.shift).to("i32")
            remainder = remainder - quotient * loop.extent.to("i32")
        steps = loop.i_step, loop.j_step, loop.k_step
        indices = [
            index + remainder * step.to("i32") for index, step in zip(indices, steps, strict=True)
        ]
    return indices


class OperandTerms:
    """Locates and computes the terms of the gradients of `reducer.arg_names`.

    `slots` holds the address of each operand of `reducer.norm`, and then `OperandPass.list_slots`.
    """

    def __init__(self, reducer: OperandReducer, slots: Sequence[Value]) -> None:
        self.reducer = reducer
        self.kernel = reducer.norm
        arg_slot_count = count_arg_slots(self.kernel)
        self.kernel_args = KernelArgs(self.kernel, slots[:arg_slot_count])
        self._sample_stride, self._channel_count, self._reduction_size, *loop_slots = slots[
            arg_slot_count:
        ]
        loops = [
            _LoopSlots(*loop_slots[start : start + _LOOP_SLOT_COUNT])
            for start in range(0, len(loop_slots), _LOOP_SLOT_COUNT)
        ]
        self._result_loops = loops[: reducer.result_loop_count]
        self._term_loops = loops[reducer.result_loop_count :]
        self.has_lanewise_coefficients = self.kernel.pattern in (Pattern.columns, Pattern.strided)

    def locate_row(self, row: Value) -> Indices:
        """Return the start of the first segment that the result row `row` sums."""
        return _advance_indices([make_constant("i32", 0)] * 3, self._result_loops, row)

    def locate_term(self, row_start: Indices, term: Value) -> Indices:
        """Return the start of the segment `term` of the row at `row_start`."""
        return _advance_indices(row_start, self._term_loops, term)

    def make_fragment(
        self, segment: Indices, column: Value, lanes: int, valid_lanes: Value | None
    ) -> Fragment:
        """Return the `lanes` elements that start `column` elements into `segment`."""
        i, j, k = segment
        coord = Coord(_extend(i), _extend(j), _extend(k + column.to("i32")), valid_lanes)
        return Fragment(self.kernel_args, coord, lanes)

    def load_coefficients(self, fragment: Fragment) -> list[Value]:
        """Load what `accumulate_terms` needs to know of the reduction groups of `fragment`.

        Unless `has_lanewise_coefficients`, the result serves the fragment's whole segment.
        """
        kernel_args = self.kernel_args
        i, j, k, valid_lanes = fragment.coord
        index, lanes = (k, fragment.lanes) if self.has_lanewise_coefficients else (j, 1)
        sample_start = i * self._sample_stride
        if not self.kernel.is_row_norm:
            return [
                kernel_args.load_value("dx_coefficients", each, lanes, valid_lanes)
                for each in list_saved_indices(sample_start, index, self._channel_count)
            ]
        index += sample_start
        statistics = kernel_args.load_statistics(index, lanes, valid_lanes)
        mean_rstd = kernel_args.compute_mean_rstd(statistics)
        if "dxhat_scale" not in kernel_args:
            return [*mean_rstd]
        sums = (
            kernel_args.load_value(arg_name, index, lanes, valid_lanes)
            if arg_name in kernel_args
            else make_constant(kernel_args.scalar_type, 0)
            for arg_name in ("dxhat_shift", "dxhat_scale")
        )
        element_count = self._reduction_size.to(kernel_args.scalar_type)
        return [*mean_rstd, *GradCoefficients.from_sums(mean_rstd, element_count, *sums)]

    def accumulate_terms(
        self, fragment: Fragment, coefficients: Sequence[Value], sums: list[Value]
    ) -> list[Value]:
        """Add the terms of `fragment` to `sums`, which has one entry per `reducer.arg_names`."""
        normalization: MeanRstd | ScaleShift
        if self.kernel.is_row_norm:
            normalization = MeanRstd(*coefficients[:3])
            grad_coefficients = GradCoefficients(*coefficients[3:]) if coefficients[3:] else None
        else:
            normalization, grad_coefficients = split_dx_coefficients(coefficients)
        grads = fragment.compute_input_grads(normalization, grad_coefficients)
        return fragment.accumulate_named_grads(self.reducer.arg_names, sums, grads)

    def store_grads(self, index: Value, sums: Sequence[Value], valid_lanes: Value | None) -> None:
        """Store `sums` in the gradients, starting at element `index`."""
        for arg_name, total in zip(self.reducer.arg_names, sums, strict=True):
            self.kernel_args.store_value(get_grad_name(arg_name), index, total, valid_lanes)


def list_saved_indices(sample_start: Value, channel: Value, channel_count: Value) -> list[Value]:
    """Return the indices in the argument "dx_coefficients" of the coefficients of `channel`.

    `sample_start` is the sample's index times `channel_count`, or 0 in batch norm.
    """
    first_index = sample_start * DX_COEFFICIENT_COUNT + channel
    return [first_index + channel_count * row for row in range(DX_COEFFICIENT_COUNT)]
