"""Emits the device-independent IR as PTX for one thread. A value's handle is a list of registers.

Floating-point arithmetic is inline PTX with explicit rounding, which the compiler cannot fuse or
reorder. Aligned and unaligned kernels therefore agree bit for bit. 8-bit and 16-bit elements stay
packed in 32-bit registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from primkey.primitives.codegen.values import (
    COMPARISONS,
    SCALAR_TYPE_BYTES,
    Emitter,
    MemorySpace,
    Op,
    ScalarType,
    Value,
)
from primkey.primitives.keys import GpuTarget, GpuVariant

from .constant_offsets import OffsetReassociator
from .packed_arithmetic import PackedArithmetic
from .scalar_builder import Register, ScalarBuilder

MAX_ACCESS_BYTES = 16
ROUNDED_OPCODES = {
    "add": "add.rn",
    "sub": "sub.rn",
    "mul": "mul.rn",
    "div": "div.rn",
    "fma": "fma.rn",
    "sqrt": "sqrt.rn",
    "neg": "neg",
    "abs": "abs",
}
F32_OPCODES = {
    "clamp_min": "max.NaN.f32",
    "clamp_max": "min.NaN.f32",
    "reciprocal": "rcp.approx.ftz.f32",
    "rsqrt": "rsqrt.approx.f32",
    "exp2": "ex2.approx.ftz.f32",
    "log2": "lg2.approx.f32",
}
# div.rn.f32 calls a subroutine, whose calling convention raises the kernel's register count. This
# is an approximate quotient and one Newton step, which is dropped if infinities turn it into NaN.
# Representable quotients are exact.
DIVIDE_F32_PTX = """{.reg .f32 q, r, t; .reg .pred p; div.full.f32 q, $1, $2; rcp.approx.f32 r, $2;
neg.f32 t, q; fma.rn.f32 t, t, $2, $1; fma.rn.f32 t, t, r, q;
testp.finite.f32 p, t; selp.f32 $0, t, q, p;}"""
LIBDEVICE_OPS = ("exp", "expm1", "log", "log1p", "tanh", "erfc")
PAIR_CONVERSIONS = {
    "to_bf16": "cvt.rn.bf16x2.f32 $0, $2, $1;",
    "to_f16": "cvt.rn.f16x2.f32 $0, $2, $1;",
    "to_f8_e4m3": "{.reg .b16 t; cvt.rn.satfinite.e4m3x2.f32 t, $2, $1; cvt.u32.u16 $0, t;}",
    "to_f8_e5m2": "{.reg .b16 t; cvt.rn.satfinite.e5m2x2.f32 t, $2, $1; cvt.u32.u16 $0, t;}",
}
LOAD_OPCODES = {
    "read_only": "ld.global.nc",
    "non_temporal": "ld.global.nc",  # with L1::no_allocate, large rows measured 5% slower
    "global": "ld.global",
    "workspace": "ld.global",
    "shared": "ld.shared",
    "global_relaxed": "ld.relaxed.gpu.global",
}
STORE_OPCODES = {"shared": "st.shared", "atomic": "red.global.add"}


def list_register_types(scalar_type: ScalarType, lanes: int) -> list[ScalarType]:
    """List the types of the registers that hold `lanes` elements of `scalar_type`."""
    if scalar_type in ("b16", "b8"):
        return ["i32"] * -(-lanes * SCALAR_TYPE_BYTES[scalar_type] // 4)
    return [scalar_type] * lanes


class PtxEmitter(Emitter):
    """Emits the body of one intrinsic through `builder`."""

    def __init__(self, builder: ScalarBuilder, target: GpuTarget, variant: GpuVariant) -> None:
        self.builder = builder
        self.offsets = OffsetReassociator(builder)
        self.packed = PackedArithmetic(builder)
        self.target = target
        self.variant = variant
        # Where this predicate holds, non-temporal stores use st.global.cs.
        self.evict_first_predicate: Value | None = None

    def _emit_pure(self, text: str, scalar_type: ScalarType, *operands: Register) -> Register:
        return self.builder.emit_ptx(text, [scalar_type], operands, is_pure=True)[0]

    def _emit_immediate_op(self, op: Op, word: Register, immediate: int) -> Register:
        return self.builder.emit_integer_op(op, word, self.builder.emit_constant("i32", immediate))

    def emit_constant(self, scalar_type: ScalarType, number: float) -> list[Register]:
        if scalar_type in ("i32", "i64"):
            return [self.offsets.emit_sum(scalar_type, None, int(number))]
        constant = self.builder.emit_constant(scalar_type, number)
        self.packed.record_constant(constant, number)
        return [constant]

    def supports_op(self, op: Op) -> bool:
        if op.startswith("to_f8"):
            return self.target.capability >= 89
        return op in ("exp2", "log2", "to_bf16", "to_f16", "from_bf16", "from_f16")

    def emit_op(self, op: Op, scalar_type: ScalarType, *operands: Value) -> list[Register]:
        first = operands[0]
        if first.scalar_type in ("b16", "b8"):
            return [self._unpack_lane(op, first, lane) for lane in range(first.lanes)]
        if op == "truncate":
            return self._pack_fields(first.handle, 8 * SCALAR_TYPE_BYTES[scalar_type])
        if op in PAIR_CONVERSIONS:
            pairs = zip(first.handle[::2], first.handle[1::2] or first.handle, strict=True)
            packed_pairs = [self._convert_pair(op, *pair) for pair in pairs]
            return self._pack_fields(packed_pairs, 16 * SCALAR_TYPE_BYTES[scalar_type])
        source_type = operands[-1].scalar_type
        lanes = zip(*(operand.handle for operand in operands), strict=True)
        return [self._emit_scalar_op(op, scalar_type, source_type, *lane) for lane in lanes]

    def _convert_pair(self, op: Op, low: Register, high: Register) -> Register:
        if op in ("to_bf16", "to_f16"):
            word = self.packed.emit_rounded_pair(op.removeprefix("to_"), low, high)
            if word is not None:
                return word
        return self._emit_pure(PAIR_CONVERSIONS[op], "i32", low, high)

    def _emit_scalar_op(
        self, op: Op, scalar_type: ScalarType, source_type: ScalarType, *operands: Register
    ) -> Register:
        builder = self.builder
        if op == "select":
            return builder.emit_select(*operands)
        if op in COMPARISONS:
            return builder.emit_comparison(op, source_type, *operands)
        if op in ("view", "extend"):
            return builder.emit_cast("bitcast" if op == "view" else "extui", scalar_type, *operands)
        if (op, source_type, scalar_type) == ("cast", "i64", "i32"):
            return self.offsets.emit_low_word(*operands)
        if op == "cast":
            is_widening = SCALAR_TYPE_BYTES[scalar_type] > SCALAR_TYPE_BYTES[source_type]
            casts = {"ff": ("truncf", "extf"), "ii": ("trunci", "extsi"), "if": ("sitofp",) * 2}
            cast_name = casts[source_type[0] + scalar_type[0]][is_widening]
            return builder.emit_cast(cast_name, scalar_type, *operands)
        if scalar_type not in ("f32", "f64"):
            return self.offsets.emit_integer_op(op, scalar_type, *operands)
        if op in LIBDEVICE_OPS:
            return builder.emit_math_call(op, *operands)
        if op == "div" and scalar_type == "f32":
            return self._emit_pure(DIVIDE_F32_PTX, scalar_type, *operands)
        if op in ROUNDED_OPCODES:
            opcode = f"{ROUNDED_OPCODES[op]}.{scalar_type}"
        elif op == "rint":
            opcode = f"cvt.rni.{scalar_type}.{scalar_type}"
        elif scalar_type == "f32":
            opcode = F32_OPCODES[op]
        elif op in ("clamp_min", "clamp_max"):
            value, bound = operands
            ordered = (value, bound) if op == "clamp_min" else (bound, value)
            is_outside = builder.emit_comparison("lt", scalar_type, *ordered)
            return builder.emit_select(is_outside, bound, value)
        else:
            opcode = "rcp.rn.f64"
            if op == "rsqrt":
                operands = (self._emit_scalar_op("sqrt", scalar_type, scalar_type, *operands),)
        placeholders = ", ".join(f"${index}" for index in range(len(operands) + 1))
        result = self._emit_pure(f"{opcode} {placeholders};", scalar_type, *operands)
        self.packed.record_op(result, op, operands)
        return result

    def _unpack_lane(self, op: Op, value: Value, lane: int) -> Register:
        bits = 8 * SCALAR_TYPE_BYTES[value.scalar_type]
        word_index, bit_offset = divmod(lane * bits, 32)
        word = value.handle[word_index]
        if op == "from_bf16":
            if bit_offset:
                high_half = self._emit_immediate_op("and", word, -0x10000)
            else:
                high_half = self._emit_immediate_op("shl", word, 16)
            result = self.builder.emit_cast("bitcast", "f32", high_half)
        elif op == "from_f16":
            half = "h" if bit_offset else "l"
            text = f"{{.reg .b16 l, h; mov.b32 {{l, h}}, $1; cvt.f32.f16 $0, {half};}}"
            result = self._emit_pure(text, "f32", word)
        else:
            sign = "s" if op == "extend_signed" else "u"
            return self._emit_pure(f"bfe.{sign}32 $0, $1, {bit_offset}, {bits};", "i32", word)
        self.packed.record_unpack(result, op.removeprefix("from_"), word, lane % 2)
        return result

    def _pack_fields(self, fields: Sequence[Register], bits: int) -> list[Register]:
        """Pack the low `bits` of each of `fields` into 32-bit registers."""
        while bits < 32 and len(fields) > 1:
            text = f"prmt.b32 $0, $1, $2, {'0x40' if bits == 8 else '0x5410'};"
            pairs = zip(fields[::2], fields[1::2], strict=True)
            fields = [self._emit_pure(text, "i32", *pair) for pair in pairs]
            bits *= 2
        return list(fields)

    def emit_select_lanes(self, value: Value, lanes: Sequence[int]) -> list[Register]:
        return [value.handle[lane] for lane in lanes]

    def emit_build_vector(self, values: Sequence[Value]) -> list[Register]:
        return [register for value in values for register in value.handle]

    def _emit_lane_predicate(self, count: Value, lane: int) -> Value:
        """Emit `count > lane`. No count is near overflow, so its constant may change sides."""
        constant = self.offsets.split_sum(count.handle[0]).constant
        return count - constant > lane - constant

    def _emit_access_predicate(self, count: Value | None, lane: int) -> Value | None:
        return None if count is None else self._emit_lane_predicate(count, lane)

    def emit_lane_mask(self, count: Value, lanes: int) -> list[Register]:
        if self.variant.aligned:  # an aligned vector is in bounds entirely or not at all
            return [self._emit_lane_predicate(count, 0).handle[0]] * lanes
        return [self._emit_lane_predicate(count, lane).handle[0] for lane in range(lanes)]

    def _can_vectorize(self, lanes: int, space: MemorySpace, count: Value | None) -> bool:
        """Return whether an access is aligned. Only the caller's arrays can be unaligned."""
        is_internal = space in ("workspace", "atomic") or (
            count is None and space in ("global", "shared")
        )
        return self.variant.aligned or lanes == 1 or is_internal

    def _emit_access(
        self,
        opcode: str,
        address: Value,
        offset: int,
        scalar_type: ScalarType,
        byte_count: int,
        predicate: Value | None,
        data: Sequence[Register] = (),
    ) -> list[Register]:
        """Store `data`, or load if it is empty. A load gives zeros where `predicate` is false."""
        word_type = list_register_types(scalar_type, 1)[0]
        word_count = max(1, byte_count // SCALAR_TYPE_BYTES[word_type])
        suffix = f"u{8 * byte_count}" if byte_count < 4 else word_type.replace("i", "b")
        opcode = f"{opcode}.v{word_count}.{suffix}" if word_count > 1 else f"{opcode}.{suffix}"
        placeholders = [f"${index}" for index in range(word_count)]
        vector = f"{{{', '.join(placeholders)}}}" if word_count > 1 else placeholders[0]
        memory = f"[${word_count}+{offset}]"
        text = f"{opcode} {memory}, {vector};" if data else f"{opcode} {vector}, {memory};"
        operands = [*data, *(address.to("i32") if "shared" in opcode else address).handle]
        if predicate is not None:
            operands += predicate.convert("extend", "i32").handle
            move = f"mov.b{8 * SCALAR_TYPE_BYTES[word_type]}"
            zero_fill = "" if data else "".join(f"{move} {name}, 0; " for name in placeholders)
            text = f"{{.reg .pred p; setp.ne.u32 p, ${word_count + 1}, 0; {zero_fill}@p {text}}}"
        result_types = [] if data else [word_type] * word_count
        return self.builder.emit_ptx(text, result_types, operands, is_pure=False)

    def _get_load_opcode(self, space: MemorySpace) -> str:
        # ptxas hoists ld.global.nc above the griddepcontrol.wait of programmatic dependent launch.
        return (
            LOAD_OPCODES[space].replace(".nc", "") if self.variant.hopper else LOAD_OPCODES[space]
        )

    def emit_load(
        self,
        address: Value,
        scalar_type: ScalarType,
        lanes: int,
        count: Value | None,
        space: MemorySpace,
    ) -> list[Register]:
        opcode = self._get_load_opcode(space)
        item_bytes = SCALAR_TYPE_BYTES[scalar_type]
        words: list[Register] = []
        if self._can_vectorize(lanes, space, count):
            predicate = self._emit_access_predicate(count, 0)
            size = min(lanes * item_bytes, MAX_ACCESS_BYTES)
            for offset in range(0, lanes * item_bytes, size):
                words += self._emit_access(opcode, address, offset, scalar_type, size, predicate)
            return words
        for lane in range(lanes):
            predicate = self._emit_access_predicate(count, lane)
            offset = lane * item_bytes
            words += self._emit_access(opcode, address, offset, scalar_type, item_bytes, predicate)
        return self._pack_fields(words, 8 * item_bytes)

    def emit_store(
        self, address: Value, value: Value, count: Value | None, space: MemorySpace
    ) -> None:
        opcode = STORE_OPCODES.get(space, "st.global")
        scalar_type = value.scalar_type
        item_bytes = SCALAR_TYPE_BYTES[scalar_type]
        if self._can_vectorize(value.lanes, space, count):
            has_vector_atomics = scalar_type == "f32" and self.variant.hopper
            max_size = (
                item_bytes if space == "atomic" and not has_vector_atomics else MAX_ACCESS_BYTES
            )
            predicate = self._emit_access_predicate(count, 0)
            size = min(value.lanes * item_bytes, max_size)
            word_count = max(1, size // max(item_bytes, 4))
            for first_word in range(0, len(value.handle), word_count):
                data = value.handle[first_word : first_word + word_count]
                access = (address, first_word // word_count * size, scalar_type, size)
                if space == "non_temporal" and self.evict_first_predicate is not None:
                    self._emit_access("st.global.cs", *access, self.evict_first_predicate, data)
                    predicate = self.evict_first_predicate.convert("extend", "i32").equals(0)
                self._emit_access(opcode, *access, predicate, data)
            return
        fields = value.handle if item_bytes >= 4 else self.emit_op("extend", "i32", value)
        for lane, field in enumerate(fields):
            predicate = self._emit_access_predicate(count, lane)
            offset = lane * item_bytes
            self._emit_access(opcode, address, offset, scalar_type, item_bytes, predicate, [field])
