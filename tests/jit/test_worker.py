"""Compiling survives Ctrl-C, fork and crashes, and does not change the caller's process."""

import os
import sys
import time
from pathlib import Path

import pytest
from cache.support import wait_for_output
from jit.support import PRELUDE, append_text, run_script, start_script, stub_compiler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

IGNORE_FORK_WARNING = ("-W", "ignore:This process:DeprecationWarning")


@pytest.fixture
def pid_compiler(copied_package):
    """A package whose compiler returns its pid. With 8-byte items it waits for a file, `resume`."""
    body = f"""
        if key.kernel.item_bytes == 8:
            print("compiling 8 bytes", file=sys.stderr, flush=True)
            open({str(copied_package / "started")!r}, "w").close()
            while not os.path.exists({str(copied_package / "resume")!r}):
                time.sleep(0.01)
        return b"%d" % os.getpid()
    """
    stub_compiler(copied_package, body)
    return copied_package


def wait_for_exit(pid, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return
        except (FileNotFoundError, ProcessLookupError):
            return
        time.sleep(0.01)
    pytest.fail(f"process {pid} is still running")


def test_compiling_leaves_the_process_unchanged(directory):
    script = """
        import gc, warnings
        import numpy as np
        from primkey.primitives import rms_norm

        def get_state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            hooks = [*sys.meta_path, *sys.path_hooks, sys.excepthook]
            return handlers, hooks, list(warnings.filters), dict(os.environ), threading.enumerate()

        before = get_state()
        gc.disable = gc.enable = None
        rms_norm(np.ones((2, 8), "f"))
        print(get_state() == before, "numba" in sys.modules)
    """
    options = ("-X", "dev")  # which would report an unclosed socket
    assert run_script(script, options=options, PRIMKEY_CACHE_DIR=directory) == "True False"


def test_threads_share_one_worker_that_is_reaped_at_exit(pid_compiler):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        make_key()
        pids = set(map(int, ThreadPoolExecutor(4).map(compile_key, [1, 2, 4] * 3)))
        assert list(pids) == list_children()
        print(*pids)
    """
    assert not os.path.exists(f"/proc/{run_script(script, pid_compiler)}")


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), signal.SIGKILL)", "sys.exit()"])
def test_busy_worker_exits_with_its_parent(pid_compiler, ending):
    script = f"""
        print(int(compile_key()), flush=True)
        threading.Thread(target=compile_key, args=[8], daemon=True).start()
        wait_until((PACKAGE / "started").exists)
        {ending}
    """
    output, errors = start_script(script, pid_compiler).communicate(timeout=100)
    assert errors == ""
    wait_for_exit(int(output))


def test_worker_inherits_no_pipe(pid_compiler):
    script = """
        reader, writer = os.pipe()
        os.set_inheritable(writer, True)
        os.set_blocking(reader, False)
        assert int(compile_key()) != os.getpid()
        os.close(writer)
        print(os.read(reader, 1))
    """
    assert run_script(script, pid_compiler) == "b''"


def test_compiler_output_is_not_shown(copied_package):
    stub_compiler(copied_package, "for fd in 1, 2: os.write(fd, b'x' * 10**6)\nreturn b'code'")
    assert run_script("print(compile_key())", copied_package) == "b'code'"


def test_call_after_ctrl_c_at_any_stage_gives_the_result(directory):
    script = """
        import numpy as np
        from primkey.primitives import rms_norm

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        x, interrupt_count = np.full((2, 8), -3, "f"), 0
        for delay_s in (0.002 * 1.4**step for step in range(20)):
            timer = threading.Timer(delay_s, os.killpg, [0, signal.SIGINT])
            try:
                timer.start()
                rms_norm(x)
                timer.join()
            except KeyboardInterrupt:
                interrupt_count += 1
            timer.join()
        print(rms_norm(x).mean().round(3), interrupt_count > 10, len(list_children()) <= 1)
    """
    assert (
        wait_for_output(start_script(script, PRIMKEY_CACHE_DIR=directory), 250)[0]
        == "-1.0 True True"
    )


def test_interrupted_import_of_a_dependency_can_be_repeated(copied_package):
    (library := copied_package.parents[1] / "library").mkdir()
    (library / "core.py").write_text("VALUE = 7\n")
    source = """
        import os
        from .core import VALUE
        if os.environ.pop("INTERRUPT", None):
            raise KeyboardInterrupt
        core.VALUE
    """
    append_text(library / "__init__.py", source)
    (copied_package / "lazy.py").write_text("from library import VALUE\n")
    script = """
        try:
            import primkey.primitives.lazy
        except KeyboardInterrupt:
            from primkey.primitives.lazy import VALUE
            print(VALUE)
    """
    assert run_script(script, copied_package, INTERRUPT=1) == "7"


def test_ctrl_c_that_the_program_handles_does_not_reach_the_worker(pid_compiler):
    script = """
        signal.signal(signal.SIGINT, lambda *_: (PACKAGE / "resume").touch())
        def interrupt():
            wait_until((PACKAGE / "started").exists)
            os.killpg(0, signal.SIGINT)
        pid = compile_key()
        threading.Thread(target=interrupt).start()
        print(compile_key(8) == pid, [int(pid)] == list_children())
    """
    assert run_script(script, pid_compiler) == "True True"


def test_child_forked_during_a_build_compiles_with_its_own_worker(pid_compiler):
    script = """
        import gc
        from concurrent.futures import ThreadPoolExecutor

        pid = compile_key()
        build = ThreadPoolExecutor().submit(compile_key, 8)
        wait_until((PACKAGE / "started").exists)
        print(run_in_fork(lambda: compile_key() != pid and gc.isenabled()))
        (PACKAGE / "resume").touch()
        print(build.result() == compile_key() == pid)
    """
    assert run_script(script, pid_compiler, options=IGNORE_FORK_WARNING) == "0\nTrue"


def test_child_forked_at_any_stage_of_a_first_call_gets_the_result(directory):
    script = """
        import numpy as np
        from primkey.primitives import rms_norm

        def is_correct():
            return rms_norm(np.full((2, 8), -3, "f")).mean().round(3) == -1

        threading.Thread(target=is_correct).start()
        pids = []
        for step in range(8):
            time.sleep(0.002 * 2**step)
            if not (pid := os.fork()):
                signal.alarm(120)
                os._exit(0 if is_correct() else 1)
            pids.append(pid)
        print({os.waitpid(pid, 0)[1] for pid in pids})
    """
    assert run_script(script, options=IGNORE_FORK_WARNING, PRIMKEY_CACHE_DIR=directory) == "{0}"


def test_child_forked_during_a_lazy_import_repeats_it(copied_package):
    source = """
        import __main__, os
        if os.getpid() == __main__.parent_pid:
            __main__.started.set()
            __main__.resume.wait()
        VALUE = 7
    """
    append_text(copied_package / "lazy.py", source)
    script = """
        def read_value():
            from primkey.primitives.lazy import VALUE
            return VALUE

        parent_pid, started, resume = os.getpid(), threading.Event(), threading.Event()
        threading.Thread(target=read_value).start()
        started.wait()
        print(run_in_fork(read_value))
        resume.set()
    """
    assert run_script(script, copied_package, options=IGNORE_FORK_WARNING) == "0"


def test_child_forked_while_a_record_is_resolved_can_build_keys():
    script = """
        from primkey.serial import record

        def resolve_slowly():
            started.set()
            fork_requested.wait()
            return int

        @record("tests.Slow")
        class Slow:
            value: "resolve_slowly()"

        started, fork_requested = threading.Event(), threading.Event()
        os.register_at_fork(before=fork_requested.set)
        threading.Thread(target=Slow, args=[1]).start()
        started.wait()
        print(run_in_fork(make_key))
    """
    assert run_script(script, options=IGNORE_FORK_WARNING) == "0"


def test_killed_worker_gives_an_error_with_its_output_and_is_replaced(pid_compiler):
    script = """
        from primkey.primitives.cache import BuildError

        def kill_worker():
            wait_until((PACKAGE / "started").exists)
            os.kill(pid, signal.SIGKILL)

        pid = int(compile_key())
        threading.Thread(target=kill_worker).start()
        try:
            compile_key(8)
        except BuildError as error:
            print(error)
        assert [int(compile_key())] == list_children()
    """
    output = run_script(script, pid_compiler)
    assert "was killed by signal 9" in output
    assert output.endswith("compiling 8 bytes")


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"])
def test_worker_killed_while_idle_is_replaced_silently(pid_compiler, handler):
    script = f"""
        signal.signal(signal.SIGCHLD, signal.{handler})
        os.kill(pid := int(compile_key()), signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        print([int(compile_key())] == list_children())
    """
    assert run_script(script, pid_compiler) == "True"


def test_missing_cuda_extra_raises_device_error(copied_package):
    (copied_package.parents[1] / "numba_cuda_mlir.py").write_text("raise ImportError('absent')")
    script = """
        from primkey.primitives import DeviceError
        try:
            compile_key(target="sm_90")
        except DeviceError as error:
            print(error)
    """
    assert run_script(script, copied_package).endswith("`cuda` extra: absent")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_daemonic_multiprocessing_worker_can_compile(pid_compiler, tmp_path, method):
    (tmp_path / "site" / "task.py").write_text(PRELUDE)
    script = f"""
        import multiprocessing, task
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            print(int(pool.apply(task.compile_key)) not in (pool.apply(os.getpid), os.getpid()))
    """
    assert run_script(script, pid_compiler) == "True"


def test_script_without_a_main_guard_runs_once(pid_compiler, tmp_path):
    (path := tmp_path / "script.py").write_text(f"{PRELUDE}\nprint('running')\ncompile_key()")
    script = f"os.execv(sys.executable, [sys.executable, {str(path)!r}])"
    assert run_script(script, pid_compiler) == "running"


def test_closed_standard_streams_do_not_disturb_the_worker(pid_compiler):
    script = """
        output = os.dup(1)
        make_key()
        os.closerange(0, 3)
        os.write(output, b"%d" % ([int(compile_key())] == list_children()))
    """
    assert run_script(script, pid_compiler) == "1"


@pytest.fixture(scope="module")
def expected_code():
    return run_script("print(compile_key().hex())")


def test_interpreter_options_do_not_change_the_code(expected_code):
    script = f"sys.path += {sys.path!r}\nprint(compile_key().hex())"
    assert run_script(script, options=("-I", "-S", "-OO")) == expected_code


def test_working_directory_and_import_path_do_not_change_the_code(expected_code, tmp_path):
    for name in ("numba", "cffi", "traceback", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / ".numba_config.yaml").write_text("disable_jit: 1\nboundscheck: 1\n")
    script = """
        make_key()
        sys.path[:] = [entry for entry in sys.path if entry and "site-packages" not in entry]
        print(compile_key().hex())
    """
    variables = {"LLVMLITE_ENABLE_IR_LAYER_TYPED_POINTERS": 0, "NUMBA_DUMP_IR": 1}
    assert run_script(script, cwd=tmp_path, **variables) == expected_code


def test_warm_start_imports_no_subprocess_modules(session_cache_directory):
    script = """
        import numpy as np
        from primkey.primitives import rms_norm

        rms_norm(np.ones((2, 8), "f"))
        print({"numba", "subprocess", "multiprocessing", "socket"} & set(sys.modules))
    """
    run_script(script, PRIMKEY_CACHE_DIR=session_cache_directory)
    assert run_script(script, PRIMKEY_CACHE_DIR=session_cache_directory) == "set()"
