"""Selects a model's modules by glob patterns on their names."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import nn

type Patterns = str | Iterable[str]


def select_modules(model: nn.Module, parameter: str, patterns: Patterns) -> set[int]:
    """Return the ids of the modules that match one of `patterns`, and of all modules inside those.

    A shared module matches by any of its names. `parameter` is for the error message.
    """
    is_collection = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    pattern_list = list(patterns) if is_collection else [patterns]
    for pattern in pattern_list:
        if not isinstance(pattern, str):
            raise TypeError(
                f'{parameter} takes patterns of module names, such as "*.q_norm"; '
                f"got {type(pattern).__name__}"
            )
    selected_ids = set()
    for name, module in model.named_modules(remove_duplicate=False) if pattern_list else ():
        prefixes = accumulate(name.split("."), "{}.{}".format)
        if any(fnmatchcase(prefix, str(each)) for prefix in prefixes for each in pattern_list):
            selected_ids.add(id(module))
    return selected_ids
