"""Reads a code object: a digest without line numbers or paths, and the names that it uses."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

import xxhash

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_IGNORED_OPERATIONS = ("EXTENDED_ARG", "NOP", "PUSH_NULL")


class Reference(NamedTuple):
    """A read of the variable `name`, and then of each of `attributes`, as in `a.b.c`."""

    name: str
    attributes: tuple[str, ...]
    argument_count: int  # if the result is called, and that is known; otherwise -1
    operand: str | None  # the only argument or the subscript, if it is a string constant


class Import(NamedTuple):
    """One name that an import statement inside a function binds."""

    module: str
    level: int  # the number of leading dots
    member: str | None  # as in `from module import member`
    binds_package: bool  # as in `import package.module`
    variable: str


class CodeSummary(NamedTuple):
    """A code object together with the functions, classes and comprehensions nested in it."""

    digest: str
    global_references: tuple[Reference, ...]
    local_references: tuple[Reference, ...]  # of local and closure variables
    imports: tuple[Import, ...]
    strings: frozenset[str]  # attribute names and string constants


def summarize_code(code: CodeType) -> CodeSummary:
    """Return the summary of `code`."""
    return _summarize_code(code, id(code))


@lru_cache(maxsize=4096)
def _summarize_code(code: CodeType, identity: int) -> CodeSummary:
    """Summarize `code`. `identity` separates the cache entries of equal code objects."""
    instructions = list(dis.get_instructions(code))
    nested = [summarize_code(c) for c in code.co_consts if isinstance(c, CodeType)]
    operations = [each for each in instructions if each.opname not in _IGNORED_OPERATIONS]
    global_references: list[Reference] = []
    local_references: list[Reference] = []
    for index, operation in enumerate(operations):
        opname, operand = operation.opname, operation.argval
        if opname in _GLOBAL_LOADS:
            global_references.append(_read_reference(operand, instructions, operations, index))
        if opname in _CELL_LOADS or opname == "LOAD_NAME":
            local_references.append(_read_reference(operand, instructions, operations, index))
        elif "LOAD_FAST" in opname:
            # One instruction may load two variables. A cell is loaded only to build a closure.
            *others, name = operand if isinstance(operand, tuple) else (operand,)
            loads = [Reference(other, (), -1, None) for other in others if opname[:4] == "LOAD"]
            loads.append(_read_reference(name, instructions, operations, index))
            cell_names = code.co_cellvars + code.co_freevars
            local_references += (load for load in loads if load.name not in cell_names)
    imports = list(_read_imports(operations))
    strings = {*code.co_names, *(each.argval for each in operations if type(each.argval) is str)}
    for summary in nested:
        global_references += summary.global_references
        local_references += summary.local_references
        imports += summary.imports
        strings |= summary.strings
    return CodeSummary(
        _compute_digest(code, instructions),
        tuple(dict.fromkeys(global_references)),
        tuple(dict.fromkeys(local_references)),
        tuple(imports),
        frozenset(strings),
    )


def _compute_digest(code: CodeType, instructions: Sequence[dis.Instruction]) -> str:
    """Hash `code` with the constants that it loads, which excludes its docstring."""
    rows: list[object] = [
        code.co_name,
        code.co_flags,
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_varnames, code.co_cellvars, code.co_freevars),
        code.co_exceptiontable,
    ]
    for instruction in instructions:
        if instruction.opname == "STORE_NAME" and instruction.argval == "__firstlineno__":
            rows.pop()  # a class body stores its line number
        elif instruction.opcode in dis.hasconst and instruction.arg is not None:
            rows.append((instruction.opname, _format_constant(code.co_consts[instruction.arg])))
        else:
            rows.append((instruction.opname, instruction.arg))
    return xxhash.xxh3_128_hexdigest(ascii((rows, code.co_names)).encode())


def _format_constant(constant: object) -> object:
    if isinstance(constant, CodeType):
        return "code", summarize_code(constant).digest
    if isinstance(constant, tuple):
        return "tuple", *map(_format_constant, constant)
    if isinstance(constant, frozenset):  # its order varies between processes
        return "frozenset", sorted(ascii(_format_constant(item)) for item in constant)
    return hex(constant) if type(constant) is int else ascii(constant)


def _read_reference(
    name: str,
    instructions: Sequence[dis.Instruction],
    operations: Sequence[dis.Instruction],
    index: int,
) -> Reference:
    """Return the reference that starts with the load of `name` at `operations[index]`."""
    attributes = []
    while operations[index + 1].opname in _ATTRIBUTE_LOADS:
        index += 1
        attributes.append(operations[index].argval)
    argument_count = -1
    if not attributes and name in ("eval", "exec"):
        argument_count = _count_arguments(instructions, instructions.index(operations[index]))
    operand = None
    match operations[index + 1 : index + 3]:
        case [load, use] if load.opname == "LOAD_CONST" and isinstance(load.argval, str):
            is_subscript = use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"
            if is_subscript or (use.opname == "CALL" and use.arg == 1):
                operand = load.argval
    return Reference(name, tuple(attributes), argument_count, operand)


def _count_arguments(instructions: Sequence[dis.Instruction], load_index: int) -> int:
    """Count the positional arguments of the call of the global loaded at `load_index`, or -1."""
    if not (instructions[load_index].arg or 0) & 1:  # the bit that marks a load for a call
        return -1
    depth = 0
    for previous, instruction in pairwise(instructions[load_index:]):
        if instruction.opname == "CALL" and depth == instruction.arg:
            return -1 if previous.opname == "KW_NAMES" else depth
        depth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if depth < 0 or instruction.opcode in dis.hasjrel:
            break
    return -1


def _read_imports(operations: Sequence[dis.Instruction]) -> Iterator[Import]:
    for start, operation in enumerate(operations):
        if operation.opname != "IMPORT_NAME":
            continue
        level, members = (each.argval for each in operations[start - 2 : start])
        stores = (each for each in operations[start:] if each.opname.startswith("STORE_"))
        binds_package = members is None and operations[start + 1].opname != "IMPORT_FROM"
        for member, store in zip(members or (None,), stores, strict=False):
            variable = store.argval[0] if isinstance(store.argval, tuple) else store.argval
            yield Import(operation.argval, level, member, binds_package, variable)
