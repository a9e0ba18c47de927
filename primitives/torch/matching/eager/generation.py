"""Generates the Python function of a rewritten graph, with its sizes read from the arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from primkey.primitives.torch.matching.graph.concatenation import select_rows
from primkey.primitives.torch.matching.graph.nodes import (
    bind_arguments,
    get_input,
    get_op_name,
    get_tensor,
)
from primkey.primitives.torch.matching.graph.rewriting import NormCall

from .calls import MATRIX_OPS, Recording
from .guards import SizeVariable, Source
from .launching import SUM_RESULT_NAMES
from .probes import Probe
from .sizes import TrackedSize, factorize_size

_SHAPE_PARAMETERS = frozenset({"size", "sizes", "shape", "normalized_shape"})

_aten = torch.ops.aten
# Python's bindings take the same arguments as these operators, and parse them in half the time.
_BINDINGS: dict[object, Callable[..., Any]] = {
    _aten.view.default: Tensor.view,
    _aten.reshape.default: Tensor.reshape,
    _aten.transpose.int: Tensor.transpose,
    _aten.permute.default: torch.permute,
    _aten.unsqueeze.default: Tensor.unsqueeze,
    _aten.unflatten.int: torch.unflatten,
    _aten.cat.default: torch.cat,
    _aten.linear.default: torch.nn.functional.linear,
    _aten.gelu.default: torch.nn.functional.gelu,
    _aten.conv2d.default: torch.conv2d,
}


class _ConstantTensor(NamedTuple):
    """The arguments of `torch.full`, for a tensor that all calls share."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class DirectCall(NamedTuple):
    """A `call` of the tensors at `sources`. It returns y, or else the tuple of `result_names`."""

    call: NormCall
    sources: list[Source]
    result_names: tuple[str, ...]


class GeneratedCode(NamedTuple):
    """The function `run_graph`, whose parameters are the tensors at `sources`, and its `constants`.

    `direct_call` is the whole function, if that is one call of some of its parameters.
    """

    text: str
    constants: list[object]
    sources: list[Source]
    direct_call: DirectCall | None

    def compile_function(self, make_function: Callable[[NormCall], Any]) -> Callable[..., Any]:
        """Return the function, in which `make_function(call)` runs each `NormCall`."""
        namespace: dict[str, Any] = {}
        for index, value in enumerate(self.constants):
            if isinstance(value, NormCall):
                value = make_function(value)
            elif isinstance(value, _ConstantTensor):
                with torch.inference_mode(False):
                    value = torch.full(*value.args, **value.kwargs)
            namespace[f"constant{index}"] = value
        exec(compile(self.text, "<primkey norm>", "exec"), namespace)
        function: Callable[..., Any] = namespace["run_graph"]
        return function


def fuse_batch_counter(recording: Recording) -> None:
    """Let the kernel that updates the running statistics also increment the batch counter."""
    writers = [node for node in recording.graph.nodes if node.meta.get("writes_state")]
    for counter, node in pairwise(writers):
        if (
            get_op_name(counter) == "add_"
            and len(get_input(counter).users) == 1
            and isinstance(call := node.target, NormCall)
            and (bind_arguments(counter)["other"], bind_arguments(counter)["alpha"]) == (1, 1)
            and all(each.tensor.device == get_tensor(counter).device for each in recording.probes)
        ):
            node.target = replace(call, arg_names=(*call.arg_names, "batches"))
            node.args = (*node.args, get_input(counter))
            recording.graph.erase_node(counter)


def remove_autocast_casts(recording: Recording) -> None:
    """Leave to autocast, which caches them, the casts that it made of a layer's parameters."""
    for node in [*recording.graph.nodes]:
        if node.meta.get("is_autocast"):
            node.replace_all_uses_with(get_input(node), lambda u: get_op_name(u) in MATRIX_OPS)
            if not node.users:  # otherwise a kernel adds this bias
                recording.graph.erase_node(node)


