"""``primkey run``: run problems on random data, check them against the reference, and time them."""

import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from primkey.primitives.cache import CacheError
from primkey.primitives.errors import DeviceError, UnsupportedError
from primkey.primitives.settings import SettingsError
from primkey.primitives.text import ParseError, Problem, format_line, summary
from primkey.serial import digest

from . import output
from .output import JsonOption
from .problems import PROBLEM_HELP, iterate_problems

if TYPE_CHECKING:
    from primkey.primitives.keys.kernel import KernelKey
    from primkey.primitives.reference import CheckResult

DEFAULT_PROBLEM = (
    "--gnorm --dir=FWD_I --flags=CH --attr-post-ops=swish:1 g32mb2ic320ih96iw96eps1e-5"
)
_SINGLE_TIMING_BUDGET_S = 0.25
_BATCH_TIMING_BUDGET_S = 0.002  # per problem, when there are several
_STATUSES = ("passed", "failed", "declined")
_OUTCOME_DESCRIPTIONS = {
    "memory": "already loaded",
    "disk": "loaded from the cache",
    "source": "loaded from a cache source",
    "built": "compiled",
}


@dataclass
class RunReport:
    """The result of running one problem."""

    problem: Problem
    status: Literal["passed", "failed", "declined"] = "declined"
    reason: str | None = None
    kernels: "tuple[tuple[KernelKey, str], ...]" = ()
    checks: "list[CheckResult]" = field(default_factory=list)
    moved_bytes: int = 0
    seconds: float | None = None
    copy_seconds: float | None = None

    @property
    def error(self) -> float | None:
        """The worst error, as a multiple of what the numerical contract allows."""
        return max((check.error for check in self.checks), default=None)


