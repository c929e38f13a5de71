"""The functions that PyTorch calls for a graph's two passes."""

import itertools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from graphconv.api.current import current_runtime
from graphconv.api.planning import selection_key
from graphconv.api.state import RuntimeState
from graphconv.errors import ProblemError
from graphconv.scheduler.threads.shared_cache import SharedCache
from graphconv.torch.backend.lowering import BACKWARD, Traced, inputs_of, lower
from graphconv.torch.backend.program import Program, Saved
from graphconv.torch.backend.sizes import DataDependent, Sizes, is_symbolic, symbolic_part
from graphconv.torch.backend.stages import Pass
from graphconv.torch.backend.staging import Staging
from graphconv.torch.backend.versions import version_of

_Made: TypeAlias = tuple[Program | None, Sequence[str]]
"""With the operators that it leaves to PyTorch."""

_MOST_PROGRAMS = 32
_MARK = int.from_bytes(b"graphcnv")

_staging: "weakref.WeakKeyDictionary[RuntimeState, Staging]" = weakref.WeakKeyDictionary()


class _Ticket(np.ndarray[Any, Any]):
    """The memory of the one tensor that autograd saves in place of all that is on the device.

    So those arrays live exactly as long as PyTorch would keep the tensors, whatever retains,
    recomputes or drops a graph. Its cells are a mark and its number, since autograd may detach
    the tensor.
    """

    program: Program
    saved: Saved


_tickets: "weakref.WeakValueDictionary[int, _Ticket]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class CompiledGraph:
    """It makes a program for each set of sizes, and keeps those that were used last."""

    def __init__(
        self, traced: Traced, allow: tuple[str, ...], named: set[str] | None = None
    ) -> None:
        self._traced, self._allow = traced, allow
        self._named = set() if named is None else named
        """The operators that a warning has named."""
        self._inputs = inputs_of(traced.forward)
        metas = enumerate(node.meta.get("val") for node in self._inputs)
        self._symbolic = [(index, meta) for index, meta in metas if is_symbolic(meta)]
        self._programs: dict[RuntimeState, SharedCache[tuple[_Made, object]]] = {}
        self._ticket_places: list[int] = []
        """Where a ticket may be among the backward pass's arguments."""
        self._lone_backward: CompiledGraph | None = None

    def forward(self, arguments: list[Any]) -> list[Any]:
        program, missing = self._program(arguments)
        if new := [name for name in missing if name not in self._named]:
            self._named.update(new)
            warnings.warn(
                f"graphconv leaves to PyTorch, on the CPU: {', '.join(new)}",
                RuntimeWarning,
                stacklevel=1,
            )
        if program is None:
            return list(self._traced.forward(*arguments))
        outputs, saved = program.run(0, arguments, {})
        if not any(output is Pass.TICKET for output in outputs):
            return outputs
        ticket = np.array([_MARK, number := next(_numbers)]).view(_Ticket)
        ticket.program, ticket.saved, _tickets[number] = program, saved, ticket
        tensor = torch.from_numpy(ticket)
        return [tensor if output is Pass.TICKET else output for output in outputs]

    def backward(self, arguments: list[Any]) -> list[Any]:
        for tensor in filter(_is_ticket, (arguments[place] for place in self._ticket_places)):
            if (ticket := _tickets.get(int(tensor[1]))) is not None:
                return ticket.program.run(1, arguments, ticket.saved)[0]
            raise ProblemError(
                "a hook for saved tensors has copied them and dropped the originals, which freed "
                "what graphconv kept on the device; call the compiled model outside that hook"
            )
        if self._lone_backward is None:  # all that it reads is on the host
            module: Any = self._traced.backward
            alone = Traced(module, title=BACKWARD)
            self._lone_backward = CompiledGraph(alone, self._allow, self._named)
        return self._lone_backward.forward(arguments)

    def _program(self, arguments: Sequence[Any]) -> _Made:
        state = current_runtime()._opened()
        if (programs := self._programs.get(state)) is None:
            self._programs = {s: kept for s, kept in self._programs.items() if not s.closed}
            programs = self._programs.setdefault(state, SharedCache(state.planner, _MOST_PROGRAMS))
        sizes = tuple(symbolic_part(meta, arguments[index]) for index, meta in self._symbolic)
        # One graph serves all models of a class. The entry holds the tensors, so no id is reused.
        frozen = [arguments[index] for index in self._traced.frozen]
        owner, versions = tuple(map(id, frozen)), tuple(map(version_of, frozen))

        def make() -> tuple[_Made, object]:
            programs.forget(lambda key: key[0] == owner and key[1] != versions)  # old weights
            return self._lowered(arguments, state), frozen

        state.check_usable()
        return programs.get((owner, versions, sizes, selection_key({})), make).result()[0]

    def _lowered(self, arguments: Sequence[Any], state: RuntimeState) -> _Made:
        sizes = Sizes(self._inputs, arguments, state.target)
        try:
            lowered = lower(self._traced, arguments, sizes, state.engine.driver.shares_host_memory)
        except DataDependent:
            return None, ["a whole graph, in which a size or a number depends on a tensor's cells"]
        self._ticket_places = sorted({*self._ticket_places, *lowered.tickets[:1]})
        staging = _staging.setdefault(state, Staging(state))
        return Program(lowered, state, staging, self._allow), list(lowered.missing)


def _is_ticket(argument: torch.Tensor) -> bool:
    return argument.shape == (2,) and argument.dtype == torch.int64 and int(argument[0]) == _MARK
