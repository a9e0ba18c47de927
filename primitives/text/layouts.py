"""Parse and format a tensor's layout: a oneDNN format tag, optional strides, and padding."""

import re
from collections.abc import Sequence
from typing import TypedDict

from primkey.primitives.keys import Compensation, DataType, ShapeError, TensorDesc
from primkey.primitives.keys.tags import compute_dense_strides, parse_tag

from .tokens import (
    Dims,
    check_field_count,
    format_dims,
    format_float,
    parse_choice,
    parse_dims,
    parse_float,
    parse_int,
)

# benchdnn's names for broadcast masks. The mask of "per_tensor" depends on the rank.
_POLICY_MASKS = {
    "common": 0,
    "host_scalar": 0,
    "per_dim_0": 1,
    "per_oc": 2,
    "per_dim_1": 2,
    "per_dim_01": 3,
    "per_dim_2": 4,
    "per_dim_3": 8,
}


class _LayoutOptions(TypedDict, total=False):
    """The arguments of `TensorDesc` that a layout gives as NAME=VALUE."""

    padding: Dims
    padded_offsets: Dims
    offset: int
    extra: Compensation


def parse_mask(policy: str, rank: int) -> int:
    """Return the broadcast mask of `policy`, which is a number or one of benchdnn's names."""
    if policy[:1].isdigit():
        return parse_int(policy)
    return parse_choice("policy", policy, _POLICY_MASKS | {"per_tensor": (1 << rank) - 1})


def compute_broadcast_dims(dims: Dims, mask: int) -> Dims:
    """Return `dims` with size 1 on each axis whose bit in `mask` is clear."""
    if mask < 0:
        raise ValueError(f"mask must not be negative, got {mask}")
    if mask >> len(dims):
        raise ShapeError(f"mask {mask} selects an axis beyond the problem's {len(dims)} dimensions")
    return tuple(size if mask >> axis & 1 else 1 for axis, size in enumerate(dims))


def format_layout(tensor: TensorDesc, *, exact: bool) -> list[str]:
    """Return the fields TAG[:STRIDES]. `exact` adds NAME=VALUE for what oneDNN does not print."""
    fields = [tensor.tag]
    if tensor.strides and not tensor.is_dense:
        fields.append(format_dims(tensor.strides))
    if not exact:
        return fields
    if tensor.padding:
        fields.append(f"padding={format_dims(tensor.padding)}")
    if tensor.padded_offsets:
        fields.append(f"padded_offsets={format_dims(tensor.padded_offsets)}")
    if tensor.offset:
        fields.append(f"offset={tensor.offset}")
    if extra := tensor.extra:
        masks = (
            "" if mask is None else str(mask) for mask in (extra.s8s8_mask, extra.zero_point_mask)
        )
        fields.append(f"extra={'/'.join(masks)}/{format_float(extra.scale_adjust)}")
    return fields


def parse_layout(
    dims: Dims, dtype: DataType, fields: Sequence[str], like: TensorDesc | None = None
) -> TensorDesc:
    """Return the tensor whose layout is `fields`. This is the inverse of `format_layout`.

    With no tag, or the tag "any", the tensor is dense: in the dimension order of `like` if that is
    given, and row-major otherwise.
    """
    tag, *option_fields = fields or ["any"]
    if tag == "any":
        check_field_count("a layout with the tag 'any'", fields, 1)
        return _make_dense_like(like, dims, dtype) if like else TensorDesc.from_tag(dims, dtype)
    has_strides = option_fields and "=" not in option_fields[0]
    strides = parse_dims(option_fields.pop(0)) if has_strides else None
    options = _parse_layout_options(option_fields)
    order, blocks = parse_tag(tag, len(dims))
    if strides is None:
        padded_dims = TensorDesc(dims, dtype, (0,) * len(dims), blocks, **options).padded_dims
        strides = compute_dense_strides(padded_dims, order, blocks)
    return TensorDesc(dims, dtype, strides, blocks, **options)


def _make_dense_like(like: TensorDesc, dims: Dims, dtype: DataType) -> TensorDesc:
    """Return a dense tensor in the dimension order of `like`, with its blocks if `dims` match."""
    tag = like.tag if dims == like.dims else re.sub(r"[0-9].*", "", like.tag).lower()
    return TensorDesc.from_tag(dims, dtype, tag)


def _parse_layout_options(fields: Sequence[str]) -> _LayoutOptions:
    options: _LayoutOptions = {}
    for field in fields:
        name, _, value = field.partition("=")
        match name:
            case "padding":
                options["padding"] = parse_dims(value)
            case "padded_offsets":
                options["padded_offsets"] = parse_dims(value)
            case "offset":
                options["offset"] = parse_int(value)
            case "extra":
                options["extra"] = _parse_compensation(value)
            case _:
                expected = ", ".join(_LayoutOptions.__annotations__)
                raise ValueError(f"unknown layout option {name!r}; expected one of {expected}")
    return options


def _parse_compensation(text: str) -> Compensation:
    fields = text.split("/")
    if len(fields) != 3:
        raise ValueError(f"expected extra=MASK/MASK/SCALE, got {text!r}")
    s8s8_mask, zero_point_mask = (parse_int(mask) if mask else None for mask in fields[:2])
    return Compensation(s8s8_mask, zero_point_mask, parse_float(fields[2]))
