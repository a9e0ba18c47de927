"""On Windows, simulated here, every entry point raises an error that names the platform."""

import pytest
from norm_helpers import run_python

# Third-party packages are imported first: they would look for the real Windows API.
SIMULATE_WINDOWS = """
import ctypes, os, sys, sysconfig
import llvmlite.binding, numpy as np, platformdirs, rich.console, typer
{imports}
sysconfig.get_config_vars()
sys.platform = "win32"
for name in (
    "O_NOFOLLOW", "O_NONBLOCK", "fork", "getegid", "geteuid", "getuid", "pread",
    "register_at_fork", "sched_getaffinity", "sysconf",
):
    if hasattr(os, name):
        delattr(os, name)
sys.modules.update(dict.fromkeys(("fcntl", "grp", "pwd", "resource")))
"""


def run_on_windows(code, imports=""):
    return run_python(SIMULATE_WINDOWS.format(imports=imports) + code)


def capture_error(statement, imports=""):
    handler = "except NotImplementedError as error:\n    print(error)"
    return run_on_windows(
        f"import primkey.primitives as pk\ntry:\n    {statement}\n{handler}", imports
    )


@pytest.mark.parametrize(
    "statement",
    [
        "pk.layer_norm(np.ones((4, 64), np.float32))",
        "pk.layer_norm(np.ones((0, 64), np.float32))",
        "pk.KernelCache().get_or_build(1, bytes)",
    ],
)
def test_functions_and_cache_name_windows(statement):
    assert "Windows" in capture_error(statement)


def test_layer_names_windows():
    pytest.importorskip("torch")
    statement = "from primkey.primitives.torch import LayerNorm; LayerNorm(64)(torch.ones(4, 64))"
    assert "Windows" in capture_error(statement, "import torch, torch._dynamo")


@pytest.mark.parametrize("arguments", [["run"], ["cache", "list"], ["warm", "--lnorm 4x64"]])
def test_commands_name_windows(arguments):
    code = "from primkey.primitives.cli import run_command\nsys.stderr = sys.stdout\n"
    output = run_on_windows(code + f"print(run_command({arguments}))")
    assert "Windows" in output
    assert output.splitlines()[-1] == "2"


def test_serialization_works_on_windows():
    code = "from primkey import serial\nprint(serial.describe(serial.serialize((1, 'a'))))"
    assert run_on_windows(code) == "(1, 'a')"
