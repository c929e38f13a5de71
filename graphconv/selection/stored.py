"""What tuning records may decide. They are only advice, so each entry is checked like a user's."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from graphconv.errors import Error, SolverError
from graphconv.kernels.common.target import Target
from graphconv.problem.options import shown
from graphconv.problem.problem import Problem
from graphconv.scheduler.plan.device_info import DeviceInfo
from graphconv.selection.candidates import Choice, build_from_text, default_choice
from graphconv.selection.request import Request
from graphconv.selection.solution import Solution
from graphconv.solvers.registry import SOLVERS
from graphconv.solvers.solver import Solver
from graphconv.tuning.record_format import Depth, Key, Measurement, Record, kernels_version
from graphconv.tuning.records import RECORD_STORE, load_records, may_have_records

_CLEAR_LEAD = 0.8
"""Estimates that differ by this factor are seldom in the wrong order."""
_COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|//[^\n]*|("(?:\\.|[^"\\])*")', re.DOTALL)


class Timed(NamedTuple):
    choice: Choice
    time_ms: float

    @property
    def solution(self) -> Solution:
        return replace(self.choice.solution, time_ms=self.time_ms, measured=True)


class Stored:
    """The measurements of a request's problem that still hold, from searches with any options.

    Those with and without a constant filter stand in for each other, unless `strict`.
    """

    def __init__(self, request: Request, named: Solver | None = None, *, strict: bool = False):
        self._request, self._named = request, named
        self._all = load_records(self._key.subject) if may_have_records() else []
        current = [r for r in self._all if _is_current(r, request.problem, request.target)]
        alike = [r for r in current if r.key.constant_filter == request.constant_filter]
        self._records = alike if alike or strict else current
        self._stands_in = not alike and not request.constant_filter
        """Whether the times leave out work on the filter that this request has to do."""
        self._entries = {(m.solver, m.config): m for r in self._records for m in r.measurements}

    @cached_property
    def _key(self) -> Key:
        return _key(self._request, kernels="")

    def timed(self) -> Iterator[Timed]:
        """Each solver's fastest entry that the request permits, fastest first."""
        passed = set(self._request.disabled)
        right = (entry for entry in self._entries.values() if entry.time_ms is not None)
        for entry in sorted(right, key=lambda entry: entry.time_ms or 0.0):
            if entry.solver not in passed and (choice := self._usable(entry)):
                passed.add(entry.solver)
                yield Timed(choice, entry.time_ms or 0.0)

    def winner(self) -> Timed | None:
        """None also if its search could not try what is estimated to be clearly faster."""
        best = next(self.timed(), None)
        if best is None or (not self._stands_in and any(map(self._covers, self._records))):
            return best
        solvers = [self._named] if self._named else self._request.solvers()
        rival = default_choice(
            self._request, [s for s in solvers if s.name not in self.wrong_solvers]
        )
        if rival is None or (not self._stands_in and self.has_tried(rival)):
            return best
        # A tuned configuration can have a poor estimate, so the best of them all speaks for it.
        rest = [best] if self._stands_in else self.timed()
        return None if rival.time_s < _CLEAR_LEAD * min(t.choice.time_s for t in rest) else best

    @cached_property
    def wrong_solvers(self) -> set[str]:
        """Those that gave wrong results only."""
        wrong = {m.solver for m in self._entries.values() if m.time_ms is None and self._usable(m)}
        return wrong - {timed.choice.solver.name for timed in self.timed()} if wrong else wrong

    def has_tried(self, choice: Choice) -> bool:
        entry = self._entries.get((choice.solver.name, spelled(self._request, choice)))
        return entry is not None and self._holds(entry)

    def depth(self, solver: Solver) -> Depth:
        """How far it has been searched with options that offer it the same configurations."""
        key = self._key
        depths = (
            record.searched.get(solver.name, Depth.DEFAULT)
            for record in self._records
            if record.key.workspace_limit == key.workspace_limit
            and {*record.key.allow} ^ {*key.allow} <= {"winograd"}
        )
        return max(depths, default=Depth.DEFAULT)

    @cached_property
    def outdated(self) -> list[Measurement]:
        """What a new search's own record holds of other programs."""
        own = key_of(self._request)
        entries = (m for record in self._all if record.key == own for m in record.measurements)
        return [entry for entry in entries if not self._holds(entry)]

    def _covers(self, record: Record) -> bool:
        """Whether its search could try all that the request permits."""
        limit = record.key.workspace_limit
        is_roomy = limit is None or limit >= self._request.room
        return is_roomy and self._request.allow <= set(record.key.allow)

    def _holds(self, entry: Measurement) -> bool:
        problem, target = self._request.problem, self._request.target
        return entry.programs in (None, _programs(problem, target, entry.solver, entry.config))

    def _usable(self, entry: Measurement) -> Choice | None:
        if (self._named and entry.solver != self._named.name) or not self._holds(entry):
            return None
        try:
            return _permitted(self._request, entry, is_named=self._named is not None)
        except SolverError as error:
            # A search with these very options cannot have stored that.
            own = (r for r in self._records if replace(r.key, kernels="") == self._key)
            if not entry.programs and any(entry in record.measurements for record in own):
                RECORD_STORE.reject(self._key.subject, f"part of it cannot be used: {error}")
            return None


