"""Runs a function in eager PyTorch and through the back end."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import torch

import graphconv
from graphconv.torch.backend.entry import compile_graph

networks = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "training_models.py"))
)


def compiled(model, fullgraph=True, dynamic=None, **options):
    return torch.compile(
        model, backend=compile_graph, fullgraph=fullgraph, dynamic=dynamic, options=options
    )


def runs(profile):
    return [record.title for record in profile._records]


def state_of(model):
    return [*(parameter.grad for parameter in model.parameters()), *model.buffers()]


def assert_same_training(model, script, *, tolerance=2e-5, **options):
    """`script(model)` returns some tensors. Gives the titles of the plans that ran."""
    results = []
    for each in (copy.deepcopy(model), compiled(model, **options)):
        torch.manual_seed(1)
        with graphconv.profile() as profile:
            results.append([script(each), state_of(each), torch.get_rng_state()])
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    return runs(profile)
