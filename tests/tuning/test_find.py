"""`graphconv.find` on the device."""

import io
import json
import math
import runpy
import sys
import threading
from dataclasses import replace
from pathlib import Path

import anyio
import numpy as np
import pytest

import graphconv
from graphconv.scheduler.plan.tasks import Node, Program, update
from graphconv.solvers.registry import lookup
from graphconv.tuning import progress
from graphconv.tuning.records import list_records
from graphconv.tuning.trial import Trial
from tests.support.convolutions import make_problem
from tests.support.runtimes import Hold, case, drained, open_runtime, until

CASE = case(batch=3, size=9)
SPOIL = Program("kernel void spoil(global float *y, int at, float by) { y[at] += by; }")


@pytest.fixture(scope="module", params=["plain", "staged"])
def runtime(request):
    opened = open_runtime(staged=request.param == "staged")
    yield opened
    opened.close()


def names(solutions):
    return [solution.solver for solution in solutions]


def prefer(monkeypatch, solver):
    """The runs are real, but `solver` wins."""
    timed = Trial._time_ms

    def biased(self, plan, hopeless_ms):
        return timed(self, plan, hopeless_ms) + 1e3 * (plan._data.title != solver)

    monkeypatch.setattr(Trial, "_time_ms", biased)


@pytest.mark.parametrize(
    "problem",
    [
        CASE.problem,
        make_problem("backward_data", 2, 4, 6, (9, 7), (3, 3), stride=2, groups=2),
        make_problem("backward_weights", 2, 4, 4, (8, 8), (3, 3), "float16", layout="NHWC"),
        make_problem("forward", 2, 4, 4, (20,), (3,), "bfloat16", bias=True, activation="relu"),
        make_problem("forward", 2, 4, 4, (5, 5), (1, 1), bias=True, activation="gelu"),
        make_problem("forward", 2, 4, 4, (5, 5), (1, 1), "int8", layout="NHWC", bias=True),
    ],
    ids=lambda problem: f"{problem.direction}-{problem.dtype}",
)
async def test_find_measures_every_solver_that_applies(problem, runtime, caplog):
    estimated = graphconv.solutions(problem, runtime=runtime)
    found = await graphconv.find(problem, runtime=runtime)
    assert sorted(names(found)) == sorted(names(estimated))
    times = [solution.time_ms for solution in found]
    assert times == sorted(times)
    assert all(s.measured and 0 < s.time_ms < math.inf for s in found)
    assert graphconv.solutions(problem, runtime=runtime) == found
    assert not caplog.records
    await drained(runtime)


async def test_winograd_passes_the_check_within_its_bound(runtime, caplog):
    assert "winograd" in names(
        await graphconv.find(CASE.problem, allow="winograd", runtime=runtime)
    )
    assert not caplog.records


async def test_a_find_changes_the_plans_of_later_calls(runtime, monkeypatch):
    async def solver_of_a_call():
        with graphconv.profile() as profile:
            y = await graphconv.forward(CASE.x, CASE.w, padding=1, runtime=runtime)
        np.testing.assert_array_equal(y, CASE.y)
        return profile.plans[0].solver

    assert await solver_of_a_call() != "gemm_im2col"
    prefer(monkeypatch, "gemm_im2col")
    found = graphconv.sync.find(CASE.problem, runtime=runtime)
    assert found[0].solver == await solver_of_a_call() == "gemm_im2col"
    plan = await graphconv.plan(CASE.problem, runtime=runtime)
    assert await graphconv.find(CASE.problem, runtime=runtime) == found
    assert await graphconv.plan(CASE.problem, runtime=runtime) is plan


async def test_a_tuned_solution_is_right_and_keeps_to_the_limit(runtime, monkeypatch):
    monkeypatch.setattr("graphconv.tuning.search.QUICK_CONFIGS", 3)
    options = {"workspace_limit": 0, "runtime": runtime}
    for solution in await graphconv.find(CASE.problem, tune=True, **options):
        plan = await graphconv.plan(CASE.problem, solver=solution, **options)
        assert plan.workspace_bytes == 0
        np.testing.assert_array_equal(await plan(CASE.x, CASE.w), CASE.y)
    (record,) = list_records()
    assert len(record.measurements) > len({entry.solver for entry in record.measurements})


@pytest.mark.parametrize("fault", ["first cell", "last cell", "writes nothing"])
async def test_a_wrong_solver_is_left_out_however_fast(fault, runtime, monkeypatch, caplog):
    solver = lookup("gemm_im2col")
    emit = solver.emit

    def faulty(builder, conv):
        if fault != "writes nothing":
            emit(builder, conv)
        y = conv.result.tensor
        at = np.int32(y.size - 1 if fault == "last cell" else 0)
        arguments = (update(y), at, np.float32(fault != "writes nothing"))
        name = f"{builder.prefix}spoil"
        builder.tasks.add(Node(name, "spoil", SPOIL, "spoil", arguments, (1,), (1,), 1.0))

    monkeypatch.setattr(solver, "emit", faulty)
    prefer(monkeypatch, "gemm_im2col")
    assert "gemm_im2col" not in names(await graphconv.find(CASE.problem, runtime=runtime))
    assert "gemm_im2col" not in names(graphconv.solutions(CASE.problem, runtime=runtime))
    (warning,) = caplog.messages
    assert "gemm_im2col" in warning
    assert "wrong" in warning


