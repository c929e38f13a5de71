"""The graphs that operations.py times. Run as a script, it compiles a share of them."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import graphconv

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    name: str
    shapes: Sequence[Shape]
    """Of the inputs. The first axis of the first one, and of any like it, is the batch."""
    ours: Callable[..., Any]
    """Takes a graph and its inputs."""
    theirs: Callable[..., Any]
    """Takes the module `torch` and the inputs."""

    def sized(self, cells: int) -> list[Shape]:
        """The shapes, with the batch that gives the first about this many cells."""
        first = self.shapes[0]
        batch = max(cells // math.prod(first[1:]), first[0])
        return [(batch, *shape[1:]) if shape == first else shape for shape in self.shapes]

    def graph(self, cells: int, dtype: str) -> graphconv.Graph:
        graph = graphconv.Graph(self.name)
        inputs = [graph.input(f"x{i}", shape, dtype) for i, shape in enumerate(self.sized(cells))]
        graph.output("y", self.ours(graph, *inputs))
        return graph


def _rows() -> Iterator[Case]:
    rows = [(197, 768)]
    yield Case("add", rows * 2, lambda g, a, b: a + b, lambda t, a, b: a + b)
    yield Case("silu", rows, lambda g, x: g.silu(x), lambda t, x: t.nn.functional.silu(x))
    yield Case("gelu", rows, lambda g, x: g.gelu(x), lambda t, x: t.nn.functional.gelu(x))
    yield Case("mean of all", rows, lambda g, x: g.mean(x), lambda t, x: x.mean())
    yield Case("sum of rows", rows, lambda g, x: g.sum(x, 1), lambda t, x: x.sum(1))
    yield Case("max of columns", rows, lambda g, x: g.max(x, 0), lambda t, x: x.amax(0))
    yield Case("argmax of rows", rows, lambda g, x: g.argmax(x, 1), lambda t, x: x.argmax(1))
    for rows_at_once, length in ((2364, 197), (512, 1024), (1, 32000), (1, 50257)):
        yield Case(
            f"softmax of {length}",
            [(rows_at_once, length)],
            lambda g, x: g.softmax(x, 1),
            lambda t, x: x.softmax(1),
        )
    for rows_at_once, length in ((3136, 96), (197, 768)):
        yield Case(
            f"layer norm of {length}",
            [(rows_at_once, length), (length,), (length,)],
            lambda g, *inputs: g.layer_norm(*inputs),
            lambda t, x, *rest: t.nn.functional.layer_norm(x, x.shape[1:], *rest),
        )


def _images(layout: str) -> Iterator[Case]:
    last = layout == "NHWC"

    def case(
        name: str, channels: int, size: int, ours: Any, theirs: Any, parameters: int = 0
    ) -> Case:
        def peer(torch: Any, x: Any, *rest: Any) -> Any:
            y = theirs(torch.nn.functional, x.movedim(-1, 1) if last else x, *rest)
            return y.movedim(1, -1) if last else y

        shape = (1, size, size, channels) if last else (1, channels, size, size)
        return Case(f"{name}, {layout}", [shape, *[(channels,)] * parameters], ours, peer)

    yield case(
        "batch norm",
        *(64, 56),
        lambda g, x, mean, scale: g.batch_norm(x, mean, g.abs(scale) + 1, layout=layout),
        lambda f, x, mean, scale: f.batch_norm(x, mean, scale.abs() + 1),
        parameters=2,
    )
    yield case(
        "group norm",
        *(320, 64),
        lambda g, x, *rest: g.group_norm(x, 32, *rest, layout=layout),
        lambda f, x, *rest: f.group_norm(x, 32, *rest),
        parameters=2,
    )
    yield case(
        "global average",
        *(2048, 7),
        lambda g, x: g.average_pool(x, 7, layout=layout),
        lambda f, x: f.adaptive_avg_pool2d(x, 1),
    )
    yield case(
        "max pool 3/2",
        *(64, 112),
        lambda g, x: g.max_pool(x, 3, stride=2, padding=1, layout=layout),
        lambda f, x: f.max_pool2d(x, 3, 2, 1),
    )
    yield case(
        "average pool 3/1",
        *(64, 56),
        lambda g, x: g.average_pool(x, 3, stride=1, padding=1, layout=layout),
        lambda f, x: f.avg_pool2d(x, 3, 1, 1),
    )
    for ours, theirs in (("nearest", "nearest"), ("linear", "bilinear")):
        yield case(
            f"{ours} x2",
            *(64, 40),
            lambda g, x, mode=ours: g.resize(x, (80, 80), mode=mode, layout=layout),
            lambda f, x, mode=theirs: f.interpolate(x, (80, 80), mode=mode),
        )


CASES = [*_rows(), *_images("NCHW"), *_images("NHWC")]


def _compile(dtype: str, cells: str, *names: str) -> None:
    for case in CASES:
        if case.name in names:
            for size in (0, int(cells)):
                graphconv.sync.plan(case.graph(size, dtype))


if __name__ == "__main__":
    _compile(*sys.argv[1:])
