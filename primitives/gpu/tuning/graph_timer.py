"""Times plans by CUDA graph replay, on random buffers that are rotated to keep L2 cold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

import numpy as np

from primkey.primitives.arrays.overlap import compute_byte_range
from primkey.primitives.gpu.planning.launch_plan import LaunchPlan
from primkey.primitives.gpu.runtime import driver, kernel_loader
from primkey.primitives.gpu.runtime.driver import CudaObject, check_result
from primkey.primitives.gpu.runtime.launcher import guard_launch_target, trace_launches
from primkey.primitives.keys import Access
from primkey.primitives.lowering.layout import IndexLayout
from primkey.primitives.trace.tracer import ObjectRef, Tracer, convert_to_bits
from primkey.primitives.utils.integer_math import ceil_div, round_up

type Entry = Callable[..., object]
# `dispatch.native_entry.create_entry`, which belongs to a layer above this package.
type EntryFactory = Callable[[Callable[[Tracer, None, list[ObjectRef]], None]], Entry]

MAX_BUFFER_COPIES = 48
MIN_CALLS_PER_GRAPH = 2
REPLAY_COUNT = 3
BUFFER_ALIGNMENT = 256
PATTERN_BYTES = 1 << 20  # of random data, which is repeated to fill the buffers


def _register_resource(
    result: tuple[CudaObject, ...], destroy: CudaObject, cleanup: ExitStack
) -> CudaObject:
    """Return the handle in a driver call's `result`, and let `cleanup` call `destroy` on it."""
    handle = check_result(result, "to create a resource for tuning")
    cleanup.callback(lambda: check_result(destroy(handle), "to release a resource after tuning"))
    return handle


class GraphTimer:
    """Times plans of `layout` on `device`. `cleanup` releases its stream, events and memory."""

    def __init__(
        self, layout: IndexLayout, device: int, create_entry: EntryFactory, cleanup: ExitStack
    ) -> None:
        self.create_entry = create_entry
        self.cuda = cuda = driver.load_bindings()
        self.device = device
        self.cleanup = cleanup
        flags = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.stream = _register_resource(cuda.cuStreamCreate(flags), cuda.cuStreamDestroy, cleanup)
        self.start_event = _register_resource(cuda.cuEventCreate(0), cuda.cuEventDestroy, cleanup)
        self.end_event = _register_resource(cuda.cuEventCreate(0), cuda.cuEventDestroy, cleanup)
        self.argument_lists = self._allocate_arguments(layout)

    def _allocate_arguments(self, layout: IndexLayout) -> list[list[int]]:
        """Return the argument words of enough separate calls to exceed the L2 cache."""
        byte_ranges = [
            (0, 0) if arg.access is Access.number else compute_byte_range(arg.tensor)
            for arg in layout.arg_layouts.values()
        ]
        call_bytes = sum(
            round_up(end, BUFFER_ALIGNMENT) + round_up(-begin, BUFFER_ALIGNMENT)
            for begin, end in byte_ranges
        )
        l2_bytes = driver.query_hw_params(self.device).l2_bytes
        copy_count = min(ceil_div(4 * l2_bytes, layout.count_moved_bytes()), MAX_BUFFER_COPIES)
        address = self._allocate_random_memory(round_up(call_bytes * copy_count, PATTERN_BYTES))
        argument_lists = []
        for _ in range(copy_count):
            values: list[int] = []
            for begin, end in byte_ranges:
                address += round_up(-begin, BUFFER_ALIGNMENT)
                values.append(address if end else convert_to_bits(1.0))
                address += round_up(end, BUFFER_ALIGNMENT)
            argument_lists.append(values)
        return argument_lists

    def _allocate_random_memory(self, size: int) -> int:
        """Return the address of `size` bytes of normally distributed bf16 values.

        Their bits are also numbers of moderate magnitude in every other dtype.
        """
        cuda = self.cuda
        normal = np.random.default_rng(0).standard_normal(PATTERN_BYTES // 2, np.float32)
        pattern = (normal.view(np.uint32) >> 16).astype(np.uint16)
        address = int(_register_resource(cuda.cuMemAlloc(size), cuda.cuMemFree, self.cleanup))
        action = "to fill the buffers for tuning"
        check_result(cuda.cuMemcpyHtoD(address, pattern.ctypes.data, PATTERN_BYTES), action)
        filled_bytes = PATTERN_BYTES
        while filled_bytes < size:
            copy_bytes = min(filled_bytes, size - filled_bytes)
            check_result(cuda.cuMemcpyDtoD(address + filled_bytes, address, copy_bytes), action)
            filled_bytes *= 2
        check_result(cuda.cuCtxSynchronize(), action)
        return address

    def _create_launch_entry(self, plan: LaunchPlan, workspace: int) -> Entry:
        """Return `entry(None, *arg_words)`, which launches `plan` on the timer's stream."""
        key = kernel_loader.make_kernel_key(plan, driver.query_hw_params(self.device))
        kernel = kernel_loader.load_kernel([(key, plan)], self.device)
        function = kernel.cubin.get_function(self.device)

        def trace_call(tracer: Tracer, _: None, arguments: list[ObjectRef]) -> None:
            arg_words = [*map(tracer.unbox_int, arguments)]
            target = guard_launch_target(tracer, int(self.stream), self.device)
            trace_launches(tracer, plan.program, function, arg_words, workspace, target)

        return self.create_entry(trace_call)

    def measure_time(self, plan: LaunchPlan) -> float:
        """Return the median device time of one call of `plan`, in microseconds."""
        cuda = self.cuda
        calls = self.argument_lists * ceil_div(MIN_CALLS_PER_GRAPH, len(self.argument_lists))
        with ExitStack() as cleanup:
            allocation = cuda.cuMemAlloc(plan.workspace_bytes + 1)  # 0 bytes would be an error
            workspace = int(_register_resource(allocation, cuda.cuMemFree, cleanup))
            launch = self._create_launch_entry(plan, workspace)
            mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            check_result(cuda.cuStreamBeginCapture(self.stream, mode), "to start a graph capture")
            try:
                for values in calls:
                    launch(None, *values)
            finally:
                captured = cuda.cuStreamEndCapture(self.stream)
            graph = _register_resource(captured, cuda.cuGraphDestroy, cleanup)
            executable = _register_resource(
                cuda.cuGraphInstantiate(graph, 0), cuda.cuGraphExecDestroy, cleanup
            )
            graph_ms = median(self._time_replay(executable) for _ in range(REPLAY_COUNT))
            return graph_ms * 1000 / len(calls)

    def _time_replay(self, executable: CudaObject) -> float:
        """Return the milliseconds of one replay of the graph `executable`.

        An untimed replay keeps the device busy while the timed one is enqueued.
        """
        cuda = self.cuda
        for event in (self.start_event, self.end_event):
            check_result(cuda.cuGraphLaunch(executable, self.stream), "to replay a graph")
            check_result(cuda.cuEventRecord(event, self.stream), "to record an event")
        check_result(cuda.cuEventSynchronize(self.end_event), "to run a kernel")
        elapsed = cuda.cuEventElapsedTime(self.start_event, self.end_event)
        return float(check_result(elapsed, "to read the elapsed time"))


@contextmanager
def open_graph_timer(
    layout: IndexLayout, device: int, create_entry: EntryFactory
) -> Iterator[GraphTimer]:
    with driver.use_context(driver.get_primary_context(device)), ExitStack() as cleanup:
        yield GraphTimer(layout, device, create_entry, cleanup)
