"""Random problems, which cover every feature through every interface."""

import itertools
import math
import random
from dataclasses import replace

from .cases import (
    BLOCK_SIZES,
    COMPARISONS,
    INTEGER_DTYPES,
    ITEM_BYTES,
    NORMS,
    ROPES,
    SCALED_RESULT_DTYPES,
    Case,
)

# A template's problems differ only in shape, view and interface, so they share most kernels.
PROBLEMS_PER_TEMPLATE, COMMAND_CASE_COUNT = 3, 6
MIN_ELEMENTS = 64
# Ten times the x of a usual case: 3 million float32 on a CPU, and 20 million bfloat16 on a GPU.
MAX_BYTES = {"cpu": 128 << 20, "cuda": 400 << 20}
# `primkey run` checks against a float64 reference in NumPy, which is slow.
MAX_COMMAND_ELEMENTS = 1 << 20
# The post-ops that a layer can fuse, with its name for each.
ACTIVATIONS = {name: name for name in ("relu", "elu", "silu", "gelu_tanh", "hardswish", "mish")}
ACTIVATIONS |= {"tanh": "tanh", "gelu_erf": "gelu", "logistic": "sigmoid"}

_ROW_NORMS, _CHANNEL_NORMS = ("layer", "rms"), ("group", "batch", "instance")
_FLOAT_DTYPES = ("f32", "bf16", "f16", "f32", "bf16", "f64", "f16")
# Each post-op, preceded by any post-ops that keep its input within its domain.
_POST_OPS = (
    "elu gelu_erf gelu_tanh hardswish mish logistic tanh relu:0.1 swish:1.5 soft_relu hardsigmoid "
    "linear:0.5:1 clip:-1:2 clip_v2:-1:2 pow:0.5:3 exp square abs round abs+linear:1:1+log "
    "abs+linear:1:1+sqrt add:full sub:channel mul:sample div:full max:channel min:0.5 mul:0.5 "
    "ge:full gt:channel le:0.5 lt:sample round+eq:1 round+ne:0 select:full prelu:channel "
    "sum:full"
)
_LONG_CHAIN = "mul:channel+add:sample+silu+linear:0.9:0.1+gelu_tanh+add:full+tanh+mul:2"
_NO_GRADIENT = (*COMPARISONS, "round", "select", "sum")


def _generate_templates():
    """Yield for each template the norms that support it, and the `Case` fields that it sets."""
    for _ in range(2):
        yield from (((norm,), {}) for norm in NORMS)
    for fusion in ("silu", "relu", "add_relu"):
        yield _CHANNEL_NORMS, {"fusion": fusion}
    for chain in _POST_OPS.split():
        yield _CHANNEL_NORMS if "prelu" in chain else NORMS, {"chain": tuple(chain.split("+"))}
    for length in (4, 8, 16, 32):
        yield NORMS, {"chain": tuple((_LONG_CHAIN.split("+") * 4)[:length])}
    for norms, chain in (
        (_ROW_NORMS, ()),
        (_ROW_NORMS, ("gelu_erf",)),
        (_CHANNEL_NORMS, ()),
        (_CHANNEL_NORMS, ("silu",)),
    ):
        yield norms, {"fusion": "residual", "chain": chain}
    for fusion in (*SCALED_RESULT_DTYPES, "modulate"):
        yield _ROW_NORMS, {"fusion": fusion}
    for quantized, fusion in (("s8", "plain"), ("u8", "relu"), ("fp8", "silu")):
        yield NORMS, {"quantized": quantized, "fusion": fusion}
    for dtype, fusion in itertools.product(INTEGER_DTYPES, ("plain", "relu", "plain")):
        yield NORMS, {"dtype": dtype, "fusion": fusion}
    yield _ROW_NORMS, {"fusion": "weight_offset"}
    yield _ROW_NORMS, {"chain": ("cast", "mul:channel"), "dtype": "bf16"}
    for post_op in ("gate:full", *ROPES):
        yield _ROW_NORMS, {"chain": (post_op,)}
    yield _ROW_NORMS, {"pre_chain": ("gate:full",)}
    yield _ROW_NORMS, {"pre_chain": ("mul:sample",), "fusion": "residual"}
    yield _CHANNEL_NORMS, {"pre_chain": ("add:sample",), "fusion": "silu"}
    yield _CHANNEL_NORMS, {"pre_chain": ("add:channel",), "fusion": "relu"}
    for fusion in ("plain", "silu"):
        yield _ROW_NORMS, {"has_axes": True, "fusion": fusion}


