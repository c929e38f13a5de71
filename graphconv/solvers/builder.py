"""What a solver adds its nodes and temporaries through."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeAlias

from graphconv.kernels.common.dtypes import FLOAT32
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.kernels.epilogue import Epilogue
from graphconv.kernels.gemm import lowering
from graphconv.kernels.gemm.backend import GemmConfig
from graphconv.kernels.gemm.lowering import GemmPolicy
from graphconv.kernels.gemm.simplify import simplified
from graphconv.kernels.gemm.spec import Gemm
from graphconv.kernels.move.copy import emit_copy
from graphconv.kernels.move.strided_sum import emit_fill
from graphconv.scheduler.plan.tasks import DType, Node, TaskGraph, Tensor
from graphconv.solvers.config import SolverConfig
from graphconv.solvers.convolution import Convolution

Copies: TypeAlias = dict[Hashable, Strided]
"""The rearranged copies that slices share, by what they were made from and how."""


class TooSlowError(Exception):
    """The graph's estimate has passed the builder's budget."""


@dataclass
class Tally:
    """What has been added so far."""

    budget_s: float = math.inf
    time_s: float = 0.0
    counted_nodes: int = 0
    gemms: list[tuple[Gemm, GemmConfig]] = field(default_factory=list)
    repeats: dict[Hashable, tuple[Node, Gemm, GemmConfig]] = field(default_factory=dict)
    """GEMMs that became a single node. Slices that share temporaries ask for the same again."""
    models: dict[Hashable, Any] = field(default_factory=dict)
    """What a solver keeps from one slice, to emit the next more quickly."""


@dataclass(frozen=True)
class Builder:
    """Names that are passed to its methods get the prefix."""

    tasks: TaskGraph
    target: Target
    config: SolverConfig
    prefix: str = ""
    copies: Copies = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    weights: Tensor | None = None
    """The filter, if it is the same on every run."""

    def within(self, scope: str) -> "Builder":
        return replace(self, prefix=f"{self.prefix}{scope}.")

    def without_workspace(self) -> "Builder":
        """A builder whose GEMMs take no temporaries by default."""
        return replace(self, config=replace(self.config, lean=1))

    def like_last_gemm(self) -> "Builder":
        """A builder whose GEMMs skip the search, and take the last one's configuration if valid."""
        _, config = self.tally.gemms[-1]
        return replace(self, config=replace(self.config, gemm=self.config.gemm or config))

    def option(self, name: str) -> int:
        """One of the solver's own parameters."""
        return dict(self.config.variant).get(name, 0)

    def temporary(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.tasks.temporary(self.prefix + name, shape, dtype)

    def temporary_view(
        self, name: str, shape: Sequence[int], order: Sequence[int], dtype: DType
    ) -> Strided:
        """A dense view of `shape`, whose indices lie in memory in `order`, outermost first."""
        strides, size = [0] * len(shape), 1
        for index in reversed(order):
            strides[index], size = size, size * shape[index]
        stored = tuple(shape[index] for index in order if index != 1 or shape[1] > 1)
        outer, group, channel, *axes = strides
        tensor = self.temporary(name, stored, dtype)
        return Strided(tensor, (outer, group if shape[1] > 1 else 0, channel, *axes))

    def gemm(self, name: str, gemm: Gemm) -> None:
        """Add a `gemm` node, and whatever its configuration needs around it."""
        name, tasks, tally = self.prefix + name, self.tasks, self.tally
        key = (gemm, self.config)
        if key in tally.repeats:
            node, gemm, config = tally.repeats[key]
            tasks.add(replace(node, name=name))
        else:
            gemm = simplified(gemm)
            if self.config.tf32 and gemm.dtype == FLOAT32:
                gemm = replace(gemm, tf32=True)
            if gemm.filter.tensor is self.weights:
                gemm = replace(gemm, constant_filter=True)
            self.expect(lowering.least_time_s(gemm, self.target))
            config, size = self._gemm_config(gemm), len(tasks.nodes) + len(tasks.tensors)
            lowering.emit_gemm(tasks, name, gemm, self.target, config)
            if len(tasks.nodes) + len(tasks.tensors) == size + 1:
                tally.repeats[key] = tasks.nodes[name], gemm, config
        tally.gemms.append((gemm, config))
        self.estimate_s()

    def _gemm_config(self, gemm: Gemm) -> GemmConfig:
        wish = self.config
        if wish.gemm and lowering.accepts(gemm, self.target, wish.gemm):
            return wish.gemm
        policy = GemmPolicy(not wish.lean, wish.max_splits, bool(wish.atomics))
        config, time_s = lowering.default_config(gemm, self.target, policy)
        if config.splits == 1:  # the time for adding parts is only a guess here
            self.expect(time_s + self.target.launch_s)
        return config

    def copy(
        self,
        name: str,
        kind: str,
        shape: Sequence[int],
        source: Strided,
        destination: Strided,
        padding: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        """Add a node that copies and casts `shape` cells, with `padding` zeros around them."""
        emit_copy(
            self.tasks,
            self.prefix + name,
            shape,
            source=source,
            destination=destination,
            target=self.target,
            padding=padding,
            kind=kind,
        )
        self.estimate_s()

    def fill_result(self, conv: Convolution) -> None:
        """Add a `set_zero` node that gives the whole result the value of an empty sum."""
        name, shape = self.prefix + "set_zero", conv.shape(conv.result_role)
        emit_fill(self.tasks, name, shape, conv.result, self.target, conv.epilogue)

    def map_result(self, conv: Convolution, epilogue: Epilogue) -> None:
        """Add a node that applies `epilogue`, which has no addend, to the result in place."""
        name, shape = self.prefix + "epilogue", conv.shape(conv.result_role)
        in_place = replace(epilogue, addend=conv.result.tensor)
        emit_fill(self.tasks, name, shape, conv.result, self.target, in_place, kind="map")

    def expect(self, time_s: float) -> None:
        """Raise TooSlowError now, if nodes that take at least `time_s` would pass the budget."""
        if self.estimate_s() + time_s > self.tally.budget_s:
            raise TooSlowError

    def estimate_s(self) -> float:
        """The time of the graph so far, with launches. Raises TooSlowError past the budget."""
        tally, nodes = self.tally, self.tasks.nodes
        for node in islice(reversed(nodes.values()), len(nodes) - tally.counted_nodes):
            tally.time_s += node.estimate_s + self.target.launch_s
        tally.counted_nodes = len(nodes)
        if tally.time_s > tally.budget_s:
            raise TooSlowError
        return tally.time_s
