"""Runs PyTorch's operators in code that may be traced, or may run in a forked child."""

from __future__ import annotations

from collections.abc import Callable

from torch.compiler import is_dynamo_compiling

from primkey.primitives.arrays import openmp


def call_torch_ops[T](function: Callable[..., T], *args: object) -> T:
    """Call `function`, which runs PyTorch operators. In eager mode the call is fork-safe."""
    return function(*args) if is_dynamo_compiling() else openmp.call_fork_safe(function, *args)
