"""Loads and stores of a segment's tail access no memory past its end."""

import platform

import pytest
from norm_helpers import parametrize_cases, run_python

# Every array ends where a guard page begins, so an out-of-bounds access crashes.
PROGRAM = """
    import ctypes, mmap
    import numpy as np
    from norm_helpers import *
    from primkey.primitives.testing.array_libraries import NumPyLibrary

    class GuardPageLibrary(NumPyLibrary):
        def upload_array(self, array):
            size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
            memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), U8)
            guard_page = ctypes.c_void_p(memory.ctypes.data + size)
            assert ctypes.CDLL(None).mprotect(guard_page, mmap.PAGESIZE, 0) == 0
            copy = np.ndarray(array.shape, array.dtype, memory, size - array.nbytes, array.strides)
            copy[...] = array
            return copy

    array_library, count = GuardPageLibrary(), 0
    for variant, dtype, sizes in (
        (GROUP, S8, range(1, 70)),
        (GROUP_LAST, BF16, range(1, 70)),
        (LAYER, F32, (3, *range(17, 70))),
    ):
        for size in sizes:
            shape = (2, size + 1, 3) if variant.is_channels_last else (2, 32, size)
            call = variant.make_call(shape, dtype)
            verify_forward(array_library, call, out=array_library.upload_array(call.x))
            count += 1
    print(count)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the levels are x86's")
@parametrize_cases("target", ["", "x86-64"])
def test_arrays_may_end_at_a_guard_page(target):
    assert run_python(PROGRAM, PRIMKEY_CPU_TARGET=target) == "192"
