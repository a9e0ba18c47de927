"""Decides how the kernels run a rope post-op."""

from __future__ import annotations

from math import prod

from primkey.primitives.keys import NormDesc, Rope, Rotation, Sum

from . import arg_table

MAX_ROPES = 2  # each doubles the code of the post-ops before it


def list_ropes(desc: NormDesc) -> list[Rope]:
    return [op for op in desc.attrs.post_ops if isinstance(op, Rope)]


def rereads_partners(desc: NormDesc) -> bool:
    """Return whether the kernel of `desc` reads columns that it may already have written.

    A kernel can pair the columns of one rotation. A scale block needs adjacent columns instead.
    """
    ropes = list_ropes(desc)
    return bool(ropes) and bool(
        len(ropes) > 1 or desc.src.dims[-1] % 2 or arg_table.get_scale_block_size(desc)
    )


def get_unsupported_reason(desc: NormDesc) -> str | None:
    """Return why no kernel runs the rope post-ops of `desc`, or None if one does."""
    if not (ropes := list_ropes(desc)):
        return None
    if len(ropes) > MAX_ROPES:
        return f"post_ops may have at most {MAX_ROPES} ropes, got {len(ropes)}"
    op_types = [type(op) for op in desc.attrs.post_ops]
    if rereads_partners(desc) and Sum in op_types and Rope in op_types[op_types.index(Sum) :]:
        return "sum can precede only a single rope, on an even last axis and without block scales"
    return None


def to_rotation(desc: NormDesc, op: Rope) -> Rotation:
    """Return `op` as the kernel of `desc` runs it."""
    *head_dims, head_size = desc.src.dims[desc.axis :]
    return Rotation(
        op.interleaved,
        op.product_dtype,
        op.width,
        head_size,
        head_count=prod(head_dims),
        has_table_per_head=any(any(table.strides[desc.axis : -1]) for table in (op.cos, op.sin)),
        is_paired=not rereads_partners(desc),
    )
