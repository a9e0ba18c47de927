"""The named tuples that CPU kernel functions pass to one another. `params.py` defines the terms.

Kernels index every argument by (i, j, k), where k is contiguous and i is the sample. In the
channels-last pattern j is the spatial position and k the channel; otherwise it is the reverse.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from primkey.primitives.codegen.values import Value
from primkey.primitives.cpu.codegen.frontend import Int64
from primkey.primitives.cpu.params import KernelParams


class KernelContext(NamedTuple):
    """The launch arguments, and the work item that a task belongs to.

    A variable named `channel` counts from `first_channel`; `j` and `k` are absolute.
    """

    arg_slots: tuple[Int64, ...]  # see `KernelArgs`
    params: KernelParams
    scratch: Int64  # the address of this work item's scratch memory
    workspace: Int64  # the address of the memory that all work items share
    sample: Int64
    first_channel: Int64
    work_item: Int64


class Tile(NamedTuple):
    """The index ranges of one task of the reduce or apply phase."""

    chunk: Int64
    channel_start: Int64
    channel_end: Int64
    sample_start: Int64
    sample_end: Int64
    spatial_start: Int64
    spatial_end: Int64


class VectorCoord(NamedTuple):
    """The index of a vector's first element: a `Coord` that device functions can construct."""

    i: Int64
    j: Int64
    k: Int64
    valid_lanes: Int64 | None  # None: all lanes


class RowBlock(NamedTuple):
    """The channels-last rows of one chunk that are accumulated in registers."""

    chunk: Int64
    i: Int64
    j_start: Int64
    j_end: Int64


class SegmentBatch(NamedTuple):
    """Segments with consecutive j, each of which has one lane in a vector of statistics."""

    first_j: Int64
    accumulators: Value  # the address of their `AccumulatorBuffer`
    scalars: Value | None  # the address of one shift or inverse scale per segment
    store_lag: Int64  # 0, or how many rows behind the loop stores outputs (`row_pipeline.py`)


type TaskFunction = Callable[[KernelContext, Int64], None]
# (ctx, batch, i_start, i_end, j_start, j_end, k_start, k_end)
type ReduceLoop = Callable[
    [KernelContext, SegmentBatch, Int64, Int64, Int64, Int64, Int64, Int64], None
]
# (ctx, batch, i, j_start, j_end, k_start, k_end)
type StoreLoop[Batch] = Callable[[KernelContext, Batch, Int64, Int64, Int64, Int64, Int64], None]


class KernelFunction(Protocol):
    """The C signature of every kernel: run a range of the tasks of one phase of one work item."""

    def __call__(
        self,
        arguments: Int64,
        phase: Int64,
        work_item: Int64,
        task_start: Int64,
        task_end: Int64,
        scratch: Int64,
        workspace: Int64,
    ) -> Int64: ...
