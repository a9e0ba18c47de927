"""The forward pass of all five norms in float64, with error bounds."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from .call import Array, Call, Outputs
from .intervals import Interval, get_finite_range, round_to_dtype, to_float64
from .op_chains import apply_ops
from .quantization import dequantize_input, quantize_output


@dataclass(frozen=True)
class ReductionGroups:
    """Describes which elements of x share a mean and a variance.

    Attributes:
        shape: x as (sample, group, channel in the group, spatial). In layer and RMS norm, there is
            one group, whose channels are the normalized axes.
        reduced_axes: The axes of `shape` that the statistics reduce over.
        stats_shape: The shape of the mean and the variance in the public API.
    """

    shape: tuple[int, int, int, int]
    reduced_axes: tuple[int, ...]
    stats_shape: tuple[int, ...]

    @classmethod
    def from_call(cls, call: Call) -> ReductionGroups:
        """Return the reduction groups of `call`."""
        dims = call.x.shape
        if call.kind in ("layer", "rms"):
            axes = call.normalized_axes
            leading_dims, trailing_dims = dims[: axes.start], dims[axes.stop :]
            shape = (math.prod(leading_dims), 1, math.prod(dims[axes]), math.prod(trailing_dims))
            return cls(shape, (2,), leading_dims + trailing_dims)
        batch_size, channel_count, *spatial_dims = dims
        group_count = call.groups if call.kind == "group" else channel_count
        channels_per_group = channel_count // max(group_count, 1)
        shape = (batch_size, group_count, channels_per_group, math.prod(spatial_dims))
        if call.kind == "batch":
            return cls(shape, (0, 2, 3), (group_count,))
        return cls(shape, (2, 3), (batch_size, group_count))

    @property
    def group_size(self) -> int:
        """The number of elements in each reduction group."""
        return math.prod(self.shape[axis] for axis in self.reduced_axes)

    @property
    def weight_shape(self) -> tuple[int, int, int]:
        """The shape in which weight and bias broadcast to `shape`."""
        _, group_count, channels_per_group, _ = self.shape
        return group_count, channels_per_group, 1

    def compute_mean(self, values: Array) -> Array:
        """Return the mean of `values` in each reduction group, keeping the reduced axes."""
        return to_float64(values.sum(self.reduced_axes, keepdims=True) / self.group_size)

    def reshape_statistic(self, statistic: Array) -> Array:
        """Reshape a mean or variance so that it broadcasts to `shape`."""
        shape = [1 if axis in self.reduced_axes else size for axis, size in enumerate(self.shape)]
        return to_float64(statistic).reshape(shape)

    def reshape_parameter(self, parameter: Array | None, default: float) -> Array:
        """Reshape a weight or bias so that it broadcasts to `shape`. None gives `default`."""
        if parameter is None:
            return to_float64(default)
        return to_float64(parameter).reshape(self.weight_shape)


@dataclass(frozen=True, eq=False)
class Normalized:
    """`xhat = (x - mean) / std` and its statistics, which broadcast to `groups.shape`.

    Attributes:
        std: `sqrt(variance + eps)`.
        may_overflow: Where an intermediate value may overflow the compute type.
        xhat_radius: How far the error of the pre-ops may move `xhat`.
        mean_radius: How far it may move `mean`, relative to `std`.
        variance_radius: How far it may move `variance`, relative to `std**2`.
        rstd_radius: How far it may move `1 / std`, relative to that value.
    """

    groups: ReductionGroups
    xhat: Array
    mean: Array
    variance: Array
    std: Array
    may_overflow: Array
    xhat_radius: Array | float = 0.0
    mean_radius: Array | float = 0.0
    variance_radius: Array | float = 0.0
    rstd_radius: Array | float = 0.0


@np.errstate(all="ignore")
def compute_outputs(
    call: Call, sum: Array | None = None, scale: Array | None = None
) -> Outputs[Interval]:
    """Return the expected outputs of `call`, before the final rounding to their data types.

    y depends on two outputs that are rounded earlier: the residual `sum` and a dynamic `scale`.
    Pass the values that an implementation stored, and y is computed from those.
    """
    normalized = normalize_input(call, sum)
    y = apply_ops(call.post_ops, apply_affine(call, normalized), call)
    y, dynamic_scale = quantize_output(call, y, scale)
    mean, variance = _compute_statistic_intervals(call, normalized)
    running_mean, running_variance = _compute_running_statistics(
        call, mean, variance, normalized.groups.group_size
    )
    return Outputs(
        y=y,
        sum=None if call.residual is None else _compute_residual_sum(call, call.residual),
        scale=dynamic_scale,
        mean=None if call.kind == "rms" else mean,
        variance=variance,
        running_mean=running_mean,
        running_variance=running_variance,
    )


def make_input_interval(call: Call) -> Interval:
    """Return the input of the first pre-op: x, dequantized in the compute type."""
    x = Interval.from_exact(dequantize_input(call))
    return x if call.src_scale is None else x.add_tolerance(call.rounding_error)


def normalize_input(call: Call, stored_sum: Array | None) -> Normalized:
    """Normalize x after the pre-ops or, with a residual, the rounded sum of the two."""
    if call.residual is not None and stored_sum is not None:
        return _normalize_values(call, stored_sum)
    if call.pre_ops:
        if call.residual is None:
            x = apply_ops(call.pre_ops, make_input_interval(call), call)
        else:
            x = _compute_residual_sum(call, call.residual).round_to(call.residual.dtype)
        return _propagate_input_error(call, _normalize_values(call, x.value), x.radius)
    if call.residual is None:
        return _normalize_values(call, dequantize_input(call))
    residual_sum = _compute_residual_sum(call, call.residual).value.astype(call.compute_dtype)
    return _normalize_values(call, round_to_dtype(residual_sum, call.residual.dtype))


def _propagate_input_error(call: Call, normalized: Normalized, input_radius: Array) -> Normalized:
    """Return `normalized` with the effect of moving each input by up to `input_radius`."""
    groups = normalized.groups
    radius = input_radius.reshape(groups.shape) / normalized.std
    if call.stats is None:
        magnitude = np.abs(normalized.xhat)
        mean_radius = 0.0 if call.kind == "rms" else groups.compute_mean(radius)
        variance_radius = groups.compute_mean(radius * (2 * magnitude + radius))
        min_variance_ratio = np.maximum(1 - variance_radius, call.eps / normalized.std**2)
        rstd_radius = np.maximum(min_variance_ratio**-0.5 - 1, 1 - (1 + variance_radius) ** -0.5)
        radius = (radius + mean_radius) * (1 + rstd_radius) + magnitude * rstd_radius
        normalized = replace(
            normalized,
            mean_radius=mean_radius,
            variance_radius=variance_radius,
            rstd_radius=rstd_radius,
        )
    may_overflow = normalized.may_overflow | ~np.isfinite(radius)
    return replace(normalized, xhat_radius=radius, may_overflow=may_overflow)


def _normalize_values(call: Call, values: Array) -> Normalized:
    """Normalize each reduction group of `values`, which has the shape of x."""
    groups = ReductionGroups.from_call(call)
    x = to_float64(values).reshape(groups.shape)
    _, compute_max = get_finite_range(call.compute_dtype)

    if call.stats is not None:
        input_mean, input_variance = call.stats
        variance = groups.reshape_statistic(input_variance)
        mean = (
            np.zeros_like(variance) if input_mean is None else groups.reshape_statistic(input_mean)
        )
        std = np.sqrt(np.maximum(variance, call.eps) if call.clamp_eps else variance + call.eps)
        may_overflow = np.abs(x - mean) > compute_max
        return Normalized(groups, (x - mean) / std, mean, variance, std, may_overflow)

    mean = np.zeros_like(groups.compute_mean(x))
    may_overflow = groups.compute_mean(np.abs(x)) * groups.group_size > compute_max
    if call.kind != "rms":
        # The second pass removes the rounding error of the first mean, which grows with |mean|.
        for _ in range(2):
            shift = groups.compute_mean(x)
            x = x - shift
            mean = mean + shift
    # Dividing by the largest magnitude keeps the squares from overflowing float64.
    max_abs = np.abs(x).max(groups.reduced_axes, keepdims=True, initial=1.0)
    max_abs[~np.isfinite(max_abs)] = 1.0
    rms = max_abs * np.sqrt(groups.compute_mean(np.square(x / max_abs)))
    std = (np.maximum if call.clamp_eps else np.hypot)(rms, math.sqrt(call.eps))
    may_overflow |= rms**2 * groups.group_size > compute_max / 4
    return Normalized(groups, x / std, mean, rms**2, std, may_overflow)


def compute_weight(call: Call, groups: ReductionGroups) -> Array:
    """Return `weight_offset + weight`, or 1 without a weight, to broadcast to `groups.shape`."""
    weight = groups.reshape_parameter(call.weight, 1.0)
    return weight if call.weight is None else weight + call.weight_offset


def apply_affine(call: Call, normalized: Normalized) -> Interval:
    """Return `weight * xhat + bias` in the shape of x, with the error allowed before post-ops."""
    weight = compute_weight(call, normalized.groups)
    bias = normalized.groups.reshape_parameter(call.bias, 0.0)
    radius = call.tolerance * (1 + np.abs(weight) * (1 + np.abs(normalized.xhat)) + np.abs(bias))
    radius = radius + np.abs(weight) * normalized.xhat_radius
    radius = np.where(np.isnan(radius), np.inf, radius)
    y = Interval.from_radius(weight * normalized.xhat + bias, radius, normalized.may_overflow)
    return y.with_shape(call.x.shape).allow_overflow(call.compute_dtype)


def _compute_residual_sum(call: Call, residual: Array) -> Interval:
    x = make_input_interval(call)
    if call.pre_ops:
        x = apply_ops(call.pre_ops, x, call)
    if call.pre_ops or call.src_scale is None:  # otherwise x has this tolerance already
        x = x.add_tolerance(call.rounding_error)
    return x.add_interval(Interval.from_exact(residual).add_tolerance(call.rounding_error))


def _compute_statistic_intervals(call: Call, normalized: Normalized) -> tuple[Interval, Interval]:
    """Return mean and variance. The error of either may use all of xhat's bound."""
    groups = normalized.groups
    std = normalized.std
    allows_nan = normalized.may_overflow.any(groups.reduced_axes, keepdims=True) | ~np.isfinite(std)
    mean_rtol = 2.0**-51 if call.src_scale is None else call.rounding_error
    mean_radius = (2 * call.tolerance + normalized.mean_radius) * std
    mean_radius = mean_radius + np.abs(normalized.mean) * mean_rtol
    variance_radius = (2 * call.tolerance + normalized.variance_radius) * std**2
    mean = Interval.from_radius(normalized.mean, mean_radius, allows_nan)
    variance = Interval.from_radius(normalized.variance, variance_radius, allows_nan)
    return mean.with_shape(groups.stats_shape), variance.with_shape(groups.stats_shape)


def _compute_running_statistics(
    call: Call, mean: Interval, variance: Interval, group_size: int
) -> tuple[Interval | None, Interval | None]:
    """Return the running mean and running variance after the update, if `call` has them."""
    if call.update_running is None:
        return None, None

    def compute_moving_average(old: Array, new: Interval, correction: float) -> Interval:
        if group_size == 0:
            return Interval.from_radius(old, 0.0)
        new_term = call.momentum * correction * new.value
        rounding_radius = call.rounding_error * (np.abs(old) + np.abs(new_term))
        radius = call.momentum * correction * new.radius + rounding_radius
        return Interval.from_radius((1 - call.momentum) * old + new_term, radius, new.allows_nan)

    old_mean, old_variance = map(to_float64, call.update_running)
    bessel_correction = group_size / max(group_size - 1, 1)
    return (
        compute_moving_average(old_mean, mean, 1.0),
        compute_moving_average(old_variance, variance, bessel_correction),
    )
