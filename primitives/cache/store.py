"""A cache layer that is a directory with one file per entry."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from . import entry as entry_format
from .entry import MAX_ENTRY_BYTES, MAX_HEADER_BYTES, Entry, Header
from .errors import DamagedEntryError, UntrustedError
from .files import (
    DIRECTORY_MODE,
    TEMPORARY_SUFFIX,
    open_regular_file,
    try_remove_file,
    write_atomically,
)
from .permissions import find_exposure, format_remedy

EVICTABLE_SUFFIX = ".pkentry"
PINNED_SUFFIX = ".pkkept"
LOCK_SUFFIX = ".pklock"
HEARTBEAT_SUFFIX = ".pkpulse"
STALE_FILE_AGE_S = 3600


class EntryStat(NamedTuple):
    """What a layer knows of an entry without reading it. Bundles record no last use."""

    digest: str
    keep: bool
    size_bytes: int
    last_used_ns: int | None = None


class Store:
    """Reads, writes and removes entry files.

    A `private` store returns only entries that no user but this one or root could have written. A
    directory that the user has named as a source is trusted without that check.
    """

    def __init__(self, path: str, *, private: bool) -> None:
        self.path = path
        self.private = private
        self.state_path = os.path.join(path, "state")
        self._entries_path = os.path.join(path, "entries")

    def get_entry_path(self, digest: str, keep: bool) -> str:
        """Return the path of the entry `digest`: the pinned file if `keep` is set."""
        return f"{self._entries_path}{os.sep}{digest}{PINNED_SUFFIX if keep else EVICTABLE_SUFFIX}"

    def check_access(self) -> None:
        """Raise `OSError` if the directory is inaccessible, `UntrustedError` if not private."""
        status = os.stat(self.path)
        if self.private:
            self._check_private(self.path, status)

    def create_directories(self) -> None:
        """Create the directory and its subdirectories. Raises like `check_access`."""
        os.makedirs(self.path, 0o700, exist_ok=True)
        self.check_access()
        for directory in (self._entries_path, self.state_path):
            with suppress(FileExistsError):
                os.mkdir(directory, DIRECTORY_MODE)

    def find_entry(self, digest: str) -> Entry | None:
        """Return the checksum-verified entry stored under `digest`, or None."""
        self.check_access()
        corruption_error = None
        for keep in (True, False):
            try:
                return self._read_entry_file(self.get_entry_path(digest, keep), self.private)
            except FileNotFoundError:
                continue
            except DamagedEntryError as error:
                corruption_error = error
        if corruption_error:
            raise corruption_error
        return None

    def read_entry(self, entry_stat: EntryStat) -> Entry:
        """Return the checksum-verified entry for inspection, without the ownership check."""
        return self._read_entry_file(
            self.get_entry_path(entry_stat.digest, entry_stat.keep), private=False
        )

    def read_header(self, entry_stat: EntryStat) -> Header:
        """Return the header of the entry that `entry_stat` describes, without verifying it."""
        file, status = open_regular_file(self.get_entry_path(entry_stat.digest, entry_stat.keep))
        with file:
            return entry_format.decode_header(
                file.raw.read(MAX_HEADER_BYTES) or b"", status.st_size
            )

    def write_entry(self, digest: str, data: bytes, keep: bool) -> None:
        """Write the encoded entry `data`. Call `create_directories` first.

        A pinned entry (`keep`) shadows an evictable one with the same `digest`.
        """
        with write_atomically(self.get_entry_path(digest, keep), durable=keep) as file:
            file.write(data)
        self.touch_entry(digest, keep)

    def touch_entry(self, digest: str, keep: bool) -> None:
        """Set the entry's mtime to now, explicitly: the file system clock ticks in milliseconds."""
        now = time.time_ns()
        with suppress(OSError):
            os.utime(self.get_entry_path(digest, keep), ns=(now, now))

    def try_remove_entry(self, digest: str, keep: bool) -> bool:
        """Remove an entry, ignoring errors. Return whether it was removed."""
        return try_remove_file(self.get_entry_path(digest, keep))

    def remove_entry(self, digest: str, keep: bool) -> None:
        """Remove an entry if it exists. Other errors propagate."""
        with suppress(FileNotFoundError):
            os.unlink(self.get_entry_path(digest, keep))

    def list_pinned_digests(self) -> list[str]:
        """Return the digests of the pinned entries, without a system call for any other entry."""
        return [name[:32] for name, _ in _scan_cache_files(self._entries_path, PINNED_SUFFIX)]

    def list_stats(self) -> list[EntryStat]:
        """Scan the directory, and return the metadata of every entry file."""
        return [
            EntryStat(name[:32], name.endswith(PINNED_SUFFIX), status.st_size, status.st_mtime_ns)
            for name, status in _scan_cache_files(
                self._entries_path, EVICTABLE_SUFFIX, PINNED_SUFFIX
            )
        ]

    def remove_stale_files(self) -> None:
        """Remove temporary, lock and heartbeat files older than `STALE_FILE_AGE_S`."""
        cutoff_time = time.time() - STALE_FILE_AGE_S
        for directory in (self._entries_path, self.state_path):
            for name, status in _scan_cache_files(
                directory, TEMPORARY_SUFFIX, LOCK_SUFFIX, HEARTBEAT_SUFFIX
            ):
                if status.st_mtime < cutoff_time:
                    try_remove_file(os.path.join(directory, name))

    def _check_private(self, path: str, status: os.stat_result) -> None:
        if exposure := find_exposure(path, status):
            raise UntrustedError(f"{exposure}; {self._remedy}")

    @cached_property
    def _remedy(self) -> str:
        return format_remedy(self.path, (self._entries_path, self.state_path))

    def _read_entry_file(self, path: str, private: bool) -> Entry:
        file, status = open_regular_file(path)
        with file:
            if private:
                self._check_private(path, status)
            if status.st_size > MAX_ENTRY_BYTES:
                raise DamagedEntryError(f"is larger than {MAX_ENTRY_BYTES} bytes")
            return entry_format.decode_entry(file.read())


def _scan_cache_files(directory: str, *suffixes: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the files named by 32 hex digits and one of `suffixes`. No others are ever deleted."""
    try:
        listing = os.scandir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return
    with listing:
        for directory_entry in listing:
            if directory_entry.name[32:] in suffixes and not directory_entry.name[:32].strip(
                "0123456789abcdef"
            ):
                try:
                    if directory_entry.is_file():
                        yield directory_entry.name, directory_entry.stat()
                except OSError:  # evicted since it was listed
                    continue
