"""Records the ATen operators that Python code calls as a functional graph.

The code runs in inference mode, where a dispatch mode sees `layer_norm`, `reshape` or `chunk`
before PyTorch decomposes them into operators that take sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from primkey.primitives.torch.matching.errors import raise_unmatched

from .nodes import bind_arguments, bind_schema, create_call_node, get_op_name, is_number

_DATA_DEPENDENT_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_METADATA_OPS = (torch.ops.aten.promote_types.default,)
_DATA_DEPENDENT_OPS = ("item", "is_nonzero", "equal", "allclose")


def get_storage_id(tensor: Tensor) -> int:
    """Return a number that is the same for all views of `tensor`, even if it is fake."""
    storage_id: int = tensor.untyped_storage()._cdata
    return storage_id


class GraphRecorder(TorchDispatchMode):
    """Adds each operator to `graph`. It aborts at one that a replay or a kernel cannot reproduce.

    `find_input(tensor)` returns the node of a tensor that no recorded operator has computed.
    Code may change such a tensor in place only if the node's meta has `is_temporary`.
    """

    def __init__(self, graph: Graph, find_input: Callable[[Tensor], Node | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = graph
        self._find_input = find_input
        self._nodes: dict[int, Node | None] = {}  # by the id of the tensor; None if overwritten
        self._tensors: list[Tensor] = []
        self._input_storages: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The default wraps `__torch_dispatch__` in a way that imports Dynamo, in seconds."""
        return False

    @contextmanager
    def activate(self) -> Iterator[None]:
        with torch.inference_mode(), torch.enable_grad(), self:
            yield

    def get_node(self, tensor: Tensor) -> Node:
        """Return the node that has the current values of `tensor`."""
        if id(tensor) not in self._nodes:
            if (node := self._find_input(tensor)) is None:
                raise_unmatched("it uses a tensor that is neither an argument nor an attribute")
            if not node.meta.get("is_temporary"):
                self._input_storages.add(get_storage_id(tensor))
            self._bind_tensor(tensor, node)
        return self._nodes[id(tensor)] or raise_unmatched(
            "it changes a tensor in place through a view"
        )

    def _bind_tensor(self, tensor: Tensor, node: Node) -> None:
        node.meta.setdefault("val", tensor)
        self._nodes[id(tensor)] = node
        self._tensors.append(tensor)

    def _add_node(self, operator: Any, args: Any, kwargs: Any, result: object) -> Node:
        args, kwargs = map_aggregate(
            (args, kwargs), lambda each: self.get_node(each) if isinstance(each, Tensor) else each
        )
        node = create_call_node(self.graph, operator, args, kwargs)
        node.meta["val"] = result
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func in _METADATA_OPS:  # a fake tensor's device is in prim
            return func(*args, **kwargs)
        name = func.__name__.partition(".")[0]
        arguments = bind_schema(func, args, kwargs)
        if "dropout" in name and not (arguments.get("train", True) and arguments.get("p", 1)):
            return args[0]
        _check_operator(func, name)
        if func._schema.is_mutable:
            return self._record_mutation(func, name, args, kwargs)
        node = self._add_node(func, args, kwargs, None)
        result = node.meta["val"] = func(*args, **kwargs)
        if args and result is args[0] and name != "detach":
            self.graph.erase_node(node)
        elif isinstance(result, Tensor):
            self._bind_tensor(result, node)
        elif isinstance(result, list | tuple) and all(isinstance(each, Tensor) for each in result):
            for index, item in enumerate(result):
                self._bind_tensor(item, self._add_node(getitem, (node, index), {}, item))
        else:
            raise_unmatched(f"it calls {name}, which returns no tensor")
        if arguments.get("running_mean") is not None:
            is_training = arguments.get("training", arguments.get("use_input_stats", True))
            node.meta["writes_state"] = bool(is_training)
        return result

    def _record_mutation(self, operator: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        """Record an in-place operator as its functional variant, or the step of a batch counter."""
        target: Tensor = args[0]
        packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
        functional = getattr(packet, operator._overloadname, None)
        if functional is None or functional is operator or torch.Tag.inplace_view in operator.tags:
            raise_unmatched(f"it calls {name}, which writes to a tensor")
        target_node = self.get_node(target)
        storage_id = get_storage_id(target)
        if storage_id in self._input_storages:
            is_counter = target_node.meta.get("is_module_state") and target.dtype is torch.int64
            if not (is_counter and name == "add_" and is_number(args[1]) and not target.dim()):
                raise_unmatched("it changes an argument, a parameter or a buffer in place")
            self._add_node(operator, args, kwargs, target).meta["writes_state"] = True
            return target
        if name == "copy_" and get_op_name(target_node) == "slice":
            return self._record_slice_assignment(target_node, target, args[1])
        result = functional(*args, **kwargs)
        node = self._add_node(functional, args, kwargs, result)
        if result.dtype is not target.dtype:
            node = self._add_node(torch.ops.aten.to.dtype, (node, target.dtype), {}, target)
        self._overwrite_tensor(target, node)
        operator(*args, **kwargs)
        return target

    def _record_slice_assignment(self, slice_node: Node, target: Tensor, value: Tensor) -> Tensor:
        """Record `base[..., start:end:step] = value`, where `target` is that slice."""
        base_node, *bounds = bind_arguments(slice_node).values()
        bases = [each for each in self._tensors if self._nodes[id(each)] is base_node]
        if not bases or (value.shape, value.device) != (target.shape, target.device):
            raise_unmatched("it changes a tensor in place through a view")
        aten = torch.ops.aten
        part = self._add_node(aten.to.dtype, (value, target.dtype), {}, value.to(target.dtype))
        node = self._add_node(aten.slice_scatter.default, (base_node, part, *bounds), {}, bases[0])
        self._overwrite_tensor(bases[0], node)
        return target.copy_(value)

    def _overwrite_tensor(self, target: Tensor, node: Node) -> None:
        """Make `node` the value of `target`, and invalidate its other views."""
        for tensor in self._tensors:
            if get_storage_id(tensor) == get_storage_id(target):
                self._nodes[id(tensor)] = None
        self._bind_tensor(target, node)


def _check_operator(operator: Any, name: str) -> None:
    if operator.namespace != "aten":
        raise_unmatched(f"it calls the custom operator {operator}")
    if name in _DATA_DEPENDENT_OPS or (
        name != "index" and any(tag in operator.tags for tag in _DATA_DEPENDENT_TAGS)
    ):
        raise_unmatched(f"it depends on the values of a tensor, through {name}")
    if torch.Tag.nondeterministic_seeded in operator.tags:
        raise_unmatched(f"it draws random numbers, through {name}")
    if not torch.is_grad_enabled():
        raise_unmatched("it disables gradients, or calls a custom autograd function")
