"""Parse and format problems as text: primkey and oneDNN verbose logs, benchdnn and MIOpenDriver."""

from .attrs_formatter import format_attrs
from .labels import summary
from .primkey_verbose import format_line
from .problem import ParseError, Problem, SkippedWarning
from .reader import read_problems, read_text

__all__ = [
    "ParseError",
    "Problem",
    "SkippedWarning",
    "format_attrs",
    "format_line",
    "read_problems",
    "read_text",
    "summary",
]
