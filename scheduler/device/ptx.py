"""Reaches instructions that NVIDIA's OpenCL compiler has no option to enable."""

import re

import pyopencl as cl

from graphconv.scheduler.device.compiler import binary_of, build
from graphconv.scheduler.plan.tasks import Program

DEFERRED = "//DEFERRED "
"""Starts an inline PTX line that the default target would reject."""


def retarget_ptx(ptx: str, target: str) -> str:
    """Switch PTX text to `target`, and uncomment the lines that were waiting for it."""
    return re.sub(r"\.target sm_\w+", f".target {target}", ptx).replace(DEFERRED, "")


def build_retargeted(context: cl.Context, device: cl.Device, program: Program) -> cl.Program:
    """Build for `program.ptx_target`. NVIDIA's program binary is PTX text, so it can be edited."""
    assert program.ptx_target is not None
    ptx = binary_of(build(context, device, program.source, program.options), device).decode()
    return build(context, device, retarget_ptx(ptx, program.ptx_target).encode(), program.options)
