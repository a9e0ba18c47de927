"""Log a run, warm from the log, ship a bundle, and serve without a compiler."""

import contextlib
import json
import os
import platform
import pty
import shutil
import subprocess
import sys

import pytest
from cache.fixtures import cache, directory, primkey  # noqa: F401
from cache.support import (
    TESTS_DIRECTORY,
    make_environment,
    make_python_path,
    run_script,
    start_script,
    wait_for_output,
)

from primkey.primitives import DeviceError
from primkey.primitives.cache import KernelCache
from primkey.primitives.cli import warm
from primkey.primitives.cpu import host
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.gpu.planning import plan_selection, tuned_configs
from primkey.primitives.keys import HostInterpreter
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.index_mapping import compute_layout
from primkey.primitives.text import read_problems
from primkey.serial import serialize

# ruff: noqa: F811

# Checks its results, at the batch and image size it is given, on aligned and unaligned arrays.
APP = """
import numpy as np
from primkey.primitives import group_norm, ops, rms_norm

def normalize_rows(values):
    return values / np.sqrt((values**2).mean(-1, keepdims=True) + 1e-5)

for size in sys.argv[1:]:
    shape = batch, _, height, width = tuple(map(int, size.split("x")))
    for offset in (0, 1):
        x = np.random.default_rng(0).random(np.prod(shape) + 1, "f")[offset:][: np.prod(shape)]
        groups = x.reshape(batch, 4, -1)
        expected = np.maximum(normalize_rows(groups - groups.mean(-1, keepdims=True)), 0)
        y = group_norm(x.reshape(shape), 4, post_ops=[ops.relu()])
        assert abs(y.ravel() - expected.ravel()).max() < 1e-3
        assert abs(rms_norm(x.reshape(-1, 16)) - normalize_rows(x.reshape(-1, 16))).max() < 1e-3
print("served", "with a compiler" if default_cache().stats().builds else "from the cache")
"""
UNSEEN = "1x16x1x1", "3x16x1x1", "1x16x7x5", "33x16x3x1", "2x16x600x600"
COMMAND = "from primkey.primitives.cli import main; main()"
SMALL = "primkey_verbose,v1,rms_norm,4x16,axis:1 eps:1e-05,src:f32:ab dst:f32:ab,,forward_inference"
INTERPRETER = HostInterpreter().label
BLOCKED = "--gnorm --tag=aBcd16b g2mb2ic32ih4iw4"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, session_cache_directory):
    """A directory with the log of a run, the cache that was warmed from it, and its bundle."""
    root = tmp_path_factory.mktemp("shipped")
    out, err = wait_for_output(
        start_script(APP, "2x16x8x8", PRIMKEY_CACHE_DIR=session_cache_directory, PRIMKEY_VERBOSE=1)
    )
    (root / "run.log").write_text(f"starting up\n{err}{out}\n")
    warmed = {"PRIMKEY_CACHE_DIR": root / "warmed", "PRIMKEY_NO_COMPILE": 1}
    report = json.loads(run_script(COMMAND, "warm", root / "run.log", "-j", 2, "--json", **warmed))
    assert (report["problems"], report["built"]) == (2, report["kernels"])
    run_script(COMMAND, "cache", "export", root / "bundle", **warmed)
    return root


@pytest.fixture
def stub_compiler(monkeypatch):
    monkeypatch.setattr(dispatcher, "compile_kernel", lambda key: b"code")


@pytest.mark.parametrize("method", ["source", "import"])
def test_bundle_serves_sizes_the_log_never_saw(deployment, directory, primkey, method):
    variables = {"PRIMKEY_CACHE_DIR": directory, "PRIMKEY_NO_COMPILE": 1}
    if method == "source":
        variables["PRIMKEY_CACHE_SOURCES"] = deployment / "bundle"
    else:
        assert primkey("cache", "import", deployment / "bundle").code == 0
    assert run_script(APP, *UNSEEN, **variables) == "served from the cache"


def test_bundle_of_one_target_serves_without_a_compiler(deployment, directory, tmp_path, primkey):
    target = KernelCache(deployment / "warmed").entries(match="rms forward")[0].target
    bundle = tmp_path / "bundle"
    primkey("cache", "export", bundle, "--target", target, "--cache", deployment / "warmed")
    variables = {"PRIMKEY_CACHE_DIR": directory, "PRIMKEY_CACHE_SOURCES": bundle}
    assert run_script(APP, "3x16x2x2", PRIMKEY_NO_COMPILE=1, **variables) == "served from the cache"


@pytest.mark.parametrize("filters", [("--target", "sm_90"), ("--match", "rms")])
def test_filtered_gpu_bundle_has_the_interpreter(primkey, stub_compiler, tmp_path, filters):
    primkey("warm", SMALL, "--target", "sm_90", "-j", 1)
    assert primkey("cache", "export", tmp_path / "bundle", *filters).code == 0
    result = primkey("cache", "why", SMALL, "--target", "sm_90", "--cache", tmp_path / "bundle")
    assert result.code == 0
    assert f"{INTERPRETER}: cached" in result.out


