"""Makes the keys of GPU kernels, and loads them through the kernel cache."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from primkey.primitives.cache import CacheError, default_cache
from primkey.primitives.gpu.planning import candidates, operand_planner, transpose_planner
from primkey.primitives.gpu.planning.launch_plan import LaunchPlan
from primkey.primitives.gpu.planning.plan_selection import iterate_preferred_plans
from primkey.primitives.jit import toolchain
from primkey.primitives.jit.loading import load_first_available
from primkey.primitives.keys import (
    GpuVariant,
    HwParams,
    KernelKey,
    NormKernel,
    OperandReducer,
    Transposer,
)
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.lowering.operand_pass import OperandPass
from primkey.serial import DecodeError, deserialize, replace

from . import driver


def _get_compiler_versions() -> dict[str, str]:
    return toolchain.get_versions("gpu")


def _make_key(
    kernel: NormKernel | OperandReducer | Transposer, variant: GpuVariant, hw: HwParams
) -> KernelKey:
    return KernelKey(
        kernel, variant, hw.target, _get_compiler_versions(), toolchain.get_source_digest("gpu")
    )


def make_kernel_key(plan: LaunchPlan, hw: HwParams) -> KernelKey:
    return _make_key(plan.layout.kernel, plan.candidate.variant, hw)


def make_pass_key(operand_pass: OperandPass, variant: GpuVariant, hw: HwParams) -> KernelKey:
    return _make_key(operand_pass.reducer, variant, hw)


def list_pass_keys(operand_pass: OperandPass, hw: HwParams, every: bool = False) -> list[KernelKey]:
    """Return the keys of `operand_pass`, as `list_kernel_keys` does those of a layout."""
    if every:
        variants = operand_planner.list_variants(operand_pass, hw)
    else:
        variants = [operand_planner.select_variant(operand_pass, hw, {})]
    return [make_pass_key(operand_pass, variant, hw) for variant in variants]


def make_transpose_key(item_bytes: int, hw: HwParams) -> KernelKey:
    return _make_key(Transposer(item_bytes), transpose_planner.make_variant(hw), hw)


def list_kernel_keys(layout: IndexLayout, hw: HwParams, every: bool = False) -> list[KernelKey]:
    """Return the key of the kernel that runs `layout` on aligned arrays.

    If `every` is true, return the keys that it may need at any size and alignment.
    """
    if every:
        entries = candidates.list_variants(layout, hw)
        return [_make_key(entry.layout.kernel, entry.variant, hw) for entry in entries]
    return [make_kernel_key(next(iterate_preferred_plans(layout, hw)), hw)]


def _find_key_with_any_toolchain(key: KernelKey) -> KernelKey:
    """Return a cached key that equals `key` except for its compiler versions, or else `key`."""
    cache = default_cache()
    for entry in cache.entries(match=key.label, target=key.target.name):
        try:
            stored = deserialize(KernelKey, cache.inspect(entry.digest).key)
        except (CacheError, DecodeError):  # corrupt, or written by another release
            continue
        if replace(stored, toolchain=key.toolchain) == key:
            return stored
    return key


class LoadedKernel[T](NamedTuple):
    """The `candidate` whose kernel was loaded. `outcome` says whether it was built or cached."""

    candidate: T
    cubin: driver.Cubin
    key: KernelKey
    outcome: str


def load_kernel[T](keyed_candidates: Iterable[tuple[KernelKey, T]], device: int) -> LoadedKernel[T]:
    """Load the first of `keyed_candidates` or, if compilation is disabled, the first cached one."""
    candidates_by_key: dict[KernelKey, T] = {}

    def iterate_keys() -> Iterator[KernelKey]:
        for key, candidate in keyed_candidates:
            candidates_by_key.setdefault(key, candidate)
            yield key
        # A machine without the compiler has no version to require, so it accepts any.
        if "numba_cuda_mlir" not in _get_compiler_versions():
            for key, candidate in list(candidates_by_key.items()):
                stored_key = _find_key_with_any_toolchain(key)
                candidates_by_key[stored_key] = candidate
                yield stored_key

    key, cubin, outcome = load_first_available(
        iterate_keys(), lambda image: driver.Cubin(image, device)
    )
    return LoadedKernel(candidates_by_key[key], cubin, key, outcome)
