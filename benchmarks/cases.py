"""What to time: the layers of a file, in a type and a layout."""

import re
from dataclasses import dataclass
from pathlib import Path

from graphconv import Problem

LAYER_FOLDER = Path(__file__).parent / "layers"


@dataclass(frozen=True)
class Case:
    dtype: str
    layout: str
    allow: tuple[str, ...] = ()

    @staticmethod
    def parse(text: str) -> "Case":
        dtype, layout, *allow = text.split(",")
        return Case(dtype, layout.upper(), tuple(allow))

    def __str__(self) -> str:
        return " ".join([self.dtype, self.layout, *(f"allow={name}" for name in self.allow)])


@dataclass(frozen=True)
class Layer:
    """One direction of one line."""

    name: str
    problem: Problem
    count: int
    """Its weight in the totals."""


def read_layers(
    file: str, case: Case, *, batch: int | None = None, batch_scale: int = 1
) -> list[Layer]:
    """`file` is a path, or a name in layers/. A line may begin with how often it occurs.

    A file with such counts is one network. Training never needs the gradient of a network's input,
    so its first layer's backward-data counts 0 times.
    """
    path = Path(file) if Path(file).is_file() else LAYER_FOLDER / f"{Path(file).stem}.txt"
    lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    overrides = f"--dtype {case.dtype} -I {case.layout} -f {case.layout} -O {case.layout}"
    overrides += " -F 1" * (case.dtype == "int8")  # which has no gradients
    layers = []
    for index, line in enumerate(line for line in lines if line and not line.startswith("#")):
        counted = re.match(r"(\d+)\s+", line)
        command = line[counted.end() if counted else 0 :].partition(" #")[0]
        as_written = Problem.from_command(f"{command} -I NCHW -f NCHW -O NCHW")[0]
        images = (batch or as_written.input_shape[0]) * batch_scale
        for problem in Problem.from_command(f"{command} {overrides} -n {images}"):
            count = int(counted[1]) if counted else 1
            if counted and index == 0 and problem.direction == "backward_data":
                count = 0
            layers.append(Layer(_name(as_written), problem, count))
    return layers


def _name(problem: Problem) -> str:
    """Such as 56x56-c128-k128-f3x3-s2."""

    def joined(sizes: tuple[int, ...]) -> str:
        return "x".join(map(str, sizes))

    parts = [
        joined(problem.input_shape[2:]),
        f"c{problem.input_shape[1]}",
        f"k{problem.output_shape[1]}",
        f"f{joined(problem.weight_shape[2:])}",
    ]
    options = {"s": max(problem.stride), "d": max(problem.dilation), "g": problem.groups}
    parts += [f"{letter}{value}" for letter, value in options.items() if value > 1]
    return "-".join(parts + ["trans"] * problem.transposed)
