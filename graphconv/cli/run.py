"""`graphconv run MODEL.onnx`: runs a model once, and times it."""

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import graphconv
from graphconv.cli.driver import check_output_file
from graphconv.cli.model_data import Array, random_input, read_inputs, summary, write_outputs
from graphconv.cli.status import Status
from graphconv.cli.terminal import print_table, printable
from graphconv.errors import Error, ProblemError

if TYPE_CHECKING:
    from graphconv.onnx import OnnxModel

_TIMED_S = 1.0
_MOST_CALLS = 100


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ProblemError(f"{message}; see graphconv run --help")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL.onnx")
    for flag in ("--input", "--shape", "--allow"):
        parser.add_argument(flag, action="append", default=[])
    for flag in ("--output", "--dtype", "--device", "--dump-graph", "--trace"):
        parser.add_argument(flag)
    for flag in ("--tune", "--json"):
        parser.add_argument(flag, action="store_true")
    arguments = parser.parse_args(words)
    for name in ("output", "dump_graph", "trace"):
        check_output_file(name, f"--{name.replace('_', '-')}", getattr(arguments, name))
    return arguments


async def run_model(words: Sequence[str]) -> Status:
    arguments = _parse(words)
    try:
        from graphconv.onnx import load
    except ModuleNotFoundError as error:
        raise Error(str(error)) from None
    allow = [word.strip() for text in arguments.allow for word in text.split(",") if word.strip()]
    model = load(arguments.model, arguments.dtype, allow=allow)
    given, shapes = read_inputs(model, arguments.input, arguments.shape, arguments.output)
    async with graphconv.Runtime(arguments.device) as runtime:
        report, profile = await _measure(model, given, shapes, arguments)
        report = {"model": arguments.model, "device": runtime.device.name.strip(), **report}
    if arguments.json:
        print(json.dumps(report, indent=1))
    else:
        _show(report)
        print(profile)
    return Status.PASSED


async def _measure(
    model: "OnnxModel", given: dict[str, Array], shapes: dict[str, Any], flags: argparse.Namespace
) -> tuple[dict[str, Any], graphconv.Profile]:
    start, kinds = time.perf_counter(), [{**given, **shapes}[name] for name in model.inputs]
    if flags.tune:
        await model.find(*kinds, tune=True)
    # Before the random inputs are made, so that a shape which cannot fit is refused at once.
    plan = await model.plan(*kinds)
    planning_s = time.perf_counter() - start
    if flags.dump_graph:
        plan.dump(flags.dump_graph)
    inputs = [
        given[name] if name in given else random_input(shapes[name], model.declared[name].dtype, i)
        for i, name in enumerate(model.inputs)
    ]
    outputs = await model(*inputs)
    if flags.output:
        write_outputs(flags.output, outputs)
    times_s: list[float] = []
    while sum(times_s) < _TIMED_S and len(times_s) < _MOST_CALLS:
        start = time.perf_counter()
        await model(*inputs)
        times_s.append(time.perf_counter() - start)
    with graphconv.profile() as profile:
        await model(*inputs)
    if flags.trace:
        profile.dump(flags.trace)
    return {
        "inputs": {
            name: summary(array) | {"random": name not in given}
            for name, array in zip(model.inputs, inputs, strict=True)
        },
        "outputs": {name: summary(array) for name, array in outputs.items()},
        "planning_s": planning_s,
        "workspace_bytes": plan.workspace_bytes,
        "calls": len(times_s),
        "wall_ms": 1e3 * statistics.median(times_s),
        "kernel_ms": profile.kernel_ms,
        "nodes": [{"name": n.name, "kind": n.kind, "ms": n.duration_ms} for n in profile.nodes],
    }, profile


def _show(report: dict[str, Any]) -> None:
    print(f"{printable(report['model'])} on {report['device']}\n")
    rows = [
        [
            "random input" if found.get("random") else role,
            printable(name),
            "x".join(map(str, found["shape"])) or "scalar",
            found["dtype"],
            *("-" if found[end] is None else f"{found[end]:.6g}" for end in ("min", "max")),
            str(found["nonfinite"]),
        ]
        for role in ("input", "output")
        for name, found in report[f"{role}s"].items()
    ]
    print_table(("", "name", "shape", "type", "min", "max", "not finite"), rows)
    print(
        f"\nPlanned in {report['planning_s']:.1f} s. Kernels: {len(report['nodes'])}. "
        f"Workspace: {report['workspace_bytes'] / 2**20:.1f} MiB\n"
        f"A call takes {report['wall_ms']:.3f} ms with host arrays (median of {report['calls']})\n"
    )
