"""Stored parameters of common GPUs, so that planning and warming need none to be present."""

from __future__ import annotations

from primkey.primitives.keys import GpuTarget, HwParams

KIB = 1 << 10
MIB = 1 << 20

# From NVIDIA's data sheets. The first GPU of each architecture represents it.
DEVICE_SPECS = {
    name: HwParams(
        name,
        GpuTarget(capability),
        sm_count,
        threads_per_sm,
        shared_kib * KIB,
        l2_mib * MIB,
        bandwidth,
        clock_mhz,
    )
    for name, capability, sm_count, threads_per_sm, shared_kib, l2_mib, bandwidth, clock_mhz in (
        ("A100", 80, 108, 2048, 164, 40, 2039, 1410),
        ("A10", 86, 72, 1536, 100, 6, 600, 1695),
        ("RTX3090", 86, 82, 1536, 100, 6, 936, 1695),
        ("L40S", 89, 142, 1536, 100, 96, 864, 2520),
        ("L4", 89, 58, 1536, 100, 48, 300, 2040),
        ("RTX4090", 89, 128, 1536, 100, 72, 1008, 2520),
        ("H100", 90, 132, 2048, 228, 50, 3352, 1980),
        ("H200", 90, 132, 2048, 228, 60, 4814, 1980),
        ("B200", 100, 148, 2048, 228, 126, 7672, 1965),
        ("RTX5090", 120, 170, 1536, 100, 96, 1792, 2407),
    )
}


def get_device_spec(name: str) -> HwParams:
    """Return the stored GPU whose model or architecture is `name`, such as "H100" or "sm_90"."""
    for spec in DEVICE_SPECS.values():
        if name in (spec.name, spec.target.name):
            return spec
    known_names = dict.fromkeys(
        [*(spec.target.name for spec in DEVICE_SPECS.values()), *DEVICE_SPECS]
    )
    raise ValueError(f"target must be cuda or one of {', '.join(known_names)}, got {name!r}")
