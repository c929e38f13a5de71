"""Graphs as a user writes, plans, calls and debugs them."""

import json

import networkx as nx
import numpy as np
import pytest
import trio

import graphconv
from graphconv.problem.reference import reference, reference_bias_gradient
from tests.support.runtimes import integers

SHAPE = (2, 16, 6, 6)
SOURCE = """
kernel void scale(global const float *x, global float *y, float by) {
    y[get_global_id(0)] = by * x[get_global_id(0)];
}
kernel void split(global const uchar *x, global float *low, global long *high, int bits) {
    const size_t i = get_global_id(1) * get_global_size(0) + get_global_id(0);
    low[i] = x[i] & ((1 << bits) - 1);
    high[i] = (x[i] >> bits) + EXTRA;
}
"""


def convolved(x, w, **options):
    return reference(graphconv.Problem("forward", x.shape, w.shape, **options), x, w)


def residual_block(weights, shape=SHAPE):
    graph = graphconv.Graph()
    x, w = graph.input("x", shape, weights.dtype), graph.constant(weights)
    h = graph.forward(x, w, padding=1, activation="relu", name="first")
    graph.output("y", graph.relu(graph.add(graph.forward(h, w, padding=1, name="second"), x)))
    return graph


def block_case():
    x, w = integers(SHAPE, 0), integers((16, 16, 3, 3), 1)
    h = np.maximum(convolved(x, w, padding=1), 0)
    return x, w, h, np.maximum(convolved(h, w, padding=1) + x, 0)


def scale(graph, x, by, **options):
    launch = {"global_size": (int(np.prod(x.shape)),), "options": ["-DEXTRA=7"], **options}
    outputs, scalars = [(x.shape, x.dtype)], [np.float32(by)]
    return graph.kernel(SOURCE, "scale", inputs=[x], outputs=outputs, scalars=scalars, **launch)[0]


async def test_a_plan_holds_a_snapshot_of_the_weights_and_the_graph(runtime):
    x, w, _, y = block_case()
    given = np.asfortranarray(w).astype(">f4")
    graph = residual_block(given)
    given[...] = 0
    plan = await graphconv.plan(graph, runtime=runtime)
    graph.output("later", graph.input("more", (1,), "float32"))
    results = await plan(x=x)
    assert (list(results), plan.solver) == (["y"], None)
    np.testing.assert_array_equal(results["y"], y)
    out = np.full(SHAPE, np.nan, np.float32)
    assert (await plan(x, out={"y": out}))["y"] is out
    np.testing.assert_array_equal(out, y)


async def test_device_arrays_serve_as_constants_and_operands(runtime):
    x, w, _, y = block_case()
    plan = await graphconv.plan(residual_block(await runtime.to_device(w)), runtime=runtime)
    results = await plan(x=await runtime.to_device(x))
    np.testing.assert_array_equal(results["y"].get(), y)


def test_graphs_are_planned_without_a_loop_and_under_trio(runtime):
    x, w, _, y = block_case()
    plan = graphconv.sync.plan(residual_block(w), runtime=runtime)
    np.testing.assert_array_equal(plan(x=x)["y"], y)

    async def main():
        return await (await graphconv.plan(residual_block(w), runtime=runtime))(x=x)

    np.testing.assert_array_equal(trio.run(main)["y"], y)


async def test_dumps_and_debug_reports_use_the_names_given(runtime, tmp_path):
    x, w, h, _ = block_case()
    plan = await graphconv.plan(residual_block(w), runtime=runtime, solver="implicit_gemm_nhwc")
    plan.dump(tmp_path / "plan.json")
    dumped = nx.node_link_graph(json.loads((tmp_path / "plan.json").read_text()))
    assert nx.has_path(dumped, "first.gemm", "second.gemm")
    report = await plan.debug(x=x)
    np.testing.assert_array_equal(report.tensors["first"], h)
    assert report.first_nonfinite is None
    assert (await plan.debug(x=np.full_like(x, 3e38))).first_nonfinite.startswith("first.")


async def test_a_debug_report_has_what_the_passes_remove(runtime):
    x, w, _, _ = block_case()
    graph = graphconv.Graph()
    weights = graph.relu(graph.constant(w), name="positive")
    before = graph.forward(graph.input("x", SHAPE), weights, padding=1, name="before")
    graph.output("y", graph.relu(before, name="after"))
    plan = await graphconv.plan(graph, runtime=runtime)
    assert not {"before", "after", "positive"} & {*plan.buffers, *plan.graph}
    tensors = (await plan.debug(x=x)).tensors
    problem = graphconv.Problem("forward", SHAPE, w.shape, padding=1)
    expected = reference(problem, x, np.maximum(w, 0))
    np.testing.assert_array_equal(tensors["positive"], np.maximum(w, 0))
    np.testing.assert_array_equal(tensors["before"], expected)
    np.testing.assert_array_equal(tensors["after"], np.maximum(expected, 0))


