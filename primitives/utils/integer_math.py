"""Integer rounding and tile sizes. No function branches on a symbolic value."""

from primkey.primitives.trace.symbolic import select_max, select_min


def ceil_div(size: int, divisor: int) -> int:
    """Return `size / divisor`, rounded up. `divisor` is positive."""
    return (size + (divisor - 1)) // divisor


def round_up(size: int, step: int) -> int:
    """Return the smallest multiple of the positive `step` that is at least `size`."""
    return ceil_div(size, step) * step


def compute_balanced_tile_size(size: int, max_size: int, step: int = 1) -> int:
    """Split `size` evenly into the fewest tiles of at most `max_size`, and round up to `step`."""
    tile_count = ceil_div(size, select_max(max_size, 1))
    return select_min(size, round_up(ceil_div(size, tile_count), step))


def compute_magic_multiplier(divisor: int, shift: int = 0) -> int:
    """Return m such that `x * m >> (31 + shift)` is `x // divisor`, for small enough x.

    Without a `shift`, that holds while x * divisor < 2**31. If 2**shift is at least `divisor`, it
    holds for every x below 2**31.
    """
    return -(-(1 << (31 + shift)) // divisor)


def next_power_of_two(size: int) -> int:
    """Return the smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
