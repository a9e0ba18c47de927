"""Layer and RMS norm through cuDNN's graph API, on matrices with contiguous rows."""

import functools
from importlib import import_module

import torch


class _Graph:
    """A cuDNN graph whose `inputs` and `outputs` are (tensor, size, dtype), in the call's order."""

    def __init__(self):
        self.cudnn = cudnn = import_module("cudnn")
        self.handle, float32 = cudnn.create_handle(), cudnn.data_type.FLOAT
        self.graph = cudnn.pygraph(
            handle=self.handle, intermediate_data_type=float32, compute_data_type=float32
        )
        self.inputs, self.outputs, self.constants = [], [], {}

    def add_input(self, row_count, width, dtype):
        self.inputs.append(self.graph.tensor([row_count, width, 1, 1], [width, 1, 1, 1], dtype))
        return self.inputs[-1]

    def add_constant(self, value):
        tensor = self.graph.tensor([1] * 4, [1] * 4, torch.float32, is_pass_by_value=True)
        self.constants[tensor] = torch.full((1,), value)
        return tensor

    def add_output(self, tensor, size, dtype):
        if tensor is not None:
            tensor.set_output(True).set_data_type(dtype)
            self.outputs.append((tensor, size, dtype))

    def build_plan(self):
        self.graph.build([self.cudnn.heur_mode.A, self.cudnn.heur_mode.FALLBACK])
        size = self.graph.get_workspace_size()
        self.workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
        return self

    def __call__(self, *inputs):
        outputs = {
            t: torch.empty(size, dtype=dtype, device="cuda") for t, size, dtype in self.outputs
        }
        buffers = self.constants | dict(zip(self.inputs, inputs, strict=True)) | outputs
        self.cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
        self.graph.execute(buffers, self.workspace, self.handle)
        return tuple(outputs.values())


@functools.cache
def build_forward(kind, shape, dtype, eps, is_training, weight_offset=0.0):
    """Return a function of x, the weight and any bias. It gives y, and any statistics."""
    builder, (row_count, width) = _Graph(), shape
    graph, phases = builder.graph, builder.cudnn.norm_forward_phase
    x, weight = builder.add_input(*shape, dtype), builder.add_input(1, width, dtype)
    arguments = {
        "norm_forward_phase": phases.TRAINING if is_training else phases.INFERENCE,
        "input": x,
        "scale": graph.add(weight, builder.add_constant(weight_offset))
        if weight_offset
        else weight,
        "epsilon": builder.add_constant(eps),
    }
    if kind == "rms":
        y, *statistics = graph.rmsnorm(**arguments)
    else:
        y, *statistics = graph.layernorm(bias=builder.add_input(1, width, dtype), **arguments)
    builder.add_output(y, shape, dtype)
    for statistic in statistics:
        builder.add_output(statistic, (row_count,), torch.float32)
    return builder.build_plan()


@functools.cache
def build_backward(kind, shape, dtype):
    """Return a function of dy, x, the weight and the statistics. It gives the gradients."""
    builder, (row_count, width) = _Graph(), shape
    arguments = {name: builder.add_input(*shape, dtype) for name in ("grad", "input")}
    arguments["scale"] = builder.add_input(1, width, dtype)
    for name in ("inv_variance",) if kind == "rms" else ("mean", "inv_variance"):
        arguments[name] = builder.add_input(row_count, 1, torch.float32)
    if kind == "rms":
        dx, *weight_grads = builder.graph.rmsnorm_backward(has_dbias=False, **arguments)
    else:
        dx, *weight_grads = builder.graph.layernorm_backward(**arguments)
    builder.add_output(dx, shape, dtype)
    for grad in weight_grads:
        builder.add_output(grad, (width,), dtype)
    return builder.build_plan()
