"""Keys, file corruption and subprocess helpers for the cache tests."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from primkey.serial import digest, record

TESTS_DIRECTORY = Path(__file__).parents[1]
PRELUDE = """
import os, sys, time
from cache.support import Key, get_expected_payload
from primkey.primitives.cache import *
"""


@record("tests.cache.Key")
class Key:
    width: int
    target: str = "znver5"
    compiler: str = "1.0"

    @property
    def label(self):
        return f"scale f32[{self.width}]"


def get_expected_payload(key):
    """Return the only correct payload of `key`."""
    return digest(key) * 8


def fill_cache(cache, keys):
    for key in keys:
        cache.get_or_build(key, lambda key=key: get_expected_payload(key))


def fail_if_called():
    raise AssertionError("this key should not have been built")


def flip_bit(path, index=-1):
    data = bytearray(path.read_bytes())
    data[index] ^= 1
    path.write_bytes(data)


def snapshot_directory(directory):
    """Return the contents of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def make_python_path(*first):
    """Return a subprocess's PYTHONPATH, starting with `first`."""
    return os.pathsep.join(
        map(str, filter(None, [*first, TESTS_DIRECTORY, os.environ.get("PYTHONPATH")]))
    )


def make_environment(**variables):
    """Return this process's environment without ``PRIMKEY_*``, updated with `variables`."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PRIMKEY_")}
    return (
        inherited | {"PYTHONPATH": make_python_path()} | {k: str(v) for k, v in variables.items()}
    )


def start_script(script, *arguments, **variables):
    """Start a Python process that has the cache's names and `Key` imported."""
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *map(str, arguments)],
        env=make_environment(**variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_output(process, timeout_s=120):
    """Assert that `process` succeeds within `timeout_s`, and return its stdout and stderr."""
    try:
        out, err = process.communicate(timeout=timeout_s)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip(), err


def run_script(script, *arguments, **variables):
    return wait_for_output(start_script(script, *arguments, **variables))[0]


def edit_unnoticeably(path, old, new):
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