def measured_first(request: Request, estimated: Sequence[Choice]) -> list[Solution]:
    """The stored solutions, and after them the estimates of the solvers that were not measured."""
    stored = Stored(request)
    estimates = [c.solution for c in estimated if c.solver.name not in stored.wrong_solvers]
    ranked = [] if stored.winner() else estimates[:1]
    ranked += [timed.solution for timed in stored.timed()] + estimates
    firsts: dict[str, Solution] = {}
    for solution in ranked:
        firsts.setdefault(solution.solver, solution)
    return list(firsts.values())


def key_of(request: Request) -> Key:
    return _key(request, kernels_version())


def spelled(request: Request, choice: Choice) -> str:
    """A constant filter may be packed, so its GEMM must stay free to choose its own tiles."""
    return choice.config.text if request.constant_filter else choice.exact_config.text


def measurement_of(request: Request, choice: Choice, time_ms: float | None) -> Measurement:
    solver, config = choice.solver.name, spelled(request, choice)
    return Measurement(
        solver, config, time_ms, _programs(request.problem, request.target, solver, config)
    )


def applies_on(record: Record, device: DeviceInfo) -> bool:
    """Whether a record of this device is still in force."""
    target = Target(device, record.key.backend, frozenset(record.key.excluded))
    try:
        (problem,) = Problem.from_command(record.key.problem)
        return _is_current(record, problem, target)
    except (Error, ValueError, KeyError):
        return False


def _key(request: Request, kernels: str) -> Key:
    target, device = request.target, request.target.device
    return Key(
        device=device.name,
        compute_units=device.compute_units,
        driver=device.driver,
        problem=_bare(request.problem).command,
        allow=tuple(sorted(request.allow)),
        workspace_limit=None if request.room == device.max_allocation_bytes else request.room,
        backend=target.backend,
        excluded=tuple(sorted(target.excluded)),
        kernels=kernels,
        constant_filter=request.constant_filter,
    )


def _bare(problem: Problem) -> Problem:
    """A bias or an activation costs every solver about the same."""
    is_bare = not (problem.bias or problem.activation)
    return problem if is_bare else replace(problem, bias=False, activation=None)


def _is_current(record: Record, problem: Problem, target: Target) -> bool:
    """A record lasts while its winner's programs do."""
    winner = record.winner
    if winner is None or winner.programs is None:
        return record.key.kernels == kernels_version()
    return winner.programs == _programs(problem, target, winner.solver, winner.config)


@lru_cache(maxsize=1024)
def _programs(problem: Problem, target: Target, solver: str, config: str) -> str | None:
    """A digest of the programs that a configuration runs, or None if it is not valid."""
    alone = replace(target, waits_for_host=False)  # as it was measured
    request = Request(_bare(problem), alone, frozenset(), None, frozenset())
    try:
        choice = _built(request, solver, config, is_named=True)
    except SolverError:
        return None
    digest = hashlib.sha256()
    for program, kernel in dict.fromkeys(
        (n.program, n.kernel) for n in choice.tasks.nodes.values()
    ):
        digest.update(_code_digest(program.body))
        digest.update(repr((kernel, program.defines, program.options, program.ptx_target)).encode())
    return digest.hexdigest()[:16]


@lru_cache(maxsize=64)
def _code_digest(source: str) -> bytes:
    """Comments and spacing do not count."""
    code = _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", source)
    return hashlib.sha256(" ".join(code.split()).encode()).digest()


def _built(request: Request, name: str, config: str, *, is_named: bool) -> Choice:
    solver = next((solver for solver in SOLVERS if solver.name == name), None)
    if solver is None:
        raise SolverError(f"{shown(name)} is no solver")
    if refusal := request.refusal(solver, named=is_named):
        raise SolverError(f"{name} is not permitted: {refusal}")
    return build_from_text(request, solver, config)


def _permitted(request: Request, entry: Measurement, *, is_named: bool) -> Choice:
    choice = _built(request, entry.solver, entry.config, is_named=is_named)
    if missing := choice.config.needs - request.allow:
        raise SolverError(f"the configuration of {entry.solver} needs allow={min(missing)!r}")
    if not choice.fits(request.room):
        raise SolverError(f"{entry.solver} needs {choice.workspace_bytes} bytes of workspace")
    return choice
