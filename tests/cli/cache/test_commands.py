import subprocess
import sys
import time

import pytest
from cache.fixtures import cache, directory, primkey  # noqa: F401
from cache.support import (
    Key,
    fill_cache,
    flip_bit,
    make_environment,
    run_script,
    snapshot_directory,
)

from primkey.primitives.cache import KernelCache
from primkey.serial import digest, record, serialize

# ruff: noqa: F811


def get_digest_prefix(key, digits=32):
    return digest(key).hex()[:digits]


@pytest.fixture
def filled_cache(cache):
    """In order of use: a large slow kernel, a small quick one, and a tuning result."""
    cache.get_or_build(Key(4096, "sm_90"), lambda: time.sleep(0.02) or bytes(18_400))
    cache.get_or_build(Key(768), lambda: bytes(6_100))
    cache.put(Key(1, "sm_80"), b"tuned")
    return cache


def test_list_shows_aligned_rows_and_a_total(filled_cache, primkey, directory):
    header, tuned, small, large, total = primkey("cache", "list").out.splitlines()
    assert header == "KEY       PRIMITIVE        TARGET     SIZE  BUILD  LAST USED"
    prefix = get_digest_prefix(Key(1, "sm_80"), 8)
    assert tuned == f"{prefix}  scale f32[1]     sm_80     120 B   kept  just now"
    assert small.startswith(f"{get_digest_prefix(Key(768), 8)}  scale f32[768]   znver5  6.1 KiB")
    assert large.startswith(
        f"{get_digest_prefix(Key(4096, 'sm_90'), 8)}  scale f32[4096]  sm_90    18 KiB"
    )
    assert total == f"3 entries, 24 KiB of 1 GiB in {directory}"


@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ("", "sm_80 znver5 sm_90"),
        ("--sort size", "sm_90 znver5 sm_80"),
        ("--sort build --limit 1", "sm_90"),
        ("--sort target --reverse", "znver5 sm_90 sm_80"),
        ("--sort label", "sm_80 sm_90 znver5"),
        ("--target sm_*", "sm_80 sm_90"),
        ("--match F32[768]", "znver5"),
        (f"--match {get_digest_prefix(Key(768), 6)}", "znver5"),
        ("--kept", "sm_80"),
        ("--match nothing", ""),
    ],
)
def test_list_filters_and_sorts(filled_cache, primkey, options, targets):
    rows = primkey("cache", "list", "--json", *options.split()).json
    assert [row["target"] for row in rows] == targets.split()


def test_json_matches_the_python_api(filled_cache, primkey):
    assert primkey("cache", "list", "--json").json == [
        row._asdict() for row in filled_cache.entries()
    ]
    assert primkey("cache", "stats", "--json").json.items() >= vars(filled_cache.stats()).items()


def test_list_says_which_source_holds_an_entry(filled_cache, primkey, tmp_path, monkeypatch):
    filled_cache.export_bundle(tmp_path / "gpu", target="sm_90")
    filled_cache.clear()
    monkeypatch.setenv("PRIMKEY_CACHE_SOURCES", str(tmp_path / "gpu"))
    rows = primkey("cache", "list").out.splitlines()[:3]
    assert [row.split()[-1] for row in rows] == ["WHERE", "cache", str(tmp_path / "gpu")]


def test_list_marks_an_entry_that_is_truncated(filled_cache, primkey):
    filled_cache.get_entry_path(Key(768)).write_bytes(b"PK")
    assert f"{get_digest_prefix(Key(768), 8)}  (is truncated)" in primkey("cache", "list").out


@pytest.mark.parametrize("command", ["list", "stats", "verify", "prune", "clear"])
def test_missing_cache_is_no_error_and_is_not_created(primkey, directory, command):
    result = primkey("cache", command)
    assert (result.code, result.err) == (0, "")
    assert str(directory) in result.out
    assert not directory.exists()


