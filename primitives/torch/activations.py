"""Maps PyTorch's activation modules and functions to post-op tokens."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from primkey.primitives import ops
from primkey.primitives.keys import EltwiseAlg

from .post_ops import format_post_op

type Activation = Callable[[torch.Tensor], torch.Tensor]

# Tokens are formatted at import, because a layer looks one up in each call.
_RELU, _SILU, _GELU, _GELU_TANH = map(
    format_post_op, (ops.relu(), ops.silu(), ops.gelu(), ops.gelu_tanh())
)
_TOKENS_BY_CLASS: dict[type[nn.Module], str | None] = {
    nn.ReLU: _RELU,
    nn.SiLU: _SILU,
    nn.GELU: _GELU,
    nn.Hardswish: format_post_op(ops.hardswish()),
    nn.Mish: format_post_op(ops.mish()),
    nn.Sigmoid: format_post_op(ops.logistic()),
    nn.Tanh: format_post_op(ops.tanh()),
}
# The algorithm of a module with parameters, and the attributes that hold its alpha and beta.
_PARAMETERS_BY_CLASS: dict[type[nn.Module], tuple[str, tuple[str, ...]]] = {
    nn.ReLU6: (EltwiseAlg.clip_v2.value, ("min_val", "max_val")),
    nn.LeakyReLU: (EltwiseAlg.relu.value, ("negative_slope",)),
    nn.ELU: (EltwiseAlg.elu.value, ("alpha",)),
}
_ORIGINAL_FORWARDS = {cls: cls.forward for cls in (*_TOKENS_BY_CLASS, *_PARAMETERS_BY_CLASS)}
_TOKENS_BY_FUNCTION = (
    (functional.relu, _RELU),
    (torch.relu, _RELU),
    (functional.silu, _SILU),
    (functional.gelu, _GELU),
)
_FACTORIES_BY_NAME: dict[str, Callable[[], nn.Module]] = {
    "leaky_relu" if cls is nn.LeakyReLU else cls.__name__.lower(): cls
    for cls in (*_TOKENS_BY_CLASS, *_PARAMETERS_BY_CLASS)
} | {"gelu_tanh": partial(nn.GELU, "tanh")}


def find_post_op_token(activation: object) -> str | None:
    """Return the token of an activation module or function, or None if no kernel computes it."""
    cls: Any = type(activation)
    if cls in _ORIGINAL_FORWARDS and cls.forward is not _ORIGINAL_FORWARDS[cls]:
        return None
    if cls in _TOKENS_BY_CLASS:
        is_tanh_form = cls is nn.GELU and getattr(activation, "approximate", None) == "tanh"
        return _GELU_TANH if is_tanh_form else _TOKENS_BY_CLASS[cls]
    if cls in _PARAMETERS_BY_CLASS:
        token, attribute_names = _PARAMETERS_BY_CLASS[cls]
        for name in attribute_names:
            token = f"{token}:{_specialize_float(getattr(activation, name))}"
        return token
    if not isinstance(activation, nn.Module):
        for function, function_token in _TOKENS_BY_FUNCTION:
            if activation is function:
                return function_token
    return None


def _specialize_float(value: float) -> float:
    """Return `value` as a constant. Under `dynamic=True`, Dynamo makes float attributes symbols."""
    if not torch.compiler.is_dynamo_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def to_activation_module(activation: str | nn.Module | None) -> nn.Module | None:
    """Return the module for a layer's `activation` argument."""
    if isinstance(activation, str) and activation in _FACTORIES_BY_NAME:
        return _FACTORIES_BY_NAME[activation]()
    if activation is None or (isinstance(activation, nn.Module) and find_post_op_token(activation)):
        return activation
    raise ValueError(
        f"activation must be one of {', '.join(sorted(_FACTORIES_BY_NAME))}, or the torch.nn "
        f"module of one; got {activation!r}"
    )
