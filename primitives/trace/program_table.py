"""Tables of host programs by key, and the pools that evict their least recently used programs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary, ref

from .opcodes import LAST_USE, WORD_BYTES

_EVICTED_FRACTION = 16  # each sort evicts this fraction of a full pool

_clock = ctypes.c_int64()
CLOCK_ADDRESS = ctypes.addressof(_clock)


class Program(bytearray):
    """The words of a program, with the `referents` whose addresses are among them."""

    referents: list[object]
    table: ref[_ProgramLists]
    key: Hashable

    def get_last_use(self) -> int:
        """Return the clock's value when the program last passed its guards."""
        return ctypes.c_int64.from_buffer(self, LAST_USE * WORD_BYTES).value


class _ProgramLists(dict[Hashable, list[Program]]):
    """Unlike a plain dictionary, it can have weak references."""


class ProgramPool:
    """Keeps at most `capacity` programs in its tables.

    It needs no lock, as a race between threads costs at most one more trace.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._programs: WeakValueDictionary[int, Program] = WeakValueDictionary()

    def list_programs(self) -> list[Program]:
        """Return the programs in the pool's tables."""
        references = self._programs.valuerefs()
        return [program for reference in references if (program := reference()) is not None]

    def add_program(self, table: _ProgramLists, key: Hashable, program: Program) -> None:
        """Make `program` the first under `key`, after evicting some if the pool is full."""
        if len(self._programs) >= self.capacity:
            by_last_use = sorted(self.list_programs(), key=Program.get_last_use)
            for unused in by_last_use[: self.capacity // _EVICTED_FRACTION + 1]:
                self.remove_program(unused)
        program.table, program.key = ref(table), key
        table[key] = [program, *table.get(key, ())]
        self._programs[id(program)] = program

    def remove_program(self, program: Program) -> None:
        """Remove `program` from its table. A list never shrinks: the interpreter may be in it."""
        self._programs.pop(id(program), None)
        if (table := program.table()) is not None:
            if others := [each for each in table.get(program.key, ()) if each is not program]:
                table[program.key] = others
            else:
                table.pop(program.key, None)


# A signature's program keeps its graph, about 50 KB. A subprogram takes about 5 KB.
SIGNATURE_POOL, SUBPROGRAM_POOL = ProgramPool(2048), ProgramPool(8192)


class ProgramTable:
    """The programs under each key, which the interpreter tries in turn.

    If none accepts a call, it runs `trace_call(key, frame_address, argument_count)`. That returns
    a program for the call, or None to make None the call's result.
    """

    def __init__(
        self, trace_call: Callable[[Hashable, int, int], Program | None], pool: ProgramPool
    ) -> None:
        programs = _ProgramLists()

        def handle_miss(key: Hashable, frame_address: int, argument_count: int) -> Program | None:
            if (program := trace_call(key, frame_address, argument_count)) is not None:
                pool.add_program(programs, key, program)
            return program

        self.native_state = (programs, handle_miss)


def count_programs() -> int:
    """Return the number of programs in all tables."""
    return len(SIGNATURE_POOL.list_programs()) + len(SUBPROGRAM_POOL.list_programs())


def clear_programs() -> None:
    """Make every call be traced again, after a change to something that no guard covers."""
    for pool in (SIGNATURE_POOL, SUBPROGRAM_POOL):
        for program in pool.list_programs():
            pool.remove_program(program)
