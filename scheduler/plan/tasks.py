"""The task graph as plain data: tensors, and kernel launches in program order.

Nothing here touches a device, and edges are not stored: they follow from what each node reads
and writes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from graphconv.scheduler.plan.layers import Layer

DType: TypeAlias = np.dtype[Any]

Part: TypeAlias = tuple[tuple[str, int], ...]
"""Some cells of a tensor, as (partition, index) pairs such as `(("tile", 2),)`.

Two parts are disjoint when they give different indices for one partition. `()` is every cell.
"""


class Role(StrEnum):
    """Where a tensor's memory comes from."""

    INPUT = "input"
    OUTPUT = "output"
    TEMPORARY = "temporary"
    CONSTANT = "constant"


class DeviceData:
    """A constant's content that a runtime holds on its device."""


@dataclass(frozen=True)
class Tensor:
    """A C-contiguous array on the device. Only a constant has `data`."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    role: Role
    data: bytes | DeviceData | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Access:
    """A buffer argument, and what the kernel does with it."""

    tensor: Tensor
    reads: bool
    writes: bool
    part: Part = ()


def read(tensor: Tensor, part: Part = ()) -> Access:
    return Access(tensor, reads=True, writes=False, part=part)


def write(tensor: Tensor, part: Part = ()) -> Access:
    return Access(tensor, reads=False, writes=True, part=part)


def update(tensor: Tensor, part: Part = ()) -> Access:
    return Access(tensor, reads=True, writes=True, part=part)


Argument: TypeAlias = Access | np.generic | None
"""A buffer, a value (a `numpy.void` is a struct passed by value), or a null pointer."""


@dataclass(frozen=True)
class Program:
    """What to compile. Equal programs are compiled once."""

    body: str = field(repr=False)
    defines: tuple[tuple[str, str], ...] = ()
    options: tuple[str, ...] = ()
    ptx_target: str | None = None
    """An NVIDIA target that no build option selects, such as "sm_90a": see `retarget_ptx`."""

    @property
    def source(self) -> str:
        return "".join(f"#define {name} {value}\n" for name, value in self.defines) + self.body


@dataclass(frozen=True)
class Node:
    """One kernel launch."""

    name: str
    kind: str
    program: Program
    kernel: str
    arguments: tuple[Argument, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    estimate_s: float = 0.0
    """The cost model's time for the kernel alone, without the launch."""
    layer: Callable[[], Layer] | None = field(default=None, compare=False, repr=False)
    """Shared by the nodes of one layer. Most plans are never asked, so it is worked out late."""
    effect: str | None = None
    """All that its result depends on beside its tensors, if its program and values say more.

    Plans share what they make from constants where this is equal.
    """

    @cached_property
    def accesses(self) -> tuple[Access, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Access))


class TaskGraph:
    """Tensors and nodes. Running the nodes one by one, in order, defines the result."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.nodes: dict[str, Node] = {}

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DType,
        role: Role,
        data: bytes | DeviceData | None = None,
    ) -> Tensor:
        if name in self.tensors:
            raise ValueError(f"the graph already has a tensor named {name!r}")
        self.tensors[name] = Tensor(name, shape, dtype, role, data)
        return self.tensors[name]

    def temporary(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.tensor(name, shape, dtype, Role.TEMPORARY)

    def add(self, node: Node) -> None:
        if node.name in self.nodes:
            raise ValueError(f"the graph already has a node named {node.name!r}")
        self.nodes[node.name] = node
