"""A kernel key describes exactly the code that was compiled, and nothing else."""

import importlib.util
import subprocess
import sys

import pytest
from cache.support import edit_unnoticeably, make_python_path, wait_for_output
from jit.support import append_text, run_script, start_script, stub_compiler

from primkey.primitives.jit import toolchain

PRINT_DIGESTS = "print(make_key().sources, make_key(target='sm_90').sources)"
RETURN_MX_BLOCK = {
    "body": "return b'%d' % MX_BLOCK_SIZE",
    "imports": "from ..keys.quant import MX_BLOCK_SIZE",
}
PRINT_MX_BLOCKS = """
from primkey.primitives.keys.quant import MX_BLOCK_SIZE
print(MX_BLOCK_SIZE, int(compile_key()))
"""
EDIT_MX_BLOCK = """
path = PACKAGE / "keys/quant.py"
path.write_text(path.read_text().replace("MX_BLOCK_SIZE = 32", "MX_BLOCK_SIZE = 64"))
"""


def test_package_digest_covers_the_named_modules_as_they_were_imported(copied_package):
    script = """
        from primkey.primitives.jit.toolchain import hash_packages
        with open(PACKAGE / "torch/library/operators.py", "a") as file:
            file.write("# edited")
        print(hash_packages("torch.library"), hash_packages(), hash_packages("torch.post_ops"))
    """
    before, after = (run_script(script, copied_package).split() for _ in range(2))
    assert before[0] == toolchain.hash_packages("torch.library")
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, False, True]


def test_edit_after_import_is_a_miss_for_the_next_process(copied_package, directory):
    stub_compiler(copied_package, **RETURN_MX_BLOCK)
    load = """
from primkey.primitives.cache import default_cache
print(*default_cache().load(make_key(), compile_key, bytes.decode))
"""
    first = "from primkey.primitives import rms_norm" + EDIT_MX_BLOCK + load
    assert run_script(first, copied_package, PRIMKEY_CACHE_DIR=directory) == "32 built"
    assert run_script(load, copied_package, PRIMKEY_CACHE_DIR=directory) == "64 built"


def test_first_call_works_after_the_package_is_removed(copied_package, directory):
    script = """
        import shutil
        import numpy as np
        import primkey.primitives

        shutil.rmtree(PACKAGE)
        y = primkey.primitives.rms_norm(np.full((2, 8), -3, "f"))
        print(y.mean().round(3))
    """
    assert run_script(script, copied_package, PRIMKEY_CACHE_DIR=directory) == "-1.0"


def test_host_module_imported_after_an_edit_agrees_with_the_kernel(copied_package):
    stub_compiler(copied_package, **RETURN_MX_BLOCK)
    report = PRINT_MX_BLOCKS
    script = "import primkey.primitives" + EDIT_MX_BLOCK + report
    assert run_script(script, copied_package, PYTHONDONTWRITEBYTECODE="") == "32 32"
    assert run_script(report, copied_package, PYTHONDONTWRITEBYTECODE="") == "64 64"


def test_stale_bytecode_reaches_neither_host_nor_kernel(copied_package):
    stub_compiler(copied_package, **RETURN_MX_BLOCK)
    script = PRINT_MX_BLOCKS
    assert run_script(script, copied_package, PYTHONDONTWRITEBYTECODE="") == "32 32"
    edit_unnoticeably(copied_package / "keys/quant.py", "MX_BLOCK_SIZE = 32", "MX_BLOCK_SIZE = 64")
    assert run_script(script, copied_package, PYTHONDONTWRITEBYTECODE="") == "64 64"


def test_current_bytecode_is_used(copied_package):
    script = """
        compiled = []
        sys.addaudithook(lambda event, args: event == "compile" and compiled.append(str(args[1])))
        import primkey.primitives.keys.quant
        print(any(path.endswith("keys/quant.py") for path in compiled))
    """
    outputs = [run_script(script, copied_package, PYTHONDONTWRITEBYTECODE="") for _ in range(2)]
    assert outputs == ["True", "False"]


