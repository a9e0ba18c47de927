"""Format a short label for a problem, for tables and messages."""

from primkey.primitives.keys import (
    Binary,
    NormDesc,
    NormKind,
    PostOp,
    QuantEntry,
    QuantMode,
    Rope,
    TensorDesc,
)

from .attrs_formatter import format_post_op
from .tokens import format_dims, format_float

_TAG_ALIASES = {
    "abc": "ncw",
    "acb": "nwc",
    "abcd": "nchw",
    "acdb": "nhwc",
    "abcde": "ncdhw",
    "acdeb": "ndhwc",
}
_DYNAMIC_SCALE_SUFFIXES = {
    QuantMode.dynamic_fp: ":per_row",
    QuantMode.dynamic_mx: ":mx",
    QuantMode.dynamic_mx_ceil: ":mx_ceil",
}


def summary(desc: NormDesc) -> str:
    """Return a label for `desc`, such as "group_norm f32 2x320x96x96 nhwc g32 +swish:1".

    Different problems may have the same label.
    """
    src, dst = desc.src, desc.dst
    is_row_norm = desc.kind in (NormKind.layer, NormKind.rms)
    tokens = [
        f"{desc.kind}_norm",
        "" if desc.is_forward else desc.prop,
        src.dtype if src.dtype is dst.dtype else f"{src.dtype}->{dst.dtype}",
        format_dims(src.dims),
        _format_layout_label(src, is_row_norm),
    ]
    if desc.groups:
        tokens.append(f"g{desc.groups}")
    if desc.end_axis is not None:
        tokens.append("axes" + ",".join(map(str, desc.normalized_axes)))
    elif is_row_norm and desc.axis != src.rank - 1:
        tokens.append(f"axis{desc.axis}")
    if desc.clamp_eps:
        tokens.append("clamp_eps")
    if desc.weight_offset:
        tokens.append(f"weight_offset:{format_float(desc.weight_offset)}")
    tokens += [f"+pre:{_format_op_label(op)}" for op in desc.pre_ops]
    tokens += [name for name in ("stats", "running", "residual") if getattr(desc, name)]
    tokens += [f"+{_format_op_label(op)}" for op in desc.attrs.post_ops]
    for arg, entry in desc.attrs.scales.entries.items():
        tokens.append(f"{arg[:3]}_scale{_format_scale_suffix(entry)}")
    tokens += [f"{arg[:3]}_zero_point" for arg in desc.attrs.zero_points.entries]
    return " ".join(filter(None, tokens))


def _format_op_label(op: PostOp) -> str:
    if isinstance(op, Binary):
        operand_ops = ",".join(map(_format_op_label, op.operand_ops))
        return f"{op.alg}({operand_ops})" if operand_ops else op.alg
    if isinstance(op, Rope):
        return f"rope:{op.width}" + ":interleaved" * op.interleaved
    return format_post_op(op, exact=False).removeprefix("eltwise_")


def _format_scale_suffix(entry: QuantEntry) -> str:
    if entry.mode is QuantMode.dynamic_fp and entry.groups:
        return f":per_block:{entry.groups[-1]}"
    return _DYNAMIC_SCALE_SUFFIXES.get(entry.mode, "")


def _format_layout_label(tensor: TensorDesc, is_row_norm: bool) -> str:
    """Return the layout of `tensor`, or "" if it is row-major and has no spatial dimensions."""
    if not tensor.is_dense:
        return "strided"
    tag = tensor.tag
    if (is_row_norm or tensor.rank == 2) and list(tag) == sorted(tag):
        return ""
    return tag if is_row_norm else _TAG_ALIASES.get(tag, tag)
