"""The run log, in JSON Lines: a header for each invocation, and a record for each case."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class MismatchError(Exception):
    pass


class Run(NamedTuple):
    header: dict
    records: list


def _read_entries(path):
    for line in Path(path).read_text().splitlines():
        with suppress(json.JSONDecodeError):  # a killed run may have left a partial line
            yield json.loads(line)


def _build_run(entries):
    """Return the last header in `entries`, and the last record of each case."""
    headers = [entry for entry in entries if "seconds" not in entry]
    records = {(e.get("suite"), e["name"]): e for e in entries if "seconds" in e}
    return Run(headers[-1] if headers else {}, list(records.values()))


def read_run(path):
    return _build_run(list(_read_entries(path)))


class RunLog:
    """Appends to the log at `path`, which must have the same `settings`. `path` may be None."""

    def __init__(self, path, settings):
        self._path = path or os.devnull
        self._entries = list(_read_entries(self._path)) if os.path.isfile(self._path) else []
        header, records = self.get_run()
        for name, value in json.loads(json.dumps(settings)).items():
            if header.get(name, value) != value:
                raise MismatchError(f"{path} has {name} {header[name]}, and this run has {value}")
        self._timed_cases = {
            (record["suite"], record["name"]) for record in records if record["seconds"]
        }

    def __enter__(self):
        has_partial_line = (
            os.path.isfile(self._path) and Path(self._path).read_bytes()[-1:] not in b"\n"
        )
        self._file = open(self._path, "a")
        self._file.write("\n" * has_partial_line)
        return self

    def __exit__(self, *_):
        self._file.close()

    def needs_timing(self, case):
        return (case.suite, str(case)) not in self._timed_cases

    def append_entry(self, entry):
        self._entries.append(entry)
        print(json.dumps(entry), file=self._file, flush=True)

    def get_run(self):
        return _build_run(self._entries)
