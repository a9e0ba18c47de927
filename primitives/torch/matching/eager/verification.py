"""Compares a rewritten graph with the original code, on small random tensors.

The graph's norm calls run through PyTorch's operators here, so the check compiles no kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from primkey.primitives.torch.matching.errors import UnmatchedError
from primkey.primitives.torch.matching.graph.recording import get_storage_id
from primkey.primitives.torch.observation import observe_call

from .calls import Callee, make_argument_source
from .generation import GeneratedCode
from .guards import Source
from .launching import emulate_call
from .probes import ProbeBuilder, iterate_tensors

_SUMMATION_TOLERANCE = 2e-5  # relative; below one step of float16
_ROUNDING_TOLERANCE = 2.0**-5  # of the largest value; four steps of bfloat16
_MAX_ROUNDED_FRACTION = 0.03  # of the values, which a rounding may move to their neighbour


class ExposedTensors(NamedTuple):
    """What the kernels save for the backward pass and the original does not, although the caller
    can change it in place: arguments by their source, and results by their position.
    """

    arguments: list[Source]
    results: list[int]


def verify_code(
    code: GeneratedCode,
    callee: Callee,
    arguments: Sequence[object],
    builder: ProbeBuilder,
    has_exact_rounding: bool,
) -> ExposedTensors:
    """Raise `UnmatchedError` unless `code` returns what `callee` does for probes of `arguments`."""
    builder.tracks_gradients = True
    observation = observe_call(callee.call_function, *callee.bind_arguments(builder, arguments))
    probes = [builder.probes[source] for source in code.sources]
    saved_tensors: list[Tensor] = []
    function = code.compile_function(lambda call: partial(emulate_call, call, saved_tensors))
    actual = observe_call(function, *[probe.tensor for probe in probes]).result
    with torch.no_grad():
        _compare_results(actual, observation.result, has_exact_rounding)
    saved_storages = {*map(get_storage_id, saved_tensors)}

    def is_exposed(tensor: Tensor, original: Tensor) -> bool:
        return get_storage_id(tensor) in saved_storages and not observation.is_saved(original)

    pairs = zip(iterate_tensors(actual), iterate_tensors(observation.result), strict=True)
    results = actual if isinstance(actual, tuple) else (actual,)
    indices = [index for index, each in enumerate(results) for _ in iterate_tensors(each)]
    private_sources = [*map(make_argument_source, callee.private.arguments)]
    return ExposedTensors(
        [
            probe.guard.source
            for probe in probes
            if not (probe.is_module_state or probe.guard.source in private_sources)
            and is_exposed(probe.tensor, probe.tensor)
        ],
        [
            position
            for position, pair in enumerate(pairs)
            if indices[position] not in callee.private.results and is_exposed(*pair)
        ],
    )


def _describe_tensor(tensor: Tensor) -> dict[str, object]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return {
        "shape": tuple(tensor.shape),
        "dtype": tensor.dtype,
        "strides": [stride for size, stride in pairs if size != 1],
        "requires_grad": tensor.requires_grad,
    }


def _compare_results(actual: Any, expected: Any, has_exact_rounding: bool) -> None:
    if isinstance(expected, Tensor):
        expected_fields = _describe_tensor(expected)
        for name, value in _describe_tensor(actual).items():
            if value != expected_fields[name]:
                raise UnmatchedError(
                    f"a kernel's result would have {name} {value}, not {expected_fields[name]}"
                )
        if not _has_close_values(actual.double(), expected.double(), has_exact_rounding):
            raise UnmatchedError("a kernel's result would differ from its own on a random input")
    elif isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            _compare_results(*pair, has_exact_rounding)
    elif actual != expected:
        raise UnmatchedError(f"it returns {expected!r}, which differs between calls")


def _has_close_values(actual: Tensor, expected: Tensor, has_exact_rounding: bool) -> bool:
    magnitudes = expected.nan_to_num(0, 0, 0).abs()
    scale = float(magnitudes.max()) if expected.numel() else 0.0
    if not torch.allclose(actual, expected, 0, _ROUNDING_TOLERANCE * scale, equal_nan=True):
        return False
    tolerance = _SUMMATION_TOLERANCE
    is_close = torch.isclose(actual, expected, tolerance, tolerance * scale / 4, equal_nan=True)
    rounded_count = expected.numel() - int(is_close.sum())
    return not has_exact_rounding or rounded_count <= 2 + _MAX_ROUNDED_FRACTION * expected.numel()
