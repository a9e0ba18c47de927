"""The instruction set and binary layout of a host program, shared with its interpreter.

A program is an array of 64-bit words: a header, the initial values of its registers, and its
instructions. An instruction is its opcode and its operands. An operand is the byte offset of a
register, unless its name below is in angle brackets, which marks an immediate value.
"""

from enum import IntEnum, auto

WORD_BYTES = 8
# The header's words. The interpreter writes the time of last use, from the counter at the clock.
LAST_USE, CLOCK_ADDRESS, REGISTER_COUNT, OBJECT_COUNT, HEADER_WORDS = range(5)
# The interpreter fills these two registers: the address of the call's arguments, or of the parent
# program's registers, and the number of arguments.
FRAME_REGISTER, ARGUMENT_COUNT_REGISTER = 0, 1
MAX_NATIVE_ARGS = 6
ENTRY_SYMBOL = "primkey_dispatch_call"


class Opcode(IntEnum):
    """A failed guard rejects the call, and the interpreter tries the next program."""

    # result, a, b, with Python's semantics. An overflow or a zero divisor rejects the call.
    ADD = 0
    SUB = auto()
    MUL = auto()
    FLOOR_DIV = auto()
    MOD = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    MIN = auto()
    MAX = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    BIT_LENGTH = auto()  # of a; b is ignored

    # a, b
    GUARD_LESS = auto()
    GUARD_LESS_EQUAL = auto()
    GUARD_EQUAL = auto()
    GUARD_NOT_EQUAL = auto()
    GUARD_OBJECT = auto()  # a is b, or has b's class and equals it
    GUARD_WORD = auto()  # address, <offset>, <mask>, <expected>: for a word in memory

    MOVE = auto()  # result, a
    LOAD = auto()  # result, address, <offset>
    ADDRESS = auto()  # result, a: the address of that register

    # Calls of C functions that take and return 64-bit integers.
    QUERY = auto()  # result, <function>, <count>, a: function([a,] &result), which must return 0
    CALL_NATIVE = auto()  # result, <function>, six arguments
    CALL_WITHOUT_GIL = auto()  # the same

    # These create objects, which the program owns until it ends. An exception before COMMIT
    # rejects the call, and one after it propagates.
    CALL_C_API = auto()  # result, <function>, a, b
    CALL_PYTHON = auto()  # result, callable, <count>, arguments
    BUILD_TUPLE = auto()  # result, <count>, objects
    BUILD_INT_TUPLE = auto()  # result, <count>, integers
    CALL_SUBPROGRAM = auto()  # result, table, key

    FLOAT_BITS = auto()  # result, a: the bits of a float object
    COMMIT = auto()  # the guards have passed, and side effects follow
    CHECK_STATUS = auto()  # status, handler: unless 0, calls handler(status) and rejects the call
    RETURN = auto()  # object
