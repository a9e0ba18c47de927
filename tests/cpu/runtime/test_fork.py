"""A child forked after PyTorch used its OpenMP team computes results instead of hanging."""

import sys
import textwrap

import pytest
from norm_helpers import run_python

pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

PROGRAM = """
import os, signal
import numpy as np
import torch
import torch.nn.functional as F

torch.set_num_threads(2)
x = torch.randn(512, 1024)
expected = F.layer_norm(x, (1024,))
{parent_code}
if (child_pid := os.fork()) == 0:
    from primkey.primitives import backward, layer_norm, ops
    signal.alarm(120)
{child_code}
    assert torch.get_num_threads() == 2
    np.testing.assert_allclose(actual.detach().numpy(), expected.numpy(), rtol=1e-3, atol=1e-3)
    os._exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
"""


def assert_child_succeeds(parent_code, child_code):
    """`child_code` assigns `actual`, which must be close to the parent's `expected`."""
    program = PROGRAM.format(
        parent_code=textwrap.dedent(parent_code),
        child_code=textwrap.indent(textwrap.dedent(child_code), "    "),
    )
    assert run_python(program, PRIMKEY_NUM_THREADS="2") == "0"


@pytest.mark.parametrize(
    "parent_code",
    ["", "from primkey.primitives import layer_norm"],
    ids=["imported in the child", "imported in the parent"],
)
def test_first_call_in_the_child(parent_code):
    assert_child_succeeds(parent_code, "actual = layer_norm(x)")


def test_copies_of_strided_tensors_in_the_child():
    parent_code = """
        from primkey.primitives import layer_norm
        layer_norm(x)
        strided = torch.empty(512, 2048)[:, ::2].copy_(x)
    """
    assert_child_succeeds(parent_code, "actual = layer_norm(strided, out=strided)")


def test_layer_reorders_its_input_in_the_child():
    parent_code = """
        from primkey.primitives.torch import LayerNorm
        layer = LayerNorm(1024)
        layer(x)
        sliced = torch.empty(512, 2048)[:, :1024].copy_(x)
    """
    assert_child_succeeds(parent_code, "actual = layer(sliced)")


def test_sum_of_an_operand_gradient_in_the_child():
    parent_code = """
        from primkey.primitives import layer_norm
        layer_norm(x)
        operand = torch.ones(512, 1)
        expected = (expected * x).sum(1, keepdim=True)
    """
    child_code = """
        result = layer_norm(x, post_ops=[ops.mul(operand)], full_output=True)
        actual = backward(result, x).operands[0]
    """
    assert_child_succeeds(parent_code, child_code)


def test_fork_while_another_thread_is_inside_llvm():
    parent_code = """
        import threading, time
        import llvmlite.binding as llvm
        from primkey.primitives import rms_norm
        rms_norm(x)
        is_inside = threading.Event()

        def prolong_first_call():
            if not is_inside.is_set():
                is_inside.set()
                time.sleep(1)

        llvm.ffi.register_lock_callback(prolong_first_call, lambda: None)
        threading.Thread(target=llvm.get_process_triple).start()
        is_inside.wait()
    """
    assert_child_succeeds(parent_code, "actual = layer_norm(x)")


@pytest.mark.parametrize("has_process_flags", [True, False])
def test_only_a_forked_process_is_detected_as_one(has_process_flags):
    program = f"""
        import os
        from primkey.primitives.arrays import openmp

        if not {has_process_flags}:
            read = openmp._read_proc_file
            stat = b"1 (a) b) R" + b" 0" * 40
            openmp._read_proc_file = lambda pid, name: stat if name == "stat" else read(pid, name)
        if (child_pid := os.fork()) == 0:
            os._exit(openmp._detect_fork())
        print(openmp._detect_fork(), os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
    """
    assert run_python(program) == "False 1"
