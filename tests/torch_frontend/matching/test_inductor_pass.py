"""Under Inductor, a patched norm becomes one kernel with its neighbours, or is left to Inductor."""

import copy
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch._inductor.compile_fx import run_pre_grad_passes
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_frontend.matching_blocks import (
    ConvolutionBlock,
    DecoderBlock,
    ModulatedBlock,
    SpelledRMSNorm,
)
from torch_frontend.support import assert_all_close, randomize_module, run_training_step

from primkey.primitives.torch import patch
from primkey.primitives.torch.call_spec import CallSpec
from primkey.primitives.torch.matching.compiled.graph_pass import call_norm

pytestmark = pytest.mark.filterwarnings("error:primkey leaves", "error:Raw Sym")


@pytest.fixture
def compile_without_codegen(monkeypatch, accept_small_norms):
    """Return `compile_model(model) -> (function, calls)`, which runs only Inductor's first passes.

    `calls` receives what each kernel fuses: its pre-ops, "residual" if it has one, its post-ops.
    """
    calls = []

    def describe_call(spec, arg_names, *_):
        spec = CallSpec(*spec)
        tokens = [*spec.pre_ops.split(), *{"residual"} & {*arg_names}, spec.kind]
        return " ".join(t.split(":")[0].split("[")[0] for t in tokens + spec.post_ops.split())

    def run_passes(graph_module, inputs, **_):
        graph_module = run_pre_grad_passes(graph_module, inputs)
        nodes = [node for each in graph_module.modules() for node in each.graph.nodes]
        calls[:] = [describe_call(*node.args) for node in nodes if node.target is call_norm]
        return torch._dynamo.lookup_backend("aot_eager")(graph_module, inputs)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", run_passes)
    yield lambda model, **options: (torch.compile(model, fullgraph=True, **options), calls)
    torch.compiler.reset()


def make_pair(model, device, **options):
    model = randomize_module(model).to(device)
    patch(patched := copy.deepcopy(model), **options)
    return model, patched


@pytest.mark.parametrize("dynamic", [False, True])
def test_rope_and_the_residual_fuse(device, compile_without_codegen, dynamic):
    model, patched = make_pair(DecoderBlock(), device)
    call, calls = compile_without_codegen(patched, dynamic=dynamic)
    for length in (5, 7)[: 1 + dynamic]:
        x, (cos, sin) = torch.randn(3, length, 32), torch.randn(2, 1, length, 16).to(device)
        tables = {"cos": cos.clone(), "sin": sin.clone()}
        with torch.compiler.set_stance("fail_on_recompile" if calls else "default"):
            actual = run_training_step(patched, x.to(device), call=partial(call, **tables))
        assert_all_close(
            actual, run_training_step(model, x.to(device), call=partial(model, **tables))
        )
    # On a GPU, Inductor keeps a norm around whose backward pass it must add up gradients.
    assert calls == ["rms rope"] * 2 + ["residual rms"] * (device == "cpu")


