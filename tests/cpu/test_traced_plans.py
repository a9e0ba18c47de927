"""A traced launch equals a plan on plain integers, and few programs serve all sizes."""

import ctypes
import random
from typing import NamedTuple

import pytest

from primkey.primitives import get_num_threads, set_num_threads
from primkey.primitives.cpu import backend, host, planner
from primkey.primitives.cpu.params import KernelParams, Schedule, ThreadTeam
from primkey.primitives.cpu.runtime import thread_pool
from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.keys import (
    Access,
    CpuTarget,
    DataType,
    NormKernel,
    Operand,
    Pattern,
    TensorDesc,
)
from primkey.primitives.lowering.layout import ArgLayout, IndexLayout
from primkey.primitives.trace.program_table import SUBPROGRAM_POOL, clear_programs
from primkey.primitives.trace.tracer import get_function_address

TARGET = CpuTarget("x86_64-unknown-linux-gnu", "x86-64-v4", host.LEVELS["x86-64-v4"])
FULL_SIZE = TensorDesc((2, 2), DataType.f32, (2, 1))  # the planner reads only its dtype


class Signature(NamedTuple):
    """A float32 norm. `width` is the normalized width of the layer pattern, or the channels."""

    pattern: Pattern
    width: int
    groups: int = 0  # 0 selects batch norm, except in the layer pattern
    given_stats: bool = False
    backward: bool = False

    def make_layout(self, batch_size, length):
        """Return the layout of `batch_size` samples of `length` rows or spatial positions."""
        is_layer = self.pattern is Pattern.layer
        inner_size = length if self.pattern is Pattern.rows else self.width
        strides = 4 * self.width * length, 4 * inner_size
        names = ("dy", "x", "dx") if self.backward else ("x", "y")
        kernel = NormKernel(
            self.pattern,
            backward=self.backward,
            centered=True,
            given_stats=self.given_stats,
            arithmetic=DataType.f32,
            operands=tuple(Operand(name, DataType.f32, Access.contiguous) for name in names),
            summed=("weight",) * self.backward,
        )
        return IndexLayout(
            kernel,
            dict.fromkeys(names, ArgLayout(FULL_SIZE, Access.contiguous, strides)),
            batch_size=batch_size,
            channel_count=length if is_layer else self.width,
            spatial_size=self.width if is_layer else length,
            channels_per_group=self.width // self.groups if self.groups else 1,
            reduces_batch=not (is_layer or self.groups),
        )


LAYER_SIGNATURES = [
    Signature(Pattern.layer, width, backward=backward)
    for width in (8, 768, 32768)
    for backward in (False, True)
]
CHANNEL_SIGNATURES = [
    Signature(pattern, width, groups, given_stats, backward)
    for pattern in (Pattern.rows, Pattern.columns)
    for width, groups, given_stats in ((320, 32, False), (24, 0, False), (64, 0, True))
    for backward in (False, True)
]


