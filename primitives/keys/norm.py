"""The descriptor of a normalization problem."""

from enum import StrEnum
from math import inf, isfinite, prod

from primkey.serial import added, named_enum, record

from .attributes import Attributes
from .dtypes import FP8, INT8, WIDE_FLOATS, DataType
from .errors import INT64_MAX, ShapeError, check_choice
from .post_ops import Binary, Depthwise, PostOps, PRelu, Rope, Sum
from .quant import FP_BLOCK_SIZES, MX_BLOCK_SIZE, Arg, QuantEntry, QuantMode
from .tensor import FormatKind, TensorDesc


@named_enum("primkey.NormKind")
class NormKind(StrEnum):
    """The kind of normalization. Instance norm is group norm with one group per channel."""

    group = "group"
    batch = "batch"
    layer = "layer"
    rms = "rms"


@named_enum("primkey.PropKind")
class PropKind(StrEnum):
    """The propagation kind. Training also outputs statistics; `backward_data` computes only dx."""

    forward_training = "forward_training"
    forward_inference = "forward_inference"
    backward = "backward"
    backward_data = "backward_data"


_GROUP, _BATCH, _BLOCKED = NormKind.group, NormKind.batch, FormatKind.blocked
_ROW_NORM_KINDS = (NormKind.layer, NormKind.rms)
_FORWARD_PROP_KINDS = (PropKind.forward_training, PropKind.forward_inference)
INPUT_DTYPES = (*WIDE_FLOATS, *INT8)
OUTPUT_DTYPES = (*INPUT_DTYPES, *FP8)
WEIGHT_DTYPES = (*WIDE_FLOATS, *FP8)


