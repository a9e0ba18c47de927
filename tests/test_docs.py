"""The examples in the manual run, and its links resolve."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from primkey.primitives.text import read_problems

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Code that the examples of a page assume has already run.
SETUP = {
    "pytorch.md": "import torch.distributed as dist\nimport torch\n"
    "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
    "model = torch.nn.Sequential(torch.nn.BatchNorm2d(4), torch.nn.ReLU())\n"
}
SHELL = f"""
set -ex
python() {{ {shlex.quote(sys.executable)} "$@"; }}
primkey() {{ python -c 'from primkey.primitives.cli import main; main()' "$@"; }}
"""
HAS_TIMM = all(map(importlib.util.find_spec, ("timm", "torchvision")))
SERVER = "import numpy, primkey.primitives as p; p.rms_norm(numpy.ones((2, 16), 'f'))"


def read_code_blocks(page, language):
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    blocks = [block for block in blocks if "import cupy" not in block]  # a GPU test runs that
    return "\n".join(block for block in blocks if HAS_TIMM or "import timm" not in block)


def list_commands(page):
    """Return the shell commands of `page`, except to install, test, benchmark or use a GPU."""
    prompted = re.findall(r"^\$ (.*)", read_code_blocks(page, "text"), re.MULTILINE)
    return [
        line
        for line in (*read_code_blocks(page, "sh").splitlines(), *prompted)
        if re.match(r"(\w+=\S+ )*(primkey|python \w+\.py)", line)
        and not re.search(r"\bcuda\b|primkey tune", line)
    ]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if read_code_blocks(page, "python") or list_commands(page)],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    """A page's Python is one program, app.py. Its commands run next, in the same directory."""
    program = SETUP.get(page.name, "") + read_code_blocks(page, "python")
    lines = list_commands(page)
    required_modules = re.findall(r"^import (torch)", program, re.MULTILINE)
    required_modules += ["numba_cuda_mlir"] * any(re.search("warm.*sm_", line) for line in lines)
    if missing := [name for name in required_modules if not importlib.util.find_spec(name)]:
        pytest.skip(f"requires {', '.join(missing)}")
    (tmp_path / "app.py").write_text(program, encoding="utf-8")
    (tmp_path / "serve.py").write_text(SERVER)
    script = "\n".join([SHELL, *dict.fromkeys(["python app.py", *lines])])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def test_each_documented_problem_format_parses():
    table = (ROOT / "docs/problems.md").read_text("utf-8").split("\n\n")[2]
    kinds = [read_problems(line)[0].desc.kind for line in re.findall("`(.*)`", table)]
    assert kinds == ["rms", "batch", "group", "group"]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves_to_a_file_and_heading(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
