"""``primkey warm``: precompile every kernel that the given problems can need, at any size."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue
from typing import TYPE_CHECKING, Annotated

import typer

from primkey.primitives.cache import KernelCache
from primkey.primitives.errors import DeviceError
from primkey.serial import digest

from . import output
from .cache.options import CacheOption, open_cache
from .output import JsonOption
from .problems import TARGET_HELP, ProblemsArgument, read_distinct_problems

if TYPE_CHECKING:
    from primkey.primitives.keys.kernel import KernelKey

# A worker holds a compiler, which takes a few hundred megabytes.
MAX_DEFAULT_JOBS = 16


def warm(
    problems: ProblemsArgument,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{TARGET_HELP} May be repeated.  [default: cpu]"),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", "-j", min=1, help="Compiler processes.  [default: one per CPU]"),
    ] = None,
    path: CacheOption = None,
    as_json: JsonOption = False,
) -> None:
    """Precompile every kernel these problems can need, at any batch or image size.

    Exits with 1 if no kernel runs one of the problems, or a kernel could not be built and stored.
    """
    start_time = time.perf_counter()
    cache = open_cache(path, writable=True)
    targets = list(dict.fromkeys(target or ["cpu"]))
    problem_count, keys, declined = _collect_kernel_keys(problems, targets)
    missing_keys = [key for key in keys if key not in cache]
    if missing_keys:
        cache.require_writable()
    failures = dict(
        output.track_progress(
            _build_kernels(cache, missing_keys, jobs), "compiling", len(missing_keys)
        )
    )
    failures = {key: reason for key, reason in failures.items() if reason}
    for key in keys:
        if key not in failures and key not in cache:
            failures[key] = (
                "did not stay in the cache; is PRIMKEY_CACHE_MAX_BYTES or the disk full?"
            )
    built_count = sum(key not in failures for key in missing_keys)
    cached_count = len(keys) - built_count - len(failures)
    seconds = time.perf_counter() - start_time
    if as_json:
        failed = [
            {"digest": digest(key).hex(), "label": key.label, "reason": reason}
            for key, reason in failures.items()
        ]
        output.print_json(
            {"path": str(cache.path), "targets": targets, "problems": problem_count}
            | {
                "kernels": len(keys),
                "built": built_count,
                "cached": cached_count,
                "seconds": seconds,
            }
            | {"failed": failed, "declined": declined}
        )
    else:
        for problem in declined:
            output.print_error(
                "{origin}: no {target} kernel runs {problem}: {reason}".format(**problem)
            )
        for key, reason in failures.items():
            output.print_error(f"{key.label} (key {digest(key).hex()[:8]}): {reason}")
        output.print_line(
            f"{output.format_count(problem_count, 'problem')} on {', '.join(targets)}, "
            f"{output.format_count(len(keys), 'kernel')}: "
            f"{built_count:,} built, {cached_count:,} already cached"
            + (f", {len(failures):,} failed" if failures else "")
            + f"; {output.format_duration(seconds)}, in {cache.path}"
        )
    raise typer.Exit(output.EXIT_NO if failures or declined else 0)


def _collect_kernel_keys(
    sources: list[str], targets: list[str]
) -> "tuple[int, list[KernelKey], list[dict[str, str]]]":
    """Return the problem count, the distinct kernel keys, and the unsupported problems."""
    from primkey.primitives.dispatch.dispatcher import UnsupportedError, list_warmup_keys
    from primkey.primitives.dispatch.native_entry import make_interpreter_key
    from primkey.primitives.text import summary

    problems = read_distinct_problems(sources)
    keys: dict[KernelKey, None] = {}
    declined = []
    for problem in problems:
        for target in targets:
            try:
                keys.update(dict.fromkeys(list_warmup_keys(problem.desc, target)))
                keys[make_interpreter_key()] = None
            except UnsupportedError as error:
                fields = {"problem": summary(problem.desc), "origin": str(problem.origin)}
                declined.append(fields | {"target": target, "reason": str(error)})
    return len(problems), list(keys), declined


def _build_kernels(
    cache: KernelCache, keys: "list[KernelKey]", jobs: int | None
) -> "Iterator[tuple[KernelKey, str | None]]":
    """Build `keys` on `jobs` compilers. Yield each finished key with its error message or None."""
    from primkey.primitives.cpu.host import (
        count_usable_cpus,  # imports llvmlite, which `--help` can spare
    )
    from primkey.primitives.dispatch.dispatcher import compile_kernel
    from primkey.primitives.jit.client import CompilerClient

    worker_count = min(jobs or min(count_usable_cpus(), MAX_DEFAULT_JOBS), len(keys))
    if worker_count <= 1:
        yield from ((key, _build_kernel(str(cache.path), key, compile_kernel)) for key in keys)
        return
    idle_clients: SimpleQueue[CompilerClient] = SimpleQueue()
    for _ in range(worker_count):
        idle_clients.put(CompilerClient())

    def build_with_idle_client(key: "KernelKey") -> str | None:
        client = idle_clients.get()
        try:
            return _build_kernel(str(cache.path), key, client.compile_kernel)
        finally:
            idle_clients.put(client)

    pool = ThreadPoolExecutor(worker_count)
    try:
        futures = {pool.submit(build_with_idle_client, key): key for key in keys}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, the builds in progress finish
        while not idle_clients.empty():
            idle_clients.get().close()


def _build_kernel(
    path: str, key: "KernelKey", compile_kernel: "Callable[[KernelKey], bytes]"
) -> str | None:
    # `warm` compiles even in a container image that sets PRIMKEY_NO_COMPILE for serving.
    """Build `key` into the cache at `path`. Return an error message, or None on success."""
    cache = KernelCache(path, sources=(), no_compile=False)
    try:
        cache.get_or_build(key, lambda: compile_kernel(key))
    except DeviceError:  # the GPU compiler is missing, so every kernel would fail
        raise
    except Exception as error:  # one kernel's failure must not abort the others
        return f"{type(error).__name__}: {error}"
    return None
