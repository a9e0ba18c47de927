"""The dataflow graph of a block of statements, and the span of each norm's neighbours in it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations
from typing import NamedTuple

from .liveness import Names, list_assigned_names, list_read_names
from .roles import CONVOLUTION_ROLES, INACTIVE_ROLES, LAYER_ROLES, MATRIX_ROLES, NORM_ROLES, Role
from .scope import MethodScope, Policy

_OPERATOR_NAMES = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_METADATA_ATTRIBUTES = ("shape", "dtype", "device", "ndim")
ALIAS_ROLES = INACTIVE_ROLES | {Role.VIEW}
_CONSUMER_ROLES = frozenset({Role.CAST, Role.ARITHMETIC, Role.ACTIVATION, Role.HELPER})
_PRODUCER_ROLES = frozenset({Role.CAST, Role.ARITHMETIC, Role.BIASED_CONVOLUTION})
# These return a new tensor, and leave their inputs as they are.
_FUNCTIONAL_ROLES = NORM_ROLES | MATRIX_ROLES | {Role.ARITHMETIC, Role.METADATA}


@dataclass(eq=False)
class Value:
    """The result of an operation in statement `index`, inside the `branches` of its `if`s."""

    role: Role
    name: str
    inputs: list[Value]
    index: int
    branches: dict[ast.If, int]
    is_in_place: bool = False
    users: list[Value] = field(default_factory=list)

    def can_run_with(self, other: Value) -> bool:
        return all(other.branches.get(key, each) == each for key, each in self.branches.items())

    def is_conditional_for(self, other: Value) -> bool:
        """Return whether a call may compute `other` and skip this operation."""
        return not self.branches.keys() <= other.branches.keys()


class NormSpan(NamedTuple):
    """The statements from `start` to `stop` hold the call of `norm` and its neighbours."""

    start: int
    stop: int
    norm: Value
    producers: list[Value]
    consumers: list[Value]


class Dataflow:
    """The graph of `statements`. One that `policy` rejects is a single operation."""

    def __init__(
        self, statements: Sequence[ast.stmt], live_after: Names, scope: MethodScope, policy: Policy
    ) -> None:
        self._scope, self._policy = scope, policy
        self._values: list[Value] = []
        self._variables: dict[str, Value] = {}
        self._branches: dict[ast.If, int] = {}
        self._snapshots: list[dict[str, Value]] = []  # the variables before each statement
        # What a statement's opaque branch, which the graph omits, may use or replace.
        self._escaped_values: list[tuple[int, list[Value]]] = []
        self._is_pure = [scope.is_pure_statement(statement, policy) for statement in statements]
        self._is_pure.append(False)  # for the code after `statements`
        # Two statements have the same number if no barrier lies between them.
        self._barrier_counts = [*accumulate(not is_pure for is_pure in self._is_pure)]
        for self._index, statement in enumerate(statements):
            self._snapshots.append(dict(self._variables))
            if self._is_pure[self._index]:
                self._add_statement(statement)
            else:
                self._add_barrier(statement)
        self._snapshots.append(self._variables)
        self._index = len(statements)
        self._add_value(Role.OPAQUE, "", self._read_variables(live_after))

    def _add_value(self, role: Role, name: str, inputs: list[Value]) -> Value:
        self._values.append(value := Value(role, name, inputs, self._index, self._branches))
        for source in dict.fromkeys(inputs):
            source.users.append(value)
        return value

    def _read_variables(self, names: Names) -> list[Value]:
        return [value for name, value in self._variables.items() if name in names]

    def _add_barrier(self, statement: ast.stmt) -> None:
        role, names = Role.OPAQUE, list_read_names(statement)
        assigned_names = list_assigned_names(statement)
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
            role = self._scope.get_role(statement.value)
            role = role if role in MATRIX_ROLES | LAYER_ROLES else Role.OPAQUE
        elif not isinstance(statement, ast.Assign):
            names |= assigned_names  # they may keep their values
        value = self._add_value(role, "", self._read_variables(names))
        self._variables |= dict.fromkeys(assigned_names, value)

    def _add_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(items)) if len(targets) == len(items):
                for target, value in zip(targets, [*map(self._add_expression, items)], strict=True):
                    self._variables |= dict.fromkeys(list_assigned_names(target), value)
            case ast.Assign(targets, expression):
                value = self._add_expression(expression)
                self._variables |= dict.fromkeys(list_assigned_names(*targets), value)
            case ast.AugAssign(ast.Name(name) as target, operator, operand):
                value = self._add_expression(ast.BinOp(target, operator, operand))
                value.is_in_place, self._variables[name] = True, value
            case ast.Expr(expression):
                self._add_expression(expression)
            case ast.If():
                self._add_branches(statement)

    def _add_branches(self, statement: ast.If) -> None:
        outer_variables, outer_branches = self._variables, self._branches
        branches = self._scope.list_pure_branches(statement, self._policy)
        names = sorted(list_assigned_names(*(each for branch in branches for each in branch)))
        results: dict[str, list[Value]] = {name: [] for name in names}
        for number, branch in enumerate(branches):
            self._variables = dict(outer_variables)
            if self._scope.evaluate_test(statement.test) is None:
                self._branches = outer_branches | {statement: number}
            for inner in branch:
                self._add_statement(inner)
            for name in names:
                results[name].append(self._add_value(Role.VIEW, "", [self._read_variable(name)]))
        self._variables, self._branches = outer_variables, outer_branches
        for name in names:
            self._variables[name] = self._add_value(Role.VIEW, "", results[name])
        for branch in self._scope.list_branches(statement):
            if not any(branch is each for each in branches):
                used_names = list_read_names(*branch) | list_assigned_names(*branch)
                self._escaped_values.append((self._index, self._read_variables(used_names)))

    def _read_variable(self, name: str) -> Value:
        if name not in self._variables:
            self._variables[name] = self._add_value(Role.OPAQUE, name, [])
        return self._variables[name]

    def _add_expression(self, expression: ast.expr) -> Value:
        add = self._add_expression
        match expression:
            case ast.Name(name):
                return self._read_variable(name)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATOR_NAMES:
                name = _OPERATOR_NAMES[type(operator)]
                return self._add_value(Role.ARITHMETIC, name, [add(left), add(right)])
            case ast.Attribute(_, name) if name in _METADATA_ATTRIBUTES:
                return self._add_value(Role.METADATA, name, [])
            case ast.Compare(_, [ast.Is() | ast.IsNot()]) | ast.Constant():
                return self._add_value(Role.METADATA, "", [])
            case ast.Subscript(container):
                return self._add_value(Role.VIEW, "", [add(container)])
            case ast.Call():
                return self._add_call(expression)
        operands = [
            add(each) for each in ast.iter_child_nodes(expression) if isinstance(each, ast.expr)
        ]
        return self._add_value(Role.VIEW, "", operands)

    def _add_call(self, call: ast.Call) -> Value:
        role, callee = self._scope.get_role(call), call.func
        operands = [*call.args, *(keyword.value for keyword in call.keywords)]
        name = self._scope.get_member_name(callee) or ast.unparse(callee)
        if isinstance(callee, ast.Attribute) and self._scope.is_tensor_method(callee):
            name = callee.attr
            reads_operands = role not in (Role.VIEW, Role.CAST)
            operands = [callee.value, *operands] if reads_operands else [callee.value]
        inputs = [] if role is Role.METADATA else [*map(self._add_expression, operands)]
        value = self._add_value(role, vars(call).get("member_name", name), inputs)
        value.is_in_place = name.endswith("_")
        return value

    def iterate_norm_spans(self) -> Iterator[NormSpan]:
        """Yield the span of each norm call that gains from a region."""
        for norm in self._values:
            if norm.role in NORM_ROLES:
                producers = self._list_producers(norm.inputs[:1], norm)
                consumers = self._list_consumers(norm, norm)
                layers = self._list_mlps(norm) + self._list_inactive_layers(producers, norm)
                neighbours = producers + consumers + layers or self._list_projection(norm, norm)
                if neighbours:
                    indices = [value.index for value in (norm, *neighbours)]
                    yield NormSpan(min(indices), max(indices) + 1, norm, producers, consumers)

    def list_values(self, start: int, stop: int) -> list[Value]:
        """Return the operations of the statements from `start` to `stop`, in their order."""
        return [value for value in self._values if start <= value.index < stop]

    def _is_reachable(self, value: Value, norm: Value) -> bool:
        """Return whether one region can compute both `value` and `norm`."""
        is_same_run = self._barrier_counts[value.index] == self._barrier_counts[norm.index]
        return is_same_run and self._is_pure[value.index] and value.can_run_with(norm)

    def _list_producers(self, values: list[Value], norm: Value, depth: int = 0) -> list[Value]:
        """Return the operations that compute `values` and may fuse into `norm`, the last first."""
        producers = []
        for value in values:
            if not self._is_reachable(value, norm):
                continue
            is_sum = value.name == "add" and depth == 0  # a kernel can also return this
            if value.role in ALIAS_ROLES:
                producers += self._list_producers(value.inputs, norm, depth)
            elif value.role is Role.CAST:
                producers += [value, *self._list_producers(value.inputs, norm, depth)]
            elif value.role in _PRODUCER_ROLES and (is_sum or not has_several_users(value)):
                is_last = value.role is Role.BIASED_CONVOLUTION
                inner = [] if is_last else self._list_producers(value.inputs, norm, depth + 1)
                if not value.is_in_place or value.inputs[0] in inner:  # arguments are read-only
                    producers += [value, *inner]
        return producers

    def _list_inactive_layers(self, users: list[Value], norm: Value) -> list[Value]:
        """Return the identity and dropout layers before `users`, whose calls a region can skip."""
        layers = [
            value
            for user in users
            for value in user.inputs
            if value.role in INACTIVE_ROLES
            and self._policy.skips_inactive_layers
            and self._is_reachable(value, norm)
            and not user.is_in_place  # it would write to an argument of the region
        ]
        return layers and layers + self._list_inactive_layers(layers, norm)

    def _list_mlps(self, norm: Value) -> list[Value]:
        """Return the MLP that alone reads `norm`, whose kernel can then write autocast's dtype."""
        value = norm
        while len(value.users) == 1 and self._is_reachable(value := value.users[0], norm):
            if value.role not in ALIAS_ROLES:
                return [value] * (value.role is Role.MLP)
        return []

    def _list_projection(self, user: Value, norm: Value) -> list[Value]:
        """Return the linear layer whose result only `user` reads, directly or through views.

        No other code sees that result in a region, so the kernel saves it without a copy.
        """
        for value in user.inputs[:1]:
            if len(value.users) == 1 and self._is_reachable(value, norm):
                if value.role is Role.VIEW:
                    return self._list_projection(value, norm)
                return [value] * (value.role is Role.PROJECTION)
        return []

    def _list_consumers(self, value: Value, norm: Value) -> list[Value]:
        """Return the operations that read `value` and may fuse into `norm`, in their order."""
        users = [user for user in value.users if user.can_run_with(norm)]
        if has_several_users(value) and not all(
            # A rotation reads its input twice.
            self._is_reachable(user, norm)
            and user.role in (Role.ARITHMETIC, Role.VIEW, Role.HELPER)
            for user in users
        ):
            return []
        consumers = []
        for user in filter(lambda user: self._is_reachable(user, norm), users):
            if user.role in CONVOLUTION_ROLES and norm.role is Role.GROUP_NORM:
                consumers.append(user)  # it accepts the layout of the norm's input
            elif user.role in ALIAS_ROLES:
                consumers += self._list_consumers(user, norm)
            elif user.role in _CONSUMER_ROLES:
                is_last = user.role is Role.HELPER
                consumers += [user, *([] if is_last else self._list_consumers(user, norm))]
        return [*dict.fromkeys(consumers)]

    def is_private(self, name: str, index: int, region: range) -> bool:
        """Return whether nothing can write to the tensor in `name` before statement `index`.

        Only the statements in `region` are known to take no opaque branch.
        """
        if (value := self._snapshots[index].get(name)) is None:
            return False
        pending, aliases = [value], {value}
        while pending:
            value = pending.pop()
            neighbours = [user for user in value.users if _may_alias_input(user)]
            if _may_alias_input(value):
                neighbours += [each for each in value.inputs if each.role is not Role.METADATA]
            elif value.role not in _FUNCTIONAL_ROLES | LAYER_ROLES:
                return False
            if not all(
                each in neighbours or each.role in _FUNCTIONAL_ROLES for each in value.users
            ):
                return False
            if value.is_in_place:
                return False
            pending += [each for each in neighbours if each not in aliases]
            aliases.update(neighbours)
        return all(
            statement_index in region or aliases.isdisjoint(values)
            for statement_index, values in self._escaped_values
        )


def _may_alias_input(value: Value) -> bool:
    return value.is_in_place or value.role in ALIAS_ROLES | {Role.CAST}


def has_several_users(value: Value) -> bool:
    return any(left.can_run_with(right) for left, right in combinations(value.users, 2))
