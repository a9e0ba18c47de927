"""Compares an implementation's results with the reference and its error bounds."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from .call import Array, Call, DType, Gradients, Outputs
from .gradients import compute_gradients
from .intervals import Interval, to_float64
from .norms import compute_outputs
from .quantization import E8M0_SCALE_MODES

_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


@dataclass(frozen=True)
class CheckResult:
    """The check of the output or gradient `name`.

    Attributes:
        error: The largest error of any element, as a multiple of the allowed error.
        detail: That element's index with its expected and actual value, or another reason.
    """

    name: str
    error: float
    detail: str

    @property
    def passed(self) -> bool:
        """Whether every element is within its error bound."""
        return self.error <= 1

    def __str__(self) -> str:
        return f"{self.name}: {self.error:.3g} of the bound ({self.detail})"


def check_forward(call: Call, actual: Outputs[Array]) -> list[CheckResult]:
    """Check y, and each other output in `actual` that is not None."""
    scale = actual.scale
    if scale is not None and call.dst_scale is not None and scale.dtype == np.uint8:
        scale = scale.view(_E8M0)
    expected = compute_outputs(call, actual.sum, scale)
    zero_point = 0 if call.dst_zero_point is None else call.dst_zero_point
    results = [_check_array("y", actual.y, expected.y, call.result_type, zero_point)]
    running_mean, running_variance = call.update_running or (None, None)
    is_mx = isinstance(call.dst_scale, str) and call.dst_scale in E8M0_SCALE_MODES
    for name, array, dtype in (
        ("sum", actual.sum, _get_dtype(call.residual)),
        ("scale", scale, _E8M0 if is_mx else np.dtype(np.float32)),
        ("mean", actual.mean, np.dtype(np.float64)),
        ("variance", actual.variance, np.dtype(np.float64)),
        ("running_mean", actual.running_mean, _get_dtype(running_mean)),
        ("running_variance", actual.running_variance, _get_dtype(running_variance)),
    ):
        if array is not None:
            results.append(_check_array(name, array, getattr(expected, name), dtype))
    return results


def check_backward(
    call: Call,
    actual: Gradients[Array],
    dy: Array,
    dsum: Array | None = None,
    sum: Array | None = None,
    data_only: bool = False,
) -> list[CheckResult]:
    """Check every gradient of `call`. `sum` is the residual sum as the forward pass stored it.

    With `data_only`, the gradients of weight, bias and all operands must be None.
    """
    expected = compute_gradients(call, dy, dsum, sum)
    if data_only:
        expected = Gradients(
            expected.x,
            residual=expected.residual,
            operands=(None,) * len(call.post_ops),
            pre_operands=(None,) * len(call.pre_ops),
        )
    comparisons = [
        (name, getattr(actual, name), getattr(expected, name), getattr(call, name))
        for name in ("x", "weight", "bias", "residual")
    ]
    for prefix, operands in (
        ("operand", zip(actual.operands, expected.operands, call.post_ops, strict=True)),
        ("pre_operand", zip(actual.pre_operands, expected.pre_operands, call.pre_ops, strict=True)),
    ):
        for index, (actual_grad, expected_grad, op) in enumerate(operands):
            comparisons.append((f"{prefix}{index}", actual_grad, expected_grad, op.operand))
    return [
        _check_array(f"d{name}", actual_grad, expected_grad, _get_dtype(primal))
        for name, actual_grad, expected_grad, primal in comparisons
        if actual_grad is not None or expected_grad is not None
    ]


def _get_dtype(argument: object) -> DType | None:
    return argument.dtype if isinstance(argument, np.ndarray) else None


@np.errstate(all="ignore")
def _check_array(
    name: str,
    actual: Array | None,
    expected: Interval | None,
    expected_dtype: DType | None,
    zero_point: ArrayLike = 0,
) -> CheckResult:
    """Check the data type, the shape and the values of `actual`."""
    if actual is None or expected is None:
        return CheckResult(name, math.inf, "missing" if actual is None else "expected None")
    if (actual.dtype, actual.shape) != (expected_dtype, expected.value.shape):
        expected_type = f"{expected_dtype}{list(expected.value.shape)}"
        actual_type = f"{actual.dtype}{list(actual.shape)}"
        return CheckResult(name, math.inf, f"expected {expected_type}, got {actual_type}")
    if actual.size == 0:
        return CheckResult(name, 0.0, "empty")
    if actual.itemsize < 4:
        # The tolerance 1e-12 is for f64 results. A narrower one may be rounded to f32 first.
        expected = expected.add_tolerance(float(np.finfo(np.float32).epsneg))
    # An e8m0 scale is a power of two by definition, so it gets no allowance for rounding.
    stored = to_float64(actual) if expected_dtype == _E8M0 else actual
    ratios = expected.compute_error_ratios(stored, zero_point)
    index = tuple(map(int, np.unravel_index(np.argmax(ratios), ratios.shape)))
    detail = (
        f"expected {expected.value[index]:.9g} at {list(index)}, got {float(actual[index]):.9g}"
    )
    return CheckResult(name, float(ratios[index]), detail)
