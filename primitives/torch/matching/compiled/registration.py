"""Importing this module adds the matcher to the passes that Inductor runs before autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import pattern_matcher
from torch._inductor.fx_passes.pre_grad import efficient_conv_bn_eval_pass

from .graph_pass import fuse_marked_norms


def _run_pass(match: Any, *_: object, **__: object) -> None:
    fuse_marked_norms(match.graph)  # it erases all markers, so it runs once


# Inductor always runs this pass, and `pre_grad_custom_pass` belongs to the user.
pattern_matcher.register_graph_pattern(
    pattern_matcher.CallFunctionVarArgs(torch.ops.primkey._mark),
    pass_dict=efficient_conv_bn_eval_pass,
)(_run_pass)
