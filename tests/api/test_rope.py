"""The rope post-op of layer and RMS norm."""

import numpy as np
import pytest
from norm_helpers import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    LAYER,
    RMS,
    SILU,
    NormRunner,
    add_random_stats,
    assert_same_bits,
    make_misaligned_copy,
    make_random_array,
    make_rope,
    mark_exhaustive,
    parametrize_cases,
    parametrize_devices,
    parametrize_libraries,
    replace,
    verify_backward,
    verify_forward,
)

from primkey.primitives import UnsupportedError, backward, ops, rms_norm
from primkey.primitives.lowering import arg_table
from primkey.primitives.lowering.index_mapping import compute_layout
from primkey.primitives.lowering.support import explain_copies
from primkey.primitives.reference import Op
from primkey.primitives.trace.program_table import clear_programs, count_programs

BATCH, TOKENS, HEADS, HEAD_SIZE = QUERY_SHAPE = 3, 5, 4, 128
TO_BF16 = Op("cast", dtype=BF16)


def make_query_call(x=None, table_dims=(1, TOKENS, 1)):
    """Return the QK norm and rotation of Qwen3, with its rounding points."""
    x = make_random_array(QUERY_SHAPE, BF16) if x is None else x
    weight = make_random_array((HEAD_SIZE,), BF16, 1)
    rope = make_rope((*table_dims, HEAD_SIZE), BF16, product_dtype=BF16)
    post_ops = TO_BF16, Op("mul", operand=weight), TO_BF16, rope
    return RMS.make_call(x=x, weight=None, post_ops=post_ops)


def make_row_call(variant, row_dims, table_dims, dtype=F32, table_dtype=F32, **rope_fields):
    """Return a call that normalizes `row_dims`, with one table row for each token."""
    rope = make_rope((TOKENS, *table_dims), table_dtype, **rope_fields)
    return variant.make_call((BATCH, TOKENS, *row_dims), dtype, axis=2, post_ops=(rope,))


def make_chain_call(*ropes, width=40):
    """Return a call with a residual, and operands that get gradients on each side of `ropes`."""
    shape = BATCH, TOKENS, width
    post_ops = (
        Op("mul", operand=make_random_array((BATCH, 1, width), seed=5)),
        SILU,
        *ropes,
        Op("mul", operand=make_random_array(shape, seed=6)),
        Op("tanh"),
        Op("mul", operand=make_random_array((BATCH, TOKENS, 1), seed=9)),
        Op("add", operand=make_random_array((width,), seed=7)),
    )
    return LAYER.make_call(shape, residual=make_random_array(shape, seed=3), post_ops=post_ops)


CALLS = {
    "qk_norm": make_query_call,
    "all_heads": lambda: make_row_call(RMS, (20, 128), (1, 128), BF16, interleaved=True),
    "partial_per_head": lambda: make_row_call(LAYER, (45, 50), (45, 22), F16),
    "odd_last_axis": lambda: make_row_call(RMS, (7,), (6,), interleaved=True),
    "chain": lambda: make_chain_call(make_rope((TOKENS, 24))),
}
EXHAUSTIVE_CALLS = {
    "width_2": lambda: make_row_call(RMS, (2,), (2,)),
    "width_64": lambda: make_row_call(LAYER, (64,), (64,), F16, F16),
    "width_96": lambda: make_row_call(RMS, (96,), (96,), BF16),
    "float64_tables": lambda: make_row_call(RMS, (256,), (256,), F32, F64, interleaved=True),
    "quarter_of_256": lambda: make_row_call(RMS, (256,), (64,), BF16, BF16),
    "half_split_heads": lambda: make_row_call(RMS, (33, 128), (1, 128), BF16, BF16),
    "partial_interleaved": lambda: make_row_call(LAYER, (3, 30), (1, 10), F64, interleaved=True),
    "odd_heads": lambda: make_row_call(LAYER, (4, 13), (4, 8), BF16),
    "wide_head": lambda: make_row_call(RMS, (40_000,), (39_000,), BF16, BF16),
    "wider_than_registers": lambda: make_row_call(RMS, (3, 100_000), (1, 70_000)),
    "given_statistics": lambda: add_random_stats(make_row_call(LAYER, (48,), (48,))),
    "pre_ops": lambda: replace(
        make_query_call(),
        residual=make_random_array(QUERY_SHAPE, BF16, 3),
        pre_ops=tuple(
            Op("mul", operand=make_random_array(dims, seed=8))
            for dims in ((BATCH, 1, 1, HEAD_SIZE), (BATCH, TOKENS, HEADS, 1), (HEADS, HEAD_SIZE))
        ),
    ),
    "two_ropes": lambda: make_chain_call(
        make_rope((TOKENS, 24)), SILU, make_rope((BATCH, 1, 36), seed=1, interleaved=True)
    ),
}
parametrize_calls = pytest.mark.parametrize(
    "make_call",
    [pytest.param(make_call, id=name) for name, make_call in CALLS.items()]
    + [
        pytest.param(make_call, id=name, marks=pytest.mark.exhaustive)
        for name, make_call in EXHAUSTIVE_CALLS.items()
    ],
)


