"""Host time of a repeated small float32 call, through each interface.

Each `set_up_*` function compiles and checks, and returns a generator function of result rows.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import primkey.primitives.torch as primkey_nn
from primkey.primitives import backward, group_norm, layer_norm, prepare, rms_norm

from . import timing
from .host_norms import SILU, assert_close, get_synchronize

_ROUND_COUNT, _BATCH_S = 15, 0.002


class Problem(NamedTuple):
    """The shape of x, primkey's and PyTorch's functions, and constructors of their layers."""

    shape: tuple
    build_request: Callable
    torch_function: Callable
    make_layer: Callable
    make_torch_layer: Callable


def make_layer_norm_problem(row_count, width):
    return Problem(
        (row_count, width),
        lambda x, w, b: (layer_norm, (x, w, b), {}),
        lambda x, w, b: F.layer_norm(x, (width,), w, b),
        partial(primkey_nn.LayerNorm, width),
        partial(nn.LayerNorm, width),
    )


PROBLEMS = {
    "rms 1x768": Problem(
        (1, 768),
        lambda x, w: (rms_norm, (x, w), {}),
        lambda x, w: F.rms_norm(x, (768,), w, 1e-5),
        partial(primkey_nn.RMSNorm, 768, 1e-5),
        partial(nn.RMSNorm, 768, 1e-5),
    ),
    "layer 1x768": make_layer_norm_problem(1, 768),
    "layer 8x128": make_layer_norm_problem(8, 128),
    "group+silu 1x64x4x4": Problem(
        (1, 64, 4, 4),
        lambda x, w, b: (group_norm, (x, 32, w, b), {"post_ops": SILU}),
        lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)),
        partial(primkey_nn.GroupNorm, 32, 64, activation="silu"),
        lambda: nn.Sequential(nn.GroupNorm(32, 64), nn.SiLU()),
    ),
}


def make_tensors(problem, device):
    """Return random x, weight and, if the norm has one, bias."""
    shapes = [problem.shape, *(p.shape for p in problem.make_torch_layer().parameters())]
    return [torch.randn(shape, device=device) for shape in shapes]


def time_calls(calls, device):
    """Yield a row for each of `calls`, with its speed-up over `calls["eager"]`."""
    before_batch = timing.pin_worker_threads if device == "cpu" else lambda: None
    seconds = timing.measure_wall_times(
        calls, _ROUND_COUNT, _BATCH_S, get_synchronize(device), before_batch
    )
    eager_s = seconds.pop("eager")
    for name, call_s in seconds.items():
        times = {"call_us": call_s * 1e6, "eager_us": eager_s * 1e6, "speedup": eager_s / call_s}
        yield {"call": name} | times


def check_calls(calls):
    for call in calls.values():
        assert_close(torch.from_dlpack(call()), calls["eager"]())


def set_up_functions(options, name, library):
    """The function and the prepared call on arrays of `library`, with and without `out`."""
    problem = PROBLEMS[name]
    tensors = make_tensors(problem, options.device)
    convert = importlib.import_module(library).from_dlpack
    if library != "cupy":  # np.from_dlpack may return a read-only array
        convert = torch.Tensor.numpy if library == "numpy" else torch.Tensor.detach
    arrays, out = [convert(tensor) for tensor in tensors], convert(torch.empty_like(tensors[0]))
    function, arguments, keywords = problem.build_request(*arrays)
    norm = prepare(function, *arguments, **keywords)
    calls = {
        "eager": partial(problem.torch_function, *tensors),
        "function": partial(function, *arguments, **keywords),
        "function, out=": partial(function, *arguments, **keywords, out=out),
        "prepared": partial(norm, *arrays),
        "prepared, out=": partial(norm, *arrays, out=out),
    }
    check_calls(calls)
    return partial(time_calls, calls, options.device)


def set_up_backward(options, name):
    """`backward` alone, against autograd on a retained graph."""
    problem = PROBLEMS[name]
    tensors = make_tensors(problem, options.device)
    function, arguments, keywords = problem.build_request(*tensors)
    leaves, dy = [t.clone().requires_grad_() for t in tensors], torch.randn_like(tensors[0])
    y = problem.torch_function(*leaves)
    calls = {
        "eager": partial(torch.autograd.grad, y, leaves, dy, retain_graph=True),
        "backward": partial(backward, function(*arguments, **keywords, full_output=True), dy),
    }
    assert_close(calls["backward"]().x, calls["eager"]()[0])
    return partial(time_calls, calls, options.device)


def set_up_layers(options, name):
    """The layer against torch.nn's: without gradients, and forward and backward."""
    problem, device = PROBLEMS[name], options.device
    x, dy = (torch.randn(problem.shape, device=device) for _ in range(2))
    leaf = x.clone().requires_grad_()
    layer, torch_layer = problem.make_layer().to(device), problem.make_torch_layer().to(device)

    def bind_training_step(module):
        leaves = (leaf, *module.parameters())
        return lambda: torch.autograd.grad(module(leaf), leaves, dy)

    inference = {"eager": partial(torch_layer, x), "layer": partial(layer, x)}
    step, torch_step = bind_training_step(layer), bind_training_step(torch_layer)
    with torch.no_grad():
        check_calls(inference)
    for pair in zip(step(), torch_step(), strict=True):
        assert_close(*pair)

    def measure_rows():
        with torch.no_grad():
            rows = list(time_calls(inference, device))
        yield from rows
        yield from time_calls({"eager": torch_step, "layer, forward+backward": step}, device)

    return measure_rows


def set_up_tensors(options, name):
    """The functions, `backward` and the layer, on PyTorch tensors."""
    measures = [
        set_up_functions(options, name, "torch"),
        set_up_backward(options, name),
        set_up_layers(options, name),
    ]
    return lambda: (row for measure_rows in measures for row in measure_rows())


def set_up_arrays(options, name):
    """The functions on NumPy arrays, or on CuPy arrays if the device is a GPU."""
    return set_up_functions(options, name, "numpy" if options.device == "cpu" else "cupy")


def set_up_compiled(options, name):
    """`torch.compile` of primkey's function and of PyTorch's."""
    problem = PROBLEMS[name]
    tensors = make_tensors(problem, options.device)

    def call_primkey(*inputs):
        function, arguments, keywords = problem.build_request(*inputs)
        return function(*arguments, **keywords)

    compile_function = partial(torch.compile, dynamic=False, fullgraph=True)
    calls = {
        "eager": partial(problem.torch_function, *tensors),
        "compiled primkey": partial(compile_function(call_primkey), *tensors),
        "compiled PyTorch": partial(compile_function(problem.torch_function), *tensors),
    }
    check_calls(calls)
    return partial(time_calls, calls, options.device)
