"""The operators, and the layers and plain functions under torch.compile."""

import copy

import pytest

pytest.importorskip("torch")

import torch
from norm_helpers import run_python
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_frontend.blocks import Network
from torch_frontend.support import (
    assert_all_close,
    make_layer_pair,
    make_patched_copy,
    randomize_module,
    record_launches,
    run_training_step,
)

import primkey.primitives.torch as pt
from primkey.primitives import batch_norm, group_norm, layer_norm, ops, rms_norm

IMAGE_SHAPE = (3, 8, 5, 4)
RUN = torch.ops.primkey._run.default


def make_operator_args(device):
    def make_leaf(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    x, rows, weight, bias = make_leaf(*IMAGE_SHAPE), make_leaf(3, 5, 8), make_leaf(8), make_leaf(8)
    stats = torch.randn(8, device=device), torch.rand(8, device=device) + 0.5
    sliced = torch.randn(3, 8, 5, 8, device=device)[..., ::2].requires_grad_()
    no_stats_or_residual = (None, None, None)
    return {
        "group": (
            x,
            weight,
            bias,
            *no_stats_or_residual,
            [],
            "group",
            2,
            1e-5,
            "swish:1",
            None,
            False,
        ),
        "sliced": (
            sliced,
            weight,
            bias,
            *no_stats_or_residual,
            [],
            "group",
            2,
            1e-5,
            "",
            None,
            False,
        ),
        "batch": (
            x,
            weight,
            bias,
            *no_stats_or_residual,
            [make_leaf(*IMAGE_SHAPE)],
            "batch",
            0,
            1e-5,
            "add relu",
            None,
            True,
        ),
        "running": (
            x,
            weight,
            bias,
            *no_stats_or_residual,
            [],
            "batch",
            0,
            1e-5,
            "relu",
            None,
            False,
            *stats,
            0.3,
        ),
        "given": (x, weight, bias, *stats, None, [], "batch", 0, 1e-5, "", None, False),
        "rms": (
            rows,
            weight,
            None,
            None,
            None,
            make_leaf(3, 5, 8),
            [],
            "rms",
            -1,
            1e-5,
            "",
            None,
            True,
        ),
    }


class RunOperatorRecorder(TorchDispatchMode):
    """Records the arguments of each call of `primkey::_run`."""

    def __init__(self):
        super().__init__()
        self.args = []

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        if operator is RUN:
            self.args.append(([tensor.detach() for tensor in args[0]], args[1]))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("case", ["group", "sliced", "batch", "running", "given", "rms"])
def test_the_operators_pass_opcheck(case, device):
    statuses = torch.library.opcheck(
        torch.ops.primkey.norm.default, make_operator_args(device)[case]
    )
    assert set(statuses.values()) == {"SUCCESS"}
    with RunOperatorRecorder() as recorder:
        y, *_ = torch.ops.primkey.norm(*make_operator_args(device)[case])
        y.backward(torch.randn_like(y))
    assert len(recorder.args) == 2
    for args in recorder.args:
        torch.library.opcheck(RUN, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "shape"),
    [
        ("LayerNorm", (8,), {}, (3, 5, 8)),
        ("BatchNorm2d", (8,), {"momentum": None}, IMAGE_SHAPE),
        ("InstanceNorm2d", (8,), {"affine": True, "track_running_stats": True}, IMAGE_SHAPE),
    ],
)
def test_a_compiled_layer_trains_at_any_batch_size(name, args, kwargs, shape, device, compiled):
    layer, reference = make_layer_pair(name, *args, **kwargs, device=device)
    call = compiled(layer, dynamic=True)
    with record_launches() as launches:
        for batch in (3, 6):
            x = torch.randn(batch, *shape[1:], device=device)
            assert_all_close(
                run_training_step(layer, x, call=call), run_training_step(reference, x)
            )
    assert len(launches) == 4


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_patched_model_compiles_to_one_graph_that_inductor_fuses(backend, device, compiled):
    model = randomize_module(Network().to(device))
    patched, _ = make_patched_copy(model)
    call, x = compiled(patched, backend=backend), torch.randn(IMAGE_SHAPE, device=device)
    if backend == "aot_eager" or device == "cuda":
        assert_all_close(run_training_step(patched, x, call=call), run_training_step(model, x))
    with torch.no_grad(), record_launches() as launches:
        assert_all_close(call(x), model(x))
    fused_launches = [["relu"], ["relu"]]  # Inductor fuses the two layers that are added
    assert sorted(launches) == (fused_launches if backend == "inductor" else [[]] * 4)


