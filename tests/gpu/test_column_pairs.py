"""The order in which GPU threads take the columns of a half-split rope, evaluated without a GPU."""

import operator

import pytest

from primkey.primitives.codegen.values import Emitter, make_constant, use_emitter
from primkey.primitives.keys import Rotation

pytest.importorskip("numba_cuda_mlir")

from primkey.primitives.gpu.kernels.layer_norm.column_pairs import locate_pair

OPERATORS = {"div": operator.floordiv, "select": lambda condition, x, y: x if condition else y}


class IntegerEvaluator(Emitter):
    """Evaluates scalar integer operations, so that a value's handle is its number."""

    def emit_constant(self, scalar_type, number):
        return number

    def emit_op(self, op, scalar_type, *operands):
        return (OPERATORS.get(op) or getattr(operator, op))(*(each.handle for each in operands))


@pytest.mark.parametrize(
    ("width", "head_size", "head_count", "lanes"),
    [(128, 128, 1, 8), (96, 96, 5, 8), (64, 256, 1, 8), (40, 160, 3, 4), (22, 50, 7, 1)],
)
def test_pairs_cover_each_column_once_and_join_partners(width, head_size, head_count, lanes):
    op = Rotation(False, width=width, head_size=head_size, head_count=head_count)
    row_width = head_size * head_count
    padded_width = row_width + 6 * lanes
    with use_emitter(IntegerEvaluator()):
        pairs = [
            [column.handle for column in locate_pair(op, make_constant("i64", index), lanes, False)]
            for index in range(0, padded_width // 2, lanes)
        ]
    assert sorted(k for pair in pairs for k in pair) == [*range(0, padded_width, lanes)]
    first_halves = [k for k in range(0, row_width, lanes) if k % head_size < width // 2]
    assert all([k, k + width // 2] in pairs for k in first_halves)
