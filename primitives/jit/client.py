"""Compiles kernel keys in a subprocess, so that compiling does not change the caller's process."""

import builtins
import os
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from primkey import serial
from primkey.primitives import errors
from primkey.primitives.cache import BuildError
from primkey.primitives.keys import CpuTarget, KernelKey

from . import snapshot, toolchain, versions
from .worker_process import WorkerProcess


class CompilerClient:
    """Owns one worker for each device, started on first use. Concurrent callers are serialized."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the workers and the lock, which in a forked child belong to the parent."""
        self._lock = threading.RLock()
        self._idle_workers: dict[str, WorkerProcess] = {}

    def compile_kernel(self, key: KernelKey) -> bytes:
        """Return the object file or cubin of `key`.

        Raises `BuildError` if the worker dies, or has other sources or versions than `key` names.
        """
        device = "cpu" if isinstance(key.target, CpuTarget) else "gpu"
        if key.sources != (digest := toolchain.get_source_digest(device)):
            raise BuildError(f"key.sources is {key.sources}, but this process has sources {digest}")
        with self._lock:
            # Only a worker that succeeds is reused: after an error or Ctrl-C its state is unknown.
            worker = self._idle_workers.pop(device, None) or WorkerProcess()
            try:
                if not worker.is_running():
                    worker.stop()
                    worker = WorkerProcess()
                    worker.start(_build_setup(device))
                code = _read_reply(key, worker.send_request({"key": serial.serialize(key).hex()}))
                self._idle_workers.setdefault(device, worker)
                return code
            finally:
                if self._idle_workers.get(device) is not worker:
                    worker.stop()

    def close(self) -> None:
        """Stop the workers. A later call starts new ones."""
        with self._lock:
            while self._idle_workers:
                self._idle_workers.popitem()[1].stop()


@cache
def _build_setup(device: str) -> dict[str, Any]:
    """Return the worker's first message, with every primkey module that it may import."""
    names = (*toolchain.list_kernel_modules(device), *toolchain.UNHASHED_MODULES)
    sources = {name: snapshot.SOURCES[name] for name in names}
    sources |= snapshot.read_package(serial.__name__, serial.__path__[0])
    program = snapshot.SOURCES[f"{__package__}.worker"]
    return {
        "program": program.text.decode("latin-1"),
        "program_path": program.path,
        "device": device,
        "compiler_module": toolchain.COMPILER_MODULES[device],
        "key_module": KernelKey.__module__,
        "versions_module": versions.__name__,
        "library_path": toolchain.get_library_path(),
        "sources": {
            name: {
                "path": source.path,
                "is_package": source.is_package,
                "text": source.text.decode("latin-1"),
            }
            for name, source in sources.items()
        },
    }


def _read_reply(key: KernelKey, reply: dict[str, Any]) -> bytes:
    if reply["versions"] != dict(key.toolchain):
        raise BuildError(
            f"the compiler's versions are {reply['versions']}, but this process found "
            f"{dict(key.toolchain)} when it began; restart the process. If this error remains, "
            "sys.path has metadata of a version that is not installed"
        )
    if "error" in reply:
        error = _rebuild_error(*reply["error"])
        error.add_note(f"In the compiler process:\n{reply['traceback']}")
        raise error
    return bytes.fromhex(reply["code"])


def _rebuild_error(module_name: str, type_name: str, message: str) -> Exception:
    """Return an error of the same type if that is built in or primkey's, else a `BuildError`."""
    module = {"builtins": builtins, errors.__name__: errors}.get(module_name)
    error_type = getattr(module, type_name, None)
    if isinstance(error_type, type) and issubclass(error_type, Exception):
        with suppress(TypeError):  # its constructor takes more than a message
            return error_type(message)
    return BuildError(f"{type_name}: {message}")


DEFAULT_CLIENT = CompilerClient()
os.register_at_fork(after_in_child=DEFAULT_CLIENT.reset)
