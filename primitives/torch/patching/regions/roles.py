"""What a call does in the dataflow around a norm, as far as its callee tells."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Collection, Iterator
from enum import StrEnum
from functools import cache
from types import CellType, CodeType, FunctionType

import torch
from torch import nn

from primkey.primitives.torch.activations import find_post_op_token
from primkey.primitives.torch.matching import is_named_like_norm, is_norm_candidate
from primkey.primitives.torch.modules import Norm
from primkey.primitives.torch.patching import layers

from . import convolutions


class Role(StrEnum):
    """Pickled models store these values."""

    NORM = "norm"
    GROUP_NORM = "group_norm"  # also instance norm; PyTorch's may not keep a channels-last layout
    ACTIVATION = "activation"
    IDENTITY = "idle"
    DROPOUT = "dropout"
    VIEW = "view"
    CAST = "cast"
    ARITHMETIC = "arithmetic"
    HELPER = "helper"  # a Python function that seems to have only cheap tensor operators
    METADATA = "metadata"  # its result is no tensor
    PROJECTION = "projection"  # a linear layer, or a sequence of such layers and norms
    CONVOLUTION = "convolution"
    BIASED_CONVOLUTION = "biased_convolution"
    CUSTOM_CONVOLUTION = "custom_convolution"  # its own `forward` ends in a biased convolution
    MLP = "mlp"  # two float32 linear layers and an activation, whose input autocast converts
    PROCESSOR = "processor"  # a callable object that takes its module as the first argument
    LAYER = "layer"  # any other module with parameters
    OPAQUE = "opaque"


NORM_ROLES = frozenset({Role.NORM, Role.GROUP_NORM})
INACTIVE_ROLES = frozenset({Role.IDENTITY, Role.DROPOUT})  # these may return their input
CONVOLUTION_ROLES = frozenset({Role.CONVOLUTION, Role.BIASED_CONVOLUTION})
MATRIX_ROLES = CONVOLUTION_ROLES | {Role.PROJECTION}
LAYER_ROLES = frozenset({Role.CUSTOM_CONVOLUTION, Role.MLP, Role.LAYER})
OPAQUE_ROLES = LAYER_ROLES | {Role.PROCESSOR, Role.OPAQUE}

_OPERATOR_NAMES = {
    Role.VIEW: "view view_as reshape transpose permute movedim flatten unflatten squeeze unsqueeze "
    "expand expand_as narrow chunk split unbind contiguous cat concat stack",
    Role.CAST: "to type type_as float half bfloat16",
    Role.ARITHMETIC: "add sub mul div neg addcmul",
    Role.ACTIVATION: "relu relu6 leaky_relu elu silu gelu mish tanh sigmoid hardswish hardsigmoid "
    "hardtanh",
    Role.METADATA: "size dim numel",
}
_OPERATOR_ROLES = {name: role for role, names in _OPERATOR_NAMES.items() for name in names.split()}
_PRODUCT_NAMES = {"@": "matmul", "@=": "matmul", "*": "mul", "*=": "mul"}
_METADATA_FUNCTIONS = (len, int, isinstance, hasattr)
_EXPENSIVE_NAME = re.compile(
    r"matmul|mm$|einsum|linear|conv(?!ert)|att(n|ention)|softmax|pool|interpolate|drop|rand|^apply$"
)
_POOLING_CLASSES = (nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
_DROPOUT_NAME = re.compile("Drop|StochasticDepth")


def get_operator_role(name: str) -> Role:
    """Return the role of the tensor method or the PyTorch function `name`."""
    return _OPERATOR_ROLES.get(name.removesuffix("_"), Role.OPAQUE)


def classify_function(function: object) -> Role:
    """Return the role of a call of the global `function`."""
    if any(function is each for each in _METADATA_FUNCTIONS):
        return Role.METADATA
    if isinstance(function, nn.Module):  # the `kernels` package wraps functions in modules
        is_helper = is_norm_candidate(function) and is_cheap_function(type(function).forward)
        return Role.HELPER if is_helper else Role.OPAQUE
    if not inspect.isroutine(function):
        return Role.OPAQUE
    if str(getattr(function, "__module__", "")).partition(".")[0] == "torch":
        return get_operator_role(function.__name__)
    return Role.HELPER if is_cheap_function(function) else Role.OPAQUE


def is_cheap_function(function: object, child_names: Collection[str] = ()) -> bool:
    """Return whether `function` seems to run no matrix product and none of `child_names`."""
    if not isinstance(function, FunctionType):
        return False
    names = _list_reachable_names(function)
    return names.isdisjoint(child_names) and are_cheap_names(names)


def has_multiplication(function: FunctionType) -> bool:
    """Return whether the code that `function` reaches has a product or an activation."""
    names = _list_reachable_names(function)
    return "mul" in names or Role.ACTIVATION in map(get_operator_role, names)


def are_cheap_names(names: Collection[str]) -> bool:
    """Return whether none of `names` is that of an expensive or random operator."""
    return not any(map(_EXPENSIVE_NAME.search, names))


@cache
def _list_reachable_names(function: FunctionType) -> frozenset[str]:
    """Return the names in the code of `function` and of the global functions that it reaches."""
    names: set[str] = set()
    pending, visited = [function], {function}
    while pending and are_cheap_names(names):
        current = pending.pop()
        own_names = {current.__name__, *iterate_names(current.__code__)}
        names |= own_names
        enclosed = [cell.cell_contents for cell in current.__closure__ or () if cell != CellType()]
        for callee in (*map(current.__globals__.get, own_names), *enclosed):
            if isinstance(callee, FunctionType) and callee not in visited:
                visited.add(callee)
                pending.append(callee)
    return frozenset(names)


def iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that `code` names, and `matmul` and `mul` for operators."""
    yield from code.co_names
    for instruction in dis.get_instructions(code):
        if instruction.opname == "BINARY_OP" and instruction.argrepr in _PRODUCT_NAMES:
            yield _PRODUCT_NAMES[instruction.argrepr]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_names(constant)


