"""`backward` detects writes to PyTorch's inference tensors, which have no version counter."""

import pytest

from primkey.primitives import backward, layer_norm

torch = pytest.importorskip("torch")

pytestmark = [
    pytest.mark.parametrize("row_count", [4, 4096]),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
]


def test_a_write_to_an_inference_tensor_raises(device, row_count):
    weight = torch.ones(64, device=device)
    with torch.inference_mode():
        x = torch.randn(row_count, 64, device=device)
        result = layer_norm(x, weight, full_output=True)
        x += 1
        with pytest.raises(ValueError, match="backward needs x, which was changed"):
            backward(result, result.y)


def test_nan_and_writes_outside_an_inference_view_are_no_changes(device, row_count):
    weight = torch.ones(64, device=device)
    with torch.inference_mode():
        base = torch.randn(row_count, 128, device=device)
        base[0] = torch.nan
        result = layer_norm(base[:, :64], weight, full_output=True)
        expected = backward(result, result.y).x
        base[:, 64:] = 0
    actual = backward(result, result.y).x
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
