import io
import json
import sys
from pathlib import Path

import pytest

from graphconv.cli.driver import Driver
from tests.cli.test_conv import SHAPE
from tests.support import pitfalls

LOG = f"""\
Starting
MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {SHAPE} -F 1
MIOpenDriver conv -u 0
MIOpenDriver   conv {SHAPE}  -F 1
MIOpenDriver conv -n '1
graphconv conv {SHAPE} -n 50 -F 6
"""


def test_bad_lines_are_reported_and_the_rest_run(cli):
    Path("log").write_text(LOG)
    status, out, err = cli("batch log -n 2 -S 1000 -i 1 --json")
    lines = json.loads(out)
    assert status == 2
    assert [(line["line"], line["count"], line["status"]) for line in lines] == [
        (2, 2, "ok"),
        (3, 1, "refused"),
        (5, 1, "refused"),
        (6, 1, "ok"),
    ]
    assert lines[0]["command"] == f"graphconv conv {SHAPE} -F 1"
    assert [result["direction"] for result in lines[3]["results"]] == [
        "backward_data",
        "backward_weights",
    ]
    result = lines[3]["results"][0]
    assert result["gflops"] * result["time_ms"] * 1e6 == pytest.approx(2 * 588 * 24)  # at -n 2
    assert (result["solver"], 0 < result["rms"] < 1e-6) == ("implicit_gemm", True)
    assert [line.split(":")[1] for line in err.splitlines()] == [" line 3", " line 5"]


def test_what_looks_like_work_runs_or_is_counted(cli):
    Path("log").write_text(
        "convbfp16 -n 2 -c 8 -H 9 -W 9 -k 8\n"
        "-n 4 -c 8 -H 9 -W 9 -k 8\n"
        "./bin/MIOpenDriver CBAInfer -n 2 -m conv -F 4\n"
        "      3 MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnorm \\\n -n 2 -c 8 -H 9\n"
        "bnorm -n 2 -c 8 -H 9 -W 9\n"
        "# MIOpenDriver conv -n 3\n"
        "      7 MIOpenDriver conv -n 2 -F 1\t0.25 ms\n"
    )
    not_run = (
        "Not run: 1 without a sub-command (line 2), 1 CBAInfer (line 3), 4 bnorm (from line 4), "
        "1 commented out (line 7)\n"
    )
    status, out, err = cli("batch log --dry-run --json")
    assert (status, err) == (0, not_run)
    assert [(line["command"], line["count"]) for line in json.loads(out)] == [
        ("graphconv convbfp16 -n 2 -c 8 -H 9 -W 9 -k 8", 1),
        ("graphconv conv -n 2 -F 1", 7),
    ]
    assert cli("batch log --dry-run").out.endswith(not_run)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--in_d 8 --fil_d 3 --in_layout NDHWC", 0, "2D, in spite of --in_d 8, --fil_d 3, --in_l"),
        ("--rank 1 -H 8", 0, "runs as 1D, in spite of --in_h 8\n"),
        ("--in_d 1 --fil_d 1 --conv_stride_d 0", 0, ""),
        ("--in_d 8 --spatial_dim 3", 0, ""),
        ("-I CHWN", 2, "CHWN and vectorised layouts are not supported"),
        ("-t 1 -- took 3", 2, "put # before a note or a further column"),
        ("-t 1 17", 2, "put # before a note or a further column"),
        ("--zzz 1", 2, "--help' lists the flags"),
        ("--allow fast", 2, "--allow must be none, or any of winograd,tf32,atomics"),
        ("-M 0 --allow none", 0, "-M 0 has no effect"),
    ],
)
def test_a_doubtful_line_gets_a_message_that_names_the_cause(cli, flags, status, message):
    line = f"conv -n 2 -F 1 {flags} --dry-run"
    Path("log").write_text(line)
    for ran in (cli(line), cli("batch log --dry-run")):
        assert (ran.status, bool(ran.err)) == (status, bool(message))
        assert message in ran.err


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [("", True), ("--allow none", False), ("--allow tf32", False), ("--allow tf32,winograd", True)],
)
def test_allow_replaces_the_opt_ins(cli, flags, allowed):
    status, out, _ = cli(f"conv -n 2 -F 1 --dry-run --explain {flags}")
    assert (status, "it needs allow='winograd'" not in out) == (0, allowed)


