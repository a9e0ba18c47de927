"""The prologue of every kernel: dequantization, pre-ops, the residual add, and centering."""

from __future__ import annotations

from primkey.primitives.lowering.arg_table import PRE_OP_ARG_NAMES

from .conversions import clear_integer_nan, decode_value, encode_value
from .op_chain import OpChain
from .values import Value, fma


class Prologue(OpChain):
    """Computes the values that a fragment normalizes."""

    def _load_unscaled_input(self) -> Value:
        """Load `x - src_zero_point`. The caller multiplies by `src_scale`, in an fma."""
        x = self.load_value("x")
        return x - self.load_value("src_zero_point") if "src_zero_point" in self.kernel_args else x

    def _apply_pre_ops(self) -> list[Value]:
        """Return the input of each pre-op, starting with the dequantized x, and then the result."""
        if "src" in self.kernel_args:  # x is the saved sum
            x = self.load_value("src")
        else:
            x = self._load_unscaled_input()
            x = x * self.load_value("src_scale") if "src_scale" in self.kernel_args else x
        values = self.apply_ops(self.kernel.pre_ops, PRE_OP_ARG_NAMES, x)
        return [value.broadcast_lanes(self.lanes) for value in values]

    def _add_residual(self) -> Value:
        x = self._load_unscaled_input()
        residual = self.load_value("residual")
        if self.kernel.pre_ops:
            residual_sum = self._apply_pre_ops()[-1] + residual
        elif "src_scale" in self.kernel_args:
            residual_sum = fma(x, self.load_value("src_scale"), residual)
        else:
            # The same bits as an addition, but a GPU packs an fma of 16-bit floats in pairs.
            residual_sum = fma(x, 1.0, residual)
        dtype = self.kernel_args.operands["residual"].dtype
        return encode_value(clear_integer_nan(residual_sum, dtype), dtype)

    def compute_input_bits(self) -> Value:
        """Return the raw bits of `x + residual` in the residual's data type.

        Without a residual, return the result of the pre-ops in the compute type.
        """
        if self.input_bits is None:
            has_residual = "residual" in self.kernel_args
            self.input_bits = self._add_residual() if has_residual else self._apply_pre_ops()[-1]
        return self.input_bits

    def compute_centered(self, shift: Value | None = None) -> Value:
        """Return the value to normalize, minus `shift`. RMS norm ignores `shift`."""
        shift = shift if self.kernel.centered else None
        if "residual" in self.kernel_args:
            dtype = self.kernel_args.operands["residual"].dtype
            x = decode_value(self.compute_input_bits(), dtype, self.kernel_args.scalar_type)
        elif self.kernel.pre_ops and "dresidual" not in self.kernel_args:  # else x is the saved sum
            x = self.compute_input_bits()
        elif "src_scale" in self.kernel_args:
            # Rounding the product first would lose precision when |mean| >> standard deviation.
            x = self._load_unscaled_input()
            return fma(x, self.load_value("src_scale"), 0.0 if shift is None else -shift)
        else:
            x = self._load_unscaled_input()
        return x if shift is None else x - shift
