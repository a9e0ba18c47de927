"""Traces the launch of a GPU kernel, with the plan that the caller's context and addresses allow.

Each size class of a signature gets a subprogram, which computes the kernel's parameters from the
exact sizes and calls the driver.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from functools import cached_property, partial, reduce
from itertools import chain
from operator import or_
from typing import NamedTuple

from primkey.primitives.arrays import ArrayBackend
from primkey.primitives.keys import Access, GpuVariant, HwParams, KernelKey, NormKernel, Pattern
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.lowering.operand_pass import OperandPass
from primkey.primitives.lowering.transpose import TransposeLayout
from primkey.primitives.trace.symbolic import get_example_value, select_max, specialize_value
from primkey.primitives.trace.tracer import Tracer
from primkey.serial import replace

from .planning import operand_planner, size_classes, transpose_planner, tuned_configs
from .planning.launch_plan import Launch, LaunchPlan
from .planning.plan_selection import iterate_preferred_plans
from .planning.vectorization import MAX_ACCESS_BYTES
from .runtime import driver
from .runtime.kernel_loader import (
    LoadedKernel,
    load_kernel,
    make_kernel_key,
    make_pass_key,
    make_transpose_key,
)
from .runtime.launcher import guard_launch_target, trace_launches


class _Address(NamedTuple):
    """The address of the array `name`, which must be a multiple of `alignment`."""

    name: str
    value: int
    alignment: int


def _are_aligned(addresses: Iterable[_Address]) -> bool:
    """Return whether every one of `addresses` is aligned, with one guard."""
    bits_by_alignment: dict[int, int] = {}
    for _, value, alignment in addresses:
        bits_by_alignment[alignment] = value | bits_by_alignment.get(alignment, 0)
    return not reduce(or_, (bits & size - 1 for size, bits in bits_by_alignment.items()), 0)


def _require_item_alignment(addresses: Sequence[_Address]) -> None:
    """Reject a misaligned address: the fault would leave the CUDA context unusable."""
    if not _are_aligned(addresses):
        name, value, item_bytes = next(each for each in addresses if each.value % each.alignment)
        raise ValueError(
            f"the address of {name} must be a multiple of its item size, {item_bytes}; "
            f"found {value:#x}"
        )


def _list_addresses(
    layout: IndexLayout, arg_words: Sequence[int], variant: GpuVariant | None
) -> list[_Address]:
    """Return the arrays' addresses with the alignments of `variant`, or of one item if None."""
    widths = {}
    if variant and variant.aligned:
        widths = dict.fromkeys((Access.contiguous, Access.rotary), variant.vector)
        # The channels-last register norm kernel also loads per-channel arrays in vectors.
        if variant.is_register_norm and layout.kernel.pattern is Pattern.columns:
            widths[Access.indexed] = variant.vector
    realigned_args = variant.staged if variant and variant.realigned else ()

    def get_alignment(name: str, access: Access) -> int:
        width = 1 if name in realigned_args else widths.get(access, 1)
        return min(MAX_ACCESS_BYTES, layout.get_item_bytes(name) * width)

    return [
        _Address(name, word, get_alignment(name, arg.access))
        for (name, arg), word in zip(layout.arg_layouts.items(), arg_words, strict=True)
        if arg.access is not Access.number
    ]


def _accepts_addresses(layout: IndexLayout, arg_words: Sequence[int], plan: LaunchPlan) -> bool:
    return _are_aligned(_list_addresses(layout, arg_words, plan.candidate.variant))


def _find_cluster_launch(plan: LaunchPlan) -> Launch | None:
    return next((launch for launch in plan.launches if launch.cluster_size > 1), None)


