"""PyTorch's tracers, quantization, checkpointing, modes and compilers work on a patched model."""

import contextlib
import copy
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch_frontend.blocks import Network, Residual
from torch_frontend.support import (
    assert_all_close,
    make_patched_copy,
    randomize_module,
    record_launches,
    run_training_step,
)

IMAGE_SHAPE = (3, 8, 5, 4)


def make_model_pair(model):
    """Return a patched copy of `model`, and `model`, both with the same random state."""
    return make_patched_copy(randomize_module(model))[0], model


def make_convolution_block():
    return nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU())


def test_fx_records_the_same_graph_and_that_runs_kernels():
    patched, model = make_model_pair(nn.Sequential(Network()))
    actual, expected = map(torch.fx.symbolic_trace, (patched, model))
    assert actual.code == expected.code
    x = torch.randn(IMAGE_SHAPE)
    with record_launches() as launches:
        assert_all_close(actual(x), model(x))
    assert len(launches) == 4


def test_a_feature_extractor_returns_a_fused_norms_own_output():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    x = torch.randn(IMAGE_SHAPE)
    actual, expected = (
        extraction.create_feature_extractor(module, ["3.last"])(x)
        for module in make_model_pair(Network())
    )
    assert_all_close(actual, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no torch.jit.script")
def test_torchscript_compiles_the_original_code():
    patched, model = make_model_pair(nn.Sequential(make_convolution_block(), Residual()))
    x = torch.randn(IMAGE_SHAPE)
    assert_all_close(torch.jit.script(patched)(x), model(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no torch.jit.script")
def test_a_scripted_layer_is_left_with_the_reason():
    _, report = make_patched_copy(torch.jit.script(make_convolution_block()))
    assert list(report.left) == ["1"] and "TorchScript" in report.left["1"]


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_a_program_with_the_same_result(strict):
    patched, model = make_model_pair(Network())
    x = torch.randn(IMAGE_SHAPE)
    program = torch.export.export(patched, (x.cos(),), strict=strict)
    assert_all_close(program.module()(x), model(x))
    assert program.state_dict.keys() == model.state_dict().keys()
    assert ("primkey" in program.graph_module.code) == strict


@pytest.mark.filterwarnings("ignore")
def test_fusing_modules_and_static_quantization_give_the_same_model():
    quantization = pytest.importorskip("torch.ao.quantization")
    stubs = quantization.QuantStub(), quantization.DeQuantStub()
    model = nn.Sequential(stubs[0], *make_convolution_block(), nn.BatchNorm2d(8), stubs[1]).eval()
    x = torch.randn(IMAGE_SHAPE)

    def quantize_model(module):
        module = quantization.fuse_modules(module, [["1", "2", "3"]])
        module.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        module = quantization.prepare(module)
        module(x)
        return quantization.convert(module)

    actual, expected = map(quantize_model, make_model_pair(model))
    assert [*map(type, actual)] == [*map(type, expected)]
    assert_all_close(actual(x), expected(x), rtol=0, atol=expected[4].scale.item() * 1.01)


def test_a_gradient_penalty_has_the_same_gradients(device):
    x = torch.randn(IMAGE_SHAPE, device=device)

    def compute_penalty(module, x):
        (dx,) = torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
        return dx.square().mean()

    with record_launches() as launches:
        actual, expected = (
            run_training_step(module, x, call=partial(compute_penalty, module))
            for module in make_model_pair(Network().to(device))
        )
    assert_all_close(actual, expected)
    assert launches


def test_a_vectorized_jacobian_is_the_same(device):
    x = torch.randn(3, 8, device=device)
    with record_launches() as launches:
        actual, expected = (
            torch.autograd.functional.jacobian(module, x, vectorize=True)
            for module in make_model_pair(nn.LayerNorm(8, device=device))
        )
    assert_all_close(actual, expected)
    assert len(launches) == 1


class FunctionRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.functions.append(function)
        return function(*args, **kwargs or {})


def add_global_hook():
    return nn.modules.module.register_module_forward_hook(lambda *_: None)


def count_flops():
    return FlopCounterMode(display=False)


@pytest.mark.parametrize("make_mode", [count_flops, FunctionRecorder, add_global_hook])
@pytest.mark.parametrize("mode_pass", ["forward", "backward"])
def test_a_mode_or_hook_may_cover_one_pass_of_a_checkpointed_block(make_mode, mode_pass):
    x = torch.randn(IMAGE_SHAPE)

    def compute_gradient(module):
        leaf = x.clone().requires_grad_()
        with make_mode() if mode_pass == "forward" else contextlib.nullcontext():
            loss = checkpoint(module, leaf, use_reentrant=False).sin().sum()
        with make_mode() if mode_pass == "backward" else contextlib.nullcontext():
            loss.backward()
        return leaf.grad

    with record_launches() as launches:
        assert_all_close(*map(compute_gradient, make_model_pair(Network())))
    assert len(launches) == 3 * 4


def test_batch_norm_may_run_inside_and_outside_a_flop_counter_before_one_backward_pass():
    def call_twice(module, x):
        with count_flops():
            first = module(x)
        return first * module(x.cos())

    x = torch.randn(IMAGE_SHAPE)
    with record_launches() as launches:
        actual, expected = (
            run_training_step(module, x, call=partial(call_twice, module))
            for module in make_model_pair(nn.BatchNorm2d(8))
        )
    assert_all_close(actual, expected)
    assert len(launches) == 2


def test_kernels_run_under_selective_checkpointing(device):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    call = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    x = torch.randn(IMAGE_SHAPE, device=device)
    with record_launches() as launches:
        actual, expected = (
            run_training_step(module, x, call=partial(call, module))
            for module in make_model_pair(Network().to(device))
        )
    assert_all_close(actual, expected)
    assert len(launches) == 3 * 4


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_function_mode_sees_and_may_replace_the_norm(is_compiled, compiled):
    class NegateNorm(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return -result if function is F.batch_norm else result

    patched, model = make_model_pair(make_convolution_block())
    call, x = compiled(patched) if is_compiled else patched, torch.randn(IMAGE_SHAPE)
    assert_all_close(call(x), model(x))
    with NegateNorm():
        assert_all_close(call(x), model(x))


def test_kernels_run_with_a_default_device():
    (patched, model), x = make_model_pair(nn.LayerNorm(8)), torch.randn(3, 8)
    with torch.device("cpu"), record_launches() as launches:
        assert_all_close(patched(x), model(x))
    assert len(launches) == 1


def test_compiled_autograd_captures_the_backward_pass_in_one_graph(compiled):
    from torch._dynamo import compiled_autograd

    (patched, model), x = make_model_pair(nn.LayerNorm(8)), torch.randn(3, 8)
    leaves = [x.clone().requires_grad_() for _ in range(2)]
    model(leaves[0]).sin().sum().backward()
    with record_launches() as launches:
        loss = patched(leaves[1]).sin().sum()
        with compiled_autograd._enable(compiled):
            loss.backward()
    assert_all_close(leaves[1].grad, leaves[0].grad)
    assert len(launches) == 2


def test_freezing_folds_batch_norm_into_the_convolution(compiled):
    from torch._inductor.freezing import freeze

    class FrozenGraph(Exception):
        """Ends the compilation before any code is generated."""

    def capture_graph(*arguments):
        raise FrozenGraph(freeze(*arguments)[0].code)

    def get_frozen_code(module):
        torch.compiler.reset()
        options = {"freezing": True, "force_disable_caches": True}
        with (
            torch._inductor.config.patch(options),
            pytest.raises(Exception, match="FrozenGraph") as raised,
            torch.no_grad(),
        ):
            compiled(module, backend="inductor")(torch.randn(IMAGE_SHAPE))
        return raised.value.inner_exception.args[0]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("torch._inductor.freezing.freeze", capture_graph)
        actual, expected = map(get_frozen_code, make_model_pair(make_convolution_block().eval()))
    assert actual.count("torch.ops") == expected.count("torch.ops")
    assert "primkey" not in actual and "aten.mul" not in actual


def test_blocks_that_are_compiled_one_by_one_share_a_graph(compiled):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    patched, model = make_model_pair(nn.Sequential(*[Residual() for _ in range(3)]))
    for block in patched:
        block.compile(backend=record_graph, fullgraph=True)
    x = torch.randn(IMAGE_SHAPE, requires_grad=True)
    assert_all_close(patched(x), model(x))
    assert len(graphs) == 1 and "primkey" in graphs[0].code


def test_a_compiled_block_follows_a_forward_replaced_on_its_class(compiled, monkeypatch):
    patched, model = make_model_pair(nn.Sequential(Residual()))
    call, x = compiled(copy.deepcopy(patched), backend="eager"), torch.randn(IMAGE_SHAPE)
    call(x)
    monkeypatch.setattr(Residual, "forward", lambda self, x: self.first(x) * 2)
    assert_all_close(call(x), model(x))