async def test_a_hopeless_candidate_is_timed_once(runtime, monkeypatch):
    timed = []

    async def time_plan(plan, *_, **__):
        timed.append(plan._data.title)
        return 31.0 if timed[-1] == "gemm_im2col" else 10.0

    monkeypatch.setattr(graphconv.Plan, "time", time_plan)
    found = await graphconv.find(CASE.problem, runtime=runtime)
    assert (found[-1].solver, found[-1].time_ms) == ("gemm_im2col", 31.0)
    assert timed.count("gemm_im2col") == 1 < timed.count(found[0].solver)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_a_cancelled_find_returns_at_once_and_keeps_its_times(loop, runtime, monkeypatch):
    hold, measure, measured = Hold(), Trial.measure, []

    def second_is_held(self, choice, *arguments):
        measured.append(choice.solver.name)
        return (hold.wrap(measure) if len(measured) == 2 else measure)(self, choice, *arguments)

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: graphconv.find(CASE.problem, "full", runtime=runtime))
            await until(hold.reached.is_set)
            group.cancel_scope.cancel()
        ranked = graphconv.solutions(CASE.problem, runtime=runtime)
        assert [solution.solver for solution in ranked if solution.measured] == measured[:1]
        hold.release()
        found = await graphconv.find(CASE.problem, runtime=runtime)
        assert measured.count(measured[0]) == 1
        assert len(list_records()[0].measurements) == len(found) == len(ranked)
        await drained(runtime)

    monkeypatch.setattr(Trial, "measure", second_is_held)
    anyio.run(main, backend=loop)


async def test_concurrent_finds_measure_one_at_a_time(runtime, monkeypatch):
    threads, timed = set(), Trial._time_ms

    def noting(*arguments):
        threads.add(threading.current_thread())
        return timed(*arguments)

    monkeypatch.setattr(Trial, "_time_ms", noting)
    async with anyio.create_task_group() as group:
        for problem in (CASE.problem, case(batch=4, size=9).problem, CASE.problem):
            group.start_soon(lambda p=problem: graphconv.find(p, runtime=runtime))
    assert (len(threads), len(list_records())) == (1, 2)


@pytest.mark.parametrize(
    ("terminal", "patience_s", "shown"), [(True, 0, True), (False, 0, False), (True, 1e9, False)]
)
def test_only_long_searches_on_a_terminal_show_a_bar(
    terminal, patience_s, shown, runtime, monkeypatch
):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(progress, "PATIENCE_S", patience_s)
    monkeypatch.setenv("TERM", "xterm")
    graphconv.sync.find(CASE.problem, runtime=runtime)
    assert ("Timing forward" in stream.getvalue()) == bool(stream.getvalue()) == shown


async def test_an_empty_batch_has_nothing_to_measure(runtime):
    empty = replace(CASE.problem, input_shape=(0, 4, 9, 9))
    found = await graphconv.find(empty, tune=True, runtime=runtime)
    assert found == graphconv.solutions(empty, runtime=runtime) != []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": "fast"}, "tune is 'fast'"),
        ({"tune": 2}, "tune is 2"),
        ({"allow": "fft"}, "allow"),
        ({"workspace_limit": -1}, "workspace_limit"),
        ({"solver": "implicit_gemm"}, "no option 'solver'"),
    ],
)
async def test_bad_options_are_refused(options, message, runtime):
    with pytest.raises(graphconv.ProblemError, match=message):
        await graphconv.find(CASE.problem, runtime=runtime, **options)


async def test_too_little_memory_is_an_error_and_stores_nothing():
    async with graphconv.Runtime(memory_limit=64):
        with pytest.raises(graphconv.DeviceError, match="memory_limit"):
            await graphconv.find(CASE.problem)
    assert list_records() == []


def test_the_benchmark_times_every_solver(tmp_path, monkeypatch, capsys):
    folder = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    layers, figures = tmp_path / "layers.txt", tmp_path / "figures.json"
    layers.write_text(f"2 {CASE.problem.command}")
    main = runpy.run_path(str(folder / "solvers.py"))["main"]
    assert main([str(layers), "--layout", "NCHW", "--json", str(figures)]) == 0
    assert "layers: immediate" in capsys.readouterr().out
    written = json.loads(figures.read_text())
    (row,) = written["rows"]
    roles = {timing["solver"]: timing["role"] for timing in row["timings"]}
    assert (roles["winograd"], roles["gemm_im2col"]) == ("named", "found")
    assert all(node["time_ms"] > 0 for timing in row["timings"] for node in timing["nodes"])
    assert written["totals"]["layers"]["immediate_ms"] == 2 * row["timings"][0]["time_ms"]
