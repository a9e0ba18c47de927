"""A patched torch.nn layer has PyTorch's values, dtypes, strides, errors and saved tensors."""

import pytest

pytest.importorskip("torch")

import torch
from norm_helpers import run_python
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch_frontend.blocks import Network, SkipBlock
from torch_frontend.outcomes import assert_same_outcome, call_or_catch, make_patched_pair
from torch_frontend.support import (
    assert_all_close,
    observe_launches,
    record_launches,
    run_training_step,
)

import primkey.primitives.torch as pt
from primkey.primitives.trace.program_table import SIGNATURE_POOL

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IMAGE_SHAPE = (3, 8, 5, 4)
LAYER_FACTORIES = {
    "layer": lambda: nn.LayerNorm(4),
    "rms": lambda: nn.RMSNorm(4),
    "group": lambda: nn.GroupNorm(2, 8),
    "batch": lambda: nn.BatchNorm2d(8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True),
}


def store_in_order(x, order):
    return (
        x.permute(order)
        .clone(memory_format=torch.contiguous_format)
        .permute([*map(order.index, range(x.dim()))])
    )


def iterate_layouts(x):
    for order in [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3), (3, 2, 1, 0)]:
        yield (stored := store_in_order(x, order))
        yield store_in_order(torch.cat([x, x], 1), order)[:, : x.shape[1]]
    yield stored[:1].expand(x.shape)


@pytest.mark.parametrize("name", LAYER_FACTORIES)
def test_every_layout_gives_pytorchs_strides(name, device):
    patched, reference = make_patched_pair(LAYER_FACTORIES[name](), device)
    shapes = [IMAGE_SHAPE, (1, 8, 5, 4), (3, 8, 1, 4)]
    inputs = [x for shape in shapes for x in iterate_layouts(torch.randn(shape, device=device))]
    with torch.no_grad(), record_launches() as launches:
        for x in inputs * 2:
            assert_same_outcome(patched, reference, x)
    assert len(launches) == 2 * len(inputs)


@pytest.mark.parametrize("name", LAYER_FACTORIES)
def test_a_compiled_layer_gives_the_strides_of_pytorchs_compiled_layer(name, device, compiled):
    patched, reference = make_patched_pair(LAYER_FACTORIES[name](), device)
    x = torch.randn(IMAGE_SHAPE, device=device).contiguous(memory_format=torch.channels_last)
    with torch.no_grad(), record_launches() as launches:
        assert_same_outcome(compiled(patched), compiled(reference), x)
    assert len(launches) == 1


def test_a_drop_in_layer_keeps_a_channels_last_layout(device):
    x = torch.randn(IMAGE_SHAPE, device=device).contiguous(memory_format=torch.channels_last)
    for layer in (pt.InstanceNorm2d(8, affine=True), pt.GroupNorm(2, 8)):
        assert layer.to(device)(x).stride() == x.stride()


def set_attribute(layer, name, value):
    setattr(layer, name, value)
    return layer


@pytest.mark.parametrize("name", LAYER_FACTORIES)
@pytest.mark.parametrize(
    "make_input",
    [
        lambda layer, x: x[:, :6, :, :3],
        lambda layer, x: x[0, 0, 0, 0],
        lambda layer, x: x[0, :, 0],
        lambda layer, x: x[:1, :, :1, :1],
        lambda layer, x: x[:0],
        lambda layer, x: x.long(),
        lambda layer, x: x.double(),
        lambda layer, x: x.tolist(),
        lambda layer, x: layer.bfloat16() and x,
        lambda layer, x: set_attribute(layer, "eps", -1e-3) and x,
        lambda layer, x: set_attribute(layer, "eps", 0) and x,
        lambda layer, x: set_attribute(layer, "eps", None) and x,
        lambda layer, x: set_attribute(layer, "eps", "1e-5") and x,
        lambda layer, x: set_attribute(layer, "weight", nn.Parameter(x.new_ones(7))) and x,
    ],
    ids=[
        *["width", "scalar", "rank", "one_value", "empty", "integer", "float64", "list"],
        *["weight_dtype", "negative_eps", "zero_eps", "no_eps", "text_eps", "weight_shape"],
    ],
)
def test_an_unusual_call_has_pytorchs_outcome_after_a_usual_one(name, make_input, device):
    patched, reference = make_patched_pair(LAYER_FACTORIES[name](), device)
    x = torch.randn(IMAGE_SHAPE, device=device)
    with torch.no_grad():
        assert_same_outcome(patched, reference, x)
        make_input(patched, x)
        assert_same_outcome(patched, reference, make_input(reference, x))


