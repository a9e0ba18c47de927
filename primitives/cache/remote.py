"""Transfers one file to or from an fsspec URL, with a timeout."""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from .errors import CacheError, RemoteError

_UNENCRYPTED_PROTOCOLS = {"http", "ftp", "webhdfs"}
_HTTP_PROTOCOLS = {"http", "https"}


class _ProgressCallback(Protocol):
    """The part of `fsspec.Callback` that this module uses."""

    hooks: dict[str, Callable[[int | None, int], None]]


class _FileSystem(Protocol):
    """The part of `fsspec.AbstractFileSystem` that this module uses."""

    def size(self, path: str, /) -> int | None: ...
    def cat_file(self, path: str, /, *, start: int, end: int) -> bytes: ...
    def get_file(self, source: str, target: str, /, *, callback: _ProgressCallback) -> None: ...
    def put_file(self, source: str, target: str, /, *, callback: _ProgressCallback) -> None: ...


def parse_local_path(name: str) -> str | None:
    """Return `name` as an absolute local path, or None if it is a remote URL."""
    name = name.removeprefix("file://")
    return None if "://" in name else os.path.realpath(os.path.expanduser(name))


def is_unencrypted(url: str) -> bool:
    """Return whether any protocol in the fsspec URL chain `url` is unencrypted."""
    return bool(_parse_protocols(url) & _UNENCRYPTED_PROTOCOLS)


def redact_urls(text: str) -> str:
    """Return `text` with the credentials and query strings of its URLs removed."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def download_file(url: str, path: str, timeout_s: float, max_bytes: int) -> None:
    """Copy `url` to the local file `path`."""

    def check_size(size: int | None, transferred_bytes: int) -> None:
        if max(size or 0, transferred_bytes) > max_bytes:
            raise RemoteError(
                f"{redact_urls(url)} exceeds the download limit of {max_bytes} bytes; "
                "raise PRIMKEY_CACHE_MAX_BYTES"
            )

    def fetch_file(filesystem: _FileSystem, name: str, progress: _ProgressCallback) -> None:
        progress.hooks["size"] = check_size
        filesystem.get_file(name, path, callback=progress)
        if not os.path.isfile(path):
            raise RemoteError(f"{redact_urls(url)} is a directory, not a bundle")

    _run_with_timeout("read", url, timeout_s, fetch_file)


def upload_file(
    path: str,
    url: str,
    timeout_s: float,
    peek_bytes: int,
    check_replaceable: Callable[[str, bytes], None],
) -> None:
    """Copy the local file `path` to `url`.

    If `url` exists, `check_replaceable` receives its first `peek_bytes` and may raise.
    """
    if _parse_protocols(url) & _HTTP_PROTOCOLS:
        raise RemoteError(f"cannot write {redact_urls(url)}: HTTP URLs can only be imported from")

    def send_file(filesystem: _FileSystem, name: str, progress: _ProgressCallback) -> None:
        with suppress(FileNotFoundError, PermissionError):  # a publisher may only be able to write
            if filesystem.size(name):
                check_replaceable(
                    redact_urls(url), filesystem.cat_file(name, start=0, end=peek_bytes)
                )
        filesystem.put_file(path, name, callback=progress)

    _run_with_timeout("write", url, timeout_s, send_file)


def _parse_protocols(url: str) -> set[str]:
    return {link.partition("://")[0].lower() for link in url.split("::")}


def _make_storage_options(url: str) -> dict[str, object]:
    """Mark an ASCII `url` as encoded. Otherwise fsspec quotes it again, breaking its signature."""
    is_encoded = bool(re.fullmatch(r"[!-~]+", url))
    return {
        protocol: {"encoded": is_encoded} for protocol in _parse_protocols(url) & _HTTP_PROTOCOLS
    }


def _run_with_timeout(
    verb: str,
    url: str,
    timeout_s: float,
    transfer: Callable[[_FileSystem, str, _ProgressCallback], None],
) -> None:
    """Run `transfer(filesystem, name, progress)` in a thread, and wait at most `timeout_s`.

    Each fsspec backend has its own timeouts and retries, or none, so the timeout is enforced here.
    """
    if not 0 < timeout_s <= threading.TIMEOUT_MAX:
        raise RemoteError(f"timeout: expected a positive number of seconds, got {timeout_s}")
    error_prefix = f"cannot {verb} {redact_urls(url)}"
    try:
        import fsspec
    except ImportError:
        raise RemoteError(
            f"{error_prefix}: URLs need fsspec, from primkey's `remote` extra"
        ) from None
    cancelled = threading.Event()
    errors: list[Exception] = []

    def raise_if_cancelled(size: int | None, transferred_bytes: int) -> None:
        if cancelled.is_set():
            raise RemoteError("transfer cancelled")

    def run_transfer() -> None:
        try:
            filesystem, name = fsspec.core.url_to_fs(url, **_make_storage_options(url))
            transfer(filesystem, name, fsspec.Callback(hooks={"stop": raise_if_cancelled}))
        except Exception as error:  # back ends raise their own types
            errors.append(error)

    thread = threading.Thread(target=run_transfer, name="primkey-transfer", daemon=True)
    thread.start()
    try:
        thread.join(timeout_s)
    finally:
        cancelled.set()
    if thread.is_alive():
        raise RemoteError(f"{error_prefix}: not finished after {timeout_s:g} s (see --timeout)")
    for error in errors:
        if isinstance(error, CacheError):
            raise error
        is_missing = isinstance(error, FileNotFoundError) and not error.__cause__
        reason = "it does not exist" if is_missing else f"{type(error).__name__}: {error}"
        raise RemoteError(f"{error_prefix}: {redact_urls(reason)}") from error
