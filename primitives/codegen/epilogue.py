"""The epilogue of every kernel: apply weight, bias and post-ops, then quantize and store y."""

from __future__ import annotations

from typing import NamedTuple

from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES

from .conversions import INTEGER_RANGES, clear_integer_nan
from .moments import MeanRstd, ScaleShift
from .prologue import Prologue
from .values import Value, fma, is_nan, where


class AffineResult(NamedTuple):
    """`centered` is `x - mean_hi`, and `value` is `weight * xhat + bias`."""

    centered: Value
    value: Value


class Epilogue(Prologue):
    """Computes and stores the output of a fragment, given the statistics."""

    def apply_weight(self, value: Value) -> Value:
        """Multiply `value` by the fragment's weights, if the norm has weights."""
        return value * self.load_value("weight") if "weight" in self.kernel_args else value

    def _compute_xhat(self, mean_rstd: MeanRstd, centered: Value) -> Value:
        """Return the normalized value, given `centered = x - mean_hi`."""
        if self.kernel.centered:
            return fma(centered, mean_rstd.rstd, -mean_rstd.mean_lo * mean_rstd.rstd)
        return centered * mean_rstd.rstd

    def _compute_affine(self, coefficients: ScaleShift | MeanRstd) -> AffineResult:
        """Normalize, and apply the weight and bias, which a `ScaleShift` already includes.

        All kernels of one `Pattern` must round identically here. Otherwise the backward pass could
        recompute a value on the other side of a post-op's kink than the forward pass did.
        """
        centered = self.compute_centered(coefficients.mean_hi)
        if isinstance(coefficients, MeanRstd) and not self.kernel.is_row_norm:
            bias = self.load_value("bias") if "bias" in self.kernel_args else 0.0
            scale = self.apply_weight(coefficients.rstd)
            coefficients = coefficients.compute_scale_shift(scale, bias)
        if isinstance(coefficients, ScaleShift):
            return AffineResult(centered, fma(centered, coefficients.scale, coefficients.shift))
        xhat = self._compute_xhat(coefficients, centered)
        if "bias" not in self.kernel_args:
            return AffineResult(centered, self.apply_weight(xhat))
        weight = self.load_value("weight") if "weight" in self.kernel_args else 1.0
        return AffineResult(centered, fma(xhat, weight, self.load_value("bias")))

    def _apply_post_ops(self, value: Value) -> list[Value]:
        """Return the input of each post-op, starting with `value`, and then the final result."""
        return self.apply_ops(self.kernel.post_ops, POST_OP_ARG_NAMES, value)

    def compute_output(self, coefficients: ScaleShift | MeanRstd) -> Value:
        """Return y after the post-ops and before quantization."""
        return self._apply_post_ops(self._compute_affine(coefficients).value)[-1]

    def compute_abs_bits(self, y: Value) -> Value:
        """Return the f32 bits of `|y|` as i32. An integer max of them propagates NaN."""
        return self.mask_tail(y.to("f32").view("i32") & 0x7FFFFFFF)

    def store_output(self, y: Value, inverse_scale: Value | None = None) -> None:
        """Store the residual sum if it is an output, and then `y`, as `store_quantized` does."""
        self.store_sum()
        self.store_quantized(y, inverse_scale)

    def store_sum(self) -> None:
        """Store the residual sum, if it is an output."""
        if "sum" in self.kernel_args:
            self.store_bits("sum", self.compute_input_bits())

    def store_quantized(self, y: Value, inverse_scale: Value | None) -> None:
        """Quantize and store `y`. `inverse_scale` is the reciprocal of a computed scale."""
        if "dst_scale" in self.kernel_args:
            inverse_scale = 1 / self.load_value("dst_scale")
        if inverse_scale is not None:
            y = y * inverse_scale.to(y.scalar_type)
        dtype = self.kernel_args.operands["y"].dtype
        if "dst_zero_point" in self.kernel_args:
            y = where(is_nan(y), 0, y) if dtype in INTEGER_RANGES else y
            y = y + self.load_value("dst_zero_point")
        else:
            y = clear_integer_nan(y, dtype)
        self.store_value("y", y)
