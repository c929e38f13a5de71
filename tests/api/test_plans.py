import asyncio
import json
import logging

import anyio
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv import Problem
from graphconv.problem.reference import reference
from tests.support.runtimes import case, integers, open_runtime, run_loop


async def test_a_plan_is_shared_and_runs_concurrently(runtime):
    cases = [case(seed) for seed in range(20)]
    plan = await graphconv.plan(cases[0].problem, solver="implicit_gemm_nhwc", runtime=runtime)
    again = await graphconv.plan(cases[1].problem, solver="implicit_gemm_nhwc", runtime=runtime)
    assert again is plan
    assert plan.solver == "implicit_gemm_nhwc"
    results = await asyncio.gather(*(plan(c.x, w=c.w) for c in cases))
    assert_array_equal(results, [c.y for c in cases])


async def test_the_tiles_of_a_strided_gradient_are_independent_by_default():
    problem = Problem("backward_data", (2, 4, 8, 8), (4, 4, 3, 3), stride=2, padding=1)
    plan = await graphconv.plan(problem, solver="implicit_gemm_tilda")
    tiles = {name for name, kind in plan.graph.nodes(data="kind") if kind == "gemm"}
    assert len(tiles) == 4
    assert nx.is_frozen(plan.graph)
    assert not any(nx.descendants(plan.graph, tile) & tiles for tile in tiles)
    dy, w = integers(problem.output_shape), integers(problem.weight_shape)
    assert_array_equal(await plan(dy, w), reference(problem, dy, w))


async def test_a_solution_can_be_named_and_the_limit_holds():
    c = case()
    ranked = graphconv.solutions(c.problem)
    assert (await graphconv.plan(c.problem)).solver == ranked[0].solver
    assert all(solution.solver in graphconv.explain(c.problem) for solution in ranked)
    nhwc = next(solution for solution in ranked if solution.solver == "implicit_gemm_nhwc")
    plan = await graphconv.plan(c.problem, solver=nhwc, workspace_limit=nhwc.workspace_bytes)
    assert 0 < plan.workspace_bytes <= nhwc.workspace_bytes
    assert_array_equal(await plan(c.x, c.w), c.y)
    assert {s.workspace_bytes for s in graphconv.solutions(c.problem, workspace_limit=0)} == {0}


def test_ranking_compiles_nothing():
    with open_runtime() as runtime:
        assert graphconv.solutions(case().problem)
        assert graphconv.explain(case().problem)
        assert runtime.stats().programs_built == 0


async def test_a_changed_environment_is_not_hidden_by_the_plan_cache(monkeypatch):
    usual = (await graphconv.plan(case().problem)).solver
    monkeypatch.setenv("GRAPHCONV_DISABLE", usual)
    assert (await graphconv.plan(case().problem)).solver != usual


async def test_plans_and_profiles_print_render_and_dump(tmp_path):
    c = case()
    plan = await graphconv.plan(c.problem, solver="implicit_gemm_nhwc")
    with graphconv.profile() as profile:
        await plan(c.x, c.w)
    for shown in (plan, profile):
        shown.dump(tmp_path / "dump.json")
        dumped = json.dumps(json.loads((tmp_path / "dump.json").read_text()))
        for text in (str(shown), shown._repr_html_(), dumped):
            assert all(name in text for name in plan.graph)
    assert "implicit_gemm_nhwc" in repr(plan)


async def test_new_plans_are_dumped_and_problems_logged(tmp_path, monkeypatch, caplog):
    c = case()
    monkeypatch.setenv("GRAPHCONV_DUMP_DIR", str(tmp_path / "new" / "folder"))
    caplog.set_level(logging.DEBUG, "graphconv")
    async with open_runtime():
        for _ in range(2):
            await graphconv.forward(c.x, c.w, padding=1)
        dumps = sorted((tmp_path / "new" / "folder").iterdir())
        assert [path.suffix for path in dumps] == [".html", ".json"]
        assert caplog.messages.count(c.problem.command) == 2
        monkeypatch.setenv("GRAPHCONV_DUMP_DIR", str(dumps[0]))
        assert_array_equal(await graphconv.forward(c.x[:1], c.w, padding=1), c.y[:1])
    assert "cannot dump" in caplog.text


async def test_a_profile_has_the_times_of_every_node(runtime):
    c = case()
    plan = await graphconv.plan(c.problem, solver="implicit_gemm_nhwc", runtime=runtime)
    with graphconv.profile() as profile:
        await plan(c.x, c.w)
    await plan(c.x, c.w)
    nodes = {node.name: node for node in profile.nodes}
    assert len(profile.nodes) == len(plan.graph)
    assert profile.plans == [plan]
    for name, node in plan.graph.nodes(data=True):
        assert (nodes[name].kind, nodes[name].queue) == (node["kind"], node["queue"])
    for before, after in plan.graph.edges:
        assert nodes[before].end_ms <= nodes[after].start_ms + 1e-3
    durations = [node.duration_ms for node in profile.nodes]
    assert profile.kernel_ms == pytest.approx(sum(durations))
    assert profile.span_ms >= max(durations) > 0


def test_a_profile_covers_its_task_and_its_children_only(loop_name):
    c = case()

    async def convolve(batch):
        await graphconv.forward(c.x[:batch], c.w, padding=1)

    async def main():
        async with anyio.create_task_group() as strangers:
            strangers.start_soon(convolve, 1)
            with graphconv.profile() as outer:
                await convolve(2)
                with graphconv.profile() as inner:
                    async with anyio.create_task_group() as children:
                        children.start_soon(convolve, 2)
        return outer, inner, await graphconv.plan(c.problem)

    outer, inner, plan = run_loop(loop_name, main)
    assert outer.plans == inner.plans == [plan]
    assert len(outer.nodes) == 2 * len(inner.nodes) == 2 * len(plan.graph)


async def test_copies_have_queues_of_their_own_and_appear_in_the_trace(tmp_path):
    c = case(batch=300)
    async with open_runtime(staged=True):
        with graphconv.profile() as profile:
            assert_array_equal(await graphconv.forward(c.x, c.w, padding=1), c.y)
    (run,) = profile._runs()
    copies = {copy.name: copy for copy in run.copies}
    assert (copies["x"].kind, copies["y"].kind) == ("upload", "download")
    assert len({copies["x"].queue, copies["y"].queue} - {node.queue for node in run.nodes}) == 2
    profile.dump(tmp_path / "trace.json")
    assert "download" in (tmp_path / "trace.json").read_text()


async def test_debug_finds_the_node_that_overflows():
    c = case()
    plan = await graphconv.plan(c.problem, solver="implicit_gemm_nhwc")
    report = await plan.debug(c.x * np.float32(1e38), c.w)
    assert plan.graph.nodes[report.first_nonfinite]["kind"] == "gemm"
    assert set(plan.buffers) < set(report.tensors)
