"""Each pass alone, on descriptions of devices."""

from collections import Counter

import numpy as np
import pytest

import graphconv
from graphconv.graph import passes, task_passes
from graphconv.graph.backward import backward_flow
from graphconv.graph.dataflow import Transpose
from graphconv.graph.layouts import move_channels_last
from graphconv.graph.lowering import NO_PASSES, lower
from graphconv.graph.order import live_bytes, order_for_memory
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.schedule import minimum_workspace
from graphconv.scheduler.plan.tasks import Role
from tests.support.devices import AVX2_CPU, H100

CPU, HOPPER = Target(AVX2_CPU), Target(H100)
SHAPE = (8, 64, 28, 28)
NHWC_SOLVER = {"solver": "implicit_gemm_nhwc"}


class Net(graphconv.Graph):
    def __init__(self, dtype="float32"):
        super().__init__()
        self.x = self.input("x", SHAPE, dtype)
        self.w = self.constant(np.ones((64, 64, 3, 3), dtype), name="w")

    def conv(self, x, name, **options):
        return self.forward(x, self.w, padding=1, name=name, **options)

    def flow(self, *outputs):
        for index, tensor in enumerate(outputs):
            self.output(f"y{index}", tensor)
        return self._draft.snapshot()


def names(flow):
    return [operation.name for operation in flow.operations]


def kinds(tasks):
    return Counter(node.kind for node in tasks.nodes.values())


def transposed(flow):
    """What the remaining transposes read."""
    operations = passes.drop_unused(flow).operations
    return [op.inputs[0].name for op in operations if isinstance(op, Transpose)]


def all_channels_last(flow):
    return move_channels_last(flow, lambda problem, *_: problem.layout.count("NCHW"), CPU)


def test_unused_operations_are_dropped():
    net = Net()
    kept = net.relu(net.x, name="kept")
    net.relu(net.conv(kept, "dead"), name="also dead")
    assert names(passes.drop_unused(net.flow(kept))) == ["kept"]


def test_unused_nodes_are_dropped_with_their_tensors():
    net = Net()
    net.conv(net.x, "dead")
    tasks = lower(net.flow(net.relu(net.x, name="kept")), CPU, passes=NO_PASSES).tasks
    assert "w" in tasks.tensors
    dropped = task_passes.drop_unused_nodes(tasks)
    assert (list(dropped.nodes), set(dropped.tensors)) == (["kept"], {"x", "y0"})


def test_transposes_cancel_across_pools_and_concatenations():
    net = Net()
    h = net.max_pool(net.conv(net.x, "a"), 3, stride=1, padding=1, name="pool")
    moved = all_channels_last(net.flow(net.conv(net.concat([h, h], 0, name="cat"), "b")))
    assert {"a.nhwc", "pool.nhwc", "cat.nhwc"} < set(transposed(moved))
    assert sorted(transposed(passes.cancel_transposes(moved))) == ["b.nhwc", "w", "w", "x"]


def test_a_transpose_back_stays_for_an_output():
    net = Net()
    h = net.conv(net.x, "a")
    flow = passes.cancel_transposes(all_channels_last(net.flow(h, net.conv(h, "b"))))
    assert transposed(flow).count("a.nhwc") == 1
    assert flow.operations[-2].inputs[0].name == "a.nhwc"


def test_consumers_share_a_transpose():
    net = Net()
    moved = all_channels_last(net.flow(net.conv(net.x, "a"), net.conv(net.x, "b")))
    assert transposed(moved).count("x") == 2
    assert sorted(transposed(passes.share_transposes(moved))) == ["a.nhwc", "b.nhwc", "w", "x"]


def test_solvers_share_their_own_transposes():
    flow = backward_flow(graphconv.Problem("backward_data", SHAPE, (64, 64, 3, 3)), ("dx", "dw"))

    def copies_of_dy(tasks):
        return sum(name.endswith("transpose_dy") for name in tasks.nodes)

    apart = lower(flow, CPU, passes=NO_PASSES, **NHWC_SOLVER).tasks
    assert copies_of_dy(apart) == 2
    assert copies_of_dy(task_passes.share_transpose_nodes(apart)) == 1
    assert copies_of_dy(lower(flow, CPU, **NHWC_SOLVER).tasks) == 1


@pytest.mark.parametrize("options", [{}, NHWC_SOLVER])
def test_a_residual_network_on_tensor_cores_transposes_only_at_its_ends(options):
    net = Net("float16")
    h = net.x
    for block in range(3):
        inner = net.relu(net.conv(h, f"first{block}"))
        h = net.relu(net.add(net.conv(inner, f"second{block}"), h))
    setups, tasks = lower(net.flow(h), HOPPER, **options)
    found = kinds(tasks)
    assert (found["gemm"], found["add"], found["relu"]) == (6, 0, 0)
    assert found["transpose"] <= 2
    assert not setups
    assert sum(tensor.role is Role.CONSTANT for tensor in tasks.tensors.values()) == 1


