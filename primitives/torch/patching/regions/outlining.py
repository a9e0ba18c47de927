"""Outlines the regions of a method into functions, and calls them in place of their statements.

x = self.bn(x)         result = runner0.call(self, skip, x)
x += skip        ->    if result is NotImplemented: (the original statements)
x = self.act(x)        else: x = result
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

from primkey.primitives.torch.matching import PrivateTensors

from .bias_deferral import defer_biases
from .dataflow import Dataflow, NormSpan, Value
from .flattening import Flattener
from .liveness import Names, compute_live_names, list_assigned_names, list_read_names
from .roles import NORM_ROLES, Role
from .scope import DEFAULT_POLICY, MethodScope, Policy
from .source import parse_statements

# Free variables of rewritten code, which also has one for the runner of each region.
RUNTIME_NAME = "_primkey_runtime"  # the module `runtime`
PROCESSOR_NAME = "_primkey_processor"  # maps a processor to the callable that replaces it
_RESULT_NAME = "_primkey_result"
_CALL_TEMPLATE = f"""
try:
    {_RESULT_NAME} = {{runner}}.call({{arguments}})
except NameError:  # the original statements may not read an unbound input
    {_RESULT_NAME} = NotImplemented
if {_RESULT_NAME} is NotImplemented:
    pass
else:
    {{outputs}} = {_RESULT_NAME}
    {{released}} = None
"""
_FRAME_FUNCTIONS = frozenset({"locals", "vars", "dir", "eval", "exec", "breakpoint"})
_UNSUPPORTED_NODES = (ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Await)


class Region(NamedTuple):
    """The function `definition`, which rewritten code calls through the variable `runner_name`.

    Attributes:
        spans: Its norms, and what they may fuse.
        values: All its operations.
        member_names: The attributes of the block that it calls.
        private: Its arguments and results that no code can change in place.
    """

    runner_name: str
    definition: ast.FunctionDef
    spans: list[NormSpan]
    values: list[Value]
    member_names: frozenset[str]
    private: PrivateTensors


class _Position(NamedTuple):
    """The statement at `offset` of a whole block, whose `dataflow` has all uses of a variable."""

    dataflow: Dataflow
    offset: int

    def find_private_tensors(
        self, inputs: list[str], outputs: list[str], statement_count: int
    ) -> PrivateTensors:
        """Return which `inputs` and `outputs` of a region that starts here are private."""
        region = range(self.offset, self.offset + statement_count)
        is_private = partial(self.dataflow.is_private, region=region)
        return PrivateTensors(
            frozenset(n for n, name in enumerate(inputs) if is_private(name, region.start)),
            frozenset(n for n, name in enumerate(outputs) if is_private(name, region.stop)),
        )


def _parse_runtime_call(name: str, location: ast.stmt | ast.expr, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(RUNTIME_NAME, ast.Load()), name, ast.Load())
    return ast.fix_missing_locations(
        ast.copy_location(ast.Call(function, [*arguments], []), location)
    )


class _ItemAssignmentRewriter(ast.NodeTransformer):
    """Lets an inner function of a region assign to a tensor's items. A recording refuses others."""

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        match node.targets:
            case [ast.Subscript(target, key)]:
                index = ast.Attribute(ast.Name(RUNTIME_NAME, ast.Load()), "Index", ast.Load())
                arguments = node.value, target, ast.Subscript(index, key, ast.Load())
                call = _parse_runtime_call("assign_item", node, *arguments)
                return ast.copy_location(ast.Expr(call), node)
        return node


