"""What profiles and debug reports say of a real graph."""

import json
from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest

import graphconv
from graphconv import BadValue, ProblemError
from graphconv.graph.lowering.lower import lower
from graphconv.graph.small_graphs import convolution_flow
from graphconv.kernels.common.target import Target
from graphconv.problem.reference import reference
from graphconv.scheduler.plan.schedule import make_schedule
from tests.support.devices import AVX2_CPU, H100
from tests.support.markers import long

SHAPE = (1, 8, 6, 6)


def arrays(**spoiled):
    rng = np.random.default_rng(0)
    shapes = {"x": SHAPE, "w1": (8, 8, 3, 3), "w2": (8, 8, 3, 3), "scale": (8, 1, 1), "shift": ()}
    made = {name: np.array(rng.integers(1, 4, shape), np.float32) for name, shape in shapes.items()}
    for name, value in spoiled.items():
        made[name].flat[-1] = value
    return made


def network(given):
    graph = graphconv.Graph("two layers")
    x = graph.input("x", SHAPE)
    w1, w2, scale, shift = (graph.constant(a, name=k) for k, a in given.items() if k != "x")
    h = graph.relu(graph.forward(x, w1, padding=1, name="first"), name="active")
    h = graph.multiply(graph.forward(h, w2, padding=1, name="second"), scale, name="scaled")
    graph.output("y", graph.add(h, shift, name="shifted"))
    return graph


async def debugged(**spoiled):
    given = arrays(**spoiled)
    plan = await graphconv.plan(network(given), solver="implicit_gemm_nhwc")
    return await plan.debug(given["x"])


def expected():
    given = arrays()
    problem = graphconv.Problem("forward", SHAPE, (8, 8, 3, 3), padding=1)
    second = reference(problem, first := reference(problem, given["x"], given["w1"]), given["w2"])
    return {"y": second * given["scale"] + given["shift"], "second": second, "first": first}


def layers(flow, device=AVX2_CPU, **options):
    tasks = lower(flow, Target(device), **options).tasks
    return [layer for layer, _ in make_schedule(tasks, alignment=256, queues=1).layers]


async def test_a_profile_ranks_layers_by_their_names_and_loses_no_time():
    given = arrays()
    plan = await graphconv.plan(network(given), solver="implicit_gemm_nhwc")
    x = await graphconv.to_device(given["x"])
    with graphconv.profile() as profile:
        for _ in range(3):
            await plan(x)
    found = {layer.name: layer for layer in profile.layers}
    first, times = found["first"], [layer.time_ms for layer in profile.layers]
    assert times == sorted(times, reverse=True)
    assert sum(times) == pytest.approx(profile.kernel_ms)
    assert sum(layer.share for layer in profile.layers) == pytest.approx(1)
    assert (first.fused, found["second"].fused) == (("active",), ("scaled", "shifted"))
    assert (first.operation, first.geometry) == ("conv", "3x3 8->8 on 1x6x6")
    assert (first.solver, first.measured, first.calls) == ("implicit_gemm_nhwc", False, 3)
    assert first.gflops == pytest.approx(3 * 2 * 36 * 8 * 8 * 9 / first.time_ms / 1e6)
    assert first.gb_per_s == pytest.approx(3 * 4 * (2 * 288 + 576) / first.time_ms / 1e6)


@pytest.mark.parametrize(
    ("direction", "w", "options", "said"),
    [
        ("forward", (8, 1, 5, 3), {"groups": 8, "stride": 2}, "depthwise 5x3/2 8->8 on 1x6x6"),
        ("backward_data", (4, 4, 1, 1), {"groups": 2}, "conv dx 1x1 8->4 on 1x6x6, groups 2"),
        (
            "backward_weights",
            (2, 8, 2, 2),
            {"dilation": (1, 2)},
            "conv dw 2x2 8->2 on 1x6x6, dilation 1x2",
        ),
        ("forward", (8, 3, 2, 2), {"transposed": True}, "transposed conv 2x2 8->3 on 1x6x6"),
    ],
)
def test_a_lone_convolution_is_one_layer_that_says_its_geometry(direction, w, options, said):
    problem = graphconv.Problem(direction, SHAPE, w, **options)
    (layer,) = layers(convolution_flow(problem))
    assert (layer.name, f"{layer.operation} {layer.geometry}") == (direction, said)
    assert graphconv.Problem.from_command(layer.details["command"]) == [problem]


def test_the_roofline_counts_tensor_cores():
    problem = graphconv.Problem("forward", (8, 64, 16, 16), (64, 64, 3, 3), layout="NCHW")

    def peak(dtype, **options):
        (layer,) = layers(convolution_flow(replace(problem, dtype=dtype)), H100, **options)
        return layer.roofline.flops_per_s / Target(H100).flops

    assert [peak("float64"), peak("float32", allow="tf32"), peak("float16")] == [0.5, 8, 16]


