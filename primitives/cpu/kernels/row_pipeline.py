"""Software pipelining of a forward layer norm: the loop that sums a row stores an earlier one.

In separate passes, reads and writes alternate, although the caches could overlap them. With a
`store_lag`, a tile has that many rows. The reduce phase combines a tile's sums immediately, and
stores its outputs while it sums the next tile. The apply phase stores the last `store_lag` rows.
"""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.codegen.coefficient_table import MEAN_RSTD_ROWS
from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.moments import MeanRstd
from primkey.primitives.codegen.values import Value
from primkey.primitives.cpu.codegen.emitter import emit_if
from primkey.primitives.cpu.codegen.frontend import Int64, as_int, as_value
from primkey.primitives.cpu.params import LONG_LOOP_VECTORS
from primkey.primitives.cpu.traits import can_pipeline_rows

from .context import KernelContext, VectorCoord
from .kernel_builder import KernelBuilder


class LaggedRow(NamedTuple):
    """The row to store, `lag` rows before the one that is summed. A `lag` of 0 means none."""

    lag: Value
    mean_rstd: MeanRstd


def load_lagged_row(builder: KernelBuilder, ctx: KernelContext, j: Int64, lag: Int64) -> LaggedRow:
    """Load the coefficients of row `j - lag`."""
    values = builder.load_coefficients(ctx, MEAN_RSTD_ROWS, j - lag - ctx.first_channel)
    return LaggedRow(as_value(lag), MeanRstd(*values))


def store_lagged_output(
    builder: KernelBuilder, ctx: KernelContext, summed: Fragment, row: LaggedRow
) -> None:
    """Store the outputs of `row` in the columns of the fragment `summed`.

    A pipelined row has no tail, so the loops for tails and short rows get no code.
    """
    i, j, k, valid_lanes = summed.coord
    is_long_loop = valid_lanes is None and summed.lanes == LONG_LOOP_VECTORS * builder.lanes
    if not (is_long_loop and can_pipeline_rows(builder.kernel)):
        return
    with emit_if(row.lag.not_equals(0)):
        for offset in range(0, summed.lanes, builder.unrolled_width):
            coord = VectorCoord(as_int(i), as_int(j - row.lag), as_int(k + offset), None)
            fragment = builder.make_fragment(ctx, coord, builder.unrolled_width)
            fragment.store_output(fragment.compute_output(row.mean_rstd))
