import codecs
import contextlib
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphconv.cli.logs import driver_lines
from graphconv.errors import Error
from graphconv.problem.arguments import split_line
from graphconv.problem.problem import Problem

CLEAN = "MIOpenDriver conv -n 2 -c 4\n# MIOpenDriver conv -n 9\ngraphconv convfp16 -k 8 -F 1\n"
COMMANDS = [["conv", "-n", "2", "-c", "4"], ["convfp16", "-k", "8", "-F", "1"]]
FIRST, COMMENT, SECOND = CLEAN.splitlines()

VARIANTS = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no final newline": CLEAN.strip().encode(),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "mark before a comment": f"{COMMENT}\n{CLEAN}".encode("utf-8-sig"),
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "utf-16 appended": f"{FIRST}\n".encode() + f"{COMMENT}\r\n{SECOND}".encode("utf-16"),
    "appended to utf-16": f"{FIRST}\r\n".encode("utf-16") + f"{COMMENT}\n{SECOND}".encode(),
    "cp1252": f"café\n{CLEAN}".replace(" -", "\xa0\u2013").encode("cp1252"),
    "colours": CLEAN.replace("conv ", "\x1b[1;32mconv\x1b[0m\x1b[K ").encode(),
    "backslashes": CLEAN.replace(" -c", " \\\r\n    -c").replace("conv c", "conv \\\nc").encode(),
    "powershell": CLEAN.replace(" -c", " `\n -c").replace(" -F", " ^\n -F").encode(),
    "dangling backslash": CLEAN.replace("\n", " \\\n").encode(),
    "miopen log": CLEAN.replace("MIOpenDriver conv -n 2", (
        "MIOpen(HIP): Info [get_device_name] gfx90a\nC:\\work\\\nMIOpenDriver pool -n 1\n"
        "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver.exe conv -n 2"
    )).encode(),
    "prose": f"graphconv converts MIOpenDriver convolutions\n{CLEAN}".encode(),
    "one line": f"{FIRST} && ./{SECOND} > out.txt".encode(),
    "operators without spaces": f"t=$({FIRST}|tail -1)\n{SECOND};echo 'done".encode(),
    "substitution and redirection": f"t=$({FIRST})\n{SECOND} 2>&1".encode(),
    "json and markdown": f'{{"cmd": "{FIRST}", "ms": 3}}\nTry `{SECOND}` next.'.encode(),
}  # fmt: skip


@pytest.mark.parametrize("log", VARIANTS.values(), ids=VARIANTS)
def test_a_log_gives_the_same_commands_however_it_was_saved(log):
    assert [split_line(line) for _, line in driver_lines(log)] == COMMANDS


def test_what_only_looks_like_shell_syntax_stays():
    line = r"""conv -# 2 -& 1 -d 'a;b' -e "#\"|" -a c\&d -S ConvWinograd3x3MultipassWrW<3-2> # x"""
    values = ["2", "1", "a;b", '#"|', "c&d", "ConvWinograd3x3MultipassWrW<3-2>"]
    assert split_line(line)[2::2] == values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_command_has_the_number_of_its_first_line(encoding):
    log = "上\r\n\r\nMIOpenDriver conv \\\r\n -n 2\r\npath\\\r\nMIOpenDriver conv\r\n"
    assert [number for number, _ in driver_lines(log.encode(encoding))] == [3, 6]


def test_the_work_grows_in_proportion_to_the_log():
    def calls(repeats):
        count = 0

        def tally(*_):
            nonlocal count
            count += 1

        log = f"noise\n{CLEAN}".encode() * repeats
        sys.setprofile(tally)
        try:
            assert len(list(driver_lines(log))) == 2 * repeats
        finally:
            sys.setprofile(None)
        return count

    assert calls(25_000) <= 101 * calls(250)


PIECES = st.sampled_from(
    [
        *(piece.encode() for piece in ("MIOpenDriver conv", "graphconv ", "-n", "2", "\x1b[")),
        *(bytes([byte]) for byte in b" \n\r\\\"'`#;\0"),
        codecs.BOM_UTF8,
        codecs.BOM_UTF16_LE,
        codecs.BOM_UTF32_BE,
    ]
)


@settings(max_examples=400)
@given(st.lists(PIECES | st.binary(max_size=3), max_size=20).map(b"".join))
def test_only_our_errors_come_out_of_any_log(log):
    for number, line in driver_lines(log):
        assert number >= 1
        with contextlib.suppress(Error):
            Problem.from_command(line)
