"""Validates the arguments of a norm function, and converts them to a `NormDesc`."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple

from primkey.primitives.arrays import (
    Array,
    ArrayBackend,
    Device,
    format_device,
    get_array_backend,
    to_data_type,
)
from primkey.primitives.errors import UnsupportedError
from primkey.primitives.keys import (
    MAX_POST_OPS,
    Arg,
    Attributes,
    Binary,
    BinaryAlg,
    Cast,
    DataType,
    Eltwise,
    NormDesc,
    NormKind,
    PostOps,
    PRelu,
    PropKind,
    QuantEntry,
    QuantMode,
    Rope,
    Rotation,
    Scales,
    ShapeError,
    Sum,
    TensorDesc,
    ZeroPoints,
)
from primkey.primitives.keys.dtypes import INT8
from primkey.primitives.keys.norm import can_broadcast, make_dynamic_scale
from primkey.primitives.keys.quant import FP_BLOCK_SIZES
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.arg_table import (
    ARG_SPECS,
    POST_OP_ARG_NAMES,
    PRE_OP_ARG_NAMES,
    ShapeClass,
    Stage,
    TensorDescs,
    ValueKind,
)
from primkey.primitives.lowering.support import get_no_gradient_reason
from primkey.primitives.ops import PostOp
from primkey.primitives.trace.arguments import Path
from primkey.primitives.trace.tracer import ObjectRef, Tracer

type Keywords = Mapping[str, Any]  # as the user passed them, not yet validated

MIN_SCALE, MAX_SCALE = 2.0**-126, 2.0**126

# The keywords whose values are part of the `NormDesc`.
_STATIC_KEYWORDS = frozenset(
    {"eps", "dtype", "deterministic", "full_output", "weight_offset", "axes", "block_size"}
    | {"clamp_eps"}
)
_OP_KEYWORDS = {"pre_ops": PRE_OP_ARG_NAMES, "post_ops": POST_OP_ARG_NAMES}
# Maps each keyword that takes one array to the name of its kernel argument.
_ARRAY_KEYWORDS = {
    spec.public_name: spec.name
    for spec in ARG_SPECS.values()
    if (spec.shape_class is ShapeClass.FULL or (spec.is_output and spec.keyword))
    and spec.stage is not Stage.GRADIENT
    and spec.name != "x"
}
# The keywords that take an array or a scalar: the scales and zero points.
_BROADCAST_KEYWORDS = frozenset(
    spec.name
    for spec in ARG_SPECS.values()
    if spec.shape_class is ShapeClass.BROADCAST and spec.op_index is None
)
_PAIR_KEYWORDS = {
    "stats": ("mean", "variance"),
    "update_running": ("running_mean", "running_variance"),
}
_KEYWORDS = frozenset(
    (*_STATIC_KEYWORDS, *_ARRAY_KEYWORDS, *_BROADCAST_KEYWORDS, *_PAIR_KEYWORDS, *_OP_KEYWORDS)
)
DYNAMIC_SCALE_MODES = {
    "per_row": QuantMode.dynamic_fp,
    "per_block": QuantMode.dynamic_fp,
    "mx": QuantMode.dynamic_mx,
    "mx_ceil": QuantMode.dynamic_mx_ceil,
}
_SEQUENCE_TYPES = (list, tuple)


class InspectedArrays(NamedTuple):
    """The library and device of a call's arrays, their descriptors, and those that need a copy."""

    array_backend: ArrayBackend
    device: Device
    input_descs: TensorDescs
    needs_copy: frozenset[str]


class ArgumentPaths(NamedTuple):
    """Where the arrays and the run-time scalars are among the keywords, by argument name."""

    arrays: dict[str, Path]
    scalars: dict[str, Path]


def locate_arguments(options: Keywords) -> ArgumentPaths:
    """Check the structure of `options`, and find their arrays and scalars. The rest is constant."""
    paths = ArgumentPaths({}, {})
    for keyword, value in options.items():
        if keyword == "momentum":
            paths.scalars[keyword] = (keyword,)
        elif keyword not in _KEYWORDS:
            raise TypeError(f"unexpected keyword argument {keyword!r}")
        elif value is None or keyword in _STATIC_KEYWORDS:
            continue
        elif keyword in _ARRAY_KEYWORDS:
            paths.arrays[_ARRAY_KEYWORDS[keyword]] = (keyword,)
        elif keyword in _OP_KEYWORDS:
            _locate_operands(keyword, value, paths)
        elif keyword in _PAIR_KEYWORDS:
            if not isinstance(value, _SEQUENCE_TYPES) or len(value) != 2:
                raise TypeError(f"{keyword} must be a pair (mean, variance)")
            for index, arg_name in enumerate(_PAIR_KEYWORDS[keyword]):
                if value[index] is not None:
                    paths.arrays[arg_name] = (keyword, index)
        elif not isinstance(value, str):
            _select_paths(paths, value)[keyword] = (keyword,)
    return paths


