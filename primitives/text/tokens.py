"""Parse and format the tokens that all text formats share: numbers, shapes and enum names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from primkey.primitives.keys import Arg, DataType

Dims = tuple[int, ...]

FLOAT_PATTERN = r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf|nan)"

# The arguments that oneDNN prints under another name than the `Arg` member's.
ONEDNN_ARG_NAMES = {
    **dict.fromkeys((Arg.weights2, Arg.weights1, Arg.weights0), "wei"),
    Arg.diff_weights: "diff_wei",
    Arg.dw_dst: "attr_post_op_dw_dst",
    Arg.dw_weights: "attr_post_op_dw_wei",
}
_ARGS_BY_ONEDNN_NAME = {"src": Arg.src0} | {name: arg for arg, name in ONEDNN_ARG_NAMES.items()}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def parse_choice[T](description: str, text: str, choices: Mapping[str, T]) -> T:
    """Return `choices[text]`. `description` names the token in the error message."""
    if text not in choices:
        raise ValueError(f"unknown {description} {text!r}; expected one of {', '.join(choices)}")
    return choices[text]


def parse_enum[E: StrEnum](description: str, text: str, enum_type: type[E]) -> E:
    """Return the member of `enum_type` whose name is `text`."""
    return parse_choice(description, text, enum_type.__members__)


def parse_dtype(text: str) -> DataType:
    """Parse the name of a data type, such as "bf16"."""
    return parse_enum("data type", text, DataType)


def parse_optional_dtype(text: str) -> DataType | None:
    """Parse the name of a data type. Return None if `text` is "undef"."""
    return None if text == "undef" else parse_dtype(text)


def parse_arg(text: str) -> Arg:
    """Parse the name of a primitive's argument, as oneDNN or `Arg` spells it."""
    return _ARGS_BY_ONEDNN_NAME.get(text) or parse_enum("argument", text, Arg)


def parse_bool(text: str) -> bool:
    """Parse "true", "false", "1" or "0", ignoring case."""
    return parse_choice("boolean", text.lower(), _BOOLEANS)


def parse_int(text: str) -> int:
    """Parse a decimal integer."""
    if not re.fullmatch(r"-?[0-9]{1,19}", text):
        raise ValueError(f"expected an integer of up to 19 digits, got {text!r}")
    return int(text)


def parse_float(text: str) -> float:
    """Parse a decimal number, "inf" or "nan"."""
    if not re.fullmatch(FLOAT_PATTERN, text):
        raise ValueError(f"expected a number, got {text!r}")
    return float(text)


def parse_dims(text: str) -> Dims:
    """Parse sizes or strides, such as "8x768"."""
    return tuple(map(parse_int, text.split("x")))


def format_dims(dims: Iterable[int]) -> str:
    """Format sizes or strides, such as "8x768"."""
    return "x".join(map(str, dims))


def format_float(value: float) -> str:
    """Return the shortest text that parses to `value`."""
    return repr(value).removesuffix(".0")


def check_field_count(description: str, fields: Sequence[str], max_count: int) -> None:
    """Raise ValueError if the item `description` has more than `max_count` `fields`."""
    if len(fields) > max_count:
        raise ValueError(
            f"{description} has too many fields, starting at {fields[max_count]!r}: "
            f"expected at most {max_count}, got {len(fields)}"
        )


def split_list(text: str) -> list[list[str]]:
    """Split `text` into items at "+", except in an exponent like 1e+06, and each item at ":"."""
    return [item.split(":") for item in re.split(r"\+(?![0-9.])", text)]


def fill_defaults(description: str, fields: list[str], *defaults: str) -> list[str]:
    """Return `fields`, extended by the `defaults` of the omitted trailing fields."""
    check_field_count(description, fields, len(defaults))
    return [*fields, *defaults[len(fields) :]]
