"""A float64 NumPy reference for every norm, and a checker of the error bounds in docs/numerics.md.

This package shares no code with the kernels, so that a bug in one cannot hide in the other.
Describe a call with `Call`, and pass an implementation's results to `check_forward` or
`check_backward`::

    call = Call("group", x, weight, bias, groups=32, post_ops=(Op("swish", 1.0),))
    assert all(result.passed for result in check_forward(call, Outputs(y)))
"""

from .call import Call, Gradients, Op, Outputs
from .check import CheckResult, check_backward, check_forward
from .gradients import compute_gradients
from .intervals import Interval, round_to_dtype
from .norms import compute_outputs

__all__ = [
    "Call",
    "CheckResult",
    "Gradients",
    "Interval",
    "Op",
    "Outputs",
    "check_backward",
    "check_forward",
    "compute_gradients",
    "compute_outputs",
    "round_to_dtype",
]
