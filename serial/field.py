"""The description of one field of a record."""

import typing

NO_DEFAULT = object()


class Field:
    """One field of a record."""

    __slots__ = ("added", "default", "name", "type")

    # Callers pass `type` and `default` on to code that needs a specific type.
    def __init__(self, name: str, type: typing.Any, default: typing.Any, *, added: bool) -> None:
        self.name = name
        self.type = type
        self.default = default
        self.added = added

    @property
    def required(self) -> bool:
        """Whether the field has no default."""
        return self.default is NO_DEFAULT

    def __repr__(self) -> str:
        default = "" if self.required else f", default={self.default!r}, added={self.added}"
        return f"Field({self.name!r}, {self.type!r}{default})"
