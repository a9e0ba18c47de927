"""A storage error costs time, and never changes or loses a result."""

import errno
import os
import pickle
import stat
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import xxhash
from cache.support import (
    Key,
    fail_if_called,
    fill_cache,
    flip_bit,
    get_expected_payload,
    run_script,
    snapshot_directory,
    start_script,
    wait_for_output,
)

from primkey.primitives.cache import (
    BundleError,
    CacheError,
    CacheWarning,
    KernelCache,
    files,
    store,
)

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
OTHER_UID = 54321

# Imports come first, since the other user may not be able to read the installation.
RUN_AS_OTHER_USER = f"""
import warnings, platformdirs
from primkey.primitives.cache import build_lock, eviction
warnings.simplefilter("always")
os.environ.pop("HOME", None)
os.environ.pop("XDG_CACHE_HOME", None)
os.chdir(sys.argv[1])
os.setgid({OTHER_UID}), os.setuid({OTHER_UID})
"""


def make_failing_call(code):
    def raise_error(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return raise_error


@contextmanager
def expect_one_warning(match):
    with pytest.warns(CacheWarning, match=match) as caught:
        yield
    assert len(caught) == 1


@pytest.fixture
def public_directory():
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "one byte short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "bit flipped": flip_bit,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_entry_is_rebuilt_before_loading_and_the_next_process_hits(
    cache, directory, damage
):
    loaded = []
    cache.get_or_build(Key(1), lambda: b"old code")
    damage(cache.get_entry_path(Key(1)))
    with expect_one_warning(cache.get_entry_path(Key(1)).name[:8]):
        cache.load(Key(1), lambda: b"new code", loaded.append)
    assert loaded == [b"new code"]
    assert cache.stats().corrupt == cache.stats().misses - 1 == 1
    assert run_script("print(KernelCache(sys.argv[1]).get(Key(1)))", directory) == "b'new code'"


@pytest.mark.filterwarnings("ignore::primkey.primitives.cache.CacheWarning")
def test_a_flipped_bit_anywhere_is_noticed(cache):
    fill_cache(cache, [Key(1)])
    path = cache.get_entry_path(Key(1))
    intact = path.read_bytes()
    for index in range(len(intact)):
        path.write_bytes(intact)
        flip_bit(path, index)
        assert cache.why(Key(1)).outcome == "corrupt"


def test_entry_of_a_later_format_is_a_miss_that_prune_leaves(cache):
    fill_cache(cache, [Key(1)])
    path = cache.get_entry_path(Key(1))
    body = b"\x03" + path.read_bytes()[25:]
    path.write_bytes(b"PKENTRY\n" + xxhash.xxh3_128_digest(body) + body)
    assert cache.get(Key(1)) is None
    assert "has format 3" in cache.why(Key(1)).detail
    assert cache.prune().entries == 0


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
@pytest.mark.filterwarnings("ignore::primkey.primitives.cache.CacheWarning")
def test_special_file_at_an_entry_path_neither_blocks_nor_raises(cache, make):
    fill_cache(cache, [Key(2)])
    make(cache.get_entry_path(Key(1)))
    assert cache.get_or_build(Key(1), lambda: b"code") == b"code"


@pytest.mark.parametrize("name", ["ledger", "counters"])
@pytest.mark.parametrize("junk", [b"", b"\xff" * 7, b"\xff" * 101, b"builds -\n\0"])
def test_damaged_state_file_is_harmless(directory, name, junk):
    cache = KernelCache(directory, max_entries=5)
    fill_cache(cache, [Key(0)])
    (directory / "state" / f"{name}.pkstate").write_bytes(junk)
    fill_cache(cache, map(Key, range(1, 20)))
    assert cache.stats().entries == 5


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE, errno.EIO])
def test_failing_reads_and_cleanup_still_give_the_result(cache, monkeypatch, code):
    monkeypatch.setattr(store, "open_regular_file", make_failing_call(code))
    monkeypatch.setattr(os, "unlink", make_failing_call(errno.EBUSY))
    assert cache.load(Key(1), lambda: b"code", bytes) == (b"code", "built")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("step", ["write", "close", "rename"])
def test_full_disk_gives_the_result_one_warning_and_no_partial_entry(
    cache, directory, monkeypatch, step, code
):
    class FullDisk:
        def __init__(self, file):
            self.file = file

        def __enter__(self):
            return self

        def write(self, data):
            self.file.write(data[:10])
            if step == "write":
                make_failing_call(code)()

        def __exit__(self, *exception):
            self.file.close()
            if step == "close":
                make_failing_call(code)()

    def open_on_full_disk(path, mode, opener):
        file = open(path, mode, opener=opener)  # noqa: SIM115
        return file if mode == "rb" else FullDisk(file)

    if step == "rename":
        monkeypatch.setattr(os, "replace", make_failing_call(code))
    else:
        monkeypatch.setattr(files, "open", open_on_full_disk, raising=False)
    with expect_one_warning(os.strerror(code)):
        fill_cache(cache, [Key(1), Key(2)])
        assert cache.get_or_build(Key(1), fail_if_called) == get_expected_payload(Key(1))
    assert list((directory / "entries").iterdir()) == []
    assert cache.stats().failed_writes == 2