def test_changed_module_that_bypassed_the_snapshot_asks_for_a_restart(copied_package):
    script = "import primkey.primitives\nsys.path_importer_cache.clear()" + EDIT_MX_BLOCK
    with pytest.raises(AssertionError, match=r"quant.py changed after .*; restart the process"):
        run_script(script + "make_key()", copied_package)


def test_compiler_upgraded_under_a_running_process_asks_for_a_restart(copied_package, tmp_path):
    stub_compiler(copied_package, "return b'code'")
    (metadata := tmp_path / "site" / "numba-1.0.dist-info").mkdir()
    script = f"""
        make_key()
        os.rename({str(metadata)!r}, {str(metadata).replace("1.0.dist", "2.0.dist")!r})
        compile_key()
    """
    with pytest.raises(AssertionError, match=r"'numba': '2.0'.*'numba': '1.0'.*restart"):
        run_script(script, copied_package)


def test_metadata_of_another_version_than_the_imported_one_is_rejected(tmp_path):
    (tmp_path / "numba-99.0.dist-info").mkdir()
    with pytest.raises(AssertionError, match="metadata of a version that is not installed"):
        run_script("compile_key()", PYTHONPATH=make_python_path(tmp_path))


def test_key_of_other_sources_is_rejected():
    script = """
        from primkey.primitives.dispatch import dispatcher
        from primkey.serial import replace
        dispatcher.compile_kernel(replace(make_key(), sources="other"))
    """
    with pytest.raises(AssertionError, match=r"key\.sources is other"):
        run_script(script)


@pytest.mark.parametrize("edited_file", ["__init__.py", "norm/__init__.py", "norm/forward.py"])
def test_digest_follows_subpackages(copied_package, edited_file):
    kernels = copied_package / "gpu" / "nested"
    (kernels / "norm").mkdir(parents=True)
    for name in ("__init__.py", "norm/__init__.py", "norm/forward.py"):
        (kernels / name).touch()
    append_text(
        copied_package / "gpu" / "compiler.py", "from .nested.norm import (\n forward,\n)\n"
    )
    cpu_before, gpu_before = run_script(PRINT_DIGESTS, copied_package).split()
    append_text(kernels / edited_file, "BLOCK_SIZE = 2\n")
    cpu_after, gpu_after = run_script(PRINT_DIGESTS, copied_package).split()
    assert (cpu_after == cpu_before, gpu_after == gpu_before) == (True, False)


def test_digest_ignores_planners_runtime_tuner_and_commands(copied_package):
    before = run_script(PRINT_DIGESTS, copied_package)
    cpu_modules = ("cpu/planner", "cpu/runtime/thread_pool", "cpu/host", "cpu/backend")
    gpu_modules = (
        "gpu/tuning/graph_timer",
        "gpu/tuning/autotuner",
        "gpu/planning/cost_model",
        "gpu/runtime/driver",
        "gpu/planning/layer_norm/planner",
    )
    for name in (*cpu_modules, *gpu_modules, "cli/warm", "settings"):
        path = copied_package / f"{name}.py"
        path.write_text(path.read_text() + "# a comment\n")
    assert run_script(PRINT_DIGESTS, copied_package) == before


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_digest_covers_only_modules_that_the_compiler_imports(device):
    from primkey.primitives.jit import toolchain

    if device == "gpu" and not importlib.util.find_spec("numba_cuda_mlir"):
        pytest.skip("needs the `cuda` extra")
    module = toolchain.COMPILER_MODULES[device]
    lazy_module = "primkey.primitives.cpu.kernels.exports" if device == "cpu" else module
    imports = f"import {module}, {lazy_module}"
    script = f"import sys; sys.modules['torch'] = None; {imports}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    covered = set(toolchain.list_kernel_modules(device))
    assert module in covered
    assert covered <= set(imported)


def test_compiler_cannot_import_a_module_outside_the_digest(copied_package):
    stub_compiler(copied_package, "__import__('primkey.primitives.cpu.planner')\nreturn b'code'")
    with pytest.raises(AssertionError, match=r"cpu\.planner, which the source digest does not"):
        wait_for_output(start_script("compile_key()", copied_package))
