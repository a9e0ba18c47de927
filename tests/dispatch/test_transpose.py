"""Transposed views, which the transpose kernel copies."""

import numpy as np
import pytest
from norm_helpers import (
    BF16,
    F32,
    GROUP,
    LAYER,
    NormRunner,
    assert_same_bits,
    get_element_strides,
    make_misaligned_copy,
    make_poisoned_array,
    make_random_array,
    parametrize_cases,
    to_channels_last,
    upload_array,
)

from primkey.primitives import layer_norm, prepare
from primkey.primitives.arrays import TracedArray, get_array_backend
from primkey.primitives.cache import default_cache
from primkey.primitives.dispatch import copy_ops, dispatcher
from primkey.primitives.dispatch.native_entry import create_entry, make_interpreter_key
from primkey.primitives.keys import Transposer
from primkey.primitives.trace.program_table import clear_programs, count_programs

# Each takes a view of an array of shape (3, 2, 2, rows, columns).
VIEWS = {
    "dense": lambda x: x,
    "misaligned": make_misaligned_copy,
    "one_matrix": lambda x: x[1, 1, 1],
    "cropped": lambda x: x[:, :, :, 1:, :-1],
    "two_outer_axes": lambda x: x[::2],
    "outer_axis_between": lambda x: x.swapaxes(2, 3)[:, 0],
    "reversed": lambda x: x[::-1, :, :, ::-1],
}


def find_transpose(result, source):
    backend = get_array_backend(source, "x")
    descs = (backend.describe_array(array, "x") for array in (result, source))
    return copy_ops.find_transpose(backend.get_device(source), *descs)


def run_copy(result, source):
    backend = get_array_backend(source, "x")

    def trace_call(tracer, _, references):
        arrays = [
            TracedArray(
                reference,
                backend.describe_array(tracer.get_example(reference), "x"),
                backend.read_array(tracer, reference).address,
            )
            for reference in references
        ]
        copy_ops.trace_copy(tracer, backend, backend.get_device(source), *arrays)

    create_entry(trace_call)(None, result, source)


def list_transposers(norm):
    return [key.kernel for key, _ in norm.kernels if isinstance(key.kernel, Transposer)]


@parametrize_cases("dtype", ["u1", pytest.param("f2", marks=pytest.mark.portable), "f4", "f8"])
@parametrize_cases("matrix_shape", [(65, 67), (9, 541), (530, 10), (256, 128), (300, 17)])
@parametrize_cases("view", ["dense", "misaligned", "cropped"])
def test_transposing_copy_is_exact_and_stays_in_bounds(array_library, dtype, matrix_shape, view):
    row_count, column_count = matrix_shape
    row_bytes = column_count * np.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers(0, 256, (3, 2, 2, row_count, row_bytes), "u1")
    x = VIEWS[view](bits.view(dtype)).swapaxes(-1, -2)
    expected = np.zeros((*x.shape[:-2], x.shape[-2] + 2, x.shape[-1] + 3), dtype)
    source, padded = upload_array(array_library, x), upload_array(array_library, expected)
    result = padded[..., 1:-1, 2:-1]
    assert find_transpose(result, source)
    run_copy(result, source)
    expected[..., 1:-1, 2:-1] = x
    assert_same_bits(array_library.download_array(padded), expected)


@parametrize_cases("view", VIEWS)
def test_layer_norm_reads_and_writes_transposed_views(array_library, view):
    x = VIEWS[view](make_random_array((3, 2, 2, 70, 67), BF16)).swapaxes(-1, -2)
    runner = NormRunner(array_library, LAYER.make_call(x=x))
    runner.verify_backward()
    expected = [] if view == "outer_axis_between" else [Transposer(2)]
    assert list_transposers(runner.prepare_call()) == expected


def test_new_sizes_of_a_transposed_view_trace_no_program():
    def run_sizes(row_counts):
        for row_count in row_counts:
            layer_norm(np.ones((70, row_count), F32).T)

    clear_programs()
    run_sizes(range(64, 200, 3))
    warm_count = count_programs()
    run_sizes(range(65, 190, 3))
    assert count_programs() == warm_count > 0


def test_arrays_in_other_layouts_than_x_are_transposed(array_library):
    x = make_random_array((2, 24, 9, 11))
    runner = NormRunner(
        array_library,
        GROUP.make_call(x=x, residual=to_channels_last(make_random_array(x.shape, seed=5))),
    )
    out = make_poisoned_array(array_library, to_channels_last(x))
    runner.verify_forward(out=out)
    assert get_element_strides(out) == get_element_strides(to_channels_last(x))
    assert list_transposers(runner.prepare_call(out=out)) == [Transposer(4)]
    runner.verify_backward(to_channels_last(make_random_array(x.shape, seed=6)))


@parametrize_cases(
    "x",
    [
        np.zeros((8, 16), F32).T,
        np.zeros((4096, 7), F32).T,
        np.zeros((100, 8, 9), F32).swapaxes(1, 2),
        np.zeros((128, 256), F32)[:, ::2].T,
        np.zeros((20, 20, 20), F32).swapaxes(0, 1),
        np.zeros((3, 3, 3, 32, 32), F32)[::2, ::2, ::2].swapaxes(3, 4),
    ],
)
def test_other_copies_use_the_array_library(x):
    assert find_transpose(np.empty(x.shape, F32), x) is None


def test_warmup_keys_include_the_transpose_kernel(array_library):
    desc = (
        NormRunner(array_library, LAYER.make_call(x=make_random_array((70, 67)).T))
        .prepare_call()
        .desc
    )
    loaded = prepare(desc, device=array_library.device)
    assert list_transposers(loaded) == [Transposer(4)]
    assert {key for key, _ in loaded.kernels} <= {
        *dispatcher.list_warmup_keys(desc, array_library.device),
        make_interpreter_key(),
    }


def test_uncached_transpose_falls_back_if_compilation_is_disabled(
    array_library, monkeypatch, tmp_path
):
    x = make_random_array((70, 67))
    norm_kernels = (
        NormRunner(array_library, LAYER.make_call(x=np.ascontiguousarray(x.T)))
        .prepare_call()
        .kernels
    )
    payloads = {key: default_cache().get(key) for key, _ in norm_kernels}
    monkeypatch.setenv("PRIMKEY_CACHE_DIR", str(tmp_path / "cache"))
    for key, payload in payloads.items():
        default_cache().put(key, payload)
    monkeypatch.setenv("PRIMKEY_NO_COMPILE", "1")
    runner = NormRunner(array_library, LAYER.make_call(x=x.T, eps=1e-4))
    runner.verify_forward()
    assert not list_transposers(runner.prepare_call())