def generate_cases(device, dtype, seed):
    """Yield the random cases of `seed`. If `dtype` is None, each template has its own dtype."""
    rng = random.Random(seed)
    norms, floats = itertools.cycle(NORMS), itertools.cycle(_FLOAT_DTYPES)
    remaining_commands = COMMAND_CASE_COUNT
    for supported_norms, fields in _generate_templates():
        norm, template_dtype = (
            next(n for n in norms if n in supported_norms),
            fields.get("dtype") or next(floats),
        )
        if dtype and (dtype in INTEGER_DTYPES) != (template_dtype in INTEGER_DTYPES):
            continue
        kind = "group" if norm == "instance" else norm
        template = Case("random", kind, (), "", instance=norm == "instance")
        template = replace(template, **fields | {"dtype": dtype or template_dtype})
        if not (template.is_row_norm or template.accumulates or template.has_axes):
            template = replace(template, layout=rng.choice(("first", "last")))
        for index in range(PROBLEMS_PER_TEMPLATE):
            case = _draw_shape(template, rng, MAX_BYTES["cpu" if device == "cpu" else "cuda"])
            views = ("offset", "sliced", "transposed") * (not case.accumulates)
            case = replace(case, view=rng.choice(("",) * 7 + views))
            case = replace(case, direction=_draw_direction(case, index, rng))
            suits_command = not (case.view or case.has_gradients or case.accumulates)
            if (
                remaining_commands
                and suits_command
                and math.prod(case.shape) <= MAX_COMMAND_ELEMENTS
                and not index
            ):
                remaining_commands -= 1
                yield replace(case, interface="command")
            else:
                yield replace(case, interface=rng.choice(_list_interfaces(case)))


def _draw_direction(case, index, rng):
    forward = rng.choice(("forward", "inference")) if case.kind == "batch" else "forward"
    if case.dtype in INTEGER_DTYPES:
        return "inference" if case.kind == "batch" else forward
    is_differentiable = case.result_dtype == case.dtype and all(
        s.name not in _NO_GRADIENT for s in case.post_ops
    )
    return (
        "backward"
        if is_differentiable and (index == 1 or (index and rng.random() < 0.5))
        else forward
    )


def _list_interfaces(case):
    interfaces = ["function", "prepared"]
    # CuPy has no 8-bit floats, and bfloat16 only in part.
    if not {case.dtype, case.result_dtype} & {"bf16", "fp8"}:
        interfaces.append("array")
    fusable = len(case.post_ops) <= 1 and all(
        s.name in ACTIVATIONS and not s.scalars for s in case.post_ops
    )
    floats = case.dtype == case.result_dtype and case.dtype not in INTEGER_DTYPES
    has_layer = fusable and floats and case.has_plain_norm and case.fusion != "residual"
    return interfaces + ["module"] * 3 * has_layer


def _draw_shape(template, rng, max_bytes):
    def draw_log_uniform(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))

    def draw_factors(count, parts):
        """Return `parts` random sizes whose product is at most `count`."""
        sizes = []
        for remaining_parts in range(parts, 0, -1):
            equal_factor = count ** (1 / remaining_parts)
            sizes.append(
                count
                if remaining_parts == 1
                else min(count, draw_log_uniform(max(1, equal_factor / 2), equal_factor * 2))
            )
            count //= sizes[-1]
        return sizes

    count = draw_log_uniform(MIN_ELEMENTS, max_bytes // max(ITEM_BYTES[template.dtype], 2))
    # Two in five sizes are arbitrary, and the rest are multiples of a vector width.
    multiple = BLOCK_SIZES.get(template.fusion) or rng.choice((1, 1, 8, 16, 32))
    multiple = max(multiple, 2 * template.has_rope)
    if template.is_row_norm:
        width = multiple * draw_log_uniform(max(1, 3 / multiple), min(count, 65536) / multiple)
        rank = 3 if template.fusion == "modulate" else rng.randint(2, 5)
        return replace(template, shape=(*draw_factors(max(1, count // width), rank - 1), width))
    rank = rng.choice(
        (2,) * (template.layout == "first" and not (template.instance or template.has_axes))
        + (3, 4, 4, 4, 5)
    )
    channels = multiple * draw_log_uniform(max(1, 3 / multiple), min(count / 8, 4096) / multiple)
    position_count = max(8, count // channels)
    samples = draw_log_uniform(1, min(256, position_count / 8)) if rank > 2 else position_count
    shape = (samples, channels, *draw_factors(position_count // samples, rank - 2))
    # Normalizing a group of one or two values gives a constant, so groups are larger.
    min_group_channels = 1 if rank > 2 else 3
    divisors = [
        n for n in range(1, 65) if channels % n == 0 and channels // n >= min_group_channels
    ]
    groups = channels if template.instance else rng.choice(divisors) * (template.kind == "group")
    return replace(template, shape=shape, groups=groups)
