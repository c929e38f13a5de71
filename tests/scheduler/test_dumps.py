import json
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import networkx as nx
import numpy as np
import pytest

from graphconv.errors import Error, ProblemError
from graphconv.scheduler.dumps import dump_schedule, dump_timeline, schedule_text, timeline_text
from graphconv.scheduler.plan.tasks import Node, TaskGraph, read, update, write
from graphconv.scheduler.plan.timeline import NodeTime, RunTimes, critical_path
from tests.scheduler.graphs import (
    HOSTILE,
    HOSTILE_SHOWN,
    PROGRAM,
    UNIT,
    add,
    hostile,
    in_layers,
    network,
    plan,
    simulated_run,
    slices,
    uneven_branches,
    with_ends,
)

VERSION_1 = Path(__file__).with_name("plan_version_1.json")


def every_feature():
    """A plan with a reuse edge, a wait and each kind of argument."""
    tasks = slices(3, UNIT)
    window = np.dtype([("taps", "i4"), ("scale", "f4")])
    struct = np.array([(7, [1, 2], [(3, 0.5)])], [("n", "i8"), ("size", "u4", 2), ("w", window, 1)])
    arguments = (update(tasks.tensors["y"]), None, np.int32(-3), struct[0])
    tasks.add(Node("finish", "cast", PROGRAM, "work", arguments, (np.int64(4),), None, 2e-3))
    return plan(tasks, workspace_limit=2 * UNIT)


def dumped_json(schedule, folder):
    dump_schedule(schedule, folder / "plan.json", title="example")
    return json.loads((folder / "plan.json").read_text(), parse_constant=pytest.fail)


