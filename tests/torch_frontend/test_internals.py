"""A PyTorch release without a private name or native symbol gives a slower call, and no error."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

from primkey.primitives.arrays import torch_internals, torch_queries


def test_each_private_name_has_a_working_fallback(device):
    command = [sys.executable, Path(__file__).with_name("missing_names.py"), device]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    failures = json.loads(process.stdout)
    expected_names = {
        "torch._C:_increment_version",
        "aoti_torch_grad_mode_is_enabled",
        torch_queries._IS_KEY_INCLUDED_SYMBOL,
        *(f"aoti_torch_{name}" for name in torch_queries.TensorAccessors._fields),
    }
    assert device == "cuda" or expected_names <= failures.keys()
    assert not any(failures.values()), "".join(f"{k}: {v}" for k, v in failures.items() if v)


def test_this_release_supports_the_fast_paths():
    assert torch_queries.find_tensor_abi() is not None
    assert len(torch_queries.find_intercepting_keys()) == len(torch_queries._INTERCEPTING_KEYS)
    assert torch_internals.find_native_function(torch_queries._IS_KEY_INCLUDED_SYMBOL)
    assert torch_internals.find_native_function("aoti_torch_grad_mode_is_enabled")
    assert not torch_internals.is_intercepted()


@pytest.mark.gpu
def test_the_autocast_fallback_agrees_with_the_dispatcher(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    expected = torch_internals.find_autocast_float32_norms()
    monkeypatch.setattr(torch_internals, "find_private", lambda path: None)
    probe = torch_internals.find_autocast_float32_norms()
    with torch.autocast("cuda"):
        assert {kind for kind in ("group", "layer", "rms") if kind in probe} == expected
