"""A fingerprint changes with everything that a function can reach, and with nothing else."""

import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap

import pytest
from cache.support import make_python_path, run_script

from primkey.primitives.cache import FingerprintError, fingerprint
from primkey.serial import describe, deserialize, diff, serialize

HELPERS = """
    FACTOR = 7

    def scale(x):
        return x * FACTOR

    def unrelated():
        return 'unrelated'
"""
# In each program, `f` depends on the only 7 in the project, which the test replaces.
THROUGH_HELPERS = {
    "imported function": "from helpers import scale\ndef f(): return scale(1)",
    "module attribute": "import helpers\ndef f(): return helpers.scale(1)",
    "module constant": "import helpers as h\nf = lambda: h.FACTOR",
    "module in a closure": "def make():\n import helpers\n return lambda: helpers.FACTOR\n"
    "f = make()",
    "import inside": "def f():\n import helpers\n return helpers.scale(1)",
    "import as inside": "def f():\n import helpers as h\n return [h.scale(x) for x in 'a']",
    "from import inside": "def f():\n from helpers import FACTOR as a, scale\n return scale",
    "import read by a closure": "def f():\n import helpers\n return lambda: helpers.FACTOR",
    "nested function": "from helpers import *\ndef f():\n def g(): return scale(1)\n return g",
    "nested class": "from helpers import *\ndef f():\n class C: x = FACTOR\n return C",
    "default": "from helpers import scale\ndef f(g=scale): return g(1)",
    "dict of functions": "from helpers import scale\nT = {'a': [scale]}\nf = lambda: T",
    "partial": "import functools, helpers\nf = functools.partial(helpers.scale, 1)",
    "lru_cache": "import functools, helpers\ng = functools.cache(helpers.scale)\nf = lambda: g(1)",
    "library decorator": "import contextlib, helpers\nf = contextlib.contextmanager(helpers.scale)",
    "singledispatch": "import functools, helpers\nf = functools.singledispatch(lambda x: x)\n"
    "f.register(int, helpers.scale)",
    "cached": "import helpers\nfrom primkey.primitives.cache import cached\n"
    "g = cached(helpers.scale)\nf = lambda: g(1)",
    "njit": "import helpers\nfrom primkey.primitives.cache import njit\nf = njit(helpers.scale)",
    "numba dispatcher": "import helpers, numba\ng = numba.njit(helpers.scale)\nf = lambda: g(1)",
    "numba ufunc": "import helpers, numba\ng = numba.vectorize(helpers.scale)\nf = lambda: g(1)",
}
DIRECT = {
    "constant": "def f(): return 7",
    "global": "N = 7\ndef f(): return N",
    "closure": "def make(n): return lambda: n\nf = make(7)",
    "closures of one factory": "def make(n): return lambda: n\na, b = make(1), make(7)\n"
    "f = lambda: a() + b()",
    "default": "def f(n=7): return n",
    "keyword default": "def f(*, n=7): return n",
    "annotation": "def f(n: 'float7'): return n",
    "function attribute": "def f(): return f.n\nf.n = 7",
    "docstring that is read": "def g(): '7'\nf = lambda: g.__doc__",
    "array": "import numpy\nA = numpy.arange(9000.)\nA[5000] = 7\nf = lambda: A",
    "array layout": "import numpy\nA = numpy.zeros(16)[::7][:2]\nf = lambda: A",
    "numpy scalar": "import numpy\nA = numpy.float32(7)\nf = lambda: A",
    "dtype": "import numpy\nA = numpy.dtype([('a7', 'f4')])\nf = lambda: A",
    "long string": "S = 'a' * 500 + '7'\nf = lambda: S",
    "dict order": "D = dict.fromkeys(sorted('ab', reverse=7 % 2))\nf = lambda: D",
    "set": "S = {'a', 'b', 7}\nf = lambda: S",
    "cycle": "L = [7]\nL.append(L)\nf = lambda: L",
    "regular expression": "import re\nR = re.compile('7')\nf = lambda: R",
    "path": "import pathlib\nP = pathlib.Path('7')\nf = lambda: P",
    "method": "class C:\n def m(self): return 7\nf = lambda: C().m()",
    "bound method": "class C:\n def m(self): return self.n\nc = C()\nc.n = 7\nf = c.m",
    "base class": "class B: n = 7\nclass C(B): pass\nf = lambda: C.n",
    "property": "class C:\n @property\n def p(self): return 7\nf = lambda: C().p",
    "static method": "class C:\n @staticmethod\n def m(): return 7\nf = lambda: C.m()",
    "slots": "class C: __slots__ = ('n',)\nc = C()\nc.n = 7\nf = lambda: c.n",
    "callable object": "class C:\n def __call__(self): return 7\nf = C()",
    "attribute that pickle omits": "class C:\n def __getstate__(self): return {}\n"
    "c = C()\nc.n = 7\nf = lambda: c.n",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass C: n: int = 7\nf = lambda: C()",
    "named tuple": "import typing\nclass C(typing.NamedTuple): n: int = 7\nf = lambda: C()",
    "enum": "import enum\nclass E(enum.IntFlag): A = 7\nf = lambda: E.A",
    "record": "from primkey.serial import record\n@record('tests.fingerprint.R')\n"
    "class R: n: int = 7\nf = lambda: R()",
    "decorator": "import functools\ndef wrap(g):\n"
    " return functools.wraps(g)(lambda: g() + 7)\n@wrap\ndef f(): return 1",
    "decorator around cached": "import functools\nfrom primkey.primitives.cache import cached\n"
    "g = cached(lambda: 1)\nf = functools.wraps(g)(lambda: g() + 7)",
    "mutual recursion": "def f(n): return g(n)\ndef g(n): return f(n - 7)",
    "globals()": "N = 7\nf = lambda name: globals()[name]",
    "eval": "N = 7\nf = lambda name: eval(name)",
    "environment": "import os\nos.environ['TILE'] = '7'\nf = lambda: os.environ['TILE']",
    "getenv": "import os\nos.environ['TILE'] = '7'\n"
    "def f():\n import os\n return os.getenv('TILE')",
    "numba option": "import numba\ng = numba.njit(nogil=7 % 2 == 1)(lambda: 1)\nf = lambda: g()",
    "numba type": "import numba\nT = numba.types.UniTuple(numba.int8, 7)\nf = lambda: T",
    "intrinsic": "from numba.extending import intrinsic\n@intrinsic\ndef g(context): return 7\n"
    "f = lambda: g()",
    "overload": "import numba\ndef g(): pass\n"
    "numba.extending.overload(g)(lambda: lambda: 7)\nf = numba.njit(lambda: g())",
}


