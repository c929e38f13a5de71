"""A compiled model under DistributedDataParallel, and the example that trains one."""

import copy
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import graphconv
from tests.pytorch.compiling import compiled, runs
from tests.support.examples import run_example
from tests.support.markers import long


def compare_with_eager(rank, meeting_place):
    """The last layer fills a bucket, so PyTorch cuts the graph as it does a large model's."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = [nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    network, results = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 512)), []
    for wrap in (lambda model: model, compiled):
        own = copy.deepcopy(network)
        model = nn.parallel.DistributedDataParallel(wrap(own), bucket_cap_mb=1)
        optimizer = torch.optim.SGD(own.parameters(), lr=0.1)
        torch.manual_seed(rank)
        for x in torch.randn(3, 8, 8, 8, 8):
            optimizer.zero_grad()
            with graphconv.profile() as profile:
                model(x).square().mean().backward()
            optimizer.step()
        results.append(own.state_dict())
    assert runs(profile) == ["forward pass"] * 2 + ["backward pass"] * 2
    torch.testing.assert_close(*results)
    dist.destroy_process_group()


def test_two_processes_take_eager_pytorchs_steps(tmp_path):
    command = [sys.executable, "-m", __name__, (tmp_path / "store").as_uri()]
    options = {"stderr": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"
    }
    processes = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        for process in processes:
            errors = process.communicate(timeout=300)[1]
            assert process.returncode == 0, errors
            assert "strides" not in errors
    finally:
        for process in processes:
            process.kill()


@long
@pytest.mark.network
@pytest.mark.parametrize("processes", ["1", "2"])
def test_the_example_learns_the_digits(processes):
    run = run_example("fine_tune", "--processes", processes)
    assert run.returncode == 0, run.stderr
    assert "graphconv leaves" not in run.stderr
    assert float(run.stdout.split()[-1]) > 0.9


if __name__ == "__main__":
    with mock.patch("graphconv.scheduler.device.programs.generate_code"):  # as in conftest.py
        compare_with_eager(int(sys.argv[2]), sys.argv[1])
