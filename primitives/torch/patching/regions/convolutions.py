"""Runs a convolution subclass without its bias, if its `forward` ends in that of torch.nn."""

from __future__ import annotations

import ast
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from primkey.primitives import ops
from primkey.primitives.api.functional import batch_norm
from primkey.primitives.arrays.torch_internals import has_function_mode, is_intercepted
from primkey.primitives.torch.call_spec import is_plain_tensor, is_supported_tensor
from primkey.primitives.torch.inlining import can_inline
from primkey.primitives.torch.matching.graph.nodes import HALF_DTYPES

from . import source
from .liveness import list_assigned_names

# The name of the function that each `forward` calls, through the method `_conv_forward`.
FUNCTION_NAMES = {nn.Conv1d.forward: "conv1d", nn.Conv2d.forward: "conv2d"}
FUNCTION_NAMES |= {nn.Conv3d.forward: "conv3d"}
_BASE_METHODS = [getattr(cls, "_conv_forward", None) for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d)]
# These could change the result, or the bias, after the convolution.
_UNSUPPORTED_NODES = (ast.Try, ast.TryStar, ast.With, ast.FunctionDef, ast.Yield, ast.YieldFrom)


@cache
def _build_unbiased_forward(forward: FunctionType) -> FunctionType | None:
    """Return `forward` without the bias, or None unless it returns only `super().forward(x)`."""
    code = forward.__code__
    if not code.co_argcount or (function_source := source.find_source(forward)) is None:
        return None
    tree, module_name = function_source.tree, code.co_varnames[0]
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    if (
        not isinstance(tree.body[-1], ast.Return)
        or any(isinstance(node, _UNSUPPORTED_NODES) for node in nodes)
        or not list_assigned_names(*tree.body).isdisjoint((module_name, "super"))
        or "bias" in code.co_names
    ):
        return None
    for node in nodes:
        match node:
            case ast.Return(
                ast.Call(ast.Attribute(ast.Call(ast.Name("super"), []), "forward"), [x], [])
            ):
                text = f"{module_name}._conv_forward({ast.unparse(x)}, {module_name}.weight, None)"
                node.value = ast.parse(text, mode="eval").body
                for part in ast.walk(node.value):
                    ast.copy_location(part, node)
            case ast.Return():
                return None
    rewritten = source.compile_definition(tree, code.co_freevars, function_source.class_name, code)
    rewritten = rewritten.replace(co_qualname=code.co_qualname)
    return source.copy_function(forward, rewritten, source.get_cells(forward))


def find_unbiased_forward(module: Any) -> FunctionType | None:
    """Return the function that computes `module(...)` except for the addition of its bias."""
    forward = type(module).forward
    if type(forward) is not FunctionType or "__class__" not in forward.__code__.co_freevars:
        return None
    owner = source.get_cells(forward)["__class__"].cell_contents
    if not isinstance(module, owner):
        return None
    name = FUNCTION_NAMES.get(getattr(super(owner, type(module)), "forward", None))  # type: ignore[arg-type]
    if (
        name is None
        or getattr(nn.functional, name) is not getattr(torch, name)
        or getattr(getattr(module, "_conv_forward", None), "__func__", module) not in _BASE_METHODS
        or module.bias is None
        or module.groups != 1
    ):
        return None
    return _build_unbiased_forward(forward)


def _adds_bias_separately(bias: Tensor) -> bool:
    """Return whether PyTorch adds `bias` in its own kernel, to the rounded convolution."""
    return bias.is_cuda and bool(torch.backends.cudnn.enabled)


def call_without_bias(module: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor | None]:
    """Return y and a bias, for which `add_bias(y, bias)` is `module(*args, **kwargs)`.

    The bias is None with gradients enabled, where the norm's kernel would save a copy of y.
    """
    if (
        torch.is_grad_enabled()
        or not issubclass(type(module), nn.Module)
        or not can_inline(module)
        or (forward := find_unbiased_forward(module)) is None
        or not _adds_bias_separately(bias := module.bias)
        or not all(map(is_plain_tensor, (bias, weight := module.weight, *args[:1])))
        or (bias.dtype, bias.shape) != (weight.dtype, weight.shape[:1])
        or is_intercepted()
        or has_function_mode()
    ):
        return module(*args, **kwargs), None
    y = forward(module, *args, **kwargs)
    return y, bias.to(y.dtype).view(-1, *[1] * (weight.dim() - 2))


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias


def add_bias_and_skip(y: Any, bias: Tensor | None, skip: Any, is_skip_first: bool) -> Any:
    """Return the sum of `add_bias(y, bias)` and `skip`, in one kernel if they have one layout."""
    if (
        bias is None
        or not (is_plain_tensor(skip) and is_supported_tensor(y) and y.numel())
        or (y.dim(), y.dtype, y.device) != (bias.dim() + 1, skip.dtype, skip.device)
        or (y.shape, y.stride()) != (skip.shape, skip.stride())
    ):
        return skip + add_bias(y, bias) if is_skip_first else add_bias(y, bias) + skip
    # With these statistics and eps = 1, batch norm only adds its bias.
    zeros = y.new_zeros(len(bias), dtype=torch.promote_types(y.dtype, torch.float32))
    post_ops = [ops.cast(y.dtype)] * (y.dtype in HALF_DTYPES) + [ops.add(skip)]
    return batch_norm(y, None, bias.flatten(), stats=(zeros, zeros), eps=1.0, post_ops=post_ops)
