"""An LLVM IR builder for functions whose values, pointers included, are all 64-bit integers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from primkey.primitives.cpu.codegen.llvm_ir import I8, I32, I64, IrValue

type Word = IrValue | int  # a run-time value or a constant


class WordBuilder(ir.IRBuilder):  # type: ignore[misc]
    """Builds one function of 64-bit integers."""

    def __init__(self, module: ir.Module, name: str, argument_count: int) -> None:
        super().__init__(_declare_function(module, name, argument_count).append_basic_block())

    def load_word(self, address: IrValue, index: Word = 0) -> IrValue:
        return self.load(self._get_pointer(address, index))

    def store_word(self, address: IrValue, index: Word, value: Word) -> None:
        self.store(to_ir_value(value), self._get_pointer(address, index))

    def _get_pointer(self, address: IrValue, index: Word) -> IrValue:
        return self.gep(self.inttoptr(address, I64.as_pointer()), [to_ir_value(index)])

    def allocate_words(self, count: Word) -> IrValue:
        return self.ptrtoint(self.alloca(I64, count), I64)

    def create_variable(self, value: Word) -> IrValue:
        with self.goto_block(self.function.entry_basic_block):
            self.position_at_start(self.function.entry_basic_block)
            variable = self.alloca(I64)
        self.store(to_ir_value(value), variable)
        return variable

    def compare_words(self, operator: str, a: IrValue, b: Word) -> IrValue:
        return self.icmp_signed(operator, a, to_ir_value(b))

    def call_function(self, function: str | IrValue, *arguments: Word) -> IrValue:
        """Call a function by its name or address."""
        if isinstance(function, str):
            callee = _declare_function(self.module, function, len(arguments))
        else:
            signature = ir.FunctionType(I64, [I64] * len(arguments))
            callee = self.inttoptr(function, signature.as_pointer())
        return self.call(callee, [*map(to_ir_value, arguments)])

    def call_for_int(self, function: str | IrValue, *arguments: Word) -> IrValue:
        """Call a function that returns a C `int`."""
        return self.sext(self.trunc(self.call_function(function, *arguments), I32), I64)

    def load_global(self, name: str) -> IrValue:
        return self.load_word(self.get_global_address(name))

    def get_global_address(self, name: str) -> IrValue:
        variable = self.module.globals.get(name) or ir.GlobalVariable(self.module, I64, name)
        return self.ptrtoint(variable, I64)

    @contextmanager
    def emit_range_loop(self, stop: Word) -> Iterator[IrValue]:
        """Emit a loop whose index counts from 0 to `stop`, exclusive."""
        counter = self.create_variable(0)
        header, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(header)
        self.position_at_end(header)
        index = self.load(counter)
        self.cbranch(self.compare_words("<", index, stop), body, end)
        self.position_at_end(body)
        yield index
        self.store(self.add(index, I64(1)), counter)
        self.branch(header)
        self.position_at_end(end)

    def call_python(
        self, function: IrValue, objects: Sequence[IrValue], integers: Sequence[IrValue]
    ) -> IrValue:
        """Emit `function(*objects, *integers)`, which gives a new reference or 0.

        If an exception is already set, that is 0, and `function` is not called.
        """
        boxed = [self.call_function("PyLong_FromLongLong", integer) for integer in integers]
        count = len(objects) + len(boxed)
        arguments = self.allocate_words(count)
        for index, argument in enumerate([*objects, *boxed]):
            self.store_word(arguments, index, argument)
        result = self.create_variable(0)
        with self.if_then(self.compare_words("==", self.call_function("PyErr_Occurred"), 0)):
            self.store(
                self.call_function("PyObject_Vectorcall", function, arguments, count, 0), result
            )
        for argument in boxed:
            self.call_function("Py_DecRef", argument)
        return self.load(result)

    def raise_runtime_error(self, message: str) -> None:
        data = bytearray(message.encode() + b"\0")
        constant = ir.Constant(ir.ArrayType(I8, len(data)), data)
        text = ir.GlobalVariable(self.module, constant.type, self.module.get_unique_name("message"))
        text.initializer, text.global_constant, text.linkage = constant, True, "private"
        error = self.load_global("PyExc_RuntimeError")
        self.call_function("PyErr_SetString", error, self.ptrtoint(text, I64))


def to_ir_value(word: Word) -> IrValue:
    return I64(word) if isinstance(word, int) else word


def _declare_function(module: ir.Module, name: str, argument_count: int) -> ir.Function:
    signature = ir.FunctionType(I64, [I64] * argument_count)
    return module.globals.get(name) or ir.Function(module, signature, name)
