"""Builds the replacement of a method from its source, and that of a processor's `__call__`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache, partial
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from primkey.primitives.arrays.torch_internals import skip_frames
from primkey.primitives.torch import matching

from . import runtime, source
from .outlining import PROCESSOR_NAME, RUNTIME_NAME, Outliner, Region
from .scope import MemberRoles, MethodScope, Settings


class BlockConfig(NamedTuple):
    """What a block's regions depend on."""

    member_roles: MemberRoles
    settings: Settings


class RewrittenMethod(NamedTuple):
    """The `code` of a method, and its `regions` with their functions."""

    code: CodeType
    regions: list[tuple[Region, FunctionType]]


@cache
def rewrite_method(
    method: FunctionType, config: BlockConfig, module_index: int
) -> RewrittenMethod | str:
    """Return `method` with its regions outlined, or else why it is left.

    The block is its argument at `module_index`.
    """
    if (function := source.unwrap_function(method)) is None:
        return f"the decorator of {method.__qualname__} hides its code"
    if (function_source := source.find_source(function)) is None:
        return f"the source of {method.__qualname__} is missing or has changed"
    (tree, class_name), code = function_source, function.__code__
    if code.co_argcount <= module_index:
        return ""
    outliner = Outliner(MethodScope(function, tree, code.co_varnames[module_index], *config))
    outliner.rewrite_method(tree)
    if not (outliner.regions or outliner.calls_processor):
        return ""
    compile_tree = partial(source.compile_definition, class_name=class_name, origin=code)
    regions = []
    for region in outliner.regions:
        region_code = compile_tree(region.definition, free_names=[RUNTIME_NAME])
        closure = tuple(CellType(runtime) for _ in region_code.co_freevars)
        regions.append((region, FunctionType(region_code, function.__globals__, closure=closure)))
    free_names = [*code.co_freevars, RUNTIME_NAME, PROCESSOR_NAME]
    free_names += [region.runner_name for region in outliner.regions]
    rewritten = compile_tree(tree, free_names=free_names).replace(co_qualname=code.co_qualname)
    return RewrittenMethod(rewritten, regions)


@cache
def build_method(
    method: FunctionType, config: BlockConfig, width: Hashable, module_index: int
) -> FunctionType:
    """Return the function that runs the regions of `method` in eager mode, or else `method`.

    `width` only spreads a model's programs over several lists, which a call searches linearly.
    """
    rewritten = rewrite_method(method, config, module_index)
    if isinstance(rewritten, str) or (function := source.unwrap_function(method)) is None:
        return method
    cells = source.get_cells(function) | {RUNTIME_NAME: CellType(runtime)}
    cells[PROCESSOR_NAME] = CellType(partial(_bind_processor, {}, config, width))
    for region, region_function in rewritten.regions:
        runner = matching.specialize_function(region_function, width, region.private)
        cells[region.runner_name] = CellType(runner)
    fused = source.copy_function(function, rewritten.code, cells)
    skip_frames(fused)
    return source.rewrap_function(method, fused)


def _bind_processor(
    methods: dict[object, Callable[..., Any]], config: BlockConfig, width: Hashable, processor: Any
) -> Any:
    """Return what to call in place of `processor`, which may have been swapped since `patch`."""
    method = type(processor).__call__
    if type(method) is not FunctionType:
        return processor
    if method not in methods:
        is_plain = is_plain_method(type(processor), "__call__")
        methods[method] = build_method(method, config, width, 1) if is_plain else method
    return processor if methods[method] is method else partial(methods[method], processor)


def is_plain_method(cls: type, name: str) -> bool:
    """Return whether `name` is a Python function of `cls`, and no static method."""
    return (
        type(next(vars(base)[name] for base in cls.__mro__ if name in vars(base))) is FunctionType
    )


def select_by_mode(original: Callable[..., Any], fused: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `fused` in eager mode. Inductor's pass fuses `original`."""

    def run_block(*args: Any, **kwargs: Any) -> Any:
        return (original if is_dynamo_compiling() else fused)(*args, **kwargs)

    run_block.__code__ = run_block.__code__.replace()  # Dynamo limits each one's compilations
    return run_block
