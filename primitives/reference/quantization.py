"""Dequantization of x and quantization of y in float64, with static and dynamic scales."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .call import Array, Call
from .intervals import Interval, get_finite_range, to_float64

MX_BLOCK_SIZE = 32
DEFAULT_BLOCK_SIZE = 128
E8M0_SCALE_MODES = ("mx", "mx_ceil")
_MIN_FLOAT_SCALE = 2.0**-126
_E8M0_EXPONENT_RANGE = (-127, 127)


def _get_or_default(values: ArrayLike | None, default: float) -> Array:
    return to_float64(default if values is None else values)


def dequantize_input(call: Call) -> Array:
    """Return `src_scale * (x - src_zero_point)`."""
    x = to_float64(call.x)
    if call.src_scale is None and call.src_zero_point is None:
        return x
    zero_point = _get_or_default(call.src_zero_point, 0)
    return to_float64(_get_or_default(call.src_scale, 1) * (x - zero_point))


def quantize_output(
    call: Call, y: Interval, stored_scale: Array | None
) -> tuple[Interval, Interval | None]:
    """Return `y / dst_scale + dst_zero_point` before rounding, and the expected dynamic scale.

    If the scale is dynamic and `stored_scale` is not None, `y` is divided by `stored_scale`.
    """
    if call.dst_scale is None and call.dst_zero_point is None:
        return y, None
    dynamic_scale = None
    if isinstance(call.dst_scale, str):
        blocked_shape, scale_shape = _get_scale_blocks(call)
        compute_scale = _SCALE_FUNCTIONS[call.dst_scale]
        _, dtype_max = get_finite_range(call.result_type)
        block_amax = _compute_amax(y.with_shape(blocked_shape)).with_shape(scale_shape)
        dynamic_scale = block_amax.apply_function(lambda amax: compute_scale(amax, dtype_max))
        block_scales = dynamic_scale.value if stored_scale is None else to_float64(stored_scale)
        outer_size, block_size, inner_size = blocked_shape
        scale: Array = block_scales.reshape(outer_size, 1, inner_size)
        scale = np.repeat(scale, block_size, axis=1).reshape(call.x.shape)
        dynamic_scale = dynamic_scale.add_tolerance(2 * float(np.finfo(np.float32).eps))
    else:
        scale = _get_or_default(call.dst_scale, 1)
    zero_point = _get_or_default(call.dst_zero_point, 0)
    y = y.apply_function(lambda values: values / scale).add_tolerance(call.rounding_error)
    y = y.apply_function(lambda values: values + zero_point).add_tolerance(call.rounding_error)
    return y, dynamic_scale


def _get_scale_blocks(call: Call) -> tuple[tuple[int, int, int], tuple[int, ...]]:
    """Return a shape for y whose axis 1 shares one dynamic scale, and the shape of the scales."""
    dims = call.x.shape
    if call.dst_scale == "per_row":
        axes = call.normalized_axes
        leading_dims, trailing_dims = dims[: axes.start], dims[axes.stop :]
        blocked_shape = math.prod(leading_dims), math.prod(dims[axes]), math.prod(trailing_dims)
        return blocked_shape, leading_dims + trailing_dims
    is_mx = call.dst_scale in E8M0_SCALE_MODES
    block_size = MX_BLOCK_SIZE if is_mx else call.block_size or DEFAULT_BLOCK_SIZE
    scale_shape = (*dims[:-1], dims[-1] // block_size)
    return (math.prod(scale_shape), block_size, 1), scale_shape


def _compute_amax(y: Interval) -> Interval:
    """Return the largest magnitude along axis 1 of `y`. NaN propagates."""
    magnitude = y.apply_function(np.abs, (0.0,))
    value, low, high = (
        to_float64(field.max(1, initial=0.0))
        for field in (magnitude.value, magnitude.low, magnitude.high)
    )
    return Interval(value, low, high, np.asarray(magnitude.allows_nan.any(1)))


def _compute_float_scale(amax: Array, dtype_max: float) -> Array:
    return to_float64(np.maximum(amax / dtype_max, _MIN_FLOAT_SCALE))


def _compute_mx_scale(amax: Array, dtype_max: float) -> Array:
    exponent = np.floor(np.log2(amax)) - math.floor(math.log2(dtype_max))
    return to_float64(np.exp2(np.clip(exponent, *_E8M0_EXPONENT_RANGE)))


def _compute_mx_ceil_scale(amax: Array, dtype_max: float) -> Array:
    exponent = np.ceil(np.log2(amax / dtype_max))
    return to_float64(np.exp2(np.clip(exponent, *_E8M0_EXPONENT_RANGE)))


_SCALE_FUNCTIONS = {
    "per_row": _compute_float_scale,
    "per_block": _compute_float_scale,
    "mx": _compute_mx_scale,
    "mx_ceil": _compute_mx_ceil_scale,
}
