"""Moves the bias of a convolution subclass to the norm after it, where a region can fuse it.

x = self.conv(x, cache[0])         x, bias = call_without_bias(self.conv, x, cache[0])
cache[0] = frames            ->    cache[0] = frames
x = self.norm(x)                   x = add_bias(x, bias); x = self.norm(x)

No region can contain such a call, since its arguments and the statements after it are arbitrary.
Before a final `return x + skip`, the bias joins that addition instead.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from .liveness import list_assigned_names, list_read_names
from .roles import NORM_ROLES, Role
from .scope import DEFAULT_POLICY, MethodScope
from .source import parse_statements


class _DeferredBias(NamedTuple):
    """The `variable` that holds the bias of the block's member `convolution_name`."""

    variable: str
    convolution_name: str


def defer_biases(statements: list[ast.stmt], scope: MethodScope, runtime_name: str) -> None:
    """Rewrite the flattened `statements` in place. `runtime_name` holds the module `runtime`."""

    def remove_bias(name: str, index: int) -> _DeferredBias | None:
        """Make the convolution that computes `name` for statement `index` also return its bias.

        This inserts one statement.
        """
        start = _find_last_use(statements[:index], name)
        if start is None or name in scope.shared_names:
            return None
        if not (assignments := _list_convolutions(statements[start], name, scope)):
            return None
        scope.local_names.add(bias_name := f"_primkey_bias{len(scope.local_names)}")
        for assignment, call in assignments:
            member_name = str(scope.get_member_name(call.func))
            text = f"{name}, {bias_name} = {runtime_name}.call_without_bias()"
            template = _parse_assignment(text, assignment)
            assignment.targets = template.targets
            call.func, call.args = template.value.func, [call.func, *call.args]  # type: ignore[attr-defined]
            scope.declare_call(call, Role.LAYER, member_name)
        statements.insert(start, _parse_assignment(f"{bias_name} = None", statements[start]))
        return _DeferredBias(bias_name, member_name)

    match statements[-2:]:
        case [
            ast.Assign(
                [ast.Name(target)], ast.BinOp(ast.Name(left), ast.Add(), ast.Name(right))
            ) as total,
            ast.Return(ast.Name(result)),
        ] if target == result and left != right:
            for name, skip in ((left, right), (right, left)):
                if bias := remove_bias(name, len(statements) - 2):
                    arguments = f"{name}, {bias.variable}, {skip}, {skip == left}"
                    text = f"_ = {runtime_name}.add_bias_and_skip({arguments})"
                    total.value = _parse_assignment(text, total).value
                    break
    for index, statement in reversed([*enumerate(statements)]):
        if isinstance(statement, ast.If | ast.For | ast.While):  # `with` may swallow an exception
            defer_biases(statement.body, scope, runtime_name)
            defer_biases(statement.orelse, scope, runtime_name)
        if (input_name := _find_norm_input(statement, scope)) and (
            bias := remove_bias(input_name, index)
        ):
            text = f"{input_name} = {runtime_name}.add_bias({input_name}, {bias.variable})"
            statements.insert(index + 1, addition := _parse_assignment(text, statement))
            scope.declare_call(addition.value, Role.BIASED_CONVOLUTION, bias.convolution_name)


def _parse_assignment(text: str, location: ast.stmt) -> ast.Assign:
    (statement,) = parse_statements(text, location)
    assert isinstance(statement, ast.Assign)
    return statement


def _find_norm_input(statement: ast.stmt, scope: MethodScope) -> str | None:
    """Return the variable to which the pure `statement` applies a norm."""
    if isinstance(statement, ast.Assign) and scope.is_pure_statement(statement, DEFAULT_POLICY):
        for node in ast.walk(statement):
            match node:
                case ast.Call(_, [ast.Name(name), *_]) if scope.get_role(node) in NORM_ROLES:
                    return name
    return None


def _find_last_use(statements: Sequence[ast.stmt], name: str) -> int | None:
    """Return the index of the last statement with the variable `name`.

    Return None unless all later statements are assignments that call nothing.
    """
    for index, statement in reversed([*enumerate(statements)]):
        if name in list_read_names(statement) | list_assigned_names(statement):
            return index
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(statement))
        if has_call or not isinstance(statement, ast.Assign | ast.AugAssign):
            break
    return None


def _list_convolutions(
    statement: ast.stmt, name: str, scope: MethodScope
) -> list[tuple[ast.Assign, ast.Call]]:
    """Return the parts of `statement` whose convolution is its last use of the variable `name`."""
    match statement:
        case ast.Assign([ast.Name(target)], ast.Call() as call) if target == name:
            return [(statement, call)] * (scope.get_role(call) is Role.CUSTOM_CONVOLUTION)
        case ast.If(_, body, orelse):
            return [
                pair
                for branch in (body, orelse)
                if (index := _find_last_use(branch, name)) is not None
                for pair in _list_convolutions(branch[index], name, scope)
            ]
    return []
