"""Masked loads and stores of one vector of elements from each argument of a kernel."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from primkey.primitives.keys import Access

from .conversions import encode_value, get_storage_type
from .kernel_args import KernelArgs
from .values import MemorySpace, Value, load, mask_lanes, store


class Coord(NamedTuple):
    """The index (i, j, k) of a vector's first element; `Pattern` defines the three axes.

    Only the first `valid_lanes` lanes are in bounds. None means that all are.
    """

    i: Value
    j: Value
    k: Value
    valid_lanes: Value | None


class FragmentIO:
    """Loads and stores `lanes` contiguous elements at `coord`.

    Attributes:
        non_temporal_args: The names of the outputs that are written with non-temporal stores.
        loaded_bits: The raw bits of each argument loaded so far, so that each is loaded once. A
            kernel adds entries for the data that it holds in registers or shared memory.
        hoisted_values: The converted values of arguments that a kernel loaded outside its loops.
        input_bits: The result of `Prologue.compute_input_bits`, once it is computed or loaded.
    """

    def __init__(
        self,
        kernel_args: KernelArgs,
        coord: Coord,
        lanes: int,
        non_temporal_args: Container[str] = (),
    ) -> None:
        self.kernel_args = kernel_args
        self.kernel = kernel_args.kernel
        self.coord = coord
        self.lanes = lanes
        self.non_temporal_args = non_temporal_args
        self.loaded_bits: dict[str, Value] = {}
        self.hoisted_values: dict[str, Value] = {}
        self.input_bits: Value | None = None
        self._masked_values: list[Value] = []  # known to be zero in the out-of-bounds lanes

    def get_address(self, arg_name: str) -> Value:
        """Return the address of the fragment's first element in `arg_name`."""
        return self.kernel_args.get_address(arg_name, self.coord.i, self.coord.j, self.coord.k)

    def load_bits(self, arg_name: str, space: MemorySpace = "read_only") -> Value:
        """Load the raw bits of `arg_name`: one lane if it is broadcast along k."""
        if arg_name not in self.loaded_bits:
            operand = self.kernel_args.operands[arg_name]
            lanes = self.lanes if operand.access is Access.contiguous else 1
            storage_type = get_storage_type(operand.dtype)
            self.loaded_bits[arg_name] = load(
                self.get_address(arg_name), storage_type, lanes, self.coord.valid_lanes, space
            )
        return self.loaded_bits[arg_name]

    def load_value(self, arg_name: str) -> Value:
        """Load the tensor or scalar `arg_name`, converted to the compute type."""
        operand = self.kernel_args.operands[arg_name]
        if operand.access is Access.number:
            return self.kernel_args.get_scalar(arg_name)
        if arg_name in self.hoisted_values:
            return self.hoisted_values[arg_name]
        return self.kernel_args.decode_bits(arg_name, self.load_bits(arg_name))

    def store_bits(self, arg_name: str, bits: Value) -> None:
        """Store `bits`, which already have the data type of `arg_name`."""
        space: MemorySpace = "non_temporal" if arg_name in self.non_temporal_args else "global"
        store(self.get_address(arg_name), bits, self.coord.valid_lanes, space)

    def store_value(self, arg_name: str, value: Value) -> None:
        """Round `value` to the data type of `arg_name`, and store it."""
        dtype = self.kernel_args.operands[arg_name].dtype
        self.store_bits(arg_name, encode_value(value.broadcast_lanes(self.lanes), dtype))

    def mask_tail(self, value: Value) -> Value:
        """Zero the out-of-bounds lanes of `value`, as is needed before a reduction.

        Those lanes load as 0, so after centering they hold -mean.
        """
        if not any(value is masked for masked in self._masked_values):
            value = mask_lanes(self.coord.valid_lanes, value.broadcast_lanes(self.lanes))
            self._masked_values.append(value)
        return value
