"""The kernel context, and the intrinsics that every GPU kernel uses.

numba's integers have 64 bits, so each operation on them takes two or more instructions. A short
kernel is mostly index arithmetic, which is therefore done in intrinsics, on i32 values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

from primkey.primitives.codegen.kernel_args import KernelArgs
from primkey.primitives.codegen.values import Value, make_constant, where
from primkey.primitives.gpu.codegen import instructions
from primkey.primitives.gpu.codegen.frontend import device_function, intrinsic, make_constructor
from primkey.primitives.gpu.params import TRIGGERS_NEXT_LAUNCH
from primkey.primitives.gpu.resources import MAX_VECTOR_WIDTH
from primkey.primitives.keys import Access, NormKernel
from primkey.primitives.lowering.arg_table import ARG_SPECS, Direction, ShapeClass

RUNNING_STATISTICS_ARGS = tuple(
    spec.name
    for spec in ARG_SPECS.values()
    if spec.direction is Direction.INOUT and spec.shape_class is ShapeClass.PER_GROUP
)


class LaunchParams(Protocol):
    """A named tuple of `gpu.params` as a kernel sees it: every field is a `Value`."""

    def __getattr__(self, name: str) -> Value: ...


class KernelContext(NamedTuple):
    """What nearly every function of a kernel needs. All values are i64."""

    arguments: Sequence[Value]  # the addresses and strides that `KernelArgs` decodes
    params: LaunchParams
    shared_base: Value  # the address of dynamic shared memory
    thread_index: Value  # threadIdx.x


type KernelFunction = Callable[[Sequence[Value], LaunchParams], None]

_make_context = make_constructor(KernelContext)
sync_block = intrinsic(instructions.sync_block)


@intrinsic
def _read_thread_state() -> tuple[Value, Value, Value]:
    return (
        instructions.get_shared_base(),
        instructions.read_special_register("tid.x"),
        instructions.read_special_register("ctaid.x"),
    )


@device_function
def enter_kernel(arguments: Sequence[Value], params: LaunchParams) -> tuple[KernelContext, Value]:
    """Return the context and blockIdx.x. Every thread calls this first, and only once."""
    shared_base, thread_index, block_index = _read_thread_state()
    return _make_context(arguments, params, shared_base, thread_index), block_index


@intrinsic
def wait_for_grid_dependency(ctx: KernelContext) -> None:
    """Wait for the previous kernel, which programmatic dependent launch lets this one overlap.

    Every thread calls this before it accesses global memory that the previous kernel may write.
    """
    instructions.wait_for_grid_dependency((ctx.params.phases & TRIGGERS_NEXT_LAUNCH).not_equals(0))


@intrinsic
def to_value(number: Value | int) -> Value:
    """Give an integer or boolean literal of a device function the static type `Value`."""
    return cast(Value, number)


@intrinsic
def to_i32(x: Value | int) -> Value:
    return cast(Value, x).to("i32")


@intrinsic
def is_less_i32(x: Value | int, y: Value | int) -> Value:
    return cast(Value, x).to("i32") < cast(Value, y).to("i32")


@intrinsic
def add_i32(x: Value, y: Value | int) -> Value:
    return x.to("i32") + cast(Value, y).to("i32")


@intrinsic
def skip_call(*arguments: object) -> None:
    """Emit nothing. This replaces a function that a kernel variant does not need."""


class _I32Params:
    def __init__(self, params: LaunchParams) -> None:
        self._params = params

    def __getattr__(self, name: str) -> Value:
        field: Value = getattr(self._params, name)
        return field.to("i32")


def get_i32_params(ctx: KernelContext) -> LaunchParams:
    """Return a view of `ctx.params` that truncates each field to i32."""
    return _I32Params(ctx.params)


def to_i64(x: Value) -> Value:
    """Zero-extend the non-negative i32 `x`."""
    return x.convert("extend", "i64")


def make_predicate(condition: Value) -> Value:
    """Return the lane count that enables a whole load or store only where `condition` holds."""
    return where(condition, make_constant("i32", MAX_VECTOR_WIDTH), 0)


def rebase_arguments(
    kernel: NormKernel, arguments: Sequence[Value], i: Value, j: Value, k: Value
) -> list[Value]:
    """Return `arguments` with each array's address advanced to (i, j, k) and held in a register."""
    kernel_args = KernelArgs(kernel, arguments)
    rebased = list(arguments)
    for index, operand in enumerate(kernel.operands):
        if operand.access in (Access.contiguous, Access.broadcast, Access.rotary):
            address = kernel_args.get_address(operand.role, i, j, k)
            rebased[index] = instructions.make_opaque(address)
    return rebased


def build_block_stride_loop[Tile](
    emit_count: Callable[[KernelContext, Tile], Value],
    emit_body: Callable[[KernelContext, Tile, Value], None],
) -> Callable[[KernelContext, Tile], None]:
    """Build a loop that shares `emit_body(ctx, tile, index)` among the threads of a block.

    `index` takes every value below `emit_count(ctx, tile)`.
    """
    get_count = intrinsic(emit_count)
    run_body = intrinsic(emit_body)

    @device_function
    def run_loop(ctx: KernelContext, tile: Tile) -> None:
        index = to_i32(ctx.thread_index)
        while is_less_i32(index, get_count(ctx, tile)):
            run_body(ctx, tile, index)
            index = add_i32(index, ctx.params.threads_per_block)

    return run_loop
