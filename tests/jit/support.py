"""Runs scripts that compile kernels, in processes of their own."""

import subprocess
import sys
import textwrap

from cache.support import make_environment, make_python_path, wait_for_output

PRELUDE = """
import os, signal, sys, threading, time
from contextlib import suppress
from pathlib import Path

def make_key(item_bytes=4, target="cpu"):
    "Return the key of a transpose kernel, which is the quickest to compile."
    from primkey.primitives.dispatch import dispatcher
    from primkey.primitives.keys import Transposer
    from primkey.primitives.text import read_problems
    from primkey.serial import replace

    key = dispatcher.list_kernel_keys(read_problems("--lnorm 4x64")[0].desc, target)[0]
    return replace(key, kernel=Transposer(item_bytes))

def compile_key(item_bytes=4, target="cpu"):
    from primkey.primitives.dispatch import dispatcher

    return dispatcher.compile_kernel(make_key(item_bytes, target))

def list_children():
    pids = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            if int(fields[1]) == os.getpid():
                pids.append(int(pid))
    return pids

def wait_until(condition, timeout_s=100):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)

def run_in_fork(function):
    "Return the exit code of a forked child that calls `function`."
    if not (pid := os.fork()):
        signal.alarm(60)
        os._exit(0 if function() else 1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


def start_script(script, package=None, options=(), cwd=None, **variables):
    """Start `script` in a new process group, with `package` as primkey.primitives if given."""
    if package:
        variables["PYTHONPATH"] = make_python_path(package.parents[1])
        script = f"PACKAGE = Path({str(package)!r})\n{textwrap.dedent(script)}"
    return subprocess.Popen(
        [sys.executable, *options, "-c", PRELUDE + textwrap.dedent(script)],
        env=make_environment(**variables),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def run_script(script, package=None, **options):
    """Return the output of `script`, which must succeed and write nothing to stderr."""
    output, errors = wait_for_output(start_script(script, package, **options), timeout_s=250)
    assert errors == ""
    return output


def append_text(path, text):
    with open(path, "a") as file:
        file.write(textwrap.dedent(text))


def stub_compiler(package, body, imports=""):
    """Replace the CPU compiler with a function of `key`, so that no test waits for numba."""
    function = "def compile_kernel(key):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    header = "import os, sys, time\nfrom ..keys import KernelKey\n"
    (package / "cpu" / "compiler.py").write_text(f"{header}{imports}\n{function}\n")
