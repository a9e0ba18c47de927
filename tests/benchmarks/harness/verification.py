"""Checks an implementation's outputs against the expected ones."""

import torch

from .cases import BLOCK_SIZES, COMPARISONS, FIXED_SCALE, INTEGER_DTYPES, SCALED_RESULT_DTYPES
from .tensors import as_torch

# The maximum relative RMS error. Peers round between operations, which flips the sign of a few ReLU
# inputs. primkey's tests use much tighter tolerances.
TOLERANCES = {"f64": 1e-6, "f32": 2e-3, "f16": 3e-2} | dict.fromkeys(
    ("bf16", "s8", "u8", "fp8"), 8e-2
)
# Rounding at a discontinuity changes an output or a gradient by a whole unit.
_DISCONTINUOUS_OPS, _DISCONTINUITY_FACTOR = ("round", *COMPARISONS), 4
# A CPU chunk fits in one thread's cache. A full-size temporary would cause page faults.
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 1 << 16, 1 << 26


class WrongResultError(ValueError):
    pass


class Reference:
    def __init__(self, case, expected):
        self._case = case
        is_discontinuous = any(post_op.name in _DISCONTINUOUS_OPS for post_op in case.post_ops)
        # The bfloat16 tolerance already covers the sign flips of the fixed suites' ReLU.
        has_discontinuous_grad = case.has_gradients and (case.dtype != "bf16" or bool(case.chain))
        self._tolerance = TOLERANCES[case.result_dtype] * _DISCONTINUITY_FACTOR ** (
            is_discontinuous or has_discontinuous_grad
        )
        self.expected = [
            None if expected_tensor is None else expected_tensor.detach()
            for expected_tensor in expected
        ]
        if case.dtype in INTEGER_DTYPES:
            self.expected[0] = self.expected[0].round()
        # An output that cancels to zero, such as dx at width 1, gets an absolute tolerance.
        self._norms = [
            None
            if expected_tensor is None
            else max(_compute_l2_norm(expected_tensor), 0.05 * expected_tensor.numel() ** 0.5)
            for expected_tensor in self.expected
        ]

    def compute_error(self, results):
        """Return the largest relative error in `results`, or raise `WrongResultError`."""
        results = [as_torch(result) for result in results]
        scales = []
        if block_size := BLOCK_SIZES.get(self._case.fusion):
            block_scales = results.pop().reshape(*self._case.shape[:-1], -1)
            if block_scales.itemsize == 1:
                block_scales = (block_scales.view(torch.uint8).float() - 127).exp2()
            scales = [block_scales.repeat_interleave(block_size, -1)]
        elif self._case.fusion in SCALED_RESULT_DTYPES:
            scales = [results.pop().unsqueeze(-1)]
        elif self._case.quantized:
            scales = [self.expected[0].new_full((), FIXED_SCALE)]
        max_error = 0.0
        for actual, expected_tensor, norm in zip(results, self.expected, self._norms, strict=True):
            if expected_tensor is None:
                continue
            if actual.shape != expected_tensor.shape:
                raise WrongResultError(
                    f"expected shape {expected_tensor.shape}, got {actual.shape}"
                )
            error = (
                _compute_l2_norm(
                    expected_tensor, actual.detach(), *(s.expand_as(actual) for s in scales)
                )
                / norm
            )
            if not error <= self._tolerance:
                raise WrongResultError(f"relative error {error:.2g} exceeds {self._tolerance}")
            max_error = max(max_error, error)
        return max_error


def _compute_l2_norm(*tensors):
    """Return the L2 norm of `expected - actual * scale`. The last two tensors are optional."""

    def sum_squares(expected_tensor, actual=None, scale=None):
        if actual is not None:
            actual = actual.to(expected_tensor.dtype)
            expected_tensor = expected_tensor - (actual if scale is None else actual * scale)
        return (expected_tensor * expected_tensor).sum()

    max_elements = (
        _CPU_CHUNK_ELEMENTS * torch.get_num_threads() if tensors[0].is_cpu else _GPU_CHUNK_ELEMENTS
    )
    return (
        torch.stack([sum_squares(*chunk) for chunk in _split_into_chunks(tensors, max_elements)])
        .sum()
        .item()
        ** 0.5
    )


def _split_into_chunks(tensors, max_elements):
    """Yield corresponding chunks of `tensors`, with up to `max_elements` elements each."""
    first = tensors[0]
    if first.numel() <= max_elements:
        yield tensors
        return
    axis = max((a for a in range(first.ndim) if first.shape[a] > 1), key=first.stride)
    chunk_length = max(1, max_elements * first.shape[axis] // first.numel())
    for parts in zip(*(tensor.split(chunk_length, axis) for tensor in tensors), strict=True):
        yield from _split_into_chunks(parts, max_elements)
