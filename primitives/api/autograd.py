"""Records a norm in PyTorch's autograd. It is imported once a tensor requires a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from primkey.primitives.arrays import openmp, torch_internals, torch_queries
from primkey.primitives.arrays.torch_internals import bind_apply, is_transform_active, skip_frames
from primkey.primitives.dispatch.native_entry import LazyEntry
from primkey.primitives.keys import Binary, BinaryAlg, Cast, Eltwise, EltwiseAlg, NormDesc, PostOps
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.arg_table import Stage, ValueKind, get_arg_spec
from primkey.primitives.trace.tracer import ObjectRef, Tracer
from primkey.serial import replace, serialize

from . import compile_hooks
from .backward_pass import BackwardArguments, ForwardSignature, trace_saved_backward
from .traced_arrays import TracedArrays, TracedCall


class _RecordedSignature(ForwardSignature):
    """`input_names` names the tensor arguments of `_NormFunction.apply`."""

    def __init__(self, forward: ForwardSignature, input_names: Sequence[str]) -> None:
        super().__init__(forward.desc, forward.saved_names, forward.scalar_names)
        self.input_names = tuple(input_names)
        # Compiled autograd reads only constants.
        self.desc_bytes = serialize(forward.desc)
        self.has_given_stats = forward.desc.stats is not None


def is_transformed(dy: Tensor, dsum: Tensor | None) -> bool:
    """Return whether a gradient is batched or has a tangent, which a kernel would drop."""
    return any(
        type(grad) is Tensor
        and not torch_internals.is_zero_tensor(grad)
        and (
            not torch_internals.has_data_pointer(grad)
            or forward_ad.unpack_dual(grad).tangent is not None  # type: ignore[no-untyped-call]
        )
        for grad in (dy, dsum)
    )


def reject_statistics_gradient(arg_name: str, tensor: Tensor) -> None:
    """Raise if the statistic `arg_name` requires a gradient."""
    if tensor.requires_grad:
        raise ValueError(f"{arg_name} requires a gradient, but statistics get none; detach it")


def reject_table_gradient(arg_name: str, tensor: Tensor) -> None:
    """Raise if the rotation table `arg_name` requires a gradient."""
    if tensor.requires_grad:
        raise ValueError(f"{arg_name} requires a gradient, but rope's tables get none; detach it")


def check_recordable(tracer: Tracer, call: TracedCall) -> None:
    """Raise if autograd cannot record `call`."""
    for arg_name, array in call.arrays.items():
        if get_arg_spec(arg_name).stage is Stage.STATISTICS and array.desc.dtype.is_float:
            tracer.query_python(reject_statistics_gradient, arg_name, array.reference)
        elif get_arg_spec(arg_name).value_kind is ValueKind.ROTATION:
            tracer.query_python(reject_table_gradient, arg_name, array.reference)
    if is_transform_active():
        raise RuntimeError("torch.func cannot transform primkey's norm functions")


def trace_recording(
    tracer: Tracer,
    forward: ForwardSignature,
    call: TracedCall,
    buffers: TracedArrays,
    saved_arrays: tuple[ObjectRef, ...],
    scalars: tuple[object, ...],
) -> None:
    """Record the step that attaches a `grad_fn` to the y and sum of a kernel that has run."""
    input_names = [name for name in call.arrays if get_arg_spec(name).grad_name]
    inputs = [call.arrays[name].reference for name in input_names]
    outputs: object = buffers["y"].reference
    if "sum" in buffers:
        outputs = outputs, buffers["sum"].reference
    apply = _apply
    if call.inspected.array_backend.omits_saved_skip and (skip := find_skip(forward.desc)):
        apply = _apply_skip_relu if skip.has_relu else _apply_skip
        saved = dict(zip(forward.saved_names, saved_arrays, strict=True))
        del saved[skip.arg_name]
        saved_arrays = *saved.values(), *[buffers["y"].reference] * skip.has_relu
        attrs = replace(forward.desc.attrs, post_ops=skip.other_post_ops)
        forward = ForwardSignature(
            replace(forward.desc, attrs=attrs), [*saved], forward.scalar_names
        )
        inputs.append(inputs.pop(input_names.index(skip.arg_name)))
        input_names.remove(skip.arg_name)
    context = _RecordedSignature(forward, input_names), call.dims, scalars
    # Autograd attaches its history to the same tensor objects that `forward` returns.
    tracer.call_python(apply, (context, saved_arrays, outputs), *inputs)


class Skip(NamedTuple):
    """A full-size operand that a norm adds last, or before a final ReLU.

    Its gradient is dy, masked by any ReLU. That is also the gradient of `other_post_ops`.
    """

    arg_name: str
    has_relu: bool
    other_post_ops: PostOps


def find_skip(desc: NormDesc) -> Skip | None:
    """Return `skip`, if `desc` computes post_ops(norm(x)) + skip or relu(norm(x) + skip)."""
    post_ops = desc.attrs.post_ops.ops
    match [(index, op) for index, op in enumerate(post_ops) if not isinstance(op, Cast)]:
        case [*_, (index, Binary(alg=BinaryAlg.add, operand_ops=(), src1=addend))]:
            has_relu, is_supported = False, addend.dtype is desc.dst.dtype
        case [(index, Binary(alg=BinaryAlg.add, operand_ops=(), src1=addend)), (_, activation)]:
            has_relu = activation == Eltwise(EltwiseAlg.relu)
            is_supported = has_relu and desc.residual is None
        case _:
            return None
    if not is_supported or addend.dims != desc.src.dims or addend.is_host_scalar:
        return None
    other_post_ops = () if has_relu else post_ops[:index] + post_ops[index + 1 :]
    return Skip(arg_table.POST_OP_ARG_NAMES[index].operand, has_relu, PostOps(other_post_ops))


def _list_frozen(desc: NormDesc, required: Sequence[str]) -> frozenset[str]:
    return frozenset(arg_table.get_differentiable_descs(desc, required))


def _trace_backward(
    tracer: Tracer, forward: _RecordedSignature, arguments: list[ObjectRef]
) -> object:
    """Record the backward kernel, or return `NotImplemented` if it cannot serve the call."""
    needs_input_grad, *others = arguments
    backward_arguments = BackwardArguments(*others)
    grads = backward_arguments.dy, backward_arguments.dsum
    if torch_queries.query_grad_mode(tracer) or is_transformed(*map(tracer.get_example, grads)):  # type: ignore[arg-type]
        return NotImplemented
    if torch_queries.query_is_intercepted(tracer) and tracer.guard_object(
        tracer.query_python(is_transformed, *grads)
    ):
        return NotImplemented
    _, *is_required = cast(tuple[bool, ...], tracer.guard_object(needs_input_grad))
    required = [*compress(forward.input_names, is_required)]
    aliases = {}
    if (skip := find_skip(forward.desc)) and not skip.has_relu and skip.arg_name in required:
        required.remove(skip.arg_name)
        aliases[skip.arg_name] = backward_arguments.dy
    frozen = _list_frozen(forward.desc, required)
    gradients = trace_saved_backward(tracer, forward, backward_arguments, frozen) | aliases
    return None, *map(gradients.get, forward.input_names)


_backward_entry = LazyEntry(_trace_backward)


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward_run: Any, *_inputs: Tensor) -> Any:
        """Save tensors of a kernel that has already run. `_inputs` become edges of the graph."""
        ctx.call, saved_tensors, outputs = forward_run
        ctx.save_for_backward(*saved_tensors)
        if type(outputs) is tuple:  # y and the sum, of which the loss may use only one
            ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None = None) -> Any:
        return _compute_gradients(ctx, ctx.saved_tensors, dy, dsum)


class _SkipFunction(_NormFunction):
    """Records post_ops(norm(x)) + skip. `skip` is the last input, and is not saved."""

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None = None) -> Any:
        return *_compute_gradients(ctx, ctx.saved_tensors, dy, dsum), dy


class _SkipReluFunction(_NormFunction):
    """Records relu(norm(x) + skip). Like PyTorch's operators it saves y, and not `skip`.

    `skip` is the last input, and y the last saved tensor.
    """

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:  # type: ignore[override]
        saved_tensors, dskip = _mask_gradient(ctx, dy)
        return *_compute_gradients(ctx, saved_tensors, dskip, None), dskip


def _mask_gradient(ctx: Any, dy: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """Return the saved tensors other than y, and the gradient of the ReLU's input.

    Unless the graph is retained, y is freed before dx is allocated, as it is by PyTorch's nodes.
    """
    saved_tensors = ctx.saved_tensors
    if is_dynamo_compiling():
        return saved_tensors[:-1], _threshold_backward(dy, saved_tensors[-1], 0)
    torch_internals.release_saved_tensors(ctx)
    return saved_tensors[:-1], openmp.call_fork_safe(_threshold_backward, dy, saved_tensors[-1], 0)


def _compute_gradients(
    ctx: Any, saved_tensors: tuple[Tensor, ...], dy: Tensor | None, dsum: Tensor | None
) -> Any:
    forward, dims, scalars = ctx.call
    if type(dy) is not Tensor or dsum is not None:
        dy, dsum = _to_plain_gradients(saved_tensors[0], dy, dsum)  # x is saved first
    if not is_dynamo_compiling():
        grads = _backward_entry.call(
            forward, ctx.needs_input_grad, saved_tensors, dims, scalars, dy, dsum, None
        )
        if grads is not None:
            return grads
    assert dy is not None
    return _compute_without_launch(
        forward, ctx.needs_input_grad, (*saved_tensors, *scalars), dy, dsum
    )


def _compute_without_launch(
    forward: _RecordedSignature,
    needs_input_grad: Sequence[bool],
    saved_values: Sequence[Tensor | float],
    dy: Tensor,
    dsum: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Return the gradients through operators that compiled autograd or a transform can follow."""
    names = [*forward.saved_names, *forward.scalar_names]
    saved = {name: saved_values[index] for index, name in enumerate(names) if name != "momentum"}
    input_names = forward.input_names
    required_names = [name for index, name in enumerate(input_names, 1) if needs_input_grad[index]]
    if is_dynamo_compiling():
        compile_hooks.load_hooks()
        inputs = {**saved, "dy": dy} if dsum is None else {**saved, "dy": dy, "dsum": dsum}
        grads = compile_hooks.hooks.trace_backward(
            forward.desc_bytes, forward.has_given_stats, inputs, input_names, required_names
        )
    else:
        from .torch_ops import compute_gradients

        grads = compute_gradients(forward.desc, saved, required_names, dy, dsum)
    return None, *[grads[name] if name in required_names else None for name in input_names]


def _to_plain_gradients(
    x: Tensor, dy: Tensor | None, dsum: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if dy is None:
        dy = openmp.call_fork_safe(torch.zeros_like, x)
    if type(dy) is Tensor and (dsum is None or type(dsum) is Tensor):
        return dy, dsum
    # Cloning an `AsyncCollectiveTensor` waits for its collective, and gives a plain tensor.
    return dy.clone(), None if dsum is None else dsum.clone()


_threshold_backward = torch.ops.aten.threshold_backward.default
_apply, _apply_skip = bind_apply(_NormFunction), bind_apply(_SkipFunction)
_apply_skip_relu = bind_apply(_SkipReluFunction)
# `Tensor.backward` in a compiled function runs this with Dynamo's frame hook installed.
skip_frames(_NormFunction.backward)
skip_frames(_SkipFunction.backward)
skip_frames(_SkipReluFunction.backward)
