"""Whole networks through the back end, against PyTorch in float64."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch

import graphconv
from tests.pytorch.compiling import compiled, networks, runs
from tests.pytorch.kinks import following, noting
from tests.support.markers import long

pytestmark = pytest.mark.filterwarnings("error:graphconv leaves")

SMALL = {
    "resnet50": ((8, (2, 1), 10), (3, 32, 32)),
    "mobilenet_v2": ((networks.MOBILENET[:2], 32, 10), (3, 32, 32)),
    "efficientnet_b0": ((networks.EFFICIENTNET[:2], 32, 10), (3, 32, 32)),
    "convnext_tiny": ((16, (1, 1), 10, 0.5), (3, 32, 32)),
    "unet": ((16, 1), (3, 16, 16)),
    "dcgan": ((16, 2, 16), (16, 1, 1)),
}
"""Arguments for a narrow and shallow one, and the shape of an input."""
USUAL = ("resnet50", "unet")


def step(model, x):
    y = model(x)
    loss = (y - torch.linspace(0, 1, y.numel(), dtype=y.dtype).view(y.shape)).square().mean()
    loss.backward()
    return y, loss


def test_a_profile_names_the_modules_in_both_passes():
    nn = torch.nn
    body = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    model = compiled(nn.Sequential(OrderedDict(body=body, head=nn.Conv2d(8, 8, 1))))
    with graphconv.profile() as profile:
        model(torch.randn(2, 8, 4, 4)).sum().backward()
    products = {(layer.name, layer.operation) for layer in profile.layers if layer.solver}
    wanted = {(name, kind) for name in ("body.0", "head") for kind in ("conv", "conv dw")}
    assert products == wanted | {("head", "conv dx")}
    norms = {layer.plan for layer in profile.layers if layer.name == "body.1"}
    assert norms == {"forward pass", "backward pass"}


def outcome(model, x):
    """The result, the gradients and the running statistics, each as one vector."""
    torch.manual_seed(1)
    model.zero_grad()
    y, _ = step(model, x)
    groups = [y], [p.grad for p in model.parameters()], [torch.zeros(1), *model.buffers()]
    return [torch.cat([t.detach().double().flatten() for t in group]) for group in groups]


def assert_as_accurate(model, batches):
    """On every batch, within three times PyTorch's own error."""
    sides = []
    judge, follower = copy.deepcopy(model).double(), following(model, sides).double()
    ours, peer = compiled(noting(model, sides)), noting(model, sides)
    sizes = [parameter.numel() for parameter in model.parameters()]

    def errors(each, x, result, statistics):
        found = outcome(each, x)
        gradients = outcome(follower, x.double())[1]
        assert not sides
        apart = [a - b for a, b in zip(found, (result, gradients, statistics), strict=True)]
        by_parameter = [[t.norm() for t in v.split(sizes)] for v in (apart[1], gradients)]
        return np.array([vector.norm() for vector in apart]), *np.array(by_parameter)

    for x in batches:
        result, _, statistics = outcome(judge, x.double())
        with graphconv.profile() as profile:
            our_errors, our_parts, _ = errors(ours, x, result, statistics)
        assert runs(profile) == ["forward pass", "backward pass"]
        their_errors, their_parts, lengths = errors(peer, x, result, statistics)
        assert np.all(our_errors <= 3 * their_errors)
        # The largest gradients must not hide a wrong one. A few cells' errors vary more by luck.
        assert np.all(our_parts <= 6 * np.maximum(their_parts, 2**-23 * lengths))


def losses(model, x):
    torch.manual_seed(2)
    optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), []
    for _ in range(20):
        optimizer.zero_grad()
        curve.append(step(model, x)[1].item())
        optimizer.step()
    return curve


@pytest.mark.parametrize("name", [n if n in USUAL else pytest.param(n, marks=long) for n in SMALL])
def test_a_small_network_is_two_plans_that_follow_pytorch(name):
    arguments, shape = SMALL[name]
    model, batches = networks.NETWORKS[name][0](*arguments), torch.randn(3, 8, *shape)
    assert_as_accurate(model, batches)
    x = batches[0]
    theirs, ours = losses(copy.deepcopy(model), x), losses(compiled(model), x)
    assert ours[-1] < 0.9 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=2e-3)


@long
@pytest.mark.parametrize("name", SMALL)
def test_a_whole_network_is_two_plans_as_accurate_as_pytorch(name):
    build, (channels, *size) = networks.NETWORKS[name]
    assert_as_accurate(build(), torch.randn(3, 4, channels, *(min(n, 64) for n in size)))


@long
@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b0"])
def test_autocast_and_channels_last_are_as_accurate_as_pytorchs(name, backend):
    arguments, shape = SMALL[name]
    model, x = networks.NETWORKS[name][0](*arguments), torch.randn(8, *shape)
    model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    exact = outcome(copy.deepcopy(model).double(), x.double())
    with torch.autocast("cpu", torch.bfloat16), graphconv.Runtime(backend=backend):
        theirs, ours = outcome(copy.deepcopy(model), x), outcome(compiled(model), x)
    for got, peer, wanted in zip(ours, theirs, exact, strict=True):
        assert (got - wanted).norm() <= 3 * (peer - wanted).norm()
