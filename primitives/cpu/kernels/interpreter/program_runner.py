"""Generates the loop that executes the instructions of one program.

LLVM copies the `switch` into the end of each instruction's code, so dispatch is threaded.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from primkey.primitives.cpu.codegen.llvm_ir import I1, I32, I64, IrValue
from primkey.primitives.trace.opcodes import (
    ARGUMENT_COUNT_REGISTER,
    CLOCK_ADDRESS,
    FRAME_REGISTER,
    HEADER_WORDS,
    LAST_USE,
    MAX_NATIVE_ARGS,
    OBJECT_COUNT,
    REGISTER_COUNT,
    WORD_BYTES,
    Opcode,
)

from .word_builder import Word, WordBuilder, to_ir_value

REJECTED = 1  # what `run_program` returns in place of an object if a guard fails
PY_EQ = 2
_COMPARISONS = {"LESS": "<", "LESS_EQUAL": "<=", "EQUAL": "==", "NOT_EQUAL": "!="}


class ProgramRunnerBuilder(WordBuilder):
    """Builds `run_program(program, frame, argument_count)`.

    That returns a new reference, 0 with an exception set, or `REJECTED`.
    """

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module, "run_program", 3)
        program, frame, argument_count = self.function.args
        self.header = self.call_function("PyByteArray_AsString", program)
        register_count = self.load_word(self.header, REGISTER_COUNT)
        register_bytes = self.mul(register_count, I64(WORD_BYTES))
        initial_values = self.add(self.header, I64(HEADER_WORDS * WORD_BYTES))
        self.registers = self.allocate_words(register_count)
        self.call_function("memcpy", self.registers, initial_values, register_bytes)
        self.store_word(self.registers, FRAME_REGISTER, frame)
        self.store_word(self.registers, ARGUMENT_COUNT_REGISTER, argument_count)
        self.owned_objects = self.allocate_words(self.load_word(self.header, OBJECT_COUNT))
        self.owned_count = self.create_variable(0)
        self.is_committed = self.create_variable(0)
        self.return_value = self.create_variable(REJECTED)
        self.next_instruction = self.create_variable(self.add(initial_values, register_bytes))
        self.fetch_block, self.exit_block, self.reject_block, self.error_block = (
            self.append_basic_block() for _ in range(4)
        )
        self.branch(self.fetch_block)
        self._emit_dispatch_loop()
        self._emit_exits()

    def _emit_dispatch_loop(self) -> None:
        unknown = self.append_basic_block()
        self.position_at_end(unknown)
        self.unreachable()
        self.position_at_end(self.fetch_block)
        self.instruction = self.load(self.next_instruction)
        switch = self.switch(self.load_word(self.instruction), unknown)
        for opcode in Opcode:
            switch.add_case(I64(int(opcode)), block := self.append_basic_block(opcode.name))
            self.position_at_end(block)
            operand_count = to_ir_value(self._get_emitter(opcode)())
            size = self.mul(self.add(operand_count, I64(1)), I64(WORD_BYTES))
            self.store(self.add(self.instruction, size), self.next_instruction)
            self.branch(self.fetch_block)

    def _get_emitter(self, opcode: Opcode) -> Callable[[], Word]:
        """Return a function that emits the instruction, and returns its number of operands."""
        if opcode <= Opcode.BIT_LENGTH:
            return partial(self._emit_arithmetic, opcode)
        if operator := _COMPARISONS.get(opcode.name.removeprefix("GUARD_")):
            return partial(self._emit_comparison_guard, operator)
        emit: Callable[[], Word] = getattr(self, f"_emit_{opcode.name.lower()}")
        return emit

    def _emit_exits(self) -> None:
        self.position_at_end(self.reject_block)
        with self.if_then(self.compare_words("!=", self.load(self.is_committed), 0)):
            self.raise_runtime_error("primkey: a host program failed after its guards had passed")
            self.store(I64(0), self.return_value)
        self.branch(self.exit_block)

        # A query that raises is traced again, which reports the error. Ctrl-C is never cleared.
        self.position_at_end(self.error_block)
        is_ordinary = self.call_for_int(
            "PyErr_ExceptionMatches", self.load_global("PyExc_Exception")
        )
        rejects = self.compare_words(">", is_ordinary, self.load(self.is_committed))
        with self.if_then(rejects):
            self.call_function("PyErr_Clear")
        self.store(self.select(rejects, I64(REJECTED), I64(0)), self.return_value)
        self.branch(self.exit_block)

        self.position_at_end(self.exit_block)
        with self.emit_range_loop(self.load(self.owned_count)) as index:
            self.call_function("Py_DecRef", self.load_word(self.owned_objects, index))
        self.ret(self.load(self.return_value))

    def _get_immediate(self, position: Word) -> IrValue:
        return self.load_word(self.instruction, self.add(to_ir_value(position), I64(1)))

    def _get_register_address(self, position: Word) -> IrValue:
        return self.add(self.registers, self._get_immediate(position))

    def _read_register(self, position: Word) -> IrValue:
        return self.load_word(self._get_register_address(position))

    def _write_result(self, value: Word) -> None:
        self.store_word(self._get_register_address(0), 0, value)

    def _write_object(self, reference: IrValue) -> None:
        """Take ownership of a new reference, which is 0 if an exception is set."""
        self._branch_if(self.compare_words("==", reference, 0), self.error_block)
        count = self.load(self.owned_count)
        self.store_word(self.owned_objects, count, reference)
        self.store(self.add(count, I64(1)), self.owned_count)
        self._write_result(reference)

    def _branch_if(self, condition: IrValue, block: ir.Block) -> None:
        with self.if_then(condition, likely=False):
            self.branch(block)

    def _require_condition(self, condition: IrValue) -> None:
        self._branch_if(self.not_(condition), self.reject_block)

    def _emit_arithmetic(self, opcode: Opcode) -> Word:
        self._write_result(
            self._apply_operator(opcode, self._read_register(1), self._read_register(2))
        )
        return 3

    def _apply_operator(self, opcode: Opcode, a: IrValue, b: IrValue) -> IrValue:
        match opcode:
            case Opcode.ADD | Opcode.SUB | Opcode.MUL:
                outcome = getattr(self, f"s{opcode.name.lower()}_with_overflow")(a, b)
                self._branch_if(self.extract_value(outcome, 1), self.reject_block)
                return self.extract_value(outcome, 0)
            case Opcode.FLOOR_DIV | Opcode.MOD:
                quotient, remainder = self._divide_floor(a, b)
                return quotient if opcode is Opcode.FLOOR_DIV else remainder
            case Opcode.SHIFT_LEFT:
                self._require_condition(self.icmp_unsigned("<", b, I64(64)))
                shifted = self.shl(a, b)
                self._require_condition(self.compare_words("==", self.ashr(shifted, b), a))
                return shifted
            case Opcode.SHIFT_RIGHT:
                self._require_condition(self.compare_words(">=", b, 0))
                return self.ashr(a, self._apply_operator(Opcode.MIN, b, I64(63)))
            case Opcode.AND | Opcode.OR | Opcode.XOR:
                return {Opcode.AND: self.and_, Opcode.OR: self.or_, Opcode.XOR: self.xor}[opcode](
                    a, b
                )
            case Opcode.MIN | Opcode.MAX:
                return self.select(
                    self.compare_words("<" if opcode is Opcode.MIN else ">", a, b), a, b
                )
            case Opcode.BIT_LENGTH:
                magnitude = self.select(self.compare_words("<", a, 0), self.neg(a), a)
                return self.sub(I64(64), self.ctlz(magnitude, I1(0)))
        return self.zext(self.compare_words(_COMPARISONS[opcode.name], a, b), I64)

    def _divide_floor(self, a: IrValue, b: IrValue) -> tuple[IrValue, IrValue]:
        """Return Python's `divmod(a, b)`. Sizes need no correction for signs, and skip it."""
        self._require_condition(self.compare_words("!=", b, 0))
        quotient, remainder = self.create_variable(0), self.create_variable(0)
        is_unsigned = self.compare_words(">=", self.or_(a, b), 0)
        with self.if_else(is_unsigned, likely=True) as (if_unsigned, if_signed):
            with if_unsigned:
                self.store(self.udiv(a, b), quotient)
                self.store(self.urem(a, b), remainder)
            with if_signed:
                is_minimum = self.compare_words("==", a, -(1 << 63))
                overflows = self.and_(is_minimum, self.compare_words("==", b, -1))
                self._branch_if(overflows, self.reject_block)
                truncated = self.srem(a, b)
                has_opposite_sign = self.compare_words("<", self.xor(truncated, b), 0)
                rounds_down = self.and_(self.compare_words("!=", truncated, 0), has_opposite_sign)
                self.store(self.sub(self.sdiv(a, b), self.zext(rounds_down, I64)), quotient)
                self.store(self.add(truncated, self.select(rounds_down, b, I64(0))), remainder)
        return self.load(quotient), self.load(remainder)

    def _emit_comparison_guard(self, operator: str) -> Word:
        self._require_condition(
            self.compare_words(operator, self._read_register(0), self._read_register(1))
        )
        return 2

    def _emit_guard_object(self) -> Word:
        actual, expected = self._read_register(0), self._read_register(1)
        with self.if_then(self.compare_words("!=", actual, expected)):
            # An object's class follows its reference count.
            classes = self.load_word(actual, 1), self.load_word(expected, 1)
            self._require_condition(self.compare_words("==", *classes))
            is_equal = self.call_for_int("PyObject_RichCompareBool", expected, actual, PY_EQ)
            self._branch_if(self.compare_words("<", is_equal, 0), self.error_block)
            self._require_condition(self.compare_words("!=", is_equal, 0))
        return 2

    def _emit_guard_word(self) -> Word:
        word = self.load_word(self.add(self._read_register(0), self._get_immediate(1)))
        masked = self.and_(word, self._get_immediate(2))
        self._require_condition(self.compare_words("==", masked, self._get_immediate(3)))
        return 4

    def _emit_move(self) -> Word:
        self._write_result(self._read_register(1))
        return 2

    def _emit_load(self) -> Word:
        self._write_result(self.load_word(self.add(self._read_register(1), self._get_immediate(2))))
        return 3

    def _emit_address(self) -> Word:
        self._write_result(self._get_register_address(1))
        return 2

    def _emit_query(self) -> Word:
        output, has_argument = self._get_register_address(0), self._get_immediate(2)
        first = self.select(
            self.compare_words("!=", has_argument, 0), self._read_register(3), output
        )
        status = self.call_for_int(self._get_immediate(1), first, output)
        self._require_condition(self.compare_words("==", status, 0))
        return 4

    def _emit_call_native(self) -> Word:
        arguments = [self._read_register(2 + index) for index in range(MAX_NATIVE_ARGS)]
        self._write_result(self.call_function(self._get_immediate(1), *arguments))
        return 2 + MAX_NATIVE_ARGS

    def _emit_call_without_gil(self) -> Word:
        thread_state = self.call_function("PyEval_SaveThread")
        operand_count = self._emit_call_native()
        self.call_function("PyEval_RestoreThread", thread_state)
        return operand_count

    def _emit_call_c_api(self) -> Word:
        arguments = self._read_register(2), self._read_register(3)
        self._write_object(self.call_function(self._get_immediate(1), *arguments))
        return 4

    def _emit_call_python(self) -> Word:
        count = self._get_immediate(2)
        items = self.allocate_words(count)
        with self.emit_range_loop(count) as index:
            self.store_word(items, index, self._read_register(self.add(index, I64(3))))
        arguments = self._read_register(1), items, count, 0
        self._write_object(self.call_function("PyObject_Vectorcall", *arguments))
        return self.add(count, I64(3))

    def _emit_build_tuple(self, boxes_items: bool = False) -> Word:
        count = self._get_immediate(1)
        self._write_object(result := self.call_function("PyTuple_New", count))
        with self.emit_range_loop(count) as index:
            item = self._read_register(self.add(index, I64(2)))
            if boxes_items:
                item = self.call_function("PyLong_FromLongLong", item)
                self._branch_if(self.compare_words("==", item, 0), self.error_block)
            else:
                self.call_function("Py_IncRef", item)
            self.call_function("PyTuple_SetItem", result, index, item)
        return self.add(count, I64(2))

    def _emit_build_int_tuple(self) -> Word:
        return self._emit_build_tuple(boxes_items=True)

    def _emit_call_subprogram(self) -> Word:
        arguments = self._read_register(1), self._read_register(2), self.registers, 0
        self._write_object(self.call_function("dispatch_call", *arguments))
        return 3

    def _emit_float_bits(self) -> Word:
        unbox = ir.Function(
            self.module, ir.FunctionType(ir.DoubleType(), [I64]), "PyFloat_AsDouble"
        )
        self._write_result(self.bitcast(self.call(unbox, [self._read_register(1)]), I64))
        return 2

    def _emit_commit(self) -> Word:
        clock = self.load_word(self.header, CLOCK_ADDRESS)
        self.store_word(clock, 0, time := self.add(self.load_word(clock), I64(1)))
        self.store_word(self.header, LAST_USE, time)
        self.store(I64(1), self.is_committed)
        return 0

    def _emit_check_status(self) -> Word:
        status = self.sext(self.trunc(self._read_register(0), I32), I64)
        with self.if_then(self.compare_words("!=", status, 0), likely=False):
            outcome = self.call_python(self._read_register(1), [], [status])
            self._branch_if(self.compare_words("==", outcome, 0), self.error_block)
            self.call_function("Py_DecRef", outcome)
            self.branch(self.exit_block)
        return 2

    def _emit_return(self) -> Word:
        self.call_function("Py_IncRef", result := self._read_register(0))
        self.store(result, self.return_value)
        self._branch_if(I1(1), self.exit_block)
        return 1
