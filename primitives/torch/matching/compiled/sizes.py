"""Computes symbolic sizes in Dynamo's graph from the sizes of its inputs."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node

# By the name of the SymPy class.
_OPERATORS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class SizeBuilder:
    """Inserts nodes at the insertion point of `graph`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources: dict[object, tuple[Node, int | None]] = {}
        for node in graph.find_nodes(op="placeholder"):
            example = node.meta.get("example_value")
            sizes = enumerate(example.shape) if isinstance(example, Tensor) else [(None, example)]
            for axis, size in sizes:
                if isinstance(size, SymInt) and size.node.hint is not None:
                    self._sources.setdefault(size.node.expr, (node, axis))

    def can_build(self, value: object) -> bool:
        """Return whether `value` has no symbol, or only sizes that `add_size` can compute."""
        if isinstance(value, Tensor):
            return all(map(self.can_build, value.shape))
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return False
        return not isinstance(value, SymInt) or self._is_known(value.node.expr)

    def _is_known(self, expression: Any) -> bool:
        if expression.is_Integer or expression in self._sources:
            return True
        return type(expression).__name__ in _OPERATORS and all(map(self._is_known, expression.args))

    def add_size(self, expression: Any) -> Any:
        """Return the node or the integer that has the value of the SymPy `expression`."""
        if expression.is_Integer:
            return int(expression)
        if expression in self._sources:
            node, axis = self._sources[expression]
            return node if axis is None else self._graph.call_method("size", (node, axis))
        function = _OPERATORS[type(expression).__name__]
        return reduce(
            lambda *pair: self._graph.call_function(function, pair),
            map(self.add_size, expression.args),
        )
