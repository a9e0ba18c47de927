"""Decides whether other users could have written a cache file, and says how to prevent that."""

import os
import stat
from collections.abc import Sequence
from functools import cache


def find_exposure(path: str, status: os.stat_result) -> str | None:
    """Return why a user other than this one or root can write to `path`, or None if none can."""
    if status.st_uid not in (0, os.geteuid()):
        return f"{path} belongs to another user (uid {status.st_uid})"
    if status.st_mode & stat.S_IWOTH:
        return f"other users can write to {path}"
    if status.st_mode & stat.S_IWGRP:
        if not _is_user_private_group(status.st_gid, os.geteuid()):
            return f"other users can write to {path} through its group (gid {status.st_gid})"
        # With an ACL, the group bits are the mask of every named user and group.
        if _has_access_acl(path):
            return f"other users can write to {path} if its access control list names them"
    return None


def format_remedy(directory: str, subdirectories: Sequence[str]) -> str:
    """Return advice, with a shell command, that gives this user a usable cache.

    The command changes nothing in `directory` except its own mode and `subdirectories`.
    """
    import shlex
    import tempfile

    existing = [path for path in subdirectories if os.path.isdir(path)]
    if _can_restrict(directory, existing):
        command = shlex.join(["chmod", "go-w", directory])
        if existing:
            command += " && " + shlex.join(["chmod", "-R", "go-w", *existing])
        return f"if you trust what it holds now, run `{command}`"
    parent = directory if os.access(directory, os.W_OK | os.X_OK) else tempfile.gettempdir()
    private_directory = shlex.quote(os.path.join(parent, f"primkey-{os.geteuid()}"))
    return f"use a directory of your own, as with `export PRIMKEY_CACHE_DIR={private_directory}`"


def _can_restrict(directory: str, subdirectories: Sequence[str]) -> bool:
    """Return whether this user owns the whole cache, and it is not shared by design like /tmp."""
    try:
        paths = [directory, *subdirectories]
        paths += [os.path.join(path, name) for path in subdirectories for name in os.listdir(path)]
        is_sticky = os.stat(directory).st_mode & stat.S_ISVTX
        return not is_sticky and all(os.stat(path).st_uid == os.geteuid() for path in paths)
    except OSError:
        return False


@cache
def _is_user_private_group(gid: int, uid: int) -> bool:
    """Return whether `gid` is the group that `useradd` makes for `uid`, with no other member."""
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(uid), grp.getgrgid(gid)
    except KeyError:  # as under `docker run --user 1000:1000`, where neither has a name
        is_own_group = gid == uid == os.getegid() and not _has_group_entry(gid)
    else:
        # The name matters because a directory service may list none of a shared group's users.
        is_own_group = (user.pw_gid, user.pw_name) == (gid, group.gr_name)
        is_own_group &= set(group.gr_mem) <= {user.pw_name}
    return is_own_group and all(user.pw_uid == uid for user in pwd.getpwall() if user.pw_gid == gid)


def _has_group_entry(gid: int) -> bool:
    import grp

    try:
        grp.getgrgid(gid)
    except KeyError:
        return False
    return True


def _has_access_acl(path: str) -> bool:
    try:
        return hasattr(os, "getxattr") and bool(os.getxattr(path, "system.posix_acl_access"))
    except OSError:  # no such attribute, or a file system without them
        return False
