"""A fragment that holds several short rows of a layer norm, as they are laid out in memory."""

from __future__ import annotations

from primkey.primitives.codegen.conversions import encode_value, get_storage_type
from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs
from primkey.primitives.codegen.numba_bridge import map_tree
from primkey.primitives.codegen.values import (
    ArithmeticOp,
    MemorySpace,
    Value,
    build_vector,
    load,
    make_constant,
    reduce_lanes,
    store,
    where,
)
from primkey.primitives.keys import Access
from primkey.primitives.lowering.layout import AFFINE_ARGS, FULL_SIZE_ARGS
from primkey.primitives.utils.integer_math import next_power_of_two

from .lane_reduction import reduce_lane_groups


class PackedRows(Fragment):
    """`row_count` rows of `row_width` elements, from row `j` of sample `i` on.

    With several rows, each argument's rows are adjacent in memory, or have a stride of 0.
    """

    def __init__(
        self, kernel_args: KernelArgs, i: Value, j: Value, row_width: int, row_count: int
    ) -> None:
        self.row_width = row_width
        self.row_count = row_count
        self.element_count = row_count * row_width
        self.padded_width = next_power_of_two(row_width)
        is_padded = row_width != self.padded_width
        valid_lanes = make_constant("i64", self.element_count) if is_padded else None
        coord = Coord(i, j, make_constant("i64", 0), valid_lanes)
        super().__init__(kernel_args, coord, row_count * self.padded_width)

    def load_bits(self, arg_name: str, space: MemorySpace = "read_only") -> Value:
        may_broadcast = self.row_count > 1 and arg_name not in FULL_SIZE_ARGS
        if may_broadcast and arg_name not in self.loaded_bits:
            self.loaded_bits[arg_name] = self._load_broadcast(arg_name)
        return super().load_bits(arg_name, space)

    def _load_broadcast(self, arg_name: str) -> Value:
        """Load an argument that may be constant along a row, across rows, or both."""
        operand = self.kernel_args.operands[arg_name]
        varies_in_row = operand.access is Access.contiguous
        row_length = self.row_width if varies_in_row else 1
        lanes = self.lanes if varies_in_row else self.row_count
        _, row_stride = self.kernel_args.strides[arg_name]
        is_one_row = row_stride.equals(0)
        valid_lanes = make_constant("i64", row_length)
        if arg_name not in AFFINE_ARGS:
            valid_lanes = where(is_one_row, valid_lanes, row_length * self.row_count)
        storage_type = get_storage_type(operand.dtype)
        value = load(self.get_address(arg_name), storage_type, lanes, valid_lanes, "read_only")
        repeated = value.select_lanes([lane % row_length for lane in range(lanes)])
        value = repeated if arg_name in AFFINE_ARGS else where(is_one_row, repeated, value)
        return value if varies_in_row else self.broadcast_rows(value)

    def broadcast_rows[Tree: Value | tuple[Value, ...]](self, per_row: Tree) -> Tree:
        """Expand `per_row`, which has one lane per row, to one lane per element."""
        rows = [min(lane // self.row_width, self.row_count - 1) for lane in range(self.lanes)]

        def expand_value(value: Value) -> Value:
            return value.broadcast_lanes(self.row_count).select_lanes(rows)

        return map_tree(expand_value, per_row)

    def select_first_column(self, value: Value) -> Value:
        """Return the first element of each row, in one lane per row."""
        return value.select_lanes(range(0, self.element_count, self.row_width))

    def reduce_rows(self, op: ArithmeticOp, value: Value) -> Value:
        """Reduce each row to one lane, in an order that depends only on `row_width`."""
        zero_lane = self.element_count
        padded_lanes = [
            row * self.row_width + k if k < self.row_width else zero_lane
            for row in range(self.row_count)
            for k in range(self.padded_width)
        ]
        padded = self.mask_tail(value).select_lanes(padded_lanes)
        return reduce_lane_groups(op, padded, self.padded_width)

    def store_row_sums(self, arg_name: str, value: Value) -> None:
        """Store the sum of each row of `value` in `arg_name`, which has one element per row."""
        dtype = self.kernel_args.operands[arg_name].dtype
        store(self.get_address(arg_name), encode_value(self.reduce_rows("add", value), dtype))

    def sum_columns(self, value: Value) -> Value:
        """Return the sum of each column, in one lane per column."""
        columns = (
            value.select_lanes(range(k, self.element_count, self.row_width))
            for k in range(self.row_width)
        )
        return build_vector([reduce_lanes("add", column) for column in columns])
