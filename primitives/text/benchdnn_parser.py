"""Parse benchdnn command lines and batch files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from math import prod

from .benchdnn_lexer import IGNORED_TOKEN, KNOWN_OPTIONS, iter_tokens
from .benchdnn_options import EXECUTION_OPTIONS, OPTION_VALIDATORS, ProblemTemplate
from .files import NumberedLine, iter_file_lines
from .onednn_problem import FLAGS_BY_DRIVER, parse_descriptor
from .problem import SourceLocation
from .tokens import parse_choice

DEFAULT_EPS = 1 / 16
MAX_PROBLEMS = 100_000
MAX_TOKENS = 200_000
MAX_INCLUDE_DEPTH = 32
MAX_INCLUDES = 1000


class BenchdnnParser:
    """Tracks benchdnn's option state across tokens and `--batch` includes.

    It yields templates, not problems, so that `MAX_PROBLEMS` is enforced before any key is built.
    If `driver` is None, it is inferred from each descriptor until an option names it.
    """

    def __init__(self, driver: str | None, *, allow_includes: bool) -> None:
        if driver is not None:
            parse_choice("driver", driver, FLAGS_BY_DRIVER)
        self._default_driver = self._driver = driver
        self._has_driver_option = False
        self._allow_includes = allow_includes
        self._option_lists: dict[str, list[str]] = {}
        self._validated_values: set[tuple[str, str]] = set()
        self._include_stack: list[str] = []
        self._search_directories: list[str] = []
        self._problem_count = self._token_count = self._include_count = 0

    def push_file(self, path: str) -> None:
        """Push `path` on the include stack, and search its directory first for later includes."""
        self._include_stack.append(os.path.realpath(path))
        directories = (os.path.dirname(path), *self._search_directories)
        self._search_directories = list(dict.fromkeys(directories))

    def parse_lines(self, file: str, lines: Iterable[NumberedLine]) -> Iterator[ProblemTemplate]:
        """Yield a template for each descriptor in `lines`, which are batch text from `file`."""
        for line_number, token in iter_tokens(lines):
            yield from self._parse_token(SourceLocation(file, line_number), token)

    def parse_command(
        self, location: SourceLocation, args: Sequence[str]
    ) -> Iterator[ProblemTemplate]:
        """Yield the templates of `benchdnn *args`, which starts from the default options."""
        self._option_lists, self._driver, self._has_driver_option = {}, self._default_driver, False
        for token in args:
            yield from self._parse_token(location, token)

    def _parse_token(self, location: SourceLocation, token: str) -> Iterator[ProblemTemplate]:
        with location.wrap_errors():
            self._token_count += 1
            if self._token_count > MAX_TOKENS:
                raise ValueError(f"the input has more than {MAX_TOKENS:,} tokens")
            if "\0" in token:
                raise ValueError("the line has NUL bytes, as UTF-16 text does; save it as UTF-8")
            if token.startswith("--batch="):
                yield from self._parse_include(token.removeprefix("--batch="))
            elif token.startswith("--"):
                self._apply_option(token)
            elif not IGNORED_TOKEN.fullmatch(token):
                yield self._make_template(location, token)

    def _make_template(self, location: SourceLocation, token: str) -> ProblemTemplate:
        descriptor = parse_descriptor(token, self._driver, DEFAULT_EPS)
        self._problem_count += prod(map(len, self._option_lists.values()))
        if self._problem_count > MAX_PROBLEMS:
            raise ValueError(
                f"the option lists expand to {self._problem_count:,} problems up to this line; "
                f"the limit is {MAX_PROBLEMS:,}"
            )
        return ProblemTemplate(location, descriptor, dict(self._option_lists))

    def _apply_option(self, token: str) -> None:
        """Update the option state from `token`, which is --NAME or --NAME=VALUE[,VALUE...]."""
        name, equals_sign, value_list = token.removeprefix("--").partition("=")
        if name in FLAGS_BY_DRIVER and not equals_sign:
            if self._has_driver_option:  # a second driver option starts a new command line
                self._option_lists = {}
            self._driver, self._has_driver_option = name, True
        elif token == "--reset":
            self._option_lists = {}
        elif name not in EXECUTION_OPTIONS:
            if f"--{name}" not in KNOWN_OPTIONS or (equals_sign and name not in OPTION_VALIDATORS):
                raise ValueError(f"unknown option {token!r}")
            if not equals_sign:
                raise ValueError(f"option --{name} has no value; expected --{name}=VALUE")
            values = value_list.split(",")
            if len(values) > MAX_PROBLEMS:
                raise ValueError(f"option --{name} has more than {MAX_PROBLEMS:,} values")
            for value in values:
                if value and (name, value) not in self._validated_values:
                    OPTION_VALIDATORS[name](value)
                    self._validated_values.add((name, value))
            if name != "stat_tag":  # a key has no layout for the statistics
                self._option_lists[name] = values

    def _parse_include(self, file_name: str) -> Iterator[ProblemTemplate]:
        """Yield the templates of `--batch=file_name`, which shares the option state."""
        if not self._allow_includes:
            raise ValueError("--batch is not allowed with includes=False")
        path = self._find_batch_file(file_name)
        if os.path.realpath(path) in self._include_stack:
            raise ValueError(f"include cycle: {file_name!r} is already being read")
        self._include_count += 1
        if self._include_count > MAX_INCLUDES or len(self._include_stack) > MAX_INCLUDE_DEPTH:
            raise ValueError(
                f"too many includes: the limits are {MAX_INCLUDES:,} in total "
                f"and a depth of {MAX_INCLUDE_DEPTH}"
            )
        self.push_file(path)
        yield from self.parse_lines(path, iter_file_lines(path))
        self._include_stack.pop()

    def _find_batch_file(self, file_name: str) -> str:
        """Return the path of `file_name`, searching directories in benchdnn's order."""
        drivers = [self._driver] if self._driver else FLAGS_BY_DRIVER
        input_directories = (os.path.join("inputs", driver) for driver in drivers)
        directories = ["", *self._search_directories, *input_directories]
        for directory in directories:
            if os.path.isfile(path := os.path.join(directory, file_name)):
                return path
        searched = ", ".join(dict.fromkeys(directory or "." for directory in directories))
        raise ValueError(f"batch file {file_name!r} was not found in {searched}")
