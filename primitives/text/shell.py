"""Extract benchdnn and MIOpenDriver commands from shell scripts and pasted terminal sessions."""

import re
from collections.abc import Iterator

from .files import MAX_LINE_CHARS, NumberedLine

PROGRAM = re.compile(r"""(?P<program>benchdnn|MIOpenDriver)(?:\.exe)?["']?(?=\\?\s)""")

_QUOTED = r"""(?:"[^"]*"|'[^']*')"""
# shlex cannot replace this: it takes the backslashes of Windows paths for escapes, and the "2" of
# "2>&1" for an argument. Nothing matches at a comment, a pipe, "&", ";" or a closing backtick.
_ARGUMENT = re.compile(
    rf"\s*+(?:(?:[0-9]|&)?[<>]++&?\s*+(?:{_QUOTED}|[^\s|&;])++"
    rf"|(?P<word>(?!#)(?:{_QUOTED}|[^\s|&;<>`])++))"
)
_COMMENT = re.compile(r"[\s;&]*#")
# The line continuation characters of POSIX shells, and of PowerShell and cmd.exe.
_CONTINUATIONS = ("\\", " `", " ^")


def join_continuation_lines(first_line: str, following_lines: Iterator[NumberedLine]) -> str:
    """Return `first_line` joined with its continuation lines, consumed from `following_lines`."""
    fragments = [first_line.rstrip()]
    char_count = len(first_line)
    while fragments[-1].endswith(_CONTINUATIONS):
        fragments[-1] = fragments[-1][:-1]
        _, line = next(following_lines, (0, ""))
        # A pasted session has the shell's secondary prompt in front of each continuation line.
        fragments.append(line.removeprefix("> ").rstrip())
        char_count += len(line)
        if char_count >= MAX_LINE_CHARS:
            raise ValueError(f"a command must have fewer than {MAX_LINE_CHARS:,} characters")
    return "".join(fragments) + "\n"


def iter_commands(line: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the program name and the unquoted arguments of each command in `line`.

    Prompts, environment variables, launchers, redirections and pipelines are ignored.
    """
    position = 0
    while command := PROGRAM.search(line, position):
        position, args = command.end(), []
        while argument := _ARGUMENT.match(line, position):
            position = argument.end()
            # A lone backslash is a line continuation whose line break was lost in pasting.
            if argument["word"] not in (None, "\\"):
                args.append(re.sub(_QUOTED, lambda quoted: quoted[0][1:-1], argument["word"]))
        yield command["program"], args
        if _COMMENT.match(line, position):
            return
