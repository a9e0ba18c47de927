"""Reads the versions of the compiler libraries from package metadata, without importing them."""

import os
import sys
from collections.abc import Iterable, Mapping

DISTRIBUTIONS = {
    "cpu": ("numba", "llvmlite"),
    "gpu": ("numba_cuda_mlir", "nvidia_nvvm", "nvidia_nvjitlink", "nvidia_cuda_nvcc_cu12"),
}


def list_distributions(directories: Iterable[str]) -> dict[str, str]:
    """Return each distribution's version, from the first of `directories` that has it."""
    # importlib.metadata reads the same names, but importing it is a third of a warm start.
    installed: dict[str, str] = {}
    for directory in directories:
        try:
            entries = os.listdir(directory)
        except OSError:
            continue
        versions: dict[str, list[str]] = {}
        for entry in entries:
            if entry.endswith((".dist-info", ".egg-info")) and "-" in entry.rpartition(".")[0]:
                name, version = entry.rpartition(".")[0].split("-")[:2]
                versions.setdefault(name.lower(), []).append(version)
        # An installer can leave an old version's metadata behind. Any of them may be the real one.
        for name, candidates in versions.items():
            installed.setdefault(name, ",".join(sorted(set(candidates))))
    return installed


def select_versions(device: str, installed: Mapping[str, str]) -> dict[str, str]:
    """Return the `toolchain` field of a kernel key for `device`, which is "cpu" or "gpu"."""
    versions = {name: installed[name] for name in DISTRIBUTIONS[device] if name in installed}
    if "numba_cuda_mlir" in versions and "nvidia_nvvm" not in versions:
        # NVVM then comes from a toolkit, and only loading it would tell its version.
        toolkits = map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))
        for root in (sys.prefix, *toolkits, "/usr/local/cuda"):
            if root and os.path.exists(library := f"{root}/nvvm/lib64/libnvvm.so"):
                return versions | {"nvvm_bytes": str(os.path.getsize(library))}
    return versions