def test_interpreter_alone_is_not_a_match_for_export(primkey, stub_compiler, tmp_path):
    primkey("warm", SMALL, "--target", "sm_90", "-j", 1)
    result = primkey("cache", "export", tmp_path / "bundle", "--target", "sm_80")
    assert result.code == 2
    assert "no entry matches" in result.err


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_why_reports_a_missing_interpreter(cache, primkey, target):
    for key in dispatcher.list_kernel_keys(read_problems(SMALL)[0].desc, target):
        cache.put(key, b"code")
    result = primkey("cache", "why", SMALL, "--target", target, "--json")
    missing = [kernel["label"] for kernel in result.json[0]["kernels"] if not kernel["cached"]]
    assert (result.code, missing) == (1, [INTERPRETER])


def test_warming_again_builds_nothing(deployment, primkey, monkeypatch):
    monkeypatch.setenv("PRIMKEY_CACHE_SOURCES", str(deployment / "bundle"))
    result = primkey("warm", deployment / "run.log", "--json")
    assert (result.code, result.json["built"]) == (0, 0)
    assert result.json["cached"] == len(KernelCache(deployment / "warmed", sources=()).entries())


def test_why_finds_warmed_kernels_without_a_compiler_or_loading_them(deployment):
    script = """
        from primkey.primitives.cli import run_command
        import llvmlite.binding
        llvmlite.binding.ObjectFileRef.from_data = None
        print(run_command(["cache", "why", sys.argv[1]]), "numba" in sys.modules)
    """
    out = run_script(script, deployment / "run.log", PRIMKEY_CACHE_DIR=deployment / "warmed")
    assert "rms forward f32: cached (disk)" in out
    assert out.endswith("0 False")


def test_why_names_the_fields_in_which_the_nearest_entry_differs(deployment, primkey):
    arguments = (
        "cache",
        "why",
        SMALL.replace("dst:f32", "dst:bf16"),
        "--cache",
        deployment / "bundle",
    )
    result = primkey(*arguments, "--json")
    kernel = result.json[0]["kernels"][0]
    assert (result.code, kernel["cached"], kernel["outcome"]) == (1, False, "absent")
    [difference] = kernel["differences"]
    assert (difference["cached"], difference["wanted"]) == ("f32", "bf16")
    assert f"{difference['path']} 'f32' 'bf16'" in " ".join(primkey(*arguments).out.split())


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_show_disassembles_a_real_kernel(deployment, primkey):
    row = KernelCache(deployment / "warmed").entries(match="rms forward")[0]
    shown = primkey("cache", "show", row.digest[:8], "--asm", "--cache", deployment / "bundle").out
    assert "primkey.KernelKey" in shown
    assert "<kernel>:" in shown


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 level")
def test_kernels_for_a_cpu_level_serve_this_cpu_and_a_terminal_shows_progress(cache, directory):
    terminal, device = pty.openpty()
    shown = b""
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND, "warm", SMALL, "--target", "x86-64-v2", "-j", "1"],
        env=make_environment(PRIMKEY_CACHE_DIR=directory, TERM="xterm"),
        stdout=device,
        stderr=device,
    ) as process:
        os.close(device)
        with contextlib.suppress(OSError), open(terminal, "rb", buffering=0) as screen:
            while chunk := screen.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b"compiling" in shown and b"100%" in shown
    assert {row.target for row in cache.entries() if row.label != INTERPRETER} == {"x86-64-v2"}
    script = """
        import numpy as np
        from primkey.primitives import rms_norm
        print(rms_norm(np.full((9, 16), -3, "f")).mean().round(3))
    """
    assert run_script(script, PRIMKEY_CACHE_DIR=directory, PRIMKEY_NO_COMPILE=1) == "-1.0"


@pytest.mark.parametrize("name", ["verbose.log", "gnorm/shapes_sd"])
def test_upstream_files_warm(primkey, stub_compiler, name):
    path = TESTS_DIRECTORY.parents[1] / "shared" / "benchdnn" / name
    if not path.exists():
        pytest.skip("oneDNN's test inputs are not beside the checkout")
    assert primkey("warm", path, "-j", 1, "--json").json["built"] > 0
    reports = primkey("cache", "why", path, "--json").json
    assert all(kernel["cached"] for report in reports for kernel in report["kernels"])


def test_declined_problem_is_reported_and_the_rest_are_built(cache, primkey, stub_compiler):
    result = primkey("warm", BLOCKED, SMALL, "-j", 1)
    assert result.code == 1
    assert "no kernel runs" in result.err and "blocked" in result.err
    assert cache.entries(match="rms forward")
    assert primkey("cache", "why", BLOCKED).code == 1


def test_failed_compile_is_reported_and_the_rest_are_built(cache, primkey, monkeypatch):
    def compile_kernel(key):
        if key.label.startswith("rms"):
            raise RuntimeError("out of registers")
        return b"code"

    monkeypatch.setattr(dispatcher, "compile_kernel", compile_kernel)
    result = primkey("warm", SMALL, "-j", 1, "--json")
    assert result.code == 1
    assert {row["reason"] for row in result.json["failed"]} == {"RuntimeError: out of registers"}
    assert result.json["built"] == len(cache.entries()) > 0


