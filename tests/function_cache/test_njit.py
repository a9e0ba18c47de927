"""`njit` runs what numba runs, from stored code that is never stale."""

import inspect
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from cache.support import make_python_path, run_script

from primkey.primitives.cache import CacheWarning, CompileDisabledError, default_cache, njit
from primkey.primitives.cpu import detection
from primkey.primitives.cpu.runtime import elf_linker
from primkey.primitives.function_cache.numba_jit import loader

APP = """
    import numpy as np

    import helpers
    from primkey.primitives.cache import njit

    OFFSET = 1
    TABLE = np.array([10, 20])

    def make_function(shift):
        @njit(error_model="python")
        def f(x, bias=1000):
            return helpers.scale(x) + OFFSET + TABLE[0] + shift + bias

        return f

    f = make_function(100)
"""
HELPERS = """
    from primkey.primitives.cache import njit

    FACTOR = 2

    @njit
    def scale(x):
        return x * FACTOR

    def unrelated():
        return "unrelated"
"""


@pytest.fixture(autouse=True)
def fail_on_unstored_code():
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_, **__: pytest.fail(str(message))
        yield


def count_builds():
    return default_cache().stats().builds


def test_each_edit_gives_the_new_result_and_other_changes_are_hits(project):
    project.write(app=APP, helpers=HELPERS)
    assert project.load().f(3) == 1117
    project.edit('"unrelated"', '"edited"')
    project.edit("OFFSET = 1", "# a comment\nOFFSET = 1")
    project.move()
    assert (project.load().f(3), count_builds()) == (1117, 1)
    edits = [
        ("x * FACTOR", "x + FACTOR", 1116),
        ("FACTOR = 2", "FACTOR = 3", 1117),
        ("OFFSET = 1", "OFFSET = 2", 1118),
        ("[10, 20]", "[30, 20]", 1138),
        ("(100)", "(200)", 1238),
        ("=1000", "=2000", 2238),
        ('"python"', '"numpy"', 2238),
    ]
    for build_count, (old, new, expected) in enumerate(edits, 2):
        project.edit(old, new)
        assert (project.load().f(3), count_builds()) == (expected, build_count)


def test_edit_after_import_is_not_stored_under_the_new_code(project):
    project.write(app=APP, helpers=HELPERS)
    app = project.load()
    project.edit("x * FACTOR", "x + FACTOR")
    assert (app.f(3), project.load().f(3)) == (1117, 1116)


CALLEES = {
    "njit": "g = njit(lambda x: x * FACTOR)",
    "numba": "g = numba.njit('i8(i8)')(lambda x: x * FACTOR)",
    "ufunc": "g = numba.vectorize(['i8(i8)'])(lambda x: x * FACTOR)",
    "jitable": "g = numba.extending.register_jitable(lambda x: x * FACTOR)",
    "method": "numba.extending.overload_method(numba.types.Integer, 'amplify')("
    "lambda x: lambda x: x * FACTOR)\ng = njit(inline='always')(lambda x: x.amplify())",
    "intrinsic": "@numba.extending.intrinsic\ndef g(_, x):\n n = FACTOR\n"
    " return x(x), lambda context, builder, _, args: builder.mul(args[0], args[0].type(n))",
}


@pytest.mark.parametrize("callee", CALLEES.values(), ids=CALLEES)
def test_code_that_a_callee_has_for_an_earlier_global_is_not_linked(project, callee):
    header = "import numba\nfrom primkey.primitives.cache import njit\nFACTOR = 2"
    project.write(app=f"{header}\n{callee}\ndef f(x): return g(x)")
    app = project.load()
    assert numba.njit(app.f)(1) == 2
    app.FACTOR = 3
    assert (njit(app.f)(1), njit(app.f)(1), count_builds()) == (3, 3, 1)
    app.FACTOR = 4
    assert njit(app.f)(1) == 4


