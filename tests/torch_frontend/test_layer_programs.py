"""A row norm layer's host program follows every change to the layer and to its input."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch_frontend.support import assert_all_close, make_layer_pair, run_training_step

from primkey.primitives.trace.program_table import clear_programs


def set_eps(layer):
    layer.eps = 0.5


def replace_weight(layer):
    layer.weight = nn.Parameter(layer.weight.detach() * 3)


def remove_weight(layer):
    layer.weight = None


def freeze_weight(layer):
    layer.weight.requires_grad_(False)


def replace_weight_with_tensor(layer):
    weight = layer.weight.detach() * 2
    del layer.weight
    layer.weight = weight


def parametrize_weight(layer):
    parametrize.register_parametrization(layer, "weight", nn.Softplus())


def normalize_two_dimensions(layer):
    layer.normalized_shape = (5, 8)
    for name, parameter in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(parameter.detach().repeat(5, 1)))


parametrize_layers = pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])


@parametrize_layers
@pytest.mark.parametrize(
    "modify_layer",
    [
        set_eps,
        replace_weight,
        remove_weight,
        freeze_weight,
        replace_weight_with_tensor,
        parametrize_weight,
        normalize_two_dimensions,
    ],
)
def test_modified_layer_matches_torch(name, modify_layer, device):
    x = torch.randn(3, 5, 8, device=device)
    modified, unmodified = (make_layer_pair(name, 8, device=device) for _ in range(2))
    run_training_step(modified[0], x)
    for layer in modified:
        modify_layer(layer)
    # The unmodified layer shares the table of programs with the modified one.
    for layer, reference in (modified, unmodified, modified):
        assert_all_close(run_training_step(layer, x), run_training_step(reference, x))
        with torch.no_grad():
            assert_all_close(layer(x), reference(x))


@parametrize_layers
def test_alternating_memory_formats_match_torch(name, device):
    layer, reference = make_layer_pair(name, 8, device=device)
    contiguous, transposed = torch.randn(2, 8, 8, device=device)
    for x in (contiguous, transposed.T) * 2:
        y = layer(x)
        assert_all_close(y, reference(x))
        assert y.is_contiguous()


@parametrize_layers
def test_wrong_row_length_raises_after_a_valid_call(name, device):
    layer, _ = make_layer_pair(name, 8, elementwise_affine=False, device=device)
    layer(torch.randn(4, 8, device=device))
    with pytest.raises((RuntimeError, ValueError), match="normalized_shape"):
        layer(torch.randn(4, 16, device=device))


@parametrize_layers
def test_toggling_autocast_matches_torch(name, device):
    layer, reference = make_layer_pair(name, 8, device=device, dtype=torch.bfloat16)
    x = torch.randn(4, 8, device=device, dtype=torch.bfloat16)
    for is_enabled in (False, True) * 2:
        with torch.autocast(device, torch.bfloat16, enabled=is_enabled):
            assert layer(x).dtype == reference(x).dtype


@parametrize_layers
def test_a_tensor_in_the_instance_dictionary_shadows_the_parameter(name, device):
    layer, reference = make_layer_pair(name, 8, device=device)
    x = torch.randn(4, 8, device=device)
    layer(x)
    for module in (layer, reference):
        vars(module)["weight"] = module.weight.detach() * 2
    assert_all_close(layer(x), reference(x))


def test_pytorchs_batch_norm_never_sees_a_misaligned_input(device, monkeypatch):
    layer, reference = make_layer_pair("BatchNorm2d", 8, device=device)
    x = torch.randn(1 + 8 * 12, device=device)[1:].view(1, 8, 4, 3)
    expected, addresses, batch_norm = reference(x.clone()), [], torch.batch_norm

    def record_address(x, *arguments):
        addresses.append(x.data_ptr())
        return batch_norm(x, *arguments)

    monkeypatch.setattr(torch, "batch_norm", record_address)
    clear_programs()
    assert_all_close(layer(x), expected)
    assert {address % 16 for address in addresses} == {0}