def test_show_decodes_a_record_whose_class_is_not_here(cache, directory, primkey):
    script = """
        from collections.abc import Mapping
        from primkey.serial import digest, record

        @record("elsewhere.Tile")
        class Tile:
            inner: Key
            scale: float
            tools: Mapping[str, bytes]

        tile = Tile(Key(4), float("nan"), {"cc": b"\\x01"})
        KernelCache(sys.argv[1]).put(tile, b"code")
        print(digest(tile).hex()[:5].upper())
    """
    prefix = run_script(script, directory)
    assert primkey("cache", "show", prefix).out.splitlines()[-4:] == [
        "elsewhere.Tile",
        "  inner: tests.cache.Key(width=4, target='znver5', compiler='1.0')",
        "  scale: nan",
        "  tools: {'cc': b'\\x01'}",
    ]
    assert primkey("cache", "show", prefix, "--json").json["key"] == {
        "@": "elsewhere.Tile",
        "inner": {"@": "tests.cache.Key", "width": 4, "target": "znver5", "compiler": "1.0"},
        "scale": "nan",
        "tools": {"cc": "01"},
    }


def test_annotated_bytes_cover_the_key(filled_cache, primkey):
    rows = primkey("cache", "show", get_digest_prefix(Key(768)), "--bytes", "--json").json["bytes"]
    assert "".join(row["raw"] for row in rows) == serialize(Key(768)).hex()
    text = primkey("cache", "show", get_digest_prefix(Key(768)), "--bytes").out
    assert "a5 77 69 64 74 68 cd 03 00 width 768" in " ".join(text.split())


def test_payload_that_is_no_machine_code_has_no_assembly(filled_cache, primkey):
    result = primkey("cache", "show", get_digest_prefix(Key(768)), "--asm")
    assert (result.code, result.out) == (2, "")
    assert "not an ELF object file or a cubin" in result.err


def test_missing_disassembler_is_named(cache, primkey, monkeypatch):
    cache.put(Key(1), b"\x7fELF" + bytes(60))
    monkeypatch.setenv("PATH", "")
    assert "install binutils" in primkey("cache", "show", get_digest_prefix(Key(1)), "--asm").err


def test_digest_that_is_unknown_ambiguous_or_no_digest_is_an_error(cache, primkey):
    keys = [Key(width) for width in range(17)]
    fill_cache(cache, keys)
    first_digits = [get_digest_prefix(key, 1) for key in keys]
    for prefix, reason in [
        (max(first_digits, key=first_digits.count), "is ambiguous"),
        (get_digest_prefix(Key(99)), "no entry's digest starts with"),
        ("../x", "expected a digest"),
    ]:
        result = primkey("cache", "show", prefix)
        assert result.code == 2 and reason in result.err


def test_diff_names_the_fields_and_exits_like_diff(filled_cache, primkey):
    small, large = get_digest_prefix(Key(768), 6), get_digest_prefix(Key(4096, "sm_90"), 6)
    result = primkey("cache", "diff", small, large)
    assert result.code == 1
    assert [line.split() for line in result.out.splitlines()] == [
        ["FIELD", small, large],
        ["width", "768", "4096"],
        ["target", "'znver5'", "'sm_90'"],
    ]
    first = primkey("cache", "diff", small, large, "--json").json[0]
    assert first == {"path": "width", "left": 768, "right": 4096}
    assert primkey("cache", "diff", small, small).code == 0


def test_diff_of_long_sequences_shows_what_they_do_not_share(cache, primkey):
    features = tuple(f"feature{n}" for n in range(100))
    fill_cache(cache, [features, (*features, "avx512f")])
    out = primkey(
        "cache",
        "diff",
        get_digest_prefix(features, 6),
        get_digest_prefix((*features, "avx512f"), 6),
    ).out
    assert " ".join(out.split()).endswith("(100 in common) (100 in common, 'avx512f')")


@pytest.mark.filterwarnings("ignore::primkey.primitives.cache.CacheWarning")
def test_stats_counts_misses_by_cause_and_can_be_reset(filled_cache, primkey):
    flip_bit(filled_cache.get_entry_path(Key(768)))
    fill_cache(filled_cache, [Key(768), Key(4096, "sm_90")])
    words = " ".join(primkey("cache", "stats", "--reset").out.split())
    assert "hits 1 (25%) disk 1 source 0 misses 3 absent 2 corrupt 1 builds 3" in words
    assert primkey("cache", "stats", "--json").json["misses"] == 0


def test_verify_fails_on_damage_changes_nothing_and_prune_repairs(filled_cache, directory, primkey):
    flip_bit(filled_cache.get_entry_path(Key(768)))
    before = snapshot_directory(directory)
    result = primkey("cache", "verify")
    assert result.code == 1
    assert result.out.startswith(
        f"entry {get_digest_prefix(Key(768), 8)} in {directory} fails its checksum\n"
    )
    assert snapshot_directory(directory) == before
    assert primkey("cache", "prune").out.startswith("removed 1 entry, 6.1 KiB")
    assert primkey("cache", "verify", "--json").json == {"checked": 2, "faults": []}


