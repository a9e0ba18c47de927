"""What a compiler's output depends on besides the code: its versions, settings and target CPU."""

from __future__ import annotations

import os
import sys
from collections.abc import Container
from typing import Any

from primkey.primitives.cpu import detection
from primkey.primitives.jit import toolchain

from .dependencies import libraries
from .dependencies.walker import DependencyWalker
from .keys import Fingerprint

_IGNORED_VARIABLES = ("NUMBA_CACHE_", "NUMBA_THREADING_LAYER")
# A program or a .numba_config.yaml can set these in `numba.config`. Each has its variable's suffix
# and its default. A wrong default only makes a warm start import numba.
_CONFIG_SETTINGS = {
    "BOUNDSCHECK": ("BOUNDSCHECK", "None"),
    "CPU_FEATURES": ("CPU_FEATURES", "None"),
    "CPU_NAME": ("CPU_NAME", "None"),
    "DEBUGINFO_DEFAULT": ("DEBUGINFO", "0"),
    "DISABLE_INTEL_SVML": ("DISABLE_INTEL_SVML", "False"),
    "LOOP_VECTORIZE": ("LOOP_VECTORIZE", "1"),
    "OPT": ("OPT", "3"),
    "SLP_VECTORIZE": ("SLP_VECTORIZE", "0"),
}


def add_compiler_versions(walker: DependencyWalker) -> None:
    """Add to `walker` the libraries behind each compiler that it has reached."""
    if "numba_cuda_mlir" in walker.libraries:
        walker.libraries |= toolchain.get_versions("gpu") | walker.libraries
    if walker.uses_njit or _uses_cpu_compiler(walker.libraries):
        for name, version in toolchain.get_versions("cpu").items():
            loaded_version = getattr(sys.modules.get(name), "__version__", version)
            suffix = "" if loaded_version == version else f", loaded {loaded_version}"
            walker.libraries[name] = version + suffix
    if walker.uses_njit:
        walker.add_library(libraries.find_named_library("numpy"))
        walker.add_library(libraries.get_primkey_library())


def read_compiler_settings(fingerprint: Fingerprint) -> dict[str, object]:
    """Return the settings of the compilers in `fingerprint`."""
    if _uses_cpu_compiler(fingerprint.libraries):
        settings = _read_numba_variables() | _read_numba_config()
        return settings | _describe_cpu(settings)
    return _read_numba_variables() if "numba_cuda_mlir" in fingerprint.libraries else {}


def _uses_cpu_compiler(library_names: Container[str]) -> bool:
    return "numba" in library_names or "llvmlite" in library_names


def _read_numba_variables() -> dict[str, object]:
    return {
        name: os.environ[name]
        for name in os.environ
        if name.startswith("NUMBA_") and not name.startswith(_IGNORED_VARIABLES)
    }


def _read_numba_config() -> dict[str, object]:
    """Return the settings that differ from their defaults, under the names of their variables."""
    if os.path.isfile(".numba_config.yaml"):
        __import__("numba")
    config: Any = sys.modules.get("numba.core.config")
    if not hasattr(config, "reload_config"):
        return {}
    config.reload_config()  # as each compilation does
    settings: dict[str, object] = {}
    for name, (suffix, default) in _CONFIG_SETTINGS.items():
        value = getattr(config, name, None)
        if (text := str(getattr(value, "_raw_value", value))) != default:
            settings[f"NUMBA_{suffix}"] = text
    if settings.get("NUMBA_CPU_NAME") == "generic" and settings.get("NUMBA_CPU_FEATURES") == "":
        del settings["NUMBA_CPU_FEATURES"]  # the name implies it
    # numba reads the CPU settings once, so the code may be for another CPU than they now name.
    target = getattr(sys.modules.get("numba.core.registry"), "cpu_target", None)
    if context := getattr(target, "__dict__", {}).get("_toplevel_target_context"):
        codegen = context.codegen()
        if codegen._tm_features != codegen._get_host_cpu_features():
            settings["initial_features"] = codegen._tm_features
    return settings


def _describe_cpu(settings: dict[str, object]) -> dict[str, object]:
    target = detection.detect_host_cpu()
    name = settings.get("NUMBA_CPU_NAME", target.name)
    has_host_features = name != "generic" and "NUMBA_CPU_FEATURES" not in settings
    features = target.features if has_host_features else ()
    return {"triple": target.triple, "cpu": name, "cpu_features": features}