@pytest.fixture(autouse=True)
def restore_environment(monkeypatch):
    monkeypatch.setenv("TILE", "")


def take_fingerprint(project):
    return fingerprint(project.load().f)


def list_changed_paths(before, after):
    return [difference.path for difference in diff(before, after)]


@pytest.mark.parametrize("program", DIRECT.values(), ids=DIRECT)
def test_edit_changes_the_fingerprint_and_a_comment_does_not(project, program):
    project.write(app=program)
    before = take_fingerprint(project)
    project.write(app=f"# a comment\n\n{program}\n")
    assert diff(before, take_fingerprint(project)) == []
    project.edit("7", "8")
    assert take_fingerprint(project) != before


@pytest.mark.parametrize("program", THROUGH_HELPERS.values(), ids=THROUGH_HELPERS)
def test_only_the_helpers_in_reach_count(project, program):
    project.write(app=program, helpers=HELPERS)
    before = take_fingerprint(project)
    project.edit("'unrelated'", "'edited'\n\n\n")
    project.move()
    assert diff(before, take_fingerprint(project)) == []
    project.edit("7", "8")
    assert "FACTOR" in list_changed_paths(before, take_fingerprint(project))[0]


@pytest.mark.parametrize(
    "program",
    [
        "import helpers\nf = lambda name: getattr(helpers, name)",
        "import helpers\nf = lambda name: helpers.__dict__[name]",
        "def f(name):\n import helpers\n alias = helpers\n return alias.unrelated",
        "def f():\n import helpers\n return helpers.FACTOR, lambda h=helpers: h.unrelated",
        "import importlib\nf = lambda: importlib.import_module('helpers').unrelated",
    ],
)
def test_module_that_is_used_as_a_value_counts_in_full(project, program):
    project.write(app=program, helpers=HELPERS)
    before = take_fingerprint(project)
    project.edit("'unrelated'", "'edited'")
    changed_paths = list_changed_paths(before, take_fingerprint(project))
    assert changed_paths == ["definitions['helpers.unrelated.<code>']"]


