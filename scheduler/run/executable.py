"""A schedule with its programs built."""

from typing import Any

import pyopencl as cl

from graphconv.scheduler.device.driver import Driver
from graphconv.scheduler.device.forks import keep_in_children
from graphconv.scheduler.device.programs import Programs
from graphconv.scheduler.plan.schedule import Schedule
from graphconv.scheduler.plan.tasks import Program, Role
from graphconv.scheduler.run.memory.constants import Constant, Constants


class Executable:
    """Making one builds its programs, and so blocks."""

    def __init__(
        self, schedule: Schedule, programs: Programs, constants: Constants, driver: Driver
    ) -> None:
        keep_in_children(self)
        self.schedule = schedule
        self.driver = driver
        nodes = [step.node for step in schedule.steps]
        builds = {node.program: programs.get(node.program) for node in nodes}
        self.programs: dict[Program, cl.Program] = {}
        launchable = []
        for node in nodes:
            self.programs[node.program] = programs.checked(node, builds[node.program])
            if driver.compiles_at_launch:
                launchable.append(programs.ready_to_launch(node))
        for promise in launchable:
            promise.result()
        self.constants: dict[str, Constant] = {}
        for name, tensor in schedule.tasks.tensors.items():
            if tensor.role is Role.CONSTANT and tensor.nbytes:
                if tensor.data is None:
                    raise ValueError(f"the constant {name!r} has no data")
                self.constants[name] = constants.of(tensor.data)
        names = [repr(node.name) for node in nodes[:8]]
        more = f" and {len(nodes) - 8} more" if len(nodes) > 8 else ""
        self.description = f"node{'s' * (len(nodes) != 1)} {', '.join(names)}{more}"

    def constant_buffers(self) -> dict[str, Any]:
        """For a run that has been admitted with these constants."""
        return {name: constant.buffer for name, constant in self.constants.items()}
