"""Generates the figures of docs/performance.md and the README from the stored runs."""

import re
from pathlib import Path
from statistics import geometric_mean

from . import host_tables, model_tables, tables
from .stored_runs import DEVICES, read_norm_results, read_output

_ROOT = Path(__file__).parents[3]
PAGE_PATHS = _ROOT / "docs" / "performance.md", _ROOT / "README.md"
_GENERATED_BLOCK = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_DEVICE_TITLES = {"cuda": "GPU", "cpu": "CPU"}
_INTERFACE_TITLES = {
    "array": "function on NumPy or CuPy",
    "function": "function on PyTorch",
    "prepared": "prepared",
    "module": "PyTorch layer",
    "command": "`primkey run`",
}
_WORST_CASE_COUNT = 5


def _read_outputs(script_name):
    return {title: read_output(device, script_name) for device, title in _DEVICE_TITLES.items()}


def _select_suite(results, suite):
    return [result for result in results if result.suite == suite]


def _format_interfaces(results_by_device):
    rows = []
    for interface, title in _INTERFACE_TITLES.items():
        gpu_results, cpu_results = (
            [result for result in results_by_device[device] if result.case.interface == interface]
            for device in DEVICES
        )
        speedups = (
            tables.list_speedups(gpu_results),
            [result.wall_speedup for result in gpu_results if result.wall_speedup],
            tables.list_speedups(cpu_results),
        )
        rows.append((title, *(tables.format_ratios(ratios, min) for ratios in speedups)))
    return tables.format_table(("Speed-up through", "GPU", "GPU, wall time", "CPU"), rows)


def _format_headlines(results_by_device):
    """Return the README's table: the best and the worst model on each device, and the kernels."""

    def format_model(rows, select_row):
        eager_rows = [row for row in rows if row["mode"] == "eager" and "speedup" in row]
        row = select_row(eager_rows, key=lambda row: row["speedup"])
        return f"{row['speedup']:.2f}×: {row['about'].partition(',')[0]}"

    def format_suite(suite):
        speedups = (
            tables.list_speedups(_select_suite(results_by_device[device], suite))
            for device in DEVICES
        )
        return (f"{geometric_mean(each):.2f}× (worst {min(each):.2f}×)" for each in speedups)

    models = _read_outputs("models").values()
    warm_start_ms = read_output("cpu", "startup")["warm"]["primkey"] * 1e3
    rows = [
        ("The best model after `patch`, over eager", *(format_model(m, max) for m in models)),
        ("The worst model", *(format_model(m, min) for m in models)),
        ("Group norm + SiLU, over the fastest peer", *format_suite("group")),
        ("Layer and RMS norm", *format_suite("rows")),
        ("Random problems with every feature", *format_suite("random")),
        ("From import to the first result, warm cache", "", f"{warm_start_ms:.0f} ms"),
    ]
    gpu, cpu = (output["hardware"] for output in _read_outputs("overhead").values())
    return tables.format_table(("", gpu["gpu"], f"{cpu['cpu']}, {cpu['cpus']} cores"), rows)


def build_tables():
    """Return the Markdown of each generated block, by the name in its marker."""
    results_by_device = {device: read_norm_results(device) for device in DEVICES}
    random_results = {
        title: _select_suite(results_by_device[device], "random")
        for device, title in _DEVICE_TITLES.items()
    }
    overheads = _read_outputs("overhead")
    blocks = {
        "headlines": _format_headlines(results_by_device),
        "machines": host_tables.format_machines(overheads),
        "random": tables.format_distribution(random_results, "Device"),
        "interfaces": _format_interfaces(results_by_device),
        "repeated-calls": host_tables.format_repeated_calls(overheads),
        "changing-sizes": host_tables.format_changing_sizes(overheads),
        "startup": host_tables.format_startup(read_output("cpu", "startup")),
        "user-kernels": host_tables.format_user_kernels(read_output("cpu", "user_kernels")),
        "keys": host_tables.format_keys(read_output("cpu", "keys")),
        "cache": host_tables.format_cache(read_output("cpu", "cache")),
    }
    for device, results in results_by_device.items():
        fixed_results = [result for result in results if result.suite != "random"]
        blocks |= {
            f"models-{device}": model_tables.format_models(read_output(device, "models")),
            f"suites-{device}": tables.format_suites(fixed_results),
            f"fusions-{device}": model_tables.format_fusions(read_output(device, "fusions")),
            f"worst-{device}": tables.format_worst_cases(results, _WORST_CASE_COUNT),
        }
    return blocks


def render_page(text, blocks):
    """Return the page `text` with the content of each generated block taken from `blocks`."""
    return _GENERATED_BLOCK.sub(lambda match: f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}", text)


def update_pages():
    """Rewrite the generated tables of the pages, and the chart."""
    from .chart import draw_chart

    blocks = build_tables()
    for path in PAGE_PATHS:
        path.write_text(render_page(path.read_text("utf-8"), blocks), "utf-8")
    results = {title: read_norm_results(device) for device, title in _DEVICE_TITLES.items()}
    draw_chart(results, _ROOT / "docs" / "charts" / "speedups.svg")
