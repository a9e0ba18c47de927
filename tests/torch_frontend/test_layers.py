"""The layers behave as torch.nn's do."""

import copy
import io
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch_frontend.support import (
    assert_all_close,
    make_layer_pair,
    record_launches,
    run_training_step,
)

import primkey.primitives.torch as pt

IMAGE_SHAPE = (3, 8, 5, 4)
TRACKED = {"affine": True, "track_running_stats": True}
LAYERS = [
    ("GroupNorm", (2, 8), {}, IMAGE_SHAPE),
    ("GroupNorm", (2, 8), {"affine": False, "eps": 0.1}, IMAGE_SHAPE),
    ("LayerNorm", (8,), {}, (3, 5, 8)),
    ("LayerNorm", ((5, 8),), {"bias": False}, (3, 5, 8)),
    ("RMSNorm", (8,), {}, (3, 5, 8)),
    ("BatchNorm1d", (8,), {}, (6, 8)),
    ("BatchNorm2d", (8,), {}, IMAGE_SHAPE),
    ("BatchNorm2d", (8,), {"momentum": None}, IMAGE_SHAPE),
    ("BatchNorm3d", (8,), {"track_running_stats": False}, (*IMAGE_SHAPE, 2)),
    ("SyncBatchNorm", (8,), {"momentum": 0.3}, IMAGE_SHAPE),
    ("InstanceNorm1d", (8,), {}, (8, 7)),
    ("InstanceNorm2d", (8,), TRACKED, IMAGE_SHAPE),
    ("InstanceNorm3d", (8,), TRACKED | {"momentum": None}, (8, 2, 3, 4)),
]
parametrize_layers = pytest.mark.parametrize(("name", "args", "kwargs", "shape"), LAYERS)


@parametrize_layers
def test_training_then_evaluating_matches_torch(name, args, kwargs, shape, device):
    layer, reference = make_layer_pair(name, *args, **kwargs, device=device)
    with record_launches() as launches:
        for training in (True, True, False):
            x = torch.randn(shape, device=device) * 2 + 1
            assert_all_close(
                run_training_step(layer.train(training), x),
                run_training_step(reference.train(training), x),
            )
        with torch.inference_mode():
            assert_all_close(layer(x), reference(x))
    assert len(launches) == 7


@parametrize_layers
def test_a_new_layer_has_the_state_and_settings_of_torchs(name, args, kwargs, shape):
    layer, reference = (getattr(package, name)(*args, **kwargs) for package in (pt, nn))
    assert_all_close(layer.state_dict(), reference.state_dict())
    assert repr(layer) == repr(reference)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("relu", nn.ReLU()),
        ("silu", nn.SiLU()),
        ("relu6", nn.ReLU6()),
        (nn.LeakyReLU(0.2), nn.LeakyReLU(0.2)),
        *(
            pytest.param(*pair, marks=pytest.mark.exhaustive)
            for pair in [
                *[("gelu", nn.GELU()), ("gelu_tanh", nn.GELU("tanh")), ("mish", nn.Mish())],
                *[("hardswish", nn.Hardswish()), ("elu", nn.ELU()), ("tanh", nn.Tanh())],
                *[("sigmoid", nn.Sigmoid()), ("leaky_relu", nn.LeakyReLU())],
            ]
        ),
    ],
)
def test_an_activation_runs_in_the_norms_kernel(activation, function, device):
    layer = pt.GroupNorm(2, 8, activation=activation, device=device)
    reference = nn.GroupNorm(2, 8, device=device)
    for module in (layer, reference):
        nn.init.constant_(module.weight, 5.0)
    x = torch.randn(IMAGE_SHAPE, device=device)
    with record_launches() as launches:
        assert_all_close(
            run_training_step(layer, x),
            run_training_step(reference, x, call=lambda x: function(reference(x))),
        )
    assert [len(post_ops) for post_ops in launches] == [1, 1]


def test_an_unknown_activation_is_rejected_with_the_choices():
    with pytest.raises(ValueError, match=r"one of elu, gelu.*got 'swiglu'"):
        pt.LayerNorm(8, activation="swiglu")


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), [LAYERS[n] for n in (0, 2, 4, 6)])
def test_autocast_gives_the_type_that_torch_gives(name, args, kwargs, shape, device):
    layer, reference = make_layer_pair(name, *args, **kwargs, device=device)
    x = torch.randn(shape, device=device).bfloat16()
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert_all_close(layer(x), reference(x), rtol=2**-7, atol=2**-7)


