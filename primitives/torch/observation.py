"""Runs a layer's original code once, to learn what a kernel in its place has to reproduce.

The dtype and strides of PyTorch's results, and which tensors it saves, depend on its release, the
device and autocast. Observing them needs no table of those rules.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from primkey.primitives.arrays import openmp

_ALIGNMENT_BYTES = 16


class Observation(NamedTuple):
    """The result of a call, and the addresses of the storages that autograd saved for it."""

    result: Any
    saved_storages: frozenset[int]

    def is_saved(self, tensor: Tensor) -> bool:
        """Return whether an in-place change to `tensor` would make the backward pass raise."""
        return tensor.untyped_storage().data_ptr() in self.saved_storages


def observe_call(function: Callable[..., Any], *arguments: object) -> Observation:
    """Call `function`. Nothing is saved for a backward pass, so enclosing hooks see no tensor."""
    saved_storages = set()

    def record_storage(tensor: Tensor) -> None:
        saved_storages.add(tensor.untyped_storage().data_ptr())

    with saved_tensors_hooks(record_storage, lambda packed: packed):
        result = openmp.call_fork_safe(function, *arguments)
    return Observation(result, frozenset(saved_storages))


def replace_if_misaligned(x: Tensor) -> Tensor:
    """Return `x`, or an aligned tensor like it with arbitrary values if its address is misaligned.

    PyTorch's GPU batch norm can fault on such an address, which leaves the CUDA context unusable.
    """
    if x.data_ptr() % _ALIGNMENT_BYTES == 0:
        return x
    return x.new_empty_strided(x.shape, x.stride(), requires_grad=x.requires_grad)


def make_shallow_copy[M: nn.Module](cls: type[M], attributes: Mapping[str, object]) -> M:
    """Return a module of `cls` with `attributes`, which shadow its parameters and buffers."""
    module = object.__new__(cls)
    vars(module).update(attributes)
    return module
