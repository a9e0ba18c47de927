"""Reading and resolving type annotations, with the same result on every Python version.

typing_extensions is imported only for forward references, to keep it off the start-up path.
"""

import sys
import types
import typing
from collections.abc import Mapping
from typing import ClassVar

from .registry import CLASS_BY_NAME, REDEFINED_CLASSES

UNION_ORIGINS = (typing.Union, types.UnionType)


def read_annotations(cls: type) -> Mapping[str, object]:
    """Return the annotations of `cls` itself. An undefined name becomes a forward reference."""
    try:
        return cls.__annotations__
    except NameError:
        from typing_extensions import Format, get_annotations

        return get_annotations(cls, format=Format.FORWARDREF)


def is_class_variable(hint: object) -> bool:
    """Return whether `hint`, which may be an unevaluated string, is a `ClassVar`."""
    if isinstance(hint, str):
        return hint.partition("[")[0].rpartition(".")[2] == "ClassVar"
    return hint is ClassVar or typing.get_origin(hint) is ClassVar


def _has_forward_reference(hint: object) -> bool:
    if isinstance(hint, str) or type(hint).__name__ == "ForwardRef":
        return True
    is_literal = typing.get_origin(hint) is typing.Literal
    return not is_literal and any(map(_has_forward_reference, typing.get_args(hint)))


def resolve_forward_references(
    hint: object, module_name: str, local_names: Mapping[str, object]
) -> object:
    """Evaluate the forward references in `hint`, in `local_names` and then in its module."""
    if not _has_forward_reference(hint):
        return hint
    from typing import ForwardRef

    from typing_extensions import evaluate_forward_ref

    # The evaluation is recursive, so a reference to `hint` resolves those nested in it.
    return evaluate_forward_ref(
        ForwardRef(hint if isinstance(hint, str) else "_hint"),
        globals=getattr(sys.modules.get(module_name), "__dict__", {}),
        locals={**local_names, "_hint": hint},
    )


def unwrap_hint(hint: object) -> object:
    """Return the type that an `Annotated`, `Final`, `NewType` or `type` alias stands for."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Annotated, typing.Final):
        return unwrap_hint(args[0])
    if isinstance(hint, typing.NewType):
        return unwrap_hint(hint.__supertype__)
    # typing_extensions has a class of its own with this name.
    if type(origin or hint).__name__ == "TypeAliasType":
        return unwrap_hint(_expand_alias(typing.cast(typing.TypeAliasType, origin or hint), args))
    if isinstance(hint, type) and hint in REDEFINED_CLASSES:
        # When a module runs again, an unquoted forward reference finds the previous class.
        return CLASS_BY_NAME[REDEFINED_CLASSES[hint]]
    return type(None) if hint is None else hint


def _expand_alias(alias: typing.TypeAliasType, args: tuple[object, ...]) -> object:
    """Return the value of `alias`, with `args` substituted for its type parameters."""
    value = resolve_forward_references(alias.__value__, alias.__module__ or "", {})
    substitutions: dict[object, object] = dict(zip(alias.__type_params__, args, strict=False))
    if not substitutions:
        return value
    parameters = getattr(value, "__parameters__", ())
    if not parameters:
        return substitutions.get(value, value)
    return value[tuple(substitutions.get(name, name) for name in parameters)]  # type: ignore[index]


def split_hint(hint: object) -> tuple[object, tuple[object, ...]]:
    """Return the origin and arguments of the unwrapped `hint`. A class is its own origin."""
    hint = unwrap_hint(hint)
    return typing.get_origin(hint) or hint, typing.get_args(hint)


def is_fixed_tuple(hint: object) -> bool:
    """Return whether `hint` is a tuple type with one argument per position, as `tuple[X, Y]` is."""
    origin, args = split_hint(hint)
    is_bare = unwrap_hint(hint) in (tuple, typing.Tuple)  # noqa: UP006
    return origin is tuple and not is_bare and ... not in args
