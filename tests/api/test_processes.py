"""Behavior that needs a new process: imports, logging and the CPU target."""

import os
import platform
import subprocess
import sys

import pytest
from norm_helpers import TESTS_DIRECTORY, run_python

from primkey.primitives.text import read_text

PORTABLE_TEST_PATHS = [str(TESTS_DIRECTORY / name) for name in ("api", "dispatch")]
GROUP_NORM_SCRIPT = """
    import sys
    import numpy as np
    from primkey.primitives import backward, group_norm, ops

    x = np.linspace(-3, 9, 2 * 64 * 48 * 48, dtype="f4").reshape(2, 64, 48, 48)
    weight, bias = np.full(64, 2, "f4"), np.ones(64, "f4")
    result = group_norm(x, 32, weight, bias, post_ops=[ops.silu()], full_output=True)
    print(result.y.sum(), backward(result, x).weight.sum())
    print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_warm_process_gives_the_same_result_without_importing_a_compiler():
    first, _ = run_python(GROUP_NORM_SCRIPT).splitlines()
    second, modules = run_python(GROUP_NORM_SCRIPT, PRIMKEY_NO_COMPILE="1").splitlines()
    assert second == first
    assert not {"numba", "numba_cuda_mlir", "torch", "cupy", "typer", "rich"} & set(modules.split())


@pytest.mark.gpu
def test_warm_process_launches_on_the_gpu_without_importing_a_compiler():
    pytest.importorskip("cupy")
    code = GROUP_NORM_SCRIPT.replace("import numpy as np", "import cupy as np")
    first, _ = run_python(code).splitlines()
    second, modules = run_python(code, PRIMKEY_NO_COMPILE="1").splitlines()
    assert second == first
    assert not {"numba", "numba_cuda_mlir"} & set(modules.split())


def test_cache_miss_raises_when_compilation_is_disabled(tmp_path):
    code = """
        import numpy as np
        from primkey.primitives import rms_norm
        from primkey.primitives.cache import CompileDisabledError

        x = np.full((2, 8), 3, "f4")
        try:
            rms_norm(x, out=x)
        except CompileDisabledError:
            print(x.min())
    """
    empty_cache = {"PRIMKEY_CACHE_DIR": str(tmp_path), "PRIMKEY_CACHE_SOURCES": ""}
    assert run_python(code, PRIMKEY_NO_COMPILE="1", **empty_cache) == "3.0"


def test_verbose_logs_one_parsable_line_for_each_new_problem():
    code = """
        import os
        os.dup2(1, 2)
        import numpy as np
        from primkey.primitives import rms_norm

        for rows in (3, 3, 5, 3):
            rms_norm(np.ones((rows, 8), "f4"), np.ones(8, "f4"), eps=0.3)
    """
    log = run_python(code, PRIMKEY_VERBOSE="1")
    assert len(log.splitlines()) == 2
    descs = [problem.desc for problem in read_text(log)]
    assert [(desc.src.dims, desc.eps) for desc in descs] == [((3, 8), 0.3), ((5, 8), 0.3)]


def test_portable_tests_pass_with_kernels_built_for_avx2(monkeypatch):
    from llvmlite import binding

    if platform.machine() != "x86_64" or not binding.get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setenv("PRIMKEY_CPU_TARGET", "x86-64-v3")
    monkeypatch.setenv("PRIMKEY_TEST_CACHE", os.environ["PRIMKEY_CACHE_DIR"])
    target = run_python("""
        import numpy as np
        from primkey.primitives import prepare, rms_norm
        print(prepare(rms_norm, np.ones((2, 8), "f4"), np.ones(8, "f4")).kernels[0][0].target)
    """)
    assert "x86-64-v3" in target
    assert "avx512" not in target
    selection = [*PORTABLE_TEST_PATHS, "-m", "portable", "-k", "numpy"]
    process = subprocess.run(
        [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr
