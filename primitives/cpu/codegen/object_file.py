"""Optimizes an LLVM module and emits its object file. It needs llvmlite, and not numba."""

from __future__ import annotations

from collections.abc import Collection
from typing import cast

import llvmlite.binding as llvm

from primkey.primitives.keys import CpuTarget


def emit_object_file(module: llvm.ModuleRef, exports: Collection[str], target: CpuTarget) -> bytes:
    """Return the object file of `module` for `target`, whose only symbols are `exports`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in exports:
            symbol.linkage = "internal"
    target_machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.name, features=_format_features(target), opt=3, reloc="static", jit=True
    )
    module.triple = target.triple
    module.data_layout = str(target_machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(target_machine, options)
    passes.getModulePassManager().run(module, passes)
    return cast(bytes, target_machine.emit_object(module))


def _format_features(target: CpuTarget) -> str:
    """Set every feature explicitly: a virtual machine may hide some that its CPU name implies."""
    absent = sorted(set(llvm.get_host_cpu_features()) - set(target.features))
    return ",".join([*(f"-{name}" for name in absent), *(f"+{name}" for name in target.features)])
