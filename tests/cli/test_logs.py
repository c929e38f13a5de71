import codecs
import contextlib
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphconv.cli.batch import _entries
from graphconv.cli.logs import driver_lines, without_times
from graphconv.errors import Error
from graphconv.problem.arguments import parse_words, split_line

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
    "utf-16 cut short": f"{COMMENT}\n{CLEAN}".encode("utf-16")[:-1],
    "shift-jis": f"畳み込み、表示\n{CLEAN}".encode("shift-jis"),
    "stray bytes": bytes(range(128, 256)) + b"\n" + CLEAN.encode(),
    "no program": f"conv -n 2 -c 4\n{SECOND}".encode(),
    "no program at all": b"conv -n 2 -c 4\nconvfp16 \\\n -k 8 -F 1",
    "another program": b'$DRIVER conv -n 2 -c 4\niconv -f a\n["convfp16 -k 8 -F 1"]',
    **{
        f"time {column!r}": f"{FIRST}{column}\n{SECOND}{column}".encode()
        for column in ("\t0,53", " 12 ms", "  0.5ms 1.2E-3", " - 3.5 µs", ",0.53", ",5 ms", ", 0.5")
    },
    "cp1252": f"café\n{CLEAN}".replace(" -", "\xa0\u2013").encode("cp1252"),
    "long dashes": CLEAN.replace(" -", " \u2014").encode(),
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
    **{
        f"prompt {prompt}": CLEAN.replace(" -n 2 -c", f" {mark}\n{prompt} -n 2 {mark}\n{prompt} -c")
        .encode() for mark, prompt in (("\\", ">"), ("`", ">>"), ("^", "More?"), ("", "> >"))
    },
    "prompt before a value": CLEAN.replace("-c 4", "-c \\\n> 4").encode(),
    "continued redirection": f"{FIRST} \\\n> out.txt\n{SECOND} \\\n> > out.txt".encode(),
    "wrapped before flags": CLEAN.replace(" -", "\n-").encode(),
    "wrapped before values": CLEAN.replace(" 2", "\n2").replace(" 1", "\n1").encode(),
    "wrapped after the program": CLEAN.replace(" convfp16", "\nconvfp16").encode(),
    "blank after a backslash": CLEAN.replace(" -c", " \\\n\n -c").encode(),
    "blank after a dangling backslash": f"{FIRST} \\\n\nIt fails.\n{SECOND}".encode(),
    "neighbours with flags": f"{FIRST}\n-n is the batch\n{SECOND}\nhead -n 5\n-k 3".encode(),
    "continued comment": f"{FIRST}\n{COMMENT} \\\n -c 5\n{SECOND}".encode(),
    "mentions": (
        "I ran `MIOpenDriver conv` and it crashed.\nThe MIOpenDriver conv command fails.\n"
        f"Try graphconv convfp16, or (MIOpenDriver conv) or MIOpenDriver conv.\n{CLEAN}"
    ).encode(),
    "help": f"MIOpenDriver conv --help\n{FIRST} | sort -h\n{SECOND} -?\n{SECOND}".encode(),
    "json newlines": rf'{{"log":"{FIRST}\n","a":"b"}} {{"log":"x\n{SECOND}\r\nok\n"}}'.encode(),
    "json continuation": rf'"{FIRST}\n{SECOND}"'.replace(" -c", r" \\\n  -c").encode(),
    "json list": f'["{FIRST}", "{SECOND}"]'.encode(),
    "python list": str([FIRST, SECOND]).encode(),
    "nested quotes": rf'["sh -c \"{FIRST}\" x", "it`s `{SECOND}` now"]'.encode(),
    "quoted program": CLEAN.replace("graphconv", r'"C:\my bin\graphconv.exe"').encode(),
}  # fmt: skip


def commands(log):
    return [entry.words for entry in _entries(log)[0]]


@pytest.mark.parametrize("log", VARIANTS.values(), ids=VARIANTS)
def test_a_log_gives_the_same_commands_however_it_was_saved(log):
    assert commands(log) == COMMANDS


def test_narrow_text_appended_to_utf_16_is_refused_and_not_lost():
    with pytest.raises(Error, match="goes on in another encoding"):
        commands(f"{FIRST}\r\n".encode("utf-16") + f"{SECOND}\n".ljust(40).encode())


@pytest.mark.parametrize(
    ("prefix", "count"),
    [
        ("     12 ", 12),
        ("     12 [rank 0] MIOpen(HIP): Command [Log] ./bin/", 12),
        ("  12 MIOpen(HIP): Command [Log] ./bin/", 12),
        ("12 ./bin/", 12),
        ("\xa0" * 5 + "12\xa0", 12),
        ('"     12 ', 12),
        ("  <pre><code>     12 ", 12),
        ("> >      12 [rank 0] ", 12),
        ("- `12 ", 12),
        ("\t     12 [rank 0] ", 12),
        ("<td>12</td> <td>", 1),
        ("| 12 | ", 1),
        ("-12 ", 1),
        ("     12\t", 1),
        ("   12  ", 1),
        ("12 Jan 2024 ", 1),
        ("1700000000 ", 1),
    ],
)
def test_only_a_count_from_uniq_is_a_count(prefix, count):
    (entry,), _ = _entries(f"{prefix}{FIRST}\n{FIRST}".encode())
    assert entry.count == count + 1


