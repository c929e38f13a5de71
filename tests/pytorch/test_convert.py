"""`convert`, against the models that it started from."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.parametrize import remove_parametrizations

import graphconv
from graphconv.torch import convert

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Centred(nn.Conv3d):
    def forward(self, x):
        return nn.functional.conv3d(x, weight=self.weight - self.weight.mean(), bias=self.bias)


def convolutions_run(model, x, **options):
    with graphconv.profile() as profile:
        y = model(x, **options)
    return y, len(profile._records)


def assert_same(converted, original, shape, convolutions=1, **options):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x.requires_grad_()
    (y, ours), (expected, theirs) = (
        convolutions_run(model, x, **options) for model in (converted, original)
    )
    assert (ours, theirs) == (convolutions, 0)
    got, wanted = (
        (result, *torch.autograd.grad(result.square().sum(), [x, *model.parameters()]))
        for result, model in ((y, converted), (expected, original))
    )
    torch.testing.assert_close(got, wanted, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", (2, 1)])
def test_padding_modes_batched_or_not(mode, padding):
    original = nn.Conv2d(2, 3, (3, 2), padding=padding, padding_mode=mode).double()
    converted = convert(copy.deepcopy(original))
    assert_same(converted, original, (2, 2, 5, 4))
    assert_same(converted, original, (2, 5, 4))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_kind_of_module(rank):
    down = getattr(nn, f"Conv{rank}d")(2, 2, 2, stride=2, bias=False).double()
    up = getattr(nn, f"ConvTranspose{rank}d")(2, 2, 2, stride=2).double()
    assert_same(convert(copy.deepcopy(down)), down, (1, 2, *[4] * rank))
    assert_same(convert(copy.deepcopy(up)), up, (1, 2, *[2] * rank), output_size=[5] * rank)


def test_state_parameters_hooks_and_sharing_are_kept():
    shared, calls = nn.Conv2d(2, 2, 3, padding=1), []
    model = nn.Sequential(shared, nn.Sequential(nn.Tanh(), shared), Doubled(2, 3, 3)).double()
    original, parameters = copy.deepcopy(model), list(model.parameters())
    assert convert(convert(model)) is model
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model[0] is model[1][1]
    assert isinstance(model[2], Doubled)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin, original, (2, 2, 5, 4), convolutions=3)

    hooked = nn.Conv2d(2, 2, 3, padding=1).double()
    hooked.register_forward_hook(lambda *_: calls.append("hook"))
    convert(hooked)(torch.ones(2, 2, 5, 4).double())
    assert calls == ["hook"]


def test_parametrized_and_lazy_modules():
    original = weight_norm(nn.Conv2d(2, 3, 3).double())
    converted = convert(copy.deepcopy(original))
    assert_same(converted, original, (2, 2, 5, 4))
    for model in (converted, original):
        remove_parametrizations(model, "weight")
    assert_same(converted, original, (2, 2, 5, 4))

    lazy = convert(nn.LazyConv2d(3, 3).double())
    assert [convolutions_run(lazy, torch.ones(2, 2, 5, 4).double())[1] for _ in range(2)] == [1, 1]


def test_a_converted_model_can_be_traced_symbolically():
    original = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ConvTranspose2d(3, 2, 2, stride=2)).double()
    traced = torch.fx.symbolic_trace(convert(copy.deepcopy(original)))
    assert_same(traced, original, (2, 2, 5, 4), convolutions=2)


def test_a_parameter_can_be_freed_after_use_as_sharding_does():
    model = convert(nn.Conv2d(2, 3, 3).double())
    model(torch.ones(2, 2, 5, 4).double()).sum().backward()
    model.weight.untyped_storage().resize_(0)
    assert model.weight.untyped_storage().nbytes() == 0


def test_only_modules_can_be_converted():
    with pytest.raises(graphconv.ProblemError, match=r"torch\.nn\.Module"):
        convert(nn.Conv2d(1, 1, 1).state_dict())


def test_a_subclass_that_calls_the_function_itself():
    original = Centred(2, 2, 2).double()
    converted = convert(copy.deepcopy(original))
    for model in (converted, pickle.loads(pickle.dumps(converted))):
        assert_same(model, original, (1, 2, 4, 4, 4))
    x = torch.ones(1, 2, 4, 4, 4).double()
    y, count = convolutions_run(torch.compile(converted, backend="eager", fullgraph=True), x)
    assert count == 1
    torch.testing.assert_close(y, original(x))


def test_a_forward_that_was_wrapped_on_the_instance():
    def wrapped(module):
        inner = module.forward
        module.forward = lambda x: inner(x) + 1
        return module

    plain = nn.ConvTranspose2d(3, 2, 2, stride=2).double()
    assert_same(convert(wrapped(copy.deepcopy(plain))), wrapped(plain), (2, 3, 3, 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("names", [["0", "1"], ["0", "1", "2"]])
def test_modules_can_be_fused_afterwards(names):
    original = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()).double().eval()
    original[1].running_mean += 0.5
    fuse = torch.ao.quantization.fuse_modules
    assert_same(fuse(convert(copy.deepcopy(original)), names), fuse(original, names), (2, 2, 5, 4))


def test_a_complex_layer():
    original = nn.Conv2d(2, 3, 3, dtype=torch.complex128)
    x = torch.randn(2, 2, 5, 4, dtype=torch.complex128, requires_grad=True)
    results = []
    for model, convolutions in ((convert(copy.deepcopy(original)), 4), (original, 0)):
        y, count = convolutions_run(model, x)
        assert count == convolutions
        results.append((y, *torch.autograd.grad(y.abs().sum(), [x, *model.parameters()])))
    torch.testing.assert_close(*results)
