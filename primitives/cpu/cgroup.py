"""The CPU quota that Linux control groups, v1 or v2, impose on this process.

Paths are strings, since importing pathlib would add a twentieth to a warm start.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

PROC_DIRECTORY = "/proc/self"


def read_cpu_quota() -> int | None:
    """Return the smallest quota of this process's cgroups and their ancestors, or None.

    The unit is CPUs, rounded up.
    """
    try:
        return min(filter(None, map(_read_group_quota, _find_group_directories())), default=None)
    except OSError:  # no /proc
        return None


def _find_group_directories() -> Iterator[str]:
    """Yield the directory of each cgroup that can limit this process, up to its mount point."""
    group_paths: dict[str, str] = {}  # by controller; the v2 hierarchy has the empty name
    for line in _read_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        group_paths |= dict.fromkeys(controllers.split(","), path)
    for line in _read_lines("mountinfo"):
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem, *_, options = filesystem_fields.split(" ")
        if filesystem == "cgroup2":
            group_path = group_paths.get("")
        elif filesystem == "cgroup" and "cpu" in options.split(","):
            group_path = group_paths.get("cpu")
        else:
            continue
        # A container's mount exposes only the subtree below `mount_root`.
        mount_root, mount_point = map(_unescape_path, mount_fields.split(" ")[3:5])
        root_parts, parts = _split_path(mount_root), _split_path(group_path or "")
        if group_path is not None and parts[: len(root_parts)] == root_parts:
            parts = parts[len(root_parts) :]
            if ".." not in parts:
                yield from (os.path.join(mount_point, *parts[:i]) for i in range(len(parts) + 1))


def _split_path(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _read_group_quota(directory: str) -> int | None:
    for file_names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
        try:
            text = b" ".join(_read_file(directory, name) for name in file_names)
            quota_us, period_us = map(int, text.split())
        except (OSError, ValueError):  # the other cgroup version, or a v2 quota of "max"
            continue
        if quota_us > 0 and period_us > 0:  # an unlimited v1 quota is -1
            return -(-quota_us // period_us)
    return None


def _read_file(directory: str, name: str) -> bytes:
    with open(os.path.join(directory, name), "rb") as file:
        return file.read()


def _read_lines(name: str) -> list[str]:
    return [os.fsdecode(line) for line in _read_file(PROC_DIRECTORY, name).splitlines()]


def _unescape_path(field: str) -> str:
    """Decode the octal escapes, such as ``\\040`` for a space, of a path in `mountinfo`."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