@record("primkey.NormDesc")
class NormDesc:
    """The shapes, layouts, data types and attributes of a normalization problem.

    In a backward problem `dst` describes dy, dx is like `src`, and the post-ops and residual are
    the forward pass's. `weight` and `bias` are data types, or None when absent. `stats` is the
    data type of a precomputed mean and variance, and `running` that of the running statistics to
    update. The src0 scale and zero point dequantize: x = scale * (q - zero point).

    `pre_ops` apply to x after that, and before the residual is added. The effective weight is
    `weight_offset + weight`. Layer and RMS norm reduce the axes from `axis` up to but without
    `end_axis`, which is None if they reach the last axis. With `clamp_eps`, RMS norm divides by
    sqrt(max(mean square, eps)).
    """

    kind: NormKind
    prop: PropKind
    src: TensorDesc
    dst: TensorDesc
    eps: float = 1e-5
    groups: int = 0
    axis: int = 0
    weight: DataType | None = None
    bias: DataType | None = None
    stats: DataType | None = None
    running: DataType | None = None
    residual: TensorDesc | None = None
    attrs: Attributes = Attributes()
    pre_ops: PostOps = added(PostOps())
    weight_offset: float = added(0.0)
    end_axis: int | None = added(None)
    clamp_eps: bool = added(False)

    def __post_init__(self) -> None:
        if not 0 <= self.eps < inf:
            raise ValueError(f"eps must be finite and at least 0, got {self.eps}")
        if self.clamp_eps and self.kind is not NormKind.rms:
            raise ValueError(f"clamp_eps is for RMS norm, not for {self.kind} norm")
        if self.weight_offset:
            if not isfinite(self.weight_offset):
                raise ValueError(f"weight_offset must be finite, got {self.weight_offset}")
            if self.weight is None:
                raise ValueError(f"weight_offset={self.weight_offset} needs a weight")
        self._check_reduction()
        self._check_tensors()
        self._check_dtypes()
        self._check_attributes()

    def _check_reduction(self) -> None:
        kind, dims, groups = self.kind, self.src.dims, self.groups
        if kind in _ROW_NORM_KINDS:
            if not dims:
                raise ShapeError(f"{kind} norm needs x with at least 1 dimension, got a scalar")
            if not 0 <= self.axis < len(dims):
                raise ShapeError(f"axis {self.axis} is out of range for x of shape {dims}")
            if self.end_axis is not None and not self.axis < self.end_axis < len(dims):
                raise ShapeError(
                    f"end_axis must be None, or above axis {self.axis} and below the rank of x, "
                    f"{len(dims)}; got {self.end_axis}"
                )
        elif len(dims) < 2:
            raise ShapeError(f"{kind} norm needs x of shape (N, C, ...), got {dims}")
        elif self.axis:
            raise ValueError(f"{kind} norm has no axis, got {self.axis}")
        elif self.end_axis is not None:
            raise ValueError(f"{kind} norm has no end_axis, got {self.end_axis}")
        if kind is _GROUP:
            if not 0 < groups <= INT64_MAX:
                raise ShapeError(f"groups must be positive and below 2**63, got {groups}")
            if dims[1] % groups:
                raise ShapeError(
                    f"{groups} groups do not divide the {dims[1]} channels of x, of shape {dims}"
                )
        elif groups:
            raise ValueError(f"{kind} norm has no groups, got {groups}")
        if kind is _BATCH and self.stats is None and self.reduced_size == 1:
            raise ShapeError(
                "batch norm needs more than 1 value per channel to compute statistics, "
                f"got x of shape {dims}; pass stats= to use precomputed statistics"
            )
        if self.running is not None:
            if kind is not _BATCH:
                raise ValueError(f"only batch norm updates running statistics, not {kind} norm")
            if self.stats is not None:
                raise ValueError("running statistics cannot be updated when stats are given")

    def _check_tensors(self) -> None:
        src, dst, is_forward = self.src, self.dst, self.prop in _FORWARD_PROP_KINDS
        self._check_shape_and_format("x", src)
        self._check_shape_and_format("the output" if is_forward else "dy", dst)
        if self.residual is not None:
            self._check_shape_and_format("residual", self.residual)
        if is_forward and 0 in dst.strides and dst.size:
            for axis, size in enumerate(dst.dims):
                if size > 1 and not dst.strides[axis]:
                    raise ShapeError(f"the output overlaps itself: dimension {axis} has stride 0")

    def _check_shape_and_format(self, name: str, tensor: TensorDesc) -> None:
        if tensor.dims != self.src.dims:
            raise ShapeError(f"{name} has shape {tensor.dims} but x has {self.src.dims}")
        if tensor.format is not _BLOCKED:
            raise ShapeError(f"{name} needs a layout, got format {tensor.format}")

    def _check_dtypes(self) -> None:
        if self.prop in _FORWARD_PROP_KINDS:
            check_choice("the dtype of x", self.src.dtype, INPUT_DTYPES)
            check_choice("the dtype of the output", self.dst.dtype, OUTPUT_DTYPES)
        else:
            check_choice("the dtype of x in a backward pass", self.src.dtype, WIDE_FLOATS)
            check_choice("the dtype of dy", self.dst.dtype, WIDE_FLOATS)
        if self.weight:
            check_choice("the dtype of weight", self.weight, WEIGHT_DTYPES)
        if self.bias:
            check_choice("the dtype of bias", self.bias, WEIGHT_DTYPES)
        if statistics := self.stats or self.running:
            check_choice("the dtype of the statistics", statistics, WIDE_FLOATS)
        if self.residual is not None:
            check_choice("the dtype of residual", self.residual.dtype, INPUT_DTYPES)

    def _check_attributes(self) -> None:
        attrs = self.attrs
        if attrs.post_ops.ops:
            self._check_ops("post-op", attrs.post_ops)
        if self.pre_ops.ops:
            for index, op in enumerate(self.pre_ops.ops):
                if type(op) in (Sum, Depthwise, Rope):
                    name = type(op).__name__.lower()
                    raise ValueError(f"pre_ops must be pointwise, but pre_ops[{index}] is {name}")
            self._check_ops("pre-op", self.pre_ops)
        for arg, entry in attrs.scales.entries.items():
            self._check_quantization("scale", arg, entry)
        for arg, entry in attrs.zero_points.entries.items():
            self._check_quantization("zero point", arg, entry)
        if attrs.dropout and attrs.dropout.mask:
            self._check_shape_and_format("the dropout mask", attrs.dropout.mask)

    def _check_ops(self, stage: str, ops: PostOps) -> None:
        dims = self.src.dims
        for index, op in enumerate(ops.ops):
            if type(op) is Binary:
                self._check_operand("the operand", (stage, index, op.alg), op.src1, dims)
                if op.cond is not None:
                    self._check_operand("the condition", (stage, index, op.alg), op.cond, dims)
            elif type(op) is PRelu:
                self._check_mask(f"{stage} {index} (prelu)", op.mask)
            elif type(op) is Sum:
                self._check_sum(op)
            elif type(op) is Rope:
                self._check_rope(index, op)

    def _check_rope(self, index: int, op: Rope) -> None:
        dims = self.src.dims
        if self.kind not in _ROW_NORM_KINDS:
            raise ValueError(f"rope follows only a layer or RMS norm, not a {self.kind} norm")
        if op.width > dims[-1]:
            raise ShapeError(
                f"cos and sin of rope have {op.width} columns, but x, of shape {dims}, has only "
                f"{dims[-1]}"
            )
        for name, table in (("cos", op.cos), ("sin", op.sin)):
            self._check_operand(name, ("post-op", index, "rope"), table, (*dims[:-1], op.width))

    def _check_operand(
        self, name: str, owner: tuple[str, int, str], tensor: TensorDesc, dims: tuple[int, ...]
    ) -> None:
        """Check that `tensor` broadcasts to `dims`. `owner` is its op's stage, index and name."""
        actual = tensor.dims
        if tensor.format is not _BLOCKED:
            if tensor.is_host_scalar:
                return
            problem = "needs a layout, got format any"
        elif len(actual) != len(dims):
            problem = f"has shape {actual} but needs the {len(dims)} dimensions of x, {dims}"
        elif actual == dims or can_broadcast(actual, dims):
            return
        else:
            problem = f"has shape {actual}, which does not broadcast to that of x, {dims}"
        stage, index, op_name = owner
        raise ShapeError(f"{name} of {stage} {index} ({op_name}) {problem}")

    def _check_mask(self, name: str, mask: int) -> None:
        if mask >> len(self.src.dims):
            raise ShapeError(f"{name} has mask {mask}, but x has only {self.src.rank} dimensions")

    def _check_sum(self, op: Sum) -> None:
        if not self.is_forward:
            return  # dst is dy here, whose type need not be the forward result's
        dtype = op.dtype or self.dst.dtype
        if dtype.bits != self.dst.dtype.bits:
            raise ValueError(f"sum cannot read an output of dtype {self.dst.dtype} as {dtype}")
        if op.zero_point:
            check_choice("the dtype of a sum with a zero point", dtype, INT8)

    def _check_quantization(self, parameter: str, arg: Arg, entry: QuantEntry) -> None:
        name, dims = f"the {arg} {parameter}", self.src.dims
        if arg not in ("src0", "dst"):
            raise ValueError(f"a norm has a {parameter} on src0 or dst only, got one on {arg}")
        self._check_mask(name, entry.mask)
        if entry.mode is not QuantMode.static_sazp:
            self._check_dynamic_scale(arg, entry)
        if entry.groups:
            for size, group in zip((1, *dims)[-2:], entry.groups, strict=True):
                if size % group:
                    raise ShapeError(
                        f"{name} has a block_size of {group}, which does not divide {size} "
                        f"in x of shape {dims}"
                    )

    def _check_dynamic_scale(self, arg: Arg, entry: QuantEntry) -> None:
        if arg is not Arg.dst or self.kind not in _ROW_NORM_KINDS:
            raise ValueError(
                "only the dst scale of a layer or RMS norm can be dynamic (computed), "
                f"got the {arg} scale of a {self.kind} norm"
            )
        block_size = entry.groups[-1] if entry.groups else 0
        if entry.mode is QuantMode.dynamic_fp and block_size not in (0, *FP_BLOCK_SIZES):
            raise ValueError(f"block_size must be 64 or 128, got {block_size}")
        expected = make_dynamic_scale(entry.mode, self.src.rank, self.normalized_axes, block_size)
        mask, dtype, groups = expected.mask, expected.dtype, list(expected.groups)
        if (entry.mask, entry.dtype, list(entry.groups)) != (mask, dtype, groups):
            raise ValueError(
                f"a {entry.mode} scale for this problem needs mask {mask}, dtype {dtype} and "
                f"groups {tuple(groups)}, got {entry.mask}, {entry.dtype} and {entry.groups}"
            )

    @property
    def is_forward(self) -> bool:
        """Whether this is a forward problem."""
        return self.prop in _FORWARD_PROP_KINDS

    @property
    def normalized_axes(self) -> range:
        """The axes that a layer or RMS norm reduces."""
        return range(self.axis, self.end_axis or len(self.src.dims))

    @property
    def variable_axes(self) -> tuple[int, ...]:
        """The batch, row and spatial axes: those along which the weight does not vary."""
        weight_axes = self.normalized_axes if self.kind in _ROW_NORM_KINDS else (1,)
        return tuple(axis for axis in range(len(self.src.dims)) if axis not in weight_axes)

    @property
    def reduced_size(self) -> int:
        """The number of elements that each mean and variance is reduced over."""
        dims = self.src.dims
        if self.kind in _ROW_NORM_KINDS:
            return prod(dims[self.axis : self.end_axis])
        return (dims[0] if self.kind is _BATCH else dims[1] // self.groups) * prod(dims[2:])

    @property
    def stats_dims(self) -> tuple[int, ...]:
        """The shape of the mean and the variance."""
        dims = self.src.dims
        if self.kind in _ROW_NORM_KINDS:
            return dims[: self.axis] + (dims[self.end_axis :] if self.end_axis else ())
        return (dims[1],) if self.kind is _BATCH else (dims[0], self.groups)

    @property
    def weight_dims(self) -> tuple[int, ...]:
        """The shape of the weight and the bias."""
        dims = self.src.dims
        return dims[self.axis : self.end_axis] if self.kind in _ROW_NORM_KINDS else dims[1:2]

    @property
    def ncdhw(self) -> tuple[int, ...]:
        """The shape of src as (N, C, D, H, W), 1 where absent. Extra dimensions fold into D."""
        dims = (*self.src.dims, 1)[: max(2, self.src.rank)]
        spatial = (1, 1, 1, *dims[2:])
        return (*dims[:2], prod(spatial[:-2]), *spatial[-2:])

    @property
    def ncdhw_strides(self) -> tuple[int, ...]:
        """The strides of src for N, C and the last three spatial dimensions: 0 where absent."""
        strides = self.src.strides
        return (*(*strides, 0)[:2], *(0, 0, 0, *strides[2:])[-3:])

    @property
    def batch(self) -> int:
        """The batch size: N of `ncdhw`."""
        return self.ncdhw[0]

    @property
    def channels(self) -> int:
        """The number of channels: C of `ncdhw`."""
        return self.ncdhw[1]

    @property
    def depth(self) -> int:
        """The depth: D of `ncdhw`."""
        return self.ncdhw[2]

    @property
    def height(self) -> int:
        """The height: H of `ncdhw`."""
        return self.ncdhw[3]

    @property
    def width(self) -> int:
        """The width: W of `ncdhw`."""
        return self.ncdhw[4]

    @property
    def batch_stride(self) -> int:
        """The stride of N in src."""
        return self.ncdhw_strides[0]

    @property
    def channel_stride(self) -> int:
        """The stride of C in src."""
        return self.ncdhw_strides[1]

    @property
    def depth_stride(self) -> int:
        """The stride of D in src."""
        return self.ncdhw_strides[2]

    @property
    def height_stride(self) -> int:
        """The stride of H in src."""
        return self.ncdhw_strides[3]

    @property
    def width_stride(self) -> int:
        """The stride of W in src."""
        return self.ncdhw_strides[4]


def can_broadcast(dims: tuple[int, ...], target_dims: tuple[int, ...]) -> bool:
    """Return whether `dims` has the rank of `target_dims`, and broadcasts to it."""
    return len(dims) == len(target_dims) and all(
        size in (1, target_size) for size, target_size in zip(dims, target_dims, strict=True)
    )


def make_dynamic_scale(mode: QuantMode, rank: int, axes: range, block_size: int = 0) -> QuantEntry:
    """Return the dst scale that a layer or RMS norm over `axes` computes in the dynamic `mode`.

    A `dynamic_fp` scale is per `block_size` values of the last axis, or per row if that is 0.
    """
    full_mask = (1 << rank) - 1
    if mode is not QuantMode.dynamic_fp:
        return QuantEntry(full_mask, DataType.e8m0, (1, MX_BLOCK_SIZE), mode=mode)
    if block_size:
        return QuantEntry(full_mask, DataType.f32, (1, block_size), mode=mode)
    return QuantEntry(full_mask & ~sum(1 << axis for axis in axes), DataType.f32, mode=mode)