def _validate_op_list(keyword: str, ops: Any) -> Sequence[PostOp]:
    if not isinstance(ops, _SEQUENCE_TYPES) or type(ops) is PostOp:
        raise TypeError(f"{keyword} must be a list such as [ops.silu()], got {ops!r}")
    if len(ops) > MAX_POST_OPS:
        raise ValueError(f"at most {MAX_POST_OPS} {keyword} are allowed, got {len(ops)}")
    for op in ops:
        if type(op) is not PostOp:
            raise TypeError(
                f"each of {keyword} is made by a call such as ops.silu(), got {format_brief(op)}"
            )
    return ops


def _locate_operands(keyword: str, ops: object, paths: ArgumentPaths) -> None:
    for index, op in enumerate(_validate_op_list(keyword, ops)):
        names = _OP_KEYWORDS[keyword][index]
        operands_path = keyword, index, PostOp._fields.index("operands")
        if isinstance(op.op, Rotation):
            if keyword == "pre_ops":
                raise ValueError(f"pre_ops must be pointwise, but pre_ops[{index}] is rope")
            paths.arrays.update({names.cos: (*operands_path, 0), names.sin: (*operands_path, 1)})
        elif op.operands:
            operand, *conditions = op.operands
            _select_paths(paths, operand)[names.operand] = (*operands_path, 0)
            if conditions:
                paths.arrays[names.condition] = (*operands_path, 1)


def _select_paths(paths: ArgumentPaths, array_or_scalar: object) -> dict[str, Path]:
    return paths.arrays if hasattr(array_or_scalar, "__len__") else paths.scalars


def validate_scalar(arg_name: str, value: Any) -> float:
    """Check that `value` is in the range of the host scalar `arg_name`, and convert it to float."""
    if type(value) is not float and (isinstance(value, bool) or not hasattr(value, "__float__")):
        raise TypeError(f"{arg_name} must be a number, got {value!r}")
    value_kind = ARG_SPECS[arg_name].value_kind
    if value_kind is ValueKind.ZERO_POINT:
        if not (isinstance(value, Integral) or float(value).is_integer()) or abs(value) >= 2**31:
            raise ValueError(f"{arg_name} must be a whole number of 32 bits, got {value}")
    elif value_kind is ValueKind.SCALE and not MIN_SCALE <= abs(value) <= MAX_SCALE:
        raise ValueError(f"{arg_name} must have a magnitude from 2**-126 to 2**126, got {value}")
    elif arg_name == "momentum" and not math.isfinite(value):
        raise ValueError(f"momentum must be finite, got {value}")
    return float(value)


def inspect_arrays(arrays: Mapping[str, Array]) -> InspectedArrays:
    """Describe `arrays`, which must have valid dtypes and share one library and one device."""
    array_backend = get_array_backend(arrays["x"], "x")
    device = array_backend.get_device(arrays["x"])
    input_descs = {}
    for arg_name, array in arrays.items():
        spec = ARG_SPECS[arg_name]
        name = spec.public_name if spec.is_output else arg_name
        if (other_backend := get_array_backend(array, name)) is not array_backend:
            raise TypeError(
                f"x is a {array_backend.name} array, but {name} is a {other_backend.name} array"
            )
        if (other_device := array_backend.get_device(array)) != device:
            raise ValueError(
                f"x is on {format_device(device)}, but {name} is on {format_device(other_device)}"
            )
        input_descs[arg_name] = array_backend.describe_array(array, name)
        require_dtype(arg_name, input_descs[arg_name].dtype)
    needs_copy = frozenset(
        arg_name
        for arg_name, array in arrays.items()
        if not array_backend.is_directly_addressable(array)
    )
    return InspectedArrays(array_backend, device, input_descs, needs_copy)


def inspect_references(tracer: Tracer, references: Mapping[str, ObjectRef]) -> InspectedArrays:
    """Return `inspect_arrays` of the call being traced."""
    return inspect_arrays({name: tracer.get_example(each) for name, each in references.items()})


