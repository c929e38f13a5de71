"""Many operations, planned and run as one."""

from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from graphconv.api.arrays import as_array
from graphconv.api.current import current_runtime
from graphconv.graph.building.images import Images
from graphconv.graph.building.maps import Maps
from graphconv.graph.building.products import Products
from graphconv.graph.building.reductions import Reductions
from graphconv.graph.building.shapes import Shapes
from graphconv.graph.building.user_kernels import UserKernels
from graphconv.graph.tensor import GraphTensor
from graphconv.scheduler.threads.waiting import run_blocking


class Graph(Products, Maps, Reductions, Shapes, Images, UserKernels):
    """Operations on tensors of fixed shapes. Nothing runs until `graphconv.plan(graph)` is called.

    Each method returns a tensor with `.shape` and `.dtype`, to pass to further operations or to
    `output`. `name` labels an operation and its result in errors, dumps, profiles and debug
    reports. The graph's own `name` titles its dumps and profiles.
    """

    _context: cl.Context | None = None
    """That of its first constant that was on a device, where its plans run by default."""

    def constant(self, array: Any, *, name: str | None = None) -> GraphTensor:
        """A snapshot of `array`, which a runtime uploads and rearranges once for all its plans."""
        array = as_array("array", array)
        if not isinstance(array, Array):
            return self._constant(array, name)
        context = array.context
        value = self._constant(run_blocking(current_runtime(None, context).to_host(array)), name)
        self._context = self._context or context
        return value
