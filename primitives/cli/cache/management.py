"""The ``primkey cache`` commands that remove entries or move them between machines."""

import re
from typing import Annotated

import typer

from primkey.primitives import settings
from primkey.primitives.cache import KernelCache
from primkey.primitives.cache.kernel_cache import DEFAULT_TIMEOUT_S
from primkey.primitives.cache.maintenance import RemovalResult
from primkey.primitives.cache.remote import redact_urls
from primkey.primitives.cli import output
from primkey.primitives.cli.output import JsonOption

from .options import CacheOption, MatchOption, TargetOption, open_cache

TimeoutOption = Annotated[
    float, typer.Option(metavar="SECONDS", help="Timeout of a transfer to or from a URL.")
]
_PINNED_NOUNS = "pinned entry", "pinned entries"
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def prune_entries(
    max_bytes: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Target size, such as 200MiB, instead of the limit."),
    ] = None,
    unused_for: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Also remove entries unused for AGE, such as 30d or 12h."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, but remove nothing.")] = False,
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove damaged entries and the least recently used. Tuning results stay."""
    cache = open_cache(path, writable=True)
    removed = cache.prune(
        max_bytes=None if max_bytes is None else settings.parse_size(max_bytes),
        unused_for_s=None if unused_for is None else _parse_age(unused_for),
        dry_run=dry_run,
    )
    _report_removal(cache, removed, "would remove" if dry_run else "removed", as_json)


def remove_entries(
    digests: Annotated[
        list[str],
        typer.Argument(metavar="DIGEST...", help="Digests from `list`, or their first digits."),
    ],
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove single entries, even pinned ones."""
    cache = open_cache(path, writable=True)
    _report_removal(cache, cache.remove(*digests), "removed", as_json)


def clear_entries(
    everything: Annotated[
        bool, typer.Option("--all", help="Remove pinned entries and statistics too.")
    ] = False,
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove every kernel. Tuning results stay, and so do files that are not primkey's."""
    cache = open_cache(path, writable=True)
    _report_removal(cache, cache.clear(everything=everything), "removed", as_json)


def export_bundle(
    destination: Annotated[
        str, typer.Argument(metavar="DEST", help="A file, or a URL such as s3://bucket/name.")
    ],
    match: MatchOption = None,
    target: TargetOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the cache and its sources as one relocatable bundle."""
    result = open_cache(path).export_bundle(
        destination, match=match, target=target, timeout_s=timeout
    )
    for fault in result.skipped:
        output.print_warning(f"{fault}; left out")
    if as_json:
        skipped = [fault._asdict() for fault in result.skipped]
        output.print_json(
            result._asdict() | {"skipped": skipped, "bundle": redact_urls(destination)}
        )
    else:
        entries = output.format_count(result.entries, "entry", "entries")
        size = output.format_size(result.size_bytes)
        output.print_line(f"exported {entries}, {size}, to {redact_urls(destination)}")
        output.print_line(f"sha256 {result.sha256}")


def import_bundle(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A bundle: a file, or a URL such as s3://b/name.")
    ],
    sha256: Annotated[
        str | None,
        typer.Option(metavar="HEX", help="Refuse any other bundle. Plain http:// needs it."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Let its pinned entries replace this cache's.")
    ] = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a bundle into the cache. Whoever wrote the bundle can run code here."""
    cache = open_cache(path, writable=True)
    result = cache.import_bundle(source, sha256=sha256, replace=replace, timeout_s=timeout)
    if as_json:
        output.print_json(result._asdict() | {"path": str(cache.path)})
        return
    entries = output.format_count(result.added, "entry", "entries")
    present = f"; {result.present:,} already there" if result.present else ""
    output.print_line(
        f"imported {entries}, {output.format_size(result.size_bytes)}, into {cache.path}{present}"
    )
    if result.conflicts:
        conflicts = output.format_count(len(result.conflicts), *_PINNED_NOUNS)
        output.print_line(
            f"skipped {conflicts} that the cache holds with another value; --replace overwrites"
        )


def _parse_age(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw])", text.strip())
    if not match:
        raise ValueError(f"expected an age such as 90m, 12h, 30d or 2w, got {text!r}")
    return float(match[1]) * SECONDS_PER_UNIT[match[2]]


def _report_removal(cache: KernelCache, removed: RemovalResult, verb: str, as_json: bool) -> None:
    if as_json:
        output.print_json(removed._asdict() | {"path": str(cache.path)})
        return
    entries = output.format_count(removed.entries, "entry", "entries")
    pinned = output.format_count(removed.spared, *_PINNED_NOUNS)
    spared = f"; spared {pinned}" if removed.spared else ""
    output.print_line(
        f"{verb} {entries}, {output.format_size(removed.size_bytes)}, from {cache.path}{spared}"
    )