def test_the_transpose_of_a_constant_becomes_a_constant():
    net = Net()
    rows = np.arange(64 * 28, dtype=np.float32).reshape(64, 28, 1)
    moved = all_channels_last(net.flow(net.add(net.conv(net.x, "a"), net.constant(rows))))
    flow = passes.transpose_constants(passes.cancel_transposes(moved))
    assert len(transposed(flow)) == 2  # the input's and the result's
    data = {value.shape: data for value, data in flow.constants.items()}
    assert data.keys() == {(64, 3, 3, 64), (1, 28, 1, 64)}
    assert data[1, 28, 1, 64] == rows.transpose(1, 2, 0).tobytes()


def test_constant_weights_are_packed_once_for_the_cpu():
    net = Net()
    h = net.conv(net.conv(net.x, "a"), "b")
    (setup,), tasks = lower(net.flow(net.add(net.conv(h, "c"), h)), CPU, **NHWC_SOLVER)
    assert [name for name in setup.nodes if "pack" in name] == ["a.gemm_pack"]
    for name in "abc":
        read = {use.tensor.name: use.tensor.role for use in tasks.nodes[f"{name}.gemm"].accesses}
        assert read["a.gemm_filter"] is Role.CONSTANT
    assert "w" not in tasks.tensors


def test_only_what_depends_on_constants_alone_is_hoisted():
    net = Net()
    fixed = net.relu(net.add(net.w, net.w, name="sum"), name="fixed")
    launch = {"outputs": [(net.w.shape, "float32")], "global_size": 1}
    (users,) = net.kernel("source", "f", inputs=[fixed], name="users", **launch)
    after = net.relu(net.relu(users, name="after"), name="end")
    tasks = lower(net.flow(after, net.relu(fixed, name="result")), CPU, passes=NO_PASSES).tasks
    (setup,), rest = task_passes.hoist_constants(tasks)
    assert list(setup.nodes) == ["sum", "fixed"]
    assert list(rest.nodes) == ["users", "after", "end", "result"]
    assert (setup.tensors["fixed"].role, rest.tensors["fixed"].role) == (Role.OUTPUT, Role.CONSTANT)


def test_large_constants_are_prepared_in_several_runs():
    graph = graphconv.Graph()
    total = graph.input("x", (3 << 20,), "float32")
    constant = graph.constant(np.zeros(total.shape, np.float32))
    for _ in range(3):
        total = graph.add(total, graph.relu(graph.cast(constant, "float32")))
    graph.output("y", total)
    assert [len(setup.nodes) for setup in lower(graph._draft.snapshot(), CPU).setups] == [2, 2, 2]


def test_bias_residual_and_relu_fuse_into_the_convolution():
    net = Net()
    bias = net.input("bias", (64, 1, 1), "float32")
    y = net.relu(net.add(net.x, net.add(net.conv(net.x, "a"), bias)))
    (fused,) = passes.fuse_epilogues(net.flow(y)).operations
    assert (fused.inputs, fused.outputs) == ((net.x, net.w, bias, net.x), (y,))
    assert (fused.problem.bias, fused.addend, fused.problem.activation) == (True, net.x, "relu")


def test_the_later_of_two_convolutions_takes_their_sum():
    net = Net()
    early, late = net.conv(net.x, "early"), net.conv(net.x, "late")
    _, fused = passes.fuse_epilogues(net.flow(net.add(late, early))).operations
    assert (fused.name, fused.addend) == ("late", early)


@pytest.mark.parametrize(
    "outputs",
    [
        lambda net, h: [net.relu(h), h],
        lambda net, h: [net.relu(h), net.relu(h)],
        lambda net, h: [net.add(h, h)],
        lambda net, h: [net.add(h, net.input("row", (28,), "float32"))],
        lambda net, h: [net.add(h, net.input("more", (2, *SHAPE), "float32"))],
        lambda net, h: [net.add(net.conv(h, "b", activation="relu"), net.x)],
        lambda net, h: [net.add(net.backward_weights(h, h, net.w.shape, padding=1), net.w)],
    ],
    ids=["output", "two readers", "twice", "not per channel", "grows", "after relu", "dw"],
)
def test_what_would_change_a_result_is_not_fused(outputs):
    net = Net()
    flow = net.flow(*outputs(net, net.conv(net.x, "a")))
    assert passes.fuse_epilogues(flow).operations == flow.operations


def test_a_wasteful_order_is_replaced_and_a_good_one_kept():
    net = Net()
    large = [net.relu(net.x) for _ in range(8)]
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
