"""Tells installed libraries, which count as their versions, from code that is read in full.

A file belongs to a library if it is in the standard library, or if a distribution's metadata lists
it. The sources of an editable install are not listed, so they are read like the project's own.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from typing import Any, NamedTuple

import xxhash

from primkey.primitives.jit import toolchain

_SITE_DIRECTORIES = ("site-packages", "dist-packages")
_STDLIB_DIRECTORY = os.path.dirname(os.__file__) + os.sep


class Library(NamedTuple):
    """A distribution's normalized name and its version."""

    name: str
    version: str


PYTHON = Library("python", f"{sys.implementation.name} {sys.version.split()[0]}{sys.abiflags}")

# By path: a loaded module's globals, and its library. A module that is imported again has new ones.
_loaded_libraries: dict[str, tuple[Mapping[str, Any], Library | None]] = {}
decorator_users: set[str] = set()
"""The names of the libraries that use `cached` or `njit` themselves."""


def register_decorator_user(namespace: Mapping[str, Any]) -> None:
    """Read in full the library, if any, of the module of `namespace`, which applies a decorator.

    Its functions are the ones being cached, and its globals may be settings.
    """
    if (library := find_library(namespace)) and library.name not in ("python", "primkey"):
        decorator_users.add(library.name)


def find_library(namespace: Mapping[str, Any]) -> Library | None:
    """Return the library of the module whose globals are `namespace`, if it has one."""
    name, path = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(name, str):
        return None
    if isinstance(path, str):
        return _find_module_library(name, path, namespace)
    if name in sys.builtin_module_names or name in sys.stdlib_module_names:
        return PYTHON
    # An extension module creates its submodules without files.
    parent = sys.modules.get(name.rpartition(".")[0])
    return find_library(vars(parent)) if parent and "__path__" not in namespace else None


def find_named_library(module_name: object) -> Library | None:
    """Return the library of the loaded module `module_name`, if it has one."""
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    return find_library(getattr(module, "__dict__", {}))


def find_spec_library(spec: ModuleSpec) -> Library | None:
    """Return the library of the module of `spec`, which need not be loaded, if it has one."""
    if spec.name in sys.modules:
        return find_named_library(spec.name)
    if spec.origin in ("built-in", "frozen"):
        return PYTHON
    return _find_module_library(spec.name, spec.origin, None) if spec.origin else None


def hash_extension_file(namespace: Mapping[str, Any]) -> str | None:
    """Return the digest of the file of the module of `namespace`, if it is a C extension."""
    path = namespace.get("__file__")
    if isinstance(path, str) and path.endswith(tuple(EXTENSION_SUFFIXES)):
        return _hash_loaded_file(path)
    return None


@cache
def _hash_loaded_file(path: str) -> str:
    """Return the digest of the extension module at `path`, which a process loads only once."""
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps", "rb") as maps:
            if os.fsencode(f"{os.path.realpath(path)} (deleted)") in maps.read():
                raise OSError(f"{path} was replaced after it was imported")
    with open(path, "rb") as file:
        return xxhash.xxh3_128_hexdigest(file.read())


@cache
def get_primkey_library() -> Library:
    """Return primkey, whose version is a digest of its sources: it is often an editable install."""
    return Library("primkey", toolchain.hash_packages())


def _find_module_library(
    name: str, path: str, namespace: Mapping[str, Any] | None
) -> Library | None:
    """Return the library of the module `name` at `path`. Unless loaded, it has no `namespace`."""
    package_name = name.partition(".")[0]
    if package_name == "primkey":
        return get_primkey_library()
    known_namespace, library = _loaded_libraries.get(path, (None, None))
    if namespace is None or namespace is not known_namespace:
        library = _identify_library(name, path)
        if namespace is not None:
            _loaded_libraries[path] = namespace, library
    if library is None or library is PYTHON:
        return library
    if library.name in decorator_users and path.endswith(".py"):
        return None
    # The metadata describes the files on disk, which may have been upgraded since the import.
    loaded_version = getattr(sys.modules.get(package_name), "__dict__", {}).get("__version__")
    if isinstance(loaded_version, str) and loaded_version != library.version.partition(" ")[0]:
        return Library(library.name, f"{library.version}, loaded {loaded_version}")
    return library


def _identify_library(module_name: str, path: str) -> Library | None:
    parts = os.path.abspath(path).split(os.sep)
    site_depths = [depth for depth, part in enumerate(parts, 1) if part in _SITE_DIRECTORIES]
    if not site_depths and (path.startswith(_STDLIB_DIRECTORY) or "lib-dynload" in parts):
        return PYTHON
    module_depth = module_name.count(".") + 1 + parts[-1].startswith("__init__.")
    root_depth = site_depths[-1] if site_depths else max(len(parts) - module_depth, 1)
    root, relative_path = os.sep.join(parts[:root_depth]) or os.sep, "/".join(parts[root_depth:])
    try:
        entries = [name for name in os.listdir(root) if name.endswith((".dist-info", ".egg-info"))]
    except OSError:
        return None
    metadata_path, library = _find_distribution(root, relative_path, tuple(entries))
    return library and _add_content_digest(library, metadata_path)


@lru_cache(maxsize=1024)
def _find_distribution(
    root: str, relative_path: str, entries: tuple[str, ...]
) -> tuple[str, Library | None]:
    """Return the path and library of the metadata among `entries` that lists `relative_path`."""
    package_name = relative_path.partition("/")[0].partition(".")[0].lower()
    for entry in sorted(entries, key=lambda entry: (package_name not in entry.lower(), entry)):
        name, _, version = entry.rpartition(".")[0].partition("-")
        library = Library(name.lower(), version.partition("-")[0])
        metadata_path = os.path.join(root, entry)
        if (record := _read_record(metadata_path)) is None:
            # System packages omit the list of files. A project's own .egg-info has none either.
            is_installed = root.endswith(_SITE_DIRECTORIES) or entry.endswith(".dist-info")
            if is_installed and version and library.name == package_name:
                return metadata_path, library
        elif os.fsencode(f"\n{relative_path},") in record:
            return metadata_path, library
    return "", None


def _read_record(metadata_path: str) -> bytes | None:
    """Return the list of a distribution's files and their hashes, with a leading line break."""
    try:
        with open(os.path.join(metadata_path, "RECORD"), "rb") as file:
            return b"\n" + file.read()
    except OSError:
        return None


def _add_content_digest(library: Library, metadata_path: str) -> Library:
    """Add a digest to the version of an install from a directory or a repository."""
    if not os.path.exists(os.path.join(metadata_path, "direct_url.json")):
        return library
    rows = sorted(
        row
        for row in (_read_record(metadata_path) or b"").splitlines()
        if not row.startswith(b"..") and b".dist-info/" not in row and b".pyc," not in row
    )
    return Library(library.name, f"{library.version} {xxhash.xxh3_64_hexdigest(b''.join(rows))}")
