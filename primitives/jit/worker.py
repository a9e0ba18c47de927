"""The main program of the compiler subprocess.

`worker_process.py` sends this file's text, so it imports only the standard library at the top.
Messages are lines of JSON on the socket that is standard input. The first has the sources and the
import path; each later one has a serialized key, and gets one reply.
"""

import gc
import importlib
import json
import linecache
import os
import select
import sys
import threading
import traceback
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from types import ModuleType
from typing import Any

# The compilers import these if they are installed, which takes seconds. No kernel needs them.
_BLOCKED_MODULES = ("scipy", "torch", "cupy", "yaml")
_PARENT_POLL_MS = 500


class _SourceImporter:
    """Imports primkey's modules from the text that the parent sent, and never from disk."""

    def __init__(self, sources: dict[str, dict[str, Any]]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "primkey":
            return None
        if source := self.sources.get(name):
            spec = ModuleSpec(name, self, origin=source["path"], is_package=source["is_package"])  # type: ignore[arg-type]
            spec.has_location = True
            return spec
        if any(other.startswith(f"{name}.") for other in self.sources):
            return ModuleSpec(name, None, is_package=True)
        # Not an ImportError, which the importing module could catch.
        raise RuntimeError(
            f"the compiler imports {name}, which the source digest does not cover; "
            "kernel code must import it with a `from ... import` statement"
        )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        path, text = source["path"], decode_source(source["text"].encode("latin-1"))
        # `inspect.getsource` reads this entry. Without an mtime it is never compared with the file.
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))


class _Compiler:
    """Compiles the keys of one device."""

    def __init__(self, setup: dict[str, Any]) -> None:
        self.setup = setup
        self.versions: dict[str, str] = {}
        self.module_count = 0

    def handle_request(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the machine code and the versions that built it, or else the error."""
        try:
            compiler = importlib.import_module(self.setup["compiler_module"])
            gc.freeze()
            from primkey.serial import deserialize

            key_type = importlib.import_module(self.setup["key_module"]).KernelKey
            key = deserialize(key_type, bytes.fromhex(request["key"]))
            return {"code": compiler.compile_kernel(key).hex(), "versions": self.read_versions()}
        except Exception as error:
            return {
                "error": [type(error).__module__, type(error).__name__, str(error)],
                "traceback": traceback.format_exc(),
                "versions": self.read_versions(),
            }

    def read_versions(self) -> dict[str, str]:
        """Return the library versions as of the last import. Later upgrades have had no effect."""
        if self.module_count != len(sys.modules):
            versions = importlib.import_module(self.setup["versions_module"])
            device = self.setup["device"]
            installed = versions.list_distributions(self.setup["library_path"])
            for name in versions.DISTRIBUTIONS[device]:
                # The metadata beside the imported package overrides any earlier on the path.
                directories = map(os.path.dirname, getattr(sys.modules.get(name), "__path__", ()))
                if version := versions.list_distributions(directories).get(name):
                    installed[name] = version
            self.versions = versions.select_versions(device, installed)
            self.module_count = len(sys.modules)
        return self.versions


def _exit_with_parent(parent_pid: int) -> None:
    """Exit, even during a build, once the socket is closed or the parent is gone."""
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    # A process forked from the parent by C code can keep the socket open.
    while not poller.poll(_PARENT_POLL_MS) and os.getppid() == parent_pid:
        pass
    os._exit(0)


def serve_requests(setup: dict[str, Any]) -> None:
    """Reply to requests until the parent closes the socket."""
    threading.Thread(target=_exit_with_parent, args=[setup["parent_pid"]], daemon=True).start()
    os.chdir(os.sep)
    # Searching a build's many live objects for cycles would take up to a fifth of its time.
    gc.disable()
    # The standard library comes first: `sys.path` up to its directory of extension modules.
    ends = (index + 1 for index, entry in enumerate(sys.path) if entry.endswith("lib-dynload"))
    sys.path[:] = dict.fromkeys([*sys.path[: next(ends, 0)], *setup["library_path"]])
    sys.meta_path.insert(0, _SourceImporter(setup["sources"]))
    sys.modules.update(dict.fromkeys(_BLOCKED_MODULES))  # type: ignore[arg-type]
    compiler = _Compiler(setup)
    with open(0, "wb", closefd=False) as replies:
        for line in sys.stdin.buffer:
            replies.write(json.dumps(compiler.handle_request(json.loads(line))).encode() + b"\n")
            replies.flush()
            gc.collect()
    os._exit(0)