class Outliner:
    """Rewrites one method in place, and collects its `regions`."""

    def __init__(self, scope: MethodScope) -> None:
        self.regions: list[Region] = []
        self.calls_processor = False
        self._scope = scope

    def rewrite_method(self, method: ast.FunctionDef) -> None:
        scope = self._scope
        if (
            any(isinstance(node, _UNSUPPORTED_NODES) for node in ast.walk(method))
            or not _FRAME_FUNCTIONS.isdisjoint(list_read_names(method))
            or scope.module_name in list_assigned_names(*method.body)
        ):
            return
        method.body = Flattener(scope).flatten_block(method.body)
        defer_biases(method.body, scope, RUNTIME_NAME)
        method.body = self._rewrite_block(method.body, frozenset(), scope.shared_names, 0, "")
        for call in [node for node in ast.walk(method) if isinstance(node, ast.Call)]:
            match call.args:
                case [ast.Name(scope.module_name), *_] if scope.get_role(call) is Role.PROCESSOR:
                    call.func = ast.Call(ast.Name(PROCESSOR_NAME, ast.Load()), [call.func], [])
                    self.calls_processor = True

    def _rewrite_block(
        self,
        statements: list[ast.stmt],
        live_after: Names,
        always_live: Names,
        level: int,
        outer: str,
        position: _Position | None = None,
    ) -> list[ast.stmt]:
        """Outline the regions of the policy at `level`, except one with the text `outer`.

        The variables in `always_live` are live everywhere in `statements`. If those are part of a
        larger block, they start at `position`.
        """
        if level == len(self._scope.policies):
            return statements
        policy = self._scope.policies[level]
        live_names = [live_after | always_live]
        for statement in reversed(statements):
            live_names.insert(0, compute_live_names([statement], live_names[0]) | always_live)
        dataflow = Dataflow(statements, live_names[-1], self._scope, policy)
        position = position or _Position(dataflow, 0)
        groups = {start: (stop, spans) for start, stop, spans in _merge_spans(dataflow)}
        rewritten: list[ast.stmt] = []
        start = 0
        while start < len(statements):
            stop, spans = groups.get(start, (start + 1, []))
            body, live = statements[start:stop], live_names[stop]
            if not spans:
                rewritten.append(self._rewrite_compound(body[0], live, always_live, level, outer))
            else:
                prologue = self._list_size_statements(statements[:start], body)
                pruned = self._prune_block([*prologue, *body], policy)
                text = "\n".join(map(ast.unparse, pruned))
                call, inner = None, position._replace(offset=position.offset + start)
                if text != outer:
                    values = dataflow.list_values(start, stop)
                    call = self._outline_region(pruned, body, live, spans, values, inner)
                fallback = self._rewrite_block(body, live, always_live, level + 1, text, inner)
                if call is not None:
                    call[1].body = fallback  # type: ignore[attr-defined]
                rewritten += fallback if call is None else call
            start = stop
        return rewritten

    def _rewrite_compound(
        self, statement: ast.stmt, live_after: Names, always_live: Names, level: int, outer: str
    ) -> ast.stmt:
        branches = []
        match statement:
            case ast.If():
                branches = self._scope.list_branches(statement)
            case ast.For() | ast.While() | ast.With():  # control may leave the body anywhere
                branches = [statement.body]
                always_live |= live_after
                if not isinstance(statement, ast.With):
                    always_live |= compute_live_names([statement], live_after)
        for branch in branches:
            branch[:] = self._rewrite_block(branch, live_after, always_live, level, outer)
        return statement

    def _list_size_statements(
        self, preceding: Sequence[ast.stmt], body: Sequence[ast.stmt]
    ) -> list[ast.stmt]:
        """Return the assignments in `preceding` that compute sizes which `body` reads.

        A region repeats them. As its arguments they would be constants, and differ in each call.
        """
        repeatable: list[ast.stmt] = []
        for statement in preceding:
            size_names = list_assigned_names(*repeatable)
            assigned = list_assigned_names(statement)
            is_pure = self._scope.is_pure_statement(statement, DEFAULT_POLICY)
            if not is_pure or assigned & (size_names | list_read_names(*repeatable)):
                repeatable = []
            elif isinstance(statement, ast.Assign) and self._is_size(statement.value, size_names):
                repeatable.append(statement)
        needed: list[ast.stmt] = []
        for statement in reversed(repeatable):
            if list_assigned_names(statement) & compute_live_names([*needed, *body], frozenset()):
                needed.insert(0, statement)
        return needed

    def _is_size(self, expression: ast.expr, size_names: Names) -> bool:
        match expression:
            case ast.Attribute(ast.Name(), "shape") | ast.Call(ast.Attribute(ast.Name(), "size")):
                return True
            case ast.Name(name):
                return name in size_names
            case ast.Attribute():
                return self._scope.get_member_name(expression) is not None
            case ast.Call():
                return False
        operands = [each for each in ast.iter_child_nodes(expression) if isinstance(each, ast.expr)]
        return all(self._is_size(operand, size_names) for operand in operands)

    def _prune_block(self, statements: Sequence[ast.stmt], policy: Policy) -> list[ast.stmt]:
        """Return a copy of `statements` in which each branch outside the region declines it."""
        pruned: list[ast.stmt] = []
        for statement in statements:
            if not isinstance(statement, ast.If):
                pruned.append(_ItemAssignmentRewriter().visit(deepcopy(statement)))
                continue
            pure_branches = self._scope.list_pure_branches(statement, policy)
            decline: ast.stmt = ast.Return(_parse_runtime_call("decline_branch", statement))
            body, orelse = (
                self._prune_block(branch, policy)
                if any(branch is each for each in pure_branches)
                else [decline]
                for branch in (statement.body, statement.orelse)
            )
            test = deepcopy(statement.test)
            pruned.append(ast.copy_location(ast.If(test, body, orelse), statement))
        return pruned

    def _outline_region(
        self,
        pruned: list[ast.stmt],
        body: list[ast.stmt],
        live_after: Names,
        spans: list[NormSpan],
        values: list[Value],
        position: _Position,
    ) -> list[ast.stmt] | None:
        """Add the region of `pruned`, and return its call, with an empty branch for `body`."""
        assigned = list_assigned_names(*pruned) & list_assigned_names(*body)
        if not (outputs := sorted(assigned & live_after)):
            return None
        read_names = compute_live_names(pruned, frozenset(outputs))
        inputs = sorted(read_names & self._scope.local_names)
        helpers = self._scope.list_global_modules(read_names)
        name = f"_primkey_region{len(self.regions)}"
        member_names = self._guard_norm_calls(pruned)
        if any(value.role is Role.MLP for value in values):
            pruned.insert(0, *parse_statements(f"{RUNTIME_NAME}.require_autocast()", body[0]))
        definition = _build_definition(f"{name}_body", [*inputs, *helpers], pruned, outputs)
        private = position.find_private_tensors(inputs, outputs, len(body))
        self.regions.append(Region(name, definition, spans, values, member_names, private))
        arguments = [*inputs, *(f"{RUNTIME_NAME}.unwrap_helper({each})" for each in helpers)]
        text = _CALL_TEMPLATE.format(
            runner=name,
            arguments=", ".join(arguments),
            outputs=", ".join(outputs),
            # A dead variable must not keep its previous value alive.
            released=" = ".join([_RESULT_NAME, *sorted(assigned - live_after)]),
        )
        return parse_statements(text, body[0])

    def _guard_norm_calls(self, statements: list[ast.stmt]) -> frozenset[str]:
        """Make `statements` decline for an unpatched norm, and return the members they call."""
        member_names = set()
        for call in [node for each in statements for node in ast.walk(each)]:
            if isinstance(call, ast.Call) and (name := self._scope.get_member_name(call.func)):
                member_names.add(name)
                if self._scope.get_role(call) in NORM_ROLES:
                    call.func = _parse_runtime_call("require_patched", call, call.func)
        return frozenset(member_names)


def _build_definition(
    name: str, parameters: list[str], body: list[ast.stmt], outputs: list[str]
) -> ast.FunctionDef:
    result = f"{RUNTIME_NAME}.check_result(({', '.join(outputs)}))"
    text = f"def {name}({', '.join(parameters)}): return {result}"
    (definition,) = parse_statements(text, body[0])
    assert isinstance(definition, ast.FunctionDef)
    definition.body[:0] = body
    return definition


def _merge_spans(dataflow: Dataflow) -> Iterator[tuple[int, int, list[NormSpan]]]:
    """Yield the start, the stop and the members of each group of overlapping spans."""
    group: list[NormSpan] = []
    stop = 0
    for span in sorted(dataflow.iterate_norm_spans(), key=lambda span: (span.start, span.stop)):
        if group and span.start >= stop:
            yield group[0].start, stop, group
            group = []
        group.append(span)
        stop = max(stop, span.stop)
    if group:
        yield group[0].start, stop, group
