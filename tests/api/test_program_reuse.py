"""After a warm-up, calls at new sizes run existing programs and trace nothing."""

import numpy as np
import pytest
from norm_helpers import make_random_array, parametrize_libraries

from primkey.primitives import backward, batch_norm, group_norm, layer_norm, ops, rms_norm
from primkey.primitives.trace.program_table import clear_programs, count_programs

WIDTH = 24
# Each size takes one of a few branches in the planners. A program that is specialized to a size
# makes every size trace, so no size is in both lists.
WARMUP_SIZES = [(a, b) for a in range(2, 20) for b in range(2, 20) if a % 6 < 5 and b % 6 < 5]
NEW_SIZES = [(a, b) for a in (5, 11, 17) for b in (5, 11, 17)]


def run_backward(result, **keywords):
    return backward(result, result.y, **keywords)


def run_residual_backward(x, weight):
    result = rms_norm(x, weight, residual=x * 2, full_output=True)
    return backward(result, result.y, result.sum)


def run_in_place_residual(x, weight):
    residual = x * 2
    return rms_norm(x, weight, residual=residual, sum_out=residual, out=x)


def run_operand_backward(x, weight):
    post_ops = [ops.mul(x[:, :1] * 2), ops.add(x[0] * 2)]
    return run_backward(layer_norm(x, weight, post_ops=post_ops, full_output=True))


def run_pre_op_backward(x, weight):
    pre_ops = [ops.mul(x[:, :1] * 2), ops.mul(x[..., :1] * 2)]
    return run_backward(rms_norm(x, weight, pre_ops=pre_ops, residual=x * 2, full_output=True))


def run_channel_operand_backward(x, weight):
    x = to_channels_first(x)
    pre_ops = [ops.add(x[..., :1] * 2), ops.mul(x[:, :1] * 2)]
    return run_backward(group_norm(x, 4, weight, pre_ops=pre_ops, full_output=True))


def to_channels_first(x):
    return x.swapaxes(1, 2)


# Each takes a contiguous x of shape (a, b, WIDTH), and a weight of shape (WIDTH,).
CALLS = {
    "rms": rms_norm,
    "layer": lambda x, w: layer_norm(x, w, w),
    "group": lambda x, w: group_norm(to_channels_first(x), 4, w, w),
    "group_rows": lambda x, w: group_norm(x.reshape(len(x), WIDTH, -1), 4, w, w),
    "batch": lambda x, w: batch_norm(to_channels_first(x), w, w, update_running=(w * 0, w * w)),
    "given_stats": lambda x, w: rms_norm(x, w, stats=(None, x[..., 0] ** 2)),
    "backward": lambda x, w: run_backward(rms_norm(x, w, full_output=True)),
    "backward_out": lambda x, w: run_backward(rms_norm(x, w, full_output=True), out=x * 0),
    "group_backward": lambda x, w: run_backward(
        group_norm(to_channels_first(x), 4, w, w, full_output=True)
    ),
    "out": lambda x, w: rms_norm(x, w, out=x * 0),
    "in_place_residual": run_in_place_residual,
    "residual_backward": run_residual_backward,
    "operands": lambda x, w: layer_norm(x, w, post_ops=[ops.mul(x[:, :1]), ops.add(1 / len(x))]),
    "operand_backward": run_operand_backward,
    "pre_op_backward": run_pre_op_backward,
    "channel_operand_backward": run_channel_operand_backward,
    "static_scale": lambda x, w: rms_norm(x, w, dtype="int8", dst_scale=1 / len(x)),
    "per_row_scale": lambda x, w: rms_norm(
        x, w, dtype="int8", dst_scale="per_row", full_output=True
    ),
    "row_gaps": lambda x, w: rms_norm(x[..., :8], w[:8]),
    "last_token": lambda x, w: rms_norm(x[:, -1], w),
    "inner_step": lambda x, w: rms_norm(x[..., ::2], w[::2]),
    "swapped_rows": lambda x, w: rms_norm(x.swapaxes(0, 1), w),
    "interleaved_out": lambda x, w: rms_norm(x[..., :8], w[:8], out=x[..., 8:16]),
}


@pytest.mark.parametrize("name", CALLS)
@parametrize_libraries("numpy", "torch")
def test_new_sizes_trace_no_program(array_library, name):
    def run_sizes(sizes):
        for size in sizes:
            CALLS[name](array_library.upload_array(make_random_array((*size, WIDTH))), weight)

    weight = array_library.upload_array(np.ones(WIDTH, np.float32))
    clear_programs()
    run_sizes(WARMUP_SIZES)
    warm_count = count_programs()
    assert 0 < warm_count < len(WARMUP_SIZES) // 2
    run_sizes(NEW_SIZES)
    assert count_programs() == warm_count
