"""The options and arguments that several cache commands share."""

import os
from typing import Annotated

import typer

from primkey.primitives.cache import CacheError, KernelCache

CacheOption = Annotated[
    str | None,
    typer.Option(
        "--cache",
        metavar="PATH",
        help="Use only this cache, not PRIMKEY_CACHE_DIR and its sources.",
    ),
]
MatchOption = Annotated[
    str | None,
    typer.Option("--match", metavar="TEXT", help="Filter by label substring or digest prefix."),
]
TargetOption = Annotated[
    str | None,
    typer.Option("--target", metavar="NAME", help="Only entries for this target, such as 'sm_*'."),
]


def open_cache(path: str | None, *, writable: bool = False) -> KernelCache:
    """Open the cache at `path`, or the configured one. Unless `writable`, it may be a bundle."""
    if path is None:
        return KernelCache()
    if not path:
        raise CacheError("--cache: expected a path, got an empty string")
    if not writable and not os.path.exists(path):
        raise CacheError(f"--cache: {path} does not exist")
    if not os.path.isfile(path):
        return KernelCache(path, sources=())
    if writable:
        raise CacheError(f"{path} is a file, and this command needs a cache directory")
    return KernelCache.from_bundle(path)
