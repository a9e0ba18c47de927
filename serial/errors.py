"""Errors that give the path of the invalid part of a nested value."""

from typing import Self

_MAX_QUOTED_LENGTH = 100


class DecodeError(ValueError):
    """The bytes are not the encoding of any valid value of the requested type."""

    def __init__(self, cause: str, path: str = "", offset: int | None = None) -> None:
        super().__init__(cause, path, offset)
        self.cause = cause
        self.path = path
        self.offset = offset

    def __str__(self) -> str:
        location = self.path
        if self.offset is not None:
            location = f"{location} (byte {self.offset})" if location else f"byte {self.offset}"
        return f"{location}: {self.cause}" if location else self.cause


class ValidationError(Exception):
    """A value does not match its declared type. Each enclosing container extends `path`."""

    record_name = ""
    path = ""

    def prepend_path(self, segment: str) -> Self:
        """Insert `segment`, such as ".dims" or "[2]", at the start of `path`, and return self."""
        self.path = segment + self.path
        return self

    def __str__(self) -> str:
        location = self.record_name + self.path
        return f"{location}: {self.args[0]}" if location else str(self.args[0])


class FieldTypeError(ValidationError, TypeError):
    """The type of the value has no encoding in this field."""

    is_type_mismatch = False  # a union reports any other error in preference to a mismatch


class FieldValueError(ValidationError, ValueError):
    """The value has the declared type, but has no encoding."""


class LimitError(FieldValueError):
    """The encoding would exceed `MAX_BYTES` or `MAX_DEPTH`."""


_TYPE_DESCRIPTIONS = {
    type(None): "None",
    bool: "a bool",
    int: "an integer",
    float: "a float",
    str: "a string",
    bytes: "bytes",
}


def describe_type(cls: type) -> str:
    """Return a noun phrase for an instance of `cls`, such as "an integer"."""
    name = cls.__name__
    return _TYPE_DESCRIPTIONS.get(cls) or f"{'an' if name[:1] in 'AEIOaeio' else 'a'} {name}"


def make_type_error(expected: str, value: object) -> FieldTypeError:
    """Return the error for a `value` that is not of the type that `expected` describes."""
    error = FieldTypeError(f"expected {expected}, got {describe_type(type(value))}")
    error.is_type_mismatch = True
    return error


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[: _MAX_QUOTED_LENGTH - 3]}..."


def quote_value(value: object) -> str:
    """Return `repr(value)`, truncated. A container must have passed the size limit already."""
    if isinstance(value, str | bytes) and len(value) > _MAX_QUOTED_LENGTH:
        value = value[:_MAX_QUOTED_LENGTH]
    return _truncate_text(repr(value))


def format_key_segment(key: object) -> str:
    """Return the path segment of the map key `key`, such as "[dst]"."""
    name = getattr(key, "_name_", key)
    is_identifier = isinstance(name, str) and name.isidentifier()
    return f"[{_truncate_text(str(name)) if is_identifier else quote_value(key)}]"
