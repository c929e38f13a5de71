"""Builds a solver's graphs for a request, and finds the fastest that fits the workspace."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain

from graphconv.errors import SolverError
from graphconv.kernels.common.divisor import ceil_div
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.backends import has_copy_engine, has_tensor_cores
from graphconv.kernels.gemm.gpu.search import MAX_SPLITS
from graphconv.kernels.gemm.lowering import tuning_configs
from graphconv.kernels.gemm.spec import Gemm
from graphconv.problem.options import shown
from graphconv.scheduler.plan.schedule import minimum_workspace
from graphconv.scheduler.plan.tasks import Role, TaskGraph
from graphconv.selection.request import Request
from graphconv.selection.solution import Solution
from graphconv.solvers.builder import Builder, Tally, TooSlowError
from graphconv.solvers.config import SolverConfig, Variant, frozen_variant, parse_solver_config
from graphconv.solvers.implicit_gemm import ImplicitGemm
from graphconv.solvers.phases import most_tiles
from graphconv.solvers.slicing import default_images, emit_sliced, fewest_images, most_images
from graphconv.solvers.solver import Solver

_MARGIN = 0.999
"""A later solver must win by more than rounding."""
_LARGE_WORKSPACE_BYTES = 1 << 30
_LARGE_WORKSPACE_PENALTY = 1.05
"""So that a near tie between estimates does not cost gigabytes."""
_FREE_WORKSPACE_BYTES = 64 << 20
_PROPORTIONATE_WORKSPACE = 8
"""Times the operands and the result. Each doubling beyond must buy the whole time once more."""
_PROBED_SLICES = 3
_MOST_MODELLED_TILES = 256
_TYPICAL_BATCHES = ((range(2, 16), 8), (range(16, 48), 32), (range(48, 65), 64))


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

    @property
    def exact_config(self) -> SolverConfig:
        """With the GEMMs' configuration spelled out, if they share one."""
        used = {config for _, config in self.gemms}
        if len(used) != 1:
            return self.config
        return replace(self.config, max_splits=0, lean=0, atomics=0, gemm=used.pop())

    @property
    def uses_its_config(self) -> bool:
        """False if no GEMM could take the configuration that was given for them."""
        given = self.config.gemm
        return given is None or any(used == given for _, used in self.gemms)

    @cached_property
    def solution(self) -> Solution:
        solver, text = self.solver, self.exact_config.text
        return Solution(solver.name, solver.number, text, self.workspace_bytes, 1e3 * self.time_s)


def build(
    request: Request, solver: Solver, config: SolverConfig, budget_s: float = math.inf
) -> Choice:
    """Raises TooSlowError as soon as the estimate passes `budget_s`."""
    tasks = TaskGraph()
    tasks.tensors.update(request.tensors)
    # Copies of a constant count as workspace here, though a plan makes them only once.
    weights = request.conv.w.tensor if request.constant_filter and not config.lean else None
    builder = Builder(tasks, request.target, config, tally=Tally(budget_s), weights=weights)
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
        if config.tf32 and has_copy_engine(request.target):
            variants = [*variants, *solver.tf32_variants(conv)]
        if config.variant not in map(frozen_variant, variants):
            if config.variant in map(frozen_variant, solver.tf32_variants(conv)):
                raise ValueError(
                    f"it has no variant {dict(config.variant)} but for tf32=1 on Hopper"
                )
            raise ValueError(f"the solver has no variant {dict(config.variant)} for this problem")
        if config.tf32 and not _takes_tf32(request, solver):
            raise ValueError("TF32 does not apply to this solver, type and device")
        if conv.batch and config.images:
            least, most = fewest_images(solver, conv), most_images(conv)
            if not least <= min(config.images, conv.batch) <= most:
                raise ValueError(f"images must be from {least} to {most}")
    except ValueError as error:
        reason = str(error)
    else:
        choice = build(request, solver, config)
        if choice.uses_its_config or not conv.batch:
            return choice
        reason = "the back end cannot run it for this problem and device"
    raise SolverError(f"the configuration {shown(text)} is not valid for {solver.name}: {reason}")


