"""Finds norms by what they compute, in a layer, in a region of a block, or in a compiled graph."""

from .compiled.marker import find_pass_revision, mark_output
from .eager.calls import PrivateTensors
from .eager.functions import SpecializedFunction, specialize_function
from .eager.probes import evaluate_guarded
from .errors import UnmatchedError, raise_unmatched
from .graph.plan import LayerSummary
from .layers import describe_layer, is_named_like_norm, is_norm_candidate

__all__ = [
    "LayerSummary",
    "PrivateTensors",
    "SpecializedFunction",
    "UnmatchedError",
    "describe_layer",
    "evaluate_guarded",
    "find_pass_revision",
    "is_named_like_norm",
    "is_norm_candidate",
    "mark_output",
    "raise_unmatched",
    "specialize_function",
]
