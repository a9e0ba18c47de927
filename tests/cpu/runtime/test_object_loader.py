"""Both linkers run an object file, and a warm start needs only the one without LLVM."""

import ctypes
import platform

import llvmlite.binding as llvm
import pytest
from norm_helpers import run_python

from primkey.primitives.cache import LoadError
from primkey.primitives.cpu import host
from primkey.primitives.cpu.codegen.object_file import emit_object_file
from primkey.primitives.cpu.runtime import elf_linker
from primkey.primitives.cpu.runtime.object_loader import LoadedObject

SOURCE = """
@total = common global i64 0
@table = constant [2 x i64] [i64 100, i64 200]
@imported = external global i64
declare i32 @getpid()

define i64 @accumulate(i64 %index) {
  %address = getelementptr i64, ptr @table, i64 %index
  %term = load i64, ptr %address
  %old = load i64, ptr @total
  %new = add i64 %old, %term
  store i64 %new, ptr @total
  %offset = load i64, ptr @imported
  call i32 @getpid()
  %result = add i64 %new, %offset
  ret i64 %result
}
"""
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")


@pytest.fixture(scope="module")
def object_file():
    module = llvm.parse_assembly(SOURCE)
    return emit_object_file(module, ["accumulate", "total"], host.get_baseline_target())


@pytest.mark.parametrize("uses_llvm", [False, True])
def test_code_reads_constants_variables_and_imports(object_file, monkeypatch, uses_llvm):
    if uses_llvm:
        monkeypatch.setattr(elf_linker, "_R_X86_64_64", None)
    imported = ctypes.c_int64(7)
    code = LoadedObject(object_file, {"imported": ctypes.addressof(imported)})
    accumulate = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.get_address("accumulate"))
    assert [accumulate(0), accumulate(1)] == [107, 307]
    assert ctypes.c_int64.from_address(code.get_address("total")).value == 300
    with pytest.raises(LoadError, match="has no symbol 'absent'"):
        code.get_address("absent")


@needs_x86
def test_missing_import_is_a_load_error(object_file):
    with pytest.raises(LoadError, match="needs the symbol 'imported'"):
        LoadedObject(object_file)


@needs_x86
def test_warm_start_detects_the_same_cpu_without_importing_llvm():
    program = """
        import sys
        import numpy as np
        from primkey.primitives import prepare, rms_norm

        key, _ = prepare(rms_norm, np.ones((2, 8), "f4")).kernels[0]
        print(key.target, "llvmlite.binding" in sys.modules)
    """
    assert run_python(program) == f"{host.get_default_target()} False"
