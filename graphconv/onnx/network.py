"""An ONNX model as graphconv keeps it: plain nodes over values whose names are all different."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from graphconv.errors import ProblemError
from graphconv.problem.options import Shape
from graphconv.scheduler.plan.tasks import DType

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    operator: str
    opset: int
    inputs: tuple[str, ...]
    """An empty name stands for one that is left out, here and in `outputs`."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def branches(self) -> list[Block]:
        return [value for value in self.attributes.values() if isinstance(value, Block)]

    def reads(self) -> Iterator[str]:
        """Its inputs, and all that its branches read."""
        yield from filter(None, self.inputs)
        for branch in self.branches:
            yield from branch.outputs
            for node in branch.nodes:
                yield from node.reads()


@dataclass(frozen=True)
class Block:
    """A graph or a branch. Its nodes are in an order in which they can run."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def walk(self) -> Iterator[Node]:
        """Every node, each after those in its branches."""
        for node in self.nodes:
            for branch in node.branches:
                yield from branch.walk()
            yield node


@dataclass(frozen=True)
class Declared:
    """What the file says of an input."""

    dtype: DType
    shape: tuple[int | str, ...] | None
    """A string is a free size. None leaves the rank free too."""

    def check(self, name: str, shape: Shape, dtype: DType) -> None:
        if dtype != self.dtype:
            raise ProblemError(
                f"input {name!r} is {dtype}, but the model declares {self.dtype}; "
                f"cast it with .astype({self.dtype.name!r})"
            )
        if self.shape is None:
            return
        wanted = f"the model declares ({', '.join(map(str, self.shape))})"
        if len(shape) != len(self.shape):
            raise ProblemError(
                f"input {name!r} has shape {shape}, of rank {len(shape)}, but {wanted}, "
                f"of rank {len(self.shape)}"
            )
        for axis, (size, declared) in enumerate(zip(shape, self.shape, strict=True)):
            if isinstance(declared, int) and size != declared:
                raise ProblemError(
                    f"input {name!r} has shape {shape}, but {wanted}, which fixes axis {axis}"
                )


@dataclass(frozen=True)
class Network:
    inputs: Mapping[str, Declared]
    constants: Mapping[str, Array]
    body: Block
    outputs: Mapping[str, DType | None]
    """The declared types, by the file's names, in the order of the body's outputs."""
