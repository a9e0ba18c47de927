"""Generates the interpreter's entry, which finds a program that accepts a call or traces one."""

from __future__ import annotations

from llvmlite import ir

from primkey.primitives.cpu.codegen.llvm_ir import I64, IrValue
from primkey.primitives.trace.opcodes import ENTRY_SYMBOL, WORD_BYTES

from .program_runner import REJECTED, ProgramRunnerBuilder
from .word_builder import WordBuilder

MAX_TRACE_ATTEMPTS = 16
PROMOTION_MIN_INDEX = 4  # a program found this far into its list moves halfway to the front


def _build_dispatch(module: ir.Module) -> None:
    """Build `dispatch_call(state, key, frame, argument_count)` for a table's `native_state`."""
    builder = WordBuilder(module, "dispatch_call", 4)
    state, key, frame, argument_count = builder.function.args
    call, compare = builder.call_function, builder.compare_words

    def run_and_release(program: IrValue) -> IrValue:
        result = call("run_program", program, frame, argument_count)
        call("Py_DecRef", program)
        return result

    # Anything that a program calls may replace this list or reorder it, but never resizes it.
    programs = call("PyDict_GetItemWithError", call("PyTuple_GetItem", state, 0), key)
    with builder.if_then(compare("!=", programs, 0), likely=True):
        call("Py_IncRef", programs)
        with builder.emit_range_loop(call("PyList_Size", programs)) as index:
            call("Py_IncRef", program := call("PyList_GetItem", programs, index))
            result = run_and_release(program)
            with builder.if_then(compare("!=", result, REJECTED), likely=True):
                with builder.if_then(compare(">=", index, PROMOTION_MIN_INDEX), likely=False):
                    _swap_items(builder, programs, index, builder.ashr(index, I64(1)))
                call("Py_DecRef", programs)
                builder.ret(result)
        call("Py_DecRef", programs)

    with builder.emit_range_loop(MAX_TRACE_ATTEMPTS):
        handle_miss = call("PyTuple_GetItem", state, 1)
        program = builder.call_python(handle_miss, [key], [frame, argument_count])
        is_none = compare("==", program, builder.get_global_address("_Py_NoneStruct"))
        with builder.if_then(builder.or_(is_none, compare("==", program, 0))):
            builder.ret(program)
        result = run_and_release(program)
        with builder.if_then(compare("!=", result, REJECTED)):
            builder.ret(result)
    builder.raise_runtime_error("primkey: a call's arguments keep changing while it is validated")
    builder.ret(I64(0))


def _swap_items(builder: WordBuilder, items: IrValue, first: IrValue, second: IrValue) -> None:
    """Swap the items `first` and `second` of the list `items`."""
    values = [builder.call_function("PyList_GetItem", items, index) for index in (first, second)]
    for value in values:
        builder.call_function("Py_IncRef", value)
    for index, value in zip((second, first), values, strict=True):
        builder.call_function("PyList_SetItem", items, index, value)


def build_module() -> ir.Module:
    """Return the interpreter. Its entry is a `METH_FASTCALL` function of a key and arguments."""
    module = ir.Module("interpreter")
    ProgramRunnerBuilder(module)
    _build_dispatch(module)
    builder = WordBuilder(module, ENTRY_SYMBOL, 3)
    state, arguments, count = builder.function.args
    with builder.if_then(builder.compare_words("==", count, 0), likely=False):
        builder.raise_runtime_error("primkey: an entry needs a key as its first argument")
        builder.ret(I64(0))
    frame, argument_count = builder.add(arguments, I64(WORD_BYTES)), builder.sub(count, I64(1))
    key = builder.load_word(arguments)
    builder.ret(builder.call_function("dispatch_call", state, key, frame, argument_count))
    return module
