"""Encodes a traced graph as a program: allocates registers, and drops unused arithmetic."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence

from .opcodes import ARGUMENT_COUNT_REGISTER, FRAME_REGISTER, WORD_BYTES, Opcode
from .symbolic import EVALUATORS, Graph

_CREATES_OBJECT = frozenset(
    (
        Opcode.CALL_C_API,
        Opcode.CALL_PYTHON,
        Opcode.BUILD_TUPLE,
        Opcode.BUILD_INT_TUPLE,
        Opcode.CALL_SUBPROGRAM,
    )
)
_HAS_NO_RESULT = frozenset(
    (
        Opcode.GUARD_LESS,
        Opcode.GUARD_LESS_EQUAL,
        Opcode.GUARD_EQUAL,
        Opcode.GUARD_NOT_EQUAL,
        Opcode.GUARD_OBJECT,
        Opcode.GUARD_WORD,
        Opcode.CHECK_STATUS,
        Opcode.RETURN,
    )
)
# The number of register operands that precede the immediates. In all others, none does.
_LEADING_REGISTERS = {Opcode.GUARD_WORD: 1, Opcode.LOAD: 1, Opcode.CALL_PYTHON: 1}


class Assembler:
    """Encodes one program. `parent_offsets` has the registers of the nodes that its parent set."""

    def __init__(self, graph: Graph, parent_offsets: Mapping[int, int]) -> None:
        self.graph = graph
        self.parent_offsets = parent_offsets
        self.offsets: dict[int, int] = {}  # from a node's index to its register's byte offset
        self.registers = [0] * (max(FRAME_REGISTER, ARGUMENT_COUNT_REGISTER) + 1)
        self.instructions: list[int] = []
        self.object_count = 0
        self.struct_offsets: dict[int, int] = {}  # from an ADDRESS node to its first field
        self.result_offsets: dict[int, int] = {}  # from a node to the field that is its register

    def encode_program(self, effects: Sequence[int], clock_address: int) -> bytes:
        """Return the program that runs the graph's checks, and then the nodes `effects`."""
        for index in effects:
            if self.graph.nodes[index].opcode is Opcode.ADDRESS:
                self._allocate_struct(index)
        for index in self.graph.checks:
            self._emit_node(index)
        # An overflow rejects the call, so arithmetic precedes COMMIT unless it needs an effect.
        visited: set[int] = set()
        for index in effects:
            self._emit_early_operands(index, visited)
        self.instructions.append(Opcode.COMMIT)
        for index in effects:
            self._emit_node(index)
        header = [0, clock_address, len(self.registers), self.object_count]
        return array("q", header + self.registers + self.instructions).tobytes()

    def _emit_early_operands(self, index: int, visited: set[int]) -> None:
        for operand in self.graph.nodes[index].operands:
            if self.graph.values[operand] is not None:
                if self.graph.nodes[operand].opcode in EVALUATORS:
                    self._emit_node(operand)
            elif operand not in visited and operand not in self.parent_offsets:
                visited.add(operand)
                self._emit_early_operands(operand, visited)

    def _allocate_register(self, initial_value: int = 0) -> int:
        self.registers.append(initial_value)
        return (len(self.registers) - 1) * WORD_BYTES

    def _allocate_struct(self, index: int) -> None:
        """Allocate adjacent registers for a struct's fields, which are then computed in place."""
        self.struct_offsets[index] = len(self.registers) * WORD_BYTES
        for field in self.graph.nodes[index].operands:
            opcode, _, immediates = self.graph.nodes[field]
            offset = self._allocate_register(immediates[0] if opcode is None else 0)
            self.result_offsets.setdefault(field, offset)

    def _allocate_result(self, index: int) -> int:
        return self.result_offsets.get(index) or self._allocate_register()

    def _emit_node(self, index: int) -> int:
        """Emit a node after its operands, once, and return the offset of its register."""
        if (offset := self.offsets.get(index)) is not None:
            return offset
        opcode, operands, immediates = self.graph.nodes[index]
        if opcode is None:
            offset = self._allocate_register(immediates[0])
        elif index in self.parent_offsets:
            offset, frame = self._allocate_result(index), FRAME_REGISTER * WORD_BYTES
            self.instructions += Opcode.LOAD, offset, frame, self.parent_offsets[index]
        elif opcode is Opcode.MOVE:  # names a register that the interpreter fills
            offset = immediates[0] * WORD_BYTES
        elif opcode is Opcode.ADDRESS:
            offset = self._emit_struct(index)
        else:
            sources = [*map(self._emit_node, operands)]
            offset = 0 if opcode in _HAS_NO_RESULT else self._allocate_result(index)
            results = () if opcode in _HAS_NO_RESULT else (offset,)
            split = _LEADING_REGISTERS.get(opcode, 0)
            self.instructions += opcode, *results, *sources[:split], *immediates, *sources[split:]
            self.object_count += opcode in _CREATES_OBJECT
        self.offsets[index] = offset
        return offset

    def _emit_struct(self, index: int) -> int:
        """Fill the fields of the struct `index`, and return the register with its address."""
        start = self.struct_offsets[index]
        for position, field in enumerate(self.graph.nodes[index].operands):
            if self.graph.nodes[field].opcode is not None:
                offset = start + position * WORD_BYTES
                if (source := self._emit_node(field)) != offset:
                    self.instructions += Opcode.MOVE, offset, source
        address = self._allocate_result(index)
        self.instructions += Opcode.ADDRESS, address, start
        return address
