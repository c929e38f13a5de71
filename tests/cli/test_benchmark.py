import importlib
import json
from pathlib import Path

import pytest

import graphconv

LAYERS = """\
# A network
1 graphconv conv -n 1 -c 8 -H 9 -W 9 -k 8 -p 1 -q 1
3 graphconv conv -n 1 -c 8 -H 9 -W 9 -k 16 -p 1 -q 1
"""


@pytest.fixture
def benchmark_json(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    script = importlib.import_module("convolutions")
    (tmp_path / "net.txt").write_text(LAYERS)

    async def run(*words):
        options = ["--batch", "2", "--turns", "2", "--solver", "implicit_gemm"]
        output = tmp_path / "figures.json"
        status = await script.main(
            [str(tmp_path / "net.txt"), *options, "--json", str(output), *words]
        )
        return status, json.loads(output.read_text())["cases"][0]

    return run


async def test_totals_are_weighted_and_leave_out_the_first_backward_data(benchmark_json):
    status, case = await benchmark_json()
    assert (status, case["failed"], case["batch"]) == (0, 0, 2)
    weights = [1, 0, 1, 3, 3, 3]
    ours, peer = (
        sum(weight * row[side] for weight, row in zip(weights, case["rows"], strict=True))
        for side in ("ours_ms", "peer_ms")
    )
    assert case["totals"]["all"]["speed"] == pytest.approx(peer / ours)
    assert all(0 < row["rms"] < 1e-6 for row in case["rows"])


async def test_a_wrong_layer_fails_and_the_others_still_run(benchmark_json, monkeypatch):
    plan = graphconv.plan

    async def plan_with_a_stray_relu(problem, **options):
        if problem.output_shape[-1] == 8:
            (problem,) = graphconv.Problem.from_command(f"{problem.command} --activation relu")
        return await plan(problem, **options)

    monkeypatch.setattr(graphconv, "plan", plan_with_a_stray_relu)
    status, case = await benchmark_json("--directions", "forward")
    assert (status, case["failed"]) == (1, 1)
    assert [row["failure"][:9] for row in case["rows"]] == ["Deviation", ""]


async def test_int8_runs_forward_against_our_own_floats_and_its_roofline(benchmark_json):
    status, case = await benchmark_json("--dtype", "int8", "--filter", "k16")
    (row,) = case["rows"]
    assert (status, row["direction"], row["rms"]) == (0, "forward", 0)
    assert case["against"] in ("float16", "float32")
    flops, moved = 2 * 162 * 16 * 72, 162 * 8 + 16 * 72 + 162 * 16 * 4
    least_s = max(flops / case["peaks"]["flops"], moved / case["peaks"]["bandwidth"])
    assert row["roofline"] == pytest.approx(1e3 * least_s / row["device_ms"])
