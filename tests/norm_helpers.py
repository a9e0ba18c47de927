"""Builds norm calls, runs them through the public API, and checks them against the reference."""

import dataclasses
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from primkey import primitives
from primkey.primitives.keys import EltwiseAlg
from primkey.primitives.reference import (
    Call,
    Gradients,
    Op,
    Outputs,
    check_backward,
    check_forward,
    round_to_dtype,
)
from primkey.primitives.testing.array_libraries import UnrepresentableArrayError

TESTS_DIRECTORY = Path(__file__).parent
BENCHDNN_DIRECTORY = TESTS_DIRECTORY.parents[1] / "shared" / "benchdnn"
needs_benchdnn = pytest.mark.skipif(
    not BENCHDNN_DIRECTORY.is_dir(),
    reason="oneDNN's benchdnn inputs are not beside the checkout",
)

F64, F32, F16, S8, U8 = map(np.dtype, ("f8", "f4", "f2", "i1", "u1"))
BF16 = np.dtype(ml_dtypes.bfloat16)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
FLOATS = (F32, BF16, F16, F64)

SHAPE = (3, 12, 5, 19)  # too wide for the CPU's short-row kernel, which has its own tests

RELU, SILU = Op("relu"), Op("swish", 1.0)
# The (alpha, beta) of the algorithms that take them. They differ, so swapping them fails a test.
_ELTWISE_CONSTANTS = {
    "relu": (0.125,),
    "elu": (0.75,),
    "linear": (0.5, -1.0),
    "soft_relu": (2.0,),
    "hardsigmoid": (0.25, 0.5),
    "swish": (1.75,),
    "clip": (-0.5, 1.25),
    "clip_v2": (-1.25, 0.5),
    "pow": (0.5, 3.0),
    "hardswish": (0.25, 0.5),
}
ELTWISE = tuple(
    Op(alg.value, *_ELTWISE_CONSTANTS.get(alg, ())) for alg in EltwiseAlg if alg is alg.base
)
ARITHMETIC = ("add", "mul", "max", "min", "div", "sub")
COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")


def parametrize_cases(names, values):
    """Return `pytest.mark.parametrize(names, values)` with readable test ids."""
    return pytest.mark.parametrize(names, values, ids=_format_case_id)


def _format_case_id(value):
    if isinstance(value, Op):
        return value.name
    if isinstance(value, NormVariant | np.dtype):
        return str(value)
    if isinstance(value, tuple):
        return "-".join(str(_format_case_id(part) or part) for part in value) or "none"
    return None


def parametrize_libraries(*names):
    """Return a mark that runs a test on the `names` of the `array_library` fixture."""
    marks = {"torch-cuda": pytest.mark.gpu, "cupy": pytest.mark.gpu}
    values = [pytest.param(name, marks=marks.get(name, ())) for name in names]
    return pytest.mark.parametrize("array_library", values, indirect=True)


parametrize_devices = parametrize_libraries("numpy", "torch-cuda")


def mark_exhaustive(*values):
    """Return a parameter set of `values` that runs only with --exhaustive."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def make_random_array(shape, dtype=F32, seed=0):
    """Return normal values with a nonzero mean, or integers over the whole range of `dtype`."""
    rng = np.random.default_rng([seed, len(shape)])
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return round_to_dtype(rng.normal(0.5, 1.5, shape), dtype)


def make_positive_array(shape, dtype=F32, seed=0):
    """Return uniform random values from 0.5 to 2."""
    return round_to_dtype(np.random.default_rng(seed).uniform(0.5, 2, shape), dtype)


def make_rope(table_shape, dtype=F32, seed=0, **fields):
    """Return a rope op whose tables hold the cosine and sine of independent random angles.

    The two columns of a pair differ, so a kernel that reads only half of a table fails.
    """
    angles = np.random.default_rng(seed).uniform(-np.pi, np.pi, table_shape)
    cos, sin = (round_to_dtype(function(angles), dtype) for function in (np.cos, np.sin))
    return Op("rope", cos=cos, sin=sin, **fields)


def to_channels_last(array):
    """Return a copy of `array` with axis 1 innermost in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def make_misaligned_copy(array):
    """Return a copy of `array` with the same strides, one element past an aligned address."""
    memory = np.empty(array.size + 1, array.dtype)
    view = np.ndarray(array.shape, array.dtype, memory.view(U8), array.itemsize, array.strides)
    view[...] = array
    return view


