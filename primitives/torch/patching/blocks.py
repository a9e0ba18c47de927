"""Fuses the norm layers of a block with their neighbours, by replacing the block's methods.

Pickled models name the factories at this module path.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from itertools import takewhile
from types import FunctionType
from typing import Any, cast

from torch import nn

from primkey.primitives.arrays.torch_internals import get_children
from primkey.primitives.torch import installation

from .description import Fusion, describe_fusion, describe_region, is_fusable_layer
from .layers import estimate_width
from .regions import methods, roles, sequences
from .regions.methods import BlockConfig
from .regions.roles import Role
from .regions.scope import MemberRoles, Settings


def make_fused_method(
    original: FunctionType,
    member_roles: MemberRoles,
    settings: Settings = (),
    width: Hashable = None,
) -> Callable[..., Any]:
    """Return the replacement of a block's method."""
    fused = methods.build_method(original, BlockConfig(member_roles, settings), width, 0)
    return original if fused is original else methods.select_by_mode(original, fused)


def make_sequential_forward(
    original: FunctionType, layer_roles: tuple[str, ...], width: Hashable
) -> Callable[..., Any]:
    """Return the replacement of the `forward` of an `nn.Sequential`."""
    if original is not nn.Sequential.forward:
        return original
    return methods.select_by_mode(original, sequences.build_sequential_forward(layer_roles, width))


@cache
def _list_method_names(cls: type) -> list[str]:
    bases = [base for base in cls.__mro__ if base not in nn.Module.__mro__]
    names = dict.fromkeys(name for base in bases for name in vars(base))
    return [name for name in names if name != "__init__" and methods.is_plain_method(cls, name)]


@cache
def _list_used_names(method: FunctionType) -> frozenset[str]:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return frozenset(code.co_names if code else ())


def iterate_methods(cls: type, member_names: set[str]) -> Iterator[tuple[str, FunctionType]]:
    """Yield each method of `cls` that uses one of `member_names`, with its name."""
    for name in _list_method_names(cls):
        method = getattr(cls, name, None)
        if type(method) is FunctionType and not _list_used_names(method).isdisjoint(member_names):
            yield name, method


def fuse_block(block: nn.Module) -> list[Fusion]:
    """Make `block` fuse the norm layers among its children, and return each fusion."""
    children = get_children(block)
    if not (norms := [*filter(roles.is_patched_norm, children.values())]):
        return []
    width = tuple(dict.fromkeys(map(estimate_width, norms)))
    if type(block).forward is nn.Sequential.forward:
        return [*_fuse_sequential(cast(nn.Sequential, block), width)]
    members = {**vars(block), **children}
    processors = {
        name: type(member).__call__
        for name, member in vars(block).items()
        if type(type(member).__call__) is FunctionType and not isinstance(member, nn.Module)
    }
    norm_names = {name for name, child in children.items() if child in norms}
    processors = {n: each for n, each in processors.items() if _list_used_names(each) & norm_names}
    fusions = []
    for name, method in iterate_methods(type(block), norm_names | processors.keys()):
        callees = [each for key, each in processors.items() if key in _list_used_names(method)]
        used_names = frozenset[str]().union(*map(_list_used_names, (method, *callees)))
        config = _describe_block(block, members, used_names)
        outcomes = [methods.rewrite_method(method, config, 0)]
        if not isinstance(outcomes[0], str):
            outcomes += [methods.rewrite_method(callee, config, 1) for callee in callees]
        unfused_reason = next((each for each in outcomes if isinstance(each, str) and each), "")
        regions = [pair for each in outcomes if not isinstance(each, str) for pair in each.regions]
        if regions and not installation.install_method(
            block, name, make_fused_method, *config, width
        ):
            unfused_reason, regions = f"its parent's {name} was replaced on the instance", []
        if unfused_reason:
            fusions += [
                Fusion(children[each], (), unfused_reason) for each in norm_names & used_names
            ]
        for region, function in regions:
            fusions += describe_region(region, members, function.__globals__)
    return fusions


def _describe_block(
    block: nn.Module, members: dict[str, Any], used_names: frozenset[str]
) -> BlockConfig:
    member_roles, settings = [], []
    for name in sorted(used_names - {"training"}):
        if name not in members:
            if roles.is_cheap_function(getattr(type(block), name, None), get_children(block)):
                member_roles.append((name, Role.HELPER.value))
        elif type(member := members[name]) in (type(None), bool, str):
            settings.append((name, member))
        elif callable(member):
            member_roles.append((name, roles.classify_member(member).value))
    return BlockConfig(tuple(member_roles), tuple(settings))


def _fuse_sequential(block: nn.Sequential, width: Hashable) -> Iterator[Fusion]:
    layers = [*block]
    layer_roles = tuple(roles.classify_member(layer).value for layer in layers)
    slices = [*sequences.iterate_slices(layer_roles)]
    arguments = make_sequential_forward, layer_roles, width
    if slices and installation.install_method(block, "forward", *arguments):
        for start, stop, norm_index in slices:
            names = [f"{type(layer).__name__}.bias" for layer in layers[start:norm_index]]
            activations = [
                layers[index]
                for index in range(norm_index, stop)
                if layer_roles[index] == Role.ACTIVATION
            ]
            names += [type(each).__name__ for each in takewhile(is_fusable_layer, activations)]
            yield describe_fusion(layers[norm_index], names, layers[start:stop])
