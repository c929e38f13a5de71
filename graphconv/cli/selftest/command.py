"""The command: shares the checks among workers, and prints the report."""

import argparse
import json
import os
import platform
import shlex
import textwrap
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, NoReturn

import numpy as np
import pyopencl as cl

from graphconv.cli.selftest.worker import Outcome, Worker
from graphconv.cli.status import Status
from graphconv.cli.terminal import print_table, progress_bar
from graphconv.errors import ProblemError
from graphconv.problem.arguments import quoted
from graphconv.scheduler.device.host import usable_cores

_MOST_WORKERS = 4
"""Compiling takes nearly all the time, and most drivers compile one program at a time."""
_MESSAGE_LINES = 12


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ProblemError(f"{message}; see graphconv selftest --help")


def run_selftest(words: Sequence[str], version: str) -> Status:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", default=os.environ.get("GRAPHCONV_DEVICE") or None)
    parser.add_argument("--backend", default=os.environ.get("GRAPHCONV_BACKEND") or None)
    parser.add_argument("--only", action="append", default=[])
    parser.add_argument("--json", action="store_true")
    flags, start = parser.parse_args(words), time.perf_counter()
    count = min(usable_cores(), _MOST_WORKERS)
    workers = [Worker(flags.device, flags.backend) for _ in range(count)]
    try:
        opened = workers[0].open()
        outcomes = _run(workers, _selected(opened.checks, flags.only))
    finally:
        for worker in workers:
            worker.close()
    report = {
        "graphconv": version,
        "host": f"Python {platform.python_version()}, NumPy {np.__version__}, "
        f"pyopencl {cl.VERSION_TEXT}, {platform.platform()}",
        "device": opened.device,
        "seconds": time.perf_counter() - start,
        "checks": _described(outcomes, flags),
    }
    if flags.json:
        print(json.dumps(report, indent=1))
    else:
        _show(report)
    statuses = {outcome.status for outcome in outcomes}
    if "wrong" in statuses:
        return Status.FAILED
    return Status.DEVICE_ERROR if "error" in statuses else Status.PASSED


def _selected(names: list[str], wanted: list[str]) -> list[str]:
    """A name stands for that check, or for those below it."""

    def is_under(name: str, start: str) -> bool:
        return f"{name}/".startswith(f"{start.rstrip('/')}/")

    for start in wanted:
        if not any(is_under(name, start) for name in names):
            families = ", ".join(dict.fromkeys(name.partition("/")[0] for name in names))
            raise ProblemError(f"--only {quoted(start)} names no check here; use one of {families}")
    return [name for name in names if not wanted or any(is_under(name, s) for s in wanted)]


def _run(workers: list[Worker], names: list[str]) -> list[Outcome]:
    """The timed checks come last, with the device to themselves."""
    timed = [name for name in names if name.startswith("speed/")]
    waiting, done = deque(name for name in names if name not in timed), {}

    def work(worker: Worker, advance: Callable[[], None]) -> None:
        while True:
            try:
                name = waiting.popleft()
            except IndexError:
                return
            done[name] = worker.run(name)
            advance()

    with progress_bar("Checking", len(names)) as advance, ThreadPoolExecutor(len(workers)) as pool:
        try:
            for job in [pool.submit(work, worker, advance) for worker in workers[: len(waiting)]]:
                job.result()
        except BaseException:  # Ctrl-C: the threads end when their processes do
            waiting.clear()
            for worker in workers:
                worker.close()
            raise
        waiting.extend(timed)
        work(workers[0], advance)
    return [done[name] for name in names]


def _described(outcomes: list[Outcome], flags: argparse.Namespace) -> list[dict[str, Any]]:
    """A failure's suspects are its kernels that passed nowhere, or else all of them."""
    proven = {kernel for o in outcomes if o.status == "passed" for kernel in o.kernels}
    command = ["graphconv", "selftest"]
    for flag, value in (("--device", flags.device), ("--backend", flags.backend)):
        command += [flag, value] if value else []
    checks = [asdict(outcome) for outcome in outcomes]
    for check in checks:
        if check["status"] != "passed":
            check["suspects"] = [k for k in check["kernels"] if k not in proven] or check["kernels"]
            check["reproduce"] = shlex.join([*command, "--only", check["name"]])
    return checks


def _show(report: dict[str, Any]) -> None:
    device, checks = report["device"], report["checks"]
    print(
        f"graphconv {report['graphconv']}; {report['host']}\n"
        f"Device:    {device['name']} ({device['vendor']})\n"
        f"Driver:    {device['driver']}\n"
        f"Reports:   {device['compute_units']} units at {device['clock_mhz']} MHz, "
        f"{device['global_bytes'] / 2**30:.1f} GiB, {device['local_bytes'] // 1024} KiB local, "
        f"work-groups of {device['max_work_group_size']}\n"
        f"Back ends: {', '.join(device['backends'])}\n"
    )
    families: dict[str, list[dict[str, Any]]] = {}
    for check in checks:
        families.setdefault(check["name"].partition("/")[0], []).append(check)
    rows = [
        (
            family,
            f"{sum(check['status'] == 'passed' for check in members)} of {len(members)}",
            " ".join(sorted({kernel for check in members for kernel in check["kernels"]})),
        )
        for family, members in families.items()
    ]
    print_table(("checks", "passed", "kernels"), rows)
    if timed := [(check["name"], check["timing"]) for check in checks if check["timing"]]:
        print()
        print_table(
            ("layer", "solver", "ms", "GFLOP/s"),
            [(name, t["solver"], f"{t['time_ms']:.3f}", f"{t['gflops']:.0f}") for name, t in timed],
        )
    for warning in dict.fromkeys(warning for check in checks for warning in check["warnings"]):
        print(f"\nWARNING\n{_excerpt(warning)}")
    failures = [check for check in checks if check["status"] != "passed"]
    for check in failures:
        print(f"\n{check['status'].upper()} {check['name']}\n{_excerpt(check['message'])}")
        if check["suspects"]:
            print(f"  Kernel: {' or '.join(check['suspects'])}")
        print(f"  Reproduce: {check['reproduce']}")
    passed = f"{len(checks) - len(failures)} of {len(checks)} checks passed"
    print(f"\n{'FAILED' if failures else 'OK'}: {passed} in {report['seconds']:.0f} s")


def _excerpt(message: str) -> str:
    """A compiler's log can be long. --json has all of it."""
    return textwrap.indent("\n".join(message.splitlines()[:_MESSAGE_LINES]), "  ")
