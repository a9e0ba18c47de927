"""Turns f32 arithmetic between 16-bit floats into one packed instruction for two lanes.

A model's rounding points give chains of `round(a * b)` and `round(a + b)` on 16-bit values, whose
conversions would take three times as many instructions as the arithmetic. The packed result has the
same bits: f32 holds such a product exactly, and has enough precision that rounding a sum twice
equals rounding it once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from primkey.primitives.codegen.values import Op

from .scalar_builder import Register, ScalarBuilder

_ONE_BITS = {"bf16": 0x3F80, "f16": 0x3C00}
_SIGN_BIT = 0x8000


class _Half(NamedTuple):
    """The low (`lane` 0) or high half of `word`, which holds two floats of type `float_type`."""

    float_type: str
    word: Register
    lane: int


class PackedArithmetic:
    """Records how the f32 registers of one intrinsic were computed."""

    def __init__(self, builder: ScalarBuilder) -> None:
        self._builder = builder
        self._halves: dict[Register, _Half] = {}
        self._signs: dict[Register, float] = {}  # the constants 1 and -1
        self._operands: dict[Register, Sequence[Register]] = {}  # of a mul or an fma

    def record_constant(self, result: Register, number: float) -> None:
        if abs(number) == 1:
            self._signs[result] = number

    def record_unpack(self, result: Register, float_type: str, word: Register, lane: int) -> None:
        self._halves[result] = _Half(float_type, word, lane)

    def record_op(self, result: Register, op: Op, operands: Sequence[Register]) -> None:
        # Any other fma could round differently in f32 first.
        if op == "mul" or (op == "fma" and operands[1] in self._signs):
            self._operands[result] = operands

    def emit_rounded_pair(self, float_type: str, low: Register, high: Register) -> Register | None:
        """Emit `low` and `high`, rounded to `float_type`, by a packed fma if there is one."""
        low_operands, high_operands = (self._operands.get(each, ()) for each in (low, high))
        if not low_operands or len(low_operands) != len(high_operands):
            return None
        pairs = [*zip(low_operands, high_operands, strict=True)]
        if not all(self._can_pack(float_type, pair) for pair in pairs):
            return None
        words = [self._emit_word(float_type, pair) for pair in pairs]
        if len(words) == 2:  # sm_80 has no packed bf16 multiplication, and adding -0 is exact
            words.append(self._emit_constant_word(_SIGN_BIT, _SIGN_BIT))
        return self._emit_word_op(f"fma.rn.{float_type}x2 $0, $1, $2, $3;", words)

    def _can_pack(self, float_type: str, pair: Sequence[Register]) -> bool:
        return all(each in self._signs for each in pair) or all(
            each in self._halves and self._halves[each].float_type == float_type for each in pair
        )

    def _emit_word(self, float_type: str, pair: Sequence[Register]) -> Register:
        if pair[0] in self._signs:
            signs = (_SIGN_BIT * (self._signs[each] < 0) for each in pair)
            return self._emit_constant_word(*(_ONE_BITS[float_type] | sign for sign in signs))
        low, high = (self._halves[each] for each in pair)
        if low.word is high.word and (low.lane, high.lane) == (0, 1):
            return low.word
        selector = 0x5410 + 0x22 * low.lane + 0x2200 * high.lane
        return self._emit_word_op(f"prmt.b32 $0, $1, $2, {selector:#x};", [low.word, high.word])

    def _emit_constant_word(self, low_bits: int, high_bits: int) -> Register:
        signed_high_bits = (high_bits ^ _SIGN_BIT) - _SIGN_BIT
        return self._builder.emit_constant("i32", signed_high_bits << 16 | low_bits)

    def _emit_word_op(self, text: str, words: Sequence[Register]) -> Register:
        return self._builder.emit_ptx(text, ["i32"], words, is_pure=True)[0]