def test_recompile_sees_a_rebound_global(project):
    project.write(app=APP, helpers=HELPERS)
    app = project.load()
    assert app.f(3) == 1117
    app.OFFSET = 2
    app.f.recompile()
    assert app.f(3) == 1118


def test_each_argument_type_gets_its_own_code():
    identity = njit(lambda x: x)
    matrix = np.arange(6.0).reshape(2, 3)
    values = [1, 1.5, True, None, "text", np.float32(1.5), (1, 2.5), (1.5, 2), 2**63]
    values[2:2] = [matrix, matrix.T, matrix[:, ::2], matrix[0], matrix.view("i8")]
    for value in values[:-1] * 3 + values:
        np.testing.assert_equal(identity(value), value)
    assert count_builds() == len(values)


def test_wrong_arguments_raise_type_error():
    @njit
    def clear(x):
        x[0] = 0

    x = np.ones(2)
    for _ in range(3):
        clear(x)
    for arguments in [(), (x, x), (np.broadcast_to(x, 2),), (1,), (x.astype(">f8"),), (object(),)]:
        with pytest.raises(TypeError):
            clear(*arguments)
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        njit(clear.py_func)(x, y=1)
    clear(x := np.ones(2))
    assert x.tolist() == [0, 1]


def test_keywords_and_defaults_bind_as_in_python():
    @njit
    def combine(a, b=2, *, c=3):
        return 100 * a + 10 * b + c

    for _ in range(3):
        assert [combine(1, c=5), combine(c=4, a=5), combine(1, b=5)] == [125, 524, 153]
    assert str(inspect.signature(combine)) == "(a, b=2, *, c=3)"


def test_repeated_call_runs_no_python_code_and_leaks_no_reference():
    double = njit(lambda x, factor=2: x * factor)
    x, frames = np.ones(2), []
    double(x), double(x)
    reference_count = sys.getrefcount(x)
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    result = double(x)
    sys.setprofile(None)
    assert (result.tolist(), frames, sys.getrefcount(x)) == ([2, 2], [], reference_count)


def test_given_signatures_convert_arguments_and_reject_others():
    halve = njit(["f8(f8)"])(lambda x: x / 2)
    assert [halve(3), halve(3), halve(3), halve(1.0)] == [1.5, 1.5, 1.5, 0.5]
    with pytest.raises(TypeError, match="no signature for arguments of the types"):
        halve(np.ones(2))


def test_threads_share_one_build():
    increment = njit(nogil=True)(lambda x: x + 1)
    assert list(ThreadPoolExecutor(4).map(increment, range(8))) == [*range(1, 9)]
    assert count_builds() == 1


def test_numba_can_call_inspect_and_wrap_it():
    increment = njit(lambda x: x + 1)
    assert increment(1.5) == 2.5
    assert increment.signatures == [(numba.float64,)]
    assert numba.njit(lambda function, x: function(x))(increment, 1.5) == 2.5
    assert numba.vectorize()(increment)(1.5) == 2.5
    assert pickle.loads(pickle.dumps(increment))(1.5) == 2.5


@pytest.mark.parametrize("change", ["variable", "config", "cpu"])
def test_compiler_settings_and_cpu_features_are_in_the_key(monkeypatch, change):
    def read_last(x):
        return x[-1]

    njit(read_last)(np.ones(1))
    monkeypatch.setenv("PRIMKEY_NO_COMPILE", "1")
    if change == "variable":
        monkeypatch.setenv("NUMBA_ENABLE_AVX", "0")
    elif change == "config":
        monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    else:
        cpu = detection.detect_host_cpu()
        older = cpu._replace(features=cpu.features[1:])
        monkeypatch.setattr(detection, "detect_host_cpu", lambda: older)
    with pytest.raises(CompileDisabledError, match=r"differs in\n  settings"):
        njit(read_last)(np.ones(1))


def test_llvm_links_the_code_on_other_platforms(monkeypatch):
    monkeypatch.setattr(elf_linker, "_EM_X86_64", None)
    loader._load_dispatch_code.cache_clear()
    assert njit(lambda x: x + 1)(np.ones(2)).tolist() == [2, 2]