class _PlanLoader:
    """Selects the plans of one `layout`, whose sizes may be symbolic, and loads their kernels."""

    def __init__(self, layout: IndexLayout, device: int) -> None:
        self.layout = layout
        self.device = device
        self._kernels: dict[tuple[NormKernel, GpuVariant], LoadedKernel[LaunchPlan]] = {}

    @cached_property
    def _tuning_keys(self) -> list[tuned_configs.TuningKey]:
        return tuned_configs.list_tuning_keys(self.layout.kernel)

    def _load_first_plan(self, hw: HwParams, arg_words: Sequence[int]) -> LoadedKernel[LaunchPlan]:
        plans = iterate_preferred_plans(self.layout, hw, not arg_words, self._tuning_keys)
        if arg_words:
            plans = (plan for plan in plans if _accepts_addresses(self.layout, arg_words, plan))
        first = next(plans)
        if kernel := self._kernels.get((first.layout.kernel, first.candidate.variant)):
            return kernel._replace(candidate=first)
        keyed_plans = ((make_kernel_key(plan, hw), plan) for plan in chain([first], plans))
        kernel = load_kernel(keyed_plans, self.device)
        self._kernels[kernel.candidate.layout.kernel, kernel.candidate.candidate.variant] = kernel
        return kernel

    def load_plan(
        self, hw: HwParams, context: int, arg_words: Sequence[int] = ()
    ) -> LoadedKernel[LaunchPlan]:
        """Return the best plan that the context with the handle `context` can launch.

        It is for aligned arrays, or else for the misaligned addresses in `arg_words`.
        """
        while True:
            kernel = self._load_first_plan(hw, arg_words)
            plan = kernel.candidate
            if not (launch := _find_cluster_launch(plan)):
                return kernel
            # With the candidate's whole budget, the answer holds for all sizes of the class.
            shared_bytes = select_max(launch.shared_bytes, plan.candidate.shared_bytes)
            with driver.use_context(context):
                max_cluster_size = driver.query_max_cluster_size(
                    kernel.cubin.get_function(self.device),
                    get_example_value(launch.block_count),
                    specialize_value(launch.threads_per_block),
                    specialize_value(shared_bytes),
                )
            if launch.cluster_size <= max_cluster_size:
                return kernel
            hw = replace(hw, max_cluster_size=max_cluster_size)


def load_norm_kernels(layout: IndexLayout, device: int) -> tuple[tuple[KernelKey, str], ...]:
    """Load the kernel that runs `layout` on aligned arrays. Return its key and its origin."""
    context = driver.get_primary_context(device)
    hw = driver.query_hw_params(device)
    kernel = _PlanLoader(layout, device).load_plan(hw, context)
    return ((kernel.key, kernel.outcome),)


def trace_norm_launch(
    tracer: Tracer,
    layout: IndexLayout,
    arg_words: Sequence[int],
    array_backend: ArrayBackend,
    device: int,
) -> None:
    """Record the launches of `layout` on the current stream of `array_backend`.

    `arg_words` has the address, or the bits of the float64 value, of each of `layout.arg_layouts`.
    """
    loader = _PlanLoader(layout, device)
    class_key = size_classes.compute_class_key(layout)
    # By context ID and class key. A refused launch lowers the limit, which fails a guard on it.
    cluster_limits: dict[tuple[int, int], ctypes.c_int64] = {}

    def trace_body(child: Tracer) -> None:
        target = guard_launch_target(child, array_backend.query_stream(child, device), device)
        context = target.context
        hw = driver.query_context_hardware(device, context.handle)
        limit_key = (context.unique_id, get_example_value(class_key))
        limit = cluster_limits.get(limit_key, ctypes.c_int64(hw.max_cluster_size))
        if limit.value < hw.max_cluster_size:
            hw = replace(hw, max_cluster_size=limit.value)

        kernel = loader.load_plan(hw, context.handle)
        plan = kernel.candidate
        if not _accepts_addresses(layout, arg_words, plan):
            _require_item_alignment(_list_addresses(layout, arg_words, None))
            kernel = loader.load_plan(hw, context.handle, arg_words)
            plan = kernel.candidate

        handle_refused_cluster = None
        if launch := _find_cluster_launch(plan):
            limit = cluster_limits.setdefault(limit_key, limit)
            child.guard_word(ctypes.addressof(limit))
            lower_limit = get_example_value(launch.cluster_size) // 2
            handle_refused_cluster = partial(setattr, limit, "value", lower_limit)
        # The allocation may raise, so it precedes the switch of contexts.
        workspace = 0
        if plan.workspace_bytes:
            workspace = array_backend.allocate_workspace(child, plan.workspace_bytes, device)
        function = kernel.cubin.get_function(device)
        trace_launches(
            child, plan.program, function, arg_words, workspace, target, handle_refused_cluster
        )

    tracer.call_subprogram(class_key, trace_body)


