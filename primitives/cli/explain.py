"""``primkey explain``: a problem's kernel, the declined variants, and each candidate's estimate."""

from typing import TYPE_CHECKING, Annotated, TypedDict

import typer

from . import output
from .output import JsonOption
from .problems import ProblemsArgument, read_distinct_problems

if TYPE_CHECKING:
    from primkey.primitives.gpu.planning.launch_plan import LaunchPlan
    from primkey.primitives.keys import GpuConfig, HwParams, NormDesc

CONFIG_HEADERS = ("VECTOR", "THREADS", "CHANNELS", "POSITIONS", "SAMPLES", "SYNC")
_HEADERS = (*CONFIG_HEADERS, "PHASE", "BLOCKS", "HBM", "L2", "SHARED", "UTIL", "TIME", "TOTAL")
_TARGET_HELP = "cpu, cuda, an architecture such as sm_90, or a GPU such as H100 or RTX4090."


class ConfigReport(TypedDict):
    """The JSON form of a `GpuConfig`."""

    vector: int
    threads: int
    channel_block: int
    spatial_block: int
    sample_block: int
    sync: str
    column_block: int
    atomics: bool
    ragged: bool  # whether segments have a peeled head and tail
    set_kernel: bool  # whether it is the register norm kernel


class _LaunchReport(TypedDict):
    name: str
    calls: int
    blocks: int
    hbm_bytes: int
    l2_bytes: int
    shared_bytes: int
    utilization: float
    microseconds: float


class _CandidateReport(TypedDict):
    config: ConfigReport
    tuned: bool
    kernels: list[_LaunchReport]
    microseconds: float


class _Report(TypedDict):
    problem: str
    target: str
    kernel: str | None
    declined: list[dict[str, str]]
    candidates: list[_CandidateReport]
    count: int


def explain(
    problems: ProblemsArgument,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"{_TARGET_HELP}  [default: cuda, or H100 without a GPU]"
        ),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="Show this many candidates.")] = 10,
    as_json: JsonOption = False,
) -> None:
    """List the kernels that decline a problem, and estimate each GPU candidate. Nothing is run.

    Exits with 1 if no kernel runs one of the problems.
    """
    hw = _get_hw_params(target)
    reports = [_build_report(problem.desc, hw, top) for problem in read_distinct_problems(problems)]
    if as_json:
        output.print_json(reports)
    else:
        for index, report in enumerate(reports):
            if index:
                output.print_line()
            _print_report(report)
    raise typer.Exit(0 if all(report["kernel"] for report in reports) else output.EXIT_NO)


def _get_hw_params(target: str | None) -> "HwParams | None":
    """Return the parameters of the GPU `target`, or None for the CPU."""
    from primkey.primitives.dispatch.dispatcher import get_gpu_hw_params
    from primkey.primitives.errors import DeviceError

    try:
        return None if target == "cpu" else get_gpu_hw_params(target or "cuda")
    except DeviceError:
        if target:
            raise
        return get_gpu_hw_params("H100")


def _build_report(desc: "NormDesc", hw: "HwParams | None", top: int) -> _Report:
    from primkey.primitives.errors import UnsupportedError
    from primkey.primitives.gpu.planning import candidates, plan_selection, tuned_configs
    from primkey.primitives.gpu.tuning import autotuner
    from primkey.primitives.lowering import support
    from primkey.primitives.text import summary

    report = _Report(
        problem=summary(desc),
        target=hw.name if hw else "cpu",
        kernel=None,
        declined=[],
        candidates=[],
        count=0,
    )
    try:
        layout = autotuner.compute_problem_layout(desc)
    except UnsupportedError as error:
        report["declined"] = [{"who": "every kernel", "why": str(error)}]
        return report
    declined = support.explain_copies(desc, layout)
    report["kernel"] = layout.kernel.label
    if hw:
        tuned_config = tuned_configs.load_tuned_config(layout, hw)
        plans = autotuner.rank_plans(layout, hw)
        if plans:
            selected = next(plan_selection.iterate_preferred_plans(layout, hw))
            plans = [selected, *(plan for plan in plans if plan.config != selected.config)]
        declined += candidates.list_declined_variants(layout, hw)
        report["kernel"] = plans[0].layout.kernel.label if plans else None
        report["candidates"] = [_describe_plan(plan, hw, tuned_config) for plan in plans[:top]]
        report["count"] = len(plans)
    report["declined"] = [{"who": name, "why": reason} for name, reason in declined]
    return report


