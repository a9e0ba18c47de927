"""The benchmarks time what they claim to. No test here judges a speed."""

import inspect
import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace

import pytest
from benchmarks.harness import logs, scheduling, suites, timing
from benchmarks.harness.cases import Case
from norm_helpers import BENCHDNN_DIRECTORY, TESTS_DIRECTORY, needs_benchdnn

from primkey.primitives import ops
from primkey.primitives.text import read_problems

MIB = 1 << 20


def test_x_counts_twice_only_if_one_group_exceeds_half_the_cache():
    def count_passes(layout):
        case = Case("", "group", (1, 128, 768, 768), "bf16", "silu", layout, groups=32)
        return case.count_moved_bytes(50 * MIB, 128) // case.x_bytes

    assert (count_passes("first"), count_passes("last")) == (2, 3)


@needs_benchdnn
def test_the_suites_hold_the_shapes_of_stable_diffusion_and_resnet():
    def read_shapes(path):
        return {(p.desc.groups, p.desc.src.dims) for p in read_problems(BENCHDNN_DIRECTORY / path)}

    diffusion = {dims for groups, dims in read_shapes("gnorm/shapes_sd") if groups == 32}
    assert diffusion == set(suites.DIFFUSION_SHAPES[:-2])
    resnet = {(128, *dims[1:]) for _, dims in read_shapes("bnorm/shapes_resnet_50")}
    assert resnet == {case.shape for case in suites.generate_batch_cases("cuda", "bf16", 0)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_checks_times_and_records_each_case(tmp_path, device):
    pytest.importorskip("torch")
    log = tmp_path / "run.jsonl"
    options = f"--device {device} --suite rows --dtype f32 --peers eager --rounds 1 --threads 1"
    script = TESTS_DIRECTORY / "benchmarks" / "norms.py"
    command = [sys.executable, script, *options.split(), "--match", "rms+residual 1x768"]
    process = subprocess.run([*command, "--json", log], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    header, *records = map(json.loads, log.read_text().splitlines())
    assert header["cases"] == 2
    assert [record["direction"] for record in records] == ["forward", "backward"]
    for record in records:
        assert not record["faults"]
        assert record["errors"]["primkey"] < 1e-5
        assert min(record["floor"], record["seconds"]["primkey"], record["seconds"]["eager"]) > 0


def measure_fixed_times(times, rules, rounds=5):
    """Return the medians, and the number of samples of each implementation."""
    counts = Counter()

    def take_sample(name):
        counts[name] += 1
        return times[name], times[name]

    return timing.measure_interleaved(take_sample, list(times), rounds, rules), counts


def test_much_slower_peer_stops_early_but_primkey_does_not():
    times = {"primkey": 0.1, "quick": 0.02, "close": 0.03, "slow": 0.1}
    medians, counts = measure_fixed_times(
        times, timing.EarlyExitRules(dict.fromkeys(["quick", "close", "slow"], "primkey"))
    )
    assert medians == times
    assert counts == {"primkey": 3, "quick": 3, "close": 3, "slow": 1}


def test_peer_slowdown_is_relative_to_its_baseline():
    times = {"primkey": 0.2, "primkey:out": 0.02, "eager": 0.2, "onednn": 0.02}
    _, counts = measure_fixed_times(
        times, timing.EarlyExitRules({"eager": "primkey", "onednn": "primkey:out"})
    )
    assert counts["eager"] == counts["onednn"] == 3


def test_check_time_replaces_samples_only_for_a_slow_peer_in_steady_state():
    times = {"primkey": 0.02, "fused": 0.5, "eager": 0.02, "compile": 0.02}
    baselines = dict.fromkeys(["fused", "eager", "compile"], "primkey")
    medians, counts = measure_fixed_times(
        times, timing.EarlyExitRules(baselines, {"fused": 0.6, "eager": 0.6}, ("fused",))
    )
    assert (counts["fused"], medians["fused"], medians["eager"]) == (0, 0.6, 0.02)


def test_exclusive_access_waits_for_release_and_pauses_other_workers():
    events = []
    scheduler = scheduling.AccessScheduler(lambda *arguments: events.append(arguments))
    scheduler.add_worker(1)
    scheduler.add_worker(2)
    scheduler.acquire_access(1, scheduling.SHARED_DEVICE)
    requester = threading.Thread(
        target=scheduler.acquire_access, args=(2, scheduling.EXCLUSIVE_MACHINE)
    )
    requester.start()
    requester.join(0.05)
    events.append("released")
    scheduler.release_access(1)
    requester.join()
    scheduler.remove_worker(2)
    assert events == ["released", (1, signal.SIGSTOP), (1, signal.SIGCONT)]


@pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")
def test_pausing_a_worker_stops_its_child_in_another_process_group():
    program = (
        "import os, subprocess;"
        "child = subprocess.Popen(['cat'], process_group=0);"
        "print(child.pid, flush=True);"
        "print(os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1]), flush=True);"
        "child.kill()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes, process_group=0) as worker:
        worker.stdout.readline()
        scheduling.signal_worker(worker.pid, signal.SIGSTOP)
        os.kill(worker.pid, signal.SIGCONT)
        # Closing stdin ends the child, unless it is stopped.
        assert worker.communicate()[0].split() == [b"True"]


def test_log_resumes_after_a_partial_line_only_with_the_same_settings(tmp_path):
    path = tmp_path / "run.jsonl"
    timed, failed, truncated = (Case("rows", "rms", (rows, 8), "f32") for rows in (1, 2, 3))
    entries = [
        {"threads": 1},
        timed.make_record() | {"seconds": {"primkey": 1}},
        failed.make_record(),
    ]
    path.write_text("\n".join(map(json.dumps, [*entries, truncated.make_record()]))[:-5])
    with logs.RunLog(path, {"threads": 1}) as log:
        assert list(map(log.needs_timing, (timed, failed, truncated))) == [False, True, True]
        log.append_entry(failed.make_record() | {"seconds": {"primkey": 2}})
    assert [record["seconds"]["primkey"] for record in logs.read_run(path).records] == [1, 2]
    with pytest.raises(logs.MismatchError, match="threads 1"):
        logs.RunLog(path, {"threads": 2})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_random_problems_cover_every_norm_type_view_interface_and_post_op(device):
    cases = [case for (case,) in suites.list_problems("random", device, None, 0)]

    def collect_values(field):
        return {getattr(case, field) for case in cases}

    assert len(set(map(str, cases))) == len(cases) >= 200
    assert collect_values("norm") == {"group", "instance", "batch", "layer", "rms"}
    assert collect_values("result_dtype") == {"f64", "f32", "f16", "bf16", "s8", "u8", "fp8"}
    assert collect_values("view") == {"", "offset", "sliced", "transposed"}
    assert collect_values("interface") == {"function", "prepared", "module", "array", "command"}
    assert {len(shape) for shape in collect_values("shape")} == {2, 3, 4, 5}
    assert collect_values("fusion") >= {"residual", "weight_offset", "per_block", "mx_ceil"}
    assert any(collect_values("pre_chain"))
    assert any(collect_values("has_axes"))
    functions = inspect.getmembers(ops, inspect.isfunction)
    public_names = {
        name for name, f in functions if f.__module__ == ops.__name__ and name[0] != "_"
    }
    timed_names = {post_op.name for case in cases for post_op in case.post_ops}
    timed_names -= {"gate", "rope_interleaved"}
    assert timed_names == public_names - {"eltwise", "gelu"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("interface", ["function", "prepared", "module", "array"])
def test_each_interface_passes_the_check_and_another_problem_fails_it(device, interface):
    pytest.importorskip("torch")
    if (device, interface) == ("cuda", "array"):
        pytest.skip("it would change CuPy's allocator for the tests that follow")
    from benchmarks.harness import primkey_runner, tensors, torch_peers, verification

    case = Case("random", "layer", (3, 40), "f32", chain=("tanh",), interface=interface)
    inputs = tensors.make_inputs(case, device)
    results = primkey_runner.list_implementations(case, device)["primkey"].bind(inputs)()
    assert (
        verification.Reference(case, torch_peers.compute_expected(case, inputs)).compute_error(
            results
        )
        < 1e-5
    )
    other = torch_peers.compute_expected(replace(case, chain=("logistic",)), inputs)
    with pytest.raises(verification.WrongResultError):
        verification.Reference(case, other).compute_error(results)
