"""The elementwise part of every backward kernel: the gradients of ops, weights and x."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES, PRE_OP_ARG_NAMES, get_grad_name
from primkey.primitives.lowering.operand_grads import list_reduced_operands, split_reduced_grads

from .epilogue import Epilogue
from .moments import GradCoefficients, MeanRstd, ScaleShift
from .values import Value, apply_op, fma, where

type OperandGrads = dict[str, Value]  # by the argument name of the operand


class FragmentGrads(NamedTuple):
    """The result of backpropagating dy through the post-ops.

    Attributes:
        centered: `x - mean_hi`.
        affine_grad: The gradient of `weight * xhat + bias`.
        operand_grads: The gradient of each post-op operand, by argument name.
    """

    centered: Value
    affine_grad: Value
    operand_grads: OperandGrads


class Backward(Epilogue):
    """Computes the gradients of a fragment. It recomputes the forward pass from x."""

    def compute_grads(self, coefficients: ScaleShift | MeanRstd) -> FragmentGrads:
        """Recompute the post-ops, and backpropagate dy through them."""
        grad = self.load_value("dy")
        if not self.kernel.post_ops:
            self._masked_values.append(grad)  # a masked load zeroes the out-of-bounds lanes
            return FragmentGrads(self.compute_centered(coefficients.mean_hi), grad, {})
        affine = self._compute_affine(coefficients)
        op_inputs = self._apply_post_ops(affine.value)
        grad, operand_grads = self.backpropagate_ops(
            self.kernel.post_ops, POST_OP_ARG_NAMES, op_inputs, grad
        )
        return FragmentGrads(affine.centered, grad, operand_grads)

    def accumulate_weight_grads(
        self, sums: list[Value], grads: FragmentGrads, weight_factor: Value
    ) -> list[Value]:
        """Add this fragment's terms to `sums`, which has one entry per gradient of the reduce pass.

        The term of the weight is `grads.affine_grad * weight_factor`.
        """
        terms = {"bias": grads.affine_grad} | grads.operand_grads
        grad_indices, _ = split_reduced_grads(self.kernel)
        arg_names = self.kernel.reduced_grads[: grad_indices.stop]
        return [
            fma(self.mask_tail(grads.affine_grad), self.mask_tail(weight_factor), partial_sum)
            if arg_name == "weight"
            else partial_sum + self.mask_tail(terms[arg_name])
            for arg_name, partial_sum in zip(arg_names, sums, strict=True)
        ]

    def accumulate_layer_grads(
        self, mean_rstd: MeanRstd, row_sums: list[Value], column_sums: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """Add this fragment's terms to both reductions of a layer or RMS norm's backward pass.

        `row_sums` holds the two sums of `GradCoefficients.from_sums`, and `column_sums` those of
        `accumulate_weight_grads`. Return both, updated.
        """
        grads = self.compute_grads(mean_rstd)
        xhat = self.mask_tail(self._compute_xhat(mean_rstd, grads.centered))
        grads = grads._replace(affine_grad=self.mask_tail(grads.affine_grad))
        dxhat = self.apply_weight(grads.affine_grad)
        dxhat_sum, dxhat_xhat_sum = row_sums
        if self.kernel.centered:
            dxhat_sum = dxhat_sum + dxhat
        dxhat_xhat_sum = fma(self._mask_clamped(mean_rstd, dxhat), xhat, dxhat_xhat_sum)
        return [dxhat_sum, dxhat_xhat_sum], self.accumulate_weight_grads(column_sums, grads, xhat)

    def _mask_clamped(self, mean_rstd: MeanRstd, dxhat: Value) -> Value:
        """Zero `dxhat` where eps clamps the mean square, through which no gradient then flows."""
        if not self.kernel.clamp_eps:
            return dxhat
        max_rstd = apply_op("rsqrt", self.kernel_args.get_scalar("eps"))
        return where(mean_rstd.rstd >= max_rstd, 0, dxhat)

    def _compute_xhat_grads(
        self, coefficients: ScaleShift | MeanRstd, grads: FragmentGrads
    ) -> OperandGrads:
        """Return the terms of `GradCoefficients.from_sums`, if the kernel saves their sums."""
        if "xhat_scale" not in self.kernel.group_summed:
            return {}
        assert isinstance(coefficients, MeanRstd)
        dxhat = self.apply_weight(grads.affine_grad)
        xhat = self._compute_xhat(coefficients, grads.centered)
        return {"xhat_shift": dxhat, "xhat_scale": self._mask_clamped(coefficients, dxhat) * xhat}

    def compute_input_grads(
        self,
        coefficients: ScaleShift | MeanRstd,
        grad_coefficients: GradCoefficients | None,
        cached_grads: FragmentGrads | None = None,
    ) -> OperandGrads:
        """Return the gradients of x, the residual and every op's operand.

        `grad_coefficients` is ignored if the statistics are inputs. `cached_grads` is an earlier
        result of `compute_grads`, which is then not recomputed.
        """
        grads = cached_grads or self.compute_grads(coefficients)
        if isinstance(coefficients, ScaleShift):
            scale = coefficients.scale
        else:
            scale = self.apply_weight(coefficients.rstd)
        if self.kernel.given_stats or grad_coefficients is None:
            dx = grads.affine_grad * scale
        else:
            statistics_term = fma(grads.centered, grad_coefficients.scale, grad_coefficients.shift)
            dx = fma(grads.affine_grad, scale, statistics_term)
        if "dsum" in self.kernel_args:
            dx = dx + self.load_value("dsum")
        x_grad, operand_grads = self._backpropagate_pre_ops(dx)
        operand_grads |= grads.operand_grads | self._compute_xhat_grads(coefficients, grads)
        return {"x": x_grad, "residual": dx} | operand_grads

    def store_input_grads(
        self,
        coefficients: ScaleShift | MeanRstd,
        grad_coefficients: GradCoefficients | None,
        cached_grads: FragmentGrads | None = None,
    ) -> OperandGrads:
        """Return `compute_input_grads`, and store those that the kernel does not reduce."""
        grads = self.compute_input_grads(coefficients, grad_coefficients, cached_grads)
        reduced_names = list_reduced_operands(self.kernel)
        for arg_name, grad in grads.items():
            grad_name = get_grad_name(arg_name)
            if grad_name in self.kernel_args and arg_name not in reduced_names:
                self.store_value(grad_name, grad)
        return grads

    def _backpropagate_pre_ops(self, grad: Value) -> tuple[Value, OperandGrads]:
        """Return the gradients of x and of the pre-ops' operands, given that of their result.

        If x is the saved sum and there is no `src`, no gradient depends on the ops' inputs.
        """
        if not self.kernel.pre_ops:
            return grad, {}
        op_inputs = self._apply_pre_ops()
        return self.backpropagate_ops(self.kernel.pre_ops, PRE_OP_ARG_NAMES, op_inputs, grad)

    def accumulate_apply_grads(self, sums: list[Value], grads: OperandGrads) -> list[Value]:
        """Add `grads` to `sums`, which has one entry per gradient of the apply pass."""
        _, grad_indices = split_reduced_grads(self.kernel)
        return self.accumulate_named_grads(
            self.kernel.reduced_grads[grad_indices.start :], sums, grads
        )

    def accumulate_group_grads(self, sums: list[Value], grads: OperandGrads) -> list[Value]:
        """Add `grads` to `sums`, which has one entry per `kernel.group_summed`."""
        return self.accumulate_named_grads(self.kernel.group_summed, sums, grads)

    def accumulate_named_grads(
        self, arg_names: Sequence[str], sums: list[Value], grads: OperandGrads
    ) -> list[Value]:
        """Add `grads` to `sums`, which has one entry for each of `arg_names`."""
        pairs = zip(arg_names, sums, strict=True)
        return [partial_sum + self.mask_tail(grads[arg_name]) for arg_name, partial_sum in pairs]
