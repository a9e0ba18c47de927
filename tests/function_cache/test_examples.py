"""The examples of docs/cache.md build once, and then run from a bundle without a compiler."""

import re

import pytest
from cache.support import TESTS_DIRECTORY, run_script

from primkey.primitives.cache.disassembly import find_cuda_tool

PAGE = (TESTS_DIRECTORY.parent / "docs" / "cache.md").read_text(encoding="utf-8")
CPU_FUNCTION, GPU_BUILDER, GPU_LAUNCH, TUNING, _ = re.findall(
    r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE
)
PRINT_COMPILERS = "print({'numba', 'numba_cuda_mlir', 'llvmlite.binding'} & sys.modules.keys())"


@pytest.fixture
def run_twice(directory, tmp_path, primkey):
    """Returns the output of a program, after checking that a server repeats it from a bundle."""

    def run_program(program):
        output = run_script(program, PRIMKEY_CACHE_DIR=directory)
        primkey("cache", "export", tmp_path / "bundle")
        server_output = run_script(
            program + PRINT_COMPILERS,
            PRIMKEY_CACHE_DIR=tmp_path / "server",
            PRIMKEY_CACHE_SOURCES=tmp_path / "bundle",
            PRIMKEY_NO_COMPILE=1,
        )
        assert server_output == f"{output}\nset()"
        return output

    return run_program


def test_cpu_function(run_twice):
    assert run_twice(CPU_FUNCTION) == "3.0"


def test_gpu_kernel_compiles(run_twice, cache, primkey):
    pytest.importorskip("numba_cuda_mlir")
    assert run_twice(GPU_BUILDER + "print(build_scale_kernel(3.0, 'sm_90')[1:4])\n") == "b'ELF'"
    if find_cuda_tool("nvdisasm"):
        assert "FMUL" in primkey("cache", "show", cache.entries()[0].digest, "--asm").out


@pytest.mark.gpu
def test_gpu_kernel_runs(run_twice):
    pytest.importorskip("cupy")
    assert run_twice(GPU_BUILDER + GPU_LAUNCH) == "3000.0"


def test_tuning_result(run_twice, cache):
    assert re.fullmatch(r"Tile\(rows=\d+\)", run_twice(TUNING))
    assert [entry.keep for entry in cache.entries()] == [True]
