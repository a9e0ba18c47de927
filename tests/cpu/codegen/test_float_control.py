"""Results depend neither on a thread's floating-point modes nor on the thread count."""

import ctypes
import platform
from contextlib import contextmanager

import llvmlite.binding as llvm
import numpy as np
import pytest
from norm_helpers import (
    assert_same_bits,
    make_random_array,
    parametrize_cases,
    parametrize_libraries,
)

from primkey.primitives import backward, get_num_threads, layer_norm, ops, set_num_threads
from primkey.primitives.cpu import compiler, host
from primkey.primitives.cpu.backend import make_transpose_key
from primkey.primitives.keys import CpuTarget, ThreadRuntime
from primkey.serial import replace

torch = pytest.importorskip("torch")
needs_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="uses x86-64's fenv_t"
)

SHAPE = (2048, 1024)
MXCSR_INDEX, MXCSR_STATUS_FLAGS = 7, 0x3F  # in fenv_t, as 32-bit words
MODES = {
    "flush to zero": 0x8000,
    "denormals are zero": 0x40,
    "round down": 0x2000,
    "round up": 0x4000,
    "round toward zero": 0x6000,
}


def read_environment():
    environment = (ctypes.c_uint32 * 8)()
    assert ctypes.CDLL("libm.so.6").fegetenv(environment) == 0
    return environment


def read_modes():
    return read_environment()[MXCSR_INDEX] & ~MXCSR_STATUS_FLAGS


def toggle_modes(mode_bits):
    environment = read_environment()
    environment[MXCSR_INDEX] ^= mode_bits
    assert ctypes.CDLL("libm.so.6").fesetenv(environment) == 0


def run_on_openmp_team(function):
    """Return the results of `function` on both threads of PyTorch's team, by thread number."""
    runtime, results = ctypes.CDLL(torch._C.__file__), {}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def run_member(_):
        results[runtime.omp_get_thread_num()] = function()

    runtime.GOMP_parallel(run_member, None, 2, 0)
    return results


@contextmanager
def use_modes(mode_bits):
    toggle_modes(mode_bits)
    try:
        yield
    finally:
        toggle_modes(mode_bits)


@contextmanager
def use_threads(thread_count):
    previous_count, previous_torch_count = get_num_threads(), torch.get_num_threads()
    set_num_threads(thread_count)
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        set_num_threads(previous_count)
        torch.set_num_threads(previous_torch_count)


def make_inputs(array_library):
    """Return x and a weight that makes every second column of the result subnormal."""
    weight = np.tile(np.array([1.1, 1e-39], np.float32), SHAPE[1] // 2)
    return array_library.upload_array(make_random_array(SHAPE)), array_library.upload_array(weight)


@needs_x86_linux
@parametrize_libraries("numpy", "torch")
@parametrize_cases("mode", MODES)
@parametrize_cases("thread_count", [1, 2])
def test_modes_of_the_caller_change_no_bit_and_are_restored(array_library, mode, thread_count):
    x, weight = make_inputs(array_library)
    with use_threads(thread_count):
        expected = array_library.download_array(layer_norm(x, weight))
        with use_modes(MODES[mode]):
            expected_modes = read_modes()
            actual = layer_norm(x, weight)
            assert read_modes() == expected_modes
    assert expected[:, 1].any()
    assert_same_bits(array_library.download_array(actual), expected)


@needs_x86_linux
@parametrize_libraries("torch")
def test_modes_of_openmp_workers_change_no_bit_and_are_restored(array_library):
    x, weight = make_inputs(array_library)
    mode_bits = MODES["flush to zero"] | MODES["round up"]
    with use_threads(2):
        expected = array_library.download_array(layer_norm(x, weight))
        run_on_openmp_team(lambda: toggle_modes(mode_bits))
        try:
            expected_modes = run_on_openmp_team(read_modes)
            actual = layer_norm(x, weight)
            actual_modes = run_on_openmp_team(read_modes)
        finally:
            run_on_openmp_team(lambda: toggle_modes(mode_bits))
    assert len(actual_modes) == 2
    assert actual_modes == expected_modes
    assert_same_bits(array_library.download_array(actual), expected)


def test_gradient_summed_by_pytorch_is_independent_of_the_thread_count():
    x, dy = (torch.from_numpy(make_random_array((2, 100_003), seed=seed)) for seed in (0, 1))
    result = layer_norm(x, post_ops=[ops.mul(torch.ones(1, 1))], full_output=True)
    gradients = []
    for thread_count in (2, 1, 3):
        with use_threads(thread_count):
            gradients.append(backward(result, dy).operands[0].numpy())
    for actual in gradients[1:]:
        assert_same_bits(actual, gradients[0])


def test_aarch64_runtime_reads_and_writes_fpcr():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = CpuTarget("aarch64-unknown-linux-gnu", "generic", ("neon",))
    key = replace(
        make_transpose_key(4, host.get_native_target()), kernel=ThreadRuntime(), target=target
    )
    sections = llvm.ObjectFileRef.from_data(compiler.compile_kernel(key)).sections()
    code = b"".join(section.data() for section in sections if section.is_text())
    opcodes = set(np.frombuffer(code, "<u4") & 0xFFFFFFE0)  # without the register operand
    mrs_fpcr, msr_fpcr = 0xD53B4400, 0xD51B4400
    assert {mrs_fpcr, msr_fpcr} <= opcodes
