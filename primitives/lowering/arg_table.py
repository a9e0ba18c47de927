"""The table of kernel arguments, and the tensor descriptors that a `NormDesc` gives them.

`ARG_SPECS` declares each argument once. Code that needs a fact about an argument calls
`get_arg_spec(arg_name)`, and never tests how the name is spelled.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from primkey.primitives.keys import (
    MAX_POST_OPS,
    Arg,
    Binary,
    BinaryAlg,
    Cast,
    DataType,
    Eltwise,
    EltwiseAlg,
    NormDesc,
    NormKind,
    PostOp,
    PostOps,
    PRelu,
    PropKind,
    QuantMode,
    Rope,
    TensorDesc,
)
from primkey.primitives.keys.dtypes import WIDE_FLOATS
from primkey.primitives.keys.norm import INPUT_DTYPES, OUTPUT_DTYPES, WEIGHT_DTYPES
from primkey.primitives.keys.quant import MX_BLOCK_SIZE as MX_BLOCK_SIZE
from primkey.primitives.trace.symbolic import is_symbolic

from .symbolic_descs import make_tensor_desc, replace_fields

SCALAR_DESC = TensorDesc.host_scalar(DataType.f64)
TensorDescs = dict[str, TensorDesc]


class Direction(Enum):
    """Whether a kernel reads an argument, writes it, or updates it in place."""

    INPUT = auto()
    OUTPUT = auto()  # a `Sum` post-op also reads y
    INOUT = auto()


class Stage(Enum):
    """The part of the computation that uses an argument."""

    PROLOGUE = auto()  # dequantization and the residual add, which precede the statistics
    PRE_OP = auto()
    STATISTICS = auto()
    AFFINE = auto()  # weight and bias
    POST_OP = auto()
    EPILOGUE = auto()  # quantization and the store of y
    GRADIENT = auto()  # exists only in the backward pass


class ShapeClass(Enum):
    """How the shape of an argument follows from the shape of x."""

    FULL = auto()  # the shape of x
    WEIGHT = auto()  # `NormDesc.weight_dims`
    PER_GROUP = auto()  # one value for each reduction group or scale block
    BROADCAST = auto()  # any shape that broadcasts to x, or a host scalar
    ROTARY = auto()  # broadcasts to x, except that its last axis is the rotary width
    COUNTER = auto()  # one integer in device memory
    HOST_SCALAR = auto()


class ValueKind(Enum):
    """What the values of an argument mean, which decides their valid range."""

    DATA = auto()
    MEAN = auto()
    VARIANCE = auto()
    SCALE = auto()
    ZERO_POINT = auto()
    OPERAND = auto()  # the second operand of a binary post-op, or the slope of PReLU
    CONDITION = auto()  # the mask of a select post-op
    ROTATION = auto()  # a cosine or sine table, which gets no gradient


class ArgSpec(NamedTuple):
    """The facts about one kernel argument.

    Attributes:
        name: The argument name, which kernel keys store as `Operand.role`.
        direction: Whether the kernel reads or writes the argument.
        stage: The part of the computation that uses it.
        shape_class: How its shape follows from the shape of x.
        dtypes: The dtypes that a caller may pass. Empty if the table does not restrict them.
        value_kind: What its values mean.
        is_saved: Whether this forward input is also an input of the backward kernel.
        saved_from: The forward output that the backward kernel reads under this name, if the
            forward kernel has that output. It takes precedence over the input.
        grad_name: The name of its gradient, or None if it has none.
        keyword: Its name in the public API and in error messages, if that is not `name`.
        may_alias: The input whose memory this output may share exactly.
        op_index: The index of the pre-op or post-op that it belongs to.
    """

    name: str
    direction: Direction
    stage: Stage
    shape_class: ShapeClass
    dtypes: tuple[DataType, ...] = ()
    value_kind: ValueKind = ValueKind.DATA
    is_saved: bool = False
    saved_from: str | None = None
    grad_name: str | None = None
    keyword: str | None = None
    may_alias: str | None = None
    op_index: int | None = None

    @property
    def public_name(self) -> str:
        """The name by which error messages refer to the argument."""
        return self.keyword or self.name

    @property
    def is_output(self) -> bool:
        """Whether the kernel produces the argument. False for running statistics."""
        return self.direction is Direction.OUTPUT

    @property
    def is_written(self) -> bool:
        """Whether the kernel produces or updates the argument."""
        return self.direction is not Direction.INPUT

    @property
    def is_parameter(self) -> bool:
        """Whether the argument is weight, bias or an op's operand, whose gradient is optional."""
        stages = Stage.PRE_OP, Stage.AFFINE, Stage.POST_OP
        return self.grad_name is not None and self.stage in stages