def test_warnings_as_errors_do_not_lose_the_result(tmp_path):
    (tmp_path / "file").touch()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        assert KernelCache(tmp_path / "file").get_or_build(Key(1), lambda: b"code") == b"code"
    assert len(shown) == 1


def test_missing_source_is_skipped_with_one_warning(directory, tmp_path):
    with expect_one_warning("skipping a cache source.*gone"):
        fill_cache(KernelCache(directory, sources=[tmp_path / "gone"]), [Key(1), Key(2)])


def test_source_is_never_changed(cache, directory, tmp_path):
    fill_cache(cache, [Key(1), Key(2)])
    flip_bit(cache.get_entry_path(Key(2)))
    before = snapshot_directory(directory), cache.get_entry_path(Key(1)).stat().st_mtime_ns
    reader = KernelCache(tmp_path / "reader", sources=[directory])
    with expect_one_warning("fails its checksum"):
        fill_cache(reader, [Key(1), Key(2), Key(3)])
    reader.prune(max_bytes=0), reader.clear(everything=True)
    assert (
        snapshot_directory(directory),
        cache.get_entry_path(Key(1)).stat().st_mtime_ns,
    ) == before


@as_root
def test_user_without_a_home_gets_results_and_one_warning(public_directory):
    public_directory.chmod(0o777)
    script = "print([default_cache().load(Key(n), lambda: b'x', len).value for n in (1, 2)])"
    out, err = wait_for_output(start_script(RUN_AS_OTHER_USER + script, public_directory))
    assert (out, err.count("CacheWarning:")) == ("[1, 1]", 1)
    assert list(public_directory.iterdir()) == []


@as_root
def test_read_only_prefilled_cache_hits_silently_and_warns_once_on_misses(public_directory):
    fill_cache(KernelCache(public_directory), [Key(1)])
    script = """
print(default_cache().load(Key(1), None, len).outcome, file=sys.stderr)
print([default_cache().load(Key(n), lambda: b'x', len).outcome for n in (2, 3)])
"""
    out, err = wait_for_output(
        start_script(
            RUN_AS_OTHER_USER + script, public_directory, PRIMKEY_CACHE_DIR=public_directory
        )
    )
    assert out == "['built', 'built']"
    assert err.startswith("disk\n") and err.count("CacheWarning:") == 1


def test_cache_is_private_whatever_the_umask(cache, directory):
    umask = os.umask(0)
    try:
        fill_cache(cache, [Key(1)])
    finally:
        os.umask(umask)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert not any(path.stat().st_mode & 0o022 for path in directory.rglob("*"))


@pytest.mark.parametrize(
    "expose",
    [
        lambda path: path.chmod(0o777),
        pytest.param(
            lambda path: (os.chown(path, -1, OTHER_UID), path.chmod(0o770)), marks=as_root
        ),
        pytest.param(lambda path: os.chown(path, OTHER_UID, -1), marks=as_root),
    ],
    ids=["world", "group", "owner"],
)
class TestWritableByOtherUsers:
    def test_directory_is_not_loaded_written_or_exported(self, cache, directory, tmp_path, expose):
        cache.put(Key(1), b"planted")
        expose(directory)
        before = snapshot_directory(directory)
        with expect_one_warning("not loading cached code"):
            assert cache.get_or_build(Key(1), lambda: b"mine") == b"mine"
        with pytest.raises(CacheError, match=str(directory)):
            cache.export_bundle(tmp_path / "bundle")
        assert len(cache.verify().faults) == cache.stats().untrusted == 1
        assert snapshot_directory(directory) == before

    def test_entry_is_not_loaded(self, cache, directory, expose):
        cache.put(Key(1), b"planted", keep=False)
        expose(cache.get_entry_path(Key(1)))
        assert "is not trusted" in cache.verify().faults[0].problem
        with expect_one_warning("not loading cached code"):
            assert cache.get_or_build(Key(1), lambda: b"mine") == b"mine"
        assert KernelCache(directory).get(Key(1)) == b"mine"

    def test_directory_serves_once_it_is_named_as_a_source(
        self, cache, directory, tmp_path, expose
    ):
        cache.put(Key(1), b"shared")
        expose(directory)
        assert KernelCache(tmp_path / "mine", sources=[directory]).get(Key(1)) == b"shared"


class LeavesMarker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore::primkey.primitives.cache.CacheWarning")
def test_nothing_is_ever_unpickled(cache, tmp_path, primkey):
    marker = tmp_path / "marker"
    pickled = pickle.dumps(LeavesMarker(marker))
    cache.put(Key(1), pickled)
    fill_cache(cache, [Key(2)])
    cache.get_entry_path(Key(2)).write_bytes(pickled)
    (tmp_path / "bundle").write_bytes(pickled)
    for key in (Key(1), Key(2)):
        primkey("cache", "show", "--bytes", "--asm", cache.get_entry_path(key).stem)
    assert (primkey("cache", "list").code, primkey("cache", "verify").code) == (0, 1)
    with pytest.raises(BundleError):
        cache.import_bundle(tmp_path / "bundle")
    assert (cache.get(Key(1)), cache.get(Key(2))) == (pickled, None)
    assert not marker.exists()
    pickle.loads(pickled)
    assert marker.exists()