def test_rms_norms_default_eps_is_torchs(device):
    layer, reference = make_layer_pair("RMSNorm", 8, device=device)
    x = torch.randn(3, 8, device=device) * 3e-4
    assert_all_close(layer(x), reference(x))


def test_channels_last_stays_channels_last(device):
    layer, reference = make_layer_pair("BatchNorm2d", 8, device=device)
    x = torch.randn(IMAGE_SHAPE, device=device).contiguous(memory_format=torch.channels_last)
    actual = run_training_step(layer, x)
    assert_all_close(actual, run_training_step(reference, x))
    assert actual["y"].stride() == actual["dx"][0].stride() == x.stride()


@pytest.mark.parametrize("size", [8, 40])
@pytest.mark.parametrize("view", [lambda x: x.mT, lambda x: x.repeat(1, 1, 3).chunk(3, -1)[1]])
@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm", "BatchNorm1d"])
def test_a_view_gives_a_result_that_can_be_viewed(name, view, size, device):
    layer, reference = make_layer_pair(name, *[2] * (name == "GroupNorm"), size, device=device)
    x = torch.randn(3, size, size, device=device)
    actual, expected = (
        run_training_step(module, x, call=lambda x, module=module: module(view(x)))
        for module in (layer, reference)
    )
    assert_all_close(actual, expected)
    assert actual["y"].is_contiguous()
    with torch.no_grad():
        assert_all_close(layer(view(x)).view(-1), reference(view(x)).reshape(-1))


@pytest.mark.parametrize("shape", [(40, 70), (2, 3, 5), (8, 64, 40, 40)])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_the_kernel_counts_each_batch_once(shape, is_channels_last, device):
    layer = getattr(pt, f"BatchNorm{max(len(shape) - 2, 1)}d")(shape[1], device=device)
    x = torch.randn(shape, device=device)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
    layer.num_batches_tracked.fill_(2**32 - 2)
    for _ in range(3):
        layer(x)
    assert layer.num_batches_tracked == 2**32 + 1


def test_a_batch_counter_of_another_dtype_falls_back_to_torch(device):
    layer = pt.BatchNorm1d(3, device=device)
    layer.num_batches_tracked = layer.num_batches_tracked.int()
    layer(torch.randn(4, 3, device=device))
    assert layer.num_batches_tracked == 1


def test_a_layer_follows_changes_between_calls(device):
    layer, reference = make_layer_pair("LayerNorm", 8, device=device)
    x = torch.randn(3, 8, device=device)
    changes = [
        lambda layer: None,
        lambda layer: setattr(layer, "eps", 0.5),
        lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
        lambda layer: setattr(layer.weight, "data", torch.arange(16.0, device=device)[::2]),
        lambda layer: setattr(layer, "bias", None),
        lambda layer: layer.double(),
    ]
    with torch.no_grad():
        for change in changes:
            change(layer), change(reference)
            assert_all_close(layer(x.to(layer.weight.dtype)), reference(x.to(layer.weight.dtype)))


