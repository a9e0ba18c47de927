"""`primkey warm`, `tune` and `run` together, on a GPU."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

SILU = "--gnorm --dt=bf16 --flags=CH --tag=axb --attr-post-ops=swish:1"


def run_primkey(cache, *arguments, **variables):
    environment = os.environ | {"PRIMKEY_CACHE_DIR": str(cache)} | variables
    command = [sys.executable, "-c", "from primkey.primitives.cli import main; main()", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_kernels_built_without_a_gpu_serve_other_sizes_with_compiling_off(tmp_path):
    from primkey.primitives.gpu.runtime import driver

    target, cache = driver.query_hw_params(0).target.name, tmp_path / "cache"
    run_primkey(
        cache, "warm", f"{SILU} g32mb2ic320ih64", "--target", target, CUDA_VISIBLE_DEVICES=""
    )
    others = [f"{SILU} g32mb{n}ic320ih{side}" for n, side in ((1, 7), (5, 48))]
    run_primkey(cache, "run", *others, "--device", "cuda", PRIMKEY_NO_COMPILE="1")


def test_the_fastest_measured_candidate_is_what_runs_afterwards(tmp_path):
    line, cache = f"{SILU} g32mb2ic640ih24", tmp_path / "cache"
    (tuned,) = json.loads(run_primkey(cache, "tune", line, "--json"))["tuned"]
    first = json.loads(run_primkey(cache, "explain", line, "--json"))[0]["candidates"][0]
    assert (first["tuned"], first["config"]) == (True, tuned["config"])
    assert 0 < tuned["microseconds"] <= tuned["model_microseconds"]
