"""Calls the driver's compiler."""

from collections.abc import Sequence

import pyopencl as cl

from graphconv.errors import DeviceError
from graphconv.scheduler.device.host import leaving_host_as_found
from graphconv.scheduler.device.native import CompileError, build_program


class BuildError(DeviceError):
    """A program did not compile. The message holds the compiler's log."""


def build(
    context: cl.Context, device: cl.Device, code: str | bytes, options: Sequence[str]
) -> cl.Program:
    """Build source text, or a binary."""
    try:
        with leaving_host_as_found():
            return build_program(context, device, code, option_line(code, options))
    except CompileError as error:
        raise BuildError(str(error)) from error.__cause__


def option_line(code: str | bytes, options: Sequence[str]) -> str:
    # Compilers print a count of their warnings on standard error.
    return " ".join([*options, "-w"] if isinstance(code, str) else options)


def binary_of(program: cl.Program, device: cl.Device) -> bytes:
    try:
        return program.binaries[list(program.devices).index(device)]
    except cl.Error as error:
        raise BuildError(f"the driver gives no binary: {error}") from error
