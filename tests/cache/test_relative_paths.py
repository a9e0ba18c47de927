"""Relative cache paths survive a changed or deleted working directory."""

import os

import pytest
from cache.support import Key, fill_cache, start_script, wait_for_output

from primkey.primitives.cache import CacheWarning, KernelCache, default_cache


def run_in(directory, script, **variables):
    """Return the output and warnings of `script`, in a process started in `directory`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        return wait_for_output(start_script(script, **variables))


@pytest.fixture
def deleted_working_directory(tmp_path, monkeypatch):
    (tmp_path / "deleted").mkdir()
    monkeypatch.chdir(tmp_path / "deleted")
    (tmp_path / "deleted").rmdir()


@pytest.mark.parametrize(
    ("variable", "expected"), [("PRIMKEY_CACHE_DIR", "disk"), ("PRIMKEY_CACHE_SOURCES", "source")]
)
def test_chdir_before_the_first_lookup_does_not_move_the_cache(tmp_path, variable, expected):
    fill_cache(KernelCache(tmp_path / "kernels"), [Key(1)])
    (tmp_path / "output").mkdir()
    script = "os.chdir('output'); print(default_cache().load(Key(1), None, len).outcome)"
    variables = {"XDG_CACHE_HOME": tmp_path, "PRIMKEY_NO_COMPILE": 1, variable: "kernels"}
    assert run_in(tmp_path, script, **variables) == (expected, "")


def test_change_of_another_variable_does_not_move_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRIMKEY_CACHE_DIR", "pinned")
    expected = default_cache().path
    monkeypatch.chdir(os.sep)
    monkeypatch.setenv("PRIMKEY_CACHE_MAX_BYTES", "2GiB")
    assert default_cache().path == expected == tmp_path / "pinned"


@pytest.mark.usefixtures("deleted_working_directory")
@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("PRIMKEY_CACHE_DIR", "deleted working directory"),
        ("PRIMKEY_CACHE_SOURCES", "skipping a cache source"),
    ],
)
def test_deleted_working_directory_gives_a_warning_and_the_payload(monkeypatch, variable, message):
    monkeypatch.setenv(variable, "unresolvable")
    with pytest.warns(CacheWarning, match=message):
        assert default_cache().get_or_build(Key(1), lambda: b"code") == b"code"


@pytest.mark.usefixtures("deleted_working_directory")
def test_norm_compiles_and_runs_in_a_deleted_working_directory():
    script = """
        import numpy as np
        from primkey.primitives import rms_norm
        print(rms_norm(np.full((2, 64), 3, np.float32)).mean().round(3))
    """
    output, _ = wait_for_output(
        start_script(script, PRIMKEY_CACHE_DIR="kernels", PRIMKEY_CACHE_SOURCES="a.bundle")
    )
    assert output == "1.0"
