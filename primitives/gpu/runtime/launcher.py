"""Records the driver calls that launch a kernel in the context of a stream, in a host program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from primkey.primitives.errors import DeviceError
from primkey.primitives.gpu.params import TRIGGERS_NEXT_LAUNCH
from primkey.primitives.gpu.planning.launch_plan import Launch, Program
from primkey.primitives.trace.opcodes import WORD_BYTES
from primkey.primitives.trace.symbolic import get_example_value, specialize_value
from primkey.primitives.trace.tracer import Tracer

from . import driver

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # the keys of cuLaunchKernelEx's `extra` list
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # values of CUlaunchAttributeID
_ATTRIBUTE_WORDS = 9  # a CUlaunchAttribute has a padded ID and a union of 64 bytes
_CLUSTER_ERRORS = ("INVALID_CLUSTER_SIZE", "LAUNCH_OUT_OF_RESOURCES")


class LaunchTarget(NamedTuple):
    """A `stream`, which may be symbolic, its `context`, and whether that is already current."""

    stream: int
    context: driver.Context
    is_current: bool


def guard_launch_target(tracer: Tracer, stream: int, device: int) -> LaunchTarget:
    """Return the target of launches on `stream`, and guard its context but not the stream."""

    def query_driver(name: str, *arguments: int) -> int:
        return tracer.query_output(driver.find_function_address(name), *arguments)

    context = driver.find_stream_context(device, get_example_value(stream))
    current = specialize_value(query_driver("cuCtxGetCurrent"))
    # A default stream has no context of its own, so the current one decides.
    deciding_context = current
    if stream > driver.MAX_DEFAULT_STREAM:
        deciding_context = specialize_value(query_driver("cuStreamGetCtx", stream))
    if deciding_context not in (0, driver.get_primary_context(device)):
        specialize_value(query_driver("cuCtxGetId", deciding_context))
    return LaunchTarget(stream, context, is_current=current == context.handle)


def _pack_pair(low: int, high: int) -> int:
    """Return the word that holds two adjacent 32-bit fields."""
    return low | high << 32


def _build_launch_config(tracer: Tracer, launch: Launch, use_pdl: bool, stream: int) -> int:
    """Return the address of a `CUlaunchConfig`."""
    attributes = []
    if use_pdl:
        attributes.append([_PROGRAMMATIC_STREAM_SERIALIZATION, 1])
    if launch.cluster_size > 1:
        attributes.append([_CLUSTER_DIMENSION, _pack_pair(launch.cluster_size, 1), 1])
    attribute_words = [
        word for fields in attributes for word in fields + [0] * (_ATTRIBUTE_WORDS - len(fields))
    ]
    return tracer.build_struct(
        [
            _pack_pair(launch.block_count, 1),  # gridDimX, gridDimY
            _pack_pair(1, launch.threads_per_block),  # gridDimZ, blockDimX
            _pack_pair(1, 1),  # blockDimY, blockDimZ
            launch.shared_bytes,
            stream,
            tracer.build_struct(attribute_words) if attributes else 0,
            len(attributes),
        ]
    )


def _raise_driver_error(action: str, status: int) -> None:
    raise DeviceError(f"the CUDA driver failed {action}: {driver.get_error_name(status)}")


def trace_launches(
    tracer: Tracer,
    program: Program,
    function: int,
    arg_words: Sequence[int],
    workspace: int,
    target: LaunchTarget,
    handle_refused_cluster: Callable[[], None] | None = None,
) -> None:
    """Record the launches of `program`, whose kernel has the handle `function`.

    If the driver refuses a cluster, as on a partition of the GPU, no result has been written. The
    call is then dispatched again after `handle_refused_cluster()`, or raises if that is None.
    """
    is_current = target.is_current

    def call_driver(name: str, *arguments: int, release_gil: bool = False) -> int:
        address = driver.find_function_address(name)
        return tracer.call_native(address, *arguments, release_gil=release_gil)

    def handle_launch_error(status: int) -> None:
        if not is_current:
            driver.pop_context()
        if handle_refused_cluster and driver.get_error_name(status).endswith(_CLUSTER_ERRORS):
            handle_refused_cluster()
        else:
            _raise_driver_error("to launch a kernel", status)

    if not is_current:
        status = call_driver("cuCtxPushCurrent", target.context.handle)
        tracer.check_status(status, partial(_raise_driver_error, "to switch contexts"))
    _, _, *plan_params = program.params  # they start with `workspace` and `phases`
    for index, launch in enumerate(program.launches, start=1):
        triggers_next_launch = index < len(program.launches) or launch.triggers_next_launch
        phases = launch.phases | TRIGGERS_NEXT_LAUNCH * triggers_next_launch
        # One buffer is faster than a pointer to each argument.
        words = [*arg_words, *program.strides, workspace, phases, *plan_params]
        buffer = tracer.build_struct(words)
        buffer_size = tracer.build_struct([len(words) * WORD_BYTES])
        extra = tracer.build_struct([_BUFFER_POINTER, buffer, _BUFFER_SIZE, buffer_size, _END])
        config = _build_launch_config(tracer, launch, program.use_pdl, target.stream)
        status = call_driver("cuLaunchKernelEx", config, function, 0, extra, release_gil=True)
        tracer.check_status(status, handle_launch_error)
    if not is_current:
        status = call_driver("cuCtxPopCurrent", tracer.build_struct([0]))
        tracer.check_status(status, partial(_raise_driver_error, "to restore the previous context"))
