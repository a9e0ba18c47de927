"""A benchmark case, and the number of bytes that it must move."""

import math
from dataclasses import asdict, dataclass
from typing import NamedTuple

ITEM_BYTES = {"f64": 8, "f32": 4, "bf16": 2, "f16": 2, "s8": 1, "u8": 1, "fp8": 1}
INTEGER_DTYPES = ("s8", "u8")
# The fusions that compute quantization scales, with the dtype of their output.
BLOCK_SIZES = {"mx": 32, "mx_ceil": 32, "per_block": 128}
SCALED_RESULT_DTYPES = {"fp8": "fp8", "s8": "s8"} | dict.fromkeys(BLOCK_SIZES, "fp8")
FIXED_SCALE = 1 / 24
NORMS = ("group", "layer", "batch", "rms", "instance")
ROPES = ("rope", "rope_interleaved")
COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")
ROTATED_CACHE_MULTIPLE = 3
TINY_GRAPH_CALLS, MAX_GRAPH_CALLS = 32, 128
_FUSION_POST_OPS = {
    "silu": ("silu",),
    "relu": ("relu",),
    "add_relu": ("add:full", "relu"),
    "modulate": ("mul:sample", "add:sample"),
}


class PostOp(NamedTuple):
    """A pre-op or post-op, written as its name in `ops`, then its scalars or its operand's extent.

    The extent is "full", "channel", or "sample" for one value per channel of each sample.
    `gate` multiplies by the SiLU of its operand, and `cast` rounds to bfloat16.
    """

    name: str
    scalars: tuple[float, ...] = ()
    operand: str = ""

    @property
    def array_count(self):
        """The number of array operands. `select` also takes a condition."""
        return 2 if self.name == "select" else int(bool(self.operand))

    @classmethod
    def from_text(cls, text):
        name, *rest = text.split(":")
        if rest and rest[0].isalpha():
            return cls(name, operand=rest[0])
        return cls(name, tuple(map(float, rest)))


