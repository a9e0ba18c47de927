"""The moments of reduction groups that each have one vector lane, as in the strided pattern.

A loop adds one channel to every group at a time. A *chunk* of consecutive additions is summed
about its first element, and chunks are combined in f64, so the error does not grow with the size of
a group. Unless `centered`, only the squares are summed, and the other sums stay zero.
"""

from __future__ import annotations

from .fragment import Fragment
from .moments import Moments, ShiftedSums
from .values import ScalarType, Value, make_constant


def start_chunk(fragment: Fragment, element_count: Value) -> Moments:
    """Return zero sums for a chunk of `element_count` elements that starts with `fragment`."""
    scalar_type = fragment.kernel_args.scalar_type
    zero = make_constant(scalar_type, 0, fragment.lanes)
    shift = fragment.compute_centered() if fragment.kernel.centered else zero
    return Moments(element_count.to(scalar_type), shift, zero, zero)


def accumulate_fragment(chunk: Moments, fragment: Fragment) -> Moments:
    """Add `fragment` to the sums of `chunk`, whose element count already includes it."""
    sums = ShiftedSums(chunk.sum, chunk.sum_of_squares).accumulate_value(
        fragment.compute_centered(chunk.shift), fragment.kernel.centered
    )
    return Moments(chunk.element_count, chunk.shift, *sums)


def widen_moments(chunk: Moments) -> Moments:
    """Convert `chunk` to f64."""
    return Moments(*(field.to("f64") for field in chunk))


def add_chunk(total: Moments, chunk: Moments, centered: bool) -> Moments:
    """Add `chunk` to the f64 moments `total`."""
    chunk = widen_moments(chunk)
    if centered:
        sums = chunk.compute_shifted_sums(total.shift)
        return total.accumulate_and_recenter(chunk.element_count, sums)
    return total._replace(
        element_count=total.element_count + chunk.element_count,
        sum_of_squares=total.sum_of_squares + chunk.sum_of_squares,
    )


def narrow_moments(total: Moments, scalar_type: ScalarType) -> Moments:
    """Convert the f64 moments `total` to `scalar_type`, with sums about the rounded shift."""
    shift = total.shift.to(scalar_type)
    sums = total.compute_shifted_sums(shift.to("f64"))
    return Moments(
        total.element_count.to(scalar_type), shift, *(field.to(scalar_type) for field in sums)
    )
