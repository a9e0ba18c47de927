"""The ``primkey cache`` commands that show what is stored."""

import dataclasses
import shutil
from enum import StrEnum
from typing import Annotated

import typer

from primkey.primitives.cache import KernelCache, key_trees
from primkey.primitives.cache.disassembly import disassemble_value, get_code_kind
from primkey.primitives.cache.inspection import MISS_CAUSES, EntryInfo
from primkey.primitives.cli import output
from primkey.primitives.cli.output import JsonOption
from primkey.primitives.utils.escaping import escape_unprintable
from primkey.serial import annotate

from .options import CacheOption, MatchOption, TargetOption, open_cache

DIGEST_HELP = "A digest from `list`, or its first few digits."
BYTES_PER_ROW = 16
MAX_SHOWN_BYTES = 40
MIN_LABEL_CHARS = 16
PIPED_LABEL_CHARS = 56  # when the output has no width


class SortOrder(StrEnum):
    """The values of `list --sort`."""

    USED = "used"
    SIZE = "size"
    BUILD = "build"
    LABEL = "label"
    TARGET = "target"
    KEY = "key"


def list_entries(
    match: MatchOption = None,
    target: TargetOption = None,
    kept: Annotated[
        bool, typer.Option("--kept", help="Only pinned entries, such as tuning results.")
    ] = False,
    sort: Annotated[
        SortOrder, typer.Option(help="Latest, largest or slowest first.")
    ] = SortOrder.USED,
    reverse: Annotated[bool, typer.Option("--reverse", help="Reverse the order.")] = False,
    limit: Annotated[int | None, typer.Option(min=0, help="Print only this many.")] = None,
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the entries of the cache and its sources."""
    cache = open_cache(path)
    rows = [row for row in cache.entries(match=match, target=target) if row.keep or not kept]
    rows.sort(key=lambda row: _make_sort_key(row, sort), reverse=reverse)
    shown_rows = rows[:limit]
    if as_json:
        output.print_json([row._asdict() for row in shown_rows])
        return
    if shown_rows:
        _print_rows(shown_rows, cache)
    total = f"{output.format_count(len(rows), 'entry', 'entries')}, "
    total += output.format_size(sum(row.size_bytes for row in rows))
    if len(cache.locations) == 1 and not cache.sources:
        total += f" of {output.format_size(cache.max_bytes)}"
    total += f" in {', '.join(cache.locations)}"
    output.print_line(total if len(shown_rows) == len(rows) else f"{len(shown_rows):,} of {total}")


def show_entry(
    digest: Annotated[str, typer.Argument(help=DIGEST_HELP)],
    show_bytes: Annotated[
        bool, typer.Option("--bytes", help="Add the key's bytes, annotated.")
    ] = False,
    show_assembly: Annotated[
        bool, typer.Option("--asm", help="Add the stored code's assembly.")
    ] = False,
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show one entry: its decoded key and its value."""
    entry = open_cache(path).inspect(digest)
    info, key, tree, payload = entry
    value = entry.describe_value()
    assembly = disassemble_value(value) if show_assembly else None
    value = key_trees.replace_bytes(value, _summarize_bytes)
    annotations = annotate(key) if show_bytes else []
    if as_json:
        fields = info._asdict() | {"payload_bytes": len(payload), "key": key_trees.to_json(tree)}
        fields["value"] = key_trees.to_json(value)
        if show_bytes:
            fields["bytes"] = [
                annotation._asdict() | {"raw": annotation.raw.hex()} for annotation in annotations
            ]
        output.print_json(fields | ({"assembly": assembly} if show_assembly else {}))
        return
    payload_size = output.format_size(len(payload))
    output.print_fields(
        [
            ("digest", info.digest),
            ("label", info.label),
            ("target", info.target or "-"),
            ("size", f"{output.format_size(info.size_bytes)} (payload {payload_size})"),
            ("build", _format_build_time(info)),
            ("last used", _format_last_use(info)),
            ("location", info.location),
            *([] if info.is_value else [("value", value)]),
        ]
    )
    output.print_line()
    output.print_tree(tree)
    if info.is_value:
        output.print_line()
        output.print_tree(value, "value")
    if show_bytes:
        output.print_line()
        rows = (
            (
                str(annotation.offset + start),
                annotation.raw[start : start + BYTES_PER_ROW].hex(" "),
                *(("", "") if start else (annotation.path, annotation.meaning)),
            )
            for annotation in annotations
            for start in range(0, len(annotation.raw), BYTES_PER_ROW)
        )
        output.print_table(("OFFSET", "BYTES", "FIELD", "MEANING"), rows, right={"OFFSET"})
    if assembly is not None:
        output.print_lines(["", *assembly.expandtabs().splitlines()])


def diff_entries(
    left: Annotated[str, typer.Argument(help=DIGEST_HELP)],
    right: Annotated[str, typer.Argument(help=DIGEST_HELP)],
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the fields in which two keys differ. Exits with 1 if there are any."""
    differences = open_cache(path).diff(left, right)
    if as_json:
        output.print_json(output.to_differences_json(differences, "left", "right"))
    elif differences:
        output.print_differences(differences, left, right)
    else:
        output.print_line("the keys are the same")
    raise typer.Exit(output.EXIT_NO if differences else 0)


def show_stats(
    reset: Annotated[bool, typer.Option("--reset", help="Then reset the counters.")] = False,
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the cache's size, its hits, its misses by cause, and the compile time saved."""
    cache = open_cache(path, writable=True)
    stats = cache.stats()
    if as_json:
        totals = {"path": str(cache.path), "hits": stats.hits, "misses": stats.misses}
        output.print_json(totals | dataclasses.asdict(stats))
    else:
        size_limit = output.format_size(stats.max_bytes)
        lookup_count = stats.hits + stats.misses
        hit_rate = f" ({stats.hits / lookup_count:.0%})" if lookup_count else ""
        causes = [
            (cause, miss_count) for cause in MISS_CAUSES if (miss_count := getattr(stats, cause))
        ]
        output.print_fields(
            [
                ("cache", cache.path),
                *(("source", source) for source in cache.sources),
                ("entries", f"{stats.entries:,} of {stats.max_entries:,}"),
                (
                    "size",
                    f"{output.format_size(stats.size_bytes)} of {size_limit}",
                ),
                ("kept", f"{stats.kept_entries:,} more, {output.format_size(stats.kept_bytes)}"),
                ("hits", f"{stats.hits:,}{hit_rate}"),
                ("  disk", f"{stats.disk_hits:,}"),
                ("  source", f"{stats.source_hits:,}"),
                ("misses", f"{stats.misses:,}"),
                *((f"  {cause}", f"{miss_count:,}") for cause, miss_count in causes),
                ("builds", f"{stats.builds:,}, in {output.format_duration(stats.build_s)}"),
                ("failed builds", f"{stats.failed_builds:,}"),
                ("failed writes", f"{stats.failed_writes:,}"),
                ("evictions", f"{stats.evictions:,}"),
                ("compile time saved", output.format_duration(stats.saved_s)),
            ]
        )
    if reset:
        cache.reset_stats()


def verify_entries(path: CacheOption = None, as_json: JsonOption = False) -> None:
    """Check every entry of the cache and its sources. Exits with 1 if there is a fault."""
    cache = open_cache(path)
    checked_count, faults = cache.verify()
    if as_json:
        output.print_json(
            {"checked": checked_count, "faults": [fault._asdict() for fault in faults]}
        )
    else:
        output.print_lines(map(str, faults))
        summary = output.format_count(len(faults), "fault") if faults else "no faults"
        entries = output.format_count(checked_count, "entry", "entries")
        output.print_line(f"checked {entries} in {', '.join(cache.locations)}: {summary}")
    raise typer.Exit(output.EXIT_NO if faults else 0)


def _summarize_bytes(data: bytes) -> object:
    """Return `data` itself if it is short, and otherwise its kind and size."""
    if len(data) <= MAX_SHOWN_BYTES:
        return data
    return f"<{get_code_kind(data) or 'bytes'}, {output.format_size(len(data))}>"


def _make_sort_key(row: EntryInfo, order: SortOrder) -> tuple[float, str]:
    match order:
        case SortOrder.USED:
            return -(row.last_used or 0), row.label
        case SortOrder.SIZE:
            return -row.size_bytes, row.label
        case SortOrder.BUILD:
            return -row.build_ms, row.label
        case SortOrder.LABEL:
            return 0, row.label
        case SortOrder.TARGET:
            return 0, f"{row.target} {row.label}"
        case SortOrder.KEY:
            return 0, row.digest


def _print_rows(rows: list[EntryInfo], cache: KernelCache) -> None:
    digests = {row.digest for row in rows}
    prefix_length = next(
        length
        for length in range(8, 33)
        if len({digest[:length] for digest in digests}) == len(digests)
    )
    headers = ["KEY", "PRIMITIVE", "TARGET", "SIZE", "BUILD", "LAST USED"]
    if len(cache.locations) > 1:
        headers.append("WHERE")
    cells = [
        [
            row.digest[:prefix_length],
            escape_unprintable(f"({row.problem})" if row.problem else row.label),
            row.target or "-",
            output.format_size(row.size_bytes),
            _format_build_time(row),
            _format_last_use(row),
            row.location if row.location in cache.sources else "cache",
        ][: len(headers)]
        for row in rows
    ]
    label_chars = PIPED_LABEL_CHARS
    if terminal_chars := shutil.get_terminal_size((0, 0)).columns:
        widths = [max(map(len, column)) + 2 for column in zip(headers, *cells, strict=True)]
        label_chars = max(terminal_chars - sum(widths) + widths[1], MIN_LABEL_CHARS)
    for row_cells in cells:
        row_cells[1] = key_trees.truncate_text(row_cells[1], label_chars)
    output.print_table(headers, cells, right={"SIZE", "BUILD"})


def _format_build_time(row: EntryInfo) -> str:
    return "kept" if row.keep else output.format_duration(row.build_ms / 1e3)


def _format_last_use(row: EntryInfo) -> str:
    return "-" if row.last_used is None else output.format_age(row.last_used)
