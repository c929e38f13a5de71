"""The graphs that a device gets by default for the benchmark's layers and for a whole network."""

from pathlib import Path

import numpy as np

import graphconv
from graphconv.graph.lowering.lower import lower
from graphconv.selection.choose import choose
from tests.graph.blocks import LAST, convnext, inverted_residual

LAYERS = Path(__file__).parents[2] / "benchmarks/layers"
STRIDE_3 = "graphconv conv -n 2 -c 32 -k 32 -H 33 -W 33 -y 5 -x 5 -u 3 -v 3"


def layer_lines(*files):
    lines = (line for name in files for line in (LAYERS / f"{name}.txt").read_text().splitlines())
    commands = (line.partition(" #")[0] for line in lines if line and not line.startswith("#"))
    return [command.lstrip("0123456789 ") for command in commands]


def layer_nodes(target, lines, dtype, layout):
    for line in lines:
        overrides = f"--dtype {dtype} -I {layout} -f {layout} -O {layout}"
        for problem in graphconv.Problem.from_command(f"{line} {overrides}"):
            yield from choose(problem, target).tasks.nodes.values()


def network_nodes(target, dtype):
    """A stem, blocks of EfficientNet and ConvNeXt, a decoder's step and a classifier."""
    graph = graphconv.Graph()

    def weights(*shape):
        return graph.constant(np.full(shape, 0.5, dtype))

    h = graph.transpose(graph.input("x", (4, 3, 112, 112), dtype), (0, 2, 3, 1))
    h = graph.forward(h, weights(32, 7, 7, 3), weights(32), stride=2, padding=3, **LAST)
    h = graph.max_pool(graph.relu(h), 3, stride=2, padding=1, **LAST)
    h = convnext(graph, inverted_residual(graph, h, weights), weights)
    up = graph.forward(h, weights(32, 3, 3, 16), stride=3, transposed=True, **LAST)
    up = graph.silu(up) * weights(84, 1, 16) + weights(4, 1, 84, 1)
    graph.output("mask", graph.resize(up, (112, 112), mode="linear", **LAST))
    graph.output("y", graph.softmax(graph.mean(h, (1, 2)) @ weights(32, 100)))
    return lower(graph._flow(), target).tasks.nodes.values()


def argument_bytes(node):
    """Each is aligned as its type is, and a pointer takes eight."""
    end = 0
    for argument in node.arguments:
        dtype = argument.dtype if isinstance(argument, np.generic) else np.dtype("u8")
        end += -end % dtype.alignment + dtype.itemsize
    return end
