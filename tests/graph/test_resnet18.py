"""The example, with the real weights, and the benchmark that times it."""

import importlib
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import graphconv

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "resnet18.py"
EXAMPLE = runpy.run_path(str(SCRIPT))


@pytest.fixture(autouse=True)
def one_thread():
    """On a shared core, OpenMP's spinning threads take ten times as long."""
    before, set_threads = torch.get_num_threads(), torch.set_num_threads
    set_threads(1)
    yield
    set_threads(before)


def pytorch_logits(state, x):
    """With the batch norms as they are, so that their folding is tested too."""
    state = {name: torch.tensor(array) for name, array in state.items()}

    def layer(x, conv, norm, stride=1):
        w = state[f"{conv}.weight"]
        moments = (state[f"{norm}.{k}"] for k in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(
            functional.conv2d(x, w, None, stride, w.shape[2] // 2), *moments
        )

    x = functional.max_pool2d(layer(torch.tensor(x), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage in range(1, 5):
        for index in range(2):
            at, stride = f"layer{stage}.{index}.", 2 if stage > 1 and index == 0 else 1
            h = layer(x, at + "conv1", at + "bn1", stride).relu()
            if stride == 2:
                x = layer(x, at + "downsample.0", at + "downsample.1", 2)
            x = (layer(h, at + "conv2", at + "bn2") + x).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]).numpy()


@pytest.mark.network
async def test_logits_match_pytorch_in_a_small_workspace(shared_workspace):
    state, photograph = EXAMPLE["download_state"](), EXAMPLE["read_photograph"](None)
    images = np.concatenate([photograph, photograph[:, ::-1, ::-1]])
    async with graphconv.Runtime(queues=4):
        plan = await EXAMPLE["resnet18"](state).plan(images.shape)
        logits = (await plan(images=images))["logits"]
    expected = pytorch_logits(state, images)
    assert np.abs(logits - expected).max() <= 1e-4 * np.abs(expected).max()
    assert plan.workspace_bytes <= 1.1 * plan._executable.schedule.lower_bound_bytes
    assert plan.workspace_bytes < 0.45 * sum(buffer.size for buffer in plan.buffers.values())


@pytest.mark.network
def test_the_example_names_the_photograph_without_pytorch():
    code = f"import runpy, sys; runpy.run_path({str(SCRIPT)!r}, run_name='__main__');"
    code += "assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "palace" in done.stdout


async def test_the_benchmark_checks_what_it_times(monkeypatch, tmp_path, shared_workspace):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script, figures = importlib.import_module("network"), tmp_path / "figures.json"
    monkeypatch.setattr(script, "PLANNED_NODES", 40)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    words = ["--batches", "1", "--rounds", "1", "--json", str(figures)]
    assert await script.main(words) == 0
    record = json.loads(figures.read_text())
    (row,) = record["resnet18"]
    assert row["wall_speed"] == pytest.approx(row["peer_wall_ms"] / row["wall_ms"])
    assert record["planning"][0]["nodes"] >= 40

    def without_relu(graph, x):
        return x

    monkeypatch.setattr(graphconv.Graph, "relu", without_relu)
    assert await script.main([*words, "--parts", "resnet18"]) == 1
