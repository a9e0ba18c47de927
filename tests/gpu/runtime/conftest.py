"""The fixture that replaces the CUDA driver."""

import importlib.util

import pytest

from primkey.primitives.dispatch.native_entry import create_entry
from primkey.primitives.gpu.planning import device_specs
from primkey.primitives.gpu.runtime import driver
from primkey.primitives.jit import loading
from primkey.primitives.trace.program_table import clear_programs

if not importlib.util.find_spec("cuda"):
    collect_ignore = ["test_driver.py", "test_launch_bytes.py"]


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """A `FakeDriver` of two H100s, with an empty cache and a compiler that returns at once."""
    from fake_driver import FakeDriver

    create_entry(None)  # loads the interpreter while the compiler is still real
    fake_driver = FakeDriver()
    h100 = device_specs.get_device_spec("H100")
    monkeypatch.setenv("PRIMKEY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(driver, "load_bindings", lambda: fake_driver)
    monkeypatch.setattr(driver, "get_primary_context", lambda device: 100 + device)
    monkeypatch.setattr(driver, "query_hw_params", lambda device: h100)
    for name in ("_load_kernel", "find_function_address"):
        monkeypatch.setattr(driver, name, getattr(driver, name).__wrapped__)
    monkeypatch.setattr(loading, "compile_kernel", lambda key: b"good")
    clear_programs()
    yield fake_driver
    clear_programs()
