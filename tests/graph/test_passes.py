"""What the passes leave to launch, on descriptions of devices."""

from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest

import graphconv
from graphconv.graph.lowering import choices
from graphconv.graph.lowering.lower import NO_PASSES, Passes, lower, optimised
from graphconv.graph.operations.operation import Computation, Operation
from graphconv.graph.passes.order import live_bytes, order_for_memory
from graphconv.graph.small_graphs import backward_flow, convolution_flow
from graphconv.kernels.common.strided import dense_strides
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.schedule import minimum_workspace
from graphconv.scheduler.plan.tasks import Role
from graphconv.selection.choose import choose
from tests.graph import blocks, simulation
from tests.support.devices import AVX2_CPU, H100

CPU, HOPPER = Target(AVX2_CPU), Target(H100)
SHAPE = (8, 64, 28, 28)
NHWC_SOLVER = {"solver": "implicit_gemm_nhwc"}

on_both = pytest.mark.parametrize(
    ("target", "dtype"), [(CPU, "float32"), (HOPPER, "float16")], ids=["cpu", "hopper"]
)


class Net(graphconv.Graph):
    def __init__(self, dtype="float32", shape=SHAPE):
        super().__init__()
        self.x, self.rng = self.input("x", shape, dtype), np.random.default_rng(0)
        self.w = self.weights(64, 64, 3, 3, name="w")

    def weights(self, *shape, name=None):
        return self.constant((self.rng.random(shape) + 1).astype(self.x.dtype), name=name)

    def conv(self, x, name, **options):
        return self.forward(x, self.w, padding=1, name=name, **options)

    def flow(self, *outputs):
        for index, tensor in enumerate(outputs):
            self.output(f"y{index}", tensor)
        return self._flow()


def launches(flow, target=CPU, **options):
    """Their names, apart from those that add up a split sum."""
    nodes = lower(flow, target, **options).tasks.nodes
    return [name for name in nodes if not any(name.startswith(f"{other}_") for other in nodes)]


def kinds(tasks):
    return Counter(node.kind for node in tasks.nodes.values())


@on_both
@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(
    ("block", "most"),
    [(blocks.inverted_residual, 7), (blocks.convnext, 4), (blocks.hard_swish_layer, 1)],
)
def test_blocks_take_few_launches_in_channels_last(target, dtype, batch, block, most):
    net = Net(dtype, (batch, 28, 28, 96))
    assert len(launches(net.flow(block(net, net.x, net.weights)), target)) <= most


@on_both
def test_a_network_that_is_declared_channels_first_transposes_only_at_its_ends(target, dtype):
    net = Net(dtype)
    h = net.x
    for _ in range(3):
        h = net.max_pool(h, 3, stride=1, padding=1)
        last = blocks.convnext(
            net, net.transpose(net.relu(net.conv(h, None)), (0, 2, 3, 1)), net.weights
        )
        h = net.transpose(last, (0, 3, 1, 2))
    lowered = lower(net.flow(h), target)
    assert kinds(lowered.tasks)["transpose"] <= 2
    assert len(launches(net._flow(), target)) <= 3 * 6 + 2
    assert {each.problem.layout[::2] for each in lowered.operations[1:-1]} == {("NHWC", "NHWC")}


def test_a_launch_costs_the_hosts_time_only_in_a_graph_of_many_short_kernels():
    def launch_s(batch, layers):
        net = Net("float16", (batch, 64, 28, 28))
        h = net.x
        for index in range(layers):
            h = net.conv(h, f"c{index}")
        with mock.patch.object(choices, "choose", side_effect=choose) as chosen:
            lower(net.flow(h), HOPPER)
        return chosen.call_args.args[1].launch_s

    assert launch_s(1, 12) == H100.defaults.enqueue_s > HOPPER.launch_s
    assert launch_s(1, 2) == launch_s(256, 12) == HOPPER.launch_s


