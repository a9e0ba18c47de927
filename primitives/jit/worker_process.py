"""Starts a compiler subprocess, exchanges messages with it, and stops it."""

import atexit
import fcntl
import json
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from primkey.primitives.cache import BuildError

_POLL_MS = 200
_MAX_OUTPUT_BYTES = 8192
# Closes inherited descriptors, which could keep the reader of a pipe waiting, and runs `worker.py`.
_BOOTSTRAP = (
    "import json, os, sys; "
    "os.closerange(3, max(map(int, os.listdir('/dev/fd'))) + 1); "
    "setup = json.loads(sys.stdin.buffer.readline()); "
    "exec(compile(setup['program'].encode('latin-1'), setup['program_path'], 'exec')); "
    "serve_requests(setup)"
)
# Only variables that locate files are inherited, so that no setting can change machine code.
_INHERITED_VARIABLES = ("PATH", "HOME", "TMPDIR", "LANG", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")
_INHERITED_PREFIXES = ("LD_", "DYLD_", "NIX_LD", "LC_")
_INHERITED_PYTHON_VARIABLES = ("PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONUSERBASE")
_FIXED_VARIABLES = {
    "PYTHONHASHSEED": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",  # compiling needs no GPU, and a context would take its memory
}

_running: set["WorkerProcess"] = set()


class WorkerProcess:
    """One subprocess that runs `worker.py`. It serves one thread at a time."""

    def __init__(self) -> None:
        self._pids: list[int] = []  # empty before the start and after the exit
        self._sockets: list[socket.socket] = []
        self._unsent = b""
        self._output = b""
        self._exit_reason = "exited"
        self.is_idle = False

    def start(self, setup: dict[str, Any]) -> None:
        """Spawn the process. `setup` is sent with the first request."""
        _running.add(self)
        # multiprocessing clears the exit handlers of a forked child.
        atexit.unregister(_stop_idle_workers)
        atexit.register(_stop_idle_workers)
        self._unsent = _encode_message(setup | {"parent_pid": os.getpid()})
        self._channel, channel_peer = self._open_socket_pair()
        self._log, log_peer = self._open_socket_pair()
        # `subprocess.Popen` reads a pipe until EOF, so a fork in another thread can block it.
        spawn = partial(
            os.posix_spawn,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, peer.fileno(), descriptor)
                for descriptor, peer in enumerate((channel_peer, log_peer, log_peer))
            ],
            # Ctrl-C is for the parent to handle. It reaches the parent's whole process group.
            setpgroup=0,
            setsigmask=[signal.SIGINT],
        )
        command = _build_command()
        try:
            # No bytecode runs between the spawn and the append, so Ctrl-C cannot lose the pid.
            self._pids.extend(map(spawn, [command[0]], [command], [_build_environment()]))
        except OSError as error:
            raise BuildError(f"cannot start the compiler process {command[0]}: {error}") from error
        channel_peer.close()
        log_peer.close()

    def send_request(self, request: dict[str, Any]) -> dict[str, Any]:
        """Send `request` and return the reply. Raise `BuildError` if the process exits first."""
        self.is_idle = False
        unsent, self._unsent = memoryview(self._unsent + _encode_message(request)), b""
        received, self._output = bytearray(), b""
        poller = select.poll()
        poller.register(self._log, select.POLLIN)
        while not received.endswith(b"\n"):
            poller.register(self._channel, select.POLLOUT if unsent else select.POLLIN)
            poller.poll(_POLL_MS)
            # EOF is no reliable sign of an exit: a forked child may hold the other end.
            is_running = self.is_running()
            with suppress(BlockingIOError, ConnectionError):
                while chunk := self._log.recv(1 << 16):
                    self._output = (self._output + chunk)[-_MAX_OUTPUT_BYTES:]
            if not is_running:
                output = self._output.decode(errors="replace").strip()
                raise BuildError(
                    f"the compiler process {self._exit_reason}"
                    + (f"; its output was:\n{output}" if output else " and wrote no output")
                )
            with suppress(BlockingIOError, ConnectionError):
                if unsent:
                    unsent = unsent[self._channel.send(unsent, socket.MSG_NOSIGNAL) :]
                else:
                    received += self._channel.recv(1 << 20)
        self.is_idle = True
        reply: dict[str, Any] = json.loads(received)
        return reply

    def is_running(self) -> bool:
        """Return whether the process is alive, and reap it if it is not."""
        if self._pids:
            try:
                pid, status = os.waitpid(self._pids[0], os.WNOHANG)
            except ChildProcessError:  # the program reaped it, or ignores SIGCHLD
                self._pids.clear()
            else:
                if pid:
                    self._pids.clear()
                    self._exit_reason = _describe_exit(os.waitstatus_to_exitcode(status))
        return bool(self._pids)

    def stop(self) -> None:
        """Kill and reap the process. This may be called in any state, and more than once."""
        if self.is_running():
            with suppress(OSError):  # it is gone, or this process has changed its user
                for pid in self._pids:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
        self.detach()

    def detach(self) -> None:
        """Close this side's sockets and forget the process."""
        self._pids.clear()
        for each in self._sockets:
            each.close()
        _running.discard(self)

    def _open_socket_pair(self) -> list[socket.socket]:
        """Return the parent's non-blocking end and the worker's blocking end."""
        first, second = socket.socketpair()
        with first, second:
            for end in (first, second):
                # If the program has closed a standard stream, its number must stay free.
                descriptor = fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3)
                self._sockets.append(socket.socket(fileno=descriptor))
                self._sockets[-1].setblocking(end is second)
        return self._sockets[-2:]


def _encode_message(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    hint = ", as happens when memory runs out" if exit_code == -signal.SIGKILL else ""
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}{hint})"


def _build_command() -> list[str]:
    """Return the worker's command line. It never has -O, which would change numba's input."""
    executable = sys.executable or ""
    # In a program that embeds Python, such as uWSGI, `sys.executable` can name that program.
    interpreter = os.path.join(sys.exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    if not os.path.basename(executable).startswith("python") and os.path.exists(interpreter):
        executable = interpreter
    options = {"-S": sys.flags.no_site, "-s": sys.flags.no_user_site, "-B": sys.dont_write_bytecode}
    command = [executable, "-P", *(option for option, is_set in options.items() if is_set)]
    if sys.pycache_prefix:
        command += "-X", f"pycache_prefix={os.path.abspath(sys.pycache_prefix)}"
    return [*command, "-X", "faulthandler", "-c", _BOOTSTRAP, "primkey-compiler"]


def _build_environment() -> dict[str, str]:
    names: tuple[str, ...] = _INHERITED_VARIABLES
    if not sys.flags.ignore_environment:
        names += _INHERITED_PYTHON_VARIABLES
    return {
        name: value
        for name, value in os.environ.copy().items()
        if name in names or name.startswith(_INHERITED_PREFIXES)
    } | _FIXED_VARIABLES


def _stop_idle_workers() -> None:
    # A busy worker exits when this process does. Killing it would raise in its daemon thread.
    for worker in list(_running):
        if worker.is_idle:
            worker.stop()


def _detach_all_workers() -> None:
    for worker in list(_running):
        worker.detach()


os.register_at_fork(after_in_child=_detach_all_workers)