class NormVariant(NamedTuple):
    """A kind of norm and the memory format of its input."""

    kind: str
    is_channels_last: bool = False

    def __str__(self):
        return self.kind + "_last" * self.is_channels_last

    @property
    def normalizes_rows(self):
        return self.kind in ("layer", "rms")

    def apply_layout(self, array):
        return to_channels_last(array) if self.is_channels_last else array

    def make_call(self, shape=SHAPE, dtype=F32, seed=0, **fields):
        """Return a call on random x, weight and bias, with up to 4 groups. `fields` override."""
        x = (
            fields.pop("x")
            if "x" in fields
            else self.apply_layout(make_random_array(shape, dtype, seed))
        )
        axes = Call(self.kind, x, **fields).normalized_axes
        dims = x.shape[axes] if self.normalizes_rows else x.shape[1:2]
        affine_dtype = x.dtype if x.dtype in FLOATS else F32
        defaults = {"weight": make_random_array(dims, affine_dtype, seed + 1)}
        if self.kind != "rms":
            defaults["bias"] = make_random_array(dims, affine_dtype, seed + 2)
        if self.kind == "group":
            defaults["groups"] = math.gcd(x.shape[1], 4)
        return Call(self.kind, x, **defaults | fields)

    def make_call_for_groups(self, group_values, weight=1.0, bias=0.0, **fields):
        """Return a call whose reduction groups are the rows of `group_values`.

        The rows are repeated three times, so that there are several channels.
        """
        group_values = np.tile(group_values, (3, 1))
        group_count, group_size = group_values.shape
        segment_count = 1 if group_size % 2 or group_size == 2 else 2
        if self.kind == "batch":
            x = np.ascontiguousarray(
                group_values.reshape(group_count, segment_count, -1).swapaxes(0, 1)
            )
        elif self.kind == "group":
            x = group_values.reshape(1, group_count * segment_count, -1)
            fields["groups"] = group_count
        else:
            x = group_values if self.normalizes_rows else group_values[None]
        call = self.make_call(x=self.apply_layout(x), **fields)
        bias = None if call.bias is None else np.full_like(call.bias, bias)
        return replace(call, weight=np.full_like(call.weight, weight), bias=bias)

    def reshape_to_groups(self, array, group_values):
        """Return `array`, from `make_call_for_groups`, as float64 (3, *group_values.shape)."""
        array = array.swapaxes(0, 1) if self.kind == "batch" else array
        return array.astype(F64).reshape(3, *np.shape(group_values))


LAYER, RMS = NormVariant("layer"), NormVariant("rms")
GROUP, GROUP_LAST = NormVariant("group"), NormVariant("group", True)
BATCH, BATCH_LAST = NormVariant("batch"), NormVariant("batch", True)
CHANNEL_VARIANTS = (
    GROUP,
    GROUP_LAST,
    NormVariant("instance"),
    NormVariant("instance", True),
    BATCH,
    BATCH_LAST,
)
CENTERED_VARIANTS = (LAYER, *CHANNEL_VARIANTS)
NORM_VARIANTS = (RMS, *CENTERED_VARIANTS)
# One variant for each memory access pattern of the kernels.
KERNEL_PATTERN_VARIANTS = (LAYER, RMS, GROUP, GROUP_LAST)

replace = dataclasses.replace


def add_random_stats(call, dtype=F32):
    """Return `call` with a random precomputed mean and variance."""
    dims, axes = call.x.shape, call.normalized_axes
    shape = {"group": (dims[0], call.groups), "instance": dims[:2], "batch": dims[1:2]}.get(
        call.kind, dims[: axes.start] + dims[axes.stop :]
    )
    mean = None if call.kind == "rms" else make_random_array(shape, dtype, 11)
    return replace(call, stats=(mean, make_positive_array(shape, dtype, 12)))


def upload_array(array_library, array):
    """Copy `array` to `array_library`. Skip the test if that library cannot represent it."""
    try:
        return array_library.upload_array(array)
    except UnrepresentableArrayError as error:
        pytest.skip(str(error))


def download_array(array_library, array):
    return None if array is None else array_library.download_array(array)


def make_poisoned_array(array_library, like, dtype=None):
    """Return an output array with the layout of `like` and all bits set: NaN, -1 or 255."""
    array = np.empty_like(like, dtype)
    array.view(f"i{array.itemsize}")[...] = -1
    return upload_array(array_library, array)


