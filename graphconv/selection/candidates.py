"""Builds a solver's graphs for a request, and finds the fastest that fits the workspace."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from graphconv.errors import SolverError
from graphconv.kernels.divisor import ceil_div
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.lowering import tuning_configs
from graphconv.kernels.gemm.spec import Gemm
from graphconv.problem.options import shown
from graphconv.scheduler.schedule import minimum_workspace
from graphconv.scheduler.tasks import Role, TaskGraph
from graphconv.selection.request import Request
from graphconv.selection.solution import Solution
from graphconv.solvers.builder import Builder, Tally, TooSlowError
from graphconv.solvers.config import SolverConfig, frozen_variant, parse_solver_config
from graphconv.solvers.slicing import default_images, emit_sliced, fewest_images, most_images
from graphconv.solvers.solver import Solver


@dataclass(frozen=True, eq=False)
class Choice:
    """A solver's graph under one configuration. Its tensors are named as the problem's are."""

    solver: Solver
    config: SolverConfig
    tasks: TaskGraph
    time_s: float
    """The nodes' estimates, and a launch for each."""
    gemms: list[tuple[Gemm, GemmConfig]]
    alignment: int

    @cached_property
    def workspace_bytes(self) -> int:
        return minimum_workspace(self.tasks, self.alignment)

    def fits(self, room: int) -> bool:
        temporaries = (t for t in self.tasks.tensors.values() if t.role is Role.TEMPORARY)
        roomy = sum(tensor.nbytes + self.alignment for tensor in temporaries) <= room
        return roomy or self.workspace_bytes <= room

    @cached_property
    def solution(self) -> Solution:
        config, used = self.config, {config for _, config in self.gemms}
        if len(used) == 1:  # Spelled out, it stays the same when the defaults change.
            config = SolverConfig(config.variant, config.images, gemm=used.pop())
        solver = self.solver
        return Solution(
            solver.name, solver.number, config.text, self.workspace_bytes, 1e3 * self.time_s
        )


def build(
    request: Request, solver: Solver, config: SolverConfig, budget_s: float = math.inf
) -> Choice:
    """Raises TooSlowError as soon as the estimate passes `budget_s`."""
    tasks = TaskGraph()
    tasks.tensors.update(request.tensors)
    builder = Builder(tasks, request.target, config, tally=Tally(budget_s))
    emit_sliced(builder, solver, request.conv)
    alignment = request.target.device.alignment
    return Choice(solver, config, tasks, builder.estimate_s(), builder.tally.gemms, alignment)


def build_from_text(request: Request, solver: Solver, text: str) -> Choice:
    """For a configuration from a user or a file. Raises SolverError if it is not valid."""
    conv = request.conv
    try:
        if not isinstance(text, str):
            raise ValueError("it is not text")
        config = parse_solver_config(text)
        variants = solver.tuning_variants(conv, request.target)
        if not config.variant and all(map(frozen_variant, variants)):
            config = replace(config, variant=frozen_variant(variants[0]))
        if config.variant not in map(frozen_variant, variants):
            raise ValueError(f"the solver has no variant {dict(config.variant)} for this problem")
        if conv.batch and config.images:
            least, most = fewest_images(conv), most_images(conv)
            if not least <= min(config.images, conv.batch) <= most:
                raise ValueError(f"images must be from {least} to {most}")
    except ValueError as error:
        reason = str(error)
    else:
        choice = build(request, solver, config)
        if not (config.gemm and conv.batch) or any(used == config.gemm for _, used in choice.gemms):
            return choice
        reason = f"the {config.gemm.backend} back end cannot run it for this problem and device"
    raise SolverError(f"the configuration {shown(text)} is not valid for {solver.name}: {reason}")


