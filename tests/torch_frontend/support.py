"""Helpers that compare two modules in outputs, gradients and state, and record kernel launches."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import primkey.primitives.torch as pt
from primkey.primitives.dispatch import dispatcher
from primkey.primitives.trace.program_table import clear_programs

# Two float32 computations, each within 2e-5 of the exact result per layer.
FLOAT32_TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


def assert_all_close(actual, expected, **tolerance):
    torch.testing.assert_close(actual, expected, **(tolerance or FLOAT32_TOLERANCE))


def randomize_module(module):
    """Randomize the 1-D state of `module`: its defaults would hide a weight that is never read."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.dim() == 1 and name.endswith(("weight", "running_var")):
                tensor.uniform_(0.5, 1.5)
            elif tensor.dim() == 1 and tensor.is_floating_point():
                tensor.uniform_(-0.5, 0.5)
    return module


def make_layer_pair(name, *args, device, **kwargs):
    """Return primkey's layer `name` and torch.nn's, with the same random state."""
    reference = randomize_module(getattr(nn, name)(*args, **kwargs, device=device))
    layer = getattr(pt, name)(*args, **kwargs, device=device)
    layer.load_state_dict(reference.state_dict())
    return layer, reference


def make_patched_copy(model):
    patched = copy.deepcopy(model)
    return patched, pt.patch(patched)


def run_training_step(module, *inputs, call=None):
    """Run a forward and a backward pass, and return the output, gradients and state."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    module.zero_grad()
    y = (module if call is None else call)(*inputs)
    y.backward(torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype))
    gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
    return {"y": y, "dx": [x.grad for x in inputs], "dw": gradients, "state": module.state_dict()}


@contextlib.contextmanager
def observe_launches(observe):
    """Call `observe(layout)` before each launch of a norm kernel inside the block."""

    def wrap_backend(trace_norm_launch):
        def trace_observed_launch(tracer, layout, *arguments):
            tracer.call_python(lambda: observe(layout))
            trace_norm_launch(tracer, layout, *arguments)

        return trace_observed_launch

    with pytest.MonkeyPatch.context() as monkeypatch:
        for device in (None, 0) if torch.cuda.is_available() else (None,):
            backend = dispatcher.get_backend(device)
            monkeypatch.setattr(
                backend, "trace_norm_launch", wrap_backend(backend.trace_norm_launch)
            )
        clear_programs()
        try:
            yield
        finally:
            clear_programs()


@contextlib.contextmanager
def record_launches():
    """Yield a list that receives the post-op names of each kernel launched inside the block."""
    launches = []

    def record_post_ops(layout):
        launches.append([str(getattr(op, "alg", op)) for op in layout.kernel.post_ops])

    with observe_launches(record_post_ops):
        yield launches
