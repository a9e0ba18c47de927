"""No kernel computes the gradient of a weight, bias or operand that requires none."""

import pytest

pytest.importorskip("torch")

import torch
from norm_helpers import run_python
from torch.nn import functional
from torch_frontend.support import assert_all_close, observe_launches

from primkey.primitives import batch_norm, group_norm, layer_norm, ops
from primkey.primitives.cli import run_command

# Each norm as (primkey's, PyTorch's). The tests pass an eps that no other file uses.
NORMS = {
    "layer": (
        layer_norm,
        lambda x, weight, bias, eps: functional.layer_norm(x, weight.shape, weight, bias, eps),
    ),
    "group": (
        lambda x, weight, bias, **options: group_norm(x, 2, weight, bias, **options),
        lambda x, weight, bias, eps: functional.group_norm(x, 2, weight, bias, eps),
    ),
    "batch": (
        batch_norm,
        lambda x, weight, bias, eps: functional.batch_norm(
            x, None, None, weight, bias, True, eps=eps
        ),
    ),
}
ARG_NAMES = ("x", "weight", "bias", "operand0", "operand1")
CASES = [
    ("layer", ("x",)),
    ("layer", ("x", "bias", "operand1")),
    ("group", ("x", "weight", "operand0")),
    ("batch", ("x",)),
    ("batch", ("x", "operand1")),
]


@pytest.fixture
def computed_gradients():
    """The arguments whose gradients each backward launch of the test writes."""
    recorded = []

    def record_gradients(layout):
        if layout.kernel.backward:
            recorded.append(
                tuple(arg_name for arg_name in ARG_NAMES if f"d{arg_name}" in layout.arg_layouts)
            )

    with observe_launches(record_gradients):
        yield recorded


def compute_gradients(function, tensors, trainable):
    leaves = [
        tensor.detach().requires_grad_(arg_name in trainable)
        for arg_name, tensor in tensors.items()
    ]
    y = function(*leaves)
    y.backward(torch.arange(y.numel(), device=y.device).sin().view(y.shape))
    return [leaf.grad for leaf in leaves]


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize(("kind", "trainable"), CASES)
def test_only_required_gradients_are_computed(
    device, compiled, computed_gradients, mode, kind, trainable
):
    run_primkey, run_torch = NORMS[kind]
    shapes = [(3, 8, 8), (8,), (8,), (8, 1), (3, 8, 8)]
    tensors = {
        arg_name: torch.randn(shape, device=device)
        for arg_name, shape in zip(ARG_NAMES, shapes, strict=True)
    }

    def run_fused(x, weight, bias, scale, skip):
        return run_primkey(x, weight, bias, eps=3e-4, post_ops=[ops.mul(scale), ops.add(skip)])

    def run_unfused(x, weight, bias, scale, skip):
        return run_torch(x, weight, bias, 3e-4) * scale + skip

    actual = compute_gradients(
        compiled(run_fused) if mode == "compiled" else run_fused, tensors, trainable
    )
    assert_all_close(actual, compute_gradients(run_unfused, tensors, trainable))
    # In eager mode the gradient of the skip is dy itself.
    expected = tuple(name for name in trainable if (name, mode) != ("operand1", "eager"))
    assert computed_gradients == [expected]


def test_unfreezing_a_weight_restores_its_gradient(device, computed_gradients):
    tensors = {"x": torch.randn(4, 24, device=device), "weight": torch.randn(24, device=device)}
    for trainable in (("x",), ("x", "weight"), ("x",)):
        assert_all_close(
            compute_gradients(
                lambda x, weight: layer_norm(x, weight, eps=3e-4), tensors, trainable
            ),
            compute_gradients(
                lambda x, weight: NORMS["layer"][1](x, weight, None, 3e-4), tensors, trainable
            ),
        )
    assert computed_gradients == [("x",), ("x", "weight"), ("x",)]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("trainable", [("x",), ("x", "operand0")])
def test_a_frozen_batch_norm_in_evaluation_mode(
    device, computed_gradients, memory_format, trainable
):
    x, skip = (
        torch.randn(4, 40, 48, 47, device=device).to(memory_format=memory_format) for _ in "xs"
    )
    weight, bias, mean, variance = torch.rand(4, 40, device=device) + 0.5
    tensors = {"x": x, "operand0": skip}

    def run_fused(x, skip):
        post_ops = [ops.add(skip), ops.silu()]
        return batch_norm(x, weight, bias, stats=(mean, variance), post_ops=post_ops)

    def run_unfused(x, skip):
        return functional.silu(functional.batch_norm(x, mean, variance, weight, bias) + skip)

    assert_all_close(
        *(compute_gradients(function, tensors, trainable) for function in (run_fused, run_unfused))
    )
    assert computed_gradients == [trainable]


def test_run_checks_a_backward_data_problem(device, computed_gradients):
    assert run_command(["run", "--lnorm --dir=BWD_D --flags=CH 6x40", "--device", device]) == 0
    assert set(computed_gradients) == {("x",)}


FROZEN_PROGRAM = """
import sys, torch
from primkey.primitives.torch import LayerNorm, RMSNorm

sys.stderr = sys.stdout
torch.manual_seed(0)
x, frozen, partly_frozen = torch.randn(4, 32), RMSNorm(32).requires_grad_(False), LayerNorm(32)
partly_frozen.weight.requires_grad_(False)
model = torch.nn.Sequential(frozen, partly_frozen)
for call in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
    model.zero_grad()
    call(x.detach().requires_grad_()).sum().backward()
    assert partly_frozen.weight.grad is None and (partly_frozen.bias.grad == 4).all()
"""


def test_warming_a_log_covers_frozen_and_partly_frozen_layers(tmp_path):
    log, cache = tmp_path / "run.log", str(tmp_path / "cache")
    log.write_text(run_python(FROZEN_PROGRAM, PRIMKEY_VERBOSE="1"))
    assert "backward_data" in log.read_text()
    assert run_command(["warm", str(log), "--cache", cache, "--jobs", "1"]) == 0
    run_python(FROZEN_PROGRAM, PRIMKEY_CACHE_DIR=cache, PRIMKEY_NO_COMPILE="1")
