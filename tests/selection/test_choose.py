"""The options that steer the choice: solver, allow, workspace_limit and the environment."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphconv.errors import DeviceError, ProblemError, SolverError, WorkspaceError
from graphconv.kernels.common.target import Target
from graphconv.kernels.gemm.backends import BACKENDS
from graphconv.kernels.gemm.lowering import GemmPolicy, default_config
from graphconv.problem.options import OPT_INS
from graphconv.problem.problem import DIRECTIONS
from graphconv.scheduler.plan.schedule import make_schedule, minimum_workspace
from graphconv.selection.candidates import best_fit
from graphconv.selection.choose import (
    choose,
    explain_problem,
    rank_solutions,
)
from graphconv.selection.request import make_request, workspace_room
from graphconv.solvers.registry import SOLVERS
from tests.support import pitfalls, serial
from tests.support.convolutions import (
    assert_right,
    bias_gradient_tasks,
    integer_operands,
    make_problem,
    random_problem,
    run,
)
from tests.support.devices import A100, AMD_GPU, AVX2_CPU, AVX512_CPU, H100

CPU, HOPPER = Target(AVX2_CPU), Target(H100)
TARGETS = [CPU, HOPPER, *map(Target, (A100, AMD_GPU, AVX512_CPU))]
STRIDED = make_problem("backward_data", 8, 32, 48, (14, 14), (3, 3), stride=2, padding=1)
LONG_SUM = make_problem("backward_weights", 64, 32, 32, (56, 56), (3, 3), padding=1)


def backends(choice):
    return {config.backend for _, config in choice.gemms}


def test_names_and_numbers_are_unique_and_stay_as_released():
    keys = [key for solver in SOLVERS for key in (solver.name, solver.number, *solver.aliases)]
    assert len(keys) == len(set(keys))
    assert [(solver.number, solver.name) for solver in SOLVERS[:8]] == [
        (1000, "implicit_gemm"),
        (1001, "implicit_gemm_nhwc"),
        (1002, "implicit_gemm_tilda"),
        (1003, "gemm_1x1"),
        (1004, "gemm_1x1_strided"),
        (1005, "gemm_col2im"),
        (1006, "gemm_im2col"),
        (1007, "wrw_1x1"),
    ]


@pytest.mark.parametrize("key", ["gemm_col2im", 1005, np.int64(1005), "1005", "GemmBwdRest"])
def test_a_solver_is_named_in_several_ways(key):
    assert choose(STRIDED, CPU, solver=key).solution.solver == "gemm_col2im"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"solver": "gemm_col2in"}, SolverError, "did you mean 'gemm_col2im'"),
        ({"solver": 7}, SolverError, "7 is unknown.*implicit_gemm"),
        ({"solver": ["gemm_1x1"]}, SolverError, "unknown"),
        ({"solver": "gemm_1x1"}, SolverError, "not 1x1; these do: implicit_gemm, "),
        ({"solver": "gemm_im2col"}, SolverError, "only forward and backward_weights"),
        ({"allow": "fast"}, ProblemError, "allow is 'fast'; use 'winograd'"),
        ({"allow": 3}, ProblemError, "allow is 3"),
        ({"workspace_limit": -1}, ProblemError, "workspace_limit is -1"),
        ({"workspace_limit": "1MB"}, ProblemError, "workspace_limit is '1MB'"),
    ],
)
def test_bad_options_are_refused_by_name(options, error, words):
    with pytest.raises(error, match=words):
        choose(STRIDED, CPU, **options)


def test_float64_needs_a_device_that_has_it():
    without = Target(replace(AMD_GPU, has_float64=False))
    with pytest.raises(ProblemError, match=r"float64.*astype"):
        choose(replace(STRIDED, dtype="float64"), without)
    with pytest.raises(ProblemError, match="float64"):
        bias_gradient_tasks((2, 3, 4), "float64", "NCHW", without)


def test_each_device_gets_its_back_end_unless_told_otherwise():
    problem = make_problem("forward", 64, 128, 128, (28, 28), (3, 3), "float16", layout="NHWC")
    found = [backends(choose(problem, target)) for target in TARGETS]
    assert found == [{"cpu"}, {"wgmma"}, {"mma"}, {"portable"}, {"cpu"}]
    assert backends(choose(problem, replace(HOPPER, excluded=frozenset({"wgmma"})))) == {"mma"}
    assert backends(choose(problem, replace(HOPPER, backend="portable"))) == {"portable"}
    assert backends(choose(problem, replace(CPU, backend="mma"))) == {"mma"}
    assert backends(choose(STRIDED, replace(CPU, backend="mma"))) == {"cpu"}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.device.name)
def test_the_choice_heads_the_ranking_and_each_solution_rebuilds_its_graph(target):
    rng = np.random.default_rng(0)
    for problem in [LONG_SUM, STRIDED, *(random_problem(rng, dtype="float16") for _ in range(12))]:
        ranked = rank_solutions(problem, target, allow=OPT_INS)
        assert choose(problem, target, allow=OPT_INS).solution == ranked[0]
        assert ranked == sorted(ranked, key=lambda solution: solution.time_ms)
        for solution in ranked:
            exact = choose(
                problem, target, solver=solution, workspace_limit=solution.workspace_bytes
            )
            assert replace(exact.solution, time_ms=solution.time_ms) == solution


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.device.name)
def test_nothing_inexact_is_chosen_without_allow(target):
    for direction in DIRECTIONS:
        problem = replace(LONG_SUM, direction=direction)
        for limit in (None, 0, 50_000):
            for solution in rank_solutions(problem, target, workspace_limit=limit):
                choice = choose(problem, target, solver=solution)
                assert not choice.solver.needs
                assert not choice.solver.error_bound
                assert not any(config.atomic or gemm.tf32 for gemm, config in choice.gemms)


def test_tf32_is_used_only_when_allowed_or_named(monkeypatch):
    choice = choose(LONG_SUM, HOPPER, allow="tf32")
    assert [gemm.tf32 for gemm, _ in choice.gemms] == [True]
    assert "portable" not in backends(choice)
    assert choice.config.needs == {"tf32"}
    assert backends(choose(LONG_SUM, HOPPER, solver=choice.solution)) == backends(choice)
    assert not choose(LONG_SUM, CPU, allow="tf32").config.needs
    monkeypatch.setenv("GRAPHCONV_CONFIG", choice.solution.config)
    with pytest.warns(RuntimeWarning, match="allow='tf32'"):
        assert backends(choose(LONG_SUM, HOPPER)) <= {"portable", "wgmma_f32"}


def test_atomics_let_a_long_sum_split_without_workspace():
    ((_, config),) = choose(LONG_SUM, HOPPER, allow="atomics", workspace_limit=0).gemms
    assert config.atomic
    assert config.splits > 1


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_results_stay_right_under_limits_from_zero(direction):
    problem = make_problem(direction, 6, 8, 12, (20, 20), (3, 3), stride=2, padding=1)
    target, operands = serial.target(), integer_operands(problem, np.random.default_rng(1))
    for limit in (0, 1, 5_000, 30_000, 60_000, 10**6):
        for solution in rank_solutions(problem, target, workspace_limit=limit):
            choice = choose(problem, target, solver=solution.solver, workspace_limit=limit)
            assert minimum_workspace(choice.tasks, target.device.alignment) <= limit
            assert_right(problem, choice, operands)
        assert choose(problem, target, workspace_limit=limit).solution.workspace_bytes <= limit


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "hopper"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("taps", [1, 3])
def test_a_solver_that_cannot_fit_says_exactly_what_would(target, direction, taps):
    problem = make_problem(direction, 6, 24, 40, (30, 30), (taps, taps), "float16", stride=2)
    required = []
    for solver in make_request(problem, target, (), None).solvers():
        try:
            choose(problem, target, solver=solver.name, workspace_limit=0)
        except WorkspaceError as error:
            required.append((solver.name, error.required_bytes))
    assert len(required) >= 2
    for name, size in required:
        assert choose(problem, target, solver=name, workspace_limit=size).workspace_bytes == size
        with pytest.raises(WorkspaceError, match=f"{name}.* needs {size} bytes"):
            choose(problem, target, solver=name, workspace_limit=size - 1)


def test_a_tight_limit_keeps_as_many_splits_as_fit():
    full = choose(LONG_SUM, Target(A100), solver="implicit_gemm")
    limit = full.workspace_bytes // 3
    tight = choose(LONG_SUM, Target(A100), solver="implicit_gemm", workspace_limit=limit)
    assert tight.gemms[0][1].splits == full.gemms[0][1].splits // 4 > 1


def test_a_limit_too_tight_for_packed_pieces_still_leaves_splits():
    assert backends(choose(LONG_SUM, HOPPER)) == {"wgmma_f32"}
    ((_, config),) = choose(LONG_SUM, HOPPER, workspace_limit=500_000).gemms
    assert (config.backend, config.splits > 4) == ("portable", True)


def test_a_cpu_avoids_a_page_for_every_term_and_transposes_for_three_rows():
    target = Target(replace(AVX512_CPU, compute_units=2))
    deep = make_problem("backward_data", 16, 512, 512, (14, 14), (3, 3), stride=2, padding=1)
    stem = make_problem(
        "backward_data", 16, 3, 64, (224, 224), (7, 7), stride=2, padding=3, layout="NHWC"
    )
    assert [found.solver for found in rank_solutions(stem, target)[:2]] == ["direct", "gemm_col2im"]
    assert choose(deep, target).solver.name == "implicit_gemm_nhwc"
    assert choose(deep, target, solver="implicit_gemm").time_s > 1.1 * choose(deep, target).time_s


def test_gigabytes_of_workspace_are_spent_only_on_a_real_gain():
    target = replace(HOPPER, excluded=frozenset({"wgmma_tf32"}))  # which would pack dy in each

    def choices(channels, features, size, taps, **geometry):
        sizes = (channels, features, (size, size), (taps, taps))
        problem = make_problem("backward_weights", 1280, *sizes, **geometry)
        solvers = (None, "implicit_gemm", "implicit_gemm_nhwc")
        chosen, direct, copying = (choose(problem, target, solver=s, allow="tf32") for s in solvers)
        assert direct.workspace_bytes < 2**30 < copying.workspace_bytes
        return chosen.solver.name, direct.time_s / copying.time_s

    solver, gain = choices(64, 128, 56, 3, stride=2, padding=1)
    assert 1 < gain < 1.05
    assert solver == "implicit_gemm"
    solver, gain = choices(64, 64, 56, 3, padding=1)
    assert gain > 1.05
    assert solver == "implicit_gemm_nhwc"


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "hopper"])
def test_huge_problems_are_planned_within_the_largest_allocation(target):
    many_pixels = make_problem("forward", 5, 1, 1, (2**15, 2**15), (3, 3), "float16")
    for problem in [*pitfalls.problems(pitfalls.PLAN_ONLY), many_pixels]:
        for solution in rank_solutions(problem, target):
            choice = choose(problem, target, solver=solution)
            room = workspace_room(None, target)
            make_schedule(choice.tasks, alignment=512, queues=4, workspace_limit=room)
            assert all(max(gemm.rows, gemm.reduction) < 2**31 for gemm, _ in choice.gemms)
        assert choose(problem, target, workspace_limit=0).workspace_bytes == 0


@pytest.mark.parametrize("target", [CPU, HOPPER], ids=["cpu", "hopper"])
def test_absurd_problems_get_small_graphs(target):
    tiled = make_problem("backward_data", 2, 8, 16, (256, 256), (64, 64), stride=64)
    assert len(choose(tiled, target).tasks.nodes) < 10
    with pytest.raises(SolverError, match="up to 1024 tiles, and there are 4096"):
        choose(tiled, target, solver="implicit_gemm_tilda")
    for direction in DIRECTIONS:
        vast = make_problem(direction, 2**15, 32, 32, (1024, 1024), (3, 3), padding=1)
        assert len(choose(vast, target, solver="implicit_gemm").gemms) == 32
        assert len(choose(vast, target).tasks.nodes) <= 4 * 32
        assert choose(vast, target, workspace_limit=0).workspace_bytes == 0


def test_skipping_hopeless_solvers_loses_nothing():
    rng = np.random.default_rng(1)
    plain = {"taps": (1, 1), "rank": 2, "stride": 1, "padding": 0}
    for trial in range(40):
        problem = random_problem(rng, **(plain if trial % 2 else {}))
        request = make_request(problem, CPU, (), 0 if trial % 3 == 0 else None)
        each = filter(None, (best_fit(request, solver) for solver in request.solvers()))
        chosen = choose(problem, CPU, workspace_limit=request.workspace_limit)
        assert chosen.time_s <= 1.01 * min(choice.time_s for choice in each), problem.command


def test_a_plan_does_not_depend_on_what_was_planned_before():
    """A slice has the same GEMM as a small batch, but its tensor does not fit the cache."""
    problem = make_problem("forward", 1, 32, 32, (28, 28), (3, 3), groups=8, layout="NHWC")
    ((gemm, _),) = choose(problem, CPU, solver="implicit_gemm").gemms
    tensor = replace(gemm.image.tensor, shape=(64, *gemm.image.tensor.shape[1:]))
    for asked in (gemm, replace(gemm, image=replace(gemm.image, tensor=tensor))):
        config, _ = default_config(asked, CPU, GemmPolicy())
        assert config == BACKENDS["cpu"].default_config(asked, CPU, workspace=True)


def test_a_solution_that_falls_back_from_a_forced_back_end_can_be_named():
    problem = make_problem("forward", 2, 16, 16, (8, 8), (3, 3), "float16", layout="NHWC")
    target = replace(CPU, backend="wgmma")
    solution = choose(problem, target, workspace_limit=0).solution
    assert backends(choose(problem, target, solver=solution, workspace_limit=0)) == {"cpu"}


def test_a_device_too_small_for_any_kernel_is_named():
    with pytest.raises(DeviceError, match="gfx906, which has 4096 bytes of local memory"):
        choose(STRIDED, Target(replace(AMD_GPU, local_bytes=4096)))


def test_an_empty_batch():
    for direction in DIRECTIONS:
        problem = make_problem(direction, 0, 3, 4, (5, 5), (3, 3))
        for solution in rank_solutions(problem, serial.target(), workspace_limit=0):
            tasks = choose(problem, serial.target(), solver=solution).tasks
            assert len(tasks.nodes) == (direction == "backward_weights")
    np.testing.assert_array_equal(run(problem, tasks, {}), np.zeros(problem.weight_shape))


def test_explain_accounts_for_every_solver():
    lines = explain_problem(STRIDED, CPU, workspace_limit=0).splitlines()
    by_name = {line.split()[1]: line for line in lines[2:]}
    assert by_name.keys() == {re.sub(r"(?<=winograd_wrw_).*", "*", each.name) for each in SOLVERS}
    assert lines[2].split()[:2] == ["1.", choose(STRIDED, CPU, workspace_limit=0).solver.name]
    assert "not 1x1" in by_name["gemm_1x1"]
    assert "bytes of workspace, and the limit is 0" in by_name["gemm_col2im"]


def test_disabled_solvers_are_never_used(monkeypatch):
    monkeypatch.setenv("GRAPHCONV_DISABLE", "implicit_gemm, implicit_gemm_nhwc 1002,direct")
    assert [solution.solver for solution in rank_solutions(STRIDED, CPU)] == ["gemm_col2im"]
    with pytest.raises(SolverError, match="GRAPHCONV_DISABLE"):
        choose(STRIDED, CPU, solver="implicit_gemm")
    with pytest.raises(WorkspaceError):
        choose(STRIDED, CPU, workspace_limit=0)
    monkeypatch.setenv("GRAPHCONV_DISABLE", ",".join(solver.name for solver in SOLVERS))
    with pytest.raises(SolverError, match="every solver"):
        choose(STRIDED, CPU)
    monkeypatch.setenv("GRAPHCONV_DISABLE", "nonesuch")
    with pytest.warns(RuntimeWarning, match="nonesuch"):
        choose(STRIDED, CPU)


def test_a_forced_configuration_is_used_if_valid_and_permitted(monkeypatch):
    default = choose(LONG_SUM, HOPPER).solution
    splits = next(pair for pair in default.config.split(",") if pair.startswith("splits="))
    forced = default.config.replace(splits, "splits=7")
    monkeypatch.setenv("GRAPHCONV_CONFIG", forced)
    assert choose(LONG_SUM, HOPPER).solution.config == forced
    with pytest.warns(RuntimeWarning, match="bytes of workspace"):
        assert choose(LONG_SUM, HOPPER, workspace_limit=0).workspace_bytes == 0
    for text, words in [
        (forced.replace("atomic=0", "atomic=1"), "allow='atomics'"),
        (forced.replace("splits=7", "splits=0"), "cannot run it"),
        (forced + ",colour=1", "has no colour"),
        ("backend=cpu", "also needs"),
        ("backend=tpu", "no back end"),
        ("unfold=3", "no variant"),
        ("fast", "name=integer"),
    ]:
        monkeypatch.setenv("GRAPHCONV_CONFIG", text)
        with pytest.warns(RuntimeWarning, match=words):
            assert choose(LONG_SUM, HOPPER).solution == default


@pytest.mark.parametrize("target", [CPU, HOPPER, Target(A100)], ids=["cpu", "hopper", "a100"])
@settings(max_examples=40)
@given(data=st.data())
def test_a_damaged_configuration_is_used_or_refused(target, data):
    problem = replace(LONG_SUM, dtype="float16")
    solution = choose(problem, target).solution
    pairs = [*solution.config.split(","), "images=1"]
    pairs.insert(0, pairs.pop())
    index = data.draw(st.integers(0, len(pairs) - 1))
    value = data.draw(st.sampled_from([0, 1, 2, 3, 16, 64, 10**9]) | st.text(max_size=4))
    pairs[index] = f"{pairs[index].partition('=')[0]}={value}"
    try:
        choice = choose(problem, target, solver=replace(solution, config=",".join(pairs)))
    except (SolverError, WorkspaceError):
        return
    assert choice.tasks.nodes