def test_missing_gpu_compiler_is_one_error(primkey, monkeypatch):
    def compile_kernel(key):
        raise DeviceError("no `cuda` extra")

    monkeypatch.setattr(dispatcher, "compile_kernel", compile_kernel)
    assert primkey("warm", SMALL, "--target", "sm_90", "-j", 1) == (
        2,
        "",
        "error: no `cuda` extra\n",
    )


def test_a_container_with_one_cpu_starts_one_compiler(primkey, stub_compiler, monkeypatch):
    monkeypatch.setattr(host, "count_usable_cpus", lambda: 1)
    monkeypatch.setattr(warm, "ThreadPoolExecutor", None)
    assert primkey("warm", SMALL, "--json").json["built"] > 1


def test_a_dash_reads_a_pipe(deployment):
    process = start_script(COMMAND, "warm", "-", "--json", PRIMKEY_CACHE_DIR=deployment / "warmed")
    process.stdin.write((deployment / "run.log").read_text())
    assert json.loads(wait_for_output(process)[0])["problems"] == 2


def test_warm_fails_if_the_kernels_do_not_fit(primkey, stub_compiler, monkeypatch):
    # A key's size depends on the processor's features. Each entry holds its own.
    keys = dispatcher.list_kernel_keys(read_problems(SMALL)[0].desc)
    monkeypatch.setenv("PRIMKEY_CACHE_MAX_BYTES", str(sum(len(serialize(key)) for key in keys)))
    result = primkey("warm", SMALL, "-j", 1)
    assert result.code == 1
    assert "PRIMKEY_CACHE_MAX_BYTES" in result.err


def test_warm_refuses_a_directory_that_calls_would_not_load_from(directory, primkey):
    directory.mkdir()
    directory.chmod(0o777)
    result = primkey("warm", SMALL)
    assert result.code == 2
    assert "other users can write" in result.err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["absent.log"], "no such file"),
        ([SMALL.replace("4x16", "4xN")], "expected an integer"),
        (["--dt=bf16", "g2mb2ic32ih4iw4"], "no such option: --dt=bf16"),
        ([SMALL, "--target", "pentium"], "pentium"),
        ([os.devnull], "problem"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(directory, primkey, arguments, reason):
    result = primkey("warm", *arguments)
    assert result.code == 2
    assert reason in result.err
    assert not directory.exists()


@pytest.mark.parametrize("compiler", ["numba_cuda_mlir", "nvidia_nvvm"])
def test_other_gpu_compiler_version_is_a_miss_that_names_it(
    directory, tmp_path, primkey, stub_compiler, compiler
):
    primkey("warm", SMALL, "--target", "sm_90", "-j", 1)
    (tmp_path / f"{compiler}-99.0.dist-info").mkdir()
    script = "from primkey.primitives.cli import run_command; run_command(sys.argv[1:])"
    arguments = "cache", "why", SMALL, "--target", "sm_90", "--json"
    out = run_script(
        script, *arguments, PRIMKEY_CACHE_DIR=directory, PYTHONPATH=make_python_path(tmp_path)
    )
    differences = json.loads(out)[0]["kernels"][0]["differences"]
    assert any(compiler in d["path"] and d["wanted"] == "99.0" for d in differences)


def test_other_gpu_architecture_is_a_miss_that_names_it(primkey, stub_compiler):
    primkey("warm", SMALL, "--target", "sm_90", "-j", 1)
    assert primkey("cache", "why", SMALL, "--target", "sm_90").code == 0
    result = primkey("cache", "why", SMALL, "--target", "sm_80", "--json")
    assert result.code == 1
    paths = {d["path"] for d in result.json[0]["kernels"][0]["differences"]}
    assert paths == {"target.capability", "config.hopper"}


def test_tuning_results_travel_with_the_kernels_of_their_architecture(primkey, tmp_path):
    desc, hw_params = read_problems(SMALL)[0].desc, dispatcher.get_gpu_hw_params("sm_90")
    layout = compute_layout(desc, arg_table.get_arg_descs(desc))
    tuned_configs.store_tuned_config(
        layout,
        hw_params,
        config := next(plan_selection.iterate_preferred_plans(layout, hw_params)).config,
    )
    primkey("cache", "export", tmp_path / "bundle", "--target", "sm_90")
    primkey("cache", "clear", "--all")
    assert tuned_configs.load_tuned_config(layout, hw_params) is None
    primkey("cache", "import", tmp_path / "bundle")
    assert tuned_configs.load_tuned_config(layout, hw_params) == config


def test_cubin_is_built_without_a_gpu_and_disassembled(cache, primkey):
    pytest.importorskip("numba_cuda_mlir")
    key = dispatcher.list_kernel_keys(read_problems(SMALL)[0].desc, "sm_90")[0]
    cache.get_or_build(key, lambda: dispatcher.compile_kernel(key))
    result = primkey("cache", "show", cache.entries(target="sm_90")[0].digest, "--asm")
    if "showing assembly needs" in result.err:
        pytest.skip(result.err)
    assert "LDG" in result.out and "EXIT" in result.out
