"""Runs a task graph one node at a time, so that kernels are tested apart from the scheduler."""

from functools import cache

import numpy as np
import pyopencl as cl

from graphconv.kernels.common.target import Target
from graphconv.scheduler.device.choice import candidates, open_device
from graphconv.scheduler.device.description import describe
from graphconv.scheduler.device.native import NULL_POINTER
from graphconv.scheduler.device.programs import compile_program
from graphconv.scheduler.plan.tasks import Access, Role

GUARD_BYTES = 256
POISON = 0xFF  # NaN in every float type


@cache
def _opened():
    """The device that a runtime would open. On Intel's driver, no queue keeps its context alive."""
    return open_device(candidates(None))


@cache
def queue():
    context, device = _opened()
    profiling = cl.command_queue_properties.PROFILING_ENABLE
    return cl.CommandQueue(context, device, properties=profiling)


def target(**overrides):
    return Target(describe(queue().device), **overrides)


@cache
def built(program):
    return compile_program(queue().context, queue().device, program)


def upload(tasks, arrays):
    """A buffer per tensor, followed by guard bytes. What `arrays` does not give is poisoned."""
    buffers = {}
    for name, tensor in tasks.tensors.items():
        content = np.full(tensor.nbytes + GUARD_BYTES, POISON, np.uint8)
        if name in arrays:
            given = np.ascontiguousarray(arrays[name], tensor.dtype)
            content[: tensor.nbytes] = given.reshape(-1).view(np.uint8)
        elif tensor.role is Role.CONSTANT:
            content[: tensor.nbytes] = np.frombuffer(tensor.data, np.uint8)
        buffers[name] = cl.Buffer(queue().context, cl.mem_flags.COPY_HOST_PTR, hostbuf=content)
    return buffers


def bind(node, buffers):
    kernel = cl.Kernel(built(node.program), node.kernel)
    for index, argument in enumerate(node.arguments):
        if isinstance(argument, Access):
            kernel.set_arg(index, buffers[argument.tensor.name] or NULL_POINTER)
        else:
            kernel.set_arg(index, NULL_POINTER if argument is None else argument.tobytes())
    return kernel


def run(tasks, arrays):
    """Return every output tensor by name."""
    buffers = upload(tasks, arrays)
    for node in tasks.nodes.values():
        kernel = bind(node, buffers)
        cl.enqueue_nd_range_kernel(queue(), kernel, node.global_size, node.local_size).wait()
    outputs = {}
    for name, tensor in tasks.tensors.items():
        content = np.empty(tensor.nbytes + GUARD_BYTES, np.uint8)
        cl.enqueue_copy(queue(), content, buffers[name])
        assert (content[tensor.nbytes :] == POISON).all(), f"a node wrote past the end of {name}"
        if tensor.role is Role.OUTPUT:
            outputs[name] = content[: tensor.nbytes].view(tensor.dtype).reshape(tensor.shape)
    return outputs
