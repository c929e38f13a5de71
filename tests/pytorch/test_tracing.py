"""PyTorch's tracers and transforms see the eager functions as operators."""

import copy

import pytest
import torch
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import graphconv
from graphconv.torch import conv2d, convert
from tests.pytorch.test_functional import CASES, integers, operands

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

X, W = torch.ones(2, 4, 5, 5), torch.ones(4, 4, 3, 3)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_operators_pass_pytorchs_checks(memory_format):
    x, w = (integers(s, torch.float64, memory_format) for s in ((2, 2, 5, 4), (3, 2, 3, 2)))
    arguments = x, w, integers((3,), torch.float64)
    geometry = [2, 1], [1, 1, 1, 0], [1, 1], False, [0, 0], 1
    torch.library.opcheck(torch.ops.graphconv.convolution, (*arguments, *geometry))
    dy = torch.ops.graphconv.convolution(*arguments, *geometry).detach().requires_grad_()
    needs = [True, True, memory_format == torch.channels_last]
    torch.library.opcheck(torch.ops.graphconv.convolution_backward, (x, w, dy, needs, *geometry))


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}])
def test_make_fx_records_the_operator(options):
    traced = make_fx(lambda x, w: conv2d(x, w), **options)(X, W)
    assert "graphconv.convolution" in traced.code
    assert torch.equal(traced(2 * X, W), functional.conv2d(2 * X, W))


def test_a_backward_pass_can_be_traced_alone():
    x = X.clone().requires_grad_()
    y = conv2d(x, W)
    traced = make_fx(lambda dy: torch.autograd.grad(y, x, dy)[0])(torch.ones_like(y))
    assert torch.equal(traced(y.detach()), functional.conv_transpose2d(y, W))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_batch(strict):
    model = convert(nn.Sequential(nn.Conv2d(4, 4, 3, padding="same")))
    batch = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(model, (X,), dynamic_shapes=batch, strict=strict)
    assert "graphconv.convolution" in exported.graph_module.code
    x = torch.randn(3, 4, 5, 5)
    expected = functional.conv2d(x, *model.parameters(), padding=1)
    torch.testing.assert_close(exported.module()(x), expected)


def test_a_converted_model_compiles_to_one_graph():
    layers = [nn.Conv2d(2 + i % 2, 3 - i % 2, 1 + i % 3, padding=i % 2) for i in range(10)]
    original = nn.Sequential(*layers, nn.ConvTranspose2d(2, 2, 2)).double()
    model = torch.compile(convert(copy.deepcopy(original)), backend="aot_eager", fullgraph=True)
    x = integers((2, 2, 5, 4), torch.float64)
    with graphconv.profile() as profile:
        results = [torch.autograd.grad(m(x).square().sum(), x) for m in (model, original)]
    assert len(profile._records) == 22
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("case", [CASES[1], CASES[4]], ids=lambda case: case[0])
def test_the_transforms_of_torch_func(case):
    name, x, w, options = case
    tensors = [tensor.detach() for tensor in operands(name, x, w, options, torch.float64)]
    results = []
    for module in (graphconv.torch, functional):

        def layer(x, w, bias, module=module):
            return getattr(module, name)(x, w, bias, **options)

        def loss(*tensors):
            return layer(*tensors).square().sum()

        found = [func.jacrev(layer, (0, 1, 2))(*tensors), func.hessian(loss, (0, 1, 2))(*tensors)]
        for axes in ((1, None, None), (None, 0, None), (None, None, 1), (2, 1, 0)):
            mapped = [
                t if axis is None else torch.stack([t, 1 - t, 2 * t], axis)
                for t, axis in zip(tensors, axes, strict=True)
            ]
            found += [func.vmap(f, axes)(*mapped) for f in (layer, func.grad(loss, (0, 1, 2)))]
        results.append(found)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_subclass_of_tensor_comes_back():
    class Tagged(torch.Tensor): ...

    x = X.clone().requires_grad_()
    y = conv2d(x.as_subclass(Tagged), W).relu_()
    assert type(y) is Tagged
    expected = torch.autograd.grad(functional.conv2d(x, W).sum(), x)
    assert torch.equal(*torch.autograd.grad(y.sum(), x), *expected)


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
