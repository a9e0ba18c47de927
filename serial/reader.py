"""Decoding of records directly from their bytes, without building maps or encoding them again.

A record keeps its slice of the input as its body, so the reader proves that slice canonical, one
*entry* at a time: the name of a field and its value. No entry is a prefix of another, so input that
starts with a known entry holds exactly that entry. Two are known for each field: that of its
default, and that of the previous record, whose value is then shared. Any other value is accepted if
it encodes to its own bytes.

Invalid input raises an arbitrary exception, and `decode` then finds the cause with the slow parser.
"""

import math
import struct
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, cast

from msgpack import Unpacker

from . import wire
from .codec import SEQUENCE_ORIGINS, Codec, compute_max_depth
from .construct import construct_named_value
from .field import Field
from .hints import UNION_ORIGINS, split_hint
from .registry import CLASS_BY_NAME, DERIVED_TABLES, SCHEMAS
from .schema import COMPILE_THRESHOLD, RecordSchema

MAX_SHARED_ENTRY_BYTES = 1024
"""The size of the largest entry that a field keeps for the next record."""

_FIXMAP, _FIXARRAY, _FIXSTR, _STR8, _MAP16 = 0x80, 0x90, 0xA0, 0xD9, 0xDE
_MAX_FIXSTR_SIZE = 31

type _ReadRecord = Callable[[bytes, int, int, Unpacker], tuple[Any, int]]
"""Takes the data, the offsets of a record and of its first field; returns it and its end."""

_READER_BY_PREFIX: dict[bytes, _ReadRecord] = {}
"""The reader for each start of a record: its map header and its name."""
DERIVED_TABLES.append(_READER_BY_PREFIX)


def _can_start_with_record(hint: object) -> bool:
    """Return whether a value declared as `hint` may be a record, or an array of them."""
    origin, args = split_hint(hint)
    if origin in (*UNION_ORIGINS, *SEQUENCE_ORIGINS) and args:
        return any(map(_can_start_with_record, args))
    return origin in SCHEMAS or origin in (object, Any, *SEQUENCE_ORIGINS)


class _FieldReader:
    """Reads the entries of `field` that are not known."""

    __slots__ = (
        "can_hold_records",
        "encode",
        "key",
        "max_shared_size",
        "omitted_body",
        "previous",
        "record_class",
    )

    def __init__(self, field: Field, codec: Codec, default_body: bytes | None) -> None:
        self.encode = codec.encode
        self.can_hold_records = _can_start_with_record(field.type)
        self.key = wire.pack_builtin(field.name)
        self.omitted_body = default_body if field.added else None
        self.record_class = None if field.added else codec.exact_class
        # Every type that may hold a mutable object has an unbounded depth.
        is_immutable = math.isfinite(compute_max_depth(field.type))
        self.max_shared_size = MAX_SHARED_ENTRY_BYTES if is_immutable else 0
        # One attribute, so that another thread never sees an entry with the wrong value.
        self.previous: tuple[bytes | tuple[()], object] = (), None  # startswith(()) is false

    def read_entry(self, data: bytes, start: int, unpacker: Unpacker) -> tuple[object, int]:
        """Return the validated value of the entry at `start`, and its end."""
        key = self.key
        value_start = start + len(key)
        if self.can_hold_records and (nested := _read_records(data, value_start, unpacker)):
            value = nested[0]
            if type(value) is self.record_class:
                body = nested[0]._body
            else:
                value, body = self.encode(value)
        else:
            unpacker.read_bytes(value_start - unpacker.tell())
            value, body = self.encode(unpacker.unpack())
        entry = key + body
        if not data.startswith(entry, start) or body == self.omitted_body:
            raise ValueError("the entry is not canonical")
        size = len(entry)
        if size <= self.max_shared_size:
            self.previous = entry, value
        return value, start + size


def _compile_reader(schema: RecordSchema, added_count: int) -> _ReadRecord:
    """Generate the reader for records of `schema` that have `added_count` of its added fields."""
    fields = schema.resolve_fields()
    namespace: dict[str, object] = {
        "cls": schema.cls,
        "create_instance": object.__new__,
        "set_attribute": object.__setattr__,
        "unpack_float": struct.Struct(">d").unpack_from,
        "defaults": {field.name: field.default for field in fields},
        "default_values": tuple(field.default for field in fields),
        "post_init": getattr(schema.cls, "__post_init__", None),
    }
    field_lines: list[str] = []
    default_tail: bytes | None = b""  # the entries of all later fields, if they have defaults
    for index, field in reversed(list(enumerate(fields))):
        if field.added and not added_count:
            continue
        default_body = schema.default_bodies[index]
        reader = namespace[f"reader{index}"] = _FieldReader(
            field, schema.codecs[index], default_body
        )
        lines = _generate_entry_reading(schema, index, reader, namespace)
        if default_tail:
            lines.append(f"{_generate_skip(default_tail)}; break")
        if field.added:
            condition = f"if unread_count and data.startswith({reader.key!r}, position):"
            lines = [condition, " unread_count -= 1", *(f" {line}" for line in lines)]
            default_tail = None
        elif default_body is None:
            default_tail = None
        else:
            default_entry = reader.key + default_body
            lines = [_generate_skip(default_entry), "else:", *(f" {line}" for line in lines)]
            default_tail = None if default_tail is None else default_entry + default_tail
        field_lines[:0] = lines

    variables = "".join(f"value{index}, " for index in range(len(fields)))
    changes = [f"values[{field.name!r}] is not value{i}" for i, field in enumerate(fields)]
    post_init_lines = [
        "post_init(instance)",
        # Normalization may have replaced a value with an equal one, which the constructor decides.
        f"if {' or '.join(changes) or False}:",
        f" instance = cls({variables})",
        " if instance._body != data[start:position]: raise ValueError('not normalized')",
    ]
    lines = [
        "def read_record(data, start, position, unpacker):",
        "values = defaults.copy()",
        f"({variables}) = default_values",
        f"unread_count = {added_count}",
        "while True:",
        *(f" {line}" for line in field_lines),
        " break",
        "if unread_count: raise ValueError('an added field is unknown')",
        "instance = create_instance(cls)",
        "set_attribute(instance, '__dict__', values)",
        *(post_init_lines if namespace["post_init"] else []),
        "values['_body'] = data[start:position]",
        "return instance, position",
    ]
    exec("\n ".join(lines), namespace)
    return cast(_ReadRecord, namespace["read_record"])