UNSTORABLE = {
    "large array": ("A = np.ones(200_000)\nf = njit(lambda x: A[x])", "global array over 1 MB"),
    "ctypes": (
        "import ctypes as c\ng = c.CFUNCTYPE(c.c_int, c.c_int)(('abs', c.CDLL(None)))"
        "\nf = njit(lambda x: g(-x))",
        "app.g: this ctypes",
    ),
    "objmode": (
        "@njit\ndef f(x):\n with numba.objmode(y='i8'):\n  y = int(str(x))\n return y",
        "cannot be stored",
    ),
    "jitclass": (
        "@numba.experimental.jitclass([('n', numba.int64)])\nclass C:\n"
        " def __init__(self, n): self.n = n\nf = njit(lambda x: C(x).n)",
        "app.C",
    ),
    "mutual recursion": (
        "@njit\ndef f(x): return 1 if x < 1 else g(x)\n@njit\ndef g(x):\n"
        " if x < 1: return 0\n return f(x - 1)",
        "mutually recursive",
    ),
    "tuple of functions": (
        "T = njit('i8(i8)')(lambda x: 0), njit('i8(i8)')(lambda x: 1)\nf = njit(lambda x: T[x](x))",
        "used as a value",
    ),
}


@pytest.mark.parametrize(("program", "reason"), UNSTORABLE.values(), ids=UNSTORABLE)
def test_code_that_cannot_be_stored_runs_with_a_warning(project, program, reason):
    header = "import numba, numpy as np\nfrom primkey.primitives.cache import njit"
    project.write(app=f"{header}\n{program}")
    with pytest.warns() as caught:
        function = project.load().f
        assert [function(1), function(1)] == [1, 1]
    [warning] = [each for each in caught if each.category is CacheWarning]
    assert reason in str(warning.message)


PROGRAM = """
    import collections, enum
    import numpy as np

    class NegativeError(Exception):
        pass

    Pair = collections.namedtuple("Pair", "low high")
    Mode = enum.Enum("Mode", "A B")

    @njit
    def factorial(n):
        if n < 0:
            raise NegativeError("negative")
        return 1 if n < 2 else n * factorial(n - 1)

    @njit
    def count_up(n):
        for i in range(n):
            yield i

    def make_adder(n):
        return njit(lambda x: np.sqrt(x) + n)

    try:
        factorial(-1)
    except NegativeError as error:
        print(error)
    pair = njit(lambda a: Pair(a, 2))(1)
    arrays = [make_adder(n)(np.full(1, 4.0)) for n in (1, 2)]
    print(factorial(5), [*count_up(2)], type(pair) is Pair, *arrays, "numba" in sys.modules)

    import numba

    del arrays
    total = njit(lambda items, *rest: sum(items) + len(rest))
    print(total(numba.typed.List([1, 2]), 0), total([1.5]), njit(lambda p: p.high)(pair))
    print(njit(lambda mode: mode == Mode.B)(Mode.B), njit(lambda s: hash(s))("a") == hash("a"))
    print(njit(lambda items, index: items[numba.literally(index)])((1, "b"), 1))

    @njit(parallel=True)
    def add_up(n):
        result = 0
        for i in numba.prange(n):
            result += i
        return result

    print(add_up(100))
"""


def test_warm_process_compiles_nothing_and_imports_numba_only_when_it_must(directory):
    expected = "negative 120 [0, 1] True [3.] [4.] {} 4 1.5 2 True True b 4950"
    variables = {"PRIMKEY_CACHE_DIR": directory, "PYTHONPATH": make_python_path()}
    assert run_script(PROGRAM, **variables).split() == expected.format(True).split()
    output = run_script(PROGRAM, PRIMKEY_NO_COMPILE=1, **variables)
    assert output.split() == expected.format(False).split()


def test_disabled_jit_returns_the_function(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert njit(count_builds) is count_builds
