"""Command-line options, markers, the shared kernel cache and the `array_library` fixture."""

import ctypes
import functools
import gc
import os
import shutil
import tempfile

import pytest
import skip_allowlist

MARKERS = {
    "gpu": "needs a CUDA device",
    "huge": "allocates many gigabytes; on the CPU it runs only with --huge",
    "exhaustive": "compiles a kernel that others nearly cover; runs only with --exhaustive",
    "portable": "is run again with kernels built for AVX2",
}


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="run many-gigabyte tests on the CPU too")
    parser.addoption("--exhaustive", action="store_true", help="run every dtype pair and post-op")
    parser.addoption("--strict-skips", action="store_true", help="fail on an unlisted skip reason")


def pytest_configure(config):
    for name, description in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {description}")
    if config.getoption("--strict-skips"):
        config.pluginmanager.register(skip_allowlist)
    if hasattr(config, "workerinput"):
        # With a PyTorch thread for each CPU in each worker, small models take minutes.
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        return  # an xdist worker inherits PRIMKEY_CACHE_DIR
    directory = os.environ.get("PRIMKEY_TEST_CACHE")
    if not directory:
        directory = tempfile.mkdtemp(prefix="primkey-tests-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    os.environ["PRIMKEY_CACHE_DIR"] = os.path.abspath(directory)


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        if item.get_closest_marker("exhaustive") and not config.getoption("--exhaustive"):
            return False
        if item.get_closest_marker("huge") and not item.get_closest_marker("gpu"):
            return config.getoption("--huge")
        return True

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)
    for item in items:
        if item.get_closest_marker("gpu") and not _has_gpu():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full garbage collection traverses PyTorch and every test item.


@pytest.fixture(scope="session")
def session_cache_directory():
    """The kernel cache that all tests share, for a subprocess that need not compile."""
    return os.environ["PRIMKEY_CACHE_DIR"]


@functools.cache
def _has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


@pytest.fixture(
    params=[
        "numpy",
        "torch",
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("cupy", marks=pytest.mark.gpu),
    ]
)
def array_library(request, monkeypatch):
    """Each array library on each of its devices. `parametrize_libraries` selects a subset.

    On a GPU most problems here are small enough for the register_norm kernel. It is disabled for
    CuPy, so that the kernels for large problems are tested as well.
    """
    from primkey.primitives.testing import array_libraries
    from primkey.primitives.trace.program_table import clear_programs

    if request.param == "cupy":
        monkeypatch.setattr(
            "primkey.primitives.gpu.planning.candidates.list_competitors", lambda *_: []
        )
        clear_programs()
        request.addfinalizer(clear_programs)

    module = pytest.importorskip(request.param.removesuffix("-cuda"))
    if request.param == "torch-cuda" and not module.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return {
        "numpy": array_libraries.NumPyLibrary,
        "torch": array_libraries.TorchLibrary,
        "torch-cuda": lambda: array_libraries.TorchLibrary("cuda"),
        "cupy": array_libraries.CuPyLibrary,
    }[request.param]()