def test_a_single_convolution_is_its_solvers_graph():
    problem = graphconv.Problem("backward_data", SHAPE, (32, 64, 3, 3), "float16", stride=2)
    for options in ({}, NHWC_SOLVER, {"workspace_limit": 0}):
        tasks, expected = (
            lower(convolution_flow(problem), HOPPER, **options).tasks,
            choose(problem, HOPPER, **options).tasks,
        )
        assert tasks.tensors == expected.tensors
        assert [(n.name, n.program, n.accesses) for n in tasks.nodes.values()] == [
            (n.name, n.program, n.accesses) for n in expected.nodes.values()
        ]


def test_unused_operations_are_dropped_with_their_constants():
    net = Net()
    kept = net.relu(net.x, name="kept")
    net.relu(net.conv(kept, "dead"))
    tasks = lower(net.flow(kept), CPU).tasks
    assert (list(tasks.nodes), set(tasks.tensors)) == (["kept"], {"x", "y0"})


def test_equal_operations_on_equal_constants_are_shared():
    net = Net()
    twin = net.constant(np.frombuffer(net._constants[net.w].data, "f4").reshape(net.w.shape).copy())
    one, other = net.conv(net.exp(net.x), "a"), net.forward(net.exp(net.x), twin, padding=1)
    assert [op.name for op in optimised(net.flow(one * other)).operations] == ["exp#0", "a"]


def test_views_launch_nothing_where_their_readers_take_strides():
    net = Net()
    view = net.reshape(net.transpose(net.x[::-1, 16:48, ::2], (1, 0, 2, 3)), (4, 8, 8, 14, 28))
    total = net.sum(net.broadcast_to(view, (2, *view.shape)), 0, name="sum")
    assert launches(net.flow(total)) == ["sum"]


def test_a_reshape_is_copied_only_if_it_merges_axes_that_lie_apart():
    net = Net()
    flat = net.reshape(net.transpose(net.x, (0, 2, 3, 1), name="last"), (-1, 64))
    assert launches(net.flow(net.argmax(flat, 0, name="best"))) == ["last.copy", "best"]
    net = Net()
    assert launches(net.flow(net.reshape(net.transpose(net.x, name="t"), -1))) == ["t.copy"]


@on_both
def test_producers_write_straight_into_nested_concatenations(target, dtype):
    net = Net(dtype, (8, 28, 28, 64))
    h = net.max_pool(net.x, 3, stride=1, padding=1, layout="NHWC", name="pool")
    for layer in range(3):
        w = net.weights(32, 3, 3, h.shape[3])
        h = net.concat(
            [h, net.relu(net.forward(h, w, padding=1, layout="NHWC", name=f"c{layer}"))], 3
        )
    assert launches(net.flow(h), target) == ["pool", "c0.gemm", "c1.gemm", "c2.gemm"]


def test_the_halves_of_a_split_are_joined_again_with_no_copy():
    net = Net(shape=(8, 28, 28, 64))
    halves = net.split(net.exp(net.x, name="whole"), 2, 3)
    joined = net.concat([*halves, net.relu(halves[1], name="more")], 3)
    assert launches(net.flow(joined)) == ["whole", "more"]


@on_both
def test_a_group_norm_as_exporters_write_it_stays_channels_last(target, dtype):
    net = Net(dtype)
    rows = net.layer_norm(net.reshape(net.conv(net.x, "a"), (8, 4, -1)), name="norm")
    h = net.reshape(rows * net.weights(4, 1), SHAPE) * net.weights(64, 1, 1)
    names = launches(net.flow(net.conv(net.silu(h), "b")), target)
    assert names[names.index("a.gemm") :][:3] == ["a.gemm", "norm", "b.gemm"]


def test_zero_padding_goes_into_the_convolution_and_other_padding_does_not():
    for options, padding in [
        ({}, ((1, 2), (3, 1))),
        ({"value": 1}, ((1, 1),) * 2),
        ({"mode": "edge"}, ((1, 1),) * 2),
    ]:
        net = Net()
        padded = net.pad(net.x, [(0, 0), (0, 0), (0, 1), (2, 0)], name="pad", **options)
        lowered = lower(net.flow(net.conv(padded, "a")), CPU)
        assert lowered.operations[0].problem.padding == padding
        assert ("pad" in lowered.tasks.nodes) == bool(options)


