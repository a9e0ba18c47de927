"""Fixtures shared by the tests of the cache and of its commands."""

import json
import os
import shutil
from typing import NamedTuple

import pytest
from cache.support import TESTS_DIRECTORY

from primkey.primitives.cache import KernelCache
from primkey.primitives.cli import run_command


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """The directory of the default cache, with every other setting at its default."""
    for name in [name for name in os.environ if name.startswith("PRIMKEY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PRIMKEY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cache(directory):
    return KernelCache(directory)


@pytest.fixture
def primkey(capsys):
    """Runs the command in this process."""

    def invoke_command(*arguments):
        capsys.readouterr()
        code = run_command([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return invoke_command


@pytest.fixture
def copied_package(tmp_path):
    """A copy of the sources, to be edited."""
    package = tmp_path / "site" / "primkey" / "primitives"
    shutil.copytree(
        TESTS_DIRECTORY.parent / "primitives", package, ignore=shutil.ignore_patterns("__pycache__")
    )
    return package
