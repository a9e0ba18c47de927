"""`patch` keeps a model's results and objects, and fuses only where that is safe."""

import functools
import importlib.util

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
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


def test_a_patched_network_trains_like_the_original_with_fused_kernels(device):
    model, x = randomize_module(Network().to(device)), torch.randn(IMAGE_SHAPE, device=device)
    patched, report = make_patched_copy(model)
    with record_launches() as launches:
        assert_all_close(run_training_step(patched, x), run_training_step(model, x))
    assert launches[:4] == [["relu"], ["relu"], [], ["add", "relu"]]
    expected = {"1": "ReLU", "3.first": "act", "3.last": "add, act"}
    if device == "cuda":  # where a convolution's bias is a kernel of its own
        expected |= {"1": "Conv2d.bias, ReLU", "3.last": "conv.bias, add, act"}
        expected |= {"3.project.1": "Conv2d.bias"}
    assert report.fused == expected
    assert list(report.unfused) == ([] if device == "cuda" else ["3.project.1"])


def test_layers_parameters_and_hooks_stay_the_same_objects():
    model, hook_values = Network(), []
    model[1].register_forward_hook(lambda layer, inputs, y: hook_values.append(y.min()))
    before = [*model.modules(), *model.parameters(), *model.buffers()]
    report = pt.patch(model)
    model(torch.randn(IMAGE_SHAPE))
    assert [*map(id, before)] == [
        *map(id, [*model.modules(), *model.parameters(), *model.buffers()])
    ]
    assert type(model) is Network and type(model[1]) is nn.BatchNorm2d
    assert hook_values[0] < 0 and "hook" in report.unfused["1"]


def scale_output(layer, inputs, y):
    return y * 2 - 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[1].register_forward_hook(scale_output),
        lambda model: model[3].last.register_forward_hook(scale_output),
        lambda model: model[3].act.register_forward_hook(scale_output),
        lambda model: model[3].drop.register_forward_hook(scale_output),
        lambda model: model[3].project[0].register_forward_hook(scale_output),
        lambda model: setattr(model[3].first, "forward", torch.sin),
        lambda model: setattr(model[3], "act", nn.Softsign()),
        lambda model: setattr(model[3], "first", nn.Softsign()),
        lambda model: setattr(model[3], "drop", nn.Softsign()),
        lambda model: setattr(model[3], "gate", nn.Softsign()),
        lambda model: setattr(model[3], "project", None),
        lambda model: setattr(model[3], "project", model[3].last),
        lambda model: setattr(model[3], "project", nn.AvgPool2d((3, 2))),
        lambda model: model.__delitem__(2),
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_a_change_after_patching_has_the_same_effect_as_without_patch(change):
    model, x = randomize_module(Network()), torch.randn(IMAGE_SHAPE)
    patched, _ = make_patched_copy(model)
    change(model), change(patched)
    assert_all_close(run_training_step(patched, x), run_training_step(model, x))


def test_a_global_hook_sees_every_layer():
    patched, hook_values = make_patched_copy(Residual())[0], []
    with nn.modules.module.register_module_forward_hook(
        lambda layer, *_: hook_values.append(layer)
    ):
        patched(torch.randn(IMAGE_SHAPE))
    assert set(hook_values) == set(patched.modules())


class NormAndActivation(nn.Module):
    def __init__(self, is_first_branch=True):
        super().__init__()
        self.norm, self.act, self.drop = nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout(0.5)
        self.inplace_relu, self.is_first_branch = nn.ReLU(inplace=True), is_first_branch


class Nested(NormAndActivation):
    def forward(self, x):
        return F.silu(self.norm(x), inplace=False) * 2


class Branching(NormAndActivation):
    def forward(self, x):
        if self.is_first_branch:  # noqa: SIM108
            x = self.norm(x + 1)
        else:
            x = self.norm(x) * 2
        x = self.act(x)
        return x


def wrap_with_doubling(method):
    @functools.wraps(method)
    def call_and_double(self, x):
        return 2 * method(self, x)

    return call_and_double


class Decorated(Nested):
    @wrap_with_doubling
    def forward(self, x, *, __shift=1):
        y = self.norm(super().forward(x))
        y = self.act(y)
        return y + __shift


class Reused(NormAndActivation):
    def forward(self, x):
        y = self.norm(x)
        z = self.act(y)
        return y + z


