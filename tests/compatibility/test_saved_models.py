"""Whole models that `torch.save` wrote at commit 2072316 must load and run in every release."""

import copy
import io
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch_frontend.support import assert_all_close, record_launches  # noqa: E402

MODELS = Path(__file__).parent / "fixtures" / "2072316" / "models"
# The post-ops of each kernel that a forward pass launches.
EXPECTED_LAUNCHES = {
    "sequential": [["relu"]],
    "residual_block": [["add", "relu"]],
    "subclasses": [["swish"]],
    "llama_norm": [[]],
    "sync_batch_norm": [["relu"]],
    "own_layers": [["relu"], ["swish"], ["relu"], ["swish"], [], ["relu"], []],
}


def load_model(name):
    return torch.load(MODELS / f"{name}.pt", weights_only=False)


def save_and_load(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("transform", [lambda model: model, copy.deepcopy, save_and_load])
@pytest.mark.parametrize("name", EXPECTED_LAUNCHES)
def test_saved_model_reproduces_its_output_with_fused_kernels(name, transform):
    model, expected = transform(load_model(name)), torch.load(MODELS / "expected.pt")
    with torch.no_grad(), record_launches() as launches:
        assert_all_close(model(expected["input"]), expected[name])
    assert launches == EXPECTED_LAUNCHES[name]


def test_saved_model_trains():
    model = load_model("residual_block").train()
    running_mean = model.norm.running_mean.clone()
    with record_launches() as launches:
        model(torch.load(MODELS / "expected.pt")["input"]).square().sum().backward()
    assert launches[0] == ["add", "relu"] and len(launches) == 2
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert not torch.equal(model.norm.running_mean, running_mean)


@pytest.mark.parametrize(
    ("call_text", "arg_count", "reference"),
    [
        (
            "['group',2,1e-05,'swish:1',null,['x','weight','bias'],['y'],null,false,"
            "'cc896f9dad4661ea']",
            3,
            lambda x, weight, bias: F.silu(F.group_norm(x, 2, weight, bias)),
        ),
        (
            "['batch',0,1e-05,'relu',null,['x','weight','bias','mean','variance'],['y'],null,false,"
            "'cc896f9dad4661ea']",
            5,
            lambda x, weight, bias, *stats: F.batch_norm(x, *stats, weight, bias).relu(),
        ),
    ],
)
def test_node_of_a_decomposed_exported_program_runs(call_text, arg_count, reference):
    """`torch.export.save` stores these strings, and the operator's argument names."""
    tensors = [torch.randn(2, 8, 4, 4), *torch.rand(arg_count - 1, 8)]
    (y,) = torch.ops.primkey._run(tensors=tensors, job=call_text)
    assert_all_close(y, reference(*tensors))