def test_operations_say_what_they_are_and_what_they_took_in():
    graph = graphconv.Graph()
    x = graph.pad(graph.input("x", SHAPE), [(0, 0), (0, 0), (1, 1), (1, 1)], name="pad")
    h = graph.max_pool(
        graph.forward(x, graph.input("w", (8, 8, 3, 3)), name="conv"), 2, name="pool"
    )
    rows = graph.reshape(graph.sum(graph.exp(h, name="exp"), 1, name="sum"), (1, 9))
    graph.output("y", graph.matmul(rows, graph.input("m", (9, 5)), name="product"))
    said = {
        each.name: (each.operation, each.geometry, each.fused) for each in layers(graph._flow())
    }
    assert said["conv"] == ("conv", "3x3 8->8 on 1x6x6", ("pad",))
    assert said["pool"] == ("max pool", "1x8x6x6 -> 1x8x3x3", ())
    assert said["sum"] == ("sum", "1x8x3x3 -> 1x1x3x3", ("exp",))
    assert said["product"] == ("matmul", "1x9 @ 9x5", ())


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("x", "first"),
        ("w1", "first"),
        ("w2", "second"),
        pytest.param("scale", "second", marks=long),
        ("shift", "second"),
    ],
)
async def test_a_bad_input_or_constant_is_named_with_its_first_reader(name, layer, value):
    report = await debugged(**{name: value})
    if np.isfinite(report.tensors["y"]).all():  # the ReLU has removed it
        assert (name, value, report.first_bad) == ("x", -inf, None)
    else:
        assert (report.first_bad.tensor, report.first_bad.layer) == (name, layer)
        assert f"{name!r}, first read by node {report.first_bad.node!r}" in str(report)


async def test_the_unwritten_cells_of_a_packed_filter_are_not_blamed(monkeypatch):
    monkeypatch.setenv("GRAPHCONV_CHECK", "1")  # which leaves NaN there, as used memory may
    graph, w = graphconv.Graph(), np.ones((32, 1, 1, 18), np.float32)
    x = graph.input("x", (1, 6, 6, 18))
    graph.output("y", graph.forward(x, graph.constant(w), layout="NHWC", name="layer"))
    plan = await graphconv.plan(graph, solver="implicit_gemm")
    report = await plan.debug(np.ones(x.shape, np.float32))
    assert report.first_bad is None
    assert all(np.isfinite(array).all() for array in report.tensors.values())
    report = await plan.debug(np.full(x.shape, 3e38, np.float32))
    assert (report.first_bad.node, report.first_bad.layer) == (report.first_nonfinite, "layer")


async def test_a_mask_is_not_blamed_for_an_overflow():
    graph = graphconv.Graph()
    x, mask = (graph.input(name, (2,)) for name in ("x", "mask"))
    graph.output("y", graph.add(x, mask, name="add"))
    plan = await graphconv.plan(graph)
    report = await plan.debug(np.float32([0, 3e38]), np.float32([-inf, 3e38]))
    assert report.first_bad == BadValue("y", "add", "add")


async def test_a_report_lists_tensors_in_running_order_with_their_ranges(tmp_path):
    report = await debugged(w2=nan)
    declared = ["x", "w1", "first", "active", "w2", "scale", "second", "scaled", "shifted", "y"]
    assert [name for name in report.tensors if name in declared] == declared
    (row,) = (line for line in str(report).splitlines() if line.startswith("w2 "))
    assert " ".join(row.split()) == "w2 constant float32 8x8x3x3 second.gemm 1 3 1 <- first bad"
    report.dump(tmp_path / "report.json")
    record = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert record["first_bad"] == {"tensor": "w2", "node": "second.gemm", "layer": "second"}
    rows = {row["name"]: row for row in record["tensors"]}
    assert list(rows) == list(report.tensors)
    assert (rows["first"]["max"], rows["first"]["nans"]) == (expected()["first"].max(), 0)
    assert rows["y"]["nans"] == np.isnan(report.tensors["y"]).sum() > 0
    healthy = await debugged()
    assert healthy.first_bad is None
    assert "No NaN or infinity" in repr(healthy)


async def test_compare_finds_the_first_tensor_to_depart_whatever_the_reference_s_order():
    known = expected() | {"absent": np.zeros(1)}
    same = (await debugged()).compare(known)
    assert (same.first, same.unknown) == (None, ("absent",))
    assert list(same.errors.items()) == [("first", 0), ("second", 0), ("y", 0)]
    assert "All 3 agree" in str(same)
    report = await debugged(w2=7)
    found = report.compare(known)
    assert found.first == "second"
    assert found.node.startswith("second.")
    assert "The first to depart is 'second'" in str(found)
    assert report.compare(known, tolerance=0.5).first is None
    assert (await debugged(w2=nan)).compare(known, tolerance=1e9).first == "second"


async def test_compare_holds_shapes_and_non_finite_cells_to_the_reference():
    report = await debugged(w2=nan)
    y = report.tensors["y"]
    assert report.compare({"y": y.astype(np.float64)}).first is None
    assert report.compare({"y": np.where(np.isnan(y), inf, y)}).first == "y"
    assert "the shape is (1, 8, 6, 6), not (8, 6, 6)" in str(report.compare({"y": y[0]}))
    for known, options, message in [
        ({"z": y}, {}, r"none of the reference's names \['z'\]"),
        ([y], {}, "reference is a list"),
        ({"y": "text"}, {}, r"reference\['y'\] is a str"),
        ({"y": np.array(["text"])}, {}, "pass real numbers"),
        ({"y": y}, {"tolerance": nan}, "tolerance is nan"),
    ]:
        with pytest.raises(ProblemError, match=message):
            report.compare(known, **options)