class Aliased(NormAndActivation):
    def forward(self, x):
        y = self.norm(x)
        alias = y
        y = self.act(y)
        return y + alias


class Dropped(NormAndActivation):
    def forward(self, x):
        y = self.norm(x)
        y = self.drop(y)
        return self.act(y)


class Overwritten(NormAndActivation):
    def forward(self, x):
        x = x * 1
        y = self.norm(x)
        x = self.inplace_relu(x)
        y += x
        return self.act(y)


class Shadowed(NormAndActivation):
    def forward(self, x, F=torch.nn.Softsign()):  # noqa: B008
        F.silu = F.forward
        return F.silu(self.norm(x))


class SquaredSine(nn.Module):
    def forward(self, x):
        return x.sin() * x.sin()


class CustomActivation(NormAndActivation):
    def __init__(self):
        super().__init__()
        self.act = SquaredSine()

    def forward(self, x):
        return self.act(self.norm(x)) * 2


def split_windows(x):
    return x.unflatten(-1, (2, x.shape[-1] // 2)).transpose(1, -1).contiguous()


class Windowed(NormAndActivation):
    def forward(self, x):
        return split_windows(self.norm(x))


class Subtracted(NormAndActivation):
    def forward(self, x):
        return x - self.norm(x)


@pytest.mark.parametrize(
    ("model", "is_fused"),
    [
        *[(Nested(), True), (Branching(), True), (Decorated(), True)],
        *[(cls(), False) for cls in (Reused, Aliased, Dropped, Overwritten, Shadowed)],
        *[(cls(), False) for cls in (CustomActivation, Windowed, Subtracted)],
        (nn.Sequential(nn.GroupNorm(2, 8), SquaredSine()), False),
        (nn.Sequential(nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1)), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_a_result_that_nothing_else_reads_is_fused(model, is_fused):
    (patched, report), x = make_patched_copy(model), torch.randn(IMAGE_SHAPE)
    with torch.no_grad(), record_launches() as launches:
        torch.manual_seed(1)
        actual = patched(x)
        torch.manual_seed(1)
        assert_all_close(actual, model(x))
    assert bool(launches[-1]) == bool(report.fused) == is_fused


def test_a_sum_before_a_norm_is_fused_into_its_kernel(device):
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, device=device)
    (patched, report), x = (
        make_patched_copy(randomize_module(model)),
        torch.randn(3, 5, 8, device=device),
    )
    assert_all_close(run_training_step(patched, x), run_training_step(model, x))
    assert report.fused == {"norm1": "residual", "norm2": "residual"}


def test_source_that_changed_since_it_was_loaded_is_not_used(tmp_path):
    text = "def forward(self, x):\n    return self.act(self.norm(x)) * 2\n"
    (path := tmp_path / "stale.py").write_text(text)
    spec = importlib.util.spec_from_file_location("stale", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(text.replace("2", "3"))
    model, x = (
        type("Stale", (NormAndActivation,), {"forward": module.forward})(),
        torch.randn(IMAGE_SHAPE),
    )
    patched, report = make_patched_copy(model)
    assert_all_close(patched(x), model(x))
    assert list(report.unfused) == ["norm"]


def test_layers_with_an_unknown_forward_are_left_with_the_reason():
    class Sorted(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    class ScaleNorm(nn.Module):
        pass

    layers = [Sorted(8), ScaleNorm(), nn.LayerNorm(8), Tagged(8)]
    layers[2].forward = torch.sin
    report = pt.patch(nn.ModuleList(layers))
    assert list(report.left) == ["0", "1", "2"] and all(report.left.values())
    assert report.replaced == {"3": "Tagged"}
    assert "1  its forward was replaced on the instance (2)" in str(report)


def test_patching_twice_changes_nothing():
    model, first = make_patched_copy(Network())
    attributes = [dict(vars(module)) for module in model.modules()]
    assert pt.patch(model) == first
    assert [vars(module) for module in model.modules()] == attributes


def test_fusing_can_be_disabled():
    model = Network()
    report = pt.patch(model, fuse=False)
    with record_launches() as launches:
        model(torch.randn(IMAGE_SHAPE))
    assert len(report.replaced) == 4 and not report.fused and launches == [[]] * 4


def test_only_a_module_can_be_patched():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got dict"):
        pt.patch({})
