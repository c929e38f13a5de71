"""The order and the extent of a search, against a bench whose times are made up."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

import graphconv
from graphconv.kernels.common.target import Target
from graphconv.selection import stored
from graphconv.selection.choose import choose, explain_problem, rank_solutions
from graphconv.selection.request import make_request
from graphconv.tuning import search
from graphconv.tuning.record_format import Depth
from graphconv.tuning.records import list_records
from graphconv.tuning.search import CannotRunError, Search
from tests.support.convolutions import make_problem
from tests.support.devices import H100

GPU = Target(H100)
PROBLEM = make_problem("backward_weights", 128, 64, 64, (28, 28), (3, 3), padding=1)
TIMES = {"implicit_gemm": 2.0, "implicit_gemm_nhwc": 1.0, "gemm_im2col": 3.5}


class Bench:
    """Each configuration that it has not seen before is a little faster than the last."""

    def __init__(self, **times):
        self.times = TIMES | times
        self.compiled, self.measured = [], {}

    def compile(self, choices):
        self.compiled += choices

    def measure(self, choice, hopeless_ms, passes=1):
        time_ms = self.times[choice.solver.name]
        if isinstance(time_ms, Exception):
            raise time_ms
        identity = (choice.solver.name, choice.solution.config)
        return self.measured.setdefault(identity, time_ms and time_ms - 1e-4 * len(self.measured))

    @property
    def counts(self):
        return Counter(solver for solver, _ in self.measured)


def run(depth=Depth.DEFAULT, report=lambda _: None, allow=(), limit=None, **times):
    bench = Bench(**times)
    return bench, Search(make_request(PROBLEM, GPU, allow, limit), depth).run(bench, report)


def test_each_depth_adds_to_the_last_and_a_repeat_measures_nothing():
    bench, found = run()
    assert [s.solver for s in found] == ["implicit_gemm_nhwc", "implicit_gemm", "gemm_im2col"]
    assert bench.counts == dict.fromkeys(TIMES, 1)

    quick, tuned = run(Depth.QUICK)
    assert quick.counts["gemm_im2col"] == 0, "it is over three times slower than the best"
    assert 1 < quick.counts["implicit_gemm"] <= search.QUICK_CONFIGS + 1
    assert tuned[0].config != found[0].config
    assert choose(PROBLEM, GPU).solution.config == tuned[0].config

    full, best = run(Depth.FULL)
    assert full.counts["implicit_gemm"] > search.QUICK_CONFIGS
    assert len(full.measured.keys() & quick.measured.keys()) == 2, "only the holders run again"
    assert not any(choice.config.needs for choice in full.compiled)
    for depth in Depth:
        again, same = run(depth)
        assert (again.compiled, again.measured, same) == ([], {}, best)


def test_tuning_ends_with_its_budget(monkeypatch):
    bench = Bench()
    clock = SimpleNamespace(monotonic=lambda: len(bench.measured) * search.BUDGET_S[Depth.FULL] / 4)
    monkeypatch.setattr(search, "time", clock)
    fractions = []
    Search(make_request(PROBLEM, GPU, (), None), Depth.FULL).run(bench, fractions.append)
    assert bench.counts == {"implicit_gemm": 3, "implicit_gemm_nhwc": 3, "gemm_im2col": 1}
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)
    assert not run(Depth.FULL)[0].measured


def test_a_repeat_measures_nothing_when_the_leader_has_slowed():
    run(gemm_im2col=3.1)
    assert "gemm_im2col" not in run(Depth.QUICK, implicit_gemm_nhwc=1.1)[0].counts
    assert not run(Depth.QUICK)[0].measured


def test_an_interrupted_search_goes_on_where_it_stopped():
    def interrupt(fraction):
        if fraction:
            raise KeyboardInterrupt

    first = choose(PROBLEM, GPU).solver.name
    with pytest.raises(KeyboardInterrupt):
        run(report=interrupt)
    assert [record.winner.solver for record in list_records()] == [first]
    bench, found = run()
    assert bench.counts.keys() == TIMES.keys() - {first}
    assert len(found) == len(TIMES)


def test_a_wrong_solver_is_remembered_and_one_that_could_not_run_is_tried_again():
    _, found = run(implicit_gemm=None, implicit_gemm_nhwc=CannotRunError("no memory"))
    assert [solution.solver for solution in found] == ["gemm_im2col"]
    assert run()[0].counts == {"implicit_gemm_nhwc": 1}


def test_a_wrong_solver_never_runs_unannounced(monkeypatch):
    run(implicit_gemm=None)
    with pytest.warns(RuntimeWarning, match="wrong result"):
        choose(PROBLEM, GPU, solver="implicit_gemm")
    monkeypatch.setenv("GRAPHCONV_DISABLE", "implicit_gemm_nhwc,gemm_im2col")
    with pytest.raises(graphconv.SolverError, match="implicit_gemm gave a wrong result"):
        choose(PROBLEM, GPU)


@pytest.mark.parametrize(
    ("outcome", "message"), [(None, "wrong result"), (CannotRunError("no memory"), "no memory")]
)
def test_it_is_an_error_if_no_solver_works(outcome, message):
    with pytest.raises(graphconv.DeviceError, match=message):
        run(**dict.fromkeys(TIMES, outcome))
    assert list_records() == []


def test_a_solver_that_was_disabled_is_measured_once_it_is_back(monkeypatch):
    monkeypatch.setenv("GRAPHCONV_DISABLE", "implicit_gemm_nhwc")
    assert "implicit_gemm_nhwc" not in run()[0].counts
    monkeypatch.delenv("GRAPHCONV_DISABLE")
    assert run()[0].counts == {"implicit_gemm_nhwc": 1}


def test_a_forced_configuration_is_measured_alone_and_not_stored(monkeypatch):
    monkeypatch.setenv("GRAPHCONV_CONFIG", "images=64")
    _, (only,) = run(Depth.FULL)
    assert only.measured
    assert "images=64" in only.config
    assert rank_solutions(PROBLEM, GPU)[0] == choose(PROBLEM, GPU).solution
    assert explain_problem(PROBLEM, GPU).splitlines()[2].endswith("(forced by GRAPHCONV_CONFIG)")
    assert list_records() == []


def test_a_measurement_counts_for_any_options_that_permit_it():
    winograd = dict.fromkeys((f"winograd_wrw_f3x{tile}" for tile in range(2, 7)), 0.5)
    _, found = run(allow="winograd", gemm_im2col=0.7, **winograd)
    assert found[0].solver in winograd
    bench, exact = run()
    assert (bench.measured, exact[0].solver) == ({}, "gemm_im2col")
    assert choose(PROBLEM, GPU).solver.name == "gemm_im2col"
    assert (
        choose(PROBLEM, GPU, workspace_limit=exact[0].workspace_bytes).solver.name == "gemm_im2col"
    )
    assert choose(PROBLEM, GPU, workspace_limit=0).workspace_bytes == 0


def test_a_narrow_search_does_not_hold_back_what_it_could_not_try():
    free = choose(PROBLEM, GPU).solution
    run(limit=0)
    assert choose(PROBLEM, GPU).solution == rank_solutions(PROBLEM, GPU)[0] == free
    assert free.solver in run()[0].counts


@pytest.mark.parametrize(
    ("edit", "lasts"), [("/* a\n remark */\n", True), ("typedef int x;", False)]
)
def test_a_record_lasts_while_its_winner_s_programs_do(edit, lasts, monkeypatch):
    run(gemm_im2col=0.5)
    build = stored.build_from_text

    def edited(*arguments):
        choice = build(*arguments)
        for name, node in choice.tasks.nodes.items():
            program = replace(node.program, body=node.program.body + edit)
            choice.tasks.nodes[name] = replace(node, program=program)
        return choice

    monkeypatch.setattr(stored, "build_from_text", edited)
    monkeypatch.setattr(stored, "kernels_version", lambda: "edited")
    monkeypatch.setattr(stored, "_programs", stored._programs.__wrapped__)
    (record,) = list_records()
    assert stored.applies_on(record, H100) == lasts
    assert (choose(PROBLEM, GPU).solver.name == "gemm_im2col") == lasts
    assert bool(run()[0].measured) != lasts
    assert record in list_records()
    assert rank_solutions(PROBLEM, GPU)[0].measured
