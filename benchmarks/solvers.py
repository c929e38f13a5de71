"""Times every solver on every layer that it applies to, and judges the immediate choice.

Each result is checked and each time taken as `graphconv.find` does it, on operands that stay on
the device. Solvers that `--allow` does not permit, or that run only when named, are timed too,
but cannot be the winner. The exit status is 1 if any solver failed.
"""

import argparse
import json
import math
import re
import sys
import time
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from cases import Case, Layer, read_layers

import graphconv
from graphconv.problem.problem import DIRECTIONS
from graphconv.scheduler.threads.waiting import run_blocking
from graphconv.selection.candidates import Choice, default_choice, tuning_choices
from graphconv.selection.choose import ranked_choices
from graphconv.selection.request import make_request
from graphconv.solvers.registry import SOLVERS
from graphconv.tuning.search import HOPELESS
from graphconv.tuning.trial import Trial


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    files = ["resnet50", "other_networks", "large_filters"]
    add("files", nargs="*", default=files, help="layer files, or names in layers/")
    add("--batch", type=int, help="replaces each layer's batch size")
    add("--batch-scale", type=int, default=1, help="multiplies each layer's batch size")
    add("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    add("--layout", default="NHWC", choices=["NCHW", "NHWC"])
    add("--allow", nargs="+", default=[], choices=["winograd", "tf32", "atomics"])
    add("--directions", nargs="+", default=DIRECTIONS, choices=DIRECTIONS)
    add("--filter", default="", metavar="REGEX", help="only the layers whose names match")
    add("--solvers", default="", metavar="REGEX", help="only these, beside the immediate choice")
    add("--configs", type=int, default=0, help="also time this many that tuning would try on it")
    add("--backend", help="a GEMM back end to force")
    add("--device", help="gpu, cpu, an index or part of a name")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    return parser.parse_args(words)


@dataclass
class Timing:
    solver: str
    config: str
    role: str
    """One of "immediate", "found" (find would time it), "named" and "tuned"."""
    workspace_bytes: int
    estimate_ms: float
    time_ms: float | None = None
    failure: str = ""
    nodes: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Row:
    file: str
    layer: str
    direction: str
    count: int
    command: str
    timings: list[Timing]

    def best_ms(self, *roles: str) -> float:
        times = (t.time_ms for t in self.timings if t.role in ("immediate", *roles))
        return min((ms for ms in times if ms is not None), default=math.nan)


class Job:
    """One direction of one layer. Making it starts the builds of its programs."""

    def __init__(
        self, runtime: graphconv.Runtime, file: str, layer: Layer, arguments: argparse.Namespace
    ) -> None:
        self.file, self.layer, self.state = Path(file).stem, layer, runtime._opened()
        self.request = request = make_request(layer.problem, runtime._target, arguments.allow, None)
        immediate, *found = ranked_choices(request)
        self.choices: list[tuple[str, Choice]] = [("immediate", immediate)]
        wanted = [solver for solver in SOLVERS if re.search(arguments.solvers, solver.name)]
        self.choices += [("found", choice) for choice in found if choice.solver in wanted]
        for solver in wanted:
            only_named = request.refusal(solver) and not request.refusal(solver, named=True)
            if only_named and (choice := default_choice(request, [solver])):
                self.choices.append(("named", choice))
        tuned = islice(tuning_choices(request, immediate.solver), arguments.configs)
        self.choices += [("tuned", choice) for choice in tuned]
        programs = {node.program for _, c in self.choices for node in c.tasks.nodes.values()}
        self.builds = {program: self.state.engine.programs.get(program) for program in programs}

    def run(self, with_nodes: bool) -> Row:
        layer, trial = self.layer, Trial(self.state, self.request)
        problem = layer.problem
        row = Row(self.file, layer.name, problem.direction, layer.count, problem.command, [])
        for role, choice in self.choices:
            solution, launch_s = choice.solution, self.request.target.launch_s
            estimate_ms = 1e3 * sum(n.estimate_s + launch_s for n in choice.tasks.nodes.values())
            timing = Timing(
                solution.solver, solution.config, role, solution.workspace_bytes, estimate_ms
            )
            best_ms = row.best_ms("found") if row.timings else math.inf
            try:
                timing.time_ms = trial.measure(choice, HOPELESS * best_ms)
                if timing.time_ms is None:
                    timing.failure = "wrong result"
                elif with_nodes:
                    timing.nodes = node_times(trial, choice)
            except graphconv.DeviceError as error:  # the others are still worth their time
                timing.failure = str(error)[:600]
            row.timings.append(timing)
        for (_, choice), timing in zip(self.choices, row.timings, strict=True):
            hopeless_ms = HOPELESS * row.best_ms("found")
            if timing.time_ms and not timing.failure:
                passes = 2 if timing.time_ms <= hopeless_ms else 1
                timing.time_ms = trial.measure(choice, hopeless_ms, passes)
        return row


def node_times(trial: Trial, choice: Choice) -> list[dict[str, Any]]:
    """By the device's events, of the faster of two runs. An event includes its launch."""
    plan = trial.plan(choice)
    with graphconv.profile() as profile:
        for _ in range(2):
            run_blocking(plan(**trial.operands))
    times: dict[str, float] = {}
    for node in profile.nodes:
        times[node.name] = min(node.duration_ms, times.get(node.name, math.inf))
    return [
        {
            "name": name,
            "kind": node.kind,
            "kernel": node.kernel,
            "global_size": node.global_size,
            "time_ms": times[name],
            "estimate_ms": 1e3 * node.estimate_s,
        }
        for name, node in choice.tasks.nodes.items()
    ]


def row_text(row: Row) -> str:
    immediate, best_ms = row.timings[0], row.best_ms("found")
    others = sorted(row.timings[1:], key=lambda timing: timing.time_ms or math.inf)
    ratios = [
        f"{t.solver} {t.time_ms / best_ms:.2f}" for t in others if t.time_ms and t.role != "tuned"
    ]
    text = (
        f"{row.layer:<30}{row.direction:<17}{immediate.solver:<21}{immediate.estimate_ms:9.3f}"
        f"{row.best_ms():9.3f}{best_ms:9.3f}{row.best_ms() / best_ms:6.2f}  {', '.join(ratios)}"
    )
    failures = [f"  FAILED: {t.solver} ({t.config}): {t.failure}" for t in row.timings if t.failure]
    return "\n".join([text, *failures])


def summarise(rows: list[Row]) -> dict[str, Any]:
    """Totals are weighted by count. A solver's ratio is to the winner, on its best layer."""
    sound = [row for row in rows if row.timings[0].time_ms]
    totals, solvers = {}, {}
    for file in dict.fromkeys(row.file for row in sound if row.count):
        roles = {"immediate_ms": (), "found_ms": ("found",), "tuned_ms": ("found", "tuned")}
        totals[file] = {
            name: sum(row.count * row.best_ms(*among) for row in sound if row.file == file)
            for name, among in roles.items()
        }
    for solver in SOLVERS:
        ratios = [
            (timing.time_ms / row.best_ms("found"), f"{row.layer} {row.direction}")
            for row in sound
            for timing in row.timings
            if timing.solver == solver.name and timing.time_ms and timing.role != "tuned"
        ]
        best_ratio, layer = min(ratios, default=(None, None))
        solvers[solver.name] = {"timed": len(ratios), "best_ratio": best_ratio, "layer": layer}
    failed = sum(bool(timing.failure) for row in rows for timing in row.timings)
    return {"totals": totals, "solvers": solvers, "failed": failed}


def summary_text(summary: dict[str, Any], tuned: bool) -> str:
    lines = []
    for file, total in summary["totals"].items():
        immediate, found = total["immediate_ms"], total["found_ms"]
        lines.append(
            f"{file}: immediate {immediate:.3f} ms, find's best {found:.3f} ms, "
            f"ratio {immediate / found:.3f}" + f"; tuned {total['tuned_ms']:.3f} ms" * tuned
        )
    lines.append(f"\n{'solver':<24}{'timed':>6}{'best ratio':>12}  on")
    for name, best in summary["solvers"].items():
        figures = f"{best['best_ratio']:12.2f}  {best['layer']}" if best["timed"] else ""
        lines.append(f"{name:<24}{best['timed']:>6}{figures}")
    if summary["failed"]:
        lines.append(f"{summary['failed']} FAILED")
    return "\n".join(lines)


def main(words: list[str]) -> int:
    arguments = parse_arguments(words)
    case = Case(arguments.dtype, arguments.layout, tuple(arguments.allow))
    sizes = {"batch": arguments.batch, "batch_scale": arguments.batch_scale}
    with graphconv.Runtime(arguments.device, backend=arguments.backend) as runtime:
        start, device = time.perf_counter(), runtime._target.device
        jobs = [
            Job(runtime, file, layer, arguments)
            for file in arguments.files
            for layer in read_layers(file, case, **sizes)
            if layer.problem.direction in arguments.directions
            and re.search(arguments.filter, layer.name)
        ]
        if not jobs:
            sys.exit(f"no layer's name matches {arguments.filter!r}")
        builds = {program: build for job in jobs for program, build in job.builds.items()}
        for build in builds.values():
            build.exception()
        print(
            f"{device.name}, {case}: {len(builds)} programs in {time.perf_counter() - start:.1f} s"
        )
        print(
            f"{'layer':<30}{'direction':<17}{'immediate choice':<21}{'estimate':>9}{'ms':>9}"
            f"{'best ms':>9}{'ratio':>6}  the others, against the best"
        )
        start, rows = time.perf_counter(), []
        try:
            for job in jobs:
                rows.append(job.run(with_nodes=bool(arguments.json)))
                print(row_text(rows[-1]), flush=True)
        finally:  # Ctrl-C keeps what was measured
            summary = summarise(rows)
            if arguments.json:
                about = {"version": 1, "device": asdict(device), **asdict(case), **summary}
                figures = about | {"rows": list(map(asdict, rows))}
                arguments.json.write_text(json.dumps(figures, indent=1))
            print(f"Measured in {time.perf_counter() - start:.1f} s\n")
            print(summary_text(summary, tuned=bool(arguments.configs)), flush=True)
    return int(summary["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