def require_gradient(desc: NormDesc) -> None:
    """Raise `UnsupportedError` if `desc` has no backward pass."""
    if reason := get_no_gradient_reason(desc):
        raise UnsupportedError(f"this {desc.kind} norm has no backward pass: {reason}")


def require_like(
    arg_name: str, actual: TensorDesc, dims: tuple[int, ...], dtype: DataType | None
) -> None:
    """Raise unless `actual` has the shape `dims` and, if it is not None, `dtype`."""
    spec = ARG_SPECS[arg_name]
    name = spec.public_name if spec.is_output else arg_name
    if actual.dims != dims:
        raise ShapeError(f"{name} must have shape {dims}, got {actual.dims}")
    if dtype not in (None, actual.dtype):
        raise TypeError(f"{name} must have type {dtype}, got {actual.dtype}")


def require_dtype(arg_name: str, dtype: DataType) -> None:
    """Raise unless the `ArgSpec` of `arg_name` allows `dtype`."""
    if (allowed := ARG_SPECS[arg_name].dtypes) and dtype not in allowed:
        name = "the result" if arg_name == "y" else arg_name
        raise TypeError(f"the type of {name} must be one of {', '.join(allowed)}; got {dtype}")


def validate_sum_out(input_descs: TensorDescs) -> None:
    """Raise if `sum_out=` is given without a residual, or with the wrong shape or dtype."""
    if "sum" in input_descs:
        if "residual" not in input_descs:
            raise ValueError("sum_out needs a residual")
        dtype = input_descs["residual"].dtype
        require_like("sum", input_descs["sum"], input_descs["x"].dims, dtype)


def validate_scale_out(desc: NormDesc, input_descs: TensorDescs) -> None:
    """Raise if `scale_out=` is given without a computed scale, or with the wrong shape or dtype.

    An e8m0 scale may also be stored as uint8, the only type that CuPy has for it.
    """
    if (scale := input_descs.get("scale")) is None:
        return
    if arg_table.get_quant_mode(desc) is QuantMode.static_sazp:
        modes = ", ".join(f'"{mode}"' for mode in DYNAMIC_SCALE_MODES)
        raise ValueError(f"scale_out needs a layer or RMS norm whose dst_scale is one of {modes}")
    dtype = desc.attrs.scales.entries[Arg.dst].dtype
    holds_e8m0_bits = dtype is DataType.e8m0 and scale.dtype is DataType.u8
    dims = arg_table.get_per_group_dims(desc, "scale")
    require_like("scale", scale, dims, None if holds_e8m0_bits else dtype)


def validate_sum_post_op(op: object, input_descs: TensorDescs) -> None:
    """Raise if the post-op `op` reads the previous contents of y, but `out=` is not given."""
    if isinstance(op, Sum) and "y" not in input_descs:
        raise ValueError("ops.sum adds to what the destination holds, so it needs out=")


def _to_integer(parameter: str, value: Any) -> int:
    if not isinstance(value, bool):
        with suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{parameter} must be an integer, got {format_brief(value)}")


