"""Computes how many thread blocks a GPU runs concurrently."""

from __future__ import annotations

from primkey.primitives.keys import HwParams
from primkey.primitives.trace.symbolic import select_max, select_min
from primkey.primitives.utils.integer_math import round_up

RESERVED_SHARED_BYTES = 1024  # per block, reserved by the driver
SHARED_ALLOCATION_BYTES = 128  # the granularity of shared memory allocation
MAX_BLOCKS_PER_SM = 16
# This many threads fit in an SM's register file, however many registers the compiler used.
MIN_THREADS_PER_SM = 512


def has_sm90_features(hw: HwParams) -> bool:
    """Return whether `hw` has thread block clusters and programmatic dependent launch."""
    return hw.target.capability >= 90


def count_blocks_per_sm(
    threads_per_block: int,
    shared_bytes: int,
    hw: HwParams,
    threads_per_sm: int = MIN_THREADS_PER_SM,
) -> int:
    """Return the resident blocks per SM, or 0 if a block's `shared_bytes` exceed the SM's."""
    allocated_bytes = round_up(shared_bytes + RESERVED_SHARED_BYTES, SHARED_ALLOCATION_BYTES)
    return select_min(
        select_max(threads_per_sm // threads_per_block, 1),
        MAX_BLOCKS_PER_SM,
        hw.shared_bytes_per_sm // allocated_bytes,
    )


def count_usable_sms(hw: HwParams, cluster_size: int) -> int:
    """Return about how many SMs can run clusters of `cluster_size` blocks.

    A cluster must lie within one graphics processing cluster (GPC), which leaves a few SMs idle.
    """
    return hw.sm_count * 10 // 11 if cluster_size > 2 else hw.sm_count