@pytest.mark.parametrize("transposed", [False, True])
def test_batch_norm_and_constant_scales_go_into_the_weights(transposed):
    net = Net()
    y = net.batch_norm(
        net.conv(net.x, "a", transposed=transposed), *(net.weights(64) for _ in range(4))
    )
    flow = optimised(net.flow(2 * (y * net.weights(64, 1, 1) - 1)))
    (left,) = (op for op in flow.operations if op.result not in flow.fixed)
    assert (left.name, left.after, left.problem.bias) == ("a", None, True)


@pytest.mark.parametrize(
    ("dtype", "scaled"),
    [
        ("float16", lambda net, h: h * 1e-4),
        ("float16", lambda net, h: h * net.constant(np.full((64, 1, 1), 40000, "float16"))),
        ("float32", lambda net, h: h * np.inf),
        ("float32", lambda net, h: h / 6),
        ("float32", lambda net, h: h * net.weights(28)),
        ("float32", lambda net, h: net.cast(net.cast(h, "float16") * 2, "float32")),
    ],
    ids=["underflow", "overflow", "infinite", "division", "not by channel", "cast"],
)
def test_what_would_harm_the_weights_stays_in_the_epilogue(dtype, scaled):
    net = Net(dtype)
    (fused,) = optimised(net.flow(scaled(net, net.conv(net.x, "a")))).operations
    assert fused.inputs[1] is net.w
    assert fused.after


def normed(graph, y, variance, **options):
    mean, variance = (graph.constant(np.array(v, "float32")) for v in ([0, 0, 0], variance))
    return graph.batch_norm(y, mean, variance, **options)


def steep(graph, y):
    return y * graph.exp(graph.constant(np.full(3, 80, "float32")))


@pytest.mark.parametrize(
    ("dtype", "x", "w", "ending", "expected"),
    [
        ("float16", 2**-7, 2048, lambda g, y: y * 64, 1024),
        ("float16", 2**-10, 1, lambda g, y: y * 64 * 64 * 64, 256),
        ("float16", 2**15, 0.01, lambda g, y: y * 2**-6 * 2**-6 * 2**-6, 0.01 / 8),
        ("float16", 2**15, 165 * 2**-24, lambda g, y: y * 2**-6, 165 * 2**-15),
        ("float16", 2001, 1, lambda g, y: (y - 2000) * 50, 50),
        ("float16", 60000, 0.01, lambda g, y: normed(g, y, [1e10] * 3), 0.006),
        ("float16", 2**-10, 512, lambda g, y: normed(g, y, [0] * 3, eps=2**-16), 128),
        ("float32", 1, 1, lambda g, y: normed(g, y, [0] * 3, eps=0), np.inf),
        ("float32", 1e-20, 1e10, steep, 1e-10 * np.exp(80)),
    ],
)
def test_folding_neither_overflows_nor_underflows(monkeypatch, dtype, x, w, ending, expected):
    simulation.simulate_kernels(monkeypatch)
    graph = graphconv.Graph()
    y = graph.input("x", (1, 1), dtype) @ graph.constant(np.full((1, 3), w, dtype))
    graph.output("y", ending(graph, y))
    got = simulation.run(lower(graph._flow(), CPU), {"x": np.full((1, 1), x, dtype)})["y"]
    np.testing.assert_allclose(got.astype(float), np.full((1, 3), expected), 2e-3)


def test_a_norm_with_a_channel_switched_off_is_still_folded():
    net = Net("float16", (1, 64))
    scale = net.constant(np.array([1, 1e-8, 0.5], "float32"))
    flow = optimised(net.flow(normed(net, net.x @ net.weights(64, 3), [1, 1, 1], scale=scale)))
    assert not any(getattr(operation, "after", None) for operation in flow.operations)