def test_other_operations_are_counted_without_the_programs_name():
    log = f"pool -M 0 --input 1x2x3x3\n  3 bnormfp16 -n 2\n{FIRST} -S gemm -F 1; lrn -n 2\nls -l"
    (entry,), skipped = _entries(log.encode())
    assert entry.text == "conv -n 2 -c 4 -S gemm -F 1"
    kinds = [(line.skipped_as, line.repeats) for line in skipped]
    assert kinds == [("pool", 1), ("bnormfp16", 3), ("lrn", 1)]


def test_what_only_looks_like_shell_syntax_stays():
    line = r"""conv -# 2 -& 1 -d 'a;b' -e "#\"|" -a c\&d -S ConvWinograd3x3MultipassWrW<3-2> # x"""
    values = ["2", "1", "a;b", '#"|', "c&d", "ConvWinograd3x3MultipassWrW<3-2>"]
    assert split_line(line)[2::2] == values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_command_has_the_number_of_its_first_line(encoding):
    log = "上\r\n\r\nMIOpenDriver conv \\\r\n -n 2\r\npath\\\r\nMIOpenDriver conv\r\n"
    assert [line.number for line in driver_lines(log.encode(encoding))] == [3, 6]


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("./bin/MIOpenDriver conv", "conv"),
        ("MIOpenDriver conv > out", "conv"),
        ("MIOpenDriver conv n 2 -c 4", "conv n 2 -c 4"),
        ("MIOpenDriver conv $FLAGS", "conv $FLAGS"),
        ("MIOpenDriver conv -H 5\n6 -W 56", "conv -H 5 6 -W 56"),
        (r'sh -c "MIOpenDriver conv -C C:\new -k 8"', "conv -C C:new -k 8"),
        ("conv -m conv -g 2 --mode=conv -F 1", "conv -m conv -g 2 --mode=conv -F 1"),
        ("conv -n 2 -m\nconv -g 2", "conv -n 2 -m conv -g 2"),
        ("conv -n 2 -r 0.5", "conv -n 2 -r 0.5"),
        ("conv -n 2 -W 1,024", "conv -n 2 -W 1,024"),
        ("conv -n 2 --allow tf32,atomics", "conv -n 2 --allow tf32,atomics"),
        ("It's MIOpenDriver conv -d 'a' -k 8", "conv -d a -k 8"),
    ],
)
def test_a_bare_or_damaged_command_is_neither_skipped_nor_cut_short(log, words):
    assert commands(log.encode()) == [words.split()]


def test_a_line_pasted_into_python_may_keep_its_prompts():
    assert split_line("$ MIOpenDriver conv \\\n> -n 2 \\\r\n> -c 4 \\\n> out") == COMMANDS[0]


def work(function, argument):
    """The lines of Python that a call runs, and the bytes that they allocate: copies count."""
    lines = allocated = held = 0

    def tally(*_):
        nonlocal lines, allocated, held
        now, peak = tracemalloc.get_traced_memory()
        lines, allocated, held = lines + 1, allocated + max(peak - held, 0), now
        tracemalloc.reset_peak()
        return tally

    tracer = sys.gettrace()
    tracemalloc.start()
    sys.settrace(tally)
    try:
        function(argument)
    finally:
        sys.settrace(tracer)
        tracemalloc.stop()
    return lines, allocated


def grows_in_proportion(function, piece):
    logs = [(FIRST + "".join(map(piece.format, range(count)))).encode() for count in (200, 2000)]
    function(logs[0])  # fills caches
    small, large = (work(function, log) for log in logs)
    return all(more <= 12 * less for less, more in zip(small, large, strict=True))


@pytest.mark.parametrize(
    "piece",
    [
        f"\nnoise {{}}\n{CLEAN}",
        "\nMIOpenDriver conv -n {:04}",
        ' "MIOpenDriver conv -n {:04}\\n",',
        " \\\n> -n {:04}",
        "\n-n {:04}",
        "\nconv -n {:04} 0.5",
        "\nMIOpenDriver op{:04} -n 2",
    ],
    ids=["repeats", "distinct", "one line", "continued", "wrapped", "bare", "other kinds"],
)
def test_the_work_grows_in_proportion_to_the_log(piece):
    assert grows_in_proportion(_entries, piece)


def test_the_measure_of_work_sees_quadratic_copying():
    def line_by_line(log):
        while log:
            log = log.partition(b"\n")[2]

    assert not grows_in_proportion(line_by_line, "\nnoise {:04}")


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
    with contextlib.suppress(Error):
        for line in driver_lines(log):
            assert line.number >= 1
            with contextlib.suppress(Error):
                parse_words(without_times(split_line(line.text)))
