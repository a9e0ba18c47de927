"""Conversion between oneDNN's format tags, such as "acdb" and "aBcd16b", and strides."""

import re
from collections.abc import Sequence
from math import prod

from .errors import INT64_MAX, ShapeError

MAX_RANK = 12
DIMENSION_LETTERS = "abcdefghijkl"
# One letter per dimension, and as many inner blocks, each with up to 18 digits and a letter.
_MAX_TAG_LENGTH = MAX_RANK * (1 + 18 + 1)

Blocks = tuple[tuple[int, int], ...]
"""The inner blocks of a blocked layout as (size, dimension) pairs, innermost last."""

# Domain-specific letters for the logical dimensions, in logical order.
_ALIAS_LETTERS = (
    *("x", "nc", "tn", "tnc", "ncw", "nchw", "ncdhw"),
    *("oi", "oiw", "oihw", "oidhw", "goiw", "goihw", "goidhw"),
)


def parse_tag(tag: str, rank: int) -> tuple[list[int], Blocks]:
    """Return the dimension order of `tag`, outermost first, and its inner blocks."""
    if len(tag) > _MAX_TAG_LENGTH:
        raise ValueError(f"tag must have at most {_MAX_TAG_LENGTH} characters, got {len(tag)}")
    match = re.fullmatch(r"([a-zA-Z]*)((?:[0-9]{1,18}[a-z])*)", tag)
    if not match:
        raise ValueError(f"{tag!r} is not a format tag, such as abx, nhwc or aBcd16b")
    outer, inner = match.groups()
    letters = DIMENSION_LETTERS[:rank]
    if sorted(outer.lower()) == ["a", "b", "x"]:
        outer = outer.replace("x", letters[2:])
        if rank < 2:
            outer = "".join(letter for letter in outer if letter.lower() in letters)
    for alias in _ALIAS_LETTERS:
        if len(alias) == rank and sorted(outer.lower()) == sorted(alias):
            letters = alias
    if sorted(outer.lower()) != sorted(letters):
        raise ShapeError(f"tag {tag!r} does not name each of {rank} dimensions once")
    blocks = re.findall(r"([0-9]+)([a-z])", inner)
    if {letter for _, letter in blocks} != {letter.lower() for letter in outer if letter.isupper()}:
        raise ShapeError(f"in tag {tag!r}, exactly the blocked dimensions must be uppercase")
    order = [letters.index(letter) for letter in outer.lower()]
    return order, tuple((int(size), letters.index(letter)) for size, letter in blocks)


def compute_block_sizes(blocks: Blocks, rank: int) -> list[int]:
    """Return the product of the `blocks` of each of the `rank` dimensions."""
    if len(blocks) > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} inner blocks, got {len(blocks)}")
    sizes = [1] * rank
    for size, axis in blocks:
        if not (2 <= size <= INT64_MAX and 0 <= axis < rank):
            raise ShapeError(
                f"a block needs a size above 1 and a dimension below {rank}, got {(size, axis)}"
            )
        sizes[axis] *= size
    return sizes


def compute_dense_strides(
    dims: Sequence[int], order: Sequence[int], blocks: Blocks
) -> tuple[int, ...]:
    """Return the strides of a dense tensor whose dimension `order` is outermost first."""
    sizes = compute_block_sizes(blocks, len(dims))
    strides = [0] * len(dims)
    stride = prod(sizes)
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(1, -(-dims[axis] // sizes[axis]))
    return tuple(strides)


def format_tag(dims: Sequence[int], strides: Sequence[int], blocks: Blocks) -> str:
    """Return the format tag of the layout with `dims`, `strides` and `blocks`.

    Size-1 dimensions have no fixed position, so channels-first and channels-last are preferred.
    """
    rank = len(dims)
    sizes = compute_block_sizes(blocks, rank)
    strided_axes = [axis for axis in range(rank) if dims[axis] != 1]
    strided_axes.sort(key=lambda axis: (-abs(strides[axis]), dims[axis] <= sizes[axis]))
    unit_axes = [axis for axis in range(rank) if dims[axis] == 1]
    order = unit_axes + strided_axes
    for candidate in (list(range(rank)), [0, *range(2, rank), 1]):
        if [axis for axis in candidate if axis not in unit_axes] == strided_axes:
            order = candidate
            break
    outer = (
        DIMENSION_LETTERS[axis].upper() if sizes[axis] > 1 else DIMENSION_LETTERS[axis]
        for axis in order
    )
    return "".join(outer) + "".join(f"{size}{DIMENSION_LETTERS[axis]}" for size, axis in blocks)