def describe_config(config: "GpuConfig") -> ConfigReport:
    return ConfigReport(
        vector=config.variant.vector,
        threads=config.threads,
        channel_block=config.channel_block,
        spatial_block=config.spatial_block,
        sample_block=config.sample_block,
        sync=config.sync.name,
        column_block=config.column_block,
        atomics=config.atomics,
        ragged=config.variant.ragged,
        set_kernel=config.variant.is_register_norm,
    )


def format_config_cells(config: ConfigReport) -> list[str]:
    """Return the table cells of `config` under `CONFIG_HEADERS`."""
    sync = (
        config["sync"]
        + ", atomic" * config["atomics"]
        + ", peeled" * config["ragged"]
        + ", registers" * config["set_kernel"]
    )
    return [
        str(config["vector"]),
        str(config["threads"]),
        str(config["channel_block"]),
        str(config["spatial_block"]),
        str(config["sample_block"]),
        f"{config['column_block']} columns" if config["column_block"] else sync,
    ]


def _describe_plan(
    plan: "LaunchPlan", hw: "HwParams", tuned_config: "GpuConfig | None"
) -> _CandidateReport:
    from primkey.primitives.gpu.planning import cost_model
    from primkey.primitives.gpu.planning.family_planners import count_workload

    launches = []
    for launch in plan.launches:
        work = count_workload(plan, launch, hw)
        dram_bytes = work.reduce_dram_bytes + work.apply_dram_bytes + work.register_dram_bytes
        launches.append(
            _LaunchReport(
                name=launch.name,
                calls=1,
                blocks=launch.block_count,
                hbm_bytes=round(dram_bytes),
                l2_bytes=round(work.l2_bytes + work.register_extra_sector_bytes),
                shared_bytes=round(work.shared_bytes),
                utilization=work.sm_utilization,
                microseconds=cost_model.estimate_launch_time(work, hw),
            )
        )
    return _CandidateReport(
        config=describe_config(plan.config),
        tuned=plan.config == tuned_config,
        kernels=launches,
        microseconds=cost_model.estimate_plan_time(plan, hw),
    )


def _format_launch_cells(launch: _LaunchReport) -> list[str]:
    sizes = (launch["hbm_bytes"], launch["l2_bytes"], launch["shared_bytes"])
    return [
        launch["name"],
        f"{launch['blocks']:,}",
        *map(output.format_size, sizes),
        f"{launch['utilization']:.0%}",
        f"{launch['microseconds']:.1f} µs",
    ]


def _print_report(report: _Report) -> None:
    output.print_fields(
        [("problem", report["problem"]), ("target", report["target"])]
        + [("declined", "{who}: {why}".format(**entry)) for entry in report["declined"]]
        + [("kernel", report["kernel"] or "none")]
    )
    if not (candidates := report["candidates"]):
        return
    rows = []
    for candidate in candidates:
        config_cells = format_config_cells(candidate["config"])
        first_launch, *other_launches = map(_format_launch_cells, candidate["kernels"])
        rows.append([*config_cells, *first_launch, f"{candidate['microseconds']:.1f} µs"])
        rows += [[*[""] * len(config_cells), *cells, ""] for cells in other_launches]
    output.print_line()
    output.print_table(_HEADERS, rows, right=set(_HEADERS) - {"SYNC", "PHASE"})
    reason = (
        "it was tuned" if candidates[0]["tuned"] else "it has the lowest estimate in its size class"
    )
    output.print_line(
        f"{len(candidates)} of {output.format_count(report['count'], 'candidate')}; "
        f"the first runs, as {reason}"
    )
