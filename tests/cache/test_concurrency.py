"""Callers of one key share one build, and a killed or stopped builder blocks no caller."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cache.support import (
    TESTS_DIRECTORY,
    Key,
    fail_if_called,
    run_script,
    start_script,
    wait_for_output,
)

from primkey.primitives.cache import build_lock

# Prints "building", then reads a line: "fail" raises, and any other text becomes the payload.
BUILDER = """
    def build():
        print("building", flush=True)
        command = input()
        if command == "fail":
            raise ValueError("no such instruction")
        return command.encode()

    try:
        print(KernelCache(sys.argv[1]).get_or_build(Key(1), build))
    except ValueError as error:
        print(error)
"""
# Prints "waiting" once it has opened the builder's heartbeat file and begins to poll.
WAITER = """
    from primkey.primitives.cache import build_lock

    def sleep(seconds, sleep=time.sleep):
        print("waiting", flush=True)
        time.sleep = sleep

    time.sleep = sleep
    try:
        print(KernelCache(sys.argv[1]).get_or_build(Key(1), lambda: b"from a waiter"))
    except BuildError as error:
        print(error)
"""


@pytest.fixture
def start_process(directory):
    """A function that starts a script on the cache and waits for its first line of output."""
    processes = []

    def start_and_wait(ready_line, script):
        processes.append(process := start_script(script, directory))
        assert process.stdout.readline() == f"{ready_line}\n"
        return process

    yield start_and_wait
    for process in processes:
        process.kill()
        with process:
            pass


def send_command(builder, command):
    builder.stdin.write(f"{command}\n")
    builder.stdin.flush()


def call_from_four_threads(call):
    barrier = threading.Barrier(4)

    def call_after_barrier():
        barrier.wait()
        return call()

    with ThreadPoolExecutor(4) as pool:
        return [pool.submit(call_after_barrier) for _ in range(4)]


def track_callers(single_flight):
    """Return a function that blocks until four calls have joined a flight of `single_flight`."""
    all_joined = threading.Event()
    callers = set()

    class TrackedFlights(dict):
        def setdefault(self, key, own_flight):
            flight = super().setdefault(key, own_flight)
            callers.add(own_flight)
            if len(callers) == 4:
                all_joined.set()
            return flight

    def wait_for_callers():
        assert all_joined.wait(timeout=30), f"expected 4 callers, got {len(callers)}"

    single_flight._flights = TrackedFlights()
    return wait_for_callers


def test_threads_share_one_build_and_one_load(cache):
    calls = []
    wait_for_callers = track_callers(cache._loads)

    def build_payload():
        calls.append("build")
        wait_for_callers()
        return b"code"

    futures = call_from_four_threads(
        lambda: cache.load(Key(1), build_payload, lambda payload: calls.append("load") or object())
    )
    assert calls == ["build", "load"]
    assert len({id(future.result().value) for future in futures}) == 1
    assert sorted(future.result().outcome for future in futures) == ["built"] + ["memory"] * 3


def test_failed_build_reaches_every_thread_and_is_not_cached(cache):
    wait_for_callers = track_callers(cache._builds)

    def build_payload():
        wait_for_callers()
        raise ValueError("no such instruction")

    futures = call_from_four_threads(lambda: cache.get_or_build(Key(1), build_payload))
    assert [str(future.exception()) for future in futures] == ["no such instruction"] * 4
    assert cache.stats().failed_builds == 1
    assert cache.get_or_build(Key(1), lambda: b"code") == b"code"


def test_interrupted_thread_leaves_the_build_to_another(cache):
    builds = []
    wait_for_callers = track_callers(cache._builds)

    def build_payload():
        builds.append(1)
        wait_for_callers()
        if len(builds) == 1:
            raise SystemExit
        return b"code"

    futures = call_from_four_threads(lambda: cache.get_or_build(Key(1), build_payload))
    assert [future.result() for future in futures if not future.exception()] == [b"code"] * 3
    assert len(builds) == 2


def test_different_keys_build_at_the_same_time(cache):
    both_building = threading.Barrier(2, timeout=30)

    def build_key(width):
        return cache.get_or_build(Key(width), lambda: bytes([both_building.wait()]))

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(build_key, (1, 2))) == {b"\0", b"\1"}


def test_build_may_use_other_keys_but_not_its_own(cache):
    assert cache.get_or_build(Key(1), lambda: cache.get_or_build(Key(2), lambda: b"x")) == b"x"
    with pytest.raises(RecursionError, match="the key it is building"):
        cache.get_or_build(Key(3), lambda: cache.get_or_build(Key(3), fail_if_called))


def test_processes_wait_for_one_build(cache, directory, start_process):
    builder = start_process("building", BUILDER)
    waiters = [start_process("waiting", WAITER) for _ in range(3)]
    send_command(builder, "code")
    assert [wait_for_output(process)[0] for process in (builder, *waiters)] == ["b'code'"] * 4
    assert (cache.stats().builds, cache.stats().hits, cache.stats().misses) == (1, 3, 1)
    assert sorted(os.listdir(directory / "state")) == ["counters.pkstate", "ledger.pkstate"]


def test_failed_build_reaches_waiting_processes_and_is_not_cached(cache, start_process):
    builder = start_process("building", BUILDER)
    waiters = [start_process("waiting", WAITER) for _ in range(2)]
    send_command(builder, "fail")
    assert wait_for_output(builder)[0] == "no such instruction"
    for waiter in waiters:
        assert wait_for_output(waiter)[0].endswith(
            "in another process: ValueError: no such instruction"
        )
    assert cache.get_or_build(Key(1), lambda: b"code") == b"code"


def test_damaged_heartbeat_file_is_not_read_as_a_build_error(cache, directory, start_process):
    builder = start_process("building", BUILDER)
    next(directory.glob("state/*.pkpulse")).write_bytes(b"junk" * 100)
    waiter = start_process("waiting", WAITER)
    send_command(builder, "code")
    assert wait_for_output(waiter)[0] == "b'code'"


def test_killed_builder_leaves_the_build_to_a_waiter(start_process):
    builder, waiter = start_process("building", BUILDER), start_process("waiting", WAITER)
    builder.kill()
    assert wait_for_output(waiter, timeout_s=30)[0] == "b'from a waiter'"


def test_forked_child_does_not_hold_the_lock_of_a_killed_builder(cache, start_process, monkeypatch):
    script = """
        def build():
            if os.fork() == 0:
                print("forked", flush=True)
            sys.stdin.read()
            os._exit(0)

        KernelCache(sys.argv[1]).get_or_build(Key(1), build)
    """
    builder = start_process("forked", script)
    builder.kill()
    builder.wait()
    monkeypatch.setattr(time, "sleep", fail_if_called)
    assert cache.get_or_build(Key(1), lambda: b"code") == b"code"


def test_miss_installs_no_audit_hook(directory):
    script = """
        events = []
        sys.addaudithook(lambda event, arguments: events.append(event))
        KernelCache(sys.argv[1]).get_or_build(Key(1), bytes)
        print(events.count("sys.addaudithook"))
    """
    assert run_script(script, directory) == "0"


def test_killed_builder_does_not_make_a_later_caller_wait(cache, start_process, monkeypatch):
    builder = start_process("building", BUILDER)
    builder.kill()
    builder.wait()
    monkeypatch.setattr(time, "sleep", fail_if_called)
    assert cache.get_or_build(Key(1), lambda: b"code") == b"code"


def test_stopped_builder_times_out_and_can_still_finish(cache, start_process, monkeypatch):
    builder = start_process("building", BUILDER)
    builder.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(build_lock, "HEARTBEAT_TIMEOUT_S", 0.5)
    monkeypatch.setattr(build_lock, "MAX_WAIT_S", 1e6)
    assert cache.get_or_build(Key(1), lambda: b"code") == b"code"
    builder.send_signal(signal.SIGCONT)
    send_command(builder, "code")
    assert wait_for_output(builder)[0] == "b'code'"


def test_slow_builder_with_a_heartbeat_is_waited_for(cache, start_process, monkeypatch):
    builder = start_process("building", BUILDER)
    monkeypatch.setattr(build_lock, "HEARTBEAT_TIMEOUT_S", 1.5)
    threading.Timer(2, send_command, (builder, "slow code")).start()
    assert cache.get_or_build(Key(1), fail_if_called) == b"slow code"


def test_builder_that_never_ends_times_out(cache, start_process, monkeypatch):
    start_process("building", BUILDER)
    monkeypatch.setattr(build_lock, "MAX_WAIT_S", 0.2)
    assert cache.get_or_build(Key(1), lambda: b"code") == b"code"


def make_failing_flock_script(code):
    return f"""
    import errno, fcntl
    def fail(*args):
        raise OSError(errno.{code}, "no locks")
    fcntl.flock = fcntl.lockf = fail
    """


def test_two_writers_succeed_where_locks_do_not_work(cache, start_process):
    writers = [
        start_process("building", make_failing_flock_script("ENOLCK") + BUILDER) for _ in range(2)
    ]
    for writer in writers:
        send_command(writer, "code")
    assert [wait_for_output(writer)[0] for writer in writers] == ["b'code'"] * 2
    assert cache.get(Key(1)) == b"code"


def test_file_system_without_flock_returns_the_payload_when_warnings_are_errors(directory):
    script = make_failing_flock_script("ENOSYS") + WAITER
    assert run_script(script, directory, PYTHONWARNINGS="error::UserWarning").endswith(
        "b'from a waiter'"
    )


def test_killed_builder_blocks_nobody_on_a_file_system_without_flock(directory, start_process):
    builder = start_process("building", make_failing_flock_script("ENOSYS") + BUILDER)
    builder.kill()
    builder.wait()
    later = start_script(make_failing_flock_script("ENOSYS") + WAITER, directory)
    assert wait_for_output(later, timeout_s=30)[0].endswith("b'from a waiter'")


def test_racing_processes_get_correct_results_while_killed_and_files_damaged():
    race = [
        TESTS_DIRECTORY / "benchmarks" / "cache.py",
        "race",
        "--processes",
        "6",
        "--seconds",
        "1",
    ]
    done = subprocess.run([sys.executable, *race], capture_output=True, text=True, timeout=120)
    assert "wrong: 0, raised: 0, hung: 0, crashed: 0" in done.stdout, done.stderr


def test_child_forked_during_a_build_does_not_wait_for_a_thread_it_lacks(directory):
    script = """
        import threading
        cache, building = KernelCache(sys.argv[1]), threading.Event()
        forked = threading.Event()
        build = lambda: building.set() or forked.wait() and b"code"
        threading.Thread(target=cache.load, args=(Key(1), build, len)).start()
        building.wait()
        if os.fork() == 0:
            print(cache.load(Key(1), build, len).value, flush=True)
            os._exit(0)
        forked.set()
        os.wait()
    """
    assert run_script(script, directory) == "4"
