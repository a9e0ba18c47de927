"""The rope post-op, which combines each column with its partner, forward and backward.

A kernel with a `paired_rotation` gives both columns of a pair to one thread, and declares that with
`pair_fragments`. Each value is then computed once, and before either column is stored, so the
kernel can run in place. Any other fragment computes its partner's values again, from memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from math import gcd
from typing import NamedTuple

from primkey.primitives.keys import Access, Rotation
from primkey.primitives.lowering.arg_table import POST_OP_ARG_NAMES, get_arg_spec

from .conversions import get_storage_type
from .fragment_io import Coord
from .gradients import Backward, FragmentGrads
from .moments import MeanRstd, ScaleShift
from .op_chain import round_to_dtype
from .values import MemorySpace, Value, build_vector, fma, load, make_constant, where

type _Coefficients = ScaleShift | MeanRstd


class HeadCoord(NamedTuple):
    """A fragment's position along the last axis of x, which a row holds `head_count` times."""

    head: Value
    column: Value
    is_rotated: Value | bool  # whether `column` is below the rotary width


class _Pairing(NamedTuple):
    """What one rotation needs to know of a fragment whose lanes are all rotated, or none."""

    position: HeadCoord
    partner: Rotary | None  # None if partners are adjacent lanes
    sign: Value  # of the partner's term: -1 in the first column of a pair, 1 in the second


def locate_in_head(op: Rotation, k: Value) -> HeadCoord:
    """Return the position of column `k` of a row."""
    head, column = make_constant("i64", 0), k
    if op.head_count > 1:
        head = k / op.head_size
        column = k - head * op.head_size
    return HeadCoord(head, column, True if op.width == op.head_size else column < op.width)


def pair_fragments(fragments: Sequence[Rotary], position: HeadCoord) -> None:
    """Declare that `fragments` hold whole pairs of the kernel's `paired_rotation`.

    They are the two halves of a half-split rotation, of which the first is at `position`, or else
    one fragment that is interleaved or not rotated.
    """
    kernel_args = fragments[0].kernel_args
    ((index, op),) = kernel_args.kernel.rotations.items()
    if len(fragments) == 1:
        fragments[0].pairings[index] = _pair_adjacent_lanes(fragments[0], position)
        return
    first, second = fragments
    first.pairings[index] = _Pairing(position, second, make_constant(kernel_args.scalar_type, -1))
    second_position = position._replace(column=position.column + op.partner_distance)
    second.pairings[index] = _Pairing(
        second_position, first, make_constant(kernel_args.scalar_type, 1)
    )


def _pair_adjacent_lanes(fragment: Rotary, position: HeadCoord) -> _Pairing:
    signs = [make_constant(fragment.kernel_args.scalar_type, sign) for sign in (-1, 1)]
    lane_signs = build_vector(signs).select_lanes([lane % 2 for lane in range(fragment.lanes)])
    return _Pairing(position, None, lane_signs)


def _concatenate(vectors: Sequence[Value]) -> Value:
    return build_vector([each.select_lanes([n]) for each in vectors for n in range(each.lanes)])


