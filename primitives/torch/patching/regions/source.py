"""Gets a function's syntax tree, and builds functions from a rewritten one."""

from __future__ import annotations
import __future__

import ast
import linecache
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import lru_cache, update_wrapper
from types import CellType, CodeType, FunctionType
from typing import NamedTuple


class FunctionSource(NamedTuple):
    """A function's `tree`, and the name of the class that mangles its private names."""

    tree: ast.FunctionDef
    class_name: str | None


@lru_cache(8)
def _compile_module(text: str, filename: str) -> tuple[ast.Module, CodeType]:
    tree = ast.parse(text)
    return tree, compile(tree, filename, "exec", dont_inherit=True)


def find_source(function: FunctionType) -> FunctionSource | None:
    """Return a copy of the tree of `function`, or None if its file compiles to other bytecode.

    The whole file is compiled, because its imports and classes affect a method's bytecode.
    """
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        module, module_code = _compile_module(text, code.co_filename)
    except SyntaxError:
        return None
    if code not in _iterate_code_objects(module_code):
        return None
    for tree, class_name in _iterate_definitions(module, None):
        first_line = min([tree.lineno, *(decorator.lineno for decorator in tree.decorator_list)])
        if (tree.name, first_line) == (code.co_name, code.co_firstlineno):
            return FunctionSource(deepcopy(tree), class_name)
    return None


def _iterate_definitions(node: ast.AST, class_name: str | None) -> Iterator[FunctionSource]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield FunctionSource(child, class_name)
        if not isinstance(child, ast.expr):
            is_class = isinstance(child, ast.ClassDef)
            yield from _iterate_definitions(child, child.name if is_class else class_name)  # type: ignore[attr-defined]


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _iterate_code_objects(constant)


def parse_statements(text: str, location: ast.stmt | ast.expr) -> list[ast.stmt]:
    """Parse `text`. Tracebacks show it on the line of `location`."""
    module = ast.parse(text)
    for node in ast.walk(module):
        ast.copy_location(node, location)
    return module.body


def compile_definition(
    definition: ast.FunctionDef, free_names: Sequence[str], class_name: str | None, origin: CodeType
) -> CodeType:
    """Return the code of `definition`, in which `free_names` are variables of the closure.

    It gets the file name and the `__future__` flags of `origin`.
    """
    # `global` keeps the function's own name from becoming a variable of the closure.
    declaration = "pass" if definition.name in free_names else f"global {definition.name}"
    enclosing_text = f"def _primkey_scope({', '.join(free_names)}): {declaration}"
    if class_name is not None:
        enclosing_text = f"class {class_name}:\n {enclosing_text}"
    module = ast.parse(enclosing_text)
    *_, (enclosing, _) = _iterate_definitions(module, None)
    definition.decorator_list = []
    enclosing.body.append(definition)
    flags = origin.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), origin.co_filename, "exec", flags, True)
    return next(each for each in _iterate_code_objects(code) if each.co_name == definition.name)


def get_cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def copy_function(
    function: FunctionType, code: CodeType, cells: Mapping[str, CellType]
) -> FunctionType:
    """Return `function` with other `code`, whose free variables are in `cells`."""
    closure = tuple(cells[name] for name in code.co_freevars)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    return copy


def _list_wrapped_names(wrapper: FunctionType) -> list[str]:
    """Return the free variables by which a decorator's `wrapper` refers to what it wraps."""
    return [
        name
        for name, cell in get_cells(wrapper).items()
        if cell != CellType() and cell.cell_contents is vars(wrapper)["__wrapped__"]
    ]


def unwrap_function(function: object) -> FunctionType | None:
    """Return what the decorators of `function` wrap, if `rewrap_function` can replace that."""
    if not isinstance(function, FunctionType):
        return None
    if "__wrapped__" not in vars(function):
        return function
    return unwrap_function(vars(function)["__wrapped__"]) if _list_wrapped_names(function) else None


def rewrap_function(function: FunctionType, replacement: FunctionType) -> FunctionType:
    """Return a copy of the decorators of `function` around `replacement`."""
    if "__wrapped__" not in vars(function):
        return replacement
    inner = rewrap_function(vars(function)["__wrapped__"], replacement)
    cells = get_cells(function) | dict.fromkeys(_list_wrapped_names(function), CellType(inner))
    copy = copy_function(function, function.__code__, cells)
    vars(copy)["__wrapped__"] = inner
    return copy
