"""``primkey run``."""

import pytest
from cache.fixtures import primkey  # noqa: F401
from norm_helpers import BENCHDNN_DIRECTORY, needs_benchdnn, parametrize_cases

from primkey.primitives.testing import random_problem
from primkey.primitives.text import read_text
from primkey.serial import digest

# ruff: noqa: F811

SMALL = "--gnorm --flags=CH g4mb3ic12ih5iw7"
BLOCKED = "--gnorm --flags=CH --tag=aBx16b g4mb3ic32ih5iw7"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def run(primkey):
    """Runs the command on some problems, with options given as one string."""
    return lambda *problems, options="": primkey("run", *problems, *options.split())


@pytest.fixture
def wrong_kernel(monkeypatch):
    """Makes every forward result slightly wrong."""
    original_run = random_problem.RandomProblem.run

    def run_with_error(problem):
        result = original_run(problem)
        result.y[1, 2, 3, 4] += 0.01
        return result

    monkeypatch.setattr(random_problem.RandomProblem, "run", run_with_error)


@parametrize_cases("device", DEVICES)
def test_with_no_argument_it_runs_the_diffusion_shape(run, device):
    result = run(options=f"--device {device} --json")
    assert (result.code, result.json["passed"]) == (0, 1), result
    (report,) = result.json["problems"]
    assert report["problem"] == "group_norm f32 2x320x96x96 nchw g32 +swish:1"
    assert report["digest"] == digest(read_text(report["line"])[0].desc).hex()
    assert 0 < report["error"] <= 1
    assert report["bytes"] == 4 * (2 * 2 * 320 * 96 * 96 + 2 * 320)
    assert report["seconds"] > 0
    assert report["copy_seconds"] > 0


def test_one_problem_is_shown_with_its_key_cache_outcome_error_and_speed(run):
    run(SMALL)
    result = run(SMALL)
    assert result.code == 0
    key = digest(read_text(SMALL)[0].desc).hex()
    for expected_text in ("primkey.NormDesc", "groups: 4", key, "already loaded", "GB/s", "passed"):
        assert expected_text in result.out


@parametrize_cases("device", DEVICES)
def test_a_backward_problem_checks_every_gradient(run, device):
    backward = SMALL.replace("--flags", "--dir=BWD_DW --flags")
    result = run(backward, options=f"--device {device} --json")
    assert result.code == 0, result
    assert list(result.json["problems"][0]["errors"]) == ["dx", "dweight", "dbias"]


def test_every_text_form_runs_from_a_file_as_users_save_it(run, tmp_path):
    lines = [
        "Loading the model...",
        "onednn_verbose,v1,primitive,exec,cpu,layer_normalization,ref:any,forward_inference,"
        "src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0,,flags:CH,6x40,0.41",
        "MIOpen(HIP): Command [f] ./bin/MIOpenDriver groupnormfp32 -n 2 -c 8 -H 3 -W 5 -g 2 -m 1",
        "primkey_verbose,v1,rms_norm,5x9,axis:1 eps:0.25,src:f32:ab dst:f32:ab weight:f32,,"
        "forward_inference",
    ]
    log = tmp_path / "model.log"
    log.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = run(log, SMALL, options="--json")
    assert (result.code, result.json["passed"]) == (0, 4), result


def test_many_problems_get_a_table_with_totals_and_reasons(run):
    result = run(SMALL, SMALL, "--lnorm --flags=CH 6x40", BLOCKED)
    assert result.code == 1
    header, *rows, totals, reason = result.out.splitlines()
    assert header.split()[:2] == ["KEY", "PROBLEM"]
    assert [row.split()[-1] for row in rows] == ["passed", "passed", "declined"]
    assert totals.startswith("3 problems on cpu: 2 passed, 0 failed, 1 declined")
    assert "1 declined" in reason
    assert "block" in reason


def test_combinations_without_a_key_are_counted_but_are_no_failure(run):
    result = run("--bnorm --flags=CH --dt=f32,s32 mb3ic12ih5iw7", options="--json")
    assert (result.code, result.json["passed"], result.json["skipped"]) == (0, 1, 1)


@pytest.mark.usefixtures("wrong_kernel")
def test_a_wrong_result_fails_and_is_located(run):
    result = run(SMALL, options="--json")
    (report,) = result.json["problems"]
    assert (result.code, report["status"], report["seconds"]) == (1, "failed", None)
    assert report["error"] > 10
    assert "[1, 2, 3, 4]" in report["reason"]


def test_a_sample_depends_only_on_the_seed(run):
    problems = "--lnorm --flags=CH " + " ".join(f"{rows}x40" for rows in range(2, 40))

    def run_sample(seed):
        result = run(problems, options=f"--sample 3 --seed {seed} --json")
        return [(report["line"], report["error"]) for report in result.json["problems"]]

    assert len(run_sample(1)) == 3
    assert run_sample(1) == run_sample(1) != run_sample(2)


def test_a_problem_too_large_to_check_is_declined_at_once(run):
    result = run("--lnorm 1000000x100000000")
    assert result.code == 1
    assert "GiB of memory" in result.out


@parametrize_cases(
    "arguments, expected_text",
    [
        (["no_such_file"], "no such file"),
        (["g5mb2ic12"], "groups"),
        (["--device", "tpu"], "tpu"),
        (SMALL.split(), "one pair of quotes"),
        (["--devise", "cuda"], "no such option: --devise"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(primkey, arguments, expected_text):
    result = primkey("run", *arguments)
    assert (result.code, result.out) == (2, "")
    assert expected_text in result.err


@needs_benchdnn
@parametrize_cases("device", DEVICES)
@parametrize_cases("driver", ["gnorm", "bnorm", "lnorm"])
def test_a_sample_of_onednns_own_tests_passes(run, device, driver):
    batch = BENCHDNN_DIRECTORY / driver / f"test_{driver}_ci"
    result = run(batch, options=f"--device {device} --sample 3 --json")
    assert [report["reason"] for report in result.json["problems"]] == [None] * 3
    assert (result.code, result.json["passed"]) == (0, 3)
