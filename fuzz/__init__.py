"""Hypothesis strategies and properties for records, primkey's or your own.

Needs the `fuzz` extra. Import `primkey.fuzz.keys` as well for primkey's own keys.
"""

from .properties import (
    check_bytes,
    check_changed_field,
    check_equality,
    check_round_trip,
)
from .strategies import mutations, records, start_from, values, with_field_changed

__all__ = [
    "check_bytes",
    "check_changed_field",
    "check_equality",
    "check_round_trip",
    "mutations",
    "records",
    "start_from",
    "values",
    "with_field_changed",
]
