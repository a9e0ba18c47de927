"""The interface between the PTX emitter and the compiler that receives its instructions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from primkey.primitives.codegen.values import Op, ScalarType

type Register = Any  # an MLIR SSA value


class ScalarBuilder(Protocol):
    """Emits operations on single registers."""

    def emit_constant(self, scalar_type: ScalarType, number: float) -> Register: ...

    def emit_integer_op(self, op: Op, x: Register, y: Register) -> Register: ...

    def emit_comparison(
        self, op: Op, scalar_type: ScalarType, x: Register, y: Register
    ) -> Register: ...

    def emit_select(self, condition: Register, x: Register, y: Register) -> Register: ...

    def emit_cast(self, name: str, scalar_type: ScalarType, x: Register) -> Register:
        """Convert `x` with the operation `name` of MLIR's arith dialect."""

    def emit_math_call(self, name: str, x: Register) -> Register:
        """Apply the function `name` of MLIR's math dialect, which lowers to libdevice."""

    def emit_ptx(
        self,
        text: str,
        result_types: Sequence[ScalarType],
        operands: Sequence[Register],
        is_pure: bool,
    ) -> list[Register]:
        """Emit inline PTX. In `text`, `$0`, `$1`... name the results and then the `operands`."""

    def declare_shared_memory(self) -> Register:
        """Declare the block's dynamic shared memory, and return its address."""
