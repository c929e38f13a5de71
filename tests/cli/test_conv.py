import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from graphconv.api.plans import Plan
from graphconv.api.runtime import Runtime

# One geometry throughout, so that few programs are compiled.
SHAPE = "-n 2 -c 4 -H 9 -W 8 -k 6 -y 3 -x 2"
SMALL = f"conv {SHAPE} -i 2 -S implicit_gemm"
X, W, Y = (2, 4, 9, 8), (6, 4, 3, 2), (2, 6, 7, 7)
NUMBER = r"(\d+\.\d+)"


def test_the_lines_that_scripts_read(cli):
    status, out, err = cli(f"{SMALL} -t 1 -w 2 -b 1")
    assert (status, err) == (0, "")
    assert out.startswith(f"MIOpenDriver {SMALL} -t 1 -w 2 -b 1\n")
    for title in ("Forward", "Backward Data", "Backward Weights"):
        assert re.search(
            rf"^{title} Conv solutions available: [1-9]\d*\n(- id: .*\n)+"
            rf"Wall-clock Time {title} Conv\. Elapsed: {NUMBER} ms, "
            rf"Auxiliary API calls: {NUMBER} ms \(GWSS: 0\.0\)\n"
            rf"MIOpen {title} Conv\. Algorithm: 5, Solution: 1000/implicit_gemm\n"
            rf"GPU Kernel Time {title} Conv\. Elapsed: {NUMBER} ms \(average\)\n"
            r"stats: name, n, c, ho, wo, x, y, k, flopCnt, bytesRead, bytesWritten, "
            r"GFLOPs, GB/s, timeMs\n",
            out,
            re.MULTILINE,
        )
    flops, x, w, y = 2 * 588 * 24, 4 * 576, 4 * 144, 4 * 588
    for name, read, written in (("fwd", x + w + 24, y), ("bwdd", y + w, x), ("bwdw", x + y, w)):
        assert f"stats: {name}-conv3x2u1, 2, 4, 7, 7, 2, 3, 6, {flops}, {read}, {written}, " in out
    assert "GPU Kernel Time Forward Conv. Bias Elapsed: " in out
    assert "GPU Kernel Time Backward Bias Conv. Elapsed: " in out
    assert re.findall(r"^(.*) Verifies OK on CPU reference \(\S+ < 1e-06\)$", out, re.M) == [
        "Forward Convolution",
        "Backward Convolution Data",
        "Backward Convolution Weights",
        "Backward Convolution Bias",
    ]
    assert not re.search("FAILED|error", out)


def test_stats_in_three_dimensions_with_groups(cli):
    _, out, _ = cli(f"{SMALL} -_ 3 -! 5 -@ 1 -g 2 -F 1 -t 1")
    header, values = (line.split(", ") for line in re.findall("^stats: (.*)", out, re.M))
    stats = dict(zip(header, values, strict=True))
    assert [stats[name] for name in ("do", "ho", "z", "y", "x")] == ["5", "7", "1", "3", "2"]
    assert stats["flopCnt"] == str(2 * (2 * 6 * 5 * 49) * (2 * 6))


@pytest.mark.parametrize(
    ("solution", "solver", "warns"),
    [
        ("1002", "implicit_gemm_tilda", False),
        ("GemmBwdRest", "gemm_col2im", False),
        ("85", None, True),
        ("ConvDirectNaiveConvBwd", None, True),
        ("ConvWinoRxS<2-3>", None, True),
    ],
)
def test_solutions_by_number_and_by_miopens_name(cli, solution, solver, warns):
    def chosen(text):
        _, out, err = cli(f"conv {SHAPE} -F 2 -S {text} --dry-run --json")
        return json.loads(out)["results"][0]["solver"], "acts as -S 0" in err

    assert chosen(solution) == (solver or chosen(0)[0], warns)


@pytest.mark.parametrize(
    ("sizes", "taps", "solver"),
    [("", "3 -x 3", "f3x2"), ("<5-4>", "5 -x 5", "f5x4"), ("<1-1-7-2>", "1 -x 7", "f7x2_w")],
)
def test_miopens_names_of_multipass_winograd(cli, sizes, taps, solver):
    _, out, _ = cli(f"conv -y {taps} -F 4 -S ConvWinograd3x3MultipassWrW{sizes} --dry-run")
    assert f"planned: winograd_wrw_{solver}," in out


def test_one_wrong_cell_exits_1_and_says_where(cli, monkeypatch):
    to_host = Runtime.to_host

    async def with_one_wrong_cell(self, array):
        result = await to_host(self, array)
        if result.shape == X:
            result[1, 2, 3, 4] += 1e-4 * np.abs(result).max()
        return result

    monkeypatch.setattr(Runtime, "to_host", with_one_wrong_cell)
    status, out, _ = cli(SMALL)
    assert status == 1
    assert re.search(r"Backward Convolution Data FAILED: \S+ > \S+ .*dx\[1, 2, 3, 4\] is ", out)
    assert out.count("Verifies OK") == 2
    assert out.endswith("Failure bits: 0x200\n")


