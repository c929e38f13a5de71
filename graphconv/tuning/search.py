"""Decides what to measure and in which order, and records each time as soon as it is known."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Protocol

from graphconv.errors import DeviceError
from graphconv.selection.candidates import Choice, tuning_choices
from graphconv.selection.choose import choose, forced_choice, ranked_choices
from graphconv.selection.request import Request
from graphconv.selection.solution import Solution
from graphconv.selection.stored import Stored, Timed, key_of, measurement_of, spelled
from graphconv.tuning.record_format import Depth, Record
from graphconv.tuning.records import announce, save_record

HOPELESS = 3.0
"""A candidate this many times slower than the best is timed no further, and is not tuned."""
BUDGET_S = {Depth.QUICK: 10.0, Depth.FULL: 120.0}
QUICK_CONFIGS = 12
"""Of each solver, by their estimates."""
_COMPILED_TOGETHER = 8


class Bench(Protocol):
    """The device's side of a search."""

    def compile(self, choices: Sequence[Choice]) -> None:
        """Build them all at once, so that no compiler runs beside a timing."""

    def measure(self, choice: Choice, hopeless_ms: float, passes: int = 1) -> float | None:
        """Its best milliseconds, or None if its result is wrong. Raises CannotRunError.

        One that was measured before is timed again if it has had fewer than `passes`.
        """


class CannotRunError(DeviceError):
    """One candidate failed to build or found no memory. The others may still run."""


class Search:
    """`report` is told the fraction that is done, and may raise to end the search."""

    def __init__(self, request: Request, depth: Depth) -> None:
        self._request = request
        self._depth = depth
        self._forced = forced_choice(request, request.solvers())
        self._defaults = [self._forced] if self._forced else ranked_choices(request)
        if not self._defaults:  # this raises, with the reason
            limit = request.workspace_limit
            choose(request.problem, request.target, allow=request.allow, workspace_limit=limit)
        self._stored = Stored(request, strict=True)
        self._record = Record(key_of(request))
        """What this search has added."""
        self._times: dict[str, float] = {}
        """Each solver's best."""
        self._failure: CannotRunError | None = None

    def known_answer(self) -> list[Solution] | None:
        """What `run` would return, if that takes no measuring."""
        if not self._request.conv.batch:
            return [choice.solution for choice in self._defaults]
        if self._forced:
            return None
        self._reload()
        if not self._times or self._unmeasured() or self._untuned():
            return None
        return self._answer()

    def run(self, bench: Bench, report: Callable[[float], None]) -> list[Solution]:
        if (answer := self.known_answer()) is not None:
            return answer
        if self._forced:
            time_ms = bench.measure(self._forced, math.inf)
            if time_ms is None:
                raise self._nothing_right()
            return [Timed(self._forced, time_ms).solution]
        defaults = self._unmeasured()
        bench.compile(defaults)
        for done, choice in enumerate(defaults):
            report(0 if self._depth else done / len(defaults))
            self._measure(bench, choice)
        if not self._times:
            raise self._failure or self._nothing_right()
        # The first may have met a cold device, and any of them a busy moment.
        for choice in defaults:
            if self._is_hopeful(choice):
                report(0 if self._depth else 1)
                self._measure(bench, choice, passes=2)
        if untuned := self._untuned():
            self._tune(bench, untuned, report)
            # The hopeless ones too: against the leader's newest time they may look hopeful.
            self._save(Record(self._record.key, (), dict.fromkeys(self._times, self._depth)))
        return self._answer()

    def _reload(self) -> None:
        self._stored = Stored(self._request, strict=True)
        self._times = {choice.solver.name: time_ms for choice, time_ms in self._stored.timed()}

    def _answer(self) -> list[Solution]:
        announce(self._record.key)
        return [timed.solution for timed in Stored(self._request, strict=True).timed()]

    def _unmeasured(self) -> list[Choice]:
        return [c for c in self._defaults if not (self._times and self._stored.has_tried(c))]

    def _untuned(self) -> list[Choice]:
        """The defaults of the solvers that are worth a deeper search, fastest first."""
        worthy = [
            choice
            for choice in self._defaults
            if self._is_hopeful(choice) and self._stored.depth(choice.solver) < self._depth
        ]
        return sorted(worthy, key=lambda choice: self._times[choice.solver.name])

    def _is_hopeful(self, choice: Choice) -> bool:
        return self._times.get(choice.solver.name, math.inf) <= self._hopeless_ms()

    def _hopeless_ms(self) -> float:
        return HOPELESS * min(self._times.values(), default=math.inf)

    def _tune(self, bench: Bench, defaults: list[Choice], report: Callable[[float], None]) -> None:
        start, budget_s = time.monotonic(), BUDGET_S[self._depth]
        names = {choice.solver.name for choice in defaults}
        stored = [choice for choice, _ in Stored(self._request, strict=True).timed()]
        # Stored times may be from a busier hour, so the holders are timed again.
        holders = [choice for choice in stored if choice.solver.name in names]
        candidates = chain(holders, self._candidates(defaults))

        def in_time() -> bool:
            spent_s = time.monotonic() - start
            report(min(spent_s / budget_s, 1.0))
            return spent_s < budget_s

        while in_time() and (batch := list(islice(candidates, _COMPILED_TOGETHER))):
            bench.compile(batch)
            for choice in batch:
                if in_time():
                    self._measure(bench, choice)

    def _candidates(self, defaults: list[Choice]) -> Iterator[Choice]:
        """The solvers take turns, so that each has had its likeliest when the time is up."""
        most = QUICK_CONFIGS if self._depth is Depth.QUICK else None
        queues = [islice(tuning_choices(self._request, c.solver), most) for c in defaults]
        tried = {(entry.solver, entry.config) for entry in self._record.measurements}
        for turn in zip_longest(*queues):
            for choice in filter(None, turn):
                identity = (choice.solver.name, spelled(self._request, choice))
                is_new = identity not in tried and not self._stored.has_tried(choice)
                if is_new and choice.config.needs <= self._request.allow:
                    tried.add(identity)
                    yield choice

    def _measure(self, bench: Bench, choice: Choice, passes: int = 1) -> None:
        name = choice.solver.name
        try:
            time_ms = bench.measure(choice, self._hopeless_ms(), passes)
        except CannotRunError as error:  # it may run another time, so nothing is recorded
            self._failure = self._failure or error
            return
        if time_ms is not None:
            self._times[name] = min(time_ms, self._times.get(name, math.inf))
        self._save(Record(self._record.key, (measurement_of(self._request, choice, time_ms),)))

    def _save(self, news: Record) -> None:
        self._record = self._record.merged(news)
        if self._times:  # a record always offers something in place of what was wrong
            save_record(self._record, self._stored.outdated)

    def _nothing_right(self) -> DeviceError:
        names = ", ".join(choice.solver.name for choice in self._defaults)
        return DeviceError(
            f"every solver tried ({names}) gave a wrong result on "
            f"{self._request.target.device.name}; update its driver, or use another device or "
            f"back end. The problem: {self._request.problem.command}"
        )