class RecordingLauncher:
    """Traces `signature` with a scheduler that only records its `LaunchHeader` and arguments."""

    def __init__(self, signature, monkeypatch):
        self.signature = signature
        self.arg_count = len(signature.make_layout(1, 1).arg_layouts)
        self.callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self.record_launch)
        self.status = 0
        self.thread_queries = 0
        runtime = backend._load_kernel(backend.Transposer(4)).runtime
        monkeypatch.setattr(runtime, "run_launch", get_function_address(self.callback))
        kernel = backend.LoadedKernel(None, 0, TARGET, runtime, ())
        self.kernel, self.monkeypatch = kernel, monkeypatch
        self.entry = create_entry(self.trace_call)

    def record_launch(self, header):
        word_count = len(ThreadTeam._fields + Schedule._fields + KernelParams._fields)
        words = (ctypes.c_int64 * (1 + word_count + 3 * self.arg_count)).from_address(header)
        self.team = ThreadTeam(*words[1 : 1 + len(ThreadTeam._fields)])
        self.words = words[1 + len(ThreadTeam._fields) :]
        return self.status

    def query_thread_count(self, tracer):
        return tracer.unbox_int(tracer.query_python(self.count_thread_query))

    def count_thread_query(self):
        self.thread_queries += 1
        return 0

    def trace_call(self, tracer, key, arguments):
        batch_size, length, *addresses = map(tracer.unbox_int, arguments)
        layout = self.signature.make_layout(*map(tracer.declare_size, (batch_size, length)))
        with self.monkeypatch.context() as patch:
            patch.setattr(backend, "_load_kernel", lambda *_: self.kernel)
            backend.trace_norm_launch(tracer, layout, addresses, self, None)

    def list_addresses(self, in_place):
        return [4096 * (1 if in_place else 1 + index) for index in range(self.arg_count)]

    def run_launch(self, batch_size, length, in_place=False):
        self.entry(None, batch_size, length, *self.list_addresses(in_place))

    def plan_words(self, batch_size, length, in_place):
        """Return the thread count and the words after the team, planned on plain integers."""
        layout = self.signature.make_layout(batch_size, length)
        useful_threads = planner.count_useful_threads(layout, TARGET)
        thread_count = min(useful_threads, get_num_threads())
        layout = planner.fold_layout(layout, TARGET)
        allow_non_temporal = useful_threads > 1 and not in_place
        params, schedule = planner.plan_launch(layout, TARGET, thread_count, allow_non_temporal)
        arguments = [*self.list_addresses(in_place), *layout.list_strides()]
        return thread_count, [*schedule, *arguments, *params]


@pytest.fixture(autouse=True)
def isolate_programs():
    previous_count = thread_pool._thread_count_override.value
    clear_programs()
    yield
    thread_pool._thread_count_override.value = previous_count
    clear_programs()


def draw_size(generator, max_bits):
    return generator.randint(1, 1 << generator.randint(0, max_bits))


@pytest.mark.parametrize("signature", LAYER_SIGNATURES + CHANNEL_SIGNATURES, ids=str)
def test_any_sequence_of_sizes_gets_the_words_of_a_fresh_plan(monkeypatch, signature):
    launcher, generator = RecordingLauncher(signature, monkeypatch), random.Random(0)
    for _ in range(400):
        set_num_threads(generator.choice([1, 3, 16]))
        length = draw_size(generator, generator.choice([12, 20, 33]))
        call = draw_size(generator, 7), length, generator.random() < 0.3
        launcher.run_launch(*call)
        assert (launcher.team.thread_count, launcher.words) == launcher.plan_words(*call), call


@pytest.mark.parametrize("thread_count", [1, 16])
@pytest.mark.parametrize("signature", LAYER_SIGNATURES, ids=str)
def test_few_programs_serve_all_row_counts(monkeypatch, signature, thread_count):
    launcher = RecordingLauncher(signature, monkeypatch)
    set_num_threads(thread_count)
    for row_count in [*range(100_000, 1000, -97), *range(1000, 1, -1)]:
        launcher.run_launch(1, row_count)
    assert len(SUBPROGRAM_POOL.list_programs()) <= 8


@pytest.mark.parametrize("signature", CHANNEL_SIGNATURES, ids=str)
def test_few_programs_serve_all_image_sizes(monkeypatch, signature):
    launcher, generator = RecordingLauncher(signature, monkeypatch), random.Random(0)
    set_num_threads(16)
    for _ in range(3000):
        height, width = 1 + draw_size(generator, 9), 1 + draw_size(generator, 9)
        launcher.run_launch(1 + draw_size(generator, 6), height * width)
    assert len(SUBPROGRAM_POOL.list_programs()) < 100


def test_the_librarys_thread_count_is_queried_only_if_threads_are_useful(monkeypatch):
    launcher = RecordingLauncher(Signature(Pattern.layer, 768), monkeypatch)
    set_num_threads(2)
    for row_count in (4096, 2, 4096):
        launcher.run_launch(1, row_count)
    launcher.thread_queries = 0
    launcher.run_launch(1, 3)
    assert launcher.thread_queries == 0
    launcher.run_launch(1, 4096)
    assert launcher.thread_queries == 1


def test_a_failed_workspace_allocation_raises_memory_error(monkeypatch):
    launcher = RecordingLauncher(Signature(Pattern.layer, 768), monkeypatch)
    launcher.status = 1
    with pytest.raises(MemoryError, match="workspace"):
        launcher.run_launch(1, 2)