def test_prune_to_a_size_keeps_the_most_recent(filled_cache, primkey):
    planned = primkey("cache", "prune", "--max-bytes", "10KiB", "--dry-run").out
    assert planned.startswith("would remove 1 entry, 18 KiB")
    assert primkey("cache", "prune", "--unused-for", "1d", "--json").json["entries"] == 0
    primkey("cache", "prune", "--max-bytes", "10KiB")
    assert [row.target for row in filled_cache.entries()] == ["sm_80", "znver5"]


def test_clear_skips_pinned_entries_without_all(filled_cache, directory, primkey):
    expected = f"removed 2 entries, 24 KiB, from {directory}; spared 1 pinned entry\n"
    assert primkey("cache", "clear").out == expected
    assert primkey("cache", "clear", "--all", "--json").json["entries"] == 1
    assert snapshot_directory(directory) == {}


def test_export_then_import_elsewhere(filled_cache, primkey, tmp_path):
    bundle, other = tmp_path / "kernels.bundle", tmp_path / "other"
    sha256 = primkey("cache", "export", bundle).out.split()[-1]
    assert len(primkey("cache", "list", "--cache", bundle, "--json").json) == 3
    result = primkey("cache", "import", bundle, "--sha256", sha256, "--cache", other)
    assert result.out == f"imported 3 entries, 24 KiB, into {other}\n"
    assert KernelCache(other).get(Key(1, "sm_80")) == b"tuned"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("prune --max-bytes lots", "expected a size"),
        ("prune --unused-for 30", "expected an age"),
        ("import absent", "absent: No such file"),
        ("import .", "is a directory, not a bundle"),
        ("import notes", "is not a primkey bundle"),
        ("import notes --sha256 abc", "expected 64 hex digits"),
        ("export .", "is a directory"),
        ("export absent/bundle", "its directory does not exist"),
        ("export https://127.0.0.1/bundle", "can only be imported from"),
        ("clear --cache notes", "needs a cache directory"),
        ("verify --cache mistyped.bundle", "does not exist"),
        ("list --cache notes", "is not a primkey bundle"),
    ],
)
def test_bad_input_gets_one_clear_line(
    filled_cache, primkey, tmp_path, monkeypatch, arguments, reason
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    before = snapshot_directory(tmp_path)
    result = primkey("cache", *arguments.split())
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith("error: ") and result.err.count("\n") == 1
    assert reason in result.err
    assert snapshot_directory(tmp_path) == before


def test_bad_setting_gets_one_clear_line(primkey, monkeypatch):
    monkeypatch.setenv("PRIMKEY_CACHE_MAX_BYTES", "big")
    assert primkey("cache", "list").err.startswith(
        "error: PRIMKEY_CACHE_MAX_BYTES: expected a size"
    )


@record("tests.cli.Labelled")
class Labelled:
    label: str
    target: str


def test_users_text_stays_text(cache, primkey):
    key = Labelled("[red]{0}\x1b[2J\nnext", "\x9b\u202e")
    cache.put(key, b"")
    for arguments in (["list"], ["show", "--bytes", get_digest_prefix(key)]):
        out = primkey("cache", *arguments).out
        assert "[red]{0}\\x1b[2J\\nnext" in out
        assert out.replace("\n", "").isprintable()


def test_tool_imports_neither_numpy_nor_a_compiler(filled_cache, directory):
    script = """
        from primkey.primitives.cli import run_command
        for command in (["list"], ["show", sys.argv[1]], ["stats"], ["verify"], ["prune"]):
            assert run_command(["cache", *command]) == 0
        print("imported:", *{"numpy", "numba", "llvmlite", "rich", "fsspec"} & set(sys.modules))
    """
    assert run_script(script, get_digest_prefix(Key(768)), PRIMKEY_CACHE_DIR=directory).endswith(
        "imported:"
    )


def test_closed_pipe_ends_the_tool_quietly(filled_cache, directory):
    command = [sys.executable, "-c", "from primkey.primitives.cli import main; input(); main()"]
    with subprocess.Popen(
        [*command, "cache", "list"],
        env=make_environment(PRIMKEY_CACHE_DIR=directory),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        process.stdout.close()
        assert process.communicate(b"\n")[1] == b""
