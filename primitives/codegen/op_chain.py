"""Applies a chain of pre-ops or post-ops to a fragment, and backpropagates through it."""

from __future__ import annotations

from collections.abc import Sequence

from primkey.primitives.keys import (
    BinaryAlg,
    Cast,
    ChainedBinary,
    DataType,
    Eltwise,
    KernelOp,
    PRelu,
    Rotation,
    Sum,
)
from primkey.primitives.lowering.arg_table import OpArgNames

from . import post_ops
from .conversions import decode_value, encode_value, get_storage_type
from .fragment_io import FragmentIO
from .values import Value, fma, load

type _BinaryOp = PRelu | BinaryAlg | ChainedBinary


def round_to_dtype(value: Value, dtype: DataType) -> Value:
    """Return `value` as it would be read back after a store in `dtype`."""
    return decode_value(encode_value(value, dtype), dtype, value.scalar_type)


def _apply_unary(op: Eltwise | Cast, value: Value) -> Value:
    if isinstance(op, Cast):
        return round_to_dtype(value, op.dtype)
    value = post_ops.ELTWISE[op.alg.base].value(value, op.alpha, op.beta)
    return value if op.scale == 1 else value * op.scale


def _backpropagate_unary(op: Eltwise | Cast, op_input: Value, grad: Value) -> Value:
    if isinstance(op, Cast):
        return grad
    compute_grad = post_ops.ELTWISE[op.alg.base].gradient
    assert compute_grad, f"{op.alg} has no gradient"
    return compute_grad(grad if op.scale == 1 else grad * op.scale, op_input, op.alpha, op.beta)


def _get_operand_ops(op: _BinaryOp) -> Sequence[Eltwise | Cast]:
    return op.operand_ops if isinstance(op, ChainedBinary) else ()


class OpChain(FragmentIO):
    """Emits the ops of a chain. `op_arg_names` has the argument names of the op at each index."""

    def _get_binary(self, op: _BinaryOp, names: OpArgNames) -> post_ops.Binary:
        """Return the value and gradient functions of `op`."""
        if isinstance(op, PRelu):
            return post_ops.PRELU
        alg = op.alg if isinstance(op, ChainedBinary) else op
        if alg is BinaryAlg.select:
            return post_ops.make_select(self.load_value(names.condition).not_equals(0))
        return post_ops.BINARY[alg]

    def _load_operand(self, op: _BinaryOp, names: OpArgNames) -> list[Value]:
        """Return the operand of `op` as it is loaded, and then after each of its `operand_ops`."""
        values = [self.load_value(names.operand)]
        for operand_op in _get_operand_ops(op):
            values.append(_apply_unary(operand_op, values[-1]))
        return values

    def _apply_sum(self, op: Sum, value: Value) -> Value:
        """Add the previous contents of y to `value`."""
        dtype = op.dtype or self.kernel_args.operands["y"].dtype
        storage_type = get_storage_type(dtype)
        bits = load(self.get_address("y"), storage_type, self.lanes, self.coord.valid_lanes)
        previous = decode_value(bits, dtype, value.scalar_type)
        return fma(previous - op.zero_point if op.zero_point else previous, op.scale, value)

    def apply_ops(
        self, ops: Sequence[KernelOp], op_arg_names: Sequence[OpArgNames], value: Value
    ) -> list[Value]:
        """Return the input of each of `ops`, starting with `value`, and then the final result."""
        intermediates = [value]
        for op, names in zip(ops, op_arg_names, strict=False):
            assert not isinstance(op, Rotation)
            if isinstance(op, Eltwise | Cast):
                value = _apply_unary(op, value)
            elif isinstance(op, Sum):
                value = self._apply_sum(op, value)
            else:
                value = self._get_binary(op, names).value(value, self._load_operand(op, names)[-1])
            intermediates.append(value)
        return intermediates

    def backpropagate_ops(
        self,
        ops: Sequence[KernelOp],
        op_arg_names: Sequence[OpArgNames],
        op_inputs: Sequence[Value],
        grad: Value,
    ) -> tuple[Value, dict[str, Value]]:
        """Return the gradient of the chain's input, and those of its operands by argument name.

        `op_inputs` is the result of `apply_ops`, and `grad` the gradient of the chain's result.
        """
        operand_grads = {}
        for op, names, op_input in reversed([*zip(ops, op_arg_names, op_inputs, strict=False)]):
            assert not isinstance(op, Rotation)
            if isinstance(op, Eltwise | Cast):
                grad = _backpropagate_unary(op, op_input, grad)
            elif not isinstance(op, Sum):
                compute_grads = self._get_binary(op, names).gradients
                assert compute_grads, f"{op} has no gradient"
                *operand_inputs, operand = self._load_operand(op, names)
                grad, operand_grad = compute_grads(grad, op_input, operand)
                steps = zip(_get_operand_ops(op), operand_inputs, strict=True)
                for operand_op, operand_input in reversed([*steps]):
                    operand_grad = _backpropagate_unary(operand_op, operand_input, operand_grad)
                operand_grads[names.operand] = operand_grad
        return grad, operand_grads
