"""What the page says of each layer and of its nodes."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from graphconv.scheduler.dumps import labels
from graphconv.scheduler.dumps.graph_picture import Overlay
from graphconv.scheduler.dumps.markup import (
    Markup,
    element,
    folded,
    lines,
    listed,
    wrapping_at_commas,
)
from graphconv.scheduler.dumps.record import plain, type_name
from graphconv.scheduler.plan.layers import Layer
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.tasks import Access, Argument, Program

_MOST_NEIGHBOURS = 8


def _facts(facts: Mapping[str, str | None]) -> Markup:
    pairs = ((element("dt", name), element("dd", text)) for name, text in facts.items() if text)
    return element("dl", *(part for pair in pairs for part in pair))


class Cards:
    """Nodes share their programs and structs, so each is written once and named by a number."""

    def __init__(self, schedule: Schedule, overlay: Overlay) -> None:
        self._schedule, self._overlay = schedule, overlay
        self._programs: dict[Program, int] = {}
        self._structs: dict[tuple[object, bytes], tuple[int, np.generic]] = {}
        owners = [number for number, (_, steps) in enumerate(schedule.layers) for _ in steps]
        self._sources: list[set[int]] = [set() for _ in schedule.layers]
        self._readers: list[set[int]] = [set() for _ in schedule.layers]
        for edge in schedule.edges:
            source, target = (owners[schedule.step_of[end]] for end in (edge.source, edge.target))
            if edge.buffers and source != target:
                self._sources[target].add(source)
                self._readers[source].add(target)

    def sections(self) -> list[Markup]:
        cards = [self._layer(number, *entry) for number, entry in enumerate(self._schedule.layers)]
        sources = (
            folded(
                f"Source of program {number}",
                element("pre", lines(*program.source.expandtabs(4).splitlines())),
                class_="source",
            )
            for program, number in self._programs.items()
        )
        return [
            folded("Layers, launches and arguments", *cards),
            folded("Structs", *(_struct(*entry) for entry in self._structs.values())),
            folded("Programs", *sources),
        ]

    def _layer(self, number: int, layer: Layer, steps: range) -> Markup:
        choice = "measured by find" if layer.measured else "chosen by estimate"
        facts = {
            "time": self._time(steps),
            "operation": f"{layer.operation} {layer.geometry}",
            "solver": layer.solver and f"{layer.solver}, {choice}",
            "fused": ", ".join(layer.fused),
            "work": ", ".join(
                [f"{layer.flops / 1e6:,.{1 if layer.flops > 1e6 else 3}f} MFLOP"]
                * bool(layer.flops)
                + [labels.byte_size(layer.moved_bytes)] * bool(layer.moved_bytes)
            ),
            "reads from": self._neighbours(self._sources[number]),
            "read by": self._neighbours(self._readers[number]),
            **{name: wrapping_at_commas(text) for name, text in layer.details.items()},
        }
        body = element("div", _facts(facts), *map(self._launch, steps))
        return folded(layer.name, body, class_="card", data_nodes=listed(steps))

    def _time(self, steps: Sequence[int]) -> str | None:
        times = self._overlay.times_ms
        return f"{sum(times[step] for step in steps):.3f} ms a call" if times else None

    def _neighbours(self, numbers: set[int]) -> Markup:
        layers = (self._schedule.layers[number] for number in sorted(numbers)[:_MOST_NEIGHBOURS])
        links: list[str] = [element("a", layer.name, data_go=listed(own)) for layer, own in layers]
        if more := len(numbers) - len(links):
            links.append(f"and {more} more")
        return Markup(", ".join(links))

    def _launch(self, index: int) -> Markup:
        steps = self._schedule.steps
        step, node = steps[index], steps[index].node
        program = self._programs.setdefault(node.program, len(self._programs))
        facts = {
            "time": self._time([index]),
            "kind": node.kind,
            "kernel": f"{node.kernel}, in program {program}",
            "step": f"{index}, on queue {step.queue}",
            "waits for": ", ".join(steps[wait].node.name for wait in step.waits),
            "global size": labels.dimensions(node.global_size),
            "local size": labels.dimensions(node.local_size),
            "estimate": f"{node.estimate_s * 1e3:.3f} ms" if node.estimate_s else "",
            "build options": " ".join(node.program.options),
            "PTX target": node.program.ptx_target,
        }
        arguments = element("ol", *map(self._argument, node.arguments), start=0)
        body = _facts(facts), element("h4", "Arguments"), arguments
        return folded(node.name, *body, class_="launch", data_node=index, data_program=program)

    def _argument(self, argument: Argument) -> Markup:
        if argument is None:
            return element("li", "null")
        if isinstance(argument, Access):
            tensor = argument.tensor
            buffer = self._schedule.buffers.get(tensor.name)
            where = f"at offset {buffer.offset}" if buffer else tensor.role
            return element(
                "li",
                f"{labels.access_mode(argument)} ",
                element("b", labels.region(argument)),
                f": {labels.tensor_type(tensor)}, {where}",
            )
        if not argument.dtype.names:
            return element("li", f"{type_name(argument)} {plain(argument)}")
        key = argument.dtype, argument.tobytes()
        number, _ = self._structs.setdefault(key, (len(self._structs), argument))
        return element("li", f"struct {number}", data_struct=number)


def _struct(number: int, value: np.generic) -> Markup:
    fields = (f"{name}: {json.dumps(item)}".replace('"', "") for name, item in plain(value).items())
    return folded(f"struct {number}", element("pre", lines(*fields)), class_="struct")
