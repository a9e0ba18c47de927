"""Describes the machine that a benchmark runs on."""

import os
import platform
import re
from pathlib import Path

_ASSUMED_CACHE_BYTES = 32 << 20


def get_cpu_name():
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def get_last_level_cache(device):
    """Return the size and the line size of the last-level cache of `device`, in bytes.

    It does not use primkey's own estimate, a tuning parameter that must not affect the floor.
    """
    if device != "cpu":
        import torch

        return torch.cuda.get_device_properties(device).L2_cache_size, 128
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    kibibytes = [int(size.read_text().strip().removesuffix("K")) for size in sizes]
    return max(kibibytes, default=0) << 10 or _ASSUMED_CACHE_BYTES, 64


def describe_machine(device):
    import torch

    properties = {"cpu": get_cpu_name(), "cpus": os.cpu_count(), "torch": str(torch.__version__)}
    properties["instruction_set"] = torch.backends.cpu.get_cpu_capability()
    properties["python"] = ".".join(platform.python_version_tuple()[:2])
    # Multithreaded times are unreliable if the machine has other load.
    properties["load"] = round(os.getloadavg()[0], 1)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device != "cpu":
        properties["gpu"] = torch.cuda.get_device_name(device)
        memory_bytes = torch.cuda.get_device_properties(device).total_memory
    properties["memory_mib"] = memory_bytes >> 20
    return properties | {"last_level_cache_mib": get_last_level_cache(device)[0] >> 20}
