"""Which variables statements read and assign, and which are live before them."""

from __future__ import annotations

import ast
from collections.abc import Sequence

type Names = frozenset[str]


def list_read_names(*trees: ast.AST) -> Names:
    """Return the variables that `trees` may read or delete, including those of inner scopes."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
                names.add(name)
    return frozenset(names)


def list_assigned_names(*trees: ast.AST) -> Names:
    """Return the variables that `trees` may assign, outside their inner functions."""
    names: set[str] = set()
    for tree in trees:
        match tree:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name):
                names.add(name)
            case _:
                names |= list_assigned_names(*ast.iter_child_nodes(tree))
    return frozenset(names)


def compute_live_names(statements: Sequence[ast.stmt], live_after: Names) -> Names:
    """Return the variables whose values before `statements` may be read in or after them.

    The caller adds what is live at the target of a `break` or `continue` in `statements`.
    """
    live = live_after
    for statement in reversed(statements):
        match statement:
            case ast.Assign(targets):
                assigned = [each for each in targets if _is_unconditional_target(each)]
                live = (live - list_assigned_names(*assigned)) | list_read_names(statement)
            case ast.FunctionDef(name, parameters):
                own_names = {each.arg for each in parameters.args}
                own_names |= list_assigned_names(*statement.body)
                live = (live - {name}) | (list_read_names(*statement.body) - own_names)
                live |= list_read_names(parameters, *statement.decorator_list)
                live |= list_read_names(*filter(None, [statement.returns]))
            case ast.If(test, body, orelse):
                live = compute_live_names(body, live) | compute_live_names(orelse, live)
                live |= list_read_names(test)
            case ast.For() | ast.While() if not _has_jump(statement):
                header = statement.iter if isinstance(statement, ast.For) else statement.test
                targets = [statement.target] if isinstance(statement, ast.For) else []
                live |= compute_live_names(statement.body, frozenset())
                live |= list_read_names(header, *targets, *statement.orelse)
            case ast.Return():
                live = list_read_names(statement)
            case _:
                live |= list_read_names(statement)
    return live


def _is_unconditional_target(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return all(map(_is_unconditional_target, target.elts))
    return isinstance(target, ast.Name)


def _has_jump(loop: ast.stmt) -> bool:
    return any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(loop))