@parametrize_calls
def test_values_and_gradients_match_the_reference(array_library, make_call):
    verify_backward(array_library, make_call())


@parametrize_calls
@parametrize_devices
def test_y_and_sum_may_overwrite_x_and_residual(array_library, make_call):
    runner = NormRunner(array_library, make_call())
    runner.verify_forward(out=runner.x, sum_out=runner.keywords.get("residual"))


@parametrize_calls
@parametrize_devices
def test_dx_may_overwrite_dy(array_library, make_call):
    runner = NormRunner(array_library, make_call())
    dy = make_random_array(runner.call.x.shape, runner.call.x.dtype, 21)
    expected = runner.verify_backward(dy)
    buffer = array_library.upload_array(dy.copy())
    grads = backward(runner.result, buffer, out=buffer)
    assert_same_bits(array_library.download_array(buffer), expected.x)
    if expected.weight is not None:
        assert_same_bits(array_library.download_array(grads.weight), expected.weight)


@parametrize_cases("name", ["qk_norm", "all_heads", "chain"])
@parametrize_devices
def test_misaligned_arrays_give_the_same_bits(array_library, name):
    call = CALLS[name]()
    post_ops = tuple(
        replace(op, cos=make_misaligned_copy(op.cos)) if op.name == "rope" else op
        for op in call.post_ops
    )
    expected = verify_forward(array_library, call).y, verify_backward(array_library, call).x
    for changed in (
        replace(call, x=make_misaligned_copy(call.x)),
        replace(call, post_ops=post_ops),
    ):
        runner = NormRunner(array_library, changed)
        assert_same_bits(runner.verify_backward().x, expected[1])
        assert_same_bits(runner.verify_forward(out=runner.x).y, expected[0])


def make_packed_query():
    return make_random_array((BATCH, TOKENS, 3 * HEADS, HEAD_SIZE), BF16)[:, :, HEADS : 2 * HEADS]


def make_head_major_query():
    return make_random_array((BATCH, HEADS, TOKENS, HEAD_SIZE), BF16)


@pytest.mark.parametrize("table_batch", [1, BATCH])
@pytest.mark.parametrize(
    ("make_x", "token_axis"),
    [
        (make_packed_query, 1),
        (lambda: make_packed_query().swapaxes(1, 2), 2),
        (make_head_major_query, 2),
        (lambda: make_head_major_query().swapaxes(1, 2), 1),
        (lambda: make_random_array((BATCH, 9, 7, HEAD_SIZE), BF16)[:, 2 : 2 + TOKENS, 1:], 1),
    ],
    ids=["packed", "packed_transposed", "head_major", "head_major_transposed", "sliced_twice"],
)
def test_views_and_broadcast_tables_are_not_copied(array_library, make_x, token_axis, table_batch):
    table_dims = (table_batch, TOKENS, 1) if token_axis == 1 else (table_batch, 1, TOKENS)
    runner = NormRunner(array_library, make_query_call(make_x(), table_dims))
    runner.verify_backward(dy=make_random_array(runner.call.x.shape, BF16, 21))
    desc = runner.prepare_call().desc
    assert explain_copies(desc, compute_layout(desc, arg_table.get_arg_descs(desc))) == []
    runner.verify_forward(out=runner.x)


def test_operand_that_broadcasts_over_batch_and_heads_is_not_copied(array_library):
    operand = make_random_array((TOKENS, 1, 24), seed=5)
    call = RMS.make_call((BATCH, TOKENS, HEADS, 24), post_ops=(Op("mul", operand=operand),))
    runner = NormRunner(array_library, call)
    runner.verify_backward()
    desc = runner.prepare_call().desc
    assert explain_copies(desc, compute_layout(desc, arg_table.get_arg_descs(desc))) == []


@pytest.mark.parametrize("step", [1, 2])
@parametrize_devices
def test_tables_may_be_views_expanded_over_the_normalized_heads(array_library, step):
    call = CALLS["all_heads"]()
    rope = make_rope((TOKENS, 1, 256), interleaved=True)
    columns = slice(0, 128 * step, step)
    cos, sin = (
        np.broadcast_to(table[..., columns], call.x.shape) for table in (rope.cos, rope.sin)
    )
    verify_backward(array_library, replace(call, post_ops=(replace(rope, cos=cos, sin=sin),)))


@parametrize_devices
def test_products_are_rounded_as_in_bfloat16_arithmetic(array_library):
    call = make_query_call()
    *norm_ops, rope = call.post_ops
    q = verify_forward(array_library, replace(call, post_ops=tuple(norm_ops))).y
    first, second = np.split(q, 2, axis=-1)
    expected = q * rope.cos + np.concatenate((-second, first), axis=-1) * rope.sin
    assert_same_bits(verify_forward(array_library, call).y, expected)


