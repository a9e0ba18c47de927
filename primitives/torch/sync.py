"""Batch norm over the batches of all ranks of a process group.

Pickled models name `SyncBatchNorm` at this module path.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch import distributed as dist

from primkey.primitives import ops
from primkey.primitives.api.functional import batch_norm
from primkey.primitives.api.results import BackwardPass, split_result
from primkey.primitives.arrays.torch_internals import (
    BatchNormBase,
    is_transform_active,
    reject_interception,
)
from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES

from . import installation
from .activations import Activation, find_post_op_token
from .call_spec import CallSpec
from .fork_safety import call_torch_ops
from .layer_kinds import SYNC_BATCH_NORM
from .layer_program import LayerKey
from .memory_format import to_standard_format
from .modules import Norm
from .post_ops import parse_post_ops
from .replacement import PROMOTED_CLASSES
from .running_stats import update_running_stats

_TORCH_FORWARD = nn.SyncBatchNorm.forward


class SyncBatchNorm(Norm, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm`, on the CPU too, with an optional fused `activation`.

    Ranks may hold batches of different sizes, or empty ones. Each must run both passes.
    """

    _key = LayerKey(SYNC_BATCH_NORM, keeps_channels_last=True)

    def forward(self, input: Tensor) -> Tensor:
        if is_synchronized(self):
            return run_synchronized(self, input, self.activation)
        return super().forward(input)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: dist.ProcessGroup | None = None
    ) -> nn.Module:
        """Make every batch norm layer in `module` a `SyncBatchNorm`, in place, and return it."""
        layers = {
            name: layer
            for name, layer in module.named_modules()
            if isinstance(layer, BatchNormBase)
        }
        for name, layer in layers.items():
            known_forwards = [c.forward for c in (BatchNormBase, nn.SyncBatchNorm, Norm, cls)]
            if type(layer).forward not in known_forwards or installation.is_wrapped(layer):
                raise TypeError(
                    f"{name or 'the module'} ({type(layer).__name__}) has a forward of its own, "
                    "which converting would lose"
                )
            if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
                raise TypeError(f"{name or 'the module'} is lazy: run the model once first")
        for layer in layers.values():
            installation.restore_methods(layer)
            if not isinstance(layer, Norm):
                layer.activation = None  # type: ignore[assignment]
            layer.__class__ = cls
            layer.process_group = process_group  # type: ignore[assignment]
        return module


def is_synchronized(layer: nn.SyncBatchNorm) -> bool:
    """Return whether a call of `layer` takes its statistics from several ranks."""
    is_distributed = layer.training and dist.is_available() and dist.is_initialized()
    return is_distributed and dist.get_world_size(layer.process_group) > 1


def run_synchronized(layer: nn.SyncBatchNorm, x: Tensor, activation: Activation | None) -> Tensor:
    """Return activation(layer(x)) for a layer that `is_synchronized`."""
    run_ranks = _run_ranks
    if torch.compiler.is_dynamo_compiling():
        run_ranks = torch.compiler.disable(run_ranks)  # type: ignore[no-untyped-call]
    return run_ranks(layer, x, activation)


def has_primkey_collectives(layer: nn.SyncBatchNorm) -> bool:
    """Return whether a synchronized call of `layer` runs `run_synchronized`, and nothing else."""
    forward = type(layer).forward
    is_patched = forward is _TORCH_FORWARD and installation.is_installed(layer)
    return is_patched or forward is SyncBatchNorm.forward


def run_locally(layer: Any, input: Tensor) -> Tensor:
    """Return what `layer` would with one rank, through PyTorch's operators."""
    y: Tensor = BatchNormBase.forward(layer, input)
    activation = layer.activation if isinstance(layer, SyncBatchNorm) else None
    return y if activation is None else activation(y)


def _run_ranks(layer: Any, x: Tensor, activation: Activation | None) -> Tensor:
    layer._check_input_dim(x)
    tensors = {"x": x, "weight": layer.weight, "bias": layer.bias}
    if layer.track_running_stats:
        tensors |= {"running_mean": layer.running_mean, "running_variance": layer.running_var}
        tensors["batches"] = layer.num_batches_tracked
    token = find_post_op_token(activation)
    spec = CallSpec("batch", 0, float(layer.eps), token or "", None, False)
    y = launch_synchronized(
        layer.process_group, spec, layer.momentum, [*tensors], *tensors.values()
    )
    return y if token or activation is None else activation(y)


