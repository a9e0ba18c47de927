"""Lowers `primkey::_run` in Inductor to a direct kernel launch, on buffers that Inductor plans.

Importing this module registers the lowering and a graph pass. Every use of Inductor's internals is
here. If one is missing, the norm runs through the dispatcher, with the same results.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from operator import getitem
from typing import Any

import torch
from torch._inductor import ir, lowering, pattern_matcher
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from primkey.primitives.arrays.torch_internals import find_private
from primkey.primitives.lowering.arg_table import ShapeClass, ValueKind, get_arg_spec

from . import kernel_calls
from .kernel_calls import KernelCall

type IRNode = Any  # a tensor or buffer in Inductor's IR

aten = torch.ops.aten
_RUN = torch.ops.primkey._run.default
_VIEW_OPS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
# Inductor stores the outputs of these in memory, and fuses no pointwise operation into them.
_MATERIALIZED_OPS = (aten.mm.default, aten.addmm.default, aten.bmm.default, getitem)
_ExternKernel: Any = ir.ExternKernel
_lowering: Any = lowering


class _KernelLaunch(_ExternKernel):  # type: ignore[misc]
    """A call in the generated Python code that writes to preallocated buffers."""

    def __init__(self, call: KernelCall, buffers: dict[str, IRNode]) -> None:
        no_layout = ir.NoneLayout(device=buffers["x"].get_device())
        super().__init__(
            None, no_layout, self.unwrap_storage([buffers[arg_name] for arg_name in call.arg_names])
        )
        self.call_text = call.to_string()
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.mutation_outputs = [
            ir.MutationOutput(no_layout, buffers[name], self) for name in call.outputs
        ]

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        root_wrapper = wrapper
        while hasattr(root_wrapper, "parent_wrapper"):  # a subgraph has no imports of its own
            root_wrapper = root_wrapper.parent_wrapper
        # An import statement before each launch is slower, and has the same effect.
        write_import = getattr(root_wrapper, "add_import_once", wrapper.writeline)
        write_import(f"import {kernel_calls.__name__} as primkey_calls")
        buffers = ", ".join(buffer.codegen_reference() for buffer in self.inputs)
        wrapper.writeline(f"primkey_calls.entry.call({self.call_text!r}, {buffers})")


def _lower_run_operator(tensors: list[IRNode], call_text: str) -> IRNode:
    # An error of these kinds means that an internal has changed.
    with suppress(AttributeError, NotImplementedError, TypeError):
        return _lower_to_launch(tensors, kernel_calls.parse_call(call_text), V.graph.current_node)
    return _lowering.fallback_handler(_RUN, add_to_fallback_set=False)(tensors, call_text)


def _lower_to_launch(tensors: list[IRNode], call: KernelCall, node: Node) -> list[IRNode]:
    """Realize the inputs of `node`, allocate its outputs, and add the launch to the graph."""
    args = dict(zip(call.inputs, tensors, strict=True))
    input_nodes = _get_input_nodes(node, call)
    x = args["x"]
    if call.spec.kind in ("layer", "rms") and input_nodes["x"].meta["val"].is_contiguous():
        x = _ExternKernel.require_contiguous(x)
    buffers = {"x": _get_realized_tensor(x)}
    for arg_name, tensor in args.items():
        arg_spec = get_arg_spec(arg_name)
        if arg_name in call.outputs and not _can_update_in_place(
            input_nodes[arg_name], node, call.outputs.index(arg_name)
        ):
            tensor = args[arg_name] = _lowering.clone(tensor)
        elif (arg_spec.shape_class is ShapeClass.FULL and arg_name != "x") or (
            arg_spec.value_kind is ValueKind.OPERAND and tensor.get_size() == x.get_size()
        ):
            # Inductor can often write it in this order at no cost, where the launch would copy it.
            tensor = _ExternKernel.require_stride_order(
                _get_realized_tensor(tensor, freeze=False), _get_stride_order(buffers["x"])
            )
        buffers.setdefault(arg_name, _get_realized_tensor(tensor))
    input_dtypes = {arg_name: tensor.get_dtype() for arg_name, tensor in buffers.items()}
    for arg_name in call.outputs:
        if arg_name not in call.inputs:
            dtype = call.get_output_dtype(arg_name, input_dtypes)
            if destination := _find_destination(node, call, arg_name):
                args[arg_name] = V.graph.env[destination]
                buffers[arg_name] = _get_realized_tensor(args[arg_name])
                call = call._replace(destinations=[*call.destinations, arg_name])
                continue
            if (source_name := call.get_shape_source(arg_name)) is None:
                size = call.get_reduced_shape(arg_name, x.get_size())
                output = _lowering.empty_strided(size, None, dtype=dtype, device=x.get_device())
            else:
                output = _allocate_like(buffers[source_name], dtype)
            buffers[arg_name] = args[arg_name] = output
    if not _can_emit_python():
        # Not `_run`: the C++ wrapper crashes on a returned list of one tensor.
        inputs = [buffers[arg_name] for arg_name in call.read_only_inputs]
        outputs = [buffers[arg_name] for arg_name in call.outputs]
        ir.FallbackKernel.create(torch.ops.primkey._fill.default, inputs, outputs, call.to_string())
    else:
        _KernelLaunch(call, buffers)
    return [args[arg_name] for arg_name in call.outputs]


def _can_emit_python() -> bool:
    """Return whether the graph's wrapper is Python source to which a launch can be appended."""
    return (
        not V.graph.cpp_wrapper
        and not getattr(V.graph, "fx_wrapper", False)
        and find_private("torch._inductor.codegen.wrapper:PythonWrapperCodegen.writeline")
        is not None
    )


