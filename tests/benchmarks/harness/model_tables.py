"""The published tables of `models.py` and `fusions.py`."""

from .tables import format_number, format_table

FUSION_TITLES = {
    "weight_offset": "`weight_offset`, width 3840",
    "residual_cast": "residual and Llama's rounding, 4096",
    "gate_after": "gate after the norm, 32×128",
    "gate_before": "gate before the norm, 4096",
    "rope": "RoPE on a QKV slice, 32×128",
    "rope_interleaved": "interleaved RoPE, 24×128",
    "adaln": "adaLN and gated residual, 3072",
    "adaln_per_token": "the same, per token",
    "embedding_nhwc": "embedding, group norm and SiLU, channels-last",
    "embedding_nchw": "the same, channels-first",
    "axes_rms_silu": "`axes`: RMS norm and SiLU, 384 channels",
    "axes_layer": "`axes`: layer norm, 192 channels",
    "fp8_per_block": 'residual and `"per_block"` FP8, 7168',
    "fp8_mx_ceil": 'residual and `"mx_ceil"` FP8, 4096',
}


def _format_speedup(row):
    if row is None or "failed" in row:
        return "" if row is None else "not timed"
    times = (format_number(row[f"{variant}_ms"]) for variant in ("unpatched", "patched"))
    return f"{' → '.join(times)} ({row['speedup']:.2f}×)"


def _format_peak_memory(row):
    if row is None or "failed" in row:
        return ""
    return f"{row['unpatched_peak_mib']:,} → {row['patched_peak_mib']:,}"


def format_models(rows):
    """Return a table of each model, eager and compiled, with Liger's patch if any has it."""
    rows_by_mode = {
        mode: {row["model"]: row for row in rows if row["mode"] == mode}
        for mode in ("eager", "compiled")
    }
    has_liger, table_rows = any("liger_ms" in row for row in rows), []
    for model, eager in rows_by_mode["eager"].items():
        cells = [eager.get("about", model)]
        for row in (eager, rows_by_mode["compiled"].get(model)):
            cells += [_format_speedup(row), _format_peak_memory(row)]
        liger_cell = ""
        if "liger_ms" in eager:
            liger_cell = f"{format_number(eager['liger_ms'])}; {eager['liger_peak_mib']:,}"
        table_rows.append(cells + [liger_cell] * has_liger)
    heading = "Model", "Eager, ms", "MiB", "Compiled, ms", "MiB"
    return format_table((*heading, *["Liger, eager: ms; MiB"] * has_liger), table_rows)


def _format_fusion_cell(times_us):
    if "primkey" not in times_us:
        return ""
    peer_times = {name: us for name, us in times_us.items() if name not in ("primkey", "floor")}
    peer = min(peer_times, key=peer_times.__getitem__)
    times = f"{format_number(times_us['primkey'])} ({format_number(times_us['floor'])})"
    return f"{times}; {peer_times[peer] / times_us['primkey']:.2f}× {peer}"


def format_fusions(rows):
    """Return a table with a column for each direction and token count."""
    times_us = {(row["fusion"], row["direction"], row["tokens"]): row["us"] for row in rows}
    token_counts = sorted({row["tokens"] for row in rows})
    columns = [(name, count) for name in ("forward", "backward") for count in token_counts]
    return format_table(
        ("Fusion", *(f"{direction.title()}, {count:,} tokens" for direction, count in columns)),
        [
            (title, *(_format_fusion_cell(times_us.get((name, *each), {})) for each in columns))
            for name, title in FUSION_TITLES.items()
        ],
    )