def launch_synchronized(
    group: dist.ProcessGroup | None,
    spec: CallSpec,
    momentum: float | None,
    arg_names: Sequence[str],
    *tensors: Tensor | None,
) -> Tensor:
    """Run the batch norm `spec`, which has no pre-ops, with the statistics of all ranks."""
    # PyTorch's layer supports neither, so there is no fallback. Raise before the collective, or a
    # rank whose batch needs no kernel would wait for the ranks that raised.
    if is_transform_active():
        raise NotImplementedError(
            "torch.func cannot transform primkey's SyncBatchNorm in distributed training"
        )
    args = {name: each for name, each in zip(arg_names, tensors, strict=True) if each is not None}
    reject_interception([*args.values()])
    x = to_standard_format(args["x"])
    with torch.no_grad():
        stats = _gather_global_stats(x, group)
    operands = [args[name] for name in spec.operand_names]
    y: Tensor = _SyncBatchNormFunction.apply(
        _SyncCall(group, stats, spec), x, args.get("weight"), args.get("bias"), *operands
    )
    _track_global_stats(args, stats, momentum)
    return y


def _track_global_stats(
    args: Mapping[str, Tensor], stats: _GlobalStats, momentum: float | Tensor | None
) -> None:
    if (batch_counter := args.get("batches")) is not None:
        batch_counter.add_(1)
    if momentum is None:
        momentum = 0.0 if batch_counter is None else 1 / batch_counter.double()
    mean, variance = args.get("running_mean"), args.get("running_variance")
    # Reading the count synchronizes with the device, so only a rank with an empty batch does.
    if mean is not None and variance is not None and (args["x"].numel() or stats.value_count):
        update_running_stats(
            (mean, variance), stats.mean, stats.variance, stats.value_count, momentum
        )


def _allow_in_cpu_ddp() -> None:
    """DistributedDataParallel rejects every `nn.SyncBatchNorm` on the CPU. Exempt primkey's."""
    ddp = nn.parallel.DistributedDataParallel
    name = "_passing_sync_batchnorm_handle"
    if (original_check := getattr(ddp, name, None)) is None:
        return

    def check_other_layers(self: nn.Module, module: nn.Module) -> None:
        for layer in module.modules():
            runs_on_cpu = isinstance(layer, SyncBatchNorm) or installation.is_installed(layer)
            if isinstance(layer, nn.SyncBatchNorm) and not runs_on_cpu:
                original_check(self, layer)

    setattr(ddp, name, check_other_layers)


_allow_in_cpu_ddp()
PROMOTED_CLASSES[nn.SyncBatchNorm] = SyncBatchNorm


class _GlobalStats(NamedTuple):
    """Statistics over all ranks, in float64. They are bitwise equal on every rank."""

    value_count: Tensor  # per channel
    mean: Tensor
    variance: Tensor  # biased


class _SyncCall(NamedTuple):
    """The arguments of `_SyncBatchNormFunction` that get no gradient."""

    group: dist.ProcessGroup | None
    stats: _GlobalStats
    spec: CallSpec


def _gather_global_stats(x: Tensor, group: dist.ProcessGroup | None) -> _GlobalStats:
    """Compute the statistics of `x`, and combine them with those of the other ranks in `group`."""
    local_count = x.shape[0] * prod(x.shape[2:])
    if local_count > 1:
        result = batch_norm(x, full_output=True)
        local_moments = [result.mean, result.variance]
    else:  # a single value is its own mean, and its variance is 0
        local_moments = [x] * local_count
    local_stats = call_torch_ops(_pack_local_stats, x, local_count, local_moments)
    all_stats = local_stats.new_empty((dist.get_world_size(group), *local_stats.shape))
    call_torch_ops(dist.all_gather, [*all_stats], local_stats, group)
    stats = call_torch_ops(_combine_stats, all_stats)
    if local_count <= 1 and stats.value_count == 1:
        raise ValueError("batch norm needs more than 1 value per channel over all ranks, got 1")
    return stats


def _pack_local_stats(x: Tensor, count: int, moments: list[Tensor]) -> Tensor:
    """Return the rows count, mean and variance. A row that `moments` lacks is zero."""
    packed = x.new_zeros((3, x.shape[1]), dtype=torch.float64)
    packed[0] = count
    for row_index, moment in enumerate(moments, 1):
        packed[row_index] = moment.flatten()
    return packed


