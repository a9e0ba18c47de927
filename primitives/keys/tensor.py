"""Tensor descriptors: sizes, element type and memory layout."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import islice
from math import isfinite, prod
from typing import Self

from primkey.serial import named_enum, record

from .dtypes import DataType
from .errors import INT64_MAX, ShapeError, check_range
from .tags import (
    MAX_RANK,
    Blocks,
    compute_block_sizes,
    compute_dense_strides,
    format_tag,
    parse_tag,
)


@named_enum("primkey.FormatKind")
class FormatKind(StrEnum):
    """The kind of memory format. `blocked` is every strided layout; `any` is unspecified."""

    blocked = "blocked"
    any = "any"
    host_scalar = "host_scalar"


_BLOCKED = FormatKind.blocked


@record("primkey.Compensation")
class Compensation:
    """The compensation sums that oneDNN appends to int8 weights. Masks give their dimensions."""

    s8s8_mask: int | None = None
    zero_point_mask: int | None = None
    scale_adjust: float = 1.0

    def __post_init__(self) -> None:
        for mask in (self.s8s8_mask, self.zero_point_mask):
            check_range("a compensation mask", mask or 0)
        if not (isfinite(self.scale_adjust) and self.scale_adjust > 0):
            raise ValueError(f"scale_adjust must be finite and positive, got {self.scale_adjust}")
        if self.s8s8_mask is None and self.zero_point_mask is None and self.scale_adjust == 1:
            raise ValueError("Compensation needs a mask or a scale_adjust; pass extra=None instead")


@record("primkey.TensorDesc")
class TensorDesc:
    """The shape, data type and layout of a tensor. `dims` are in logical order: N, C, spatial.

    `strides` count elements and may be negative or zero; a size-1 dimension gets stride 0.
    `blocks` are inner blocks as (size, dimension), innermost last. `padding` is the number of
    extra elements in each dimension, and defaults to the least that `blocks` need. `padding` and
    `padded_offsets` are () when all zero. `offset` is the storage offset, in elements.
    """

    dims: tuple[int, ...]
    dtype: DataType
    strides: tuple[int, ...]
    blocks: Blocks = ()
    padding: tuple[int, ...] = ()
    padded_offsets: tuple[int, ...] = ()
    offset: int = 0
    format: FormatKind = FormatKind.blocked
    extra: Compensation | None = None

    def __post_init__(self) -> None:
        dims, strides = self.dims, self.strides
        if len(dims) > MAX_RANK:
            raise ShapeError(f"a tensor has at most {MAX_RANK} dimensions, got {len(dims)}")
        for size in dims:
            if size < 0 or size > INT64_MAX:
                raise ShapeError(f"dims must be from 0 to 2**63 - 1, got {dims}")
        if self.format is not _BLOCKED:
            self._check_no_layout()
            return
        if len(strides) != len(dims):
            raise ShapeError(f"shape {dims} needs {len(dims)} strides, got {len(strides)}")
        if strides and max(strides) > INT64_MAX:
            raise ShapeError(f"strides must be below 2**63, got {strides}")
        if self.blocks or self.padding or self.padded_offsets or self.offset:
            self._normalize_padding()
            dims = self.padded_dims
        if 1 in dims:
            normalized = [
                0 if size == 1 else stride for size, stride in zip(dims, strides, strict=True)
            ]
            if normalized != list(strides):
                object.__setattr__(self, "strides", tuple(normalized))

    def _check_no_layout(self) -> None:
        if self.is_host_scalar and self.dims:
            raise ShapeError(f"a host scalar has no dimensions, got {self.dims}")
        if self.strides or not self.is_plain:
            raise ShapeError(f"a tensor of format {self.format} has no strides, blocks or offsets")

    def _normalize_padding(self) -> None:
        check_range("offset", self.offset, 0, INT64_MAX)
        block_sizes = compute_block_sizes(self.blocks, self.rank)
        padding = self.padding or tuple(
            -size % block for size, block in zip(self.dims, block_sizes, strict=True)
        )
        offsets = self.padded_offsets or (0,) * self.rank
        if len(padding) != self.rank or len(offsets) != self.rank:
            raise ShapeError(f"padding and padded_offsets need {self.rank} values each, or none")
        for size, block, extra, start in zip(self.dims, block_sizes, padding, offsets, strict=True):
            check_range("padding", extra, 0, INT64_MAX - size)
            check_range("a padded offset", start, 0, extra)
            if (size + extra) % block:
                raise ShapeError(
                    f"padded size {size + extra} is not a multiple of block size {block}"
                )
        object.__setattr__(self, "padding", padding if any(padding) else ())
        object.__setattr__(self, "padded_offsets", offsets if any(offsets) else ())

    @classmethod
    def from_tag(cls, dims: Sequence[int], dtype: DataType, tag: str = "abx") -> Self:
        """Return a dense tensor in the oneDNN format `tag`, such as "nhwc", "aBx16b" or "any"."""
        dims = tuple(islice(dims, MAX_RANK + 1))
        if len(dims) > MAX_RANK:
            raise ShapeError(f"a tensor has at most {MAX_RANK} dimensions, but dims has more")
        unformatted = cls(dims, dtype, (), format=FormatKind.any)
        if tag == "any":
            return unformatted
        order, blocks = parse_tag(tag, unformatted.rank)
        return cls(
            unformatted.dims, dtype, compute_dense_strides(unformatted.dims, order, blocks), blocks
        )

    @classmethod
    def host_scalar(cls, dtype: DataType) -> Self:
        """Return the descriptor of a scalar of `dtype` that is passed by value at run time."""
        return cls((), dtype, (), format=FormatKind.host_scalar)

    @property
    def is_host_scalar(self) -> bool:
        """Whether this is a scalar that is passed by value."""
        return self.format is FormatKind.host_scalar

    @property
    def is_plain(self) -> bool:
        """Whether the strides alone determine the offset of each element."""
        return not (self.blocks or self.padding or self.padded_offsets or self.offset or self.extra)

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        return len(self.dims)

    @property
    def size(self) -> int:
        """The number of elements, without padding."""
        return prod(self.dims)

    @property
    def padded_dims(self) -> tuple[int, ...]:
        """The size of each dimension, including its padding."""
        if not self.padding:
            return self.dims
        return tuple(size + extra for size, extra in zip(self.dims, self.padding, strict=True))

    @property
    def dense_bytes(self) -> int:
        """The size in bytes of a dense tensor with the shape `padded_dims`."""
        return (prod(self.padded_dims) * self.dtype.bits + 7) // 8

    @property
    def mask(self) -> int:
        """oneDNN's broadcast mask: bit d is set where dimension d has a size other than 1."""
        return sum(1 << axis for axis, size in enumerate(self.dims) if size != 1)

    @property
    def tag(self) -> str:
        """The format tag with the dimension order of `strides`. See also `is_dense`."""
        if self.format is not _BLOCKED:
            return self.format.value
        return format_tag(self.padded_dims, self.strides, self.blocks)

    @property
    def is_dense(self) -> bool:
        """Whether the elements are contiguous in memory, in the dimension order of `tag`."""
        if self.format is not _BLOCKED:
            return False
        dims = self.padded_dims
        expected = compute_dense_strides(dims, *parse_tag(self.tag, self.rank))
        return all(
            size == 1 or self.strides[axis] == expected[axis] for axis, size in enumerate(dims)
        )

    def offset_of(self, index: Sequence[int]) -> int:
        """Return the storage offset, in elements, of the element at the logical `index`."""
        if self.format is not _BLOCKED:
            raise ValueError(f"a tensor of format {self.format} has no layout")
        if len(index) != self.rank or not all(0 <= i < self.dims[d] for d, i in enumerate(index)):
            raise IndexError(f"index {tuple(index)} is outside shape {self.dims}")
        starts = self.padded_offsets or (0,) * self.rank
        outer = [i + start for i, start in zip(index, starts, strict=True)]
        offset, inner_stride = self.offset, 1
        for size, axis in reversed(self.blocks):
            outer[axis], inner = divmod(outer[axis], size)
            offset += inner * inner_stride
            inner_stride *= size
        return offset + sum(i * stride for i, stride in zip(outer, self.strides, strict=True))