def _get_realized_tensor(tensor: IRNode, freeze: bool = True) -> IRNode:
    """Return `tensor` stored in a buffer. `freeze` fixes the strides of that buffer."""
    realized = _ExternKernel.realize_input(tensor)
    if freeze and ir.is_storage_and_layout(realized):
        ir.as_storage_and_layout(realized, freeze=True)
    return realized


def _get_stride_order(realized: IRNode) -> Sequence[int]:
    return ir.get_stride_order(realized.get_stride(), V.graph.sizevars.shape_env)


def _allocate_like(realized: IRNode, dtype: torch.dtype) -> IRNode:
    size = realized.get_size()
    strides = ir.FlexibleLayout.stride_ordered(size, _get_stride_order(realized))
    return _lowering.empty_strided(size, strides, dtype=dtype, device=realized.get_device())


def _get_input_nodes(node: Any, call: KernelCall) -> dict[str, Any]:
    return dict(zip(call.inputs, node.args[0], strict=True))


def _can_update_in_place(
    input_node: Node, node: Node, output_index: int, has_other_readers: bool = False
) -> bool:
    """Return whether the only other use of `input_node` is to copy the output of `node` to it.

    That output must have no other use, unless `has_other_readers`.
    """
    other_users = [user for user in input_node.users if user is not node]
    if input_node.op != "placeholder" or [user.target for user in other_users] != [
        aten.copy_.default
    ]:
        return False
    destination, copied_value = other_users[0].args[:2]
    return (
        destination is input_node
        and isinstance(copied_value, Node)
        and (copied_value.target, copied_value.args) == (getitem, (node, output_index))
        and (has_other_readers or len(copied_value.users) == 1)
    )


def _skip_layout_copy(match: Any, *_: object, **__: object) -> None:
    """Copy an output of a kernel straight to a graph input, if their strides differ.

    Functionalization first copies it to a temporary with the input's strides.
    """
    node = match.output_node()
    destination, source = node.args[:2]
    if (
        getattr(source, "target", None) is getitem
        and source.args[0].target is _RUN
        and source.meta["val"].dtype is node.meta["val"].dtype
        and [(user.target, user.args[:2]) for user in node.users]
        == [(aten.copy_.default, (destination, node))]
    ):
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)


