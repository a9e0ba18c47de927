"""Links an object file with LLVM's MCJIT, on the platforms that `elf_linker` does not serve."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

import llvmlite.binding as llvm

# llvmlite holds one lock during each of its calls. A child forked in the middle of another thread's
# call could never load a kernel, so a fork waits for that call to return.
with suppress(AttributeError):  # the lock is private to llvmlite
    _llvm_lock = llvm.ffi.lib._lock._lock
    os.register_at_fork(
        before=_llvm_lock.acquire,
        after_in_parent=_llvm_lock.release,
        after_in_child=_llvm_lock.release,
    )


def link_object(data: bytes, imports: Mapping[str, int]) -> tuple[object, Callable[[str], int]]:
    """Return the engine that holds the object file `data`, and its lookup of symbols by name.

    An undefined symbol is taken from `imports`, or else from the process.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    module = llvm.parse_assembly("".join(f'@"{name}" = external global i8\n' for name in imports))
    engine = llvm.create_mcjit_compiler(module, target.create_target_machine(jit=True))
    for name, address in imports.items():
        engine.add_global_mapping(module.get_global_variable(name), address)
    engine.add_object_file(llvm.ObjectFileRef.from_data(data))
    engine.finalize_object()
    return engine, engine.get_global_value_address