def best_fit(request: Request, solver: Solver, budget_s: float = math.inf) -> Choice | None:
    """The solver's fastest default graph within the workspace, if one beats `budget_s`."""
    best = None
    for start in _starts(request, solver):
        for choice in _shrinking(request, solver, start, budget_s):
            if choice.time_s < budget_s and choice.fits(request.room):
                best, budget_s = choice, choice.time_s
    return best


def default_choice(request: Request, solvers: Sequence[Solver]) -> Choice | None:
    """The fastest default graph of `solvers` that fits the workspace.

    On a GPU the best kernel changes every few images while the batch is small, and each new one
    is a compile. So small batches take the choice of a typical batch near them.
    """
    batch = request.conv.batch
    typical = next((n for sizes, n in _TYPICAL_BATCHES if batch in sizes), batch)
    is_cheap = _is_modest(request) and most_tiles(request.conv) <= _MOST_MODELLED_TILES
    borrows = request.target.device.is_gpu and typical != batch and is_cheap
    if borrows and (model := _typical_choice(_with_batch(request, typical), tuple(solvers))):
        choice = build(request, *model)
        if choice.fits(request.room) and choice.uses_its_config:
            return choice
    return _fastest(request, solvers)


@lru_cache(maxsize=1024)
def _typical_choice(
    request: Request, solvers: tuple[Solver, ...]
) -> tuple[Solver, SolverConfig] | None:
    best = _fastest(request, solvers)
    return (best.solver, best.exact_config) if best and not best.config.images else None


def _fastest(request: Request, solvers: Sequence[Solver]) -> Choice | None:
    best, budget_s = None, math.inf
    for solver in _contenders(request, solvers):
        if best:
            is_later = solvers.index(solver) > solvers.index(best.solver)
            budget_s = _price_s(best) * _MARGIN if is_later else _price_s(best) / _MARGIN
        choice = best_fit(request, solver, budget_s)
        if choice and _price_s(choice) < budget_s:
            best = choice
    return best


def _price_s(choice: Choice) -> float:
    own = sum(t.nbytes for t in choice.tasks.tensors.values() if t.role is not Role.TEMPORARY)
    fair = max(_FREE_WORKSPACE_BYTES, _PROPORTIONATE_WORKSPACE * own)
    if not choice.fits(fair):
        return choice.time_s * (_LARGE_WORKSPACE_PENALTY + math.log2(choice.workspace_bytes / fair))
    return choice.time_s * (1 if choice.fits(_LARGE_WORKSPACE_BYTES) else _LARGE_WORKSPACE_PENALTY)


def _contenders(request: Request, solvers: Sequence[Solver]) -> list[Solver]:
    """Those that could win, the likeliest first, so that the others can be given up early."""
    conv = request.conv
    if any(isinstance(solver, ImplicitGemm) for solver in solvers):
        solvers = [
            solver
            for solver in solvers
            if (request.room or not solver.needs_workspace(conv))
            and (not solver.is_redundant(conv, request.target) or _tf32_variants(request, solver))
        ]
    return sorted(solvers, key=lambda solver: not solver.is_favourite(conv))


def least_workspace(request: Request, solver: Solver) -> int:
    """The smallest limit for which `best_fit` finds a graph."""
    hopeless = replace(request, workspace_limit=-1)
    ladders = (_shrinking(hopeless, solver, start, math.inf) for start in _starts(request, solver))
    least = min(chain(*ladders), key=lambda choice: choice.workspace_bytes)
    return max(least.workspace_bytes, build(request, solver, least.config).workspace_bytes)


def tuning_choices(request: Request, solver: Solver) -> Iterator[Choice]:
    """Every distinct configuration worth timing that fits, each variant's default first."""
    defaults = []
    variants = solver.tuning_variants(request.conv, request.target)
    for variant in chain(variants, _tf32_variants(request, solver)):
        ladder = _shrinking(request, solver, _start(request, solver, variant), math.inf)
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
    variants = solver.variants(request.conv, request.target)
    for variant in chain(variants, _tf32_variants(request, solver)):
        yield (start := _start(request, solver, variant))
        if "atomics" in request.allow:
            yield replace(start, atomics=1)


