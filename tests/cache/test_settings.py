import os

import platformdirs
import pytest

from primkey.primitives import settings


def test_defaults(monkeypatch):
    monkeypatch.delenv("PRIMKEY_CACHE_DIR")
    assert settings.get_cache_dir() == platformdirs.user_cache_dir("primkey", appauthor=False)
    assert settings.get_cache_sources() == ()
    assert settings.get_cache_max_bytes() == 2**30
    assert (settings.is_compile_disabled(), settings.is_verbose()) == (False, False)
    assert settings.get_requested_thread_count() is None


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("0", 0), ("2k", 2048), ("500MB", 5 * 10**8), (" 1.5 GiB ", 3 * 2**29)],
)
def test_sizes_take_units(monkeypatch, text, size):
    monkeypatch.setenv("PRIMKEY_CACHE_MAX_BYTES", text)
    assert settings.get_cache_max_bytes() == size


def test_sources_are_absolute_and_blanks_are_dropped(monkeypatch):
    monkeypatch.setenv("PRIMKEY_CACHE_SOURCES", "a, /b ,,~/c")
    assert settings.get_cache_sources() == (os.path.abspath("a"), "/b", os.path.expanduser("~/c"))


@pytest.mark.parametrize(("text", "on"), [("1", True), ("True", True), ("0", False), ("", False)])
def test_boolean_variables_are_parsed(monkeypatch, text, on):
    monkeypatch.setenv("PRIMKEY_NO_COMPILE", text)
    assert settings.is_compile_disabled() is on


@pytest.mark.parametrize(
    ("read", "variable", "text"),
    [
        *(
            (settings.get_cache_max_bytes, "CACHE_MAX_BYTES", t)
            for t in ("-1", "lots", "inf", "1kk")
        ),
        *(
            (settings.get_requested_thread_count, "NUM_THREADS", text)
            for text in ("0", "-2", "1.5", "all")
        ),
        (settings.is_compile_disabled, "NO_COMPILE", "maybe"),
        (settings.is_verbose, "VERBOSE", "loud"),
        (settings.get_cache_sources, "CACHE_SOURCES", "/a,s3://bucket/kernels"),
        (settings.get_cache_dir, "CACHE_DIR", "s3://bucket"),
    ],
)
def test_bad_value_names_its_variable(monkeypatch, read, variable, text):
    monkeypatch.setenv(f"PRIMKEY_{variable}", text)
    with pytest.raises(settings.SettingsError, match=f"PRIMKEY_{variable}: expected"):
        read()
