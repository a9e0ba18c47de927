"""A strip chart with a dot per case at its speedup over the best peer."""

import math
import random
import re
from statistics import geometric_mean

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from . import tables

DOT_COLOR, SLOWER_COLOR = "#2166ac", "#d6402b"
LEGEND = {DOT_COLOR: "faster or level", SLOWER_COLOR: "slower"}
# Speedups are clamped to this range.
MIN_SPEEDUP, MAX_SPEEDUP = 1 / 4, 8
TICKS = {MIN_SPEEDUP: "≤¼×", 1 / 2: "½×", 1: "1×", 2: "2×", 4: "4×", MAX_SPEEDUP: "≥8×"}
_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "path.simplify": False,
    "path.snap": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "primkey",
}


def draw_chart(results_by_machine, path):
    """Draw a panel per machine, and save the chart in the format of the suffix of `path`."""
    title = "Speed-up over the best peer, one dot for each case"
    panels = {machine: _group_rows(results) for machine, results in results_by_machine.items()}
    suites = list(tables.SUITE_TITLES.values())
    labels = {label for rows in panels.values() for label in rows}
    labels = sorted(labels, key=lambda label: (suites.index(label[0]), label[1] != "forward"))
    y_positions = {
        label: index + 0.5 * len({suite for suite, _ in labels[: index + 1]})
        for index, label in enumerate(labels)
    }
    with mpl.rc_context(_STYLE):
        figure = Figure((10, 1.5 + 0.3 * len(labels)), layout="constrained")
        all_axes = figure.subplots(1, len(results_by_machine), sharey=True, squeeze=False)[0]
        for axes, (machine, rows) in zip(all_axes, panels.items(), strict=True):
            _draw_panel(axes, rows, y_positions)
            axes.set_title(machine, fontsize=10)
        names = [
            f"{suite}, {direction}" if direction == "forward" else direction
            for suite, direction in labels
        ]
        all_axes[0].set_yticks(list(y_positions.values()), names)
        all_axes[0].set_ylim(max(y_positions.values()) + 0.7, -0.2)
        figure.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold")
        handles = [Line2D([], [], ls="", marker="o", ms=5, c=c, label=t) for c, t in LEGEND.items()]
        handles.append(
            Line2D([], [], ls="", marker="|", ms=11, mew=2, c="k", label="geometric mean")
        )
        figure.legend(
            handles=handles, loc="outside lower right", ncols=4, frameon=False, handletextpad=0
        )
        figure.savefig(path, dpi=130, metadata={"Date": None})
    if path.suffix == ".svg":  # rounding coordinates to 0.01 pt halves the file size
        path.write_text(re.sub(r"(\d\.\d\d)\d+", r"\1", path.read_text()))


def _group_rows(results):
    return {
        (title, direction): with_peer
        for title, results in tables.group_by_suite(results).items()
        if title in tables.SUITE_TITLES.values()
        for direction, subset in tables.group_by_direction(results).items()
        if (with_peer := [result for result in subset if result.peer])
    }


def _draw_panel(axes, rows, y_positions):
    rng, dots = random.Random(0), {color: [] for color in LEGEND}
    for label, results in rows.items():
        y, mean = y_positions[label], geometric_mean(result.speedup for result in results)
        for result in results:
            x, height = (
                min(max(result.speedup, MIN_SPEEDUP), MAX_SPEEDUP),
                y + rng.uniform(-0.3, 0.3),
            )
            color = SLOWER_COLOR if result.goal == "slower" else DOT_COLOR
            dots[color] += [(x, height), (x * 1.001, height), (math.nan, math.nan)]
        axes.plot(
            [min(max(mean, MIN_SPEEDUP), MAX_SPEEDUP)] * 2,
            [y - 0.4, y + 0.4],
            c="k",
            lw=2,
            zorder=3,
        )
        axes.text(MAX_SPEEDUP * 1.2, y, f"{mean:.2f}×", va="center", fontweight="bold")
    for color, points in dots.items():
        # Short segments of one line with round caps take a fifth of the bytes of markers.
        if points:
            axes.plot(*zip(*points, strict=True), c=color, lw=3.6, solid_capstyle="round")
    axes.axvspan(MIN_SPEEDUP / 1.1, 1, color="#fcefec", lw=0, zorder=0)
    axes.axvline(1, c="#555555", lw=0.8, zorder=1)
    axes.axvline(2, c="#999999", lw=0.8, ls=":", zorder=1)
    axes.set(xscale="log", xlim=(MIN_SPEEDUP / 1.1, MAX_SPEEDUP * 1.1))
    axes.set_xticks(list(TICKS), list(TICKS.values()))
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
