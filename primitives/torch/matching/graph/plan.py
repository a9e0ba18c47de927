"""`NormPlan`: a matched norm as data. It has views of inputs, one call, and views of outputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.fx import Node

from .nodes import Shape, Size, get_shape, list_data_inputs
from .views import AxisOrder, View

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class LayoutPolicy(Enum):
    """What to do if the original's result has another layout than its input."""

    COPY_INPUT = auto()
    COPY_OUTPUT = auto()  # Inductor may then drop the copy


class Operand(NamedTuple):
    """The tensor that `views` of `node` give."""

    node: Node
    views: tuple[View, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.views[-1].shape if self.views else get_shape(self.node)

    def reshape(self, shape: Shape) -> Operand:
        return Operand(self.node, (*self.views, View(self.shape, shape)))


class Op(NamedTuple):
    """The call `ops.<name>(*operands, *constants, operand_ops=operand_ops, **keywords)`."""

    name: str
    constants: tuple[object, ...] = ()
    operands: tuple[Operand, ...] = ()
    operand_ops: tuple[Op, ...] = ()
    keywords: tuple[tuple[str, object], ...] = ()


class LayerSummary(NamedTuple):
    """What one kernel computes: the `kind` of norm, and the names of what is `fused` into it."""

    kind: str
    fused: tuple[str, ...]


class Ranks(NamedTuple):
    """The ranks over whose batches a norm takes its statistics. None is the default group."""

    process_group: ProcessGroup | None


@dataclass
class NormPlan:
    """One call of a norm function that computes `output`. Its tensors have the axes of `x`."""

    kind: str  # "layer", "rms", "group", "instance" or "batch"
    x: Operand
    output: Node
    eps: float
    axes: tuple[int, ...] = ()  # of a layer or RMS norm
    groups: int = 0
    clamp_eps: bool = False
    weight: Operand | None = None
    weight_offset: float = 0.0
    bias: Operand | None = None
    stats: tuple[Operand, Operand] | None = None
    has_unit_stats: bool = False  # batch norm with a mean of 0 and a variance of 1
    running_stats: tuple[Operand, Operand] | None = None
    momentum: float = 0.0
    ranks: Ranks | None = None  # of a synchronized batch norm, which fuses no producer
    pre_ops: list[Op] = field(default_factory=list)
    post_ops: list[Op] = field(default_factory=list)
    residual: Operand | None = None
    sum: Operand | None = None  # a node that the call also computes, and its views that give x
    output_views: list[View] = field(default_factory=list)  # from y to `output`
    # A kernel gives y the layout of x. Where the original differs, one of the two is copied.
    input_order: AxisOrder | None = None
    output_order: AxisOrder | None = None
    drops_convolution_bias: bool = False  # x is a convolution, whose bias is in `pre_ops`
    constant_sizes: list[Size] = field(default_factory=list)  # that `eps` or an op depends on
    # PyTorch's own channel norms may round their statistics to the dtype of x.
    has_exact_rounding: bool = True

    def iterate_inputs(self) -> Iterator[Node]:
        """Yield the nodes that the call reads."""
        operands = [self.x, self.weight, self.bias, self.residual]
        operands += [*(self.stats or ()), *(self.running_stats or ())]
        operands += [operand for op in self.pre_ops + self.post_ops for operand in op.operands]
        return (operand.node for operand in operands if operand is not None)

    def find_fused_nodes(self) -> set[Node]:
        """Return the nodes between the inputs and `output`, whose work the call does."""
        inputs = {*self.iterate_inputs()}
        fused_nodes: set[Node] = set()
        stack, first_input = [self.output], min(inputs)
        while stack:
            if (node := stack.pop()) > first_input and node not in inputs | fused_nodes:
                fused_nodes.add(node)
                stack += list_data_inputs(node)
        return fused_nodes

    def build_summary(self) -> LayerSummary:
        names = [self._name_op(op) for op in self.pre_ops]
        names += ["residual"] * (self.residual is not None)
        names += [self._name_op(op) for op in self.post_ops]
        return LayerSummary(self.kind, tuple(dict.fromkeys(filter(None, names))))

    def _name_op(self, op: Op) -> str | None:
        """Return the name of `op` in a report, or None if it is part of the norm itself."""
        if op.name in ("cast", "linear"):
            return None
        if op.name == "rope" or not op.operands:
            return op.name
        if any(each.name not in ("cast", "linear") for each in op.operand_ops):
            return "gate"
        return None if is_module_state(op.operands[0].node) else op.name


def make_cast(dtype: torch.dtype) -> Op:
    return Op("cast", (dtype,))


def is_module_state(node: Node) -> bool:
    """Return whether `node` is computed from parameters and buffers alone."""
    if node.op == "placeholder":
        return bool(node.meta.get("is_module_state"))
    return bool(node.all_input_nodes) and all(map(is_module_state, node.all_input_nodes))
