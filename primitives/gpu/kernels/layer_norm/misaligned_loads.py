"""Loads the `staged` inputs of a `realigned` variant, which may start between vector boundaries."""

from __future__ import annotations

from collections.abc import Container

from primkey.primitives.codegen.conversions import get_storage_type
from primkey.primitives.codegen.fragment import Coord, Fragment
from primkey.primitives.codegen.kernel_args import KernelArgs
from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    MemorySpace,
    Value,
    build_vector,
    load,
)


class MisalignedFragment(Fragment):
    """A fragment that loads `misaligned_args` item by item, and accesses all else in vectors.

    A warp's loads after the first hit L1. Shifting the aligned words that cover a vector measured
    no faster.
    """

    def __init__(
        self, kernel_args: KernelArgs, coord: Coord, lanes: int, misaligned_args: Container[str]
    ) -> None:
        super().__init__(kernel_args, coord, lanes)
        self._misaligned_args = misaligned_args

    def load_bits(self, arg_name: str, space: MemorySpace = "read_only") -> Value:
        if arg_name in self._misaligned_args and arg_name not in self.loaded_bits:
            self.loaded_bits[arg_name] = self._load_items(arg_name, space)
        return super().load_bits(arg_name, space)

    def _load_items(self, arg_name: str, space: MemorySpace) -> Value:
        storage_type = get_storage_type(self.kernel_args.operands[arg_name].dtype)
        item_bytes = SCALAR_TYPE_BYTES[storage_type]
        address = self.get_address(arg_name)
        items = [
            load(address + lane * item_bytes, storage_type, 1, self.coord.valid_lanes, space)
            for lane in range(self.lanes)
        ]
        if item_bytes >= 4:
            return build_vector(items)
        fields = build_vector([item.convert("extend", "i32") for item in items])
        return fields.convert("truncate", storage_type)