class OpArgNames(NamedTuple):
    """The names of the arguments that the pre-op or post-op at one index can have."""

    operand: str
    condition: str
    operand_grad: str
    cos: str
    sin: str


def _list_op_arg_names(prefix: str) -> tuple[OpArgNames, ...]:
    stems = f"{prefix}operand", f"{prefix}cond", f"d{prefix}operand", f"{prefix}cos", f"{prefix}sin"
    return tuple(OpArgNames(*[f"{stem}{index}" for stem in stems]) for index in range(MAX_POST_OPS))


PRE_OP_ARG_NAMES = _list_op_arg_names("pre_")
POST_OP_ARG_NAMES = _list_op_arg_names("")

_IN, _OUT, _INOUT = Direction
_PROLOGUE, _PRE_OP, _STATISTICS, _AFFINE, _POST_OP, _EPILOGUE, _GRADIENT = Stage
_FULL, _WEIGHT, _PER_GROUP, _BROADCAST, _ROTARY, _COUNTER, _HOST_SCALAR = ShapeClass

# fmt: off
_FIXED_ARG_SPECS = (
    ArgSpec("x", _IN, _PROLOGUE, _FULL, INPUT_DTYPES,
            is_saved=True, saved_from="sum", grad_name="dx"),
    ArgSpec("src_scale", _IN, _PROLOGUE, _BROADCAST, value_kind=ValueKind.SCALE),
    ArgSpec("src_zero_point", _IN, _PROLOGUE, _BROADCAST, value_kind=ValueKind.ZERO_POINT),
    ArgSpec("residual", _IN, _PROLOGUE, _FULL, INPUT_DTYPES, grad_name="dresidual"),
    ArgSpec("sum", _OUT, _PROLOGUE, _FULL, keyword="sum_out", may_alias="residual",
            grad_name="dsum"),

    ArgSpec("eps", _IN, _STATISTICS, _HOST_SCALAR),
    ArgSpec("mean", _IN, _STATISTICS, _PER_GROUP, WIDE_FLOATS, ValueKind.MEAN,
            saved_from="mean_out"),
    ArgSpec("variance", _IN, _STATISTICS, _PER_GROUP, WIDE_FLOATS, ValueKind.VARIANCE,
            saved_from="variance_out"),
    # The rounding error of `mean_out`; see `saves_mean_lo`.
    ArgSpec("mean_lo", _IN, _STATISTICS, _PER_GROUP, saved_from="mean_lo_out"),
    ArgSpec("mean_lo_out", _OUT, _STATISTICS, _PER_GROUP),
    ArgSpec("mean_out", _OUT, _STATISTICS, _PER_GROUP, value_kind=ValueKind.MEAN),
    ArgSpec("variance_out", _OUT, _STATISTICS, _PER_GROUP, value_kind=ValueKind.VARIANCE),
    ArgSpec("running_mean", _INOUT, _STATISTICS, _PER_GROUP, WIDE_FLOATS, ValueKind.MEAN,
            keyword="the running mean"),
    ArgSpec("running_variance", _INOUT, _STATISTICS, _PER_GROUP, WIDE_FLOATS, ValueKind.VARIANCE,
            keyword="the running variance"),
    ArgSpec("momentum", _IN, _STATISTICS, _HOST_SCALAR),
    ArgSpec("batches", _INOUT, _STATISTICS, _COUNTER, keyword="the count of batches"),

    ArgSpec("weight", _IN, _AFFINE, _WEIGHT, WEIGHT_DTYPES, is_saved=True, grad_name="dweight"),
    ArgSpec("bias", _IN, _AFFINE, _WEIGHT, WEIGHT_DTYPES, is_saved=True, grad_name="dbias"),

    ArgSpec("dst_scale", _IN, _EPILOGUE, _BROADCAST, value_kind=ValueKind.SCALE),
    ArgSpec("dst_zero_point", _IN, _EPILOGUE, _BROADCAST, value_kind=ValueKind.ZERO_POINT),
    ArgSpec("scale", _OUT, _EPILOGUE, _PER_GROUP, value_kind=ValueKind.SCALE, keyword="scale_out"),
    ArgSpec("y", _OUT, _EPILOGUE, _FULL, OUTPUT_DTYPES, keyword="out", may_alias="x",
            grad_name="dy"),

    ArgSpec("dy", _IN, _GRADIENT, _FULL, WIDE_FLOATS),
    ArgSpec("dsum", _IN, _GRADIENT, _FULL, WIDE_FLOATS),
    # The forward pass's x, if the backward kernel's x is the sum and a pre-op's gradient needs it.
    ArgSpec("src", _IN, _GRADIENT, _FULL, WIDE_FLOATS, keyword="x"),
    ArgSpec("dx", _OUT, _GRADIENT, _FULL, keyword="out", may_alias="dy"),
    ArgSpec("dresidual", _OUT, _GRADIENT, _FULL),
    ArgSpec("dweight", _OUT, _GRADIENT, _WEIGHT),
    ArgSpec("dbias", _OUT, _GRADIENT, _WEIGHT),

    # What a backward kernel saves for the operand pass. Layer and RMS norm save the gradients of a
    # notional shift and scale of each reduction group's xhat, which `GradCoefficients` are made of.
    ArgSpec("xhat_shift", _IN, _GRADIENT, _PER_GROUP, grad_name="dxhat_shift"),
    ArgSpec("xhat_scale", _IN, _GRADIENT, _PER_GROUP, grad_name="dxhat_scale"),
    ArgSpec("dxhat_shift", _OUT, _GRADIENT, _PER_GROUP),
    ArgSpec("dxhat_scale", _OUT, _GRADIENT, _PER_GROUP),
    ArgSpec("dx_coefficients", _OUT, _GRADIENT, _PER_GROUP),  # the other norms', for each channel
)


