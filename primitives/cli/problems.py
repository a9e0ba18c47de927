"""The PROBLEM arguments that several commands take."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from primkey.primitives.text import ParseError, Problem

PROBLEM_HELP = (
    "A line, a file of them, or - for standard input: a primkey or oneDNN log, benchdnn or "
    "MIOpenDriver text."
)
TARGET_HELP = "cpu, cuda, a CPU level such as x86-64-v3, or a GPU such as sm_90."
ProblemsArgument = Annotated[list[str], typer.Argument(metavar="PROBLEM", help=PROBLEM_HELP)]
# A benchdnn line starts with dashes, so it must not be rejected as an unknown option.
TAKES_PROBLEMS = {"ignore_unknown_options": True}


def iterate_problems(
    sources: list[str], on_skip: "Callable[[ParseError], object] | None" = None
) -> "Iterator[Problem]":
    """Yield the problems of `sources`: lines, file names, or "-" for standard input."""
    from primkey.primitives.text import read_problems

    for source in sources:
        if source == "-":
            source = "/dev/stdin"
        if source.startswith("-") and len(source.split()) == 1 and "--batch=" not in source:
            raise ValueError(
                f"no such option: {source} (a benchdnn line goes in one pair of quotes)"
            )
        yield from read_problems(source, on_skip=on_skip)


def read_distinct_problems(sources: list[str]) -> "list[Problem]":
    """Return the first problem of `sources` for each distinct descriptor."""
    distinct: dict[object, Problem] = {}
    for problem in iterate_problems(sources):
        distinct.setdefault(problem.desc, problem)
    return list(distinct.values())
