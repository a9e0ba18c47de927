"""File operations that are safe under crashes, concurrent processes and other users."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, BufferedWriter

TEMPORARY_SUFFIX = ".pktemp"
# Never writable by others, whatever the umask. The top directory's mode controls reading.
FILE_MODE = 0o644
DIRECTORY_MODE = 0o755


def open_regular_file(path: str) -> tuple[BufferedReader, os.stat_result]:
    """Open `path` for reading. Raise `OSError`, without blocking, if it is a pipe or device."""
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    try:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
    except OSError:
        file.close()
        raise
    return file, status


@contextmanager
def open_descriptor(path: str, flags: int) -> Iterator[int]:
    """Open the state file `path` with `flags`, without following a symbolic link."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, FILE_MODE)
    try:
        yield fd
    finally:
        os.close(fd)


def make_temporary_path(path: str) -> str:
    """Return a random temporary path in the directory of `path`."""
    return os.path.join(os.path.dirname(path), os.urandom(16).hex() + TEMPORARY_SUFFIX)


@contextmanager
def write_atomically(path: str, *, durable: bool = False) -> Iterator[BufferedWriter]:
    """Yield a temporary file that is renamed to `path` on success. `durable` adds an fsync."""
    temporary_path = make_temporary_path(path)
    try:
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, FILE_MODE)
        ) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except BaseException:
        try_remove_file(temporary_path)
        raise


def try_remove_file(path: str) -> bool:
    """Unlink `path`, ignoring errors. Return whether it was removed."""
    with suppress(OSError):
        os.unlink(path)
        return True
    return False