def holds(new, old):
    """Whether `new` is `old`, but for added keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_the_json_dump_keeps_all_of_version_1(tmp_path):
    assert holds(dumped_json(every_feature(), tmp_path), json.loads(VERSION_1.read_text()))


def test_the_json_dump_loads_with_networkx(tmp_path):
    schedule = every_feature()
    graph = nx.node_link_graph(dumped_json(schedule, tmp_path))
    assert type(graph) is nx.DiGraph
    assert list(graph.nodes(data="queue")) == list(schedule.graph.nodes(data="queue"))
    assert list(graph.edges) == list(schedule.graph.edges)
    assert graph.edges["col2im0", "gemm2"]["buffers"] == []
    assert graph.graph["buffers"]["columns1"]["offset"] == UNIT
    finish = graph.nodes["finish"]
    assert finish["source"] == "#define TILE 8\nkernel void work() {}\n"
    assert finish["options"] == ["-cl-mad-enable"]
    assert finish["arguments"] == [
        {"type": "buffer", "tensor": "y", "access": "update", "part": {}},
        {"type": "null"},
        {"type": "int32", "value": -3},
        {"type": "struct", "value": {"n": 7, "size": [1, 2], "w": [{"taps": 3, "scale": 0.5}]}},
    ]


def test_odd_scalars_make_strict_json(tmp_path):
    tasks, _, _ = with_ends()
    odd = np.float32("nan"), np.float16("-inf"), ml_dtypes.bfloat16(1.5), np.void(b"\x01\xff")
    add(tasks, "node", *odd, np.uint64(2**64 - 1))
    (node,) = dumped_json(plan(tasks), tmp_path)["nodes"]
    values = [argument["value"] for argument in node["arguments"]]
    assert values == ["nan", "-inf", 1.5, "01ff", 2**64 - 1]


def test_json_keeps_names_exactly_and_text_keeps_them_on_one_line(tmp_path):
    schedule = plan(hostile())
    assert dumped_json(schedule, tmp_path)["nodes"][1]["id"] == HOSTILE
    text = schedule_text(schedule, HOSTILE)
    assert text.splitlines()[0] == HOSTILE_SHOWN
    assert len(text.splitlines()) == 17


def test_a_plan_as_text():
    assert schedule_text(plan(slices(2)), "two slices").splitlines() == [
        "two slices",
        "4 nodes on 2 queues, workspace 2.0 KiB (lower bound 2.0 KiB, 2 buffers of 2.0 KiB in all)",
        "",
        "node     kind    kernel  queue  global  local  reads     writes      waits for",
        "-------  ------  ------  -----  ------  -----  --------  ----------  ---------",
        "gemm0    gemm    work        0  64x2    8x1    x         columns0",
        "col2im0  col2im  work        0  64x2    8x1    columns0  y[slice 0]",
        "gemm1    gemm    work        1  64x2    8x1    x         columns1",
        "col2im1  col2im  work        0  64x2    8x1    columns1  y[slice 1]  gemm1",
        "",
        "tensor    role       type   shape  bytes  offset",
        "--------  ---------  -----  -----  -----  ------",
        "x         input      uint8  256      256",
        "y         output     uint8  256      256",
        "columns0  temporary  uint8  1024    1024       0",
        "columns1  temporary  uint8  1024    1024    1024",
    ]


def test_a_box_names_a_tensor_once_however_many_arguments_write_it(tmp_path):
    tasks, x, y = with_ends()
    add(tasks, "twice", read(x), write(y), write(y))
    dump_schedule(plan(tasks), tmp_path / "plan.dot", title="plan")
    assert (tmp_path / "plan.dot").read_text().count("y: uint8 256") == 1


def test_a_profile_as_text_averages_the_runs_of_a_plan():
    schedule = plan(uneven_branches())
    runs = [simulated_run(schedule), simulated_run(schedule, start_ms=10)]
    lines = timeline_text(runs, whole=True).splitlines()
    assert lines[0] == "2 runs, kernels 10.000 ms in a span of 14.000 ms, copies 4.000 ms"
    assert lines[-8:] == [
        "plan (mean of 2 runs)",
        "node  kind      queue  start ms  time ms  share  critical",
        "----  --------  -----  --------  -------  -----  --------",
        "x     upload              0.000    1.000",
        "n0.0  gemm          0     1.000    1.000    20%",
        "n1.0  gemm          1     1.000    3.000    60%  *",
        "join  gemm          1     4.000    1.000    20%  *",
        "y     download            5.000    1.000",
    ]


def test_a_profile_opens_with_one_ranking_of_all_plans():
    first = plan(in_layers(uneven_branches(), 2))
    second = plan(in_layers(uneven_branches(), 3, name="other", measured=True))
    runs = [
        simulated_run(first),
        simulated_run(second, "second", 10),
        simulated_run(first, "plan", 20),
    ]
    lines = timeline_text([replace(run, copies=()) for run in runs]).splitlines()
    assert [" ".join(line.split()) for line in lines[2:8] if "--" not in line] == [
        "layer total ms share calls operation solver GFLOP/s GB/s roofline",
        "layer0 8.000 53.3% 2 conv 3x3 8->8 on 1x4x4 direct 250 0.2 12%",
        "other 5.000 33.3% 1 conv 3x3 8->8 on 1x4x4 direct (measured) 200 0.2 10%",
        "layer1 2.000 13.3% 2 conv 3x3 8->8 on 1x4x4 direct 1000 1.0 50%",
        "The roofline is estimated, not measured: 10 GB/s, 2,000 GFLOP/s in float32 for model.",
    ]


def test_a_large_profile_prints_its_top_rows_and_dumps_them_all(tmp_path):
    schedule = plan(in_layers(network(200), 2))
    runs = [simulated_run(schedule, durations_ms={schedule.steps[140].node.name: 50})]
    lines = timeline_text(runs).splitlines()
    assert len(lines) == 21
    assert lines[4].startswith("layer70 ")
    assert lines[-2].startswith(f"and {len(schedule.layers) + 2 - 15} more")
    dump_timeline(runs, tmp_path / "all.txt")
    assert all(
        f"{layer.name} " in (tmp_path / "all.txt").read_text() for layer, _ in schedule.layers
    )


def test_the_dumps_give_each_node_its_layer_and_count_its_work_once(tmp_path):
    schedule = plan(in_layers(slices(2), 2, fused=("relu",)))
    record = dumped_json(schedule, tmp_path)
    layers = [record["graph"]["layers"][node["layer"]] for node in record["nodes"]]
    assert [layer["name"] for layer in layers] == ["layer0", "layer0", "layer1", "layer1"]
    assert (layers[0]["solver"], layers[0]["fused"]) == ("direct", ["relu"])
    dump_timeline([simulated_run(schedule)], tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    facts = {e["name"]: e["args"] for e in trace["traceEvents"] if e["ph"] == "X"}
    assert trace["otherData"] == {"version": 1}
    assert holds(facts["gemm1"], {"run": 0, "plan": "plan", "layer": "layer1", "flops": 10**9})
    assert sum(each.get("flops", 0) for each in facts.values()) == 2 * 10**9
    assert facts["col2im1"]["reads"] == {"columns1": "uint8 1024"}
    assert facts["col2im1"]["writes"] == {"y[slice 1]": "uint8 256"}


def test_the_pieces_of_a_copy_add_up_to_one_row():
    pieces = NodeTime("x", "upload", 0, 5.0, 1.0), NodeTime("x", "upload", 0, 7.0, 2.0)
    text = timeline_text([RunTimes("to_device", plan(TaskGraph()), (), pieces)], whole=True)
    assert text.splitlines()[4].split() == ["x", "3.000", "100.0%", "1", "upload"]
    assert text.splitlines()[-1].split() == ["x", "upload", "0.000", "3.000"]


@pytest.mark.parametrize(
    ("queues", "expected"), [(2, ["n1.0", "join"]), (1, ["n0.0", "n1.0", "join"])]
)
def test_the_critical_path_follows_waits_and_queue_order(queues, expected):
    run = simulated_run(plan(uneven_branches(), queues))
    assert [time.name for time in critical_path(run)] == expected


def test_the_critical_path_follows_what_was_measured_not_what_was_estimated():
    schedule = plan(uneven_branches())
    run = simulated_run(schedule, durations_ms={"n0.0": 9})
    assert [time.name for time in critical_path(run)] == ["n0.0", "join"]


def test_the_trace_has_a_thread_for_each_lane_and_times_in_microseconds(tmp_path):
    dump_timeline([simulated_run(plan(uneven_branches()))], str(tmp_path / "trace.JSON"))
    events = json.loads((tmp_path / "trace.JSON").read_text())["traceEvents"]
    threads = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert list(threads.values()) == ["upload", "queue 0", "queue 1", "download"]
    assert {
        e["name"]: (threads[e["tid"]], e["ts"], e["dur"]) for e in events if e["ph"] == "X"
    } == {
        "x": ("upload", 0, 1000),
        "n0.0": ("queue 0", 1000, 1000),
        "n1.0": ("queue 1", 1000, 3000),
        "join": ("queue 1", 4000, 1000),
        "y": ("download", 5000, 1000),
    }


@pytest.mark.parametrize("suffix", [".json", ".dot", ".txt", ".html"])
def test_an_empty_plan_dumps(tmp_path, suffix):
    dump_schedule(plan(TaskGraph()), tmp_path / f"plan{suffix}", title="nothing to do")
    assert "nothing to do" in (tmp_path / f"plan{suffix}").read_text(encoding="utf-8")


@pytest.mark.parametrize("count", [0, 1])
def test_a_profile_with_no_kernels_dumps(tmp_path, count):
    runs = [RunTimes("empty", plan(TaskGraph()), (), ())] * count
    for name, mark in (("p.json", "traceEvents"), ("p.txt", "run"), ("p.html", "Profile")):
        dump_timeline(runs, tmp_path / name)
        assert mark in (tmp_path / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["plan.png", "plan"])
def test_an_unknown_suffix_is_refused_with_the_known_ones(tmp_path, name):
    with pytest.raises(ProblemError, match=r"\.json, \.dot, \.txt, \.svg, \.html"):
        dump_schedule(plan(slices(1)), tmp_path / name, title="")
    with pytest.raises(ProblemError, match=r"\.json, \.txt, \.html"):
        dump_timeline([], tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(Error, match=r"missing.plan\.txt.*No such file"):
        dump_schedule(plan(slices(1)), tmp_path / "missing" / "plan.txt", title="")
    with pytest.raises(ProblemError, match="cannot dump to None"):
        dump_timeline([], None)


def test_svg_without_graphviz_says_what_to_install_and_keeps_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    old = tmp_path / "plan.svg"
    old.write_text("old")
    with pytest.raises(Error, match=r"Graphviz.*apt install graphviz.*\.html"):
        dump_schedule(plan(slices(1)), old, title="")
    assert old.read_text() == "old"