def _load_pass_kernel(
    operand_pass: OperandPass, addresses: dict[str, int], device: int
) -> LoadedKernel[GpuVariant]:
    hw = driver.query_hw_params(device)
    variant = operand_planner.select_variant(operand_pass, hw, addresses)
    return load_kernel([(make_pass_key(operand_pass, variant, hw), variant)], device)


def load_pass_kernels(operand_pass: OperandPass, device: int) -> tuple[tuple[KernelKey, str], ...]:
    """Load the kernel of `operand_pass` for aligned arrays. Return its key and its origin."""
    kernel = _load_pass_kernel(operand_pass, {}, device)
    return ((kernel.key, kernel.outcome),)


def trace_pass_launch(
    tracer: Tracer,
    operand_pass: OperandPass,
    arg_words: Sequence[int],
    array_backend: ArrayBackend,
    device: int,
) -> None:
    """Record the launches of `operand_pass`, on `arg_words` in the order of its arguments."""
    layout = operand_pass.layout

    def trace_body(child: Tracer) -> None:
        target = guard_launch_target(child, array_backend.query_stream(child, device), device)
        _require_item_alignment(_list_addresses(layout, arg_words, None))
        addresses = dict(zip(layout.arg_layouts, arg_words, strict=True))
        kernel = _load_pass_kernel(operand_pass, addresses, device)
        program, workspace_bytes = operand_planner.plan_operand_pass(
            operand_pass, kernel.candidate, driver.query_hw_params(device)
        )
        workspace = 0
        if workspace_bytes:
            workspace = array_backend.allocate_workspace(child, workspace_bytes, device)
        function = kernel.cubin.get_function(device)
        trace_launches(child, program, function, arg_words, workspace, target)

    tracer.call_subprogram(0, trace_body)


def _load_transpose_kernel(item_bytes: int, device: int) -> LoadedKernel[None]:
    key = make_transpose_key(item_bytes, driver.query_hw_params(device))
    return load_kernel([(key, None)], device)


def load_transpose_kernels(item_bytes: int, device: int) -> tuple[tuple[KernelKey, str], ...]:
    """Load the kernel that transposes items of `item_bytes`. Return its key and its origin."""
    kernel = _load_transpose_kernel(item_bytes, device)
    return ((kernel.key, kernel.outcome),)


def trace_transpose_launch(
    tracer: Tracer,
    layout: TransposeLayout,
    source_address: int,
    result_address: int,
    array_backend: ArrayBackend,
    device: int,
) -> None:
    """Record the launch that transposes `layout` on the current stream of `array_backend`."""
    function = _load_transpose_kernel(layout.item_bytes, device).cubin.get_function(device)
    addresses = (source_address, result_address)

    def trace_body(child: Tracer) -> None:
        target = guard_launch_target(child, array_backend.query_stream(child, device), device)
        _require_item_alignment(
            [_Address("a transposed view", address, layout.item_bytes) for address in addresses]
        )
        program = transpose_planner.make_program(layout, driver.query_hw_params(device))
        trace_launches(child, program, function, addresses, 0, target)

    tracer.call_subprogram(transpose_planner.compute_class_key(layout), trace_body)