def test_an_empty_batch_leaves_the_running_statistics(device):
    layer = pt.BatchNorm1d(3, device=device)
    actual = run_training_step(layer, torch.empty(0, 3, 4, device=device))
    assert actual["y"].shape == (0, 3, 4)
    assert layer.running_var.tolist() == [1, 1, 1]
    assert layer.num_batches_tracked == 1
    assert layer.weight.grad.tolist() == layer.running_mean.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (pt.LayerNorm(8), (3, 7), "normalized_shape"),
        (pt.LayerNorm(8, elementwise_affine=False), (3, 7), "normalized_shape"),
        (pt.BatchNorm2d(3), (1, 3, 1, 1), "more than 1 value per channel"),
        (pt.BatchNorm2d(8), (3, 8, 4), "expected 4D input"),
        (pt.InstanceNorm2d(8), (3, 8, 1, 1), "more than 1 spatial element"),
        (pt.InstanceNorm2d(8, affine=True), (3, 7, 2, 2), "match num_features"),
    ],
)
def test_an_invalid_shape_raises_a_specific_error(layer, shape, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        layer(torch.ones(shape))


def test_a_used_layer_can_be_copied_and_saved(device):
    layer = pt.GroupNorm(2, 8, activation="silu", device=device)
    x = torch.randn(IMAGE_SHAPE, device=device)
    expected = layer(x)
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(x), expected) and torch.equal(copy.deepcopy(layer)(x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant, device):
    layer, reference = make_layer_pair("GroupNorm", 2, 8, device=device)
    x = torch.randn(IMAGE_SHAPE, device=device)
    actual = run_training_step(
        layer, x, call=lambda x: checkpoint(layer, x, use_reentrant=reentrant)
    )
    assert_all_close(actual, run_training_step(reference, x))


def test_a_recomputed_batch_is_counted_as_torch_counts_it(device):
    x = torch.randn(IMAGE_SHAPE, device=device)
    actual, expected = (
        run_training_step(layer, x, call=partial(checkpoint, layer, use_reentrant=False))
        for layer in make_layer_pair("BatchNorm2d", 8, momentum=None, device=device)
    )
    assert_all_close(actual, expected)


def test_a_gradient_without_memory_counts_as_zeros(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    layer = pt.LayerNorm(8, device=device)
    for _ in range(2):
        layer(x).backward(torch.zeros_like(x))
        layer(x).sgn().sum().backward()
    assert not x.grad.any()


def test_rms_norm_names_its_argument_as_torch_does(device):
    layer, reference = make_layer_pair("RMSNorm", 8, device=device)
    x = torch.randn(3, 8, device=device)
    assert_all_close(layer(x=x), reference(x=x))


def test_evaluating_with_half_of_the_statistics_raises():
    layer = pt.BatchNorm2d(8).eval()
    layer.running_var = None
    with pytest.raises((RuntimeError, ValueError), match="running_var"):
        layer(torch.randn(IMAGE_SHAPE))


@pytest.mark.parametrize("layer", [pt.LayerNorm(8), pt.BatchNorm1d(8)])
def test_an_eager_call_without_gradients_dispatches_nothing(layer):
    x = torch.randn(3, 8)
    with torch.no_grad():
        layer(x)
        with torch.autograd.profiler.profile() as profile:
            layer(x)
    assert not [event.name for event in profile.function_events]


def compute_tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.square()))).tangent


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "run_tool",
    [
        pytest.param(
            lambda layer, x: torch.jit.trace(layer, x * 3 + x.square(), check_trace=False)(x),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no torch.jit.trace"),
        ),
        lambda layer, x: make_fx(layer)(x.square())(x),
        lambda layer, x: torch.fx.symbolic_trace(layer)(x),
        lambda layer, x: torch.export.export(layer, (x.square(),)).module()(x),
        lambda layer, x: torch.vmap(layer)(x),
        lambda layer, x: torch.func.grad(lambda x: layer(x).sin().sum())(x),
        lambda layer, x: layer(
            torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
        ).values(),
        lambda layer, x: layer.to("meta")(x.to("meta")).shape,
        compute_tangent,
    ],
    ids=["jit", "make_fx", "fx", "export", "vmap", "grad", "nested", "meta", "tangent"],
)
def test_tracers_and_transforms_fall_back_to_torchs_operators(run_tool, device):
    layer, reference = make_layer_pair("LayerNorm", 8, device=device)
    x = torch.randn(3, 8, device=device)
    with torch.no_grad(), record_launches() as launches:
        layer(x)
        assert_all_close(run_tool(layer, x), run_tool(reference, x))
    assert len(launches) == 1


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **kwargs or {})


def test_a_dispatch_mode_sees_torchs_operator_and_no_kernel_runs(device):
    layer, reference = make_layer_pair("LayerNorm", 8, device=device)
    x = torch.randn(3, 8, device=device)
    with torch.no_grad(), record_launches() as launches:
        layer(x)
        with OperatorRecorder() as recorder:
            actual = layer(x)
        assert len(launches) == 1
        layer(x)
    assert len(launches) == 2
    assert torch.ops.aten.native_layer_norm.default in recorder.operators
    assert_all_close(actual, reference(x))


@pytest.mark.gpu
def test_a_training_step_replays_from_a_cuda_graph():
    layer, reference = make_layer_pair("BatchNorm2d", 8, device="cuda")
    x, dy = (
        torch.randn(IMAGE_SHAPE, device="cuda", requires_grad=True),
        torch.randn(IMAGE_SHAPE, device="cuda"),
    )

    def run_both_passes(layer, x):
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, layer.weight), dy)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_both_passes(layer, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        actual = run_both_passes(layer, x)
    reference.load_state_dict(layer.state_dict())
    x.detach().normal_(3, 2)
    graph.replay()
    assert_all_close(actual, run_both_passes(reference, x.detach().requires_grad_()))
    assert_all_close(layer.state_dict(), reference.state_dict())