def best_fit(request: Request, solver: Solver, budget_s: float = math.inf) -> Choice | None:
    """The solver's fastest default graph within the workspace, if one beats `budget_s`."""
    best = None
    for start in _starts(request, solver):
        for choice in _shrinking(request, solver, start, budget_s):
            if choice.time_s < budget_s and choice.fits(request.room):
                best, budget_s = choice, choice.time_s
    return best


def least_workspace(request: Request, solver: Solver) -> int:
    """The smallest limit for which `best_fit` finds a graph."""
    hopeless = replace(request, workspace_limit=-1)
    return min(
        choice.workspace_bytes
        for start in _starts(request, solver)
        for choice in _shrinking(hopeless, solver, start, math.inf, thorough=True)
    )


def tuning_choices(request: Request, solver: Solver) -> Iterator[Choice]:
    """Every distinct configuration worth timing that fits, each variant's default first."""
    defaults = []
    for variant in solver.tuning_variants(request.conv, request.target):
        ladder = _shrinking(request, solver, SolverConfig(frozen_variant(variant)), math.inf)
        if fitting := [choice for choice in ladder if choice.fits(request.room)]:
            defaults.append(min(fitting, key=lambda choice: choice.time_s))
    defaults.sort(key=lambda choice: choice.time_s)
    yield from defaults
    for default in defaults:
        if not default.gemms:
            continue
        largest, _ = max(default.gemms, key=lambda pair: pair[0].flops)
        for config in tuning_configs(largest, request.target, atomics="atomics" in request.allow):
            if any(used != config for _, used in default.gemms):
                choice = build(request, solver, replace(default.config, gemm=config))
                if choice.fits(request.room):
                    yield choice


def _starts(request: Request, solver: Solver) -> Iterator[SolverConfig]:
    for variant in solver.variants(request.conv, request.target):
        yield SolverConfig(frozen_variant(variant))
        if "atomics" in request.allow:
            yield SolverConfig(frozen_variant(variant), atomics=1)


def _shrinking(
    request: Request, solver: Solver, start: SolverConfig, budget_s: float, thorough: bool = False
) -> Iterator[Choice]:
    """Graphs that take less and less workspace, until going on could only cost time.

    For each size of slice, splits are halved until the graph fits. The sequence does not depend on
    the limit, only where it stops does, so a limit works exactly if it reaches the least of them.
    """
    for attempt, images in enumerate(_slice_sizes(request, solver)):
        if attempt == 1 and not thorough and not _one_image_fits(request, solver, start):
            return
        config: SolverConfig | None = replace(start, images=images)
        steps = 0
        while config:
            try:
                choice = build(request, solver, config, budget_s)
            except TooSlowError:
                if steps == 0:
                    return
                break
            yield choice
            if choice.fits(request.room):
                if steps == 0:
                    return
                budget_s = choice.time_s
                break
            config, steps = _leaner(choice), steps + 1


def _slice_sizes(request: Request, solver: Solver) -> Iterator[int]:
    """Zero stands for the default."""
    yield 0
    conv = request.conv
    images = default_images(solver, conv, request.target)
    if conv.direction == "backward_weights" and images < most_images(conv):
        yield most_images(conv)  # 64-bit offsets, where sums across slices would need workspace
    while images > fewest_images(conv):
        images = max(ceil_div(images, 2), fewest_images(conv))
        yield images


def _leaner(choice: Choice) -> SolverConfig | None:
    if choice.config.lean or not choice.gemms:
        return None
    splits = max(config.splits for _, config in choice.gemms)
    if splits >= 4:
        return replace(choice.config, max_splits=splits // 2)
    return SolverConfig(choice.config.variant, choice.config.images, lean=1)


def _one_image_fits(request: Request, solver: Solver, start: SolverConfig) -> bool:
    """A quick test that spares building hundreds of slices in vain."""
    shape = (1, *request.problem.input_shape[1:])
    single = replace(request, problem=replace(request.problem, input_shape=shape))
    return build(single, solver, replace(start, lean=1)).fits(request.room)
