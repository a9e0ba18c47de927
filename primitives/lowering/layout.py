"""`IndexLayout`: a problem of any rank and strides, in the kernel indices i, j and k.

The layer pattern maps the leading axes to i and j, and the normalized axes to k. Channels-first
(`Pattern.rows`) is (batch, channel, spatial), and channels-last (`Pattern.columns`) is (batch,
spatial, channel). The strided pattern maps the normalized axes to j, and those after them in memory
to k. An argument has any stride along i and j, and a stride of 1 or 0 along k.

A layer norm's operand can need a third leading stride, as a (1, S, 1, D) table of a (B, S, H, D) x
does. The *outer index* is then i divided by the extent of the inner axes of i.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from primkey.primitives.keys import (
    Access,
    NormKernel,
    Pattern,
    TensorDesc,
)
from primkey.primitives.utils.integer_math import compute_magic_multiplier
from primkey.serial import replace

from . import arg_table
from .arg_table import ARG_SPECS, ShapeClass, Stage, get_arg_spec

FULL_SIZE_ARGS = frozenset(arg_table.list_arg_names(ShapeClass.FULL))
AFFINE_ARGS = tuple(spec.name for spec in ARG_SPECS.values() if spec.stage is Stage.AFFINE)
PER_GROUP_ARGS = frozenset(arg_table.list_arg_names(ShapeClass.PER_GROUP))
OUTER_INDEX_BITS = 31  # the most that i can have, for its division by a multiplication


class IndexAxes(NamedTuple):
    """The axes of x that each kernel index covers, outermost first. k is the contiguous index."""

    i: list[int]
    j: list[int]
    k: list[int]


class ArgLayout(NamedTuple):
    """The layout in which the kernel accesses an argument. An array in another one is copied."""

    tensor: TensorDesc
    access: Access
    strides: tuple[int, int] = (0, 0)  # in bytes, for the indices i and j


class IndexLayout(NamedTuple):
    """A kernel, the extents of its indices, and the layout of each argument.

    Attributes:
        channel_count: In the layer pattern, each row counts as a channel.
        channels_per_group: The channels of one reduction group.
        reduces_batch: Whether a reduction group spans all samples, as in batch norm.
        fold_factor: The spatial positions that one row of the channels-last pattern holds.
        channels_per_weight: The adjacent channels of that pattern that share one weight.
        peeled_size: The positions in the peeled head and tail of a channels-first segment, which
            `spatial_size` does not count.
        in_place: Whether an output may alias an input exactly.
        scale_block_stride: The bytes from one block's computed scale to the next in its row.
        outer_strides: The bytes that each of `arg_layouts` advances with the outer index, beyond
            its stride along i. Empty unless the kernel `has_outer_index`.
        outer_divisor: The values of i for each value of the outer index.
        axes: The axes of x that the indices cover, before a planner folds them.
        pass_operands: The operands whose gradients `operand_pass` sums, and the kernel omits.
    """

    kernel: NormKernel
    arg_layouts: dict[str, ArgLayout]
    batch_size: int
    channel_count: int
    spatial_size: int
    channels_per_group: int
    reduces_batch: bool
    fold_factor: int = 1
    channels_per_weight: int = 1
    peeled_size: int = 0
    deterministic: bool = True
    in_place: bool = False
    scale_block_stride: int = 0
    outer_strides: tuple[int, ...] = ()
    outer_divisor: int = 1
    axes: IndexAxes = IndexAxes([], [], [])
    pass_operands: Mapping[str, TensorDesc] = MappingProxyType({})

    @property
    def element_count(self) -> int:
        """The number of elements of x."""
        positions_per_channel = self.spatial_size * self.fold_factor + self.peeled_size
        return self.batch_size * self.channel_count * positions_per_channel

    @property
    def reduction_size(self) -> int:
        """The number of elements in one reduction group."""
        if self.kernel.pattern is Pattern.strided:
            return self.channel_count
        groups_per_sample = self.channel_count // self.channels_per_group
        group_count = groups_per_sample * (1 if self.reduces_batch else self.batch_size)
        return self.element_count // group_count

    @property
    def inner_size(self) -> int:
        """The extent of the innermost index, k."""
        is_channels_last = self.kernel.pattern is Pattern.columns
        return self.channel_count * self.fold_factor if is_channels_last else self.spatial_size

    def get_item_bytes(self, arg_name: str) -> int:
        return self.arg_layouts[arg_name].tensor.dtype.bits // 8

    def list_full_size_args(self) -> list[str]:
        """Return the arguments with the shape of x, other than weight and bias."""
        dims = self.arg_layouts["x"].tensor.dims
        return [
            arg_name
            for arg_name, (tensor, access, _) in self.arg_layouts.items()
            if access is Access.contiguous and tensor.dims == dims and arg_name not in AFFINE_ARGS
        ]

    def list_full_size_outputs(self) -> list[str]:
        """Return the full-size arguments that the kernel writes."""
        return [name for name in self.list_full_size_args() if get_arg_spec(name).is_output]

    def count_moved_bytes(self) -> int:
        """Return the memory traffic of one pass over every full-size argument."""
        return self.element_count * sum(map(self.get_item_bytes, self.list_full_size_args()))

    @property
    def grad_vector_count(self) -> int:
        """The most vectors that a reduced gradient has: 1, or one for each sample."""
        is_per_sample = any(
            access is Access.indexed and sample_stride
            for _, access, (sample_stride, _) in self.arg_layouts.values()
        )
        return self.batch_size if is_per_sample else 1

    def get_strides(self, arg_name: str) -> tuple[int, ...]:
        """Return the byte strides of `arg_name` along i, j and any outer index."""
        index = [*self.arg_layouts].index(arg_name)
        return self.arg_layouts[arg_name].strides + self.outer_strides[index : index + 1]

    def list_strides(self) -> list[int]:
        """Return the launch parameters that follow the arguments' addresses.

        They are each argument's strides along i and j. With an outer index, the multiplier and the
        shift that compute it follow, and `outer_strides`. Any `scale_block_stride` comes last.
        """
        strides = [stride for layout in self.arg_layouts.values() for stride in layout.strides]
        if self.kernel.has_outer_index:
            shift = (self.outer_divisor - 1).bit_length()
            multiplier = compute_magic_multiplier(self.outer_divisor, shift)
            strides += [multiplier, OUTER_INDEX_BITS + shift, *self.outer_strides]
        return [*strides, self.scale_block_stride] if self.kernel.columns_per_scale else strides

    def list_channel_pre_operands(self) -> tuple[str, ...]:
        """Return the pre-ops' arrays that are constant over a channel of one reduction group."""
        first_axis = 0 if self.reduces_batch else 1
        full_size_args = self.list_full_size_args()
        return tuple(
            arg_name
            for arg_name, (tensor, access, _) in self.arg_layouts.items()
            if get_arg_spec(arg_name).stage is Stage.PRE_OP
            and access is not Access.number
            and arg_name not in full_size_args
            and all(size == 1 for size in (*tensor.dims[first_axis:1], *tensor.dims[2:]))
        )

    def _is_dense_along_j(self, inner_size: int, hoisted: Collection[str]) -> bool:
        """Return whether each argument is constant along j, or has `inner_size` items per step."""
        return all(
            j_stride
            == (inner_size * self.get_item_bytes(name) if access is Access.contiguous else 0)
            for name, (_, access, (_, j_stride)) in self.arg_layouts.items()
            if name not in hoisted
        )

    def to_channels_last(self, hoisted: Collection[str] = ()) -> IndexLayout | None:
        """Convert a channels-first batch norm, by treating each spatial position as a channel.

        Short segments then fill whole vectors. Return None unless every argument is dense across
        channels, constant, or in `hoisted`, which the kernel indexes by the original channel.
        """
        if (
            self.kernel.pattern is not Pattern.rows
            or not self.reduces_batch
            or len(self.kernel.reduced_grads) > 2
            or self.kernel.saves_coefficients
            or not self._is_dense_along_j(self.spatial_size, hoisted)
        ):
            return None
        arg_layouts = self.arg_layouts | {
            arg_name: ArgLayout(tensor, access, (0, i_stride))
            for arg_name, (tensor, access, (i_stride, _)) in self.arg_layouts.items()
            if access is not Access.indexed and arg_name not in hoisted
        }
        return self._replace(
            kernel=replace(self.kernel, pattern=Pattern.columns),
            arg_layouts=arg_layouts,
            batch_size=1,
            channel_count=self.channel_count * self.spatial_size,
            spatial_size=self.batch_size,
            channels_per_group=self.spatial_size,
            channels_per_weight=self.spatial_size,
        )

    def fold_spatial(self, fold: int, hoisted: Collection[str] = ()) -> IndexLayout | None:
        """Return this channels-last layout with `fold` positions per row, if strides allow it.

        The kernel indexes the arguments in `hoisted` by channel, so their strides do not matter.
        """
        if self.spatial_size % fold or not self._is_dense_along_j(self.channel_count, hoisted):
            return None
        arg_layouts = {
            arg_name: ArgLayout(tensor, access, (i_stride, j_stride * fold))
            for arg_name, (tensor, access, (i_stride, j_stride)) in self.arg_layouts.items()
        }
        return self._replace(
            arg_layouts=arg_layouts, spatial_size=self.spatial_size // fold, fold_factor=fold
        )
