"""`cached` runs a builder once for each fingerprint and arguments."""

import os
import sys
from collections import OrderedDict

import numpy as np
import pytest
from cache.support import make_python_path, run_script

from primkey.primitives.cache import CompileDisabledError, FingerprintError, cached
from primkey.serial import MAX_BYTES, record

APP = """
    from dataclasses import dataclass

    import helpers
    from primkey.primitives.cache import cached

    @dataclass(frozen=True)
    class Tile:
        rows: int

        def count_elements(self):
            return self.rows * 10

    @cached
    def build(tile, target="sm_90"):
        return helpers.scale(tile.count_elements())

    @cached(keep=True)
    def tune(shape) -> "Tile":
        return Tile(helpers.scale(shape[0]))
"""
HELPERS = "FACTOR = 2\ndef scale(x): return x * FACTOR"


@record("tests.function_cache.Binary")
class Binary:
    name: str
    code: bytes


@pytest.fixture
def app(project):
    project.write(app=APP, helpers=HELPERS)
    return project.load()


def test_equal_calls_build_once(app, cache):
    tile = app.Tile(1)
    results = [app.build(tile), app.build(app.Tile(1), "sm_90"), app.build(tile=tile)]
    assert (results, cache.stats().builds) == ([20] * 3, 1)
    assert (app.build(app.Tile(2)), cache.stats().builds) == (40, 2)


def test_another_process_reads_the_result_in_its_own_class(app, project, directory):
    assert app.tune((4, 8)) == app.Tile(8)
    project.move()
    output = run_script(
        "import app; print(app.tune((4, 8)) == app.Tile(8), 'numpy' in sys.modules)",
        PYTHONPATH=make_python_path(project.path),
        PRIMKEY_CACHE_DIR=directory,
        PRIMKEY_NO_COMPILE=1,
    )
    assert output == "True False"


def test_global_that_is_rebound_between_calls_is_a_miss(app, cache):
    results = []
    for app.helpers.FACTOR in (2, 3, 2):
        results.append(app.build(app.Tile(1)))
    assert (results, cache.stats().builds) == ([20, 30, 20], 2)


def test_edit_to_a_method_of_an_argument_is_a_miss(app, project):
    assert app.build(app.Tile(1)) == 20
    project.edit("* 10", "* 11")
    app = project.load()
    assert app.build(app.Tile(1)) == 22


def test_edit_after_import_is_not_stored_under_the_new_code(app, project):
    project.edit("x * FACTOR", "x + FACTOR")
    assert app.build(app.Tile(1)) == 20
    app = project.load()
    assert app.build(app.Tile(1)) == 12


def test_arguments_that_a_builder_can_tell_apart_are_different_keys():
    describe = cached(lambda value: repr(value))
    values = [1, 1.0, True, "1", np.int32(1), np.int64(1), [1], (1,), ([1],), ((1,),), {1}]
    values += [{"a": 1, "b": 2}, {"b": 2, "a": 1}, OrderedDict(a=1, b=2), np.float32, np.dtype("f")]
    values += [np.zeros(2), np.ones(2), "a" * MAX_BYTES, "a" * MAX_BYTES + "b", 2**70, 2**71]
    for _ in range(2):
        assert [describe(value) for value in values] == [*map(repr, values)]


def test_function_argument_is_fingerprinted(cache):
    call = cached(lambda function, *args, **kwargs: function(*args, **kwargs))
    assert [call(lambda x, n=n: x + n, x=1) for n in (1, 2, 1)] == [2, 3, 2]
    assert cache.stats().builds == 2


def test_argument_that_cannot_be_read_raises_with_its_name():
    with pytest.raises(FingerprintError, match=r"argument rows: this builtins\.generator"):
        cached(lambda rows: 1)(row for row in "a")


def test_recursive_builder_stores_each_call(cache):
    @cached
    def count_paths(n):
        return n if n < 2 else count_paths(n - 1) + count_paths(n - 2)

    assert (count_paths(10), cache.stats().builds) == (55, 11)


def test_method_is_keyed_by_its_instance():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @cached
        def scale(self, x):
            return x * self.factor

    assert [Scaler(factor).scale(2) for factor in (2, 3)] == [4, 6]


def test_result_may_hold_more_code_than_a_key_can(cache):
    build = cached(lambda size: {"kernel": Binary("k", bytes(size))})
    assert len(build(2 * MAX_BYTES)["kernel"].code) == 2 * MAX_BYTES
    [entry] = cache.entries()
    assert entry.size_bytes > 2 * MAX_BYTES


def test_miss_and_hit_return_equal_values(cache):
    build = cached(lambda: [1, None, {"a": b"code"}])
    assert build() == build() == (1, None, {"a": b"code"})


