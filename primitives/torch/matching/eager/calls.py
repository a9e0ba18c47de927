"""Records one call of a Python function on probes, and rewrites the norms of its graph."""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from primkey.primitives.arrays import openmp
from primkey.primitives.arrays.torch_internals import find_private
from primkey.primitives.torch.matching.errors import (
    RecordingAbortedError,
    UnmatchedError,
    raise_unmatched,
)
from primkey.primitives.torch.matching.graph import synchronization
from primkey.primitives.torch.matching.graph.nodes import get_input, get_tensor
from primkey.primitives.torch.matching.graph.pairs import normalize_rotations
from primkey.primitives.torch.matching.graph.plan import LayoutPolicy, NormPlan
from primkey.primitives.torch.matching.graph.recording import GraphRecorder
from primkey.primitives.torch.matching.graph.rewriting import rewrite_norms

from .guards import SizeVariable, Source, make_constant_source
from .monitor import call_monitored
from .probes import Probe, ProbeBuilder, is_constant
from .sizes import track_size

# `sys.monitoring` has few tool identifiers, so one thread records at a time.
recording_lock = threading.RLock()

# Inside a checkpointed region, the caller may have disabled them.
_enable_function_modes = find_private("torch._C:_EnableTorchFunction", nullcontext)
MATRIX_OPS = frozenset({"linear", "conv1d", "conv2d", "conv3d"})
_SIZE_QUERIES = frozenset({"shape", "size", "numel", "nelement"})
# These read or change state that the graph does not hold.
_OPAQUE_METHODS = frozenset(
    {"stride", "storage_offset", "data_ptr", "untyped_storage", "tolist", "numpy", "data"}
    | {"requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "is_inference"}
    | {"register_hook", "retain_grad", "backward", "__array__", "__repr__", "__format__"}
)


def make_argument_source(index: int) -> Source:
    return Source(f"args[{index}]", "argument", index)


class PrivateTensors(NamedTuple):
    """The indices of the `arguments` and `results` that no code changes in place."""

    arguments: frozenset[int] = frozenset()
    results: frozenset[int] = frozenset()


class Callee(NamedTuple):
    """A `function`, whose last arguments are passed as the keywords `keyword_names`.

    `private` is the option of `specialize_function`.
    """

    function: Callable[..., Any]
    keyword_names: tuple[str, ...] = ()
    private: PrivateTensors = PrivateTensors()

    def bind_arguments(self, builder: ProbeBuilder, arguments: Sequence[object]) -> list[object]:
        return [
            builder.bind_value(argument, make_argument_source(index), True)
            for index, argument in enumerate(arguments)
        ]

    def call_function(self, *arguments: object) -> Any:
        count = len(arguments) - len(self.keyword_names)
        keywords = dict(zip(self.keyword_names, arguments[count:], strict=True))
        return self.function(*arguments[:count], **keywords)


class Recording(NamedTuple):
    """The rewritten `graph` of a call, the `plans` in it, and the `probes` that it may read."""

    graph: Graph
    plans: list[NormPlan]
    probes: list[Probe]


class _MetadataMode(TorchFunctionMode):
    """Tracks the sizes that the code reads, and aborts at what a dispatch mode does not see."""

    def __init__(self, recorder: GraphRecorder, primes: dict[SizeVariable, int]) -> None:
        super().__init__()
        self._recorder = recorder
        self._primes = primes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name in _OPAQUE_METHODS:
            raise_unmatched(f"it uses Tensor.{name}")
        result = func(*args, **(kwargs or {}))
        if name in MATRIX_OPS:
            _mark_autocast_casts(self._recorder.get_node(result), args)
        if name == "__len__":  # Python converts the result to a plain integer
            int(track_size(result, self._primes))
        if name not in _SIZE_QUERIES:
            return result
        if isinstance(result, int):
            return track_size(result, self._primes)
        return torch.Size([track_size(size, self._primes) for size in result])


def _mark_autocast_casts(operator: Node, args: Sequence[object]) -> None:
    """Mark the casts that autocast inserted between the parameters in `args` and `operator`."""
    for node in operator.all_input_nodes:
        if node.target is torch.ops.aten.to.dtype:
            source = get_input(node)
            is_argument = any(get_tensor(source) is each for each in args)
            node.meta["is_autocast"] = is_argument and source.meta.get("is_module_state")


def run_search[T](search: Callable[..., T], *arguments: object) -> T:
    """Return `search(*arguments)`, which records calls, and free the garbage that it leaves.

    Graphs and proxies form cycles, which would keep the probes and the user's modules in memory.
    With the collector paused they stay in the youngest generation, which is cheap to collect.
    """
    with recording_lock, warnings.catch_warnings(action="ignore"):
        was_collecting = gc.isenabled()
        try:
            gc.disable()  # also, a finalizer would count as part of a recorded call
            return openmp.call_fork_safe(search, *arguments)
        finally:
            if was_collecting:
                gc.enable()
                gc.collect(0)


def record_call(
    callee: Callee,
    arguments: Sequence[object],
    builder: ProbeBuilder,
    primes: dict[SizeVariable, int],
) -> Recording:
    """Record `callee` on the probes of `arguments`. Raise `UnmatchedError` if it has no norm call.

    Any other exception comes from the code itself, as it does for probes of the wrong shape.
    """
    graph = Graph()

    def add_placeholder(tensor: Tensor) -> Node | None:
        for probe in builder.probes.values():
            if probe.tensor is tensor:
                with graph.inserting_before(None):
                    node = graph.placeholder("input")
                node.meta["is_module_state"] = probe.is_module_state
                node.meta["source"] = probe.guard.source
                return node
        return None

    def convert_result(value: Any) -> Any:
        if isinstance(value, Tensor):
            return recorder.get_node(value)
        if type(value) in (tuple, list):
            return type(value)(map(convert_result, value))
        if not is_constant(value) or isinstance(value, torch.Size):
            raise_unmatched(f"it returns a {type(value).__name__}")
        return value

    def call_probes() -> Any:
        with _enable_function_modes(), recorder.activate(), _MetadataMode(recorder, primes):
            return callee.call_function(*probes)

    recorder = GraphRecorder(graph, add_placeholder)
    try:
        builder.guard_constant(callee.function, make_constant_source(callee.function))
        probes = callee.bind_arguments(builder, arguments)
        with recording_lock:
            result = call_monitored(call_probes, builder.guard_global)
        graph.output(convert_result(result))
    except RecordingAbortedError as error:
        raise UnmatchedError(str(error)) from None
    normalize_rotations(graph)
    synchronization.mark_synchronized_norm(graph, builder.synchronized_calls)
    plans, reasons = rewrite_norms(graph, LayoutPolicy.COPY_INPUT)
    synchronization.require_synchronized_plans(plans, builder.synchronized_calls)
    if not plans:
        raise UnmatchedError(reasons[0] if reasons else "it computes no norm that has a kernel")
    return Recording(graph, plans, [*builder.probes.values()])
