import pytest

from primkey.primitives.text import ParseError, read_problems, summary

COMMANDS = {
    "benchdnn --lnorm --dt=f16 10x64": "layer_norm f16 10x64",
    "MIOpenDriver bnorm -n 3 -c 6 -H 2 -W 4 -m 1": "batch_norm f32 3x6x2x4 nchw",
}


def read_summaries(text):
    return [summary(problem.desc) for problem in read_problems(text, on_skip=pytest.fail)]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "template",
    [
        "$ ./{}",
        "ONEDNN_VERBOSE=all ./{}",
        "root@host:/build# numactl -C 0-3 ./bin/{} 2>&1 | tee run.log",
        "cd tests/benchdnn && ./{} > 'my run.log' &",
        "PS C:\\build> .\\{}",
        "${{BIN_DIR}}/{};  # ./benchdnn --lnorm 1x2",
        "Run `{}` to reproduce.",
        "#!/bin/sh\nset -e\nexport OMP_NUM_THREADS=4\nONEDNN_VERBOSE=all \\\n  ./{}\necho done",
    ],
)
def test_shell_syntax_around_a_command_is_ignored(template, command):
    assert read_summaries(template.format(command)) == [COMMANDS[command]]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "separator", [" \\\n    ", "\\\r\n ", " \\\n> ", " `\n ", " ^\n ", " \\ "], ids=repr
)
def test_continuation_lines_are_joined(command, separator):
    assert read_summaries(command.replace(" ", separator)) == [COMMANDS[command]]


def test_miopen_options_on_a_line_of_their_own_are_not_dropped():
    with pytest.raises(ParseError, match=":2: MIOpenDriver options without a command"):
        read_problems("MIOpenDriver bnorm -n 3 -c 6\n  -H 2 -W 4 --layout NHWC")


def test_quotes_are_removed_from_arguments():
    (problem,) = read_problems("""benchdnn --lnorm --dt='f16' "--flags=M" 2x3_n"a&b c" """)
    assert (summary(problem.desc), problem.name) == ("rms_norm f16 2x3", "a&b c")


@pytest.mark.parametrize("separator", ["\n", "; ", " && "])
def test_each_benchdnn_command_starts_from_default_options(separator):
    commands = [
        "./benchdnn --dt=f16 2x3",
        "./benchdnn --conv mb2ic3oc4",
        "./benchdnn --gnorm g2ic4",
    ]
    assert read_summaries(separator.join(commands)) == [
        "layer_norm f16 2x3",
        "group_norm f32 2x4 g2",
    ]


def test_line_that_only_mentions_benchdnn_is_ignored():
    text = "cmake --build . --target benchdnn --parallel\nbenchdnn is built\nbenchdnn --lnorm 2x3"
    assert read_summaries(text) == ["layer_norm f32 2x3"]


def test_command_in_a_comment_does_not_hide_the_descriptor():
    assert read_summaries("2x3 # as MIOpenDriver bnorm does") == ["layer_norm f32 2x3"]


def test_misspelled_driver_is_an_error():
    with pytest.raises(ParseError, match=":2: unknown option '--lnrom'"):
        read_problems("$ ./benchdnn --lnorm 2x3\n$ ./benchdnn --lnrom 4x5")