async def test_inputs_constants_and_repeats_can_be_outputs(runtime):
    graph, array = graphconv.Graph(), integers((3, 5))
    x = graph.input("x", array.shape, "float32")
    graph.input("unused", (2,), "int8")
    y = graph.relu(x, name="b")
    for name, tensor in {"a": y, "b": x, "c": y, "d": graph.constant(-array)}.items():
        graph.output(name, tensor)
    results = await (await graphconv.plan(graph, runtime=runtime))(array, np.zeros(2, np.int8))
    relu = np.maximum(array, 0)
    np.testing.assert_equal(results, {"a": relu, "b": array, "c": relu, "d": -array})


async def test_an_empty_batch_gives_empty_results_and_zero_gradients(runtime):
    graph, shape = graphconv.Graph(), (0, *SHAPE[1:])
    x, w = graph.input("x", shape, "float32"), graph.constant(integers((16, 16, 1, 1)))
    h = graph.add(graph.forward(x, w), x)
    graph.output("y", graph.max_pool(graph.concat([h, x], 1), 2))
    graph.output("dw", graph.add(graph.backward_weights(x, h, w.shape), w))
    graph.output("db", graph.backward_bias(h))
    results = await (await graphconv.plan(graph, runtime=runtime))(np.zeros(shape, np.float32))
    assert results["y"].shape == (0, 32, 3, 3)
    np.testing.assert_array_equal(results["dw"], integers(w.shape))
    np.testing.assert_array_equal(results["db"], np.zeros(16))


@pytest.mark.parametrize("transposed", [False, True])
async def test_large_constant_filters_are_packed_without_changing_the_result(runtime, transposed):
    x, bias = integers((3, 5, 5, 32)), integers((256,), 2)
    w = integers((32, 3, 3, 256) if transposed else (256, 3, 3, 32), 1)
    options = {"layout": "NHWC", "padding": 1, "transposed": transposed}
    y = convolved(x, w, **options)
    graph, other = graphconv.Graph(), integers(y.shape, 3)
    h = graph.forward(graph.input("x", x.shape), graph.constant(w), **options)
    h = graph.add(graph.add(h, graph.constant(bias)), graph.input("other", y.shape))
    graph.output("y", graph.relu(h))
    plan = await graphconv.plan(graph, runtime=runtime)
    np.testing.assert_array_equal((await plan(x, other))["y"], np.maximum(y + bias + other, 0))


async def test_winograd_transforms_constant_filters_at_plan_time(runtime):
    x, w, _, y = block_case()
    plan = await graphconv.plan(residual_block(w), runtime=runtime, solver="winograd")
    problem = graphconv.Problem("forward", x.shape, w.shape, padding=1)
    alone = await graphconv.plan(problem, runtime=runtime, solver="winograd")
    assert "transform_w" in alone.graph
    assert not [name for name in plan.graph if name.endswith("transform_w")]
    np.testing.assert_allclose((await plan(x))["y"], y, atol=1e-5 * y.max())


@pytest.mark.parametrize("backend", ["mma", "wgmma"])
def test_a_fused_block_is_exact_on_tensor_cores(backend):
    shape = (2, 64, 6, 6)
    x, w = integers(shape), integers((64, 64, 3, 3), 1) * (integers((64, 64, 3, 3), 2) == 0)
    h = np.maximum(convolved(x, w, padding=1), 0)
    y = np.maximum(convolved(h, w, padding=1) + x, 0)
    with graphconv.Runtime(backend=backend):
        graph = residual_block(w.astype(np.float16), shape)
        got = graphconv.sync.plan(graph, solver="implicit_gemm_nhwc")(x.astype(np.float16))["y"]
    np.testing.assert_array_equal(got, y.astype(np.float16))


