"""Random shapes, strides, dtypes, op chains and combinations of fusions against the reference."""

import random

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st
from norm_helpers import (
    ARITHMETIC,
    BF16,
    COMPARISONS,
    E4M3,
    E5M2,
    ELTWISE,
    F16,
    F32,
    FLOATS,
    LAYER,
    NORM_VARIANTS,
    RMS,
    S8,
    U8,
    NormRunner,
    Op,
    add_random_stats,
    assert_same_bits,
    make_misaligned_copy,
    make_positive_array,
    make_random_array,
    make_rope,
    mark_exhaustive,
    parametrize_libraries,
    replace,
    upload_array,
    verify_backward,
    verify_forward,
)

SIZES = st.sampled_from([1, 2, 3, 4, 7, 8, 12, 16, 17, 31, 32, 40, 65])
SEEDS = st.integers(0, 1000)
NO_GRADIENT = ("round", *COMPARISONS)


def configure_examples(count, phases=tuple(Phase)):
    """Return a decorator that draws the same `count` examples on every run and array library.

    Identical examples share their compiled kernels.
    """
    apply_settings = settings(
        max_examples=count,
        phases=phases,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(7)(apply_settings(test))


@st.composite
def draw_shape(draw, min_rank):
    shape = draw(st.lists(SIZES, min_size=min_rank, max_size=5))
    while np.prod(shape) > 20000:
        shape[np.argmax(shape)] //= 2
    return tuple(shape)


@st.composite
def draw_view(draw, shape, dtype, reversible):
    """Draw a random view of `shape` with permuted axes, steps, padding and misalignment."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    steps = [step if reversible else abs(step) for step in steps]
    paddings = [draw(st.sampled_from([0, 0, 1])) for _ in shape]
    storage_shape = [
        size * abs(step) + pad for size, step, pad in zip(shape, steps, paddings, strict=True)
    ]
    memory = make_random_array(tuple(storage_shape[axis] for axis in order), dtype, draw(SEEDS))
    if draw(st.booleans()):
        memory = make_misaligned_copy(memory)
    stepped = memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    return stepped[tuple(map(slice, shape))]


@st.composite
def draw_call(draw, dtype=F32, strided=False, reversible=False):
    variant = draw(st.sampled_from(NORM_VARIANTS))
    shape = draw(draw_shape(1 if variant.normalizes_rows else 2))
    assume(variant.kind != "batch" or np.prod(shape) > shape[1])
    fields = {"eps": draw(st.sampled_from([1e-5, 1e-3, 1.0]))}
    if variant.normalizes_rows:
        fields["axis"] = draw(st.integers(-len(shape), -1))
    if variant.kind == "group":
        divisors = [count for count in range(1, shape[1] + 1) if shape[1] % count == 0]
        fields["groups"] = draw(st.sampled_from(divisors))
    if strided:
        fields["x"] = draw(draw_view(shape, dtype, reversible))
    return variant.make_call(shape, dtype, draw(SEEDS), **fields)


@st.composite
def draw_binary_op(draw, shape):
    dims = tuple(size if draw(st.booleans()) else 1 for size in shape)
    dims = dims[draw(st.integers(0, len(dims))) :]
    operand = make_positive_array(dims, draw(st.sampled_from(FLOATS)), draw(SEEDS))
    name = draw(st.sampled_from([*ARITHMETIC, *ARITHMETIC, *COMPARISONS, "prelu", "select"]))
    return Op(
        name,
        operand=operand,
        cond=make_random_array(shape, seed=9) > 0 if name == "select" else None,
    )


@configure_examples(120)
@given(data=st.data())
def test_any_shape_and_strides(array_library, data):
    call = data.draw(draw_call(strided=True, reversible=array_library.name != "torch"))
    dy = data.draw(draw_view(call.x.shape, F32, array_library.name != "torch"))
    verify_backward(array_library, add_random_stats(call) if data.draw(st.booleans()) else call, dy)


# Each example compiles a kernel, and so would each step of shrinking.
@configure_examples(6, phases=[Phase.generate])
@given(data=st.data())
def test_any_dtypes_and_post_ops(array_library, data):
    dtypes = st.sampled_from([*FLOATS, S8, U8])
    call = data.draw(draw_call(data.draw(dtypes)))
    post_op_lists = st.lists(
        st.sampled_from(ELTWISE) | draw_binary_op(call.x.shape), min_size=2, max_size=6
    )
    call = replace(call, dtype=data.draw(dtypes), post_ops=tuple(data.draw(post_op_lists)))
    has_gradient = call.x.dtype in FLOATS and call.dtype in FLOATS
    if has_gradient and not any(op.name in NO_GRADIENT for op in call.post_ops):
        verify_backward(array_library, call)
    else:
        verify_forward(array_library, call)


# The CPU's kernels for these widths are quick to compile.
@parametrize_libraries("numpy")
@configure_examples(14, phases=[Phase.generate])
@given(data=st.data())
def test_any_features_on_short_rows(array_library, data):
    variant, dtype = data.draw(st.sampled_from([LAYER, RMS])), data.draw(st.sampled_from(FLOATS))
    shape = data.draw(st.tuples(st.integers(1, 3), st.integers(60, 150), st.integers(1, 16)))
    post_op_lists = st.lists(st.sampled_from(ELTWISE) | draw_binary_op(shape), max_size=3)
    extras = {"weight": None, "bias": None, "residual": make_random_array(shape, dtype, 3)}
    fields = {name: extras[name] for name in extras if data.draw(st.booleans())}
    call = variant.make_call(shape, dtype, post_ops=tuple(data.draw(post_op_lists)), **fields)
    if any(op.name in NO_GRADIENT for op in call.post_ops):
        verify_forward(array_library, replace(call, dtype=S8, dst_scale=0.05, dst_zero_point=3))
    else:
        verify_backward(array_library, call)


# These are finite and differentiable for every input, so the bounds of a chain stay tight.
SMOOTH_OPS = [op for op in ELTWISE if op.name in ("swish", "tanh", "linear", "gelu_erf", "abs")]
UNARY_OPS = [*SMOOTH_OPS, Op("cast", dtype=BF16), Op("cast", dtype=F16)]


def draw_broadcast_shape(rng, shape):
    return tuple(size if rng.random() < 0.5 else 1 for size in shape)


def draw_operand(rng, shape, dtype):
    """Draw a number, or an array that broadcasts to `shape` and may be a slice of a wider one."""
    if rng.random() < 0.15:
        return rng.uniform(0.5, 2)
    *leading_dims, width = draw_broadcast_shape(rng, shape)
    chunks = make_positive_array(
        (*leading_dims, rng.choice([1, 2]) * width), dtype, rng.randrange(99)
    )
    return chunks[..., :width]


def draw_op_chain(rng, shape, dtype):
    """Draw up to three unary ops, or binary ones with up to two operand ops."""
    return [
        rng.choice(UNARY_OPS)
        if rng.random() < 0.4
        else Op(
            rng.choice(["add", "mul", "mul", "sub", "max"]),
            operand=draw_operand(rng, shape, rng.choice([dtype, F32])),
            operand_ops=tuple(rng.choices(UNARY_OPS, k=rng.randrange(3))),
        )
        for _ in range(rng.randrange(4))
    ]


def draw_rope(rng, shape, dtype):
    width = rng.choice([shape[-1] // 2 * 2, 2 * rng.randint(1, shape[-1] // 2)])
    return make_rope(
        (*draw_broadcast_shape(rng, shape[:-1]), width),
        rng.choice([dtype, F32]),
        interleaved=rng.random() < 0.5,
        product_dtype=rng.choice([None, BF16]),
    )


def draw_fused_call(rng, is_quantized):
    """Draw a call in which each fusion that its norm allows is present with some probability."""
    variant = rng.choice([LAYER, RMS] if is_quantized else [LAYER, RMS, LAYER, RMS, *NORM_VARIANTS])
    dtype = rng.choice([BF16, BF16, F32, F32, *FLOATS])
    width = rng.choice([128, 256, 384, 1152] if is_quantized else [6, 16, 35, 64, 96, 130, 520])
    shape = (rng.choice([2, 3]), *rng.choices([1, 2, 4, 5], k=rng.randint(1, 2)), width)
    post_ops = draw_op_chain(rng, shape, dtype)
    fields = {"weight_offset": rng.choice([0.0, 1.0])}
    normalizes_last_axis = variant.normalizes_rows and rng.random() < 0.75
    if normalizes_last_axis:
        fields["axis"] = rng.choice([-1, -1, -1, -2])
        if rng.random() < 0.5:
            post_ops.insert(rng.randint(0, len(post_ops)), draw_rope(rng, shape, dtype))
    elif variant.normalizes_rows:
        fields["axes"] = tuple(range(1, rng.randint(2, len(shape) - 1)))
        variant = variant._replace(is_channels_last=rng.random() < 0.3)
    if rng.random() < 0.5:
        fields["residual"] = variant.apply_layout(make_random_array(shape, dtype, 3))
    if rng.random() < 0.3:
        fields["x"] = make_random_array((*shape[:-1], 3 * width), dtype)[..., width : 2 * width]
    pre_ops = draw_op_chain(rng, shape, dtype)
    call = variant.make_call(
        shape, dtype, pre_ops=tuple(pre_ops), post_ops=tuple(post_ops), **fields
    )
    if not is_quantized:
        return call
    block_modes = ["per_block", "per_block", "mx", "mx_ceil"] if normalizes_last_axis else []
    mode = rng.choice(["per_row", *block_modes])
    block_size = rng.choice([64, 128]) if mode == "per_block" else None
    return replace(call, dtype=rng.choice([E4M3, E5M2, S8]), dst_scale=mode, block_size=block_size)


# Each example compiles kernels. Hypothesis would start with minimal examples, which fuse nothing,
# so these draw from a seeded generator. --exhaustive runs many more.
FUSION_SEEDS = [*range(4), *map(mark_exhaustive, range(4, 100))]


@pytest.mark.parametrize("example_seed", FUSION_SEEDS)
def test_any_combination_of_fusions_forward_and_backward(array_library, example_seed):
    call = draw_fused_call(random.Random(example_seed), is_quantized=False)
    dsum = None if call.residual is None else make_random_array(call.x.shape, call.x.dtype, 4)
    verify_backward(array_library, call, dsum=dsum)


@pytest.mark.parametrize("example_seed", FUSION_SEEDS)
def test_any_combination_of_fusions_with_a_computed_scale(array_library, example_seed):
    rng = random.Random(example_seed)
    runner = NormRunner(array_library, draw_fused_call(rng, is_quantized=True))
    expected = runner.verify_forward()
    destinations = {
        "scale_out": upload_array(array_library, np.zeros_like(expected.scale, order="F"))
    }
    if "residual" in runner.keywords:
        destinations["sum_out"] = runner.keywords["residual"]
    assert_same_bits(runner.verify_forward(**destinations).y, expected.y)
