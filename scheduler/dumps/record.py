"""The JSON dump of a schedule. docs/debugging.md gives its schema."""

import json
import math
from typing import Any

import numpy as np

from graphconv.scheduler.dumps.labels import access_mode
from graphconv.scheduler.plan.layers import Layer
from graphconv.scheduler.plan.schedule import Schedule, Step
from graphconv.scheduler.plan.tasks import Access, Argument

VERSION = 1


def plain(value: Any) -> Any:
    """A kernel's argument in JSON's types: a struct by its fields, NaN and infinity as text."""
    if isinstance(value, np.ndarray):
        return [plain(item) for item in value]
    if value.dtype.names is not None:
        return {name: plain(value[name]) for name in value.dtype.names}
    item = value.item()
    if isinstance(item, int) or (isinstance(item, float) and math.isfinite(item)):
        return item
    return item.hex() if isinstance(item, bytes) else str(item)


def type_name(value: np.generic) -> str:
    return value.dtype.name if value.dtype.names is None else "struct"


def _argument(argument: Argument) -> dict[str, Any]:
    if argument is None:
        return {"type": "null"}
    if isinstance(argument, Access):
        return {
            "type": "buffer",
            "tensor": argument.tensor.name,
            "access": access_mode(argument),
            "part": dict(argument.part),
        }
    return {"type": type_name(argument), "value": plain(argument)}


def layer_fields(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "operation": layer.operation,
        "geometry": layer.geometry,
        "solver": layer.solver,
        "measured": layer.measured,
        "fused": layer.fused,
        "flops": layer.flops,
        "bytes": layer.moved_bytes,
    }


def _node(schedule: Schedule, step: Step, layer: int) -> dict[str, Any]:
    node = step.node
    return {
        "id": node.name,
        "layer": layer,
        "kind": node.kind,
        "kernel": node.kernel,
        "queue": step.queue,
        "waits": [schedule.steps[wait].node.name for wait in step.waits],
        "global_size": node.global_size,
        "local_size": node.local_size,
        "estimate_ms": node.estimate_s * 1e3,
        "arguments": [_argument(argument) for argument in node.arguments],
        "options": node.program.options,
        "ptx_target": node.program.ptx_target,
        "source": node.program.source,
    }


def schedule_json(schedule: Schedule, title: str) -> str:
    tensors = {
        name: {"shape": tensor.shape, "dtype": tensor.dtype.name, "role": tensor.role.value}
        for name, tensor in schedule.tasks.tensors.items()
    }
    buffers = {
        name: {"offset": buffer.offset, "size": buffer.size, "users": buffer.users}
        for name, buffer in schedule.buffers.items()
    }
    record = {
        "version": VERSION,
        "directed": True,
        "multigraph": False,
        "graph": {
            "title": title,
            "queue_count": schedule.queue_count,
            "workspace_bytes": schedule.workspace_bytes,
            "lower_bound_bytes": schedule.lower_bound_bytes,
            "tensors": tensors,
            "buffers": buffers,
            "layers": [layer_fields(layer) for layer, _ in schedule.layers],
        },
        "nodes": [
            _node(schedule, schedule.steps[index], number)
            for number, (_, steps) in enumerate(schedule.layers)
            for index in steps
        ],
        "edges": [
            {"source": edge.source, "target": edge.target, "buffers": edge.buffers}
            for edge in schedule.edges
        ],
    }
    # Sizes that were computed with NumPy are not Python integers.
    return json.dumps(record, indent=1, default=plain) + "\n"
