"""The CPU backend: computes kernel keys, loads the kernels, and launches them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from primkey.primitives.arrays import ArrayBackend
from primkey.primitives.jit import toolchain
from primkey.primitives.jit.loading import load_first_available
from primkey.primitives.keys import (
    CpuTarget,
    CpuVariant,
    KernelKey,
    NormKernel,
    OperandReducer,
    ThreadRuntime,
    Transposer,
)
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.lowering.operand_pass import OperandPass
from primkey.primitives.lowering.transpose import TransposeLayout
from primkey.primitives.trace.tracer import Tracer

from . import host, operand_planner, planner, traits
from .params import KERNEL_SYMBOL, Schedule, ThreadTeam
from .runtime.object_loader import LoadedObject
from .runtime.thread_pool import LoadedRuntime

type Kernel = NormKernel | OperandReducer | ThreadRuntime | Transposer

type KernelOutcomes = tuple[tuple[KernelKey, str], ...]  # each key, and where its code came from


class LoadedKernel(NamedTuple):
    """A kernel, and the thread runtime that launches it."""

    code: LoadedObject
    address: int  # of the kernel's function
    target: CpuTarget
    runtime: LoadedRuntime
    outcomes: KernelOutcomes


def _make_key(kernel: Kernel, target: CpuTarget, variant: CpuVariant | None = None) -> KernelKey:
    versions = toolchain.get_versions("cpu")
    return KernelKey(kernel, variant, target, versions, toolchain.get_source_digest("cpu"))


def list_kernel_keys(layout: IndexLayout, target: CpuTarget) -> list[KernelKey]:
    return [
        _make_key(layout.kernel, target, planner.select_variant(layout)),
        _make_key(ThreadRuntime(), target),
    ]


def make_pass_key(operand_pass: OperandPass, target: CpuTarget) -> KernelKey:
    return _make_key(operand_pass.reducer, target)


def make_transpose_key(item_bytes: int, target: CpuTarget) -> KernelKey:
    return _make_key(Transposer(item_bytes), target)


def _list_compatible_keys(kernel: Kernel, variant: CpuVariant | None = None) -> Iterator[KernelKey]:
    """Yield the key of the default target, then those of the portable levels that run here."""
    yield _make_key(kernel, host.get_default_target(), variant)
    yield from (_make_key(kernel, level, variant) for level in host.list_runnable_levels())


def _load_kernel(kernel: Kernel, variant: CpuVariant | None = None) -> LoadedKernel:
    key, code, outcome = load_first_available(_list_compatible_keys(kernel, variant), LoadedObject)
    runtime_key, runtime, runtime_outcome = load_first_available(
        _list_compatible_keys(ThreadRuntime()), LoadedRuntime
    )
    assert isinstance(key.target, CpuTarget)
    outcomes = (key, outcome), (runtime_key, runtime_outcome)
    return LoadedKernel(code, code.get_address(KERNEL_SYMBOL), key.target, runtime, outcomes)


def load_norm_kernels(layout: IndexLayout, device: None = None) -> KernelOutcomes:
    """Load the kernels that run `layout`."""
    return _load_kernel(layout.kernel, planner.select_variant(layout)).outcomes


def load_pass_kernels(operand_pass: OperandPass, device: None = None) -> KernelOutcomes:
    """Load the kernels that run `operand_pass`."""
    return _load_kernel(operand_pass.reducer).outcomes


def load_transpose_kernels(item_bytes: int, device: None = None) -> KernelOutcomes:
    """Load the kernels that transpose elements of `item_bytes` bytes."""
    return _load_kernel(Transposer(item_bytes)).outcomes


def trace_norm_launch(
    tracer: Tracer,
    layout: IndexLayout,
    arg_words: Sequence[int],
    array_backend: ArrayBackend,
    device: None = None,
) -> None:
    """Record the launch of `layout`. `arg_words` has each argument's address or scalar bits."""
    kernel = _load_kernel(layout.kernel, planner.select_variant(layout))
    addresses = dict(zip(layout.arg_layouts, arg_words, strict=True))

    def trace_body(child: Tracer) -> None:
        team = ThreadTeam()
        allow_non_temporal = False
        if (useful_threads := planner.count_useful_threads(layout, kernel.target)) > 1:
            team = kernel.runtime.trace_team(child, useful_threads, array_backend)
            allow_non_temporal = _can_use_non_temporal(layout, kernel.target, addresses)
        folded = planner.fold_layout(layout, kernel.target)
        params, schedule = planner.plan_launch(
            folded, kernel.target, team.thread_count, allow_non_temporal
        )
        _record_launch(child, kernel, team, schedule, [*arg_words, *folded.list_strides(), *params])

    tracer.call_subprogram(planner.compute_size_class(layout), trace_body)


def trace_pass_launch(
    tracer: Tracer,
    operand_pass: OperandPass,
    arg_words: Sequence[int],
    array_backend: ArrayBackend,
    device: None = None,
) -> None:
    """Record the launch of `operand_pass`, on `arg_words` in the order of its arguments."""
    kernel = _load_kernel(operand_pass.reducer)

    def trace_body(child: Tracer) -> None:
        params, schedule, useful_threads = operand_planner.plan_operand_pass(operand_pass)
        team = ThreadTeam()
        if useful_threads > 1:
            team = kernel.runtime.trace_team(child, useful_threads, array_backend)
        kernel_args = [*arg_words, *operand_pass.list_slots(), *params]
        _record_launch(child, kernel, team, schedule, kernel_args)

    tracer.call_subprogram(0, trace_body)


def trace_transpose_launch(
    tracer: Tracer,
    layout: TransposeLayout,
    source_address: int,
    result_address: int,
    array_backend: ArrayBackend,
    device: None = None,
) -> None:
    """Record the transposition `layout` from `source_address` to `result_address`."""
    kernel = _load_kernel(Transposer(layout.item_bytes))

    def trace_body(child: Tracer) -> None:
        schedule, useful_threads = planner.plan_transpose(layout)
        team = ThreadTeam()
        if useful_threads > 1:
            team = kernel.runtime.trace_team(child, useful_threads, array_backend)
        _record_launch(child, kernel, team, schedule, [source_address, result_address, *layout])

    tracer.call_subprogram(0, trace_body)


def _can_use_non_temporal(
    layout: IndexLayout, target: CpuTarget, addresses: dict[str, int]
) -> bool:
    """Return false for an in-place call: its output lines were just read, so are cached."""
    outputs = traits.list_non_temporal_outputs(layout.kernel, target)
    is_out_of_place = bool(outputs)
    for arg_name in layout.list_full_size_args():
        if arg_name not in outputs:
            for output in outputs:
                is_out_of_place &= addresses[output] != addresses[arg_name]
    return is_out_of_place


def _record_launch(
    tracer: Tracer,
    kernel: LoadedKernel,
    team: ThreadTeam,
    schedule: Schedule,
    kernel_args: Sequence[int],
) -> None:
    """Record a call of the scheduler on a `LaunchHeader`, which `kernel_args` follow."""
    tracer.keep_alive(kernel)
    header = tracer.build_struct([kernel.address, *team, *schedule, *kernel_args])
    status = tracer.call_native(kernel.runtime.run_launch, header, release_gil=True)
    tracer.check_status(status, _raise_memory_error)


def _raise_memory_error(status: int) -> NoReturn:
    raise MemoryError("cannot allocate the workspace of a CPU kernel")
