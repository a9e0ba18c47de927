"""Compiles a kernel key to an object file."""

from __future__ import annotations

import llvmlite.binding as llvm

from primkey.primitives.keys import CpuTarget, CpuVariant, HostInterpreter, KernelKey
from primkey.primitives.trace.opcodes import ENTRY_SYMBOL

from .codegen.object_file import emit_object_file
from .kernels.interpreter.dispatch import build_module


def compile_kernel(key: KernelKey) -> bytes:
    """Return the object file of `key`, whose target is a CPU."""
    target = key.target
    assert isinstance(target, CpuTarget)
    if isinstance(key.kernel, HostInterpreter):
        return emit_object_file(llvm.parse_assembly(str(build_module())), [ENTRY_SYMBOL], target)
    # These import numba. A process that uses only a GPU needs only the interpreter.
    from .codegen.frontend import compile_object_file
    from .kernels.exports import build_exports

    variant = key.config if isinstance(key.config, CpuVariant) else None
    return compile_object_file(build_exports(key.kernel, variant, target), target)
