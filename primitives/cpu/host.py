"""The host processor: its compilation targets, cache sizes and usable CPU count."""

from __future__ import annotations

import os
from functools import cache
from typing import NamedTuple

from primkey.primitives import settings
from primkey.primitives.keys import CpuTarget

from . import detection
from .cgroup import read_cpu_quota

_BASELINE = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2")
_V2 = (*_BASELINE, "crc32", "cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
# A larger last level cache is shared with many cores, often of other virtual machines, and is
# barely faster than memory.
MAX_LLC_BYTES = 32 << 20
LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "x86-64": _BASELINE}


class CacheSizes(NamedTuple):
    l2_bytes: int
    llc_bytes: int  # of the last-level cache


@cache
def get_native_target() -> CpuTarget:
    return CpuTarget(*detection.detect_host_cpu())


def get_level_target(name: str) -> CpuTarget:
    if name not in LEVELS or not get_native_target().triple.startswith("x86_64"):
        raise ValueError(f"a CPU level is one of {', '.join(LEVELS)}, on x86-64; found {name!r}")
    return CpuTarget(get_native_target().triple, name, LEVELS[name])


def get_baseline_target() -> CpuTarget:
    """Return the target whose code runs on every processor of this architecture."""
    triple = get_native_target().triple
    if triple.startswith("x86_64"):
        return CpuTarget(triple, "x86-64", _BASELINE)
    # Unlisted features are disabled. Without these, floats would follow another calling convention.
    return CpuTarget(triple, "generic", ("fp-armv8", "neon"))


def list_runnable_levels() -> list[CpuTarget]:
    """List the portable targets whose code runs here, best first."""
    return [
        get_level_target(name)
        for name, features in LEVELS.items()
        if set(features) <= set(get_native_target().features)
    ]


def get_default_target() -> CpuTarget:
    """Return the native target, or the level that PRIMKEY_CPU_TARGET names."""
    if not (name := settings.get_cpu_target_name()):
        return get_native_target()
    if (target := get_level_target(name)) not in list_runnable_levels():
        raise ValueError(
            f"PRIMKEY_CPU_TARGET: this processor, {get_native_target().name}, cannot run {name}"
        )
    return target


@cache
def get_cache_sizes() -> CacheSizes:
    """Return the host's cache sizes. They affect only speed, never results."""
    sizes = []
    for cache_level in (2, 3):
        try:
            with open(f"/sys/devices/system/cpu/cpu0/cache/index{cache_level}/size") as file:
                sizes.append(settings.parse_size(file.read()))
        except (OSError, ValueError):
            sizes.append(1 << 20 if cache_level == 2 else 16 << 20)
    l2_bytes, l3_bytes = sizes
    return CacheSizes(l2_bytes, max(l2_bytes, min(l3_bytes, MAX_LLC_BYTES)))


def count_usable_cpus() -> int:
    """Count the CPUs of this process's affinity mask, within its cgroup quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (count or 1, read_cpu_quota())))
