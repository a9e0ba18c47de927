"""Machine code stays loaded exactly as long as a callable refers to it."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

from primkey.primitives import prepare, rms_norm
from primkey.primitives.arrays import NUMPY_BACKEND
from primkey.primitives.cache import default_cache
from primkey.primitives.cpu import backend
from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.lowering.transpose import TransposeLayout
from primkey.primitives.trace.program_table import clear_programs


@pytest.fixture
def loaded_codes(monkeypatch):
    """Weak references to the code of each launch traced in the test. No cache holds the code."""
    references = []
    load_first, record_launch = backend.load_first_available, backend._record_launch

    def load_uncached(keys, loader):
        default_cache()._loaded.clear_items()
        key, code, outcome = load_first(keys, loader)
        default_cache()._loaded.clear_items()
        return key, code, outcome

    def record_code(tracer, kernel, *arguments):
        references.append(weakref.ref(kernel.code))
        record_launch(tracer, kernel, *arguments)

    monkeypatch.setattr(backend, "_record_launch", record_code)
    monkeypatch.setattr(backend, "load_first_available", load_uncached)
    clear_programs()
    return references


def count_loaded(references):
    gc.collect()
    return sum(reference() is not None for reference in references)


def create_transposer():
    """Return an entry that transposes 64 x 64 float32 values from one address to another."""
    layout = TransposeLayout(4, 64, 256, 64, 256, 1, 0, 0, 1, 0, 0)

    def trace_call(tracer, key, arguments):
        addresses = map(tracer.unbox_int, arguments)
        backend.trace_transpose_launch(tracer, layout, *addresses, NUMPY_BACKEND)

    return create_entry(trace_call)


def test_a_program_keeps_its_code_until_it_is_deleted(loaded_codes):
    source = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    first, second = np.empty_like(source), np.empty_like(source)
    entry = create_transposer()
    entry(None, source.ctypes.data, first.ctypes.data)
    assert count_loaded(loaded_codes) == 1
    entry(None, source.ctypes.data, second.ctypes.data)
    np.testing.assert_array_equal([first, second], [source.T] * 2)
    del entry
    assert count_loaded(loaded_codes) == 0


def test_code_stays_mapped_for_a_finalizer_in_the_same_garbage_cycle(loaded_codes):
    source = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    result = np.empty_like(source)

    class Owner:
        def __del__(self):
            self.entry(None, source.ctypes.data, result.ctypes.data)

    entry = create_transposer()
    entry(None, source.ctypes.data, result.ctypes.data)
    result[...] = 0
    gc.collect()  # finalizers run in order of age, so the owner must be younger than the code
    owner = Owner()
    owner.entry, owner.cycle = entry, owner
    del owner, entry
    assert count_loaded(loaded_codes) == 0
    assert len(loaded_codes) == 1
    np.testing.assert_array_equal(result, source.T)


def test_a_finalizer_in_a_reference_cycle_can_call_a_norm(loaded_codes):
    x, results = np.ones((4, 64), np.float32), []

    class Owner:
        def __del__(self):
            results.append(self.norm(x))

    owner = Owner()
    owner.norm, owner.cycle = prepare(rms_norm, x), owner
    expected = owner.norm(x)
    del owner
    gc.collect()
    np.testing.assert_array_equal(results, [expected])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_inductors_code_keeps_its_kernels(loaded_codes, is_transposed):
    torch = pytest.importorskip("torch")
    x = torch.randn(64, 72).t() if is_transposed else torch.randn(5, 64)
    call = torch.compile(lambda x: rms_norm(x), fullgraph=True, dynamic=False)
    expected = call(x)
    assert count_loaded(loaded_codes) == len(loaded_codes) >= 1 + is_transposed
    assert torch.equal(call(x), expected)


def test_the_interpreter_exits_while_calls_are_in_flight():
    program = """
import atexit, gc, threading
import numpy as np
from primkey.primitives import prepare, rms_norm
from primkey.primitives.cache import default_cache

x, started = np.ones((512, 4096), np.float32), threading.Barrier(3)

def call_forever():
    norm = prepare(rms_norm, x)
    norm(x)
    started.wait()
    while True:
        norm(x)

for _ in range(2):
    threading.Thread(target=call_forever, daemon=True).start()
started.wait()
default_cache()._loaded.clear_items()
gc.collect()
atexit.register(lambda norm: print(norm(x)[0, 0].round()), prepare(rms_norm, x))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "1.0\n"), process.stderr
