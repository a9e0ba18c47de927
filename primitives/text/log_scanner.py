"""Classify the lines of an input as log records, commands, benchdnn batch text or unrelated."""

import re
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from . import miopen, onednn_verbose, primkey_verbose, shell
from .benchdnn_lexer import DRIVER_OPTION, is_batch_line, is_norm_command, is_probable_batch_line
from .benchdnn_parser import MAX_TOKENS
from .files import NumberedLine
from .problem import ParseError, Problem, SourceLocation

_RECORD_MARKER = re.compile(rf"{primkey_verbose.MARKER}|(?:onednn|dnnl|mkldnn)_verbose,|__REPRO:")
_MIOPEN_ARGS = re.compile(rf"\s*{miopen.DRIVER_PATTERN}(?:\s+-|\s*\\)")  # with no program name
_MIOPEN_OPTIONS = re.compile(r"\s*(?:--?[A-Za-z_]+\s+(?:[0-9.]+|N[A-Z]+)\s+)+")
_MIOPEN_LOG_PREFIX = "Command ["
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[mK]")


class BenchdnnCommand(NamedTuple):
    """The arguments of one run of benchdnn."""

    location: SourceLocation
    args: list[str]


class BatchText(NamedTuple):
    """A line in the syntax of benchdnn's batch files, followed by its continuation lines."""

    lines: list[NumberedLine]

    @property
    def first_line(self) -> str:
        """The text of the first line, which decides whether the entry belongs to benchdnn."""
        return self.lines[0][1]


Entry = Problem | BenchdnnCommand | BatchText


class LogScanner:
    """Splits one input into entries. The input is a log once a line has a marker.

    A marker is the prefix of a log record or the name of a program. In a log, unrelated lines
    are ignored. In any other input, every line is batch text.
    """

    def __init__(self, file: str) -> None:
        self.entries: list[Entry] = []
        self.skipped: list[ParseError] = []
        self.limit_error: ParseError | None = None  # set if `entries` is incomplete
        self.is_log = False
        self._file = file
        self._has_unrelated_lines = False
        self._batch_line_count = 0
        self._seen: set[Hashable] = set()

    def scan_lines(self, lines: Iterable[NumberedLine]) -> None:
        """Fill `entries` and `skipped` from `lines`. A repeated log record gives one entry."""
        # Each line ends with a line break, so that the patterns need no case for the end of text.
        lines = ((number, _ANSI_ESCAPE.sub("", text).rstrip() + "\n") for number, text in lines)
        follows_miopen_command = False
        for line_number, text in lines:
            if text.lstrip()[:1] in ("", "#"):
                continue
            location = SourceLocation(self._file, line_number)
            if _MIOPEN_ARGS.match(text):
                text = f"MIOpenDriver {text}"
            if marker := _find_marker(text):
                self._enter_log_mode()
                with location.wrap_errors():
                    if marker.re is shell.PROGRAM:
                        self._add_commands(location, shell.join_continuation_lines(text, lines))
                    else:
                        self._add_log_record(location, marker[0], text[marker.end() :])
            elif follows_miopen_command and _MIOPEN_OPTIONS.fullmatch(text):
                raise location.make_error(
                    "MIOpenDriver options without a command; to continue the previous line, "
                    "end it with a backslash"
                )
            else:
                self._add_batch_line(line_number, text)
            follows_miopen_command = marker is not None and marker[0].startswith("MIOpenDriver")
        if self._has_unrelated_lines:
            self.entries = list(self._filter_batch_text())

    def _enter_log_mode(self) -> None:
        """At the first marker, discard the unrelated lines that were kept as batch text."""
        if self.is_log:
            return
        related = [
            entry
            for entry in self.entries
            if isinstance(entry, BatchText) and is_probable_batch_line(entry.first_line)
        ]
        self._has_unrelated_lines = len(related) < len(self.entries)
        self._batch_line_count = sum(len(entry.lines) for entry in related)
        self.entries, self.is_log, self.limit_error = [*related], True, None

    def _add_batch_line(self, line_number: int, text: str) -> None:
        """Add a line that has no marker, unless the input is a log and the line is unrelated."""
        previous = self.entries[-1] if self.entries else None
        lines = previous.lines if isinstance(previous, BatchText) else []
        is_continuation = bool(lines) and lines[-1][1].endswith("\\\n")
        if self.is_log and not is_continuation and not is_probable_batch_line(text):
            self._has_unrelated_lines = True
        elif self._batch_line_count == MAX_TOKENS:
            self.limit_error = self.limit_error or SourceLocation(
                self._file, line_number
            ).make_error(f"the input has more than {MAX_TOKENS:,} lines of problems")
        else:
            self._batch_line_count += 1
            if is_continuation:
                lines.append((line_number, text))
            else:
                self.entries.append(BatchText([(line_number, text)]))

    def _filter_batch_text(self) -> Iterator[Entry]:
        """Yield the entries, but report batch text that names no driver in `skipped`.

        Among a program's other output, a line such as "512x512" need not be meant as a problem.
        """
        for entry in self.entries:
            if not isinstance(entry, BatchText):
                yield entry
                continue
            (line_number, text), *continuation_lines = entry.lines
            if driver := DRIVER_OPTION.search(text):
                start = 0 if is_batch_line(text) else driver.start()
                yield BatchText([(line_number, text[start:]), *continuation_lines])
            else:
                cause = "in a log, a benchdnn line must name its driver, such as --gnorm"
                self.skipped.append(SourceLocation(self._file, line_number).make_error(cause))

    def _add_commands(self, location: SourceLocation, text: str) -> None:
        """Add the benchdnn and MIOpenDriver commands of the shell line `text` that run a norm."""
        is_logged = _MIOPEN_LOG_PREFIX in text
        for program, args in shell.iter_commands(text):
            if program == "benchdnn":
                if is_norm_command(args):
                    self.entries.append(BenchdnnCommand(location, args))
            else:
                for desc in miopen.parse_command(args, is_logged=is_logged):
                    self._add_problem(location, Problem(desc))

    def _add_log_record(self, location: SourceLocation, marker: str, record: str) -> None:
        """Add the problem, if there is one, of `record`: the text that follows `marker`."""
        if marker == "__REPRO:":
            if DRIVER_OPTION.search(record):
                self.entries.append(BenchdnnCommand(location, record.split()))
        elif marker == primkey_verbose.MARKER:
            if self._mark_seen(record):
                self._add_problem(location, Problem(primkey_verbose.parse_record(record)))
        elif marker == "mkldnn_verbose,":
            onednn_verbose.reject_mkldnn_norm(record)
        elif (columns := onednn_verbose.extract_norm_columns(record)) and self._mark_seen(columns):
            self._add_problem(location, onednn_verbose.parse_norm_columns(columns))

    def _add_problem(self, location: SourceLocation, problem: Problem) -> None:
        """Add `problem` unless an equal one was added before."""
        if self._mark_seen((problem.desc, *problem.values.items())):
            self.entries.append(problem._replace(origin=str(location)))

    def _mark_seen(self, item: Hashable) -> bool:
        """Record `item`, and return whether this is its first occurrence."""
        seen_count = len(self._seen)
        self._seen.add(item)
        return len(self._seen) > seen_count


def _find_marker(text: str) -> re.Match[str] | None:
    """Return the first marker in `text`, unless it is in the comment of a benchdnn batch line."""
    marker = _RECORD_MARKER.search(text) or shell.PROGRAM.search(text)
    if marker and "#" in text[: marker.start()] and is_batch_line(text):
        return None
    return marker
