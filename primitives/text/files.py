"""Read a text file line by line."""

from collections.abc import Iterator

from .problem import SourceLocation

NumberedLine = tuple[int, str]

MAX_LINE_CHARS = 2**24


def iter_file_lines(path: str) -> Iterator[NumberedLine]:
    """Yield the lines of the UTF-8 file `path`, which may be a pipe or larger than memory."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = iter(lambda: file.readline(MAX_LINE_CHARS), "")
            for line_number, line in enumerate(lines, 1):
                if len(line) == MAX_LINE_CHARS:
                    raise SourceLocation(path, line_number).make_error(
                        f"a line must have fewer than {MAX_LINE_CHARS:,} characters"
                    )
                yield line_number, line
    except OSError as error:
        raise SourceLocation(path, 0).make_error(error.strerror) from None
