"""Permutes the columns of a row, so that a thread holds both halves of a half-split rotation.

Threads take pairs of vectors round-robin, in the order of their first columns. The columns past the
rotary width are paired too, half of their count apart.
"""

from __future__ import annotations

from collections.abc import Sequence

from primkey.primitives.codegen.fragment import Fragment
from primkey.primitives.codegen.rotation import locate_in_head, pair_fragments
from primkey.primitives.codegen.values import Value, make_constant, where
from primkey.primitives.keys import Rotation


def locate_pair(op: Rotation, pair_index: Value, lanes: int, is_in_row: bool) -> list[Value]:
    """Return the columns of the two vectors that start with pair `pair_index` of a row.

    Unless it `is_in_row`, a pair may lie past the row. It then gets distinct columns past the row.
    """
    pairs_per_head = op.head_size // 2
    first = pair_in_head = pair_index
    if op.head_count > 1:
        head_offset = pair_index / pairs_per_head * pairs_per_head
        first, pair_in_head = pair_index + head_offset, pair_index - head_offset
    distance = make_constant("i64", op.partner_distance)
    if op.width < op.head_size:
        is_rotated = pair_in_head < op.partner_distance
        first = where(is_rotated, first, first + op.partner_distance)
        distance = where(is_rotated, distance, pairs_per_head - op.partner_distance)
    if not is_in_row:
        exists = pair_index < op.head_count * pairs_per_head
        first = where(exists, first, pair_index * 2)
        distance = where(exists, distance, lanes)
    return [first, first + distance]


def pair_vectors(op: Rotation, fragments: Sequence[Fragment]) -> None:
    """Declare the pairs among `fragments`, whose columns come from `locate_pair`."""
    for first, second in zip(fragments[::2], fragments[1::2], strict=True):
        pair_fragments((first, second), locate_in_head(op, first.coord.k))
