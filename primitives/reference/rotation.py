"""The rotary position embedding `x * cos + rotate(x) * sin` and its gradient, in float64.

`rotate` maps each pair of columns (a, b) to (-b, a). Columns beyond the tables are unchanged.
"""

import numpy as np

from .call import Array, Call, Op
from .intervals import Interval, MidpointRadius, to_float64


def _get_tables(op: Op) -> tuple[Array, Array, Array]:
    """Return cos, sin with the sign of `rotate`, and the index of each column's partner."""
    if op.cos is None or op.sin is None:
        raise ValueError('the op "rope" needs cos and sin')
    width = op.cos.shape[-1]
    columns = np.arange(width)
    partners = columns ^ 1 if op.interleaved else np.roll(columns, width // 2)
    return to_float64(op.cos), np.sign(columns - partners) * to_float64(op.sin), partners


def _replace_first_columns(array: Array, first_columns: Array) -> Array:
    return np.concatenate((first_columns, array[..., first_columns.shape[-1] :]), axis=-1)


def apply_rotation(op: Op, x: Interval, call: Call) -> Interval:
    """Return the rotation of `x`, with the rounding of the two products but not of their sum."""
    cos, signed_sin, partners = _get_tables(op)

    def multiply_columns(columns: Array, table: Array) -> Interval:
        factor = x.rearrange_elements(lambda field: field[..., columns])
        product = factor.apply_function(lambda values: values * table)
        product = product.add_tolerance(call.rounding_error).allow_overflow(call.compute_dtype)
        return product if op.product_dtype is None else product.round_to(np.dtype(op.product_dtype))

    rotated = multiply_columns(np.arange(len(partners)), cos)
    rotated = rotated.add_interval(multiply_columns(partners, signed_sin))
    return Interval(
        _replace_first_columns(x.value, rotated.value),
        _replace_first_columns(x.low, rotated.low),
        _replace_first_columns(x.high, rotated.high),
        _replace_first_columns(x.allows_nan, rotated.allows_nan),
    )


def backpropagate_rotation(op: Op, grad: MidpointRadius, call: Call) -> MidpointRadius:
    """Return the gradient of the rotation's input, given `grad` for its result."""
    cos, signed_sin, partners = _get_tables(op)
    value, radius = (field[..., : len(partners)] for field in grad)
    radius = radius + call.tolerance * np.abs(value)
    input_value = value * cos + (value * signed_sin)[..., partners]
    input_radius = radius * np.abs(cos) + (radius * np.abs(signed_sin))[..., partners]
    return MidpointRadius(
        _replace_first_columns(grad.value, input_value),
        _replace_first_columns(grad.radius, input_radius),
    )
