"""`patch` and `unpatch`: replace and restore the `forward` of norm layers and of their parents."""

from __future__ import annotations

from torch import nn

from primkey.primitives.torch import installation
from primkey.primitives.torch.matching import UnmatchedError, is_named_like_norm, is_norm_candidate
from primkey.primitives.torch.modules import Norm

from . import blocks, layers
from .report import PatchReport
from .selection import Patterns, select_modules


def patch(
    model: nn.Module,
    *,
    fuse: bool = True,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
) -> PatchReport:
    """Run the model's norm layers on primkey's kernels, and report what changed.

    The layers keep their classes, parameters, buffers and hooks. With `fuse`, the operations next
    to a norm are fused into its kernel if that preserves the result. `include` and `exclude` are
    glob patterns on module names, and a pattern also selects everything inside a module.
    """
    _require_module("patch", model)
    included_ids = None if include is None else select_modules(model, "include", include)
    excluded_ids = set() if exclude is None else select_modules(model, "exclude", exclude)
    report = PatchReport()
    names_by_id = {}
    for name, module in model.named_modules():
        is_included = included_ids is None or id(module) in included_ids
        if is_excluded := id(module) in excluded_ids:
            installation.restore_methods(module)
        is_reported, was_patched = is_named_like_norm(module), layers.is_patched(module)
        try:
            if isinstance(module, Norm):
                fused_ops: tuple[str, ...] = ()
            elif is_excluded:
                raise UnmatchedError("it matches exclude")
            elif not (is_included or was_patched):
                raise UnmatchedError("it does not match include")
            elif is_reported or was_patched or _may_be_norm(module):
                fused_ops = layers.patch_layer(module)
            else:
                continue
        except UnmatchedError as reason:
            if was_patched:  # it has changed since, as by a conversion to bfloat16
                installation.restore_methods(module)
            if is_reported:
                report.left[name] = str(reason)
            continue
        report.replaced[name] = type(module).__name__
        names_by_id[id(module)] = name
        if fused_ops:
            report.fused[name] = ", ".join(fused_ops)

    unfused_reasons: dict[str, str] = {}
    neighbour_ops: dict[str, str] = {}
    for block in model.modules():
        if id(block) in excluded_ids or layers.is_patched(block):
            continue
        if not fuse:
            installation.restore_methods(block)
            continue
        for norm, fused_ops, unfused_reason in blocks.fuse_block(block):
            name = names_by_id[id(norm)]
            if unfused_reason:
                unfused_reasons.setdefault(name, unfused_reason)
            elif fused_ops and name not in neighbour_ops:
                neighbour_ops[name] = ", ".join(fused_ops)
    for name, description in neighbour_ops.items():
        report.fused[name] = ", ".join(filter(None, (report.fused.get(name), description)))
    default_reason = "no operation next to it can be fused" if fuse else "fuse=False"
    report.unfused = {
        name: unfused_reasons.get(name, default_reason)
        for name in report.replaced
        if name not in report.fused
    }
    return report


def unpatch(model: nn.Module) -> None:
    """Make `model` run its original code again, in every module that `patch` has changed."""
    _require_module("unpatch", model)
    for module in model.modules():
        installation.restore_methods(module)


def _may_be_norm(module: nn.Module) -> bool:
    return installation.is_replaceable(module) and is_norm_candidate(module)


def _require_module(function_name: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function_name} takes a torch.nn.Module, got {type(model).__name__}; "
            f"for a pipeline, {function_name} its parts, such as pipeline.unet"
        )
