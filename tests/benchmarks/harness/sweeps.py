"""The CSV file of GPU launch configurations and their times, to which the cost model is fitted.

A row is one timed `GpuConfig` of one case on one GPU. It omits its trailing cells that equal those
of the previous row, so the columns that change most often come first.
"""

import csv
from typing import NamedTuple

from primkey.primitives import (
    DataType,
    GpuConfig,
    GpuSync,
    GpuTarget,
    GpuVariant,
    HwParams,
    PropKind,
    ops,
)
from primkey.primitives.api import validation
from primkey.primitives.lowering import arg_table
from primkey.serial import fields, replace

from .cases import Case
from .results import DATA_DIRECTORY

SWEEP_PATH = DATA_DIRECTORY / "cost-model-sweep.csv"
STRIDED_SUITE = "strided"  # its layer and RMS norms have `axes=(1,)`
_DTYPES = {"fp8": DataType.f8_e4m3} | {name: DataType[name] for name in ("f32", "f16", "bf16")}
_CONFIG_COLUMNS = (
    *("threads", "channel_block", "spatial_block", "sample_block", "shared_bytes", "unroll"),
    *("column_block", "whole", "vector", "row_threads", "resident", "staged", "sync", "lanewise"),
    *("cluster", "buffered", "atomics", "ragged", "aligned", "hopper", "hoisted", "realigned"),
)
_BOOLEAN_COLUMNS = (
    *("resident", "lanewise", "buffered", "atomics", "ragged", "aligned", "hopper", "realigned"),
)
_TUPLE_COLUMNS = ("staged", "hoisted")
_GPU_COLUMNS = tuple(field.name for field in fields(HwParams))
_COLUMNS = ("time_us", *_CONFIG_COLUMNS, "case", "suite", *_GPU_COLUMNS)


class Sweep(NamedTuple):
    """The device time in microseconds of each timed configuration of one case."""

    hw: HwParams
    case: Case
    times_us: dict[GpuConfig, float]


def build_norm_desc(case):
    """Return the `NormDesc` of `case`, ignoring its `view` and `chain`.

    Return None for an unsupported dtype, and for a training step, which is two problems.
    """
    if case.direction == "step" or case.dtype not in _DTYPES:
        return None
    rank, dtype = len(case.shape), _DTYPES[case.dtype]
    order = (0, *range(2, rank), 1) if case.layout == "last" else None
    x = arg_table.make_dense_desc(case.shape, dtype, order)
    is_strided = case.suite == STRIDED_SUITE
    channels = case.shape[-1 if case.is_row_norm and not is_strided else 1]
    vector = arg_table.make_dense_desc((channels,), DataType.f32 if case.kind == "batch" else dtype)
    input_descs = {"x": x, "weight": vector} | ({} if case.kind == "rms" else {"bias": vector})
    options = {"full_output": case.direction != "inference"}
    if is_strided:
        options["axes"] = (1,)
    if case.direction == "inference":
        input_descs |= {"mean": vector, "variance": vector}
        options["stats"] = True
    match case.fusion:
        case "silu" | "relu":
            options["post_ops"] = [getattr(ops, case.fusion)()]
        case "add_relu":
            input_descs["operand0"], options["post_ops"] = x, [ops.add(0), ops.relu()]
        case "modulate":
            per_sample = arg_table.make_dense_desc((x.dims[0], 1, channels), dtype)
            input_descs["operand0"] = input_descs["operand1"] = per_sample
            options["post_ops"] = [ops.mul(0), ops.add(0)]
        case "residual":
            input_descs["residual"] = x
        case "fp8":
            options |= {"dtype": _DTYPES["fp8"], "dst_scale": "per_row"}
    desc = validation.build_norm_desc(case.kind, case.groups or None, input_descs, options)
    return replace(desc, prop=PropKind.backward) if case.direction == "backward" else desc


def _format_rows(sweep):
    """Yield the cells of `_COLUMNS` for each configuration of `sweep`."""
    for config, time_us in sweep.times_us.items():
        values = {
            field.name: getattr(record, field.name)
            for record in (config, config.variant, sweep.hw)
            for field in fields(type(record))
        }
        values |= {name: int(values[name]) for name in _BOOLEAN_COLUMNS}
        values |= {name: "+".join(values[name]) or "none" for name in _TUPLE_COLUMNS}
        values["sync"] = config.sync.value
        values |= {"case": sweep.case, "suite": sweep.case.suite, "time_us": round(time_us, 2)}
        values["target"] = sweep.hw.target.capability
        yield [str(values[name]) for name in _COLUMNS]


def write_sweeps(path, sweeps):
    """Write `sweeps` to `path`. If several have the same GPU and case, the last one counts."""
    latest = {(sweep.hw, sweep.case.suite, str(sweep.case)): sweep for sweep in sweeps}
    rows = [row for sweep in latest.values() for row in _format_rows(sweep)]
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer, previous_row = csv.writer(file, lineterminator="\n"), [None] * len(_COLUMNS)
        writer.writerow(_COLUMNS)
        for row in sorted(rows, key=lambda row: row[::-1]):
            last_changed = max(i for i, cell in enumerate(row) if cell != previous_row[i])
            writer.writerow(row[: last_changed + 1])
            previous_row = row


def read_sweeps(path):
    """Return the list of `Sweep` in the file `path`."""

    def build_record(record_type):
        return record_type(
            **{f.name: values[f.name] for f in fields(record_type) if f.name in values}
        )

    sweeps, cells = {}, {}
    with open(path, newline="", encoding="utf-8") as file:
        columns, *rows = csv.reader(file)
    for row in rows:
        cells |= zip(columns, row, strict=False)
        values = {name: int(text) if text.isdigit() else text for name, text in cells.items()}
        values |= {name: bool(values[name]) for name in _BOOLEAN_COLUMNS}
        for name in _TUPLE_COLUMNS:
            values[name] = () if cells[name] == "none" else tuple(cells[name].split("+"))
        values |= {"sync": GpuSync(cells["sync"]), "target": GpuTarget(values["target"])}
        values["variant"] = build_record(GpuVariant)
        key = build_record(HwParams), Case.from_name(cells["suite"], cells["case"])
        sweeps.setdefault(key, {})[build_record(GpuConfig)] = float(cells["time_us"])
    return [Sweep(hw, case, times_us) for (hw, case), times_us in sweeps.items()]
