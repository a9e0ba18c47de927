"""Keys, cache directories and bundles that commit 2072316 stored must open in every release."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from compatibility.user_records import USER_ENTRIES, USER_KEYS

from primkey.primitives import keys
from primkey.primitives.cache import KernelCache
from primkey.serial import deserialize, digest, serialize

FIXTURES = Path(__file__).parent / "fixtures" / "2072316"
STORED_KEYS = json.loads((FIXTURES / "keys.json").read_text("utf-8"))
# (label, keep) of the entries that are primkey's own.
KERNELS = [("layer forward f32", False)] * 2
TUNINGS = [
    ("tuning of columns forward bf16 1x256x200704", True),
    ("tuning of layer backward f32 1x128x8", True),
]
ENTRY_COUNT = len(USER_ENTRIES) + len(KERNELS) + len(TUNINGS)

pytestmark = pytest.mark.filterwarnings("error::primkey.primitives.cache.CacheWarning")


RUN_COMMANDS = """
import json, sys
from primkey.primitives.cli import run_command
for arguments in json.loads(sys.argv[1]):
    assert run_command(["cache", *arguments, "--json"]) == 0
"""


def run_cache_commands(*commands):
    """Return the JSON output of each `primkey cache` command, run without the user's classes."""
    command = [sys.executable, "-c", RUN_COMMANDS, json.dumps(commands, default=str)]
    return [*map(json.loads, subprocess.check_output(command).splitlines())]


@pytest.fixture
def cache_directory(tmp_path):
    """A copy with the modes that primkey gives its files, which git does not keep."""
    copy = shutil.copytree(FIXTURES / "cache", tmp_path / "cache")
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    return copy


@pytest.fixture(params=["directory", "directory source", "bundle source", "imported bundle"])
def cache(request, cache_directory, tmp_path):
    if request.param == "directory":
        return KernelCache(cache_directory, sources=[])
    if request.param == "imported bundle":
        cache = KernelCache(tmp_path / "empty", sources=[])
        cache.import_bundle(FIXTURES / "kernels.bundle")
        return cache
    source = FIXTURES / "kernels.bundle" if request.param == "bundle source" else cache_directory
    return KernelCache(tmp_path / "empty", sources=[source])


@pytest.mark.parametrize("name", STORED_KEYS)
def test_stored_key_decodes_and_keeps_its_bytes_and_digest(name):
    data = bytes.fromhex(STORED_KEYS[name]["bytes"])
    key = deserialize(object, data)
    assert serialize(key) == data
    assert digest(key).hex() == STORED_KEYS[name]["digest"]


@pytest.mark.parametrize("name", USER_KEYS)
def test_stored_user_key_equals_a_new_one(name):
    data = bytes.fromhex(STORED_KEYS[f"user {name}"]["bytes"])
    assert deserialize(object, data) == USER_KEYS[name]


def test_user_entries_are_hits(cache):
    for key, payload, _ in USER_ENTRIES:
        assert cache.get(key) == payload


def test_entries_keep_their_labels_and_keep_flags(cache):
    actual = [(entry.label, entry.keep) for entry in cache.entries()]
    assert len(actual) == ENTRY_COUNT
    expected = [*KERNELS, *TUNINGS, ("matmul of 8 rows", True), ("matmul of 64 rows", False)]
    assert set(expected) <= set(actual)


def test_kernel_entries_are_found_by_their_decoded_keys(cache):
    entries = cache.entries(match="layer forward")
    assert sorted(entry.target for entry in entries) == ["sm_90", "x86-64-v3"]
    for entry in entries:
        key = deserialize(keys.KernelKey, cache.inspect(entry.digest).key)
        assert cache.get(key).startswith(b"\x7fELF")


def test_tuning_results_decode(cache):
    stored = [cache.inspect(entry.digest) for entry in cache.entries(match="tuning of")]
    assert [entry.tree.fields["target"].fields["name"] for entry in stored] == ["H200"] * 2
    configs = [deserialize(keys.GpuConfig, entry.payload) for entry in stored]
    assert sorted(config.sync for config in configs) == ["block", "grid"]


def test_clear_leaves_the_pinned_entries(cache_directory):
    cache = KernelCache(cache_directory, sources=[])
    cache.clear()
    actual = sorted((entry.label, entry.keep) for entry in cache.entries())
    assert actual == [("matmul of 8 rows", True), *TUNINGS]


@pytest.mark.parametrize("kind", ["directory", "bundle"])
def test_cli_lists_shows_and_verifies_every_entry(kind, cache_directory):
    location = cache_directory if kind == "directory" else FIXTURES / "kernels.bundle"
    report, entries = run_cache_commands(
        *[[name, "--cache", location] for name in ("verify", "list")]
    )
    assert report == {"checked": ENTRY_COUNT, "faults": []}
    assert len(entries) == ENTRY_COUNT
    commands = [["show", entry["digest"], "--cache", location] for entry in entries]
    for entry, shown in zip(entries, run_cache_commands(*commands), strict=True):
        assert shown["label"] == entry["label"] and shown["key"]


def test_cli_imports_the_bundle(tmp_path):
    run_cache_commands(["import", FIXTURES / "kernels.bundle", "--cache", tmp_path / "new"])
    imported = KernelCache(tmp_path / "new", sources=[]).entries()
    expected = {path.stem for path in (FIXTURES / "cache" / "entries").iterdir()}
    assert {entry.digest for entry in imported} == expected
