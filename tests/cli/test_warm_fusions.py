"""A log of a program that uses every fusion warms a cache that serves it, at other sizes too."""

import os

import pytest
from cache.fixtures import cache, directory, primkey  # noqa: F401
from cache.support import run_script, start_script, wait_for_output
from cli.fused_calls import FUSED_CALLS

from primkey.primitives import PropKind
from primkey.primitives.api.functional import PrepareOnly
from primkey.primitives.cache import KernelCache
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.lowering.support import get_no_gradient_reason
from primkey.serial import replace

# ruff: noqa: F811

PROGRAM = """
import hashlib
from cli.fused_calls import FUSED_CALLS
from primkey.primitives import backward

outputs = hashlib.sha256()
for size in sys.argv[1:]:
    for make_call in FUSED_CALLS.values():
        norm, arguments, keywords = make_call(*map(int, size.split("x")))
        result = norm(*arguments, **keywords, full_output=True)
        outputs.update(result.y.tobytes())
        if result.scale is None:
            outputs.update(backward(result, result.y, result.sum).x.tobytes())
print(outputs.hexdigest())
"""
LOGGED_SIZE, OTHER_SIZE = "2x5", "3x9"


@pytest.fixture(scope="module")
def logged_run(tmp_path_factory):
    """The session's kernel cache, a log of `LOGGED_SIZE`, and the digest of all outputs."""
    shared_cache = os.environ["PRIMKEY_CACHE_DIR"]
    log = tmp_path_factory.mktemp("fusions") / "run.log"
    process = start_script(PROGRAM, LOGGED_SIZE, PRIMKEY_CACHE_DIR=shared_cache, PRIMKEY_VERBOSE=1)
    log.write_text(wait_for_output(process, timeout_s=300)[1])
    digest = run_script(PROGRAM, LOGGED_SIZE, OTHER_SIZE, PRIMKEY_CACHE_DIR=shared_cache)
    return shared_cache, log, digest


def test_warmed_cache_serves_the_program_without_a_compiler(
    logged_run, directory, primkey, monkeypatch
):
    shared_cache, log, digest = logged_run
    # Compiling the variants that the program does not run would only take time.
    compiled = KernelCache(shared_cache)
    monkeypatch.setattr(dispatcher, "compile_kernel", lambda key: compiled.get(key) or b"unused")
    assert primkey("warm", log, "-j", 1).code == 0
    variables = {"PRIMKEY_CACHE_DIR": directory, "PRIMKEY_NO_COMPILE": 1}
    assert run_script(PROGRAM, LOGGED_SIZE, OTHER_SIZE, **variables) == digest


def test_run_checks_every_logged_problem(logged_run, primkey, monkeypatch):
    shared_cache, log, _ = logged_run
    monkeypatch.setenv("PRIMKEY_CACHE_DIR", shared_cache)
    result = primkey("run", log, "--json")
    assert (result.code, result.json["passed"]) == (0, log.read_text().count("primkey_verbose"))
    checked_outputs = {name for problem in result.json["problems"] for name in problem["errors"]}
    assert {"scale", "sum", "dpre_operand0", "doperand1"} <= checked_outputs


def test_explain_ranks_gpu_candidates_for_every_logged_problem(logged_run, primkey):
    result = primkey("explain", logged_run[1], "--target", "H200", "--json")
    assert result.code == 0
    assert all(report["candidates"] for report in result.json)


def list_descs(name, batch_size, length):
    """Return the forward descriptor of a fused call and, if it has one, the backward one."""
    norm, (x, *arguments), keywords = FUSED_CALLS[name](batch_size, length)
    norm(marker := PrepareOnly(x), *arguments, **keywords, full_output=True)
    desc = marker.call.desc
    return [desc] if get_no_gradient_reason(desc) else [desc, replace(desc, prop=PropKind.backward)]


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("logged_size", [(2, 5), (1, 5), (2, 1)], ids=str)
@pytest.mark.parametrize("name", FUSED_CALLS)
def test_warmup_keys_cover_every_size(name, logged_size, target):
    descs = list_descs(name, *logged_size)
    warmed = {key for desc in descs for key in dispatcher.list_warmup_keys(desc, target)}
    missing_sizes = [
        (size, desc.prop.value)
        for size in ((1, 1), (1, 7), (3, 1), (3, 7), (2, 300))
        for desc in list_descs(name, *size)
        if dispatcher.list_kernel_keys(desc, target)[0] not in warmed
    ]
    assert not missing_sizes