class _Generator:
    def __init__(self, probes: Sequence[Probe], primes: dict[SizeVariable, int]) -> None:
        self.lines: list[str] = []
        self.constants: list[object] = []
        self.names: dict[Node, str] = {}
        self._primes = primes
        self._view_names: dict[str, str] = {}
        self._size_expressions = {
            size: f"input{index}.shape[{axis}]"
            for index, probe in reversed([*enumerate(probes)])
            for axis, size in enumerate(probe.guard.dims)
        }

    def _format_size(self, size: int) -> str:
        constant, variables = factorize_size(int.__int__(size), self._primes)
        factors = [self._size_expressions[variable] for variable in variables]
        return " * ".join([str(constant)] * (constant != 1 or not factors) + factors)

    def _format_shape(self, shape: Sequence[int], can_infer: bool) -> str:
        sizes = [*map(self._format_size, shape)]
        variable_axes = [axis for axis, size in enumerate(sizes) if "input" in size]
        if can_infer and variable_axes:
            sizes[variable_axes[0]] = "-1"
        return f"({''.join(f'{size}, ' for size in sizes)})"

    def format_value(self, value: object) -> str:
        if isinstance(value, Node):
            return self.names[value]
        if type(value) is TrackedSize:
            return self._format_size(value)
        if isinstance(value, list | tuple) and type(value) is not _ConstantTensor:
            items = "".join(f"{self.format_value(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if value is None or type(value) in (bool, int):
            return repr(value)
        self.constants.append(value)
        return f"constant{len(self.constants) - 1}"

    def _format_call(self, node: Node) -> str:
        name = get_op_name(node)
        if node.meta.get("is_constant"):
            return self.format_value(_ConstantTensor(node.args, dict(node.kwargs)))
        if node.target is Tensor.permute:
            return f"{self.names[get_input(node)]}.permute{self.format_value(node.args[1])}"
        if node.target is Tensor.reshape:
            shape: Any = node.args[1]
            return f"{self.names[get_input(node)]}.reshape({self._format_shape(shape, True)})"
        parameters = [*bind_arguments(node)] if name else [""] * len(node.args)
        if node.target is select_rows:
            parameters[-1] = "sizes"
        arguments = [
            self._format_shape(value, False)
            if parameter in _SHAPE_PARAMETERS and isinstance(value, list | tuple)
            else self.format_value(value)
            for parameter, value in zip(parameters, node.args, strict=False)
        ]
        arguments += [f"{key}={self.format_value(value)}" for key, value in node.kwargs.items()]
        function = _BINDINGS.get(node.target, node.target)
        return f"{self.format_value(function)}({', '.join(arguments)})"

    def add_statement(self, node: Node) -> None:
        expression = self._format_call(node)
        self.names[node] = name = self._view_names.get(expression, f"value{len(self.lines)}")
        if expression not in self._view_names:
            self.lines.append(f"{name} = {expression}")
        if node.target in (Tensor.reshape, Tensor.permute):  # query and key share their tables
            self._view_names[expression] = name

    def release_inputs(self, node: Node, live_nodes: Collection[Node]) -> None:
        """Delete the values that `node` was the last to read, so that their memory is freed."""
        live_names = {self.names[each] for each in live_nodes}
        names = {self.names[each] for each in node.all_input_nodes if not _is_input_view(each)}
        if dead_names := sorted(names - live_names):
            self.lines.append(f"del {', '.join(dead_names)}")
            self._view_names = {e: n for e, n in self._view_names.items() if n not in dead_names}


def _is_input_view(node: Node) -> bool:
    """Return whether `node` holds no memory of its own, so that a later node may reuse it."""
    if node.target in (Tensor.reshape, Tensor.permute):
        return _is_input_view(get_input(node))
    return node.op == "placeholder"


def generate_code(recording: Recording, primes: dict[SizeVariable, int]) -> GeneratedCode:
    """Return the code of `recording`, whose variable sizes had the values `primes`."""
    probes = recording.probes
    generator = _Generator(probes, primes)
    sources = [probe.guard.source for probe in probes]
    *nodes, output = recording.graph.nodes
    for node in nodes:
        if node.op == "placeholder":
            generator.names[node] = f"input{sources.index(node.meta['source'])}"
            continue
        generator.add_statement(node)
        live_nodes = [each for each in generator.names if any(user > node for user in each.users)]
        generator.release_inputs(node, live_nodes)
    lines = [*generator.lines, f"return {generator.format_value(get_input(output))}"]
    parameters = ", ".join(f"input{index}" for index in range(len(probes)))
    text = "\n    ".join([f"def run_graph({parameters}):", *lines])
    return GeneratedCode(text, generator.constants, sources, _find_direct_call(nodes, output))


def _find_direct_call(nodes: Sequence[Node], output: Node) -> DirectCall | None:
    operators: list[Any] = [node for node in nodes if node.op != "placeholder"]
    (call, *items), result = operators, get_input(output)
    if not isinstance(call.target, NormCall) or call.target.ranks:
        return None
    sources = [each.meta["source"] for each in call.args]
    if result is call and not items:
        return DirectCall(call.target, sources, ())
    is_unpacked = call.target.returns_sum and all(item.target is getitem for item in items)
    if is_unpacked and isinstance(result, tuple) and all(each in items for each in result):
        names = tuple(SUM_RESULT_NAMES[each.args[1]] for each in result)
        return DirectCall(call.target, sources, names)
    return None