def is_patched_norm(member: object) -> bool:
    """Return whether `member` is a norm layer that runs on primkey."""
    return isinstance(member, Norm) or (isinstance(member, nn.Module) and layers.is_patched(member))


def classify_member(member: object) -> Role:
    """Return the role of a call of `member`, an attribute of a block."""
    if not isinstance(member, nn.Module):
        is_object = callable(member) and not inspect.isroutine(member)
        return Role.PROCESSOR if is_object else classify_function(member)
    cls = type(member)
    if is_patched_norm(member):
        is_group_norm = isinstance(member, nn.GroupNorm) or "InstanceNorm" in cls.__name__
        return Role.GROUP_NORM if is_group_norm else Role.NORM
    if find_post_op_token(member) or cls in (nn.Hardsigmoid, nn.Hardtanh):
        return Role.ACTIVATION
    if cls is nn.Identity:
        return Role.IDENTITY
    if cls.forward in convolutions.FUNCTION_NAMES:
        return Role.CONVOLUTION if member.bias is None else Role.BIASED_CONVOLUTION
    if convolutions.find_unbiased_forward(member):
        return Role.CUSTOM_CONVOLUTION
    if cls.forward is nn.Linear.forward or cls in _POOLING_CLASSES:
        return Role.PROJECTION
    if cls.forward is nn.Sequential.forward and _is_projection(member):
        return Role.PROJECTION
    if _is_float32_mlp(member):
        return Role.MLP
    has_parameters = next(member.parameters(), None) is not None
    if next(member.children(), None) is None:
        if _DROPOUT_NAME.search(cls.__name__):
            return Role.DROPOUT
        is_custom = is_norm_candidate(member) and not is_named_like_norm(member)
        if is_custom and is_cheap_function(cls.forward):
            return Role.ARITHMETIC if has_parameters else Role.ACTIVATION
    return Role.LAYER if has_parameters else Role.OPAQUE


def _is_float32_mlp(module: nn.Module) -> bool:
    linear_layers = [each for each in module.children() if type(each).forward is nn.Linear.forward]
    if len(linear_layers) != 2 or any(p.dtype is not torch.float32 for p in module.parameters()):
        return False
    roles = {classify_member(each) for each in module.children() if each not in linear_layers}
    return roles - INACTIVE_ROLES == {Role.ACTIVATION}


def _is_projection(sequence: nn.Module) -> bool:
    roles = {*map(classify_member, sequence.children())}
    return roles <= MATRIX_ROLES | NORM_ROLES | {Role.IDENTITY}