@pytest.mark.exhaustive
@parametrize_devices
def test_interleaved_products_are_rounded_as_in_float16_arithmetic(array_library):
    call = make_row_call(RMS, (64,), (64,), F16, F16, interleaved=True, product_dtype=F16)
    call = replace(call, weight=call.weight / 1000)  # some products are subnormal
    (rope,) = call.post_ops
    q = verify_forward(array_library, replace(call, post_ops=())).y
    rotated = np.stack((-q[..., 1::2], q[..., ::2]), axis=-1).reshape(q.shape)
    y = verify_forward(array_library, replace(call, post_ops=(Op("cast", dtype=F16), rope))).y
    assert_same_bits(y, q * rope.cos + rotated * rope.sin)


@parametrize_devices
def test_columns_past_the_tables_ignore_an_infinite_neighbor(array_library):
    call = CALLS["partial_per_head"]()
    call.bias[:, [0, 30]] = np.inf
    y = verify_forward(array_library, call).y
    assert np.flatnonzero(~np.isfinite(y).all(axis=(0, 1, 2))).tolist() == [0, 11, 30]


@parametrize_cases(
    "dst_scale, head_size, rotary_width",
    [("per_row", 96, 96), ("mx", 96, 48), mark_exhaustive("per_block", 128, 128)],
)
@parametrize_devices
def test_computed_scale_is_of_the_rotated_values(array_library, dst_scale, head_size, rotary_width):
    call = make_row_call(RMS, (3, head_size), (1, rotary_width), BF16)
    verify_forward(array_library, replace(call, dtype=E4M3, dst_scale=dst_scale))


@pytest.mark.exhaustive
@parametrize_devices
def test_previous_contents_of_y_are_rotated_after_a_sum(array_library):
    previous = Op("sum", 0.5, operand=make_random_array((TOKENS, 96), seed=4))
    call = RMS.make_call((TOKENS, 96), post_ops=(previous, make_rope((TOKENS, 96))))
    verify_forward(array_library, call)


@parametrize_devices
def test_row_results_do_not_depend_on_the_other_rows(array_library):
    """The large call has several threads or blocks, and on a CPU non-temporal stores."""
    x, dy = (make_random_array((4, 2100, 16, HEAD_SIZE), BF16, seed) for seed in (0, 1))
    call = make_query_call(x, (1, 2100, 1))
    *norm_ops, rope = call.post_ops

    def run_rows(batch, tokens):
        tables = replace(rope, cos=rope.cos[:, tokens], sin=rope.sin[:, tokens])
        part = replace(call, x=x[batch, tokens], post_ops=(*norm_ops, tables))
        result = NormRunner(array_library, part)(full_output=True)
        dx = backward(result, array_library.upload_array(dy[batch, tokens])).x
        return [array_library.download_array(array) for array in (result.y, dx)]

    full_results = run_rows(slice(None), slice(None))
    for rows in ((slice(3, 4), slice(2099, None)), (slice(1, 3), slice(1000, 1007))):
        for actual, expected in zip(run_rows(*rows), full_results, strict=True):
            assert_same_bits(actual, expected[rows])


@parametrize_libraries("numpy", "torch")
def test_new_sizes_trace_no_program(array_library):
    def run_sizes(sizes):
        for batch, tokens in sizes:
            x = make_random_array((batch, tokens, 3 * HEADS, HEAD_SIZE), BF16)[:, :, :HEADS]
            result = NormRunner(array_library, make_query_call(x, (1, tokens, 1)))(full_output=True)
            backward(result, result.y)

    clear_programs()
    run_sizes([(batch, tokens) for batch in (2, 4, 6) for tokens in (2, 3, 6, 7)])
    warm_count = count_programs()
    run_sizes([(3, 4), (5, 5), (3, 5)])
    assert count_programs() == warm_count


def test_empty_x_gives_zero_gradients(array_library):
    call = make_query_call(np.zeros((BATCH, 0, HEADS, HEAD_SIZE), BF16), (1, 0, 1))
    assert not verify_backward(array_library, call).operands[1].any()


@pytest.mark.parametrize(
    ("width", "make_post_ops", "message"),
    [
        (8, lambda rope: [rope] * 3, "at most 2 ropes, got 3"),
        (9, lambda rope: [ops.sum(), rope], "sum can precede only a single rope"),
    ],
)
def test_unsupported_chain_raises_before_any_write(width, make_post_ops, message):
    x, out, table = np.ones((2, width), F32), np.zeros((2, width), F32), np.ones(8, F32)
    with pytest.raises(UnsupportedError, match=message):
        rms_norm(x, post_ops=make_post_ops(ops.rope(table, table)), out=out)
    assert not out.any()
