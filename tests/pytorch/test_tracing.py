"""A tracer either replays the convolution or is refused. None may record its result."""

from inspect import signature
from io import BytesIO

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import graphconv
from graphconv.torch import conv2d, convert

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X, W = torch.ones(2, 4, 5, 5), torch.ones(4, 4, 3, 3)


def refused():
    return pytest.raises(graphconv.ProblemError, match="cannot record its kernels")


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}])
def test_make_fx_is_refused(options):
    with refused():
        make_fx(lambda x, w: conv2d(x, w), **options)(X, W)


def test_a_backward_pass_traced_alone_is_refused():
    x = X.clone().requires_grad_()
    y = conv2d(x, W)
    with refused():
        make_fx(lambda dy: torch.autograd.grad(y, x, dy))(torch.ones_like(y))


def test_fake_tensors_are_refused():
    with FakeTensorMode() as mode, refused():
        conv2d(X, W)
    with refused():
        conv2d(mode.from_tensor(X), W)


def test_export_is_refused_and_the_model_still_runs():
    model = convert(nn.Sequential(nn.Conv2d(4, 4, 3)))
    with refused():
        torch.export.export(model, (X,), strict=False)
    torch.testing.assert_close(model(X), nn.functional.conv2d(X, *model.parameters()))


def test_the_onnx_exporter_is_refused():
    by_jit = {"dynamo": False} if "dynamo" in signature(torch.onnx.export).parameters else {}
    with refused():
        torch.onnx.export(convert(nn.Conv2d(4, 4, 3)), (X,), BytesIO(), **by_jit)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_jit_trace_follows_its_input():
    traced = torch.jit.trace(lambda x: conv2d(x, W), X)
    assert torch.equal(traced(2 * X), nn.functional.conv2d(2 * X, W))


def test_torchscript_is_not_passed_over_in_silence():
    scripted = torch.jit.script(nn.Sequential(nn.Conv2d(4, 4, 3)))
    with pytest.raises(graphconv.ProblemError, match="TorchScript"):
        convert(scripted)
    with pytest.warns(RuntimeWarning, match="'1' is a TorchScript module"):
        convert(nn.Sequential(torch.jit.script(nn.ReLU()), scripted))
