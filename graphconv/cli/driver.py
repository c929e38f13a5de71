"""Runs driver lines: plans each direction, times it, and verifies it."""

import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import graphconv
from graphconv.api.plans import Plan
from graphconv.api.profiling import Profile
from graphconv.cli import data, driver_output
from graphconv.cli.jobs import BiasGradientJob, ConvolutionJob, Job
from graphconv.cli.results import Outcome, Result, Timing
from graphconv.cli.status import Status
from graphconv.cli.strategy import strategy_of
from graphconv.cli.verification import Verdict, cached_reference, verify
from graphconv.errors import ProblemError
from graphconv.kernels.common.dtypes import INT8, INT32
from graphconv.problem.command import problems_of, requested_directions
from graphconv.problem.flags import FLAGS, Settings
from graphconv.scheduler.dumps import dump_schedule

_WITHOUT_EFFECT = (
    "pad_val",
    "tensor_vect",
    "vector_length",
    "init_output_nan",
    "gpualloc",
    "gpubuffer_check",
    "tuning_policy",
    "use_hip_graph",
)
_OUTPUT_SUFFIXES = {
    "dump_graph": (".json", ".dot", ".txt", ".svg", ".html"),
    "trace": (".json", ".txt", ".html"),
    "output": (".npz",),
}


