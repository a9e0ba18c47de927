"""Interval arithmetic on float64 arrays, and the error of a stored result against an interval."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .call import Array, DType

_FLOAT64_MAX = float(np.finfo(np.float64).max)
_get_float_info: Callable[[DType], np.finfo[np.floating]] = ml_dtypes.finfo


def to_float64(values: ArrayLike) -> Array:
    """Convert `values` to float64, which represents every stored data type exactly."""
    return np.asarray(values, np.float64, order="C")


def get_finite_range(dtype: DType) -> tuple[float, float]:
    """Return the lowest and the highest finite value of `dtype`."""
    info = np.iinfo(dtype) if dtype.kind in "iu" else _get_float_info(dtype)
    return float(info.min), float(info.max)


def round_to_dtype(values: ArrayLike, dtype: DTypeLike) -> Array:
    """Round `values` to `dtype`, with ties to even. Integer and fp8 types saturate."""
    target_dtype = np.dtype(dtype)
    result = np.asarray(values)
    if target_dtype.kind in "iu":
        result = np.rint(np.nan_to_num(result))
    if target_dtype.kind in "iu" or target_dtype.itemsize == 1:
        result = np.clip(result, *get_finite_range(target_dtype))
    return np.asarray(result).astype(target_dtype)


@dataclass(frozen=True, eq=False)
class Interval:
    """For each element, the exact `value` and the allowed results: [`low`, `high`], or NaN.

    NaN is allowed where `allows_nan` is true. Where `value` is NaN, nothing else is allowed.
    """

    value: Array
    low: Array
    high: Array
    allows_nan: Array

    @classmethod
    def from_radius(
        cls, value: Array, radius: ArrayLike, allows_nan: Array | bool = False
    ) -> Interval:
        """Return the interval `value ± radius`."""
        margin = np.where(np.isfinite(value), radius, 0.0)
        return cls(value, value - margin, value + margin, np.isnan(value) | allows_nan)

    @classmethod
    def from_exact(cls, values: ArrayLike) -> Interval:
        """Return the interval that allows only `values`."""
        value = to_float64(values)
        return cls(value, value, value, np.isnan(value))

    @property
    def radius(self) -> Array:
        """The largest allowed distance from `value`. It is infinite where NaN is allowed."""
        distance = np.maximum(self.high - self.value, self.value - self.low)
        return np.where(self.allows_nan, np.inf, distance)

    def with_shape(self, shape: tuple[int, ...]) -> Interval:
        """Return the same elements, reshaped to `shape`."""
        return self.rearrange_elements(lambda field: field.reshape(shape))

    def rearrange_elements(self, rearrange: Callable[[Array], Array]) -> Interval:
        """Apply `rearrange`, which moves or selects elements and computes none, to each field."""
        return Interval(*map(rearrange, (self.value, self.low, self.high, self.allows_nan)))

    def add_interval(self, other: Interval) -> Interval:
        """Return the exact sum with `other`."""
        value, low, high = self.value + other.value, self.low + other.low, self.high + other.high
        allows_nan = self.allows_nan | other.allows_nan | np.isnan(low) | np.isnan(high)
        return Interval(value, np.fmin(low, value), np.fmax(high, value), allows_nan)

    def extend_to(self, other: Interval) -> Interval:
        """Return an interval with the same `value` that also allows the results of `other`."""
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        value = np.where(np.isnan(self.value), low, self.value)
        return Interval(value, low, high, self.allows_nan | other.allows_nan)

    def round_to(self, dtype: DType) -> Interval:
        """Return the interval rounded to `dtype`, through float32 if `dtype` is a narrower float.

        An interval that contains a rounding boundary allows the results on both sides of it.
        """

        def round_values(values: Array) -> Array:
            if dtype.itemsize < 4 and dtype.kind not in "iu":
                values = values.astype(np.float32)
            return to_float64(round_to_dtype(values, dtype))

        return self.apply_function(round_values)

    def apply_function(
        self, function: Callable[[Array], Array], critical_points: Iterable[ArrayLike] = ()
    ) -> Interval:
        """Return the image under `function`, which must be monotonic between `critical_points`."""
        value, image_of_low, image_of_high = map(function, (self.value, self.low, self.high))
        low = np.fmin(np.fmin(image_of_low, image_of_high), value)
        high = np.fmax(np.fmax(image_of_low, image_of_high), value)
        allows_nan = np.isnan(value) | np.isnan(image_of_low) | np.isnan(image_of_high)
        candidates = [
            (point, (self.low <= point) & (point <= self.high))
            for point in map(to_float64, critical_points)
        ]
        for point, is_inside in [*candidates, (to_float64(np.nan), self.allows_nan)]:
            if is_inside.any():
                image = function(point)
                low = np.where(is_inside, np.fmin(low, image), low)
                high = np.where(is_inside, np.fmax(high, image), high)
                allows_nan = allows_nan | (is_inside & np.isnan(image))
        return Interval(np.where(np.isnan(value), low, value), low, high, allows_nan)

    def add_tolerance(self, rtol: float, atol: float = 0.0) -> Interval:
        """Return the interval with each bound moved outward by `max(rtol * |bound|, atol)`."""
        low = self.low - np.clip(rtol * np.abs(self.low), atol, _FLOAT64_MAX)
        high = self.high + np.clip(rtol * np.abs(self.high), atol, _FLOAT64_MAX)
        return Interval(self.value, low, high, self.allows_nan)

    def allow_overflow(self, dtype: DType) -> Interval:
        """Return the interval with infinity and NaN allowed where a bound overflows `dtype`."""
        dtype_min, dtype_max = get_finite_range(dtype)
        is_below, is_above = self.low < dtype_min, self.high > dtype_max
        if not (is_below.any() or is_above.any()):
            return self
        low = np.where(is_below, -np.inf, self.low)
        high = np.where(is_above, np.inf, self.high)
        return Interval(self.value, low, high, self.allows_nan | is_below | is_above)

    def compute_error_ratios(self, stored: Array, zero_point: ArrayLike = 0) -> Array:
        """Return the error of each element of `stored`, as a multiple of the allowed error.

        Half an ulp is subtracted first, for the final rounding. Integer and fp8 types saturate,
        and integer types store NaN as `zero_point`.
        """
        actual = to_float64(stored)
        dtype_min, dtype_max = get_finite_range(stored.dtype)
        is_integer = stored.dtype.kind in "iu"
        if not is_integer and stored.itemsize > 1:
            # Infinity rounds like the power of two that follows the largest finite value.
            dtype_max = min(
                float(np.ldexp(1.0, _get_float_info(stored.dtype).maxexp)), _FLOAT64_MAX
            )
            dtype_min = -dtype_max
            actual = np.clip(actual, dtype_min, dtype_max)
        expected = np.clip(self.value, dtype_min, dtype_max)
        half_ulp = 0.5 if is_integer else _compute_half_ulp(actual, expected, stored.dtype)
        error = np.abs(actual - expected) - half_ulp
        allowed_error = np.where(actual > expected, self.high - expected, expected - self.low)
        ratios = np.where(error <= 0, 0.0, error / np.maximum(allowed_error, 0.0))
        if is_integer:
            is_nan = actual == np.clip(zero_point, dtype_min, dtype_max)
        else:
            is_nan = np.isnan(actual)
        return np.where(is_nan & self.allows_nan, 0.0, np.where(np.isnan(ratios), np.inf, ratios))


class MidpointRadius(NamedTuple):
    """The interval `value ± radius`, in the form that suits products and sums."""

    value: Array
    radius: Array

    def multiply_by(self, factor: Interval) -> MidpointRadius:
        """Return the product with `factor`."""
        factor_radius = factor.radius
        propagated_radius = self.radius * (np.abs(factor.value) + factor_radius)
        radius = np.abs(self.value) * factor_radius + propagated_radius
        return MidpointRadius(self.value * factor.value, radius)

    def with_shape(self, shape: tuple[int, ...]) -> MidpointRadius:
        """Return the same elements, reshaped to `shape`."""
        return MidpointRadius(self.value.reshape(shape), self.radius.reshape(shape))

    def sum_to_shape(self, shape: tuple[int, ...]) -> MidpointRadius:
        """Sum over the axes along which an array of `shape` broadcasts."""
        padded_shape = (1,) * (self.value.ndim - len(shape)) + shape
        axes = tuple(axis for axis, size in enumerate(padded_shape) if size == 1)
        return MidpointRadius(*(to_float64(field.sum(axes)).reshape(shape) for field in self))

    def to_interval(self, shape: tuple[int, ...]) -> Interval:
        """Return an `Interval` of `shape` that allows any result where a term is not finite."""
        is_finite = np.isfinite(self.value) & np.isfinite(self.radius)
        value = np.where(is_finite, self.value, 0.0)
        radius = np.where(is_finite, self.radius, np.inf)
        return Interval.from_radius(value, radius, ~is_finite).with_shape(shape)


def _compute_half_ulp(values: Array, direction: Array, dtype: DType) -> Array:
    """Return half the gap from each of `values` to its neighbor in `dtype` toward `direction`."""
    info = _get_float_info(dtype)
    magnitude = np.maximum(np.abs(np.nextafter(values, direction)), float(info.smallest_normal))
    _, exponent = np.frexp(magnitude)
    return to_float64(np.ldexp(1.0, exponent - (info.nmant + 2)))