@pytest.mark.gpu
def test_a_patched_model_runs_in_inductors_cuda_graphs(compiled):
    model = randomize_module(Network().cuda()).eval()
    call = compiled(make_patched_copy(model)[0], backend="inductor", mode="reduce-overhead")
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(4):
            x = torch.randn(IMAGE_SHAPE, device="cuda")
            assert_all_close(call(x), model(x))


def test_checkpointing_inside_a_compiled_graph(device, compiled):
    layer = pt.GroupNorm(2, 8, activation=nn.LeakyReLU(0.2), device=device)
    x = torch.randn(IMAGE_SHAPE, device=device)
    call = compiled(lambda x: checkpoint(layer, x, use_reentrant=False), dynamic=True)
    assert_all_close(
        run_training_step(layer, x, call=call), run_training_step(copy.deepcopy(layer), x)
    )


class FunctionalModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        weight, bias = self.weight, self.bias
        y = group_norm(x, 2, weight, bias, post_ops=[ops.silu()])
        running_stats = self.mean, self.variance
        y = batch_norm(
            y, weight, bias, update_running=running_stats, post_ops=[ops.add(x), ops.relu()]
        )
        rows, residual = (tensor.transpose(1, 3).contiguous() for tensor in (y, x))
        result = rms_norm(rows, weight, residual=residual, full_output=True)
        return result.y * result.sum


def test_the_norm_functions_compile_to_one_graph(device, compiled):
    eager, x = FunctionalModel().to(device), torch.randn(IMAGE_SHAPE, device=device)
    patched = copy.deepcopy(eager)
    assert_all_close(
        run_training_step(patched, x, call=compiled(patched)), run_training_step(eager, x)
    )


def test_a_call_that_no_operator_expresses_breaks_the_graph(device, compiled):
    def run_with_out(x, out):
        return group_norm(x * 2, 2, post_ops=[ops.sum()], out=out) + 1

    x = torch.randn(IMAGE_SHAPE, device=device)
    assert_all_close(
        compiled(run_with_out, fullgraph=False)(x, torch.ones_like(x)),
        run_with_out(x, torch.ones_like(x)),
    )
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"no ops\.sum"):
        compiled(run_with_out)(x, torch.empty_like(x))


def test_a_graph_break_does_not_send_dynamo_through_the_library(device):
    def run_with_out(x, out):
        return group_norm(x * 2, 3, post_ops=[ops.sum()], out=out) + 1

    x, frames = torch.randn(2, 9, 5, device=device), torch._dynamo.utils.counters["frames"]
    torch.compiler.reset()
    before = frames["total"]
    torch.compile(run_with_out, backend="eager")(x, torch.empty_like(x))
    assert 0 < frames["total"] - before <= 4


def test_a_tangent_is_rejected_and_not_dropped(device):
    x = torch.randn(3, 8, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer_norm(forward_ad.make_dual(x, x))


def test_make_fx_is_rejected_and_not_given_an_empty_graph(device):
    with pytest.raises(NotImplementedError, match="make_fx"):
        make_fx(lambda x: layer_norm(x))(torch.randn(3, 8, device=device))


def test_the_operator_has_a_double_backward(device):
    x, weight, bias, *_ = args = make_operator_args(device)["group"]
    penalty_grads = []
    for y in (*torch.ops.primkey.norm(*args), nn.SiLU()(torch.group_norm(x, 2, weight, bias))):
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        penalty_grads.append(torch.autograd.grad(dx.square().sum(), (x, weight, bias)))
    assert_all_close(*penalty_grads)


def test_a_compiled_function_can_be_the_first_use_in_a_process():
    output = run_python("""
        import sys
        import torch
        import torch.nn.functional as F
        from torch._dynamo.variables.builder import VariableBuilder
        from primkey.primitives import ops, rms_norm

        def wrap_value(self, value, wrap=VariableBuilder.__call__):
            # PyTorch 2.11 would iterate over it, and fail if a module was imported meanwhile.
            assert value is not sys.modules, "Dynamo traced a read of sys.modules"
            return wrap(self, value)

        def print_operators(graph_module, example_inputs):
            print(*(node.target for node in graph_module.graph.nodes))
            return graph_module

        def run_norm(x):
            return rms_norm(x, post_ops=[ops.silu()])

        VariableBuilder.__call__ = wrap_value
        x = torch.randn(4, 64)
        y = torch.compile(run_norm, fullgraph=True, backend=print_operators)(x)
        torch.testing.assert_close(y, F.silu(F.rms_norm(x, (64,), eps=1e-5)))
    """)
    assert "primkey.norm" in output
