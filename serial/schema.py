"""The fields of a record class, and the `__init__` that validates and encodes them in one pass.

A record stores its encoding in `_body`, which an enclosing record copies into its own. Annotations
are resolved on first use. The first instances of a class are built by a loop over the fields. The
loop is then unrolled and compiled, which takes about a millisecond per class.
"""

import os
import typing
from _thread import RLock
from collections.abc import Callable, Mapping
from contextlib import suppress

from . import wire
from .codec import Codec, compute_max_depth, make_codec
from .errors import FieldValueError, LimitError, ValidationError
from .field import NO_DEFAULT, Field
from .hints import resolve_forward_references
from .limits import DEPTH_MESSAGE, check_body_limits
from .registry import SCHEMAS
from .wire import Encoded

COMPILE_THRESHOLD = 50
"""The number of instances of a class that are built before its `__init__` is compiled."""

_RESOLVE_LOCK = RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from another thread
    os.register_at_fork(
        before=_RESOLVE_LOCK.acquire,
        after_in_parent=_RESOLVE_LOCK.release,
        after_in_child=_RESOLVE_LOCK.release,
    )


class RecordSchema:
    """The fields and codecs of the record class `cls`, whose serialized name is `name`.

    `local_names` are the local variables where `cls` is defined, for its forward references.
    """

    def __init__(
        self,
        cls: type,
        name: str,
        declared_fields: tuple[Field, ...],
        local_names: Mapping[str, object],
    ) -> None:
        self.cls = cls
        self.name = name
        self.declared_fields = declared_fields
        nested_classes = {key: value for key, value in vars(cls).items() if isinstance(value, type)}
        self.local_names = {**nested_classes, **local_names, cls.__name__: cls}
        self._fields: tuple[Field, ...] | None = None
        self.codecs: list[Codec] = []
        self.default_bodies: list[bytes | None] = []
        self.can_exceed_depth = True  # until `_compile_init` proves otherwise
        self.instance_count = 0  # not counted past COMPILE_THRESHOLD + 1

    def resolve_fields(self) -> tuple[Field, ...]:
        """Return the fields, with their types resolved and their defaults normalized."""
        if self._fields is None:
            with _RESOLVE_LOCK:
                self._fields = self._build_codecs() if self._fields is None else self._fields
        return self._fields

    def _resolve_field_type(self, field: Field) -> object:
        """Evaluate the annotation of `field` in the scope of the class that declares it."""
        bases = (SCHEMAS[base] for base in reversed(self.cls.__mro__) if base in SCHEMAS)
        owner = next((base for base in bases if field in base.declared_fields), self)
        hint = resolve_forward_references(field.type, owner.cls.__module__, owner.local_names)
        return typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Annotated else hint

    def _build_codecs(self) -> tuple[Field, ...]:
        """Build the codec and the encoded default of each field, and return the resolved fields."""
        fields, codecs, default_bodies = [], [], []
        for field in self.declared_fields:
            try:
                hint = self._resolve_field_type(field)
                codec = make_codec(hint)
            except (NameError, TypeError) as error:
                raise TypeError(f"{self.cls.__name__}.{field.name}: {error}") from None
            except RecursionError:
                cause = f"{field.type} contains itself, but only a record may be recursive"
                raise TypeError(f"{self.cls.__name__}.{field.name}: {cause}") from None
            default, body = NO_DEFAULT, None
            if not field.required:
                default, body = self._encode_value(field, codec, field.default)
            fields.append(Field(field.name, hint, default, added=field.added))
            codecs.append(codec)
            default_bodies.append(body)
        self.codecs, self.default_bodies = codecs, default_bodies
        self._declare_attributes()
        return tuple(fields)

    def _declare_attributes(self) -> None:
        """Set each attribute once on a temporary instance, which makes later reads 3 times faster.

        CPython specializes the read of an attribute only if its name is in the shared keys of
        the class. Assigning a whole `__dict__`, as `__init__` does, adds no name to them.
        """
        with suppress(TypeError, AttributeError):  # an abstract class, or an inherited property
            instance: object = object.__new__(self.cls)
            for name in ("_body", *(field.name for field in self.declared_fields)):
                object.__setattr__(instance, name, None)

    def _encode_value(self, field: Field, codec: Codec, value: object) -> Encoded:
        """Return `codec.encode(value)`, and add the record and `field` to any error."""
        try:
            return codec.encode(value)
        except ValidationError as validation_error:
            error = validation_error
        except RecursionError:
            error = LimitError(DEPTH_MESSAGE)
        error.record_name = self.cls.__name__
        raise error.prepend_path(f".{field.name}") from None

    def _encode_entry(self, values: dict[str, object], index: int) -> bytes:
        """Return the name and body of field `index`, and normalize its item in `values`.

        The entry of an added field is empty at its default.
        """
        field, codec = self.resolve_fields()[index], self.codecs[index]
        values[field.name], body = self._encode_value(field, codec, values[field.name])
        is_omitted = field.added and body == self.default_bodies[index]
        return b"" if is_omitted else wire.pack_builtin(field.name) + body

    def _check_idempotence(self, instance: object, values: dict[str, object]) -> None:
        """Raise if a second `__post_init__` changes `values`, the attributes of `instance`.

        `replace`, pickle and the decoder all pass normalized values to the constructor again.
        """
        normalized = dict(values)
        instance.__post_init__()  # type: ignore[attr-defined]
        for index, field in enumerate(self.resolve_fields()):
            if values[field.name] is not normalized[field.name] and (
                self._encode_entry(values, index) != self._encode_entry(normalized, index)
            ):
                raise FieldValueError(
                    f"{self.cls.__name__}.{field.name}: __post_init__ must be idempotent, "
                    "but it changed the normalized value again"
                )

    def _initialize_instance(self, instance: object, values: dict[str, object]) -> None:
        """Initialize `instance` from `values` in a loop, as the compiled `__init__` does."""
        fields = self.resolve_fields()
        entries = [self._encode_entry(values, index) for index in range(len(fields))]
        object.__setattr__(instance, "__dict__", values)
        if post_init := getattr(self.cls, "__post_init__", None):
            original = dict(values)
            post_init(instance)
            changed = [i for i, f in enumerate(fields) if values[f.name] is not original[f.name]]
            for index in changed:
                entries[index] = self._encode_entry(values, index)
            if changed:
                self._check_idempotence(instance, values)
        entries = [entry for entry in entries if entry]
        body = values["_body"] = wire.pack_named_prefix(self.name, len(entries)) + b"".join(entries)
        check_body_limits(body)

    def install_interpreted_init(self) -> None:
        """Give the class an `__init__` that compiles itself after `COMPILE_THRESHOLD` calls."""

        def __init__(instance: object, /, *args: object, **kwargs: object) -> None:
            values = {field.name: field.default for field in self.resolve_fields()}
            arguments = dict(zip(values, args, strict=False), **kwargs)
            values |= arguments
            self.instance_count += 1
            if (
                self.instance_count <= COMPILE_THRESHOLD
                and len(arguments) == len(args) + len(kwargs)
                and len(values) == len(self.declared_fields)
                and all(value is not NO_DEFAULT for value in values.values())
            ):
                self._initialize_instance(instance, values)
            else:  # for invalid arguments, this raises Python's usual TypeError
                init = self.cls.__init__ = self._compile_init()  # type: ignore[misc]
                init(instance, *args, **kwargs)

        self.can_exceed_depth = True
        self.cls.__init__ = __init__  # type: ignore[misc]

    def _generate_field_encoding(self, index: int, namespace: dict[str, object]) -> list[str]:
        """Return source lines that set `_entry{index}`, and add their globals to `namespace`."""
        field, codec = self.resolve_fields()[index], self.codecs[index]
        name, entry, key = field.name, f"_entry{index}", wire.pack_builtin(field.name)
        namespace[f"_encode{index}"] = codec.encode
        fast_paths = []
        for option_index, option in enumerate(codec.options or (codec,)):
            cls, members = f"_class{index}_{option_index}", f"_members{index}_{option_index}"
            namespace[cls], namespace[members] = option.exact_class, option.member_cache
            has_class = f"_type({name}) is {cls}"
            if option.exact_class in SCHEMAS:
                fast_paths.append(f"if {has_class}: _body = {name}._body")
            elif option.exact_class in (bool, int, float):  # the codec replaces a NaN
                fast_paths.append(f"if {has_class} and {name} == {name}: _body = _pack({name})")
            elif option.member_cache is not None:
                is_cached = f"{has_class} and (_cached := {members}.get({name}._name_))"
                fast_paths.append(f"if {is_cached}: _body = _cached[1]")
                is_name = f"_type({name}) is _str and {name} in {members}"
                fast_paths.append(f"if {is_name}: {name}, _body = {members}[{name}]")
        general_path = f"{name}, _body = _encode{index}({name})"
        if fast_paths:
            lines = [fast_paths[0], *(f"el{line}" for line in fast_paths[1:])]
            lines.append(f"else: {general_path}")
        else:
            lines = [general_path]
        default_body = self.default_bodies[index]
        omit_default = f"b'' if _body == {default_body!r} else " if field.added else ""
        lines += [f"_values[{name!r}] = {name}", f"{entry} = {omit_default}{key!r} + _body"]
        if default_body is None:
            return lines
        namespace[f"_default{index}"] = field.default
        default_entry = b"" if field.added else key + default_body
        return [
            f"if {name} is _default{index}: {entry} = {default_entry!r}",
            "else:",
            *(f" {line}" for line in lines),
        ]

    def _compile_init(self) -> Callable[..., None]:
        """Generate and compile an `__init__` with the loop over the fields unrolled."""
        fields = self.resolve_fields()
        added_count = sum(field.added for field in fields)
        # Field names never start with an underscore, so they cannot shadow these.
        namespace: dict[str, object] = {
            "_type": type,
            "_len": len,
            "_str": str,
            "_pack": wire.pack_builtin,
            "_join": b"".join,
            "_setattr": object.__setattr__,
            "_errors": (ValidationError, RecursionError, OverflowError),
            "_defaults": {field.name: field.default for field in fields},
            "_initialize_instance": self._initialize_instance,
            "_encode_entry": self._encode_entry,
            "_check_idempotence": self._check_idempotence,
            "_check_body_limits": check_body_limits,
            "_prefixes": [
                wire.pack_named_prefix(self.name, len(fields) - omitted_count)
                for omitted_count in range(added_count + 1)
            ],
            "_post_init": getattr(self.cls, "__post_init__", None),
        }
        encode_lines, reencode_lines = [], []
        for index, field in enumerate(fields):
            encode_lines += self._generate_field_encoding(index, namespace)
            reencode = f"_entry{index} = _encode_entry(_values, {index}); _changed = True"
            reencode_lines.append(f"if _values[{field.name!r}] is not {field.name}: {reencode}")

        post_init_lines = [
            "_post_init(_self)",
            "_changed = False",
            *reencode_lines,
            "if _changed: _check_idempotence(_self, _values)",
        ]
        # Each level of nesting takes a byte, so a body of at most MAX_DEPTH bytes is valid.
        self.can_exceed_depth = compute_max_depth(self.cls) > wire.MAX_DEPTH
        max_unchecked_size = wire.MAX_DEPTH if self.can_exceed_depth else wire.MAX_BODY_BYTES
        values = "{" + ", ".join(f"{field.name!r}: {field.name}" for field in fields) + "}"
        omitted_terms = [f"(not _entry{i})" for i, field in enumerate(fields) if field.added]
        prefix = f"_prefixes[{' + '.join(omitted_terms) or 0}]"
        entries = ", ".join(f"_entry{index}" for index in range(len(fields)))
        lines = [
            f"def __init__(_self, {', '.join(field.name for field in fields)}):",
            "_values = _defaults.copy()",
            "try:",
            *(f" {line}" for line in encode_lines or ["pass"]),
            # The loop raises the same error again, with the name of the field.
            f"except _errors: return _initialize_instance(_self, {values})",
            "_setattr(_self, '__dict__', _values)",
            *(post_init_lines if namespace["_post_init"] else []),
            f"_values['_body'] = _body = _join(({prefix}, {entries}))",
            f"if _len(_body) > {max_unchecked_size}: _check_body_limits(_body)",
        ]
        exec("\n ".join(lines), namespace)
        init = typing.cast(Callable[..., None], namespace["__init__"])
        init.__defaults__ = tuple(field.default for field in fields if not field.required)
        init.__qualname__ = f"{self.cls.__qualname__}.__init__"
        return init
