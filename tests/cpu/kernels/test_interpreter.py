"""The interpreter compiles without numba and for aarch64, and checks its own bounds."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest
from norm_helpers import run_python

from primkey.primitives.cpu import compiler, host
from primkey.primitives.dispatch.native_entry import create_entry, make_interpreter_key
from primkey.primitives.keys import CpuTarget
from primkey.primitives.trace.tracer import get_function_address


def test_compiling_the_interpreter_does_not_import_numba():
    code = """
        import sys
        from primkey.primitives.cpu import compiler
        from primkey.primitives.dispatch.native_entry import make_interpreter_key
        print(bool(compiler.compile_kernel(make_interpreter_key())), "numba" in sys.modules)
    """
    assert run_python(code) == "True False"


def test_the_aarch64_interpreter_receives_floats_in_a_float_register(monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = CpuTarget("aarch64-unknown-linux-gnu", "generic")
    monkeypatch.setattr(host, "get_native_target", lambda: target)
    features = dict.fromkeys(["fp-armv8", "neon", "sve"], True)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    object_file = compiler.compile_kernel(make_interpreter_key())
    sections = llvm.ObjectFileRef.from_data(object_file).sections()
    words = np.frombuffer(b"".join(each.data() for each in sections if each.is_text()), "<u4")
    str_d0_with_register_offset = 0xFC206800
    assert str_d0_with_register_offset in words & 0xFFE0FC1F  # without the address registers


def test_a_python_call_may_have_more_arguments_than_the_program_has_registers():
    entry = create_entry(
        lambda tracer, key, arguments: tracer.call_python(lambda *items: items, *arguments * 5000)
    )
    assert entry(None, "a") == entry(None, "a") == ("a",) * 5000


def test_a_struct_holds_repeated_constant_and_nested_fields():
    structs = []

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    def read_struct(address):
        *fields, inner_address = (ctypes.c_int64 * 5).from_address(address)
        structs.append([*fields, *(ctypes.c_int64 * 2).from_address(inner_address)])
        return 0

    def trace_call(tracer, key, arguments):
        size = tracer.unbox_int(arguments[0])
        inner = tracer.build_struct([size + 1, size * 3])
        outer = tracer.build_struct([size, 7, size + 1, size + 1, inner])
        tracer.call_native(get_function_address(read_struct), outer)

    entry = create_entry(trace_call)
    entry(None, 10)
    entry(None, 20)
    assert structs == [[10, 7, 11, 11, 11, 30], [20, 7, 21, 21, 21, 60]]


def test_an_entry_without_a_key_raises():
    with pytest.raises(RuntimeError, match="needs a key"):
        create_entry(lambda tracer, key, arguments: None)()
