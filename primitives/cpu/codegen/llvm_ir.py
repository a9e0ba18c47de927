"""LLVM types, and the vector shuffles that need no knowledge of the target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from primkey.primitives.codegen.values import ScalarType, Value

# llvmlite has no type annotations.
type IrBuilder = Any
type IrType = Any
type IrValue = Any

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
SCALAR_IR_TYPES = {
    "f64": ir.DoubleType(),
    "f32": ir.FloatType(),
    "i64": I64,
    "i32": I32,
    "b16": I16,
    "b8": I8,
    "bool": I1,
}


def make_vector_type(element_type: IrType, lanes: int) -> IrType:
    """Return a vector of `lanes` of `element_type`, or `element_type` itself for one lane."""
    return element_type if lanes == 1 else ir.VectorType(element_type, lanes)


def get_ir_type(scalar_type: ScalarType, lanes: int) -> IrType:
    return make_vector_type(SCALAR_IR_TYPES[scalar_type], lanes)


def make_index_vector(indices: Sequence[int]) -> IrValue:
    return ir.VectorType(I32, len(indices))(list(indices))


def to_ir_vector(builder: IrBuilder, value: Value) -> IrValue:
    """Return `value` as an LLVM vector, even if it has one lane."""
    if value.lanes > 1:
        return value.handle
    zero_vector = ir.VectorType(SCALAR_IR_TYPES[value.scalar_type], 1)(None)
    return builder.insert_element(zero_vector, value.handle, I32(0))


def emit_concatenate(builder: IrBuilder, vectors: Sequence[Value]) -> Value:
    """Concatenate `vectors`, which have equal widths and whose count is a power of two."""
    if not (half := len(vectors) // 2):
        return vectors[0]
    low = emit_concatenate(builder, vectors[:half])
    high = emit_concatenate(builder, vectors[half:])
    indices = make_index_vector(range(2 * low.lanes))
    handle = builder.shuffle_vector(
        to_ir_vector(builder, low), to_ir_vector(builder, high), indices
    )
    return Value(low.scalar_type, 2 * low.lanes, handle)
