"""The gradient of relu(norm(x) + skip) in a compiled graph, from y instead of `skip`.

The original ReLU saves y anyway, whereas `skip` may be a tensor that Inductor would not save.
Inductor fuses the masking of dy into the kernel that adds up its terms.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from primkey.primitives import ops
from primkey.primitives.lowering.arg_table import map_saved_args
from primkey.primitives.torch import routing
from primkey.primitives.torch.call_spec import CallSpec
from primkey.primitives.torch.library.operators import call_backward_pass
from primkey.primitives.torch.matching.graph.nodes import is_same_shape
from primkey.primitives.torch.post_ops import format_post_op

_SKIP_RELU_TOKENS = ["add", format_post_op(ops.relu())]


def find_trainable_skip(spec: CallSpec, tensors: Mapping[str, Tensor]) -> str | None:
    """Return the argument name of `skip`, if the call has this form and needs a gradient."""
    tokens = [token for token in spec.post_ops.split() if not token.startswith("cast")]
    if tokens != _SKIP_RELU_TOKENS or "residual" in tensors or not torch.is_grad_enabled():
        return None
    x, skip_name = tensors["x"], spec.operand_names[0]
    if x.dtype is torch.float64:  # its backward kernel also reads the low part of the mean
        return None
    is_full_size = is_same_shape(tensors[skip_name].shape, x.shape)
    return skip_name if is_full_size and x.requires_grad else None


class SkipReluFunction(torch.autograd.Function):
    """Runs the fused forward kernel, and the backward kernel of the norm without post-ops."""

    @staticmethod
    def forward(
        ctx: Any,
        spec: CallSpec,
        arg_names: Sequence[str],
        momentum: float | None,
        skip_name: str,
        *tensors: Tensor,
    ) -> Tensor:
        args = dict(zip(arg_names, tensors, strict=True))
        spec = spec._replace(full_output=True)
        result = routing.trace_call(spec, args, momentum)
        assert isinstance(result, routing.TracedNormResult)
        del args[skip_name]
        args["variance_out"] = result.variance
        if result.mean is not None:
            args["mean_out"] = result.mean
        saved_names = map_saved_args(args)
        ctx.call = spec._replace(post_ops=""), arg_names, skip_name, [*saved_names]
        ctx.save_for_backward(result.y, *[args[name] for name in saved_names.values()])
        return result.y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        spec, arg_names, skip_name, saved_names = ctx.call
        y, *saved_tensors = ctx.saved_tensors
        dskip = torch.ops.aten.threshold_backward(dy, y, 0)
        inputs = dict(zip(saved_names, saved_tensors, strict=True)) | {"dy": dskip}
        required_names = [*compress(arg_names, ctx.needs_input_grad[-len(arg_names) :])]
        grads = call_backward_pass(spec, False, inputs, False, required_names)
        return None, None, None, None, *map((grads | {skip_name: dskip}).get, arg_names)
