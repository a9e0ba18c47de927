"""Serializes the builds of one key across processes.

The lock is only an optimization: writes are atomic, so the caller builds without it whenever
locking fails. The operating system releases the lock of a killed builder. A stopped builder keeps
it, so a builder also touches a heartbeat file, and waiters time out when its mtime stops changing.
A failed builder unlinks that file and writes its error into it: current waiters hold the file open
and read the error, and later callers find no file.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import xxhash

from .errors import BuildError, UntrustedError
from .file_lock import FileLock
from .files import FILE_MODE, open_descriptor, try_remove_file
from .store import HEARTBEAT_SUFFIX, LOCK_SUFFIX, Store

POLL_INTERVAL_S = 0.02
HEARTBEAT_INTERVAL_S = 0.25
HEARTBEAT_TIMEOUT_S = 4.0
MAX_WAIT_S = 120.0
_MAX_ERROR_BYTES = 4096
_CHECKSUM_BYTES = 16


@contextmanager
def hold_build_lock(store: Store, digest: str) -> Iterator[None]:
    """Wait for other builders of `digest`. The body must repeat the lookup before it builds."""
    path_stem = os.path.join(store.state_path, digest)
    with ExitStack() as cleanup:
        heartbeat_fd = None
        with suppress(OSError, UntrustedError):
            store.create_directories()
            lock = FileLock(path_stem + LOCK_SUFFIX)
            cleanup.callback(lock.release_lock)  # first, so that Ctrl-C cannot leave the lock held
            if _wait_for_lock(lock, path_stem + HEARTBEAT_SUFFIX):
                heartbeat_fd = cleanup.enter_context(_run_heartbeat(path_stem + HEARTBEAT_SUFFIX))
        try:
            yield
        except Exception as error:
            if heartbeat_fd is not None and try_remove_file(path_stem + HEARTBEAT_SUFFIX):
                error_message = f"{type(error).__name__}: {error}".encode(errors="replace")
                with suppress(OSError):
                    os.write(heartbeat_fd, _add_checksum(error_message[:_MAX_ERROR_BYTES]))
            raise


def _wait_for_lock(lock: FileLock, heartbeat_path: str) -> bool:
    """Acquire `lock`. Return False after `HEARTBEAT_TIMEOUT_S` of silence or `MAX_WAIT_S`."""
    start_time = last_heartbeat_time = time.monotonic()
    heartbeat_fd = last_mtime_ns = None
    with ExitStack() as cleanup:
        while True:
            lock.try_acquire()
            if heartbeat_fd is not None and (error_message := _read_build_error(heartbeat_fd)):
                short_digest = os.path.basename(heartbeat_path)[:8]
                raise BuildError(
                    f"the build of {short_digest} failed in another process: {error_message}"
                )
            if lock.is_locked:
                return True
            now = time.monotonic()
            # Reopening makes NFS refresh the mtime, and finds a new holder's file.
            with (
                suppress(FileNotFoundError),
                open_descriptor(heartbeat_path, os.O_RDONLY) as current_fd,
            ):
                if (mtime_ns := os.fstat(current_fd).st_mtime_ns) != last_mtime_ns:
                    last_mtime_ns = mtime_ns
                    last_heartbeat_time = now
                    cleanup.close()
                    heartbeat_fd = os.dup(current_fd)
                    cleanup.callback(os.close, heartbeat_fd)
            if now - last_heartbeat_time > HEARTBEAT_TIMEOUT_S or now - start_time > MAX_WAIT_S:
                return False
            time.sleep(POLL_INTERVAL_S)


def _add_checksum(error_message: bytes) -> bytes:
    return xxhash.xxh3_128_digest(error_message) + error_message


def _read_build_error(heartbeat_fd: int) -> str:
    """Return a failed builder's error message, or "" if the file holds no valid checksum."""
    data = os.pread(heartbeat_fd, _CHECKSUM_BYTES + _MAX_ERROR_BYTES, 0)
    error_message = data[_CHECKSUM_BYTES:]
    return error_message.decode(errors="replace") if data == _add_checksum(error_message) else ""


@contextmanager
def _run_heartbeat(path: str) -> Iterator[int]:
    """Touch `path` periodically from a thread, yield its descriptor, and remove it on exit."""
    stop_event = threading.Event()

    def touch_until_stopped() -> None:
        with suppress(OSError):
            while not stop_event.wait(HEARTBEAT_INTERVAL_S):
                os.utime(path)

    heartbeat_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, FILE_MODE)
    thread = threading.Thread(
        target=touch_until_stopped, name="primkey-build-heartbeat", daemon=True
    )
    try:
        with suppress(RuntimeError):  # no thread can start, as at interpreter exit
            thread.start()
        yield heartbeat_fd
    finally:
        stop_event.set()
        try_remove_file(path)
        with suppress(OSError):
            os.close(heartbeat_fd)
        if thread.is_alive():
            thread.join()  # or a fork right after the build would warn of a second thread
