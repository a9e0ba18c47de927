"""Builds the specialization of a function for one call: its guards, and its code or a reason."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from primkey.primitives.torch.matching.errors import RecordingAbortedError, UnmatchedError
from primkey.primitives.torch.matching.graph.nodes import create_call_node
from primkey.primitives.torch.matching.graph.plan import LayerSummary

from .calls import Callee, Recording, record_call, run_search
from .generation import GeneratedCode, fuse_batch_counter, generate_code, remove_autocast_casts
from .guards import GuardSet, SizeVariable
from .launching import make_launcher
from .probes import ProbeBuilder, iterate_tensors
from .sizes import ArgumentSizes, StaticSizeError, require_constant
from .verification import ExposedTensors, verify_code


@dataclass
class Specialization:
    """The `code` that replaces the calls that pass `guards`, or else the `reason` why none does.

    `general_guards` are `guards` for any sizes, and for any numbers among the arguments and the
    attributes.
    """

    guards: GuardSet
    general_guards: GuardSet
    code: GeneratedCode | None = None
    reason: str = ""
    summaries: list[LayerSummary] = field(default_factory=list)

    @cached_property
    def function(self) -> Callable[..., Any]:
        assert self.code is not None
        return self.code.compile_function(make_launcher)


class _ProbeError(Exception):
    """The code fails on probes of some sizes, or depends on them."""


class Specializer:
    """Searches for the fewest sizes of one call that its code must fix."""

    def __init__(self, callee: Callee, arguments: Sequence[object]) -> None:
        self._callee = callee
        self._arguments = arguments
        self._sizes = ArgumentSizes([*iterate_tensors(tuple(arguments))])
        self._guards = GuardSet(torch.is_grad_enabled())  # of the latest recording

    def build_specialization(self) -> Specialization:
        return run_search(self._search_specialization)

    def _search_specialization(self) -> Specialization:
        tried: set[frozenset[SizeVariable]] = set()
        for static in self._sizes.iterate_static_sets():
            while (static := self._sizes.close_static_set(static)) not in tried:
                tried.add(static)
                try:
                    code, summaries = self._build_code(static)
                    return Specialization(*self._get_guards(static), code, "", summaries)
                except StaticSizeError as error:
                    static |= error.variables
                except _ProbeError as error:
                    reason = str(error)
                except (UnmatchedError, RecordingAbortedError) as error:
                    return Specialization(*self._get_guards(static), None, str(error))
        return Specialization(*self._get_guards(self._sizes.values), None, reason)

    def _get_guards(self, static: Collection[SizeVariable]) -> tuple[GuardSet, GuardSet]:
        sizes = {variable: self._sizes.values[variable] for variable in static}
        return self._guards.fix_sizes(sizes), self._guards.drop_numbers()

    def _make_builder(self, primes: dict[SizeVariable, int]) -> ProbeBuilder:
        return ProbeBuilder(self._sizes.dims, self._sizes.values | primes, False)

    def _record_graph(self, primes: dict[SizeVariable, int]) -> Recording:
        builder = self._make_builder(primes)
        self._guards = builder.guards
        self._guards.sums = self._sizes.sums
        try:
            recording = record_call(self._callee, self._arguments, builder, primes)
        except (UnmatchedError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise _ProbeError(f"it raises {type(error).__name__}: {error}") from None
        for plan in recording.plans:
            for size in plan.constant_sizes:
                require_constant(int(size), primes)
        fuse_batch_counter(recording)
        remove_autocast_casts(recording)
        return recording

    def _build_code(
        self, static: Collection[SizeVariable]
    ) -> tuple[GeneratedCode, list[LayerSummary]]:
        primes, other_primes = (self._sizes.choose_primes(static, skip) for skip in range(2))
        recording = self._record_graph(primes)
        code = generate_code(recording, primes)
        if primes and generate_code(self._record_graph(other_primes), other_primes) != code:
            raise _ProbeError("its operators depend on the sizes of its arguments")
        is_exact = all(plan.has_exact_rounding for plan in recording.plans)
        try:
            builder = self._make_builder(primes)
            exposed = verify_code(code, self._callee, self._arguments, builder, is_exact)
        except (UnmatchedError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UnmatchedError(f"its check raises {type(error).__name__}: {error}") from None
        if any(exposed):
            _insert_copies(recording, exposed)
            code = generate_code(recording, primes)
        return code, [plan.build_summary() for plan in recording.plans]


def _insert_copies(recording: Recording, exposed: ExposedTensors) -> None:
    """Give the kernels and the caller separate copies of the `exposed` tensors."""
    graph = recording.graph
    *nodes, output = graph.nodes
    first_operator = next(node for node in nodes if node.op != "placeholder")
    for node in nodes:
        if node.meta.get("source") in exposed.arguments:
            users = [*node.users]
            with graph.inserting_before(first_operator):
                copy = create_call_node(graph, Tensor.clone, (node,), {})
            for user in users:
                if user is not output:
                    user.replace_input_with(node, copy)
    positions = count()

    def copy_result(node: Node) -> Node:
        if next(positions) not in exposed.results:
            return node
        with graph.inserting_before(output):
            return create_call_node(graph, Tensor.clone, (node,), {})

    output.args = map_arg(output.args, copy_result)
