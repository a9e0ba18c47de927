"""Repeats a shifted summation when its shift was too far from the mean.

The variance is computed from the sums of (x - shift) and (x - shift)**2. It loses digits to
cancellation unless the shift is near the mean. A kernel first takes an element as the shift, and
only if that turns out to be an outlier does it sum again, about the mean that it found.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from primkey.primitives.codegen.moments import CountAndSum, Moments
from primkey.primitives.codegen.values import Value, reduce_lanes, where
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic
from primkey.primitives.gpu.kernels.common import KernelContext, to_value

# The fraction of the sum of squares that may cancel: a shift within 3 standard deviations.
MAX_CANCELLATION = 0.9


@intrinsic
def check_shift(moments: Moments) -> tuple[Value, Value]:
    """Return the shift for a second summation, and whether any lane of the warp needs one.

    A shift that was close enough is returned unchanged, so no reduction group affects another.
    """
    shift = moments.shift
    mean = CountAndSum(moments.element_count, moments.sum).make_centered_moments(shift).shift
    is_far = moments.sum * (mean - shift) > moments.sum_of_squares * MAX_CANCELLATION
    is_far = is_far | moments.sum_of_squares.equals(math.inf)
    return where(is_far, mean, shift), instructions.is_true_in_any_lane(reduce_lanes("or", is_far))


def build_moments_with_retry[Inputs](
    compute_moments: Callable[[KernelContext, Inputs, Value, Value], Moments], unroll: bool
) -> Callable[[KernelContext, Inputs, Value], Moments]:
    """Build a function of `(ctx, inputs, shift)` that sums again if `shift` was an outlier.

    `compute_moments(ctx, inputs, shift, attempt)` sums once, with an `attempt` of 0 or 1. With
    `unroll` it is emitted once per attempt, and otherwise once, in a loop.
    """

    @device_function
    def compute_unrolled(ctx: KernelContext, inputs: Inputs, first_shift: Value) -> Moments:
        moments = compute_moments(ctx, inputs, first_shift, to_value(0))
        shift, needs_retry = check_shift(moments)
        if needs_retry:
            moments = compute_moments(ctx, inputs, shift, to_value(1))
        return moments

    @device_function
    def compute_in_loop(ctx: KernelContext, inputs: Inputs, shift: Value) -> Moments:
        attempt = to_value(0)
        while True:
            moments = compute_moments(ctx, inputs, shift, attempt)
            shift, needs_retry = check_shift(moments)
            if attempt or not needs_retry:
                break
            attempt = to_value(1)
        return moments

    return compute_unrolled if unroll else compute_in_loop