def _iterate_op_specs(stage: Stage, op_arg_names: Sequence[OpArgNames]) -> Iterator[ArgSpec]:
    for index, (operand, condition, operand_grad, *tables) in enumerate(op_arg_names):
        yield ArgSpec(operand, _IN, stage, _BROADCAST, value_kind=ValueKind.OPERAND,
                      is_saved=True, grad_name=operand_grad, op_index=index)
        yield ArgSpec(condition, _IN, stage, _BROADCAST, value_kind=ValueKind.CONDITION,
                      is_saved=True, op_index=index)
        yield ArgSpec(operand_grad, _OUT, _GRADIENT, _BROADCAST, op_index=index)
        for table in tables if stage is _POST_OP else ():
            yield ArgSpec(table, _IN, stage, _ROTARY, WIDE_FLOATS, ValueKind.ROTATION,
                          is_saved=True, op_index=index)
# fmt: on


ARG_SPECS = {
    spec.name: spec
    for spec in (
        *_FIXED_ARG_SPECS,
        *_iterate_op_specs(_PRE_OP, PRE_OP_ARG_NAMES),
        *_iterate_op_specs(_POST_OP, POST_OP_ARG_NAMES),
    )
}
# Maps the name of a gradient to the name of the argument that it is the gradient of.
PRIMAL_NAMES = {spec.grad_name: spec.name for spec in ARG_SPECS.values() if spec.grad_name}
# Maps a forward output to the name under which the backward kernel reads it.
SAVED_OUTPUT_NAMES = {spec.saved_from: spec.name for spec in _FIXED_ARG_SPECS if spec.saved_from}


def get_arg_spec(arg_name: str) -> ArgSpec:
    """Return the row of `ARG_SPECS` for `arg_name`, such as "weight" or "operand3"."""
    try:
        return ARG_SPECS[arg_name]
    except KeyError:
        raise KeyError(f"ARG_SPECS has no argument named {arg_name!r}") from None


def get_grad_name(arg_name: str) -> str:
    """Return the name of the gradient of `arg_name`, which must be differentiable."""
    if (grad_name := get_arg_spec(arg_name).grad_name) is None:
        raise KeyError(f"argument {arg_name!r} has no gradient")
    return grad_name


def get_shape_source(output_name: str) -> str | None:
    """Return the input whose shape and memory order an output has, or None for a statistic."""
    is_full_size = ARG_SPECS[output_name].shape_class is ShapeClass.FULL
    return "x" if is_full_size else PRIMAL_NAMES.get(output_name)