@dataclass(frozen=True)
class Case:
    """One problem in one direction.

    `fusion` is one of: plain; silu; relu; add_relu; residual; weight_offset; fp8 or s8, with a
    scale for each row; a key of `BLOCK_SIZES`, which is fp8 with a scale for each block; modulate,
    a scale and shift for each sample. `chain` holds further post-ops, `pre_chain` the pre-ops, and
    `quantized` the type of a result with one fixed scale. `has_axes` stands for `axes=(1,)`.

    `direction` is forward; inference, with given statistics; backward; or step, which is forward
    and backward together. `view` is "offset", by one element; "sliced", a third of a wider array;
    or "transposed", in its last two axes. An `instance` norm is a group norm of single channels.
    `interface` is function, prepared, module, array or command; see `primkey_runner`.
    """

    suite: str
    kind: str
    shape: tuple[int, ...]
    dtype: str
    fusion: str = "plain"
    layout: str = "first"
    groups: int = 0
    view: str = ""
    direction: str = "forward"
    chain: tuple[str, ...] = ()
    quantized: str = ""
    instance: bool = False
    interface: str = ""
    pre_chain: tuple[str, ...] = ()
    has_axes: bool = False

    def __str__(self):
        chain = self.chain if len(self.chain) <= 3 else [f"{len(self.chain)}ops"]
        parts = [*self.pre_chain, self.norm, *[self.fusion] * (self.fusion != "plain"), *chain]
        tokens = ["+".join(parts), ">".join(filter(None, (self.dtype, self.quantized)))]
        tokens += ["x".join(map(str, self.shape)), f"g{self.groups}" * (self.norm == "group")]
        tokens += [
            "axes" * self.has_axes,
            "last" if self.layout == "last" else "",
            self.view,
            self.direction,
        ]
        return " ".join(filter(None, [*tokens, self.interface]))

    @classmethod
    def from_name(cls, suite, name):
        """Return the case whose `str` is `name`. A chain that is abbreviated as "8ops" stays so."""
        operations, dtypes, extents, *tokens = name.split()
        names = operations.split("+")
        norm_index = next(index for index, name in enumerate(names) if name in NORMS)
        pre_chain, (norm, *chain) = names[:norm_index], names[norm_index:]
        fusions = *_FUSION_POST_OPS, *SCALED_RESULT_DTYPES, "residual", "weight_offset"
        fusion = chain.pop(0) if chain and chain[0] in fusions else "plain"
        dtype, _, quantized = dtypes.partition(">")
        shape = tuple(map(int, extents.split("x")))
        is_instance = norm == "instance"
        groups = int(tokens.pop(0)[1:]) if norm == "group" else shape[1] * is_instance
        has_axes = tokens[0] == "axes" and bool(tokens.pop(0))
        layout = tokens.pop(0) if tokens[0] == "last" else "first"
        view = tokens.pop(0) if tokens[0] in ("offset", "sliced", "transposed") else ""
        direction, *interface = tokens
        problem = "group" if is_instance else norm, shape, dtype, fusion, layout, groups, view
        fields = direction, tuple(chain), quantized, is_instance, *interface
        return cls(suite, *problem, *fields, pre_chain=tuple(pre_chain), has_axes=has_axes)

    @property
    def norm(self):
        return "instance" if self.instance else self.kind

    @property
    def is_row_norm(self):
        return self.kind in ("layer", "rms") and not self.has_axes

    @property
    def has_plain_norm(self):
        """Whether the norm and its input are as every library's own layers have them."""
        return not (self.pre_chain or self.has_axes or self.fusion == "weight_offset")

    @property
    def has_rope(self):
        return any(name in ROPES for name in self.chain)

    @property
    def has_gradients(self):
        return self.direction in ("backward", "step")

    @property
    def result_dtype(self):
        return self.quantized or SCALED_RESULT_DTYPES.get(self.fusion, self.dtype)

    @property
    def post_ops(self):
        """The post-ops of `fusion`, then those of `chain`."""
        return tuple(map(PostOp.from_text, (*_FUSION_POST_OPS.get(self.fusion, ()), *self.chain)))

    @property
    def pre_ops(self):
        return tuple(map(PostOp.from_text, self.pre_chain))

    @property
    def accumulates(self):
        """Whether the result is added to the last operand, in place."""
        return any(post_op.name == "sum" for post_op in self.post_ops)

    @property
    def x_bytes(self):
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def get_operand_shape(self, extent):
        channel = len(self.shape) - 1 if self.is_row_norm else 1
        kept_axes = {"full": range(len(self.shape)), "channel": [channel], "sample": [0, channel]}
        kept_axes["position"] = [int(len(self.shape) > 2), channel]  # a rotation table
        return tuple(
            size if axis in kept_axes[extent] else 1 for axis, size in enumerate(self.shape)
        )

    def make_record(self):
        """Return the run log's record of this case, without times."""
        return {"name": str(self), **asdict(self), "seconds": {}, "faults": {}}

    def count_input_copies(self, cache_bytes):
        """Return the number of input copies that a CUDA graph cycles through to miss the cache."""
        copies = min(
            math.ceil(ROTATED_CACHE_MULTIPLE * cache_bytes / self.x_bytes), MAX_GRAPH_CALLS
        )
        # If all copies together still fit in the cache, more of them only slow down the capture.
        exceeds_cache = copies * self.count_moved_bytes(cache_bytes, 128) >= cache_bytes
        return copies if exceeds_cache else TINY_GRAPH_CALLS

    def count_moved_bytes(self, cache_bytes, line_bytes):
        """Return the minimum memory traffic: each input read once and each output written once.

        Inputs count twice if one reduction group exceeds half of `cache_bytes`.
        """
        item_bytes, count, post_ops = ITEM_BYTES[self.dtype], math.prod(self.shape), self.post_ops
        reads_twice = (
            self.direction != "inference" and self._count_group_bytes(line_bytes) > cache_bytes / 2
        )
        affine_bytes = (
            self.shape[-1 if self.is_row_norm else 1]
            * item_bytes
            * (1 if self.kind == "rms" else 2)
        )
        operand_bytes = [
            math.prod(self.get_operand_shape(op.operand)) * item_bytes
            for op in (*self.pre_ops, *post_ops)
            if op.operand
        ]
        table_bytes = 2 * self.has_rope * math.prod(self.get_operand_shape("position")) * item_bytes
        condition_bytes = count * sum(post_op.name == "select" for post_op in post_ops)
        residual = self.fusion == "residual"
        forward = (
            (1 + 2 * residual + reads_twice) * self.x_bytes
            + affine_bytes
            + sum(operand_bytes)
            + condition_bytes
            + table_bytes
        )
        forward += count * ITEM_BYTES[self.result_dtype]
        # Each operand is read and has a gradient, except that a final addend's gradient is dy.
        if post_ops[-1:] == (PostOp("add", operand="full"),):
            operand_bytes.pop()
        backward = (3 + residual + 2 * reads_twice) * self.x_bytes + 2 * (
            affine_bytes + sum(operand_bytes)
        )
        # With a pre-op, x is read besides the sum, and the residual has a gradient of its own.
        backward += table_bytes + 2 * residual * bool(self.pre_chain) * self.x_bytes
        return {"backward": backward, "step": forward + backward}.get(self.direction, forward)

    def _count_group_bytes(self, line_bytes):
        """Return the total size of the cache lines that hold one reduction group."""
        item_bytes = ITEM_BYTES[self.dtype]
        if self.is_row_norm:
            return self.shape[-1] * item_bytes
        samples, channels, *spatial = self.shape
        if self.has_axes:
            return channels * line_bytes
        position_count = math.prod(spatial) * (samples if self.kind == "batch" else 1)
        segment_bytes = (channels // self.groups if self.groups else 1) * item_bytes
        if self.layout == "last" or not spatial:
            segment_bytes = min(
                math.ceil(segment_bytes / line_bytes) * line_bytes, channels * item_bytes
            )
        return position_count * segment_bytes
