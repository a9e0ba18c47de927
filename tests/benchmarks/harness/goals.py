"""Ratios over subsets of the suites, with the goal for each one that has a goal."""

from typing import NamedTuple

from .results import select_timed

LARGE_BYTES = 64 << 20


class Metric(NamedTuple):
    """`ratios` are speedups, or times over the floor if `is_floor_ratio`."""

    label: str
    ratios: list[float]
    goal: float | None = None
    is_floor_ratio: bool = False

    @property
    def worst(self):
        return max(self.ratios) if self.is_floor_ratio else min(self.ratios)


def list_metrics(results):
    """Return the metrics for which every matching case in `results` has a measurement."""

    def select_results(**attributes):
        return [
            result
            for result in select_timed(results)
            if all(getattr(result.case, name) == value for name, value in attributes.items())
        ]

    def list_speedups(subset, peer):
        peer_times = [getattr(result, f"{peer}_us") for result in subset]
        return [us and us / result.time_us for us, result in zip(peer_times, subset, strict=True)]

    def list_large_floor_ratios(suite):
        forward = select_results(suite=suite, direction="forward")
        return [result.floor_ratio for result in forward if result.moved_bytes > LARGE_BYTES]

    group_speedups = [result.speedup for result in select_results(suite="group")]
    metrics = [Metric("Group norm + SiLU, against the best peer", group_speedups, 2)]
    if not any(result.threads for result in results):
        for layout in ("last", "first"):
            subset = select_results(suite="group", direction="forward", layout=layout)
            label = f"Group norm forward, channels-{layout}, against the best peer"
            metrics.append(Metric(label, [result.speedup for result in subset]))
        subset = select_results(suite="group", direction="forward")
        metrics.append(Metric("Group norm forward, against eager", list_speedups(subset, "eager")))
        for suite, title, goal in (("group", "Group norm", 1.15), ("rows", "Layer and RMS", 1.05)):
            label = f"{title} forward over 64 MB, time over the floor"
            metrics.append(Metric(label, list_large_floor_ratios(suite), goal, True))
        steps = select_results(suite="batch", fusion="relu", direction="step")
        for peer, title, goal in (("compile", "`torch.compile`", 1.5), ("eager", "eager", 3)):
            label = f"Batch norm + ReLU training, against {title}"
            metrics.append(Metric(label, list_speedups(steps, peer), goal))
    return [metric for metric in metrics if metric.ratios and all(metric.ratios)]
