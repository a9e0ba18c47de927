"""Read the problems of a string or a file, in any mix of the supported text formats."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from .benchdnn_lexer import is_probable_batch_line
from .benchdnn_options import ProblemTemplate
from .benchdnn_parser import BenchdnnParser
from .files import NumberedLine, iter_file_lines
from .log_scanner import BatchText, BenchdnnCommand, Entry, LogScanner
from .problem import ParseError, Problem, SkippedWarning, SourceLocation

SkipCallback = Callable[[ParseError], object]

_STRING_FILE_NAME = "<text>"  # the file name in the locations of input that is a string
_NOT_A_LOG_HINT = "nor is this a UTF-8 log with lines from PRIMKEY_VERBOSE=1, oneDNN or MIOpen"
_PLAUSIBLE_PATH = re.compile(r"[^\s,=]+|[^\n,=]+\.[a-z]+")


def read_problems(
    source: str | os.PathLike[str],
    driver: str | None = None,
    *,
    on_skip: SkipCallback | None = None,
) -> list[Problem]:
    """Return the problems in the file `source` or, if there is no such file, in the string itself.

    `driver` is "bnorm", "gnorm" or "lnorm", and is inferred by default. `on_skip` is called for
    each combination of benchdnn options that forms no valid key, and for each benchdnn line in a
    log that names no driver. Without `on_skip`, they share one `SkippedWarning`. Any other invalid
    input raises `ParseError`.
    """
    text = os.fspath(source)
    if not isinstance(source, str) or os.path.exists(text):
        return _read_lines(text, iter_file_lines(text), driver, on_skip, allow_includes=True)
    try:
        return read_text(text, driver, on_skip=on_skip)
    except ParseError as error:
        if _PLAUSIBLE_PATH.fullmatch(text):
            raise ParseError(error.file, error.line, f"no such file, and {error.cause}") from None
        raise


def read_text(
    text: str,
    driver: str | None = None,
    *,
    on_skip: SkipCallback | None = None,
    includes: bool = True,
) -> list[Problem]:
    """Return the problems in `text`, which is never taken for a path. See `read_problems`.

    With `includes=False`, benchdnn's `--batch` is an error, so that no file is opened.
    """
    lines = enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1)
    return _read_lines(_STRING_FILE_NAME, lines, driver, on_skip, allow_includes=includes)


def _read_lines(
    file: str,
    lines: Iterable[NumberedLine],
    driver: str | None,
    on_skip: SkipCallback | None,
    *,
    allow_includes: bool,
) -> list[Problem]:
    is_file = file is not _STRING_FILE_NAME
    parser = BenchdnnParser(driver, allow_includes=allow_includes)
    if is_file:
        parser.push_file(file)
    scanner = LogScanner(file)
    scanner.scan_lines(lines)
    try:
        items = list(_parse_entries(file, scanner.entries, parser))
    except ParseError as error:
        if not is_file or scanner.is_log or any(map(_is_probable_batch_text, scanner.entries)):
            raise
        raise ParseError(error.file, error.line, f"{error.cause}; {_NOT_A_LOG_HINT}") from None
    if scanner.limit_error:
        raise scanner.limit_error

    skipped = scanner.skipped
    problems: list[Problem] = []
    for item in items:
        problems += [item] if isinstance(item, Problem) else item.expand_options(skipped)
    if not problems:
        if skipped:
            raise skipped[0]
        raise SourceLocation(file, 0).make_error("found no normalization problem")
    if on_skip:
        for skip_error in skipped:
            on_skip(skip_error)
    elif skipped:
        message = f"skipped {len(skipped)} of the input's problems; the first: {skipped[0]}"
        warnings.warn(message, SkippedWarning, stacklevel=3)
    return problems


def _parse_entries(
    file: str, entries: list[Entry], parser: BenchdnnParser
) -> Iterator[Problem | ProblemTemplate]:
    """Yield the problems and benchdnn templates of `entries`, in order."""
    for _, group in groupby(entries, key=type):
        batch_lines = []  # parsed together, because a backslash can join tokens across entries
        for entry in group:
            if isinstance(entry, BatchText):
                batch_lines += entry.lines
            elif isinstance(entry, BenchdnnCommand):
                yield from parser.parse_command(entry.location, entry.args)
            else:
                yield entry
        yield from parser.parse_lines(file, batch_lines)


def _is_probable_batch_text(entry: Entry) -> bool:
    return isinstance(entry, BatchText) and is_probable_batch_line(entry.first_line)
