"""The regions of an `nn.Sequential`, which are slices of its layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from primkey.primitives.arrays.torch_internals import skip_frames
from primkey.primitives.torch import matching

from . import runtime
from .roles import CONVOLUTION_ROLES, NORM_ROLES, Role


class LayerSlice(NamedTuple):
    """The layers from `start` to `stop`, among which the one at `norm_index` is a norm."""

    start: int
    stop: int
    norm_index: int


def iterate_slices(roles: Sequence[str]) -> Iterator[LayerSlice]:
    """Yield the regions of layers with `roles`. Of those with one norm, the largest is first."""
    for index, role in enumerate(roles):
        if role not in NORM_ROLES:
            continue
        stops = [index + 1]
        for successor in range(index + 1, len(roles)):
            is_last = roles[successor] in CONVOLUTION_ROLES and role == Role.GROUP_NORM
            if is_last or roles[successor] == Role.ACTIVATION:
                stops.insert(0, successor + 1)
            elif roles[successor] not in (Role.IDENTITY, Role.DROPOUT):
                break
            if is_last:
                break
        has_bias = index > 0 and roles[index - 1] == Role.BIASED_CONVOLUTION
        for start in (index - 1, index) if has_bias else (index,):
            yield from (LayerSlice(start, stop, index) for stop in stops if stop - start > 1)


def _run_layers(norm_offset: int, x: Any, *layers: nn.Module) -> Any:
    runtime.require_patched(layers[norm_offset])
    for layer in layers:
        x = layer(x)
    return runtime.check_result(x)


def build_sequential_forward(roles: Sequence[str], width: Hashable) -> Callable[..., Any]:
    """Return the `forward` of an `nn.Sequential`. It stays correct if its layers change."""
    regions: dict[int, list[tuple[int, int, matching.SpecializedFunction]]] = {}
    for start, stop, norm_index in iterate_slices(roles):
        runner = matching.specialize_function(_run_layers, (roles, width, start, stop))
        regions.setdefault(start, []).append((stop, norm_index - start, runner))

    def run_sequential(self: nn.Sequential, input: Any) -> Any:
        layers = [*self]
        index = 0
        while index < len(layers):
            for stop, norm_offset, runner in regions.get(index, ()):
                if stop <= len(layers):
                    result = runner.call(norm_offset, input, *layers[index:stop])
                    if result is not NotImplemented:
                        input, index, result = result, stop, None
                        break
            else:
                input = layers[index](input)
                index += 1
        return input

    skip_frames(run_sequential)
    return run_sequential
