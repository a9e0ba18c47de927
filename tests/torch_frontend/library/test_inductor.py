"""The code that Inductor generates around the kernels."""

import ast
import copy
import re
import types

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch_frontend.blocks import Network
from torch_frontend.support import (
    assert_all_close,
    make_patched_copy,
    randomize_module,
    record_launches,
    run_training_step,
)

from primkey.primitives import layer_norm, ops
from primkey.primitives.torch.library import kernel_calls
from primkey.primitives.trace.program_table import SIGNATURE_POOL, clear_programs


def parse_launches(code):
    call_texts = re.findall(r'^ +primkey_calls.entry.call\("(.*?)"', code, re.MULTILINE)
    return [kernel_calls.parse_call(text) for text in call_texts]


def test_a_training_step_launches_directly_and_updates_statistics_in_place(device, compiled):
    model = randomize_module(Network().to(device))
    model[3].project = None  # Inductor would keep its layer and the one that adds it
    patched, _ = make_patched_copy(model)
    call, x = compiled(patched, backend="inductor"), torch.randn(3, 8, 5, 4, device=device)
    actual, (forward, backward) = run_and_get_code(run_training_step, patched, x, call=call)
    assert_all_close(actual, run_training_step(model, x))
    assert_all_close(run_training_step(patched, x, call=call), run_training_step(model, x))
    assert len(parse_launches(forward)) == len(parse_launches(backward)) == 3
    assert not re.search(r"= torch\.ops\.primkey", forward + backward)
    updates = re.findall(r'primkey_calls.entry.call."(.*running_mean.*)", (.*)\)', forward)
    assert updates
    for call_text, buffer_names in updates:
        buffers = dict(
            zip(
                kernel_calls.parse_call(call_text).arg_names,
                [ast.unparse(node) for node in ast.parse(buffer_names, mode="eval").body.elts],
                strict=True,
            )
        )
        assert all(
            buffers[name].startswith("primals") for name in ("running_mean", "running_variance")
        )


class PreNormModel(nn.Module):
    """Two pre-norm transformer blocks, and one shared batch norm."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.batch = nn.RMSNorm(8), nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        for _ in range(2):
            x = x + self.linear(self.norm(x))
        return self.batch(self.batch(self.norm(x)).tanh())


def test_an_addition_before_a_norm_becomes_its_residual_at_any_size(device, compiled):
    model = randomize_module(PreNormModel().to(device))
    patched, _ = make_patched_copy(model)
    call = compiled(patched, backend="inductor", dynamic=True)
    x = torch.randn(5, 8, device=device)
    actual, (forward, _) = run_and_get_code(run_training_step, patched, x, call=call)
    assert_all_close(actual, run_training_step(model, x))
    row_norms = [each for each in parse_launches(forward) if each.spec.kind == "rms"]
    # On a GPU, Inductor keeps the norms around which it must add up gradients.
    expected = [] if device == "cuda" else [False, True, True]
    assert ["residual" in kernel_call.inputs for kernel_call in row_norms] == expected
    x = torch.randn(7, 8, device=device)
    assert_all_close(run_training_step(patched, x, call=call), run_training_step(model, x))


def test_launches_serve_dynamic_sizes_without_another_trace(device, compiled):
    model = randomize_module(PreNormModel().to(device))
    patched, _ = make_patched_copy(model)
    call = compiled(patched, backend="inductor", dynamic=True)
    clear_programs()
    program_counts = set()
    for row_count in (5, 7, 16, 33, 250):
        x = torch.randn(row_count, 8, device=device)
        expected = run_training_step(model, x)
        assert_all_close(run_training_step(patched, x, call=call), expected)
        program_counts.add(len(SIGNATURE_POOL.list_programs()))
    assert len(program_counts) == 1
    assert program_counts != {0}


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(5, 1))

    def forward(self, x):
        result = layer_norm(x, residual=x, post_ops=[ops.mul(self.scale)], full_output=True)
        return result.y + result.sum


@pytest.mark.parametrize("is_lowered", [True, False])
def test_broadcast_operands_are_correct_with_or_without_the_lowering(
    is_lowered, device, compiled, monkeypatch
):
    eager = Modulated().to(device)
    patched, x = copy.deepcopy(eager), torch.randn(5, 3, 8, device=device).transpose(0, 1)
    if not is_lowered:
        monkeypatch.delattr("primkey.primitives.torch.library.inductor._KernelLaunch.__init__")
    with torch._inductor.config.patch(force_disable_caches=True):
        actual, (forward, _) = run_and_get_code(
            run_training_step, patched, x, call=compiled(patched, backend="inductor")
        )
    assert_all_close(actual, run_training_step(eager, x))
    assert len(parse_launches(forward)) == is_lowered


@pytest.mark.exhaustive
def test_the_cpp_wrapper_runs_the_kernels_too(device, compiled):
    model, x = randomize_module(PreNormModel().to(device)).eval(), torch.randn(5, 8, device=device)
    call = compiled(make_patched_copy(model)[0], backend="inductor", options={"cpp_wrapper": True})
    with torch.no_grad(), record_launches() as launches:
        assert_all_close(call(x), model(x))
    assert len(launches) == 3  # Inductor computes batch norm with given statistics


@pytest.mark.parametrize("missing_name", ["add_import_once", "writeline"])
def test_kernels_run_without_a_method_of_inductors_wrapper(missing_name, compiled, monkeypatch):
    """Inductor needs both methods itself, so they are hidden only from primkey."""
    from primkey.primitives.torch.library import inductor

    generate_launch = inductor._KernelLaunch.codegen

    def generate_without_imports(launch, wrapper):
        generate_launch(launch, types.SimpleNamespace(writeline=wrapper.writeline))

    if missing_name == "writeline":
        monkeypatch.setattr(inductor, "find_private", lambda path: None)
    else:
        monkeypatch.setattr(inductor._KernelLaunch, "codegen", generate_without_imports)
    model, x = randomize_module(nn.RMSNorm(8)), torch.randn(5, 8)
    call = compiled(make_patched_copy(model)[0], backend="inductor")
    no_caches = torch._inductor.config.patch(force_disable_caches=True)
    with no_caches, torch.no_grad(), record_launches() as launches:
        actual, (code,) = run_and_get_code(call, x)
        assert_all_close(actual, model(x))
    assert len(launches) == 1
    assert ("primkey._fill" in code) == (missing_name == "writeline")
