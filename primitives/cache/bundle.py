"""The bundle format: many entries in one relocatable file, read in place. See docs/cache.md."""

import bisect
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import xxhash

from . import entry as entry_format
from .entry import MAX_ENTRY_BYTES, MAX_HEADER_BYTES, Entry, Header
from .errors import BundleError, DamagedEntryError
from .files import open_regular_file
from .store import EntryStat

MAGIC = b"PKBUNDL\n"
VERSION = 1
MAX_ENTRIES = 1_000_000

_FILE_HEADER = struct.Struct("<8sI")  # magic, version
_INDEX_ROW = struct.Struct("<16sQI?")  # digest, offset, size, keep
_FILE_FOOTER = struct.Struct("<I16s")  # row count, checksum of the index


def write_bundle(file: IO[bytes], entries: Iterable[Entry]) -> int:
    """Write `entries`, which must be sorted by digest, to `file`. Return the entry count."""
    offset = file.write(_FILE_HEADER.pack(MAGIC, VERSION))
    rows = []
    for entry in entries:
        size_bytes = file.write(entry_format.encode_entry(entry))
        digest = bytes.fromhex(entry_format.compute_digest(entry.key))
        rows.append(_INDEX_ROW.pack(digest, offset, size_bytes, entry.header.keep))
        offset += size_bytes
    index = b"".join(rows)
    file.write(index + _FILE_FOOTER.pack(len(rows), xxhash.xxh3_128_digest(index)))
    return len(rows)


class Bundle:
    """A read-only cache layer. It keeps no file open, and rereads the index of a replaced file."""

    def __init__(self, path: str, name: str | None = None) -> None:
        self.path = path
        self._name = name or path
        self._cached_index: tuple[object, bytes] = None, b""

    def check_access(self) -> None:
        """Raise `OSError` if the file is inaccessible, or `BundleError` if its index is corrupt."""
        with self._open_with_index():
            pass

    def find_entry(self, digest: str) -> Entry | None:
        """Return the checksum-verified entry stored under `digest`, or None."""
        data = self._read_entry_bytes(digest, MAX_ENTRY_BYTES)
        return None if data is None else entry_format.decode_entry(data)

    def read_entry(self, entry_stat: EntryStat) -> Entry:
        """Return the checksum-verified entry that `entry_stat` describes."""
        return entry_format.decode_entry(
            self._read_entry_bytes(entry_stat.digest, MAX_ENTRY_BYTES) or b""
        )

    def read_header(self, entry_stat: EntryStat) -> Header:
        """Return the header of the entry that `entry_stat` describes, without verifying it."""
        prefix = self._read_entry_bytes(entry_stat.digest, MAX_HEADER_BYTES) or b""
        return entry_format.decode_header(prefix, entry_stat.size_bytes)

    def list_pinned_digests(self) -> list[str]:
        """Return the digests of the pinned entries."""
        with self._open_with_index() as (_, index):
            return [digest.hex() for digest, _, _, keep in _INDEX_ROW.iter_unpack(index) if keep]

    def list_stats(self) -> list[EntryStat]:
        """List the entries, and verify that they are contiguous and sorted by digest."""
        entry_stats: list[EntryStat] = []
        with self._open_with_index() as (file, index):
            expected_offset = _FILE_HEADER.size
            for digest, offset, size_bytes, keep in _INDEX_ROW.iter_unpack(index):
                if offset != expected_offset or (
                    entry_stats and digest.hex() <= entry_stats[-1].digest
                ):
                    raise self._make_error("has a malformed index")
                entry_stats.append(EntryStat(digest.hex(), keep, size_bytes))
                expected_offset += size_bytes
            if expected_offset + len(index) + _FILE_FOOTER.size != file.seek(0, os.SEEK_END):
                raise self._make_error("has a malformed index")
        return entry_stats

    def _read_entry_bytes(self, digest: str, max_bytes: int) -> bytes | None:
        digest_bytes = bytes.fromhex(digest)
        with self._open_with_index() as (file, index):
            row_offsets = range(0, len(index), _INDEX_ROW.size)
            row_offset = _INDEX_ROW.size * bisect.bisect_left(
                row_offsets, digest_bytes, key=lambda i: index[i : i + 16]
            )
            if index[row_offset : row_offset + 16] != digest_bytes:
                return None
            _, offset, size_bytes, _ = _INDEX_ROW.unpack_from(index, row_offset)
            if offset + size_bytes > file.seek(0, os.SEEK_END):
                raise DamagedEntryError("lies outside its bundle")
            file.seek(offset)
            return file.read(min(size_bytes, max_bytes))

    @contextmanager
    def _open_with_index(self) -> Iterator[tuple[IO[bytes], bytes]]:
        file, status = open_regular_file(self.path)
        with file:
            identity = status.st_ino, status.st_size, status.st_ctime_ns
            indexed_identity, index = self._cached_index
            if identity != indexed_identity:
                index = self._read_index(file, status.st_size)
                self._cached_index = identity, index
            yield file, index

    def _read_index(self, file: IO[bytes], size_bytes: int) -> bytes:
        file_header = file.read(_FILE_HEADER.size)
        if not file_header.startswith(MAGIC):
            raise self._make_error("is not a primkey bundle")
        if size_bytes < _FILE_HEADER.size + _FILE_FOOTER.size:
            raise self._make_error("is truncated")
        if (version := _FILE_HEADER.unpack(file_header)[1]) != VERSION:
            raise self._make_error(f"has format {version}, and this release reads format {VERSION}")
        index_end = file.seek(size_bytes - _FILE_FOOTER.size)
        # Padded, because another process may truncate the file during the read.
        row_count, checksum = _FILE_FOOTER.unpack(
            file.read(_FILE_FOOTER.size).ljust(_FILE_FOOTER.size)
        )
        if row_count > MAX_ENTRIES or row_count * _INDEX_ROW.size > index_end - _FILE_HEADER.size:
            raise self._make_error("is truncated or damaged: its index is missing")
        file.seek(index_end - row_count * _INDEX_ROW.size)
        index = file.read(row_count * _INDEX_ROW.size)
        if xxhash.xxh3_128_digest(index) != checksum:
            raise self._make_error("is truncated or damaged: its index fails its checksum")
        return index

    def _make_error(self, reason: str) -> BundleError:
        return BundleError(f"{self._name} {reason}")
