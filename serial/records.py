"""`@record`: a frozen class whose equality, hash and bytes all derive from one list of fields."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, Protocol, cast, dataclass_transform

from .field import NO_DEFAULT, Field
from .hints import is_class_variable, read_annotations
from .registry import SCHEMAS, register_class
from .schema import RecordSchema
from .wire import Encoded

if TYPE_CHECKING:
    from inspect import Signature

    class _Record(Protocol):
        _body: bytes

        @property
        def __match_args__(self) -> tuple[str, ...]: ...


__all__ = ["Field", "added", "fields", "is_record", "record", "replace"]


class _AddedDefault:
    def __init__(self, default: object) -> None:
        self.default = default


def added[T](default: T) -> T:
    """Declare a field that was added to a record after instances were stored.

    The field is omitted from the bytes when it equals `default`, so stored bytes and digests stay
    valid. `default` is therefore part of the format: to change it, give the record a new name.
    """
    return cast(T, _AddedDefault(default))


@dataclass_transform(frozen_default=True)
def record[T](name: str) -> Callable[[type[T]], type[T]]:
    """Turn a class of annotated fields into a frozen record whose serialized name is `name`.

    `__post_init__`, if the class has one, runs on every instance, decoded ones included. It may
    raise, or normalize a field with `object.__setattr__`.
    """
    if not isinstance(name, str):
        raise TypeError('a record needs a name: write @record("myapp.Name")')

    def make_record(cls: type[T]) -> type[T]:
        for attribute in ("__slots__", "__init__", "__eq__", "__hash__", "__setattr__"):
            if attribute in vars(cls):
                raise TypeError(f"{cls.__name__} is a record, so it cannot define {attribute}")
        frame = sys._getframe(1)
        local_names = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
        declared_fields = _collect_fields(cls)
        register_class(name, cls, _encode_record)
        for field in declared_fields:
            if field.name in vars(cls):
                delattr(cls, field.name)
        schema = SCHEMAS[cls] = RecordSchema(cls, name, declared_fields, local_names)
        schema.install_interpreted_init()
        attributes = {
            **_RECORD_ATTRIBUTES,
            "__match_args__": tuple(field.name for field in declared_fields),
        }
        if "__repr__" not in vars(cls):
            attributes["__repr__"] = _format_record
        for attribute, value in attributes.items():
            setattr(cls, attribute, value)
        return cls

    return make_record


def _collect_fields(cls: type) -> tuple[Field, ...]:
    """Return the unresolved fields of `cls`, starting with those of its base records."""
    fields_by_name: dict[str, Field] = {}
    for base in reversed(cls.__mro__[1:]):
        if base in SCHEMAS:
            fields_by_name |= {field.name: field for field in SCHEMAS[base].declared_fields}
    for name, hint in read_annotations(cls).items():
        if is_class_variable(hint):
            continue
        if name.startswith("_"):
            raise TypeError(f"{cls.__name__}.{name}: a field name cannot start with _")
        default = vars(cls).get(name, NO_DEFAULT)
        if type(default) is _AddedDefault:
            fields_by_name[name] = Field(name, hint, default.default, added=True)
        else:
            fields_by_name[name] = Field(name, hint, default, added=False)
    follows_default = False
    for field in fields_by_name.values():
        if follows_default and field.required:
            raise TypeError(
                f"{cls.__name__}.{field.name} needs a default, because it follows a field with one"
            )
        follows_default = not field.required
    return tuple(fields_by_name.values())


def is_record(obj: object) -> bool:
    """Return whether `obj` is a record class or an instance of one."""
    return (obj if isinstance(obj, type) else type(obj)) in SCHEMAS


def fields(cls: object) -> tuple[Field, ...]:
    """Return the fields of the record class or instance `cls`, in serialization order."""
    cls = cls if isinstance(cls, type) else type(cls)
    if cls not in SCHEMAS:
        raise TypeError(f"{cls.__name__} is not a record")
    return SCHEMAS[cls].resolve_fields()


def replace[T](obj: T, /, **changes: object) -> T:
    """Return a validated copy of the record `obj`, with the fields in `changes` replaced."""
    values = {field.name: getattr(obj, field.name) for field in fields(obj)}
    return type(obj)(**(values | changes))


def _encode_record(value: object) -> Encoded:
    return value, value._body  # type: ignore[attr-defined]


def _compare_records(self: "_Record", other: "_Record") -> object:
    return self._body == other._body if type(other) is type(self) else NotImplemented


def _hash_record(self: "_Record") -> int:
    return hash(self._body)


def _format_record(self: "_Record") -> str:
    arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
    return f"{type(self).__name__}({arguments})"


def _reject_mutation(self: object, name: str, value: object = None) -> NoReturn:
    raise AttributeError(f"{type(self).__name__} is frozen; use replace(obj, {name}=...)")


def _reduce_record(self: "_Record") -> tuple[type, tuple[object, ...]]:
    return type(self), tuple(getattr(self, name) for name in self.__match_args__)


def _return_self[T](self: T, memo: object = None) -> T:
    return self


class _SignatureDescriptor:
    """Shows the fields to `help` and editors, even before `__init__` has been compiled."""

    def __get__(self, instance: object, owner: type) -> "Signature | None":
        from inspect import Parameter, Signature

        if instance is not None or owner not in SCHEMAS:
            return None
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return Signature(
            [
                Parameter(f.name, kind, default=Parameter.empty if f.required else f.default)
                for f in fields(owner)
            ]
        )


_RECORD_ATTRIBUTES: dict[str, object] = {
    "__eq__": _compare_records,
    "__hash__": _hash_record,
    "__setattr__": _reject_mutation,
    "__delattr__": _reject_mutation,
    "__reduce__": _reduce_record,
    "__copy__": _return_self,
    "__deepcopy__": _return_self,
    "__replace__": replace,
    "__signature__": _SignatureDescriptor(),
    "_digest": None,
}
