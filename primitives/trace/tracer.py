"""Records what a host program does besides arithmetic: reading memory, and calling functions.

A *query* has no side effect. It runs while tracing too, so traced code can branch on its result.
A *call* is a side effect. It is only recorded, and runs after all of the program's guards.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, cast

from .assembler import Assembler
from .opcodes import ARGUMENT_COUNT_REGISTER, FRAME_REGISTER, MAX_NATIVE_ARGS, WORD_BYTES, Opcode
from .program_table import CLOCK_ADDRESS, SUBPROGRAM_POOL, Program, ProgramTable
from .symbolic import CURRENT_GRAPH, EVALUATORS, Graph, Node, SymInt, select_value, specialize_value

OBJECT_HEADER_BYTES = object.__basicsize__
TYPE_OFFSET = OBJECT_HEADER_BYTES - WORD_BYTES
_ALL_BITS = -1


class ObjectRef(NamedTuple):
    """A Python object that differs between calls, by its address."""

    address: int


def get_function_address(function: object) -> int:
    """Return the address of a ctypes function."""
    return ctypes.cast(cast(ctypes.c_void_p, function), ctypes.c_void_p).value or 0


@cache
def _find_c_api(name: str) -> int:
    return get_function_address(getattr(ctypes.pythonapi, name))


def _read_word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


@cache
def _bind_native(function: int, argument_count: int) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)(function)


class Tracer(Graph):
    """Builds one program. In arguments for Python, a `SymInt` becomes an `int`, an `ObjectRef` its
    object, a plain tuple a tuple of such arguments, and anything else is passed as it is.
    """

    def __init__(self) -> None:
        super().__init__()
        self._effects: list[int] = []
        self._referents: list[object] = []
        self._examples: list[object] = []  # keeps the results of queries alive while tracing
        self._parent_offsets: dict[int, int] = {}
        self._offsets: dict[int, int] = {}

    @contextmanager
    def activate(self) -> Iterator[Tracer]:
        """Make this the graph that symbolic integers record into."""
        token = CURRENT_GRAPH.set(self)
        try:
            yield self
        finally:
            CURRENT_GRAPH.reset(token)
            self._examples.clear()

    def build_program(self, result: object = None) -> Program:
        """Return the finished program, which returns `result`."""
        self._record_node(Opcode.RETURN, [self._box_value(result, True)], (), None, True)
        assembler = Assembler(self, self._parent_offsets)
        program = Program(assembler.encode_program(self._effects, CLOCK_ADDRESS))
        # A subprogram's table refers to this tracer, so keeping the referents would make a cycle.
        program.referents, self._referents = self._referents, []
        self._offsets = assembler.offsets
        return program

    def keep_alive(self, value: object) -> int:
        """Return the address of `value`, which the program keeps alive."""
        self._referents.append(value)
        return id(value)

    def _record_node(
        self,
        opcode: Opcode,
        operands: Sequence[int],
        immediates: tuple[int, ...],
        value: int | None,
        is_effect: bool,
    ) -> int:
        node = Node(opcode, tuple(map(self.get_index, operands)), immediates)
        index = self.add_node(node, value)
        (self._effects if is_effect else self.checks).append(index)
        return cast(int, SymInt(index))

    def _is_pending(self, value: int) -> bool:
        return isinstance(value, SymInt) and self.values[value.index] is None

    # Memory

    def load_arguments(self, frame_address: int, count: int) -> list[ObjectRef]:
        """Return the `count` arguments of the call, whose addresses are at `frame_address`."""
        frame = self._record_node(Opcode.MOVE, (), (FRAME_REGISTER,), frame_address, False)
        specialize_value(
            self._record_node(Opcode.MOVE, (), (ARGUMENT_COUNT_REGISTER,), count, False)
        )
        return [ObjectRef(self.load_word(frame, index * WORD_BYTES)) for index in range(count)]

    def load_word(self, address: int, offset: int = 0) -> int:
        """Return the 64-bit word at `address + offset`."""
        is_pending = self._is_pending(address)
        value = None if is_pending else _read_word(self.get_value(address) + offset)
        return self._record_node(Opcode.LOAD, [address], (offset,), value, is_pending)

    def load_words(self, address: int, count: int) -> tuple[int, ...]:
        """Return the `count` words at `address`."""
        return tuple(self.load_word(address, index * WORD_BYTES) for index in range(count))

    def guard_word(self, address: int, offset: int = 0, mask: int = _ALL_BITS) -> int:
        """Return the bits `mask` of the word at `address + offset`, and guard that they stay."""
        expected = _read_word(self.get_value(address) + offset) & mask
        self._record_node(Opcode.GUARD_WORD, [address], (offset, mask, expected), None, False)
        return expected

    def build_struct(self, words: Sequence[int]) -> int:
        """Return the address of `words` in memory that lasts until the program ends.

        A callee may overwrite only constant words: any other may be the register of its value.
        """
        return self._record_node(Opcode.ADDRESS, words, (), None, True)

    # C functions, given by address, whose arguments and results are 64-bit integers

    def query_native(self, function: int, *arguments: int) -> int:
        """Return `function(*arguments)`."""
        value = _bind_native(function, len(arguments))(*map(self.get_value, arguments))
        return self._record_node(
            Opcode.CALL_NATIVE, _pad_args(arguments), (function,), value, False
        )

    def query_output(self, function: int, *arguments: int) -> int:
        """Return what `int function([argument,] T* output)` stores, zero-extended to 64 bits.

        It must return 0. If the argument is the result of a call, this runs after that call.
        """
        value, is_pending = None, any(map(self._is_pending, arguments))
        if not is_pending:
            output = ctypes.c_int64()
            values = *map(self.get_value, arguments), ctypes.addressof(output)
            if status := _bind_native(function, len(values))(*values) & 0xFFFFFFFF:
                raise RuntimeError(f"a native query failed with status {status}")
            value = output.value
        immediates = function, len(arguments)
        return self._record_node(Opcode.QUERY, arguments or [0], immediates, value, is_pending)

    def call_native(self, function: int, *arguments: int, release_gil: bool = False) -> int:
        """Record `function(*arguments)`. Only the low half of a 32-bit result is defined."""
        opcode = Opcode.CALL_WITHOUT_GIL if release_gil else Opcode.CALL_NATIVE
        return self._record_node(opcode, _pad_args(arguments), (function,), None, True)

    def check_status(self, status: int, handler: Callable[[int], None]) -> None:
        """Record `if status: handler(status)`. Unless that raises, the call is dispatched again."""
        self._record_node(Opcode.CHECK_STATUS, [status, self.keep_alive(handler)], (), None, True)

    # Python objects

    def get_example(self, reference: ObjectRef) -> object:
        """Return the object of `reference` in the call being traced."""
        return ctypes.cast(self.get_value(reference.address), ctypes.py_object).value

    def select_object(self, condition: bool, if_true: object, if_false: object) -> ObjectRef:
        """Return one of two constant objects without a branch. `condition` is 0 or 1."""
        return ObjectRef(select_value(condition, *map(self.keep_alive, (if_true, if_false))))

    def guard_class(self, reference: ObjectRef) -> None:
        """Guard that the object's class stays the same."""
        self.keep_alive(type(self.get_example(reference)))
        self.guard_word(reference.address, TYPE_OFFSET)

    def guard_object(self, reference: ObjectRef) -> object:
        """Return the immutable object of `reference`, and guard its class and value."""
        expected = self.get_example(reference)
        operands = [reference.address, self.keep_alive(expected)]
        self._record_node(Opcode.GUARD_OBJECT, operands, (), None, False)
        return expected

    def query_length(self, container: ObjectRef) -> int:
        """Return `len(container)`, of a built-in container whose class is guarded."""
        return self.query_native(_find_c_api("PyObject_Size"), container.address)

    def query_item(self, container: ObjectRef, key: object) -> ObjectRef:
        """Return `container[key]`."""
        item = cast(dict[object, object], self.get_example(container))[key]
        return self._query_c_api("PyObject_GetItem", container.address, key, item)

    def query_ints(self, sequence: ObjectRef, count: int) -> tuple[int, ...]:
        """Return the items of a tuple that is known to hold `count` integers."""
        return tuple(self.unbox_int(self.query_item(sequence, index)) for index in range(count))

    def query_attribute(self, owner: object, name: str) -> ObjectRef:
        """Return `getattr(owner, name)`."""
        if isinstance(owner, ObjectRef) and self._is_pending(owner.address):
            return self.call_python(getattr, owner, name)
        value = getattr(self._get_example_argument(owner), name)
        return self._query_c_api("PyObject_GetAttr", self._box_value(owner, False), name, value)

    def _query_c_api(self, function: str, address: int, key: object, result: object) -> ObjectRef:
        self._examples.append(result)
        operands, immediates = [address, self.keep_alive(key)], (_find_c_api(function),)
        return ObjectRef(
            self._record_node(Opcode.CALL_C_API, operands, immediates, id(result), False)
        )

    def query_python(self, function: Callable[..., object], *arguments: object) -> ObjectRef:
        """Return `function(*arguments)`. A later call in which that raises is traced again."""
        result = function(*map(self._get_example_argument, arguments))
        self._examples.append(result)
        operands = [self._box_value(each, False) for each in (function, *arguments)]
        count = (len(arguments),)
        return ObjectRef(self._record_node(Opcode.CALL_PYTHON, operands, count, id(result), False))

    def call_python(self, function: object, *arguments: object) -> ObjectRef:
        """Record `function(*arguments)`."""
        operands = [self._box_value(each, True) for each in (function, *arguments)]
        return ObjectRef(
            self._record_node(Opcode.CALL_PYTHON, operands, (len(arguments),), None, True)
        )

    def unbox_int(self, reference: ObjectRef) -> int:
        """Return the value of an object that is known to be an `int` of at most 64 bits."""
        unbox = self.call_native if self._is_pending(reference.address) else self.query_native
        return unbox(_find_c_api("PyLong_AsLongLong"), reference.address)

    def unbox_float_bits(self, reference: ObjectRef) -> int:
        """Return the bits of an object that is known to be a `float`."""
        bits = convert_to_bits(cast(float, self.get_example(reference)))
        return self._record_node(Opcode.FLOAT_BITS, [reference.address], (), bits, False)

    def _get_example_argument(self, argument: object) -> object:
        if isinstance(argument, ObjectRef):
            return self.get_example(argument)
        if type(argument) is tuple:
            return tuple(map(self._get_example_argument, argument))
        return self.get_value(cast(int, argument))

    def _box_value(self, argument: object, is_effect: bool) -> int:
        """Return the address of the object that `argument` stands for."""
        if isinstance(argument, ObjectRef):
            return argument.address
        if not _is_dynamic(argument):
            return self.keep_alive(argument)
        if not isinstance(argument, tuple):
            immediates = (_find_c_api("PyLong_FromLongLong"),)
            operands = [cast(int, argument), 0]
            return self._record_node(Opcode.CALL_C_API, operands, immediates, None, is_effect)
        if all(type(item) in (int, SymInt) for item in argument):
            return self._record_node(
                Opcode.BUILD_INT_TUPLE, argument, (len(argument),), None, is_effect
            )
        items = [self._box_value(item, is_effect) for item in argument]
        return self._record_node(Opcode.BUILD_TUPLE, items, (len(items),), None, is_effect)

    # Subprograms

    def call_subprogram(self, key: int, trace_body: Callable[[Tracer], None]) -> None:
        """Record a call of the program that `trace_body` leaves.

        `trace_body` runs when no program under `key` accepts a call. It continues this trace, so it
        may use any earlier value, and may branch even on the results of calls.
        """
        node_count = len(self.nodes)

        def trace_subprogram(_: object, frame_address: int, __: int) -> Program:
            offsets = {
                index: offset
                for index, offset in self._offsets.items()
                if index < node_count and self.nodes[index].opcode not in (None, *EVALUATORS)
            }
            with Tracer().activate() as child:
                child._parent_offsets = offsets
                child.inherit_nodes(
                    self, lambda n: _read_word(frame_address + offsets[n]) if n in offsets else None
                )
                trace_body(child)
                return child.build_program()

        table = ProgramTable(trace_subprogram, SUBPROGRAM_POOL)
        operands = [self.keep_alive(table.native_state), self._box_value(key, True)]
        self._record_node(Opcode.CALL_SUBPROGRAM, operands, (), None, True)


def convert_to_bits(number: float) -> int:
    """Return the bits of `number` as a float64."""
    return ctypes.c_int64.from_buffer(ctypes.c_double(number)).value


def _is_dynamic(argument: object) -> bool:
    if type(argument) is tuple:
        return any(map(_is_dynamic, argument))
    return isinstance(argument, (SymInt, ObjectRef))


def _pad_args(arguments: Sequence[int]) -> list[int]:
    return [*arguments, *[0] * (MAX_NATIVE_ARGS - len(arguments))]
