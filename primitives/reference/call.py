"""The arguments and results of one call of a norm, as NumPy arrays in their stored data types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# NumPy's type stubs have no scalar type for bfloat16 and fp8.
type Array = NDArray[Any]
type DType = np.dtype[Any]
type Kind = Literal["group", "instance", "batch", "layer", "rms"]
type DynamicScale = Literal["per_row", "per_block", "mx", "mx_ceil"]


@dataclass(frozen=True, eq=False)
class Op:
    """An eltwise or binary algorithm with its oneDNN `name`, "prelu", "sum", "cast" or "rope".

    For "sum", `alpha` is the scale, `beta` the zero point, and `operand` the previous y.

    Attributes:
        operand_ops: The eltwise ops and casts that a binary op applies to `operand` first.
        dtype: The data type that "cast" rounds to.
        cos, sin, interleaved, product_dtype: The arguments of "rope".
    """

    name: str
    alpha: float = 0.0
    beta: float = 0.0
    scale: float = 1.0
    operand: Array | float | None = None
    cond: Array | float | None = None
    operand_ops: tuple[Op, ...] = ()
    dtype: DType | None = None
    cos: Array | None = None
    sin: Array | None = None
    interleaved: bool = False
    product_dtype: DType | None = None


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of a norm, named as in the public functions."""

    kind: Kind
    x: Array
    weight: Array | None = None
    bias: Array | None = None
    groups: int = 1
    axis: int = -1
    eps: float = 1e-5
    stats: tuple[Array | None, Array] | None = None
    update_running: tuple[Array, Array] | None = None
    momentum: float = 0.1
    residual: Array | None = None
    post_ops: tuple[Op, ...] = ()
    dtype: DType | None = None
    src_scale: Array | float | None = None
    src_zero_point: Array | float | None = None
    dst_scale: Array | float | DynamicScale | None = None
    dst_zero_point: Array | float | None = None
    weight_offset: float = 0.0
    pre_ops: tuple[Op, ...] = ()
    axes: tuple[int, ...] | None = None
    block_size: int | None = None
    clamp_eps: bool = False

    @property
    def normalized_axes(self) -> slice:
        """The axes of x that layer and RMS norm reduce over."""
        rank = self.x.ndim
        if self.axes is None:
            return slice(self.axis % rank, rank)
        axes = [axis % rank for axis in self.axes]
        return slice(min(axes), max(axes) + 1)

    @property
    def result_type(self) -> DType:
        """The data type of y."""
        return self.x.dtype if self.dtype is None else np.dtype(self.dtype)

    @property
    def compute_dtype(self) -> DType:
        """The data type that the kernels compute in."""
        dtypes = [self.x.dtype, self.result_type]
        if self.residual is not None:
            dtypes.append(self.residual.dtype)
        return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)

    @property
    def tolerance(self) -> float:
        """The tolerance in the error bounds of docs/numerics.md."""
        return 1e-12 if self.compute_dtype == np.float64 else 2e-5

    @property
    def rounding_error(self) -> float:
        """The relative error of a few operations in `compute_dtype`."""
        return 2 * float(np.finfo(self.compute_dtype).eps)


@dataclass(frozen=True, eq=False)
class Outputs[T]:
    """The results of a forward call. The running statistics are those after the update."""

    y: T
    sum: T | None = None
    scale: T | None = None
    mean: T | None = None
    variance: T | None = None
    running_mean: T | None = None
    running_variance: T | None = None


@dataclass(frozen=True, eq=False)
class Gradients[T]:
    """The results of a backward call.

    `operands` has one entry for each post-op, and `pre_operands` one for each pre-op.
    """

    x: T
    weight: T | None = None
    bias: T | None = None
    residual: T | None = None
    operands: tuple[T | None, ...] = ()
    pre_operands: tuple[T | None, ...] = ()
