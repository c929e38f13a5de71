import contextlib
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphconv.errors import Error, ProblemError
from graphconv.problem.arguments import parse_words
from graphconv.problem.flags import FLAGS
from graphconv.problem.problem import Problem
from tests.cli.strategies import problems
from tests.support import pitfalls


def forward(flags):
    (problem,) = Problem.from_command(f"conv {flags} -F 1")
    return problem


@settings(max_examples=300)
@given(problems())
def test_a_problem_comes_back_from_its_command(problem):
    assert Problem.from_command(problem.command) == [problem]
    assert shlex.join(problem.command.split()) == problem.command


def test_a_problem_that_miopen_can_say_uses_only_its_flags():
    problem = Problem("backward_data", (16, 56, 56, 64), (8, 3, 3, 64), "float16", layout="NHWC")
    assert problem.command == (
        "graphconv convfp16 -n 16 -c 64 -H 56 -W 56 -k 8 -y 3 -x 3 -p 0 -q 0 -u 1 -v 1 "
        "-I NHWC -f NHWC -O NHWC -F 2"
    )


def test_defaults():
    assert Problem.from_command("conv") == [
        Problem(direction, (100, 3, 32, 32), (32, 3, 3, 3))
        for direction in ("forward", "backward_data", "backward_weights")
    ]


def test_short_flags_in_three_dimensions():
    assert forward(
        "-_ 3 -n 2 -c 4 -k 6 -g 2 -! 5 -H 6 -W 7 -@ 1 -y 2 -x 3 -# 2 -u 3 -v 4 -$ 0 -p 1 -q 2 "
        "-^ 3 -l 2 -j 1 -% 1 -Y 2 -X 3 -m trans -I NDHWC -& 0 -~ 0"
    ) == Problem(
        "forward",
        (2, 5, 6, 7, 4),
        (4, 3, 1, 2, 3),
        stride=(2, 3, 4),
        padding=(0, 1, 2),
        dilation=(3, 2, 1),
        output_padding=(1, 2, 3),
        groups=2,
        transposed=True,
        layout=("NHWC", "NCHW", "NCHW"),
    )


@pytest.mark.parametrize(
    "line",
    [
        "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 2 -F 1",
        r'"C:\Program Files\MIOpenDriver.exe" conv -n 2 -F 1',
        "python -m graphconv convfp32 --batchsize=2 --forw 1",
        "conv -n 7 -n 2 -F 1 -g 0 -Y 5",
        "conv -n 2 \\\r\n\t-F 1",
        "conv -n '2' -F 1 '-#' 0 --fil_d x --in_d -4 --dilation_d 0",
        "conv -n 2 -F 1 # it's small",
        "conv -n 2 -F 1 2>&1 | tee log",
        "conv -n 2 -F 1; echo done",
    ],
)
def test_spellings_of_one_line(line):
    assert Problem.from_command(line) == [Problem("forward", (2, 3, 32, 32), (32, 3, 3, 3))]


@pytest.mark.parametrize(
    ("flags", "padding"),
    [
        ("-z valid -p 2 -q 2", (0, 0)),
        ("-z same -y 4 -x 5", (1, 2)),
        ("-z same -H 9 -W 8 -y 5 -x 5 -u 2 -v 2", (2, 1)),
        ("-z same -y 1 -x 1 -l 2 -p 3 -u 4", (0, 0)),
        ("-z same -l 2 -p 3", (3, 0)),
        ("-z valid -m trans -p 1", (1, 0)),
    ],
)
def test_pad_mode(flags, padding):
    assert forward(flags).padding == tuple((size, size) for size in padding)


def test_directions_and_bias():
    found = Problem.from_command("conv -F 5 -b 1")
    assert [(p.direction, p.bias) for p in found] == [
        ("forward", True),
        ("backward_weights", False),
    ]
    assert [p.direction for p in Problem.from_command("convint8")] == ["forward"]


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("512B", 512), ("64MiB", 2**26), ("1.5kB", 1500), ("2G", 2**31)]
)
def test_sizes(text, size):
    assert parse_words(["conv", "--workspace-limit", text]).workspace_limit == size


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "empty"),
        ("MIOpenDriver convfp8 -n 1", "unknown sub-command 'convfp8'"),
        ("conv --batchsiez 2", "did you mean -n/--batchsize"),
        ("conv -in_layout NHWC", "did you mean -I/--in_layout"),
        ("conv -K 2", "did you mean -k/--out_channels"),
        ("conv -n16", "did you mean -n 16"),
        ("conv -n", "-n/--batchsize needs a value"),
        ("conv -t -n 2", "-t/--time needs a value"),
        ("conv -n 2 3", "expected a flag, not '3'"),
        ("conv -F 1.", "-F/--forw must be a whole number"),
        ("conv -F 8", "from 0 to 7"),
        ("conv -u 0", "-u/--conv_stride_h must be at least 1"),
        ("conv -i 0", "-i/--iter must be at least 1"),
        ("conv -c 4 -k 6 -g 4", "4 does not divide -k/--out_channels 6"),
        ("conv -U fp8", "in_cast_type"),
        ("conv -I CHWN", "one of NCHW"),
        ("conv --workspace-limit lots", "a size such as"),
        ("conv -n '2", "closing quotation"),
        pytest.param("conv -d " + "x" * 70_000, "above the limit", id="too long"),
        *((line, "no cells") for line in pitfalls.REFUSED),
    ],
)
def test_refusals_name_the_cause(line, message):
    with pytest.raises(ProblemError, match=message):
        Problem.from_command(line)


SPELLINGS = [name for flag in FLAGS.values() for name in (flag.short, flag.long) if name]
VALUES = st.one_of(
    st.integers(-2, 5).map(str),
    st.integers(-(10**20), 10**20).map(str),
    st.sampled_from(["trans", "same", "NHWC", "int8", "relu", "1e9", "nan", "9" * 5000, "²"]),
    st.text(max_size=6),
)


@settings(max_examples=500)
@given(st.lists(st.tuples(st.sampled_from(SPELLINGS), VALUES), max_size=5), st.text(max_size=4))
def test_only_our_errors_come_out_of_any_line(pairs, tail):
    with contextlib.suppress(Error):
        for problem in Problem.from_command(" ".join(["conv", *map(" ".join, pairs), tail])):
            assert Problem.from_command(problem.command) == [problem]
