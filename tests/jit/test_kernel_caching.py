"""primkey's own kernels in the cache: never stale, and never compiled more than once."""

import platform
import re
import shutil

import pytest
from cache.support import edit_unnoticeably, make_python_path, run_script

from primkey.primitives.cache import KernelCache

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")

RMS_NORM_SCRIPT = """
import numpy as np
from primkey.primitives import ops, rms_norm
try:
    y = rms_norm(np.ones((2, 8), "f"), eps=0, post_ops=[ops.abs()])
    has_compiled = "primkey.primitives.jit.client" in sys.modules
    print(round(float(y[0, 0]), 3), "compiled" if has_compiled else "cached")
except CompileDisabledError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    """A cache that holds the kernels of `RMS_NORM_SCRIPT`."""
    path = tmp_path_factory.mktemp("built")
    assert run_script(RMS_NORM_SCRIPT, PRIMKEY_CACHE_DIR=path) == "1.0 compiled"
    return path


def read_payloads(path):
    cache = KernelCache(path)
    return {entry.digest: cache.inspect(entry.digest).payload for entry in cache.entries()}


def test_warm_process_imports_no_compiler_from_any_install_path(warm_cache, copied_package):
    script = RMS_NORM_SCRIPT + "print(ops.__file__)"
    output = run_script(
        script, PRIMKEY_CACHE_DIR=warm_cache, PYTHONPATH=make_python_path(copied_package.parents[1])
    )
    assert output.splitlines() == ["1.0 cached", str(copied_package / "ops.py")]


def test_edited_helper_or_global_gives_a_miss_and_the_new_result(directory, copied_package):
    codegen = copied_package / "codegen"
    helper = codegen / "helper.py"
    helper.write_text("GLOBAL = 1\ndef amplify(x):\n    return x * (1 * GLOBAL)\n")
    with open(codegen / "post_ops.py", "a") as file:
        file.write("from .helper import amplify\n")
        file.write("ELTWISE['abs'] = Unary(lambda x, a, b: amplify(x), None)\n")
    variables = {
        "PRIMKEY_CACHE_DIR": directory,
        "PYTHONPATH": make_python_path(copied_package.parents[1]),
        "PYTHONDONTWRITEBYTECODE": "",  # Python caches bytecode by size and time
    }
    assert run_script(RMS_NORM_SCRIPT, **variables) == "1.0 compiled"
    edit_unnoticeably(helper, "(1 *", "(2 *")
    assert run_script(RMS_NORM_SCRIPT, **variables) == "2.0 compiled"
    edit_unnoticeably(helper, "GLOBAL = 1", "GLOBAL = 2")
    assert run_script(RMS_NORM_SCRIPT, **variables) == "4.0 compiled"


@pytest.mark.parametrize(
    "settings",
    [
        "OPT=0 LOOP_VECTORIZE=0 SLP_VECTORIZE=1 ENABLE_AVX=0 CPU_NAME=generic BOUNDSCHECK=1",
        "DEBUGINFO=1",
        "DISABLE_JIT=1",
    ],
)
def test_numba_environment_variables_do_not_change_the_machine_code(
    warm_cache, directory, settings
):
    variables = dict(f"NUMBA_{setting}".split("=") for setting in settings.split())
    assert run_script(RMS_NORM_SCRIPT, PRIMKEY_CACHE_DIR=directory, **variables) == "1.0 compiled"
    assert read_payloads(directory) == read_payloads(warm_cache)


@pytest.mark.parametrize("compiler", ["numba", "llvmlite"])
def test_other_compiler_version_is_a_miss_that_names_it(warm_cache, tmp_path, compiler):
    (tmp_path / f"{compiler}-99.0.dist-info").mkdir()
    output = run_script(
        RMS_NORM_SCRIPT,
        PRIMKEY_CACHE_DIR=warm_cache,
        PRIMKEY_NO_COMPILE=1,
        PYTHONPATH=make_python_path(tmp_path),
    )
    assert re.search(
        rf"differs in\n  toolchain\W+{compiler}\W*: cached '.*', requested '99.0'$", output
    )


@needs_x86
def test_code_for_features_this_cpu_lacks_is_never_loaded_and_both_coexist(warm_cache, directory):
    older_cpu = """
import llvmlite.binding as llvm
features = llvm.get_host_cpu_features()
features.update({name: False for name in features if name.startswith(("avx512", "avx2"))})
llvm.get_host_cpu_features = lambda: features
"""
    shutil.copytree(warm_cache, directory)
    # The interpreter needs no optional feature, so both processors share it.
    forbid_loading = """
from primkey.primitives.dispatch.native_entry import load_interpreter
load_interpreter()
from primkey.primitives.cpu.runtime import elf_linker
elf_linker.link_object = None
"""
    output = run_script(
        older_cpu + forbid_loading + RMS_NORM_SCRIPT,
        PRIMKEY_CACHE_DIR=directory,
        PRIMKEY_NO_COMPILE=1,
    )
    assert re.search(
        r"target.features: cached \(.*'avx2'.*\), requested \(\d+ in common\)$", output
    )
    assert run_script(older_cpu + RMS_NORM_SCRIPT, PRIMKEY_CACHE_DIR=directory) == "1.0 compiled"
    assert run_script(RMS_NORM_SCRIPT, PRIMKEY_CACHE_DIR=directory) == "1.0 cached"
    assert len(read_payloads(directory)) == 2 * len(read_payloads(warm_cache)) - 1


def test_four_threads_on_a_cold_key_compile_once(cache, directory, warm_cache):
    script = """
        import numpy as np
        from concurrent.futures import ThreadPoolExecutor
        from primkey.primitives import rms_norm

        call = lambda n: float(rms_norm(np.full((2, 8), (-1) ** n * n, "f"), eps=0).mean().round(3))
        print(*ThreadPoolExecutor(4).map(call, range(1, 5)))
    """
    variables = {"PRIMKEY_CACHE_DIR": directory, "PRIMKEY_CACHE_SOURCES": warm_cache}
    assert run_script(script, NUMBA_THREADING_LAYER="workqueue", **variables) == "-1.0 1.0 -1.0 1.0"
    assert cache.stats().builds == 1


def test_row_count_causes_no_further_compiles(directory, warm_cache):
    script = """
        import numpy as np
        from primkey.primitives import backward, rms_norm

        def count_builds_after(row_counts):
            for rows in row_counts:
                result = rms_norm(x[:rows], x[0], full_output=True)
                backward(result, x[:rows])
            return default_cache().stats().builds

        x = np.ones((4096, 8), "f")
        print(count_builds_after([7]), count_builds_after([*range(1, 300), *range(300, 4097, 13)]))
    """
    assert (
        run_script(script, PRIMKEY_CACHE_DIR=directory, PRIMKEY_CACHE_SOURCES=warm_cache) == "2 2"
    )
