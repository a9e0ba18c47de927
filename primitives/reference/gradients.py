"""The backward pass of all five norms in float64, with error bounds.

The allowed error of a gradient is the tolerance times the summed magnitudes of its terms. There,
xhat counts as 1 + |xhat|, because that is the scale of its error in the forward pass.
"""

import numpy as np

from .call import Array, Call, Gradients
from .intervals import Interval, MidpointRadius, to_float64
from .norms import Normalized, apply_affine, compute_weight, make_input_interval, normalize_input
from .op_chains import backpropagate_ops


@np.errstate(all="ignore")
def compute_gradients(
    call: Call, dy: Array, dsum: Array | None = None, sum: Array | None = None
) -> Gradients[Interval]:
    """Return the expected gradients. `sum` is the residual sum as the forward pass stored it."""
    normalized = normalize_input(call, sum)
    groups = normalized.groups
    dims = call.x.shape
    grad = MidpointRadius(to_float64(dy), np.zeros(dims))
    operand_grads: tuple[Interval | None, ...] = ()
    if call.post_ops:
        affine = apply_affine(call, normalized)
        grad, operand_grads = backpropagate_ops(call.post_ops, affine, grad, call)
    value, radius = grad.with_shape(groups.shape)
    affine_grad = MidpointRadius(value, radius + call.tolerance * np.abs(value))
    xhat_magnitude = np.where(normalized.may_overflow, np.inf, 1 + np.abs(normalized.xhat))

    def sum_per_channel(terms: MidpointRadius, parameter: Array | None) -> Interval | None:
        if parameter is None:
            return None
        return terms.sum_to_shape(groups.weight_shape).to_interval(parameter.shape)

    sum_grad = _compute_input_grad(call, normalized, affine_grad, xhat_magnitude).with_shape(dims)
    if dsum is not None:
        addend = to_float64(dsum)
        sum_grad = MidpointRadius(
            sum_grad.value + addend, sum_grad.radius + call.tolerance * np.abs(addend)
        )
    dx, pre_operand_grads = backpropagate_ops(
        call.pre_ops, make_input_interval(call), sum_grad, call
    )
    weight_radius = affine_grad.radius * xhat_magnitude
    weight_radius += (np.abs(value) + affine_grad.radius) * normalized.xhat_radius
    return Gradients(
        x=dx.to_interval(dims),
        weight=sum_per_channel(MidpointRadius(value * normalized.xhat, weight_radius), call.weight),
        bias=sum_per_channel(affine_grad, call.bias),
        residual=None if call.residual is None else sum_grad.to_interval(dims),
        operands=operand_grads,
        pre_operands=pre_operand_grads,
    )


def _compute_input_grad(
    call: Call, normalized: Normalized, affine_grad: MidpointRadius, xhat_magnitude: Array
) -> MidpointRadius:
    """Return the gradient of the norm's input, given that of `weight * xhat + bias`."""
    groups = normalized.groups
    xhat, xhat_radius = normalized.xhat, normalized.xhat_radius
    weight = compute_weight(call, groups)
    offset_error = call.rounding_error * abs(call.weight_offset) * np.abs(affine_grad.value)
    dxhat = MidpointRadius(
        affine_grad.value * weight, affine_grad.radius * np.abs(weight) + offset_error
    )
    value, radius = dxhat
    if call.stats is None:
        is_clamped = call.clamp_eps & (normalized.variance < call.eps)
        value = value - xhat * np.where(is_clamped, 0, groups.compute_mean(dxhat.value * xhat))
        radius = radius + xhat_magnitude * groups.compute_mean(dxhat.radius * xhat_magnitude)
        if call.kind != "rms":
            value = value - groups.compute_mean(dxhat.value)
            radius = radius + groups.compute_mean(dxhat.radius)
        if call.pre_ops:
            max_dxhat = np.abs(dxhat.value) + dxhat.radius
            radius += xhat_radius * groups.compute_mean(max_dxhat * (np.abs(xhat) + xhat_radius))
            radius += np.abs(xhat) * groups.compute_mean(max_dxhat * xhat_radius)
            radius += (np.abs(value) + radius) * normalized.rstd_radius
    return MidpointRadius(value / normalized.std, radius / normalized.std)
