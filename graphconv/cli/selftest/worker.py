"""Runs checks in a process of their own, which a driver may crash or hang."""

import asyncio
import logging
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from graphconv.cli.selftest.bench import Bench, Check, Timing, WrongResultError
from graphconv.cli.selftest.convolutions import convolution_checks, timed_checks
from graphconv.cli.selftest.operations import operation_checks
from graphconv.cli.selftest.running import running_checks
from graphconv.errors import DeviceError, Error
from graphconv.kernels.gemm.backends import native_backends

PATIENCE_S = 600.0
"""For one check, with its compiles."""
_OVERRIDES = ("GRAPHCONV_CONFIG", "GRAPHCONV_DISABLE")
_UNGUARDED = ("runtime/", "speed/")
"""These checks run as calls do. The others start from NaN, between guard bytes."""


@dataclass(frozen=True)
class Opened:
    device: dict[str, Any]
    checks: list[str]


@dataclass
class Outcome:
    name: str
    status: Literal["passed", "wrong", "error"] = "error"
    message: str = ""
    kernels: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0
    timing: Timing | None = None


class Worker:
    """The parent's end. After an error the next check gets a new process, and so a new context."""

    def __init__(self, device: str | None, backend: str | None) -> None:
        self._arguments = (device, backend)
        self._process: Any = None

    def open(self) -> Opened:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        process = spawn.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
        process.start()
        self._process = process
        theirs.close()
        reply: Opened | Error = self._receive()
        if isinstance(reply, Error):
            raise reply
        return reply

    def run(self, name: str) -> Outcome:
        outcome, start = Outcome(name), time.perf_counter()
        try:
            if self._process is None:
                self.open()
            self._pipe.send(name)
            is_done = False
            while not is_done:
                is_done, outcome = self._receive()
        except (Error, OSError) as error:
            outcome.message = str(error)
        if outcome.status == "error":
            self.close()
        outcome.seconds = time.perf_counter() - start
        return outcome

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.kill()
            process.join()

    def _receive(self) -> Any:
        process = self._process
        if not self._pipe.poll(PATIENCE_S):
            raise DeviceError(f"the driver gave no answer in {PATIENCE_S:g} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            process.join()
            status = process.exitcode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise DeviceError(f"the process died ({cause})") from None


def checks_of(bench: Bench) -> dict[str, Check]:
    checks = convolution_checks(bench.target) | operation_checks()
    checks |= running_checks(bench.is_simulated)
    return checks if bench.is_simulated else checks | timed_checks(bench.target)


class _Server(logging.Handler):
    """The child's end. It logs, since a check that passed on a fallback must say so."""

    def __init__(self, pipe: Any, device: str | None, backend: str | None) -> None:
        super().__init__(logging.WARNING)
        self._pipe, self._outcome = pipe, Outcome("")
        self._bench = Bench(device, backend, self._note_kernels)
        self._checks = checks_of(self._bench)

    def emit(self, record: logging.LogRecord) -> None:
        self._outcome.warnings.append(record.getMessage())

    def opened(self) -> Opened:
        target = self._bench.target
        backends = [target.backend] if target.backend else native_backends(target)
        return Opened(asdict(target.device) | {"backends": backends}, list(self._checks))

    def run(self, name: str) -> None:
        self._outcome = outcome = Outcome(name)
        os.environ["GRAPHCONV_CHECK"] = "0" if name.startswith(_UNGUARDED) else "1"
        self._bench.restart_numbers()
        try:
            outcome.timing = asyncio.run(self._checks[name](self._bench))
            outcome.status = "passed"
        except WrongResultError as error:
            outcome.status, outcome.message = "wrong", str(error)
        except Exception as error:  # whatever it is, the report is the place for it
            outcome.message = f"{type(error).__name__}: {error}"
        self._pipe.send((True, outcome))

    def _note_kernels(self, kernels: list[str]) -> None:
        self._outcome.kernels = list(dict.fromkeys(self._outcome.kernels + kernels))
        self._pipe.send((False, self._outcome))


def _serve(pipe: Any, device: str | None, backend: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    os.dup2(2, 1)  # what a driver prints must stay out of the report
    for name in _OVERRIDES:
        os.environ.pop(name, None)
    try:
        server = _Server(pipe, device, backend)
    except Error as error:
        pipe.send(error)
        return
    logging.getLogger("graphconv").addHandler(server)
    with suppress(EOFError, ConnectionError):
        pipe.send(server.opened())
        while True:
            server.run(pipe.recv())