@pytest.mark.parametrize("sub_command", ["conv", "convfp16", "convint8"])
def test_one_dropped_tap_exits_1_and_says_where(cli, monkeypatch, sub_command):
    to_device = Runtime.to_device

    async def with_a_dropped_tap(self, array):
        if array.shape == W:
            array = array.copy()
            array[5, :, 2, 1] = 0
        return await to_device(self, array)

    monkeypatch.setattr(Runtime, "to_device", with_a_dropped_tap)
    status, out, _ = cli(f"{sub_command} {SHAPE} -S 1000 -F 1")
    assert status == 1
    assert re.search(r"Forward Convolution FAILED: .* y\[\d, 5, \d, \d\] is ", out)


def test_a_result_that_nothing_wrote_fails_even_where_it_should_be_zero(cli, monkeypatch):
    async def do_nothing(*_, **__):
        pass

    monkeypatch.setattr(Plan, "__call__", do_nothing)
    np.zeros(X, np.float32).tofile("x.bin")
    status, out, _ = cli(f"{SMALL} -F 1 -d x.bin --json")
    assert (status, json.loads(out)["status"]) == (1, "failed")
    assert "y[0, 0, 0, 0] is nan, and should be 0" in json.loads(out)["message"]


def test_graphs_trace_and_explanation(cli):
    status, out, _ = cli(f"{SMALL} -F 3 --dump-graph g.json --trace t.json --explain")
    assert status == 0
    assert sorted(map(str, Path().glob("g*"))) == ["g.backward_data.json", "g.forward.json"]
    nodes = sum(len(json.loads(path.read_text())["nodes"]) for path in Path().glob("g*"))
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == 2 * nodes
    assert "not used: " in out
    assert not re.search("FAILED|error", out)


def test_the_workspace_limit_reaches_the_plan(cli):
    line = f"conv {SHAPE} -n 64 -F 2 -S gemm_col2im --dry-run --json --workspace-limit"
    small, large = (json.loads(cli(f"{line} {size}").out) for size in ("16KiB", "1GiB"))
    assert 0 < small["results"][0]["workspace_bytes"] <= 2**14
    assert large["results"][0]["workspace_bytes"] > 2**14


def test_flags_without_effect_say_so(cli):
    status, _, err = cli(f"convint8 {SHAPE} -S 0 -G 1 -& 3 -s 1 --dry-run")
    assert status == 0
    assert "skipping backward_data and backward_weights" in err
    assert all(f"{name} has no effect" in err for name in ("gpualloc", "tuning_policy", "search"))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("conv --in_chanels 3", 2, "did you mean -c/--in_channels"),
        ("convfp61", 2, "did you mean convfp16"),
        ("conv -u 0", 2, "conv_stride_h must be at least 1"),
        ("conv -c 4 -g 3", 2, "3 does not divide"),
        ("conv -S implicit_gem", 2, "did you mean 'implicit_gemm'"),
        ("conv -S 1999", 2, "1999 is unknown"),
        ("conv -S gemm_1x1", 2, "does not apply"),
        ("conv -F 2 -S gemm_col2im --workspace-limit 1", 2, "bytes of workspace"),
        ("conv --dump-graph g.png", 2, "must end in one of"),
        ("conv --trace missing/t.json", 2, "no folder missing"),
        ("conv --device no-such-device", 3, "matches no device"),
        ("conv -n 1000 -c 1000 -H 1000 -W 1000 -S 0", 3, "largest allocation"),
        ("devices all", 2, "no arguments"),
    ],
)
def test_a_refusal_is_one_line(cli, line, status, message):
    ran = cli(line)
    assert ran.status == status
    assert message in ran.err
    assert ran.err.count("\n") == 1


def test_devices_marks_the_default(cli):
    status, out, _ = cli("devices")
    (default,) = [line for line in out.splitlines() if re.match(r"\d+ +\* ", line)]
    assert status == 0
    with Runtime() as runtime:
        assert runtime.device.name.strip() in default
    assert default.endswith(("cpu", "portable"))


@pytest.mark.parametrize("line", ["--help", "conv -n 2 -?", "batch -h", "cache --help"])
def test_help_touches_no_device(cli, monkeypatch, line):
    monkeypatch.delattr("pyopencl.get_platforms")
    status, out, _ = cli(line)
    assert status == 0
    assert out.startswith("usage: graphconv")


def test_the_module_exits_with_the_status():
    ran = subprocess.run(
        [sys.executable, "-m", "graphconv", "conv", "-F", "9"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stdout) == (2, "")
    assert ran.stderr == "graphconv: error: -F/--forw must be from 0 to 7, not '9'\n"