@pytest.mark.parametrize("name", LAYER_FACTORIES)
def test_new_sizes_and_a_new_momentum_trace_no_program(name, device):
    patched, reference = make_patched_pair(LAYER_FACTORIES[name](), device)
    program_counts = set()
    for batch_size, height in ((3, 5), (2, 7), (6, 3)):
        patched.momentum = reference.momentum = 1 / batch_size
        assert_same_outcome(patched, reference, torch.randn(batch_size, 8, height, 4).to(device))
        program_counts.add(len(SIGNATURE_POOL.list_programs()))
    assert len(program_counts) == 1


@pytest.mark.parametrize(
    "dtype_names",
    [["float32"], pytest.param(["bfloat16", "float64"], marks=pytest.mark.exhaustive)],
)
def test_pytorchs_own_module_inputs_agree(dtype_names, device):
    pytest.importorskip("expecttest")
    program = "from torch_frontend.module_inputs import check_classes"
    output = run_python(f"{program}; check_classes({device!r}, {dtype_names!r})")
    assert len(output.splitlines()) == 9 * len(dtype_names)


def change_input_in_place(layer, x):
    hidden = x * 1
    hidden += layer(hidden)
    return hidden


def change_base_of_slice(layer, x):
    base = torch.cat([x, x], 1)
    y = layer(base[:, : x.shape[1]])
    base.zero_()
    return y


@pytest.mark.parametrize("name", LAYER_FACTORIES)
@pytest.mark.parametrize("call", [change_input_in_place, change_base_of_slice])
def test_an_input_may_change_in_place_where_pytorch_allows_it(name, call, device):
    x = torch.randn(IMAGE_SHAPE, device=device, dtype=torch.bfloat16)

    def run_step(layer):
        with torch.autocast(device, torch.bfloat16):
            return run_training_step(layer, x, call=lambda x: call(layer, x).float())

    actual, expected = (
        call_or_catch(run_step, layer)
        for layer in make_patched_pair(LAYER_FACTORIES[name](), device)
    )
    assert type(actual) is type(expected)
    if not isinstance(expected, Exception):
        assert_all_close(actual, expected, rtol=2**-6, atol=2**-5)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.Identity])
def test_a_fused_skip_may_change_in_place(activation, device):
    def call_and_change_skip(block, x):
        y = block(x, skip := x.cos())
        skip.zero_()
        return y

    x = torch.randn(IMAGE_SHAPE, device=device)
    with record_launches() as launches:
        actual, expected = (
            run_training_step(block, x, call=lambda x, b=block: call_and_change_skip(b, x))
            for block in make_patched_pair(SkipBlock(activation()), device)
        )
    assert_all_close(actual, expected)
    assert "add" in launches[0]


def count_saved_bytes(model, x):
    """Return the size of the storages, other than small statistics, that a forward pass saves."""
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda packed: packed):
        model(x)
    return sum(size for each in storages.values() if (size := each.nbytes()) > 64)


def test_a_patched_network_saves_no_more_activations(device):
    x = torch.randn(IMAGE_SHAPE, device=device)
    model = nn.Sequential(Network(), nn.Conv2d(8, 8, 1))
    actual, expected = (count_saved_bytes(each, x) for each in make_patched_pair(model, device))
    assert 0 < actual <= expected


def test_the_result_of_a_fused_skip_is_freed_before_dx_is_allocated(device):
    block, _ = make_patched_pair(SkipBlock(nn.ReLU()), device)
    x = torch.randn(IMAGE_SHAPE, device=device)
    y = block(x, x.cos())
    storage, loss, is_freed = StorageWeakRef(y.untyped_storage()), y.sum(), []
    del y
    with observe_launches(lambda _: is_freed.append(storage.expired())):
        loss.backward(retain_graph=True)
        loss.backward()
    assert is_freed == [False, True]


def test_a_skip_that_is_added_last_is_not_saved(device):
    x = torch.randn(IMAGE_SHAPE, device=device)
    with record_launches() as launches:
        actual, expected = (
            count_saved_bytes(lambda x, block=block: block(x, x.cos()), x)
            for block in make_patched_pair(SkipBlock(nn.Identity()), device)
        )
    assert actual == expected and launches == [["add"]]


def test_a_skip_that_is_added_last_has_second_derivatives(device):
    inputs = [torch.randn(IMAGE_SHAPE, device=device, requires_grad=True) for _ in range(2)]

    def compute_penalty_gradients(block):
        grads = torch.autograd.grad(block(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    blocks = make_patched_pair(SkipBlock(nn.Identity()), device)
    with record_launches() as launches:
        assert_all_close(*map(compute_penalty_gradients, blocks))
    assert launches[0] == ["add"]