@pytest.mark.parametrize(
    "statements",
    [
        "from . import helpers; return helpers.FACTOR",
        "from .helpers import scale; return scale",
        "import pack.helpers; return pack.helpers.FACTOR",
        "import pack.helpers as h; return h.FACTOR",
    ],
)
def test_imports_inside_a_package_are_followed(project, statements):
    project.write(app="from pack.kernels import f")
    project.write_file("pack/kernels.py", f"def f(): {statements}")
    project.write_file("pack/helpers.py", HELPERS)
    before = take_fingerprint(project)
    project.edit("7", "8")
    changed_paths = list_changed_paths(before, take_fingerprint(project))
    assert changed_paths == ["definitions['pack.helpers.FACTOR']"]


def test_diff_names_the_global_with_both_values(project):
    project.write(app=THROUGH_HELPERS["module attribute"], helpers=HELPERS)
    before = take_fingerprint(project)
    sys.modules["helpers"].FACTOR = 0.5
    after = fingerprint(sys.modules["app"].f)
    assert diff(before, after) == [("definitions['helpers.FACTOR']", "7", "0.5")]
    assert deserialize(object, serialize(after)) == after


def test_edit_after_import_does_not_count_until_it_is_loaded(project):
    project.write(app=THROUGH_HELPERS["module attribute"], helpers=HELPERS)
    app = project.load()
    before = fingerprint(app.f)
    project.edit("x * FACTOR", "x + FACTOR")
    assert fingerprint(app.f) == before
    assert take_fingerprint(project) != before


def test_docstring_and_exec_in_another_namespace_do_not_count(project):
    project.write(app="N = 1\ndef f(text):\n 'Old.'\n exec(text, dict(a=len(text)))")
    before = take_fingerprint(project)
    project.edit("Old.", "New.")
    project.edit("N = 1", "N = 2")
    assert take_fingerprint(project) == before


def test_use_does_not_change_the_fingerprint(project):
    project.write(
        app="""
        import copy, dataclasses, enum, functools, logging, re, sys, threading
        from random import gauss, random
        from sys import stdout
        from numpy.random import rand
        from primkey.serial import digest, record

        log, lock = logging.getLogger(__name__), threading.Lock()

        @record("tests.fingerprint.Tile")
        class Tile:
            rows: int

        @dataclasses.dataclass
        class Options:
            tile: Tile

        class Mode(enum.Flag):
            A, B = 1, 2

        OPTIONS = Options(Tile(1))

        @functools.cache
        def g(rows):
            return [Tile(rows) for _ in range(100)]

        def f():
            with lock:
                log.debug("%s", (stdout, gauss(), random(), rand()))
            return g(2), digest(OPTIONS.tile), copy.copy(OPTIONS), ~Mode.A, Mode.A | Mode.B
        """
    )
    app = project.load()
    before = fingerprint(app.f)
    app.f()
    assert diff(before, fingerprint(app.f)) == []


def test_fingerprint_is_equal_between_processes_and_has_no_path(project):
    functions = "".join(
        f"def make_{index}():\n{textwrap.indent(program, ' ')}\n return f\n"
        for index, program in enumerate(DIRECT.values())
        if not re.search("numba|globals|eval", program)
    )
    project.write(app=f"{functions}ALL = [each() for n, each in [*vars().items()] if n[0] == 'm']")
    script = "import app; from primkey.serial import *; print(serialize(fingerprint(lambda: app.ALL)).hex())"  # noqa: E501
    first, second = (
        run_script(script, PYTHONHASHSEED=seed, PYTHONPATH=make_python_path(project.path))
        for seed in (1, 2)
    )
    first, second = (describe(bytes.fromhex(text)) for text in (first, second))
    assert diff(first, second) == []
    assert str(project.path) not in repr(first)


def install_library(project, version, record="lib/__init__.py,sha256=a,1\n"):
    for old_metadata in project.path.glob("*.dist-info"):
        shutil.rmtree(old_metadata)
    project.write_file(f"my_lib-{version}.dist-info/RECORD", record)


@pytest.mark.parametrize(
    "program",
    [
        "import lib\nf = lambda: lib.g()",
        "from lib import g\nf = lambda: g()",
        "def f():\n import lib\n return lib.g()",
    ],
)
def test_installed_library_counts_as_its_version(project, program):
    project.write(app=program)
    project.write_file("lib/__init__.py", "FILE = open(__file__)\nFILE.close()\ng = lambda: FILE")
    install_library(project, "1.0")
    before = take_fingerprint(project)
    assert ("lib" in sys.modules) == ("def f" not in program)
    install_library(project, "1.1")
    assert diff(before, take_fingerprint(project)) == [("libraries[my_lib]", "1.0", "1.1")]


