"""Statistics counters shared by every process that uses a cache directory.

The file is a log of ``name amount`` lines. Appending needs no lock, and a writer compacts the log
when it exceeds a threshold. Compaction can lose a concurrent increment, so only reports depend on
the counters.
"""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from .errors import UntrustedError
from .files import make_temporary_path, open_descriptor, try_remove_file
from .store import Store

_COMPACTION_THRESHOLD_BYTES = 1 << 16


class Counters:
    """The counters of one store. Increments that cannot be written stay in this process."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._path = os.path.join(store.state_path, "counters.pkstate") if store else ""
        self._unsaved: Counter[str] = Counter()

    def add_counts(self, **amounts: int) -> None:
        """Increment each counter named in `amounts`. Storage errors are not raised."""
        if self._store:
            with suppress(OSError, UntrustedError):
                try:
                    self._store.check_access()
                    log_bytes = self._append_to_log(amounts)
                except FileNotFoundError:
                    self._store.create_directories()
                    log_bytes = self._append_to_log(amounts)
                if log_bytes > _COMPACTION_THRESHOLD_BYTES:
                    self._merge_log_records()
                return
        self._unsaved.update(amounts)

    def read_counts(self) -> Counter[str]:
        """Return the totals of the log and of this process's unsaved increments."""
        return _read_log(self._path) + self._unsaved

    def reset_counts(self) -> None:
        """Set every counter to zero."""
        self._unsaved.clear()
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(self._path)

    def _append_to_log(self, amounts: Mapping[str, int]) -> int:
        lines = "".join(f"{name} {amount}\n" for name, amount in amounts.items())
        with open_descriptor(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT) as fd:
            os.write(fd, lines.encode())
            return os.lseek(fd, 0, os.SEEK_CUR)

    def _merge_log_records(self) -> None:
        renamed_path = make_temporary_path(self._path)
        with suppress(OSError):
            os.rename(self._path, renamed_path)
            self._append_to_log(_read_log(renamed_path))
        try_remove_file(renamed_path)


def _read_log(path: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    with suppress(OSError), open_descriptor(path, os.O_RDONLY) as fd:
        for line in (
            os.read(fd, 16 * _COMPACTION_THRESHOLD_BYTES).decode("ascii", "replace").splitlines()
        ):
            name, _, amount = line.partition(" ")
            if name.isidentifier() and amount.isdecimal() and len(amount) < 20:
                counts[name] += int(amount)
    return counts
