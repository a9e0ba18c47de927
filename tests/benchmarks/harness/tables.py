"""Markdown tables of benchmark results. A ratio is a geometric mean, then the worst case."""

from statistics import geometric_mean

import numpy as np

from .results import select_timed

SUITE_TITLES = {
    "group": "Group norm + SiLU",
    "batch": "Batch norm",
    "rows": "Layer and RMS norm",
    "awkward": "Awkward shapes and views",
    "random": "Random problems",
}
SPEEDUP_TITLE, FLOOR_TITLE = "Speed-up over the best peer", "Time over the floor"
_SUMMARY_COLUMNS = "Cases", SPEEDUP_TITLE, FLOOR_TITLE, "Slower"
_PERCENTILES = {"Worst": 0, "10%": 10, "25%": 25, "Median": 50, "75%": 75, "90%": 90, "Best": 100}
# Smaller amounts are reduction workspace, or below the resolution of the resident set size.
_MIN_REPORTED_BYTES = 1 << 20


def group_by_suite(results):
    """Return the timed `results` by suite title. Each less common dtype gets its own title."""
    results = select_timed(results)
    dtypes = [result.case.dtype for result in results if result.suite != "random"]
    main_dtype, groups = max(set(dtypes), key=dtypes.count, default=None), {}
    for result in results:
        case = result.case
        suffix = "" if case.dtype == main_dtype or case.interface else f", {case.dtype}"
        sort_key = suffix, list(SUITE_TITLES).index(case.suite), SUITE_TITLES[case.suite] + suffix
        groups.setdefault(sort_key, []).append(result)
    return {sort_key[-1]: groups[sort_key] for sort_key in sorted(groups)}


def group_by_direction(results):
    """Split `results` into forward, which includes inference, and backward, with training steps."""
    groups = {"forward": [], "backward": []}
    for result in results:
        groups["backward" if result.case.has_gradients else "forward"].append(result)
    return {direction: group for direction, group in groups.items() if group}


def format_table(heading, rows):
    lines = [" | ".join(("", *map(str, row), "")).strip() for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def format_number(number):
    return f"{number:.2f}" if number < 10 else f"{number:.1f}" if number < 100 else f"{number:,.0f}"


def format_ratios(ratios, select_worst):
    if not ratios:
        return ""
    return f"{format_number(geometric_mean(ratios))} ({format_number(select_worst(ratios))})"


def list_speedups(results):
    return [result.speedup for result in results if result.peer]


def _summarize_results(results):
    """Return the cells of `_SUMMARY_COLUMNS`."""
    return (
        len(results),
        format_ratios(list_speedups(results), min),
        format_ratios([result.floor_ratio for result in results], max),
        sum(result.goal == "slower" for result in results),
    )


def format_suites(results):
    """Return a table with a row for each suite and direction."""
    rows = [
        (f"{title}, {direction}", *_summarize_results(subset))
        for title, suite_results in group_by_suite(results).items()
        for direction, subset in group_by_direction(suite_results).items()
    ]
    return format_table(("Suite", *_SUMMARY_COLUMNS), rows)


def format_distribution(results_by_label, label_title="Machine"):
    """Return a table of the percentiles of both ratios, from the worst to the best."""
    rows = []
    for label, all_results in results_by_label.items():
        results, percentiles = select_timed(all_results), np.array([*_PERCENTILES.values()])
        for title, ratios, points in (
            (SPEEDUP_TITLE, list_speedups(results), percentiles),
            (FLOOR_TITLE, [result.floor_ratio for result in results], 100 - percentiles),
        ):
            if ratios:
                cells = map(format_number, (*np.percentile(ratios, points), geometric_mean(ratios)))
                rows.append((label, title, len(ratios), *cells))
    heading = label_title, "Ratio", "Cases", *_PERCENTILES, "Geometric mean"
    return format_table(heading, rows)


def format_interfaces(results):
    """Return a table by interface. On a GPU it adds wall time, which includes the Python code."""
    groups = {}
    for result in select_timed(results):
        groups.setdefault(result.case.interface, []).append(result)
    has_wall_times, rows = any(result.wall_speedup for result in results), []
    for interface, group in sorted(groups.items()):
        wall_cell = format_ratios([r.wall_speedup for r in group if r.wall_speedup], min)
        rows.append((interface, *_summarize_results(group), *[wall_cell] * has_wall_times))
    heading = "Interface", *_SUMMARY_COLUMNS, *["Speed-up in wall time"] * has_wall_times
    return format_table(heading, rows)


def format_worst_cases(results, row_count):
    """Return a table of the `row_count` cases with the lowest speed-up over their best peer."""
    with_peer = [result for result in select_timed(results) if result.peer]
    rows = [
        (
            f"`{result.name}`",
            *map(format_number, (result.time_us, result.floor_us, result.speedup)),
            result.peer,
        )
        for result in sorted(with_peer, key=lambda result: result.speedup)[:row_count]
    ]
    return format_table(("Case", "µs", "Floor", "Speed-up", "Best peer"), rows)


def format_memory_use(results, row_count):
    """Return the `row_count` cases with the most temporary memory per byte moved."""
    measured = [result for result in results if result.extra_bytes is not None]
    large = [result for result in measured if result.extra_bytes > _MIN_REPORTED_BYTES]
    large.sort(key=lambda result: -result.extra_bytes / result.moved_bytes)
    rows = [
        (
            f"`{r.name}`",
            format_number(r.extra_bytes / 2**20),
            format_number(r.moved_bytes / 2**20),
        )
        for r in large[:row_count]
    ]
    text = f"{len(large)} of {len(measured)} calls needed more than 1 MiB beyond their outputs."
    return text + ("\n\n" + format_table(("Case", "Extra MiB", "MiB moved"), rows) if rows else "")


def format_comparison(results, baseline, row_count):
    """Return tables of primkey's time in `results` over its time in `baseline`.

    They cover the cases that both have timed: each suite, then the `row_count` worst cases.
    """
    baseline_us = {result.key: result.time_us for result in select_timed(baseline)}
    ratios = {
        r: r.time_us / baseline_us[r.key] for r in select_timed(results) if r.key in baseline_us
    }
    if not ratios:
        return "No case is timed in both runs."
    suite_rows = []
    for title, group in (group_by_suite(ratios) | {"All": list(ratios)}).items():
        values = [ratios[result] for result in group]
        cells = (f"{value:.3f}" for value in (geometric_mean(values), min(values), max(values)))
        suite_rows.append((title, len(values), *cells))
    case_rows = [
        (f"`{r.name}`", *map(format_number, (baseline_us[r.key], r.time_us)), f"{ratios[r]:.3f}")
        for r in sorted(ratios, key=ratios.__getitem__, reverse=True)[:row_count]
    ]
    suites = format_table(("Suite", "Cases", "Time over baseline", "Best", "Worst"), suite_rows)
    cases = format_table(("Case", "Baseline µs", "µs", "Time over baseline"), case_rows)
    return f"{suites}\n\n{cases}"
