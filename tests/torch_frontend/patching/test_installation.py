"""A patched module is copied, changed, wrapped, freed and restored as an unpatched one is."""

import copy
import gc
import inspect
import io
import pickle
import weakref
from types import MethodType
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune
from torch_frontend.blocks import Network, Residual, Tagged
from torch_frontend.support import (
    assert_all_close,
    make_patched_copy,
    randomize_module,
    record_launches,
    run_training_step,
)

import primkey.primitives.torch as pt

IMAGE_SHAPE = (3, 8, 5, 4)
NORM_COUNT = 4  # in a `Network`


def count_launches(module, x):
    with torch.no_grad(), record_launches() as launches:
        module(x)
    return len(launches)


def save_and_load(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def copy_shallowly(module):
    duplicate = copy.copy(module)
    duplicate._parameters = copy.deepcopy(module._parameters)
    duplicate._buffers = copy.deepcopy(module._buffers)
    duplicate._modules = {name: copy_shallowly(child) for name, child in module._modules.items()}
    return duplicate


def replicate_module(module):
    """Follow `torch.nn.parallel.replicate`, which needs a GPU."""
    replica = module._replicate_for_data_parallel()
    for name, tensor in (module._parameters | module._buffers).items():
        setattr(replica, name, None if tensor is None else tensor.detach().clone())
    for name, child in module._modules.items():
        setattr(replica, name, replicate_module(child))
    return replica


COPY_FUNCTIONS = [copy.deepcopy, save_and_load, copy_shallowly, replicate_module]


@pytest.mark.parametrize("copy_model", COPY_FUNCTIONS)
def test_a_copy_runs_kernels_on_its_own_parameters(copy_model):
    model, x = randomize_module(Network()).eval(), torch.randn(IMAGE_SHAPE)
    patched, _ = make_patched_copy(model)
    duplicate = copy_model(patched)
    randomize_module(patched).train()
    assert_all_close(duplicate(x), model(x))
    assert count_launches(duplicate, x) == NORM_COUNT
    assert [*map(type, duplicate.modules())] == [*map(type, model.modules())]


@pytest.mark.gpu
def test_data_parallel_replicas_use_their_own_parameters():
    model, x = randomize_module(Network()).cuda(), torch.randn(IMAGE_SHAPE, device="cuda")
    patched, _ = make_patched_copy(model)
    _, replica = nn.parallel.replicate(patched, [0, 0])
    for module in (model[1], replica[1]):
        vars(module)["weight"] = module.weight * 2
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_all_close(replica(x), model(x))
    assert count_launches(replica, x) == NORM_COUNT


def test_a_patched_model_is_freed_without_the_garbage_collector():
    model, _ = make_patched_copy(Network())
    model(torch.randn(IMAGE_SHAPE))
    gc.collect()
    gc.disable()
    try:
        references = [*map(weakref.ref, [*model.modules(), *model.parameters()])]
        del model
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_a_bound_forward_outlives_its_module():
    model, x = randomize_module(Residual()), torch.randn(IMAGE_SHAPE)
    forward = make_patched_copy(model)[0].eval().forward
    assert_all_close(forward(x), model.eval()(x))


def test_forward_keeps_its_signature_and_keywords():
    layer, x = nn.LayerNorm(8), torch.randn(3, 8)
    signature, expected = inspect.signature(layer.forward), layer(x)
    pt.patch(layer)
    assert inspect.signature(layer.forward) == signature
    with record_launches() as launches:
        assert_all_close(layer(input=x), expected)
    assert len(launches) == 1
    with pytest.raises(TypeError, match="unexpected keyword argument 'x'"):
        layer(x=x)


def test_the_function_of_forward_can_be_bound_to_the_module():
    """accelerate does this for mixed precision."""
    model, x = randomize_module(Residual()), torch.randn(IMAGE_SHAPE)
    patched, _ = make_patched_copy(model)
    patched.forward = MethodType(patched.forward.__func__, patched)
    assert_all_close(patched(x), model(x))


@pytest.mark.parametrize("cls", [Residual, nn.BatchNorm2d, nn.Sequential, nn.ReLU])
def test_a_forward_replaced_on_the_class_runs_until_it_is_restored(cls, monkeypatch):
    model, x = randomize_module(Network()).eval(), torch.randn(IMAGE_SHAPE)
    patched, _ = make_patched_copy(model)
    before, original = patched(x), cls.forward
    monkeypatch.setattr(cls, "forward", lambda self, x: original(self, x) * 2 - 1)
    assert_all_close(patched(x), model(x))
    assert not torch.allclose(patched(x), before)
    monkeypatch.undo()
    assert torch.equal(patched(x), before) and count_launches(patched, x) == NORM_COUNT


def test_a_mock_on_the_class_gets_the_same_arguments():
    layer, _ = make_patched_copy(nn.LayerNorm(8))
    with mock.patch.object(nn.LayerNorm, "forward", return_value=5) as forward:
        assert layer("input") == 5
    forward.assert_called_once_with("input")


def test_a_replaced_function_of_torch_is_called(monkeypatch):
    (layer, _), x = make_patched_copy(nn.LayerNorm(8)), torch.randn(3, 8)
    layer(x)
    monkeypatch.setattr(F, "layer_norm", lambda x, *_: -x)
    assert torch.equal(layer(x), -x)


class CountingParametrization(nn.Module):
    call_count = 0

    def forward(self, weight):
        self.call_count += 1
        return weight * self.call_count


def parametrize_weight(layer):
    parametrize.register_parametrization(layer, "weight", CountingParametrization())


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize(
    "change", [parametrize_weight, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_a_computed_weight_is_evaluated_once_for_each_call(change, is_patched_first):
    model, x = randomize_module(nn.BatchNorm2d(8)), torch.randn(IMAGE_SHAPE)
    patched = copy.deepcopy(model)
    for step in (pt.patch, change) if is_patched_first else (change, pt.patch):
        step(patched)
    change(model)
    with record_launches() as launches:
        for _ in range(2):
            assert_all_close(run_training_step(patched, x), run_training_step(model, x))
    assert len(launches) == 4


def test_a_copy_of_a_parametrized_layer_has_its_own_weight():
    (layer, _), x = make_patched_copy(nn.LayerNorm(8)), torch.randn(3, 8)
    parametrize.register_parametrization(layer, "weight", nn.Softplus())
    expected, duplicate = layer(x), copy.deepcopy(layer)
    randomize_module(layer)
    assert torch.equal(duplicate(x), expected) and count_launches(duplicate, x) == 1


def test_a_lazy_layer_is_patched_before_its_first_call():
    layer, x = nn.LazyBatchNorm2d(), torch.randn(IMAGE_SHAPE)
    assert pt.patch(layer).replaced
    assert count_launches(layer, x) == 1 and type(layer) is nn.BatchNorm2d
    assert_all_close(layer(x), nn.BatchNorm2d(8)(x))


def offload_with_accelerate(model):
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


def add_and_remove_accelerate_hooks(model):
    offload_with_accelerate(model)
    pytest.importorskip("accelerate.hooks").remove_hook_from_submodules(model)


def add_diffusers_hooks(model):
    hooks = pytest.importorskip("diffusers.hooks")
    for module in list(model.modules()):
        registry = hooks.HookRegistry.check_if_exists_or_initialize(module)
        for name in ("inner", "outer"):
            registry.register_hook(hooks.ModelHook(), name)


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize(
    "add_hooks", [offload_with_accelerate, add_and_remove_accelerate_hooks, add_diffusers_hooks]
)
def test_kernels_run_inside_a_librarys_wrappers_until_unpatch(add_hooks, is_patched_first):
    model, x = randomize_module(Network()).eval(), torch.randn(IMAGE_SHAPE)
    expected = model(x)
    for step in (pt.patch, add_hooks) if is_patched_first else (add_hooks, pt.patch):
        step(model)
    assert_all_close(model(x), expected)
    assert count_launches(model, x) == NORM_COUNT == len(pt.patch(model).replaced)
    pt.unpatch(model)
    assert count_launches(model, x) == 0 and torch.equal(model(x), expected)


def test_unpatch_restores_every_attribute():
    model, x = nn.Sequential(Network(), Tagged(2)), torch.randn(IMAGE_SHAPE)
    attributes = [dict(vars(module)) for module in model.modules()]
    pt.patch(model)
    assert count_launches(model, x) == NORM_COUNT + 1
    pt.unpatch(model)
    assert [vars(module) for module in model.modules()] == attributes
    assert count_launches(model, x) == 0 and b"primkey" not in pickle.dumps(model)


def test_unpatch_keeps_a_wrapper_that_was_added_after_patch():
    (layer, _), x = make_patched_copy(nn.LayerNorm(8)), torch.randn(3, 8)
    forward = layer.forward
    layer.forward = lambda x: forward(x) + 1
    assert count_launches(layer, x) == 1
    pt.unpatch(layer)
    assert count_launches(layer, x) == 0 and torch.equal(layer(x), nn.LayerNorm(8)(x) + 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ["3.*"]}, ["3.first", "3.last", "3.project.1"]),
        ({"include": "3"}, ["3.first", "3.last", "3.project.1"]),
        ({"include": ["1", "*.last"]}, ["1", "3.last"]),
        ({"include": []}, []),
        ({"exclude": ["*.project", "*.first"]}, ["1", "3.last"]),
        ({"include": ["3.*"], "exclude": ["*.last"]}, ["3.first", "3.project.1"]),
    ],
)
def test_patterns_select_the_layers(options, expected):
    model, x = Network(), torch.randn(IMAGE_SHAPE)
    report = pt.patch(model, **options)
    assert list(report.replaced) == expected and count_launches(model, x) == len(expected)
    assert len(report.left) == NORM_COUNT - len(expected)
    assert all("clude" in reason for reason in report.left.values())


def test_a_shared_layer_is_excluded_by_any_name_and_after_an_earlier_patch():
    norm = nn.LayerNorm(8)
    model = nn.Sequential(norm, norm)
    pt.patch(model)
    assert pt.patch(model, exclude="1").left == {"0": "it matches exclude"}
    assert count_launches(model, torch.randn(3, 8)) == 0


def test_patching_again_without_fusion_undoes_it():
    model, _ = make_patched_copy(Network())
    assert not pt.patch(model, fuse=False).fused
    with torch.no_grad(), record_launches() as launches:
        model(torch.randn(IMAGE_SHAPE))
    assert launches == [[]] * NORM_COUNT


def test_a_pattern_must_be_a_string():
    with pytest.raises(TypeError, match=r"exclude takes patterns.*got type"):
        pt.patch(Network(), exclude=[nn.BatchNorm2d])
