"""Format primitive attributes in the syntax of oneDNN's verbose logs."""

from collections.abc import Mapping

from primkey.primitives.keys import (
    Arg,
    Attributes,
    Binary,
    Cast,
    DataType,
    Depthwise,
    Dropout,
    Eltwise,
    FormatKind,
    PostOp,
    PostOps,
    PRelu,
    QuantEntry,
    QuantMode,
    Rope,
    Sum,
    TensorDesc,
)

from .layouts import format_layout
from .tokens import ONEDNN_ARG_NAMES, format_dims, format_float


def format_attrs(attrs: Attributes, *, exact: bool = False) -> str:
    """Format `attrs` as ONEDNN_VERBOSE does, except that floats keep all their digits.

    `exact` adds what oneDNN omits, such as the condition of `select`.
    """
    tokens = []
    if attrs.scratchpad != "library":
        tokens.append(f"scratchpad:{attrs.scratchpad}")
    if attrs.fpmath != "strict" or attrs.fpmath_apply_to_int:
        tokens.append(f"fpmath:{attrs.fpmath}" + ":true" * attrs.fpmath_apply_to_int)
    if attrs.accumulation != "strict":
        tokens.append(f"acc-mode:{attrs.accumulation}")
    if attrs.rounding:
        tokens.append("rounding-mode:" + _format_arg_list(attrs.rounding))
    if attrs.deterministic:
        tokens.append("deterministic:1")
    for name, entries in (
        ("scales", attrs.scales.entries),
        ("zero-points", attrs.zero_points.entries),
        ("precomputed-reductions", attrs.precomputed_reductions.entries),
    ):
        if entries:
            values = {arg: _format_quant_entry(entry, exact) for arg, entry in entries.items()}
            tokens.append(f"{name}:{_format_arg_list(values)}")
    if attrs.post_ops:
        tokens.append(f"post-ops:{format_ops(attrs.post_ops, exact)}")
    if attrs.dropout:
        tokens.append(_format_dropout(attrs.dropout, exact))
    if exact and (attrs.gpu_registers or attrs.gpu_use_dpas):
        tokens.append(f"gpu:{attrs.gpu_registers}:{attrs.gpu_use_dpas:d}")
    return " ".join(f"attr-{token}" for token in tokens)


def _format_arg_list(values: Mapping[Arg, str]) -> str:
    """Format `values` as ARG:VALUE items joined by "+", in the order of `Arg`."""
    return "+".join(
        f"{ONEDNN_ARG_NAMES.get(arg, arg)}:{values[arg]}" for arg in Arg if arg in values
    )


def _format_quant_entry(entry: QuantEntry, exact: bool) -> str:
    fields = [str(entry.mask), entry.dtype]
    if entry.groups:
        fields.append(format_dims(entry.groups))
    if entry.host_scalar:
        fields.append("host_scalar")
    if entry.mode is not QuantMode.static_sazp:
        fields.append(entry.mode)
    if exact and entry.mode is QuantMode.dynamic_fp and entry.groups:
        fields.append("per_block")  # otherwise one block per row would parse as a per-row scale
    return ":".join(fields)


def _format_dropout(dropout: Dropout, exact: bool) -> str:
    layout = format_layout(dropout.mask, exact=exact) if dropout.mask else []
    if not exact:
        layout = layout[:1]  # oneDNN prints the mask's tag, but not its strides
    flags = f"{dropout.use_offset:d}:{dropout.use_host_scalars:d}"
    return ":".join(["dropout", *layout, dropout.seed_dtype, flags])


def _join_without_defaults(name: str, fields: list[str], defaults: list[str]) -> str:
    """Join `name` and `fields` with ":", omitting trailing fields that equal their `defaults`."""
    while fields and fields[-1] == defaults[len(fields) - 1]:
        fields.pop()
    return ":".join([name, *fields])


def format_ops(ops: PostOps, exact: bool) -> str:
    """Format a chain of pre-ops or post-ops."""
    return "+".join(format_post_op(op, exact) for op in ops)


def format_post_op(op: PostOp, exact: bool) -> str:
    """Format the post-op `op`. `exact` adds the operand details that oneDNN omits."""
    match op:
        case Eltwise():
            parameters = [format_float(value) for value in (op.alpha, op.beta, op.scale)]
            return _join_without_defaults(f"eltwise_{op.alg}", parameters, ["0", "0", "1"])
        case Binary():
            fields = [f"binary_{op.alg}", _format_operand(op.src1, exact)]
            if op.cond and exact:
                fields += ["cond", _format_operand(op.cond, exact)]
            for operand_op in op.operand_ops:
                fields += ["operand_op", format_post_op(operand_op, exact)]
            return ":".join(fields)
        case Cast():
            return f"cast:{op.dtype}"
        case Rope():
            fields = ["rope", str(op.width), "interleaved" if op.interleaved else "half_split"]
            if op.product_dtype:
                fields.append(op.product_dtype)
            fields += ["cos", _format_operand(op.cos, exact), "sin", _format_operand(op.sin, exact)]
            return ":".join(fields)
        case Sum():
            fields = [format_float(op.scale), str(op.zero_point), op.dtype or "undef"]
            return _join_without_defaults("sum", fields, ["1", "0", "undef"])
        case PRelu():
            return _join_without_defaults(f"prelu:{op.mask}", [op.dtype] if exact else [], ["f32"])
        case Depthwise():
            name = f"dw:k{op.kernel}s{op.stride}p{op.padding}"
            if exact:
                fields = [op.dst_dtype, op.weights_dtype, op.bias_dtype or "undef"]
                return _join_without_defaults(name, fields, ["f32", "f32", "undef"])
            needs_dtype = op.weights_dtype is DataType.s8 or op.dst_dtype is not DataType.f32
            return f"{name}:{op.dst_dtype}" if needs_dtype else name


def _format_operand(tensor: TensorDesc, exact: bool) -> str:
    if tensor.is_host_scalar:
        return f"{tensor.dtype}:{'host_scalar' if exact else 0}"
    layout = format_layout(tensor, exact=exact)
    # As in oneDNN, the tag is omitted if exactly one dimension is larger than 1.
    if tensor.mask.bit_count() == 1 and tensor.format is FormatKind.blocked:
        is_default_layout = tensor.is_plain and tensor.is_dense and tensor.size > 0
        layout = layout if exact and not is_default_layout else []
    return ":".join([tensor.dtype, str(tensor.mask), *layout])
