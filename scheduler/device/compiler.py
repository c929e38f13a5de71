"""Calls the driver's compiler."""

from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from graphconv.errors import DeviceError


class BuildError(DeviceError):
    """A program did not compile. The message holds the compiler's log."""


def build(
    context: cl.Context, device: cl.Device, code: str | bytes, options: Sequence[str]
) -> cl.Program:
    """Build source text, or a binary.

    `Program.build` would unpickle from a cache of its own, and warn of every remark in the log.
    """
    bare: Any = cl._cl._Program
    built = None
    if isinstance(code, str):
        options = [*options, "-w"]  # compilers print a count of their warnings on standard error
    try:
        built = bare(context, code) if isinstance(code, str) else bare(context, [device], [code])
        built._build(options=" ".join(options).encode(), devices=[device])
    except cl.Error as error:
        log = built.get_build_info(device, cl.program_build_info.LOG) if built else ""
        raise BuildError(f"{error}\n{log}".strip()) from error
    program = cl.Program(built)
    program._source = code  # `Kernel` looks for this, and would ask the driver for such a kernel
    return program


def binary_of(program: cl.Program, device: cl.Device) -> bytes:
    try:
        return program.binaries[list(program.devices).index(device)]
    except cl.Error as error:
        raise BuildError(f"the driver gives no binary: {error}") from error
