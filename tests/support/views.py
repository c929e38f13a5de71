"""Runs the emit functions that take strided views, on NumPy arrays of any strides."""

import numpy as np
import pytest

from graphconv.kernels.common.strided import Strided
from graphconv.scheduler.plan.tasks import Role, TaskGraph
from tests.support import serial
from tests.support.markers import long

LONG = not long.args[0]
STYLES = ("cpu", "portable")
"""The back ends that select the kernels' form for CPUs, and that for GPUs."""


def target_of(style, **overrides):
    if style == "cpu" and serial.target().device.is_gpu:
        style = None
    return serial.target(backend=style, **overrides)


def stored(array, order):
    """The same values, with the axes in this order in memory."""
    return array.transpose(order).copy().transpose(np.argsort(order))


def integers(shape, dtype="float32", seed=0, limit=9):
    return np.random.default_rng(seed).integers(-limit, limit + 1, shape).astype(dtype)


class Bench:
    def __init__(self):
        self.tasks, self.arrays = TaskGraph(), {}

    def _view(self, array, role):
        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        name = f"{role}{len(self.tasks.tensors)}"
        tensor = self.tasks.tensor(name, (base.size,), array.dtype, role)
        offset = (array.ctypes.data - base.ctypes.data) // array.itemsize
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Strided(tensor, strides, offset), base.ravel("K")

    def input(self, array, shape=None):
        array = array if shape is None else np.broadcast_to(array, shape)
        view, self.arrays[view.tensor.name] = self._view(array, Role.INPUT)
        return view

    def output(self, like):
        """A view with the strides of the array `like`."""
        self.like = like
        self.view, self.base = self._view(like, Role.OUTPUT)
        return self.view

    def run(self):
        """The output. The rest of its tensor must be untouched."""
        self.base[...] = serial.run(self.tasks, self.arrays)[self.view.tensor.name]
        result = self.like.copy()
        self.like[...] = np.full(result.itemsize, serial.POISON, np.uint8).view(result.dtype)[0]
        assert result.dtype == bool or (self.base.view(np.uint8) == serial.POISON).all()
        return result


def first_by_default(count, *cases):
    """Each case is a compile or more, so those after the first `count` are long tests."""
    each = (case if isinstance(case, list) else [case] for case in cases)
    return [pytest.param(*case, marks=[long] * (i >= count)) for i, case in enumerate(each)]
