"""Keeps the collectives of a rewritten graph the same as those of its original code.

One rank may run the graph while another runs the original, as it does for an empty batch.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Graph

from primkey.primitives.torch.matching.errors import UnmatchedError

from .nodes import get_op_name
from .plan import NormPlan, Ranks


def mark_synchronized_norm(graph: Graph, calls: Sequence[Ranks]) -> None:
    """Give the `batch_norm` that was recorded for a synchronized call the ranks of that call."""
    if not calls:
        return
    nodes = [node for node in graph.nodes if get_op_name(node) == "batch_norm"]
    if len(nodes) != 1:  # a call takes the position of its last operator
        raise UnmatchedError("fusing several batch norms could reorder their collectives")
    nodes[0].meta["ranks"] = calls[0]


def require_synchronized_plans(plans: Sequence[NormPlan], calls: Sequence[Ranks]) -> None:
    """Raise `UnmatchedError` if one of the synchronized `calls` has no plan."""
    if [plan.ranks for plan in plans if plan.ranks] != [*calls]:
        raise UnmatchedError("it contains a SyncBatchNorm that no kernel computes")