def _find_destination(node: Node, call: KernelCall, output_name: str) -> Node | None:
    """Return the graph input to which the output is copied, if the kernel may write it directly.

    It may if nothing else reads that input, except the kernel itself as the output's alias.
    """
    spec = get_arg_spec(output_name)
    if call.is_backward or spec.keyword is None:
        return None
    output_index = call.outputs.index(output_name)
    copies = [
        user
        for item in node.users
        if (item.target, item.args) == (getitem, (node, output_index))
        and all(user.op != "output" for user in item.users)
        for user in item.users
        if user.target is aten.copy_.default and user.args[1] is item
    ]
    if len(copies) != 1 or not isinstance(destination := copies[0].args[0], Node):
        return None
    reader_names = {
        name for name, reader in _get_input_nodes(node, call).items() if reader is destination
    }
    is_safe = reader_names <= {spec.may_alias} and _can_update_in_place(
        destination, node, output_index, has_other_readers=True
    )
    return destination if is_safe else None


def _fuse_residual_add(match: Any, *_: object, **__: object) -> None:
    """Fuse the addition before a layer or RMS norm into its kernel, as the residual."""
    node = match.output_node()
    input_nodes, call_text = node.args
    call = kernel_calls.parse_call(call_text)
    add_node, *other_inputs = input_nodes
    other_users = [user for user in add_node.users if user is not node]
    if not (
        call.spec.kind in ("layer", "rms")
        and {"residual", "dy"}.isdisjoint(call.inputs)
        and not (call.spec.pre_ops or call.spec.quantization)
        and add_node.target is aten.add.Tensor
        and not add_node.kwargs
        and add_node not in other_inputs
        and all(user > node for user in other_users)
        and all(_is_materialized_like(addend, add_node) for addend in add_node.args)
    ):
        return
    needs_sum = bool(other_users) or call.spec.full_output
    call = call._replace(
        inputs=[*call.inputs, "residual"], outputs=call.outputs + ["sum"] * needs_sum
    )
    x_node, residual_node = add_node.args
    node.args = [x_node, *other_inputs, residual_node], call.to_string()
    if needs_sum:
        node.meta["val"] = [*node.meta["val"], add_node.meta["val"]]
        with node.graph.inserting_after(node):
            sum_node = node.graph.call_function(getitem, (node, len(call.outputs) - 1))
        add_node.replace_all_uses_with(sum_node, propagate_meta=True)
    node.graph.erase_node(add_node)


def _is_materialized_like(addend: Any, add_node: Node) -> bool:
    """Return whether `addend` is stored anyway, contiguous and with the metadata of `add_node`.

    Otherwise Inductor fuses the addition into the kernel that computes `addend`.
    """
    if not isinstance(addend, Node) or not isinstance(
        value := addend.meta.get("val"), torch.Tensor
    ):
        return False
    expected = add_node.meta["val"]
    if not (
        (value.dtype, value.device, value.dim())
        == (expected.dtype, expected.device, expected.dim())
        and statically_known_true(sym_eq(value.shape, expected.shape))
        and value.is_contiguous()
    ):
        return False
    while addend.target in _VIEW_OPS:
        addend = addend.args[0]
    is_normalized = any(user.target is _RUN for user in addend.users)
    return addend.op == "placeholder" or addend.target in _MATERIALIZED_OPS or is_normalized


_lowering.register_lowering(_RUN, type_promotion_kind=None)(_lower_run_operator)
pattern_matcher.register_graph_pattern(
    pattern_matcher.CallFunctionVarArgs(_RUN),
    pass_dict=pass_patterns[0],
)(_fuse_residual_add)
pattern_matcher.register_graph_pattern(
    pattern_matcher.CallFunctionVarArgs(aten.copy.default),
    pass_dict=pass_patterns[0],
)(_skip_layout_copy)
