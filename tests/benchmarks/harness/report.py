"""Plain-text listings and summaries of benchmark results."""

import collections
import itertools
from statistics import geometric_mean

from .goals import list_metrics
from .results import PRIMKEY_NAMES, select_timed, sort_results

_ROW_FORMAT = "{:<72} {:>8} {:>8} {:>6} {:>8} {:>8} {:>7}  {:<6}  {}"
HEADING = _ROW_FORMAT.format(
    "CASE", "µs", "FLOOR µs", "×FLOOR", "ALLOC µs", "PEER µs", "SPEEDUP", "GOAL", "PEER"
)
_MAX_FAILURE_LINES = 15


def format_settings(settings):
    return ", ".join(f"{name}: {value}" for name, value in settings.items())


def format_stage_times(records):
    """Return the workers' total seconds per stage.

    Only the stage `time`, and `check` on several threads, run serially.
    """
    totals = collections.Counter()
    for record in records:
        totals.update(record.get("spent", {}))
    rounded = {stage: round(seconds) for stage, seconds in totals.items()}
    return f"worker seconds, pauses included: {format_settings(rounded)}"


def format_result(result):
    """Return the line of one case, in the columns of `HEADING`."""
    failures = f"  [failed: {result.failed}]" if result.failed else ""
    if result.time_us is None:
        return result.name + failures

    def format_cell(value, decimals=1):
        return "" if value is None else f"{value:.{decimals}f}"

    return _ROW_FORMAT.format(
        result.name,
        format_cell(result.time_us),
        format_cell(result.floor_us),
        format_cell(result.floor_ratio, 2),
        format_cell(result.allocating_us),
        format_cell(result.peer_us),
        format_cell(result.speedup, 2),
        result.goal,
        result.peer + failures,
    ).rstrip()


def format_listing(results):
    """Return the heading and one line per case, in the order of the suites."""
    return [HEADING, *map(format_result, sort_results(results))]


def format_summary(results):
    """Yield lines with each suite's geometric means and worst case, and the further goals."""
    yield f"{'SUITE':<24}{'MET':>8}{'×FLOOR':>8}{'WORST':>7}{'SPEEDUP':>9}{'WORST':>7}  WORST CASE"
    for by_direction in (True, False):

        def get_label(result, by_direction=by_direction):
            case = result.case
            parts = case.suite, "any" if case.interface else case.dtype, case.direction
            return " ".join(parts if by_direction else parts[:2])

        ordered = sorted(select_timed(results), key=get_label)
        for label, group in itertools.groupby(ordered, get_label):
            yield _format_suite_line(label, list(group))
        yield ""
    yield from format_metrics(results)


def _format_suite_line(label, results):
    floor_ratios = [result.floor_ratio for result in results]
    met_count = f"{sum(result.goal == 'met' for result in results)}/{len(results)}"
    text = f"{label:<24}{met_count:>8}{geometric_mean(floor_ratios):8.2f}{max(floor_ratios):7.2f}"
    worst = max(results, key=lambda result: result.floor_ratio)
    if with_peer := [result for result in results if result.peer]:
        worst = min(with_peer, key=lambda result: result.speedup)
        text += f"{geometric_mean(result.speedup for result in with_peer):9.2f}{worst.speedup:7.2f}"
    return f"{text:<63}  {worst.name}"


def format_metrics(results):
    """Yield a line for each of `goals.list_metrics`."""
    for metric in list_metrics(results):
        mean = geometric_mean(metric.ratios)
        text = f"{metric.label}: {mean:.2f}× (worst {metric.worst:.2f}×)"
        if metric.is_floor_ratio:
            met_count = sum(ratio <= metric.goal for ratio in metric.ratios)
            text += f"; goal {metric.goal}×: met by {met_count}/{len(metric.ratios)}"
        elif metric.goal:
            text += f"; goal {metric.goal}×: {'met' if mean >= metric.goal else 'NOT met'}"
        yield text


def format_wall_speedups(records):
    """Yield a line per GPU peer with primkey's speedup in wall time."""
    wall_times = [record["wall"] for record in records if "primkey" in record.get("wall", ())]
    for peer in ("eager", "compile", "liger"):
        if ratios := [times[peer] / times["primkey"] for times in wall_times if peer in times]:
            mean = geometric_mean(ratios)
            yield f"wall time against {peer}: {mean:.2f}× (worst {min(ratios):.2f}×)"


def format_failures(records):
    """Yield a line per distinct error message, with primkey's errors first."""
    cases_by_failure = {}
    for record in records:
        for failure in record["faults"].items():
            cases_by_failure.setdefault(failure, []).append(record["name"])
    ordered = sorted(cases_by_failure.items(), key=lambda item: item[0][0] not in PRIMKEY_NAMES)
    for (implementation, message), names in ordered[:_MAX_FAILURE_LINES]:
        yield f"{implementation} failed on {len(names)}, such as {names[0]}: {message[:160]}"