def _start(request: Request, solver: Solver, variant: Variant) -> SolverConfig:
    return SolverConfig(frozen_variant(variant), tf32=int(_uses_tf32(request, solver)))


def _tf32_variants(request: Request, solver: Solver) -> Sequence[Variant]:
    pays = _uses_tf32(request, solver) and has_copy_engine(request.target)
    return solver.tf32_variants(request.conv) if pays else ()


def _uses_tf32(request: Request, solver: Solver) -> bool:
    return "tf32" in request.allow and _takes_tf32(request, solver)


def _takes_tf32(request: Request, solver: Solver) -> bool:
    """Winograd's transforms would magnify the rounding past its stated bound."""
    usable = has_tensor_cores(request.problem.dtype, request.target, tf32=True)
    return usable and not solver.error_bound


def _shrinking(
    request: Request, solver: Solver, start: SolverConfig, budget_s: float
) -> Iterator[Choice]:
    """Graphs that take less and less workspace, until going on could only cost time.

    For each size of slice, splits are halved until the graph fits. The sequence does not depend on
    the limit, only where it stops does, so a limit works exactly if it reaches the least of them.
    """

    def attempt(config: SolverConfig) -> Choice:
        return _build_if_promising(request, solver, config, budget_s)

    if request.room == 0 and not start.atomics:
        start = replace(start, lean=1)
    for images in _slice_sizes(request, solver):
        try:
            choice = attempt(replace(start, images=images))
        except TooSlowError:
            return
        yield choice
        if choice.fits(request.room):
            return
        if start.lean or not choice.gemms:
            continue
        with suppress(TooSlowError):
            # Without splits it may well pass the budget, but it shows whether halving can help.
            lean = replace(choice.config, atomics=0, lean=1)
            yield (leanest := _build_if_promising(request, solver, lean, math.inf))
            while leanest.fits(request.room) and not choice.fits(request.room):
                splits = max(config.splits for _, config in choice.gemms)
                if not choice.config.max_splits and any(c.always_packs for _, c in choice.gemms):
                    splits = 2 * MAX_SPLITS  # another back end, with all the splits that it likes
                fewer = replace(choice.config, max_splits=splits // 2)
                choice = attempt(fewer) if splits >= 4 else leanest
            if leanest.fits(request.room):
                yield choice
                budget_s = min(budget_s, choice.time_s)


def _build_if_promising(
    request: Request, solver: Solver, config: SolverConfig, budget_s: float
) -> Choice:
    """The graph, or only its first slices if they already pass the workspace limit."""
    if request.workspace_limit is None and _is_modest(request):
        return build(request, solver, config, budget_s)
    batch = request.conv.batch
    images = config.images or (default_images(solver, request.conv, request.target) if batch else 1)
    if batch > 2 * _PROBED_SLICES * images:
        short = _with_batch(request, _PROBED_SLICES * images + batch % images)
        probe = build(short, solver, replace(config, images=images), budget_s)
        if not probe.fits(request.room):
            return replace(probe, config=config)
    return build(request, solver, config, budget_s)


def _slice_sizes(request: Request, solver: Solver) -> Iterator[int]:
    """Zero stands for the default."""
    yield 0
    conv = request.conv
    images = default_images(solver, conv, request.target)
    if conv.direction == "backward_weights" and images < most_images(conv):
        yield most_images(conv)  # 64-bit offsets, where sums across slices would need workspace
    fewest = fewest_images(solver, conv)
    while images > fewest:
        images = max(ceil_div(images, 2), fewest)
        yield images


def _is_modest(request: Request) -> bool:
    """Whether any typical batch of these images is within the limits, and needs no slices."""
    return max(request.conv.x.outer, request.conv.y.outer) * 64 <= request.target.offset_limit


def _with_batch(request: Request, batch: int) -> Request:
    shape = (batch, *request.problem.input_shape[1:])
    return replace(request, problem=replace(request.problem, input_shape=shape))