def get_dtype_source(output_name: str) -> str | None:
    """Return the input whose dtype an output has by default, or None for a statistic."""
    return PRIMAL_NAMES.get(output_name) or ARG_SPECS[output_name].may_alias


def list_arg_names(shape_class: ShapeClass) -> tuple[str, ...]:
    """Return the names of the arguments of `shape_class`, in table order."""
    return tuple(spec.name for spec in ARG_SPECS.values() if spec.shape_class is shape_class)


def map_saved_args(forward_arg_names: Collection[str], saves_src: bool = False) -> dict[str, str]:
    """Map each backward input that the forward pass saves to its name in `forward_arg_names`.

    `saves_src` is `needs_src` of the problem.
    """
    saved_names = {name: name for name in forward_arg_names if ARG_SPECS[name].is_saved}
    saved_names |= {
        backward_name: forward_name
        for forward_name, backward_name in SAVED_OUTPUT_NAMES.items()
        if forward_name in forward_arg_names
    }
    return saved_names | {"src": "x"} if saves_src else saved_names


def saves_mean_lo(is_centered: bool, has_given_stats: bool, dtypes: Collection[DataType]) -> bool:
    """Return whether the forward pass saves the rounding error of its float64 mean.

    `dtypes` are those of x, y and any residual. If one is float64, so is the compute type, and that
    error would dominate the gradients' once the mean is far larger than the standard deviation.
    """
    return is_centered and not has_given_stats and DataType.f64 in dtypes


def needs_src(desc: NormDesc) -> bool:
    """Return whether the backward kernel of `desc` reads the forward x besides the saved sum."""
    return desc.residual is not None and any(
        has_input_dependent_grad(op.alg, op.src1.is_host_scalar)
        if isinstance(op, Binary)
        else has_input_dependent_grad(op)
        for op in desc.pre_ops
    )


def has_input_dependent_grad(op: object, has_scalar_operand: bool = False) -> bool:
    """Return whether a gradient of the pre-op `op` depends on the value that it is applied to.

    `op` needs no shapes: a binary op is given by its `BinaryAlg`, as in `ops.PostOp.op`.
    """
    if isinstance(op, BinaryAlg):
        is_scaling = op in (BinaryAlg.mul, BinaryAlg.div) and has_scalar_operand
        return not is_scaling and op not in (BinaryAlg.add, BinaryAlg.sub, BinaryAlg.select)
    return not (isinstance(op, Cast) or (isinstance(op, Eltwise) and op.alg is EltwiseAlg.linear))


def list_op_tensor_fields(names: OpArgNames, op: PostOp) -> dict[str, str]:
    """Map each field of `op` that holds a `TensorDesc` to its argument name."""
    if isinstance(op, Rope):
        return {"cos": names.cos, "sin": names.sin}
    if not isinstance(op, Binary):
        return {}
    return {"src1": names.operand} | ({} if op.cond is None else {"cond": names.condition})


def replace_op_tensors(
    desc: NormDesc, get_tensor: Callable[[str, TensorDesc], TensorDesc], **changes: object
) -> NormDesc:
    """Return `desc` with `changes`, and `get_tensor(arg_name, tensor)` for each op's tensors."""

    def replace_in_chain(ops: PostOps, op_arg_names: Sequence[OpArgNames]) -> PostOps:
        new_ops = []
        for names, op in zip(op_arg_names, ops, strict=False):
            tensors = {
                field: get_tensor(arg_name, getattr(op, field))
                for field, arg_name in list_op_tensor_fields(names, op).items()
            }
            new_ops.append(replace_fields(op, **tensors) if tensors else op)
        return replace_fields(ops, ops=tuple(new_ops))

    if desc.attrs.post_ops:
        post_ops = replace_in_chain(desc.attrs.post_ops, POST_OP_ARG_NAMES)
        changes["attrs"] = replace_fields(desc.attrs, post_ops=post_ops)
    if desc.pre_ops:
        changes["pre_ops"] = replace_in_chain(desc.pre_ops, PRE_OP_ARG_NAMES)
    return replace_fields(desc, **changes)


