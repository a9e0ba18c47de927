"""Tells what a layer computes before any call of it, from a recording on a guessed input."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from primkey.primitives.arrays import torch_internals
from primkey.primitives.arrays.torch_internals import NormBase

from .eager.calls import Callee, record_call, run_search
from .eager.guards import GuardSet
from .eager.probes import MAX_RANDOM_STATE_SIZE, ProbeBuilder
from .errors import UnmatchedError
from .graph.nodes import FLOAT_DTYPES
from .graph.plan import LayerSummary

_NORM_CLASSES = (NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_NORM_NAME = re.compile(r"(Norm|_norm)(?!al|ed)")
_DEFAULT_WIDTH = 96
_MAX_WIDTH_GUESSES = 3
_MAX_RETRIED_SHAPES = 6
_MAX_GUESSED_SIZE = 1 << 24


class _Description(NamedTuple):
    guards: GuardSet
    outcome: LayerSummary | str  # or the reason why there is none


def is_named_like_norm(module: nn.Module) -> bool:
    """Return whether the class of `module` says that it is a norm layer."""
    name = getattr(module, "original_name", type(module).__name__)  # TorchScript renames it
    return isinstance(module, _NORM_CLASSES) or bool(_NORM_NAME.search(str(name)))


def is_norm_candidate(module: nn.Module) -> bool:
    """Return whether `module` may be a norm layer, as opposed to a block that contains one."""
    if isinstance(module, _NORM_CLASSES):
        return True
    for name, child in module.named_children():
        is_layer = isinstance(child, _NORM_CLASSES) or next(child.parameters(), None) is not None
        if name != "parametrizations" and (is_layer or is_named_like_norm(child)):
            return False
    if is_named_like_norm(module):
        return True
    return not type(module).forward.__module__.startswith("torch.") and all(
        not nn.parameter.is_lazy(tensor)
        and tensor.numel() <= MAX_RANDOM_STATE_SIZE
        and sum(size > 1 for size in tensor.shape) < 2
        for tensor in module.parameters()
    )


@cache
def _get_descriptions(forward: Callable[..., Any]) -> list[_Description]:
    return []


def describe_layer(module: nn.Module, forward: Callable[..., Any] | None = None) -> LayerSummary:
    """Return what the kernel of `forward(module, x)` would compute, or raise `UnmatchedError`.

    `forward` is by default that of the module's class. No kernel is loaded, and the parameters'
    values are not read, so they may be on any device.
    """
    descriptions = _get_descriptions(forward := forward or type(module).forward)
    latest_first = reversed(descriptions)  # adjacent layers tend to have the same settings
    description = next((each for each in latest_first if each.guards.check_values([module])), None)
    if description is None:
        with torch_internals.disable_modes():
            description = run_search(_build_description, module, forward)
        descriptions.append(description)
    if isinstance(description.outcome, str):
        raise UnmatchedError(description.outcome)
    return description.outcome


def _count_required_arguments(forward: Callable[..., Any]) -> int:
    """Return how many tensors to pass to `forward`, after the module."""
    _, *parameters = inspect.signature(forward).parameters.values()
    required = [
        each
        for each in parameters
        if each.default is each.empty
        and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return max(len(required), 1)


def _iterate_input_shapes(module: nn.Module) -> Iterator[tuple[int, ...]]:
    """Yield guesses of the shape of the module's input, the most likely first."""
    tensors = chain(module.parameters(), module.buffers())
    shapes = [tuple(each.shape) for each in tensors if not nn.parameter.is_lazy(each)]
    settings = [value for name, value in vars(module).items() if not name.startswith("_")]
    shapes += [
        tuple(value)
        for value in settings
        if isinstance(value, tuple | list) and all(type(size) is int for size in value)
    ]
    widths = [max(shape) for shape in shapes if shape]
    widths += sorted((value for value in settings if type(value) is int), reverse=True)
    widths = [*dict.fromkeys(width for width in widths if 1 < width <= MAX_RANDOM_STATE_SIZE)]
    for width in (*widths[:_MAX_WIDTH_GUESSES], _DEFAULT_WIDTH, 1):
        yield from ((2, 3, width), (2, width, 3, 3), (2, width, 3), (2, width, 2, 2, 2))
        yield from ((2, 3, 3, width), (2, width), (2, 3, 2, max(width // 2, 1)))
        for shape in dict.fromkeys(shapes[:2]):
            if len(shape) > 1 and 0 < torch.Size(shape).numel() <= _MAX_GUESSED_SIZE:
                yield from ((2, *shape), (2, 3, *shape))


def iterate_example_inputs(
    module: nn.Module, forward: Callable[..., Any], dtype: torch.dtype
) -> Iterator[list[Tensor]]:
    """Yield guesses of the tensors that `forward` takes after `module`, the most likely first."""
    count = _count_required_arguments(forward)
    shapes = [*dict.fromkeys(_iterate_input_shapes(module))]
    for shape in shapes:
        yield [torch.ones(shape, dtype=dtype, device="cpu")] * count
    for shape in shapes[:_MAX_RETRIED_SHAPES]:
        x = torch.ones(shape, dtype=dtype, device="cpu")
        yield [x] * (count + 1)  # a gate may have a default of None, and still be required
        yield [x] + [x.new_zeros(shape[:-1], dtype=torch.int64)] * (count - 1)


def _build_description(module: nn.Module, forward: Callable[..., Any]) -> _Description:
    dtypes = [each.dtype for each in chain(module.parameters(), module.buffers())]
    dtype = next((each for each in dtypes if each in FLOAT_DTYPES), torch.float32)
    guards = GuardSet(True)  # of all attempts, since each has influenced the outcome
    outcome: LayerSummary | str = ""
    for inputs in iterate_example_inputs(module, forward, dtype):
        builder = ProbeBuilder([tuple(x.shape) for x in inputs], {}, is_symbolic_only=True)
        builder.guards.values = guards.values
        try:
            recording = record_call(Callee(forward), [module, *inputs], builder, {})
            return _Description(guards, recording.plans[0].build_summary())
        except UnmatchedError as error:
            return _Description(guards, str(error))
        except Exception as error:
            outcome = outcome or f"it raises {type(error).__name__} for each input that was tried"
    return _Description(guards, outcome)
