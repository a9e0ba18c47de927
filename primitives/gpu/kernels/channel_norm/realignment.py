"""Loads a misaligned vector of 8-bit or 16-bit items as the aligned 32-bit words that cover it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from primkey.primitives.codegen.values import ScalarType, Value, load
from primkey.primitives.gpu.codegen.instructions import concatenate_vectors, emit_ptx, evaluate_ptx


def copy_covering_words(slots: Sequence[Value], address: Value) -> None:
    """Start a cp.async to each of `slots`, of the words that cover the vector at `address`.

    The vector has one word less than `slots`. No byte after it is read.
    """
    first_word = address & -4
    *whole_slots, last_slot = slots
    for index, slot in enumerate(whole_slots):
        emit_ptx(f"cp.async.ca.shared.global [$0], [$1+{4 * index}], 4;", slot, first_word)
    text = f"cp.async.ca.shared.global [$0], [$1+{4 * len(whole_slots)}], 4, $2;"
    emit_ptx(text, last_slot, first_word, address.to("i32") & 3)


def load_shifted_vector(
    slots: Sequence[Value], address: Value, scalar_type: ScalarType, lanes: int
) -> Value:
    """Return the vector at `address`, by funnel shifts of what `copy_covering_words` copied."""
    words = [load(slot, "i32", 1, None, "shared") for slot in slots]
    shift = address.to("i32") << 3
    text = "shf.r.wrap.b32 $0, $1, $2, $3;"
    shifted = [evaluate_ptx("i32", text, *pair, shift, is_pure=True) for pair in pairwise(words)]
    return Value(scalar_type, lanes, concatenate_vectors(shifted).handle)
