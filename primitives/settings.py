"""The one place that reads and validates the ``PRIMKEY_*`` environment variables.

Every call rereads the environment and writes nothing. An empty variable counts as unset.
A relative path is resolved once, so a later `os.chdir` does not move the cache.
"""

import os
import sys

DEFAULT_CACHE_MAX_BYTES = 1 << 30

_BOOLEAN_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}
_BYTES_PER_UNIT = {
    "": 1,
    "b": 1,
    **{
        prefix + suffix: base**power
        for power, prefix in enumerate("kmgt", 1)
        for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
    },
}
_CACHE_VARIABLES = (
    "PRIMKEY_CACHE_DIR",
    "PRIMKEY_CACHE_SOURCES",
    "PRIMKEY_CACHE_MAX_BYTES",
    "XDG_CACHE_HOME",
    "HOME",
)
# By variable: its latest value, and the working directory in which that value was first read.
_base_directories: dict[str, tuple[str, str]] = {}


class SettingsError(ValueError):
    """A setting has an invalid value."""


def get_cache_dir() -> str | None:
    """Return the absolute cache directory, or None if it is unset and the user has no home."""
    base_directory = _pin_base_directory("PRIMKEY_CACHE_DIR")
    if configured_path := _read_variable("PRIMKEY_CACHE_DIR"):
        return resolve_local_path("PRIMKEY_CACHE_DIR", configured_path, base_directory)
    # Importing platformdirs would add a third to a warm start, so the usual case does without it.
    home_cache = os.path.join(os.environ.get("HOME", ""), ".cache")
    cache_home = os.environ.get("XDG_CACHE_HOME") or home_cache
    if sys.platform == "linux" and os.path.isabs(cache_home):
        return os.path.join(cache_home, "primkey")
    import platformdirs

    try:
        default_path = platformdirs.user_cache_dir("primkey", appauthor=False)
    except RuntimeError:
        return None
    # With no home the "~" stays unexpanded, and would become a directory in the working directory.
    return default_path if os.path.isabs(default_path) else None


def get_cache_sources() -> tuple[str, ...]:
    """Return the absolute paths of the read-only directories and bundles, in lookup order."""
    names = (name.strip() for name in _read_variable("PRIMKEY_CACHE_SOURCES").split(","))
    base_directory = _pin_base_directory("PRIMKEY_CACHE_SOURCES")
    return tuple(
        resolve_local_path("PRIMKEY_CACHE_SOURCES", name, base_directory) for name in names if name
    )


def get_cache_max_bytes() -> int:
    """Return the size limit of the writable cache directory."""
    text = _read_variable("PRIMKEY_CACHE_MAX_BYTES")
    try:
        return parse_size(text) if text else DEFAULT_CACHE_MAX_BYTES
    except ValueError as error:
        raise SettingsError(f"PRIMKEY_CACHE_MAX_BYTES: {error}") from None


def get_cache_environment() -> tuple[str | None, ...]:
    """Return the variables that determine the cache directory, sources and size limit."""
    return tuple(map(os.environ.get, _CACHE_VARIABLES))


def is_compile_disabled() -> bool:
    """Return whether a cache miss raises instead of compiling."""
    return _read_boolean("PRIMKEY_NO_COMPILE")


def get_requested_thread_count() -> int | None:
    """Return `PRIMKEY_NUM_THREADS`, or None to use every CPU available to this process."""
    text = _read_variable("PRIMKEY_NUM_THREADS")
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise SettingsError(f"PRIMKEY_NUM_THREADS: expected an integer >= 1, got {text!r}")
    return int(text)


def get_cpu_target_name() -> str:
    """Return the CPU level to compile for, or "" for the host CPU."""
    return _read_variable("PRIMKEY_CPU_TARGET")


def is_verbose() -> bool:
    """Return whether each new problem is logged."""
    return _read_boolean("PRIMKEY_VERBOSE")


def parse_size(text: str) -> int:
    """Parse `text`, such as ``4096``, ``500MB`` or ``1.5GiB``, to bytes. K, M, G, T are binary."""
    normalized = text.strip().lower()
    number = normalized.rstrip("kmgtib")
    unit = _BYTES_PER_UNIT.get(normalized[len(number) :])
    if unit is None or len(number) > 24 or not number.strip().replace(".", "", 1).isdecimal():
        raise ValueError(f"expected a size such as 4096, 500MB or 2GiB, got {text!r}")
    return int(float(number) * unit)


def resolve_local_path(setting: str, path: str | os.PathLike[str], base_directory: str = "") -> str:
    """Return `path` as an absolute path. For a URL, raise a `SettingsError` that names `setting`.

    `base_directory` defaults to the working directory. If that was deleted, `path` stays relative.
    """
    name = os.fspath(path)
    if "://" in name:
        raise SettingsError(
            f"{setting}: expected a local path, got a {name.partition('://')[0]}:// URL; "
            "calls never wait on a network, so fetch it first with `primkey cache import URL`"
        )
    base_directory = base_directory or _get_working_directory()
    return os.path.normpath(os.path.join(base_directory, os.path.expanduser(name)))


def require_supported_platform() -> None:
    """Raise `NotImplementedError` on Windows, or wherever else POSIX interfaces are missing."""
    if sys.platform == "win32" or not (hasattr(os, "geteuid") and hasattr(os, "O_NONBLOCK")):
        raise NotImplementedError(
            "primkey's kernels and cache need POSIX threads and file permissions, which Windows "
            f"lacks (sys.platform is {sys.platform!r}); use Linux, for example through WSL 2"
        )


def _get_working_directory() -> str:
    """Return the working directory, or "" if it was deleted."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def _pin_base_directory(variable: str) -> str:
    """Return the working directory in which the current value of `variable` was first read."""
    value = _read_variable(variable)
    pinned_value, directory = _base_directories.get(variable, ("", ""))
    if value != pinned_value or not directory:
        directory = _get_working_directory()
        _base_directories[variable] = value, directory
    return directory


def _read_variable(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _read_boolean(variable: str) -> bool:
    text = _read_variable(variable)
    if text.lower() not in _BOOLEAN_VALUES:
        raise SettingsError(f"{variable}: expected 1 or 0, got {text!r}")
    return _BOOLEAN_VALUES[text.lower()]


# The program may change its working directory between this import and its first call.
_pin_base_directory("PRIMKEY_CACHE_DIR")
_pin_base_directory("PRIMKEY_CACHE_SOURCES")
