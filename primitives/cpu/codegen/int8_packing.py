"""Converts f32 to 8-bit integers with x86's conversion and saturating pack instructions.

`cvtps2dq` maps NaN to -2**31, which stays the minimum through a signed pack. Its low byte is 0, so
NaN needs no comparison, and four vectors share each later instruction.
"""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.codegen.conversions import INTEGER_RANGES
from primkey.primitives.codegen.values import Value, clamp_max, clamp_min
from primkey.primitives.keys import DataType

from .llvm_ir import I16, I32, IrValue, get_ir_type

ROUND_CURRENT_MODE = 4  # an AVX-512 immediate
_PACKED_VECTORS = 4
_DWORDS_PER_BLOCK = 4  # a pack works within 128-bit blocks


def emit_int8_conversion(
    emit_call: Callable[..., IrValue], value: Value, dtype: DataType, vector_bytes: int
) -> Value:
    """Round and saturate one to four vectors to `dtype`, with NaN as 0. It needs AVX2."""
    lanes = vector_bytes // 4
    is_avx512 = vector_bytes == 64
    pack_name = "llvm.x86.avx512.{}.512" if is_avx512 else "llvm.x86.avx2.{}"
    dword_type, word_type = get_ir_type("i32", lanes), get_ir_type("b16", 2 * lanes)
    low, high = INTEGER_RANGES[dtype]
    is_signed = low < 0
    clamped = clamp_max(clamp_min(value, low) if is_signed else value, high)

    def convert_vector(index: int) -> IrValue:
        indices = [(index * lanes + lane) % value.lanes for lane in range(lanes)]
        handle = clamped.select_lanes(indices).handle
        if not is_avx512:
            return emit_call("llvm.x86.avx.cvt.ps2dq.256", dword_type, handle)
        options = dword_type(None), I16(-1), I32(ROUND_CURRENT_MODE)
        return emit_call("llvm.x86.avx512.mask.cvtps2dq.512", dword_type, handle, *options)

    def pack_words(index: int) -> IrValue:
        dwords = convert_vector(index), convert_vector(index + 1)
        words = Value("b16", 2 * lanes, emit_call(pack_name.format("packssdw"), word_type, *dwords))
        return (words & 0xFF if is_signed else words).handle

    byte_type = get_ir_type("b8", vector_bytes)
    packed = emit_call(pack_name.format("packuswb"), byte_type, pack_words(0), pack_words(2))
    order = []
    for index in range(value.lanes):
        vector, lane = divmod(index, lanes)
        block, dword = divmod(lane, _DWORDS_PER_BLOCK)
        order.append((block * _PACKED_VECTORS + vector) * _DWORDS_PER_BLOCK + dword)
    return Value("b8", vector_bytes, packed).select_lanes(order)