def get_element_strides(array):
    """Return the strides, in elements, of the dimensions longer than 1."""
    is_torch = hasattr(array, "stride")
    strides = array.stride() if is_torch else [step // array.itemsize for step in array.strides]
    return [step for size, step in zip(array.shape, strides, strict=True) if size > 1]


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def assert_passed(results):
    failed = [str(result) for result in results if not result.passed]
    assert not failed, "\n".join(failed)


_POSITIONAL_FIELDS = ("kind", "x", "weight", "bias", "groups")


class NormRunner:
    """Uploads the arguments of `call` to `array_library`, and runs and checks the public function.

    `args` and `keywords` are the uploaded arguments. `result` and `grads` are what the last
    `verify_forward` and `verify_backward` got from primkey.
    """

    def __init__(self, array_library, call):
        self.array_library = array_library
        self.call = call
        self.function = getattr(primitives, f"{call.kind}_norm")
        self._inputs = []  # (uploaded array, NumPy original)
        self._outputs = ()
        self.x = self._upload_input(call.x)
        affine = (call.weight,) if call.kind == "rms" else (call.weight, call.bias)
        self.affine = tuple(map(self._upload_input, affine))
        self.args = (self.x, *[call.groups] * (call.kind == "group"), *self.affine)
        self.keywords = {}
        for field in dataclasses.fields(call):
            if field.name in _POSITIONAL_FIELDS:
                continue
            value = getattr(call, field.name)
            if field.name in ("pre_ops", "post_ops"):
                value = [self._make_post_op(op) for op in value] or field.default
            elif field.name == "dtype" and value is not None:
                upload_array(array_library, np.zeros(1, value))  # skips if it lacks this dtype
            if value is not field.default:
                self.keywords[field.name] = self._upload_input(value)

    def _upload_input(self, value):
        if isinstance(value, tuple):
            return tuple(map(self._upload_input, value))
        if not isinstance(value, np.ndarray):
            return value
        uploaded = upload_array(self.array_library, value)
        self._inputs.append((uploaded, value))
        return uploaded

    def _make_post_op(self, op):
        make_op = getattr(primitives.ops, op.name)
        if op.name == "sum":
            self.keywords["out"] = self._upload_input(op.operand)
            return make_op(op.alpha, int(op.beta))
        if op.name == "cast":
            return make_op(op.dtype)
        if op.name == "rope":
            tables = self._upload_input((op.cos, op.sin))
            return make_op(*tables, op.interleaved, product_dtype=op.product_dtype)
        if op.operand is None:
            return make_op(*(op.alpha, op.beta)[: len(_ELTWISE_CONSTANTS.get(op.name, ()))])
        operands = self._upload_input((op.operand,) if op.cond is None else (op.operand, op.cond))
        if op.operand_ops:
            return make_op(*operands, operand_ops=[*map(self._make_post_op, op.operand_ops)])
        return make_op(*operands)

    def __call__(self, **keywords):
        return self.function(*self.args, **self.keywords | keywords)

    def prepare_call(self, **keywords):
        return primitives.prepare(self.function, *self.args, **self.keywords | keywords)

    def assert_inputs_unchanged(self):
        """Assert that no input changed, except the outputs of the last `verify_forward`."""
        for array, original in self._inputs:
            if not any(array is other for other in self._outputs):
                assert_same_bits(self.array_library.download_array(array), original)

    def verify_forward(self, **keywords):
        """Run the call, check all outputs against the reference, and return them in NumPy."""
        call = self.call
        all_keywords = self.keywords | keywords
        self.result = result = self(full_output=True, **keywords)
        running = all_keywords.get("update_running", (None, None))
        self._outputs = *map(all_keywords.get, ("out", "sum_out", "scale_out")), *running
        self.assert_inputs_unchanged()
        assert type(result.y) is type(self.x)
        assert (result.sum is not None) == (call.residual is not None)
        assert (result.scale is not None) == isinstance(call.dst_scale, str)
        if call.stats is None:
            assert (result.mean is None) == (call.kind == "rms") and result.variance is not None
        arrays = result.y, result.sum, result.scale, result.mean, result.variance, *running
        actual = Outputs(*(download_array(self.array_library, array) for array in arrays))
        assert_passed(check_forward(call, actual))
        return actual

    def verify_backward(self, dy=None, dsum=None, **keywords):
        """Run and check both passes, and return the gradients in NumPy."""
        forward = self.verify_forward()
        if dy is None:
            dy = np.empty_like(self.call.x, self.call.result_type)
            dy[...] = make_random_array(dy.shape, dy.dtype, 21)
        upstream = self._upload_input((dy, dsum))
        self.grads = grads = primitives.backward(self.result, *upstream, **keywords)
        self.assert_inputs_unchanged()
        assert_same_bits(self.array_library.download_array(self.result.y), forward.y)
        assert type(grads.x) is type(self.x)
        actual = Gradients(
            *(
                download_array(self.array_library, grad)
                for grad in (grads.x, grads.weight, grads.bias, grads.residual)
            ),
            tuple(download_array(self.array_library, grad) for grad in grads.operands),
            tuple(download_array(self.array_library, grad) for grad in grads.pre_operands),
        )
        assert_passed(check_backward(self.call, actual, dy, dsum, forward.sum))
        return actual


def verify_forward(array_library, call, **keywords):
    return NormRunner(array_library, call).verify_forward(**keywords)


def verify_backward(array_library, call, dy=None, dsum=None, **keywords):
    return NormRunner(array_library, call).verify_backward(dy, dsum, **keywords)


def verify_reduction_groups(array_library, variant, group_values, **fields):
    """Normalize each row of `group_values` as one reduction group. Check and return y."""
    return variant.reshape_to_groups(
        verify_forward(array_library, variant.make_call_for_groups(group_values, **fields)).y,
        group_values,
    )


def assert_close(actual, expected, tolerance=1e-5):
    """Compare with `tolerance` as rtol and atol. `expected` may broadcast; NaN matches NaN."""
    actual = np.asarray(actual, F64)
    expected = np.broadcast_to(np.asarray(expected, F64), actual.shape)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def run_python(code, **environment):
    """Run `code` in a new process that can import these helpers, and return its stdout."""
    path = os.pathsep.join(filter(None, [str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "-P", "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()
