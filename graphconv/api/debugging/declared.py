"""Places a graph's values, as its author declared them, among the steps of its plan."""

from graphconv.graph.dataflow import Dataflow
from graphconv.graph.tensor import GraphTensor
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.tasks import Role


def declared_steps(flow: Dataflow, schedule: Schedule) -> dict[GraphTensor, int]:
    """The step that completes each result, or that first reads what is given or constant."""
    starts: dict[str, int] = {}
    constant_reads: dict[str, int] = {}
    ends: dict[str, int] = {}
    for layer, steps in schedule.layers:
        uses = ((index, use) for index in steps for use in schedule.steps[index].node.accesses)
        reader = next((index for index, use in uses if use.tensor.role is Role.CONSTANT), steps[-1])
        for name in layer.members:
            starts.setdefault(name, steps[0])
            constant_reads.setdefault(name, reader)
            ends[name] = steps[-1]

    # Views and work on constants launch nothing, so their operands are read when their results are.
    reads: dict[GraphTensor, int] = {}
    for operation in reversed(flow.operations):
        later = min((reads[value] for value in operation.outputs if value in reads), default=None)
        for value in operation.inputs:
            own = constant_reads if value in flow.fixed else starts
            step = later if operation.outputs[0] in flow.fixed else own.get(operation.name, later)
            if step is not None:
                reads[value] = min(step, reads.get(value, step))

    places = {value: reads[value] for value in (*flow.inputs, *flow.fixed) if value in reads}
    for operation in flow.operations:
        operands = (places[v] for v in operation.inputs if v in places and v not in flow.fixed)
        step = ends.get(operation.name, max(operands, default=None))
        if step is not None and operation.outputs[0] not in flow.fixed:
            places.update(dict.fromkeys(operation.outputs, step))
    return places
