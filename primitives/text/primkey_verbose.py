"""Format and parse primkey's verbose line, which round-trips to the identical key."""

import re

from primkey.primitives.keys import Attributes, NormDesc, NormKind, PostOps, PropKind

from .attrs_formatter import format_attrs, format_ops
from .attrs_parser import AttrParser
from .layouts import format_layout, parse_layout
from .ops_parser import OpsParser
from .tokens import (
    check_field_count,
    format_dims,
    format_float,
    parse_choice,
    parse_dims,
    parse_dtype,
    parse_enum,
    parse_float,
    parse_int,
)

MARKER = "primkey_verbose,"

_VERSION = "v1"
_COLUMN_COUNT = 8  # including the marker
_NORM_KINDS = {f"{kind}_norm": kind for kind in NormKind}
# The fields of `NormDesc` that the line gives as NAME:VALUE, by the type of the value.
_SCALAR_NAMES = ("groups", "axis", "end_axis", "eps", "clamp_eps", "weight_offset")
_TENSOR_NAMES = ("src", "dst", "residual")
_DTYPE_NAMES = ("weight", "bias", "stats", "running")
_DEFAULT_SCALARS = {"groups": "0", "axis": "0", "eps": "1e-5", "weight_offset": "0"}
_PRE_OPS_PREFIX = "attr-pre-ops:"


def format_line(desc: NormDesc) -> str:
    """Return the verbose line of `desc`, which `read_problems` parses back into `desc`."""
    scalars = []
    if desc.kind is not NormKind.batch:
        name = "groups" if desc.kind is NormKind.group else "axis"
        scalars.append(f"{name}:{getattr(desc, name)}")
    if desc.end_axis is not None:
        scalars.append(f"end_axis:{desc.end_axis}")
    scalars.append(f"eps:{format_float(desc.eps)}")
    if desc.clamp_eps:
        scalars.append("clamp_eps:1")
    if (weight_offset := format_float(desc.weight_offset)) != _DEFAULT_SCALARS["weight_offset"]:
        scalars.append(f"weight_offset:{weight_offset}")
    pre_ops = _PRE_OPS_PREFIX + format_ops(desc.pre_ops, exact=True) if desc.pre_ops else ""
    arguments = [
        ":".join([name, tensor.dtype, *format_layout(tensor, exact=True)])
        for name in _TENSOR_NAMES
        if (tensor := getattr(desc, name))
    ]
    arguments += [f"{name}:{dtype}" for name in _DTYPE_NAMES if (dtype := getattr(desc, name))]
    # The propagation kind is last, so that a truncated line does not parse as another problem.
    columns = [
        _VERSION,
        f"{desc.kind}_norm",
        format_dims(desc.src.dims),
        " ".join(scalars),
        " ".join(arguments),
        f"{pre_ops} {format_attrs(desc.attrs, exact=True)}".strip(),
        desc.prop,
    ]
    return MARKER + ",".join(columns)


def parse_record(record: str) -> NormDesc:
    """Parse `record`, the text that follows `MARKER` in a line."""
    version, *columns = (column.strip() for column in record.split(","))
    if version != _VERSION:
        raise ValueError(f"unsupported primkey_verbose version {version!r}; expected {_VERSION}")
    if (column_count := len(columns) + 2) < _COLUMN_COUNT:
        raise ValueError(
            f"the line is truncated: expected {_COLUMN_COUNT} columns, got {column_count}"
        )
    kind, shape, scalar_column, argument_column, attr_column, prop, *_ = columns
    prop = re.split(r"\W", prop)[0]  # a logger may append text, or close a JSON string
    dims = parse_dims(shape)

    items = _split_items(f"{scalar_column} {argument_column}")
    scalars = _DEFAULT_SCALARS | {name: items[name][0] for name in _SCALAR_NAMES if name in items}
    dtypes = {name: parse_dtype(items[name][0]) for name in _DTYPE_NAMES if name in items}
    tensors = {
        name: parse_layout(dims, parse_dtype(items[name][0]), items[name][1:])
        for name in _TENSOR_NAMES
        if name in items
    }
    if "src" not in tensors or "dst" not in tensors:
        raise ValueError(f"expected both src and dst, got {argument_column!r}")

    attr_parser = AttrParser(tensors["dst"])
    pre_ops = PostOps()
    for token in attr_column.split():
        if not token.startswith(_PRE_OPS_PREFIX):
            attr_parser.parse_verbose_tokens([token])
        elif pre_ops:
            raise ValueError("attr-pre-ops is given twice")
        else:
            pre_ops = OpsParser(tensors["dst"]).parse_ops(token.removeprefix(_PRE_OPS_PREFIX))
    if attr_parser.runtime_values:
        raise ValueError("a primkey_verbose line must not give values for scales or zero points")
    return NormDesc(
        kind=parse_choice("norm", kind, _NORM_KINDS),
        prop=parse_enum("propagation kind", prop, PropKind),
        src=tensors["src"],
        dst=tensors["dst"],
        eps=parse_float(scalars["eps"]),
        groups=parse_int(scalars["groups"]),
        axis=parse_int(scalars["axis"]),
        weight=dtypes.get("weight"),
        bias=dtypes.get("bias"),
        stats=dtypes.get("stats"),
        running=dtypes.get("running"),
        residual=tensors.get("residual"),
        attrs=Attributes(**attr_parser.kwargs),
        pre_ops=pre_ops,
        weight_offset=parse_float(scalars["weight_offset"]),
        end_axis=parse_int(scalars["end_axis"]) if "end_axis" in scalars else None,
        clamp_eps=parse_choice("clamp_eps", scalars.get("clamp_eps", "0"), {"0": False, "1": True}),
    )


def _split_items(text: str) -> dict[str, list[str]]:
    """Split the NAME:FIELD[:FIELD...] items of `text`, and return their fields by name."""
    items: dict[str, list[str]] = {}
    for token in text.split():
        name, *fields = token.split(":")
        parse_choice("item", name, dict.fromkeys((*_SCALAR_NAMES, *_TENSOR_NAMES, *_DTYPE_NAMES)))
        if name in items:
            raise ValueError(f"{name} is given twice")
        if not fields:
            raise ValueError(f"{name} has no value")
        if name not in _TENSOR_NAMES:
            check_field_count(name, fields, 1)
        items[name] = fields
    return items
