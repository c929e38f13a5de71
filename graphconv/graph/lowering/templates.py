"""Each distinct operation's nodes, made once. Copying nodes is far quicker than making them."""

from collections.abc import Hashable
from functools import lru_cache

from graphconv.errors import Error
from graphconv.graph.operations.operation import Computation, Site
from graphconv.kernels.common.strided import Strided
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.tasks import TaskGraph


class Templates:
    """A template's first tensors stand for those of the views, each apart and whole."""

    def __init__(self) -> None:
        self._made: dict[Hashable, TaskGraph] = {}

    def get(self, operation: Computation, views: list[Strided], site: Site) -> TaskGraph:
        places = [(view.tensor.shape, view.strides, view.offset) for view in views]
        form = operation.form if operation.is_pure else operation
        key = (form, site.workspace_limit, site.constant, *places)
        if (template := self._made.get(key)) is None:
            # Work on weights is the same for every input shape, so it serves later plans too.
            lasts = operation.is_pure and not operation.is_tuned and all(site.constant)
            slot = _slot(site.target, type(operation).add_nodes, key) if lasts else []
            if not slot:
                slot.append(_template(operation, views, site))
            template = self._made[key] = slot[0]
        return template


@lru_cache(maxsize=1024)
def _slot(target: Target, maker: Hashable, key: Hashable) -> list[TaskGraph]:
    return []


def _template(operation: Computation, views: list[Strided], site: Site) -> TaskGraph:
    tasks, count = TaskGraph(), len(operation.inputs)
    own = [
        Strided(tasks.temporary(f"#{i}", v.tensor.shape, v.tensor.dtype), v.strides, v.offset)
        for i, v in enumerate(views)
    ]
    operation.add_nodes(tasks, own[:count], own[count:], site)
    written = {a.tensor.name for node in tasks.nodes.values() for a in node.accesses if a.writes}
    if not written.issuperset(view.tensor.name for view in own[count:]):
        raise Error(f"no node of {operation.name!r} writes its result, which is a bug in graphconv")
    return tasks
