"""Split benchdnn batch text into tokens, and recognize benchdnn's lines among other text."""

import re
from collections.abc import Iterable, Iterator, Sequence

from .benchdnn_options import EXECUTION_OPTIONS, OPTION_VALIDATORS
from .files import NumberedLine
from .onednn_problem import FLAGS_BY_DRIVER, infer_driver

DRIVER_OPTION = re.compile(r"(?:^|\s)--[bgl]norm(?:\s|$)")
IGNORED_TOKEN = re.compile(r"-v[0-9]+|(.*[/\\])?benchdnn(\.exe)?")  # verbosity, or the program

_CHANNELS_FIELD = re.compile(r"(?:^|\s)(?:(?:g|mb)[0-9]+_?)*ic[0-9]")
_PROBLEM_OPTIONS = {f"--{name}" for name in (*OPTION_VALIDATORS, *FLAGS_BY_DRIVER)}
KNOWN_OPTIONS = _PROBLEM_OPTIONS | {f"--{name}" for name in (*EXECUTION_OPTIONS, "batch", "reset")}
_OTHER_DRIVER_OPTIONS = {
    *("--binary", "--brgemm", "--concat", "--conv", "--deconv", "--eltwise", "--graph", "--ip"),
    *("--lrn", "--matmul", "--pool", "--prelu", "--reduction", "--reorder", "--resampling"),
    *("--rnn", "--sdpa", "--self", "--shuffle", "--softmax", "--sum", "--zeropad"),
}


def iter_tokens(lines: Iterable[NumberedLine]) -> Iterator[tuple[int, str]]:
    """Yield each token of `lines` with the number of the line on which it starts.

    Comments are dropped. A trailing or lone backslash joins the next word to the previous one.
    """
    start_line_number, fragments, follows_backslash = 0, list[str](), False
    for line_number, line in lines:
        for word in line.split():
            if word.startswith("#"):
                break
            if (
                fragments
                and word != "\\"
                and not (follows_backslash and _can_join(fragments, word))
            ):
                yield start_line_number, "".join(fragments)
                fragments = []
            if not fragments:
                start_line_number = line_number
            follows_backslash = word.endswith("\\")
            if word != "\\":
                fragments.append(word.removesuffix("\\"))
    if fragments:
        yield start_line_number, "".join(fragments)


def _can_join(fragments: list[str], word: str) -> bool:
    """Return whether `word`, after a backslash, can be part of the token begun by `fragments`.

    If not, the backslash is a shell's line continuation, which separates two arguments.
    """
    follows_option = fragments[0].startswith("--") and fragments[-1][-1:].isalnum()
    return not (word.startswith("--") or (follows_option and infer_driver(word)))


def _is_benchdnn_token(token: str) -> bool:
    """Return whether `token` is a known option or starts like a problem descriptor."""
    return bool(
        IGNORED_TOKEN.fullmatch(token)
        or infer_driver(token)
        or token.partition("=")[0] in KNOWN_OPTIONS
    )


def is_batch_line(line: str) -> bool:
    """Return whether every token of `line` is one of benchdnn's."""
    return all(_is_benchdnn_token(token) for _, token in iter_tokens([(0, line)]))


def is_probable_batch_line(line: str) -> bool:
    """Return whether `line` is so close to benchdnn's syntax that an error in it is reported."""
    if is_batch_line(line) or _CHANNELS_FIELD.search(line):
        return True
    return line.lstrip().startswith("--") and any(
        infer_driver(token) or token.partition("=")[0] in _PROBLEM_OPTIONS for token in line.split()
    )


def is_norm_command(args: Sequence[str]) -> bool:
    """Return whether `args`, which followed the word "benchdnn", may run a normalization."""
    if any(f"--{driver}" in args for driver in FLAGS_BY_DRIVER):
        return True
    if not args or not _OTHER_DRIVER_OPTIONS.isdisjoint(args):
        return False
    starts_like_command = args[0].startswith("-") or _is_benchdnn_token(args[0])
    return starts_like_command and any(map(_is_benchdnn_token, args))
