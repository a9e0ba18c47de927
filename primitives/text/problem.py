"""The result, error and warning types of the parsers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from primkey.primitives.keys import NormDesc
from primkey.primitives.utils.escaping import escape_unprintable
from primkey.serial import FrozenMap

_MAX_CAUSE_CHARS = 400


class Problem(NamedTuple):
    """A parsed problem, with the details of its text that are not part of the key `desc`.

    `origin` is "file:line", and `name` is benchdnn's name for the problem. `values` holds the
    run-time values that the text gave. Its keys are "dst_scale", "src_zero_point",
    "dst_zero_point", and the index of the `mul` post-op that stands for oneDNN's src scale.
    """

    desc: NormDesc
    origin: str = ""
    name: str = ""
    inplace: bool = False
    values: Mapping[str | int, float] = FrozenMap()


class ParseError(ValueError):
    """The input is not a valid problem. `line` counts from 1, and 0 means the whole `file`."""

    def __init__(self, file: str, line: int, cause: str) -> None:
        super().__init__(file, line, cause)
        self.file = file
        self.line = line
        if len(cause) > _MAX_CAUSE_CHARS:
            half = _MAX_CAUSE_CHARS // 2
            cause = f"{cause[:half]}...{cause[-half:]}"
        self.cause = cause

    def __str__(self) -> str:
        return escape_unprintable(f"{SourceLocation(self.file, self.line)}: {self.cause}")


class SkippedWarning(UserWarning):
    """Some problems of the input were skipped, such as benchdnn options that form no valid key."""


class SourceLocation(NamedTuple):
    """A file name and a line number. Line 0 means the whole file."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def make_error(self, cause: object) -> ParseError:
        """Return a ParseError at this location, with `str(cause)` as its cause."""
        return ParseError(self.file, self.line, str(cause))

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Re-raise a ValueError from a parser or a key's validation as a ParseError here."""
        try:
            yield
        except ParseError:
            raise
        except ValueError as error:
            raise self.make_error(error) from None
