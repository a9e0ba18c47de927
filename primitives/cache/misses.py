"""Explains a cache miss, present or past: its cause, and how the nearest stored key differs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from primkey import serial

from . import key_trees
from .entry import compute_digest
from .errors import BundleError, CacheError
from .inspection import (
    MISS_CAUSES,
    EntryInfo,
    LayerEntry,
    inspect_entry,
    is_digest_prefix,
    iterate_entries,
    list_entries,
)
from .layers import Hit, Layers, Miss

MAX_DIFFERENCES_IN_MESSAGE = 8


@dataclass(frozen=True)
class LookupExplanation:
    """Whether a key is cached and, if not, the cause of the miss and the nearest entry.

    In `differences`, left is the nearest entry and right is the requested key.
    """

    digest: str
    label: str
    outcome: str  # "memory", "disk" or "source", or else one of MISS_CAUSES
    detail: str = ""
    nearest: EntryInfo | None = None
    differences: tuple[serial.Difference, ...] = ()

    @property
    def cached(self) -> bool:
        """Whether a lookup would hit."""
        return self.outcome not in MISS_CAUSES


class BuildExplanation(NamedTuple):
    """Why a stored entry was built. In `differences`, left is `nearest` and right is `entry`."""

    entry: EntryInfo
    nearest: EntryInfo | None
    differences: tuple[serial.Difference, ...]


class _Comparison(NamedTuple):
    rank: tuple[int, float]  # fewest differing leaves first, then most recently used
    info: EntryInfo
    differences: tuple[serial.Difference, ...]


def explain_lookup(layers: Layers, key: bytes, label: str, lookup: Hit | Miss) -> LookupExplanation:
    """Explain the result `lookup` of the serialized `key`."""
    digest = compute_digest(key)
    if isinstance(lookup, Hit):
        return LookupExplanation(digest, label, lookup.outcome)
    nearest, differences = _find_nearest(layers, digest, label, serial.describe(key))
    return LookupExplanation(digest, label, lookup.cause, lookup.detail, nearest, differences)


def explain_builds(layers: Layers, name: str) -> list[BuildExplanation]:
    """Explain the most recently used entry of each function `name`, or the digest prefix `name`."""
    digests: dict[str, str] = {}
    for row in list_entries(layers, None, None):
        function_name = _get_function_name(row.label)
        if function_name == name or function_name.endswith(f".{name}"):
            digests.setdefault(function_name, row.digest)
    if not digests and not is_digest_prefix(name):
        raise CacheError(f"{name} is not a digest, or the name of a function that has an entry")
    explanations = []
    for digest in digests.values() or [name]:
        info, _, tree, _ = inspect_entry(layers, digest)
        nearest, differences = _find_nearest(layers, info.digest, info.label, tree)
        explanations.append(BuildExplanation(info, nearest, differences))
    return explanations


def _get_function_name(label: str) -> str:
    """Return the function's or record's name in a `label` such as "app.scale(float32)"."""
    return label.partition("(")[0]


def _find_nearest(
    layers: Layers, digest: str, label: str, requested_tree: object
) -> tuple[EntryInfo | None, tuple[serial.Difference, ...]]:
    """Return the nearest entry to `requested_tree` other than `digest`, and how it differs."""
    try:
        rows = [
            (layer_entry, row)
            for layer_entry in iterate_entries(layers)
            if layer_entry.entry_stat.digest != digest and (row := layer_entry.read_info())
        ]
    except (OSError, BundleError):
        rows = []
    # An entry with the same label computes the same thing, so it is the one to compare with even
    # if compiler, sources and target all differ. It also saves reading every other key.
    same_label = [layer_entry for layer_entry, row in rows if row.label == label]
    if isinstance(requested_tree, serial.RawRecord) and "fingerprint" in requested_tree.fields:
        name = _get_function_name(label)  # another function's entry explains nothing
        rows = [(entry, row) for entry, row in rows if _get_function_name(row.label) == name]
    for candidates in (same_label, [layer_entry for layer_entry, _ in rows]):
        comparisons = _compare_candidates(candidates, requested_tree)
        if best := min(comparisons, key=lambda comparison: comparison.rank, default=None):
            return best.info, best.differences
    return None, ()


def format_compile_disabled_error(explanation: LookupExplanation) -> str:
    """Format the message of the `CompileDisabledError` for a miss."""
    lines = [
        f"{explanation.label} (key {explanation.digest[:8]}) is not cached, "
        "and compiling is off (PRIMKEY_NO_COMPILE)"
    ]
    if explanation.detail:
        lines.append(f"cause: {explanation.detail}")
    if nearest := explanation.nearest:
        lines.append(f"the nearest entry, {nearest.digest[:8]} ({nearest.label}), differs in")
        lines += (
            "  {}: cached {}, requested {}".format(
                path or "the key", *key_trees.format_difference(cached, requested)
            )
            for path, cached, requested in explanation.differences[:MAX_DIFFERENCES_IN_MESSAGE]
        )
        if (omitted_count := len(explanation.differences) - MAX_DIFFERENCES_IN_MESSAGE) > 0:
            lines.append(f"  and {omitted_count} more")
    elif not explanation.detail:
        lines.append("the cache holds no key of that type; `primkey warm` compiles ahead")
    return "\n".join(lines)


def _compare_candidates(
    candidates: list[LayerEntry], requested_tree: object
) -> Iterator[_Comparison]:
    """Compare each readable candidate of the same key type with `requested_tree`."""
    for layer_entry in candidates:
        try:
            info, _, tree, _ = layer_entry.inspect_entry()
        except (OSError, CacheError):
            continue
        if key_trees.has_same_type(tree, requested_tree):
            differences = tuple(serial.diff(tree, requested_tree))
            distance = sum(
                max(
                    key_trees.count_leaves(difference.left),
                    key_trees.count_leaves(difference.right),
                )
                for difference in differences
            )
            yield _Comparison((distance, -(info.last_used or 0)), info, differences)
