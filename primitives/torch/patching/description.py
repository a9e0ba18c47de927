"""Predicts for the report what a region will fuse, from its source and the state of its layers.

A region also holds statements that no kernel computes, and its first call may decline it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from primkey.primitives.torch import matching, sync
from primkey.primitives.torch.inlining import can_inline

from .regions import roles
from .regions.dataflow import ALIAS_ROLES, NormSpan, Value, has_several_users
from .regions.outlining import Region
from .regions.roles import Role

_CONDITIONAL = " (conditional)"
_RESHAPE_NAMES = ("view", "view_as", "reshape", "flatten", "unflatten")


class Fusion(NamedTuple):
    """The operations that a block fuses with `norm`, or else the `unfused_reason`."""

    norm: nn.Module
    fused_ops: tuple[str, ...]
    unfused_reason: str = ""


def describe_region(
    region: Region, members: Mapping[str, Any], functions: Mapping[str, Any]
) -> Iterator[Fusion]:
    """Yield the fusion of each norm. `functions` has the globals of the region's code."""
    values = [value for span in region.spans for value in span.producers]
    convolutions = [value.name for value in values if value.role is Role.BIASED_CONVOLUTION]
    called = [members.get(name) for name in {*region.member_names, *convolutions}]
    for span in region.spans:
        names = [*_name_producers(span, region), *_name_consumers(span, region, members, functions)]
        repeated_names = {name + _CONDITIONAL for name in names}
        names = [name for name in dict.fromkeys(names) if name not in repeated_names]
        fusion = describe_fusion(members[span.norm.name], names, called)
        if fusion.fused_ops and _changes_argument(region, members):
            fusion = _prevent_fusion(fusion, "an in-place change of an input")
        yield fusion


def describe_fusion(norm: nn.Module, names: Sequence[str], called: Sequence[Any]) -> Fusion:
    """Return the fusion of `names` by a region that calls `called`, in their present state."""
    modules = [each for each in called if isinstance(each, nn.Module)]
    parameters = [parameter for module in modules for parameter in module.parameters()]
    if _is_synchronized(norm) or not any(parameter.is_cuda for parameter in parameters):
        names = [name for name in names if ".bias" not in name]  # the convolution adds its own
    fusion = Fusion(norm, tuple(names))
    layers = [layer for module in modules for layer in module.modules()]
    batch_norms = [layer for layer in layers if isinstance(layer, nn.SyncBatchNorm)]
    if not all(map(can_inline, layers)):
        return _prevent_fusion(fusion, "a hook or a wrapper")
    if any(map(_is_active_dropout, modules)):
        return _prevent_fusion(fusion, "an active dropout")
    if len(batch_norms) > 1 and any(map(_is_synchronized, batch_norms)):
        return _prevent_fusion(fusion, "a second SyncBatchNorm")
    return fusion


def _prevent_fusion(fusion: Fusion, cause: str) -> Fusion:
    description = ", ".join(fusion.fused_ops)
    return Fusion(fusion.norm, (), description and f"{cause} prevents fusing {description}")


def _is_synchronized(layer: nn.Module) -> bool:
    return isinstance(layer, nn.SyncBatchNorm) and sync.is_synchronized(layer)


def _is_active_dropout(module: nn.Module) -> bool:
    probability = getattr(module, "p", getattr(module, "drop_prob", 0))
    return module.training and bool(probability) and roles.classify_member(module) is Role.DROPOUT


def _changes_argument(region: Region, members: Mapping[str, Any]) -> bool:
    """Return whether `region` always writes to a tensor that it has not computed."""
    for value in region.values:
        is_inplace_layer = getattr(members.get(value.name), "inplace", False) is True
        if value.is_in_place or (value.role is Role.ACTIVATION and is_inplace_layer):
            targets = value.inputs[:1]
            while targets and targets[0].role in ALIAS_ROLES:
                targets = targets[0].inputs[:1]
            is_argument = any(
                target not in region.values or target.role is Role.OPAQUE for target in targets
            )
            if is_argument and not value.is_conditional_for(region.spans[0].norm):
                return True
    return False


def _name_producers(span: NormSpan, region: Region) -> Iterator[str]:
    for value in reversed(span.producers):
        name = value.name
        if value.role is Role.CAST or _is_post_op(value, region):
            continue
        if value.role is Role.BIASED_CONVOLUTION:
            name += ".bias"
        elif name == "add" and span.norm.role is Role.NORM:
            name = "residual"
        yield name + _CONDITIONAL * value.is_conditional_for(span.norm)


def _is_post_op(value: Value, region: Region) -> bool:
    """Return whether a norm before `value` fuses it, although a norm after it could."""
    is_residual = has_several_users(value) and any(value in s.producers for s in region.spans)
    return not is_residual and any(value in span.consumers for span in region.spans)


def _name_consumers(
    span: NormSpan, region: Region, members: Mapping[str, Any], functions: Mapping[str, Any]
) -> Iterator[str]:
    """Yield the operations after the norm, up to the first one that no kernel computes."""
    fused_values, reshaped_values = {span.norm}, set[Value]()
    for value in region.values:
        sources = [each for each in value.inputs if each in fused_values]
        if not sources:
            continue
        if value.name in _RESHAPE_NAMES or not reshaped_values.isdisjoint(sources):
            reshaped_values.add(value)
        if value.role in ALIAS_ROLES | {Role.CAST}:
            fused_values.add(value)
        elif _is_post_op(value, region) and value in span.consumers:
            callee = members.get(value.name, functions.get(value.name))
            if _has_kernel(value, value.inputs[0] in sources, callee):
                fused_values.add(value)
                # A kernel rotates only if the reshape keeps the normalized axes.
                needs_shapes = value.role is Role.HELPER and value in reshaped_values
                is_conditional = needs_shapes or value.is_conditional_for(span.norm)
                yield value.name + _CONDITIONAL * is_conditional


def _has_kernel(value: Value, reads_first_input: bool, callee: Any) -> bool:
    """Return whether a post-op may compute `value`, which calls `callee` if that is known."""
    if value.role is Role.HELPER:  # RoPE and adaLN multiply; window partitioning does not
        return type(callee) is not FunctionType or roles.has_multiplication(callee)
    if value.role in roles.CONVOLUTION_ROLES or value.name == "addcmul":
        return False
    if isinstance(callee, nn.Module):
        return is_fusable_layer(callee)
    return reads_first_input or value.name in ("add", "mul")


def is_fusable_layer(layer: nn.Module) -> bool:
    """Return whether a kernel computes the activation or the scaling `layer` as post-ops."""
    is_scaling = next(layer.parameters(), None) is not None
    if is_scaling or type(layer).forward.__module__.startswith("torch."):
        return True
    try:
        return bool(matching.describe_layer(layer, _run_after_norm).fused)
    except matching.UnmatchedError:
        return False


def _run_after_norm(layer: Any, x: Tensor) -> Any:
    return layer(functional.rms_norm(x, x.shape[-1:]))