def make_dense_desc(
    dims: Sequence[int], dtype: DataType, order: Sequence[int] | None = None
) -> TensorDesc:
    """Return a dense descriptor whose axes are stored in `order`, outermost first."""
    return make_tensor_desc(tuple(dims), dtype, compute_strides(dims, order or range(len(dims))))


def compute_strides(dims: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a dense tensor whose axes are stored in `order`, outermost first."""
    strides = [0] * len(dims)
    stride = 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= dims[axis] if is_symbolic(dims[axis]) else max(dims[axis], 1)
    return tuple(strides)


def get_memory_order(tensor: TensorDesc) -> list[int]:
    """Return the axes of `tensor`, outermost first. An axis with stride 0 keeps its index."""
    strides, axes = tensor.strides, range(tensor.rank)
    by_stride = iter(sorted(axes, key=lambda axis: (not strides[axis], -abs(strides[axis]))))
    return [next(by_stride) if strides[axis] else axis for axis in axes]


def make_dense_like(tensor: TensorDesc, dtype: DataType) -> TensorDesc:
    """Return a dense descriptor of `dtype` with the shape and memory order of `tensor`."""
    return make_dense_desc(tensor.dims, dtype, get_memory_order(tensor))


def is_dense(tensor: TensorDesc) -> bool:
    """Return whether the elements of `tensor` fill a range of memory, at positive strides."""
    return make_dense_like(tensor, tensor.dtype).strides == tensor.strides


def expand_rank(tensor: TensorDesc, rank: int) -> TensorDesc:
    """Prepend axes of size 1 to `tensor` until it has `rank` axes, as broadcasting does."""
    added_count = rank - tensor.rank
    if not added_count:
        return tensor
    return make_tensor_desc(
        (1,) * added_count + tensor.dims, tensor.dtype, (0,) * added_count + tensor.strides
    )


def _make_desc_from_mask(desc: NormDesc, mask: int, dtype: DataType) -> TensorDesc:
    """Return a dense descriptor with the size of x on the axes in `mask`, and 1 elsewhere."""
    dims = [size if mask >> axis & 1 else 1 for axis, size in enumerate(desc.src.dims)]
    return make_dense_desc(dims, dtype)


def get_quant_mode(desc: NormDesc) -> QuantMode:
    """Return whether the scale of y is an input or is computed, and how."""
    entry = desc.attrs.scales.get(Arg.dst)
    return entry.mode if entry else QuantMode.static_sazp


def get_scale_block_size(desc: NormDesc) -> int:
    """Return how many values of the last axis share a computed scale, or 0 if a whole row does."""
    entry = desc.attrs.scales.get(Arg.dst)
    return entry.groups[-1] if entry and entry.groups else 0


def get_per_group_dims(desc: NormDesc, arg_name: str) -> tuple[int, ...]:
    """Return the shape of `arg_name`, which is a statistic or the computed scale."""
    if arg_name == "scale" and (block_size := get_scale_block_size(desc)):
        return (*desc.src.dims[:-1], desc.src.dims[-1] // block_size)
    return desc.stats_dims


def get_input_descs(desc: NormDesc) -> TensorDescs:
    """Return the inputs of the forward pass, in the order that a prepared call takes them."""
    input_descs = {"x": desc.src}
    is_centered = desc.kind is not NormKind.rms
    for arg_name, dtype, dims in (
        ("weight", desc.weight, desc.weight_dims),
        ("bias", desc.bias, desc.weight_dims),
        ("mean", desc.stats if is_centered else None, desc.stats_dims),
        ("variance", desc.stats, desc.stats_dims),
        ("running_mean", desc.running, desc.stats_dims),
        ("running_variance", desc.running, desc.stats_dims),
    ):
        if dtype:
            input_descs[arg_name] = make_dense_desc(dims, dtype)
    if desc.residual is not None:
        input_descs["residual"] = desc.residual
    for names, op in (
        *zip(PRE_OP_ARG_NAMES, desc.pre_ops, strict=False),
        *zip(POST_OP_ARG_NAMES, desc.attrs.post_ops, strict=False),
    ):
        if isinstance(op, PRelu):
            input_descs[names.operand] = _make_desc_from_mask(desc, op.mask, op.dtype)
        for field, arg_name in list_op_tensor_fields(names, op).items():
            input_descs[arg_name] = getattr(op, field)
    for arg_name, entry in (
        ("src_scale", desc.attrs.scales.get(Arg.src0)),
        ("src_zero_point", desc.attrs.zero_points.get(Arg.src0)),
        ("dst_scale", desc.attrs.scales.get(Arg.dst)),
        ("dst_zero_point", desc.attrs.zero_points.get(Arg.dst)),
    ):
        if entry and entry.mode is QuantMode.static_sazp:
            input_descs[arg_name] = (
                SCALAR_DESC
                if entry.host_scalar
                else _make_desc_from_mask(desc, entry.mask, entry.dtype)
            )
    return input_descs


def get_arg_descs(desc: NormDesc) -> TensorDescs:
    """Return the inputs and outputs of the kernel for `desc`, if the caller passes no output.

    The gradients of parameters are omitted, because `compute_layout` decides their shapes.
    """
    input_descs = get_input_descs(desc) | {"eps": SCALAR_DESC}
    if desc.is_forward:
        return input_descs | _get_forward_descs(desc)
    return _get_backward_descs(desc, input_descs)


def _get_forward_descs(desc: NormDesc) -> TensorDescs:
    """Return the arguments that the forward kernel has besides `get_input_descs(desc)`."""
    arg_descs = {"y": desc.dst}
    if desc.running:
        arg_descs |= {"momentum": SCALAR_DESC, "batches": make_dense_desc((), DataType.s64)}
    if desc.residual is not None and desc.prop is PropKind.forward_training:
        arg_descs["sum"] = make_dense_like(desc.src, desc.residual.dtype)
    if get_quant_mode(desc) is not QuantMode.static_sazp:
        scale_dims = get_per_group_dims(desc, "scale")
        arg_descs["scale"] = make_dense_desc(scale_dims, desc.attrs.scales.entries[Arg.dst].dtype)
    return arg_descs | _get_statistics_descs(desc, "mean_out", "mean_lo_out", "variance_out")


def _get_backward_descs(desc: NormDesc, input_descs: TensorDescs) -> TensorDescs:
    """Return the arguments of the backward kernel. With a residual, its x is the saved sum."""
    arg_descs = {
        arg_name: tensor
        for arg_name, tensor in input_descs.items()
        if arg_name != "residual" and not ARG_SPECS[arg_name].is_written
    }
    arg_descs |= _get_statistics_descs(desc, "mean", "mean_lo", "variance")
    arg_descs |= {"dy": desc.dst, "dx": make_dense_like(desc.src, desc.src.dtype)}
    if desc.residual is not None:
        arg_descs["x"] = make_dense_like(desc.src, desc.residual.dtype)
        if desc.pre_ops or desc.residual.dtype is not desc.src.dtype:
            arg_descs["dresidual"] = arg_descs["x"]
        if needs_src(desc):
            arg_descs["src"] = desc.src
    return arg_descs


def get_differentiable_descs(desc: NormDesc, frozen: Collection[str] = ()) -> TensorDescs:
    """Return the parameters that get a gradient and are not in `frozen`.

    A `backward_data` descriptor has none.
    """
    if desc.prop is PropKind.backward_data:
        return {}
    return {
        arg_name: tensor
        for arg_name, tensor in get_input_descs(desc).items()
        if ARG_SPECS[arg_name].is_parameter
        and tensor.dtype.is_float
        and not tensor.is_host_scalar
        and arg_name not in frozen
    }


def get_empty_grad_descs(desc: NormDesc, frozen: Collection[str] = ()) -> TensorDescs:
    """Return the gradients of the parameters for an empty x, for which no kernel runs."""
    parameter_descs = {} if desc.is_forward else get_differentiable_descs(desc, frozen)
    return {
        get_grad_name(arg_name): make_dense_like(tensor, tensor.dtype)
        for arg_name, tensor in parameter_descs.items()
    }


def _get_statistics_descs(
    desc: NormDesc, mean_name: str, mean_lo_name: str, variance_name: str
) -> TensorDescs:
    names = [variance_name] if desc.kind is NormKind.rms else [mean_name, variance_name]
    dtypes = [tensor.dtype for tensor in (desc.src, desc.dst, desc.residual) if tensor is not None]
    if saves_mean_lo(desc.kind is not NormKind.rms, desc.stats is not None, dtypes):
        names.append(mean_lo_name)
    return dict.fromkeys(names, make_dense_desc(desc.stats_dims, DataType.f64))
