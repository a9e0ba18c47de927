"""Loads and stores of per-channel tables in a workspace or in shared memory.

A table is a structure of arrays: one row per field, `pitch` bytes apart, one column per channel.
"""

from __future__ import annotations

from collections.abc import Sequence

from .values import MemorySpace, ScalarType, Value, load, store

# The row indices of the fields of `ScaleShift`, `MeanRstd` and `GradCoefficients` in the table of
# coefficients. The first two share the row of `mean_hi`.
SCALE_SHIFT_ROWS = (0, 1, 2)
MEAN_RSTD_ROWS = (0, 3, 4)
GRAD_COEFFICIENT_ROWS = (5, 6)
DX_COEFFICIENT_ROWS = SCALE_SHIFT_ROWS + GRAD_COEFFICIENT_ROWS  # see `split_dx_coefficients`
COEFFICIENT_ROW_COUNT = 1 + max(*SCALE_SHIFT_ROWS, *MEAN_RSTD_ROWS, *GRAD_COEFFICIENT_ROWS)


def load_rows(
    address: Value,
    pitch: Value,
    rows: Sequence[int],
    scalar_type: ScalarType,
    lanes: int,
    valid_lanes: Value | None,
    space: MemorySpace = "global",
) -> list[Value]:
    """Load `lanes` columns from each of `rows`. `address` is that of the first column in row 0."""
    return [load(address + pitch * row, scalar_type, lanes, valid_lanes, space) for row in rows]


def store_rows(
    address: Value,
    pitch: Value,
    rows: Sequence[int],
    values: Sequence[Value],
    valid_lanes: Value | None,
    space: MemorySpace = "global",
) -> None:
    """Store `values[i]` in row `rows[i]`. `address` is that of the first column in row 0."""
    for row, value in zip(rows, values, strict=True):
        store(address + pitch * row, value, valid_lanes, space)


def add_to_rows(
    address: Value,
    pitch: Value,
    rows: Sequence[int],
    values: Sequence[Value],
    valid_lanes: Value | None,
) -> None:
    """Add `values[i]` to row `rows[i]`. The update is not atomic."""
    old_values = load_rows(
        address, pitch, rows, values[0].scalar_type, values[0].lanes, valid_lanes
    )
    sums = [old_value + value for old_value, value in zip(old_values, values, strict=True)]
    store_rows(address, pitch, rows, sums, valid_lanes)
