"""The package's source files as they were when it was first imported.

Host code that is imported later, kernel keys and the compiler all read this one copy. They
therefore agree with each other even if the files are edited or upgraded under a running process.
"""

import os
import sys
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from types import ModuleType

from . import import_recovery

PACKAGE = __name__.rsplit(".", 2)[0]
_SECOND_NS = 10**9


class SourceFile:
    """The contents of one module's file, and the file's status when it was read."""

    def __init__(self, entry: os.DirEntry[str], directory_descriptor: int | None) -> None:
        self.path = entry.path
        self.is_package = entry.name == "__init__.py"
        name = entry.path if directory_descriptor is None else entry.name
        descriptor = os.open(name, os.O_RDONLY, dir_fd=directory_descriptor)
        try:
            self.status = os.fstat(descriptor)
            self.text = os.read(descriptor, self.status.st_size + 1)
            if len(self.text) != self.status.st_size:  # a short read, or a concurrent write
                while chunk := os.read(descriptor, 4096):
                    self.text += chunk
        finally:
            os.close(descriptor)

    def is_unchanged(self) -> bool:
        """Return whether `path` still names the file that was read, with no write since."""
        try:
            status = os.stat(self.path)
        except OSError:
            return False
        return (status.st_ino, status.st_ctime_ns) == (self.status.st_ino, self.status.st_ctime_ns)

    def is_older_than_bytecode(self, bytecode: os.stat_result) -> bool:
        """Return whether the last write to this file came before its bytecode was written.

        Python compares only sizes and whole seconds of mtime, which an edit can preserve. It
        cannot preserve ctime.
        """
        delay_ns = self.status.st_ctime_ns - bytecode.st_ctime_ns
        # Unpacking a container image sets the ctime of both files, in either order.
        is_unpacked = bytecode.st_ctime_ns - bytecode.st_mtime_ns > _SECOND_NS > delay_ns
        return self.status.st_mtime_ns <= bytecode.st_mtime_ns and (delay_ns <= 0 or is_unpacked)


def read_package(package: str, directory: str) -> dict[str, SourceFile]:
    """Read the modules of `package` and of its subpackages at any depth, by module name."""
    sources: dict[str, SourceFile] = {}
    # Resolving each file's whole path takes a third of the time. Windows cannot avoid that.
    descriptor = os.open(directory, os.O_RDONLY) if os.open in os.supports_dir_fd else None
    try:
        for entry in list(os.scandir(directory)):
            stem = entry.name.removesuffix(".py")
            if not stem.isidentifier() or stem == "__pycache__":
                continue
            name = package if stem == "__init__" else f"{package}.{stem}"
            if entry.is_dir():
                sources |= read_package(name, entry.path)
            elif stem != entry.name:
                sources.setdefault(name, SourceFile(entry, descriptor))
    finally:
        if descriptor is not None:
            os.close(descriptor)
    return sources


class _SnapshotLoader(SourceFileLoader):
    """Loads a module from `SOURCES`, or from cached bytecode that was compiled from that text."""

    def path_stats(self, path: str) -> dict[str, float]:
        status = SOURCES[self.name].status
        return {"mtime": status.st_mtime, "size": status.st_size}

    def get_data(self, path: str) -> bytes:
        source = SOURCES[self.name]
        if path == source.path:
            return source.text
        data = super().get_data(path)
        if path.endswith(".pyc") and not (
            source.is_older_than_bytecode(os.stat(path)) and source.is_unchanged()
        ):
            raise OSError(f"{path} may be stale")  # the base class then compiles the text
        return data

    def set_data(self, path: str, data: bytes, *, _mode: int = 0o666) -> None:  # type: ignore[override]
        if SOURCES[self.name].is_unchanged():
            super().set_data(path, data, _mode=_mode)

    def exec_module(self, module: ModuleType) -> None:
        module_count = len(sys.modules)
        try:
            super().exec_module(module)
        except BaseException:
            import_recovery.discard_orphan_submodules(list(sys.modules)[module_count:])
            raise


class _SnapshotFinder(FileFinder):
    """Replaces Python's finder for one directory of this package, and for no other."""

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        if (source := SOURCES.get(fullname)) is None:
            return None
        spec = ModuleSpec(fullname, _SnapshotLoader(fullname, source.path), origin=source.path)
        spec.has_location = True
        if source.is_package:
            spec.submodule_search_locations = [os.path.dirname(source.path)]
        return spec


def find_foreign_modules() -> list[str]:
    """Return the paths of changed files whose modules another importer loaded from disk.

    That takes a finder ahead of Python's own, or a program that clears `sys.path_importer_cache`.
    """
    return [
        source.path
        for name, source in SOURCES.items()
        if name not in _BOOTSTRAP_MODULES
        and (spec := getattr(sys.modules.get(name), "__spec__", None))
        and not isinstance(spec.loader, _SnapshotLoader)
        and not source.is_unchanged()
    ]


def _get_working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # it was deleted
        return os.sep


_ROOT = os.path.dirname(os.path.dirname(__file__))
# Keys and the cache also work from a zip archive. Kernels need the source files.
SOURCES = read_package(PACKAGE, _ROOT) if os.path.isdir(_ROOT) else {}
WORKING_DIRECTORY = _get_working_directory()
IMPORT_PATH = [
    os.path.normpath(os.path.join(WORKING_DIRECTORY, entry))
    for entry in sys.path
    if isinstance(entry, str)
]
_BOOTSTRAP_MODULES = SOURCES.keys() & sys.modules.keys()
sys.path_importer_cache.update(
    (directory, _SnapshotFinder(directory))
    for directory in (
        os.path.dirname(source.path) for source in SOURCES.values() if source.is_package
    )
)
