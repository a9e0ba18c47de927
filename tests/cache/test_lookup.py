import subprocess
import sys

import pytest
from cache.support import Key, fail_if_called, fill_cache, get_expected_payload, run_script

from primkey.primitives.cache import (
    CompileDisabledError,
    KernelCache,
    LoadError,
    default_cache,
    entry,
)
from primkey.serial import digest, serialize


def make_rejecting_loader(*rejected_payloads):
    def load_payload(payload):
        if payload in rejected_payloads:
            raise LoadError("the driver refused it")
        return payload

    return load_payload


def test_second_process_does_not_build(cache, directory):
    fill_cache(cache, [Key(1)])
    script = "print(default_cache().load(Key(1), None, bytes.hex))"
    expected = f"Loaded(value='{get_expected_payload(Key(1)).hex()}', outcome='disk')"
    assert run_script(script, PRIMKEY_CACHE_DIR=directory) == expected


def test_disk_hit_imports_nothing_heavy(cache, directory):
    fill_cache(cache, [Key(1)])
    script = """
        default_cache().load(Key(1), None, len)
        heavy = {"tempfile", "rich", "fsspec", "numpy", "logging"}
        print(*{*heavy, "primkey.primitives.cache.build_lock"} & set(sys.modules))
    """
    # Other packages' .pth files may import some of these into every process.
    baseline_command = [sys.executable, "-c", "import sys; print(*sys.modules)"]
    preloaded_modules = subprocess.check_output(baseline_command, text=True).split()
    assert set(run_script(script, PRIMKEY_CACHE_DIR=directory).split()) <= set(preloaded_modules)


def test_entry_is_named_by_the_digest_of_its_key(cache):
    assert cache.get_entry_path(Key(1)).stem == digest(Key(1)).hex()


def test_read_only_operations_create_no_files(cache, directory):
    assert cache.get(Key(1)) is None
    assert (cache.entries(), cache.verify().faults, cache.stats().misses) == ([], [], 0)
    assert cache.clear().entries == cache.prune().entries == 0
    assert not directory.exists()


def test_load_reports_the_outcome(cache, directory, tmp_path):
    assert cache.load(Key(1), lambda: b"code", len) == (4, "built")
    assert cache.load(Key(1), fail_if_called, len) == (4, "memory")
    assert KernelCache(directory).load(Key(1), fail_if_called, len) == (4, "disk")
    assert KernelCache(tmp_path / "b", sources=[directory]).load(Key(1), fail_if_called, len) == (
        4,
        "source",
    )


def test_memory_holds_the_most_recently_loaded(directory):
    cache = KernelCache(directory, max_loaded=2)
    outcomes = [cache.load(Key(n), lambda: b"x", len).outcome for n in (1, 2, 1, 3, 1, 2)]
    assert outcomes == ["built", "built", "memory", "built", "memory", "disk"]


def test_one_true_and_one_point_zero_are_three_keys(cache):
    for _ in range(2):
        for key in (1, True, 1.0):
            assert cache.load(key, repr(key).encode, bytes.decode).value == repr(key)


def test_colliding_digests_never_give_another_keys_payload(cache, monkeypatch):
    monkeypatch.setattr(entry, "compute_digest", lambda key: "0" * 32)
    cache.get_or_build(Key(1), lambda: b"one")
    assert cache.get(Key(2)) is None
    assert cache.get_or_build(Key(2), lambda: b"two") == b"two"
    assert cache.stats().collision == 1


def test_put_replaces_on_disk_and_in_memory(cache, directory):
    cache.load(Key(1), lambda: b"old", bytes)
    assert cache.put(Key(1), b"new")
    assert (
        cache.load(Key(1), fail_if_called, bytes).value
        == KernelCache(directory).get(Key(1))
        == b"new"
    )
    assert [row.keep for row in cache.entries()] == [True]


def test_build_does_not_displace_what_was_put_meanwhile(cache):
    cache.get_or_build(Key(1), lambda: cache.put(Key(1), b"tuned") and b"built")
    assert cache.get(Key(1)) == b"tuned"


