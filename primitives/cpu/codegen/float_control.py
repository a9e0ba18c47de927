"""Emits reads and writes of a thread's floating-point control register.

Kernels assume IEEE 754 defaults: round to nearest, subnormals kept, and exceptions masked. The
register is per thread, and `torch.set_flush_denormal` or `fesetround` changes only the caller's.
"""

from __future__ import annotations

from llvmlite import ir
from numba.core import cgutils

from .emitter import LlvmEmitter
from .llvm_ir import I32, I64, IrValue

MXCSR_DEFAULT, MXCSR_STATUS_FLAGS = 0x1F80, 0x3F
FPCR_DEFAULT = 0


def emit_reset(emitter: LlvmEmitter) -> IrValue:
    """Select the default modes, and return the register's previous value."""
    previous = _emit_read(emitter)
    _emit_write_unless_default(
        emitter, previous, I64(MXCSR_DEFAULT if _is_x86(emitter) else FPCR_DEFAULT)
    )
    return previous


def emit_restore(emitter: LlvmEmitter, previous: IrValue) -> None:
    """Undo the `emit_reset` that returned `previous`."""
    _emit_write_unless_default(emitter, previous, previous)


def _is_x86(emitter: LlvmEmitter) -> bool:
    return emitter.target.triple.startswith("x86")


def _is_aarch64(emitter: LlvmEmitter) -> bool:
    return emitter.target.triple.startswith(("aarch64", "arm64"))


def _emit_read(emitter: LlvmEmitter) -> IrValue:
    if _is_x86(emitter):
        slot = cgutils.alloca_once(emitter.builder, I32)
        emitter.emit_call("llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        return emitter.builder.zext(emitter.builder.load(slot), I64)
    return emitter.emit_call("llvm.aarch64.get.fpcr", I64) if _is_aarch64(emitter) else I64(0)


def _emit_write_unless_default(emitter: LlvmEmitter, previous: IrValue, value: IrValue) -> None:
    """Write `value` unless `previous` holds the default modes: a write can stall the pipeline."""
    builder = emitter.builder
    if _is_x86(emitter):
        modes = builder.and_(previous, I64(~MXCSR_STATUS_FLAGS))
        with builder.if_then(builder.icmp_unsigned("!=", modes, I64(MXCSR_DEFAULT)), likely=False):
            slot = cgutils.alloca_once_value(builder, builder.trunc(value, I32))
            emitter.emit_call("llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    elif _is_aarch64(emitter):
        with builder.if_then(
            builder.icmp_unsigned("!=", previous, I64(FPCR_DEFAULT)), likely=False
        ):
            emitter.emit_call("llvm.aarch64.set.fpcr", ir.VoidType(), value)
