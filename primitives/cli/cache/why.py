"""``primkey cache why``: whether a problem's kernels are cached, or why an entry was built."""

import os
import re
from typing import Annotated

import typer

from primkey.primitives.cache import CacheError, KernelCache
from primkey.primitives.cache.misses import BuildExplanation, LookupExplanation
from primkey.primitives.cli import output
from primkey.primitives.cli.output import JsonOption
from primkey.primitives.cli.problems import PROBLEM_HELP, TARGET_HELP, read_distinct_problems

from .options import CacheOption, open_cache

SUBJECT_HELP = f"A cached function's name, a digest, or a problem. {PROBLEM_HELP}"


def explain_misses(
    subjects: Annotated[list[str], typer.Argument(metavar="SUBJECT", help=SUBJECT_HELP)],
    target: Annotated[str, typer.Option(metavar="NAME", help=TARGET_HELP)] = "cpu",
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Report whether a problem's kernels are cached. Exits with 1 if not.

    For a missing kernel it shows the fields in which the nearest entry differs. For a digest, or
    a function's latest entry, it shows what changed since the nearest other entry.
    """
    cache = open_cache(path)
    names = [
        each for each in subjects if re.fullmatch(r"[\w.<>]+", each) and not os.path.isfile(each)
    ]
    if not names:
        _explain_problems(cache, subjects, target, as_json)
    elif len(names) < len(subjects):
        raise CacheError(f"{names[0]} is not a file, and names cannot be mixed with problems")
    else:
        _explain_builds(cache, names, as_json)


def _explain_builds(cache: KernelCache, names: list[str], as_json: bool) -> None:
    explanations = [explanation for name in names for explanation in cache.why_built(name)]
    if as_json:
        output.print_json([*map(_to_build_json, explanations)])
        return
    for entry, nearest, differences in explanations:
        output.print_line(f"{entry.digest[:8]}  {entry.label}", bold=True)
        if nearest:
            output.print_line(f"the nearest entry is {nearest.digest[:8]}  {nearest.label}")
            output.print_differences(differences, nearest.digest[:8], entry.digest[:8])
        else:
            output.print_line("the cache holds no entry to compare it with")


def _to_build_json(explanation: BuildExplanation) -> dict[str, object]:
    entry, nearest, differences = explanation
    return {
        "entry": entry._asdict(),
        "nearest": nearest and nearest._asdict(),
        "differences": output.to_differences_json(differences, "nearest", "entry"),
    }


def _explain_problems(cache: KernelCache, problems: list[str], target: str, as_json: bool) -> None:
    from primkey.primitives.dispatch.dispatcher import UnsupportedError, list_kernel_keys
    from primkey.primitives.dispatch.native_entry import make_interpreter_key
    from primkey.primitives.text import summary

    explanations_by_key: dict[object, LookupExplanation] = {}
    reports = []
    all_cached = True
    for problem in read_distinct_problems(problems):
        try:
            keys = [*list_kernel_keys(problem.desc, target), make_interpreter_key()]
            unsupported_reason = None
        except UnsupportedError as error:
            keys = []
            unsupported_reason = str(error)
        explanations_by_key.update(
            {key: cache.why(key) for key in keys if key not in explanations_by_key}
        )
        explanations = [explanations_by_key[key] for key in keys]
        all_cached &= unsupported_reason is None and all(
            explanation.cached for explanation in explanations
        )
        if as_json:
            fields = {"problem": summary(problem.desc), "origin": str(problem.origin)}
            reports.append(
                fields
                | {
                    "declined": unsupported_reason,
                    "kernels": [*map(_to_explanation_json, explanations)],
                }
            )
            continue
        output.print_line(summary(problem.desc), bold=True)
        if unsupported_reason:
            output.print_line(f"no kernel runs this: {unsupported_reason}")
        for explanation in explanations:
            _print_explanation(explanation)
    if as_json:
        output.print_json(reports)
    raise typer.Exit(0 if all_cached else output.EXIT_NO)


def _print_explanation(explanation: LookupExplanation) -> None:
    status = "cached" if explanation.cached else "not cached"
    output.print_line(
        f"{explanation.digest[:8]}  {explanation.label}: {status} ({explanation.outcome})"
    )
    if explanation.detail:
        output.print_line(explanation.detail)
    if explanation.nearest:
        output.print_line(
            f"the nearest entry is {explanation.nearest.digest[:8]}  {explanation.nearest.label}"
        )
        output.print_differences(explanation.differences, "CACHED", "REQUESTED")
    elif not explanation.cached and not explanation.detail:
        output.print_line("the cache holds no kernel to compare it with")


def _to_explanation_json(explanation: LookupExplanation) -> dict[str, object]:
    return vars(explanation) | {
        "cached": explanation.cached,
        "nearest": explanation.nearest and explanation.nearest._asdict(),
        "differences": output.to_differences_json(explanation.differences, "cached", "wanted"),
    }
