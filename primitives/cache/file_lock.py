"""An exclusive, non-blocking `flock` on a lock file that exists only while it is held."""

import fcntl
import os
from contextlib import suppress
from io import FileIO

from .files import FILE_MODE, try_remove_file


class FileLock:
    """A lock across processes, which the operating system releases when its holder dies."""

    def __init__(self, path: str) -> None:
        self.is_locked = False
        self._path = path
        self._file: FileIO | None = None

    def try_acquire(self) -> None:
        """Set `is_locked` if the lock is free. Raise `OSError` if the file system has no locks."""
        _open_locks.add(self)
        # Each attempt reopens the path, because the previous holder unlinks its file.
        self._file = FileIO(self._path, "w", opener=_open_without_following)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.is_locked = os.fstat(self._file.fileno()).st_nlink > 0
        except (BlockingIOError, PermissionError):  # SMB reports contention as EACCES
            pass
        except OSError:
            try_remove_file(self._path)
            raise
        if not self.is_locked:
            self.close_file()

    def release_lock(self) -> None:
        """Unlink the lock file if the lock is held, and close it."""
        try:
            if self.is_locked:
                # Unlinking can admit two processes at once. They then build twice, which is
                # harmless, whereas a lock file left for each key would double the inode count.
                try_remove_file(self._path)
        finally:
            self.close_file()

    def close_file(self) -> None:
        """Close this process's descriptor. The lock is released when its last descriptor closes."""
        self.is_locked = False
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
        _open_locks.discard(self)


def _open_without_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, FILE_MODE)


def _close_inherited_locks() -> None:
    """Close the descriptors that a forked child inherited: they would outlive a killed parent."""
    for lock in list(_open_locks):
        lock.close_file()


_open_locks: set[FileLock] = set()
os.register_at_fork(after_in_child=_close_inherited_locks)
