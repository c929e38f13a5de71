"""What training scripts do with a compiled model. Most tests share one, and so its kernels."""

import copy
import gc
import threading
import warnings
import weakref
from collections import Counter
from unittest import mock

import anyio
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import graphconv
from graphconv.scheduler.run.run import Run
from graphconv.torch import convert
from graphconv.torch.backend import compiled as backend
from graphconv.torch.backend import packing, staging
from graphconv.torch.backend.entry import compile_graph
from tests.pytorch.compiling import assert_same_training, compiled, networks, runs
from tests.support.markers import long
from tests.support.runtimes import open_runtime, until

pytestmark = pytest.mark.filterwarnings("error:graphconv leaves")

FORWARD, BACKWARD = "forward pass", "backward pass"
X = torch.randn(8, 8, 8, 8, generator=torch.Generator().manual_seed(0))


def block():
    return networks.normed(8, 8, 3, then=networks.relu)


def small(*middle):
    return nn.Sequential(block(), *middle, *networks.head(8, 8))


def step(model, x=X):
    y = model(x)
    y.square().mean().backward()
    return y


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


@pytest.fixture(params=["in place", "staged"])
def runtime(request):
    """Tensors take the paths of a device that shares the host's memory, or of a discrete one."""
    with open_runtime(staged=request.param == "staged") as opened:
        yield opened


def test_accumulation_two_forwards_and_a_retained_graph(runtime):
    def script(model):
        step(model)
        first, second = model(X), model(2 * X + 1)
        first.sum().backward(retain_graph=True)
        (first * second).mean().backward()
        return first, second

    titles = assert_same_training(small(), script)
    assert (titles.count(FORWARD), titles.count(BACKWARD)) == (3, 4)


def test_a_smaller_last_batch_and_evaluation_between_epochs():
    def script(model):
        found = [step(model, X[:size].clone()) for size in (8, 5, 8, 3)]
        with torch.no_grad():
            found.append(model.eval()(X))
        return [*found, step(model.train())]

    assert_same_training(small(), script)


def test_frozen_layers_shared_weights_and_a_gradient_for_the_input(runtime):
    shared = block()
    model = small(shared, shared)
    model[0].requires_grad_(False).eval()

    def script(model):
        x = X.clone().requires_grad_()
        return step(model, x), x.grad

    assert assert_same_training(model, script) == [FORWARD, BACKWARD]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_dropout_follows_the_seed_and_tensors_keep_their_format(memory_format):
    model = nn.Sequential(block(), nn.Dropout(0.3), nn.Dropout2d()).to(memory_format=memory_format)

    def script(model):
        found = [step(model, X.to(memory_format=memory_format)) for _ in range(2)]
        assert found[0].is_contiguous(memory_format=memory_format)
        assert not torch.equal(*found)
        assert all(p.grad.stride() == p.stride() for p in model.parameters())
        return found

    assert assert_same_training(model, script) == [FORWARD, BACKWARD] * 2


def test_autocast(runtime):
    def script(model):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(X)
        assert y.dtype == torch.bfloat16
        y.float().square().mean().backward()
        return y

    assert assert_same_training(small(), script, tolerance=1e-2) == [FORWARD, BACKWARD]


def saved_bytes():
    return sum(a.nbytes for ticket in backend._tickets.values() for a in ticket.saved.values())


def test_a_checkpoint_inside_the_model_saves_less():
    kept = []
    for wrap in (lambda x, f: f(x), lambda x, f: checkpoint(f, x, use_reentrant=False)):
        layers = (
            nn.Conv2d(8, 8, 3, padding=1),
            nn.ReLU(),
            nn.Dropout(),
            nn.Conv2d(8, 8, 3, padding=1),
        )
        model = Calls(wrap, nn.Sequential(*layers))

        def script(model):
            y = model(X)
            kept.append(saved_bytes())
            y.square().mean().backward()
            return y

        assert assert_same_training(model, script) == [FORWARD, BACKWARD]
    assert kept[3] < X.nbytes <= kept[1]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_around_the_model_saves_nothing(is_reentrant):
    def script(model):
        y = checkpoint(model, X.clone().requires_grad_(), use_reentrant=is_reentrant)
        assert not saved_bytes()
        y.square().mean().backward()
        return y

    # In training, eager PyTorch would update the running statistics twice.
    assert assert_same_training(small().eval(), script) == [FORWARD, FORWARD, BACKWARD]