def test_the_pitfalls_verify_or_are_refused_as_marked(cli):
    Path("log").write_text("\n".join(pitfalls.RUNNABLE + pitfalls.REFUSED))
    lines = json.loads(cli("batch log -S 0 -i 1 --json").out)
    expected = ["ok"] * len(pitfalls.RUNNABLE) + ["refused"] * len(pitfalls.REFUSED)
    assert [line["status"] for line in lines] == expected
    assert all(result["rms"] is not None for line in lines for result in line["results"])


def test_a_dry_run_plans_huge_lines_from_standard_input(cli, monkeypatch):
    log = "\r\n".join(pitfalls.PLAN_ONLY).encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(log)))
    monkeypatch.delattr("graphconv.scheduler.run.engine.Engine.compile")
    status, out, _ = cli("batch - --dry-run")
    assert status == 0
    assert out.endswith("Distinct lines: 3 (3 ok)\n")
    assert out.isascii()
    assert "\x1b" not in out


def test_a_terminal_gets_a_rich_table_and_a_progress_bar(cli, monkeypatch):
    Path("log").write_text(LOG + "graphconv conv [/bold]\n")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    _, out, err = cli("batch log --dry-run")
    assert "─" in out
    assert "[/bold]" in out
    assert "Driver lines" in err


def test_a_log_cannot_read_or_write_files(cli):
    flags = "-d missing -C made -o 1 --dump-graph g.json --trace t.json --device none --json"
    Path("log").write_text(f"graphconv conv {SHAPE} -S 1000 -F 1 {flags} > out; touch x $(touch y)")
    assert cli("batch log").status == 0
    assert {path.name for path in Path().iterdir()} <= {"log", "cache"}


def test_each_int8_line_says_what_it_skips(cli):
    Path("log").write_text("\n".join(f"graphconv convint8 -n {n} -F {n}" for n in (2, 3, 1)))
    status, out, err = cli("batch log --dry-run --json")
    skip = "int8 runs forward only; skipping backward_data"
    assert (status, [line["message"] for line in json.loads(out)]) == (0, [skip, skip, ""])
    assert err.splitlines() == [f"graphconv: line {number}: {skip}" for number in (1, 2)]


def test_each_line_has_dumps_of_its_own(cli):
    Path("log").write_text(f"graphconv conv {SHAPE}\ngraphconv conv {SHAPE} -n 4")
    assert cli("batch log -S 1000 -F 1 -i 1 -o 1").status == 0
    assert len(list(Path().glob("dump_*.bin"))) == 10
    for name in ("in", "dout", "fwd_out_gpu", "fwd_out_cpu"):
        first, second = (Path(f"dump_{name}.line{n}.bin").stat().st_size for n in (1, 2))
        assert second == 2 * first


def test_an_interrupted_batch_still_reports_what_ran(cli, monkeypatch):
    run = Driver.run

    async def run_until_the_last(self, line, tag):
        if tag == "line6":
            raise KeyboardInterrupt
        return await run(self, line, tag)

    monkeypatch.setattr(Driver, "run", run_until_the_last)
    Path("log").write_text(LOG)
    status, out, _ = cli("batch log --dry-run --json")
    assert (status, [line["line"] for line in json.loads(out)]) == (130, [2, 3, 5])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("batch empty", "holds no driver line"),
        ("batch missing", "missing: No such file"),
        ("batch -n 2", "needs a FILE"),
        ("batch empty --dryrun", "did you mean --dry-run"),
        ("batch empty -n two", "whole number"),
    ],
)
def test_refusals(cli, line, message):
    Path("empty").write_text("# MIOpenDriver conv -n 1\nNothing ran.\n")
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