def test_adaln_fuses_with_its_gated_residual(device, compile_without_codegen):
    model, patched = make_pair(ModulatedBlock(), device)
    call, calls = compile_without_codegen(patched)
    inputs = torch.randn(3, 5, 32, device=device), torch.randn(3, 32, device=device)
    with torch.no_grad():
        assert_all_close(call(*inputs), model(*inputs))
    assert calls == ["mul residual layer mul add"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_time_embedding_and_in_place_activations_fuse(device, compile_without_codegen, dynamic):
    model, patched = make_pair(ConvolutionBlock(), device)
    call, calls = compile_without_codegen(patched, dynamic=dynamic)
    inputs = torch.randn(3, 8, 5, 4, device=device), torch.randn(3, 8, device=device)
    assert_all_close(
        run_training_step(patched, *inputs, call=call), run_training_step(model, *inputs)
    )
    bias = "add " * (device == "cuda")  # on the CPU a convolution adds its own bias
    assert calls == [f"{bias}add group swish", f"{bias}batch add relu"]


class ProjectedSkip(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.projection = nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return F.relu(self.norm(x) + self.projection(x))


def test_a_skip_before_a_relu_is_not_saved(device, compile_without_codegen):
    model, patched = make_pair(ProjectedSkip(), device)
    call, calls = compile_without_codegen(patched)
    x = torch.randn(3, 8, 5, 4, device=device, requires_grad=True)
    assert_all_close(run_training_step(patched, x, call=call), run_training_step(model, x))
    y, skip = call(x), patched.projection(x)
    saved = [each.float() for each in y.grad_fn.saved_tensors if each.shape == x.shape]
    assert calls == ["batch add relu"] and saved
    assert not any(torch.allclose(each, skip, atol=1e-2) for each in saved)


class BatchNormPair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second = nn.BatchNorm2d(8), nn.BatchNorm2d(8)

    def forward(self, x):
        return self.function(self.first(x), self.second(x))


@pytest.mark.parametrize(
    "function",
    [lambda a, b: F.relu(a + b), lambda a, b: a * a.mean((2, 3), keepdim=True) * b.mean()],
    ids=["projection shortcut", "squeeze and excitation"],
)
def test_a_batch_norm_whose_result_would_not_be_stored_is_left(compile_without_codegen, function):
    model, patched = make_pair(BatchNormPair(function), "cpu")
    call, calls = compile_without_codegen(patched)
    x = torch.randn(3, 8, 5, 4)
    assert_all_close(run_training_step(patched, x, call=call), run_training_step(model, x))
    assert calls == []


def test_a_shared_batch_norm_is_left_after_a_call_that_is_left(compile_without_codegen):
    model, patched = make_pair(nn.Sequential(*[nn.BatchNorm2d(8), nn.Softsign()] * 2)[:3], "cpu")
    call, calls = compile_without_codegen(patched)
    x = torch.randn(3, 8, 5, 4)
    assert_all_close(run_training_step(patched, x, call=call), run_training_step(model, x))
    assert calls == []


class NormBetween(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear, self.norm = nn.Linear(32, 32), SpelledRMSNorm(32)

    def forward(self, x):
        return self.function(self, x)


def run_post_norm(self, x):
    hidden = self.norm(x.cos())
    return self.norm(self.linear(hidden) + hidden)


def run_in_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return self.linear(self.norm(x)).float()


def run_checkpointed(self, x):
    return checkpoint(lambda x: self.linear(self.norm(x)), x, use_reentrant=False)


@pytest.mark.parametrize(
    "function, expected",
    [(run_post_norm, "residual rms"), (run_in_autocast, "rms"), (run_checkpointed, "rms")],
)
def test_a_norm_is_fused_in_its_context(compile_without_codegen, function, expected):
    model, patched = make_pair(NormBetween(function), "cpu")
    call, calls = compile_without_codegen(patched)
    x = torch.randn(3, 32)
    actual = run_training_step(patched, x, call=call)
    assert_all_close(actual, run_training_step(model, x), rtol=2e-2, atol=2e-2)
    assert calls == [expected]


def change_input_before_the_scale(self, x):
    hidden = self.linear(x)
    y = self.norm(hidden)
    hidden[0] = 3.0
    return y * hidden


UNFUSED_FUNCTIONS = {
    "producer that Inductor fuses": lambda self, x: self.linear(self.norm(x.cos())),
    "consumer that Inductor fuses": lambda self, x: self.norm(self.linear(x)).cos(),
    "convolution": lambda self, x: self.linear(self.norm(F.conv1d(x[None], torch.ones(3, 3, 1)))),
    "input changed in place": change_input_before_the_scale,
}


@pytest.mark.parametrize("name", UNFUSED_FUNCTIONS)
def test_a_norm_is_left_where_a_kernel_would_be_slower_or_wrong(compile_without_codegen, name):
    model, patched = make_pair(NormBetween(UNFUSED_FUNCTIONS[name]), "cpu")
    call, calls = compile_without_codegen(patched)
    x = torch.randn(3, 32)
    with torch.no_grad():
        assert_all_close(call(x), model(x))
    assert calls == []


class PreNormBlock(NormBetween):
    def __init__(self):
        super().__init__(lambda self, x: x + self.linear(self.norm(x)))


def test_the_last_addition_of_a_block_fuses_into_the_next_block(device, compile_without_codegen):
    model, patched = make_pair(nn.Sequential(PreNormBlock(), PreNormBlock()), device)
    call, calls = compile_without_codegen(patched)
    x = torch.randn(3, 32, device=device)
    with torch.no_grad():
        assert_all_close(call(x), model(x))
    assert calls == ["rms", "residual rms"]


@pytest.mark.parametrize("row_count, expected", [(3, []), (2048, ["rms"])])
def test_a_small_norm_is_left(compile_without_codegen, accept_small_norms, row_count, expected):
    accept_small_norms.undo()
    call, calls = compile_without_codegen(make_pair(PreNormBlock(), "cpu")[1], dynamic=True)
    with torch.no_grad():
        call(torch.randn(row_count, 32))
    assert calls == expected


def test_an_excluded_norm_is_left(compile_without_codegen):
    layers = nn.Sequential(SpelledRMSNorm(32), nn.Linear(32, 32), nn.LayerNorm(32))
    _, patched = make_pair(layers, "cpu", exclude=["2"])
    call, calls = compile_without_codegen(patched)
    call(torch.randn(3, 32))
    assert calls == ["rms"]