def _to_float(parameter: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{parameter} must be a number, got {format_brief(value)}")
    return float(value)


def validate_axes(axis: object, axes: object, rank: int) -> tuple[int, int]:
    """Return the start and end of the normalized axes, given the `axis` or `axes` of a call."""
    if axes is None:
        first_axis = -1 if axis is None else _to_integer("axis", axis)
        return first_axis + rank if -rank <= first_axis < 0 else first_axis, rank
    if axis is not None:
        raise TypeError(f"pass axis or axes, not both; got axis={axis} and axes={axes}")
    if not isinstance(axes, _SEQUENCE_TYPES) or not axes:
        raise TypeError(f"axes must be a tuple such as (1,), got {format_brief(axes)}")
    indices = [_to_integer("each of axes", index) for index in axes]
    if not all(-rank <= index < rank for index in indices):
        raise ShapeError(f"axes {tuple(indices)} are out of range for x of rank {rank}")
    ordered = sorted([index % rank for index in indices])
    if ordered != [*range(ordered[0], ordered[0] + len(ordered))]:
        raise ShapeError(f"axes must be adjacent and distinct, got {tuple(indices)}")
    return ordered[0], ordered[-1] + 1


def format_brief(value: object) -> str:
    """Format `value` for an error message. An array is shown by its shape alone."""
    shape = getattr(value, "shape", ())
    return f"an array of shape {tuple(shape)}" if shape else reprlib.repr(value)


def build_norm_desc(
    kind: str, groups_or_axis: Hashable, input_descs: TensorDescs, options: Keywords
) -> NormDesc:
    """Return the forward descriptor of a call. `kind` is a `NormKind` value or "instance"."""
    x = input_descs["x"]
    groups, axes = 0, range(x.rank)
    if kind not in ("layer", "rms") and options.get("axes") is not None:
        raise TypeError("unexpected keyword argument 'axes'")
    if kind == "instance":
        kind = "group"
        groups = max((*x.dims[1:2], 1))
    elif kind == "group":
        groups = _to_integer("groups", groups_or_axis)
    elif kind != "batch":
        axes = range(*validate_axes(groups_or_axis, options.get("axes"), x.rank))
    for keyword in ("full_output", "deterministic", "clamp_eps"):
        if options.get(keyword, True) not in (True, False):
            raise TypeError(f"{keyword} must be True or False, got {options[keyword]!r}")
    if options.get("block_size") is not None and not (
        isinstance(dst_scale := options.get("dst_scale"), str) and dst_scale == "per_block"
    ):
        raise ValueError('block_size needs dst_scale="per_block"')
    requested_dtype = None if options.get("dtype") is None else to_data_type(options["dtype"])
    y = input_descs.get("y") or arg_table.make_dense_like(x, requested_dtype or x.dtype)
    require_dtype("y", y.dtype)
    require_like("y", y, x.dims, requested_dtype)
    validate_sum_out(input_descs)
    if kind != "batch" and options.get("update_running") is not None:
        raise TypeError("unexpected keyword argument 'update_running'")

    def build_entries(src_name: str, dst_name: str) -> dict[Arg, QuantEntry]:
        return {
            arg: entry
            for arg, arg_name in ((Arg.src0, src_name), (Arg.dst, dst_name))
            if (entry := _build_quant_entry(arg_name, input_descs, options, axes)) is not None
        }

    desc = NormDesc(
        NormKind(kind),
        PropKind.forward_training if options.get("full_output") else PropKind.forward_inference,
        x,
        y,
        _to_float("eps", options.get("eps", 1e-5)),
        groups,
        axes.start,
        weight=input_descs["weight"].dtype if "weight" in input_descs else None,
        bias=input_descs["bias"].dtype if "bias" in input_descs else None,
        stats=_get_statistics_dtype("stats", input_descs, options, has_mean=kind != "rms"),
        running=_get_statistics_dtype("update_running", input_descs, options),
        residual=input_descs.get("residual"),
        attrs=Attributes(
            post_ops=build_ops("post_ops", options, input_descs),
            scales=Scales(build_entries("src_scale", "dst_scale")),
            zero_points=ZeroPoints(build_entries("src_zero_point", "dst_zero_point")),
            deterministic=bool(options.get("deterministic", True)),
        ),
        pre_ops=build_ops("pre_ops", options, input_descs),
        weight_offset=_to_float("weight_offset", options.get("weight_offset", 0.0)) + 0.0,
        end_axis=None if axes.stop == x.rank else axes.stop,
        clamp_eps=bool(options.get("clamp_eps", False)),
    )
    validate_scale_out(desc, input_descs)
    expected_dims = {ShapeClass.WEIGHT: desc.weight_dims, ShapeClass.PER_GROUP: desc.stats_dims}
    for arg_name, tensor in input_descs.items():
        spec = ARG_SPECS[arg_name]
        if not spec.is_output and (dims := expected_dims.get(spec.shape_class)) is not None:
            require_like(arg_name, tensor, dims, None)
    return desc


def _get_statistics_dtype(
    keyword: str, input_descs: TensorDescs, options: Keywords, has_mean: bool = True
) -> DataType | None:
    """Return the dtype in which the kernel takes the (mean, variance) pair `keyword`, if given."""
    if options.get(keyword) is None:
        return None
    mean, variance = map(input_descs.get, _PAIR_KEYWORDS[keyword])
    if variance is None or (mean is not None) != has_mean:
        expected = "(mean, variance)" if has_mean else "(None, mean_square)"
        raise TypeError(f"{keyword} must be {expected}")
    if mean is None or mean.dtype is variance.dtype:
        return variance.dtype
    if keyword != "stats" or not (mean.dtype.is_float and variance.dtype.is_float):
        raise TypeError(
            f"{keyword} must have one float type, got {mean.dtype} and {variance.dtype}"
        )
    return DataType.f64


def _expand_to_x_rank(arg_name: str, input_descs: TensorDescs) -> TensorDesc:
    """Return the descriptor of `arg_name` at the rank of x, to whose shape it must broadcast."""
    x, tensor = input_descs["x"], input_descs[arg_name]
    expanded = arg_table.expand_rank(tensor, x.rank)
    if not can_broadcast(expanded.dims, x.dims):
        raise ShapeError(
            f"{arg_name} has shape {tensor.dims}, which does not broadcast to {x.dims}"
        )
    return expanded


def build_ops(keyword: str, options: Keywords, input_descs: TensorDescs) -> PostOps:
    """Return the "pre_ops" or "post_ops" of a key, which have the descriptors of their operands."""
    key_ops: list[Eltwise | Sum | PRelu | Binary | Cast | Rope] = []
    for names, post_op in zip(_OP_KEYWORDS[keyword], options.get(keyword) or (), strict=False):
        op = post_op.op
        operand = arg_table.SCALAR_DESC
        if names.operand in input_descs:
            operand = _expand_to_x_rank(names.operand, input_descs)
        if isinstance(op, PRelu):
            if not operand.dtype.is_float:
                raise TypeError(f"the weights of prelu must be floats, got {operand.dtype}")
            key_ops.append(PRelu(operand.mask, operand.dtype))
        elif isinstance(op, BinaryAlg):
            condition = None
            if names.condition in input_descs:
                if (dtype := input_descs[names.condition].dtype) not in (DataType.boolean, *INT8):
                    raise TypeError(f"{names.condition} must be bool, int8 or uint8, got {dtype}")
                condition = _expand_to_x_rank(names.condition, input_descs)
            key_ops.append(Binary(op, operand, condition, _build_operand_ops(post_op.operand_ops)))
        elif isinstance(op, Rotation):
            rank = input_descs["x"].rank
            cos, sin = (arg_table.expand_rank(input_descs[n], rank) for n in (names.cos, names.sin))
            key_ops.append(Rope(cos, sin, op.interleaved, op.product_dtype))
        else:
            if keyword == "post_ops":
                validate_sum_post_op(op, input_descs)
            key_ops.append(op)
    return PostOps(tuple(key_ops))


def _build_operand_ops(operand_ops: object) -> tuple[Eltwise | Cast, ...]:
    key_ops = []
    for post_op in _validate_op_list("operand_ops", operand_ops):
        if not isinstance(post_op.op, Eltwise | Cast):
            raise TypeError(f"operand_ops must be eltwise ops or casts, got {post_op!r}")
        key_ops.append(post_op.op)
    return tuple(key_ops)


def _build_quant_entry(
    arg_name: str, input_descs: TensorDescs, options: Keywords, axes: range
) -> QuantEntry | None:
    """Return the key entry of the scale or zero point `arg_name`, or None if it is not given."""
    is_scale = ARG_SPECS[arg_name].value_kind is ValueKind.SCALE
    default_dtype = DataType.f32 if is_scale else DataType.s32
    if arg_name in input_descs:
        tensor = _expand_to_x_rank(arg_name, input_descs)
        if tensor.dtype.is_float != is_scale or tensor.dtype is DataType.boolean:
            expected = "floats" if is_scale else "integers"
            raise TypeError(f"{arg_name} must hold {expected}, got {tensor.dtype}")
        is_kernel_dtype = is_scale and tensor.dtype.bits > 8
        return QuantEntry(tensor.mask, tensor.dtype if is_kernel_dtype else default_dtype)
    if isinstance(value := options.get(arg_name), str):
        if arg_name != "dst_scale" or value not in DYNAMIC_SCALE_MODES:
            modes = ", ".join(f'"{mode}"' for mode in DYNAMIC_SCALE_MODES)
            choices = f", an array or one of {modes}" if arg_name == "dst_scale" else " or an array"
            raise ValueError(f"{arg_name} must be a number{choices}, got {value!r}")
        block_size = validate_block_size(options.get("block_size")) if value == "per_block" else 0
        valid_axes = range(max(axes.start, 0), axes.stop)  # `NormDesc` reports a bad axis
        rank = input_descs["x"].rank
        return make_dynamic_scale(DYNAMIC_SCALE_MODES[value], rank, valid_axes, block_size)
    return None if value is None else QuantEntry(0, default_dtype, host_scalar=True)


def validate_block_size(value: object) -> int:
    block_size = max(FP_BLOCK_SIZES) if value is None else _to_integer("block_size", value)
    if block_size not in FP_BLOCK_SIZES:
        raise ValueError(f"block_size must be 64 or 128, got {block_size}")
    return block_size