def test_library_that_was_upgraded_after_import_is_not_taken_for_the_new_version(project):
    project.write(app="import lib\nf = lambda: lib.g()")
    project.write_file("lib/__init__.py", "__version__ = '1.0'\ndef g(): pass")
    app = project.load()
    install_library(project, "1.1")
    assert fingerprint(app.f).libraries["my_lib"] == "1.1, loaded 1.0"


def test_reinstall_from_a_directory_counts_without_a_new_version(project):
    project.write(app="import lib\nf = lambda: lib.g()")
    project.write_file("lib/__init__.py", "def g(): pass")
    versions = set()
    for file_hash in "ab":
        install_library(project, "1.0", f"lib/__init__.py,sha256={file_hash},1\n")
        project.write_file("my_lib-1.0.dist-info/direct_url.json", "{}")
        versions.add(take_fingerprint(project).libraries["my_lib"])
    assert len(versions) == 2


def test_installed_library_that_caches_its_own_functions_is_read_in_full(project):
    source = "from primkey.primitives.cache import cached\nTILE = 1\nf = cached(lambda: TILE)"
    project.write_file("tilelib/__init__.py", source)
    project.write_file("tilelib-1.0.dist-info/RECORD", "tilelib/__init__.py,,\n")
    tilelib = project.load("tilelib")
    assert [tilelib.f() for tilelib.TILE in (1, 2)] == [1, 2]


def test_editable_install_is_read_like_the_project(project):
    project.write(app="import lib\nf = lambda: lib.g()")
    project.write_file("lib/__init__.py", "def g(): return 7")
    project.write_file("lib-1.0.dist-info/RECORD", "__editable__.lib-1.0.pth,sha256=a,1\n")
    project.write_file("lib.egg-info/PKG-INFO", "")
    before = take_fingerprint(project)
    project.edit("7", "8")
    assert list_changed_paths(before, take_fingerprint(project)) == ["definitions['lib.g.<code>']"]


def test_python_and_compiler_versions_count(project):
    project.write(app=THROUGH_HELPERS["njit"], helpers=HELPERS)
    libraries = take_fingerprint(project).libraries
    assert sys.version.split()[0] in libraries["python"]
    assert {"llvmlite", "numba", "numpy"} <= libraries.keys()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_extension_module_of_the_project_counts_as_its_file(project):
    source = """#include <Python.h>
        static PyObject *g(PyObject *self, PyObject *unused) { return PyLong_FromLong(N); }
        static PyMethodDef methods[] = {{"g", g, METH_NOARGS}, {0}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", 0, 0, methods};
        PyMODINIT_FUNC PyInit_native(void) { return PyModuleDef_Init(&module); }"""
    script = "from native import g; print(fingerprint(lambda: g()))"
    results = []
    for constant in (7, 8):
        options = f"-shared -fPIC -DN={constant} -I{sysconfig.get_path('include')} -xc -".split()
        command = ["cc", *options, "-o", project.path / "native.so"]
        subprocess.run(command, input=source, text=True, check=True)
        results.append(run_script(script, PYTHONPATH=make_python_path(project.path)))
    assert results[0] != results[1]


@pytest.mark.parametrize(
    ("definition", "path"),
    [
        (
            "V = {'rows': [(x for x in 'a')]}",
            "app.f -> app.g -> app.V['rows'][0]: this builtins.gen",
        ),
        ("import types\nV = types.SimpleNamespace(a=iter(x for x in ''))", "app.V.a: "),
        ("import ctypes\nV = ctypes.CDLL(None).abs", "app.V: this ctypes"),
        ("from importlib import import_module as V", "app.V: it looks up a module by a computed"),
    ],
)
def test_dependency_that_cannot_be_read_raises_with_its_path(project, definition, path):
    project.write(app=f"{definition}\ndef g(): return V\ndef f(): return g()")
    with pytest.raises(FingerprintError, match=re.escape(path)):
        take_fingerprint(project)


def test_argument_must_be_callable():
    with pytest.raises(TypeError, match="function: expected a callable, got int"):
        fingerprint(1)
