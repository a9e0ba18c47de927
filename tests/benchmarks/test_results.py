"""Benchmark results are evaluated, stored and published correctly."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.harness import performance_page, stored_runs, suites, sweeps, tables
from benchmarks.harness.cases import Case
from benchmarks.harness.results import DATA_DIRECTORY, evaluate_record, read_results

SCRIPT_DIRECTORY = Path(__file__).parent
ONE_CORE = {"threads": 1, "cpu": "Test CPU", "torch": "2.11"}
H100 = {"threads": 2, "gpu": "NVIDIA H100 80GB HBM3"}


def make_record(floor=1.0, row_count=1, suite="rows", **seconds):
    """Return a run log's record. The keyword `primkey_out` stands for "primkey:out"."""
    return Case(suite, "rms", (row_count, 8), "f32").make_record() | {
        "seconds": {name.replace("_", ":"): value for name, value in seconds.items()},
        "floor": floor,
        "bytes": 64,
        "preallocated": ["primkey:out", "onednn"],
    }


def make_result(header=ONE_CORE, **keywords):
    return evaluate_record(make_record(**keywords), header)


def write_log(path, header, *records):
    path.write_text("".join(f"{json.dumps(entry)}\n" for entry in (header, *records)))
    return path


def run_script(name, *arguments):
    return subprocess.check_output([sys.executable, SCRIPT_DIRECTORY / name, *arguments], text=True)


def test_allocating_peer_is_compared_with_the_allocating_primkey_call():
    result = make_result(primkey_out=2.0, primkey=10.0, onednn=6.0, eager=15.0)
    assert (result.peer, result.speedup, result.floor_ratio) == ("eager", 1.5, 2.0)
    assert result.goal == "missed"


def test_reaching_the_floor_meets_the_goal_unless_a_peer_is_faster():
    assert make_result(primkey_out=1.1, onednn=1.2).goal == "met"
    assert make_result(primkey_out=1.1, onednn=1.0).goal == "slower"


@pytest.mark.parametrize("suite", suites.SUITES)
def test_case_names_parse_back_to_their_cases(suite):
    cases = [case for group in suites.list_problems(suite, "cuda", None, 0) for case in group]
    unabbreviated = [case for case in cases if len(case.chain) <= 3]
    assert [Case.from_name(suite, str(case)) for case in unabbreviated] == unabbreviated


def test_generated_tables_of_the_docs_match_the_stored_runs():
    blocks = performance_page.build_tables()
    text = "".join(path.read_text("utf-8") for path in performance_page.PAGE_PATHS)
    assert sorted(re.findall(r"<!-- generated: (\S+) -->", text)) == sorted(blocks)
    assert performance_page.render_page(text, blocks) == text, "run tests/benchmarks/publish.py"


def write_run(directory, record, script_names):
    directory.mkdir()
    write_log(directory / "norms-random.jsonl", H100, record)
    for name in script_names:
        (directory / f"{name}.json").write_text(json.dumps(directory.name))
    return directory


def test_storing_a_run_leaves_no_case_of_the_earlier_run(tmp_path):
    for row_count in (1, 2):
        record = make_record(row_count=row_count, primkey=2.0, eager=3.0)
        run = write_run(tmp_path / f"run{row_count}", record, stored_runs.list_script_names("cuda"))
        stored_runs.store_run(run, "cuda", tmp_path)
    assert read_results(tmp_path / "cuda" / "norms.csv") == [evaluate_record(record, H100)]
    assert (tmp_path / "cuda" / "models.json").read_text() == '"run2"'


def test_incomplete_run_is_refused_before_any_write(tmp_path):
    run = write_run(tmp_path / "run", make_record(primkey=2.0), ["fusions"])
    with pytest.raises(stored_runs.IncompleteRunError, match=r"lacks models\.json, overhead\.json"):
        stored_runs.store_run(run, "cuda", tmp_path)
    assert not (tmp_path / "cuda").exists()


def test_comparison_gives_the_geometric_mean_and_worst_of_the_common_cases():
    baseline = [make_result(row_count=count, primkey=2.0) for count in (1, 2)]
    results = [make_result(row_count=n, primkey=t) for n, t in ((1, 1.0), (2, 16.0), (3, 99.0))]
    text = tables.format_comparison(results, baseline, 1)
    assert "| Layer and RMS norm | 2 | 2.000 | 0.500 | 8.000 |" in text
    assert re.findall("`(.*)`", text) == ["rms f32 2x8 forward"]


def test_report_lists_every_case_of_a_data_file():
    path = DATA_DIRECTORY / "cpu" / "norms.csv"
    lines = run_script("norms.py", "--report", path).splitlines()
    listed = [line for line in lines if re.search(r"\d  (met|missed|slower) ", line)]
    assert len(listed) == len(read_results(path)) > 0


def test_earlier_run_is_compared_with_the_later_peers_on_the_common_cases(tmp_path):
    later_records = [make_record(1.0, count, "random", primkey=2.0, eager=8.0) for count in (1, 2)]
    later = write_log(tmp_path / "later.jsonl", ONE_CORE, *later_records)
    earlier = write_log(
        tmp_path / "old.jsonl", ONE_CORE, make_record(2.0, 1, "random", primkey=16.0)
    )
    output = run_script("publish.py", later, "--before", earlier)
    assert re.findall(r"\| (before|after) \| [^|]+ \| 1 \| (\S+)", output) == [
        ("before", "0.50"),
        ("before", "8.00"),
        ("after", "4.00"),
        ("after", "2.00"),
    ]


def test_chart_has_a_panel_for_each_machine(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks.harness.chart import draw_chart

    results = {"GPU": [make_result(H100, primkey=2.0, eager=3.0)]}
    results["CPU"] = [make_result(primkey=2.0, eager=1.0)]
    draw_chart(results, tmp_path / "chart.svg")
    assert re.findall(r">(\d\.\d\d×)<", (tmp_path / "chart.svg").read_text()) == ["1.50×", "0.50×"]


def test_sweep_file_keeps_every_field_and_the_latest_times_of_a_case(tmp_path):
    stored = sweeps.read_sweeps(sweeps.SWEEP_PATH)[::20]
    retimed = stored[0]._replace(times_us=dict.fromkeys(stored[0].times_us, 1.25))
    sweeps.write_sweeps(tmp_path / "sweep.csv", [*stored, retimed])
    assert sweeps.read_sweeps(tmp_path / "sweep.csv") == [retimed, *stored[1:]]