def test_a_weight_is_read_afresh_however_it_was_changed(runtime):
    def script(model):
        weight, found = next(model.parameters()), [step(model)]
        for change in (
            lambda: weight.detach()[0].neg_(),
            lambda: weight.data[1].neg_(),
            lambda: weight.detach().numpy()[2].fill(0.5),
            lambda: setattr(weight, "data", weight.data.flip(0)),
        ):
            change()
            found.append(step(model))
            assert not torch.allclose(*found[-2:])
        return found

    assert_same_training(small(), script)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    model = small(block())
    y = compiled(model)(X)
    model[1][0].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_backward_pass_sees_what_the_forward_pass_saw(runtime):
    """It computes the norm's result again, from a bias that PyTorch does not watch."""
    model = nn.Sequential(networks.normed(8, 8, 3, then=nn.SiLU))

    def script(model):
        y = model(X)
        list(model.parameters())[2].detach().add_(1)
        y.backward(y.detach().clone())
        return y

    assert_same_training(model, script, tolerance=2e-4)


def test_freezing_folds_each_models_own_weights():
    models = [small().eval() for _ in range(2)]
    with torch.no_grad():
        for model in models:
            model[0][1].running_mean.normal_()
            with graphconv.profile() as profile:
                torch.testing.assert_close(compiled(model, freezing=True)(X), model(X))
            assert profile.plans[0].operations[0].problem.bias
        model.load_state_dict(models[0].state_dict())
        torch.testing.assert_close(compiled(model, freezing=True)(X), model(X))
    assert_same_training(model.train(), lambda m: [step(m), step(m)], freezing=True)


@pytest.mark.parametrize("kind", ["foreach", "fused", pytest.param("compiled fused", marks=long)])
def test_freezing_notices_an_optimizers_step_and_drops_the_old_weights(kind):
    model = small().eval()
    frozen, plans = compiled(model, freezing=True), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, **{kind.split()[-1]: True})
    update = optimizer.step
    update = torch.compile(update, backend="aot_eager") if "compiled" in kind else update
    for _ in range(2):
        with torch.no_grad(), graphconv.profile() as profile:
            torch.testing.assert_close(frozen(X), model(X))
        plans.append(weakref.ref(profile.plans[0]))
        step(model)
        update()
    gc.collect()
    assert [plan() is None for plan in plans] == [True, False]


def test_an_operator_that_we_lack_is_right_and_warns_once(runtime):
    model = small(Calls(lambda x: x.cumsum(2)), block())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        titles = assert_same_training(model, lambda m: [step(m), step(m)])
    assert titles == [FORWARD, FORWARD, BACKWARD, BACKWARD] * 2
    (warning,) = (each for each in caught if "graphconv" in str(each.message))
    assert str(warning.message).endswith("on the CPU: aten.cumsum.default")


@long
def test_a_size_that_depends_on_data_is_right_and_warns():
    def positives(x):
        return functional.interpolate(x, scale_factor=2, mode="bilinear").mean() * x[x > 0]

    with pytest.warns(RuntimeWarning, match="graphconv leaves to PyTorch"):
        assert_same_training(nn.Sequential(block(), Calls(positives)), step)


def test_results_alias_what_they_do_in_pytorch():
    def views(x):
        y = x + 1
        x.mul_(2)
        return x[1], y, y.t(), y.clone()

    x = torch.ones(4, 4)
    row, y, turned, apart = compiled(views)(x)
    row += 1
    y[0, 1] = 7
    assert (x[0, 0], x[1, 0], turned[1, 0], apart[0, 1]) == (2, 3, 7, 2)


def test_a_converted_model_is_one_plan_too():
    assert assert_same_training(convert(small()), step) == [FORWARD, BACKWARD]


def test_a_loss_inside_the_graph_refuses_a_class_out_of_range():
    logits, labels = torch.randn(8, 8, requires_grad=True), torch.tensor([0, 1, -100, 7] * 2)
    losses = [
        f(logits, labels) for f in (compiled(functional.cross_entropy), functional.cross_entropy)
    ]
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, logits)) for loss in losses])
    with pytest.raises(IndexError, match="out of range for an axis of 8"):
        compiled(functional.cross_entropy)(logits, labels + 1 - (labels < 0).long())


