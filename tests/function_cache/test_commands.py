"""`primkey cache` serves the entries of users' functions."""

import re
import shutil

import llvmlite.binding as llvm
import pytest
from cache.support import run_script

from primkey.primitives.cpu import host
from primkey.primitives.cpu.codegen.object_file import emit_object_file

APP = """
    import helpers
    from primkey.primitives.cache import cached

    @cached
    def build(rows, code=b""):
        return {"rows": helpers.scale(rows), "kernels": [code]}

    @cached(keep=True)
    def tune(target):
        return 16
"""


@pytest.fixture
def app(project):
    project.write(app=APP, helpers="def scale(x): return x * 2")
    return project.load()


def test_show_prints_the_value(app, cache, primkey):
    app.build(4, bytes(2048))
    digest = cache.entries()[0].digest
    output = primkey("cache", "show", digest).out
    assert output.endswith("value: {'rows': 8, 'kernels': ('<bytes, 2 KiB>',)}\n")
    assert primkey("cache", "show", digest, "--json").json["value"]["rows"] == 8
    assert "has no such code" in primkey("cache", "show", digest, "--asm").err


@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_show_disassembles_code_inside_the_value(app, cache, primkey):
    module = llvm.parse_assembly("define void @kernel() { ret void }")
    app.build(4, emit_object_file(module, ["kernel"], host.get_baseline_target()))
    output = primkey("cache", "show", cache.entries()[0].digest, "--asm").out
    assert re.search(r"<object file, .*\nkernels\[0\]:\n.*<kernel>:.*\bret", output, re.S)


def test_why_names_the_edited_helper_by_name_or_digest(
    app, project, cache, primkey, tmp_path, monkeypatch
):
    (tmp_path / "build").mkdir()  # a directory does not hide the function of the same name
    monkeypatch.chdir(tmp_path)
    app.build(4), app.build(5), app.tune("sm_90")
    project.edit("x * 2", "x * 3")
    app = project.load()
    app.build(4), app.build(5)
    for subject in ("build", "app.build", cache.entries()[0].digest[:6]):
        [report] = primkey("cache", "why", subject, "--json").json
        assert report["entry"]["label"] == report["nearest"]["label"] == "app.build(5)"
        paths = [difference["path"] for difference in report["differences"]]
        assert paths == ["fingerprint.definitions['helpers.scale.<code>']"]
    assert "helpers.scale.<code>" in primkey("cache", "why", "build").out
    assert "no entry to compare it with" in primkey("cache", "why", "tune").out


def test_why_names_the_changed_argument(app, primkey):
    app.tune("sm_90"), app.tune("sm_80")
    assert re.search(r"arguments\[target\] +'sm_90' +'sm_80'", primkey("cache", "why", "tune").out)


def test_why_rejects_an_unknown_name(primkey):
    result = primkey("cache", "why", "absent")
    assert result.code == 2
    assert "absent is not a digest, or the name of a function" in result.err


def test_remove_deletes_only_the_named_entries(app, cache, primkey):
    app.build(4), app.build(5), app.tune("sm_90")
    tuning, newer, older = cache.entries()
    assert "removed 2 entries" in primkey("cache", "remove", tuning.digest[:8], older.digest).out
    assert cache.entries() == [newer]


def test_remove_refuses_an_entry_of_a_source(app, cache, primkey, directory, monkeypatch):
    app.tune("sm_90")
    monkeypatch.setenv("PRIMKEY_CACHE_DIR", str(directory.with_name("other")))
    monkeypatch.setenv("PRIMKEY_CACHE_SOURCES", str(directory))
    result = primkey("cache", "remove", cache.entries()[0].digest)
    assert (result.code, "read-only source" in result.err, len(cache.entries())) == (2, True, 1)


def test_list_fits_the_terminal(app, cache, primkey, monkeypatch):
    app.tune("sm_90")
    cache.put(tuple(range(100)), b"")
    monkeypatch.setenv("COLUMNS", "70")
    *rows, _ = primkey("cache", "list").out.splitlines()
    assert max(map(len, rows)) == 70
    assert re.search(r"app.tune\('sm_90'\) +sm_90", rows[2])


def test_commands_import_no_user_code_or_compiler(app, cache, directory):
    app.tune("sm_90")
    script = """
        from primkey.primitives.cli import run_command
        codes = [run_command(["cache", command, sys.argv[1]]) for command in ("show", "why")]
        print(codes, {"app", "numba", "numpy"} & set(sys.modules))
    """
    output = run_script(script, cache.entries()[0].digest, PRIMKEY_CACHE_DIR=directory)
    assert output.endswith("[0, 0] set()")
