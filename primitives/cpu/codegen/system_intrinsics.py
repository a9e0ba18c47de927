"""Intrinsics on 64-bit integers: atomic operations, and calls of C functions."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from primkey.primitives.codegen.values import Value, get_emitter

from .emitter import LlvmEmitter
from .frontend import Int64, as_int, as_value, intrinsic
from .llvm_ir import I32, I64, IrType, IrValue


def make_integer_intrinsic(emit_ir: Callable[..., IrValue]) -> Callable[..., Int64]:
    """Make an intrinsic of `emit_ir(emitter, *handles)`, which returns an i64, or None for 0."""

    @intrinsic
    def emit_integer(*arguments: Int64) -> Int64:
        emitter = get_emitter()
        if not isinstance(emitter, LlvmEmitter):  # type inference
            return as_int(Value("i64", 1, None))
        result = emit_ir(emitter, *(as_value(argument).handle for argument in arguments))
        return as_int(Value("i64", 1, I64(0) if result is None else result))

    return emit_integer


def declare_external(symbol: str) -> Callable[..., Int64]:
    """Return an intrinsic that calls the C function `symbol`."""
    return make_integer_intrinsic(
        lambda emitter, *arguments: emitter.emit_call(symbol, I64, *arguments)
    )


def to_word_pointer(emitter: LlvmEmitter, address: IrValue) -> IrValue:
    return emitter.builder.inttoptr(address, I64.as_pointer())


def _make_indirect_call(return_type: IrType) -> Callable[..., Int64]:
    def emit_call(emitter: LlvmEmitter, address: IrValue, *arguments: IrValue) -> IrValue:
        signature = ir.FunctionType(return_type, [I64] * len(arguments))
        function = emitter.builder.inttoptr(address, signature.as_pointer())
        return emitter.builder.sext(emitter.builder.call(function, arguments), I64)

    return make_integer_intrinsic(emit_call)


call_address = _make_indirect_call(I64)
call_address_i32 = _make_indirect_call(I32)


@make_integer_intrinsic
def pause_spin(emitter: LlvmEmitter) -> None:
    """Tell the processor that this is a spin-wait loop."""
    if emitter.target.triple.startswith("x86"):
        emitter.emit_call("llvm.x86.sse2.pause", ir.VoidType())


@make_integer_intrinsic
def atomic_load(emitter: LlvmEmitter, address: IrValue) -> IrValue:
    return emitter.builder.load_atomic(to_word_pointer(emitter, address), "seq_cst", 8)


@make_integer_intrinsic
def atomic_store(emitter: LlvmEmitter, address: IrValue, value: IrValue) -> None:
    emitter.builder.store_atomic(value, to_word_pointer(emitter, address), "release", 8)


@make_integer_intrinsic
def atomic_add(emitter: LlvmEmitter, address: IrValue, addend: IrValue) -> IrValue:
    """Add `addend` at `address`, and return the previous value."""
    return emitter.builder.atomic_rmw("add", to_word_pointer(emitter, address), addend, "seq_cst")


@make_integer_intrinsic
def atomic_compare_exchange(
    emitter: LlvmEmitter, address: IrValue, expected: IrValue, desired: IrValue
) -> IrValue:
    """Store `desired` if `address` holds `expected`, and return the previous value."""
    pointer = to_word_pointer(emitter, address)
    result = emitter.builder.cmpxchg(pointer, expected, desired, "seq_cst")
    return emitter.builder.extract_value(result, 0)
