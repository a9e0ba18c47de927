"""The published tables of the scripts that time the host: calls, start-up, keys and the cache.

`outputs` maps the title of each device to its script's JSON output.
"""

from .tables import format_number, format_table

_REPEATED_CALLS = {
    "Function": ("tensors", "function"),
    "With `out=`": ("tensors", "function, out="),
    "On NumPy or CuPy": ("arrays", "function"),
    "Layer": ("tensors", "layer"),
    "Layer, forward and backward": ("tensors", "layer, forward+backward"),
}


def _format_time_and_speedup(time, speedup):
    return f"{format_number(time)} ({format_number(speedup)}×)"


def _select_rows(output, part):
    return [row for row in output["rows"] if row["part"] == part and "failed" not in row]


def format_machines(outputs):
    rows = [
        (
            title,
            f"{machine['gpu']}, on {machine['cpu']}" if "gpu" in machine else machine["cpu"],
            f"{machine['cpus']}, {machine['instruction_set']}",
            f"{machine['last_level_cache_mib']} MiB",
            machine["python"],
            machine["torch"].partition("+")[0],
        )
        for title, output in outputs.items()
        for machine in [output["hardware"]]
    ]
    return format_table(("", "Hardware", "Cores", "Last-level cache", "Python", "PyTorch"), rows)


def format_repeated_calls(outputs):
    rows = []
    for title, output in outputs.items():
        cells = {
            (row["case"], part, row["call"]): _format_time_and_speedup(
                row["call_us"], row["speedup"]
            )
            for part in ("tensors", "arrays")
            for row in _select_rows(output, part)
        }
        rows += [
            (f"{title}: {case}", *(cells[case, *call] for call in _REPEATED_CALLS.values()))
            for case in dict.fromkeys(case for case, _, _ in cells)
        ]
    return format_table(("", *_REPEATED_CALLS), rows)


def format_changing_sizes(outputs):
    rows = []
    for title, output in outputs.items():
        rotations = sorted(_select_rows(output, "rotations"), key=lambda row: row["rotation"])
        longest_rotations = {row["case"]: row for row in rotations}
        for row in _select_rows(output, "new_sizes"):
            norm, direction = row["case"].split()
            if direction == "forward":
                rotation = longest_rotations[row["case"]]
                cells = (
                    _format_time_and_speedup(row["primkey_us"], row["speedup"]),
                    *map(format_number, (row["primkey_mean_us"], row["primkey_max_us"])),
                    _format_time_and_speedup(rotation["primkey_us"], rotation["speedup"]),
                    f"{rotation['shapes']:,}",
                    f"{rotation['rss_growth_mib']:.1f} MiB",
                )
                rows.append((f"{title}: {norm}", *cells))
    heading = "", "New size", "Mean", "Worst", "Rotation", "Shapes", "Memory growth"
    return format_table(heading, rows)


def format_startup(output):
    def format_peer(seconds, name):
        return _format_time_and_speedup(seconds[name] * 1e3, seconds[name] / seconds["primkey"])

    rows = [
        (
            f"{state.title()} cache",
            format_number(output[state]["primkey"] * 1e3),
            *(format_peer(output[state], name) for name in ("numba", "compile")),
        )
        for state in ("warm", "cold")
    ]
    return format_table(("ms", "primkey", "numba, `cache=True`", "`torch.compile`"), rows)


def format_user_kernels(output):
    times, staleness = output["seconds"].values(), output["stale"].values()
    rows = [
        ("Warm start, ms", *(format_number(start_s * 1e3) for start_s, _ in times)),
        ("One call, µs", *(format_number(call_s * 1e6) for _, call_s in times)),
        (
            "Edits that give a stale result",
            *(f"{sum(edits.values())} of {len(edits)}" for edits in staleness),
        ),
    ]
    return format_table(("", *output["seconds"]), rows)


def format_keys(output):
    cells = {}
    for row in output:
        cell = _format_time_and_speedup(row["primkey_us"], row["speedup"])
        cells.setdefault((row["operation"], row["peer"]), []).append(cell)
    workloads = dict.fromkeys(row["workload"] for row in output)
    return format_table(("µs", "Peer", *workloads), [(*key, *row) for key, row in cells.items()])


def format_cache(output):
    fields = {
        "hit_us": "Hit, µs",
        "bundle_hit_us": "Hit in a bundle",
        "insert_us": "Insert, median",
        "insert_cpu_us": "Insert, mean CPU time with eviction",
        "insert_max_ms": "Slowest insert, ms",
        "command_ms": "`primkey cache list`, ms",
    }
    rows = [
        (f"{row['entries']:,}", *(format_number(row[name]) for name in fields))
        for row in output["scale"]
    ]
    stress_text = (
        "With {processes} processes on one cache for {seconds:g} s, {killed:,} were killed, "
        "{stopped:,} stopped and {corrupted:,} files corrupted. Of {calls:,} calls, {wrong} were "
        "wrong and {raised} raised; {hung} processes hung. The slowest call took {slowest_ms:,} ms."
    ).format_map(output["race"])
    return f"{format_table(('Entries', *fields.values()), rows)}\n\n{stress_text}"