def run(
    problems: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PROBLEM",
            help=f"{PROBLEM_HELP}  [default: group norm + SiLU, 2x320x96x96, 32 groups]",
        ),
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu",
    sample: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Run only N problems, drawn by --seed.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the data and the sample.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Run problems on random data, check them against a float64 reference, and time them.

    Errors are multiples of what the numerical contract allows, so up to 1 passes. Exits with 1 if
    a problem fails or no kernel runs it.
    """
    from primkey.primitives.dispatch.dispatcher import parse_device

    start_time = time.perf_counter()
    parse_device(device)
    selected, skipped = _read_problems(problems or [DEFAULT_PROBLEM])
    if sample is not None and sample < len(selected):
        selected = [
            selected[i] for i in sorted(random.Random(seed).sample(range(len(selected)), sample))
        ]
    is_single = len(selected) == 1
    timing_budget_s = _SINGLE_TIMING_BUDGET_S if is_single else _BATCH_TIMING_BUDGET_S
    tracked = selected if is_single else output.track_progress(selected, "running", len(selected))
    reports = [_run_problem(problem, device, seed, timing_budget_s) for problem in tracked]
    totals = {status: sum(report.status == status for report in reports) for status in _STATUSES}
    reasons = Counter(str(report.reason) for report in reports if report.status == "declined")
    causes = Counter(error.cause for error in skipped)
    if as_json:
        output.print_json(
            {"device": device, "seed": seed, **totals, "skipped": len(skipped)}
            | {"declined_because": dict(reasons), "skipped_because": dict(causes)}
            | {"problems": [_to_report_json(report, with_keys=is_single) for report in reports]}
        )
    elif is_single:
        _print_report(reports[0], device)
    else:
        _print_table(reports)
        counts = ", ".join(f"{number:,} {status}" for status, number in totals.items())
        elapsed = output.format_duration(time.perf_counter() - start_time)
        problem_count = output.format_count(len(reports), "problem")
        output.print_line(f"{problem_count} on {device}: {counts}; {elapsed}")
        _print_reasons("declined", reasons)
    if not as_json:
        _print_reasons("skipped, as no valid key", causes)
    raise typer.Exit(0 if totals["passed"] == len(reports) else output.EXIT_NO)


def _read_problems(sources: list[str]) -> tuple[list[Problem], list[ParseError]]:
    """Return the distinct problems, and the benchdnn option combinations that form no key."""
    distinct: dict[object, Problem] = {}
    skipped: list[ParseError] = []
    for problem in iterate_problems(sources, skipped.append):
        distinct.setdefault((problem.desc, problem.inplace, *problem.values.items()), problem)
    return list(distinct.values()), skipped


def _run_problem(problem: Problem, device: str, seed: int, timing_budget_s: float) -> RunReport:
    """Check `problem` against the reference on `device` and, if it passes, time it."""
    from primkey.primitives.testing.random_problem import RandomProblem

    from . import timing

    values = {
        name if isinstance(name, str) else f"operand{name}": value
        for name, value in problem.values.items()
    }
    report = RunReport(problem)
    try:
        random_problem = RandomProblem(
            problem.desc, device, seed=seed, values=values, inplace=problem.inplace
        )
        report.kernels = random_problem.norm.kernels
        report.moved_bytes = random_problem.moved_bytes
        report.checks = random_problem.check_results()
    except UnsupportedError as error:
        report.reason = str(error)
        return report
    except (CacheError, DeviceError, ImportError, SettingsError):
        raise
    except Exception as error:  # one problem's failure must not abort the others
        report.status = "failed"
        report.reason = f"{type(error).__name__}: {error}"
        return report
    if failures := [str(check) for check in report.checks if not check.passed]:
        report.status = "failed"
        report.reason = "; ".join(failures)
        return report
    report.status = "passed"
    report.seconds = timing.measure_call_seconds(
        random_problem.run, random_problem.array_library, timing_budget_s
    )
    report.copy_seconds = timing.measure_copy_seconds(
        random_problem.moved_bytes, random_problem.array_library, timing_budget_s
    )
    return report


def _get_finite_or_none(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _to_report_json(report: RunReport, *, with_keys: bool) -> dict[str, object]:
    desc = report.problem.desc
    return {
        "problem": summary(desc),
        "line": format_line(desc),
        "origin": report.problem.origin,
        "name": report.problem.name,
        "inplace": report.problem.inplace,
        "digest": digest(desc).hex(),
        **({"key": output.to_key_json(desc)} if with_keys else {}),
        "status": report.status,
        "reason": report.reason,
        "kernels": [
            {"digest": digest(key).hex(), "label": key.label, "outcome": outcome}
            for key, outcome in report.kernels
        ],
        "error": _get_finite_or_none(report.error),
        "errors": {check.name: _get_finite_or_none(check.error) for check in report.checks},
        "bytes": report.moved_bytes,
        "seconds": report.seconds,
        "copy_seconds": report.copy_seconds,
    }


def _format_throughput(seconds: float, moved_bytes: int) -> str:
    return f"{seconds * 1e6:,.1f} µs, {moved_bytes / seconds / 1e9:,.1f} GB/s"


def _print_report(report: RunReport, device: str) -> None:
    desc = report.problem.desc
    output.print_line(summary(desc), bold=True)
    output.print_key(desc)
    output.print_line()
    fields = [("digest", digest(desc).hex()), ("device", device)]
    for key, outcome in report.kernels:
        fields.append(
            ("kernel", f"{digest(key).hex()[:8]} {key.label}: {_OUTCOME_DESCRIPTIONS[outcome]}")
        )
    if report.checks:
        errors = ", ".join(f"{check.name} {check.error:.2g}" for check in report.checks)
        fields.append(("error", f"{errors} (up to 1 meets the numerical contract)"))
    if report.seconds and report.copy_seconds:
        relative_bandwidth = f"{report.copy_seconds / report.seconds:.0%} of a copy's bandwidth"
        fields.append(
            (
                "speed",
                f"{_format_throughput(report.seconds, report.moved_bytes)}: {relative_bandwidth}",
            )
        )
        fields.append(("copy", _format_throughput(report.copy_seconds, report.moved_bytes)))
    fields.append(("result", ": ".join(filter(None, (report.status, report.reason)))))
    output.print_fields(fields)


def _print_table(reports: list[RunReport]) -> None:
    def format_row(report: RunReport) -> tuple[str, ...]:
        seconds = report.seconds
        copy_seconds = report.copy_seconds
        return (
            digest(report.problem.desc).hex()[:8],
            summary(report.problem.desc),
            "+".join(dict.fromkeys(outcome for _, outcome in report.kernels)),
            "" if report.error is None else f"{report.error:.3f}",
            f"{seconds * 1e6:,.1f} µs" if seconds else "",
            f"{copy_seconds / seconds:.0%}" if seconds and copy_seconds else "",
            report.status,
        )

    headers = ("KEY", "PROBLEM", "CACHE", "ERROR", "TIME", "OF COPY", "RESULT")
    output.print_table(headers, map(format_row, reports), right=("ERROR", "TIME", "OF COPY"))
    for report in reports:
        if report.status == "failed":
            problem = report.problem
            output.print_error(f"{problem.origin}: {format_line(problem.desc)}\n  {report.reason}")


def _print_reasons(heading: str, reasons: Counter[str]) -> None:
    output.print_lines(
        f"{number:>7,} {heading}: {reason}" for reason, number in reasons.most_common()
    )
