"""Immutable records with exactly one byte encoding, and digests of those bytes."""

from .compare import MISSING, Difference, diff
from .decode import Deserializer, deserialize
from .encode import Stream, digest, serialize
from .errors import DecodeError
from .frozen import FrozenMap, OrderedMap
from .limits import extend_size_limit
from .raw import Annotation, RawRecord, annotate, describe
from .records import Field, added, fields, is_record, record, replace
from .registry import named_enum, registered
from .wire import FORMAT_VERSION, MAX_BYTES, MAX_DEPTH

__all__ = [
    "FORMAT_VERSION",
    "MAX_BYTES",
    "MAX_DEPTH",
    "MISSING",
    "Annotation",
    "DecodeError",
    "Deserializer",
    "Difference",
    "Field",
    "FrozenMap",
    "OrderedMap",
    "RawRecord",
    "Stream",
    "added",
    "annotate",
    "describe",
    "deserialize",
    "diff",
    "digest",
    "extend_size_limit",
    "fields",
    "is_record",
    "named_enum",
    "record",
    "registered",
    "replace",
    "serialize",
]
