"""A minimal numba pipeline that keeps compilation fast, and LLVM's options for kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager

from primkey.primitives.cpu.traits import has_16_vector_registers
from primkey.primitives.keys import CpuTarget

PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,  # makes constant indices static
    typed_passes.NopythonTypeInference,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("device_function")
        for compiler_pass in PASSES:
            manager.add_pass(compiler_pass)
        manager.finalize()
        return [manager]


def remove_unused_extracts(module: ir.Module) -> None:
    """Remove unused `extractvalue`s, which are slow to print. Intrinsics unpack all of `ctx`."""
    blocks = [block for function in module.functions for block in function.blocks]
    instructions = [instruction for block in blocks for instruction in block.instructions]
    used = {id(operand) for instruction in instructions for operand in instruction.operands}
    phis = (instruction for instruction in instructions if isinstance(instruction, ir.PhiInstr))
    used.update(id(value) for phi in phis for value, _ in phi.incomings)
    for block in blocks:
        block.instructions[:] = [
            instruction
            for instruction in block.instructions
            if id(instruction) in used or not isinstance(instruction, ir.ExtractValue)
        ]


@contextmanager
def configure_llvm(target: CpuTarget) -> Iterator[None]:
    """Set LLVM's options for the kernels of `target`. They are global to the process."""
    values_and_defaults = {
        # With 16 registers, the machine scheduler finishes one vector's computation before it
        # starts the next, and GELU and Mish take a third longer.
        "enable-misched": (not has_16_vector_registers(target), True),
        # Loop strength reduction increments a pointer for each array, where one index suffices.
        "disable-lsr": (True, False),
        # This removes the branch around prefetch instructions from short loops.
        "enable-nontrivial-unswitch": (True, False),
    }
    for name, (value, _) in values_and_defaults.items():
        llvm.set_option("", f"-{name}={value:d}")
    try:
        yield
    finally:
        for name, (_, default) in values_and_defaults.items():
            llvm.set_option("", f"-{name}={default:d}")