def test_memory_is_flat_and_a_forward_pass_alone_frees_what_it_saved(runtime, monkeypatch):
    model, x = compiled(small(block())), torch.randn(8, 8, 32, 32)
    pool, finish, kept = runtime._state.engine.pool, Run.finish, []
    # A thread may be slow to drop a run that has ended. Here none ever does.
    monkeypatch.setattr(Run, "finish", lambda run, *error: (kept.append(run), finish(run, *error)))

    def held():
        """PoCL lets go of a kernel's buffers a moment after it reports the kernel's end."""
        model.zero_grad()
        anyio.run(until, lambda: all(each.is_idle() for each in pool._all()))
        blocks = backend._staging[runtime._state]._blocks
        assert all(block.is_idle for block in blocks)
        assert not saved_bytes()
        return sum(each.size for each in pool._all()), len(blocks)

    gc.collect()
    gc.disable()
    try:
        step(model, x)
        first = held()
        for _ in range(200):
            step(model, x)
            assert held() == first
        for _ in range(3):
            y = model(x)
            assert saved_bytes() >= 2 * x.nbytes
            del y
            assert held() == first
    finally:
        gc.enable()


def test_an_input_crosses_in_portions_and_weights_as_the_kernels_need_them(monkeypatch):
    monkeypatch.setattr(staging, "_PORTION_BYTES", 80_000)
    monkeypatch.setattr(packing, "_BUNDLE_BYTES", 200_000)
    threads, copy_ = set(), staging._copy
    monkeypatch.setattr(
        staging, "_copy", lambda *both: (threads.add(threading.current_thread()), copy_(*both))
    )
    model = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 128), nn.Linear(128, 256))
    x = torch.randn(128, 1000).t()[::2]

    def script(model):
        step(model, x.neg_())
        return step(model, x.neg_())

    with open_runtime(staged=True), graphconv.profile() as profile:
        assert_same_training(model, script)
    assert threads == {threading.current_thread()}  # or OpenMP would start a second team
    timings = profile._records[-2].timings
    assert max(Counter(t.name for t in timings if t.role == "upload").values()) == 3
    roles = [timing.role for timing in timings]
    assert "upload" in roles[roles.index("node") :]


def test_a_step_that_is_interrupted_while_it_packs_spoils_nothing():
    def script(model):
        found = step(model)
        for calls_before in range(2 * hasattr(model, "_orig_mod")):
            copies = [mock.DEFAULT] * calls_before + [KeyboardInterrupt]
            patch = mock.patch.object(staging, "_copy", wraps=staging._copy, side_effect=copies)
            with patch, pytest.raises(KeyboardInterrupt):
                model(-X)
        return found, step(model, 2 * X)

    with open_runtime(staged=True):
        assert_same_training(small(), script)


def test_large_gradients_that_are_kept_stay_as_they_were(runtime):
    model = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 128))

    def script(model):
        inputs = torch.randn(3, 8, 128)
        return [torch.autograd.grad(model(x).mean(), list(model.parameters())) for x in inputs]

    assert_same_training(model, script)


def test_a_hook_that_drops_the_saved_tensors_is_refused():
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        y = compiled(small())(X)
    with pytest.raises(graphconv.ProblemError, match="hook for saved tensors"):
        y.sum().backward()


def test_steps_are_repeatable_bit_for_bit():
    models = [small(nn.MaxPool2d(3, 2, 1))]
    models.append(copy.deepcopy(models[0]))
    found = [[step(compiled(m)), *(p.grad for p in m.parameters())] for m in models]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@long
@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, parametrizations.weight_norm])
def test_a_normalised_weight_stays_on_the_device(norm):
    model = nn.Sequential(norm(nn.Conv2d(8, 8, 3, padding=1)))
    assert assert_same_training(model, lambda m: [step(m), step(m)]) == [FORWARD, BACKWARD] * 2


@long
def test_attention_is_one_plan():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)
    assert assert_same_training(layer, lambda m: step(m, X[0])) == [FORWARD, BACKWARD]


@pytest.mark.parametrize(
    ("arguments", "device", "message"),
    [
        ({"options": {"freeze": True}}, "cpu", "takes no 'freeze'"),
        ({"mode": "max-autotune"}, "cpu", "takes no 'mode'"),
        ({"options": {"allow": ["speed"]}}, "cpu", "allow"),
        ({}, "meta", "is on meta"),
    ],
)
def test_bad_options_are_named(arguments, device, message):
    with pytest.raises(Exception, match=f"ProblemError.*{message}"):
        torch.compile(lambda x: x + 1, backend=compile_graph, **arguments)(X.to(device))


def test_allow_reaches_the_plan():
    with graphconv.profile() as profile, torch.no_grad():
        compiled(nn.Linear(8, 8), allow=["tf32"])(X)
    assert runs(profile) == [FORWARD]
    assert "tf32" in profile.plans[0].operations[0].allow