def _combine_stats(all_stats: Tensor) -> _GlobalStats:
    """Combine the packed statistics of each rank with the parallel variance formula."""
    counts, means, variances = all_stats.unbind(1)
    count = counts[:, 0].sum()
    # Dividing after the weighted sum keeps the mean of a constant channel exact.
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean).square())).sum(0) / count
    return _GlobalStats(count, mean, variance)


def _materialize_affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, weight_offset: float
) -> tuple[Tensor, Tensor]:
    """Return a weight and a bias of at least float32, even if the layer has neither.

    The gradient of `x` is computed from their gradients, which must not be rounded.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight = x.new_ones(x.shape[1], dtype=dtype) if weight is None else weight.to(dtype)
    weight = weight + weight_offset if weight_offset else weight
    return weight, torch.zeros_like(weight) if bias is None else bias.to(dtype)


def _reduce_dx_coefficients(
    call: _SyncCall, weight: Tensor, dweight: Tensor, dbias: Tensor
) -> Tensor:
    """Return the weight and bias of the batch norm of x that is the statistics' share of dx.

    With constant statistics, dx = rstd * weight * dy. Their dependence on x adds
    -rstd * weight * (mean(dy * x_hat) * x_hat + mean(dy)), with the means over all ranks.
    """
    sums = torch.stack([dweight, dbias]).double()
    dist.all_reduce(sums, group=call.group)
    factor = -weight * (call.stats.variance + call.spec.eps).rsqrt() / call.stats.value_count
    return (sums * factor).to(dweight.dtype)


class _FinalGradient(torch.autograd.Function):
    """Makes a gradient raise if it is differentiated, as that of PyTorch's layer does.

    `once_differentiable` would silently drop its dependence on x.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_inputs: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError("SyncBatchNorm has no double backward across ranks")


class _SyncBatchNormFunction(torch.autograd.Function):
    """Normalizes x with global statistics, which depend on the x of every rank."""

    @staticmethod
    def forward(
        ctx: Any,
        call: _SyncCall,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        *operands: Tensor,
    ) -> Any:
        spec = call.spec
        weight, bias = call_torch_ops(_materialize_affine, x, weight, bias, spec.weight_offset)
        post_ops = parse_post_ops(spec.post_ops, operands)
        stats = call.stats.mean, call.stats.variance
        result = batch_norm(
            x,
            weight,
            bias,
            stats=stats,
            eps=spec.eps,
            post_ops=post_ops,
            dtype=spec.dtype,
            full_output=True,
        )
        ctx.call = call
        ctx.backward_pass, saved_tensors = split_result(result)
        ctx.save_for_backward(*saved_tensors)
        return result.y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved_tensors = ctx.saved_tensors
        with torch.no_grad():
            grads = _SyncBatchNormFunction.compute_gradients(ctx, saved_tensors, dy)
        if not torch.is_grad_enabled():
            return grads
        return tuple(g if g is None else _FinalGradient.apply(g, dy, *saved_tensors) for g in grads)

    @staticmethod
    def compute_gradients(
        ctx: Any, saved_tensors: tuple[Tensor, ...], dy: Tensor
    ) -> tuple[Tensor | None, ...]:
        call: _SyncCall = ctx.call
        backward_pass: BackwardPass = ctx.backward_pass
        saved_names = backward_pass.signature.forward.saved_names
        saved = dict(zip(saved_names, saved_tensors, strict=True))
        _, needs_dx, needs_dweight, needs_dbias, *needs_doperands = ctx.needs_input_grad
        needs_grad = dict(zip(call.spec.operand_names, needs_doperands, strict=True))
        needs_grad |= {"weight": needs_dx or needs_dweight, "bias": needs_dx or needs_dbias}
        frozen = frozenset(name for name in saved if not needs_grad.get(name, True))
        local = backward_pass.compute_gradients(tuple(saved.values()), dy, frozen)
        operand_names = [names.operand for names in POST_OP_ARG_NAMES]
        operand_grads = dict(zip(operand_names, local.operands, strict=False))
        dx = None
        if needs_dx:
            scale, shift = call_torch_ops(
                _reduce_dx_coefficients, call, saved["weight"], local.weight, local.bias
            )
            stats = saved["mean"], saved["variance"]
            post_ops = [ops.add(local.x)]
            dx = batch_norm(
                saved["x"], scale, shift, stats=stats, eps=call.spec.eps, post_ops=post_ops
            )
        return (
            None,
            dx,
            local.weight if needs_dweight else None,
            local.bias if needs_dbias else None,
            *map(operand_grads.get, call.spec.operand_names),
        )
