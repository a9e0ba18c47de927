"""Properties of every key and byte string.

A failed check raises an `AssertionError` that names the field and shows both of its values.
"""

import copy
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128_digest

from primkey.serial import (
    DecodeError,
    FrozenMap,
    OrderedMap,
    annotate,
    describe,
    deserialize,
    diff,
    digest,
    fields,
    is_record,
    serialize,
)
from primkey.serial.structs import ATTRIBUTES_KEY

from .reference import find_difference

if TYPE_CHECKING:
    from typing_extensions import TypeForm


def _describe_difference(a: object, b: object) -> str:
    """Return the first field in which `a` and `b`, or else their bytes, differ."""
    root = type(a).__name__
    difference = find_difference(a, b, root)
    difference = difference or find_difference(describe(serialize(a)), describe(serialize(b)), root)
    return str(difference or f"{a!r} and {b!r} have equal fields")


def _check_agreement(a: object, b: object, is_equal: bool, context: str) -> None:
    """Check that every comparison of `a` with `b` gives `is_equal`."""
    results = {
        "serialize": serialize(a) == serialize(b),
        "digest": digest(a) == digest(b),
        "diff": diff(a, b) == [],
    }
    if is_record(a):  # other classes have Python's equality, in which 1 == 1.0
        results["=="] = a == b
        if is_equal:
            results["hash"] = hash(a) == hash(b)
    if failed := [name for name, result in results.items() if result != is_equal]:
        relation = "differ" if is_equal else "are equal"
        raise AssertionError(
            f"{_describe_difference(a, b)}, but {context} {relation} by {', '.join(failed)}"
        )


def _rebuild_records(value: Any) -> object:
    """Return `value` with its records constructed again. A decoded one reuses the input bytes."""
    if is_record(type(value)):
        return type(value)(*(_rebuild_records(getattr(value, f.name)) for f in fields(value)))
    if type(value) in (tuple, frozenset):
        return type(value)(map(_rebuild_records, value))
    if type(value) in (FrozenMap, OrderedMap):
        return type(value)(map(_rebuild_records, value.items()))
    return value


def check_round_trip(obj: object) -> None:
    """Check that the key `obj` survives serialization, `deepcopy` and pickle unchanged."""
    data = serialize(obj)
    copies: dict[str, Callable[[], object]] = {
        f"deserialize({type(obj).__name__})": lambda: deserialize(type(obj), data),
        "deepcopy": lambda: copy.deepcopy(obj),
    }
    if b"<locals>" not in data or is_record(obj):  # two local classes may share a name
        copies["deserialize(object)"] = lambda: deserialize(object, data)
    if b"<locals>" not in data and "<locals>" not in type(obj).__qualname__:
        copies["pickle"] = lambda: pickle.loads(pickle.dumps(obj))
    for operation, make_copy in copies.items():
        try:
            other = make_copy()
        except DecodeError as error:
            raise AssertionError(f"{operation} rejects the bytes of {obj!r}: {error}") from error
        if difference := find_difference(obj, other, type(obj).__name__):
            raise AssertionError(f"{operation} changed {difference}")
        _check_agreement(obj, other, True, f"the key and its copy from {operation}")
    if digest(obj) != (expected := xxh3_128_digest(data)):
        raise AssertionError(f"{obj!r} has digest {digest(obj).hex()}, not {expected.hex()}")
    if is_record(obj) and (differences := diff(describe(data), obj)):
        raise AssertionError(f"describe changed {differences[0]}")


def check_equality(a: object, b: object) -> None:
    """Check that fields, `==`, bytes, digests and `diff` agree on whether `a` equals `b`."""
    _check_agreement(a, b, find_difference(a, b, "") is None, "the keys")


def check_changed_field(obj: object, changed: object, name: str) -> None:
    """Check that `obj` and `changed` have distinct bytes, and that `diff` reports field `name`."""
    if serialize(obj) == serialize(changed):
        raise AssertionError(
            f"{type(obj).__name__}.{name} is {getattr(obj, name)!r} and "
            f"{getattr(changed, name)!r}, but the keys have equal bytes: "
            f"{_describe_difference(obj, changed)}"
        )
    _check_agreement(obj, changed, False, "the keys")
    for difference in diff(obj, changed):
        if difference.path.replace("[", ".").partition(".")[0] not in (name, ATTRIBUTES_KEY):
            raise AssertionError(f"only {name} should differ, but {difference}")


def check_bytes(data: bytes, cls: "TypeForm[object]" = object) -> bool:
    """Check that `data` raises `DecodeError` or round-trips as `cls`. Return whether it decoded."""
    try:
        rows = annotate(data)
        tree = describe(data)
    except DecodeError:
        rows, tree = [], None
    if rows and (covered := b"".join(row.raw for row in rows)) != data:
        raise AssertionError(f"the rows of annotate cover {covered.hex()}, not {data.hex()}")
    try:
        value = deserialize(cls, data)
    except DecodeError as error:
        if not 0 <= (error.offset or 0) <= len(data):
            raise AssertionError(f"{error} is outside the {len(data)} bytes of data") from error
        return False
    if not rows:
        raise AssertionError(f"describe rejects {data.hex()}, which decodes as {value!r}")
    for encoded in (serialize(value), serialize(_rebuild_records(value))):
        if encoded != data:
            difference = find_difference(tree, describe(encoded), type(value).__name__)
            raise AssertionError(
                f"the decoded value has other bytes: {difference or f'{data!r} != {encoded!r}'}"
            )
    return True
