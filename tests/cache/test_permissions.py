"""Which group-writable caches are used, and whether the advice for the others works."""

import os
import re
import struct
import subprocess

import pytest
from cache.support import Key, fill_cache, get_expected_payload, run_script

from primkey.primitives.cache import CacheWarning, KernelCache

OTHER_UID = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")

# Group lookups are memoized, so each fake account database gets a process of its own.
LOAD_WITH_ACCOUNTS = """
import grp, pwd, warnings
warnings.simplefilter("ignore")
uid, gid = os.geteuid(), os.getegid()
names = dict(enumerate({users}, uid))
users = [pwd.struct_passwd((name, "x", uid, gid, "", "/", "")) for uid, name in names.items()]
pwd.getpwuid, pwd.getpwall = {{user.pw_uid: user for user in users}}.__getitem__, lambda: users
groups = {{gid: grp.struct_group(({group!r}, "x", gid, {members}))}} if {group!r} else {{}}
grp.getgrgid = groups.__getitem__
print(KernelCache(sys.argv[1]).load(Key(1), lambda: b"code", len).outcome)
"""


def load_with_accounts(directory, users=("me",), group="me", members=()):
    return run_script(
        LOAD_WITH_ACCOUNTS.format(users=users, group=group, members=members), directory
    )


def add_mode_recursively(directory, mode_bits):
    for path in (directory, *directory.rglob("*")):
        path.chmod(path.stat().st_mode | mode_bits)


def run_suggested_command(directory):
    """Run the command in the cache's warning, and return PRIMKEY_CACHE_DIR as it is afterwards."""
    with pytest.warns(CacheWarning) as warnings:
        KernelCache(directory).get(Key(1))
    command = re.search(r"`(.+)`", str(warnings[0].message))[1]
    return subprocess.check_output(
        ["sh", "-ec", f'{command}\nprintf %s "$PRIMKEY_CACHE_DIR"'],
        env=os.environ | {"PRIMKEY_CACHE_DIR": str(directory)},
        text=True,
    )


@pytest.mark.parametrize("members", [(), ("me",)])
def test_directory_made_under_umask_002_is_used(directory, members):
    subprocess.run(["mkdir", directory], umask=0o002, check=True)
    outcomes = [load_with_accounts(directory, members=members) for _ in range(2)]
    assert outcomes == ["built", "disk"]


def test_entries_writable_by_the_user_private_group_are_loaded(cache, directory):
    fill_cache(cache, [Key(1)])
    add_mode_recursively(directory, 0o070)
    assert load_with_accounts(directory) == "disk"


@pytest.mark.skipif(os.geteuid() != os.getegid(), reason="needs a gid equal to the uid")
def test_group_of_a_container_user_without_an_account_is_private(cache, directory):
    fill_cache(cache, [Key(1)])
    directory.chmod(0o775)
    assert load_with_accounts(directory, users=(), group=None) == "disk"


@pytest.mark.parametrize(
    "accounts",
    [{"members": ("other",)}, {"users": ("me", "other")}, {"group": "staff"}, {"users": ()}],
    ids=["supplementary member", "primary member", "shared name", "user without an account"],
)
def test_directory_writable_by_a_shared_group_is_refused(cache, directory, accounts):
    fill_cache(cache, [Key(1)])
    directory.chmod(0o775)
    assert load_with_accounts(directory, **accounts) == "built"


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs extended attributes")
def test_directory_whose_acl_lets_another_user_write_is_refused(cache, directory):
    fill_cache(cache, [Key(1)])
    # The tag, permissions and id for the owner, a named user, the group, the mask and others.
    acl_entries = [(1, 7, -1), (2, 7, OTHER_UID), (4, 5, -1), (16, 7, -1), (32, 5, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in acl_entries)
    try:
        os.setxattr(directory, "system.posix_acl_access", acl)
    except OSError as error:
        pytest.skip(f"the file system has no ACLs: {error}")
    assert load_with_accounts(directory) == "built"
    assert KernelCache(run_suggested_command(directory)).get(Key(1)) == get_expected_payload(Key(1))


def test_advice_restores_every_entry_and_leaves_other_files_alone(tmp_path):
    directory = tmp_path / "user's $cache"
    KernelCache(directory).put(Key(1), b"tuning result")
    fill_cache(KernelCache(directory), [Key(2)])
    (directory / "notes").touch()
    add_mode_recursively(directory, 0o022)
    cache = KernelCache(run_suggested_command(directory))
    assert (cache.get(Key(1)), cache.get(Key(2))) == (
        b"tuning result",
        get_expected_payload(Key(2)),
    )
    assert (directory / "notes").stat().st_mode & 0o022 == 0o022


@pytest.mark.parametrize(
    ("mode", "foreign_name"),
    [
        (0o777, None),
        (0o1777, None),
        pytest.param(0o755, ".", marks=as_root),
        pytest.param(0o777, "entries", marks=as_root),
    ],
    ids=["world-writable", "sticky", "foreign directory", "foreign subdirectory"],
)
def test_advice_gives_a_cache_that_hits(directory, mode, foreign_name):
    directory.mkdir()
    directory.chmod(mode)
    if foreign_name:
        (directory / foreign_name).mkdir(exist_ok=True)
        os.chown(directory / foreign_name, OTHER_UID, -1)
    advised = run_suggested_command(directory)
    fill_cache(KernelCache(advised), [Key(1)])
    assert KernelCache(advised).get(Key(1)) == get_expected_payload(Key(1))
    if mode != 0o777 or foreign_name:
        assert directory.stat().st_mode & 0o7777 == mode
