"""Reads the parameters of a function that is being decorated."""

import inspect
import sys
from collections.abc import Callable


def read_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `function` itself, even if its annotations cannot be evaluated."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=False, annotation_format=Format.FORWARDREF
        )
    else:
        return inspect.signature(function, follow_wrapped=False)
