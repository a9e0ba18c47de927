"""What besides the request decides machine code: kernel sources and compiler versions.

Both are found without importing a compiler, which a warm process must not pay for. A `device` is
"cpu" or "gpu".
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache

import xxhash

from primkey.primitives.cache import BuildError

from . import snapshot, versions
from .snapshot import PACKAGE, SOURCES

COMPILER_MODULES = {"cpu": f"{PACKAGE}.cpu.compiler", "gpu": f"{PACKAGE}.gpu.compiler"}
# The worker may import these, but they cannot change machine code. Their imports are not followed.
UNHASHED_MODULES = (f"{PACKAGE}.errors", versions.__name__)

# Parsing would take longer than a warm start. The worker refuses any import that this misses.
_IMPORT = re.compile(rb"from (?:(\.+)|primkey\.primitives\b\.?)([\w.]*) import (\([^)]*\)|.*)")


@cache
def list_kernel_modules(device: str) -> tuple[str, ...]:
    """Return the modules that the compiler of `device` imports, directly or indirectly."""
    if COMPILER_MODULES[device] not in SOURCES:
        raise BuildError(f"kernels need the source files of {PACKAGE}, installed in a directory")
    visited, pending = {PACKAGE, *UNHASHED_MODULES}, [COMPILER_MODULES[device]]
    while pending:
        if (name := pending.pop()) in SOURCES and name not in visited:
            visited.add(name)
            pending += name.rpartition(".")[0], *_scan_imports(name)
    return tuple(sorted(visited - {PACKAGE, *UNHASHED_MODULES}))


def _scan_imports(module: str) -> Iterator[str]:
    """Yield every dotted name that `module` imports from `PACKAGE`. Not all are modules."""
    source = SOURCES[module]
    for dots, path, names in _IMPORT.findall(source.text):
        base = module.rsplit(".", len(dots) - source.is_package)[0] if dots else PACKAGE
        yield (origin := f"{base}.{path.decode()}" if path else base)
        if origin in SOURCES and SOURCES[origin].is_package:
            yield from (f"{origin}.{name.decode()}" for name in re.findall(rb"\w+", names))


def _hash_modules(names: Iterable[str]) -> str:
    hasher = xxhash.xxh3_128()
    for name in names:
        hasher.update(name.encode() + xxhash.xxh3_128_digest(SOURCES[name].text))
    return hasher.hexdigest()


def hash_packages(*names: str) -> str:
    """Return a digest of the modules or packages `names`, as they were when primkey was imported.

    A name is relative to `PACKAGE`. Without any, the digest covers all of that package.
    """
    prefixes = tuple(f"{PACKAGE}.{name}." for name in names) or ""
    return _hash_modules(name for name in sorted(SOURCES) if f"{name}.".startswith(prefixes))


@cache
def _hash_sources(device: str) -> str:
    return _hash_modules(list_kernel_modules(device))


def get_source_digest(device: str) -> str:
    """Return the `sources` field of a kernel key: a digest of `list_kernel_modules(device)`."""
    _check_host_modules(len(sys.modules))
    return _hash_sources(device)


@cache
def _check_host_modules(module_count: int) -> None:
    """`module_count` makes the check run again after any import."""
    if paths := snapshot.find_foreign_modules():
        raise BuildError(f"{paths[0]} changed after primkey was imported; restart the process")


@cache
def get_library_path() -> tuple[str, ...]:
    """Return the directories in which the worker looks for the compiler libraries.

    The user's own modules, in the working directory or beside the script, must not shadow those
    libraries. Such a directory counts only if packages are installed in it.
    """
    current = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    entries = [*snapshot.IMPORT_PATH, *map(os.path.normpath, current)]
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    user_directories = {snapshot.WORKING_DIRECTORY, os.path.dirname(script)}
    if os.path.isabs(script):
        user_directories.add(os.path.dirname(os.path.realpath(script)))
    return tuple(
        entry
        for entry in dict.fromkeys(entries)
        if entry not in user_directories or _has_installed_wheels(entry)
    )


def _has_installed_wheels(directory: str) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(directory))
    except OSError:
        return False


@cache
def get_versions(device: str) -> dict[str, str]:
    """Return the `toolchain` field of a kernel key: the versions of the compiler libraries."""
    return versions.select_versions(device, versions.list_distributions(get_library_path()))
