"""Splits statements so that each call that may end a region is a statement of its own.

    x = x + self.mlp(self.norm(x))    ->    t0 = self.norm(x); t1 = self.mlp(t0); x = x + t1

Calls and operators keep their order, and a temporary is released after the statement that reads it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import count, takewhile

from .liveness import list_read_names
from .roles import NORM_ROLES
from .scope import DEFAULT_POLICY, POLICIES, MethodScope

_STRICTEST_POLICY = POLICIES[-1]

type _Slot = tuple[ast.AST, str, int | None]  # a node, its field, and the index in a list field


def _build_assignment(names: list[str], value: ast.expr, location: ast.stmt | ast.expr) -> ast.stmt:
    """Return `name = ... = value`, which tracebacks show on the line of `location`."""
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
    return ast.fix_missing_locations(ast.copy_location(ast.Assign(targets, value), location))


class Flattener:
    """Flattens the blocks of one method, and adds its temporaries to `scope.local_names`."""

    def __init__(self, scope: MethodScope) -> None:
        self._scope = scope
        self._numbers = count()
        self._temporaries: set[str] = set()
        self._output: list[ast.stmt] = []

    def flatten_block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        outer_output, self._output = self._output, []
        for statement in statements:
            self._flatten_statement(statement)
        output, self._output = self._output, outer_output
        return output

    def _flatten_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.If() | ast.For() | ast.While() | ast.With():
                statement.body = self.flatten_block(statement.body)
                if not isinstance(statement, ast.With):
                    statement.orelse = self.flatten_block(statement.orelse)
                if isinstance(statement, ast.If):
                    self._split_branch(statement)
                self._output.append(statement)
                return
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self._flatten_statement(_build_assignment([name], value, statement))
                return
            case _ if any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement)):
                pass
            case ast.Return(ast.expr() as value) if _has_computation(value):
                statement.value = self._hoist_expression(value)
            case ast.Assign() | ast.AugAssign(ast.Name()):
                is_plain = isinstance(statement, ast.Assign)
                statement.value = self._split_expression(statement.value, is_plain)
        self._emit_statement(statement)

    def _split_branch(self, statement: ast.If) -> None:
        """Move a norm call at the start of the configured branch into an `if` of its own.

        A region can then join that with the statements before it.
        """
        scope = self._scope
        if (outcome := scope.evaluate_test(statement.test)) is None:
            return
        branch = statement.body if outcome else statement.orelse
        prefix = [*takewhile(lambda each: scope.is_pure_statement(each, DEFAULT_POLICY), branch)]
        calls = [node for each in prefix for node in ast.walk(each) if isinstance(node, ast.Call)]
        if len(prefix) == len(branch) or NORM_ROLES.isdisjoint(map(scope.get_role, calls)):
            return
        name = f"_primkey_test{next(self._numbers)}"
        scope.add_test_variable(name, outcome)
        value = ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), statement.test))
        self._output.append(_build_assignment([name], value, statement))
        statement.test = ast.copy_location(ast.Name(name, ast.Load()), statement)
        del branch[: len(prefix)]
        skipped: list[ast.stmt] = [ast.Pass()]
        body, orelse = (prefix, skipped) if outcome else (skipped, prefix)
        head = ast.copy_location(ast.If(statement.test, body, orelse), statement)
        self._output.append(ast.fix_missing_locations(head))

    def _emit_statement(self, statement: ast.stmt) -> None:
        self._output.append(statement)
        released = sorted(list_read_names(statement) & self._temporaries)
        if released and not isinstance(statement, ast.Return):
            self._output.append(_build_assignment(released, ast.Constant(None), statement))

    def _hoist_expression(self, expression: ast.expr) -> ast.expr:
        """Evaluate `expression` into a new temporary, and return that."""
        value = self._split_expression(expression, True)
        name = f"_primkey_value{next(self._numbers)}"
        self._temporaries.add(name)
        self._scope.local_names.add(name)
        self._emit_statement(_build_assignment([name], value, expression))
        return ast.copy_location(ast.Name(name, ast.Load()), expression)

    def _split_expression(self, expression: ast.expr, is_root: bool) -> ast.expr:
        """Hoist the barriers out of `expression`. If it `is_root`, it may itself be one."""
        if self._is_pure(expression):
            return expression
        slots = [*self._iterate_operands(expression)]
        is_barrier = not slots or (
            isinstance(expression, ast.Call)
            and self._scope.get_role(expression) in _STRICTEST_POLICY.barrier_roles
        )
        if is_barrier and not is_root:
            return self._hoist_expression(expression)
        operands = [*map(_get_operand, slots)]
        moved = [
            _has_computation(each) if is_barrier else not self._is_pure(each) for each in operands
        ]
        last = max((index for index, is_moved in enumerate(moved) if is_moved), default=-1)
        if any(isinstance(each, ast.Starred) for each in operands[: last + 1]):
            return expression  # unpacking may run code, which must stay in its order
        for index, operand in enumerate(operands[: last + 1]):
            if index == last and not is_barrier:
                _set_operand(slots[index], self._split_expression(operand, False))
            elif not self._is_stable(operand):
                _set_operand(slots[index], self._hoist_expression(operand))
        return expression

    def _is_pure(self, expression: ast.expr) -> bool:
        return self._scope.is_pure_expression(expression, _STRICTEST_POLICY)

    def _is_stable(self, operand: ast.expr) -> bool:
        """Return whether no call can change the value of `operand`."""
        if isinstance(operand, ast.Name):
            return operand.id in self._scope.local_names
        return isinstance(operand, ast.Constant)

    def _iterate_operands(self, expression: ast.expr) -> Iterator[_Slot]:
        """Yield the operands that `expression` always evaluates, in that order."""
        match expression:
            case ast.BinOp(op=operator) if not isinstance(operator, ast.MatMult):
                yield from ((expression, "left", None), (expression, "right", None))
            case ast.Attribute() | ast.Subscript():
                yield expression, "value", None
            case ast.Tuple(items):
                yield from ((expression, "elts", index) for index in range(len(items)))
            case ast.Call(callee, arguments, keywords):
                if _is_dotted_name(callee) or isinstance(callee, ast.Attribute):
                    if not _is_dotted_name(callee):
                        yield callee, "value", None
                    yield from ((expression, "args", index) for index in range(len(arguments)))
                    for keyword in keywords:
                        if keyword.arg is None:
                            return
                        yield keyword, "value", None


def _is_dotted_name(node: ast.expr) -> bool:
    return (
        _is_dotted_name(node.value) if isinstance(node, ast.Attribute) else type(node) is ast.Name
    )


def _has_computation(expression: ast.expr) -> bool:
    return any(isinstance(node, ast.Call | ast.BinOp) for node in ast.walk(expression))


def _get_operand(slot: _Slot) -> ast.expr:
    node, field, index = slot
    operand: ast.expr = getattr(node, field) if index is None else getattr(node, field)[index]
    return operand


def _set_operand(slot: _Slot, operand: ast.expr) -> None:
    node, field, index = slot
    if index is None:
        setattr(node, field, operand)
    else:
        getattr(node, field)[index] = operand
