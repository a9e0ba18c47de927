"""The tables that map classes to their serialized names, schemas and encoders."""

from collections.abc import Callable
from enum import Enum, Flag
from typing import Any, Protocol

from . import wire
from .errors import FieldTypeError, FieldValueError
from .field import Field
from .wire import Encoded, Encoder


class Schema(Protocol):
    """The interface of `schema.RecordSchema`, which is built on the codecs that read `SCHEMAS`."""

    cls: type
    name: str
    declared_fields: tuple[Field, ...]
    local_names: dict[str, object]
    can_exceed_depth: bool

    def resolve_fields(self) -> tuple[Field, ...]: ...
    def install_interpreted_init(self) -> None: ...


CLASS_BY_NAME: dict[str, type] = {}
NAME_BY_CLASS: dict[type, str] = {}
SCHEMAS: dict[type, Schema] = {}
ENCODERS: dict[type, Encoder] = {}
"""The encoders for values without a declared type, by exact class."""
INHERITABLE_CLASSES: list[type] = []
"""The classes whose encoders also serve their subclasses."""
DERIVED_TABLES: list[dict[Any, Any]] = []
"""The caches that a new subclass of a record, or a redefined class, invalidates."""
REDEFINED_CLASSES: dict[type, str] = {}
"""The former name of each class that was replaced when its module ran again."""


def register_class(name: str, cls: type, encode: Encoder) -> None:
    """Register `cls` as `name`. Running a module or notebook cell again replaces its classes."""
    if not isinstance(name, str) or not name:
        actual = repr(name) if isinstance(name, str) else type(name).__name__
        raise TypeError(f'name must be a string such as "myapp.{cls.__name__}", got {actual}')
    if name in (wire.MAP_NAME, wire.SET_NAME, wire.ORDERED_MAP_NAME):
        raise ValueError(f"the name {name!r} is reserved by the format")
    if cls in ENCODERS or cls is object:
        raise ValueError(f"{cls.__name__} is already registered")
    previous = CLASS_BY_NAME.get(name)
    if previous is not None:
        previous_name = _get_qualified_name(previous)
        if previous_name != _get_qualified_name(cls) or "<locals>" in cls.__qualname__:
            raise ValueError(f"the name {name!r} already belongs to {previous_name}")
        REDEFINED_CLASSES[previous] = NAME_BY_CLASS.pop(previous)
        SCHEMAS.pop(previous, None)
        ENCODERS[previous] = _reject_redefined
    CLASS_BY_NAME[name] = cls
    NAME_BY_CLASS[cls] = name
    ENCODERS[cls] = encode
    has_record_base = any(base in SCHEMAS for base in cls.__mro__[1:])
    if has_record_base or previous is not None:
        for table in DERIVED_TABLES:
            table.clear()
    if has_record_base:
        # A compiled __init__ omits the depth check if its field types have no subclasses.
        for schema in list(SCHEMAS.values()):
            schema.install_interpreted_init()


def find_inherited_encoder(cls: type) -> Encoder | None:
    """Return the encoder of the nearest base of `cls` that was registered with its subclasses."""
    if not INHERITABLE_CLASSES:
        return None
    bases = [base for base in INHERITABLE_CLASSES if issubclass(cls, base)]
    # An abstract base class, such as os.PathLike, need not be in the method resolution order.
    return next((ENCODERS[base] for base in (*cls.__mro__, *bases) if base in bases), None)


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _reject_redefined(value: object) -> Encoded:
    raise FieldTypeError(f"{type(value).__name__} was defined again after this value was built")


def registered() -> dict[str, type]:
    """Return every record, named enum and registered class, by its serialized name."""
    return dict(CLASS_BY_NAME)


def named_enum[E: type[Enum]](name: str) -> Callable[[E], E]:
    """Register an enum as `name`, so that its members serialize without a declared field type."""

    def encode_member(member: object) -> Encoded:
        assert isinstance(member, Enum)
        return member, wire.pack_tagged_member(name, get_member_name(member))

    def register_enum(cls: E) -> E:
        register_class(name, cls, encode_member)
        return cls

    return register_enum


def get_member_name(member: Enum) -> str:
    """Return the serialized name of `member`: "A|B" for combined flags, and "" for no flag."""
    name, members = member._name_ or "", type(member).__members__
    if name in members:
        return name
    if isinstance(member, Flag):
        named_bits = 0
        for part in members.keys() & name.split("|"):
            named_bits |= members[part]._value_
        if named_bits == member._value_:
            return name
    raise FieldValueError(f"{member!r} has no name in {type(member).__name__}")