def test_empty_payload_is_a_hit(cache):
    cache.get_or_build(Key(1), bytes)
    assert cache.get_or_build(Key(1), fail_if_called) == b""


def test_build_must_give_a_serializable_value(cache):
    with pytest.raises(TypeError, match=r"scale f32\[1\] must be bytes or serializable.*object"):
        cache.get_or_build(Key(1), object)
    assert Key(1) not in cache


def test_rejected_payload_is_rebuilt_and_replaced(cache, directory):
    cache.get_or_build(Key(1), lambda: b"old")
    assert cache.load(Key(1), lambda: b"new", make_rejecting_loader(b"old")) == (b"new", "built")
    assert KernelCache(directory).load(Key(1), fail_if_called, make_rejecting_loader(b"old")) == (
        b"new",
        "disk",
    )
    assert cache.stats().rejected == 1


def test_rejected_payload_is_rebuilt_only_once(cache):
    builds = []
    cache.get_or_build(Key(1), lambda: b"bad")
    with pytest.raises(LoadError, match="the driver refused it"):
        cache.load(Key(1), lambda: builds.append(1) or b"bad", make_rejecting_loader(b"bad"))
    assert builds == [1]


def test_source_serves_when_the_local_payload_is_rejected(cache, directory, tmp_path):
    cache.put(Key(1), b"bad", keep=False)
    KernelCache(tmp_path / "shared").put(Key(1), b"good", keep=False)
    layered = KernelCache(directory, sources=[tmp_path / "shared"])
    assert layered.load(Key(1), fail_if_called, make_rejecting_loader(b"bad")) == (
        b"good",
        "source",
    )


def test_no_compile_names_the_key_and_the_nearest_difference(cache, monkeypatch):
    fill_cache(cache, [Key(8, "sm_90", "2.0"), Key(8, compiler="2.0"), Key(9)])
    monkeypatch.setenv("PRIMKEY_NO_COMPILE", "1")
    with pytest.raises(CompileDisabledError) as raised:
        cache.get_or_build(Key(8), fail_if_called)
    first, nearest, difference = str(raised.value).splitlines()
    assert first.startswith(f"scale f32[8] (key {digest(Key(8)).hex()[:8]}) is not cached")
    assert digest(Key(8, compiler="2.0")).hex()[:8] in nearest
    assert difference == "  compiler: cached '2.0', requested '1.0'"


def test_no_compile_says_when_the_stored_payload_was_rejected(cache, directory):
    cache.get_or_build(Key(1), lambda: b"bad")
    with pytest.raises(CompileDisabledError, match="could not be loaded") as raised:
        KernelCache(directory, no_compile=True).load(
            Key(1), fail_if_called, make_rejecting_loader(b"bad")
        )
    assert isinstance(raised.value.__cause__, LoadError)


def test_default_cache_follows_the_environment(directory, tmp_path, monkeypatch):
    assert default_cache() is default_cache()
    assert default_cache().path == directory
    monkeypatch.setenv("PRIMKEY_CACHE_DIR", str(tmp_path / "other"))
    assert default_cache().path == tmp_path / "other"


def test_stats_add_up_over_processes(cache, directory):
    run_script(
        "KernelCache(sys.argv[1]).get_or_build(Key(1), lambda: time.sleep(0.02) or b'x')", directory
    )
    for _ in range(3):
        cache.get_or_build(Key(1), fail_if_called)
    stats = KernelCache(directory).stats()
    assert (stats.hits, stats.misses, stats.absent, stats.builds) == (3, 1, 1, 1)
    assert stats.saved_s == pytest.approx(3 * stats.build_s)
    assert stats.build_s >= 0.02


def test_counters_stay_small_and_exact(cache, directory):
    for _ in range(7000):
        cache.get_or_build(Key(1), bytes)
    assert cache.stats().hits == 6999
    assert (directory / "state" / "counters.pkstate").stat().st_size < 70_000


def test_long_label_is_truncated_at_a_character_boundary(cache):
    cache.put("é" * 1000, b"x")
    assert cache.entries()[0].label == "'" + "é" * 127
    assert cache.inspect(digest("é" * 1000).hex()).key == serialize("é" * 1000)
