"""Prints and formats command output: lines, tables, keys, quantities and JSON.

Labels, paths and key fields come from users and files, so every function here escapes control
characters and interprets no markup.
"""

import json
import sys
import textwrap
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Annotated

import typer

from primkey.primitives.cache import key_trees
from primkey.primitives.utils.escaping import escape_unprintable
from primkey.serial import Difference, RawRecord, describe, serialize

EXIT_NO = 1
EXIT_ERROR = 2

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_MAX_LINE_CHARS = 100
_AGE_UNITS = (("day", 86400), ("hour", 3600), ("min", 60))


def print_line(text: str = "", *, bold: bool = False) -> None:
    """Print one line."""
    typer.secho(escape_unprintable(text), bold=bold or None)


def print_lines(texts: Iterable[str]) -> None:
    """Print each of `texts` on its own line, with one write."""
    if block := "\n".join(map(escape_unprintable, texts)):
        typer.echo(block)


def print_warning(message: str) -> None:
    """Print a warning on standard error."""
    _print_diagnostic("warning", message, "yellow")


def print_error(error: str | Exception) -> None:
    """Print an error on standard error."""
    if isinstance(error, OSError) and error.filename:
        error = f"{error.filename}: {error.strerror}"
    _print_diagnostic("error", str(error), "red")


def print_json(data: object) -> None:
    """Print strict JSON: indented on a terminal, and on one line for a program."""
    typer.echo(json.dumps(data, indent=2 if sys.stdout.isatty() else None, allow_nan=False))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], right: Container[str] = ()
) -> None:
    """Print aligned columns, those named in `right` aligned right. No cell is cut or wrapped."""
    # Not rich.table, which takes a minute over a full cache.
    cells = [headers, *([escape_unprintable(cell) for cell in row] for row in rows)]
    widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    row_format = "  ".join(
        f"{{:{'>' if header in right else '<'}{width}}}"
        for header, width in zip(headers, widths, strict=True)
    )
    header_line, *body = (row_format.format(*row).rstrip() for row in cells)
    print_line(header_line, bold=True)
    print_lines(body)


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Iterate over `items`, with a progress bar if standard error is a terminal."""
    if not total or not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True), transient=True)


def print_fields(pairs: Iterable[tuple[str, object]]) -> None:
    """Print names and values in two columns."""
    rows = list(pairs)
    width = max(len(name) for name, _ in rows)
    print_lines(f"{name:<{width}}  {value}" for name, value in rows)


def print_key(key: object) -> None:
    """Print a key as an indented tree."""
    print_tree(describe(serialize(key)))


def print_tree(tree: object, name: str = "") -> None:
    """Print `tree`, a value as `primkey.serial.describe` decodes it, indented under `name`."""
    print_lines(_format_tree_lines("", tree, name))


def to_key_json(key: object) -> object:
    """Convert `key` to data for `print_json`."""
    return key_trees.to_json(describe(serialize(key)))


def print_differences(differences: Iterable[Difference], left: str, right: str) -> None:
    """Print `differences` in two columns with the headings `left` and `right`."""
    rows = [
        (path or "(key)", *key_trees.format_difference(left_value, right_value))
        for path, left_value, right_value in differences
    ]
    if sum(max(map(len, column)) for column in zip(*rows, strict=True)) <= _MAX_LINE_CHARS:
        print_table(("FIELD", left, right), rows)
        return
    width = max(len(left), len(right))
    for path, *values in rows:
        print_line(path, bold=True)
        for heading, value in zip((left, right), values, strict=True):
            print_lines(_wrap_text(f"  {heading:<{width}}  ", value))


def to_differences_json(differences: Iterable[Difference], left: str, right: str) -> list[object]:
    """Convert `differences` to data for `print_json`, with the field names `left` and `right`."""
    return [
        {"path": path, left: key_trees.to_json(left_value), right: key_trees.to_json(right_value)}
        for path, left_value, right_value in differences
    ]


def format_size(size_bytes: float) -> str:
    """Format `size_bytes` as ``840 B``, ``6.2 KiB`` or ``18 MiB``."""
    units = iter(("KiB", "MiB", "GiB", "TiB"))
    unit = "B"
    while size_bytes >= 1024 and unit != "TiB":
        size_bytes /= 1024
        unit = next(units)
    return f"{round(size_bytes, 1 if size_bytes < 10 else None):g} {unit}"


def format_duration(seconds: float) -> str:
    """Format `seconds` as ``840 ms``, ``12.5 s`` or ``3.2 h``."""
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_age(timestamp: float) -> str:
    """Format the time since `timestamp` as ``2 min ago`` or ``3 days ago``."""
    age_s = time.time() - timestamp
    for unit, unit_s in _AGE_UNITS:
        if age_s >= unit_s:
            return (
                format_count(int(age_s // unit_s), unit, "min" if unit == "min" else None) + " ago"
            )
    return "just now"


def format_count(number: int, singular: str, plural: str | None = None) -> str:
    """Format `number` with its noun, as ``1 entry`` or ``1,200 entries``."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def _print_diagnostic(severity: str, message: str, color: str) -> None:
    text = "\n".join(map(escape_unprintable, message.split("\n")))
    typer.echo(f"{typer.style(severity, fg=color, bold=True)}: {text}", err=True)


def _wrap_text(prefix: str, text: str) -> list[str]:
    """Wrap `text` after `prefix`, with a hanging indent."""
    return textwrap.wrap(
        text,
        _MAX_LINE_CHARS,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _format_tree_lines(indent: str, tree: object, name: str) -> Iterator[str]:
    prefix = f"{indent}{name}: " if name else indent
    children = key_trees.list_children(tree)
    inline_text = key_trees.format_inline(tree, sys.maxsize)
    has_branches = not isinstance(tree, tuple) or any(
        key_trees.list_children(child) for _, child in children
    )
    if not (children and has_branches) or (name and len(prefix + inline_text) <= _MAX_LINE_CHARS):
        yield from _wrap_text(prefix, inline_text)
        return
    if heading := (prefix + (tree.name if isinstance(tree, RawRecord) else "")).rstrip():
        yield heading
    for child_name, child in children:
        yield from _format_tree_lines(indent + "  ", child, child_name)
