import pytest

from primkey.primitives.text import ParseError, SkippedWarning, format_line, read_problems, summary

ONEDNN_LINE = (
    "onednn_verbose,v1,primitive,{},cpu,batch_normalization,ref:any,forward_training,"
    "data:f32::blocked:ab::f0,,flags:,mb8ic24,{}"
)


def read_summaries(source):
    return [summary(problem.desc) for problem in read_problems(source)]


def test_log_gives_each_problem_once_and_ignores_other_lines(write_file):
    primkey_line = format_line(read_problems("g2ic4")[0].desc)
    lines = [
        "Loading images",
        "of size 512x512",
        ONEDNN_LINE.format("create:dispatch", "unsupported tag,file.cpp:1"),
        "benchdnn | " + ONEDNN_LINE.format("create:cache_miss", 0.1),
        ONEDNN_LINE.format("exec", 0.2),
        "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 1",
        f"12:00:01 \x1b[32m{primkey_line}\x1b[0m",
        primkey_line,
        "0:PASSED (1 ms) __REPRO: --lnorm --dt=f16 2x3",
        "1:PASSED (1 ms) __REPRO: --lnorm 4x5",
    ]
    path = write_file("log", "\n".join(lines))
    assert [p.origin for p in read_problems(path)] == [f"{path}:{n}" for n in (4, 7, 9, 10)]
    assert read_summaries(path)[2:] == ["layer_norm f16 2x3", "layer_norm f32 4x5"]


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r", " \t\n\n"])
def test_mixed_formats_parse_with_any_bom_and_line_ending(write_file, bom, line_ending):
    lines = [
        "2x3",
        ONEDNN_LINE.format("exec", 1),
        "# a note",
        "layernorm -X 4x5",
        "--dt=f16 g2ic4",
        "",
    ]
    assert read_summaries(write_file("list", bom + line_ending.join(lines))) == [
        *("layer_norm f32 2x3", "batch_norm f32 8x24", "layer_norm f32 4x5"),
        "group_norm f16 2x4 g2",
    ]


def test_descriptor_among_mixed_formats_is_never_dropped_silently():
    log = ONEDNN_LINE.format("exec", 1)
    with pytest.raises(ParseError, match=":2: unknown option"):
        read_problems(f"{log}\n--dtt=f16 g2ic4")
    with pytest.warns(SkippedWarning, match=":3: .* must name its driver"):
        assert len(read_problems(f"Title\n{log}\ng2ic4\nrun: --gnorm g2ic4")) == 2


@pytest.mark.parametrize("line", ["8x768", "--dt=f16 8x768", "--dt=f16", "--dtt=f16 8x768"])
def test_benchdnn_line_without_a_driver_in_a_log_is_reported(line):
    with pytest.warns(SkippedWarning, match=":3: .* must name its driver"):
        assert len(read_problems(f"Title\n{ONEDNN_LINE.format('exec', 1)}\n{line}")) == 1


def test_continuation_line_in_a_log_stays_with_its_benchdnn_line():
    text = f"Title\n{ONEDNN_LINE.format('exec', 1)}\n--lnorm --dt=f32,\\\n  f16 2x3\nDone"
    assert read_summaries(text)[1:] == ["layer_norm f32 2x3", "layer_norm f16 2x3"]


def test_control_characters_are_escaped(write_file):
    assert read_problems("2x3_n\x1b]0;title\x07")[0].name == r"\x1b]0;title\x07"
    with pytest.raises(ParseError) as exc_info:
        read_problems(write_file("a\x1bb", "\x07"))
    assert str(exc_info.value).isprintable()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g7ic32", "7 groups do not divide the 32 channels"),
        ("mb2ih4", "lacks ic"),
        ("ic4ic8", "gives ic twice"),
        ("ic4id2ih3", "both ih and iw"),
        ("--gnorm ic4", "must give g"),
        ("--dt=f33 ic4", "unknown data type 'f33'"),
        ("--tag=nhcc ic4", "unknown format tag"),
        ("--flags=M ic4", "unknown flag 'M'"),
        ("--attr-post-ops=silu ic4", "unknown post-op 'silu'"),
        ("--attr-post-ops=relu:1:2:3:4 ic4", "too many fields"),
        ("--stride=2 ic4", "unknown option"),
        ("logs/missing.txt", "no such file"),
        ("primkey_verbose,v2,x", "unsupported primkey_verbose version 'v2'"),
        ("onednn_verbose,exec,cpu,layer_normalization,ref,backward", "truncated"),
        ("onednn_verbose,exec,cpu,convolution,ref,backward", "found no normalization problem"),
        ("--strides=8x1: --tag=axb ic4", "--strides cannot be combined with --tag"),
        ("--strides=8x1: ic4ih2", "4 strides"),
        (
            "mkldnn_verbose,exec,batch_normalization,jit:avx2,forward_inference,"
            "fdata:nChw8c fdiff:undef,flags:3,mb1ic64ih8iw8,0.3",
            "come from MKL-DNN, whose log format is not supported",
        ),
    ],
)
def test_invalid_text_is_reported_with_its_cause(text, cause):
    with pytest.raises(ParseError, match=cause):
        read_problems(text)


def test_directory_is_rejected(tmp_path):
    with pytest.raises(ParseError, match="directory"):
        read_problems(str(tmp_path))


def test_error_for_a_log_without_problems_names_the_expected_formats(write_file):
    with pytest.raises(ParseError, match=r"UTF-8 log .* PRIMKEY_VERBOSE=1"):
        read_problems(write_file("run.log", "Serving on port 80\n"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("prefix", ["", "--batch="])
def test_utf16_file_is_reported_without_quoting_its_bytes(write_file, encoding, prefix):
    path = write_file("run.log", ONEDNN_LINE.format("exec", 1), encoding)
    with pytest.raises(ParseError, match=r"run.log:1: .* UTF-16 .* save it as UTF-8") as exc_info:
        read_problems(prefix + path)
    assert "x00" not in str(exc_info.value)


def test_missing_file_with_a_space_in_its_path_is_reported_as_missing():
    with pytest.raises(ParseError, match="no such file"):
        read_problems("my logs/run.log")