async def test_a_users_kernel_takes_inputs_outputs_and_scalars(runtime):
    graph, array = graphconv.Graph(), np.arange(24, dtype=np.uint8).reshape(4, 6)
    low, high = graph.kernel(
        SOURCE,
        "split",
        inputs=[graph.input("x", array.shape, "uint8")],
        outputs=[(array.shape, "float32"), (array.shape, np.int64)],
        global_size=(6, 4),
        local_size=(3, 2),
        scalars=[np.int32(2)],
        options=["-DEXTRA=7"],
    )
    graph.output("low", scale(graph, low, 0.5))
    graph.output("high", high)
    results = await (await graphconv.plan(graph, runtime=runtime))(x=array)
    np.testing.assert_equal(results, {"low": (array & 3) / 2, "high": (array >> 2) + 7})


async def test_independent_kernels_take_different_queues(runtime, shared_workspace):
    graph, array = graphconv.Graph(), integers((24,))
    x = graph.constant(array)
    left, right = (scale(graph, x, by, name=name) for name, by in (("left", 2), ("right", 3)))
    graph.output("y", graph.add(left, right))
    plan = await graphconv.plan(graph, runtime=runtime)
    assert plan.graph.nodes["left"]["queue"] != plan.graph.nodes["right"]["queue"]
    np.testing.assert_array_equal((await plan())["y"], 5 * array)


async def test_a_kernel_that_does_not_build_is_named_with_the_log(runtime):
    graph = graphconv.Graph()
    source = "kernel void f(global float *y) { y[0] = missing_name; }"
    (y,) = graph.kernel(source, "f", outputs=[((1,), "float32")], global_size=1, name="mine")
    graph.output("y", y)
    with pytest.raises(graphconv.DeviceError, match=r"(?s)'mine'.*missing_name"):
        await graphconv.plan(graph, runtime=runtime)


@pytest.mark.parametrize("limit", [None, 0, 20_000])
@pytest.mark.parametrize("solver", [None, "gemm_col2im", "implicit_gemm_nhwc"])
async def test_backward_is_one_graph_within_the_limit(runtime, shared_workspace, solver, limit):
    x, w, dy = integers((4, 6, 11, 9)), integers((10, 6, 3, 3), 1), integers((4, 10, 5, 4), 2)
    options = {"stride": 2, "solver": solver, "runtime": runtime}
    if solver and limit == 0:
        with pytest.raises(graphconv.WorkspaceError) as refusal:
            await graphconv.backward(x, w, dy, workspace_limit=limit, **options)
        limit = refusal.value.required_bytes
    with graphconv.profile() as profile:
        dx, dw, db = await graphconv.backward(x, w, dy, workspace_limit=limit, **options)
    (plan,) = profile.plans
    assert limit is None or plan.workspace_bytes <= limit
    for direction, got, operands in (("data", dx, (dy, w)), ("weights", dw, (x, dy))):
        problem = graphconv.Problem(f"backward_{direction}", x.shape, w.shape, stride=2)
        np.testing.assert_array_equal(got, reference(problem, *operands))
    np.testing.assert_array_equal(db, reference_bias_gradient(dy, "NCHW"))


@pytest.mark.parametrize("is_output", [False, True])
async def test_a_debug_report_keeps_a_result_whose_name_an_output_takes(runtime, is_output):
    x, w, _, _ = block_case()
    graph = graphconv.Graph()
    y = graph.forward(graph.input("x", SHAPE), graph.constant(w), padding=1, name="y")
    graph.output("y", graph.relu(y))
    if is_output:
        graph.output("z", y)
    tensors = (await (await graphconv.plan(graph, runtime=runtime)).debug(x=x)).tensors
    expected = convolved(x, w, padding=1)
    np.testing.assert_array_equal(tensors["y.value"], expected)
    np.testing.assert_array_equal(tensors["y"], np.maximum(expected, 0))


async def test_a_solution_serves_only_the_gradients_that_it_is_valid_for(runtime):
    x, w, dy = integers((2, 16, 8, 8)), integers((16, 16, 3, 3), 1), integers((2, 16, 4, 4), 2)
    geometry = {"stride": 2, "padding": 1}
    data, weights = (
        graphconv.Problem(f"backward_{kind}", x.shape, w.shape, **geometry)
        for kind in ("data", "weights")
    )
    solutions = graphconv.solutions(data, runtime=runtime)
    merged = next(found for found in solutions if "merge=1" in found.config)
    options = {"solver": merged, "runtime": runtime, **geometry}
    dx, dw, _ = await graphconv.backward(x, w, dy, **options)
    np.testing.assert_array_equal(dx, reference(data, dy, w))
    np.testing.assert_array_equal(dw, reference(weights, x, dy))
    with pytest.raises(graphconv.SolverError, match="no variant"):
        await graphconv.backward(x, w, dy, needs=(False, True, False), **options)
