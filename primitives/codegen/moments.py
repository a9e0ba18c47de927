"""Numerically stable mean and variance from shifted sums, and the coefficients derived from them.

The variance is computed from sum(x - shift) and sum((x - shift)**2). Cancellation grows with
|mean - shift| / standard deviation, so each short segment is summed about a shift close to its
values. Partial results are combined in two passes: the first finds their common mean
(`CountAndSum`), and the second moves all sums to that shift (`Moments.combine_moments`).

The mean is kept as an unevaluated sum `mean_hi + mean_lo`, so it has more precision than the
compute type. Shifts change only by differences, so constant data gives sums of exactly zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .values import ScalarType, Value, ValueLike, apply_op, clamp_min, fma, make_constant, where


class ShiftedSums(NamedTuple):
    """The sums of `x - shift` and of its square. The caller keeps track of the shift."""

    sum: Value
    sum_of_squares: Value

    @staticmethod
    def make_zero(scalar_type: ScalarType, lanes: int) -> ShiftedSums:
        """Return the sums of no elements."""
        return ShiftedSums(
            make_constant(scalar_type, 0, lanes), make_constant(scalar_type, 0, lanes)
        )

    def accumulate_value(self, deviation: Value, centered: bool = True) -> ShiftedSums:
        """Add `deviation = x - shift`. Unless `centered`, only the squares are summed."""
        new_sum = self.sum + deviation if centered else self.sum
        return ShiftedSums(new_sum, fma(deviation, deviation, self.sum_of_squares))


class Moments(NamedTuple):
    """The sums of `x - shift` and of its square over `element_count` elements."""

    element_count: Value
    shift: Value
    sum: Value
    sum_of_squares: Value

    def compute_sum_about(self, new_shift: Value) -> Value:
        """Return the sum of `x - new_shift`."""
        return fma(self.element_count, self.shift - new_shift, self.sum)

    def compute_shifted_sums(self, new_shift: Value) -> ShiftedSums:
        """Return the sums of `x - new_shift` and of its square."""
        new_sum = self.compute_sum_about(new_shift)
        sum_of_squares = fma(self.shift - new_shift, self.sum + new_sum, self.sum_of_squares)
        return ShiftedSums(new_sum, sum_of_squares)

    def combine_moments(self, partial: Moments) -> Moments:
        """Add the sums of `partial`, whose elements `self.element_count` already includes."""
        return self._add_sums(self.element_count, partial.compute_shifted_sums(self.shift))

    def _add_sums(self, total_count: Value, sums: ShiftedSums) -> Moments:
        """Add `sums` about `self.shift`, and set the element count to `total_count`."""
        return Moments(
            total_count, self.shift, self.sum + sums.sum, self.sum_of_squares + sums.sum_of_squares
        )

    def accumulate_and_recenter(self, added_count: Value, sums: ShiftedSums) -> Moments:
        """Add the `sums` of `added_count` elements about `self.shift`; shift to the new mean."""
        total = self._add_sums(self.element_count + added_count, sums)
        mean = CountAndSum(total.element_count, total.sum).make_centered_moments(self.shift).shift
        return Moments(total.element_count, mean, *total.compute_shifted_sums(mean))

    def is_well_conditioned(self) -> Value:
        """Return whether |mean - shift| is within 1.5 standard deviations, without overflow."""
        count, _, shifted_sum, sum_of_squares = (field.to("f64") for field in self)
        # With d = mean - shift, this is d**2 <= 0.7 * (variance + d**2).
        is_close = shifted_sum * shifted_sum <= count * sum_of_squares * 0.7
        return is_close & (sum_of_squares < math.inf)

    def compute_better_shift(self, any_element: Value) -> Value:
        """Return a shift for a second pass: the mean, or `any_element` if the sum overflowed."""
        is_finite = abs(self.sum) < math.inf
        return where(is_finite, self.shift + self.sum / self.element_count, any_element)

    def compute_mean_variance(self, scalar_type: ScalarType) -> MeanVariance:
        """Return the mean and the biased variance as `scalar_type`."""
        offset = self.sum / self.element_count
        mean_hi = (self.shift + offset).to(scalar_type)
        mean_lo = (self.shift - mean_hi.to(offset.scalar_type)) + offset
        variance = clamp_min(fma(-offset, offset, self.sum_of_squares / self.element_count), 0.0)
        return MeanVariance(
            mean_hi, mean_lo.to(scalar_type), _replace_inf_with_nan(variance.to(scalar_type))
        )


def _replace_inf_with_nan(variance: Value) -> Value:
    """Map an overflowed `variance` to NaN. Infinity would give rstd = 0, and hide the overflow."""
    return variance + (variance - variance)


class CountAndSum(NamedTuple):
    """The first pass of combining `Moments`: the sum of `x - shift`, which gives their mean."""

    element_count: Value
    sum: Value

    @staticmethod
    def make_zero(scalar_type: ScalarType, lanes: int) -> CountAndSum:
        """Return the count and sum of no elements."""
        return CountAndSum(
            make_constant(scalar_type, 0, lanes), make_constant(scalar_type, 0, lanes)
        )

    def accumulate_moments(self, partial: Moments, shift: Value) -> CountAndSum:
        """Add the elements of `partial`. All calls must pass the same `shift`."""
        return CountAndSum(
            self.element_count + partial.element_count, self.sum + partial.compute_sum_about(shift)
        )

    def make_centered_moments(self, shift: Value) -> Moments:
        """Return zero sums about the mean, to which the second pass adds each partial result."""
        mean = fma(self.sum, apply_op("reciprocal", clamp_min(self.element_count, 1.0)), shift)
        return Moments(
            self.element_count, mean, *ShiftedSums.make_zero(mean.scalar_type, mean.lanes)
        )


class MeanVariance(NamedTuple):
    """The mean, as `mean_hi + mean_lo`, and the biased variance."""

    mean_hi: Value
    mean_lo: Value
    variance: Value

    @staticmethod
    def from_mean_variance(mean: Value, variance: Value, scalar_type: ScalarType) -> MeanVariance:
        """Convert to `scalar_type`. `mean_lo` receives the rounding error of `mean`."""
        mean_hi = mean.to(scalar_type)
        mean_lo = (mean - mean_hi.to(mean.scalar_type)).to(scalar_type)
        return MeanVariance(mean_hi, mean_lo, variance.to(scalar_type))

    @property
    def mean(self) -> Value:
        """The mean in f64."""
        return self.mean_hi.to("f64") + self.mean_lo.to("f64")

    def compute_mean_rstd(self, eps: Value, clamp_eps: bool = False) -> MeanRstd:
        """Return the mean and `rstd = 1 / sqrt(variance + eps)`, or with max(variance, eps)."""
        variance = _replace_inf_with_nan(self.variance)
        rstd = apply_op("rsqrt", clamp_min(variance, eps) if clamp_eps else variance + eps)
        return MeanRstd(self.mean_hi, self.mean_lo, rstd)


class MeanRstd(NamedTuple):
    """The coefficients of the normalized value `xhat = ((x - mean_hi) - mean_lo) * rstd`."""

    mean_hi: Value
    mean_lo: Value
    rstd: Value

    def compute_dy_xhat_sum(self, dy_centered_sum: Value, dy_sum: Value) -> Value:
        """Return the sum of `dy * xhat`, from the sums of `dy * (x - mean_hi)` and of `dy`."""
        return fma(-self.mean_lo, dy_sum, dy_centered_sum) * self.rstd

    def compute_scale_shift(self, scale: Value, bias: ValueLike) -> ScaleShift:
        """Fold `mean_lo` and `bias` into one addend, given `scale = rstd * weight`."""
        return ScaleShift(
            self.mean_hi.broadcast_lanes(scale.lanes), scale, fma(-self.mean_lo, scale, bias)
        )


class ScaleShift(NamedTuple):
    """The coefficients of `weight * xhat + bias = (x - mean_hi) * scale + shift`."""

    mean_hi: Value
    scale: Value
    shift: Value


class GradCoefficients(NamedTuple):
    """The part of dx that flows through the statistics: `(x - mean_hi) * scale + shift`."""

    scale: Value
    shift: Value

    @staticmethod
    def from_sums(
        mean_rstd: MeanRstd, element_count: Value, dxhat_sum: Value, dxhat_xhat_sum: Value
    ) -> GradCoefficients:
        """Compute them from the per-group sums of `dxhat = weight * dy` and `dxhat * xhat`."""
        factor = -mean_rstd.rstd / element_count
        scale = factor * dxhat_xhat_sum * mean_rstd.rstd
        return GradCoefficients(scale, fma(-mean_rstd.mean_lo, scale, factor * dxhat_sum))


def split_dx_coefficients(values: Sequence[Value]) -> tuple[ScaleShift, GradCoefficients]:
    """Group `values`, the coefficients of dx in group, instance and batch norm."""
    *scale_shift, grad_scale, grad_shift = values
    return ScaleShift(*scale_shift), GradCoefficients(grad_scale, grad_shift)