def test_padding_stays_out_of_a_convolution_whose_solver_takes_none():
    net = Net()
    padded = net.pad(net.x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    y = net.forward(padded, net.weights(64, 64, 1, 1), solver="gemm_1x1")
    assert lower(net.flow(y), CPU).operations[0].solver == "gemm_1x1"


@on_both
def test_a_constant_matrix_that_a_batch_shares_is_held_once(target, dtype):
    net = Net(dtype, (32, 64, 48))
    tasks = lower(net.flow(net.weights(16, 64) @ net.x), target).tasks
    constants = [t for t in tasks.tensors.values() if t.role is Role.CONSTANT]
    assert [t.size for t in constants if not t.name.endswith(".tables")] == [16 * 64]


def test_bias_residual_and_relu_need_no_program_of_their_own():
    def program(ending):
        net = Net(shape=(8, 28, 28, 64))
        y = net.forward(net.x, net.input("v", (64, 3, 3, 64)), padding=1, layout="NHWC")
        *_, node = lower(net.flow(ending(net, y)), CPU).tasks.nodes.values()  # after any packing
        return node.program

    fused = program(lambda net, y: net.relu(net.x + (y + net.input("bias", (64,)))))
    assert fused == program(lambda net, y: y) != program(lambda net, y: net.silu(y))


def test_the_later_of_two_convolutions_takes_their_sum():
    net = Net()
    early, late = net.conv(net.x, "early"), net.conv(net.exp(net.x), "late")
    *_, fused = optimised(net.flow(late + early)).operations
    assert (fused.name, fused.inputs[2:]) == ("late", (early,))


def test_chains_go_before_and_after_a_reduction_and_a_softmax():
    net = Net()
    spread = net.sqrt(net.mean(net.x * net.x, (2, 3), keepdims=True, name="mean") + 1)
    odds = net.softmax(spread * 2, 1, name="softmax") * spread
    assert launches(net.flow(odds)) == ["mean", "softmax"]


@pytest.mark.parametrize(
    "outputs",
    [
        lambda net, h: [net.relu(h), h],
        lambda net, h: [net.relu(h), net.exp(h)],
        lambda net, h: [h + net.input("more", (2, *SHAPE), "float32")],
        lambda net, h: [net.cast(h, "float16")],
        lambda net, h: [net.backward_weights(h, h, net.w.shape, padding=1) + net.w],
    ],
    ids=["output", "two readers", "grows", "another type", "dw"],
)
def test_what_a_kernel_cannot_end_in_is_not_fused(outputs):
    net = Net()
    flow = net.flow(*outputs(net, net.conv(net.x, "a")))
    assert optimised(flow, Passes(reorder=False)).operations == flow.operations


def test_a_long_chain_is_cut_into_kernels_that_fit():
    net = Net()
    h = net.x
    for step in range(100):
        h = net.tanh(h * net.input(f"x{step}", SHAPE) + step)
    assert 10 < len(launches(net.flow(h))) <= 20


def test_solvers_share_their_own_transposes():
    flow = backward_flow(graphconv.Problem("backward_data", SHAPE, (64, 64, 3, 3)), ("dx", "dw"))
    for passes, copies in ((NO_PASSES, 2), (Passes(), 1)):
        names = launches(flow, passes=passes, **NHWC_SOLVER)
        assert sum(name.endswith("transpose_dy") for name in names) == copies


def test_weights_that_layers_share_are_packed_once_for_the_cpu():
    net = Net()
    h = net.conv(net.conv(net.x, "a"), "b")
    tasks, setup, *_ = lower(net.flow(net.conv(h, "c") + h), CPU, **NHWC_SOLVER)
    assert list(setup.recipes) == ["a.gemm_filter"]
    for name in "abc":
        read = {use.tensor.name: use.tensor.role for use in tasks.nodes[f"{name}.gemm"].accesses}
        assert read["a.gemm_filter"] is Role.CONSTANT
    assert "w" not in tasks.tensors


def test_only_what_depends_on_constants_alone_runs_beforehand():
    net = Net()
    fixed = net.relu(net.w + net.w, name="fixed")
    (users,) = net.kernel(
        "source",
        "f",
        inputs=[fixed],
        outputs=[(net.w.shape, "float32")],
        global_size=1,
        name="users",
    )
    tasks, setup, *_ = lower(net.flow(net.add(users, net.exp(fixed), name="after")), CPU)
    assert [node.name for node in setup.nodes] == ["fixed", "exp#0"]
    assert list(tasks.nodes) == ["users", "after"]


def test_packing_a_constant_filter_is_not_held_against_a_back_end():
    problem = graphconv.Problem("forward", (1, 14, 14, 256), (1024, 1, 1, 256), layout="NHWC")
    target = replace(HOPPER, waits_for_host=True)
    given, constant = (choose(problem, target, constant_filter=flag) for flag in (False, True))
    assert "portable" in given.solution.config
    assert "wgmma_f32" in constant.solution.config


def test_derived_constants_have_the_same_recipe_exactly_if_they_are_equal():
    def recipes(batch, weights, factor):
        graph = graphconv.Graph()
        graph.output(
            "y", graph.input("x", (batch, 9)) + graph.exp(graph.constant(weights) * factor)
        )
        kept.append(graph)
        return set(lower(graph._flow(), CPU).setup.recipes.values())

    kept, ones = [], np.ones(9, np.float32)
    assert recipes(1, ones, 2) == recipes(5, ones.copy(), 2)
    assert len(recipes(1, ones, 2) | recipes(1, ones, 3) | recipes(1, -ones, 2)) == 3


def test_large_constants_are_prepared_in_several_runs():
    graph = graphconv.Graph()
    total = graph.input("x", (5 << 20,), "float32")
    constant = graph.constant(np.zeros(total.shape, np.float32))
    for step in range(3):
        total += constant + step
    graph.output("y", total)
    setup = lower(graph._flow(), CPU).setup
    assert [len(tasks.nodes) for tasks in setup.graphs(setup.recipes)] == [1, 1, 1]
    assert len(setup.graphs(list(setup.recipes)[:1])) == 1


def test_a_wasteful_order_is_replaced_and_a_good_one_kept():
    net = Net()
    large = [(net.x + step)[::-1] for step in range(8)]
    flow = net.flow(net.concat([net.max_pool(h, 28) for h in large], 1))
    assert max(live_bytes(flow)) > 8 * net.x.nbytes
    ordered = order_for_memory(flow)
    assert max(live_bytes(ordered)) < 1.1 * net.x.nbytes
    assert order_for_memory(ordered).operations == ordered.operations


def test_a_tight_limit_takes_leaner_solutions_before_it_fails():
    net = Net("float16")
    flow = net.flow(net.backward_weights(net.relu(net.x), net.x, net.w.shape, padding=1))
    free = minimum_workspace(lower(flow, HOPPER).tasks, H100.alignment)
    with pytest.raises(graphconv.WorkspaceError, match="workspace_limit is 1000") as refusal:
        lower(flow, HOPPER, workspace_limit=1000)
    assert refusal.value.required_bytes == net.x.nbytes < free
    tasks = lower(flow, HOPPER, workspace_limit=net.x.nbytes).tasks
    assert minimum_workspace(tasks, H100.alignment) == net.x.nbytes


def test_a_new_operation_gets_its_declared_layout_and_must_write_its_result():
    seen = []

    @dataclass(frozen=True, eq=False)
    class Idle(Computation):
        def add_nodes(self, tasks, inputs, outputs, site):
            seen.extend(view.strides for view in inputs + outputs)

    class Silent(Operation):
        def emit(self, emitter):
            pass

    for kind in (Idle, Silent):
        net = Net("float16")
        h = net.conv(net.conv(net.x, "a"), "b")[:, ::-1]
        with net._step("new", "") as step:
            y = step.result(kind("new", (h,), step.value(h.shape, h.dtype)))
        with pytest.raises(graphconv.Error, match=r"'new'.*result"):
            lower(net.flow(net.conv(y, "c")), HOPPER)
    assert seen == [dense_strides(SHAPE)] * 2
    with pytest.raises(TypeError, match="abstract"):
        Computation("new", (), ())
