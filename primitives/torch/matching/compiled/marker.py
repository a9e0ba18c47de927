"""Marks the results of patched layers in Dynamo's graph, for the pass that Inductor runs later.

Under Inductor a patched layer traces its original code. Only the whole graph shows what a kernel
can fuse, and whether it would be faster than Inductor's own code.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from primkey.primitives.arrays.torch_internals import find_private, is_trace_transformed
from primkey.primitives.jit.toolchain import hash_packages
from primkey.primitives.torch.library import kernel_calls
from primkey.primitives.utils.dynamo import mark_dynamo_constant

_library: Any = torch.library.Library("primkey", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("_mark(Tensor result, str revision) -> ()")
_library.impl("_mark", lambda result, revision: None, "CompositeImplicitAutograd")


@cache
def _register_pass() -> str:
    """Return a digest of the pass for PyTorch's compile cache, or "" if Inductor lacks a hook."""
    with suppress(ImportError, AttributeError, TypeError):
        import_module(f"{__package__}.registration")
        digest = hash_packages("torch.matching.compiled", "torch.matching.graph", "torch.routing")
        return digest + kernel_calls.REVISION
    return ""


@mark_dynamo_constant
def find_pass_revision() -> str:
    """Return the digest of the pass if Dynamo is tracing for Inductor, and otherwise ""."""
    get_translator = find_private("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    with suppress(AttributeError, TypeError):
        if get_translator().output.compiler_fn._compiler_name == "inductor":
            return _register_pass()
    return ""


def mark_output[T](result: T) -> T:
    """Return `result`, which the original `forward` of a patched layer has just computed."""
    tensor = result[0] if isinstance(result, tuple | list) and result else result
    revision = find_pass_revision()
    if revision and type(tensor) is Tensor and not is_trace_transformed(default=True):
        torch.ops.primkey._mark(tensor, revision)
    return result