class Line:
    """A driver line that has been checked as far as that needs no device."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self.settings = settings
        check_output_files(settings)
        self.operands = data.Operands(settings)
        self.problems = problems_of(settings)
        self.strategy = strategy_of(settings, warn)
        for message in self._notices():
            warn(message)

    @property
    def skip_message(self) -> str:
        """Names the directions that were asked for and will not run, if any."""
        skipped = " and ".join(requested_directions(self.settings)[len(self.problems) :])
        return skipped and f"int8 runs forward only; skipping {skipped}"

    def _notices(self) -> Iterator[str]:
        settings = self.settings
        for name in _WITHOUT_EFFECT:
            if getattr(settings, name) != FLAGS[name].default:
                yield f"{FLAGS[name].label} has no effect here"
        if settings.search and not self.strategy.measures:
            yield f"{FLAGS['search'].label} has no effect unless -S is negative"
        if settings.in_bias and not settings.bias:
            yield f"{FLAGS['in_bias'].label} has no effect without -b 1"


@asynccontextmanager
async def open_driver(settings: Settings, say: Callable[[str], None]) -> AsyncIterator["Driver"]:
    """Opens --device, and writes --trace at the end."""
    trace = Profile([]) if settings.trace else None
    async with graphconv.Runtime(settings.device or None) as runtime:
        yield Driver(runtime, say, trace)
    if trace is not None:
        trace.dump(settings.trace)


@dataclass(frozen=True)
class Driver:
    runtime: graphconv.Runtime
    say: Callable[[str], None]
    """Takes the lines that MIOpenDriver would print."""
    trace: Profile | None
    _planned: dict[Job, Result] = field(default_factory=dict)
    """Real logs reach one problem by many lines."""

    async def run(self, line: Line, tag: str = "") -> Outcome:
        """`tag` keeps this line's graph files and dumps apart from other lines'."""
        settings = line.settings
        jobs = await self._jobs(line)
        if settings.printconv:
            self.say(driver_output.sizes_line(line.operands.problem))
        if settings.explain:
            for problem in line.problems:
                ranking = graphconv.explain(problem, **self._ranking_options(line))
                print(ranking, file=sys.stderr if settings.json else sys.stdout)
        if line.strategy.solver:  # refuse it now, and not after other directions have run
            for job in jobs:
                job.estimated()
        results = []
        for job in jobs:
            graph_file = _graph_file(settings.dump_graph, tag, job.direction * (len(jobs) > 1))
            if settings.dry_run:
                results.append(self._plan_only(job, graph_file))
            else:
                results.append(await self._run(line, job, graph_file, tag))
        if settings.dump_output and not settings.dry_run:
            _dump_operands(line, tag)
        return self._outcome(results, line.skip_message)

    async def _jobs(self, line: Line) -> list[Job]:
        state, limit = await self.runtime._ready(), line.settings.workspace_limit
        jobs: list[Job] = [ConvolutionJob(p, state, line.strategy, limit) for p in line.problems]
        if line.settings.bias and jobs and jobs[-1].direction != "forward":
            jobs.append(BiasGradientJob(jobs[-1].problem, state, limit))
        return jobs

    def _ranking_options(self, line: Line) -> dict[str, Any]:
        return {"allow": line.strategy.allow, "workspace_limit": line.settings.workspace_limit}

    def _plan_only(self, job: Job, graph_file: Path | None) -> Result:
        result = self._planned.get(job)
        if result is None or graph_file:
            solver, tasks = job.estimated()
            schedule = job.state.engine.schedule(tasks, job.workspace_limit)
            if graph_file:
                dump_schedule(schedule, graph_file, title=f"{job.command}, by {solver}")
            result = Result(job.command, job.direction, solver, schedule.workspace_bytes, job.flops)
            self._planned[replace(job)] = result  # a copy, which does not hold the graph
        self.say(driver_output.planned_line(result))
        return result

    async def _run(self, line: Line, job: Job, graph_file: Path | None, tag: str) -> Result:
        settings = line.settings
        start = time.perf_counter()
        if isinstance(job, ConvolutionJob) and not line.strategy.measures:
            solutions = graphconv.solutions(job.problem, **self._ranking_options(line))
            self.say(driver_output.solution_lines(job.direction, solutions))
        plan = await job.plan(tune=bool(settings.search))
        set_up_ms = 1e3 * (time.perf_counter() - start)
        if graph_file:
            plan.dump(graph_file)
        operands = [line.operands[name] for name in job.operands]
        timing, result = await self._measure(settings, job, plan, operands)
        if settings.wall:
            self.say(driver_output.wall_line(job.direction, timing, set_up_ms))
        if settings.time or settings.wall:
            self.say(driver_output.time_lines(job.direction, job.problem, plan.solver, timing))
        if settings.dump_output:
            data.dump(job.result[0], result, result.dtype, "_gpu", tag)
        verdict = None
        if settings.verify:
            verdict = self._verify(settings, job, plan, operands, result, tag)
        solver = plan.solver or BiasGradientJob.solver
        return Result(
            job.command, job.direction, solver, plan.workspace_bytes, job.flops, timing, verdict
        )

    async def _measure(
        self, settings: Settings, job: Job, plan: Plan, operands: list[data.Array]
    ) -> tuple[Timing, data.Array]:
        _, shape, dtype = job.result
        inputs = [await self.runtime.to_device(operand) for operand in operands]
        # So that a cell that no kernel writes cannot pass.
        poison = np.array(np.iinfo(INT32).min if dtype == INT32 else np.nan, dtype)
        out = await self.runtime.to_device(np.broadcast_to(poison, shape))
        if settings.wall == 2:
            await plan(*inputs, out=out)
        times = []
        for _ in range(settings.iter):
            with graphconv.profile() as profile:
                start = time.perf_counter()
                await plan(*inputs, out=out)
                wall_ms = 1e3 * (time.perf_counter() - start)
            times.append((profile.kernel_ms, wall_ms))
            if self.trace is not None:
                self.trace._records += profile._records
        means = map(statistics.fmean, zip(*(times[1:] or times), strict=True))
        return Timing(*means), await self.runtime.to_host(out)

    def _verify(
        self,
        settings: Settings,
        job: Job,
        plan: Plan,
        operands: list[data.Array],
        result: data.Array,
        tag: str,
    ) -> Verdict:
        name, subject = job.result[0], f"{job.direction} {job.command}"
        compute = partial(job.reference, *operands)
        expected = cached_reference(settings.verification_cache, subject, operands, compute)
        if settings.dump_output:
            data.dump(name, expected, result.dtype, "_cpu", tag)
        verdict = verify(name, result, expected, job.limit(plan))
        self.say(f"{driver_output.VERIFICATION_TITLES[job.direction]} {verdict.text}")
        return verdict

    def _outcome(self, results: list[Result], skip_message: str) -> Outcome:
        failed = [result for result in results if result.failed]
        if not failed:
            return Outcome(Status.PASSED, skip_message, tuple(results))
        bits = sum(driver_output.FAILURE_BITS[result.direction] for result in failed)
        self.say(f"Failure bits: {bits:#x}")
        reasons = (f"{r.direction} by {r.solver} {r.verdict.text}" for r in failed if r.verdict)
        return Outcome(
            Status.FAILED, "; ".join(filter(None, [*reasons, skip_message])), tuple(results)
        )


def check_output_files(settings: Settings) -> None:
    for name in ("dump_graph", "trace"):
        check_output_file(name, FLAGS[name].label, getattr(settings, name))


def check_output_file(kind: str, flag: str, text: str | None) -> None:
    """Refuse a name now that a dump would refuse only after a long run."""
    if text:
        label, path, suffixes = f"{flag} {text}", Path(text), _OUTPUT_SUFFIXES[kind]
        if path.suffix.lower() not in suffixes:
            raise ProblemError(f"{label}: the name must end in one of {', '.join(suffixes)}")
        if not path.parent.is_dir():
            raise ProblemError(f"{label}: there is no folder {path.parent}")


def _graph_file(name: str, *tags: str) -> Path | None:
    """graph.svg becomes graph.forward.svg where one name must serve several graphs."""
    if not name:
        return None
    path = Path(name)
    return path.parent / (".".join([path.stem, *filter(None, tags)]) + path.suffix)


def _dump_operands(line: Line, tag: str) -> None:
    names = ["x", "w"]
    names += ["bias"] * bool(line.settings.bias)
    names += ["dy"] * (line.operands.problem.dtype != INT8)
    for name in names:
        data.dump(name, line.operands[name], line.operands[name].dtype, tag=tag)