def _generate_entry_reading(
    schema: RecordSchema, index: int, reader: _FieldReader, namespace: dict[str, object]
) -> list[str]:
    """Return source lines that read field `index`, and add their globals to `namespace`."""
    field, codec = schema.resolve_fields()[index], schema.codecs[index]
    key, value = reader.key, f"value{index}"
    value_start = f"position + {len(key)}"
    branches = ["if data.startswith(entry, position): position += len(entry)"]
    # Only `read_entry` rejects an added field at its default.
    for option in () if field.added else codec.options or (codec,):
        cls = option.exact_class
        if cls is float:
            marker = key + wire.CANONICAL_NAN[:1]
            number = f"({value} := unpack_float(data, {value_start} + 1)[0])"
            is_float = f"data.startswith({marker!r}, position) and {number} == {value}"
            branches.append(f"elif {is_float}: position += {len(key) + len(wire.CANONICAL_NAN)}")
        elif option.member_cache is not None:
            namespace[f"members{index}"] = {
                key + body: member for member, body in map(option.encode, cast(Iterable[Enum], cls))
            }
            entry = (
                f"data[position : {value_start} + 1 + (data[{value_start}] & {_MAX_FIXSTR_SIZE})]"
            )
            branches.append(
                f"elif (entry := {entry}) in members{index}:"
                f" {value} = members{index}[entry]; position += len(entry)"
            )
    return [
        f"entry, {value} = reader{index}.previous",
        *branches,
        f"else: {value}, position = reader{index}.read_entry(data, position, unpacker)",
        f"values[{field.name!r}] = {value}",
    ]


def _generate_skip(entries: bytes) -> str:
    """Return a source line that advances past `entries` if the input continues with them."""
    return f"if data.startswith({entries!r}, position): position += {len(entries)}"


def _add_reader(prefix: bytes, name: bytes) -> _ReadRecord | None:
    """Compile and return the reader for `prefix`, if that starts a record called `name`."""
    schema = SCHEMAS.get(CLASS_BY_NAME.get(name.decode(), object))
    if (
        not isinstance(schema, RecordSchema)
        or schema.instance_count <= COMPILE_THRESHOLD  # until then, the constructor costs less
        or any("__new__" in vars(base) for base in schema.cls.__mro__[:-1])
    ):
        return None
    fields = schema.resolve_fields()
    min_count = sum(not field.added for field in fields)
    for count in range(min_count, len(fields) + 1):
        if prefix == wire.pack_named_prefix(schema.name, count):
            reader = _READER_BY_PREFIX[prefix] = _compile_reader(schema, count - min_count)
            return reader
    return None


def _read_records(data: bytes, start: int, unpacker: Unpacker) -> tuple[Any, int] | None:
    """Return the record at `start`, or the short array that begins with one, and its end.

    Return None, without advancing `unpacker`, for any other value or a record without a reader.
    """
    marker = data[start]
    if _FIXMAP < marker < _FIXARRAY or marker == _MAP16:
        name_start = start + (6 if marker == _MAP16 else 4)
        name_size = data[name_start - 1] - _FIXSTR
        if name_size == _STR8 - _FIXSTR:
            name_size, name_start = data[name_start], name_start + 1
        elif name_size > _MAX_FIXSTR_SIZE:
            return None
        name_end = name_start + name_size
        prefix = data[start:name_end]
        read = _READER_BY_PREFIX.get(prefix) or _add_reader(prefix, data[name_start:name_end])
        return read(data, start, name_end, unpacker) if read else None
    if not (_FIXARRAY < marker < _FIXSTR and _FIXMAP < data[start + 1] < _FIXARRAY):
        return None
    items: list[object] = []
    position = start + 1
    for _ in range(marker - _FIXARRAY):
        if nested := _read_records(data, position, unpacker):
            item, position = nested
        elif not items:
            return None
        else:
            unpacker.read_bytes(position - unpacker.tell())
            item, position = unpacker.unpack(), unpacker.tell()
        items.append(item)
    return tuple(items), position


def read_message(data: bytes) -> object:
    """Return the value of the message `data`. The caller must check that it encodes to `data`."""
    unpacker = Unpacker(
        use_list=False, object_hook=construct_named_value, max_buffer_size=len(data)
    )
    unpacker.feed(data)
    nested = _read_records(data, len(wire.HEADER), unpacker)
    return nested[0] if nested else unpacker.unpack()[1]
