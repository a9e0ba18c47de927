"""The default thread count follows the cgroup CPU quota."""

import os

import pytest

from primkey.primitives.cpu import cgroup, host

V2_MOUNT = "30 24 0:26 {root} {base}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNT = "31 24 0:27 {root} {base}/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct"
OTHER_MOUNTS = [
    "24 1 8:1 / / rw - ext4 /dev/sda1 rw",
    "32 24 0:28 / {base}/cpuset rw - cgroup cgroup rw,cpuset",
]
AFFINITY_COUNT = 64


@pytest.fixture
def count_cpus(tmp_path, monkeypatch):
    """Return a function that builds a fake /proc/self and cgroup tree, and counts the CPUs."""
    monkeypatch.setattr(cgroup, "PROC_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(AFFINITY_COUNT), raising=False)
    base_directory = tmp_path / "c group"

    def count_with_cgroups(membership, mounts, files, mount_root="/"):
        escaped_base = str(base_directory).replace(" ", r"\040")
        mountinfo = "\n".join([*OTHER_MOUNTS, *mounts]).format(root=mount_root, base=escaped_base)
        (tmp_path / "mountinfo").write_text(mountinfo + "\n")
        (tmp_path / "cgroup").write_text(membership + "\n")
        for name, text in files.items():
            (base_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (base_directory / name).write_text(text + "\n")
        return host.count_usable_cpus()

    return count_with_cgroups


def make_v1_files(group, quota_us, controller="cpu,cpuacct"):
    return {
        f"{controller}/{group}/cpu.cfs_quota_us": str(quota_us),
        f"{controller}/{group}/cpu.cfs_period_us": "100000",
    }


@pytest.mark.parametrize(
    ("parent_quota", "leaf_quota", "expected"),
    [
        ("max", 300000, 3),
        (300000, "max", 3),
        (300000, 800000, 3),
        (800000, 250000, 3),
        ("max", 1000, 1),
        ("max", "max", AFFINITY_COUNT),
        ("max", 10**8, AFFINITY_COUNT),
        ("invalid", 300000, 3),
    ],
)
def test_v2_quota_is_the_minimum_along_the_hierarchy(
    count_cpus, parent_quota, leaf_quota, expected
):
    files = {
        "unified/pod/cpu.max": f"{parent_quota} 100000",
        "unified/pod/app:1/cpu.max": f"{leaf_quota} 100000",
        "unified/pod/sibling/cpu.max": "200000 100000",
    }
    assert count_cpus("0::/pod/app:1", [V2_MOUNT], files) == expected


def test_v2_quota_of_a_cgroup_namespace_is_at_the_mount_point(count_cpus):
    assert count_cpus("0::/", [V2_MOUNT], {"unified/cpu.max": "200000 50000"}) == 4


@pytest.mark.parametrize(
    ("parent_quota", "leaf_quota", "expected"),
    [(-1, 450000, 5), (300000, -1, 3), (-1, -1, AFFINITY_COUNT)],
)
def test_v1_quota_is_found_in_a_hybrid_hierarchy(count_cpus, parent_quota, leaf_quota, expected):
    files = make_v1_files("pod", parent_quota) | make_v1_files("pod/app", leaf_quota)
    files |= make_v1_files("pod/app", 100000, controller="cpuset")
    membership = "5:cpu,cpuacct:/pod/app\n4:cpuset:/other\n0::/"
    assert count_cpus(membership, [V2_MOUNT, V1_MOUNT], files) == expected


def test_group_path_is_relative_to_the_root_of_the_mount(count_cpus):
    files = make_v1_files(".", 600000) | make_v1_files("worker", 300000)
    assert count_cpus("5:cpu,cpuacct:/docker/a/worker", [V1_MOUNT], files, "/docker/a") == 3


@pytest.mark.parametrize(("group", "mount_root"), [("/b", "/a"), ("/../b", "/")])
def test_quota_of_an_unrelated_mounted_group_is_ignored(count_cpus, group, mount_root):
    files = {"unified/cpu.max": "100000 100000"}
    assert count_cpus(f"0::{group}", [V2_MOUNT], files, mount_root) == AFFINITY_COUNT


@pytest.mark.usefixtures("count_cpus")
def test_affinity_decides_without_proc():
    assert host.count_usable_cpus() == AFFINITY_COUNT
