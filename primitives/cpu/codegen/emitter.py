"""The CPU emitter: generates LLVM vector IR, which LLVM legalizes for the target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    Emitter,
    MemorySpace,
    ScalarType,
    Value,
    apply_op,
    get_emitter,
)
from primkey.primitives.cpu.params import CACHE_LINE_BYTES
from primkey.primitives.keys import CpuTarget, DataType

from . import math_f64, partial_vectors
from .int8_packing import ROUND_CURRENT_MODE, emit_int8_conversion
from .llvm_ir import (
    I1,
    I8,
    I16,
    I32,
    I64,
    SCALAR_IR_TYPES,
    IrBuilder,
    IrType,
    IrValue,
    emit_concatenate,
    get_ir_type,
    make_index_vector,
    make_vector_type,
    to_ir_vector,
)

INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "rint": "rint", "fma": "fmuladd"}
BITWISE = {"and": "and_", "or": "or_", "xor": "xor", "shl": "shl", "shr": "lshr"}
COMPARISON_OPERATORS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
BIT_CASTS = {"extend": "zext", "extend_signed": "sext", "truncate": "trunc", "view": "bitcast"}
ROUND_DOWN_NO_EXCEPTIONS = 9  # an AVX-512 immediate


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


def _get_type_suffix(scalar_type: ScalarType, lanes: int) -> str:
    name = scalar_type.replace("b", "i")
    return name if lanes == 1 else f"v{lanes}{name}"


class LlvmEmitter(Emitter):
    def __init__(self, builder: IrBuilder, target: CpuTarget) -> None:
        self.builder = builder
        self.target = target

    def emit_call(self, name: str, return_type: IrType, *handles: IrValue) -> IrValue:
        signature = ir.FunctionType(return_type, [handle.type for handle in handles])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, handles)

    def emit_constant(self, scalar_type: ScalarType, number: float) -> IrValue:
        if scalar_type == "f32":  # llvmlite cannot print a double that overflows an f32
            return self.builder.fptrunc(
                SCALAR_IR_TYPES["f64"](float(number)), SCALAR_IR_TYPES["f32"]
            )
        return SCALAR_IR_TYPES[scalar_type](float(number) if scalar_type == "f64" else int(number))

    def supports_op(self, op: str) -> bool:
        if op in ("to_f16", "from_f16"):
            return "f16c" in self.target.features or self.target.triple.startswith("aarch64")
        if op in ("to_s8", "to_u8"):
            return self.target.vector_bytes >= 32
        if op == "scale":
            return {"avx512bw", "avx512dq"} <= set(self.target.features)
        return op == "to_bf16" and "avx512bf16" in self.target.features

    def emit_op(self, op: str, scalar_type: ScalarType, *operands: Value) -> IrValue:
        builder = self.builder
        first = operands[0]
        handles = [operand.handle for operand in operands]
        result_type = get_ir_type(scalar_type, first.lanes)
        is_float = first.scalar_type in ("f32", "f64")
        if op == "div" and not is_float:
            return builder.udiv(*handles)
        if op in ("add", "sub", "mul", "div", "neg"):
            return getattr(builder, "f" * is_float + op)(*handles)
        if op in INTRINSICS:
            return self.emit_call(
                f"llvm.{INTRINSICS[op]}.{_get_type_suffix(scalar_type, first.lanes)}",
                result_type,
                *handles,
            )
        if op in BITWISE:
            return getattr(builder, BITWISE[op])(*handles)
        if op in COMPARISON_OPERATORS:
            compare = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
            return (compare if is_float else builder.icmp_signed)(
                COMPARISON_OPERATORS[op], *handles
            )
        if op in BIT_CASTS:
            return getattr(builder, BIT_CASTS[op])(handles[0], result_type)
        if op in math_f64.FUNCTIONS:
            return math_f64.FUNCTIONS[op](first).handle
        match op:
            case "select":
                return builder.select(handles[0], *map(self._emit_load_fence, operands[1:]))
            case "clamp_min" | "max":
                return builder.select((first < operands[1]).handle, handles[1], handles[0])
            case "clamp_max":
                return builder.select((first > operands[1]).handle, handles[1], handles[0])
            case "reciprocal":
                return (1 / first).handle
            case "rsqrt":
                return (1 / apply_op("sqrt", first)).handle
            case "fraction":  # x - floor(x), and 0 for infinities
                return self._emit_avx512("reduce", operands, I32(ROUND_DOWN_NO_EXCEPTIONS))
            case "scale":  # x * 2**floor(y)
                return self._emit_avx512("scalef", operands)
            case "cast":
                return self._emit_cast(first, scalar_type)
            case "from_f16":
                halves = builder.bitcast(handles[0], make_vector_type(ir.HalfType(), first.lanes))
                return builder.fpext(halves, result_type)
            case "to_f16" | "to_bf16":
                scalar = ir.HalfType() if op == "to_f16" else _BFloatType()
                truncated = builder.fptrunc(handles[0], make_vector_type(scalar, first.lanes))
                return builder.bitcast(truncated, result_type)
            case "to_s8" | "to_u8":
                return self._emit_int8(first, DataType.s8 if op == "to_s8" else DataType.u8)
        raise NotImplementedError(op)

    def _emit_int8(self, value: Value, dtype: DataType) -> IrValue:
        vector_bytes = self.target.vector_bytes
        parts = [
            value.select_lanes(range(start, min(start + vector_bytes, value.lanes)))
            for start in range(0, value.lanes, vector_bytes)
        ]
        packed = [emit_int8_conversion(self.emit_call, x, dtype, vector_bytes) for x in parts]
        return emit_concatenate(self.builder, packed).handle

    def _emit_fence(self, handle: IrValue, scalar_type: ScalarType, lanes: int) -> IrValue:
        """Return `handle` behind an arithmetic fence, which LLVM does not optimize across."""
        return self.emit_call(
            f"llvm.arithmetic.fence.{_get_type_suffix(scalar_type, lanes)}", handle.type, handle
        )

    def _emit_load_fence(self, value: Value) -> IrValue:
        """Keep LLVM from folding a select into a masked load, which would serialize two misses."""
        if isinstance(value.handle, ir.LoadInstr) and value.scalar_type in ("f32", "f64"):
            return self._emit_fence(value.handle, value.scalar_type, value.lanes)
        return value.handle

    def _emit_avx512(self, name: str, operands: Sequence[Value], *immediates: IrValue) -> IrValue:
        """Emit an f32 instruction that LLVM neither selects nor legalizes, 16 lanes at a time."""
        lanes = operands[0].lanes
        f32_vector_type = get_ir_type("f32", 16)
        trailing_arguments = (*immediates, f32_vector_type(None), I16(-1), I32(ROUND_CURRENT_MODE))
        results = []
        for start in range(0, lanes, 16):
            slices = [
                self.emit_select_lanes(x, [(start + lane) % lanes for lane in range(16)])
                for x in operands
            ]
            handle = self.emit_call(
                f"llvm.x86.avx512.mask.{name}.ps.512", f32_vector_type, *slices, *trailing_arguments
            )
            results.append(Value("f32", 16, handle))
        return self.emit_select_lanes(emit_concatenate(self.builder, results), range(lanes))

    def _emit_cast(self, value: Value, scalar_type: ScalarType) -> IrValue:
        is_widening = SCALAR_TYPE_BYTES[scalar_type] > SCALAR_TYPE_BYTES[value.scalar_type]
        name = {
            "ff": "fpext" if is_widening else "fptrunc",
            "ii": "sext" if is_widening else "trunc",
            "if": "sitofp",
            "fi": "fptosi",
        }[value.scalar_type[0] + scalar_type[0]]
        return getattr(self.builder, name)(value.handle, get_ir_type(scalar_type, value.lanes))

    def emit_select_lanes(self, value: Value, lanes: Sequence[int]) -> IrValue:
        vector = to_ir_vector(self.builder, value)
        if len(lanes) == 1:
            return self.builder.extract_element(vector, I32(lanes[0]))
        return self.builder.shuffle_vector(vector, vector, make_index_vector(lanes))

    def emit_build_vector(self, values: Sequence[Value]) -> IrValue:
        if len(values) == 1:
            return values[0].handle
        vector = get_ir_type(values[0].scalar_type, len(values))(None)
        for lane, value in enumerate(values):
            vector = self.builder.insert_element(vector, value.handle, I32(lane))
        return vector

    def emit_lane_mask(self, count: Value, lanes: int) -> IrValue:
        if lanes == 1:
            return (count > 0).handle
        capped = self.emit_call("llvm.smin.i64", I64, count.handle, I64(lanes))
        valid_lanes = Value("i64", 1, self.emit_call("llvm.smax.i64", I64, capped, I64(0)))
        if self.target.vector_bytes < 64:
            return (
                Value("i32", lanes, make_index_vector(range(lanes))) < valid_lanes.to("i32")
            ).handle
        # AVX-512 masks are integers. Shifting by 64 is undefined, so a select handles that case.
        bits = self.builder.not_(self.builder.shl(I64(-1), valid_lanes.handle))
        bits = self.builder.select((valid_lanes < 64).handle, bits, I64(-1))
        return self.builder.bitcast(
            self.builder.trunc(bits, ir.IntType(lanes)), make_vector_type(I1, lanes)
        )

    def _emit_vector_mask(self, count: Value, lanes: int) -> IrValue:
        return to_ir_vector(self.builder, Value("bool", lanes, self.emit_lane_mask(count, lanes)))

    def emit_load(
        self,
        address: Value,
        scalar_type: ScalarType,
        lanes: int,
        count: Value | None,
        space: MemorySpace,
    ) -> IrValue:
        builder = self.builder
        width = self.target.vector_bytes
        pointer = builder.inttoptr(address.handle, get_ir_type(scalar_type, lanes).as_pointer())
        if count is None:
            return builder.load(pointer, align=1)
        if lanes > 1 and (width == 16 or (width == 32 and SCALAR_TYPE_BYTES[scalar_type] < 4)):
            return partial_vectors.load_partial(builder, address, scalar_type, lanes, count).handle
        vector = ir.VectorType(SCALAR_IR_TYPES[scalar_type], lanes)
        name = f"llvm.masked.load.v{lanes}{_get_type_suffix(scalar_type, 1)}.p0"
        loaded = self.emit_call(
            name, vector, pointer, self._emit_vector_mask(count, lanes), vector(None)
        )
        return loaded if lanes > 1 else builder.extract_element(loaded, I32(0))

    def emit_store(
        self, address: Value, value: Value, count: Value | None, space: MemorySpace
    ) -> None:
        builder = self.builder
        scalar_type, lanes = value.scalar_type, value.lanes
        pointer = builder.inttoptr(address.handle, value.handle.type.as_pointer())
        if count is None and space == "non_temporal":
            self._store_non_temporal(address, value)
        elif count is None:
            builder.store(value.handle, pointer, align=1)
        elif self.target.vector_bytes < 64:
            partial_vectors.store_partial(builder, address, value, count)
        else:
            name = f"llvm.masked.store.v{lanes}{_get_type_suffix(scalar_type, 1)}.p0"
            self.emit_call(
                name,
                ir.VoidType(),
                to_ir_vector(self.builder, value),
                pointer,
                self._emit_vector_mask(count, lanes),
            )

    def _store_non_temporal(self, address: Value, value: Value) -> None:
        """Store without a fence: the atomic add that counts a finished task orders the stores.

        LLVM ignores the non-temporal hint on bfloat lanes, so every type is stored as f32.
        """
        builder = self.builder
        size = value.lanes * SCALAR_TYPE_BYTES[value.scalar_type]
        f32_vector_type = get_ir_type("f32", size // 4)
        words = self._emit_fence(builder.bitcast(value.handle, f32_vector_type), "f32", size // 4)
        pointer = builder.inttoptr(address.handle, f32_vector_type.as_pointer())
        instruction = builder.store(words, pointer, align=min(CACHE_LINE_BYTES, size))
        instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def to_bitmask(mask: Value) -> Value:
    """Return an integer whose bit n is lane n of `mask`."""
    handle = None
    if isinstance(emitter := get_emitter(), LlvmEmitter):
        bits = emitter.builder.bitcast(mask.handle, ir.IntType(mask.lanes))
        handle = emitter.builder.zext(bits, I64)
    return Value("i64", 1, handle)


def allocate_stack(byte_count: int) -> Value:
    """Return the address of `byte_count` bytes that last until the calling function returns."""
    handle = None
    if isinstance(emitter := get_emitter(), LlvmEmitter):
        memory = cgutils.alloca_once(emitter.builder, ir.ArrayType(I8, byte_count))
        memory.align = CACHE_LINE_BYTES
        handle = emitter.builder.ptrtoint(memory, I64)
    return Value("i64", 1, handle)


def concatenate_vectors(vectors: Sequence[Value]) -> Value:
    """Concatenate `vectors`, as `emit_concatenate` does, with the current emitter."""
    if isinstance(emitter := get_emitter(), LlvmEmitter):
        return emit_concatenate(emitter.builder, vectors)
    return Value(vectors[0].scalar_type, sum(vector.lanes for vector in vectors), None)


def store_if(
    condition: Value,
    address: Value,
    value: Value,
    count: Value | None,
    space: MemorySpace = "global",
) -> None:
    """Store the first `count` lanes of `value` in a branch on `condition`."""
    with emit_if(condition):
        get_emitter().emit_store(address, value, count, space)


@contextmanager
def emit_if(condition: Value) -> Iterator[None]:
    """Emit the `with` block in a branch on `condition`. No value that it defines may outlive it."""
    if isinstance(emitter := get_emitter(), LlvmEmitter):
        with emitter.builder.if_then(condition.handle):
            yield
    else:
        yield


def prefetch_line(address: Value) -> None:
    """Prefetch the cache line at `address` into L2."""
    if isinstance(emitter := get_emitter(), LlvmEmitter):
        pointer = emitter.builder.inttoptr(address.handle, I8.as_pointer())
        emitter.emit_call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))
