"""--strict-skips fails a run on any skip whose reason is not in the allowlist."""

import os
import shutil
import subprocess
import sys

import pytest
from norm_helpers import TESTS_DIRECTORY

# One test module for each way to skip.
SKIPPING_MODULES = {
    "module": "pytest.importorskip('absent_module', reason={reason!r})",
    "marker": "@pytest.mark.skipif(True, reason={reason!r})\ndef test_marker(): pass",
    "body": "def test_body(): pytest.skip({reason!r})",
    "fixture": "@pytest.fixture\ndef device(): pytest.skip({reason!r})\ndef test_it(device): pass",
}
XFAIL_MODULE = "@pytest.mark.xfail(reason='known')\ndef test_xfail(): assert False"


def run_pytest(directory, reason, *options):
    """Run the modules above with the suite's conftest.py. Return the exit code and the summary."""
    for name in ("conftest.py", "skip_allowlist.py"):
        shutil.copy(TESTS_DIRECTORY / name, directory)
    for name, source in (SKIPPING_MODULES | {"xfail": XFAIL_MODULE}).items():
        (directory / f"test_{name}.py").write_text("import pytest\n" + source.format(reason=reason))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "xdist.plugin", *options]
    process = subprocess.run(
        [*command, "--continue-on-collection-errors"],
        cwd=directory,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    summary, _, _duration = process.stdout.splitlines()[-1].partition(" in ")
    return process.returncode, summary


@pytest.mark.parametrize("worker_count", [0, 1])
def test_unlisted_skip_fails_the_run(tmp_path, worker_count):
    outcome = run_pytest(tmp_path, "needs timm", "--strict-skips", f"-n{worker_count}")
    assert outcome == (1, "1 failed, 1 xfailed, 3 errors")


def test_listed_skip_is_accepted(tmp_path):
    assert run_pytest(tmp_path, "no CUDA device", "--strict-skips") == (0, "4 skipped, 1 xfailed")


def test_any_skip_is_accepted_by_default(tmp_path):
    assert run_pytest(tmp_path, "needs timm") == (0, "4 skipped, 1 xfailed")
