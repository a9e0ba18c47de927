"""The exception for invalid shapes, and the validation helpers that the keys share."""

from collections.abc import Collection

INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


class ShapeError(ValueError):
    """A size, rank or layout is invalid, or inconsistent with another argument."""


def check_choice(name: str, actual: str, choices: Collection[str]) -> None:
    """Raise `ValueError` unless the enum member `actual` of parameter `name` is in `choices`."""
    if actual not in choices:
        *others, last = choices
        expected = f"{', '.join(others)} or {last}" if others else last
        raise ValueError(f"{name} must be {expected}, got {actual}")


def check_range(name: str, actual: int, low: int = 0, high: int = INT32_MAX) -> None:
    """Raise `ValueError` unless the value `actual` of parameter `name` is in [`low`, `high`]."""
    if not low <= actual <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {actual}")
