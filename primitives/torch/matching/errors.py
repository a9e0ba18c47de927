"""The errors that say why code keeps running on PyTorch's operators."""

from __future__ import annotations

from typing import NoReturn


class UnmatchedError(Exception):
    """No norm call can replace the code. The message is the reason that `patch` reports."""


class RecordingAbortedError(BaseException):
    """Aborts a recording. The recorded code's `except Exception` must not catch it."""


def raise_unmatched(reason: str) -> NoReturn:
    """Stop the recording. `reason` becomes the message of an `UnmatchedError`."""
    raise RecordingAbortedError(reason)
