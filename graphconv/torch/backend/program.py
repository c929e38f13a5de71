"""A traced graph at one set of sizes, on one runtime: its plans, and how a call runs them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from graphconv.api.planning import graph_plan
from graphconv.api.plans import Plan
from graphconv.api.state import RuntimeState
from graphconv.graph.lowering.lower import Passes
from graphconv.scheduler.run.memory.host_copy import HostArray
from graphconv.scheduler.run.transfers import LateArray
from graphconv.scheduler.threads.shared_cache import SharedCache
from graphconv.scheduler.threads.waiting import run_blocking, wait
from graphconv.torch.backend.cutting import Handover, Piece, cut
from graphconv.torch.backend.lowering import Lowered
from graphconv.torch.backend.packing import SMALL_BYTES, Bundle
from graphconv.torch.backend.stages import Slot
from graphconv.torch.backend.staging import Staging
from graphconv.torch.tensors import as_array

Saved: TypeAlias = dict[Handover, Any]
"""Arrays in the device's memory."""


class Program:
    def __init__(
        self, lowered: Lowered, state: RuntimeState, staging: Staging, allow: tuple[str, ...]
    ) -> None:
        self._passes, self._whole = lowered.passes, lowered.graph._flow()
        self._state, self._staging, self._allow = state, staging, allow
        self._is_shared = state.engine.driver.shares_host_memory
        stages = [stage for each in self._passes for stage in each.stages]
        self._pieces = dict(zip(stages, cut(self._whole, stages, self._is_shared), strict=True))
        self._plans: SharedCache[Plan] = SharedCache(state.planner, len(stages))
        later = (self._pieces[stage] for each in self._passes[1:] for stage in each.stages)
        self._for_later = {handover for piece in later for handover in piece.received}

    def run(
        self, index: int, arguments: Sequence[Any], saved: Mapping[Handover, Any]
    ) -> tuple[list[Any], Saved]:
        """Pass `index`. Returns its outputs, and what the next pass needs. Plans when it must."""
        chosen, arrays = self._passes[index], dict(saved)
        slots = [*arguments, *[None] * (chosen.slots - len(arguments))]
        with torch.no_grad():
            for stage in chosen.stages:
                for step in stage.steps:
                    step.run(slots)
                piece = self._pieces[stage]
                if piece.downloads or piece.handed:
                    run_blocking(self._run_plan(piece, chosen.title, slots, arrays))
        outputs = [slots[v.index] if isinstance(v, Slot) else v for v in chosen.outputs]
        return outputs, {key: array for key, array in arrays.items() if key in self._for_later}

    async def _run_plan(self, piece: Piece, title: str, slots: list[Any], arrays: Saved) -> None:
        def make() -> Plan:
            # In the traced order, transfers are spread over the pass.
            selection = {"allow": self._allow, "passes": Passes(reorder=self._is_shared)}
            return graph_plan(self._state, piece.flow(self._whole, title), selection)

        self._state.check_usable()
        plan: Plan = await wait(self._plans.get(piece, make))
        loans: list[HostArray] = []
        inputs = [self._packed(bundle, slots, loans) for bundle in piece.uploads]
        received = [arrays[handover] for handover in piece.received]
        if self._is_shared:
            results = await plan._dispatch(inputs + received, None, on_device=False)
            _unpack({bundle: results[bundle.flat.name] for bundle in piece.downloads}, slots)
        else:
            places = {bundle: self._destination(bundle) for bundle in piece.downloads}
            outs = {bundle.flat.name: out for bundle, (out, _) in places.items()}
            cells = {bundle: cells for bundle, (_, cells) in places.items()}
            operands = [*inputs, *received, *map(outs.get, plan._results)]
            results = await plan._dispatch(operands, None, True, partial(_unpack, cells, slots))
        arrays.update((handover, results[handover.name]) for handover in piece.handed)

    def _packed(self, bundle: Bundle, slots: list[Any], loans: list[HostArray]) -> Any:
        """An array for a device that shares the host's memory, and else a `LateArray`."""
        tensors = [slots[each.slot.index] for each in bundle.members]
        if self._is_shared and len(tensors) == 1:
            return as_array(tensors[0].permute(bundle.members[0].kind.order).contiguous().view(-1))
        block, loan = self._staging.lend(bundle.flat.nbytes)
        loans.append(loan)
        portions = block.portions(bundle, tensors)
        if not self._is_shared:
            return LateArray(block.memory, portions)
        for portion in portions:
            portion.write()
        return loan.view(bundle.flat.dtype)

    def _destination(self, bundle: Bundle) -> tuple[HostArray, HostArray]:
        """An array for the plan to fill, and the same cells for tensors to view."""
        flat = bundle.flat
        if not bundle.members[0].is_shared or flat.nbytes <= SMALL_BYTES:
            array = np.empty(flat.shape, flat.dtype)  # which the caller may keep for long
            return array, array
        block, loan = self._staging.lend(flat.nbytes)
        return block.memory.view(flat.dtype), loan


def _unpack(arrays: Mapping[Bundle, HostArray], slots: list[Any]) -> None:
    for bundle, array in arrays.items():
        for each, tensor in zip(bundle.members, bundle.tensors(array), strict=True):
            slots[each.slot.index] = tensor
