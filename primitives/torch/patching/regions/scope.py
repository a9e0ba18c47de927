"""`MethodScope`: classifies the calls and statements of one method."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import NamedTuple

from torch import nn

from .roles import (
    INACTIVE_ROLES,
    MATRIX_ROLES,
    OPAQUE_ROLES,
    Role,
    are_cheap_names,
    classify_function,
    get_operator_role,
)

type MemberRoles = tuple[tuple[str, str], ...]  # pairs of an attribute's name and its `Role`
type Settings = tuple[tuple[str, str | bool | None], ...]  # pairs of a name and its value

_PURE_NODES = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List),
    *(ast.Starred, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.IfExp, ast.keyword),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


class Policy(NamedTuple):
    """How far a region may extend.

    Attributes:
        barrier_roles: The calls that it may not contain.
        is_speculative: Whether it may assume that an opaque branch is skipped.
        skips_inactive_layers: Whether it starts with the identity and dropout layers before it,
            whose calls cost as much host time as the norm's.
    """

    barrier_roles: frozenset[Role]
    is_speculative: bool
    skips_inactive_layers: bool = False


DEFAULT_POLICY = Policy(OPAQUE_ROLES, True)
# If a region is declined, the regions of the next policy inside it are tried.
POLICIES = (
    DEFAULT_POLICY,
    Policy(OPAQUE_ROLES | {Role.DROPOUT}, False),
    Policy(OPAQUE_ROLES | {Role.DROPOUT} | MATRIX_ROLES, False),
)


def list_policies(roles: Collection[Role]) -> list[Policy]:
    """Return `POLICIES`, after the wider ones that matter to a block with members of `roles`."""
    policies = [*POLICIES]
    if not INACTIVE_ROLES.isdisjoint(roles):
        policies.insert(0, Policy(OPAQUE_ROLES, True, skips_inactive_layers=True))
    if Role.MLP in roles:
        policies.insert(0, policies[0]._replace(barrier_roles=OPAQUE_ROLES - {Role.MLP}))
    return policies


class MethodScope:
    """The names of the method `tree` of `function`, whose parameter `module_name` is the block."""

    def __init__(
        self,
        function: FunctionType,
        tree: ast.FunctionDef,
        module_name: str,
        member_roles: MemberRoles,
        settings: Settings,
    ) -> None:
        code = function.__code__
        self.module_name = module_name
        self.shared_names = _unmangle_names(code.co_cellvars)  # an inner function may read these
        self.local_names = {
            *_unmangle_names((*code.co_varnames, *code.co_freevars))
        } | self.shared_names
        self._globals = function.__globals__
        self._member_roles = {name: Role(role) for name, role in member_roles}
        self.policies = list_policies(self._member_roles.values())
        children = {
            name: object() for name, role in self._member_roles.items() if role is not Role.OPAQUE
        }
        # The values that variables had when the block was patched.
        self._known_values: dict[str, object] = {
            module_name: SimpleNamespace(**children | dict(settings))
        }
        self._local_helpers = {
            node.name
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef) and _is_cheap_definition(node)
        }

    def get_member_name(self, node: ast.AST) -> str | None:
        """Return `name` if `node` is `self.name`."""
        match node:
            case ast.Attribute(ast.Name(self.module_name), name):
                return name
        return None

    def declare_call(self, call: ast.expr, role: Role, member_name: str) -> None:
        """Make a generated `call` count as one of the member `member_name`, with `role`."""
        vars(call).update(role=role, member_name=member_name)

    def get_role(self, call: ast.Call) -> Role:
        if "role" in vars(call):
            return Role(vars(call)["role"])
        callee = call.func
        if name := self.get_member_name(callee):
            return self._member_roles.get(name, Role.OPAQUE)
        if isinstance(callee, ast.Name) and callee.id in self.local_names:
            return Role.HELPER if callee.id in self._local_helpers else Role.OPAQUE
        if (function := self._resolve_global(callee)) is not None:
            return classify_function(function)
        return get_operator_role(callee.attr) if isinstance(callee, ast.Attribute) else Role.OPAQUE

    def is_tensor_method(self, callee: ast.expr) -> bool:
        """Return whether `callee` is an attribute of a value, and not of the block or a global."""
        return (
            isinstance(callee, ast.Attribute)
            and self.get_member_name(callee) is None
            and self._resolve_global(callee) is None
        )

    def list_global_modules(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that are globals and instances of `nn.Module`."""
        global_names = sorted(name for name in names if name not in self.local_names)
        return [name for name in global_names if isinstance(self._globals.get(name), nn.Module)]

    def _resolve_global(self, node: ast.expr) -> object:
        match node:
            case ast.Name(name) if name not in self.local_names:
                return self._globals.get(name, vars(builtins).get(name))
            case ast.Attribute(owner, name):
                if isinstance(module := self._resolve_global(owner), ModuleType):
                    return vars(module).get(name)
        return None

    def add_test_variable(self, name: str, outcome: bool) -> None:
        """Declare the temporary `name`, which holds a test that `evaluate_test` gave `outcome`."""
        self.local_names.add(name)
        self._known_values[name] = outcome

    def evaluate_test(self, test: ast.expr) -> bool | None:
        """Return the value that `test` had when the block was patched, if its settings tell."""
        for node in ast.walk(test):
            is_other_name = isinstance(node, ast.Name) and node.id not in self._known_values
            if is_other_name or not isinstance(node, (*_PURE_NODES, ast.Compare)):
                return None
        try:
            code = compile(ast.Expression(test), "<test>", "eval")
            return bool(eval(code, {**self._known_values}))
        except Exception:
            return None

    def is_pure_expression(self, expression: ast.AST, policy: Policy) -> bool:
        return all(self._is_pure_node(node, policy) for node in ast.walk(expression))

    def _is_pure_node(self, node: ast.AST, policy: Policy) -> bool:
        match node:
            case ast.Call():
                return self.get_role(node) not in policy.barrier_roles
            case ast.Compare(_, operators, operands):  # two probes are never the same object
                pairs = zip(operators, operands, strict=True)
                return all(
                    isinstance(operand, ast.Constant)
                    for operator, operand in pairs
                    if isinstance(operator, ast.Is | ast.IsNot)
                )
        return isinstance(node, _PURE_NODES) and not isinstance(node, ast.MatMult)

    def is_pure_statement(self, statement: ast.stmt, policy: Policy) -> bool:
        """Return whether a region may contain `statement`."""
        match statement:
            case ast.Assign(targets, value):
                is_local = all(map(self._is_local_target, targets))
                return is_local and self.is_pure_expression(value, policy)
            case ast.AugAssign(target, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), value):
                return self._is_local_target(target) and self.is_pure_expression(value, policy)
            case ast.Expr(value) | ast.Assert(value):
                return self.is_pure_expression(value, policy)
            case ast.FunctionDef(name):
                return name in self._local_helpers and name not in self.shared_names
            case ast.If(test):
                if not self.is_pure_expression(test, policy):
                    return False
                purities = [
                    self.is_pure_block(each, policy) for each in self.list_branches(statement)
                ]
                return any(purities) if policy.is_speculative else all(purities)
        return isinstance(statement, ast.Pass)

    def is_pure_block(self, statements: Iterable[ast.stmt], policy: Policy) -> bool:
        return all(self.is_pure_statement(statement, policy) for statement in statements)

    def list_branches(self, statement: ast.If) -> list[list[ast.stmt]]:
        """Return the branches of `statement` that the block's settings do not rule out."""
        outcome = self.evaluate_test(statement.test)
        if outcome is None:
            return [statement.body, statement.orelse]
        return [statement.body if outcome else statement.orelse]

    def list_pure_branches(self, statement: ast.If, policy: Policy) -> list[list[ast.stmt]]:
        """Return the branches that a region with `statement` can take."""
        return [each for each in self.list_branches(statement) if self.is_pure_block(each, policy)]

    def _is_local_target(self, target: ast.expr) -> bool:
        if isinstance(target, ast.Tuple | ast.List):
            return all(map(self._is_local_target, target.elts))
        return isinstance(target, ast.Name) and target.id not in self.shared_names


def _unmangle_names(names: Iterable[str]) -> frozenset[str]:
    """Return `names`, and each private one also as the source spells it."""
    return frozenset(each for name in names for each in (name, re.sub(r"^_\w+?(?=__)", "", name)))


def _is_cheap_definition(definition: ast.FunctionDef) -> bool:
    nodes = [*ast.walk(definition)]
    names = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    names += [node.id for node in nodes if isinstance(node, ast.Name)]
    has_product = any(isinstance(node, ast.MatMult) for node in nodes)
    return not (definition.decorator_list or has_product) and are_cheap_names(names)