def test_failure_is_not_stored(cache):
    with pytest.raises(ZeroDivisionError):
        cached(lambda x: 1 / x)(0)
    assert cache.entries() == []


def test_kept_result_survives_clear(app, cache):
    app.tune((4,)), app.build(app.Tile(1))
    cache.clear()
    assert [entry.label for entry in cache.entries()] == ["app.tune((4,))"]


def test_miss_without_compiling_names_what_changed(app, monkeypatch):
    app.build(app.Tile(1))
    app.helpers.FACTOR = 3
    monkeypatch.setenv("PRIMKEY_NO_COMPILE", "1")
    with pytest.raises(CompileDisabledError, match=r"helpers.FACTOR'\]: cached '2', requested '3'"):
        app.build(app.Tile(1))


def test_module_that_is_found_only_during_the_build_raises(project, monkeypatch, cache):
    project.write_file("plugins/late_plugin.py", "VALUE = 1")
    monkeypatch.setattr(sys, "path", [*sys.path])

    @cached
    def build(path):
        sys.path.append(path)
        import late_plugin

        return late_plugin.VALUE

    with pytest.raises(FingerprintError, match="imports late_plugin, which is found only while"):
        build(os.fspath(project.path / "plugins"))
    del sys.modules["late_plugin"]
    assert cache.entries() == []


def test_result_whose_class_the_builder_imports_is_a_hit(directory):
    script = """
        @cached
        def select_dtype():
            import numpy
            return numpy.dtype("f2")

        print(repr(select_dtype()), default_cache().stats().builds)
    """
    outputs = [run_script(script, PRIMKEY_CACHE_DIR=directory) for _ in range(2)]
    assert outputs == ["dtype('float16') 1"] * 2


@pytest.mark.parametrize(
    "decorator",
    [
        *("functools.cache", "njit", "numba.njit", "numba.njit('i8(i8)')", "register_jitable"),
        *("numba.vectorize", "numba.vectorize(['i8(i8)'], identity=0)"),
    ],
)
def test_helper_does_not_reuse_what_it_memoized_for_an_earlier_global(project, decorator):
    inner = "functools.cache" if decorator == "functools.cache" else "numba.njit"
    project.write(
        app=f"""
        import functools, numba
        from numba.extending import register_jitable
        from primkey.primitives.cache import cached, njit

        FACTOR = 2
        scale = {decorator}(lambda x: x * FACTOR)
        call_scale = {inner}(lambda x: scale(x))
        build = cached(lambda x: (call_scale(x), int(scale(x))))
        """
    )
    app = project.load()
    assert app.call_scale(1) == 2
    assert [app.build(1) for app.FACTOR in (3, 4)] == [(3, 3), (4, 4)]


def test_singleton_that_reads_no_global_survives_a_miss(project):
    project.write(
        app="""
        import functools
        from primkey.primitives.cache import cached

        @functools.cache
        def get_registry():
            return {}

        build = cached(lambda: len(get_registry()))
        """
    )
    app = project.load()
    registry = app.get_registry()
    app.build()
    assert app.get_registry() is registry


def test_gpu_kernel_is_compiled_again_for_a_rebound_global_or_another_target(project, cache):
    pytest.importorskip("numba_cuda_mlir")
    project.write(
        app="""
        from numba_cuda_mlir import cuda, types
        from primkey.primitives.cache import cached

        FACTOR = 2
        scale = cuda.jit(device=True)(lambda x: x * FACTOR)

        @cuda.jit
        def kernel(x):
            x[0] = scale(x[0])

        @cached
        def build(target):
            return cuda.compile_cubin(kernel, types.void(types.CPointer(types.int64)), chip=target)
        """
    )
    app = project.load()
    calls = [(2, "sm_100"), (3, "sm_100"), (3, "sm_120"), (2, "sm_100")]
    cubins = [app.build(target) for app.FACTOR, target in calls]
    assert (len(set(cubins)), cubins[3], cache.stats().builds) == (3, cubins[0], 3)


def test_strings_in_reach_are_not_stored(project, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    project.write(
        app="""
        import os, pathlib, types
        from primkey.primitives.cache import cached

        TOKEN = "secret"
        CONFIG = types.SimpleNamespace(keys={TOKEN: [b"secret", pathlib.Path(TOKEN)]})

        def make_builder(password):
            def build(rows, token=TOKEN):
                return len((password, TOKEN, CONFIG, os.environ["TOKEN"], "secret")) * rows

            return cached(build)
        """
    )
    assert project.load().make_builder("secret")(2) == 10
    assert cache.export_bundle(tmp_path / "bundle").entries == 1
    assert b"secret" not in (tmp_path / "bundle").read_bytes()
