"""A repeated call reuses the program of its signature, whatever calls came between."""

import numpy as np
import pytest

from primkey.primitives import prepare, rms_norm
from primkey.primitives.trace.tracer import Tracer

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("convert", [lambda tensor: tensor, torch.Tensor.numpy])
def test_many_views_of_one_shape_each_keep_their_strides(convert):
    views = [convert(torch.randn(3, 40 + n)[:, :40]) for n in range(16)]
    expected = [rms_norm(np.ascontiguousarray(view)) for view in views]
    for view, expected_y in list(zip(views, expected, strict=True)) * 3:
        np.testing.assert_array_equal(rms_norm(view), expected_y)


def test_the_native_signature_check_rejects_other_arguments():
    x = np.random.default_rng(0).standard_normal((4, 40), np.float32)
    norm = prepare(rms_norm, x)
    for _ in range(3):
        norm(x)
    for other in (x.view(np.int32), x.reshape(4, 40, 1), x.astype(">f4"), x.tolist(), 1.0, None):
        with pytest.raises((TypeError, ValueError)):
            norm(other)


def test_alternating_array_libraries_does_not_trace_again(monkeypatch):
    tensor = torch.randn(3, 40)
    arrays = [tensor.numpy(), tensor]
    norm = prepare(rms_norm, tensor)
    for array in arrays * 2:
        norm(array), rms_norm(array)
    monkeypatch.delattr(Tracer, "build_program")
    for array in arrays:
        assert type(norm(array)) is type(rms_norm(array)) is type(array)