class Rotary(Backward):
    """Evaluates post-ops that include a rotation.

    Partners ask each other for intermediate results, so a fragment keeps those that it computed.
    Unless it is paired, its first column must be a multiple of its lane count.
    """

    @cached_property
    def pairings(self) -> dict[int, _Pairing]:
        """The pairing of each rotation, by its index in the post-ops."""
        return {}

    @cached_property
    def _op_inputs(self) -> list[Value]:
        """The inputs of the first post-ops."""
        return []

    @cached_property
    def _output_grads(self) -> list[Value]:
        """The gradients of the results of the last post-ops, starting with dy."""
        return [self.load_value("dy")]

    @cached_property
    def _operand_grads(self) -> dict[str, Value]:
        return {}

    @cached_property
    def _subfragments(self) -> list[Rotary]:
        """Narrower fragments, if this one is wider than the `granularity` of a rotation."""
        if self.pairings:
            return []
        lanes = gcd(self.lanes, *(op.granularity for op in self.kernel.rotations.values()))
        if lanes == self.lanes:
            return []
        i, j, k, valid_lanes = self.coord
        coords = (
            Coord(i, j, k + offset, None if valid_lanes is None else valid_lanes - offset)
            for offset in range(0, self.lanes, lanes)
        )
        return [Rotary(self.kernel_args, coord, lanes) for coord in coords]

    def _get_pairing(self, index: int) -> _Pairing:
        """Return the pairing of `post_ops[index]`. If none was declared, derive it from `coord`."""
        if index in self.pairings:
            return self.pairings[index]
        op = self.kernel.rotations[index]
        position = locate_in_head(op, self.coord.k)
        if op.interleaved and self.lanes > 1:
            return self.pairings.setdefault(index, _pair_adjacent_lanes(self, position))
        column, distance = position.column, op.partner_distance
        is_first = (column & 1).equals(0) if op.interleaved else column < distance
        offset = where(is_first, make_constant("i64", distance), -distance)
        if isinstance(position.is_rotated, Value):
            offset = where(position.is_rotated, offset, 0)
        sign = where(is_first, make_constant(self.kernel_args.scalar_type, -1), 1)
        partner = Rotary(self.kernel_args, self.coord._replace(k=self.coord.k + offset), self.lanes)
        partner.pairings[index] = _Pairing(position._replace(column=column + offset), self, -sign)
        return self.pairings.setdefault(index, _Pairing(position, partner, sign))

    def locate_table(self, arg_name: str) -> tuple[Value, Value | None]:
        """Return the address of the fragment's cosines or sines, and their valid lanes."""
        index = get_arg_spec(arg_name).op_index
        assert index is not None
        op = self.kernel.rotations[index]
        head, column, is_rotated = self._get_pairing(index).position
        table_index = head * op.width + column if op.has_table_per_head else column
        valid_lanes = self.coord.valid_lanes
        if isinstance(is_rotated, Value):
            count = make_constant("i64", self.lanes) if valid_lanes is None else valid_lanes
            valid_lanes = where(is_rotated, count, 0)
        item_bytes = self.kernel_args.operands[arg_name].dtype.bits // 8
        return self.get_address(arg_name) + table_index * item_bytes, valid_lanes

    def load_bits(self, arg_name: str, space: MemorySpace = "read_only") -> Value:
        operand = self.kernel_args.operands[arg_name]
        if operand.access is Access.rotary and arg_name not in self.loaded_bits:
            address, valid_lanes = self.locate_table(arg_name)
            storage_type = get_storage_type(operand.dtype)
            self.loaded_bits[arg_name] = load(address, storage_type, self.lanes, valid_lanes, space)
        return super().load_bits(arg_name, space)

    def _read_partner(self, index: int, get_value: Callable[[Rotary], Value]) -> Value:
        """Return in each lane the value that `get_value` gives for the lane's partner."""
        if partner := self._get_pairing(index).partner:
            return get_value(partner)
        return get_value(self).select_lanes([lane ^ 1 for lane in range(self.lanes)])

    def _rotate_value(self, index: int, coefficients: _Coefficients) -> Value:
        """Return the result of the rotation `post_ops[index]`."""
        if self._subfragments:
            return _concatenate(
                [each._rotate_value(index, coefficients) for each in self._subfragments]
            )
        (_, _, is_rotated), _, sign = self._get_pairing(index)
        value = self._compute_op_input(index, coefficients)
        if is_rotated is False:
            return value
        names = POST_OP_ARG_NAMES[index]
        partner = self._read_partner(
            index, lambda each: each._compute_op_input(index, coefficients)
        )
        products = [value * self.load_value(names.cos), partner * self.load_value(names.sin)]
        if dtype := self.kernel.rotations[index].product_dtype:
            products = [round_to_dtype(product, dtype) for product in products]
        # With a factor of 1 or -1, the fma is an exact addition or subtraction of the products.
        rotated = fma(products[1], sign, products[0])
        return rotated if is_rotated is True else where(is_rotated, rotated, value)

    def _rotate_grad(self, index: int, coefficients: _Coefficients) -> Value:
        """Return the gradient of the input of the rotation `post_ops[index]`."""
        if self._subfragments:
            return _concatenate(
                [each._rotate_grad(index, coefficients) for each in self._subfragments]
            )
        (_, _, is_rotated), _, sign = self._get_pairing(index)
        grad = self._compute_input_grad(index + 1, coefficients)
        if is_rotated is False:
            return grad
        names = POST_OP_ARG_NAMES[index]
        partner_term = self._read_partner(
            index,
            lambda each: (
                each._compute_input_grad(index + 1, coefficients) * each.load_value(names.sin)
            ),
        )
        rotated = fma(partner_term, -sign, grad * self.load_value(names.cos))
        return rotated if is_rotated is True else where(is_rotated, rotated, grad)

    def _compute_op_input(self, stop: int, coefficients: _Coefficients) -> Value:
        """Return the value after the first `stop` post-ops."""
        values = self._op_inputs
        if not values:
            values.append(self._compute_affine(coefficients).value)
        while (index := len(values) - 1) < stop:
            if index in self.kernel.rotations:
                values.append(self._rotate_value(index, coefficients))
            else:
                ops = self.kernel.post_ops[index : index + 1]
                values.append(self.apply_ops(ops, POST_OP_ARG_NAMES[index:], values[index])[-1])
        return values[stop]

    def _compute_input_grad(self, start: int, coefficients: _Coefficients) -> Value:
        """Return the gradient of the value after the first `start` post-ops."""
        post_ops, grads = self.kernel.post_ops, self._output_grads
        while (index := len(post_ops) - len(grads)) >= start:
            if index in self.kernel.rotations:
                grads.append(self._rotate_grad(index, coefficients))
            else:
                op_inputs = [self._compute_op_input(index, coefficients)]
                grad, operand_grads = self.backpropagate_ops(
                    post_ops[index : index + 1], POST_OP_ARG_NAMES[index:], op_inputs, grads[-1]
                )
                grads.append(grad)
                self._operand_grads.update(operand_grads)
        return grads[len(post_ops) - start]

    def compute_output(self, coefficients: _Coefficients) -> Value:
        if not self.kernel.rotations:
            return super().compute_output(coefficients)
        return self._compute_op_input(len(self.kernel.post_ops), coefficients)

    def compute_grads(self, coefficients: _Coefficients) -> FragmentGrads:
        if not self.kernel.rotations:
            return super().compute_grads(coefficients)
        affine_grad = self._compute_input_grad(0, coefficients)
        centered = self.compute_centered(coefficients.mean_hi)
        return FragmentGrads(centered, affine_grad, self._operand_grads)
