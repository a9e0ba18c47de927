"""No tensor reaches a kernel unless its storage covers its extent."""

import pytest

pytest.importorskip("torch")

import torch

import primkey.primitives.torch as pt
from primkey.primitives import backward, batch_norm, layer_norm, ops, prepare
from primkey.primitives.arrays import torch_queries

SHAPE = (4, 64)
# name: (storage offset in elements, new storage size in bytes from the old one)
TRUNCATIONS = {
    "freed": (0, lambda size: 0),
    "freed_view": (16, lambda size: 0),
    "shrunk": (0, lambda size: size - 1),
    "shrunk_view": (16, lambda size: size - 1),
}


def make_truncated_copy(tensor, truncation="freed"):
    """Return a tensor with the shape and strides of `tensor`, whose storage is too small."""
    offset, get_size = TRUNCATIONS[truncation]
    base = tensor.new_zeros(offset + tensor.numel())
    view = base.as_strided(tensor.shape, tensor.stride(), offset)
    base.untyped_storage().resize_(get_size(base.untyped_storage().nbytes()))
    return view


def expect_storage_error(name):
    return pytest.raises(RuntimeError, match=f"{name} needs a storage of")


def create_arguments(device):
    full = ("x", "residual", "operand0", "out", "sum_out")
    args = {name: torch.randn(SHAPE, device=device) for name in full}
    return args | {name: torch.randn(64, device=device) for name in ("weight", "bias")}


def call_function(x, weight, bias, operand0, **kwargs):
    return layer_norm(x, weight, bias, post_ops=[ops.add(operand0)], **kwargs)


@pytest.mark.parametrize("truncation", TRUNCATIONS)
@pytest.mark.parametrize("is_prepared", [False, True])
def test_each_argument_is_checked_before_any_write(device, truncation, is_prepared):
    valid = create_arguments(device)
    inputs = ("x", "weight", "bias", "residual", "operand0")
    prepared = prepare(
        layer_norm,
        *(valid[name] for name in inputs[:3]),
        residual=valid["residual"],
        post_ops=[ops.add(valid["operand0"])],
    )

    def call_norm(**args):
        if not is_prepared:
            return call_function(**args)
        positional = [args.pop(name) for name in inputs]
        return prepared(*positional, **args)

    for _ in range(3):  # before and after the valid call has a program
        expected = valid["out"].clone(), valid["sum_out"].clone()
        for name, tensor in valid.items():
            with expect_storage_error(name):
                call_norm(**valid | {name: make_truncated_copy(tensor, truncation)})
        assert all(map(torch.equal, (valid["out"], valid["sum_out"]), expected))
        call_norm(**valid)


def test_a_view_that_ends_with_its_storage_is_accepted(device):
    x = torch.randn(5, 80, device=device)[1:, 16:]
    for _ in range(3):
        torch.testing.assert_close(layer_norm(x), torch.nn.functional.layer_norm(x, (64,)))


def test_restored_storage_is_used_at_its_new_address(device):
    layer, x = pt.LayerNorm(64, device=device), torch.randn(SHAPE, device=device)
    expected = 2 * layer(x)
    layer.weight.untyped_storage().resize_(0)
    with expect_storage_error("weight"):
        layer(x)
    layer.weight.untyped_storage().resize_(256)
    layer.weight.data.fill_(2)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("name", ["running_mean", "running_var", "num_batches_tracked"])
def test_a_layer_with_a_freed_buffer_changes_no_other(device, name):
    layer, x = pt.BatchNorm1d(64, device=device), torch.randn(SHAPE, device=device)
    layer(x)
    expected = {key: buffer.clone() for key, buffer in layer.named_buffers() if key != name}
    getattr(layer, name).untyped_storage().resize_(0)
    with expect_storage_error("(mean|variance|batches)"):
        layer(x)
    assert all(torch.equal(getattr(layer, key), buffer) for key, buffer in expected.items())


@pytest.mark.parametrize("row_count", [4, 128])  # copied by PyTorch, and by the transpose kernel
def test_an_input_is_checked_before_it_is_copied(device, row_count):
    x = torch.randn(64, row_count, device=device).t()
    for call in (pt.LayerNorm(64, device=device), layer_norm):
        call(x)
        with expect_storage_error("x"):
            call(make_truncated_copy(x, "freed_view"))


def test_a_negated_view_is_checked(device):
    x = torch.randn(SHAPE, device=device)._neg_view()
    x.untyped_storage().resize_(0)
    with expect_storage_error("x"):
        layer_norm(x)


def test_given_statistics_are_checked(device):
    x, ones = torch.randn(SHAPE, device=device), torch.ones(64, device=device)
    with expect_storage_error("variance"):
        batch_norm(x, stats=(ones, make_truncated_copy(ones)))


@pytest.mark.parametrize("name", ["x", "weight", "mean", "dy", "out"])
def test_backward_checks_saved_tensors_and_gradients(device, name):
    tensors = {key: torch.randn(SHAPE, device=device) for key in ("x", "dy", "out")}
    tensors["weight"], bias = torch.randn(64, device=device), torch.randn(64, device=device)
    result = layer_norm(tensors["x"], tensors["weight"], bias, full_output=True)
    backward(result, tensors["dy"], out=tensors["out"])
    (tensors | {"mean": result.mean})[name].untyped_storage().resize_(0)
    with expect_storage_error(name):
        backward(result, tensors["dy"], out=tensors["out"])


@pytest.mark.parametrize(("name", "shape"), [("weight", (0,)), ("weight", (1,)), ("x", (1, 64))])
def test_backward_rejects_a_saved_tensor_whose_data_was_replaced(device, name, shape):
    layer, x = pt.LayerNorm(64, device=device), torch.randn(SHAPE, device=device)
    y = layer(x)
    {"weight": layer.weight, "x": x}[name].data = x.new_ones(shape)
    with pytest.raises(RuntimeError, match=f"{name} has shape"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_a_layer_checks_both_passes(device, compiled, backend):
    layer = pt.LayerNorm(64, device=device)
    call = compiled(layer, backend=backend) if backend else layer
    x, dy = (torch.randn(SHAPE, device=device) for _ in range(2))
    for _ in range(2):
        call(x).backward(dy)
    with expect_storage_error("x"):
        call(make_truncated_copy(x, "shrunk"))
    with expect_storage_error("dy"):
        call(x).backward(make_truncated_copy(dy))
    y = call(x)
    layer.weight.untyped_storage().resize_(0)
    with expect_storage_error("weight"):
        y.backward(dy)
    with expect_storage_error("weight"):
        call(x)


@pytest.mark.parametrize("truncation", TRUNCATIONS)
def test_the_check_works_without_the_c_interface(monkeypatch, truncation):
    """Without PyTorch's C interface, a program reads the storage size in Python."""
    x = torch.randn(SHAPE)
    monkeypatch.setattr(torch_queries, "find_tensor_abi", lambda: None)
    prepared = prepare(layer_norm, x)
    assert torch.equal(prepared(x), layer_norm(x))
    with expect_storage_error("x"):
        prepared(make_truncated_copy(x, truncation))
