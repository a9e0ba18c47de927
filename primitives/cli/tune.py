"""``primkey tune``: measure a problem's most promising GPU candidates, and store the fastest."""

from typing import Annotated, TypedDict

import typer

from . import output
from .explain import CONFIG_HEADERS, ConfigReport, describe_config, format_config_cells
from .output import JsonOption
from .problems import ProblemsArgument, read_distinct_problems

_HEADERS = ("PROBLEM", *CONFIG_HEADERS, "UNTUNED", "TUNED")


class _TuningReport(TypedDict):
    problem: str
    config: ConfigReport
    model_microseconds: float  # the measured time of the candidate that runs untuned
    microseconds: float


def tune(
    problems: ProblemsArgument,
    device: Annotated[str, typer.Option(metavar="NAME", help="cuda or cuda:N.")] = "cuda",
    best: Annotated[int, typer.Option(min=1, help="Measure this many candidates.")] = 16,
    as_json: JsonOption = False,
) -> None:
    """Measure the cost model's best candidates on random data. Later calls use the fastest.

    Exits with 1 if no kernel runs one of the problems, or a result could not be stored.
    """
    from primkey.primitives.cache import default_cache
    from primkey.primitives.dispatch import dispatcher, native_entry
    from primkey.primitives.gpu.planning import tuned_configs
    from primkey.primitives.gpu.runtime import driver
    from primkey.primitives.gpu.tuning import autotuner
    from primkey.primitives.text import summary

    if (device_index := dispatcher.parse_device(device)) is None:
        raise ValueError("only GPU kernels have candidates to tune; --device is cuda or cuda:N")
    hw = driver.query_hw_params(device_index)
    distinct_problems = read_distinct_problems(problems)
    default_cache().require_writable()
    tuned: list[_TuningReport] = []
    failed = []
    for problem in output.track_progress(distinct_problems, "tuning", len(distinct_problems)):
        name = summary(problem.desc)
        try:
            layout = autotuner.compute_problem_layout(problem.desc)
        except dispatcher.UnsupportedError as error:
            failed.append({"problem": name, "reason": str(error)})
            continue
        plans = autotuner.list_plans_to_measure(layout, hw, best)
        timed_plans = autotuner.measure_plans(
            layout, plans, device_index, native_entry.create_entry
        )
        times = {plan.config: time for plan, time in timed_plans}
        fastest = min(times, key=times.__getitem__)
        if not tuned_configs.store_tuned_config(layout, hw, fastest):
            failed.append({"problem": name, "reason": "the result could not be stored"})
        tuned.append(
            _TuningReport(
                problem=name,
                config=describe_config(fastest),
                model_microseconds=times[plans[0].config],
                microseconds=times[fastest],
            )
        )
    if as_json:
        output.print_json({"device": hw.name, "tuned": tuned, "failed": failed})
    else:
        rows = [
            [
                entry["problem"],
                *format_config_cells(entry["config"]),
                f"{entry['model_microseconds']:.1f} µs",
                f"{entry['microseconds']:.1f} µs",
            ]
            for entry in tuned
        ]
        output.print_table(_HEADERS, rows, right=set(_HEADERS) - {"PROBLEM", "SYNC"})
        output.print_line(f"{output.format_count(len(tuned), 'problem')} tuned on {hw.name}")
        for entry in failed:
            output.print_error("{problem}: {reason}".format(**entry))
    raise typer.Exit(output.EXIT_NO if failed else 0)
